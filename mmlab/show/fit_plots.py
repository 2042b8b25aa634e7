"""Figures of one fit: by tile count, by size, over the image, step by step, and by release."""

import math
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from mmlab.analysis.budget import Fit
from mmlab.analysis.charts import Charts
from mmlab.core.errors import MmlabError
from mmlab.core.messages import counted
from mmlab.show import canvas
from mmlab.show.blocks import GLYPHS
from mmlab.show.budget import OUTCOMES, release_spans, verdict_of
from mmlab.show.patches_plot import Placed, draw_regions, fitted, reach
from mmlab.simulate.scheduler import beside_text


def charts_of(fit: Fit) -> Charts:
    if fit.charts is None:
        raise MmlabError("This result was stored without its figures. Draw it with mmlab.plot.")
    return fit.charts


def verdict_sentence(fit: Fit) -> str:
    """The verdict with which each figure opens, so that none can say otherwise."""
    image, cause = f"Your {fit.cost.width}×{fit.cost.height} image", fit.verdict.cause
    if cause in ("encoder-hang", "encoder-rejected") and fit.charge > fit.budget:
        verb = "hangs" if cause == "encoder-hang" else "is refused"
        over = f"{fit.charge - fit.budget} over the encoder budget of {fit.budget}"
        return f"{image} {verb}: it is charged {fit.charge}, {over}."
    if fit.outcome != "ok":
        return fit.summary
    if fit.limits.runs_v0:
        return f"{image} runs: the V0 engine has no encoder budget."
    budget = fit.budget if fit.limits.profiled else f"at least {fit.budget}"
    return f"{image} runs: it is charged {fit.charge}, within the encoder budget of {budget}."


def _limit(fit: Fit) -> tuple[int, str] | None:
    """The line that explains the verdict, with its name."""
    if fit.verdict.cause == "context-overflow":
        room = max(0, fit.limits.max_model_len - 1 - (fit.total - fit.cost.length))
        return room, f"room for this image in max_model_len: {room}"
    if fit.limits.runs_v0 or fit.cost.error:
        return None
    if not fit.limits.profiled:
        return fit.budget, f"batch {fit.budget}; budget not checked"
    return fit.budget, f"encoder budget {fit.budget}"


def _limit_line(ax: Axes, fit: Fit, highest: float) -> None:
    """Drawn where it is near enough to the data to be seen with them."""
    if limit := _limit(fit):
        level, label = limit
        if level <= 3.4 * highest:
            highest = max(highest, level)
        else:
            label += " (above the chart)"
        ax.axhline(level, color=canvas.RED, linestyle="--", linewidth=1.3, label=label)
    ax.set_ylim(0, max(highest, 1) * 1.12)


def _counts_length(fit: Fit) -> bool:
    """Whether the limit that is drawn holds an image's length, and not only its embeddings."""
    is_context = fit.verdict.cause == "context-overflow"
    return is_context or fit.limits.runs_v0 or fit.limits.scheduler_charges == "length"


def _stack(ax: Axes, x: Any, embeddings: Any, lengths: Any, is_charged: bool) -> None:
    """Stacked bars as two collections, which draw several times as fast as `ax.bar`'s patches."""
    layers = [(0 * embeddings, embeddings, canvas.SKY, "embeddings")]
    if is_charged and (lengths > embeddings).any():
        layers.append((embeddings, lengths, canvas.INK, "bookkeeping tokens"))
    elif (lengths > embeddings).any():
        layers.append((embeddings, lengths, "#D0D0D0", "bookkeeping, not charged"))
    for low, high, colour, label in layers:
        corners = [(x - 0.4, low), (x + 0.4, low), (x + 0.4, high), (x - 0.4, high)]
        bars = np.transpose(corners, (2, 0, 1)).tolist()
        ax.add_collection(PolyCollection(bars, facecolor=colour, label=label), autolim=False)
    ax.set_xlim(x[0] - 0.8, x[-1] + 0.8)


def _enlarge(ax: Axes, fit: Fit) -> None:
    """The top of the user's own bar, where a few bookkeeping tokens can decide."""
    carried, top = fit.cost.embeddings, fit.cost.length
    zoom, span = ax.inset_axes((1.16, 0, 0.3, 0.92)), max(top - carried, 4)
    _stack(zoom, np.zeros(1), np.array([carried]), np.array([top]), _counts_length(fit))
    if limit := _limit(fit):
        zoom.axhline(limit[0], color=canvas.RED, linestyle="--", linewidth=1.3)
    zoom.set(xlim=(-0.5, 1.5), ylim=(max(0, carried - span), top + span / 2), xticks=[])
    zoom.set_yticks(sorted({carried, top}))
    zoom.set_xlabel("the top of your bar", fontsize=9)
    zoom.spines[["top", "right"]].set_visible(False)
    style: dict[str, Any] = {"ha": "left", "fontsize": 13, "bbox": canvas.LABEL}
    canvas.write(zoom, 0.5, (top + carried) / 2, f"+{top - carried}", **style)


def plot_tiles(fit: Fit, ax: Axes | None) -> Figure:
    charts, cost = charts_of(fit), fit.cost
    series = charts.by_tiles
    bars = dict(
        zip(series.x.tolist(), zip(series.embeddings, series.lengths, strict=True), strict=True)
    )
    own = cost.embeddings if series.name == "embeddings" else cost.grid[0] * cost.grid[1]
    if not cost.error:
        bars[own] = cost.embeddings, cost.length
    counts, x = sorted(bars), np.arange(len(bars))
    embeddings, lengths = np.array([bars[each] for each in counts]).T
    ax = canvas.axes(ax, right=2.75 if cost.bookkeeping else 0.3)
    _stack(ax, x, embeddings, lengths, _counts_length(fit))
    title = verdict_sentence(fit)
    if not cost.error:
        canvas.star(ax, counts.index(own), cost.length if _counts_length(fit) else cost.embeddings)
    if cost.bookkeeping:
        title += (
            f" The image is {cost.embeddings} embeddings + {cost.bookkeeping} bookkeeping tokens"
        )
        title += "." if _counts_length(fit) else ", which are not charged."
    _limit_line(ax, fit, lengths.max())
    room = canvas.size_of(ax)[0] / (0.085 * len(str(counts[-1])) + 0.12)
    every = math.ceil(len(counts) / room)
    ax.set_xticks(x[::every], map(str, counts[::every]))
    canvas.legend_above(ax, columns=4)
    if cost.bookkeeping:
        _enlarge(ax, fit)
    return canvas.finish(ax, title, fit, series.name, "tokens")


def plot_size(fit: Fit, ax: Axes | None) -> Figure:
    shapes, cost, by_length = charts_of(fit).by_shape, fit.cost, _counts_length(fit)
    styles = zip(
        ("-", "--", "-.", ":"), (canvas.BLUE, canvas.GREEN, canvas.PINK, canvas.ORANGE), strict=True
    )
    own, limit = cost.length if by_length else cost.embeddings, _limit(fit)
    ax, highest, over = canvas.axes(ax), own, []
    for shape, (style, colour) in zip(shapes, styles, strict=True):
        tokens = shape.lengths if by_length else shape.embeddings
        ax.step(shape.x, tokens, style, where="post", color=colour, label=shape.name, lw=1.8)
        highest = max(highest, tokens.max())
        if limit and (tokens > limit[0]).any():
            over.append(shape.name)
    if not cost.error:
        canvas.star(ax, max(cost.width, cost.height), own)
    _limit_line(ax, fit, highest)
    ax.set_xscale("log", base=2)
    ticks = 2 ** np.arange(6, int(np.log2(shapes[0].x[-1])) + 1)
    ax.set_xticks(ticks, map(str, ticks))
    ax.minorticks_off()
    canvas.legend_above(ax, columns=6)
    title = verdict_sentence(fit)
    if over:
        title += f" Large {', '.join(over)} images are over the line."
    ylabel = "length (tokens)" if by_length else "embeddings (tokens)"
    return canvas.finish(ax, title, fit, "longer side (px, log scale), for four shapes", ylabel)


def plot_image(fit: Fit, ax: Axes | None) -> Figure:
    patches, cost = charts_of(fit).patches, fit.cost
    if cost.error:
        raise MmlabError(f"There is no grid to draw. {cost.error}")
    placed = list(map(Placed, patches.regions, patches.region_names()))
    parts = [each for each in placed if each.region.is_part]
    right, bottom = reach(patches, parts or placed)
    if ax is None:
        (ax,) = canvas.panels(None, [(0.85, 0, *fitted((right, bottom), 7.8, 3.8))])
    draw_regions(ax, fit.images[fit.focus], patches, parts or placed)
    title = f"{cost}."
    if not placed:
        title = (
            f"{cost.width}×{cost.height}: {cost.embeddings} embeddings in {cost.length} tokens. "
            "Their boxes are unknown: mmlab has no formula for how this model cuts an image."
        )
    if parts:
        title += " The model also gets the whole image, scaled down."
    if right > cost.width * 1.01 or bottom > cost.height * 1.01:
        title += " Dots are padding."
    return canvas.finish(ax, title, fit, "x (px)", "y (px)")


def plot_scheduler(fit: Fit, ax: Axes | None) -> Figure:
    is_scheduled = fit.outcome == "ok" and fit.verdict.progress
    if not is_scheduled and fit.outcome != "hang":
        raise MmlabError(f"The V1 scheduler never sees this request. {fit.summary}")
    kind = fit.cost.modality
    steps = beside_text(fit.verdict.progress, fit.total, fit.limits.batch)
    shown: list[Any] = list(steps) if len(steps) <= 8 else [*steps[:2], None, *steps[-5:]]
    ax = canvas.axes(ax, 3.2, left=1.15)
    for x, step in enumerate(shown):
        for y, work in enumerate((step.image, step.text) if step else ()):
            tone: Any = {"stalled": "bad", "done": "good"}.get(work.state, "info")
            state = work.state if tone == "info" else f"{GLYPHS[tone]} {work.state}"
            read = f"{100 * work.computed // work.prompt}% read"
            text = f"{state}\n+{counted(work.tokens, 'token')}\n{read}"
            if work.state:
                canvas.tile(ax, x, y, tone, text, fontsize=9 if len(shown) <= 6 else 7.5)
    ax.set_xticks(range(len(shown)), [str(step.number) if step else "…" for step in shown])
    ax.set_yticks((0, 1), (f"request with\nthe {kind}", "text request\nbehind it"))
    ax.set(xlim=(-0.5, len(shown) - 0.5), ylim=(1.5, -0.5))
    canvas.bare(ax)
    reading = counted(len(fit.verdict.progress), "step")
    title = (
        f"The {kind} request stops at its {kind} and still counts as running, while the text "
        "request behind it finishes."
        if fit.outcome == "hang"
        else f"The {kind} is encoded, the prompt is read in {reading}, and both requests finish."
    )
    return canvas.finish(ax, title, fit, "scheduler step")


def plot_releases(fit: Fit, ax: Axes | None) -> Figure:
    spans = [
        list(group) for _, group in groupby(fit.by_release, lambda r: (r.cause, r.charge, r.budget))
    ]
    ax = canvas.axes(ax, 1.55 + 0.38 * len(spans), left=1.7)
    for y, span in enumerate(spans):
        first, tone = span[0], OUTCOMES[span[0].outcome][0]
        canvas.tile(ax, 0, y, tone, "")
        canvas.write(ax, -0.455, y, f"{GLYPHS[tone]} {verdict_of(first.cause)}", ha="left")
        budget = f"at least {first.budget}" if first.cause == "not-checked" else first.budget
        canvas.write(ax, -0.1, y, f"charged {first.charge}, budget {budget}", ha="left")
        if any(each.release == fit.release for each in span):
            canvas.write(ax, 0.455, y, "◀ your release", ha="right", weight="bold")
    names = [" to ".join(dict.fromkeys((span[0].release, span[-1].release))) for span in spans]
    ax.set_yticks(range(len(spans)), names)
    ax.set(xlim=(-0.475, 0.475), ylim=(len(spans) - 0.5, -0.5), xticks=[])
    canvas.bare(ax)
    faults = [
        f"{verdict_of(cause)} on {' to '.join(dict.fromkeys((first, last)))}"
        for first, last, cause in release_spans(fit)
        if cause
    ]
    title = f"{fit.cost.size_text}: {'; '.join(faults) or 'fits on every release'}."
    return canvas.finish(ax, title, fit, "vLLM releases, with the same flags and GPU")
