"""Views of an inspected answer."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mmlab.core.patches import Patches
from mmlab.generate.engines.answer_tokens import Alternative, Token
from mmlab.generate.inspection import Inspection
from mmlab.show import blocks as b
from mmlab.show import canvas, token_text
from mmlab.show.canvas import Axes, Figure
from mmlab.show.catalogue import DataFrame, data_frame, plot_view, table_view, text_view
from mmlab.show.generation import MAX_ROWS, describe_settings, marked_text, tone_of

MEASURES = (
    "logprob",
    "entropy",
    "logprob_after",
    "stop_probability",
    "image_gain",
    "image_attention",
)
_LEFT, _WIDTH = 1.15, 7.7
_HEAT_CELLS = 256  # along an image's longer side
_MAX_ALTERNATIVES = 6


def quoted(token: Token | Alternative) -> str:
    return f"“{token_text.visible(token.text)}”"


def _percent(logprob: float) -> str:
    share = math.exp(logprob)
    return f"{share:.0%}" if share >= 0.01 or not share else "<1%"


def _odds(token: Token | Alternative) -> str:
    """Return a token's probability, and what the settings made of it if that differs."""
    before, after = _percent(token.logprob), token.logprob_after
    return before if after is None or _percent(after) == before else f"{before} → {_percent(after)}"


def _setting_effect(token: Token) -> float:
    """Return how much probability the settings moved among the alternatives."""
    pairs = ((other.logprob, other.logprob_after) for other in token.alternatives)
    return sum(abs(math.exp(old) - math.exp(new)) for old, new in pairs if new is not None) / 2


def _token_row(position: int, token: Token) -> list[b.Cell]:
    others = [
        other for other in token.alternatives if (other.id, other.text) != (token.id, token.text)
    ]
    row = [str(position), quoted(token), _odds(token)]
    if token.image_gain is not None:
        row.append(f"{token.image_gain:z.2f}")
    return [*row, ", ".join(f"{quoted(other)} {_odds(other)}" for other in others[:3])]


def banner(answer: Inspection) -> b.Banner:
    """Return the headline. Looking inside checks nothing, so it never has a tick."""
    tone = tone_of(answer.reading)
    label = answer.reading.label  # the summary speaks only of a loop
    title = "Inside the answer" if label in ("ok", "loop") else f"Inside the answer ({label})"
    return b.Banner("info" if tone == "good" else tone, title, answer.summary)


@text_view(Inspection)
def inspection_blocks(answer: Inspection) -> list[b.Block]:
    tokens, generation = answer.tokens, answer.generation
    head = ["position", "token", "probability (→ after the settings)", "alternatives"]
    if tokens and tokens[0].image_gain is not None:
        head.insert(3, "image gain (nats)")
    rows = [_token_row(position, token) for position, token in enumerate(tokens[:MAX_ROWS])]
    listing = [b.Table(head, rows), *b.more(len(tokens) - len(rows), "tokens in mmlab.table")]
    marked = marked_text(generation.full_text, answer.reading)
    if marked.status.tone == "good":
        marked = b.Marked(marked.stretches, b.Status("info", "no loop"))
    blocks: list[b.Block] = [banner(answer), marked]
    if parent := answer.parent:
        fork = answer.fork(parent)
        endings = ["".join(token.text for token in one.tokens[fork:]) for one in (parent, answer)]
        blocks.append(b.Table((f"from token {fork}, the first answer", "this branch"), [endings]))
    settings = b.Small(f"{describe_settings(generation.settings)}.")
    return [*blocks, b.Fold("Token by token", listing), settings, *b.footer(answer.basis)]


@table_view(Inspection)
def inspection_table(answer: Inspection) -> DataFrame:
    """Return a row per token. What the engine cannot tell is a missing value."""
    names = ("id", "text", *MEASURES)
    rows = [[getattr(token, name) for name in names] for token in answer.tokens]
    frame = data_frame(rows, names).astype({"id": "Int64"} | dict.fromkeys(MEASURES, float))
    return frame.rename_axis("position").reset_index()


def _values(answer: Inspection, measure: str) -> NDArray[np.float64]:
    return np.array([getattr(token, measure) for token in answer.tokens], float)


def full_gain(answer: Inspection) -> int:
    """Return the image gain, in nats, that gets the darkest shade."""
    return min(8, math.ceil(float(np.nan_to_num(_values(answer, "image_gain")).max(initial=2))))


def _shades(answer: Inspection) -> tuple[Sequence[float], str]:
    """Return each token's shade, and what it stands for."""
    if answer.tokens[0].image_gain is None:
        doubts = np.nan_to_num(1 - np.exp(_values(answer, "logprob")))
        return doubts.tolist(), "the darker a token, the less likely the model found it"
    gains = np.nan_to_num(_values(answer, "image_gain") / full_gain(answer))
    return gains.tolist(), "the darker a token, the more the image added to it"


def _strips(answer: Inspection) -> dict[str, dict[str, NDArray[np.float64]]]:
    """Return the curves of each strip by their names, under the strip's label."""
    probabilities = {"the token": np.exp(_values(answer, "logprob"))}
    after = np.exp(_values(answer, "logprob_after"))
    if (abs(after - probabilities["the token"]) > 0.01).any():
        probabilities["after the settings"] = after
    probabilities["stopping here"] = _values(answer, "stop_probability")
    strips = {
        "image gain\n(nats)": {"": _values(answer, "image_gain")},
        "attention on\nimage (share)": {"": _values(answer, "image_attention")},
        "probability": probabilities,
    }
    known = {
        label: {name: curve for name, curve in curves.items() if np.isfinite(curve).any()}
        for label, curves in strips.items()
    }
    return {label: curves for label, curves in known.items() if curves}


def _draw_strip(ax: Axes, answer: Inspection, curves: dict[str, NDArray[np.float64]]) -> None:
    styles = {"after the settings": (canvas.ORANGE, "--"), "stopping here": (canvas.INK, ":")}
    edges = np.arange(len(answer.tokens) + 1) - 0.5
    for name, curve in curves.items():
        colour, dashes = styles.get(name, (canvas.BLUE, "-"))
        ax.stairs(curve, edges, color=colour, ls=dashes, lw=1.2, label=name, fill=not name)
    if answer.repeats:
        span = (answer.repeats.start - 0.5, answer.repeats.stop - 0.5)
        ax.axvspan(*span, color=canvas.FILLS["bad"], alpha=0.3, lw=0, zorder=0, label="repeats")
        ax.axvline((answer.loop_start or 0) - 0.5, color=canvas.RED, lw=2, label="the loop starts")
    ax.set_xlim(edges[0], edges[-1])
    ax.locator_params("x", integer=True, min_n_ticks=1)
    ax.spines[["top", "right"]].set_visible(False)


@plot_view(Inspection, "tokens", when=lambda answer: answer.tokens)
def plot_tokens(answer: Inspection, ax: Axes | None) -> Figure:
    placed = token_text.lay_out([token.text for token in answer.tokens], _WIDTH)
    height, strips = token_text.height_of(placed), _strips(answer)
    places = [(_LEFT, height + 0.12 + 0.5 * row, _WIDTH, 0.4) for row in range(len(strips))]
    text_ax, *strip_axes = canvas.panels(ax, [(_LEFT, 0, _WIDTH, height), *places])
    shades, meaning = _shades(answer)
    token_text.draw_tokens(text_ax, placed, shades, answer.repeats)
    shown = f"The first {len(placed)} tokens" if len(placed) < len(answer.tokens) else "The answer"
    repeats = ". The repeats are underlined" if answer.repeats else ""
    text_ax.set_title(f"{shown}: {meaning}{repeats}.", loc="left", fontsize=9)
    for strip_ax, (label, curves) in zip(strip_axes, strips.items(), strict=True):
        _draw_strip(strip_ax, answer, curves)
        strip_ax.set_ylabel(label, fontsize=8, rotation=0, ha="right", va="center")
        strip_ax.tick_params(labelbottom=strip_ax is strip_axes[-1])
    if strip_axes:
        strip_axes[-1].set_xlabel("position in the answer (tokens)", fontsize=9)
        below = {"loc": "upper left", "bbox_to_anchor": (0, -1.05), "ncols": 5}
        strip_axes[-1].legend(fontsize=8, frameon=False, **below)  # type: ignore[call-overload]
    return canvas.finish(ax or text_ax, answer.summary, answer)


def _heat(patches: Patches, weights: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the attention per pixel, added up over the tiles and crops that hold the pixel."""
    scale = _HEAT_CELLS / max(patches.width, patches.height)
    heat = np.zeros((math.ceil(patches.height * scale), math.ceil(patches.width * scale)))
    for box, weight in zip(patches.boxes(), weights, strict=True):
        left, top, right, bottom = np.round(box * scale).astype(int)
        area = (box[2] - box[0]) * (box[3] - box[1])
        heat[top : max(bottom, top + 1), left : max(right, left + 1)] += weight / area
    return heat


def _has_boxes(answer: Inspection) -> bool:
    return bool(answer.weights) and all(patches.regions for patches in answer.patches)


def _telling_positions(answer: Inspection) -> list[int]:
    """Return the tokens to which the images added most, and for a loop two of its repeats."""
    by_gain = sorted(range(len(answer.tokens)), key=lambda at: -(answer.tokens[at].image_gain or 0))
    first = [at for at in by_gain if at not in answer.repeats]
    words = [at for at in answer.repeats if answer.tokens[at].text.strip().isalnum()]
    repeated = words[:: max(1, len(words) // 2)][:2]
    return sorted([*first[: 6 - len(repeated)], *repeated])


def _draw_attention(ax: Axes, answer: Inspection, position: int) -> None:
    """Draw the image that got most of a token's attention, lit where it was attended to."""
    ends = np.cumsum([patches.embeddings for patches in answer.patches])
    weights = np.split(np.nan_to_num(answer.attention_weights()[position]), ends[:-1])
    number = int(np.argmax([part.sum() for part in weights]))
    patches, token = answer.patches[number], answer.tokens[position]
    heat, extent = _heat(patches, weights[number]), (0, patches.width, patches.height, 0)
    heat = heat[:, :, None] / (heat.max() or 1)
    overlay = np.concatenate([heat * (1, 0.85, 0), 0.45 - 0.1 * heat], axis=2)
    ax.imshow(np.asarray(patches.picture(answer.request.images[number], 700)), extent=extent)
    ax.imshow(overlay, extent=extent, interpolation="nearest")
    ax.set(xticks=[], yticks=[], anchor="NW")
    where = f" on image {number + 1}" if len(weights) > 1 else ""
    repeat = ", a repeat" if position in answer.repeats else ""
    facts = f"gain {token.image_gain:z.1f} nats, attention {weights[number].sum():.0%}{where}"
    title = canvas.legible(f"{position}: {quoted(token)}{repeat}\n{facts}")
    ax.set_title(title, loc="left", fontsize=9, parse_math=False)


@plot_view(Inspection, "attention", when=_has_boxes)
def plot_attention(answer: Inspection, ax: Axes | None) -> Figure:
    positions, first = _telling_positions(answer), answer.patches[0]
    columns = 2 if first.width > 1.5 * first.height else 3
    width = 8.7 / columns - 0.15
    height = min(3.4, max(0.6, width * first.height / first.width))
    places = [
        (
            0.15 + (width + 0.15) * (index % columns),
            (height + 0.55) * (index // columns),
            width,
            height,
        )
        for index in range(len(positions))
    ]
    panels = canvas.panels(ax, places)
    for panel, position in zip(panels, positions, strict=True):
        _draw_attention(panel, answer, position)
    title = "Where the model looked as it chose each of these tokens: the brighter, the more."
    return canvas.finish(ax or panels[0], title, answer)


def _draw_alternatives(ax: Axes, position: int, token: Token) -> None:
    def best_chance(other: Alternative) -> float:
        is_chosen = (other.id, other.text) == (token.id, token.text)
        return 1 if is_chosen else max(other.logprob, other.logprob_after or -math.inf)

    kept = sorted(token.alternatives, key=best_chance, reverse=True)[:_MAX_ALTERNATIVES]
    shown = [other for other in token.alternatives if other in kept]
    rows = np.arange(len(shown))
    before = np.exp([other.logprob for other in shown])
    ax.barh(rows - 0.2, before, 0.38, color=canvas.BLUE, label="the model's own")
    if token.logprob_after is not None:
        after = np.exp(np.array([other.logprob_after for other in shown], float))
        style = {"color": canvas.ORANGE, "hatch": "///", "label": "after the settings"}
        ax.barh(rows + 0.2, after, 0.38, **style)  # type: ignore[arg-type]
    labels = [
        canvas.legible(("▸ " if other is kept[0] else "") + quoted(other)[:16]) for other in shown
    ]
    ax.set_yticks(rows, labels, parse_math=False)
    ax.set(xlim=(0, 1), ylim=(_MAX_ALTERNATIVES - 0.5, -0.5))
    ax.set_title(f"token {position}", loc="left", fontsize=9)
    ax.set_xlabel("probability", fontsize=9)
    ax.spines[["top", "right"]].set_visible(False)


@plot_view(Inspection, "alternatives", when=lambda answer: answer.tokens)
def plot_alternatives(answer: Inspection, ax: Axes | None) -> Figure:
    tokens = answer.tokens
    effects = np.nan_to_num(list(map(_setting_effect, tokens)))
    weights, which = effects, "where the settings moved the most probability"
    if effects.max() < 0.01:
        weights, which = -_values(answer, "logprob"), "where the model was least sure"
    positions = np.argsort(-weights, kind="stable")[:3].tolist()
    if answer.repeats and answer.repeats.start not in positions:
        positions[-1] = answer.repeats.start
        which += f", and at the first repeat (token {answer.repeats.start})"
    places = [(1.15 + 2.9 * index, 0, 1.7, 1.9) for index in range(len(positions))]
    panels = canvas.panels(ax, places)
    for panel, position in zip(panels, sorted(positions), strict=True):
        _draw_alternatives(panel, position, tokens[position])
    panels[0].legend(
        loc="upper left", bbox_to_anchor=(0, -0.25), ncols=2, fontsize=8, frameon=False
    )
    title = f"The alternatives {which}. ▸ marks the answer's token."
    return canvas.finish(ax or panels[0], title, answer)


@plot_view(
    Inspection, "fork", when=lambda answer: answer.tokens and answer.parent and answer.parent.tokens
)
def plot_fork(answer: Inspection, ax: Axes | None) -> Figure:
    assert answer.parent is not None
    both, fork = (answer.parent, answer), answer.fork(answer.parent)
    layouts = [token_text.lay_out([token.text for token in one.tokens], 4.2, fork) for one in both]
    height = max(map(token_text.height_of, layouts))
    panels = canvas.panels(ax, [(0.15, 0, 4.2, height), (4.65, 0, 4.2, height)])
    names = ("The first answer", "The branch")
    for panel, one, placed, name in zip(panels, both, layouts, names, strict=True):
        token_text.draw_tokens(panel, placed, _shades(one)[0], one.repeats)
        panel.set_title(f"{name}{', which loops' if one.repeats else ''}", loc="left", fontsize=9)
    before = token_text.visible("".join(token.text for token in answer.tokens[:fork])[-30:])
    title = f"The answers fork at token {fork}, after “{before}”; {_shades(answer)[1]}."
    return canvas.finish(ax or panels[0], title, answer)
