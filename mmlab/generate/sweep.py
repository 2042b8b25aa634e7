"""The sweep: every prompt with every setting and every seed. Its result, its plan and its run."""

import csv
import inspect
import io
import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

from mmlab.core import limits, storage
from mmlab.core.deployment import whole_number
from mmlab.core.errors import MmlabError, clip
from mmlab.core.messages import counted, fixed, join, say
from mmlab.core.progress import Report
from mmlab.core.request import Request
from mmlab.core.result import Result, as_recorded
from mmlab.generate.advice import BROKEN, Candidate, Price, Rate, Recommendation, recommend
from mmlab.generate.engines.base import Engine, Generation, Snapshots, report_part, with_notes
from mmlab.generate.engines.body import as_stored, body_settings, read_body
from mmlab.generate.engines.settings import (
    BASIC_SETTINGS,
    SETTING_NAMES,
    Settings,
    format_settings,
    why_unsupported,
)
from mmlab.generate.loops import diversity
from mmlab.generate.outputs import Label, Reading, label_generation, token_at
from mmlab.read.text import parse_value, read_text

FORMAT_VERSION = 2  # version 1 lacks some fields, which get their defaults
ONE_PROMPT = "request"  # the name of a prompt that the user did not name
BASELINE = "model defaults"
DEFAULT_SETTINGS: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0},
    "cool": {"temperature": 0.3},
    "warm, top_k": {"temperature": 0.7, "top_k": 40},
    "hot, min_p": {"temperature": 1.0, "min_p": 0.05},
    "repetition": {"temperature": 0, "repetition_penalty": 1.2},
    "presence": {"temperature": 0, "presence_penalty": 1.0},
    "frequency": {"temperature": 0, "frequency_penalty": 0.5},
    # What the replies to vLLM issue 20341 suggest.
    "thread's advice": {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1},
}
_LIST_SETTINGS = ("stop", "stop_token_ids", "dry_sequence_breakers")  # one value is a list
_OUTPUT_SETTINGS = (
    *("max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos"),
    *("logprobs", "top_logprobs"),
)

Values = Mapping[str, Any]  # settings as the user wrote them
Scorer = Callable[..., Any]
CURRENT_SWEEP: ContextVar["SweepRunner"] = ContextVar("sweep")  # lets a progress report draw it


@dataclass(frozen=True)
class Run:
    """One answer of a sweep."""

    setting: str
    generation: Generation
    reading: Reading
    prompt: str = ONE_PROMPT
    score: float | None = None

    @property
    def seed(self) -> int:
        return self.generation.settings.seed

    @property
    def finished(self) -> bool:
        return self.reading.label != "unfinished"


def distinct_runs(runs: Iterable[Run]) -> list[Run]:
    """Return the first of each setting's equal answers."""
    distinct: dict[tuple[str, str, str], Run] = {}
    for run in runs:
        distinct.setdefault((run.setting, run.generation.reasoning, run.generation.text), run)
    return list(distinct.values())


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _table_row(run: Run, setting_names: list[str]) -> dict[str, Any]:
    answer, settings, loop = run.generation, run.generation.settings, run.reading.loop
    return {
        "prompt": run.prompt,
        "setting": run.setting,
        **{
            name: None if name in settings.unset else getattr(settings, name)
            for name in setting_names
        },
        "seed": run.seed,
        "label": run.reading.label,
        "text": answer.text,
        "tokens": len(answer.token_ids) or len(answer.token_ends) or None,
        "loop_start_token": token_at(answer, loop.start) if loop else None,
        "score": run.score,
        "mean_logprob": answer.mean_logprob,
        "finish_reason": answer.finish_reason,
        "reasoning": answer.reasoning,
    }


def _csv_cell(value: Any) -> Any:
    """Escape text that a spreadsheet would run as a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value


@dataclass(frozen=True)
class Sweep(Result):
    request: Request  # the first prompt
    settings: dict[str, Settings]
    seeds: tuple[int, ...]
    runs: tuple[Run, ...] = field(repr=False)
    stopped: str | None = None  # why runs are missing or unfinished, if any are
    prompts: dict[str, Request] = field(default_factory=dict, repr=False)  # if they have names
    lacking: dict[str, str] = field(default_factory=dict)  # by setting, what vLLM does not support

    @property
    def prompt_names(self) -> list[str]:
        return list(self.prompts) or [ONE_PROMPT]

    def of(self, setting: str, prompt: str | None = None) -> list[Run]:
        """Return a setting's runs, on one prompt or on all."""
        return [run for run in self.runs if run.setting == setting and prompt in (None, run.prompt)]

    @cached_property
    def _cells(self) -> dict[tuple[str, str], list[Run]]:
        """The runs by setting and prompt."""
        keys = itertools.product(self.settings, self.prompt_names)
        cells: dict[tuple[str, str], list[Run]] = {key: [] for key in keys}
        for run in self.runs:
            cells[run.setting, run.prompt].append(run)
        return cells

    def _is_complete(self, setting: str, prompt: str) -> bool:
        return sum(run.finished for run in self._cells[setting, prompt]) == len(self.seeds)

    @cached_property
    def _pooled_prompts(self) -> list[str]:
        """The prompts that all settings finished, so that they are compared on the same ones."""
        complete = [
            prompt
            for prompt in self.prompt_names
            if all(self._is_complete(setting, prompt) for setting in self.settings)
        ]
        return complete or self.prompt_names

    def _answers(self, setting: str, prompt: str) -> list[Run]:
        if not self._is_complete(setting, prompt):
            return []  # loops finish last, so the finished seeds are a biased sample
        return [run for run in self._cells[setting, prompt] if not run.generation.failed]

    def trials(self, setting: str, prompt: str | None = None) -> list[Run]:
        """Return the runs that a rate counts. If the seed has no effect, equal answers are one."""
        _require_one_of(self.settings, setting, "setting")
        if prompt is not None:
            _require_one_of(self.prompt_names, prompt, "prompt")
        settings, trials = self.settings[setting], []
        for name in self._pooled_prompts if prompt is None else [prompt]:
            runs = self._answers(setting, name)
            distinct = distinct_runs(runs)
            server_is_greedy = bool(settings.unset) and len(distinct) == 1
            ignores_seed = settings.greedy or settings.top_k == 1 or server_is_greedy
            trials += distinct if ignores_seed else runs
        return trials

    def rate(self, setting: str, *labels: str, prompt: str | None = None) -> Rate:
        """Return how often a setting gave one of the labels, on one prompt or pooled over all."""
        for label in labels:
            _require_one_of(get_args(Label), label, "label")
        return Rate.of([run.reading.label for run in self.trials(setting, prompt)], labels)

    def price(self, setting: str) -> Price:
        """Return what a setting does to the answers, apart from loops."""
        runs = self.trials(setting)
        diversities = []
        for prompt in self._pooled_prompts:
            texts = [run.generation.text for run in self._answers(setting, prompt)]
            diversities.append(diversity(texts))
        # Loops and empty answers are very likely, so they would flatter the mean.
        logprobs = (
            run.generation.mean_logprob
            for run in runs
            if run.reading.label not in ("loop", "empty")
        )
        return Price(_mean(run.score for run in runs), _mean(diversities), _mean(logprobs))

    def recommend(self) -> Recommendation:
        """Return the setting with the fewest loops and the least damage, if one is needed."""
        candidates = [
            Candidate(
                name,
                settings,
                [run.reading.label for run in self.trials(name)],
                self.price(name),
                is_baseline=name == BASELINE,
                why_unsupported=self.lacking.get(name, ""),
            )
            for name, settings in self.settings.items()
        ]
        return recommend(self.basis, candidates, self.error, bool(self.stopped))

    @property
    def error(self) -> str | None:
        """Why the sweep is incomplete, or None."""
        failures = (run.generation.error for run in self.runs if run.generation.failed)
        return self.stopped or next(failures, None)

    @property
    def summary(self) -> str:
        finished = [run for run in self.runs if run.finished and not run.generation.failed]
        if self.error:
            planned = len(self._cells) * len(self.seeds)
            return say("sweep.incomplete", done=len(finished), planned=planned, reason=self.error)
        failing = {run.setting for run in self.runs if run.reading.label != "ok"}
        ok = len(self.settings.keys() - failing)
        if ok == len(self.settings):
            return say("sweep.all-ok", runs=len(finished))
        labels: Counter[str] = Counter(run.reading.label for run in finished)
        loops, empty, gibberish = (labels[label] for label in BROKEN)
        runs = counted(len(finished), "run")
        others = [
            say("sweep.other-count", count=count, label=fixed(label))
            for label, count in labels.items()
            if label not in ("ok", *BROKEN)
        ]
        broken = {"loops": loops, "empty": empty, "gibberish": gibberish}
        counts = say("sweep.counts", runs=runs, **broken, others=join(others, ""))
        if not ok:
            return say("sweep.no-setting-ok", counts=counts)
        return say("sweep.some-settings-ok", counts=counts, ok=ok, settings=len(self.settings))

    def rows(self) -> list[dict[str, Any]]:
        """Return one flat row per run. A setting that the server chose is None."""
        used = set(BASIC_SETTINGS).union(*map(Settings.changed, self.settings.values()))
        names = [name for name in SETTING_NAMES if name in used]
        return [_table_row(run, names) for run in self.runs]

    def to_csv(self) -> bytes:
        """Return the rows as CSV, with the byte-order mark by which spreadsheets detect UTF-8."""
        rows, text = self.rows(), io.StringIO(newline="")
        writer = csv.writer(text)
        writer.writerow(rows[0] if rows else ())
        writer.writerows(map(_csv_cell, row.values()) for row in rows)
        return text.getvalue().encode("utf-8-sig", "replace")

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write JSON with the images, for `mmlab.open_sweep`, or the rows if the path is a .csv."""
        if Path(path).suffix.lower() == ".csv":
            return storage.write_atomically(path, self.to_csv())
        storage.check_writable(path, "sweep")
        document = storage.dump("sweep", FORMAT_VERSION, {"sweep": self})
        return storage.write_atomically(path, document)


def _require_one_of(names: Collection[str], name: str, what: str) -> None:
    if name not in names:
        raise MmlabError(f"There is no {what} {clip(name)}. Choose from: {', '.join(names)}.")


def open_sweep(path: str | os.PathLike[str]) -> Sweep:
    """Open a sweep that `Sweep.save` wrote, and mark it as recorded.

    >>> runs = mmlab.sweep(mmlab.replay(), mmlab.sample("gemma3-translation.json"))
    >>> len(mmlab.open_sweep(runs.save("runs.json")).runs)
    32
    """
    document = parse_value(read_text(path), str(path))
    stored = storage.check_format(document, "sweep", FORMAT_VERSION, path).get("sweep")
    sweep: Sweep = as_recorded(storage.restore(Sweep, stored, path))
    with storage.undamaged(path):
        sweep._cells  # noqa: B018 (fails unless every run belongs to a setting and a prompt)
    return sweep


def _check_size(runs: int) -> None:
    if not 0 < runs <= limits.SWEEP_ROWS:
        raise MmlabError(
            f"A sweep has from 1 to {limits.SWEEP_ROWS:,} runs (prompts × settings × seeds)."
        )


def read_prompts(request: Any, prompts: Any) -> dict[str, Request]:
    """Return the prompts by name, from either one request or a list or mapping of them."""
    if (request is None) == (prompts is None):
        raise MmlabError('Give one request, or several as prompts={"a name": request}.')
    if prompts is None:
        return {ONE_PROMPT: read_body(request)}
    if isinstance(prompts, (list, tuple)):
        prompts = {f"prompt {number}": prompt for number, prompt in enumerate(prompts, 1)}
    if not isinstance(prompts, Mapping) or not prompts:
        raise MmlabError(f'Name the prompts, as in {{"poem": messages}}, not {clip(prompts)}.')
    return {str(name): read_body(prompt) for name, prompt in prompts.items()}


def read_seeds(seeds: int | Sequence[int]) -> tuple[int, ...]:
    numbers = seeds if isinstance(seeds, Sequence) else range(whole_number(seeds, "seeds"))
    _check_size(len(numbers))
    return tuple(dict.fromkeys(Settings(seed=seed).seed for seed in numbers))


def split_axes(values: Values) -> tuple[dict[str, list[Any]], dict[str, Any]]:
    """Return the settings that have a list of values to try, and those that have one value."""
    axes, constants = {}, {}
    for name, value in values.items():
        if hasattr(value, "tolist"):  # a NumPy array
            value = value.tolist()
        is_axis = isinstance(value, (list, tuple, range))
        if is_axis and name in _LIST_SETTINGS:
            is_axis = any(isinstance(item, (list, tuple)) for item in value)
        if is_axis:
            axes[name] = list(value)
        else:
            constants[name] = value
    return axes, constants


def expand_grid(
    settings: Mapping[str, Values] | None, axes: Mapping[str, list[Any]]
) -> dict[str, dict[str, Any]]:
    """Return each named setting with each combination of the axes' values, by name."""
    if settings is None:
        settings = {"": {}} if axes else DEFAULT_SETTINGS
    if not isinstance(settings, Mapping) or not all(
        isinstance(values, Mapping) for values in settings.values()
    ):
        raise MmlabError('Name each setting, as in {"greedy": {"temperature": 0}}.')
    for name in axes:
        if any(name in values for values in settings.values()):
            raise MmlabError(f"{name} is both in a named setting and in a list. Give it once.")
    _check_size(len(settings) * math.prod(map(len, axes.values())))
    grid = {}
    for name, values in settings.items():
        for combination in itertools.product(*axes.values()):
            point = dict(zip(axes, combination, strict=True))
            full_name = ", ".join(filter(None, (str(name), format_settings(point))))
            grid[full_name] = {**values, **point}
    return grid


def output_settings(values: Values) -> dict[str, Any]:
    """Return the settings that say where an answer ends and what is recorded of it."""
    return {name: value for name, value in values.items() if name in _OUTPUT_SETTINGS}


def plan_settings(
    engine: Engine,
    prompts: dict[str, Request],
    settings: Mapping[str, Values] | None,
    shared: Values,
    baseline: bool | None,
) -> dict[str, dict[str, Settings]]:
    """Return each prompt's named settings. Their values win over `shared`, then over the body's."""
    axes, constants = split_axes(shared)
    grid = expand_grid(settings, axes)
    if "seed" in constants or any("seed" in values for values in grid.values()):
        raise MmlabError("A sweep sets each run's seed. Pass seeds=[...] instead.")
    if baseline is None:
        baseline = bool(axes) or list(prompts) != [ONE_PROMPT]
    plan = {}
    for prompt, request in prompts.items():
        base = body_settings(request) | constants
        rows = {name: Settings.of(base | values) for name, values in grid.items()}
        if baseline and BASELINE not in rows:
            longest = {"max_tokens": max(row.max_tokens for row in rows.values())}
            rows = {BASELINE: engine.with_defaults(output_settings(base) | longest)} | rows
        plan[prompt] = rows
    return plan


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


class SweepRunner:
    """Runs a sweep. `plan` holds each prompt's settings, under the same names for all prompts."""

    def __init__(
        self,
        engine: Engine,
        prompts: dict[str, Request],
        plan: dict[str, dict[str, Settings]],
        seeds: tuple[int, ...],
        score: Scorer | None = None,
    ) -> None:
        self._engine, self._prompts, self._plan, self._seeds = engine, prompts, plan, seeds
        self._settings = next(iter(plan.values()))
        _check_size(len(prompts) * len(self._settings) * len(seeds))
        self._row_names = [name for name in self._settings for _ in seeds]
        self._score = None if score is None else _with_prompt_argument(score)
        self._finished: dict[str, dict[int, Run]] = {prompt: {} for prompt in prompts}
        self._snapshots: dict[str, Snapshots] = {prompt: {} for prompt in prompts}
        self._score_errors: list[str] = []

    def _make_run(self, prompt: str, index: int, answer: Generation) -> Run:
        reading = label_generation(answer, self._prompts[prompt])
        run = Run(self._row_names[index], answer, reading, prompt)
        if self._score is None or answer.failed or not run.finished:
            return run
        try:
            score = float(self._score(answer.text, prompt))
        except Exception as error:  # a bug in the user's scorer must not lose the sweep
            self._score_errors.append(say("sweep.score-failed", reason=clip(error, 200)))
            return run
        return replace(run, score=score if math.isfinite(score) else None)

    def _runs_so_far(self, prompt: str) -> list[Run]:
        runs = dict(self._finished[prompt])
        for index, answer_so_far in self._snapshots[prompt].items():
            if index not in runs:
                runs[index] = self._make_run(prompt, index, answer_so_far())
        return [runs[index] for index in sorted(runs)]

    def result(self, stopped: str | None) -> Sweep:
        """Return the sweep so far. Call it from the progress report, or after `run`."""
        runs = [run for prompt in self._prompts for run in self._runs_so_far(prompt)]
        prompts = {name: as_stored(request) for name, request in self._prompts.items()}
        notes = [note for run in runs for note in run.generation.basis.assumptions]
        vllm = self._engine.deployment.vllm
        lacking = {name: why_unsupported(row, vllm) for name, row in self._settings.items()}
        return Sweep(
            basis=with_notes(self._engine.basis, *notes, *self._score_errors[:1]),
            request=next(iter(prompts.values())),
            settings=self._settings,
            seeds=self._seeds,
            runs=tuple(runs),
            stopped=stopped,
            prompts={} if list(prompts) == [ONE_PROMPT] else prompts,
            lacking={name: why for name, why in lacking.items() if why},
        )

    def _run_prompt(self, prompt: str, report: Report) -> None:
        request, rows = self._prompts[prompt], self._plan[prompt].values()
        jobs = [(request, replace(row, seed=seed)) for row in rows for seed in self._seeds]
        results = self._engine.run(jobs, report, self._snapshots[prompt])
        with closing(results):  # type: ignore[type-var]
            for index, answer in results:
                self._finished[prompt][index] = self._make_run(prompt, index, answer)

    def run(self, report: Report) -> Sweep:
        """Run all prompts. An interrupt, or a failure after the first answer, keeps the runs."""
        context = CURRENT_SWEEP.set(self)
        try:
            for done, prompt in enumerate(self._prompts):
                self._run_prompt(prompt, report_part(report, done, 1, len(self._prompts)))
        except KeyboardInterrupt:
            return self.result(say("sweep.interrupted"))
        except (MmlabError, RuntimeError) as error:
            if not any(self._finished.values()):
                raise
            return self.result(error.args[0] if isinstance(error, MmlabError) else str(error))
        finally:
            CURRENT_SWEEP.reset(context)
        return self.result(None)
