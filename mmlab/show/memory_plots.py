"""A GPU's memory as a stacked bar, and the requests that it holds against the images' size."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from mmlab.analysis.memory import Memory
from mmlab.core.errors import MmlabError
from mmlab.show import canvas as c
from mmlab.simulate.memory.flags import GIB
from mmlab.simulate.memory.verdict import gib

_STYLES = {
    "weights": (c.BLUE, ""),
    "encoder peak": (c.ORANGE, "////"),
    "encoder cache": (c.RED, "xxxx"),
    "other activations": (c.SKY, "\\\\\\\\"),
    "graphs and buffers": (c.PINK, "...."),
    "KV cache": (c.GREEN, "--"),
}
_LINES = ((c.BLUE, "-"), (c.RED, "--"), (c.GREEN, ":"))


def _draw_bar(memory: Memory, ax: Axes) -> None:
    left, usable, whole = 0.0, memory.usable_bytes / GIB, memory.gpu_bytes / GIB
    for name, size in memory.parts.items():
        if size:
            colour, hatch = _STYLES[name]
            style = {"facecolor": colour, "hatch": hatch, "edgecolor": "white", "linewidth": 0.5}
            ax.barh(0, size / GIB, 0.6, left, label=f"{name}: {gib(size)}", **style)  # type: ignore[arg-type]
            left += size / GIB
    start = left - memory.kv_cache_bytes / GIB
    end = start + memory.kv_bytes_per_request / GIB
    label = f"one request of {memory.max_model_len:,} tokens: {gib(memory.kv_bytes_per_request)}"
    ax.plot([start, end], [-0.45] * 2, "-|", color=c.INK, linewidth=2.5, markersize=8, label=label)
    low, high = (each / GIB for each in memory.kv_cache_range)
    if low != high:
        label = f"range of the estimate: {low:.1f} to {high:.1f} GiB left"
        ax.plot([usable - high, usable - low], [0.45] * 2, "-o", color=c.GREY, ms=3, label=label)
    ax.axvline(usable, color=c.INK, linestyle="--", label=f"vLLM may use {usable:.1f} GiB")
    ax.axvline(whole, color=c.INK, label=f"the GPU has {whole:.1f} GiB")
    ax.set(xlim=(0, 1.02 * max(whole, end)), ylim=(-0.65, 0.65), yticks=[])
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.set_xlabel("memory of one GPU (GiB)", fontsize=10)
    place: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1.02), "ncols": 3}
    ax.legend(handles=[*ax.containers, *ax.lines], fontsize=8.5, frameon=False, **place)


def _draw_curves(memory: Memory, by_size: Axes, by_tiles: Axes) -> None:
    assert memory.by_tiles
    for curve, (colour, dashes) in zip(memory.by_size, _LINES, strict=True):
        by_size.step(curve.x, curve.at_once, dashes, where="post", color=colour, label=curve.name)
    by_size.set_xscale("log")
    sides = (256, 512, 1024, 2048, 4096, 8192)
    by_size.set_xticks(sides, [str(side) for side in sides])
    by_size.xaxis.set_minor_formatter(NullFormatter())
    by_size.legend(title="shape", fontsize=8, title_fontsize=8, frameon=False)
    by_size.set_xlabel("each image's long side (pixels)", fontsize=10)
    by_size.set_ylabel("requests at once", fontsize=10)
    by_tiles.plot(memory.by_tiles.x, memory.by_tiles.at_once, "-o", color=c.BLUE, markersize=3)
    by_tiles.set_xlabel(f"{memory.by_tiles.name}s in each image", fontsize=10)
    by_tiles.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    for ax in (by_size, by_tiles):
        ax.spines[["top", "right"]].set_visible(False)
        ax.set_ylim(0, 1.08 * max(*memory.by_tiles.at_once, *memory.by_size[0].at_once, 1))
        ax.yaxis.set_major_locator(MaxNLocator(5, integer=True))


def _has_curves(memory: Memory) -> bool:
    return memory.by_tiles is not None and any(memory.by_tiles.at_once)


def plot_bar(memory: Memory, ax: Axes | None) -> Figure:
    (bar,) = c.panels(ax, [(0.75, 0.8, 8.0, 0.9)])
    _draw_bar(memory, bar)
    return c.finish(ax or bar, memory.summary, memory)


def plot_memory(memory: Memory, ax: Axes | None) -> Figure:
    """The bar, and under it the curves where any request runs."""
    if not _has_curves(memory):
        return plot_bar(memory, ax)
    places = [(0.75, 0.8, 8.0, 0.9), (0.75, 2.45, 3.9, 2.0), (5.15, 2.45, 3.6, 2.0)]
    bar, by_size, by_tiles = c.panels(ax, places)
    _draw_bar(memory, bar)
    _draw_curves(memory, by_size, by_tiles)
    return c.finish(ax or bar, memory.summary, memory)


def plot_concurrency(memory: Memory, ax: Axes | None) -> Figure:
    if not memory.by_tiles or not _has_curves(memory):
        raise MmlabError(
            "There is no curve to draw: no request with an image runs here, or the model has no "
            'formula for its images. Plot "bar" instead.'
        )
    by_size, by_tiles = c.panels(ax, [(0.75, 0, 3.9, 2.6), (5.15, 0, 3.6, 2.6)])
    _draw_curves(memory, by_size, by_tiles)
    most, fewest = max(memory.by_tiles.at_once), min(memory.by_tiles.at_once)
    title = f"{most} requests run at once with the smallest images, and {fewest} with the largest."
    if most == fewest:
        title = f"{most} requests run at once, whatever the size of their images."
    return c.finish(ax or by_size, title, memory)
