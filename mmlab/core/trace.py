"""A request's way from messages to placeholder ranges, beside the Hugging Face processor's."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from mmlab.core.deployment import Deployment
from mmlab.core.errors import clip
from mmlab.core.messages import Text, counted, join, say
from mmlab.core.patches import Patches
from mmlab.core.request import Message, Request
from mmlab.core.result import CaseResult

LOCAL_AND_GLOBAL = ["sliding_attention", "full_attention"]  # as in a config's layer_types


@dataclass(frozen=True)
class LayerKind:
    """The mask of one kind of layer. With neither a window nor chunks it sees all earlier text."""

    window: int | None = None  # a position sees this many, itself included
    chunk: int | None = None  # a position sees back to the start of its chunk
    images_both_ways: bool = False

    @property
    def is_local(self) -> bool:
        return bool(self.window or self.chunk)

    def mask(self, positions: NDArray[Any], blocks: NDArray[Any]) -> NDArray[np.bool_]:
        """Return the [query, key] mask. `blocks` numbers each run of embeddings; text is -1."""
        query, key = positions[:, None], positions[None, :]
        allowed: NDArray[np.bool_] = key <= query
        if self.images_both_ways:
            allowed |= (blocks[:, None] == blocks[None, :]) & (blocks >= 0)
        if self.window:
            allowed &= key > query - self.window
        if self.chunk:
            allowed &= key // self.chunk == query // self.chunk
        return allowed


@dataclass(frozen=True)
class Attention:
    """The masks that transformers builds for the model, and where the vLLM release differs."""

    layers: tuple[LayerKind, ...]
    vllm_both_ways: bool  # whether the release, too, lets an image's tokens see later ones
    vllm_window_everywhere: bool = False  # the release gives the global layers the window too
    has_linear_layers: bool = False  # these carry a state forward and have no mask
    known: bool = True  # False: read from the config alone, and taken to be causal


def layers_in(text_config: Mapping[str, Any]) -> tuple[LayerKind, ...]:
    """Return a config's kinds of causal layer, with a window on those that have one."""
    window = text_config.get("sliding_window")
    if type(window) is not int or window < 1 or text_config.get("use_sliding_window") is False:
        return (LayerKind(),)
    kinds = text_config.get("layer_types")
    if not isinstance(kinds, list):
        return (LayerKind(window),)
    masks = {"sliding_attention": LayerKind(window), "full_attention": LayerKind()}
    return tuple(mask for kind, mask in masks.items() if kind in kinds) or (LayerKind(),)


@dataclass(frozen=True)
class Range:
    """The positions that belong to one image."""

    offset: int
    length: int


@dataclass(frozen=True)
class Miss:
    """Where the search lost an image: it wanted `expected` and met `found`."""

    image: int
    position: int  # in the ids
    search_position: int  # in the ids after splitting
    expected: int
    found: int


@dataclass(frozen=True)
class Difference:
    """A stretch of the same text that vLLM and the processor cut into different tokens."""

    start: int
    end: int
    reference_start: int
    reference_end: int


@dataclass(frozen=True)
class Trace(CaseResult):
    """Ids below zero are stretches of text that the outline tokenizer left unsplit."""

    request: Request
    deployment: Deployment
    fix: str
    tokenizer: str  # "model" or "outline"
    content_format: str
    embedding_id: int
    verdict: Literal["same", "differs", "error"] = "same"
    cause: str | None = None  # a finding code
    error: str | None = None  # vLLM's own words
    workaround: str | None = None
    flattened: tuple[Message, ...] = ()
    prompt: str | None = None
    prompt_ids: tuple[int, ...] = field(default=(), repr=False)
    ids: tuple[int, ...] = field(default=(), repr=False)
    reference_ids: tuple[int, ...] | None = field(default=None, repr=False)
    search_ids: tuple[int, ...] = field(default=(), repr=False)
    merged: tuple[int, ...] = ()  # positions in `ids`
    ranges: tuple[Range, ...] = ()
    miss: Miss | None = None
    differences: tuple[Difference, ...] = ()
    bookkeeping_ids: tuple[int, ...] = field(default=(), repr=False)
    pieces: dict[int, str] = field(default_factory=dict, repr=False)
    weights: dict[int, int] = field(default_factory=dict, repr=False)  # of unsplit text
    checked: bool = True  # False: these are the processor's ids, and vLLM's own are not known
    patches: tuple[Patches, ...] = field(default=(), repr=False)  # one for each image
    # For each image, its marker's position in `prompt_ids` and the characters put in its place.
    expansions: tuple[tuple[int, int], ...] = field(default=(), repr=False)
    attention: Attention | None = field(default=None, repr=False)
    clip_ranges: tuple[Range, ...] = ()  # one for each video or sound, as `ranges` for images
    clip_embedding_ids: tuple[int, ...] = field(default=(), repr=False)

    @property
    def media_ranges(self) -> tuple[Range, ...]:
        """The ranges of images and clips together, in the order of the prompt."""
        return tuple(sorted(self.ranges + self.clip_ranges, key=lambda place: place.offset))

    def embedding_positions(self) -> list[list[int]]:
        """Return, for each image, where its embeddings are in `ids`. Empty before the expansion."""
        if not self.search_ids:
            return []
        positions = [index for index, token in enumerate(self.ids) if token == self.embedding_id]
        by_image, end = [], 0
        # A lost image can match a later one's place, so the ranges from there on say nothing.
        for place in self.ranges[: self.miss.image if self.miss else None]:
            start = bisect_left(positions, place.offset)
            end = bisect_left(positions, place.offset + place.length)
            by_image.append(positions[start:end])
        for lost in self.patches[len(by_image) :]:
            by_image.append(positions[end : end + lost.embeddings])
            end += lost.embeddings
        return by_image

    def token_offsets(self) -> list[int]:
        """Return how many tokens precede each position of `ids`, and last how many there are."""
        return list(accumulate((self.weights.get(token, 1) for token in self.ids), initial=0))

    @property
    def total(self) -> int:
        """The prompt's tokens after expansion: an estimate with the outline tokenizer."""
        return self.token_offsets()[-1] if self.weights else len(self.ids)

    @property
    def prompt_total(self) -> int:
        """The prompt's tokens before expansion."""
        return sum(self.weights.get(token, 1) for token in self.prompt_ids)

    @property
    def estimated_tokens(self) -> int:
        """Those of `total` that stand for unsplit text."""
        return sum(self.weights.get(token, 0) for token in self.prompt_ids)

    def name(self, token: int) -> str:
        """Return a token's id and text, as a message names it."""
        text = clip(self.pieces[token], 30)
        return say("prompt.token", id=token, text=text) if token >= 0 else text

    def _names(self, ids: tuple[int, ...]) -> Text:
        names = join(map(self.name, ids[:4]), " + ")
        return join([names, "…"]) if len(ids) > 4 else names

    def _describe_miss(self, miss: Miss) -> Text:
        merged = self.ids[miss.position]
        values = {
            "image": miss.image + 1,
            "token": self.name(merged),
            "expected": self.name(miss.expected),
        }
        if merged == miss.found:
            return say("prompt.image-lost", **values)
        return say("prompt.image-lost-by-split", found=self.name(miss.found), **values)

    @property
    def answer(self) -> str:
        if self.miss:
            return self._describe_miss(self.miss)
        modality = join(dict.fromkeys(medium.modality for medium in self.request.media), "/")
        if self.cause == "marker-missing":
            return say("prompt.fewer-markers", modality=modality)
        if self.cause == "marker-extra":
            return say("prompt.more-markers", modality=modality)
        if self.error:
            return say("prompt.refused", error=self.error)
        if self.differences and self.reference_ids:
            first = self.differences[0]
            return say(
                "prompt.differs",
                places=counted(len(self.differences), "place"),
                ids=self._names(self.ids[first.start : first.end]),
                reference=self._names(
                    self.reference_ids[first.reference_start : first.reference_end]
                ),
            )
        if not self.checked:
            return say("prompt.processor-only", tokens=self.total)
        return say("prompt.otherwise-same") if self.errors else say("prompt.same")
