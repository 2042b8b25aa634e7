"""The recorded runs of fixed requests on real releases, beside today's calculation."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby

from packaging.version import Version

from mmlab.analysis.diagnose import diagnose_case
from mmlab.core import storage
from mmlab.core.behaviour import Behaviour
from mmlab.core.case import Case
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError, clip
from mmlab.core.facts import sample
from mmlab.core.messages import join, say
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


@cache
def _recorded() -> tuple[str, tuple["Record", ...]]:
    return open_records(sample("matrix.json"))


def release_names(cells: Iterable[Cell]) -> list[str]:
    """Return the releases on which any case was run, these cells included, oldest first."""
    names = {record.release for record in _recorded()[1]} | {cell.release for cell in cells}
    return sorted(names, key=Version)


def spans_of(cells: Sequence[Cell]) -> list[list[Cell]]:
    """Group a row's consecutive releases with one outcome. One that was not run ends a group."""
    releases = release_names(cells)

    def key(numbered: tuple[int, Cell]) -> tuple[str, int]:
        index, cell = numbered
        return cell.measured, releases.index(cell.release) - index

    return [[cell for _, cell in group] for _, group in groupby(enumerate(cells), key)]


def ranges_of(cells: Sequence[Cell]) -> dict[str, str]:
    """Return the releases of each outcome of a row in words, the most frequent failure first."""
    counts = Counter(cell.measured for cell in cells)
    states = sorted(counts, key=lambda state: (state == "ok", -counts[state]))
    ranges: dict[str, list[str]] = {state: [] for state in states}
    for span in spans_of(cells):
        ends = dict.fromkeys((span[0].release, span[-1].release))
        ranges[span[0].measured].append(" to ".join(ends))
    return {state: ", ".join(words) for state, words in ranges.items()}


def _row_sentence(cells: Sequence[Cell]) -> str:
    words = {
        "ok": partial(say, "matrix.ok"),
        "hang": partial(say, "matrix.hang"),
        "error": partial(say, "matrix.error"),
        "rejected": partial(say, "matrix.rejected"),
        "drift": partial(say, "matrix.drift"),
        "float16": partial(say, "matrix.float16"),
        "no local attention": partial(say, "matrix.no-local-attention"),
    }
    outcomes = (words[state](releases=releases) for state, releases in ranges_of(cells).items())
    sentence = say("matrix.row", case=cells[0].case, outcomes=join(outcomes, "; "))
    wrong = join((cell.release for cell in cells if not cell.agrees), ", ")
    return join([sentence, wrong and say("matrix.disagrees", releases=wrong)])


@dataclass(frozen=True)
class Matrix(Result):
    cells: tuple[Cell, ...]
    fix: str = ""  # of a matrix with one row that fails

    @property
    def rows(self) -> dict[str, list[Cell]]:
        """Each case's cells, oldest release first."""
        rows: dict[str, list[Cell]] = {cell.case: [] for cell in self.cells}
        for cell in sorted(self.cells, key=lambda cell: Version(cell.release)):
            rows[cell.case].append(cell)
        return rows

    @property
    def failing_release(self) -> str | None:
        """The newest release on which the first row fails in its most frequent way."""
        cells = next(iter(self.rows.values()), [])
        state = next(iter(ranges_of(cells)), "ok")
        return None if state == "ok" else [c.release for c in cells if c.measured == state][-1]

    @property
    def summary(self) -> str:
        if len(rows := self.rows) == 1:
            return _row_sentence(*rows.values())
        return say(
            "real.matrix",
            releases=len({cell.release for cell in self.cells}),
            agreeing=sum(cell.agrees for cell in self.cells),
            cells=len(self.cells),
        )

    def only(self, title: str, *more_titles: str) -> "Matrix":
        """Return the matrix of these rows. That of one row says where it fails, and has a `fix`."""
        rows, titles = self.rows, dict.fromkeys((title, *more_titles))
        for name in titles:
            if name not in rows:
                raise MmlabError(f"The matrix has no row {clip(name)}. Its `rows` has the titles.")
        chosen = Matrix(self.basis, tuple(cell for name in titles for cell in rows[name]))
        return replace(chosen, fix=_fix_for(chosen)) if len(titles) == 1 else chosen


def _fix_for(matrix: Matrix) -> str:
    """Return the calculated fix for a matrix's one row, and the release that no longer needs it."""
    ((title, cells),), release = matrix.rows.items(), matrix.failing_release
    row = matrix_rows().get(title)  # a stored report may have other cases
    if not release or not row:
        return ""
    deployment = replace(row.deployment, vllm=release)
    case = Case(row.request, deployment, tokenizer="outline", knows_flags=True)
    findings = diagnose_case(case, with_fit=False).findings
    fix = next((finding.fix for finding in findings if finding.severity != "note"), "")
    later = (cell for cell in cells if Version(cell.release) > Version(release))
    running = next((cell.release for cell in later if cell.measured == "ok"), None)
    upgrade = running and say("matrix.upgrade", release=running)
    return join([fix and say("matrix.fix", release=release, fix=fix), upgrade])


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
    date, records = _recorded()
    versions, notes = (say("real.matrix-date", date=date),), (say("real.matrix-method"),)
    basis = Basis("recorded", say("real.matrix-models"), versions, notes)
    return Matrix(basis, tuple(map(to_cell, records)))
