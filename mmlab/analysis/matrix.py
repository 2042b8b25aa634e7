"""The recorded runs of fixed requests on real releases, beside today's calculation."""

import hashlib
import os
from dataclasses import dataclass, replace
from itertools import groupby

from packaging.version import Version

from mmlab.analysis.matrix_cases import CASES, EDGE_CASES, GUARD, LLAVA, QWEN_2
from mmlab.analysis.verify import Verification
from mmlab.core import storage
from mmlab.core.behaviour import Behaviour
from mmlab.core.case import Case
from mmlab.core.releases import RELEASES, RULE_CHANGES
from mmlab.core.result import Basis, Result
from mmlab.core.samples import sample
from mmlab.models.gemma3 import Gemma3
from mmlab.models.llama4 import Llama4
from mmlab.models.qwen import Qwen2
from mmlab.read.text import parse_value, read_text
from mmlab.simulate.simulate import simulate

MATRIX_VERSION = 1
_BOUNDARY_IDS = {*Gemma3.atoms.values(), *Llama4.atoms.values()}
_LAST_WITH_4_53 = Version("0.10.1")  # later releases do not import with that transformers
# With the transformers of their day, 5.17, these cannot import LLaVA or Pixtral.
_LLAVA_TRANSFORMERS = {"0.29.0": "5.16.1", "0.30.0": "5.16.1"}


@dataclass(frozen=True)
class Cell:
    case: str
    release: str
    measured: str
    calculated: str
    agrees: bool


@dataclass(frozen=True)
class Matrix(Result):
    cells: tuple[Cell, ...]

    @property
    def summary(self) -> str:
        releases = len({cell.release for cell in self.cells})
        agreeing = sum(cell.agrees for cell in self.cells)
        cells = f"{agreeing} of {len(self.cells)} cells"
        return f"The calculation agrees with {releases} real releases in {cells}."


@dataclass(frozen=True)
class Record:
    """One cell of the stored matrix. The ids are kept as a digest."""

    case: str
    release: str
    transformers: str
    measured: Behaviour
    ids_digest: str | None
    # Kept only for a model without a formula, whose calculation needs transformers.
    calculated: tuple[Behaviour, str | None] | None = None


def open_records(path: str | os.PathLike[str]) -> tuple[str, tuple[Record, ...]]:
    """The day on which the matrix was run, and its records."""
    document = parse_value(read_text(path), str(path))
    document = storage.check_format(document, "matrix", MATRIX_VERSION, path)
    return str(document.get("date")), storage.restore(
        tuple[Record, ...], document.get("records"), path
    )


def matrix_releases() -> list[str]:
    """Each minor release, each patch that changes a rule, and those that the reports name."""
    named = {"0.8.5.post1", *RULE_CHANGES}
    return [r.name for r in RELEASES if r.version.release[2:] == (0,) or r.name in named]


def _on_release(case: Case, name: str) -> Case:
    deployment = replace(case.deployment, vllm=name)
    if deployment.model == LLAVA:
        deployment = replace(deployment, transformers=_LLAVA_TRANSFORMERS.get(name))
    return replace(case, deployment=deployment)


def cases_for(name: str) -> dict[str, Case]:
    """Those that are run on this release."""
    release = next(each for each in RELEASES if each.name == name)
    edges = {title: case for title, (case, names) in EDGE_CASES.items() if name in names.split()}
    return {
        title: _on_release(case, name)
        for title, case in (CASES | edges).items()
        if not (case.deployment.transformers == "4.53.1" and release.version > _LAST_WITH_4_53)
        and (case.deployment.model != GUARD or Llama4.key in release.families)
    }


def _portable(behaviour: Behaviour, model: str) -> tuple[Behaviour, str | None]:
    """Without what depends on how ordinary words are split, which differs between tokenizers."""
    if behaviour.ids is None:
        return behaviour, None
    fixed = [token for token in behaviour.ids if model == LLAVA or token in _BOUNDARY_IDS]
    if model == QWEN_2:  # its newline has no fixed id, so keep where there is any text at all
        special = (token if token in Qwen2.atoms.values() else 0 for token in behaviour.ids)
        fixed = [token for token, _ in groupby(special)]
    ranges = behaviour.ranges and tuple(replace(each, offset=0) for each in behaviour.ranges)
    digest = hashlib.sha256(repr(fixed).encode()).hexdigest()[:16]
    return replace(behaviour, ids=None, ranges=ranges), digest


def to_record(title: str, run: Verification) -> Record:
    model = run.deployment.model
    versions = (run.deployment.vllm or "", run.deployment.transformers or "")
    calculated = _portable(run.calculated, model) if model == LLAVA else None
    return Record(title, *versions, *_portable(run.measured, model), calculated)


def _state(behaviour: Behaviour, overflows: bool, drifts: bool) -> str:
    state = behaviour.state(overflows)
    return "drift" if state == "ok" and drifts else state


def to_cell(record: Record) -> Cell:
    if record.calculated:  # without a formula, the calculated ids are the processor's
        (calculated, digest), overflows = record.calculated, False
        reference = digest
    else:
        case = CASES.get(record.case) or EDGE_CASES[record.case][0]
        deployment = replace(case.deployment, vllm=record.release, transformers=record.transformers)
        seen = simulate(replace(case, deployment=deployment, tokenizer="outline"))
        calculated, digest = _portable(seen.behaviour, deployment.model)
        overflows = seen.server.family.float16_overflows
        processor = Behaviour("ok", ids=seen.trace.reference_ids if seen.trace else None)
        reference = _portable(processor, deployment.model)[1]
    agrees = not calculated.differences(record.measured) and digest == record.ids_digest
    return Cell(
        record.case,
        record.release,
        _state(record.measured, overflows, record.ids_digest not in (None, reference)),
        _state(calculated, overflows, digest not in (None, reference)),
        agrees,
    )


def recorded_matrix() -> Matrix:
    date, records = open_records(sample("matrix.json"))
    notes = (
        "Official wheels on a CPU, with weightless stand-in folders.",
        "The model without a formula is held to its processor's counts of that day.",
    )
    basis = Basis(
        "recorded", "Gemma, Llama Guard 4, Qwen and LLaVA-NeXT", (f"run on {date}",), notes
    )
    return Matrix(basis, tuple(map(to_cell, records)))
