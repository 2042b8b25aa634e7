"""The width × height map of cost, with the failing region hatched."""

from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mmlab.analysis.budget import Fit
from mmlab.analysis.budget_map import BudgetMap
from mmlab.show import canvas
from mmlab.show.budget import verdict_of
from mmlab.show.fit_plots import charts_of, verdict_sentence

_BLUES = ListedColormap(colormaps["Blues"](np.linspace(0.04, 0.62, 64)))
_HATCHES = ("///", "xxx", "\\\\\\", "...")
_FEWEST, _SHOWN = 200, 500  # points a side: more than this is finer than the figure's pixels
# Which side of its dot each name stands on, so that neighbours do not collide.
_LEFT = ("Letter, 100 dpi", "VGA", "phone screen", "A4, 300 dpi")
_ABOVE_OR_BELOW = {"1024² generated": -1, "24 MP camera": 1}


def _outline_regions(ax: Axes, pixels: Any, tiles: Any, sides: Any) -> None:
    """White borders between grids, and their cell counts along two edges of the map."""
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
        keys.append(Patch(fc=fill, ec=line, hatch=hatch, label=verdict_of(cause)))
    if keys:
        ax.legend(handles=keys, loc="lower left", fontsize=9, framealpha=0.95)


def _colour_bar(ax: Axes, scale: Any, sizes: BudgetMap, tiles: Any, lengths: Any) -> None:
    figure = ax.get_figure(root=True)
    assert figure is not None
    bar = figure.colorbar(scale, cax=ax.inset_axes((1.02, 0, 0.025, 1)))
    levels, first = np.unique(lengths, return_index=True)
    if len(levels) <= 24:
        picked = [len(levels) - 1]
        for at in reversed(range(len(levels) - 1)):
            if levels[picked[-1]] - levels[at] > levels[-1] / 16:
                picked.append(at)
        labels = [f"{levels[i]} ({tiles.flat[first[i]]})" for i in picked]
        bar.set_ticks([levels[i] for i in picked], labels=labels)
    counts = f" ({sizes.unit}s in the grid)" if len(levels) <= 24 else ""
    bar.set_label(f"tokens{counts}", fontsize=10)
    bar.ax.tick_params(labelsize=8)


def plot_map(sizes: BudgetMap, ax: Axes | None, fit: Fit | None = None) -> Figure:
    ax = canvas.axes(ax, 5.6, right=1.45, top=0.5)
    # Each point of the picture takes the nearest size, so that a coarse map shows as blocks.
    known = np.log2(sizes.widths)
    sides = np.linspace(known[0], known[-1], min(max(len(known), _FEWEST), _SHOWN))
    nearest = np.searchsorted((known[1:] + known[:-1]) / 2, sides)
    grid = np.ix_(nearest, nearest)
    lengths, tiles, faults = sizes.lengths[grid], sizes.tiles[grid], sizes.faults[grid]
    low, high = sides[0], sides[-1]
    scale = ScalarMappable(Normalize(0, max(1, lengths.max())), _BLUES)
    pixels = scale.to_rgba(lengths, bytes=True)
    _colour_bar(ax, scale, sizes, tiles, lengths)
    if tiles.max() <= 32:
        _outline_regions(ax, pixels, tiles, sides)
    extent = (low, high, low, high)
    ax.imshow(pixels, aspect="auto", interpolation="nearest", origin="lower", extent=extent)
    _hatch_faults(ax, sizes, faults, sides)
    _name_sizes(ax, sizes, low, high)
    if fit:
        own = fit.cost.width, fit.cost.height
        canvas.star(ax, *np.clip(np.log2(own), low, high))
    ticks = range(int(np.ceil(low)), int(high) + 1)
    ax.set_xticks(ticks, [str(2**tick) for tick in ticks])
    ax.set_yticks(ticks, [str(2**tick) for tick in ticks])
    ax.set(xlim=(low, high), ylim=(low, high))
    title = sizes.summary
    if fit:
        said = verdict_sentence(fit), "" if fit.outcome == "not checked" else title
        title = " ".join((*dict.fromkeys(said), "The star is your image."))
    if len(known) < 50:
        title += f" Only {len(known)} × {len(known)} sizes were tried."
    return canvas.finish(ax, title, fit or sizes, "width (px, log scale)", "height (px, log scale)")


def plot_fit_map(fit: Fit, ax: Axes | None) -> Figure:
    charts = charts_of(fit)
    sizes = BudgetMap(
        basis=fit.basis,
        deployment=fit.deployment,
        limits=fit.limits,
        text_tokens=fit.total - fit.cost.length,
        unit=charts.unit,
        common=charts.common,
        causes=charts.causes,
        start_failure=fit.summary if fit.outcome == "error" else None,
        **charts.map_arrays(),
    )
    return plot_map(sizes, ax, fit)
