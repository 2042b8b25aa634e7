"""The release × case picture: a row a case, and a bar for each stretch with one outcome."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from mmlab.analysis.matrix import Cell, Matrix
from mmlab.show import canvas
from mmlab.show.verification import case_groups, releases_of, stretches, tone_of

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


def _row(ax: Axes, y: int, cells: list[Cell], releases: list[str]) -> None:
    column = canvas.size_of(ax)[0] / len(releases)
    ax.axhline(y, color="#E4E4E4", lw=0.6, zorder=0)
    for stretch in stretches(cells, releases):
        state, x, count = stretch[0].measured, releases.index(stretch[0].release), len(stretch)
        fill = canvas.FILLS[tone_of(state)]
        ax.add_artist(Rectangle((x - 0.46, y - 0.43), count - 0.08, 0.86, fc=fill, lw=0))
        word = state if count * column > 0.062 * len(state) + 0.04 else _LETTERS.get(state, "?")
        canvas.write(ax, x + (count - 1) / 2, y, word, fontsize=7.5)
    for cell in (each for each in cells if not each.agrees):
        corner = releases.index(cell.release) - 0.5, y - 0.5
        ax.add_artist(Rectangle(corner, 1, 1, fill=False, ec=canvas.INK, lw=2))


def _key(ax: Axes, matrix: Matrix) -> None:
    shown = {cell.measured for cell in matrix.cells}
    keys = [
        Patch(fc=canvas.FILLS[tone_of(state)], label=f"{letter} {state}")
        for state, letter in _LETTERS.items()
        if state in shown
    ]
    if not all(cell.agrees for cell in matrix.cells):
        keys.append(Patch(fill=False, ec=canvas.INK, lw=2, label="calculation disagrees"))
    style = {"fontsize": 8.5, "frameon": False, "columnspacing": 1, "handlelength": 1.2}
    above = 1 + 0.25 / canvas.size_of(ax)[1]
    ax.legend(handles=keys, loc="lower right", bbox_to_anchor=(1, above), ncols=len(keys), **style)


def plot_matrix(matrix: Matrix, ax: Axes | None) -> Figure:
    groups, releases = case_groups(matrix), releases_of(matrix)
    places, top = [], 0.0
    for cases in groups.values():
        places.append((2.5, top, 6.35, _ROW * len(cases)))
        top += _ROW * len(cases) + 1.05
    panels = canvas.panels(ax, places)
    for panel, (heading, cases) in zip(panels, groups.items(), strict=True):
        for y, cells in enumerate(cases.values()):
            _row(panel, y, cells, releases)
        size = min(8.0, canvas.size_of(panel)[0] / len(releases) * 66)
        panel.set_xticks(range(len(releases)), releases, rotation=90, fontsize=size)
        panel.set_yticks(range(len(cases)), list(cases), fontsize=8, parse_math=False)
        panel.set(xlim=(-0.5, len(releases) - 0.5), ylim=(len(cases) - 0.5, -0.5))
        panel.set_title(heading, loc="left", fontsize=9.5, weight="bold")
        canvas.bare(panel)
    _key(panels[0], matrix)
    panels[-1].set_xlabel("vLLM release (blank: not run, or it cannot run the case)", fontsize=10)
    title = f"{matrix.summary} Drift: it runs, but with other ids than the processor's."
    return canvas.finish(ax or panels[0], title, matrix)
