"""Scores given answers under the trusted model and under each known fault."""

import math
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from mmlab.core.errors import MmlabError
from mmlab.core.messages import Text, fixed, say
from mmlab.core.progress import Report
from mmlab.generate.engines.base import with_notes
from mmlab.generate.engines.body import as_stored
from mmlab.generate.engines.local.engine import LocalEngine
from mmlab.generate.engines.local.image_features import ImageFeatures
from mmlab.generate.engines.local.turns import sole_use
from mmlab.generate.explain.deciding import deciding_tokens
from mmlab.generate.explain.evidence import Evidence, Pair, Trial
from mmlab.generate.explain.penalty import best_penalty
from mmlab.generate.explain.result import (
    BLAME,
    NONE,
    PENALTY,
    Candidate,
    Explanation,
    choose_causes,
)
from mmlab.generate.explain.suspects import Suspect, suspects_for


def _run_trials(
    engine: LocalEngine, evidence: Sequence[Evidence], report: Report
) -> tuple[list[Trial], list[Text]]:
    """Return a trial of each form that changes something, the sound model's first, and notes."""
    scores = tuple(item.sound for item in evidence)
    sound = Trial(Suspect(NONE), scores, len(evidence[0].scorer.prompt))
    trials, notes = [sound, *filter(None, [best_penalty(evidence)])], []
    may_have_overflowed = any(item.may_have_overflowed for item in evidence)
    suspects = suspects_for(engine, [item.request for item in evidence], may_have_overflowed)
    ordered = sorted(suspects, key=lambda suspect: suspect.is_costly)
    for done, suspect in enumerate(ordered):
        report(f"Trying {suspect.cause}", done / len(ordered))
        if suspect.is_costly and min(trial.rank for trial in trials) < (False, BLAME):
            notes.append(say("explain.costly-left-out"))
            break
        try:
            scores, lengths = zip(*(item.under(suspect) for item in evidence), strict=True)
        except MmlabError:
            notes.append(say("explain.not-tried", cause=fixed(suspect.cause)))
            continue
        # The same inputs give the very same scores.
        earlier = (trial for trial in trials if trial.suspect.cause in (NONE, suspect.cause))
        if not any(all(map(operator.is_, scores, trial.scores)) for trial in earlier):
            trials.append(Trial(suspect, scores, lengths[0], suspect.charge))
    return trials, notes


def _best_forms(trials: Sequence[Trial]) -> dict[str, Trial]:
    """Return each cause's best trial, charged for the number of its forms."""
    forms = Counter(trial.suspect.cause for trial in trials)
    best: dict[str, Trial] = {}
    for trial in trials:
        cause = trial.suspect.cause
        charged = replace(trial, charge=trial.charge + math.log(forms[cause]))
        best[cause] = min(best.get(cause, charged), charged, key=lambda form: form.rank)
    return best


def _candidate(trial: Trial) -> Candidate:
    is_ruled_out, cost = trial.rank
    gap = sum(step.gap for score in trial.scores for step in score.steps)
    cause, detail = trial.suspect.cause, trial.suspect.detail
    return Candidate(cause, detail, not is_ruled_out, cost, gap, trial.prompt_tokens)


def explain_answers(
    engine: LocalEngine,
    pairs: Sequence[Pair],
    report: Report,
    features: ImageFeatures | None = None,
) -> Explanation:
    """Return the cause under which the trusted model would have given all these answers."""
    with sole_use(engine.model, report), (features or ImageFeatures(2**30)).reused_by(engine.model):
        report("Trying the sound model", 0)
        evidence = [Evidence(engine, pair) for pair in pairs]
        all_trials, notes = _run_trials(engine, evidence, report)
    by_cause = _best_forms(all_trials)
    trials = list(by_cause.values())
    is_greedy = all(item.sound.settings.greedy for item in evidence)
    causes = choose_causes(list(map(_candidate, trials)), is_greedy, pairs[0].answer.prompt_tokens)
    best = by_cause.get(causes[0]) or min(trials, key=lambda trial: trial.rank[1])
    tokens, gaps = deciding_tokens(engine.encoder, trials, best)
    candidates = [
        replace(_candidate(trial), gaps=own) for trial, own in zip(trials, gaps, strict=True)
    ]
    candidates.sort(key=lambda one: (one.cause != causes[0], not one.fits, one.cost))
    if any(map(Evidence.hides_its_end, evidence, best.scores)):
        notes.append(say("explain.end-not-checked"))
    if engine.plan.quantization:
        notes.append(say("explain.quantized"))
    return Explanation(
        with_notes(engine.basis, *notes),
        causes,
        tuple(candidates),
        tuple(tokens),
        tuple(as_stored(pair.request) for pair in pairs),
        tuple(map(Evidence.as_scored, evidence, best.scores)),
        dict(by_cause[PENALTY].suspect.penalty) if PENALTY in causes else {},
    )
