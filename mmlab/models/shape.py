"""A model's sizes and weights: from its own files, or else from the table of well-known models."""

import json
import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from mmlab.core import facts
from mmlab.core.errors import NotCovered
from mmlab.core.messages import fixed, say
from mmlab.models import weights
from mmlab.models.layers import size
from mmlab.models.model import Model, text_config_of
from mmlab.models.weights import Weights

BUILT_IN_FILE = facts.FOLDER / "shapes.json"  # written by scripts/record_shapes.py
# Other names of the same sizes, for a name in lower case with hyphens between its words.
_SAME_SIZES = (
    (r"medgemma-(?:1-5-)?(?=\d+b(?!-text))", "gemma-3-"),
    (r"qwen-?3-[6-9](?=-)", "qwen3-5"),
    (r"smolvlm2", "smolvlm"),
    (r"small-3-2", "small-3-1"),
    (r"-(?:it|pt|instruct|thinking|base|video|2\d[01]\d|17b-\d+e)(?=-|$)", ""),
)
_QUANTISED_NAMES = {
    4: r"awq|gptq|int4|4-?bit|w4|fp4|nf4|q4|bnb|bitsandbytes|autoround",
    8: r"fp8|int8|8-?bit|w8|q8",
}
_SIZE_KEYS = ("hidden_size", "num_hidden_layers")
_KNOWN: dict[str, "Shape | str"] = {}


@dataclass(frozen=True)
class Shape:
    config: dict[str, Any]  # with the sizes that config.json leaves to transformers' defaults
    weights: Weights
    source: str  # where the weights were counted
    # For a quantised checkpoint whose headers are out of reach: the bits that a weight may have.
    bits: tuple[int, ...] = ()
    doubt: str = ""  # why the real weights may be others

    @property
    def text(self) -> dict[str, Any]:
        return text_config_of(self.config)

    @property
    def vision(self) -> dict[str, Any]:
        return self.config.get("vision_config") or {}


@cache
def built_in() -> dict[str, Any]:
    return json.loads(BUILT_IN_FILE.read_text())  # type: ignore[no-any-return]


def _plain(name: str) -> str:
    """The words of a name that tell a model's sizes."""
    words = re.sub(r"[\W_]+", "-", name.lower())
    for pattern, same in _SAME_SIZES:
        words = re.sub(pattern, same, words)
    return words.strip("-")


def _by_name(name: str) -> tuple[str, bool] | None:
    """The built-in model that a hub id or a path names, and whether it says no more than that."""
    steps = [_plain(step) for step in re.split(r"/|--", name) if step]
    for known in sorted(built_in(), key=len, reverse=True):
        pattern = "-?".join(re.findall(r"[a-z]+|\d+", _plain(known.split("/")[1])))
        for step in steps:
            if found := re.search(rf"(?<![a-z0-9]){pattern}(?![a-z0-9])", step):
                return known, found[0] == step
    return None


def _by_config(config: dict[str, Any]) -> str | None:
    """The built-in model with these sizes, such as the one that was fine-tuned."""

    def agree(own: dict[str, Any], known: dict[str, Any]) -> bool:
        sizes = (key for key, value in known.items() if type(value) is int and key in own)
        return all(own[key] == known[key] for key in sizes)

    for name, entry in built_in().items():
        known = entry["config"]
        if (
            known["model_type"] == config.get("model_type")
            and all(key in text_config_of(config) for key in _SIZE_KEYS)
            and agree(config, known)
            and agree(text_config_of(config), text_config_of(known))
            and agree(config.get("vision_config") or {}, known.get("vision_config", {}))
        ):
            return name
    return None


def merged(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """One config over another. The text's sizes may stand at the top of either."""
    whole = below | above
    if "text_config" in below:
        whole["text_config"] = text_config_of(below) | text_config_of(above)
    if "vision_config" in below:
        whole["vision_config"] = below["vision_config"] | (above.get("vision_config") or {})
    return whole


def bits_in(name: str) -> tuple[int, ...]:
    """The bits of a weight, where a model's or a method's name tells them."""
    if "unquantized" in name.lower():
        return ()
    # "GPTQ-Int8" names both, and means 8.
    named = [bits for bits, words in _QUANTISED_NAMES.items() if re.search(words, name.lower())]
    return tuple(named[-1:]) or ((4, 8) if re.search(r"(?i)quant|gguf|qat", name) else ())


def _stored_bits(config: dict[str, Any]) -> tuple[int, ...]:
    settings = config.get("quantization_config")
    if not isinstance(settings, dict):
        return ()
    if found := re.search(
        r'"(?:(?:num_)?bits": |load_in_)([48])(?:\b|bit": true)', _text(settings)
    ):
        return (int(found[1]),)
    return bits_in(f"{settings.get('quant_algo')} {settings.get('quant_method')}") or (4, 8)


def _text(settings: dict[str, Any]) -> str:
    """compressed-tensors gives the activations' bits before the weights'."""
    groups = settings.get("config_groups")
    if isinstance(groups, dict):
        return json.dumps([each.get("weights") for each in groups.values()])
    return json.dumps(settings)


def _from_name(model: Model) -> Shape:
    if not (found := _by_name(model.known_as)):
        if model.uncounted and not model.config:
            raise NotCovered(model.uncounted)
        raise NotCovered(say("models.size-unknown", model=model.name[:80]))
    name, is_whole_name = found
    entry, bits, doubt = built_in()[name], bits_in(model.name) or bits_in(model.known_as), ""
    if model.name != model.known_as or not (is_whole_name or bits):
        doubt = say("models.assumed-by-name", model=fixed(name))
    config = merged(model.config, entry["config"])
    return Shape(
        config,
        Weights(entry["floats"]),
        say("models.from-built-in-sizes", model=fixed(name)),
        bits,
        doubt,
    )


def _from_files(model: Model, folder: Path) -> Shape:
    name = _by_config(model.config)
    config = merged(built_in()[name]["config"], model.config) if name else model.config
    if not name and model.text_defaults:
        config = config | {"text_config": model.text_defaults | model.text_config}
    bits, tensors = _stored_bits(config), weights.folder_tensors(folder)
    if not tensors and (bits or not name) and not os.path.isdir(model.name):
        tensors = weights.hub_tensors(model.name)
    if tensors:
        is_tied = text_config_of(config).get("tie_word_embeddings") is True
        return Shape(config, weights.add_up(tensors, is_tied), say("models.from-headers"))
    counted = (
        Weights(built_in()[name]["floats"])
        if name
        else weights.add_up(weights.config_tensors(model.config))
    )
    return Shape(config, counted, say("models.from-config"), bits)


def shape_of(model: Model) -> Shape:
    """Raises NotCovered, with the reason, where the sizes cannot be had."""
    key = f"{model.name} {model.signature}"
    if key not in _KNOWN:
        has_sizes = size(model.text_defaults | model.text_config, "hidden_size", 0)
        try:
            if model.folder and has_sizes:
                _KNOWN[key] = _from_files(model, model.folder)
            else:
                _KNOWN[key] = _from_name(model)
        except NotCovered as reason:
            _KNOWN[key] = reason.args[0]
    if isinstance(known := _KNOWN[key], str):
        raise NotCovered(known)
    return known
