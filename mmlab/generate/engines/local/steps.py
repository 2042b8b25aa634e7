"""The model's forward passes: the prefill, and two kinds of eager decode step.

`GeneralSteps` works for any model. `SharedSteps` stores the prompt's keys and values once for all
rows, in a preallocated cache. It runs the model's own layers, with our cache and our attention.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor

# Language models with plain attention, for which the tests compare our tokens with `generate`'s.
_SHARED_CACHE_MODELS = (
    *("gemma3_text", "gemma4_text", "llama", "llama4_text", "mistral"),
    *("qwen2", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3", "qwen3_vl_text"),
)
_NO_WINDOW = 2**30


class Steps(Protocol):
    def forward(self, tokens: Tensor) -> Tensor:
        """Return the logits that follow each row's token."""

    def keep(self, rows: Sequence[int]) -> None:
        """Continue with these rows only."""


@cache
def _forward_parameters(model_class: Any) -> frozenset[str]:
    return frozenset(inspect.signature(model_class.forward).parameters)


def _run_model(model: Any, past: Any = None, **inputs: Any) -> tuple[Tensor, Any]:
    """Return the last position's logits, and the cache."""
    parameters = _forward_parameters(model.__class__)
    # State-space models have their own names for the cache.
    cache_names = (name for name in ("cache", "cache_params") if name in parameters)
    cache_name = next(cache_names, "past_key_values")
    if "logits_to_keep" in parameters:
        inputs["logits_to_keep"] = 1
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


@dataclass
class Prefill:
    """The model's state after the prompt."""

    logits: Tensor
    cache: Any
    length: int
    shift: int  # a token's position minus its index
    mask: Tensor | None  # set for several prompts, which are padded on the left

    def cached_layers(self) -> dict[int, Any]:
        """Return the layers that have keys. Some of Gemma 4's reuse those of an earlier layer."""
        layers = enumerate(getattr(self.cache, "layers", ()))
        return {index: layer for index, layer in layers if getattr(layer, "keys", None) is not None}

    def bytes_per_token(self) -> int:
        layers = self.cached_layers().values()
        return sum(2 * layer.keys[0, :, 0].nbytes for layer in layers if layer.keys.dim() == 4)


def _positions(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


@torch.inference_mode()  # type: ignore[untyped-decorator]
def run_prefill(model: Any, inputs: Mapping[str, Any]) -> Prefill:
    reset_mrope(model)
    prompts, length = inputs["input_ids"].shape
    mask = inputs["attention_mask"] if prompts > 1 else None
    positions = {} if mask is None else {"position_ids": _positions(mask)}
    logits, past = _run_model(model, **inputs, **positions)
    shifts = (module.rope_deltas for module in mrope_modules(model))
    shift = next((int(shift) for shift in shifts if shift is not None), 0)
    return Prefill(logits, past, length, shift, mask)


class GeneralSteps:
    """Decodes with transformers' own cache, which grows each step and copies the prompt per row."""

    def __init__(self, model: Any, prefill: Prefill, prompt_of_row: Sequence[int]) -> None:
        self._model, self._cache, self._mask = model, prefill.cache, prefill.mask
        self.keep(prompt_of_row)

    def keep(self, rows: Sequence[int]) -> None:
        index = torch.tensor(rows, device=self._model.device)
        self._cache.reorder_cache(index)
        if self._mask is not None:
            self._mask = self._mask[index]

    def forward(self, tokens: Tensor) -> Tensor:
        padding = {}
        if self._mask is not None:
            self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
            padding = {"attention_mask": self._mask, "position_ids": _positions(self._mask)[:, -1:]}
        logits, self._cache = _run_model(self._model, self._cache, input_ids=tokens, **padding)
        return logits


def can_share_cache(model: Any) -> bool:
    config = model.config.get_text_config()
    has_softcapping = getattr(config, "attn_logit_softcapping", None)
    return config.model_type in _SHARED_CACHE_MODELS and not has_softcapping


@dataclass
class LayerCache:
    """One layer's keys and values, which are index 0 and 1 of each tensor."""

    prompt: Tensor  # [2, heads, capacity, head_dim], aligned to the end
    answer: Tensor  # [2, rows, heads, capacity, head_dim]
    window: int
    chunked: bool  # the window is a fixed chunk, and does not slide with the token


SharedCache = dict[int, LayerCache]
Attend = Callable[[LayerCache, Tensor, Tensor, Tensor, float], Tensor]


def allocate_cache(
    model: Any, prefill: Prefill, rows: int, prompt_tokens: int, answer_tokens: int
) -> SharedCache:
    layer_types = getattr(model.config.get_text_config(), "layer_types", None)
    layers = {}
    for index, source in prefill.cached_layers().items():
        _, heads, _, head_dim = source.keys.shape
        window = getattr(source, "sliding_window", None) or _NO_WINDOW
        layers[index] = LayerCache(
            source.keys.new_empty(2, heads, min(prompt_tokens, window), head_dim),
            source.keys.new_empty(2, rows, heads, answer_tokens, head_dim),
            window,
            layer_types is not None and layer_types[index] == "chunked_attention",
        )
    return layers


def copy_prompt(prefill: Prefill, layers: SharedCache) -> None:
    for index, source in prefill.cached_layers().items():
        length = source.keys.shape[2]
        layers[index].prompt[0, :, -length:] = source.keys[0]
        layers[index].prompt[1, :, -length:] = source.values[0]


class _CacheAdapter(transformers.Cache):  # type: ignore[misc]
    """Stands in for the model's cache, and notes which layer made which keys."""

    def __init__(self, layers: SharedCache, attend: Attend, length: Tensor) -> None:
        super().__init__(layers=[])
        self._shared, self._attend, self._length = layers, attend, length
        self._layer_of_keys: dict[Tensor, LayerCache] = {}

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        self._layer_of_keys[keys] = self._shared[layer_idx]
        return keys, values

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return self._length

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        return self._attend(self._layer_of_keys[keys], query, keys, values, scale)


_CURRENT_CACHE: ContextVar[_CacheAdapter] = ContextVar("cache")


def _attention(module: Any, query: Any, keys: Any, values: Any, *_: Any, **options: Any) -> Any:
    return _CURRENT_CACHE.get().attend(query, keys, values, options["scaling"]), None


transformers.AttentionInterface.register("mmlab", _attention)


def run_shared_step(
    model: Any, layers: SharedCache, attend: Attend, tokens: Tensor, length: Tensor, shift: Any
) -> Tensor:
    """Return the logits that follow `tokens`, which have `length` tokens before them."""
    config, adapter = model.config.get_text_config(), _CacheAdapter(layers, attend, length)
    original, config._attn_implementation = config._attn_implementation, "mmlab"
    context = _CURRENT_CACHE.set(adapter)
    try:
        positions = (length + shift).expand(len(tokens), 1)
        inputs = {"input_ids": tokens, "position_ids": positions, "cache_position": length[None]}
        return _run_model(model, adapter, **inputs)[0]
    finally:
        config._attn_implementation = original
        _CURRENT_CACHE.reset(context)


def _times_prompt(per_row: Tensor, prompt: Tensor) -> Tensor:
    """Multiply all rows by the one copy of the prompt, in a single product per head."""
    product = per_row.transpose(0, 1).flatten(1, 2) @ prompt
    return product.unflatten(1, (len(per_row), per_row.shape[2])).transpose(0, 1)


class SharedSteps:
    """Decodes eagerly with the shared cache."""

    def __init__(self, model: Any, prefill: Prefill, rows: int, max_tokens: int) -> None:
        self._model, self._prompt_length, self._shift = model, prefill.length, prefill.shift
        self._generated = 0
        self._layers = allocate_cache(model, prefill, rows, prefill.length, max_tokens)
        copy_prompt(prefill, self._layers)

    def keep(self, rows: Sequence[int]) -> None:
        index = torch.tensor(rows)
        for layer in self._layers.values():
            filled = layer.answer[..., : self._generated, :]
            filled[:, : len(rows)] = filled[:, index]
            layer.answer = layer.answer[:, : len(rows)]

    def _attend(self, layer: LayerCache, query: Any, keys: Any, values: Any, scale: float) -> Any:
        rows, heads, _, head_dim = keys.shape
        position = self._prompt_length + self._generated
        first = position - position % layer.window if layer.chunked else position - layer.window + 1
        visible = min(max(self._prompt_length - first, 0), self._prompt_length)  # prompt tokens
        layer.answer[0, :, :, self._generated] = keys[:, :, 0]
        layer.answer[1, :, :, self._generated] = values[:, :, 0]
        prompt = layer.prompt[:, :, layer.prompt.shape[2] - visible :]
        answer = layer.answer[..., max(first - self._prompt_length, 0) : self._generated + 1, :]

        query = query.reshape(rows, heads, -1, head_dim) * scale
        scores = torch.cat([_times_prompt(query, prompt[0].mT), query @ answer[0].mT], 3)
        weights = scores.softmax(3, dtype=torch.float32).to(values.dtype)
        from_answer = weights[..., visible:] @ answer[1]
        from_prompt = _times_prompt(weights[..., :visible], prompt[1])
        return (from_answer + from_prompt).reshape(rows, 1, -1, head_dim)

    def forward(self, tokens: Tensor) -> Tensor:
        model, layers = self._model, self._layers
        length = torch.tensor(self._prompt_length + self._generated, device=tokens.device)
        logits = run_shared_step(model, layers, self._attend, tokens, length, self._shift)
        self._generated += 1
        return logits
