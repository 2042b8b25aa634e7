"""The views of a scan: its problems, a row an item, and the distribution of its cost."""

import warnings
from typing import Any

import numpy as np

from mmlab.analysis.scan import Scan, Scanned
from mmlab.core.errors import MmlabError
from mmlab.core.messages import counted
from mmlab.show import blocks as b
from mmlab.show import canvas
from mmlab.show.canvas import Axes, Figure
from mmlab.show.catalogue import DataFrame, plot_view, records, table_view, text_view
from mmlab.show.verdict import verdict_blocks

_MAX_ROWS = 10  # for each kind of problem


def _percentile(scan: Scan, percent: int) -> str:
    name = {50: "median", 100: "max"}.get(percent, f"p{percent}")
    return f"{name} {scan.percentiles[percent]:,}"


def _tile_counts(scan: Scan) -> str:
    if len(scan.tiles) > 20:
        return f"from {min(scan.tiles):,} to {max(scan.tiles):,} {scan.unit}s"
    return "; ".join(
        f"{images:,} with {counted(tiles, scan.unit)}" for tiles, images in scan.tiles.items()
    )


@text_view(Scan)
def scan_blocks(scan: Scan) -> list[b.Block]:
    blocks = verdict_blocks(scan, "Scan")
    if scan.flags:
        label = "Flags that admit " + ("the rest" if scan.beyond_flags else "them all")
        blocks.append(b.Line(label, scan.deployment.spell(scan.flags)))
    if scan.beyond_flags:
        blocks.append(b.Line("No flag helps", counted(scan.beyond_flags, "item")))
    if scan.percentiles:
        percentiles = [_percentile(scan, percent) for percent in scan.percentiles]
        blocks.append(b.Line("Image tokens per item", ", ".join(percentiles)))
    if scan.tiles:
        blocks.append(b.Line(f"Images by {scan.unit}s", _tile_counts(scan)))
    for code, count in scan.counts.items():
        rows = [[item.name, item.detail] for item in scan.problems if item.code == code][:_MAX_ROWS]
        if rows:
            more = b.more(count - len(rows), "in the CSV")
            blocks.append(b.Fold(f"{code}: {count:,}", [b.Table((), rows), *more], open=True))
    return blocks + b.footer(scan.basis)


@table_view(Scan)
def scan_table(scan: Scan) -> DataFrame:
    items = scan.items or scan.problems  # a report keeps only the problems
    if len(items) < scan.total:
        warnings.warn(
            f"This table has {len(items):,} of the {scan.total:,} items. For all of them, pass "
            "csv= to mmlab.scan and read that file.",
            stacklevel=5,  # the caller of mmlab.table
        )
    return records(items, Scanned)


@plot_view(Scan, "distribution")
def plot_distribution(scan: Scan, ax: Axes | None) -> Figure:
    if not scan.histogram:
        raise MmlabError(f"No item could be read. {scan.summary}")
    lengths = list(scan.histogram)
    edges = np.linspace(0, max(1, *lengths) * 1.02, 61)
    total, _ = np.histogram(lengths, edges, weights=list(scan.histogram.values()))
    failing, _ = np.histogram(list(scan.failing), edges, weights=list(scan.failing.values()))
    ax = canvas.axes(ax, 3.8)
    style: dict[str, Any] = {"width": edges[1], "align": "edge"}
    if (total > failing).any():
        label = "fits or is not checked" if "not-checked" in scan.counts else "fits"
        ax.bar(edges[:-1], total - failing, color=canvas.SKY, label=label, **style)
    if failing.any():
        style |= {"color": canvas.FILLS["bad"], "hatch": "///", "label": "fails"}
        ax.bar(edges[:-1], failing, bottom=total - failing, **style)
    # The budget applies to each image, not to an item, so it is drawn only where it is the cause.
    if {"encoder-hang", "encoder-rejected"} & scan.counts.keys():
        label = f"encoder budget {scan.limits.ceiling}"
        ax.axvline(scan.limits.ceiling, color=canvas.RED, linestyle="--", label=label)
    top = total.max() * 1.12
    for percent, marker in ((50, "v"), (95, "d")):
        style = {"color": canvas.INK, "mfc": "none", "ms": 8, "label": _percentile(scan, percent)}
        ax.plot(scan.percentiles[percent], top * 0.95, marker, **style)
    ax.set_ylim(0, top)
    ax.locator_params("y", integer=True)
    canvas.legend_above(ax, columns=5)
    return canvas.finish(ax, scan.answer, scan, "image tokens per item", "items")


@plot_view(Scan, "tiles")
def plot_tiles(scan: Scan, ax: Axes | None) -> Figure:
    if not scan.tiles:
        raise MmlabError("There are no tiles to count: no image was read, or its grid is unknown.")
    ax = canvas.axes(ax, 3.8)
    tiles, images, largest = list(scan.tiles), list(scan.tiles.values()), max(scan.tiles)
    if largest <= 36:
        bars = ax.bar(tiles, images, color=canvas.SKY)
        ax.bar_label(bars, fontsize=8 if largest <= 16 else 6, padding=2)
        ax.set(xlim=(0.4, largest + 0.6), xticks=range(1, largest + 1))
    else:
        ax.hist(tiles, 50, range=(0, largest), weights=images, color=canvas.SKY)
    ax.margins(y=0.1)
    ax.locator_params("y", integer=True)
    usual = counted(tiles[images.index(max(images))], scan.unit)
    title = f"The most common grid has {usual}, and the largest {largest:,}. {scan.answer}"
    return canvas.finish(ax, title, scan, f"{scan.unit}s per image", "images")
