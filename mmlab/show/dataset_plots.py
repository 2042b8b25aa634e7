"""The distribution of a dataset's cost, and models side by side."""

from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mmlab.analysis.cost import Comparison
from mmlab.analysis.scan import Scan
from mmlab.core.errors import MmlabError
from mmlab.core.messages import counted
from mmlab.show import canvas
from mmlab.show.blocks import shorten
from mmlab.show.datasets import percentile_name


def plot_scan(scan: Scan, ax: Axes | None) -> Figure:
    if not scan.histogram:
        raise MmlabError(f"No item could be read. {scan.summary}")
    tokens = list(scan.histogram)
    failing = [scan.failing.get(each, 0) for each in tokens]
    passing = [scan.histogram[each] - bad for each, bad in zip(tokens, failing, strict=True)]
    edges = np.linspace(0, max(1, *tokens) * 1.02, 61)
    good, bad = (np.histogram(tokens, edges, weights=each)[0] for each in (passing, failing))
    ax, bars = canvas.axes(ax, 3.8), {"width": edges[1], "align": "edge"}
    passes = "goes through or is not checked" if "not-checked" in scan.counts else "goes through"
    ax.bar(edges[:-1], good, color=canvas.SKY, label=passes, **bars)
    if bad.any():
        look: dict[str, Any] = {"color": canvas.FILLS["bad"], "hatch": "///", "label": "fails"}
        ax.bar(edges[:-1], bad, bottom=good, **look, **bars)
    # The budget is for one image, as it is charged. It explains the picture only where it fails.
    if {"encoder-hang", "encoder-rejected"} & scan.counts.keys():
        label = f"encoder budget {scan.limits.ceiling}"
        ax.axvline(scan.limits.ceiling, color=canvas.RED, linestyle="--", label=label)
    top = (good + bad).max() * 1.12
    for share, mark in ((50, "v"), (95, "d")):
        tokens_at = scan.percentiles[share]
        label = f"{percentile_name(share)} {tokens_at:,}"
        ax.plot(tokens_at, top * 0.95, mark, color=canvas.INK, mfc="none", ms=8, label=label)
    ax.set_ylim(0, top)
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    canvas.legend_above(ax, columns=5)
    return canvas.finish(ax, scan.summary, scan, "an item's images (tokens)", "items")


def plot_scan_tiles(scan: Scan, ax: Axes | None) -> Figure:
    if not scan.tiles:
        raise MmlabError("There are no tiles to count: no image was read, or its grid is unknown.")
    ax, most = canvas.axes(ax, 3.8), max(scan.tiles)
    if most <= 36:
        bars = ax.bar(list(scan.tiles), list(scan.tiles.values()), color=canvas.SKY)
        ax.bar_label(bars, fontsize=8 if most <= 16 else 6, padding=2)
        ax.set(xlim=(0.4, most + 0.6), xticks=range(1, most + 1))
    else:
        ax.hist(
            list(scan.tiles),
            50,
            range=(0, most),
            weights=list(scan.tiles.values()),
            color=canvas.SKY,
        )
    ax.margins(y=0.1)
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    usual = max(scan.tiles, key=scan.tiles.__getitem__)
    title = f"The commonest grid has {counted(usual, scan.unit)}, and the largest {most:,}."
    return canvas.finish(ax, f"{title} {scan.summary}", scan, f"{scan.unit}s in an image", "images")


def plot_comparison(found: Comparison, ax: Axes | None) -> Figure:
    ax = canvas.axes(ax, 4.6, right=3.3)
    colours = (canvas.BLUE, canvas.RED, canvas.GREEN, canvas.ORANGE, canvas.PINK, canvas.SKY)
    styles = zip(cycle((*colours, canvas.INK)), cycle("os^vDPX*"))
    alike: dict[tuple[tuple[int, ...], ...], list[str]] = {}  # one would hide the other
    for curve in sorted(found.curves, key=lambda each: -each.lengths[-1]):
        alike.setdefault((curve.widths, curve.lengths), []).append(
            canvas.legible(shorten(curve.model, 60)).replace("$", r"\$")
        )
    for at, ((widths, lengths), names) in enumerate(alike.items()):
        colour, marker = next(styles)
        ax.plot(
            widths,
            np.where(np.array(lengths) > 0, lengths, np.nan),
            color=colour,
            marker=marker,
            markevery=(0.06 * (at % 2), 0.12),
            ms=5,
            lw=1.4,
            label=" and\n".join(names) + f": {lengths[-1]}",
        )
    for axis in (ax.xaxis, ax.yaxis):
        (ax.set_xscale if axis is ax.xaxis else ax.set_yscale)("log", base=2)
        axis.set_major_formatter("{x:.0f}")
    style = {"fontsize": 8.5, "title_fontsize": 9, "frameon": False, "alignment": "left"}
    ax.legend(title="tokens at the largest size", loc="upper left", bbox_to_anchor=(1, 1), **style)
    return canvas.finish(
        ax, found.summary, found, "width (px, log scale)", "length (tokens, log scale)"
    )
