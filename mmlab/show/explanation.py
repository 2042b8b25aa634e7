"""Views of an explanation."""

from typing import Any

from mmlab.generate.explain.result import NONE, UNEXPLAINED, Candidate, DecidingToken, Explanation
from mmlab.show import blocks as b
from mmlab.show import canvas
from mmlab.show.canvas import Axes, Figure
from mmlab.show.catalogue import DataFrame, plot_view, records, table_view, text_view
from mmlab.show.generation import describe_settings
from mmlab.show.token_text import visible

_FULL_GAP = 6.0  # nats, for the darkest cell


def _tone(result: Explanation) -> b.Tone:
    if result.cause == NONE:  # only a greedy answer that rules out the faults earns the tick
        return "good" if result.is_greedy and not result.not_ruled_out else "info"
    return "warn" if result.cause == UNEXPLAINED else "bad"


def _name(candidate: Candidate) -> str:
    return "the sound model" if candidate.cause == NONE else candidate.cause


def _outcome(candidate: Candidate, result: Explanation) -> str:
    if candidate.cause in result.causes:
        return "explains it"
    if not candidate.fits:
        return "ruled out"
    return "not needed" if result.cause == NONE else "less likely"


def _token(token: DecidingToken) -> str:
    return f"“{visible(token.text)}”" if token.text else "(the end)"


def _place(token: DecidingToken, result: Explanation) -> str:
    answer = f"answer {token.answer + 1}, " if result.answers[1:] else ""
    return f"{answer}{token.position}"


@text_view(Explanation)
def explanation_blocks(result: Explanation) -> list[b.Block]:
    blocks: list[b.Block] = [
        b.Banner(_tone(result), f"Cause: {' or '.join(result.causes)}", result.summary)
    ]
    for cause in result.causes:
        if fix := result.fix_for(cause):
            label = "Next step" if cause == UNEXPLAINED else "Fix"
            blocks.append(b.Line(f"{label} for {cause}" if result.causes[1:] else label, fix))
    rows: list[list[b.Cell]] = [
        [_name(one), one.detail, _outcome(one, result), f"{one.gap:.2f}", f"{one.cost:.1f}"]
        for one in result.candidates
    ]
    head = ("candidate", "in its best form", "outcome", "short of its best (nats)", "cost (nats)")
    blocks.append(b.Fold("The candidates", [b.Table(head, rows)]))
    tokens: list[list[b.Cell]] = [
        [_place(one, result), f"…{visible(one.before)}", _token(one), f"“{visible(one.instead)}”"]
        for one in result.deciding
    ]
    if tokens:
        table = b.Table(("position", "after", "the answer has", "the sound model's best"), tokens)
        blocks.append(b.Fold("The tokens that decide it", [table]))
    for answer in result.answers:
        title = f"The answer, scored with {describe_settings(answer.settings)}"
        blocks.append(b.Fold(title, [b.Code(b.shorten(answer.text, 4000))]))
    return [*blocks, *b.footer(result.basis)]


@table_view(Explanation)
def explanation_table(result: Explanation) -> DataFrame:
    """Return a row for each candidate, the best first."""
    return records(result.candidates, Candidate).drop(columns="gaps")


@plot_view(Explanation, "tokens")
def plot_tokens(result: Explanation, ax: Axes | None) -> Figure:
    # The sound model goes second, where it is easy to compare with the cause.
    candidates = sorted(
        result.candidates, key=lambda one: (one.cause not in result.causes, one.cause != NONE)
    )
    tokens, columns = result.deciding, len(result.deciding)
    ax = canvas.axes(ax, 1.6 + 0.29 * len(candidates), left=2.3)
    for row, candidate in enumerate(candidates):
        weight = "bold" if candidate.cause in result.causes else "normal"
        for column, gap in enumerate([*candidate.gaps[:columns], candidate.gap]):
            shade = (canvas.RED, 0.04 + 0.6 * min(1.0, gap / _FULL_GAP))
            colour = canvas.PALE if column == columns else shade
            canvas.rectangle(ax, column - 0.47, row - 0.45, 0.94, 0.9, fc=colour, lw=0)
            canvas.write(
                ax, column, row, f"{gap:.1f}" if gap >= 0.05 else "0", weight=weight, fontsize=8
            )
    rows = [f"{_name(one)}: {_outcome(one, result)}" for one in candidates]
    canvas.label_grid(ax, [""] * (columns + 1), rows)
    labels = [canvas.legible(f"{_place(token, result)}: {_token(token)[:18]}") for token in tokens]
    style: dict[str, Any] = {
        "parse_math": False,
        "rotation": 35,
        "ha": "right",
        "rotation_mode": "anchor",
    }
    ax.set_xticks(range(columns + 1), [*labels, "all tokens"], **style)
    xlabel = "the deciding tokens, with the nats by which each falls short of the model's best"
    return canvas.finish(ax, result.summary, result, xlabel)
