"""Chooses the setting with the fewest loops and the least damage, and says how certain that is."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mmlab.core.messages import Text, counted, join, say
from mmlab.core.result import Basis, Result
from mmlab.generate.engines.settings import Settings

BROKEN = ("loop", "empty", "gibberish")  # trading one of these for another fixes nothing
_OFF_TASK = ("echo", "wrong-script")


class Rate(NamedTuple):
    hits: int
    total: int

    @classmethod
    def of(cls, labels: Sequence[str], wanted: Sequence[str]) -> "Rate":
        return cls(sum(label in wanted for label in labels), len(labels))

    @property
    def share(self) -> float:
        return self.hits / self.total if self.total else 0.0

    def interval(self) -> tuple[float, float]:
        """Return the 95% Wilson interval, which holds even for a handful of trials."""
        if not self.total:
            return 0.0, 1.0
        z, n, p = 1.959964, self.total, self.share
        centre = (p + z * z / (2 * n)) / (1 + z * z / n)
        half = z * math.sqrt(p * (1 - p) / n + z * z / (4 * n * n)) / (1 + z * z / n)
        return max(0.0, centre - half), min(1.0, centre + half)

    def in_words(self) -> Text:
        low, high = self.interval()
        return say("sweep.rate", hits=self.hits, total=self.total, low=low, high=high)


class Price(NamedTuple):
    """What a setting does to the answers, apart from loops."""

    score: float | None  # the mean of the user's score
    diversity: float | None  # the share of distinct word pairs in a prompt's answers
    mean_logprob: float | None  # under the model's own distribution


@dataclass(frozen=True)
class Candidate:
    """What a sweep found out about one setting."""

    name: str
    settings: Settings
    labels: Sequence[str]  # one per trial
    price: Price
    is_baseline: bool
    why_unsupported: str  # empty if vLLM has the setting

    def rate(self, *labels: str) -> Rate:
        return Rate.of(self.labels, labels)

    @property
    def broken(self) -> Rate:
        return self.rate(*BROKEN)


@dataclass(frozen=True)
class Recommendation(Result):
    headline: str
    reasons: tuple[str, ...]
    setting: str | None = None  # None if changing the sampling is not advised
    values: Settings | None = None
    loops: Rate | None = None

    @property
    def summary(self) -> str:
        return self.headline


def _damage(candidate: Candidate) -> tuple[float, ...]:
    """Rank by broken answers, then by score, then by answers off the task, then by likelihood."""
    score, _, logprob = candidate.price
    return (
        candidate.broken.share,
        math.inf if score is None else -score,
        candidate.rate(*_OFF_TASK).share,
        math.inf if logprob is None else -logprob,
    )


def _price_changes(new: Price, old: Price) -> Iterator[Text]:
    if new.score is not None and old.score is not None:
        yield say("sweep.score", new=new.score, old=old.score)
    if new.diversity is not None and old.diversity is not None:
        yield say("sweep.diversity", new=new.diversity, old=old.diversity)
    if new.mean_logprob is not None and old.mean_logprob is not None:
        yield say("sweep.logprob", new=new.mean_logprob, old=old.mean_logprob)


def _reasons_to_use(best: Candidate, usual: Candidate, usable: list[Candidate]) -> Iterator[Text]:
    yield say("sweep.failure-rate", setting=best.name, rate=best.broken.in_words())
    _, worst_case = best.broken.interval()
    if best is not usual:
        yield say("sweep.usual-rate", usual=usual.name, rate=usual.broken.in_words())
        if changes := join(_price_changes(best.price, usual.price), "; "):
            yield say("sweep.price", usual=usual.name, changes=changes)
        if usual.broken.interval()[0] <= worst_case:
            yield say("sweep.overlap")
    others = [other for other in usable if other is not best and other is not usual]
    if rivals := sum(other.broken.share <= worst_case for other in others):
        yield say("sweep.rivals", rivals=counted(rivals, "other setting"))
    if best.settings.greedy:
        yield say("sweep.greedy")


def _reasons_to_keep(usual: Candidate, usable: list[Candidate]) -> Iterator[Text]:
    yield say("sweep.failure-rate", setting=usual.name, rate=usual.broken.in_words())
    if worse := [say("sweep.name", setting=other.name) for other in usable if other.broken.hits]:
        yield say("sweep.others-worse", settings=join(worse, ", "))
    if off_task := usual.rate(*_OFF_TASK).hits:
        yield say("sweep.off-task", count=off_task)


def recommend(
    basis: Basis, candidates: list[Candidate], error: str | None, was_stopped: bool
) -> Recommendation:
    """Return the advice for a sweep's settings. `error` says why the sweep is incomplete."""
    notes = [
        say("sweep.skipped", setting=candidate.name, why=candidate.why_unsupported)
        for candidate in candidates
        if candidate.why_unsupported
    ]
    if error:
        notes.append(say("sweep.sweep-incomplete", reason=error))
    tried = [candidate for candidate in candidates if candidate.labels]
    usable = [candidate for candidate in tried if not candidate.why_unsupported]
    if not usable or (was_stopped and len(tried) < len(candidates)):
        return Recommendation(basis, say("sweep.too-few-runs"), tuple(notes))
    best = min(usable, key=_damage)
    if best.broken.share >= 0.5:
        reason = say("sweep.best-fails", setting=best.name, rate=best.broken.in_words())
        return Recommendation(basis, say("sweep.nothing-helps"), (reason, *notes))
    # The setting that needs a fix: the baseline if that fails, or else the one that fails most.
    baseline = next((candidate for candidate in usable if candidate.is_baseline), None)
    usual = max(usable, key=lambda candidate: candidate.rate("loop", "empty").share)
    if baseline and baseline.broken.hits:
        usual = baseline
    elif not usual.rate("loop", "empty").hits:
        reasons = (*_reasons_to_keep(baseline or best, usable), *notes)
        return Recommendation(basis, say("sweep.nothing-loops"), reasons)
    loops = best.rate("loop")
    headline = say("sweep.use", setting=best.name, rate=loops.in_words())
    reasons = (*_reasons_to_use(best, usual, usable), *notes)
    return Recommendation(basis, headline, reasons, best.name, best.settings, loops)
