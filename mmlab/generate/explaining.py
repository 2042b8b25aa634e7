"""Scores given answers under the trusted model, and under each known fault."""

import json
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from mmlab.core.errors import MmlabError
from mmlab.core.messages import Text, fixed, join, say
from mmlab.core.progress import Report
from mmlab.core.request import Request
from mmlab.generate.engines.base import Generation, with_notes
from mmlab.generate.engines.body import as_sent, as_stored
from mmlab.generate.engines.faults import FAULTS
from mmlab.generate.engines.local.engine import LocalEngine
from mmlab.generate.engines.local.forward import encode_for_answer
from mmlab.generate.engines.local.image_features import ImageFeatures, fingerprint
from mmlab.generate.engines.local.likelihood import Answer, Score, Scorer
from mmlab.generate.engines.local.reader import family_in, ids_of
from mmlab.generate.engines.request_faults import IMAGE_FAULTS, Change, wrong_templates
from mmlab.generate.engines.settings import Settings
from mmlab.generate.explanation import (
    BLAME,
    NONE,
    PENALTY,
    TIE,
    Candidate,
    DecidingToken,
    Explanation,
    choose_causes,
)
from mmlab.models.resolutions import image_tokens, resolutions

_PENALTIES = {
    "repetition_penalty": [hundredths / 100 for hundredths in range(102, 201)],
    "frequency_penalty": [twentieths / 20 for twentieths in range(1, 41)],
    "presence_penalty": [twentieths / 20 for twentieths in range(1, 41)],
}
_PENALTY_FORMS = 20  # about as many of those values can be told apart
_WEIGHT_FAULTS = ("global-rope", "float16")
_MAX_DECIDING = 12
_COSTLY = 3  # times the request's image tokens, which takes a CPU minutes


class Pair(NamedTuple):
    request: Request
    answer: Generation
    settings: dict[str, Any]  # those that the request or the caller names


class Suspect(NamedTuple):
    """One form of a fault. Without a `change` of the request, `with_fault` injects it."""

    cause: str
    detail: str = ""
    change: Change | None = None
    is_costly: bool = False
    penalty: tuple[tuple[str, float], ...] = ()  # its name and value


@dataclass(frozen=True)
class Trial:
    """A suspect's score for each pair."""

    suspect: Suspect
    scores: tuple[Score, ...]
    prompt_tokens: int
    charge: float = 0.0  # for the forms that were tried, since one of many fits by chance

    @property
    def rank(self) -> tuple[bool, float]:
        fits = all(score.fits for score in self.scores)
        return not fits, self.charge + sum(score.cost for score in self.scores)


class _Evidence:
    """One request with its answer, and the sound model's score for it."""

    def __init__(self, engine: LocalEngine, pair: Pair) -> None:
        self._engine, named = engine, pair.settings
        # A server that is not told the temperature takes the model's, or else 1, and
        # transformers decodes greedily. A penalty that is not named is a suspect.
        defaults = engine.model_defaults() | {"repetition_penalty": 1.0}
        options = [defaults | named, named, {"temperature": 0} | named]
        self.samplings = list(dict.fromkeys(map(Settings.of, options)))
        if self.samplings[0].greedy and "temperature" in named:
            del self.samplings[1:]
        self.request = as_sent(pair.request, self.samplings[0])
        self.answer = self._read(pair)
        inputs = encode_for_answer(engine, self.request, self.samplings[0], self.answer.ids)
        self.scorer, self._key = Scorer(engine, inputs), fingerprint(inputs)
        self.sound = self.score(self.scorer)
        if text := self.answer.text:  # the others start with the white space that it needed
            spelled = engine.encoder.decode(list(self.sound.ids))
            if stripped := spelled[: max(0, spelled.find(text))]:
                ids = tuple(engine.encoder.tokenize(stripped + text))
                self.answer = self.answer._replace(ids=ids)
        self._scores = {self._key: self.sound}

    def _read(self, pair: Pair) -> Answer:
        encoder, settings = self._engine.encoder, self.samplings[0]
        own_ids = ids_of(encoder, pair.answer)
        # max_tokens may have cut the last character in two.
        ids = own_ids or encoder.tokenize(pair.answer.text.rstrip("\ufffd"))
        has_ended = pair.answer.finish_reason == "stop"
        if not pair.answer.finish_reason and "max_tokens" in pair.settings:
            has_ended = 1.2 * len(ids) + 2 < settings.max_tokens  # it may have had more ids
        text = None if own_ids else encoder.decode(ids)
        return Answer(tuple(ids), text, not ids or (has_ended and not settings.stop))

    @property
    def may_have_overflowed(self) -> bool:
        """Whether it has id 0 or no text. Short of that, float16 rounds less than bfloat16."""
        return 0 in self.answer.ids or not self._engine.encoder.decode([*self.answer.ids]).strip()

    def score(self, scorer: Scorer, **changes: Any) -> Score:
        scores = (scorer.score(replace(each, **changes), self.answer) for each in self.samplings)
        return min(scores, key=lambda score: score.rank)

    def under(self, suspect: Suspect) -> tuple[Score, int]:
        """Return the score and the prompt's length. Inputs that were scored are not run again."""
        if suspect.cause == "no-stop-token":
            return self.score(self.scorer, ignore_eos=True), len(self.scorer.prompt)
        engine, request = self._engine, self.request
        if suspect.change:
            request = suspect.change(request)
        else:
            engine = engine.with_fault(suspect.cause)
        inputs = encode_for_answer(engine, request, self.samplings[0], self.answer.ids)
        key = fingerprint([inputs, suspect.cause] if suspect.cause in _WEIGHT_FAULTS else inputs)
        if key not in self._scores:
            self._scores[key] = self.score(Scorer(engine, inputs))
        return self._scores[key], inputs["input_ids"].shape[1]


def _with_kwargs(kwargs: dict[str, Any], request: Request) -> Request:
    return request.with_options(mm_processor_kwargs=request.processor_kwargs | kwargs)


def _other_resolutions(engine: LocalEngine, requests: Sequence[Request]) -> Iterator[Suspect]:
    family = family_in(engine)
    forms: dict[str, Change] = {
        say("faults.kwargs-ignored"): partial(Request.with_options, mm_processor_kwargs={})
    }
    for kwargs in resolutions(family):
        forms[say("faults.kwargs", kwargs=fixed(json.dumps(kwargs)))] = partial(
            _with_kwargs, kwargs
        )

    def tokens(changed: Iterable[Request]) -> int:
        return sum(
            image_tokens(family.configured(one.processor_kwargs), one.images) for one in changed
        )

    may_be_costly = engine.device == "cpu" and family.has_formula
    for detail, change in forms.items():
        is_costly = may_be_costly and tokens(map(change, requests)) > _COSTLY * tokens(requests)
        yield Suspect("image-resolution", detail, change, is_costly)


def _suspects(engine: LocalEngine, evidence: Sequence[_Evidence]) -> Iterator[Suspect]:
    """Yield each form of each fault that this model and these requests can have."""
    requests = [item.request for item in evidence]
    for fault in FAULTS:
        try:
            engine.with_fault(fault)
        except MmlabError:
            continue
        if fault.startswith("image") and not any(request.images for request in requests):
            continue
        if fault == "float16" and not any(item.may_have_overflowed for item in evidence):
            continue
        forms: dict[str, Change | None] = {**IMAGE_FAULTS.get(fault, {})} or {"": None}
        if fault == "no-template":
            forms |= wrong_templates(str(getattr(engine.processor, "image_token", "")))
        yield from (Suspect(fault, detail, change) for detail, change in forms.items())
        if fault == "image-resolution":
            yield from _other_resolutions(engine, requests)


def _roundest(values: list[float], costs: list[float]) -> tuple[float, list[float]]:
    """Return the roundest of the best values, and all that the answers cannot tell from it."""
    close = {
        value: cost for value, cost in zip(values, costs, strict=True) if cost < min(costs) + 2
    }

    def oddness(value: float) -> float:
        return close[value] + sum(round(value * 100) % step > 0 for step in (5, 10))

    return min(close, key=oddness), list(close)


def _fit_penalty(evidence: Sequence[_Evidence], name: str) -> Trial:
    """Return the best value's trial. It may change the spelling, and so the best value again."""
    scores, trials = [item.sound for item in evidence], {}
    for _ in range(3):
        pairs = zip(evidence, scores, strict=True)
        costs: Any = sum(
            item.scorer.penalty_costs(score, name, _PENALTIES[name]) for item, score in pairs
        )
        value, close = _roundest(_PENALTIES[name], costs.tolist())
        if value not in trials:
            scores = [item.score(item.scorer, **{name: value}) for item in evidence]
        values = {"name": fixed(name), "value": value, "low": close[0], "high": close[-1]}
        key = "explain.penalty-range" if close[1:] else "explain.penalty-value"
        suspect = Suspect(PENALTY, say(key, **values), penalty=((name, value),))
        if value in trials:
            trials[value] = replace(trials[value], suspect=suspect)
            break
        # Only a repetition penalty is common in a generation config.
        charge = math.log(_PENALTY_FORMS) + (name != "repetition_penalty")
        trials[value] = Trial(suspect, tuple(scores), len(evidence[0].scorer.prompt), charge)
    return min(trials.values(), key=lambda trial: trial.rank)


def _best_penalty(trials: Sequence[Trial]) -> Trial:
    """Return the best kind of penalty, with any other kind that fits as well in its description."""
    best, *others = sorted(trials, key=lambda trial: trial.rank)
    tied = [best, *(other for other in others if other.rank < (False, best.rank[1] + TIE))]
    detail = join((trial.suspect.detail for trial in tied), ", or ")
    penalty = tuple(trial.suspect.penalty[0] for trial in tied)
    return replace(best, suspect=Suspect(PENALTY, detail, penalty=penalty))


def _run_trials(
    engine: LocalEngine, evidence: Sequence[_Evidence], report: Report
) -> tuple[list[Trial], list[Text]]:
    """Return each cause's best trial, with the sound model's first, and notes on the rest."""
    sound = Trial(
        Suspect(NONE), tuple(item.sound for item in evidence), len(evidence[0].scorer.prompt)
    )
    trials, notes, neutral = [sound], [], vars(Settings())
    unused = [
        name
        for name in _PENALTIES
        if all(vars(item.samplings[0])[name] == neutral[name] for item in evidence)
    ]
    if unused:
        trials.append(_best_penalty([_fit_penalty(evidence, name) for name in unused]))
    suspects = sorted(_suspects(engine, evidence), key=lambda suspect: suspect.is_costly)
    seen = {(NONE, *map(id, sound.scores))}
    for done, suspect in enumerate(suspects):
        report(f"Trying {suspect.cause}", done / len(suspects))
        if suspect.is_costly and min(trial.rank for trial in trials) < (False, BLAME):
            notes.append(say("explain.costly-left-out"))
            break
        try:
            scores, lengths = zip(*(item.under(suspect) for item in evidence), strict=True)
        except MmlabError:
            if not suspect.detail:  # some other form may simply not suit this model
                notes.append(say("explain.not-tried", cause=fixed(suspect.cause)))
            continue
        identity = tuple(map(id, scores))
        if not {(NONE, *identity), (suspect.cause, *identity)} & seen:  # it changes something new
            seen.add((suspect.cause, *identity))
            trials.append(Trial(suspect, scores, lengths[0]))
    forms = Counter(trial.suspect.cause for trial in trials)
    best: dict[str, Trial] = {}
    for trial in trials:
        cause = trial.suspect.cause
        charged = replace(trial, charge=trial.charge or math.log(forms[cause]))
        best[cause] = min(best.get(cause, charged), charged, key=lambda form: form.rank)
    return list(best.values()), notes


def _aligned(
    engine: LocalEngine, score: Score, shown: Score, measure: Callable[[Any], float]
) -> list[float]:
    """Return a measure of the score's tokens, added up for each token of another spelling."""
    if score.ids == shown.ids:
        values = list(map(measure, score.steps))
        return (values + [0.0] * len(shown.steps))[: len(shown.steps)]

    def starts(of: Score) -> list[int]:
        ids = list(of.ids)
        return [len(engine.encoder.decode(ids[:at]).lstrip()) for at in range(len(of.steps))]

    totals, bins = [0.0] * len(shown.steps), starts(shown)
    for start, step in zip(starts(score), score.steps, strict=True):
        totals[bisect_right(bins, start) - 1] += measure(step)
    return totals


def _deciding_places(
    engine: LocalEngine, trials: Sequence[Trial], best: Trial
) -> list[tuple[int, int]]:
    """Return (pair, position) of the tokens that count most against the sound model and the rest."""
    places: list[tuple[int, int]] = []
    for trial in trials:
        losses = {}
        for pair, (score, shown) in enumerate(zip(trial.scores, best.scores, strict=True)):
            costs = _aligned(engine, score, shown, lambda step: step.cost + step.gap / 100)
            for position, (cost, step) in enumerate(zip(costs, shown.steps, strict=True)):
                losses[pair, position] = cost - (step.cost if trial is not best else step.expected)
        worst = sorted(losses, key=lambda place: -losses[place])
        count = 5 if trial.suspect.cause == NONE else 1
        places += [place for place in worst[:count] if losses[place] > 1]
    return sorted(list(dict.fromkeys(places))[:_MAX_DECIDING])


def _deciding_token(
    engine: LocalEngine, sound: Trial, best: Trial, pair: int, position: int
) -> DecidingToken:
    ids, decode = list(best.scores[pair].ids), engine.encoder.tokenizer.decode
    before, own = engine.encoder.decode(ids[:position]), sound.scores[pair]
    instead = ""
    with suppress(IndexError):
        # The sound model may spell the text before it with other tokens.
        starts = (engine.encoder.decode(list(own.ids[:at])).strip() for at in range(len(own.steps)))
        matches = [at for at, text in enumerate(starts) if text == before.strip()]
        instead = decode(own.steps[position if position in matches else matches[0]].rivals[:1])
    return DecidingToken(
        pair, position, decode(ids[position : position + 1]), before[-24:], instead
    )


def _as_scored(engine: LocalEngine, pair: Pair, score: Score) -> Generation:
    """Return the answer with its likeliest ids, and the settings that the request has."""
    settings = replace(
        score.settings,
        **{
            name: pair.settings.get(name, vars(Settings())[name])
            for name in (*_PENALTIES, "ignore_eos")
        },
    )
    text = engine.encoder.decode(list(score.ids))
    return Generation(pair.answer.basis, settings, text, pair.answer.finish_reason, score.ids)


def explain_answers(
    engine: LocalEngine,
    pairs: Sequence[Pair],
    report: Report,
    features: ImageFeatures | None = None,
) -> Explanation:
    """Return the cause under which the trusted model would have given all these answers."""
    with (features or ImageFeatures(2**30)).reused_by(engine.model):
        report("Trying the sound model", 0)
        evidence = [_Evidence(engine, pair) for pair in pairs]
        trials, notes = _run_trials(engine, evidence, report)
    candidates = [
        Candidate(
            trial.suspect.cause,
            trial.suspect.detail,
            fits=not trial.rank[0],
            cost=trial.rank[1],
            gap=sum(step.gap for score in trial.scores for step in score.steps),
            prompt_tokens=trial.prompt_tokens,
        )
        for trial in trials
    ]
    causes = choose_causes(candidates, pairs[0].answer.prompt_tokens)
    by_cause = {trial.suspect.cause: trial for trial in trials}
    best = by_cause.get(causes[0]) or min(trials, key=lambda trial: trial.rank[1])
    places = _deciding_places(engine, trials, best)
    for index, trial in enumerate(trials):
        scores = zip(trial.scores, best.scores, strict=True)
        gaps = [_aligned(engine, score, shown, lambda step: step.gap) for score, shown in scores]
        deciding_gaps = tuple(gaps[pair][position] for pair, position in places)
        candidates[index] = replace(candidates[index], gaps=deciding_gaps)

    unknown_ends = (
        not item.answer.has_ended and not pair.answer.finish_reason
        for item, pair in zip(evidence, pairs, strict=True)
    )
    if any(
        is_unknown and score.goes_on
        for is_unknown, score in zip(unknown_ends, best.scores, strict=True)
    ):
        notes.append(say("explain.end-not-checked"))
    if engine.plan.quantization:
        notes.append(say("explain.quantized"))
    return Explanation(
        with_notes(engine.basis, *notes),
        causes,
        tuple(sorted(candidates, key=lambda one: (one.cause != causes[0], not one.fits, one.cost))),
        tuple(_deciding_token(engine, trials[0], best, *place) for place in places),
        tuple(as_stored(pair.request) for pair in pairs),
        tuple(map(partial(_as_scored, engine), pairs, best.scores)),
        dict(by_cause[PENALTY].suspect.penalty) if PENALTY in causes else {},
    )
