"""Runs prompts through the model: one at a time, or short texts together."""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

_MAX_STACKED_LENGTH = 512  # a longer prompt keeps the hardware busy by itself
_MIN_SAVED_TOKENS = 128  # worth a pass of their own, for a start that several prompts share


@cache
def forward_parameters(model_class: Any) -> frozenset[str]:
    return frozenset(inspect.signature(model_class.forward).parameters)


def run_model(model: Any, past: Any = None, **inputs: Any) -> tuple[Tensor, Any]:
    """Return the last position's logits, and the cache."""
    # An adapter's wrapper passes all arguments on to the model inside it.
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    parameters = forward_parameters(inner.__class__)
    # State-space models have their own names for the cache.
    cache_names = (name for name in ("cache", "cache_params") if name in parameters)
    cache_name = next(cache_names, "past_key_values")
    if "logits_to_keep" in parameters:
        inputs.setdefault("logits_to_keep", 1)
    else:
        inputs.pop("logits_to_keep", None)
    if "cache_position" not in parameters:  # only transformers 4 takes it
        inputs.pop("cache_position", None)
    output = model(**inputs, **{cache_name: past}, use_cache=True)
    return output.logits[:, -1], output[cache_name]


def mrope_modules(model: Any) -> list[Any]:
    """Return the modules that remember how far images shifted the positions, as Qwen's do."""
    return [module for module in (model, *model.children()) if "rope_deltas" in vars(module)]


def reset_mrope(model: Any) -> None:
    for module in mrope_modules(model):
        module.rope_deltas = None


@dataclass(frozen=True, eq=False)
class Context:
    """A prefilled prompt, which is the same object for all the rows that continue it."""

    length: int
    shift: int = 0  # a later token's position minus its index


@dataclass
class Prefill:
    """The model's state after a prompt."""

    context: Context
    logits: Tensor  # [1, vocabulary]
    cache: Any
    index: int = 0  # in a cache that holds several prompts, which are padded on the right
    padding: int = 0

    def cached_layers(self) -> dict[int, Any]:
        """Return the layers that have keys. Some of Gemma 4's reuse those of an earlier layer."""
        layers = enumerate(getattr(self.cache, "layers", ()))
        return {index: layer for index, layer in layers if getattr(layer, "keys", None) is not None}

    def own_part(self, cached: Tensor) -> Tensor:
        """Return this prompt's part of a layer's keys or values, as [heads, tokens, head_dim]."""
        return cached[self.index, :, : cached.shape[2] - self.padding]


def run_prefill(model: Any, inputs: Mapping[str, Any]) -> Prefill:
    reset_mrope(model)
    logits, past = run_model(model, **inputs)
    shifts = (module.rope_deltas for module in mrope_modules(model))
    shift = next((int(shift) for shift in shifts if shift is not None), 0)
    return Prefill(Context(inputs["input_ids"].shape[1], shift), logits, past)


def is_short_text(model: Any, inputs: Mapping[str, Any]) -> bool:
    """Return whether `run_stacked` can take a prompt. Padding must push no key out of a window."""
    config = model.config.get_text_config()
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    limit = min(_MAX_STACKED_LENGTH, *(window or math.inf for window in windows))
    return inputs.keys() <= {"input_ids", "attention_mask"} and inputs["input_ids"].numel() < limit


def run_stacked(model: Any, prompts: Sequence[Tensor]) -> list[Prefill]:
    """Prefill the ids of several texts together, and the start that they share only once.

    They are padded on the right, where causal attention ignores the padding without a mask.
    """
    reset_mrope(model)
    lengths = [len(ids) for ids in prompts]
    padded = torch.stack(
        [torch.cat([ids, ids[:1].expand(max(lengths) - len(ids))]) for ids in prompts]
    )
    positions = torch.arange(max(lengths), device=padded.device).expand_as(padded)
    is_shared = (padded == padded[0]).all(0)[: min(lengths) - 1]
    shared, past = int(is_shared.cumprod(0).sum()), None
    if shared * (len(prompts) - 1) < _MIN_SAVED_TOKENS:
        shared = 0
    else:
        start = {"input_ids": padded[:1, :shared], "position_ids": positions[:1, :shared]}
        _, past = run_model(model, **start)
        past.reorder_cache(padded.new_zeros(len(prompts)))

    def only_last_tokens(_: Any, arguments: tuple[Tensor]) -> Tensor:
        last = [length - shared - 1 for length in lengths]
        return arguments[0][list(range(len(last))), last].unsqueeze(1)

    rest = {"input_ids": padded[:, shared:], "position_ids": positions[:, shared:]}
    with model.get_output_embeddings().register_forward_pre_hook(only_last_tokens):
        logits, past = run_model(model, past, **rest, logits_to_keep=0)
    return [
        Prefill(Context(length), logits[index : index + 1], past, index, max(lengths) - length)
        for index, length in enumerate(lengths)
    ]
