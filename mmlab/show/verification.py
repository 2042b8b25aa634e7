"""Real runs beside the calculation, as blocks."""

import textwrap
from itertools import groupby

from packaging.version import Version

from mmlab.analysis.bisect import Bisection
from mmlab.analysis.matrix import Cell, Matrix
from mmlab.analysis.matrix_cases import EDGE_CASES
from mmlab.analysis.verify import Verification
from mmlab.core.behaviour import Behaviour
from mmlab.show import blocks as b

STATES: dict[str, b.Tone] = {"ok": "good", "rejected": "warn", "float16": "warn", "drift": "warn"}
_FIELDS = {
    "outcome": "outcome",
    "error": "error text",
    "dtype": "dtype",
    "local_attention": "local attention",
    "budget": "encoder budget",
    "ids": "token ids",
    "ranges": "placeholder ranges",
}


def tone_of(state: str) -> b.Tone:
    return STATES.get(state, "bad")


def _status(state: str) -> b.Status:
    return b.Status(tone_of(state), state)


def shown_state(run: Verification, side: Behaviour) -> str:
    """A side's state, with a silent change of ids told apart from "ok"."""
    if "outcome" in side.unchecked:
        return "not checked"
    state = side.state(run.float16_overflows)
    drifts = run.equals_processor is False and side.ids == run.measured.ids
    return "drift" if state == "ok" and drifts else state


def _ids(ids: tuple[int, ...], other: tuple[int, ...] | None) -> str:
    """All of them, folded; or where they part from the other side's."""
    if other is not None and other != ids:
        at = next(
            (i for i, pair in enumerate(zip(ids, other, strict=False)) if len({*pair}) > 1),
            len(other),
        )
        return f"{len(ids)} ids; from position {at}: {list(ids[at : at + 6])}"
    runs = [(token, len(list(group))) for token, group in groupby(ids)]
    spelled = " ".join(f"{token}×{count}" if count > 1 else str(token) for token, count in runs)
    return f"{len(ids)} ids: {textwrap.shorten(spelled, 112, placeholder=' …')}"


def _value(behaviour: Behaviour, name: str, other: Behaviour) -> str:
    value = getattr(behaviour, name)
    if value is None:
        return "–"
    if name == "ids":
        return _ids(value, other.ids)
    if name == "ranges":
        value = "; ".join(f"{each.length} from {each.offset}" for each in value) or "none"
    if name == "local_attention":
        return "kept" if value else "lost"
    return b.shorten(str(value), 400)


def _agreement(run: Verification, name: str) -> b.Status:
    if name in run.disagreements:
        return b.Status("bad", "differs")
    if name in run.calculated.unchecked or (name == "error" and run.calculated.error is None):
        return b.Status("info", "not compared")
    return b.Status("good", "agrees")


def verification_blocks(run: Verification) -> list[b.Block]:
    real, expected = run.measured, run.calculated
    rows: list[list[b.Cell]] = [
        [title, _value(real, name, expected), _value(expected, name, real), _agreement(run, name)]
        for name, title in _FIELDS.items()
        if getattr(real, name) is not None or getattr(expected, name) is not None
    ]
    blocks: list[b.Block] = [
        b.Banner(
            tone_of(shown_state(run, real)) if run.agrees else "warn",
            "Verified" if run.agrees else "Disagreement",
            run.summary,
        ),
        b.Table(("", "real vLLM", "calculated", ""), rows),
    ]
    return blocks + b.footer(run.basis)


def bisection_blocks(found: Bisection) -> list[b.Block]:
    rows: list[list[b.Cell]] = [
        [
            run.deployment.vllm or "",
            _status(shown_state(run, run.measured)),
            "yes" if run.agrees else "no",
        ]
        for run in found.runs
    ]
    how = (
        "The calculation was wrong, so a search ran."
        if found.searched
        else "The calculation chose the releases."
    )
    table = b.Table(("release", "real outcome", "as calculated"), rows)
    return [b.Banner("info", "Bisect", f"{found.summary} {how}"), table, *b.footer(found.basis)]


def releases_of(matrix: Matrix) -> list[str]:
    return sorted({cell.release for cell in matrix.cells}, key=Version)


def case_groups(matrix: Matrix) -> dict[str, dict[str, list[Cell]]]:
    """Each case's cells, under the heading of its group, and each model's cases together."""
    cases: dict[str, list[Cell]] = {}
    for cell in sorted(matrix.cells, key=lambda cell: Version(cell.release)):
        cases.setdefault(cell.case, []).append(cell)
    wide, narrow = "Run on every release", "Run only around the rule that each pins"
    groups: dict[str, dict[str, list[Cell]]] = {wide: {}, narrow: {}}
    for case in sorted(cases, key=lambda name: name.partition(":")[0]):
        groups[narrow if case in EDGE_CASES else wide][case] = cases[case]
    return {heading: each for heading, each in groups.items() if each}


def stretches(cells: list[Cell], releases: list[str]) -> list[list[Cell]]:
    """Neighbouring releases with one outcome. A release that was not run ends a stretch."""

    def key(numbered: tuple[int, Cell]) -> tuple[str, int]:
        at, cell = numbered
        return cell.measured, releases.index(cell.release) - at

    return [[cell for _, cell in group] for _, group in groupby(enumerate(cells), key)]


def _outcomes(cells: list[Cell], releases: list[str]) -> str:
    said = []
    for state, group in groupby(stretches(cells, releases), lambda each: each[0].measured):
        spans = (" to ".join(dict.fromkeys((e[0].release, e[-1].release))) for e in group)
        said.append(f"{', '.join(spans)}: {state}")
    return "; ".join(said)


def matrix_blocks(matrix: Matrix) -> list[b.Block]:
    tone: b.Tone = "good" if all(cell.agrees for cell in matrix.cells) else "warn"
    blocks: list[b.Block] = [b.Banner(tone, "Releases", matrix.summary)]
    releases = releases_of(matrix)
    for number, (heading, cases) in enumerate(case_groups(matrix).items()):
        rows: list[list[b.Cell]] = []
        for case, cells in cases.items():
            wrong = ", ".join(cell.release for cell in cells if not cell.agrees)
            agreement = b.Status("bad", wrong) if wrong else b.Status("good", "all")
            rows.append([case, _outcomes(cells, releases), agreement])
        table = b.Table(("case", "measured", "as calculated"), rows)
        blocks.append(
            b.Fold(f"{heading} ({len(cases)} cases)", [table], number == 0 or tone != "good")
        )
    meaning = "Drift: vLLM raises nothing, but gives the model other ids than its processor does."
    return [*blocks, b.Small(meaning), *b.footer(matrix.basis)]
