"""Pixtral and Mistral Small 3: one embedding a cell, and a break token after each row."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from mmlab.core.messages import fixed, say
from mmlab.core.releases import Release
from mmlab.models.family import (
    REQUIRE_ALTERNATION,
    CostGrid,
    Formula,
    Ints,
    Item,
    content_template,
    uniform_costs,
)


def _is_pixtral(name: str) -> bool:
    return "pixtral" in name.lower()


@dataclass(frozen=True)
class Pixtral(Formula):
    """Defaults are from the two models' published configs in transformers' format."""

    longest_edge: int = 1540
    cell: int = field(default=28, repr=False)

    key = "pixtral"
    title = fixed("Pixtral and Mistral Small 3")
    model_types = ("mistral3", "pixtral")
    name_pattern = r"pixtral|mistral[-_ ]?small[-_ ]?3[._][12]"
    short_names: ClassVar = {
        "mistralsmall3": "mistralai/Mistral-Small-3.1-24B-Instruct-2503",
        "pixtral": "mistral-community/pixtral-12b",
    }
    unit = "cell"
    aliases: ClassVar = {"size.longest_edge": "longest_edge"}
    marker = embedding_token = "[IMG]"
    turn_token = "[INST]"
    bos = "<s>"
    atoms: ClassVar = {
        "<s>": 1,
        "</s>": 2,
        "[INST]": 3,
        "[/INST]": 4,
        "[IMG]": 10,
        "<pad>": 11,
        "[IMG_BREAK]": 12,
        "[IMG_END]": 13,
        "[SYSTEM_PROMPT]": 17,
        "[/SYSTEM_PROMPT]": 18,
    }

    def recognises(self, config: Mapping[str, Any]) -> bool:
        vision = config.get("vision_config")  # Pixtral 12B is stored as a LLaVA
        return super().recognises(config) or (
            isinstance(vision, dict) and vision.get("model_type") == "pixtral"
        )

    def for_model(self, name: str, files: Mapping[str, Any]) -> Self:
        config = files["config.json"]
        vision = config.get("vision_config") or {}
        cell = vision.get("patch_size", 16) * config.get("spatial_merge_size", 1)
        sized = replace(self, cell=cell, longest_edge=vision.get("image_size", 1024))
        return super(Pixtral, sized).for_model(name, files)

    def public_name(self) -> str:
        return self.short_names["pixtral" if self.cell == 16 else "mistralsmall3"]

    def string_placeholder(self, release: Release) -> str:
        if self.cell != 16:  # Mistral Small 3, for which vLLM expects Mistral's own tokenizer
            return ""
        return "<image>" if release.llava_string_is_fixed else self.marker

    def notes(self) -> tuple[str, ...]:
        return (say("models.mistral-rounding"),)

    def costs(self, width: Ints, height: Ints) -> CostGrid:
        ratio = np.maximum(np.maximum(width, height) / self.longest_edge, 1)
        rows, columns = (np.ceil(np.floor(side / ratio) / self.cell) for side in (height, width))
        return uniform_costs(rows, columns, rows, rows * columns > 0)

    def refusal(self, width: int, height: int) -> str:
        return say("models.scaled-to-nothing", width=width, height=height)

    def expansion(self, width: int, height: int) -> str:
        rows, columns = self.cost(width, height)[:2]
        return "[IMG_BREAK]".join([self.embedding_token * columns] * rows) + "[IMG_END]"

    def profiled(self, release: Release, max_model_len: int) -> tuple[Item, ...]:
        return (self.item(self.longest_edge, self.longest_edge),)

    def outline_caveat(self) -> str:
        return say("models.mistral-template")

    @property
    def template(self) -> str:
        return (
            "{% for message in (messages[1:] if messages[0]['role'] == 'system' else messages) %}"
            + REQUIRE_ALTERNATION
            + "{% endfor %}<s>{% for message in messages %}"
            "{% set ends = {'system': ('[SYSTEM_PROMPT]', '[/SYSTEM_PROMPT]'),"
            " 'user': ('[INST]', '[/INST]')}.get(message['role'], ('', '</s>')) %}{{ ends[0] }}"
            + content_template(self.marker)
            + "{{ ends[1] }}{% endfor %}"
        )

    def built_in_files(self, name: str) -> dict[str, Any]:
        edge, patch, merge = (1024, 16, 1) if _is_pixtral(name) else (1540, 14, 2)
        stem = "Llava" if _is_pixtral(name) else "Mistral3"
        processor = {"processor_class": "PixtralProcessor", "patch_size": patch}
        return {
            "config.json": {
                "architectures": [f"{stem}ForConditionalGeneration"],
                "model_type": stem.lower(),
                "torch_dtype": "bfloat16",
                "image_token_index": self.atoms[self.marker],
                "spatial_merge_size": merge,
                "text_config": {
                    "model_type": "mistral",
                    "max_position_embeddings": 1_024_000 if _is_pixtral(name) else 131_072,
                    "sliding_window": None,
                },
                "vision_config": {"model_type": "pixtral", "image_size": edge, "patch_size": patch},
            },
            "tokenizer_config.json": {
                "bos_token": "<s>",
                "eos_token": "</s>",
                "pad_token": "<pad>",
            },
            "preprocessor_config.json": processor
            | {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": edge}},
            "processor_config.json": processor | {"spatial_merge_size": merge},
        }
