"""The views of a budget map: the cost and the outcome of every image size."""

from itertools import pairwise
from typing import Any

import numpy as np

from mmlab.analysis.budget_map import BudgetMap
from mmlab.show import blocks as b
from mmlab.show import canvas
from mmlab.show.canvas import Axes, Figure
from mmlab.show.catalogue import DataFrame, data_frame, plot_view, table_view, text_view
from mmlab.show.verdict import cause_status, earned, verdict_blocks

MAP_AXES = "width (px, log scale)", "height (px, log scale)"
_HATCHES = ("///", "xxx", "\\\\\\", "...")
_MIN_POINTS, _MAX_POINTS = 200, 500  # on each side; more would be finer than the figure's pixels
# Names that go somewhere other than to the right of their dot, so that neighbours do not collide.
_LEFT = ("Letter, 100 dpi", "VGA", "phone screen", "A4, 300 dpi")
_ABOVE_OR_BELOW = {"1024² generated": -1, "24 MP camera": 1}


@text_view(BudgetMap)
def map_blocks(sizes: BudgetMap) -> list[b.Block]:
    rows: list[list[b.Cell]] = [
        [size.name, f"{size.width}×{size.height}", earned(cause_status(size.cause), sizes)]
        for size in sizes.common
    ]
    table = b.Table(("kind", "size", "outcome"), rows)
    return [*verdict_blocks(sizes, "Image sizes"), table, *b.footer(sizes.basis)]


@table_view(BudgetMap)
def map_table(sizes: BudgetMap) -> DataFrame:
    widths, heights = np.meshgrid(sizes.widths, sizes.heights)
    planes = {
        "width": widths,
        "height": heights,
        "tiles": sizes.tiles,
        "embeddings": sizes.embeddings,
        "length": sizes.lengths,
        "cause": np.array(sizes.causes, object)[sizes.faults],
    }
    return data_frame({name: plane.ravel() for name, plane in planes.items()})


def _outline_regions(ax: Axes, pixels: Any, tiles: Any, sides: Any) -> None:
    """Draw white borders between grids, and their tile counts along two edges of the map."""
    pixels[np.diff(tiles, axis=0, append=tiles[-1:]) != 0] = 255
    pixels[np.diff(tiles, axis=1, append=tiles[:, -1:]) != 0] = 255
    taken: list[tuple[float, float]] = []
    near, room = len(sides) // 7, (sides[-1] - sides[0]) / 30
    for line, upright in ((tiles[near], False), (tiles[:, near], True)):
        edges = [0, *(np.flatnonzero(np.diff(line)) + 1), len(line)]
        for start, end in pairwise(edges):
            along = (sides[start] + sides[end - 1]) / 2
            x, y = (sides[near], along) if upright else (along, sides[near])
            is_free = all(max(abs(x - across), abs(y - up)) > room for across, up in taken)
            if is_free and len(sides) / 28 < end - start < len(sides):
                canvas.write(ax, x, y, str(line[start]), fontsize=8)
                taken.append((x, y))


def _name_sizes(ax: Axes, sizes: BudgetMap, low: float, high: float) -> None:
    """Mark and label the common image sizes."""
    span = high - low
    for size in sizes.common:
        x, y = np.log2([size.width, size.height])
        if max(x, y) > high:
            continue
        fails = size.cause not in (None, "not-checked")
        ax.plot(x, y, "X" if fails else "o", color=canvas.INK, mec="white", ms=8)
        if size.name in _ABOVE_OR_BELOW and x < high - span / 16:
            y, side = y + 3.2 * span / 75 * _ABOVE_OR_BELOW[size.name], "center"
        elif size.name in _LEFT or x > high - span / 7:
            x, side = x - span / 75, "right"
        else:
            x, side = x + span / 75, "left"
        canvas.write(ax, x, y, size.name, ha=side, fontsize=8, bbox=canvas.LABEL, in_layout=False)


def _hatch_faults(ax: Axes, sizes: BudgetMap, faults: Any, sides: Any) -> None:
    keys = []
    for code, cause in list(enumerate(sizes.causes))[1:]:
        hatch, region = _HATCHES[(code - 1) % len(_HATCHES)], (faults == code).astype(np.int8)
        fill, line = ("#DDDDDD", canvas.GREY) if cause == "not-checked" else ("#F0B48A", canvas.RED)
        style: dict[str, Any] = {"levels": [0.5, 1.5], "colors": [f"{fill}D0"], "hatches": [hatch]}
        ax.contourf(sides, sides, region, **style).set(edgecolor=line, linewidth=0.8)
        keys.append(canvas.swatch(cause_status(cause).text, fc=fill, ec=line, hatch=hatch))
    if keys:
        ax.legend(handles=keys, loc="lower left", fontsize=9, framealpha=0.95)


def _colour_bar(ax: Axes, scale: Any, sizes: BudgetMap, tiles: Any, lengths: Any) -> None:
    bar = canvas.figure_of(ax).colorbar(scale, cax=ax.inset_axes((1.02, 0, 0.025, 1)))
    levels, first = np.unique(lengths, return_index=True)
    bar.set_label("length (tokens)", fontsize=10)
    if len(levels) <= 24:  # few enough to name, from the top down and where there is room
        picked = [len(levels) - 1]
        for index in reversed(range(len(levels) - 1)):
            if levels[picked[-1]] - levels[index] > levels[-1] / 16:
                picked.append(index)
        labels = [f"{levels[i]} ({tiles.flat[first[i]]})" for i in picked]
        bar.set_ticks([levels[i] for i in picked], labels=labels)
        bar.set_label(f"length in tokens ({sizes.unit}s in the grid)", fontsize=10)
    bar.ax.tick_params(labelsize=8)


def draw_map(sizes: BudgetMap, ax: Axes | None, starred: tuple[int, int] | None = None) -> Axes:
    """Draw the cost of each width and height, with the failing region hatched."""
    from matplotlib import cm, colormaps, colors

    ax = canvas.axes(ax, 4.5, right=1.45, top=0.5)
    # Each point of the picture takes the nearest size, so that a coarse map shows as blocks.
    known = np.log2(sizes.widths)
    sides = np.linspace(known[0], known[-1], min(max(len(known), _MIN_POINTS), _MAX_POINTS))
    nearest = np.searchsorted((known[1:] + known[:-1]) / 2, sides)
    grid = np.ix_(nearest, nearest)
    lengths, tiles, faults = sizes.lengths[grid], sizes.tiles[grid], sizes.faults[grid]
    low, high = sides[0], sides[-1]
    blues = colors.ListedColormap(colormaps["Blues"](np.linspace(0.04, 0.62, 64)))
    scale = cm.ScalarMappable(colors.Normalize(0, max(1, lengths.max())), blues)
    pixels = scale.to_rgba(lengths, bytes=True)
    _colour_bar(ax, scale, sizes, tiles, lengths)
    if tiles.max() <= 32:
        _outline_regions(ax, pixels, tiles, sides)
    extent = (low, high, low, high)
    ax.imshow(pixels, aspect="auto", interpolation="nearest", origin="lower", extent=extent)
    _hatch_faults(ax, sizes, faults, sides)
    _name_sizes(ax, sizes, low, high)
    if starred:
        canvas.star(ax, *np.clip(np.log2(starred), low, high))
    ticks = range(int(np.ceil(low)), int(high) + 1)
    ax.set_xticks(ticks, [str(2**tick) for tick in ticks])
    ax.set_yticks(ticks, [str(2**tick) for tick in ticks])
    ax.set(xlim=(low, high), ylim=(low, high))
    return ax


def map_title(sizes: BudgetMap) -> str:
    count = len(sizes.widths)
    return sizes.answer + (f" Only {count} × {count} sizes were tried." if count < 50 else "")


@plot_view(BudgetMap, "map")
def plot_map(sizes: BudgetMap, ax: Axes | None) -> Figure:
    return canvas.finish(draw_map(sizes, ax), map_title(sizes), sizes, *MAP_AXES)
