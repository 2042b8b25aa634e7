"""Runs a sweep: all its jobs go to each engine at once, which decodes or sends them together."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

from mmlab.core.errors import MmlabError, clip
from mmlab.core.messages import counted, fixed, say
from mmlab.core.progress import Report
from mmlab.core.request import Request
from mmlab.core.result import Basis
from mmlab.generate.engines.base import Engine, Generation, Snapshots, with_notes
from mmlab.generate.engines.body import without_original_json
from mmlab.generate.engines.settings import NGRAM_PROCESSOR, Settings, why_unsupported
from mmlab.generate.outputs import Reading, label_generation
from mmlab.generate.prompt_set import ONE_PROMPT, PromptSet
from mmlab.generate.runs import Run, character_error_rate
from mmlab.generate.sweep import Sweep
from mmlab.generate.sweep_journal import Journal
from mmlab.generate.sweep_plan import Plan, check_size, engine_row

Scorer = Callable[..., Any]
CURRENT_SWEEP: ContextVar["SweepRunner"] = ContextVar("sweep")  # lets a progress report draw it
_RIGHT_ENOUGH = 0.05  # an answer with this error rate is the expected one, however odd it looks


class _Task(NamedTuple):
    prompt: str
    engine: str
    setting: str
    settings: Settings  # with its seed


def _with_prompt_argument(score: Scorer) -> Callable[[str, str], Any]:
    """Return the scorer as a function of (text, prompt name), whether or not it takes `prompt`."""
    if not callable(score):
        raise MmlabError("score must be a function from an answer's text to a number.")
    with suppress(ValueError):  # some built-in functions have no signature
        names = list(inspect.signature(score).parameters)
        if names[:1] == ["prompt"] and len(names) > 1:
            return lambda text, prompt: score(prompt, text)
        if "prompt" in names[1:]:
            return lambda text, prompt: score(text, prompt=prompt)
    return lambda text, prompt: score(text)


def _compared(run: Run, expected: str) -> Run:
    """Return the run with its error rate, which may clear its label or withhold its tick."""
    cer, label = character_error_rate(run.generation.text, expected), run.reading.label
    is_right = cer <= _RIGHT_ENOUGH and run.generation.finish_reason == "stop"
    if label == "ok" or is_right:
        return replace(
            run, cer=cer, reading=Reading("ok", say("sweep.errs", cer=cer) if cer else "")
        )
    return replace(run, cer=cer)


def _shared_basis(bases: list[Basis]) -> Basis:
    if len(bases) == 1:
        return bases[0]
    models = {basis.model for basis in bases}
    return Basis(
        "measured" if all(basis.how == "measured" for basis in bases) else "recorded",
        models.pop() if len(models) == 1 else say("sweep.several-models"),
        tuple(dict.fromkeys(version for basis in bases for version in basis.versions)),
        tuple(dict.fromkeys(note for basis in bases for note in basis.assumptions)),
    )


class SweepRunner:
    """Runs a sweep. `plans` holds each engine's plan, by the engine's name."""

    def __init__(
        self,
        engines: Mapping[str, Engine],
        prompts: PromptSet,
        plans: Mapping[str, Plan],
        seeds: tuple[int, ...],
        score: Scorer | None = None,
        journal: Journal | None = None,
    ) -> None:
        self._engines, self._prompts, self._seeds, self._journal = engines, prompts, seeds, journal
        self._score = None if score is None else _with_prompt_argument(score)
        self._rows = {
            engine_row(engine, name): (engine, row)
            for engine, plan in plans.items()
            for name, row in next(iter(plan.values())).items()
        }
        check_size(len(self._rows) * len(seeds), len(prompts.requests))
        self._tasks = [
            _Task(prompt, engine, engine_row(engine, name), replace(row, seed=seed))
            for prompt in prompts.requests
            for engine, plan in plans.items()
            for name, row in plan[prompt].items()
            for seed in seeds
        ]
        self._finished: dict[int, Run] = {}  # by the task's number
        self._pending: list[int] = []  # the task's number for each job of the engine that runs
        self._snapshots: Snapshots = {}
        self._notes = list(prompts.notes)
        self._score_error = ""

    @classmethod
    def of_one(
        cls, engine: Engine, request: Request, rows: dict[str, Settings], seeds: tuple[int, ...]
    ) -> "SweepRunner":
        """Return a runner for one request on one engine."""
        return cls({"": engine}, PromptSet({ONE_PROMPT: request}), {"": {ONE_PROMPT: rows}}, seeds)

    def _make_run(self, number: int, answer: Generation) -> Run:
        prompt, _, setting, _ = self._tasks[number]
        run = Run(setting, answer, label_generation(answer, self._prompts.requests[prompt]), prompt)
        if run.refused or not run.finished:
            return run
        if (expected := self._prompts.expected.get(prompt)) is not None:
            run = _compared(run, expected)
        if self._score is None:
            return run
        try:
            score = float(self._score(answer.text, prompt))
        except Exception as error:  # a bug in the user's scorer must not lose the sweep
            self._score_error = say("sweep.score-failed", reason=clip(error, 200))
            return run
        return replace(run, score=score if math.isfinite(score) else None)

    def result(self, stopped: str | None) -> Sweep:
        """Return the sweep so far. Call it from the progress report, or after `run`."""
        by_number = dict(self._finished)
        for index, answer_so_far in list(self._snapshots.items()):
            if (number := self._pending[index]) not in by_number:
                by_number[number] = self._make_run(number, answer_so_far())
        runs = tuple(by_number[number] for number in sorted(by_number))
        requests = self._prompts.requests
        prompts = {name: without_original_json(request) for name, request in requests.items()}
        notes = [note for run in runs for note in run.generation.basis.assumptions]
        notes += filter(None, [*self._notes, self._score_error])
        if any(row.vllm_xargs() and self._engines[e].is_server for e, row in self._rows.values()):
            notes.append(say("sweep.needs-ngram-processor", processor=fixed(NGRAM_PROCESSOR)))
        deployments = {name: engine.deployment for name, engine in self._engines.items()}
        lacking = {
            name: why_unsupported(row, deployments[engine].vllm)
            for name, (engine, row) in self._rows.items()
        }
        return Sweep(
            basis=with_notes(_shared_basis([e.basis for e in self._engines.values()]), *notes),
            request=next(iter(prompts.values())),
            settings={name: row for name, (_, row) in self._rows.items()},
            seeds=self._seeds,
            runs=runs,
            stopped=stopped,
            prompts={} if list(prompts) == [ONE_PROMPT] else prompts,
            lacking={name: why for name, why in lacking.items() if why},
            expected=self._prompts.expected,
            engines={name: engine for name, (engine, _) in self._rows.items() if engine},
            deployments=deployments,
        )

    def _key(self, journal: Journal, number: int) -> str:
        prompt, engine, _, settings = self._tasks[number]
        request = self._prompts.requests[prompt]
        return journal.key(engine, self._engines[engine], request, settings)

    def _resume(self, journal: Journal, report: Report) -> None:
        for number in range(len(self._tasks)):
            report("Looking for saved runs", 0)
            if answer := journal.find(self._key(journal, number)):
                self._finished[number] = self._make_run(number, answer)
        if self._finished:
            self._notes.append(say("sweep.resumed", runs=counted(len(self._finished), "run")))

    def _run_engine(self, name: str, report: Report) -> None:
        self._snapshots = {}
        self._pending = [
            number
            for number, task in enumerate(self._tasks)
            if task.engine == name and number not in self._finished
        ]
        if not self._pending:
            return
        engine, earlier, total = self._engines[name], len(self._finished), len(self._tasks)
        tasks = (self._tasks[number] for number in self._pending)
        jobs = [(self._prompts.requests[task.prompt], task.settings) for task in tasks]

        def report_runs(text: str, fraction: float | None) -> None:
            share = (earlier + len(jobs) * (fraction or 0)) / total
            report(f"{text}: {len(self._finished):,} of {total:,} runs finished", share)

        results = engine.run(jobs, report_runs, self._snapshots)
        with closing(results):  # type: ignore[type-var]
            for index, answer in results:
                number = self._pending[index]
                self._finished[number] = self._make_run(number, answer)
                self._snapshots.pop(index, None)
                if self._journal and not answer.failed:
                    self._journal.add(self._key(self._journal, number), answer)

    def run(self, report: Report) -> Sweep:
        """Run all jobs. An interrupt, or a failure after the first answer, keeps the runs."""
        context = CURRENT_SWEEP.set(self)
        try:
            if self._journal:
                self._resume(self._journal, report)
            for name in self._engines:
                self._run_engine(name, report)
        except KeyboardInterrupt:
            return self.result(say("sweep.interrupted"))
        except (MmlabError, RuntimeError) as error:
            if not self._finished:
                raise
            return self.result(error.args[0] if isinstance(error, MmlabError) else str(error))
        finally:
            CURRENT_SWEEP.reset(context)
        sweep = self.result(None)
        # A server's refusal is a result, and so is an overflow. A model in this process refuses
        # only what it cannot run.
        is_local = not any(engine.is_server for engine in self._engines.values())
        answers = (run.generation for run in sweep.runs)
        if is_local and all(answer.failed and answer.finite is None for answer in answers):
            raise MmlabError(sweep.error)
        return sweep
