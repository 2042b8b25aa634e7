"""The views of the release matrix: each case's outcome on each release."""

import textwrap

from mmlab.analysis.matrix import Cell, Matrix, matrix_rows, ranges_of, release_names, spans_of
from mmlab.show import blocks as b
from mmlab.show import canvas
from mmlab.show.canvas import Axes, Figure
from mmlab.show.catalogue import DataFrame, plot_view, records, table_view, text_view
from mmlab.show.verdict import OUTCOMES

Rows = dict[str, list[Cell]]

_DRIFT = "Drift means that the request runs, but with other ids than the processor's."
_EVERY, _SOME = "Run on every release", "Run only on the releases where a rule changed"
_WIDTH = 6.2  # inches. A notebook in a window of 1024 px shows this without scaling it down.
_LINE, _STRIP, _GAP = 0.17, 0.2, 0.07
_COLUMNS = 88  # of a row's caption
_FEW_ROWS = 6


def _groups(matrix: Matrix) -> dict[str, Rows]:
    """Return the rows under the heading of their group, sorted by model. A few stay together."""
    rows = matrix.rows
    if len(rows) <= _FEW_ROWS:
        return {"Chosen cases": rows} if rows else {}
    groups: dict[str, Rows] = {_EVERY: {}, _SOME: {}}
    for case in sorted(rows, key=lambda name: name.partition(":")[0]):
        row = matrix_rows().get(case)  # a stored report may have other cases
        groups[_SOME if row and row.releases else _EVERY][case] = rows[case]
    return {heading: group for heading, group in groups.items() if group}


def _row_blocks(matrix: Matrix, cells: list[Cell]) -> list[b.Block]:
    tones = {OUTCOMES[cell.measured].tone if cell.agrees else "warn" for cell in cells}
    tone: b.Tone = "bad" if "bad" in tones else "warn" if "warn" in tones else "good"
    fix = [b.Line("Fix", matrix.fix)] if matrix.fix else []
    return [b.Banner(tone, "Releases", matrix.summary), *fix, *b.footer(matrix.basis)]


@text_view(Matrix)
def matrix_blocks(matrix: Matrix) -> list[b.Block]:
    if len(matrix.rows) == 1:
        return _row_blocks(matrix, list(matrix.cells))
    tone: b.Tone = "good" if all(cell.agrees for cell in matrix.cells) else "warn"
    blocks: list[b.Block] = [b.Banner(tone, "Releases", matrix.summary)]
    for number, (heading, cases) in enumerate(_groups(matrix).items()):
        rows: list[list[b.Cell]] = []
        for case, cells in cases.items():
            wrong = ", ".join(cell.release for cell in cells if not cell.agrees)
            agreement = b.Status("bad", wrong) if wrong else b.Status("good", "all")
            outcomes = "; ".join(f"{names}: {state}" for state, names in ranges_of(cells).items())
            rows.append([case, outcomes, agreement])
        table = b.Table(("case", "measured", "as calculated"), rows)
        is_open = number == 0 or tone != "good"
        blocks.append(b.Fold(f"{heading} ({len(cases)} cases)", [table], is_open))
    return [*blocks, b.Small(_DRIFT), *b.footer(matrix.basis)]


@table_view(Matrix)
def matrix_table(matrix: Matrix) -> DataFrame:
    return records(matrix.cells, Cell)


def _failures(cells: list[Cell]) -> str:
    ranges = ranges_of(cells)
    words = [f"{OUTCOMES[state]} on {names}" for state, names in ranges.items() if state != "ok"]
    if wrong := ", ".join(cell.release for cell in cells if not cell.agrees):
        words.append(f"calculated otherwise on {wrong} (boxed)")
    return "; ".join(words) or "runs on every release tried"


def _draw_strip(ax: Axes, top: float, cells: list[Cell], releases: list[str]) -> None:
    column, middle = canvas.size_of(ax)[0] / len(releases), top + _STRIP / 2
    ax.axhline(middle, color="#D0D0D0", lw=0.6, zorder=0)
    for span in spans_of(cells):
        status, x, count = OUTCOMES[span[0].measured], releases.index(span[0].release), len(span)
        canvas.rectangle(ax, x - 0.45, top, count - 0.1, _STRIP, fc=canvas.FILLS[status.tone], lw=0)
        has_room = count * column > 0.07 * len(str(status))
        word = str(status) if has_room else b.GLYPHS[status.tone]
        canvas.write(ax, x + (count - 1) / 2, middle, word, fontsize=8.5)
    for cell in cells:
        if not cell.agrees:
            left = releases.index(cell.release) - 0.5
            canvas.rectangle(ax, left, top, 1, _STRIP, fill=False, ec=canvas.INK, lw=2)


def _caption(case: str, cells: list[Cell]) -> list[str]:
    """Return a row's failures as lines. The first one stands beside the row's title."""
    words = _failures(cells)
    if len(words) + 1.2 * len(case) < _COLUMNS:
        return [words]
    return ["", *textwrap.wrap(words, _COLUMNS)]


def _draw_rows(rows: Rows, matrix: Matrix, ax: Axes | None, title: str) -> Figure:
    """Draw a strip for each row, under its title and its failures in words. y is in inches."""
    releases = release_names(matrix.cells)
    captions = [_caption(case, cells) for case, cells in rows.items()]
    height = sum(_LINE * len(lines) + _STRIP + _GAP for lines in captions) or _STRIP
    (panel,) = canvas.panels(ax, [(0.25, 0, _WIDTH - 0.55, height)], _WIDTH)
    top, right = 0.0, len(releases) - 0.5
    for (case, cells), lines in zip(rows.items(), captions, strict=True):
        canvas.write(panel, -0.5, top + _LINE / 2, case, ha="left", weight="bold", fontsize=8.5)
        for line in lines:
            canvas.write(panel, right, top + _LINE / 2, line, ha="right", fontsize=8.5)
            top += _LINE
        _draw_strip(panel, top, cells, releases)
        top += _STRIP + _GAP
    labelled = range(len(releases) - 1, -1, -5)
    panel.set_xticks(labelled, [releases[index] for index in labelled], fontsize=9)
    panel.set(xlim=(-0.5, right), ylim=(height, 0), yticks=[])
    panel.spines[["top", "left", "right"]].set_visible(False)
    xlabel = f"vLLM release, from {releases[0]} (blank: not run)"
    if any(cell.measured == "drift" for cells in rows.values() for cell in cells):
        xlabel += "\ndrift: it runs, with other ids than the processor's"
    return canvas.finish(ax or panel, title, matrix, xlabel)


@plot_view(Matrix, "matrix")
def plot_matrix(matrix: Matrix, ax: Axes | None) -> Figure:
    rows, title = next(iter(_groups(matrix).values()), {}), matrix.summary
    if len(rows) > 1:
        failing = sum(any(cell.measured != "ok" for cell in cells) for cells in rows.values())
        share = "All of" if failing == len(rows) else f"{failing} of"
        title = f"{share} these {len(rows)} requests fail on some release. {title}"
    return _draw_rows(rows, matrix, ax, title)


@plot_view(Matrix, "rules", when=lambda matrix: len(_groups(matrix)) > 1)
def plot_rules(matrix: Matrix, ax: Axes | None) -> Figure:
    title = f"{matrix.summary} These cases were run only where a rule changed."
    return _draw_rows(_groups(matrix)[_SOME], matrix, ax, title)
