"""One model: its family, its files and what its config says."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from mmlab.models import files
from mmlab.models.family import Family, Formula
from mmlab.models.names import LOCAL_MODEL, built_in_model_named

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_UNSCALED_ROPES = ("su", "longrope", "llama3")


def text_config_of(config: dict[str, Any]) -> dict[str, Any]:
    """Return the language model's part of a config."""
    nested = config.get("text_config") or config.get("llm_config")
    return nested if isinstance(nested, dict) else config


def stored_dtype(config: dict[str, Any]) -> str | None:
    """Return the dtype that a config, or its language model's part, names."""
    stored = config.get("torch_dtype") or config.get("dtype")
    return stored if isinstance(stored, str) else None


@dataclass(frozen=True)
class Model:
    name: str
    family: Family
    folder: Path | None  # where its own files are, if they are available
    config: dict[str, Any]  # its own, or the built-in one; empty if there is neither
    known_as: str  # the name that shows its family and size: its own, or else the served name
    takes_images: bool = True
    uncounted: str | None = None  # why its images cannot be counted
    text_defaults: dict[str, Any] = field(default_factory=dict)  # for keys that the config omits

    @property
    def text_config(self) -> dict[str, Any]:
        return text_config_of(self.config)

    @property
    def full_text_config(self) -> dict[str, Any]:
        return self.text_defaults | self.text_config

    @property
    def architecture(self) -> str:
        names = self.config.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else ""

    def takes(self, modality: str) -> bool | None:
        """Return whether vLLM accepts this modality for the model, or None if unknown."""
        if modality == "image":
            return self.takes_images
        if self.family == Family() and not self.takes_images:  # a text model
            return None if any(modality in key for key in self.config) else False
        return self.family.takes(modality, self.config)

    @cached_property
    def context_length(self) -> int | None:
        """The longest context that vLLM derives from the config."""
        text = self.full_text_config
        lengths = [text[key] for key in _LENGTH_KEYS if type(text.get(key)) is int]
        if not lengths:
            return None
        length: int = min(lengths)
        rope = text.get("rope_scaling") or text.get("rope_parameters")
        if not isinstance(rope, dict) or "gemma3" in str(self.config.get("model_type")):
            return length
        rope_type = rope.get("rope_type") or rope.get("type")
        if rope_type in _UNSCALED_ROPES or type(rope.get("factor")) not in (int, float):
            return length
        base = rope.get("original_max_position_embeddings") if rope_type == "yarn" else None
        return int(max(length, (base or length) * rope["factor"]))

    @property
    def public_name(self) -> str:
        """The hub id of a model that behaves like this one, or else LOCAL_MODEL.

        "team/model" may be a folder on the server, so a name counts as a hub id only if it is
        built in, or if its files came from the hub.
        """
        if isinstance(self.family, Formula):
            known = built_in_model_named(self.known_as)
            is_same_family = known and re.search(self.family.name_pattern, known.name, re.I)
            return known.name if known and is_same_family else self.family.public_name()
        is_from_hub = self.folder is not None and self.folder != Path(self.name)
        return self.name if is_from_hub or not self.name else LOCAL_MODEL

    @cached_property
    def signature(self) -> str:
        """A cache key that changes when the model's files do."""
        return files.signature(self.folder) if self.folder else self.known_as
