"""Views of a model's answers to vLLM's ids and to the processor's."""

from typing import Any

import numpy as np

from mmlab.generate.engines.base import Generation
from mmlab.generate.id_comparison import TOP_LOGPROBS, Chance, IdComparison
from mmlab.show import blocks as b
from mmlab.show import canvas
from mmlab.show.canvas import Axes, Figure
from mmlab.show.catalogue import DataFrame, data_frame, plot_view, table_view, text_view
from mmlab.show.chips import drawn_label, label
from mmlab.show.fonts import columns_of

_SIDES = ("vLLM's ids", "the processor's ids")
_BAR_STYLES: tuple[dict[str, Any], ...] = (
    {"color": canvas.ORANGE, "hatch": "///", "ec": "white", "lw": 0},
    {"color": canvas.BLUE},
)
_UNLISTED = f"not in the top {TOP_LOGPROBS}"
_TOKENS_SHOWN = 8
_LINE_LENGTH = 84  # characters of an answer in the figure


def _steps(result: IdComparison) -> dict[int, str]:
    """Return the steps to show, with titles. Up to the fork both sides have the same answer."""
    steps = {0: "The next token"}
    if result.fork:
        steps[result.fork] = f"Token {result.fork + 1}, where the answers diverge"
    return steps


def _percent(probability: float | None) -> str:
    return _UNLISTED if probability is None else f"{probability:.2%}"


def _answer_chips(answer: Generation, fork: int | None) -> b.Chips:
    chips = []
    for index, (piece, token) in enumerate(zip(answer.pieces, answer.token_ids, strict=False)):
        if index == fork:
            chips.append(b.Chip(label(piece), "fault", token, "differs"))
        else:
            chips.append(b.Chip(label(piece), "text", token))
    return b.Chips(chips)


def _tone(result: IdComparison) -> b.Tone:
    if result.fork is not None or result.vllm_fails:
        return "bad"
    if result.places or (result.server and result.server.matches != "both"):
        return "warn"
    return "good" if result.checked or result.server else "info"


@text_view(IdComparison)
def comparison_blocks(result: IdComparison) -> list[b.Block]:
    banner = b.Banner(_tone(result), "vLLM's ids against the processor's", result.summary)
    blocks: list[b.Block] = [banner]
    for side, answer in zip(_SIDES, (result.vllm, result.processor), strict=True):
        chips = _answer_chips(answer, result.fork)
        blocks.append(b.Fold(f"The greedy answer to {side}", [chips], open=True))
    for step, title in _steps(result).items():
        rows = [
            [label(token), _percent(vllm), _percent(processor)]
            for token, vllm, processor in result.chances(step)[:_TOKENS_SHOWN]
        ]
        blocks.append(b.Fold(title, [b.Table(("token", *_SIDES), rows)], open=True))
    return blocks + b.footer(result.basis)


@table_view(IdComparison)
def comparison_table(result: IdComparison) -> DataFrame:
    rows = [(step, *chance) for step in _steps(result) for chance in result.chances(step)]
    return data_frame(rows, ("step", *Chance._fields))


def _draw_bars(ax: Axes, chances: list[Chance]) -> None:
    tokens, *sides = zip(*chances, strict=True)
    y = np.arange(len(chances))
    for values, shift, side, style in zip(sides, (-0.2, 0.2), _SIDES, _BAR_STYLES, strict=True):
        bars = ax.barh(y + shift, [value or 0 for value in values], 0.38, label=side, **style)
        labels = [_UNLISTED if value is None else f"{value * 100:.3g}%" for value in values]
        ax.bar_label(bars, labels, padding=2, fontsize=7.5)
    names = [drawn_label(token, 14) for token in tokens]
    ax.set_yticks(y, names, family="monospace", parse_math=False)
    ax.set(xlim=(0, ax.get_xlim()[1] * 1.2), ylim=(len(chances) - 0.5, -0.5))
    ax.xaxis.set_major_formatter(lambda value, _: f"{value * 100:g}%")
    ax.locator_params("x", nbins=4)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_xlabel("probability", fontsize=9)


def _answer_line(answer: Generation, fork: int | None) -> str:
    """Return the answer on one line, shortened so that the fork is visible."""
    pieces = [
        canvas.legible(label(piece).replace("·", " "), "monospace") for piece in answer.pieces
    ]
    line = "".join(pieces)
    if fork is not None and any(pieces[fork:]):
        shared, rest = "".join(pieces[:fork]), "".join(pieces[fork:])
        line = f"{shared}▶{rest}"
        if columns_of(shared) > 36:
            line = f"…{shared[-35 * len(shared) // columns_of(shared) :]}▶{rest}"
    while columns_of(line) > _LINE_LENGTH:
        line = f"{line[:_LINE_LENGTH][:-2]}…"
    return line


def _draw_answers(ax: Axes, result: IdComparison) -> None:
    size = min(9, canvas.size_of(ax)[0] * 118 / _LINE_LENGTH)
    for y, answer in enumerate((result.vllm, result.processor)):
        line = _answer_line(answer, result.fork)
        canvas.write(ax, -0.495, y, line, ha="left", family="monospace", fontsize=size)
    canvas.label_grid(ax, (), _SIDES)
    legend = "" if result.fork is None else " (▶ marks where they diverge)"
    ax.set_title(f"The greedy answers{legend}", loc="left", fontsize=10)


@plot_view(IdComparison, "chances")
def plot_comparison(result: IdComparison, ax: Axes | None) -> Figure:
    steps = _steps(result)
    width = 2.9 if len(steps) > 1 else 7.2
    places = [(1.5 + 4.3 * column, 0, width, 2.9) for column in range(len(steps))]
    *panels, answers = canvas.panels(ax, [*places, (1.5, 3.75, 7.2, 0.5)])
    for panel, (step, title) in zip(panels, steps.items(), strict=True):
        _draw_bars(panel, result.chances(step)[:_TOKENS_SHOWN])
        panel.set_title(title, loc="left", fontsize=10)
    style = {"fontsize": 9, "frameon": False, "ncols": 2, "borderaxespad": 0}
    panels[0].legend(loc="lower left", bbox_to_anchor=(0, 1.1), **style)
    _draw_answers(answers, result)
    return canvas.finish(ax or panels[0], result.summary, result)
