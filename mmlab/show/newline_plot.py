"""The verdict for each run of newlines beside an image."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mmlab.analysis.newline_grid import PLACES, NewlineGrid
from mmlab.core.case import FIXES
from mmlab.show import canvas
from mmlab.show.blocks import GLYPHS
from mmlab.show.trace import VERDICTS


def plot_newline_grid(grid: NewlineGrid, ax: Axes | None) -> Figure:
    most = max(layout.newlines for layout in grid.layouts)
    ax = canvas.axes(ax, 2.2 + 0.27 * most, left=0.7, top=0.55)
    step, names = len(PLACES) + 0.6, list(FIXES)
    for layout in grid.layouts:
        x = names.index(layout.fix) * step + PLACES.index(layout.place)
        tone = VERDICTS[layout.verdict][0]
        canvas.tile(ax, x, layout.newlines, tone, f"{GLYPHS[tone]} {layout.verdict}", fontsize=8.5)
    for index, fix in enumerate(names):
        counts = grid.counts(fix)
        heading = f"{FIXES[fix]}\n{counts['same']} of {counts.total()} the same"
        canvas.write(ax, index * step + 1, -1.3, heading, fontsize=10)
    columns = [index * step + place for index in range(len(names)) for place in range(len(PLACES))]
    ax.set_xticks(columns, PLACES * len(names))
    ax.set(xlim=(-0.6, columns[-1] + 0.6), ylim=(most + 0.5, -2), yticks=range(most + 1))
    canvas.bare(ax)
    xlabel = "where the newlines stand: before an image, after it, or between two"
    return canvas.finish(ax, grid.summary, grid, xlabel, "newlines typed")
