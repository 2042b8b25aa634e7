"""Finds the kind and the value of a penalty that would explain the answers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmlab.core.messages import fixed, join, say
from mmlab.generate.explain.evidence import Evidence, Trial
from mmlab.generate.explain.result import (
    PENALTY,
    TIE,
)
from mmlab.generate.explain.suspects import Suspect

PENALTIES = {
    "repetition_penalty": [hundredths / 100 for hundredths in range(102, 201)],
    "frequency_penalty": [twentieths / 20 for twentieths in range(1, 41)],
    "presence_penalty": [twentieths / 20 for twentieths in range(1, 41)],
}
_PENALTY_FORMS = 20  # about as many of those values can be told apart


def _roundest(values: list[float], costs: list[float]) -> tuple[float, list[float]]:
    """Return the roundest of the best values, and all that the answers cannot tell from it."""
    close = {
        value: cost for value, cost in zip(values, costs, strict=True) if cost < min(costs) + 2
    }

    def oddness(value: float) -> float:
        return close[value] + sum(round(value * 100) % step > 0 for step in (5, 10))

    return min(close, key=oddness), list(close)


def _fit_value(evidence: Sequence[Evidence], name: str) -> Trial:
    """Return the best value's trial. It may change the spelling, and so the best value again."""
    scores = tuple(item.sound for item in evidence)
    # Only a repetition penalty is common in a generation config.
    charge = math.log(_PENALTY_FORMS) + (name != "repetition_penalty")
    trials: dict[float, Trial] = {}
    for _ in range(3):
        pairs = zip(evidence, scores, strict=True)
        costs: Any = sum(
            item.scorer.penalty_costs(score, name, PENALTIES[name]) for item, score in pairs
        )
        value, close = _roundest(PENALTIES[name], costs.tolist())
        detail = say("explain.penalty-value", name=fixed(name), value=value)
        if close[1:]:
            detail = say("explain.penalty-range", setting=detail, low=close[0], high=close[-1])
        suspect = Suspect(PENALTY, detail, penalty=((name, value),))
        if value in trials:
            trials[value] = replace(trials[value], suspect=suspect)
            break
        scores = tuple(item.score(item.scorer, **{name: value}) for item in evidence)
        trials[value] = Trial(suspect, scores, len(evidence[0].scorer.prompt), charge)
    return min(trials.values(), key=lambda trial: trial.rank)


def best_penalty(evidence: Sequence[Evidence]) -> Trial | None:
    """Return the best penalty that no request has, with any other kind that fits as well."""
    used = {name for item in evidence for name in item.samplings[0].changed()}
    trials = [_fit_value(evidence, name) for name in PENALTIES if name not in used]
    if not trials:
        return None
    best, *others = sorted(trials, key=lambda trial: trial.rank)
    tied = [best, *(other for other in others if other.rank < (False, best.rank[1] + TIE))]
    detail = join((trial.suspect.detail for trial in tied), ", or ")
    penalty = tuple(trial.suspect.penalty[0] for trial in tied)
    return replace(best, suspect=Suspect(PENALTY, detail, penalty=penalty))
