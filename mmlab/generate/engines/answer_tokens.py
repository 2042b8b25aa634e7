"""What an engine can say about each token of an answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from mmlab.core.patches import Patches
from mmlab.generate.engines.base import Generation


@dataclass(frozen=True)
class Alternative:
    """A token that could have stood at a position. -inf means that the settings rule it out."""

    id: int | None
    text: str
    logprob: float
    logprob_after: float | None = None


@dataclass(frozen=True)
class Token:
    """One token of an answer. What an engine cannot tell is None."""

    id: int | None
    text: str
    logprob: float  # like the entropy and the stop probability, before any setting
    entropy: float | None = None
    logprob_after: float | None = None  # at temperature 1 where decoding is greedy
    stop_probability: float | None = None
    image_gain: float | None = None  # the logprob, less that with plain grey images
    image_attention: float | None = None  # the images' share, as a mean over layers and heads
    alternatives: tuple[Alternative, ...] = ()  # the likeliest first, with the token itself


def mean_of(tokens: Sequence[Token], measure: str) -> float | None:
    values = [value for token in tokens if (value := getattr(token, measure)) is not None]
    return fmean(values) if values else None


class Inside(NamedTuple):
    """An answer with its tokens. Its basis says what the engine could not tell."""

    generation: Generation
    tokens: tuple[Token, ...]
    patches: tuple[Patches, ...] = ()
    weights: bytes = b""
