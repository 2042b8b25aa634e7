"""One answer of a sweep, and the measures by which answers are compared prompt by prompt."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal, NamedTuple

from mmlab.generate.engines.base import Generation
from mmlab.generate.outputs import Reading
from mmlab.generate.prompt_set import ONE_PROMPT

BROKEN = ("loop", "empty", "gibberish")  # trading one of these for another fixes nothing
_WORDS_AROUND = 3  # of a change, in a diff

Measure = Literal["cer", "score", "broken", "image_tokens", "prompt_tokens", "seconds"]


@dataclass(frozen=True)
class Run:
    """One answer of a sweep."""

    setting: str
    generation: Generation
    reading: Reading
    prompt: str = ONE_PROMPT
    score: float | None = None
    cer: float | None = None  # the character error rate, if the prompt has an expected answer

    @property
    def seed(self) -> int:
        return self.generation.settings.seed

    @property
    def finished(self) -> bool:
        return self.reading.label != "unfinished"

    @property
    def refused(self) -> bool:
        return self.reading.label in ("error", "stalled")


_MEASURES: dict[Measure, Callable[[Run], float | None]] = {
    # A loop's rate grows with max_tokens, so without a cap it would decide every mean.
    "cer": lambda run: run.cer and min(run.cer, 1.0),
    "score": lambda run: run.score,
    "broken": lambda run: run.reading.label in BROKEN,
    "image_tokens": lambda run: run.generation.image_tokens,
    "prompt_tokens": lambda run: run.generation.prompt_tokens,
    "seconds": lambda run: run.generation.seconds,
}


def mean_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def by_prompt(runs: Iterable[Run], measure: Measure) -> dict[str, float]:
    """Return a measure's mean over the seeds of each prompt that has it."""
    values: dict[str, list[float]] = {}
    for run in runs:
        if (value := _MEASURES[measure](run)) is not None:
            values.setdefault(run.prompt, []).append(value)
    return {prompt: fmean(seeds) for prompt, seeds in values.items()}


def badness(run: Run) -> tuple[float, ...]:
    """Rank runs by failure, then by a broken answer, then by their quality, the worst highest."""
    is_broken, is_ok = run.reading.label in BROKEN, run.reading.label == "ok"
    return run.refused, is_broken, run.cer or 0, -(run.score or 0), not is_ok


def distinct_runs(runs: Iterable[Run]) -> list[Run]:
    """Return the first of each setting's equal answers to a prompt."""
    distinct: dict[tuple[str, ...], Run] = {}
    for run in runs:
        distinct.setdefault((run.setting, run.prompt, run.generation.full_text), run)
    return list(distinct.values())


def character_error_rate(text: str, expected: str) -> float:
    """Return the edit distance over the expected length, with each run of white space as one."""
    from rapidfuzz.distance import Levenshtein

    text, expected = " ".join(text.split()), " ".join(expected.split())
    return Levenshtein.distance(text, expected) / max(1, len(expected))


class Estimate(NamedTuple):
    """A mean over prompts, with its 95% interval by Student's t."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        mean, freedom = fmean(values), len(values) - 1
        if not freedom:
            return cls(mean, -math.inf, math.inf)
        terms = (1.96, 2.372, 2.823, 2.556, 1.59, 1.405)  # t's 97.5% point, in powers of 1/freedom
        t = sum(term / freedom**power for power, term in enumerate(terms))
        half = t * stdev(values) / math.sqrt(len(values))
        return cls(mean, mean - half, mean + half)


@dataclass(frozen=True)
class Difference:
    """How the answer to one prompt changes from one setting to another."""

    prompt: str
    before: Run
    after: Run

    @property
    def diff(self) -> str:
        """The changed words with a few around them, as [-removed-]{+added+}."""
        from rapidfuzz.distance import Levenshtein

        old, new = (run.generation.full_text.split() for run in (self.before, self.after))
        changes: list[tuple[bool, list[str], list[str]]] = []
        for edit in Levenshtein.opcodes(old, new):
            if edit.tag == "equal" or not changes or changes[-1][0]:
                changes.append((edit.tag == "equal", [], []))
            changes[-1][1].extend(old[edit.src_start : edit.src_end])
            changes[-1][2].extend(new[edit.dest_start : edit.dest_end])
        pieces = []
        for is_equal, removed, added in changes:
            if not is_equal:
                minus = f"[-{' '.join(removed)}-]" if removed else ""
                pieces.append(minus + (f"{{+{' '.join(added)}+}}" if added else ""))
            elif len(added) > 3 * _WORDS_AROUND:
                pieces += [*added[:_WORDS_AROUND], "…", *added[-_WORDS_AROUND:]]
            else:
                pieces += added
        return " ".join(pieces)
