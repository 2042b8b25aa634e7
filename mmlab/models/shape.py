"""A model's sizes and weights: from its own files, or else from the table of well-known models."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from mmlab.core import facts
from mmlab.core.errors import NotCovered
from mmlab.core.messages import fixed, say
from mmlab.models import weights
from mmlab.models.model import Model, text_config_of
from mmlab.models.names import built_in_model_named
from mmlab.models.weights import Weights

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


BUILT_IN_FILE = facts.FOLDER / "shapes.json"  # scripts/record_shapes.py counts its weights
_QUANTISED_NAMES = {
    4: r"awq|gptq|int4|4-?bit|w4|fp4|nf4|q4|bnb|bitsandbytes|autoround",
    8: r"fp8|int8|8-?bit|w8|q8",
}
_counted_from_files: dict[tuple[str, str], "Shape | str"] = {}  # a str says why there is none


@dataclass(frozen=True)
class Shape:
    config: dict[str, Any]  # including the sizes that config.json leaves to transformers' defaults
    weights: Weights
    source: str  # where the weights were counted
    # The possible bits per weight of a quantised checkpoint whose headers are not available.
    bits: tuple[int, ...] = ()
    doubt: str = ""  # why the real weights may differ

    @property
    def text(self) -> dict[str, Any]:
        return text_config_of(self.config)

    @property
    def vision(self) -> dict[str, Any]:
        return self.config.get("vision_config") or {}

    @property
    def encoder_heads(self) -> int:
        """The vision encoder's attention heads, or 0 if the config does not say."""
        return size(self.vision, "num_attention_heads", size(self.vision, "num_heads", 0))

    @property
    def has_experts(self) -> bool:
        keys = ("num_experts", "num_local_experts", "n_routed_experts")
        return "experts" in self.weights.floats or any(size(self.text, key, 0) > 1 for key in keys)


def built_in() -> dict[str, Any]:
    """Return the well-known models' configs and weights, by hub id."""
    table: dict[str, Any] = facts.read_facts(BUILT_IN_FILE.name)
    return table


def _sizes_agree(config: dict[str, Any], known: dict[str, Any]) -> bool:
    keys = (key for key, value in known.items() if type(value) is int and key in config)
    return all(config[key] == known[key] for key in keys)


def _built_in_model_like(config: dict[str, Any]) -> str | None:
    """Return the built-in model with the same sizes, such as the one that was fine-tuned."""
    text = text_config_of(config)
    if "hidden_size" not in text or "num_hidden_layers" not in text:
        return None
    for name, entry in built_in().items():
        known = entry["config"]
        if (
            known["model_type"] == config.get("model_type")
            and _sizes_agree(config, known)
            and _sizes_agree(text, text_config_of(known))
            and _sizes_agree(config.get("vision_config") or {}, known.get("vision_config", {}))
        ):
            return name
    return None


def _merge_configs(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge two configs. Either may have the language model's sizes at its top level."""
    merged = base | overrides
    if "text_config" in base:
        merged["text_config"] = text_config_of(base) | text_config_of(overrides)
    if "vision_config" in base:
        merged["vision_config"] = base["vision_config"] | (overrides.get("vision_config") or {})
    return merged


def bits_in(name: str) -> tuple[int, ...]:
    """Return the possible bits per weight, if a model's or a method's name implies quantization."""
    name = name.lower()
    if "unquantized" in name:
        return ()
    # "GPTQ-Int8" matches both, and means 8.
    named = [bits for bits, words in _QUANTISED_NAMES.items() if re.search(words, name)]
    if named:
        return (named[-1],)
    return (4, 8) if re.search(r"quant|gguf|qat", name) else ()


def _stored_bits(config: dict[str, Any]) -> tuple[int, ...]:
    """Return the possible bits per weight, if the config says that the model is quantised."""
    settings = config.get("quantization_config")
    if not isinstance(settings, dict):
        return ()
    text = json.dumps(settings)
    # compressed-tensors also lists the bits of the activations, before those of the weights.
    if isinstance(groups := settings.get("config_groups"), dict):
        schemes = [group for group in groups.values() if isinstance(group, dict)]
        text = json.dumps([scheme.get("weights") for scheme in schemes])
    if match := re.search(r'"(?:(?:num_)?bits": |load_in_)([48])(?:\b|bit": true)', text):
        return (int(match[1]),)
    return bits_in(f"{settings.get('quant_algo')} {settings.get('quant_method')}") or (4, 8)


def _from_name(model: Model) -> Shape:
    if not (known := built_in_model_named(model.known_as)):
        if model.uncounted and not model.config:
            raise NotCovered(model.uncounted)
        raise NotCovered(say("models.size-unknown", model=model.name[:80]))
    entry, bits = built_in()[known.name], bits_in(model.name) or bits_in(model.known_as)
    is_certain = model.name == model.known_as and (known.is_whole or bits)
    doubt = "" if is_certain else say("models.assumed-by-name", model=fixed(known.name))
    source = say("models.from-built-in-sizes", model=fixed(known.name))
    config = _merge_configs(model.config, entry["config"])
    return Shape(config, Weights(entry["floats"]), source, bits, doubt)


def _from_files(model: Model, folder: Path) -> Shape:
    name, config = _built_in_model_like(model.config), model.config
    if name:
        config = _merge_configs(built_in()[name]["config"], config)
    elif model.text_defaults:
        config = config | {"text_config": model.full_text_config}
    bits, tensors = _stored_bits(config), weights.folder_tensors(folder)
    if not tensors and (bits or not name) and not os.path.isdir(model.name):
        tensors = weights.hub_tensors(model.name)
    if tensors:
        is_tied = text_config_of(config).get("tie_word_embeddings") is True
        return Shape(config, weights.add_up(tensors, is_tied), say("models.from-headers"))
    if name:
        counted = Weights(built_in()[name]["floats"])
    else:
        counted = weights.add_up(weights.config_tensors(model.config))
    return Shape(config, counted, say("models.from-config"), bits)


def shape_of(model: Model) -> Shape:
    """Return the model's sizes and weights, or raise NotCovered with the reason."""
    if not model.folder or not size(model.full_text_config, "hidden_size", 0):
        return _from_name(model)
    key = (model.name, model.signature)
    if key not in _counted_from_files:
        try:
            _counted_from_files[key] = _from_files(model, model.folder)
        except NotCovered as reason:
            _counted_from_files[key] = reason.args[0]
    if isinstance(shape := _counted_from_files[key], str):
        raise NotCovered(shape)
    return shape
