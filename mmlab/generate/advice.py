"""Chooses the cheapest setting that is not measurably worse, and says how certain that is."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from mmlab.core.messages import Text, counted, join, say
from mmlab.core.result import Basis, Result
from mmlab.generate.engines.settings import Settings
from mmlab.generate.runs import (
    BROKEN,
    Difference,
    Estimate,
    Measure,
    Run,
    badness,
    by_prompt,
    mean_of,
)

_OFF_TASK = ("echo", "wrong-script")
_MARGIN = 0.05  # the largest loss that counts as small: of the characters, answers or best score
_LOOP_LEAD = 0.25  # the share of the best score that its loops may account for
_FEWEST_PROMPTS = 5  # to call a cheaper setting no worse
_FEWEST_TRIALS = 8  # to say that nothing loops
_MANY_SETTINGS = 8  # after which a fault that none of them fixes is unlikely to be the sampling's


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


def _is_still_reasoning(run: Run) -> bool:
    """Return whether max_tokens ended the run before its answer began, though it did not loop."""
    answer = run.generation
    in_think_tags = "<think>" in answer.text and "</think>" not in answer.text
    has_no_answer = in_think_tags or (bool(answer.reasoning) and run.reading.label == "empty")
    return run.reading.cut_off and has_no_answer and not run.reading.loop


@dataclass(frozen=True, eq=False)
class Candidate:
    """What a sweep found out about one setting."""

    name: str
    settings: Settings
    trials: Sequence[Run]
    price: Price
    is_baseline: bool

    def rate(self, *labels: str) -> Rate:
        return Rate.of([run.reading.label for run in self.trials], labels)

    @cached_property
    def broken(self) -> Rate:
        return self.rate(*BROKEN)

    def faults(self, measure: Measure) -> dict[str, float]:
        """Return a measure for each prompt, with the sign that makes higher worse."""
        sign = -1 if measure == "score" else 1
        return {prompt: sign * value for prompt, value in by_prompt(self.trials, measure).items()}

    def mean(self, measure: Measure) -> float | None:
        return mean_of(by_prompt(self.trials, measure).values())

    def rank(self, measure: Measure) -> tuple[float, float]:
        """Rank by a measure. A mean that lacks some prompts, as when a scorer fails, comes last."""
        faults = self.faults(measure)
        return -len(faults), mean_of(faults.values()) or 0

    def loss(self, other: "Candidate", measure: Measure) -> Estimate:
        """Return by how much this is worse than the other, prompt by prompt."""
        ours, theirs = self.faults(measure), other.faults(measure)
        if not theirs or theirs.keys() - ours.keys():
            return Estimate(*[math.inf if theirs else 0.0] * 3)
        return Estimate.of([ours[prompt] - theirs[prompt] for prompt in theirs])


@dataclass(frozen=True)
class Recommendation(Result):
    headline: str
    reasons: tuple[str, ...]
    setting: str | None = None  # None if no setting is advised
    values: Settings | None = None
    loops: Rate | None = None
    worse: tuple[Difference, ...] = field(default=(), repr=False)  # the worst first
    flags: str = ""  # for `vllm serve`
    at_once: int | None = None  # requests like the sweep's, if they have images

    @property
    def summary(self) -> str:
        return self.headline


def not_enough_evidence(basis: Basis, why: Text, *reasons: Text) -> Recommendation:
    return Recommendation(basis, say("sweep.not-enough-evidence", why=why), reasons)


class Advisor:
    """Compares settings that have all answered the same prompts."""

    def __init__(self, basis: Basis, candidates: list[Candidate]) -> None:
        self._basis, self._all = basis, candidates
        qualities: tuple[Measure, ...] = ("cer", "score")
        self._tops = {  # the best setting by each measure of quality that the sweep has
            measure: min(candidates, key=lambda candidate: candidate.rank(measure))
            for measure in qualities
            if any(candidate.faults(measure) for candidate in candidates)
        }
        self._judged = max((len(top.faults(m)) for m, top in self._tops.items()), default=0)
        self._score_scale = max(abs(candidate.mean("score") or 0) for candidate in candidates)
        has_counts = all(candidate.mean("image_tokens") is not None for candidate in candidates)
        self._unit: Measure = "image_tokens" if has_counts else "prompt_tokens"
        # Two engines may count one text differently, which is no saving.
        self._resolution_varies = len({repr(c.settings.resolution()) for c in candidates}) > 1

    def _cost(self, candidate: Candidate) -> float:
        has_cost = self._resolution_varies or self._unit == "image_tokens"
        return (candidate.mean(self._unit) or 0) if has_cost else 0

    def _margin(self, measure: Measure) -> float:
        return _MARGIN * (self._score_scale if measure == "score" else 1)

    def _is_no_worse(self, candidate: Candidate, other: Candidate, measure: Measure) -> bool:
        """Return whether the loss could be chance, and is small even at the interval's far end."""
        loss = candidate.loss(other, measure)
        is_judged = len(other.faults(measure)) >= _FEWEST_PROMPTS
        return loss.mean <= 0 or (
            is_judged and loss.low <= 0 and loss.high <= self._margin(measure)
        )

    def _loses_only_to_loops(self, candidate: Candidate, top: Candidate) -> bool:
        """Return whether the top score's lead is moderate, and comes from its runaway loops.

        A loop inflates a score that counts lines, words or matches.
        """
        runaways = {run.prompt for run in top.trials if run.reading.loop and run.reading.cut_off}
        rest = replace(top, trials=[run for run in top.trials if run.prompt not in runaways])
        is_moderate = candidate.loss(top, "score").mean <= _LOOP_LEAD * self._score_scale
        return is_moderate and candidate.loss(rest, "score").mean <= self._margin("score")

    def _is_safe(self, candidate: Candidate) -> bool:
        """Return whether a setting gives up little of the best quality, whatever it gains."""
        return all(
            candidate.loss(top, measure).mean <= self._margin(measure)
            or (measure == "score" and self._loses_only_to_loops(candidate, top))
            for measure, top in self._tops.items()
        )

    def _damage(self, candidate: Candidate) -> tuple[object, ...]:
        """Rank by quality, then by broken answers, answers off the task and likelihood."""
        logprob = candidate.price.mean_logprob
        return (
            *map(candidate.rank, self._tops),
            candidate.broken.share,
            candidate.broken.total < 2,
            0 if self._tops else -self._cost(candidate),  # nothing shows what a saving loses
            candidate.rate(*_OFF_TASK).share,
            len(candidate.settings.resolution()),
            math.inf if logprob is None else -logprob,
        )

    def _best(self, safe: list[Candidate]) -> Candidate:
        """Return the best of the settings that break no more answers than any other."""
        cleanest = min(safe, key=lambda candidate: candidate.broken.share)
        clean = [
            candidate
            for candidate in safe
            if candidate.broken.share == cleanest.broken.share
            or self._is_no_worse(candidate, cleanest, "broken")
        ]
        return min(clean, key=self._damage)

    def _cheapest(self, safe: list[Candidate], best: Candidate) -> Candidate:
        if self._judged < _FEWEST_PROMPTS:
            return best
        measures: tuple[Measure, ...] = (*self._tops, "broken")
        as_good = [c for c in safe if all(self._is_no_worse(c, best, m) for m in measures)]
        return min([best, *as_good], key=lambda c: (self._cost(c), self._damage(c)))

    def _comparison(self, candidate: Candidate, other: Candidate) -> Text:
        """Return a setting's quality beside another's, with the interval of the difference."""
        changes = []
        for measure in self._tops:
            new, old = candidate.mean(measure), other.mean(measure)
            if new is None or old is None:
                continue
            key = "sweep.cer" if measure == "cer" else "sweep.score"
            changes.append(say(key, new=new, old=old))
            _, low, high = candidate.loss(other, measure)
            if math.isfinite(high - low) and high > low:
                key = "sweep.cer-interval" if measure == "cer" else "sweep.score-interval"
                changes[-1] = say(key, change=changes[-1], low=low, high=high)
        return join(changes, "; ")

    def _why_not(self, candidate: Candidate, best: Candidate) -> Text:
        broken = say("sweep.more-broken", rate=candidate.broken.in_words())
        is_more_broken = candidate.broken.share > best.broken.share
        return join([self._comparison(candidate, best), broken if is_more_broken else ""], "; ")

    def _worse(self, chosen: Candidate, others: list[Candidate]) -> tuple[Difference, ...]:
        """Return the prompts that do worse with the chosen setting than with one of the others."""
        measures: tuple[Measure, ...] = (*self._tops, "broken")
        worst_runs = {run.prompt: run for run in sorted(chosen.trials, key=badness)}
        worse: dict[str, Difference] = {}
        for other in others:
            best_runs = {run.prompt: run for run in sorted(other.trials, key=badness, reverse=True)}
            for measure in measures:
                ours, theirs = chosen.faults(measure), other.faults(measure)
                losses = {p: ours[p] - theirs[p] for p in ours if ours[p] > theirs.get(p, math.inf)}
                for prompt in sorted(losses, key=losses.__getitem__, reverse=True):
                    difference = Difference(prompt, best_runs[prompt], worst_runs[prompt])
                    worse.setdefault(prompt, difference)
        return tuple(worse.values())

    def _about_the_fix(self, chosen: Candidate, usual: Candidate) -> Iterator[Text]:
        yield say("sweep.failure-rate", setting=chosen.name, rate=chosen.broken.in_words())
        if chosen is not usual:
            yield say("sweep.usual-rate", usual=usual.name, rate=usual.broken.in_words())
            changes, new, old = [self._comparison(chosen, usual)], chosen.price, usual.price
            if new.diversity is not None and old.diversity is not None:
                changes.append(say("sweep.diversity", new=new.diversity, old=old.diversity))
            if new.mean_logprob is not None and old.mean_logprob is not None:
                changes.append(say("sweep.logprob", new=new.mean_logprob, old=old.mean_logprob))
            if any(changes):
                yield say("sweep.price", usual=usual.name, changes=join(changes, "; "))
        worst_case = chosen.broken.interval()[1]
        others = [other for other in self._all if other not in (chosen, usual)]
        if not self._tops:
            if rivals := sum(other.broken.share <= worst_case for other in others):
                yield say("sweep.rivals", rivals=counted(rivals, "other setting"))
            yield say("sweep.quality-unknown")
        if chosen.settings.greedy and chosen.broken.total < _FEWEST_TRIALS:
            yield say("sweep.greedy")

    def _about_the_cost(self, chosen: Candidate, best: Candidate) -> Iterator[Text]:
        if chosen is not best:
            yield say("sweep.price", usual=best.name, changes=self._comparison(chosen, best))
        if cheaper := [other for other in self._all if self._cost(other) < self._cost(chosen)]:
            nearest = min(cheaper, key=lambda other: (-self._cost(other), self._damage(other)))
            if self._judged >= _FEWEST_PROMPTS:
                why = self._why_not(nearest, best)
                yield say("sweep.cheaper-is-worse", setting=nearest.name, why=why)
        elif self._resolution_varies and len(set(map(self._cost, self._all))) == 1:
            yield say("sweep.same-cost")

    def _about_max_tokens(self, candidate: Candidate) -> Iterator[Text]:
        cut_off = [run for run in candidate.trials if run.reading.cut_off and not run.reading.loop]
        if cut_off:
            limit, total = candidate.settings.max_tokens, len(candidate.trials)
            yield say("sweep.some-cut-off", count=len(cut_off), total=total, max_tokens=limit)

    def _needs_more_tokens(self, best: Candidate) -> Recommendation | None:
        """Return the advice to raise max_tokens, if that and not the sampling ends the answers."""
        limit = max(candidate.settings.max_tokens for candidate in self._all)
        has_loops = any(candidate.rate("loop").hits for candidate in self._all)
        for candidate in [best] if has_loops else self._all:
            count, total = sum(map(_is_still_reasoning, candidate.trials)), len(candidate.trials)
            if candidate.settings.max_tokens == limit and count >= total / 4:
                headline = say("sweep.raise-max-tokens", count=count, total=total, max_tokens=limit)
                return Recommendation(self._basis, headline, ())
        if "cer" in self._tops and best.rate("cut-off").share >= 0.5:
            why = say("sweep.texts-cut-off")
            return not_enough_evidence(self._basis, why, *self._about_max_tokens(best))
        return None

    def _without_a_fix(self, best: Candidate, cleanest: Candidate) -> Recommendation:
        reason = say("sweep.best-fails", setting=best.name, rate=best.broken.in_words())
        if cleanest.broken.share < 0.5:
            changes = self._comparison(cleanest, best)
            headline = say("sweep.fix-does-harm", setting=cleanest.name, changes=changes)
            worse = self._worse(cleanest, [best])
            return Recommendation(self._basis, headline, (reason,), worse=worse)
        settings = counted(len(self._all), "setting")
        if len(self._all) < _MANY_SETTINGS:
            return not_enough_evidence(self._basis, say("sweep.few-tried", tried=settings), reason)
        return Recommendation(self._basis, say("sweep.nothing-helps", tried=settings), (reason,))

    def _without_loops(self, usual: Candidate) -> Recommendation:
        """Return the advice where nothing needs a fix, and quality cannot be compared."""
        reasons = [say("sweep.failure-rate", setting=usual.name, rate=usual.broken.in_words())]
        if worse := [say("sweep.name", setting=c.name) for c in self._all if c.broken.hits]:
            reasons.append(say("sweep.others-worse", settings=join(worse, ", ")))
        if off_task := usual.rate(*_OFF_TASK).hits:
            reasons.append(say("sweep.off-task", count=off_task))
        reasons += self._about_max_tokens(usual)
        trials = sum(candidate.broken.total for candidate in self._all)
        answers, tried = counted(trials, "answer"), counted(len(self._all), "setting")
        if self._resolution_varies and not self._tops:
            why = say("sweep.no-quality")
        elif self._resolution_varies:
            why = say("sweep.few-prompts", count=self._judged, needed=_FEWEST_PROMPTS)
        elif trials < _FEWEST_TRIALS:
            why = say("sweep.few-answers", answers=answers)
        else:
            headline = say("sweep.nothing-loops", answers=answers, tried=tried)
            return Recommendation(self._basis, headline, tuple(reasons))
        return not_enough_evidence(self._basis, why, *reasons)

    def _headline(self, chosen: Candidate, best: Candidate, usual: Candidate | None) -> Text:
        if self._judged >= _FEWEST_PROMPTS and len(set(map(self._cost, self._all))) > 1:
            key = "sweep.image-tokens" if self._unit == "image_tokens" else "sweep.prompt-tokens"
            cost, most = say(key, tokens=self._cost(chosen)), max(map(self._cost, self._all))
            if self._cost(chosen) == most:
                return say("sweep.use-costliest", setting=chosen.name, cost=cost)
            return say("sweep.use-cheaper", setting=chosen.name, cost=cost, most=most)
        if usual is None:
            return say("sweep.use-best", setting=chosen.name)
        is_certain = chosen is usual or usual.broken.interval()[0] > chosen.broken.interval()[1]
        key = "sweep.use" if is_certain else "sweep.try"
        return say(key, setting=chosen.name, rate=chosen.rate("loop").in_words())

    def recommend(self) -> Recommendation:
        safe = list(filter(self._is_safe, self._all)) or [min(self._all, key=self._damage)]
        best = self._best(safe)
        cleanest = min(self._all, key=lambda c: (c.broken.share, self._damage(c)))
        if more_tokens := self._needs_more_tokens(best):
            return more_tokens
        if best.broken.share >= 0.5:
            return self._without_a_fix(best, cleanest)

        # The setting that needs a fix: the baseline if that fails, or else the one that fails most.
        baseline = next((candidate for candidate in self._all if candidate.is_baseline), None)
        loopiest = max(self._all, key=lambda candidate: candidate.rate("loop", "empty").share)
        usual = loopiest if loopiest.rate("loop", "empty").hits else None
        if baseline and baseline.broken.hits:
            usual = baseline
        if usual is None and (self._judged < _FEWEST_PROMPTS or len(self._all) == 1):
            return self._without_loops(baseline or best)
        if best.broken.total < 2:
            return not_enough_evidence(self._basis, say("sweep.one-answer", setting=best.name))

        chosen = self._cheapest(safe, best)
        reasons = list(self._about_the_cost(chosen, best))
        is_explained = (
            usual and self._judged >= _FEWEST_PROMPTS and self._cost(usual) < self._cost(chosen)
        )
        if usual and not is_explained:
            reasons += self._about_the_fix(chosen, usual)
        if cleanest not in safe and cleanest.broken.share < chosen.broken.share:
            changes = self._comparison(cleanest, chosen)
            reasons.append(say("sweep.cleaner-does-harm", setting=cleanest.name, changes=changes))
        reasons += self._about_max_tokens(chosen)
        others = [best, *self._tops.values(), *filter(None, (baseline, usual and loopiest))]
        advice = Recommendation(self._basis, self._headline(chosen, best, usual), tuple(reasons))
        return replace(
            advice,
            setting=chosen.name,
            values=chosen.settings,
            loops=chosen.rate("loop"),
            worse=self._worse(chosen, others),
        )
