"""Triage: experiments that tell apart the causes of empty or looping output, on any engine."""

import json
import math
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any, Literal

from mmlab.core import finding
from mmlab.core.errors import MmlabError
from mmlab.core.messages import fixed, join, say
from mmlab.core.progress import Report
from mmlab.core.request import Request, user_turn
from mmlab.core.result import Result
from mmlab.generate.engines.base import Engine, Generation
from mmlab.generate.engines.body import body_settings
from mmlab.generate.engines.settings import Settings
from mmlab.generate.explain.result import NONE, UNEXPLAINED, Explanation
from mmlab.generate.given_answer import own_settings
from mmlab.generate.id_comparison import first_difference
from mmlab.generate.outputs import NO_FAULT_FOUND, label_generation
from mmlab.generate.runs import BROKEN
from mmlab.generate.sweep import Sweep
from mmlab.generate.sweep_plan import DEFAULT_SETTINGS, output_settings
from mmlab.generate.sweep_runner import SweepRunner
from mmlab.models.registry import find_model
from mmlab.models.resolutions import higher_resolutions
from mmlab.read.request import read_request

# In order of precedence, since each can cause the symptoms of those after it.
CAUSES = (
    "float16-overflow",
    "template-missing",
    "bos-missing",
    "bos-doubled",
    "stop-token-missing",
    "attention-config",
    "engine-mismatch",
    "batching",
    "resolution",
    "sampling",
    "engine-differs",
    "unexplained",
    "none",
)
# Triage's names for the faults of `explain`. The others keep theirs.
_EXPLAINED = {
    "float16": "float16-overflow",
    "no-template": "template-missing",
    "no-stop-token": "stop-token-missing",
    "global-rope": "attention-config",
}
_MAX_RESOLUTIONS = 3
_AS_SENT = "as sent"
# Unrelated words, which a model can predict only by copying them from earlier in the prompt.
_PASSWORD = (
    " walnut engine violet harbour tiger pencil marble thunder carpet falcon lemon anchor ribbon"
    " glacier hammer orchid"
)
_FILLER = (
    "\nThe ferry left the quay a little after seven, with the tide already turning. Most of the"
    " passengers stayed below, where it was warm, and read or slept. A few stood at the rail and"
    " watched the town grow small behind them. By noon the islands had come into view, low and"
    " green, and the crew began to ready the ropes. Nobody was in a hurry. The cook sold the last"
    " of his soup, a child counted the gulls, and the captain wrote the weather in his book.\n"
)
_MAX_COPY_LOSS = 2.0  # nats per token; healthy models stay under 0.5, and guessing costs about 10
_MAX_LOGPROB_GAP = 0.35  # nats per token between engines; bfloat16 rounding stays under 0.1


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["pass", "fail", "skipped"]
    evidence: str
    cause: str | None = None


@dataclass(frozen=True)
class Triage(Result):
    cause: str
    checks: tuple[Check, ...]
    sweep: Sweep
    explanation: Explanation | None = None  # of the greedy answer, under a local reference

    @property
    def summary(self) -> str:
        if self.explanation and self.cause not in CAUSES:
            return self.explanation.summary
        return fixed(finding.CAUSES[self.cause].symptom)

    @property
    def cure(self) -> str:
        if self.explanation and self.cause not in CAUSES:
            return self.explanation.fix
        return fixed(finding.CAUSES[self.cause].fix)


def _check(evidence: str, cause: str | None = None) -> Check:
    """Return a check that failed with this cause, or else passed. Its caller names it."""
    return Check("", "fail" if cause else "pass", evidence, cause)


def _skipped(evidence: str) -> Check:
    return Check("", "skipped", evidence)


class _Experiments:
    """The checks, and the greedy answer that they share. `settings` are those of the request."""

    def __init__(
        self,
        engine: Engine,
        request: Request,
        reference: Engine | None,
        settings: Settings,
        report: Report,
    ) -> None:
        self.engine, self.request, self.reference = engine, request, reference
        self._report = report
        self.start_step("Generating", 0)
        unset = tuple(name for name in settings.unset if name != "temperature")
        self.greedy = replace(settings, temperature=0, unset=unset)
        self.answer = self._generate(request, self.greedy)
        self.label = fixed(label_generation(self.answer, request).label)
        self.explanation: Explanation | None = None

    def start_step(self, name: str, fraction: float) -> None:
        self._step = name, fraction
        self._report(*self._step)

    def _report_step(self, *_: object) -> None:
        """Report the present step again, which lets the caller stop it between two tokens."""
        self._report(*self._step)

    def _generate(self, request: Request, settings: Settings) -> Generation:
        return self.engine.run_one(request, settings, self._report_step)

    # These are asked for inside a check, which is skipped if the engine cannot tell.
    @cached_property
    def ids(self) -> list[int]:
        return self.engine.prompt_ids(self.request)

    @cached_property
    def special_ids(self) -> dict[str, list[int]]:
        return self.engine.special_ids()

    def _tokenize(self, text: str) -> list[int]:
        return self.engine.prompt_ids(read_request({"prompt": text, "add_special_tokens": False}))

    def _copy_task(self, filler: str) -> list[int]:
        text = f"The password is:{_PASSWORD}.{filler}Once again, the password is:{_PASSWORD}"
        bos = self.special_ids["bos"]
        return [*bos, *(token for token in self._tokenize(text) if token not in bos)]

    def check_bos(self) -> Check:
        if not self.special_ids["bos"]:
            return _skipped(say("triage.bos-not-needed"))
        bos = self.special_ids["bos"][0]
        count = next((index for index, token in enumerate(self.ids) if token != bos), len(self.ids))
        evidence = say("triage.bos-count", count=count, bos=bos, start=join(self.ids[:5], ", "))
        if count == 1:
            return _check(evidence)
        return _check(evidence, "bos-doubled" if count else "bos-missing")

    def check_template(self) -> Check:
        text = self.request.text
        if self.request.messages:
            added = len(self.ids) - len(self._tokenize(text))
            evidence = say("triage.template-tokens", count=added)
            return _check(evidence, "template-missing" if added <= 1 else None)
        if (
            self.label in NO_FAULT_FOUND
            or set(self.ids) & set(self.special_ids["stop"])
            or not text
        ):
            return _skipped(say("triage.raw-prompt"))
        chat = user_turn(text)
        label = label_generation(self._generate(chat, self.greedy), chat).label
        evidence = say("triage.raw-and-chat", raw=self.label, chat=fixed(label))
        return _check(evidence, "template-missing" if label in NO_FAULT_FOUND else None)

    def check_finite(self) -> Check:
        settings = replace(self.greedy, max_tokens=8, min_tokens=0, logprobs=True)
        probe = self._generate(self.request, settings)
        if self.answer.finite is False or probe.finite is False:
            evidence = say("triage.nan-logits", start=join(self.answer.token_ids[:5], ", "))
            return _check(evidence, "float16-overflow")
        if self.answer.finite or probe.finite:
            return _check(say("triage.all-finite"))
        return _skipped(probe.error or say("triage.no-logprobs"))

    def check_stop_token(self) -> Check:
        if self.greedy.ignore_eos:
            return _skipped(say("triage.ignore-eos"))
        stop_ids, answers = self.special_ids["stop"], [self.answer]
        if self.answer.finish_reason != "stop" and self.request.messages:
            short_question = user_turn("Reply with one word: is snow white?")
            answers.append(self._generate(short_question, self.greedy))
        for answer in answers:
            for index, token in enumerate(answer.token_ids[:-1]):
                if token in stop_ids:
                    count = len(answer.token_ids) - index - 1
                    evidence = say("triage.stop-ignored", token=token, count=count)
                    return _check(evidence, "stop-token-missing")
        if all(answer.finish_reason != "stop" for answer in answers):
            return _skipped(say("triage.never-stops"))
        return _check(say("triage.stops"))

    def check_attention(self) -> Check:
        copied = len(_PASSWORD.split()) - 2
        near = -fmean(self.engine.score(self._copy_task("\n"))[-copied:])
        far = -fmean(self.engine.score(self._copy_task(_FILLER * 3))[-copied:])
        if not math.isfinite(near + far):
            return _skipped(say("triage.nan-logprobs"))
        evidence = say("triage.copy-loss", near=near, far=far, limit=_MAX_COPY_LOSS)
        return _check(evidence, "attention-config" if max(near, far) > _MAX_COPY_LOSS else None)

    def check_batching(self) -> Check:
        rows = [replace(self.greedy, temperature=1, seed=seed) for seed in range(7)]
        rows.insert(3, self.greedy)
        batched = dict(self.engine.run([(self.request, row) for row in rows], self._report_step))[3]
        label = fixed(label_generation(batched, self.request).label)
        key = "triage.batch-same" if batched.text == self.answer.text else "triage.batch-differs"
        evidence = say(key, alone=self.label, count=len(rows), batched=label)
        breaks = self.label in NO_FAULT_FOUND and label not in NO_FAULT_FOUND
        return _check(evidence, "batching" if breaks else None)

    def check_explanation(self) -> Check:
        if self.reference is None or self.reference.device is None:
            return _skipped(say("triage.no-local-reference"))
        if self.answer.failed:
            return _skipped(say("triage.nan-logprobs"))
        from mmlab.generate.explain.evidence import Pair  # these need torch
        from mmlab.generate.explain.run import explain_answers

        reference: Any = self.reference
        pair = Pair(self.request, self.answer, own_settings(self.answer))
        self.explanation = explain_answers(reference, [pair], self._report_step)
        cause, evidence = self.explanation.cause, self.explanation.summary
        if cause == UNEXPLAINED:
            return _skipped(evidence)
        return _check(evidence, None if cause == NONE else _EXPLAINED.get(cause, cause))

    def _family(self) -> Any:
        if self.engine.device is None:
            family = find_model(self.engine.deployment.model).family
            return family.configured(self.engine.deployment.mm_processor_kwargs or {})
        from mmlab.generate.engines.local.reader import family_in  # it needs torch

        local: Any = self.engine
        return family_in(local)

    def check_resolution(self) -> Check:
        if not self.request.images or self.label in NO_FAULT_FOUND:
            return _skipped(say("triage.resolution-not-needed"))
        family = self._family().configured(self.request.processor_kwargs)
        options = list(higher_resolutions(family, self.request.images).items())
        if not options:
            return _skipped(say("triage.no-higher-resolution"))
        for tokens, kwargs in options[:_MAX_RESOLUTIONS]:
            settings = replace(self.greedy, mm_processor_kwargs=kwargs)
            answer = self._generate(self.request, settings)
            if answer.failed:
                return _skipped(answer.summary)
            label = fixed(label_generation(answer, self.request).label)
            values = {"kwargs": fixed(json.dumps(kwargs)), "tokens": tokens, "label": label}
            evidence = say("triage.higher-resolution", before=self.label, **values)
            if label in NO_FAULT_FOUND:
                return _check(evidence, "resolution")
        return _check(evidence)

    def check_reference(self) -> Check:
        if self.reference is None:
            return _skipped(say("triage.no-reference"))
        # Ids cannot carry pixels, so a request with images is compared on another text.
        ids = self._copy_task(_FILLER) if self.request.images else self.ids
        prompt = read_request({"prompt_token_ids": ids})
        greedy = Settings(temperature=0, max_tokens=self.greedy.max_tokens)
        engines = (self.engine, self.reference)
        answers = [engine.run_one(prompt, greedy, self._report_step) for engine in engines]
        if errors := [answer.summary for answer in answers if answer.failed]:
            return _skipped(errors[0])
        tested, trusted = (answer.token_ids for answer in answers)
        scores = (engine.score([*ids, *trusted]) for engine in engines)
        gaps = [abs(first - second) for first, second in zip(*scores, strict=True)]
        if not all(map(math.isfinite, gaps)):
            return _skipped(say("triage.nan-logprobs"))
        fork = first_difference(tested[: len(trusted)], trusted[: len(tested)])
        if fork is None:
            tokens = say("triage.same-tokens")
        else:
            tokens = say("triage.tokens-differ", position=fork)
        evidence = say("triage.logprob-gap", tokens=tokens, first=gaps[0], mean=fmean(gaps))
        if fmean(gaps) <= _MAX_LOGPROB_GAP:
            return _check(evidence)
        if self.engine.quantization != self.reference.quantization:
            return _skipped(join([evidence, say("triage.quantization-differs")]))
        # The first position attends to one token only, so a gap there comes from the weights.
        is_in_attention = gaps[0] < fmean(gaps) / 4
        return _check(evidence, "attention-config" if is_in_attention else "engine-mismatch")


def _run_sweep(engine: Engine, request: Request, as_sent: Settings, report: Report) -> Sweep:
    """Sweep the request's own settings, and two that usually break a loop."""
    limits = output_settings(vars(as_sent))
    rows = {_AS_SENT: as_sent}
    for name in ("hot, min_p", "thread's advice"):
        rows[name] = Settings.of(DEFAULT_SETTINGS[name] | limits)
    seeds = tuple(dict.fromkeys((as_sent.seed, 0, 1, 2, 3)))[:4]
    sweep = SweepRunner.of_one(engine, request, rows, seeds).run(report)
    if sweep.stopped:
        raise MmlabError(f"The triage's sweep did not finish. {sweep.stopped}")
    return sweep


def _check_sampling(sweep: Sweep) -> Check:
    ok = sweep.rate(_AS_SENT, *NO_FAULT_FOUND)
    if not ok.total:
        return _check(say("triage.no-answer", reason=sweep.error), "unexplained")
    as_sent = say("triage.as-sent", ok=ok.hits, total=ok.total)
    if ok.hits == ok.total:
        return _check(as_sent)
    labels = {run.reading.label for run in sweep.trials(_AS_SENT)}
    symptoms = sorted({*BROKEN, *labels} - {*NO_FAULT_FOUND})
    best = min(sweep.settings, key=lambda setting: sweep.rate(setting, *symptoms).share)
    remaining = sweep.rate(best, *symptoms)
    evidence = say(
        "triage.best-setting",
        as_sent=as_sent,
        setting=fixed(best),
        bad=remaining.hits,
        total=remaining.total,
        labels=say(
            "triage.either", first=fixed(", ".join(symptoms[:-1])), last=fixed(symptoms[-1])
        ),
        ok=sweep.rate(best, *NO_FAULT_FOUND).hits,
    )
    is_fixed = remaining.total > 0 and remaining.share <= 0.25
    return _check(evidence, "sampling" if is_fixed else "unexplained")


def run_triage(
    engine: Engine, request: Request, reference: Engine | None, max_tokens: int, report: Report
) -> Triage:
    """Run every check and a small sweep, and name the first cause that any of them shows."""
    values = body_settings(request)
    values["max_tokens"] = max(max_tokens, values.get("min_tokens", 0))
    as_sent = engine.with_defaults(values)
    experiments = _Experiments(engine, request, reference, as_sent, report)
    answer = experiments.answer
    if answer.failed and answer.finite is not False:
        raise MmlabError(f"The request gets no answer to examine. {answer.error}")
    steps = [
        (say("triage.bos"), experiments.check_bos),
        (say("triage.template"), experiments.check_template),
        (say("triage.finite"), experiments.check_finite),
        (say("triage.stop"), experiments.check_stop_token),
        (say("triage.attention"), experiments.check_attention),
        (say("triage.batching"), experiments.check_batching),
        (say("triage.resolution"), experiments.check_resolution),
        (say("triage.explanation"), experiments.check_explanation),
        (say("triage.reference"), experiments.check_reference),
    ]
    checks = []
    for done, (name, run_check) in enumerate(steps):
        experiments.start_step(name, done / (len(steps) + 1))
        try:
            check = run_check()
        except MmlabError as error:  # for example, a server without /tokenize
            check = _skipped(error.args[0])
        checks.append(replace(check, name=name))
    explained, matches_reference = checks[-2].cause, checks[-1].status == "pass"
    sweep = _run_sweep(engine, request, as_sent, report)
    checks.append(replace(_check_sampling(sweep), name=say("triage.sampling")))
    causes = {check.cause for check in checks}
    if matches_reference:  # the reference copies just as badly, so the model is simply weak
        causes.discard("attention-config")
    # What the prompt or the logits show is certain. The explanation beats the guesses after them.
    certain = CAUSES[: CAUSES.index("attention-config")]
    ranked = (*certain, *filter(None, [explained]), *CAUSES)
    if experiments.explanation and experiments.explanation.cause == UNEXPLAINED:
        causes.add("engine-differs")
    cause = next((cause for cause in ranked if cause in causes or cause == explained), "none")
    return Triage(engine.basis, cause, tuple(checks), sweep, experiments.explanation)
