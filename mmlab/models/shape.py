"""A model's sizes and weights: from its own files, or else from the table of well-known models."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmlab.core import facts
from mmlab.core.errors import NotCovered
from mmlab.core.messages import fixed, say
from mmlab.models import weights
from mmlab.models.layers import size
from mmlab.models.model import Model, text_config_of
from mmlab.models.names import built_in_model_named
from mmlab.models.weights import Weights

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


def built_in() -> dict[str, Any]:
    """Return the well-known models' configs and weights, by hub id."""
    table: dict[str, Any] = facts.read_facts(BUILT_IN_FILE.name)
    return table


def _sizes_agree(own: dict[str, Any], known: dict[str, Any]) -> bool:
    keys = (key for key, value in known.items() if type(value) is int and key in own)
    return all(own[key] == known[key] for key in keys)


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
    return tuple(named[-1:]) or ((4, 8) if re.search(r"quant|gguf|qat", name) else ())


def _stored_bits(config: dict[str, Any]) -> tuple[int, ...]:
    """Return the possible bits per weight, if the config says that the model is quantised."""
    settings = config.get("quantization_config")
    if not isinstance(settings, dict):
        return ()
    text = json.dumps(settings)
    # compressed-tensors also lists the bits of the activations, before those of the weights.
    if isinstance(groups := settings.get("config_groups"), dict):
        text = json.dumps([group.get("weights") for group in groups.values()])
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
        config = config | {"text_config": model.text_defaults | model.text_config}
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
    if not model.folder or not size(model.text_defaults | model.text_config, "hidden_size", 0):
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
