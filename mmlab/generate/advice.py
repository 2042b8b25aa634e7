"""From a sweep to a choice: the fewest loops at the least damage, and how sure that is."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from mmlab.core.messages import counted
from mmlab.core.result import Result
from mmlab.generate.engines.settings import Settings
from mmlab.generate.rates import Rate

if TYPE_CHECKING:
    from mmlab.generate.sweep import Sweep

# A setting that trades a loop for one of the others has cured nothing.
BROKEN = ("loop", "empty", "gibberish")
_FAULTY = "loop, or are empty or gibberish"


class Price(NamedTuple):
    score: float | None  # the mean of the user's own
    diversity: float | None  # the share of distinct word pairs in a prompt's answers
    mean_logprob: float | None  # under the model without any setting


@dataclass(frozen=True)
class Recommendation(Result):
    """`setting` is None where no change of sampling is advised."""

    headline: str
    reasons: tuple[str, ...]
    setting: str | None = None
    values: Settings | None = None
    loops: Rate | None = None

    @property
    def summary(self) -> str:
        return self.headline


def _damage(sweep: "Sweep", name: str) -> tuple[float, ...]:
    price = sweep.price(name)
    score, likelihood = (
        -math.inf if value is None else value for value in (price.score, price.mean_logprob)
    )
    off_task = sweep.rate(name, "echo", "wrong-script").share
    return sweep.rate(name, *BROKEN).share, -score, off_task, -likelihood


def _cost(sweep: "Sweep", best: str, usual: str) -> list[str]:
    measures = ("your score", "diversity", "logprob a token")
    changes = [
        f"{measure} {new:.2f} against {old:.2f}"
        for measure, new, old in zip(measures, sweep.price(best), sweep.price(usual), strict=True)
        if new is not None and old is not None
    ]
    return [f"Its price, beside “{usual}”: {'; '.join(changes)}."] if changes else []


def _doubt(sweep: "Sweep", best: str, usual: str, broken: dict[str, Rate]) -> list[str]:
    high, doubts = broken[best].interval()[1], []
    if best != usual and broken[usual].interval()[0] <= high:
        doubts.append("The two intervals overlap, so add prompts or seeds before you rely on it.")
    if rivals := [n for n in broken if n not in (best, usual) and broken[n].share <= high]:
        doubts.append(f"This sweep cannot tell it from {counted(len(rivals), 'other setting')}.")
    if sweep.settings[best].greedy:
        doubts.append("A greedy setting is one trial a prompt: only more prompts make it surer.")
    return doubts


def _nothing_loops(sweep: "Sweep", usual: str, broken: dict[str, Rate]) -> list[str]:
    reasons = [f"With “{usual}”, {broken[usual].in_words()} answers {_FAULTY}."]
    if worse := [f"“{name}”" for name, rate in broken.items() if rate.hits]:
        reasons.append(f"Keep to it: some answers are gibberish under {', '.join(worse)}.")
    if off_task := sweep.rate(usual, "echo", "wrong-script").hits:
        reasons.append(f"{off_task} of them echo the prompt or are in the wrong script.")
    return reasons


def recommend(sweep: "Sweep", baseline: str) -> Recommendation:
    broken = {name: sweep.rate(name, *BROKEN) for name in sweep.settings}
    notes = [f"“{name}” was left out: {why}." for name, why in sweep.lacking.items()]
    if sweep.error:
        notes.append(f"The sweep is incomplete. {sweep.error}")
    usable = {n: rate for n, rate in broken.items() if rate.total and n not in sweep.lacking}
    if not usable or (sweep.stopped and not all(rate.total for rate in broken.values())):
        return Recommendation(sweep.basis, "Too few runs count to recommend a setting.", (*notes,))
    best = min(usable, key=lambda name: _damage(sweep, name))
    if usable[best].share >= 0.5:
        reason = f"Even with the best, “{best}”, {usable[best].in_words()} answers {_FAULTY}."
        headline = "Sampling is not your problem: no setting tried cures it. Run mmlab.triage."
        return Recommendation(sweep.basis, headline, (reason, *notes))
    # The setting to be cured: the model's own if that fails, else the one that fails most.
    usual = max(usable, key=lambda name: sweep.rate(name, "loop", "empty").share)
    if baseline in usable and usable[baseline].hits:
        usual = baseline
    elif not sweep.rate(usual, "loop", "empty").hits:
        reasons = _nothing_loops(sweep, baseline if baseline in usable else best, usable)
        headline = "Sampling is not your problem: nothing loops under any setting tried."
        return Recommendation(sweep.basis, headline, (*reasons, *notes))
    loops = sweep.rate(best, "loop")
    reasons = [f"With it, {usable[best].in_words()} answers {_FAULTY}."]
    if best != usual:
        reasons += [f"With “{usual}”, {usable[usual].in_words()} do.", *_cost(sweep, best, usual)]
    reasons += _doubt(sweep, best, usual, usable)
    headline = f"Use “{best}”: {loops.in_words()} of its answers loop."
    return Recommendation(
        sweep.basis, headline, (*reasons, *notes), best, sweep.settings[best], loops
    )
