"""The views of a fit, which is a request against the encoder budget."""

import math
from collections.abc import Sequence
from itertools import dropwhile, groupby
from typing import Any

import numpy as np

from mmlab.analysis.budget import Charts, Fit
from mmlab.analysis.budget_map import BudgetMap
from mmlab.core.errors import MmlabError
from mmlab.core.finding import Finding
from mmlab.core.messages import counted
from mmlab.show import blocks as b
from mmlab.show import canvas
from mmlab.show.budget_map import MAP_AXES, draw_map, map_title
from mmlab.show.canvas import Axes, Figure
from mmlab.show.catalogue import DataFrame, data_frame, plot_view, table_view, text_view
from mmlab.show.cost import cost_block, cost_row
from mmlab.show.patches import UNKNOWN_BOXES, Placed, draw_regions, fit_into, padded_size
from mmlab.show.verdict import cause_status, earned, verdict_blocks
from mmlab.show.video_map import draw_video_map
from mmlab.simulate.scheduler import beside_text

_SHAPE_STYLES = (
    ("-", canvas.BLUE),
    ("--", canvas.GREEN),
    ("-.", canvas.PINK),
    (":", canvas.ORANGE),
)
_LIMIT_STYLE: dict[str, Any] = {"color": canvas.RED, "linestyle": "--", "linewidth": 1.3}
_STEP_TONES: dict[str, b.Tone] = {"stalled": "bad", "done": "good"}


def _sizes(sizes: Sequence[tuple[int, int]]) -> str:
    distinct = [f"{width}×{height}" for width, height in dict.fromkeys(sizes)]
    return ", ".join(distinct if len(distinct) <= 6 else [*distinct[:6], "…"])


def _fixes(finding: Finding, fit: Fit) -> list[b.Block]:
    """Return the fixes that the fit has calculated, if this is the finding that stops it."""
    if finding.code != fit.verdict.cause or fit.outcome == "not checked":
        return []
    fixes: list[b.Block] = []
    if fit.flags:
        fixes.append(b.Line("Smallest flag change", fit.deployment.spell(fit.flags)))
    if fit.nearest_sizes:
        text = _sizes(fit.nearest_sizes)
        if fit.scaled_sizes and fit.scaled_sizes != fit.nearest_sizes:
            text += f", or {_sizes(fit.scaled_sizes)} with the same aspect ratio"
        fixes.append(b.Line("Nearest size that works", text))
    for text in fit.video_cures:
        fixes.append(b.Line("Or" if fixes else "Fix", f"{text}."))
    if fit.next_working_release:
        text = fit.next_working_release
        later = dropwhile(lambda row: row.release != fit.next_working_release, fit.later_releases)
        if failing := next((row.release for row in later if row.outcome != "ok"), None):
            text += f", although it fails again on {failing}"
        fixes.append(b.Line("Next release that works", text))
    return fixes


def _limits(fit: Fit) -> list[b.Block]:
    limits = fit.limits
    context = f"{fit.total} of {limits.max_model_len} tokens, {sum(fit.gaps)} of them text."
    if not limits.profiled:
        budget = f"at least the batch size, {limits.batch}. `verify` measures the exact budget."
    elif limits.runs_v0:
        return [b.Line("Context", context)]
    else:
        budget = (
            f"{limits.budget} = max(batch {limits.batch}, the profiler's largest "
            f"{limits.largest_modality} {limits.largest_item}). The profiler counts "
            f"{limits.profiler_counts}; the scheduler charges {limits.scheduler_charges}."
        )
    return [b.Line("Encoder budget", budget), b.Line("Context", context)]


@text_view(Fit)
def fit_blocks(fit: Fit) -> list[b.Block]:
    verdict = verdict_blocks(fit, "Runs", lambda finding: _fixes(finding, fit))
    costs = cost_block(list(dict.fromkeys(fit.costs))[:8])
    return [*verdict, costs, *_limits(fit), *b.footer(fit.basis)]


@table_view(Fit)
def fit_table(fit: Fit) -> DataFrame:
    request = {"budget": fit.budget, "outcome": fit.outcome, "cause": fit.verdict.cause}
    rows = [
        {"image": index, **cost_row(cost), "charge": fit.limits.charge(cost), **request}
        for index, cost in enumerate(fit.costs)
    ]
    return data_frame(rows)


def _has_only_images(fit: Fit) -> bool:
    return not fit.clips


def _charts(fit: Fit) -> Charts:
    if fit.charts is None:
        raise MmlabError("This result was stored without its figures. Draw it with mmlab.plot.")
    return fit.charts


def _budget(fit: Fit) -> str:
    return f"{fit.budget}" if fit.limits.profiled else f"at least {fit.budget}"


def _image_sentence(fit: Fit) -> str:
    """Return how the image compares with the budget, unless the verdict says why it fails."""
    if fit.outcome != "ok":
        return ""
    image = f"Your {fit.cost.size_text} image"
    if fit.limits.runs_v0:
        return f"{image} fits: the V0 engine has no encoder budget."
    return f"{image} is charged {fit.charge} tokens, within the encoder budget of {_budget(fit)}."


def _exceeds_batch(fit: Fit) -> bool:
    """Return whether the image hangs within the budget, since no step can hold all of it."""
    is_whole = fit.limits.whole_items and fit.cost.length > fit.limits.batch
    return fit.outcome == "hang" and is_whole and fit.charge <= fit.budget


def _limit(fit: Fit) -> tuple[int, str] | None:
    """Return the limit that decides the outcome, with its label."""
    if fit.verdict.cause == "context-overflow":
        room = max(0, fit.limits.max_model_len - 1 - (fit.total - fit.cost.length))
        return room, f"room for this image in max_model_len: {room}"
    if _exceeds_batch(fit):
        return fit.limits.batch, f"batch {fit.limits.batch}"
    if fit.limits.runs_v0 or fit.cost.error:
        return None
    if not fit.limits.profiled:
        return fit.budget, f"batch {fit.budget}; budget not checked"
    return fit.budget, f"encoder budget {fit.budget}"


def _draw_limit(ax: Axes, fit: Fit, highest: float) -> None:
    """Draw the limit, and extend the y axis to it unless that would flatten the data."""
    if limit := _limit(fit):
        level, label = limit
        if level <= 3.4 * highest:
            highest = max(highest, level)
        else:
            label += " (above the chart)"
        ax.axhline(level, label=label, **_LIMIT_STYLE)
    ax.set_ylim(0, max(highest, 1) * 1.12)


def _is_about_budget(fit: Fit) -> bool:
    is_context = fit.verdict.cause == "context-overflow"
    return not (is_context or fit.limits.runs_v0 or _exceeds_batch(fit))


def _counts_length(fit: Fit) -> bool:
    """Return whether the limit applies to an image's whole length, or only to its embeddings."""
    return not _is_about_budget(fit) or fit.limits.scheduler_charges == "length"


def _counted_tokens(fit: Fit) -> int:
    return fit.charge if _is_about_budget(fit) else fit.cost.length


def _draw_bars(ax: Axes, x: Any, embeddings: Any, lengths: Any, is_charged: bool) -> None:
    """Draw stacked bars as two collections, which is several times faster than `ax.bar`."""
    from matplotlib.collections import PolyCollection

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


def _draw_zoom(ax: Axes, fit: Fit) -> None:
    """Enlarge the top of the user's bar, where a few bookkeeping tokens can make the difference."""
    embeddings, top = fit.cost.embeddings, fit.cost.length
    zoom, span = ax.inset_axes((1.16, 0, 0.3, 0.92)), max(top - embeddings, 4)
    _draw_bars(zoom, np.zeros(1), np.array([embeddings]), np.array([top]), _counts_length(fit))
    if limit := _limit(fit):
        zoom.axhline(limit[0], **_LIMIT_STYLE)
    zoom.set(xlim=(-0.5, 1.5), ylim=(max(0, embeddings - span), top + span / 2), xticks=[])
    zoom.set_yticks(sorted({embeddings, top}))
    zoom.set_xlabel("the top of your bar", fontsize=9)
    zoom.spines[["top", "right"]].set_visible(False)
    style: dict[str, Any] = {"ha": "left", "fontsize": 13, "bbox": canvas.LABEL}
    canvas.write(zoom, 0.5, (top + embeddings) / 2, f"+{top - embeddings}", **style)


@plot_view(Fit, "tiles", when=_has_only_images)
def plot_tiles(fit: Fit, ax: Axes | None) -> Figure:
    series, cost = _charts(fit).by_tiles, fit.cost
    heights = zip(series.embeddings, series.lengths, strict=True)
    bars = dict(zip(series.x.tolist(), heights, strict=True))
    your_bar = cost.embeddings if series.name == "embeddings" else cost.grid[0] * cost.grid[1]
    if not cost.error:
        bars[your_bar] = cost.embeddings, cost.length
    counts, x = sorted(bars), np.arange(len(bars))
    embeddings, lengths = np.array([bars[count] for count in counts]).T
    ax = canvas.axes(ax, 3.5, right=2.75 if cost.bookkeeping else 0.3)
    _draw_bars(ax, x, embeddings, lengths, _counts_length(fit))
    title = _image_sentence(fit)
    if not cost.error:
        canvas.star(ax, counts.index(your_bar), _counted_tokens(fit))
    if cost.bookkeeping:
        title += f" The image is {cost.embeddings} embeddings + {cost.bookkeeping} bookkeeping"
        uncharged = cost.length - _counted_tokens(fit)
        if uncharged == cost.bookkeeping:
            title += " tokens, which are not charged."
        else:
            title += f" tokens, {uncharged} of them not charged." if uncharged else " tokens."
    _draw_limit(ax, fit, lengths.max())
    room = canvas.size_of(ax)[0] / (0.085 * len(str(counts[-1])) + 0.12)
    every = math.ceil(len(counts) / room)
    ax.set_xticks(x[::every], map(str, counts[::every]))
    canvas.legend_above(ax, columns=4)
    if cost.bookkeeping:
        _draw_zoom(ax, fit)
    return canvas.finish(ax, title, fit, series.name, "tokens")


@plot_view(Fit, "map", when=_has_only_images)
def plot_map(fit: Fit, ax: Axes | None) -> Figure:
    charts = _charts(fit)
    arrays: dict[str, Any] = charts.map_arrays()
    sizes = BudgetMap(
        basis=fit.basis,
        deployment=fit.deployment,
        limits=fit.limits,
        text_tokens=fit.total - fit.cost.length,
        unit=charts.unit,
        common=charts.common,
        causes=charts.causes,
        **arrays,
    )
    ax = draw_map(sizes, ax, starred=(fit.cost.width, fit.cost.height))
    title = f"{_image_sentence(fit)} {map_title(sizes)} The star is your image."
    return canvas.finish(ax, title, fit, *MAP_AXES)


@plot_view(Fit, "size", when=_has_only_images)
def plot_size(fit: Fit, ax: Axes | None) -> Figure:
    shapes, cost, by_length = _charts(fit).by_shape, fit.cost, _counts_length(fit)
    ax, limit = canvas.axes(ax), _limit(fit)
    highest, over = _counted_tokens(fit), []
    uncharged = cost.length - highest  # newlines that some releases leave out of an image's range
    for shape, (style, colour) in zip(shapes, _SHAPE_STYLES, strict=True):
        tokens = np.maximum(shape.lengths - uncharged, 0) if by_length else shape.embeddings
        ax.step(shape.x, tokens, style, where="post", color=colour, label=shape.name, lw=1.8)
        highest = max(highest, tokens.max())
        if limit and (tokens > limit[0]).any():
            over.append(shape.name)
    if not cost.error:
        canvas.star(ax, max(cost.width, cost.height), _counted_tokens(fit))
    _draw_limit(ax, fit, highest)
    ax.set_xscale("log", base=2)
    ticks = 2 ** np.arange(6, int(np.log2(shapes[0].x[-1])) + 1)
    ax.set_xticks(ticks, map(str, ticks))
    ax.minorticks_off()
    canvas.legend_above(ax, columns=6)
    title = _image_sentence(fit)
    if over:
        title += f" Large images exceed the limit at {' and '.join(over)}."
    xlabel = "longer side (px, log scale), for four aspect ratios"
    ylabel = "length (tokens)" if by_length else "embeddings (tokens)"
    return canvas.finish(ax, title, fit, xlabel, ylabel)


@plot_view(Fit, "image", when=_has_only_images)
def plot_image(fit: Fit, ax: Axes | None) -> Figure:
    patches, cost = _charts(fit).patches, fit.cost
    if cost.error:
        raise MmlabError(f"There is no grid to draw. {cost.error}")
    placed = list(map(Placed, patches.regions, patches.region_names()))
    parts = [item for item in placed if item.region.is_part]
    right, bottom = padded_size(patches, parts or placed)
    if ax is None:
        (ax,) = canvas.panels(None, [(0.85, 0, *fit_into((right, bottom), 7.8, 3.1))])
    draw_regions(ax, fit.images[fit.focus], patches, parts or placed)
    title = f"{cost}."
    if not placed:
        title = f"{cost.size_text}: {cost.embeddings} embeddings in {cost.length} tokens. "
        title += UNKNOWN_BOXES
    if parts:
        title += " The model also gets the whole image, scaled down."
    if right > cost.width * 1.01 or bottom > cost.height * 1.01:
        title += " Dots are padding."
    return canvas.finish(ax, title, fit, "x (px)", "y (px)")


@plot_view(Fit, "frames", when=lambda fit: fit.clips)
def plot_frames(fit: Fit, ax: Axes | None) -> Figure:
    plane, cost = fit.video_map, fit.video_cost
    if plane is None or cost is None:
        raise MmlabError(f"There is no video cost to draw. {fit.summary}")
    size = f"{cost.width}×{cost.height}"
    max_frames = plane.most_frames[plane.sizes.index((cost.width, cost.height))]
    if max_frames == plane.frames[-1]:
        limit = f"At {size}, every number of frames shown fits"
    elif max_frames:
        limit = f"At {size}, up to {max_frames} frames fit"
    else:
        limit = f"No {size} video fits"
    title = f"{limit}."
    if fit.outcome == "ok" and not fit.limits.runs_v0:  # otherwise the verdict has the figures
        title += (
            f" Your video is charged {fit.limits.charge(cost)} tokens, within the encoder budget"
        )
        title += f" of {_budget(fit)}."
    labels = "frames that reach the processor (log scale)", "resolution (px)"
    return canvas.finish(draw_video_map(plane, cost, ax), title, fit, *labels)


@plot_view(Fit, "scheduler")
def plot_scheduler(fit: Fit, ax: Axes | None) -> Figure:
    is_scheduled = fit.outcome == "ok" and fit.verdict.progress
    if not is_scheduled and fit.outcome != "hang":
        raise MmlabError(f"The V1 scheduler never sees this request. {fit.summary}")
    kind = fit.cost.modality
    steps = beside_text(fit.verdict.progress, fit.total, fit.limits.batch)
    shown: list[Any] = list(steps) if len(steps) <= 8 else [*steps[:2], None, *steps[-5:]]
    ax = canvas.axes(ax, 3.2, left=1.15)
    for x, step in enumerate(shown):
        if step is None:  # stands for the steps that are left out
            continue
        for y, work in enumerate((step.image, step.text)):
            if not work.state:
                continue
            status = earned(b.Status(_STEP_TONES.get(work.state, "info"), work.state), fit)
            state = status.text if status.tone == "info" else status
            prefilled = f"{100 * work.computed // work.prompt}% prefilled"
            text = f"{state}\n+{counted(work.tokens, 'token')}\n{prefilled}"
            canvas.tile(ax, x, y, status.tone, text, fontsize=9 if len(shown) <= 6 else 7.5)
    numbers = [str(step.number) if step else "…" for step in shown]
    canvas.label_grid(ax, numbers, (f"request with\nthe {kind}", "text request\nbehind it"))
    if fit.outcome == "hang":
        title = f"The {kind} request stops at its {kind} and still counts as running, "
        title += "while the text request behind it finishes."
    else:
        prefill = counted(len(fit.verdict.progress), "step")
        title = f"The {kind} is encoded, the prefill takes {prefill}, and both requests finish."
    return canvas.finish(ax, title, fit, "scheduler step")


@plot_view(Fit, "releases")
def plot_releases(fit: Fit, ax: Axes | None) -> Figure:
    groups = groupby(fit.by_release, lambda row: (row.cause, row.charge, row.budget))
    spans = [list(rows) for _, rows in groups]
    ax = canvas.axes(ax, 1.55 + min(0.38, max(0.24, 3.3 / len(spans))) * len(spans), left=1.7)
    for y, span in enumerate(spans):
        first, status = span[0], earned(cause_status(span[0].cause), fit)
        canvas.tile(ax, 0, y, status.tone, "")
        canvas.write(ax, -0.455, y, str(status), ha="left")
        budget = f"at least {first.budget}" if first.cause == "not-checked" else first.budget
        canvas.write(ax, -0.1, y, f"charged {first.charge}, budget {budget}", ha="left")
        if any(row.release == fit.release for row in span):
            canvas.write(ax, 0.455, y, "◀ your release", ha="right", weight="bold")
    names = [b.from_to(span[0].release, span[-1].release) for span in spans]
    canvas.label_grid(ax, (), names)
    ax.set_xlim(-0.475, 0.475)
    faults = []
    for cause, rows in groupby(fit.by_release, lambda row: row.cause):
        releases = [row.release for row in rows]
        if cause:
            faults.append(f"{cause_status(cause).text} on {b.from_to(releases[0], releases[-1])}")
    title = f"{fit.cost.size_text}: {'; '.join(faults) or 'within the budget on every release'}."
    return canvas.finish(ax, title, fit, "vLLM releases, with the same flags and GPU")
