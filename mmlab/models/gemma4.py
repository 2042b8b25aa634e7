"""Gemma 4: any shape is scaled to at most `max_soft_tokens` cells of 48 px."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from packaging.version import Version

from mmlab.core.attention import LOCAL_AND_GLOBAL, LayerKind
from mmlab.core.errors import MmlabError
from mmlab.core.messages import fixed, say
from mmlab.core.releases import Release
from mmlab.models.family import (
    CostGrid,
    Formula,
    Ints,
    Item,
    content_template,
    named,
    uniform_costs,
)

SOFT_TOKENS = (70, 140, 280, 560, 1120)
_CELL = 48  # patches of 16 px, pooled 3 × 3
_VIDEO = 32 * (70 + 8)  # frames × (embeddings, markers and a time stamp)
_SMALL = re.compile(r"e[24]b", re.IGNORECASE)  # these attend causally


@dataclass(frozen=True)
class Gemma4(Formula):
    """Defaults are from transformers' Gemma4ImageProcessor."""

    max_soft_tokens: int = 280
    attends_both_ways: bool = field(default=True, repr=False)
    caps_slivers: bool = field(default=True, repr=False)

    key = "gemma4"
    title = fixed("Gemma 4")
    model_types = ("gemma4",)
    name_pattern = r"gemma[-_ ]?4(?![\db]|[-_]?bit)"
    short_names: ClassVar = {"gemma4": "google/gemma-4-26B-A4B-it"}
    unit = "cell"
    knobs = ("max_soft_tokens",)
    marker = embedding_token = "<|image|>"
    turn_token = "<|turn>"
    bos = "<bos>"
    adds_bos = False
    atoms: ClassVar = {
        "<pad>": 0,
        "<eos>": 1,
        "<bos>": 2,
        "<|turn>": 105,
        "<turn|>": 106,
        "<|image>": 255999,
        "<|audio>": 256000,
        "<|image|>": 258880,
        "<|audio|>": 258881,
        "<image|>": 258882,
        "<audio|>": 258883,
        "<|video|>": 258884,
    } | {"\n" * run: 106 + run for run in range(1, 32)}

    def __post_init__(self) -> None:
        if self.max_soft_tokens not in SOFT_TOKENS:
            raise MmlabError(
                f"max_soft_tokens must be one of {SOFT_TOKENS}: {self.max_soft_tokens}."
            )

    def for_model(self, name: str, files: Mapping[str, Any]) -> Self:
        attention = (files["config.json"].get("text_config") or {}).get(
            "use_bidirectional_attention"
        )
        return replace(super().for_model(name, files), attends_both_ways=attention == "vision")

    def for_versions(self, release: Release, transformers: Version) -> Self:
        return replace(self, caps_slivers=release.gemma4_caps_slivers)

    def takes(self, modality: str, config: Mapping[str, Any]) -> bool | None:
        if modality == "video":
            return True
        # The built-in config does not say which sizes hear.
        return bool(config["audio_config"]) if "audio_config" in config else None

    def bidirectional(self, release: Release) -> bool:
        return self.attends_both_ways and release.gemma4_is_bidirectional

    def layer_kinds(self, text_config: Mapping[str, Any]) -> tuple[LayerKind, ...]:
        window = 1024 if self.attends_both_ways else 512
        usual = {"sliding_window": window, "layer_types": LOCAL_AND_GLOBAL}
        # Unlike Gemma 3's, its global layers stay causal inside an image.
        return tuple(
            replace(each, images_both_ways=self.attends_both_ways and each.is_local)
            for each in super().layer_kinds({**usual, **text_config})
        )

    def costs(self, width: Ints, height: Ints) -> CostGrid:
        most = self.max_soft_tokens
        scale = np.sqrt(most * _CELL**2 / (width * height))
        rows, columns = np.floor(scale * height / _CELL), np.floor(scale * width / _CELL)
        if self.caps_slivers:
            rows, columns = np.minimum(rows, most), np.minimum(columns, most)
        return uniform_costs(np.maximum(rows, 1), np.maximum(columns, 1), 2, True)

    def expansion(self, width: int, height: int) -> str:
        return f"<|image>{self.embedding_token * self.cost(width, height)[2]}<image|>"

    def profiled(self, release: Release, max_model_len: int) -> tuple[Item, ...]:
        image = self.max_soft_tokens if release.gemma4_profiles_its_setting else 280
        video = Item("video", _VIDEO, _VIDEO, declared=True)
        return Item("image", image, image, declared=True), video

    def outline_caveat(self) -> str:
        return say("models.gemma4-template")

    @property
    def template(self) -> str:
        return (
            "<bos>{% for message in messages %}<|turn>"
            "{{ message['role'] | replace('assistant', 'model') ~ '\\n' }}"
            + content_template(self.marker, " | trim")
            + "<turn|>\n{% endfor %}{% if add_generation_prompt %}<|turn>model\n{% endif %}"
        )

    def built_in_files(self, name: str) -> dict[str, Any]:
        small = bool(_SMALL.search(name))
        tokens = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": self.marker}
        tokens |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
        return {
            "config.json": {
                "architectures": ["Gemma4ForConditionalGeneration"],
                "model_type": "gemma4",
                "dtype": "bfloat16",
                "text_config": {
                    "max_position_embeddings": 131072 if small else 262144,
                    "use_bidirectional_attention": None if small else "vision",
                },
                "vision_config": {"default_output_length": 280},
            },
            "tokenizer_config.json": {
                "bos_token": "<bos>",
                "eos_token": "<eos>",
                "pad_token": "<pad>",
            }
            | named(tokens),
            "processor_config.json": {
                "processor_class": "Gemma4Processor",
                "image_processor": {"image_processor_type": "Gemma4ImageProcessor"},
                "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
                "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
            },
        }
