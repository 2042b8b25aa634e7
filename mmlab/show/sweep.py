"""Views of a sweep and of its recommendation."""

import itertools
import math
import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmlab.core.messages import counted
from mmlab.generate.advice import Rate, Recommendation
from mmlab.generate.runs import Difference, Measure, Run, badness, distinct_runs, mean_of
from mmlab.generate.sweep import Sweep
from mmlab.generate.sweep_plan import BASELINE
from mmlab.read.text import IMAGE_ENDING
from mmlab.show import blocks as b
from mmlab.show import canvas
from mmlab.show.canvas import Axes, Figure
from mmlab.show.catalogue import DataFrame, data_frame, plot_view, table_view, text_view
from mmlab.show.fonts import columns_of
from mmlab.show.generation import describe_settings, marked_text, tone_of, worst_tone
from mmlab.show.tradeoff import finish, has_pages, has_quality, plot_page, plot_tradeoff, short_name

_SEEDS_SHOWN = 4
_SETTINGS_SHOWN = 24
_PROMPTS_SHOWN = 8
_PROMPTS_DRAWN = 12
_DIFFS_SHOWN = 10
_GROWING_SHOWN = 32
_EXCERPT_LENGTH = 600
_TAIL_LENGTH = 150
_STOPPED_NOTE = "a setting counts once all its seeds have finished"


def _setting_names(sweep: Sweep) -> list[str]:
    return [
        short_name(sweep, name) + (" (not in vLLM)" if name in sweep.lacking else "")
        for name in sweep.settings
    ]


def _worst_prompts(sweep: Sweep, count: int) -> list[str]:
    """Return the prompts in their order or, if there are too many, those with the worst runs."""
    if len(sweep.requests) <= count:
        return sweep.prompt_names
    return sweep.prompts_worst_first()[:count]


def _which_prompts(sweep: Sweep) -> str:
    count = len(sweep.requests)
    return "prompt" if count <= _PROMPTS_DRAWN else f"the {_PROMPTS_DRAWN} worst of {count} prompts"


def _rates(sweep: Sweep, label: str) -> list[Rate]:
    return [sweep.rate(setting, label) for setting in sweep.settings]


def growing_blocks(sweep: Sweep) -> list[b.Block]:
    """Return the latest words of each answer to the prompts that are running."""
    if not sweep.runs:
        return []
    running = {run.prompt for run in sweep.runs if not run.finished} or {sweep.runs[-1].prompt}
    runs = distinct_runs(run for run in sweep.runs if run.prompt in running)
    if len(runs) > _GROWING_SHOWN:
        runs.sort(key=lambda run: (run.finished, run.seed))
    rows: list[list[b.Cell]] = []
    for run in runs[:_GROWING_SHOWN]:
        state: str = run.reading.label
        if not run.finished:
            state = "looping" if run.reading.loop else "growing"
        text = " ".join(run.generation.full_text.split())
        tail = text if len(text) <= _TAIL_LENGTH else f"… {text[-_TAIL_LENGTH:]}"
        name = f"{run.prompt}: {run.setting}" if sweep.prompts else run.setting
        rows.append([name, str(run.seed), b.Status(tone_of(run.reading), state), tail])
    table = b.Table(("setting", "seed", "state", "answer"), rows)
    return [table, *b.more(len(runs) - len(rows), "rows")]


def _rate_cell(rate: Rate) -> str:
    low, high = rate.interval()
    return f"{rate.hits}/{rate.total} ({low:.0%}–{high:.0%})" if rate.total else "–"


def _rates_table(sweep: Sweep) -> b.Table:
    """Return a row per setting, without the columns that would be empty."""
    columns = {"setting": _setting_names(sweep)}
    described = {name: describe_settings(settings) for name, settings in sweep.settings.items()}
    values = ["" if text in name else text for name, text in described.items()]
    if any(values):
        columns["values"] = values
    measures: list[tuple[Measure, str, str]] = [("cer", "character error rate", ".1%")]
    if sweep.has_images:
        measures += [("image_tokens", "image tokens", ",.0f"), ("seconds", "seconds", ".2f")]
    for measure, title, spec in measures:
        means = [mean_of(sweep.by_prompt(name, measure).values()) for name in sweep.settings]
        if any(mean is not None for mean in means):
            columns[title] = ["–" if mean is None else format(mean, spec) for mean in means]
    for label in ("loop", "empty", "gibberish", "cut-off"):
        rates = _rates(sweep, label)
        if label == "loop" or any(rate.hits for rate in rates):
            title = "loops" if label == "loop" else label
            columns[f"{title} (95% interval)"] = list(map(_rate_cell, rates))
    prices = zip(*map(sweep.price, sweep.settings), strict=True)
    for title, numbers in zip(("score", "diversity", "logprob per token"), prices, strict=True):
        if any(number is not None for number in numbers):
            columns[title] = ["–" if number is None else f"{number:.2f}" for number in numbers]
    return b.Table(list(columns), list(zip(*columns.values(), strict=True)))


def _answer_blocks(runs: list[Run], prefix: str) -> list[b.Block]:
    """Return excerpts of one setting's answers to one prompt, with the faulty ones first."""
    distinct = distinct_runs(runs)
    shown = sorted(distinct, key=badness, reverse=True)[:_SEEDS_SHOWN]
    if not shown:
        return []
    same = " (the same on every seed)" if len(distinct) == 1 and len(runs) > 1 else ""
    head = [f"{prefix}seed {run.seed}{same}" for run in shown]
    cells = [marked_text(run.generation.full_text, run.reading, _EXCERPT_LENGTH) for run in shown]
    blocks: list[b.Block] = [b.Table(head, [cells])]
    for run, excerpt in zip(shown, cells, strict=True):
        full = marked_text(run.generation.full_text, run.reading)
        if full != excerpt:
            blocks.append(b.Fold(f"All of {prefix}seed {run.seed}", [full]))
    return blocks + b.more(len(distinct) - len(shown), "answers. mmlab.table has all of them.")


def _tone(sweep: Sweep) -> b.Tone:
    if sweep.error:
        return "bad"
    tone = worst_tone(run.reading for run in sweep.runs)
    is_scored = any(run.score is not None for run in sweep.runs)
    if tone == "good" and (is_scored or sweep.engines):
        return "info"  # the labels do not say whether an answer is good enough
    return "warn" if tone == "bad" else tone


def _change(difference: Difference) -> str:
    before, after = difference.before, difference.after
    changes = []
    if before.cer is not None and after.cer is not None:
        changes.append(f"character error rate {before.cer:.1%} → {after.cer:.1%}")
    if before.score is not None and after.score is not None:
        changes.append(f"score {before.score:.2f} → {after.score:.2f}")
    if before.reading.label != after.reading.label:
        changes.append(f"{before.reading.label} → {after.reading.label}")
    return ", ".join([f"from “{before.setting}” to “{after.setting}”", *changes])


def _difference_blocks(differences: Sequence[Difference]) -> list[b.Block]:
    blocks: list[b.Block] = []
    for difference in differences[:_DIFFS_SHOWN]:
        blocks.append(b.Line(difference.prompt, _change(difference)))
        blocks.append(b.Code(b.shorten(difference.diff, _EXCERPT_LENGTH)))
    if rest := [difference.prompt for difference in differences[_DIFFS_SHOWN:]]:
        blocks.append(b.Small(b.shorten(f"And {len(rest)} more: {', '.join(rest)}.", 2000)))
    return blocks


def _engine_blocks(sweep: Sweep) -> list[b.Block]:
    bases = {sweep.engines[run.setting]: run.generation.basis for run in sweep.runs}
    blocks: list[b.Block] = [b.Line(engine, str(basis)) for engine, basis in bases.items()]
    for before, after in itertools.islice(sweep.engine_pairs(), _SETTINGS_SHOWN):
        differences = sweep.differences(before, after)
        title = f"“{before}” and “{after}” differ on {counted(len(differences), 'prompt')}"
        is_greedy, inner = sweep.settings[before].greedy, _difference_blocks(differences)
        if not is_greedy:
            inner.insert(0, b.Small("Sampled answers differ by chance. Compare at temperature=0."))
        blocks.append(b.Fold(title, inner, open=is_greedy))
    return blocks


@text_view(Sweep)
def sweep_blocks(sweep: Sweep) -> list[b.Block]:
    blocks: list[b.Block] = [b.Banner(_tone(sweep), "Sweep", sweep.summary), _rates_table(sweep)]
    if sweep.stopped:
        blocks.append(b.Small(f"Loops finish last, so {_STOPPED_NOTE}."))
    blocks += [b.Line(name, f"{why}.") for name, why in sweep.lacking.items()]
    if sweep.engines:
        blocks += _engine_blocks(sweep)
    names, prompts = list(sweep.settings)[:_SETTINGS_SHOWN], _worst_prompts(sweep, _PROMPTS_SHOWN)
    for name in names:
        answers: list[b.Block] = []
        for prompt in prompts:
            prefix = f"{prompt}, " if sweep.prompts else ""
            answers += _answer_blocks(sweep.of(name, prompt), prefix)
        is_sample = not sweep.prompts and name in (names[0], names[-1])
        is_unfinished = not all(run.finished for run in sweep.of(name))
        blocks.append(b.Fold(name, answers, open=is_sample or is_unfinished))
    if len(names) < len(sweep.settings) or len(prompts) < len(sweep.prompt_names):
        blocks.append(b.Small("Not all answers are shown. mmlab.table has all of them."))
    return blocks + b.footer(sweep.basis)


@text_view(Recommendation)
def recommendation_blocks(advice: Recommendation) -> list[b.Block]:
    blocks: list[b.Block] = [b.Banner("info", "Recommendation", advice.summary)]
    if advice.values:
        blocks.append(b.Code(describe_settings(advice.values)))
    if advice.flags:
        blocks += [
            b.Line("Serve with", "these flags, which make it the default."),
            b.Code(advice.flags, "sh"),
        ]
    if advice.reasons:
        blocks.append(b.Line("Why", " ".join(advice.reasons)))
    if advice.worse:
        title = (
            f"{counted(len(advice.worse), 'prompt')} with a worse answer, as [-before-]{{+after+}}"
        )
        blocks.append(b.Fold(title, _difference_blocks(advice.worse), open=True))
    return blocks + b.footer(advice.basis)


@table_view(Sweep)
def sweep_table(sweep: Sweep) -> DataFrame:
    return data_frame(sweep.rows())


def _axes_with_rows(names: list[str], ax: Axes | None, bottom: float = 0.85) -> Axes:
    """Return axes with a row per name, and a margin that is wide enough for the names."""
    wrapped = [textwrap.wrap(canvas.legible(name), 44) or [""] for name in names]
    widest = max(columns_of(line) for lines in wrapped for line in lines)
    row = max(min(0.34, 2.2 / len(names)), 0.06 + 0.16 * max(map(len, wrapped)))
    height = 0.7 + bottom + len(names) * row
    ax = canvas.axes(ax, min(30, height), left=0.45 + 0.078 * widest, top=0.6, bottom=bottom)
    ax.set_yticks(range(len(names)), map("\n".join, wrapped), parse_math=False)
    ax.set_ylim(len(names) - 0.5, -0.5)
    return ax


def _name_columns(ax: Axes, positions: Sequence[float], names: Sequence[str]) -> None:
    width = max(5, int(canvas.size_of(ax)[0] * 11 / len(names)))
    names = [canvas.legible(re.sub(f"{IMAGE_ENDING}$", "", name)) for name in names]
    labels = [textwrap.fill(name, width, max_lines=2, placeholder="…") for name in names]
    ax.set_xticks(positions, labels, parse_math=False)
    canvas.bare(ax)


@plot_view(Sweep, "grid")
def plot_grid(sweep: Sweep, ax: Axes | None) -> Figure:
    ax = _axes_with_rows(_setting_names(sweep), ax)
    settings, prompts = list(sweep.settings), _worst_prompts(sweep, _PROMPTS_DRAWN)
    width = len(sweep.seeds) + 0.4  # of a prompt's tiles and the gap after them
    has_room = len(sweep.seeds) * len(prompts) <= 6
    for run in sweep.only(prompts).runs:
        tone = tone_of(run.reading)
        has_errors = run.reading.label == "ok" and run.cer
        label = f"{run.cer:.1%} off" if has_errors else run.reading.label
        text = f"{b.GLYPHS[tone]} {label}" if has_room else b.GLYPHS[tone]
        x = prompts.index(run.prompt) * width + sweep.seeds.index(run.seed)
        canvas.tile(ax, x, settings.index(run.setting), tone, text, fontsize=8.5)
    if sweep.prompts:
        _name_columns(ax, [(index + 0.5) * width - 0.7 for index in range(len(prompts))], prompts)
        xlabel = f"{_which_prompts(sweep)}, with one tile per seed"
    else:
        ax.set_xticks(range(len(sweep.seeds)), map(str, sweep.seeds))
        canvas.bare(ax)
        xlabel = "seed"
    ax.set_xlim(-0.5, len(prompts) * width - 0.9)
    legend = (
        "✓ ok, • not judged, not as expected or unfinished, ▲ cut off or off the task, ✕ broken"
    )
    return finish(ax, sweep.summary, sweep, f"{xlabel}\n{legend}")


@plot_view(Sweep, "rates")
def plot_rates(sweep: Sweep, ax: Axes | None) -> Figure:
    ax = _axes_with_rows(_setting_names(sweep), ax)
    series = [("loop", "o", canvas.RED), ("empty", "s", canvas.BLUE)]
    if any(run.reading.label == "gibberish" for run in sweep.runs):
        series.append(("gibberish", "^", canvas.ORANGE))
    shifts = np.linspace(-0.2, 0.2, len(series))
    for shift, (label, marker, colour) in zip(shifts, series, strict=True):
        rates = _rates(sweep, label)
        y = np.arange(len(rates)) + shift
        low, high = 100 * np.array([rate.interval() for rate in rates]).T
        ax.hlines(y, low, high, colour, linewidth=1.2)
        shares = [100 * rate.share if rate.total else math.nan for rate in rates]
        ax.plot(shares, y, marker, color=colour, label=label)
    ax.set_xlim(-2, 128)
    ax.set_xticks(range(0, 101, 20))
    ax.legend(loc="upper right", fontsize=9, frameon=False)
    note = _STOPPED_NOTE if sweep.stopped else "a greedy setting is one trial per prompt"
    return finish(ax, sweep.summary, sweep, f"share of runs (%), 95% interval; {note}")


class _Heatmap(NamedTuple):
    rows: list[str]
    columns: list[str]
    xlabel: str
    rates: list[list[Rate]]  # the baseline's row has a single cell


def _heatmap_of_grid(sweep: Sweep) -> _Heatmap | None:
    """Return the loop rates over two settings, if the sweep is a full grid of exactly two."""
    points = {name: vars(row) for name, row in sweep.settings.items() if name != BASELINE}
    keys = next(iter(points.values()), ())
    varied = [key for key in keys if len({repr(point[key]) for point in points.values()}) > 1]
    if len(varied) != 2:
        return None
    down, across = varied
    names = {(f"{down}={point[down]}", str(point[across])): name for name, point in points.items()}
    rows = list(dict.fromkeys(row for row, _ in names))
    columns = list(dict.fromkeys(column for _, column in names))
    if not len(points) == len(names) == len(rows) * len(columns):
        return None
    rates = [[sweep.rate(names[row, column], "loop") for column in columns] for row in rows]
    if BASELINE in sweep.settings:
        rows.append(BASELINE)
        rates.append([sweep.rate(BASELINE, "loop")])
    return _Heatmap(rows, columns, across, rates)


@plot_view(Sweep, "heatmap")
def plot_heatmap(sweep: Sweep, ax: Axes | None) -> Figure:
    """Draw the loop rates over a grid's two settings, or else over settings and prompts."""
    heatmap = None if sweep.prompts or sweep.engines else _heatmap_of_grid(sweep)
    if heatmap:
        ax = _axes_with_rows(heatmap.rows, ax)
    else:
        prompts = _worst_prompts(sweep, _PROMPTS_DRAWN) if sweep.prompts else []
        rates = [
            [sweep.rate(name, "loop", prompt=prompt) for prompt in (*prompts, None)]
            for name in sweep.settings
        ]
        heatmap = _Heatmap(_setting_names(sweep), [*prompts, "all"], _which_prompts(sweep), rates)
        ax = _axes_with_rows(heatmap.rows, ax, bottom=1.0)
        ax.axvline(len(prompts) - 0.5, color="white", linewidth=4)
    shares = np.full((len(heatmap.rows), len(heatmap.columns)), math.nan)
    for y, row in enumerate(heatmap.rates):
        for x, rate in enumerate(row):
            shares[y, x] = rate.share if rate.total else math.nan
            percent = f"{rate.share:.0%}  " if len(heatmap.columns) <= 6 else ""
            canvas.write(ax, x, y, f"{percent}{rate.hits}/{rate.total}" if rate.total else "–")
    ax.imshow(shares, cmap="Oranges", vmin=-0.08, vmax=1.5, aspect="auto")
    _name_columns(ax, range(len(heatmap.columns)), heatmap.columns)
    note = f"; {_STOPPED_NOTE}" if sweep.stopped else ""
    xlabel = f"{heatmap.xlabel} (cells: answers that loop{note})"
    return finish(ax, sweep.summary, sweep, xlabel)


@plot_view(Sweep, "price")
def plot_price(sweep: Sweep, ax: Axes | None) -> Figure:
    """Draw a column of labelled bars for each measure, each on its own scale."""
    columns: dict[str, tuple[Sequence[float | None], str, str]] = {}  # values, format and colour
    for label in ("loop", "gibberish"):
        shares = [rate.share if rate.total else None for rate in _rates(sweep, label)]
        columns[f"{label}\n(lower is\nbetter)"] = shares, ".0%", canvas.RED
    scores, diversities, logprobs = zip(*map(sweep.price, sweep.settings), strict=True)
    losses = [None if logprob is None else -logprob for logprob in logprobs]
    columns["unlikelihood\n(nats per\ntoken)"] = losses, ".2f", canvas.ORANGE
    columns["diversity\n(distinct\nword pairs)"] = diversities, ".0%", canvas.SKY
    if any(score is not None for score in scores):
        columns["your score\n(higher is\nbetter)"] = scores, ".2f", canvas.GREEN
    ax = _axes_with_rows(_setting_names(sweep), ax)
    for x, (values, spec, colour) in enumerate(columns.values()):
        largest = 1 if spec == ".0%" else max((abs(value) for value in values if value), default=1)
        for y, value in enumerate(values):
            length = 0.55 * abs(value or 0) / largest
            ax.barh(y, length, 0.6, left=x, color=colour)
            text = "–" if value is None else format(value, spec)
            canvas.write(ax, x + length + 0.03, y, text, ha="left")
        ax.axvline(x, color=canvas.GREY, linewidth=0.6)
    ax.set_xticks(np.arange(len(columns)) + 0.4, list(columns))
    ax.set_xlim(-0.03, len(columns))
    canvas.bare(ax)
    return finish(ax, sweep.recommend().summary, sweep)


@plot_view(Sweep, "errors", when=lambda sweep: sweep.expected)
def plot_errors(sweep: Sweep, ax: Axes | None) -> Figure:
    """Draw the character error rate of each setting on each prompt."""
    prompts = _worst_prompts(sweep, _PROMPTS_DRAWN)
    ax = _axes_with_rows(_setting_names(sweep), ax, bottom=1.0)
    shares = np.full((len(sweep.settings), len(prompts) + 1), math.nan)
    for y, name in enumerate(sweep.settings):
        rates = sweep.by_prompt(name, "cer")
        for x, rate in enumerate([*map(rates.get, prompts), mean_of(rates.values())]):
            shares[y, x] = math.nan if rate is None else rate
            canvas.write(ax, x, y, "–" if rate is None else f"{rate:.1%}")
    ax.imshow(np.sqrt(shares), cmap="Oranges", vmin=0, vmax=1.5, aspect="auto")
    ax.axvline(len(prompts) - 0.5, color="white", linewidth=4)
    _name_columns(ax, range(len(prompts) + 1), [*prompts, "mean"])
    xlabel = f"{_which_prompts(sweep)} (cells: character error rate, 100% at most)"
    return finish(ax, sweep.summary, sweep, xlabel)


plot_view(Sweep, "tradeoff", when=has_quality)(plot_tradeoff)
plot_view(Sweep, "page", when=has_pages)(plot_page)
