"""The views of a budget map, and the plane of a video's frames and resolutions."""

from itertools import pairwise
from typing import Any

import numpy as np

from mmlab.analysis.budget_map import BudgetMap, VideoMap
from mmlab.core.media import VideoCost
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
_FRAME_STYLES = {
    None: ("#BFE1F6", ""),
    "encoder-hang": (canvas.FILLS["bad"], "///"),
    "encoder-rejected": (canvas.FILLS["warn"], "xx"),
    "context-overflow": ("#D9D9D9", "\\\\\\"),
    "media-too-large": ("#EBC9DC", ".."),
    "not-checked": (canvas.PALE, ""),
}
_OTHER_FRAME_STYLE = ("#BDBDBD", "++")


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
    for size in sizes.common:
        x, y = np.log2([size.width, size.height])
        if max(x, y) > high:
            continue
        fails = size.cause not in (None, "not-checked")
        ax.plot(x, y, "X" if fails else "o", color=canvas.INK, mec="white", ms=8)
        gap, is_at_edge = (high - low) / 75, x > high - (high - low) / 7
        if size.name in _ABOVE_OR_BELOW and x < high - (high - low) / 16:
            place = x, y + 2.4 * gap * _ABOVE_OR_BELOW[size.name], "center"
        elif size.name in _LEFT or is_at_edge:
            place = x - gap, y, "right"
        else:
            place = x + gap, y, "left"
        canvas.write(ax, *place[:2], size.name, ha=place[2], fontsize=8, bbox=canvas.LABEL)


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
    if len(levels) <= 24:
        picked = [len(levels) - 1]
        for index in reversed(range(len(levels) - 1)):
            if levels[picked[-1]] - levels[index] > levels[-1] / 16:
                picked.append(index)
        labels = [f"{levels[i]} ({tiles.flat[first[i]]})" for i in picked]
        bar.set_ticks([levels[i] for i in picked], labels=labels)
    counts = f" ({sizes.unit}s in the grid)" if len(levels) <= 24 else ""
    bar.set_label(f"tokens{counts}", fontsize=10)
    bar.ax.tick_params(labelsize=8)


def draw_map(sizes: BudgetMap, ax: Axes | None, starred: tuple[int, int] | None = None) -> Axes:
    """Draw the cost of each width and height, with the failing region hatched."""
    from matplotlib import cm, colormaps, colors

    ax = canvas.axes(ax, 5.6, right=1.45, top=0.5)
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


def _borders(plane: VideoMap, row: int) -> list[float]:
    """Return where a row's columns meet, in log2 of the frames, with the limit placed exactly."""
    centres = np.log2(plane.frames)
    borders = [centres[0] - 0.35, *(centres[:-1] + centres[1:]) / 2, centres[-1] + 0.2]
    edge = sum(count <= plane.most_frames[row] for count in plane.frames)
    if 0 < edge < len(centres):
        borders[edge] = np.log2(plane.most_frames[row] + 1)
    return borders


def _draw_row(ax: Axes, plane: VideoMap, row: int) -> None:
    borders, faults, start = _borders(plane, row), plane.faults[row], 0
    for end in [*(np.flatnonzero(np.diff(faults)) + 1), len(faults)]:
        fill, hatch = _FRAME_STYLES.get(plane.causes[faults[start]], _OTHER_FRAME_STYLE)
        left, width = borders[start], borders[end] - borders[start]
        canvas.rectangle(ax, left, row - 0.44, width, 0.88, fc=fill, hatch=hatch, ec="#0004", lw=0)
        start = end
    most = plane.most_frames[row]
    if 0 < most < plane.frames[-1]:
        x = np.log2(most + 1)
        ax.plot([x, x], [row - 0.44, row + 0.44], color=canvas.INK, linewidth=2.2)
        canvas.write(ax, x - 0.08, row - 0.18, f"up to {most}", ha="right", fontsize=8)
    tokens = plane.lengths[row, 0]
    canvas.write(ax, 1.0, row, f"  {tokens:,}", ha="left", transform=ax.get_yaxis_transform())


def draw_video_map(plane: VideoMap, cost: VideoCost, ax: Axes | None) -> Axes:
    """Draw the outcome for each resolution and number of frames, with a star on this video."""
    ax = canvas.axes(ax, 1.7 + 0.42 * len(plane.sizes), left=1.2, right=0.9)
    for row in range(len(plane.sizes)):
        _draw_row(ax, plane, row)
    starred = plane.sizes.index((cost.width, cost.height))
    borders = _borders(plane, starred)
    canvas.star(ax, max(np.log2(cost.frames), borders[0]), starred + 0.2)
    ticks = range(1, int(borders[-1]) + 1)
    ax.set_xticks(ticks, [str(2**tick) for tick in ticks])
    ax.set_yticks(range(len(plane.sizes)), ["{}×{}".format(*size) for size in plane.sizes])
    top = len(plane.sizes) - 0.5
    ax.set(xlim=(borders[0], borders[-1]), ylim=(-0.5, top))
    header = {"ha": "left", "va": "bottom", "transform": ax.get_yaxis_transform(), "fontsize": 8}
    canvas.write(ax, 1.0, top, "  tokens in\n  2 frames", **header)
    keys = []
    for cause in plane.causes:
        fill, hatch = _FRAME_STYLES.get(cause, _OTHER_FRAME_STYLE)
        label = cause_status(cause).text
        keys.append(canvas.swatch(label, fc=fill, hatch=hatch, ec="#00000060", lw=0))
    style: dict[str, Any] = {"fontsize": 9, "frameon": False, "handleheight": 1.3, "ncols": 3}
    ax.legend(handles=keys, loc="lower left", bbox_to_anchor=(-0.01, 1), **style)
    return ax
