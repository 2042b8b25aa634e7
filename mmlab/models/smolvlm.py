"""SmolVLM and Idefics3: every image is scaled to one long edge and cut into labelled tiles."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from mmlab.core.messages import say
from mmlab.core.patches import Region, grid_of
from mmlab.core.releases import Release
from mmlab.models.family import CostGrid, Files, Formula, Ints, Item, TokenCounter, check_at_most

_FAKE, _GLOBAL = "<fake_token_around_image>", "<global-img>"


@dataclass(frozen=True)
class SmolVlm(Formula):
    """Defaults are from SmolVLM-256M's own files."""

    longest_edge: int = 2048
    tile: int = 512
    image_seq_len: int = 64
    do_image_splitting: bool = True
    # The tokens in a tile's label and in the global tile's. Some vocabularies need several.
    label_tokens: tuple[int, int] = field(default=(1, 1), repr=False)
    labels_known: bool = field(default=True, repr=False)

    key = "smolvlm"
    knobs = ("do_image_splitting",)
    aliases: ClassVar = {"size.longest_edge": "longest_edge", "max_image_size.longest_edge": "tile"}

    def __post_init__(self) -> None:
        check_at_most("The number of tiles along the long edge", self._long_tiles, 6)

    @property
    def _long_tiles(self) -> int:
        return math.ceil(self.longest_edge / self.tile)

    def for_model(self, name: str, files: Files, count_tokens: TokenCounter | None) -> Self:
        built_in = self.built_in_files(name)
        processor = built_in["processor_config.json"] | files["processor_config.json"]
        length = {"image_seq_len": processor["image_seq_len"]}
        family = self.configured(built_in["preprocessor_config.json"] | length)
        if count_tokens:
            labels = count_tokens("<row_1_col_1>"), count_tokens(_GLOBAL)
            family = replace(family, label_tokens=labels)
        else:  # only the small models, with their 512 px tiles, have a known vocabulary
            family = replace(family, labels_known=family.tile == 512)
        return super(SmolVlm, family).for_model(name, files, count_tokens)

    def notes(self) -> tuple[str, ...]:
        return () if self.labels_known else (say("models.smolvlm-labels"),)

    def costs(self, width: Ints, height: Ints) -> CostGrid:
        wide, edge = width >= height, self.longest_edge

        def short_side(long: Any, ratio: Any) -> Any:
            return np.floor(np.where(wide, long / ratio, long * ratio))

        short = short_side(edge, width / height)
        short = np.maximum(short + short % 2, 1)
        along = self._long_tiles
        # The processor scales twice: to the long edge, then to whole tiles.
        short = short_side(along * self.tile, np.where(wide, edge / short, short / edge))
        across = np.maximum(np.ceil(short / self.tile), 1).astype(np.int64)
        global_labels = 2 + self.label_tokens[1]
        if not self.do_image_splitting or along == 1:
            one = np.ones_like(across)
            return CostGrid(
                one, one, one * self.image_seq_len, one * (self.image_seq_len + global_labels)
            )
        rows, columns = np.where(wide, across, along), np.where(wide, along, across)
        tiles = rows * columns
        embeddings = (tiles + 1) * self.image_seq_len
        labels = tiles * (1 + self.label_tokens[0]) + rows + global_labels
        return CostGrid(rows, columns, embeddings, embeddings + labels)

    def expansion(self, width: int, height: int) -> str:
        rows, columns = self.cost(width, height)[:2]
        tile = self.embedding_token * self.image_seq_len
        lines = [
            "".join(f"{_FAKE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        local = "\n".join(lines) + "\n\n" if rows * columns > 1 else ""
        return f"{local}{_FAKE}{_GLOBAL}{tile}{_FAKE}"

    def regions(self, width: int, height: int) -> list[Region]:
        side = math.isqrt(self.image_seq_len)
        rows, columns = self.cost(width, height)[:2]
        if rows * columns == 1:
            return [Region("whole image", 0, 0, width, height, side, side)]
        tiles = grid_of("tile", (rows, columns), (width / columns, height / rows), side)
        return [*tiles, Region("global tile", 0, 0, width, height, side, side)]

    def resized_size(self, width: int, height: int) -> tuple[int, int]:
        rows, columns = self.cost(width, height)[:2]
        scale = self.longest_edge / max(width, height)  # stretching to whole tiles adds no detail
        across, down = (max(1, round(side * scale)) for side in (width, height))
        return min(across, columns * self.tile), min(down, rows * self.tile)

    def profiled(self, release: Release, max_model_len: int) -> tuple[Item, ...]:
        return (self.item(self.tile, self.tile),)
