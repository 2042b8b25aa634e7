"""The views of the cost of media, for one model or for several side by side."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np

from mmlab.analysis.cost import Comparison, Costs
from mmlab.core.media import Cost
from mmlab.show import blocks as b
from mmlab.show import canvas
from mmlab.show.canvas import Axes, Figure
from mmlab.show.catalogue import DataFrame, Row, data_frame, plot_view, table_view, text_view

_COLOURS = (canvas.BLUE, canvas.RED, canvas.GREEN, canvas.ORANGE, canvas.PINK, canvas.SKY)


def cost_block(costs: Sequence[Cost]) -> b.Table:
    rows: list[list[b.Cell]] = []
    for cost in costs:
        name = f"{cost.name} {cost.size_text if cost.modality == 'image' else cost.label}".strip()
        if cost.error:
            rows.append([name, b.Status("bad", cost.error), "", "", ""])
        else:
            grid = "{} × {}".format(*cost.grid) if cost.grid[0] else ""
            rows.append([name, grid, *map(str, (cost.embeddings, cost.bookkeeping, cost.length))])
    modalities = " or ".join(dict.fromkeys(cost.modality for cost in costs))
    head = (modalities, "grid (rows × columns)", "embeddings", "bookkeeping", "length")
    return b.Table(head, rows)


def cost_row(cost: Cost) -> Row:
    duration = {name: getattr(cost, name) for name in ("frames", "seconds") if hasattr(cost, name)}
    return {
        "name": cost.name,
        "width": cost.width,
        "height": cost.height,
        **duration,
        "rows": cost.grid[0],
        "columns": cost.grid[1],
        "embeddings": cost.embeddings,
        "bookkeeping": cost.bookkeeping,
        "length": cost.length,
        "error": cost.error,
    }


@text_view(Costs)
def costs_blocks(costs: Costs) -> list[b.Block]:
    return [cost_block(costs.media), *b.footer(costs.basis)]


@table_view(Costs)
def costs_table(costs: Costs) -> DataFrame:
    return data_frame([{"image": index} | cost_row(cost) for index, cost in enumerate(costs.media)])


@text_view(Comparison)
def comparison_blocks(comparison: Comparison) -> list[b.Block]:
    rows = [
        [curve.model, str(curve.lengths[0]), str(max(curve.lengths))] for curve in comparison.curves
    ]
    table = b.Table(("model", "smallest image (tokens)", "costliest (tokens)"), rows)
    return [b.Banner("info", "Models", comparison.summary), table, *b.footer(comparison.basis)]


@table_view(Comparison)
def comparison_table(comparison: Comparison) -> DataFrame:
    across, down = comparison.shape
    rows = [
        {"model": curve.model, "width": width, "height": width * down // across, "length": length}
        for curve in comparison.curves
        for width, length in zip(curve.widths, curve.lengths, strict=True)
    ]
    return data_frame(rows)


@plot_view(Comparison, "size")
def plot_comparison(comparison: Comparison, ax: Axes | None) -> Figure:
    ax = canvas.axes(ax, 4.6, right=3.3)
    # Models with the same curve share a line, since one line would hide the other.
    models: dict[tuple[tuple[int, ...], ...], list[str]] = {}
    for curve in sorted(comparison.curves, key=lambda curve: -curve.lengths[-1]):
        name = canvas.legible(b.shorten(curve.model, 60)).replace("$", r"\$")
        models.setdefault((curve.widths, curve.lengths), []).append(name)
    colours, markers = cycle((*_COLOURS, canvas.INK)), cycle("os^vDPX*")
    for index, ((widths, lengths), names) in enumerate(models.items()):
        ax.plot(
            widths,
            np.where(np.array(lengths) > 0, lengths, np.nan),
            color=next(colours),
            marker=next(markers),
            markevery=(0.06 * (index % 2), 0.12),
            ms=5,
            lw=1.4,
            label=" and\n".join(names) + f": {lengths[-1]}",
        )
    ax.loglog(base=2)
    ax.xaxis.set_major_formatter("{x:.0f}")
    ax.yaxis.set_major_formatter("{x:.0f}")
    style = {"fontsize": 8.5, "title_fontsize": 9, "frameon": False, "alignment": "left"}
    ax.legend(title="tokens at the largest size", loc="upper left", bbox_to_anchor=(1, 1), **style)
    labels = "width (px, log scale)", "length (tokens, log scale)"
    return canvas.finish(ax, comparison.summary, comparison, *labels)
