"""The result of a sweep: a run for every prompt, setting and seed."""

import csv
import io
import itertools
import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from mmlab.core import limits, storage
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError, clip
from mmlab.core.media import Image
from mmlab.core.messages import Text, counted, fixed, join, say
from mmlab.core.request import Request
from mmlab.core.result import Result, as_recorded
from mmlab.generate import sweep_journal
from mmlab.generate.advice import (
    Advisor,
    Candidate,
    Price,
    Rate,
    Recommendation,
    not_enough_evidence,
)
from mmlab.generate.engines.base import with_notes
from mmlab.generate.engines.body import embed
from mmlab.generate.engines.settings import BASIC_SETTINGS, MODEL_DEFAULTS, SETTING_NAMES, Settings
from mmlab.generate.loops import diversity
from mmlab.generate.outputs import NO_FAULT_FOUND, Label, loop_start_token
from mmlab.generate.prompt_set import ONE_PROMPT
from mmlab.generate.runs import (
    BROKEN,
    Difference,
    Measure,
    Run,
    badness,
    by_prompt,
    distinct_runs,
    mean_of,
)
from mmlab.generate.serving import capacity, serve_flags
from mmlab.generate.sweep_plan import BASELINE, engine_row
from mmlab.read.pasted import read_deployment
from mmlab.read.text import parse_value, read_text

FORMAT_VERSION = 3  # earlier versions lack some fields, which get their defaults
_SAVED_IMAGE_BYTES = limits.FILE_BYTES // 4  # with more, the file might not open again


def _csv_cell(value: Any) -> Any:
    """Escape text that a spreadsheet would run as a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value


def _require_one_of(names: Collection[str], name: str, what: str) -> None:
    if name not in names:
        choices = ", ".join(itertools.islice(names, 40))
        raise MmlabError(f"There is no {what} {clip(name)}. Choose from: {choices}.")


def _chosen(names: Iterable[str] | str | None, known: dict[str, Any], what: str) -> dict[str, Any]:
    names = [names] if isinstance(names, str) else list(known if names is None else names)
    for name in names or [""]:
        _require_one_of(known, name, what)
    return {name: known[name] for name in names}


@dataclass(frozen=True)
class Sweep(Result):
    request: Request  # the first prompt
    settings: dict[str, Settings]
    seeds: tuple[int, ...]
    runs: tuple[Run, ...] = field(repr=False)
    stopped: str | None = None  # why runs are missing or unfinished, if any are
    prompts: dict[str, Request] = field(default_factory=dict, repr=False)  # if they have names
    lacking: dict[str, str] = field(default_factory=dict)  # by setting, what vLLM does not support
    expected: dict[str, str] = field(default_factory=dict, repr=False)  # by prompt
    engines: dict[str, str] = field(default_factory=dict)  # by setting, if the engines have names
    deployments: dict[str, Deployment] = field(default_factory=dict, repr=False)  # by engine

    @property
    def requests(self) -> dict[str, Request]:
        return self.prompts or {ONE_PROMPT: self.request}

    @property
    def prompt_names(self) -> list[str]:
        return list(self.requests)

    @cached_property
    def has_images(self) -> bool:
        return any(request.images for request in self.requests.values())

    def deployment_of(self, setting: str) -> Deployment:
        """Return what is known of the server that ran a setting, or that would run it."""
        known = self.deployments.get(self.engines.get(setting, ""), Deployment(self.basis.model))
        return replace(known, model=known.model.removesuffix(" (stand-in)"))

    def is_baseline(self, setting: str) -> bool:
        return setting == engine_row(self.engines.get(setting, ""), BASELINE)

    def of(self, setting: str, prompt: str | None = None) -> list[Run]:
        """Return a setting's runs, on one prompt or on all."""
        prompts = self.requests if prompt is None else [prompt]
        return [run for name in prompts for run in self._cells.get((setting, name), ())]

    def only(
        self,
        prompts: Iterable[str] | str | None = None,
        settings: Iterable[str] | str | None = None,
    ) -> "Sweep":
        """Return the part of the sweep with these prompts and settings."""
        requests = _chosen(prompts, self.requests, "prompt")
        rows = _chosen(settings, self.settings, "setting")
        engines = {name: engine for name, engine in self.engines.items() if name in rows}
        used = {"", *engines.values()}
        is_complete = all(self._is_complete(*cell) for cell in itertools.product(rows, requests))
        return replace(
            self,
            request=next(iter(requests.values())),
            settings=rows,
            runs=tuple(run for run in self.runs if run.prompt in requests and run.setting in rows),
            stopped=None if is_complete else self.stopped,
            prompts=requests if self.prompts else {},
            lacking={name: why for name, why in self.lacking.items() if name in rows},
            expected={name: text for name, text in self.expected.items() if name in requests},
            engines=engines,
            deployments={name: known for name, known in self.deployments.items() if name in used},
        )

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
            _require_one_of(self.requests, prompt, "prompt")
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

    def by_prompt(self, setting: str, measure: Measure) -> dict[str, float]:
        """Return each prompt's mean of a measure. An error rate counts as 1 at most."""
        return by_prompt(self.trials(setting), measure)

    def price(self, setting: str) -> Price:
        """Return what a setting does to the answers, apart from loops."""
        runs = self.trials(setting)
        diversities = (
            diversity([run.generation.text for run in self.trials(setting, prompt)])
            for prompt in self._pooled_prompts
        )
        # Loops and empty answers are very likely, so they would flatter the mean.
        logprobs = (
            run.generation.mean_logprob
            for run in runs
            if run.reading.label not in ("loop", "empty")
        )
        return Price(mean_of(run.score for run in runs), mean_of(diversities), mean_of(logprobs))

    def differences(self, before: str, after: str) -> list[Difference]:
        """Return the prompts that two settings answer differently, by the first seed that does."""
        for setting in (before, after):
            _require_one_of(self.settings, setting, "setting")
        differences = []
        for prompt in self.requests:
            pairs = zip(self._cells[before, prompt], self._cells[after, prompt], strict=False)
            for old, new in pairs:
                is_same = old.generation.full_text == new.generation.full_text
                if old.finished and new.finished and (not is_same or old.refused != new.refused):
                    differences.append(Difference(prompt, old, new))
                    break
        return differences

    def engine_pairs(self) -> Iterator[tuple[str, str]]:
        """Yield each setting of the first engine with the same setting of each other engine."""
        first, *others = dict.fromkeys(self.engines.values()) or [""]
        for name, engine in self.engines.items():
            if engine == first:
                twins = (other + name.removeprefix(first) for other in others)
                yield from ((name, twin) for twin in twins if twin in self.settings)

    def _where_engines_differ(self) -> set[str]:
        """Return the prompts with different answers, among the greedy ones if there are any."""
        pairs = list(self.engine_pairs())
        greedy = [pair for pair in pairs if self.settings[pair[0]].greedy]
        return {change.prompt for pair in greedy or pairs for change in self.differences(*pair)}

    def prompts_worst_first(self) -> list[str]:
        """Rank the prompts by their worst runs. Those on which engines differ come first."""
        differing = self._where_engines_differ()
        # A setting that is refused for every prompt says nothing about any of them.
        telling = {run.setting for run in self.runs if not run.refused} - self.lacking.keys()
        runs = [run for run in self.runs if run.setting in telling]
        runs.sort(key=lambda run: (run.prompt in differing, badness(run)), reverse=True)
        return list(dict.fromkeys([*(run.prompt for run in runs), *self.requests]))

    def worst_prompt(self) -> str:
        return self.prompts_worst_first()[0]

    def _advice(self, usable: list[str]) -> Recommendation:
        runs = [run for name in usable for run in self.of(name)]
        planned = len(usable) * len(self.requests) * len(self.seeds)
        if not usable:
            return not_enough_evidence(self.basis, say("sweep.none-in-vllm"))
        if (done := sum(run.finished for run in runs)) < planned:
            why = say("sweep.incomplete", done=done, planned=planned, reason=self.stopped or "")
            return not_enough_evidence(self.basis, why, say("sweep.choose-a-part"))
        if refused := [run for run in runs if run.refused]:
            first = refused[0]
            where = {"setting": first.setting, "prompt": first.prompt}
            why = say("sweep.refused", count=len(refused), planned=planned)
            reason = say("sweep.first-refusal", **where, reason=first.reading.detail)
            return not_enough_evidence(self.basis, why, reason, say("sweep.choose-a-part"))
        part = self.only(settings=usable)
        candidates = [
            Candidate(name, row, part.trials(name), part.price(name), part.is_baseline(name))
            for name, row in part.settings.items()
        ]
        return Advisor(self.basis, candidates).recommend()

    def _with_serving(
        self, advice: Recommendation, serve: Any, server: dict[str, Any]
    ) -> Recommendation:
        if advice.setting is None or advice.values is None:
            return advice
        settings, notes = advice.values, list(advice.reasons)
        deployment = self.deployment_of(advice.setting)
        if serve:
            deployment = read_deployment(serve).with_defaults_from(deployment)
        deployment = deployment.changed(**server)
        samplings = {
            tuple(getattr(row, name) for name in MODEL_DEFAULTS) for row in self.settings.values()
        }
        with_sampling = len(samplings) > 1 and not self.is_baseline(advice.setting)
        advice = replace(advice, flags=serve_flags(settings, deployment, with_sampling))
        if settings.max_image_side:
            notes.append(say("sweep.scale-in-client", side=settings.max_image_side))
        if xargs := settings.vllm_xargs():
            notes.append(say("sweep.send-xargs", xargs=json.dumps(xargs)))
        if self.has_images or serve or server:
            at_once, about_server = capacity(list(self.requests.values()), settings, deployment)
            advice, notes = replace(advice, at_once=at_once), [*notes, *about_server]
        return replace(advice, reasons=tuple(notes))

    def recommend(self, *, serve: Any = None, **server: Any) -> Recommendation:
        """Return the cheapest setting that is not measurably worse, if there is enough evidence.

        A `serve` command, `gpu`, `vllm` and vLLM's flags describe the server for which the requests
        that run at once are calculated.
        """
        advice = self._advice([name for name in self.settings if name not in self.lacking])
        skipped = (say("sweep.skipped", setting=n, why=why) for n, why in self.lacking.items())
        advice = replace(advice, reasons=(*advice.reasons, *skipped))
        return self._with_serving(advice, serve, server)

    @property
    def error(self) -> str | None:
        """Why the sweep is incomplete, or None."""
        failures = (run.generation.error for run in self.runs if run.generation.failed)
        return self.stopped or next(failures, None)

    def _about_labels(self) -> Text:
        """Count the labels as the rates do, where equal answers of a greedy setting are one."""
        trials = [run for name in self.settings for run in self.trials(name)]
        labels: Counter[str] = Counter(run.reading.label for run in trials)
        answers = counted(len(trials), "answer")
        failing = {run.setting for run in trials if run.reading.label not in NO_FAULT_FOUND}
        if not failing:
            if labels["cut-off"]:
                return say("sweep.only-cut-off", answers=answers, count=labels["cut-off"])
            return say("sweep.all-ok", answers=answers)
        loops, empty, gibberish = (labels[label] for label in BROKEN)
        others = [
            say("sweep.other-count", count=count, label=fixed(label))
            for label, count in labels.items()
            if label not in ("ok", *BROKEN)
        ]
        broken = {"loops": loops, "empty": empty, "gibberish": gibberish}
        counts = say("sweep.counts", answers=answers, **broken, others=join(others, ""))
        if ok := len(self.settings.keys() - failing):
            return say("sweep.some-settings-ok", counts=counts, ok=ok, settings=len(self.settings))
        return say("sweep.no-setting-ok", counts=counts)

    @property
    def summary(self) -> str:
        if self.error:
            done = sum(run.finished and not run.generation.failed for run in self.runs)
            planned = len(self._cells) * len(self.seeds)
            return say("sweep.incomplete", done=done, planned=planned, reason=self.error)
        sentences = []
        means = (mean_of(self.by_prompt(name, "cer").values()) for name in self.settings)
        if rates := sorted(mean for mean in means if mean is not None):
            key = "sweep.cer-range" if len(rates) > 1 else "sweep.one-cer"
            sentences.append(say(key, least=rates[0], most=rates[-1]))
        if any(self.engine_pairs()):
            differing = self._where_engines_differ()
            prompts = counted(len(self.requests), "prompt")
            sentences.append(say("sweep.engines-differ", count=len(differing), prompts=prompts))
        return join([*sentences, self._about_labels()])

    def _table_row(self, run: Run, setting_names: list[str]) -> dict[str, Any]:
        answer, settings = run.generation, run.generation.settings
        return {
            "prompt": run.prompt,
            **({"engine": self.engines[run.setting]} if self.engines else {}),
            "setting": run.setting,
            **{
                name: None if name in settings.unset else getattr(settings, name)
                for name in setting_names
            },
            "seed": run.seed,
            "label": run.reading.label,
            "text": answer.text,
            "tokens": len(answer.token_ids) or len(answer.token_ends) or None,
            "loop_start_token": loop_start_token(answer, run.reading.loop),
            "score": run.score,
            "mean_logprob": answer.mean_logprob,
            "finish_reason": answer.finish_reason,
            "reasoning": answer.reasoning,
            "prompt_tokens": answer.prompt_tokens,
            "image_tokens": answer.image_tokens,
            "seconds": answer.seconds,
            **({"cer": run.cer} if self.expected else {}),
        }

    def rows(self) -> list[dict[str, Any]]:
        """Return one flat row per run. A setting that the server chose is None."""
        used = set(BASIC_SETTINGS).union(*map(Settings.shown, self.settings.values()))
        names = [name for name in SETTING_NAMES if name in used]
        return [self._table_row(run, names) for run in self.runs]

    def to_csv(self) -> bytes:
        """Return the rows as CSV, with the byte-order mark by which spreadsheets detect UTF-8."""
        rows, text = self.rows(), io.StringIO(newline="")
        writer = csv.writer(text)
        writer.writerow(rows[0] if rows else ())
        writer.writerows(map(_csv_cell, row.values()) for row in rows)
        return text.getvalue().encode("utf-8-sig", "replace")

    def _with_images_read_in(self) -> "Sweep":
        """Return the sweep without paths. An image that is gone, or too much, is only a size."""
        room, left_out = _SAVED_IMAGE_BYTES, 0

        def read_in(image: Image) -> Image:
            nonlocal room, left_out
            if not image.path:
                return image
            if os.path.isfile(image.path) and (size := os.path.getsize(image.path)) <= room:
                room -= size
                return embed(image)
            left_out += 1
            return replace(image, path="")

        requests = {name: request.map_images(read_in) for name, request in self.requests.items()}
        notes = [say("sweep.images-not-saved", images=counted(left_out, "image"))] * bool(left_out)
        return replace(
            self,
            basis=with_notes(self.basis, *notes),
            request=next(iter(requests.values())),
            prompts=requests if self.prompts else {},
        )

    def to_json(self) -> bytes:
        return storage.dump("sweep", FORMAT_VERSION, {"sweep": self._with_images_read_in()})

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write JSON with the images, for `mmlab.open_sweep`, or the rows if the path is a .csv."""
        if Path(path).suffix.lower() == ".csv":
            return storage.write_atomically(path, self.to_csv())
        storage.check_writable(path, "sweep")
        return storage.write_atomically(path, self.to_json())


def open_sweep(path: str | os.PathLike[str]) -> Sweep:
    """Open a sweep that `Sweep.save` wrote, and mark it as recorded.

    >>> runs = mmlab.sweep(mmlab.replay(), mmlab.sample("gemma3-translation.json"))
    >>> len(mmlab.open_sweep(runs.save("runs.json")).runs)
    32
    """
    text = read_text(path)
    if text.startswith(f'{{"format":"mmlab-{sweep_journal.KIND}"'):
        raise MmlabError(
            f"{path} holds a sweep's progress. Repeat the call that has it as save_to=."
        )
    document = parse_value(text, str(path))
    stored = storage.check_format(document, "sweep", FORMAT_VERSION, path).get("sweep")
    sweep: Sweep = as_recorded(storage.restore(Sweep, stored, path))
    with storage.undamaged(path):
        sweep._cells  # noqa: B018 (fails unless every run belongs to a setting and a prompt)
    return sweep
