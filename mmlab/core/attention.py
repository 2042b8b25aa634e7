"""Which positions of a prompt may attend to which."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
