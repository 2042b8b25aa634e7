"""Gemma 3: 256 embeddings an image between blank lines, and optional pan-and-scan crops."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from mmlab.core.attention import LOCAL_AND_GLOBAL, LayerKind
from mmlab.core.messages import fixed, say
from mmlab.core.patches import Region, grid_of
from mmlab.core.releases import Release
from mmlab.models.family import (
    REQUIRE_ALTERNATION,
    CostGrid,
    Formula,
    Ints,
    Item,
    at_most,
    content_template,
    named,
)

# What the processor writes around pan-and-scan crops, token by token.
_INTRO = (("Here", 8291), (" is", 563), (" the", 506), (" original", 3303), (" image", 2471))
_BRIDGE = (
    *((" and", 532), (" here", 1590), (" are", 659), (" some", 1070), (" crops", 20859)),
    *((" to", 531), (" help", 1601), (" you", 611), (" see", 1460), (" better", 2480)),
)
_SPACE = (" ", 236743)
_WORDS = (
    (*_INTRO, _SPACE),
    ((" Here", 5715), *_INTRO[1:], _SPACE),
    (*_BRIDGE, _SPACE),
    (_SPACE,),
    (("user", 2364),),
    (("model", 4368),),
)


def _spelled(tokens: Sequence[tuple[str, int]]) -> str:
    return "".join(text for text, _ in tokens)


@dataclass(frozen=True)
class Gemma3(Formula):
    """Defaults are from transformers' Gemma3Processor."""

    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: int = 256
    pan_and_scan_max_num_crops: int = 4
    pan_and_scan_min_ratio_to_activate: float = 1.2
    image_seq_length: int = 256

    key = "gemma3"
    title = fixed("Gemma 3")
    model_types = ("gemma3", "gemma3_text")
    name_pattern = r"(?<!pali)gemma[-_ ]?3(?![n\d]|\.\d)|medgemma"
    short_names: ClassVar = {"gemma3": "google/gemma-3-4b-it"} | {
        f"gemma3{size}": f"google/gemma-3-{size}-it" for size in ("27b", "12b", "4b", "1b", "270m")
    }
    unit = "crop"
    knobs = ("do_pan_and_scan",)
    marker = "<start_of_image>"
    embedding_token = "<image_soft_token>"
    turn_token = "<start_of_turn>"
    bos = "<bos>"
    atoms: ClassVar = {
        "<pad>": 0,
        "<eos>": 1,
        "<bos>": 2,
        "<start_of_turn>": 105,
        "<end_of_turn>": 106,
        "<start_of_image>": 255999,
        "<end_of_image>": 256000,
        "<image_soft_token>": 262144,
    } | {"\n" * run: 106 + run for run in range(1, 32)}
    phrases: ClassVar = {_spelled(tokens): tokens for tokens in _WORDS}

    def __post_init__(self) -> None:
        at_most("pan_and_scan_max_num_crops", self.pan_and_scan_max_num_crops, 256)
        at_most("image_seq_length", self.image_seq_length, 4096)

    def for_model(self, name: str, files: Mapping[str, Any]) -> Self:
        # The processor's own defaults override the image processor's file, so that is not read.
        processor = files.get("processor_config.json") or {}
        return self.configured({"image_seq_length": processor.get("image_seq_length")})

    def bidirectional(self, release: Release) -> bool:
        return release.gemma3_is_bidirectional

    def runs_on_v1(self, release: Release) -> bool:
        return release.gemma3_runs_on_v1

    def config_problem(self, text_config: Mapping[str, Any]) -> str | None:
        kinds, ropes = text_config.get("layer_types"), text_config.get("rope_parameters")
        local = ropes.get("sliding_attention") if isinstance(ropes, dict) else None
        theta = local.get("rope_theta") if isinstance(local, dict) else None
        if not text_config.get("sliding_window", 1):
            return say("models.no-sliding-window", value=json.dumps(text_config["sliding_window"]))
        if isinstance(kinds, list) and len(kinds) >= 6 and len(set(map(str, kinds))) == 1:
            return say("models.one-layer-type", layer_type=str(kinds[0]))
        if (pattern := text_config.get("sliding_window_pattern", 6)) != 6:
            return say("models.wrong-window-pattern", value=json.dumps(pattern))
        if (theta := text_config.get("rope_local_base_freq", theta or 10_000)) != 10_000:
            return say("models.wrong-local-theta", value=json.dumps(theta))
        return None

    def _crops(self, width: Ints, height: Ints) -> Ints:
        long, short = np.maximum(width, height), np.minimum(width, height)
        if not self.do_pan_and_scan:
            return np.zeros_like(long)
        ratio, least = long / short, self.pan_and_scan_min_crop_size
        crops = np.minimum(np.floor(ratio + 0.5).astype(long.dtype), long // least)
        crops = np.minimum(np.maximum(crops, 2), self.pan_and_scan_max_num_crops)
        large_enough = np.minimum(-(-long // crops), short) >= least
        return np.where(large_enough & (ratio >= self.pan_and_scan_min_ratio_to_activate), crops, 0)

    def costs(self, width: Ints, height: Ints) -> CostGrid:
        crops = self._crops(width, height)
        cells, wide = np.maximum(crops, 1), width >= height
        # The two phrases end in a space each, and a space stands between crops.
        words = np.where(crops > 0, len(_INTRO) + len(_BRIDGE) + 1 + crops, 0)
        return CostGrid(
            rows=np.where(wide, 1, cells),
            columns=np.where(wide, cells, 1),
            embeddings=(crops + 1) * self.image_seq_length,
            length=(crops + 1) * (self.image_seq_length + 4) + words,
        )

    def expansion(self, width: int, height: int) -> str:
        embeddings = self.embedding_token * self.image_seq_length
        image = f"\n\n{self.marker}{embeddings}<end_of_image>\n\n"
        crops = int(self._crops(np.array([width]), np.array([height]))[0])
        if not crops:
            return image
        return f"{_spelled(_INTRO)} {image}{_spelled(_BRIDGE)} " + " ".join([image] * crops)

    def regions(self, width: int, height: int) -> list[Region]:
        side = math.isqrt(self.image_seq_length)
        rows, columns, embeddings, _ = self.cost(width, height)
        whole = Region("whole image", 0, 0, width, height, side, side)
        if embeddings == self.image_seq_length:
            return [whole]
        size = math.ceil(width / columns), math.ceil(height / rows)
        *crops, last = grid_of("crop", (rows, columns), size, side)
        # The last crop ends with the image, and is stretched like the others.
        return [whole, *crops, replace(last, width=width - last.left, height=height - last.top)]

    def layer_kinds(self, text_config: Mapping[str, Any]) -> tuple[LayerKind, ...]:
        usual = {"layer_types": text_config.get("layer_types") or LOCAL_AND_GLOBAL}
        layers = super().layer_kinds({**text_config, **usual})
        return tuple(replace(each, images_both_ways=True) for each in layers)

    def profiled(self, release: Release, max_model_len: int) -> tuple[Item, ...]:
        side = release.gemma3_profiled_side
        item = self.item(side, side * self.pan_and_scan_max_num_crops)
        return (item._replace(length=item.length - 2 * self.range_trim(release)),)

    def joins(self, release: Release) -> Sequence[tuple[str, str]]:
        if not release.gemma3_merges_newlines:
            return ()
        return (("\n", "\n\n"), ("\n\n", "\n"), ("\n\n", "\n\n"))

    def splits(self, release: Release) -> Mapping[str, tuple[str, str]]:
        if not release.gemma3_merges_newlines:
            return {}
        return {"\n\n\n": ("\n", "\n\n"), "\n\n\n\n": ("\n\n", "\n\n")}

    def range_trim(self, release: Release) -> int:
        return release.gemma3_range_trim

    @property
    def template(self) -> str:
        # A system message has no turn of its own: it opens the first user turn.
        return (
            "<bos>{% set has_system = messages[0]['role'] == 'system' %}"
            "{% set turns = messages[(1 if has_system else 0):] %}"
            "{% set system = messages[0]['content'] %}"
            "{% set preface = (system if system is string else system[0]['text']) + '\\n\\n'"
            " if has_system else '' %}"
            "{% for message in turns %}" + REQUIRE_ALTERNATION + "<start_of_turn>"
            "{{ message['role'] | replace('assistant', 'model') ~ '\\n' }}"
            "{{ preface if loop.first }}"
            + content_template(self.marker, " | trim")
            + "<end_of_turn>\n{% endfor %}"
            "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
        )

    def built_in_files(self, name: str) -> dict[str, Any]:
        tokens = {
            "boi_token": self.marker,
            "eoi_token": "<end_of_image>",
            "image_token": self.embedding_token,
        }
        special = {"bos_token": self.bos, "eos_token": "<eos>", "pad_token": "<pad>"}
        return {
            "config.json": _config(name) | {"torch_dtype": "bfloat16", "eos_token_id": [1, 106]},
            "tokenizer_config.json": special | named(tokens),
            "preprocessor_config.json": {
                "image_processor_type": "Gemma3ImageProcessor",
                "processor_class": "Gemma3Processor",
                "size": {"height": 896, "width": 896},
            },
        }


def _config(name: str) -> dict[str, Any]:
    """The keys that vLLM's front end reads. Which of them a size spells out decides its faults."""
    text = {"model_type": "gemma3_text", "sliding_window": 1024, "max_position_embeddings": 131072}
    if found := re.search(r"(?<![\d.])(?:270m|1b|27b-text)", name.lower()):
        if found[0] != "27b-text":
            text |= {"sliding_window": 512, "max_position_embeddings": 32768}
        if found[0] == "1b":
            text["sliding_window_pattern"] = 6
        return text | {"architectures": ["Gemma3ForCausalLM"]}
    return {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "text_config": text,
        "vision_config": {"model_type": "siglip_vision_model", "image_size": 896, "patch_size": 14},
    }
