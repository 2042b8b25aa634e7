"""Prompts × settings × seeds, and what is read from them."""

import csv
import io
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from mmlab.core import storage
from mmlab.core.messages import counted
from mmlab.core.request import Request
from mmlab.core.result import Result, as_recorded
from mmlab.generate.advice import Price, Recommendation, recommend
from mmlab.generate.engines.base import Generation, Settings
from mmlab.generate.engines.settings import FIRST_NAMES, NAMES
from mmlab.generate.loops import variety
from mmlab.generate.outputs import Reading, loop_start_token
from mmlab.generate.rates import Rate as Rate
from mmlab.read.text import parse_value, read_text

FORMAT_VERSION = 2  # it only adds fields, and their defaults stand for them in version 1
ONE_PROMPT = "request"  # the name of a prompt that was given none
BASELINE = "model defaults"


@dataclass(frozen=True)
class Run:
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


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _as_text(value: Any) -> Any:
    """A spreadsheet would take a model's "=..." for a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value


@dataclass(frozen=True)
class Sweep(Result):
    request: Request  # the first prompt
    settings: dict[str, Settings]
    seeds: tuple[int, ...]
    runs: tuple[Run, ...] = field(repr=False)
    stopped: str | None = None  # why rows are missing or unfinished, if any are
    prompts: dict[str, Request] = field(default_factory=dict, repr=False)  # if they have names
    lacking: dict[str, str] = field(default_factory=dict)  # by setting, what vLLM lacks of it

    @property
    def prompt_names(self) -> list[str]:
        return list(self.prompts) or [ONE_PROMPT]

    @cached_property
    def _cells(self) -> dict[tuple[str, str], list[Run]]:
        cells: dict[tuple[str, str], list[Run]] = {
            (setting, prompt): [] for setting in self.settings for prompt in self.prompt_names
        }
        for run in self.runs:
            cells[run.setting, run.prompt].append(run)
        return cells

    def of(self, setting: str, prompt: str | None = None) -> list[Run]:
        return [run for run in self.runs if run.setting == setting and prompt in (None, run.prompt)]

    def _is_whole(self, setting: str, prompt: str) -> bool:
        return sum(run.finished for run in self._cells[setting, prompt]) == len(self.seeds)

    @cached_property
    def _pooled(self) -> list[str]:
        """The prompts that ran to their end, so that all settings are compared on the same ones."""
        names = self.prompt_names
        return [p for p in names if all(self._is_whole(s, p) for s in self.settings)] or names

    def _answers(self, setting: str, prompt: str) -> list[Run]:
        """Loops end last, so while one seed is unfinished the others are no fair sample."""
        if not self._is_whole(setting, prompt):
            return []
        return [run for run in self._cells[setting, prompt] if not run.generation.failed]

    def trials(self, setting: str, prompt: str | None = None) -> list[Run]:
        """The runs that a rate counts. Where the seed cannot matter, equal answers are one."""
        given, found = self.settings[setting], []
        for name in self._pooled if prompt is None else [prompt]:
            runs = self._answers(setting, name)
            distinct = list({(r.generation.reasoning, r.generation.text): r for r in runs}.values())
            is_fixed = given.greedy or given.top_k == 1 or (given.unset and len(distinct) == 1)
            found += distinct if is_fixed else runs
        return found

    def rate(self, setting: str, *labels: str, prompt: str | None = None) -> Rate:
        """How often a setting gave one of `labels`, on one prompt or pooled over all."""
        runs = self.trials(setting, prompt)
        return Rate(sum(run.reading.label in labels for run in runs), len(runs))

    def price(self, setting: str) -> Price:
        """What a setting costs besides loops. A loop is very likely, so it counts for nothing."""
        runs = self.trials(setting)
        answers = (self._answers(setting, prompt) for prompt in self._pooled)
        return Price(
            _mean([run.score for run in runs]),
            _mean([variety([run.generation.text for run in each]) for each in answers]),
            _mean(
                [
                    r.generation.mean_logprob
                    for r in runs
                    if r.reading.label not in ("loop", "empty")
                ]
            ),
        )

    def recommend(self) -> Recommendation:
        """The setting with the fewest loops at the least damage, or that none is needed."""
        return recommend(self, BASELINE)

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
            return f"{len(finished)} of {planned} runs finished. {self.error}"
        loops, empty, gibberish = (
            sum(run.reading.label == kind for run in finished)
            for kind in ("loop", "empty", "gibberish")
        )
        counts = f"Of {counted(len(finished), 'run')}, {loops} loop and {empty} are empty"
        verb = "is" if gibberish == 1 else "are"
        counts += f"; {gibberish} {verb} gibberish." if gibberish else "."
        clean = self.settings.keys() - {r.setting for r in self.runs if r.reading.label != "ok"}
        if len(clean) == len(self.settings):
            return f"None of {len(finished)} runs loops or is empty."
        if not clean:
            return f"{counts} No setting gives a sound answer on every seed."
        return f"{counts} {len(clean)} of {len(self.settings)} settings are clean on every seed."

    def rows(self) -> list[dict[str, Any]]:
        """One flat row a run. A value that the server chose is None."""
        used = {name for each in self.settings.values() for name in each.changed()}
        names = [n for n in NAMES if n in (*FIRST_NAMES, *used) and n not in ("seed", "logprobs")]
        rows = []
        for run in self.runs:
            answer, given = run.generation, run.generation.settings
            rows.append(
                {"prompt": run.prompt, "setting": run.setting}
                | {name: None if name in given.unset else getattr(given, name) for name in names}
                | {
                    "seed": run.seed,
                    "label": run.reading.label,
                    "text": answer.text,
                    "tokens": len(answer.token_ids) or len(answer.token_ends) or None,
                    "loop_start_token": loop_start_token(answer, run.reading),
                    "score": run.score,
                    "mean_logprob": answer.mean_logprob,
                    "finish_reason": answer.finish_reason,
                    "reasoning": answer.reasoning,
                }
            )
        return rows

    def to_csv(self) -> bytes:
        """With a byte-order mark, by which spreadsheets know UTF-8."""
        rows, text = self.rows(), io.StringIO(newline="")
        writer = csv.writer(text)
        writer.writerow(rows[0] if rows else ())
        writer.writerows(map(_as_text, row.values()) for row in rows)
        return text.getvalue().encode("utf-8-sig", "replace")

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write JSON, images and all, for `mmlab.open_sweep`; or, to a .csv, one row a run."""
        if Path(path).suffix.lower() == ".csv":
            return storage.write_atomically(path, self.to_csv())
        document = storage.dump("sweep", FORMAT_VERSION, {"sweep": self})
        return storage.write_atomically(path, document)


def open_sweep(path: str | os.PathLike[str]) -> Sweep:
    """A sweep as `Sweep.save` wrote it, marked as recorded.

    >>> runs = mmlab.sweep(mmlab.replay(), mmlab.sample("gemma3-translation.json"))
    >>> len(mmlab.open_sweep(runs.save("runs.json")).runs)
    32
    """
    document = parse_value(read_text(path), str(path))
    stored = storage.check_format(document, "sweep", FORMAT_VERSION, path).get("sweep")
    sweep: Sweep = as_recorded(storage.restore(Sweep, stored, path))
    with storage.undamaged(path):
        sweep.summary  # noqa: B018 (every run must belong to a setting and a prompt)
    return sweep
