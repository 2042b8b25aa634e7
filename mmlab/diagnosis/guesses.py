"""The usual cause of an error that the catalogue does not know, by its frames and its words."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from mmlab.core.finding import CAUSES, Finding
from mmlab.diagnosis.stages import NARROW_STAGES, WIDE_STAGES, Stage
from mmlab.diagnosis.topics import TOPICS

# Such a message names whatever changed between two releases, and is not about that thing.
_MISSING_NAME = (
    r"(?<!'NoneType' object) has no attribute|unexpected keyword arg|positional arg"
    r"|required argument|name '\w+' is not defined"
)
_ONLY_USUAL = "The cause named here is only the usual one for that."
_PATH = r"(?<![\w:])(?:/[\w.@+-]+){2,}/"  # a folder's name tells nothing of an error


class Guess(NamedTuple):
    reason: str
    code: str  # unknown-error where there is only advice
    advice: str = ""  # else the code's own cure

    def applied(self, found: Finding) -> Finding:
        message = f"{self.reason} {found.message}".strip()
        if self.code == "unknown-error":
            return replace(found, message=message, fix=self.advice)
        cause = CAUSES[self.code]
        return replace(
            found,
            code=self.code,
            message=f"{message} {_ONLY_USUAL}",
            fix=self.advice or cause.fix,
            source=cause.source,
        )


def _by_stage(stages: Iterable[Stage], exception: str, frames: str) -> Iterator[Guess]:
    for stage in stages:
        if re.search(stage.frames, frames) and re.search(stage.types, exception):
            yield Guess(f"vLLM failed {stage.where}.", stage.code, stage.advice)


def by_topic(subject: str, text: str) -> Iterator[Guess]:
    if not text or re.search(_MISSING_NAME, text):
        return
    words = re.sub(_PATH, "/", text)
    for topic in TOPICS:
        if re.search(topic.words, words, re.IGNORECASE):
            yield Guess(f"{subject} speaks of {topic.what}.", topic.code, topic.advice)


def with_guess(unknown: Finding, exception: str, frames: str, line: str) -> Finding:
    """`line` is the code that raised. A guess that names a cause wins over mere advice."""
    guesses = chain(
        _by_stage(NARROW_STAGES, exception, frames),
        by_topic("The error", exception),
        by_topic("The line that raised the error", line),
        _by_stage(WIDE_STAGES, exception, frames),
    )
    advised = None
    for guess in guesses:
        if guess.code != "unknown-error":
            return guess.applied(unknown)
        advised = advised or guess.applied(unknown)
    return advised or unknown


def quotes_unknown_error(found: Finding) -> bool:
    """Whether its evidence is a message that the catalogue lacks, with or without a guess at it."""
    is_guess = _ONLY_USUAL in found.message and bool(found.traceback) and found.error is None
    return is_guess or found.code == "unknown-error"
