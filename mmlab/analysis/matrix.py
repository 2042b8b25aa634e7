"""The recorded runs of fixed requests on real releases, beside today's calculation."""

import hashlib
import os
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby

from mmlab.core import storage
from mmlab.core.behaviour import Behaviour
from mmlab.core.case import Case
from mmlab.core.deployment import Deployment
from mmlab.core.facts import sample
from mmlab.core.messages import say
from mmlab.core.request import Request
from mmlab.core.result import Basis, Result
from mmlab.models.gemma3 import Gemma3
from mmlab.models.llama4 import Llama4
from mmlab.models.qwen import Qwen2
from mmlab.read.text import parse_value, read_records, read_text
from mmlab.simulate.simulate import simulate

MATRIX_VERSION = 1
_BOUNDARY_IDS = {*Gemma3.atoms.values(), *Llama4.atoms.values()}
_QWEN_2 = "Qwen/Qwen2-VL-7B-Instruct"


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
        return say(
            "real.matrix",
            releases=len({cell.release for cell in self.cells}),
            agreeing=sum(cell.agrees for cell in self.cells),
            cells=len(self.cells),
        )


@dataclass(frozen=True)
class Row:
    """A line of data/matrix-cases.jsonl."""

    title: str
    deployment: Deployment
    request: Request
    releases: tuple[str, ...] = ()  # on both sides of the rule changes that it pins; () is all


@dataclass(frozen=True)
class Record:
    """One real run, as data/matrix.json stores it. The ids are kept as a digest."""

    case: str
    release: str
    transformers: str
    measured: Behaviour
    ids_digest: str | None
    # Format 1 also has runs of a model without a formula, each with the calculation of its day.
    calculated: tuple[Behaviour, str | None] | None = None


@cache
def matrix_rows() -> dict[str, Row]:
    """Return the matrix's cases, by title."""
    lines = read_records(sample("matrix-cases.jsonl"))
    rows = (storage.restore(Row, value, place) for place, value in lines)
    return {row.title: row for row in rows}


def open_records(path: str | os.PathLike[str]) -> tuple[str, tuple[Record, ...]]:
    """Return the day on which the matrix was run, and its records."""
    document = parse_value(read_text(path), str(path))
    document = storage.check_format(document, "matrix", MATRIX_VERSION, path)
    records = storage.restore(tuple[Record, ...], document.get("records"), path)
    return str(document.get("date")), records


def portable(behaviour: Behaviour, model: str) -> tuple[Behaviour, str | None]:
    """Return a behaviour without its ids, and a digest of those that every tokenizer agrees on."""
    if behaviour.ids is None:
        return behaviour, None
    fixed = [token for token in behaviour.ids if token in _BOUNDARY_IDS]
    if model == _QWEN_2:  # its newline has no fixed id, so keep where there is any text at all
        special = (token if token in Qwen2.atoms.values() else 0 for token in behaviour.ids)
        fixed = [token for token, _ in groupby(special)]
    ranges = behaviour.ranges and tuple(replace(place, offset=0) for place in behaviour.ranges)
    digest = hashlib.sha256(repr(fixed).encode()).hexdigest()[:16]
    return replace(behaviour, ids=None, ranges=ranges), digest


def to_cell(record: Record) -> Cell:
    """Calculate a record's case, and compare the result with the real run."""
    row = matrix_rows()[record.case]
    deployment = replace(row.deployment, vllm=record.release, transformers=record.transformers)
    simulation = simulate(Case(row.request, deployment, tokenizer="outline"))
    calculated, digest = portable(simulation.behaviour, deployment.model)
    processor = Behaviour("ok", ids=simulation.trace.reference_ids if simulation.trace else None)
    _, processor_digest = portable(processor, deployment.model)

    def state_of(behaviour: Behaviour, ids_digest: str | None) -> str:
        state = behaviour.state(simulation.server.family.float16_overflows)
        return "drift" if state == "ok" and ids_digest not in (None, processor_digest) else state

    return Cell(
        record.case,
        record.release,
        measured=state_of(record.measured, record.ids_digest),
        calculated=state_of(calculated, digest),
        agrees=not calculated.differences(record.measured) and digest == record.ids_digest,
    )


def recorded_matrix() -> Matrix:
    date, records = open_records(sample("matrix.json"))
    versions, notes = (say("real.matrix-date", date=date),), (say("real.matrix-method"),)
    basis = Basis("recorded", say("real.matrix-models"), versions, notes)
    return Matrix(basis, tuple(map(to_cell, records)))
