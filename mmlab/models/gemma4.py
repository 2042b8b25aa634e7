"""Gemma 4: any shape is scaled to at most `max_soft_tokens` cells of 48 px."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from packaging.version import Version

from mmlab.core.errors import MmlabError
from mmlab.core.messages import say
from mmlab.core.releases import Release
from mmlab.core.trace import LOCAL_AND_GLOBAL, LayerKind
from mmlab.models.family import CostGrid, Files, Formula, Ints, Item, TokenCounter, uniform_costs

_SOFT_TOKENS = (70, 140, 280, 560, 1120)
_CELL = 48  # patches of 16 px, pooled 3 × 3
_VIDEO_TOKENS = 32 * (70 + 8)  # frames × (embeddings, markers and a timestamp)


@dataclass(frozen=True)
class Gemma4(Formula):
    """Defaults are from transformers' Gemma4ImageProcessor."""

    max_soft_tokens: int = 280
    attends_both_ways: bool = field(default=True, repr=False)
    caps_slivers: bool = field(default=True, repr=False)  # limits the side of a very thin image

    key = "gemma4"
    unit = "cell"
    knobs = ("max_soft_tokens",)
    adds_bos = False

    def __post_init__(self) -> None:
        if self.max_soft_tokens not in _SOFT_TOKENS:
            raise MmlabError(
                f"max_soft_tokens must be one of {_SOFT_TOKENS}, not {self.max_soft_tokens}."
            )

    def for_model(self, name: str, files: Files, count_tokens: TokenCounter | None) -> Self:
        text_config = files["config.json"].get("text_config") or {}
        both_ways = text_config.get("use_bidirectional_attention") == "vision"
        return replace(super().for_model(name, files, count_tokens), attends_both_ways=both_ways)

    def for_versions(self, release: Release, transformers: Version) -> Self:
        return replace(self, caps_slivers=release.gemma4_caps_slivers)

    def takes(self, modality: str, config: Mapping[str, Any]) -> bool | None:
        if modality == "video":
            return True
        # The built-in config does not say which sizes take audio.
        return bool(config["audio_config"]) if "audio_config" in config else None

    def bidirectional(self, release: Release) -> bool:
        return self.attends_both_ways and release.gemma4_is_bidirectional

    def layer_kinds(self, text_config: Mapping[str, Any]) -> tuple[LayerKind, ...]:
        window = 1024 if self.attends_both_ways else 512
        usual = {"sliding_window": window, "layer_types": LOCAL_AND_GLOBAL}
        # Unlike Gemma 3's, its global layers stay causal inside an image.
        return tuple(
            replace(layer, images_both_ways=self.attends_both_ways and layer.is_local)
            for layer in super().layer_kinds({**usual, **text_config})
        )

    def costs(self, width: Ints, height: Ints) -> CostGrid:
        max_cells = self.max_soft_tokens
        scale = np.sqrt(max_cells * _CELL**2 / (width * height))
        rows, columns = np.floor(scale * height / _CELL), np.floor(scale * width / _CELL)
        if self.caps_slivers:
            rows, columns = np.minimum(rows, max_cells), np.minimum(columns, max_cells)
        return uniform_costs(np.maximum(rows, 1), np.maximum(columns, 1), 2, True)

    def resized_size(self, width: int, height: int) -> tuple[int, int]:
        rows, columns = self.cost(width, height)[:2]
        return columns * _CELL, rows * _CELL

    def expansion(self, width: int, height: int) -> str:
        return f"<|image>{self.embedding_token * self.cost(width, height)[2]}<image|>"

    def profiled(self, release: Release, max_model_len: int) -> tuple[Item, ...]:
        image = self.max_soft_tokens if release.gemma4_profiles_its_setting else 280
        video = Item("video", _VIDEO_TOKENS, _VIDEO_TOKENS, declared=True)
        return Item("image", image, image, declared=True), video

    def template_caveat(self) -> str:
        return say("models.gemma4-template")
