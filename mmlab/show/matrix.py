"""The views of the release matrix: each case's outcome on each release."""

from itertools import groupby

from packaging.version import Version

from mmlab.analysis.matrix import Cell, Matrix, matrix_rows
from mmlab.show import blocks as b
from mmlab.show import canvas
from mmlab.show.canvas import Axes, Figure
from mmlab.show.catalogue import DataFrame, plot_view, records, table_view, text_view
from mmlab.show.verdict import OUTCOMES

_DRIFT = "Drift means that the request runs, but with other ids than the processor's."
_LETTERS = {
    "ok": "✓",
    "drift": "D",
    "error": "E",
    "hang": "H",
    "rejected": "R",
    "float16": "F",
    "no local attention": "A",
}
_ROW = 0.185  # inches


def _releases(matrix: Matrix) -> list[str]:
    return sorted({cell.release for cell in matrix.cells}, key=Version)


def _case_groups(matrix: Matrix) -> dict[str, dict[str, list[Cell]]]:
    """Return each case's cells under the heading of its group, sorted by model."""
    cases: dict[str, list[Cell]] = {}
    for cell in sorted(matrix.cells, key=lambda cell: Version(cell.release)):
        cases.setdefault(cell.case, []).append(cell)
    wide, narrow = "Run on every release", "Run only on the releases where a rule changed"
    groups: dict[str, dict[str, list[Cell]]] = {wide: {}, narrow: {}}
    for case in sorted(cases, key=lambda name: name.partition(":")[0]):
        row = matrix_rows().get(case)  # a stored report may have other cases
        groups[narrow if row and row.releases else wide][case] = cases[case]
    return {heading: group for heading, group in groups.items() if group}


def _spans(cells: list[Cell], releases: list[str]) -> list[list[Cell]]:
    """Group consecutive releases with one outcome. A release that was not run ends a group."""

    def key(numbered: tuple[int, Cell]) -> tuple[str, int]:
        index, cell = numbered
        return cell.measured, releases.index(cell.release) - index

    return [[cell for _, cell in group] for _, group in groupby(enumerate(cells), key)]


def _outcomes(cells: list[Cell], releases: list[str]) -> str:
    outcomes = []
    for state, spans in groupby(_spans(cells, releases), lambda span: span[0].measured):
        names = (b.from_to(span[0].release, span[-1].release) for span in spans)
        outcomes.append(f"{', '.join(names)}: {state}")
    return "; ".join(outcomes)


@text_view(Matrix)
def matrix_blocks(matrix: Matrix) -> list[b.Block]:
    tone: b.Tone = "good" if all(cell.agrees for cell in matrix.cells) else "warn"
    blocks: list[b.Block] = [b.Banner(tone, "Releases", matrix.summary)]
    releases = _releases(matrix)
    for number, (heading, cases) in enumerate(_case_groups(matrix).items()):
        rows: list[list[b.Cell]] = []
        for case, cells in cases.items():
            wrong = ", ".join(cell.release for cell in cells if not cell.agrees)
            agreement = b.Status("bad", wrong) if wrong else b.Status("good", "all")
            rows.append([case, _outcomes(cells, releases), agreement])
        table = b.Table(("case", "measured", "as calculated"), rows)
        is_open = number == 0 or tone != "good"
        blocks.append(b.Fold(f"{heading} ({len(cases)} cases)", [table], is_open))
    return [*blocks, b.Small(_DRIFT), *b.footer(matrix.basis)]


@table_view(Matrix)
def matrix_table(matrix: Matrix) -> DataFrame:
    return records(matrix.cells, Cell)


def _draw_row(ax: Axes, y: int, cells: list[Cell], releases: list[str]) -> None:
    column = canvas.size_of(ax)[0] / len(releases)
    ax.axhline(y, color="#E4E4E4", lw=0.6, zorder=0)
    for span in _spans(cells, releases):
        state, x, count = span[0].measured, releases.index(span[0].release), len(span)
        fill = canvas.FILLS[OUTCOMES[state].tone]
        canvas.rectangle(ax, x - 0.46, y - 0.43, count - 0.08, 0.86, fc=fill, lw=0)
        word = state if count * column > 0.062 * len(state) + 0.04 else _LETTERS.get(state, "?")
        canvas.write(ax, x + (count - 1) / 2, y, word, fontsize=7.5)
    for cell in cells:
        if not cell.agrees:
            left = releases.index(cell.release) - 0.5
            canvas.rectangle(ax, left, y - 0.5, 1, 1, fill=False, ec=canvas.INK, lw=2)


def _add_legend(ax: Axes, matrix: Matrix) -> None:
    shown = {cell.measured for cell in matrix.cells}
    keys = [
        canvas.swatch(f"{letter} {state}", fc=canvas.FILLS[OUTCOMES[state].tone])
        for state, letter in _LETTERS.items()
        if state in shown
    ]
    if not all(cell.agrees for cell in matrix.cells):
        keys.append(canvas.swatch("calculation disagrees", fill=False, ec=canvas.INK, lw=2))
    style = {"fontsize": 8.5, "frameon": False, "columnspacing": 1, "handlelength": 1.2}
    above = 1 + 0.25 / canvas.size_of(ax)[1]
    ax.legend(handles=keys, loc="lower right", bbox_to_anchor=(1, above), ncols=len(keys), **style)


@plot_view(Matrix, "matrix")
def plot_matrix(matrix: Matrix, ax: Axes | None) -> Figure:
    groups, releases = _case_groups(matrix), _releases(matrix)
    places, top = [], 0.0
    for cases in groups.values():
        places.append((2.5, top, 6.35, _ROW * len(cases)))
        top += _ROW * len(cases) + 1.05
    panels = canvas.panels(ax, places)
    for panel, (heading, cases) in zip(panels, groups.items(), strict=True):
        for y, cells in enumerate(cases.values()):
            _draw_row(panel, y, cells, releases)
        size = min(8.0, canvas.size_of(panel)[0] / len(releases) * 66)
        canvas.label_grid(panel, releases, list(cases))
        panel.tick_params("x", labelrotation=90, labelsize=size)
        panel.set_title(heading, loc="left", fontsize=9.5, weight="bold")
    _add_legend(panels[0], matrix)
    panels[-1].set_xlabel("vLLM release (blank: not run, or it cannot run the case)", fontsize=10)
    return canvas.finish(ax or panels[0], f"{matrix.summary} {_DRIFT}", matrix)
