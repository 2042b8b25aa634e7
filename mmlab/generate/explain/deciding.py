"""Picks the tokens that decide between the candidates, whose spellings may differ."""

from bisect import bisect_right
from collections.abc import Sequence

from mmlab.generate.engines.local.encoding import Encoder
from mmlab.generate.explain.evidence import Trial
from mmlab.generate.explain.likelihood import Score, Step
from mmlab.generate.explain.result import (
    DecidingToken,
)

_MAX_TOKENS = 12
_AGAINST_SOUND = 5  # of them; every other candidate gets its worst one
Place = tuple[int, int]  # the index of an answer, and a position in it


def _offsets(encoder: Encoder, score: Score) -> list[int]:
    """Return where each step starts in the text, after any white space in front of it."""
    ids = list(score.ids)
    text, ends = encoder.decode(ids), encoder.token_ends(ids) or range(1, len(ids) + 1)
    indent = len(text) - len(text.lstrip())
    return [max(0, offset - indent) for offset in (0, *ends)][: len(score.steps)]


def _aligned(encoder: Encoder, trial: Trial, shown: Trial) -> dict[Place, list[Step]]:
    """Return the trial's steps under the token of the shown trial in which each of them starts."""
    steps: dict[Place, list[Step]] = {}
    for answer, (score, other) in enumerate(zip(trial.scores, shown.scores, strict=True)):
        positions = list(range(len(score.steps)))
        if score.ids != other.ids:
            starts = _offsets(encoder, other)
            positions = [bisect_right(starts, start) - 1 for start in _offsets(encoder, score)]
        for position, step in zip(positions, score.steps, strict=True):
            steps.setdefault((answer, position), []).append(step)
    return steps


def deciding_tokens(
    encoder: Encoder, trials: Sequence[Trial], shown: Trial
) -> tuple[list[DecidingToken], list[tuple[float, ...]]]:
    """Return the shown trial's tokens that count most against the trials, and each trial's gaps.

    `trials` starts with the sound model.
    """
    aligned = [_aligned(encoder, trial, shown) for trial in trials]
    places: list[Place] = []
    for index, steps in enumerate(aligned):
        # Costs are capped, so the gap breaks their ties.
        losses = {
            place: sum(step.cost - step.expected + step.gap / 100 for step in own)
            for place, own in steps.items()
        }
        worst = sorted(losses, key=lambda place: -losses[place])[: 1 if index else _AGAINST_SOUND]
        places += [place for place in worst if losses[place] > 1]
    places = sorted(list(dict.fromkeys(places))[:_MAX_TOKENS])

    tokens, decode = [], encoder.tokenizer.decode
    for answer, position in places:
        ids, sound = list(shown.scores[answer].ids), aligned[0].get((answer, position))
        text, before = decode(ids[position : position + 1]), encoder.decode(ids[:position])
        instead = decode(sound[0].rivals[:1]) if sound else ""
        tokens.append(DecidingToken(answer, position, text, before[-24:], instead))
    gaps = [
        tuple(sum(step.gap for step in steps.get(place, ())) for place in places)
        for steps in aligned
    ]
    return tokens, gaps
