"""The eager decode steps, for a batch that rows join and leave at any time.

`SharedSteps` stores a prompt's keys and values once for all its rows. `GeneralSteps` is for the
architectures that it does not know.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor

from mmlab.generate.engines.local.attention import EagerAttention, run_step
from mmlab.generate.engines.local.cache import SharedCache
from mmlab.generate.engines.local.prefill import (
    Context,
    Prefill,
    forward_parameters,
    mrope_modules,
    run_model,
)
from mmlab.generate.engines.local.rows import Row

# Language models with plain attention, for which the tests compare our tokens with `generate`'s.
_SHARED_CACHE_MODELS = (
    *("gemma3_text", "gemma4_text", "llama", "llama4_text", "mistral"),
    *("qwen2", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3", "qwen3_vl_text"),
)
_JOINABLE_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionLayer")


class Steps(Protocol):
    mixes_prompts: bool  # if not, rows can be added only to an empty batch

    def bytes_needed(self, contexts: Mapping[Row, Context]) -> int:
        """Return the size that the cache reaches if these rows all run to their max_tokens."""

    def add(self, prefill: Prefill, rows: Sequence[Row]) -> None: ...

    def remove(self, rows: Sequence[Row]) -> None: ...

    def forward(self, rows: Sequence[Row]) -> Tensor:
        """Return the logits that follow each row's last token. `rows` are all, in any order."""


def _rope_depends_on_batch(config: Any) -> bool:
    """Return whether RoPE's frequencies switch with the longest sequence, as in LongRoPE."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    return "longrope" in (rope.get("rope_type"), rope.get("type"))


def can_share_cache(model: Any) -> bool:
    config = model.config.get_text_config()
    is_special = getattr(config, "attn_logit_softcapping", None) or _rope_depends_on_batch(config)
    return config.model_type in _SHARED_CACHE_MODELS and not is_special


class SharedSteps:
    """Decodes eagerly with the shared cache."""

    mixes_prompts = True

    def __init__(self, model: Any, prefill: Prefill, max_bytes: int) -> None:
        self.model, self.cache = model, SharedCache(model, prefill, max_bytes)

    def bytes_needed(self, contexts: Mapping[Row, Context]) -> int:
        return self.cache.bytes_for(self.cache.capacity_for(contexts))

    def add(self, prefill: Prefill, rows: Sequence[Row]) -> None:
        self.cache.add(prefill, rows)

    def remove(self, rows: Sequence[Row]) -> None:
        self.cache.remove(rows)

    def forward(self, rows: Sequence[Row]) -> Tensor:
        self.cache.make_room()
        places = self.cache.places(rows)
        table = torch.tensor([[row.tokens[-1] for row in rows], *places], device=self.model.device)
        return run_step(self.model, self.cache.layers, EagerAttention(places), table)


def _can_join_caches(model: Any, cache: Any) -> bool:
    """Return whether the model's caches can be padded and joined, and its positions given."""
    config = model.config.get_text_config()
    # Other multimodal models number their tokens in their own way, or attend across to the image.
    has_known_positions = config is model.config or mrope_modules(model)
    return bool(
        has_known_positions
        and "position_ids" in forward_parameters(model.__class__)
        and not _rope_depends_on_batch(config)
        and type(cache) is transformers.DynamicCache
        and all(type(layer).__name__ in _JOINABLE_LAYERS for layer in cache.layers)
    )


def _set_length(cache: Any, length: int) -> None:
    """Pad or cut the cache on the left, so that it stands for `length` tokens."""
    for layer in cache.layers:
        if getattr(layer, "keys", None) is None:
            continue
        kept = length
        if layer.is_sliding:
            kept, layer.cumulative_length = min(length, layer.sliding_window - 1), length
        if padding := kept - layer.keys.shape[2]:
            layer.keys = torch.nn.functional.pad(layer.keys, (0, 0, padding, 0))
            layer.values = torch.nn.functional.pad(layer.values, (0, 0, padding, 0))


def _append_rows(cache: Any, other: Any) -> None:
    def joined(first: Any, second: Any) -> Any:
        if isinstance(first, dict):  # a linear attention layer may have several states
            return {key: joined(first[key], second[key]) for key in first}
        return None if first is None else torch.cat([first, second])

    for layer, added in zip(cache.layers, other.layers, strict=True):
        for name in vars(layer).keys() & {"keys", "values", "conv_states", "recurrent_states"}:
            setattr(layer, name, joined(getattr(layer, name), getattr(added, name)))


class GeneralSteps:
    """Decodes with transformers' own cache, which has a copy of the prompt for each row."""

    def __init__(self, model: Any, prefill: Prefill) -> None:
        self._model = model
        self._cache: Any = None
        self._contexts: dict[Row, Context] = {}  # in the cache's order
        self.mixes_prompts = _can_join_caches(model, prefill.cache)
        keys = [layer.keys for layer in prefill.cached_layers().values() if layer.keys.dim() == 4]
        self._bytes_per_token = sum(2 * layer_keys[0, :, 0].nbytes for layer_keys in keys)

    def bytes_needed(self, contexts: Mapping[Row, Context]) -> int:
        longest = max(len(row.prompt) + row.max_length for row in contexts)
        return int(2 * len(contexts) * longest * self._bytes_per_token)  # it grows by copying

    def _longest(self) -> int:
        return max(row.position for row in self._contexts)

    def add(self, prefill: Prefill, rows: Sequence[Row]) -> None:
        added = copy.deepcopy(prefill.cache)  # more rows of this prompt may follow
        added.reorder_cache(torch.zeros(len(rows), dtype=torch.int64, device=self._model.device))
        self._contexts |= dict.fromkeys(rows, prefill.context)
        if self._cache is None:
            self._cache = added
            return
        for cache in (self._cache, added):
            _set_length(cache, self._longest())
        _append_rows(self._cache, added)

    def _keep(self, rows: Sequence[Row]) -> None:
        indices = {row: index for index, row in enumerate(self._contexts)}
        order = torch.tensor([indices[row] for row in rows], device=self._model.device)
        self._cache.reorder_cache(order)
        self._contexts = {row: self._contexts[row] for row in rows}

    def remove(self, rows: Sequence[Row]) -> None:
        if remaining := [row for row in self._contexts if row not in rows]:
            self._keep(remaining)
        else:
            self._cache, self._contexts = None, {}

    def forward(self, rows: Sequence[Row]) -> Tensor:
        if list(rows) != list(self._contexts):
            self._keep(rows)
        columns = [(row.tokens[-1], row.position, self._contexts[row].shift) for row in rows]
        tokens, positions, shifts = torch.tensor(columns, device=self._model.device).split(1, 1)
        inputs = {"input_ids": tokens}
        if self.mixes_prompts:
            _set_length(self._cache, self._longest())
            distances = torch.arange(self._longest(), -1, -1, device=tokens.device)
            inputs["attention_mask"] = (distances <= positions).long()
            inputs["position_ids"] = positions + shifts
        logits, self._cache = run_model(self._model, self._cache, **inputs)
        return logits
