"""What each layer of a language model caches for a request, read from its config."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from mmlab.core.errors import NotCovered
from mmlab.core.messages import fixed, say

_SYNONYMS = {
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "num_layers"),
    "num_attention_heads": ("n_head",),
    "num_key_value_heads": ("num_kv_heads", "multi_query_group_num"),
}
# Models in which every nth layer is global, if the config lists no layer_types.
_GLOBAL_EVERY = {"gemma3_text": 6, "gemma2": 2, "cohere2": 4}
_MAX_LAYERS = 1024
Kind = Literal["full", "window", "chunk", "state", "shared"]
_KINDS: dict[str, Kind] = {
    "full_attention": "full",
    "sliding_attention": "window",
    "chunked_attention": "chunk",
    "linear_attention": "state",
}


class Layer(NamedTuple):
    kind: Kind  # a "shared" layer reads an earlier layer's cache, and has none of its own
    heads: int = 0  # KV heads, which tensor parallelism splits between GPUs
    width: int = 0  # the numbers that a head caches per token: a key and a value
    reach: int = 0  # the tokens in a window or a chunk


def size(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    """Return a size from a config, given transformers' usual name for it."""
    for name in (key, *_SYNONYMS.get(key, ())):
        if type(value := config.get(name)) is int and 0 < value < 2**31:
            return value
    if default is None:
        raise NotCovered(say("models.config-lacks-key", name=fixed(key)))
    return default


def _layer_types(text: Mapping[str, Any], count: int) -> list[str]:
    """Return the config's layer_types, or the list that its other keys imply."""
    if isinstance(listed := text.get("layer_types"), list) and len(listed) == count:
        return list(map(str, listed))
    model_type = str(text.get("model_type"))
    if any(key.startswith(("mamba_d", "ssm_", "hybrid_override")) for key in text):
        raise NotCovered(say("models.mamba-layers"))
    local, period = "full_attention", count + 1
    uses_window = text.get("use_sliding_window", "qwen" not in model_type)
    if "full_attention_interval" in text:
        local, period = "linear_attention", size(text, "full_attention_interval")
    elif size(text, "attention_chunk_size", 0):
        local, period = "chunked_attention", size(text, "no_rope_layer_interval", 4)
    elif size(text, "sliding_window", 0) and uses_window:
        local = "sliding_attention"
        period = size(text, "sliding_window_pattern", _GLOBAL_EVERY.get(model_type, period))
    return [local if number % period else "full_attention" for number in range(1, count + 1)]


def _layer(text: Mapping[str, Any], layer_type: str) -> Layer:
    kind = _KINDS.get(layer_type)
    if kind is None or (kind == "state" and "linear_num_value_heads" not in text):
        raise NotCovered(say("models.unknown-layers", layer_type=layer_type[:80]))
    if kind == "state":
        return Layer(kind)
    if rank := size(text, "kv_lora_rank", 0):  # latent attention keeps one vector for all heads
        return Layer(kind, 1, rank + size(text, "qk_rope_head_dim"))
    query_heads = size(text, "num_attention_heads")
    heads = 1 if text.get("multi_query") is True else size(text, "num_key_value_heads", query_heads)
    head_dim = size(text, "head_dim", size(text, "hidden_size") // query_heads)
    reach_key = {"window": "sliding_window", "chunk": "attention_chunk_size"}.get(kind, "")
    if reach := size(text, reach_key, 0):
        return Layer(kind, heads, 2 * head_dim, reach)
    if text.get("attention_k_eq_v"):
        heads = size(text, "num_global_key_value_heads", heads)
    return Layer("full", heads, 2 * size(text, "global_head_dim", head_dim))


def layers_of(text: Mapping[str, Any]) -> tuple[Layer, ...]:
    """Return the layers that a language model's config describes, or raise NotCovered."""
    count = size(text, "num_hidden_layers")
    if count > _MAX_LAYERS or text.get("is_encoder_decoder") or text.get("cross_attention_layers"):
        raise NotCovered(say("models.not-a-plain-decoder", limit=_MAX_LAYERS))
    types, shared = _layer_types(text, count), size(text, "num_kv_shared_layers", 0)
    layers = {layer_type: _layer(text, layer_type) for layer_type in set(types)}
    with_cache = [layers[layer_type] for layer_type in types[: count - shared]]
    return (*with_cache, *[Layer("shared")] * shared)


def state_bytes(text: Mapping[str, Any], dtype_bytes: int) -> int:
    """Return the bytes that a linear attention layer keeps for a request of any length."""
    if "linear_num_value_heads" not in text:
        return 0
    key, value = size(text, "linear_key_head_dim"), size(text, "linear_value_head_dim")
    values = size(text, "linear_num_value_heads") * value
    channels = 2 * size(text, "linear_num_key_heads") * key + values
    conv_state = channels * (size(text, "linear_conv_kernel_dim") - 1) * dtype_bytes
    ssm_dtype_bytes = 4 if text.get("mamba_ssm_dtype") == "float32" else dtype_bytes
    return conv_state + values * key * ssm_dtype_bytes
