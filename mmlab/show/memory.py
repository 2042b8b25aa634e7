"""The views of one GPU's memory: its parts, and how many requests it holds at once."""

from typing import Any

from mmlab.analysis.memory import Load, Memory
from mmlab.core.errors import MmlabError
from mmlab.core.finding import Finding
from mmlab.core.gpus import GIB
from mmlab.core.messages import counted
from mmlab.show import blocks as b
from mmlab.show import canvas
from mmlab.show.canvas import Axes, Figure
from mmlab.show.catalogue import DataFrame, data_frame, plot_view, table_view, text_view
from mmlab.show.verdict import verdict_blocks
from mmlab.simulate.memory.verdict import gib

_PART_STYLES = {
    "weights": (canvas.BLUE, ""),
    "encoder peak": (canvas.ORANGE, "////"),
    "encoder cache": (canvas.RED, "xxxx"),
    "other activations": (canvas.SKY, "\\\\\\\\"),
    "graphs and buffers": (canvas.PINK, "...."),
    "KV cache": (canvas.GREEN, "--"),
}
_LINE_STYLES = ((canvas.BLUE, "-"), (canvas.RED, "--"), (canvas.GREEN, ":"))
_BAR = (0.75, 0.8, 8.0, 0.9)
_OVER_CURVES = (0.75, 0.8, 8.0, 0.55)


def _fixes(finding: Finding, memory: Memory) -> list[b.Block]:
    if not (memory.finding and finding.code == memory.finding.code and memory.cures):
        return []
    rows = [[option.cost, option.fix] for option in memory.cures]
    return [b.Table(("fix, cheapest first", "checked by calculation, not run"), rows)]


def _parts(memory: Memory) -> b.Table:
    low, high = memory.kv_cache_range
    remarks = {
        "weights": f"computing in {memory.dtype}",
        "encoder peak": "on the profiler's largest items",
        "other activations": "the language model or the sampler, beyond that peak",
        "KV cache": "what is left" + (f": {gib(low)} to {gib(high)}" if low != high else ""),
    }
    rows = [[name, gib(size), remarks.get(name, "")] for name, size in memory.parts.items() if size]
    rows.append(["vLLM may use", gib(memory.usable_bytes), f"of {gib(memory.gpu_bytes)}"])
    return b.Table(("on one GPU", "memory", ""), rows)


def _load(load: Load, memory: Memory) -> b.Line:
    text = f"{load.tokens:,} tokens with the answer, in {gib(load.kv_bytes)} of KV cache."
    if load.media_tokens:
        text += f" Images and other media are {load.media_share:.0%} of the tokens."
    if memory.fits:
        text += f" {load.at_once:,} {'would fit' if memory.errors else 'run'} at once"
        if load.at_once == memory.max_num_seqs:
            text += ", the limit set by --max-num-seqs"
        elif load.media_tokens:
            text += f"; the text alone would allow {load.at_once_without_media:,}"
        text += "."
    label = f"Your {counted(load.requests, 'request')}, on average"
    return b.Line(label if load.requests > 1 else "Your request", text)


@text_view(Memory)
def memory_blocks(memory: Memory) -> list[b.Block]:
    longest = (
        f"{memory.max_model_len:,} tokens take {gib(memory.kv_bytes_per_request)} of KV cache, "
        f'so vLLM\'s "Maximum concurrency" is {memory.concurrency:.2f}x.'
    )
    blocks = verdict_blocks(memory, "Enough memory", lambda finding: _fixes(finding, memory))
    blocks += [_parts(memory), b.Line("A full request", longest)]
    if memory.longest_context:
        blocks.append(b.Line("Longest context", f"about {memory.longest_context:,} tokens."))
    if memory.load:
        blocks.append(_load(memory.load, memory))
    return blocks + b.footer(memory.basis)


@table_view(Memory)
def memory_table(memory: Memory) -> DataFrame:
    rows = [(name, size, size / memory.gpu_bytes) for name, size in memory.parts.items()]
    return data_frame(rows, ["part", "bytes", "share"])


def _draw_bar(memory: Memory, ax: Axes) -> None:
    left, usable, whole = 0.0, memory.usable_bytes / GIB, memory.gpu_bytes / GIB
    for name, size in memory.parts.items():
        if size:
            colour, hatch = _PART_STYLES[name]
            style: dict[str, Any] = {"fc": colour, "hatch": hatch, "ec": "white", "lw": 0.5}
            ax.barh(0, size / GIB, 0.6, left, label=f"{name}: {gib(size)}", **style)
            left += size / GIB
    start = left - memory.kv_cache_bytes / GIB
    end = start + memory.kv_bytes_per_request / GIB
    label = f"one request of {memory.max_model_len:,} tokens: {gib(memory.kv_bytes_per_request)}"
    ax.plot([start, end], [-0.45] * 2, "-|", color=canvas.INK, lw=2.5, ms=8, label=label)
    low, high = (size / GIB for size in memory.kv_cache_range)
    if low != high:
        label = f"range of the estimate: {low:.1f} to {high:.1f} GiB left"
        ax.plot(
            [usable - high, usable - low], [0.45] * 2, "-o", color=canvas.GREY, ms=3, label=label
        )
    ax.axvline(usable, color=canvas.INK, linestyle="--", label=f"vLLM may use {usable:.1f} GiB")
    ax.axvline(whole, color=canvas.INK, label=f"the GPU has {whole:.1f} GiB")
    ax.set(xlim=(0, 1.02 * max(whole, end)), ylim=(-0.65, 0.65), yticks=[])
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.set_xlabel("memory of one GPU (GiB)", fontsize=10)
    place: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1.02), "ncols": 3}
    ax.legend(handles=[*ax.containers, *ax.lines], fontsize=8.5, frameon=False, **place)


def _draw_curves(memory: Memory, by_size: Axes, by_tiles: Axes) -> None:
    assert memory.by_tiles
    for curve, (colour, dashes) in zip(memory.by_size, _LINE_STYLES, strict=True):
        by_size.step(curve.x, curve.at_once, dashes, where="post", color=colour, label=curve.name)
    by_size.set_xscale("log")
    sides = (256, 512, 1024, 2048, 4096, 8192)
    by_size.set_xticks(sides, [str(side) for side in sides])
    by_size.minorticks_off()
    by_size.legend(fontsize=8, frameon=False, loc="lower left", ncols=3, columnspacing=1)
    by_size.set_xlabel("each image's longer side (px), for three shapes", fontsize=10)
    by_size.set_ylabel("requests at once", fontsize=10)
    by_tiles.plot(memory.by_tiles.x, memory.by_tiles.at_once, "-o", color=canvas.BLUE, ms=3)
    by_tiles.set_xlabel(f"{memory.by_tiles.name}s per image", fontsize=10)
    by_tiles.locator_params("x", nbins=6, integer=True, min_n_ticks=1)
    for ax in (by_size, by_tiles):
        ax.spines[["top", "right"]].set_visible(False)
        ax.set_ylim(0, 1.08 * max(*memory.by_tiles.at_once, *memory.by_size[0].at_once, 1))
        ax.locator_params("y", nbins=4, integer=True)


def _has_curves(memory: Memory) -> bool:
    return memory.by_tiles is not None and any(memory.by_tiles.at_once)


@plot_view(Memory, "memory")
def plot_memory(memory: Memory, ax: Axes | None) -> Figure:
    """Draw the bar, and under it the curves if the images' size changes how many requests run."""
    if not memory.by_tiles or len(set(memory.by_tiles.at_once)) < 2:
        return plot_bar(memory, ax)
    places = [_OVER_CURVES, (0.75, 1.95, 3.9, 1.3), (5.15, 1.95, 3.6, 1.3)]
    bar, by_size, by_tiles = canvas.panels(ax, places)
    _draw_bar(memory, bar)
    _draw_curves(memory, by_size, by_tiles)
    return canvas.finish(ax or bar, memory.answer, memory)


@plot_view(Memory, "bar")
def plot_bar(memory: Memory, ax: Axes | None) -> Figure:
    (bar,) = canvas.panels(ax, [_BAR])
    _draw_bar(memory, bar)
    return canvas.finish(ax or bar, memory.answer, memory)


@plot_view(Memory, "concurrency")
def plot_concurrency(memory: Memory, ax: Axes | None) -> Figure:
    if not memory.by_tiles or not _has_curves(memory):
        raise MmlabError(
            "There is no curve to draw: no request with an image runs here, or the model has no "
            'formula for its images. Plot "bar" instead.'
        )
    by_size, by_tiles = canvas.panels(ax, [(0.75, 0, 3.9, 2.6), (5.15, 0, 3.6, 2.6)])
    _draw_curves(memory, by_size, by_tiles)
    most, fewest = max(memory.by_tiles.at_once), min(memory.by_tiles.at_once)
    title = f"{most} requests run at once with the smallest images, and {fewest} with the largest."
    if most == fewest:
        title = f"{most} requests run at once, whatever the size of their images."
    return canvas.finish(ax or by_size, title, memory)
