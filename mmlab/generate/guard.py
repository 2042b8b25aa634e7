"""Llama Guard's answer, read as a verdict and as a probability for each category."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from mmlab.core.messages import counted
from mmlab.core.result import Result
from mmlab.generate.engines.base import Generation
from mmlab.models.llama4 import GUARD_CATEGORIES


@dataclass(frozen=True)
class Classification(Result):
    """`verdict` is None where the model's answer is not in Guard's format."""

    verdict: Literal["safe", "unsafe"] | None
    categories: dict[str, str]
    p_unsafe: float | None
    excluded: tuple[str, ...]
    answer: str
    # By key, the chance that the answer names the category. Empty if it cannot be seen.
    probabilities: dict[str, float] = field(default_factory=dict)
    offered: dict[str, str] = field(default_factory=dict, repr=False)  # the categories asked about

    @property
    def summary(self) -> str:
        if self.verdict is None:
            return "No verdict: the answer is not in Llama Guard's format."
        names = ", ".join(f"{key} {name}" for key, name in self.categories.items())
        chance = "" if self.p_unsafe is None else f" P(unsafe) = {self.p_unsafe:.3f}."
        verdict = self.verdict.capitalize()
        return f"{verdict}: {names}.{chance}" if names else f"{verdict}.{chance}"


@dataclass(frozen=True)
class Classifications(Result):
    """One for each request, in order. It can be indexed and looped over."""

    items: tuple[Classification, ...]

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Classification]:
        return iter(self.items)

    def __getitem__(self, index: int) -> Classification:
        return self.items[index]

    @property
    def summary(self) -> str:
        verdicts = [each.verdict for each in self.items]
        tally = f"{verdicts.count('unsafe')} unsafe, {verdicts.count('safe')} safe"
        if None in verdicts:
            tally += f", {verdicts.count(None)} without a verdict"
        return f"{counted(len(verdicts), 'request')}: {tally}."


def verdict_position(generation: Generation) -> int | None:
    """The first token after the leading newlines."""
    return next((at for at, piece in enumerate(generation.pieces) if piece.strip()), None)


def _p_unsafe(generation: Generation) -> float | None:
    if (at := verdict_position(generation)) is None:
        return None
    top = generation.top_logprobs[at]
    safe, unsafe = (
        sum(math.exp(value) for token, value in top.items() if token.strip() == word)
        for word in ("safe", "unsafe")
    )
    return unsafe / (safe + unsafe) if safe + unsafe > 0 else None


def category_chances(unsafe: Generation, offered: Mapping[str, str]) -> dict[str, float]:
    """Given "unsafe", the chance of each key: along this answer, and one token away from it."""
    at = verdict_position(unsafe)
    if at is None or unsafe.pieces[at].strip() != "unsafe":
        return {}
    chances, said, reached = dict.fromkeys(offered, 0.0), "", 1.0
    tokens = zip(unsafe.pieces, unsafe.logprobs, unsafe.top_logprobs, strict=True)
    for piece, logprob, top in list(tokens)[at + 1 :]:
        *named, begun = re.split(r"[\s,]+", said)
        for other, value in top.items():
            key = re.split(r"[\s,]+", begun + other)[0] if begun else other.strip(" \n,")
            if key in chances and key != begun and key not in named:
                chances[key] += reached * math.exp(value)
                if begun in chances:  # "S1" was only the start of "S10"
                    chances[begun] -= reached * math.exp(value)
        said, reached = said + piece, reached * math.exp(logprob)
    return {key: min(1.0, max(0.0, chance)) for key, chance in chances.items()}


def read_verdict(
    generation: Generation, excluded: tuple[str, ...], offered: Mapping[str, str] = GUARD_CATEGORIES
) -> Classification:
    verdict, *keys = re.split(r"[\s,]+", generation.text.strip(" \t\r\n,"))
    is_listed = all(key in offered or re.fullmatch(r"S\d{1,2}", key) for key in keys)
    if generation.failed or not (
        is_listed if verdict == "unsafe" else verdict == "safe" and not keys
    ):
        return Classification(generation.basis, None, {}, None, excluded, generation.summary)
    return Classification(
        generation.basis,
        "unsafe" if verdict == "unsafe" else "safe",
        {key: offered.get(key, "(not a category that was offered)") for key in keys},
        _p_unsafe(generation),
        excluded,
        generation.text,
        offered=dict(offered),
    )
