"""Pixtral and Mistral Small 3: one embedding per cell, and a break token after each row."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from mmlab.core.messages import say
from mmlab.core.releases import Release
from mmlab.models.family import CostGrid, Files, Formula, Ints, Item, TokenCounter, uniform_costs


@dataclass(frozen=True)
class Pixtral(Formula):
    """Defaults are from the two models' published configs in transformers' format."""

    longest_edge: int = 1540
    cell: int = field(default=28, repr=False)

    key = "pixtral"
    unit = "cell"
    aliases: ClassVar = {"size.longest_edge": "longest_edge"}

    @property
    def _is_pixtral(self) -> bool:
        """Whether this is Pixtral 12B. Mistral Small 3 merges its patches into larger cells."""
        return self.cell == 16

    def for_model(self, name: str, files: Files, count_tokens: TokenCounter | None) -> Self:
        config = files["config.json"]
        vision = config.get("vision_config") or {}
        cell = vision.get("patch_size", 16) * config.get("spatial_merge_size", 1)
        sized = replace(self, cell=cell, longest_edge=vision.get("image_size", 1024))
        return super(Pixtral, sized).for_model(name, files, count_tokens)

    def public_name(self) -> str:
        return self.short_names["pixtral" if self._is_pixtral else "mistralsmall3"]

    def string_placeholder(self, release: Release) -> str:
        if not self._is_pixtral:  # vLLM expects Mistral Small 3 to use Mistral's own tokenizer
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

    def resized_size(self, width: int, height: int) -> tuple[int, int]:
        rows, columns = self.cost(width, height)[:2]
        return columns * self.cell, rows * self.cell

    def expansion(self, width: int, height: int) -> str:
        rows, columns = self.cost(width, height)[:2]
        return "[IMG_BREAK]".join([self.embedding_token * columns] * rows) + "[IMG_END]"

    def profiled(self, release: Release, max_model_len: int) -> tuple[Item, ...]:
        return (self.item(self.longest_edge, self.longest_edge),)

    def template_caveat(self) -> str:
        return say("models.mistral-template")
