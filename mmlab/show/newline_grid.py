"""The views of a newline grid: the outcome for each run of newlines beside an image."""

from mmlab.analysis.newline_grid import PLACES, Layout, NewlineGrid
from mmlab.core.case import FIXES
from mmlab.show import blocks as b
from mmlab.show import canvas
from mmlab.show.canvas import Axes, Figure
from mmlab.show.catalogue import DataFrame, plot_view, records, table_view, text_view
from mmlab.show.verdict import OUTCOMES


@text_view(NewlineGrid)
def grid_blocks(grid: NewlineGrid) -> list[b.Block]:
    runs = sorted({layout.newlines for layout in grid.layouts})
    counts = grid.counts("released")
    tone: b.Tone = "good" if counts["same"] == counts.total() else "bad"
    blocks: list[b.Block] = [b.Banner(tone, "Newlines beside an image", grid.summary)]
    for fix, title in FIXES.items():
        rows: list[list[b.Cell]] = [
            [str(run), *(OUTCOMES[grid.verdict(place, run, fix)] for place in PLACES)]
            for run in runs
        ]
        blocks.append(b.Fold(title, [b.Table(("newlines", *PLACES), rows)], fix == "released"))
    return blocks + b.footer(grid.basis)


@table_view(NewlineGrid)
def grid_table(grid: NewlineGrid) -> DataFrame:
    return records(grid.layouts, Layout)


@plot_view(NewlineGrid, "grid")
def plot_grid(grid: NewlineGrid, ax: Axes | None) -> Figure:
    longest = max(layout.newlines for layout in grid.layouts)
    ax = canvas.axes(ax, 2.2 + 0.27 * longest, left=0.7, top=0.55)
    step, fixes = len(PLACES) + 0.6, list(FIXES)
    for layout in grid.layouts:
        x = fixes.index(layout.fix) * step + PLACES.index(layout.place)
        status = OUTCOMES[layout.verdict]
        canvas.tile(ax, x, layout.newlines, status.tone, str(status), fontsize=8.5)
    for index, fix in enumerate(fixes):
        counts = grid.counts(fix)
        heading = f"{FIXES[fix]}\n{counts['same']} of {counts.total()} the same"
        canvas.write(ax, index * step + 1, -1.3, heading, fontsize=10)
    columns = [index * step + place for index in range(len(fixes)) for place in range(len(PLACES))]
    ax.set_xticks(columns, PLACES * len(fixes))
    ax.set(xlim=(-0.6, columns[-1] + 0.6), ylim=(longest + 0.5, -2), yticks=range(longest + 1))
    canvas.bare(ax)
    xlabel = "position of the newlines: before an image, after it, or between two"
    return canvas.finish(ax, grid.summary, grid, xlabel, "newlines typed")
