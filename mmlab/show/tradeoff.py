"""Draws what a resolution buys: quality against tokens and time, and a page after resizing."""

import math
import textwrap
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageChops

from mmlab.core.errors import MmlabError
from mmlab.core.request import Request
from mmlab.generate.engines.base import with_notes
from mmlab.generate.engines.body import upright_pixels
from mmlab.generate.engines.settings import format_settings, resolution_words
from mmlab.generate.runs import Estimate, Measure, mean_of
from mmlab.generate.serving import as_model_gets_it, encoder_budget
from mmlab.generate.sweep import Sweep
from mmlab.show import canvas
from mmlab.show.canvas import Axes, Figure
from mmlab.show.footer import origin_of

_MARKERS = "osD^vP<>Xph"
_COLOURS = (canvas.BLUE, canvas.ORANGE, canvas.GREEN, canvas.PINK, canvas.SKY, canvas.INK)
_SETTINGS_NAMED = 16
_RESOLUTIONS_SHOWN = 8
_DETAIL = (480, 96)  # the enlarged part of a page, in pixels of a page whose long side is _PAGE
_PAGE = 1536


def has_quality(sweep: Sweep) -> bool:
    return bool(sweep.expected) or any(run.score is not None for run in sweep.runs)


def _has_page(request: Request) -> bool:
    return bool(request.images) and request.images[0].has_pixels


def has_pages(sweep: Sweep) -> bool:
    return any(map(_has_page, sweep.requests.values()))


def short_name(sweep: Sweep, setting: str) -> str:
    """Return a setting's name, with "longest_edge=512" in place of a whole mm_processor_kwargs."""
    row = replace(sweep.settings[setting], max_image_side=None)
    written = format_settings({"mm_processor_kwargs": row.mm_processor_kwargs})
    return setting.replace(written, ", ".join(resolution_words(row)) or "default resolution")


def finish(ax: Axes, title: str, sweep: Sweep, xlabel: str = "", ylabel: str = "") -> Figure:
    """Finish a sweep's figure. The footer says what each engine is, if there are several."""
    answers = {sweep.engines.get(run.setting): run.generation for run in sweep.runs}
    notes = [f"{name}: {origin_of(answer)[0]}." for name, answer in answers.items() if name]
    for name in sweep.settings:
        title = title.replace(name, short_name(sweep, name))
    named = replace(sweep, basis=with_notes(sweep.basis, *notes))
    return canvas.finish(ax, title, named, xlabel, ylabel)


class _Point(NamedTuple):
    setting: str
    quality: Estimate
    costs: dict[Measure, float | None]


def _points(sweep: Sweep, measure: Measure) -> tuple[list[_Point], int]:
    """Return a point for each setting that answered, over the prompts that all of them did."""
    values = {name: sweep.by_prompt(name, measure) for name in sweep.settings}
    values = {name: by_prompt for name, by_prompt in values.items() if by_prompt}
    prompts = [name for name in sweep.requests if all(name in row for row in values.values())]
    if not values or not prompts:
        raise MmlabError(f"No prompt has an answer with every setting. {sweep.summary}")
    points = []
    for name, by_prompt in values.items():
        costs: tuple[Measure, ...] = ("image_tokens", "prompt_tokens", "seconds")
        means = {cost: mean_of(map(sweep.by_prompt(name, cost).get, prompts)) for cost in costs}
        points.append(_Point(name, Estimate.of([by_prompt[prompt] for prompt in prompts]), means))
    return points, len(prompts)


def best_tradeoffs(places: list[tuple[float, float]]) -> list[int]:
    """Return the (cost, fault) pairs that no other beats on both, by index and cheapest first."""
    best: list[int] = []
    for index in sorted(range(len(places)), key=places.__getitem__):
        if not best or places[index][1] < places[best[-1]][1] or places[index] == places[best[-1]]:
            best.append(index)
    return best


def _draw_panel(ax: Axes, sweep: Sweep, points: list[_Point], cost: Measure, is_cer: bool) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    if not all(point.costs[cost] is not None for point in points):
        canvas.write(ax, 0.5, 0.5, "not measured", transform=ax.transAxes)
        ax.set_xticks([])
        return
    scale, sign = (100, 1) if is_cer else (1, -1)
    places = [(point.costs[cost] or 0.0, scale * point.quality.mean) for point in points]
    best = best_tradeoffs([(x, sign * y) for x, y in places])
    xs, ys = zip(*(places[index] for index in best), strict=True)
    ring = {"ms": 15, "mfc": "none", "color": canvas.GREY, "lw": 0.8, "clip_on": False}
    ax.plot(xs, ys, "o-", label="best trade-offs: nothing cheaper is as good", **ring)  # type: ignore[arg-type]
    for index, ((x, y), point) in enumerate(zip(places, points, strict=True)):
        colour, (_, low, high) = _COLOURS[index % len(_COLOURS)], point.quality
        if math.isfinite(high):
            ends = (max(0, low), min(1, high)) if is_cer else (low, high)
            ax.vlines(x, scale * ends[0], scale * ends[1], colour, linewidth=1.2)
        name = textwrap.fill(canvas.legible(short_name(sweep, point.setting)), 52)
        label = f"{name} (not in vLLM)" if point.setting in sweep.lacking else name
        is_named = len(points) <= _SETTINGS_NAMED or index in best
        marker = _MARKERS[index % len(_MARKERS)]
        ax.plot(x, y, marker, color=colour, ms=7, clip_on=False, label=label if is_named else None)
    ax.set_xlim(0, 1.1 * max(x for x, _ in places) or 1)


def _draw_budget(ax: Axes, sweep: Sweep, points: list[_Point], cost: Measure) -> None:
    """Draw each server's encoder budget, on a log scale if it lies far from the points."""
    deployments = {sweep.engines.get(p.setting): sweep.deployment_of(p.setting) for p in points}
    budgets = dict(filter(None, map(encoder_budget, deployments.values())))
    for tokens, release in budgets.items():
        label = f"encoder budget for one image: {tokens:,} (vLLM {release}, calculated)"
        ax.axvline(tokens, color=canvas.RED, linestyle="--", linewidth=1.2, label=label)
    xs = [*budgets, *(point.costs[cost] or 0 for point in points)]
    if budgets and min(xs) > 0 and max(budgets) > 2 * ax.get_xlim()[1]:
        from matplotlib.ticker import NullLocator

        ax.set_xscale("log")
        ticks = [2**power for power in range(30) if min(xs) / 1.5 <= 2**power <= max(xs) * 1.3]
        ticks = ticks[:: math.ceil(len(ticks) / 7)]
        ax.set_xticks(ticks, map(str, ticks))
        ax.xaxis.set_minor_locator(NullLocator())
        ax.set_xlim(min(xs) / 1.5, max(xs) * 1.3)
    else:
        ax.set_xlim(0, 1.1 * max(xs, default=1) or 1)


def plot_tradeoff(sweep: Sweep, ax: Axes | None) -> Figure:
    """Draw quality against tokens and against time, with the best trade-offs ringed."""
    is_cer = bool(sweep.expected)
    points, prompts = _points(sweep, "cer" if is_cer else "score")
    left, right = canvas.panels(ax, [(0.8, 0, 4.3, 1.8), (5.4, 0, 3.3, 1.8)])
    right.sharey(left)
    right.tick_params(labelleft=False)
    counts_images = all(point.costs["image_tokens"] for point in points)
    tokens: Measure = "image_tokens" if counts_images else "prompt_tokens"
    _draw_panel(left, sweep, points, tokens, is_cer)
    _draw_panel(right, sweep, points, "seconds", is_cer)
    if sweep.has_images:
        _draw_budget(left, sweep, points, tokens)
    if is_cer:
        top = max(1.0, left.get_ylim()[1])
        left.set_ylim(-0.05 * top, top)
    left.set_xlabel(f"{'image' if counts_images else 'prompt'} tokens per request", fontsize=10)
    right.set_xlabel("seconds per request (its share of the batch)", fontsize=10)
    quality = "character error rate (%)" if is_cer else "your score (higher is better)"
    over = f"mean of {prompts} prompts, 95% interval" if prompts > 1 else "one prompt"
    left.set_ylabel(f"{quality}\n{over}", fontsize=8)
    if left.get_legend_handles_labels()[0]:
        legend = left.legend(
            loc="upper left", bbox_to_anchor=(0, -0.25), ncols=2, fontsize=9, frameon=False
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    return finish(ax or left, sweep.recommend().summary, sweep)


def _telling_page(sweep: Sweep) -> str:
    """Return the prompt with an image on which the settings' quality differs most."""
    measure: Measure = "cer" if sweep.expected else "score"
    rows = [sweep.by_prompt(name, measure) for name in sweep.settings]

    def spread(prompt: str) -> float:
        return float(np.ptp([row[prompt] for row in rows if prompt in row] or [0]))

    names = (name for name in sweep.prompts_worst_first() if _has_page(sweep.requests[name]))
    return max(names, key=spread)


def _finest_part(page: PIL.Image.Image) -> tuple[float, float, float, float]:
    """Return the box, in shares of the page, that loses the most when the page is shrunk."""
    scale = _PAGE / max(page.size)
    grey = page.convert("L").resize([max(8, round(side * scale)) for side in page.size])
    blurred = grey.reduce(4).resize(grey.size, PIL.Image.Resampling.BICUBIC)
    lost = np.asarray(PIL.ImageChops.difference(grey, blurred), float) ** 2
    across, down = min(_DETAIL[0], grey.width), min(_DETAIL[1], grey.height)
    total = np.pad(lost.cumsum(0).cumsum(1), ((1, 0), (1, 0)))
    sums = total[down:, across:] - total[:-down, across:] - total[down:, :-across]
    sums += total[:-down, :-across]
    best = np.argwhere(sums >= sums.max() * (1 - 1e-6))
    top, left = best[len(best) // 2]  # the middle one of equal boxes centres the print
    return left / grey.width, top / grey.height, across / grey.width, down / grey.height


def _draw_picture(ax: Axes, picture: PIL.Image.Image, box: tuple[float, ...]) -> None:
    """Draw a part of a picture, with each of its pixels as a square once they are large enough."""
    left, top, across, down = box
    ax.imshow(picture, extent=(0, 1, 1, 0), aspect="auto", interpolation="auto")
    ax.set(xlim=(left, left + across), ylim=(top + down, top), xticks=[], yticks=[])
    ax.spines[:].set_color(canvas.GREY)


def _results_on(sweep: Sweep, prompt: str, setting: str) -> str:
    runs, parts = sweep.trials(setting, prompt), []
    if (tokens := mean_of(run.generation.image_tokens for run in runs)) is not None:
        parts.append(f"{tokens:,.0f} image tokens")
    if (cer := mean_of(run.cer for run in runs)) is not None:
        parts.append(f"error rate {cer:.1%}")
    return ", ".join(parts)


def plot_page(sweep: Sweep, ax: Axes | None) -> Figure:
    """Draw one page's finest print as the model gets it at each resolution."""
    prompt = _telling_page(sweep)
    request = sweep.requests[prompt]
    resolutions: dict[tuple[str | None, str], str] = {}  # a setting for each
    for name in sorted(sweep.settings, key=sweep.is_baseline):
        key = sweep.engines.get(name), repr(sweep.settings[name].resolution())
        resolutions.setdefault(key, name)
    names = list(resolutions.values())[:_RESOLUTIONS_SHOWN]
    page = upright_pixels(request.images[0])
    box = _finest_part(page)
    height = 5.8 * (box[3] * page.height) / (box[2] * page.width)
    width = 5.8 * min(1, 1.6 / height)
    height = min(height, 1.6)
    fit = min(2.6 / page.width, 3.4 / page.height)
    places = [(0.15, 0.25, fit * page.width, fit * page.height)]
    places += [(3, 0.25 + row * (height + 0.35), width, height) for row in range(len(names))]
    whole, *details = canvas.panels(ax, places)
    _draw_picture(whole, page, (0, 0, 1, 1))
    canvas.rectangle(whole, *box, fill=False, edgecolor=canvas.RED, linewidth=1.2)
    style = {"loc": "left", "fontsize": 9, "pad": 4, "parse_math": False}
    whole.set_title(f"the file: {page.width}×{page.height}", **style)  # type: ignore[arg-type]
    kept, is_known = [], True
    for panel, name in zip(details, names, strict=True):
        row, deployment = sweep.settings[name], sweep.deployment_of(name)
        picture, has_processors_size = as_model_gets_it(request, row, deployment)
        # A processor that scales a shrunk image up again brings no detail back.
        sent_share = (row.max_image_side or max(page.size)) / max(page.size)
        kept.append(min(1, sent_share, picture.width / page.width, picture.height / page.height))
        is_known &= has_processors_size
        _draw_picture(panel, picture, box)
        size = f"{picture.width}×{picture.height}"
        facts = ", ".join(filter(None, (size, _results_on(sweep, prompt, name))))
        label = textwrap.shorten(short_name(sweep, name), 44, placeholder="…")
        panel.set_title(canvas.legible(f"{label}: {facts}"), **style)  # type: ignore[arg-type]
    shares = " to ".join(dict.fromkeys(f"{share:.0%}" for share in (min(kept), max(kept))))
    title = (
        f"The model gets “{prompt}” at {shares} of its resolution. The box has its finest detail."
    )
    if not is_known:
        title = f"“{prompt}” as it is sent. mmlab does not know how this model's processor resizes."
    return finish(ax or whole, title, sweep)
