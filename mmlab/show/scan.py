"""The views of a scan: its problems, a row an item, and the distribution of its cost."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from mmlab.analysis.scan import Scan, Scanned
from mmlab.analysis.upgrade import Kind
from mmlab.core.errors import MmlabError
from mmlab.core.messages import counted
from mmlab.show import blocks as b
from mmlab.show import canvas
from mmlab.show.canvas import Axes, Figure
from mmlab.show.catalogue import DataFrame, plot_view, records, table_view, text_view
from mmlab.show.verdict import headline, verdict_blocks

_MAX_ROWS = 10  # for each kind of problem
_MAX_NAMES = 5
_MAX_BARS = 20
_TONES: dict[Kind, b.Tone] = {"new fault": "bad", "changed": "warn", "fixed": "good"}
_HATCHES: dict[Kind, str] = {"new fault": "///", "changed": "", "fixed": ".."}


def _percentile(scan: Scan, percent: int) -> str:
    name = {50: "median", 100: "max"}.get(percent, f"p{percent}")
    return f"{name} {scan.percentiles[percent]:,}"


def _tile_counts(scan: Scan) -> str:
    if len(scan.tiles) > 20:
        return f"from {min(scan.tiles):,} to {max(scan.tiles):,} {scan.unit}s"
    return "; ".join(
        f"{images:,} with {counted(tiles, scan.unit)}" for tiles, images in scan.tiles.items()
    )


def _some_names(names: Sequence[str], count: int) -> str:
    shown = [b.shorten(name, 80) for name in names[:_MAX_NAMES]]
    rest = count - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if shown and rest else "")


def _problem_blocks(scan: Scan, code: str) -> list[b.Block]:
    """Return the items that have one code, with each different message once."""
    names_by_detail: dict[str, list[str]] = {}
    for item in scan.problems:
        if item.code == code:
            names_by_detail.setdefault(item.detail, []).append(item.name)
    if not names_by_detail:
        return []
    groups, count = list(names_by_detail.items())[:_MAX_ROWS], scan.counts[code]
    rows = [[_some_names(names, len(names)), detail] for detail, names in groups]
    more = b.more(count - sum(len(names) for _, names in groups), "in the CSV")
    return [b.Fold(f"{code}: {count:,}", [b.Table((), rows), *more], open=True)]


def _change_blocks(scan: Scan) -> list[b.Block]:
    blocks: list[b.Block] = []
    for change in scan.changes:
        label = f"{change.code} ({change.kind}, {change.count:,} of {scan.total:,})"
        tone = "info" if change.kind == "fixed" else _TONES[change.kind]  # only a verdict ticks
        blocks.append(b.Banner(tone, label, change.message))
        if change.kind != "fixed":
            blocks.append(b.Line("Advice", change.fix))
        if change.rows and change.count < scan.total:
            blocks.append(b.Line("Rows", _some_names(change.rows, change.count)))
    return blocks


@text_view(Scan)
def scan_blocks(scan: Scan) -> list[b.Block]:
    if not scan.from_vllm:
        return [*verdict_blocks(scan, "Scan"), *_cost_blocks(scan), *b.footer(scan.basis)]
    new_messages = {change.message for change in scan.changes}
    new_codes = {change.code for change in scan.new_faults}
    lasting = [
        b.Line(f"{finding.code} ({finding.severity})", f"{finding.message} {finding.fix}")
        for finding in scan.findings
        if finding.message not in new_messages and finding.code not in new_codes
    ]
    blocks = [headline(scan, "Scan"), *_change_blocks(scan)]
    if lasting:
        blocks.append(b.Fold(f"Also on vLLM {scan.deployment.vllm}", lasting, open=True))
    return blocks + b.footer(scan.basis)


def _cost_blocks(scan: Scan) -> list[b.Block]:
    blocks: list[b.Block] = []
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
    for code in scan.counts:
        blocks += _problem_blocks(scan, code)
    return blocks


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


@plot_view(Scan, "changes", when=lambda scan: scan.changes)
def plot_changes(scan: Scan, ax: Axes | None) -> Figure:
    changes = scan.changes[:_MAX_BARS]
    ax = canvas.axes(ax, 1.4 + 0.32 * len(changes))
    for kind, tone in _TONES.items():
        places = [place for place, change in enumerate(changes) if change.kind == kind]
        if places:
            style: dict[str, Any] = {"color": canvas.FILLS[tone], "hatch": _HATCHES[kind]}
            counts = [changes[place].count for place in places]
            bars = ax.barh(places, counts, label=kind, **style)
            ax.bar_label(bars, fmt="{:,.0f}", fontsize=8, padding=3)
    ax.set_yticks(range(len(changes)), [change.code for change in changes])
    ax.set(xlim=(0, scan.total * 1.1), ylim=(len(changes) - 0.4, -0.6))
    ax.locator_params("x", integer=True)
    canvas.legend_above(ax, columns=3)
    return canvas.finish(ax, scan.answer, scan, f"items affected, of {scan.total:,}")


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
