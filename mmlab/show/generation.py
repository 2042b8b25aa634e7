"""Views of generated answers, and the marked text that all views of answers share."""

import math
from collections.abc import Iterable
from itertools import zip_longest

import numpy as np

from mmlab.core.errors import MmlabError
from mmlab.generate.engines.base import Generation
from mmlab.generate.engines.settings import Settings, format_settings
from mmlab.generate.loops import equal_words
from mmlab.generate.outputs import (
    NO_FAULT_FOUND,
    Outputs,
    Reading,
    label_generation,
    loop_start_token,
    token_at,
)
from mmlab.show import blocks as b
from mmlab.show import canvas
from mmlab.show.canvas import Axes, Figure
from mmlab.show.catalogue import DataFrame, data_frame, plot_view, table_view, text_view
from mmlab.show.token_text import visible

MAX_ROWS = 200
_MAX_CHARACTERS = 200_000
_TONES: dict[str, b.Tone] = {
    "ok": "good",
    "cut-off": "warn",
    "echo": "warn",
    "wrong-script": "warn",
    "unfinished": "info",
}


def tone_of(reading: Reading) -> b.Tone:
    """Return the tone of a label. An "ok" that comes with a caveat gets no tick."""
    if reading.label == "ok" and reading.detail:
        return "info"
    return _TONES.get(reading.label, "bad")


def worst_tone(readings: Iterable[Reading]) -> b.Tone:
    return max(map(tone_of, readings), key=("good", "info", "warn", "bad").index, default="info")


def marked_text(text: str, reading: Reading, length: int = _MAX_CHARACTERS) -> b.Marked:
    """Return the text with its label, and with a loop marked from its first repeat on."""
    status = b.Status(tone_of(reading), ": ".join(filter(None, (reading.label, reading.detail))))
    if not reading.loop:
        return b.Marked([(b.shorten(text, length), False)], status)
    start, end = reading.loop.first_repeat, reading.loop.end
    parts = ((text[:start], False), (text[start:end], True), (text[end:], False))
    return b.Marked([(b.shorten(part, length // 2), is_loop) for part, is_loop in parts], status)


def describe_settings(settings: Settings) -> str:
    values = format_settings(settings.shown())
    if not settings.unset:
        return values
    return f"{values}, and the server's defaults" if values else "the server's defaults"


@text_view(Generation)
def generation_blocks(answer: Generation) -> list[b.Block]:
    count = "" if answer.prompt_tokens is None else f"{answer.prompt_tokens} prompt tokens; "
    details = f"{describe_settings(answer.settings)}; {count}finish reason: {answer.finish_reason}."
    text = marked_text(answer.full_text, label_generation(answer))
    return [text, b.Small(details), *b.footer(answer.basis)]


@table_view(Generation)
def generation_table(answer: Generation) -> DataFrame:
    """Return a row per token. What the engine did not return is a missing value."""
    import pandas as pd

    columns = {
        "id": pd.Series(answer.token_ids, dtype="Int64"),
        "text": pd.Series(answer.pieces, dtype=object),
        "logprob": pd.Series(answer.logprobs, dtype=float),
        "entropy": pd.Series(answer.entropies, dtype=float),
    }
    return pd.DataFrame(columns).rename_axis("position").reset_index()


def _draw_entropy(ax: Axes, answer: Generation) -> None:
    """Draw the entropy. A server gives only the top tokens, so it is then taken over those."""
    entropies = answer.entropies or [
        -sum(math.exp(logprob) * logprob for logprob in top.values()) for top in answer.top_logprobs
    ]
    name = "entropy" if answer.entropies else "entropy of the top 5"
    ax.plot(entropies, "--", color=canvas.ORANGE, lw=1.3, label=name)
    ax.set_ylabel(f"{name} (nats)", fontsize=10)
    ax.spines["top"].set_visible(False)
    ax.set_ylim(0, 1.25 * max([0.1, *filter(math.isfinite, entropies)]))


def _write_pieces(ax: Axes, answer: Generation) -> None:
    """Write the tokens above the plot. Where they crowd, the least likely ones are kept."""
    gap = math.ceil(len(answer.pieces) * 0.13 / canvas.size_of(ax)[0])  # in tokens
    written: list[int] = []
    for position in np.argsort(answer.logprobs)[: len(answer.pieces)].tolist():
        if any(abs(position - other) < gap for other in written):
            continue
        written.append(position)
        style = {
            "rotation": 90,
            "va": "bottom",
            "fontsize": 7,
            "transform": ax.get_xaxis_transform(),
        }
        canvas.write(ax, position, 1.01, visible(answer.pieces[position])[:12], **style)


@plot_view(Generation, "tokens")
def plot_tokens(answer: Generation, ax: Axes | None) -> Figure:
    if not answer.logprobs:
        raise MmlabError("This generation has no logprobs. Generate it with logprobs=True.")
    chosen = np.exp(answer.logprobs)
    ax = canvas.axes(ax, 3.9, right=0.8)
    ax.plot(chosen, "o-", color=canvas.BLUE, ms=3, lw=1, label="probability of the chosen token")
    ax.set(ylim=(0, 1.25), yticks=np.linspace(0, 1, 6))
    _write_pieces(ax, answer)
    entropy_ax = ax.twinx()
    _draw_entropy(entropy_ax, answer)
    reading = label_generation(answer)
    title = f"There is no loop; the output is labelled {reading.label}."
    start = loop_start_token(answer, reading.loop)
    if reading.loop and start is not None:
        end = (token_at(answer, reading.loop.end - 1) or 0) + 1
        ax.axvspan(start, end, color=canvas.FILLS["bad"], alpha=0.3, lw=0, label="loop")
        title = f"The loop starts at token {start}."
        repeat = token_at(answer, reading.loop.first_repeat) or 0
        if 0 < repeat < min(end, len(chosen)):
            title += (
                f" The chosen token's mean probability goes from {chosen[:repeat].mean():.2f} "
                f"before the first repeat to {chosen[repeat:end].mean():.2f} after it."
            )
    elif reading.label == "loop":
        title = f"The output is labelled loop: {reading.detail}."
    handles = [*ax.get_legend_handles_labels()[0], *entropy_ax.get_lines()]
    ax.legend(handles=handles, loc="upper left", ncols=3, fontsize=9, frameon=False)
    ax.locator_params("x", integer=True, min_n_ticks=1)
    return canvas.finish(ax, title, answer, "position in the answer (tokens)", "probability")


@plot_view(Generation, "similarity")
def plot_similarity(answer: Generation, ax: Axes | None) -> Figure:
    equal = equal_words(answer.text)
    if not equal.size:
        raise MmlabError("The output has no words to compare.")
    ax = canvas.axes(ax, 4.8)
    ax.imshow(equal, cmap="Blues", vmin=0, vmax=1.1, interpolation="nearest")
    stripes = "A repeat shows as stripes beside the diagonal. No loop was found."
    if label_generation(answer).loop:
        stripes = "The stripes beside the diagonal are the loop, and their spacing is its period."
    title, label = f"A dot marks two equal words. {stripes}", "position in the answer (words)"
    return canvas.finish(ax, title, answer, label, label)


@text_view(Outputs)
def outputs_blocks(outputs: Outputs) -> list[b.Block]:
    texts, readings = outputs.texts, outputs.readings
    faulty = [index for index, reading in enumerate(readings) if tone_of(reading) != "good"]
    faulty.sort(key=lambda index: readings[index].label in NO_FAULT_FOUND)
    shown = range(len(texts)) if len(texts) <= MAX_ROWS else faulty[:MAX_ROWS]
    columns: dict[str, list[b.Cell]] = {"row": [str(index + 1) for index in shown]}
    if any(outputs.ids):
        columns["id"] = [b.shorten(outputs.ids[index] or "", 80) for index in shown]
    columns["output"] = [marked_text(texts[index], readings[index], 120) for index in shown]
    table = b.Table(list(columns), list(zip(*columns.values(), strict=True)))
    blocks: list[b.Block] = [b.Banner(worst_tone(readings), "Outputs", outputs.summary), table]
    if len(shown) < len(texts):
        blocks.append(
            b.Small(f"{len(shown)} rows without a tick are shown, the faulty ones first.")
        )
    return blocks


@table_view(Outputs)
def outputs_table(outputs: Outputs) -> DataFrame:
    rows = [
        (text, reading.label, reading.detail, reading.cut_off, row_id)
        for text, reading, row_id in zip_longest(outputs.texts, outputs.readings, outputs.ids)
    ]
    return data_frame(rows, ("text", "label", "detail", "cut_off", "id"))
