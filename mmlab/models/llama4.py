"""Llama 4 and Llama Guard 4: up to 16 tiles of 336 px, a global tile, and separators."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from mmlab.core.facts import read_facts
from mmlab.core.messages import say
from mmlab.core.patches import Region, grid_of
from mmlab.core.releases import Release
from mmlab.core.trace import LayerKind
from mmlab.models.family import (
    CostGrid,
    Files,
    Formula,
    Ints,
    Item,
    TokenCounter,
    check_at_most,
    template_source,
)

_TILE = 336
_TILE_EMBEDDINGS = 144
# The MLCommons hazard taxonomy, as Guard 4's model card names it.
GUARD_CATEGORIES: dict[str, str] = read_facts("models/llama4.json")["guard_categories"]


def _tiles_for(side: Any, scale: Any) -> Ints:
    """Return the fewest tiles along a side that reach `scale`, comparing in float32 as upstream."""
    # In place, because allocating arrays is most of the time that a map takes.
    tiles = scale * (side / _TILE)
    np.rint(tiles, out=tiles)
    reached = tiles * _TILE
    reached /= side
    tiles += reached < scale
    return np.asarray(tiles, dtype=np.int32)


@dataclass(frozen=True)
class Llama4(Formula):
    """Defaults are from transformers' Llama4Processor."""

    max_patches: int = 16
    resize_to_max_canvas: bool = False
    is_guard: bool = field(default=False, repr=False)

    key = "llama4"
    knobs = ("max_patches",)

    def __post_init__(self) -> None:
        check_at_most("max_patches", self.max_patches, 256)

    def for_model(self, name: str, files: Files, count_tokens: TokenCounter | None) -> Self:
        family = super().for_model(name, files, count_tokens)
        return replace(family, is_guard="guard" in name.lower())

    def for_request(self, kwargs: Mapping[str, Any], release: Release) -> Self:
        requested = self.configured(kwargs)
        if release.llama4_places_request_tiles:
            return requested
        return replace(requested, max_patches=self.max_patches)

    def public_name(self) -> str:
        return self.short_names["guard4" if self.is_guard else "llama4"]

    def _scale(self, width: Any, height: Any) -> Any:
        """Return the largest scale at which the image fits a canvas, enlarging only if asked."""
        # For each number of columns, only the canvas with the most rows can be the best.
        canvases = {self.max_patches // rows: rows for rows in range(1, self.max_patches + 1)}
        scale = np.zeros(np.broadcast_shapes(width.shape, height.shape), np.float32)
        fitted = np.empty_like(scale)
        for columns, rows in canvases.items():
            np.minimum(columns * _TILE / width, rows * _TILE / height, out=fitted)
            np.maximum(scale, fitted, out=scale)
        return scale if self.resize_to_max_canvas else np.minimum(scale, 1, out=scale)

    def costs(self, width: Ints, height: Ints) -> CostGrid:
        across, down = width.astype(np.float32), height.astype(np.float32)
        scale = self._scale(across, down)
        rows, columns = _tiles_for(down, scale), _tiles_for(across, scale)
        tiles = rows * columns
        tiles += tiles > 1  # the global tile, unless the only tile already is the whole image
        embeddings = tiles * _TILE_EMBEDDINGS
        # <|image|> or a separator for each tile, and <|image_start|> and <|image_end|>.
        length = embeddings + tiles
        length += 2
        return CostGrid(rows, columns, embeddings, length)

    def expansion(self, width: int, height: int) -> str:
        rows, columns = self.cost(width, height)[:2]
        tile = self.embedding_token * _TILE_EMBEDDINGS
        row = "<|tile_x_separator|>".join([tile] * columns) + "<|tile_y_separator|>"
        local = row * rows if rows * columns > 1 else ""
        return f"<|image_start|>{local}{self.marker}{tile}<|image_end|>"

    def _resized(self, width: Any, height: Any, grid: tuple[Any, Any]) -> tuple[Any, Any]:
        """Return the image's size on the canvas of tiles. The rest of the canvas is padding."""
        across, down = grid[1] * _TILE, grid[0] * _TILE
        if not self.resize_to_max_canvas:  # a side is enlarged to one tile at most
            across, down = np.clip(width, _TILE, across), np.clip(height, _TILE, down)
        fills_width = across / width < down / height
        return (
            np.where(fills_width, across, np.clip(np.floor(width * (down / height)), 1, across)),
            np.where(fills_width, np.clip(np.floor(height * (across / width)), 1, down), down),
        )

    def resized_size(self, width: int, height: int) -> tuple[int, int]:
        across, down = self._resized(width, height, self.cost(width, height)[:2])
        return int(across), int(down)

    def grid_reach(self, width: Ints, height: Ints) -> tuple[Any, Any]:
        rows, columns = self.costs(width, height)[:2]
        across, down = self._resized(width, height, (rows, columns))
        return columns * _TILE / across, rows * _TILE / down

    def regions(self, width: int, height: int) -> list[Region]:
        side, grid = math.isqrt(_TILE_EMBEDDINGS), self.cost(width, height)[:2]
        across, down = map(int, self._resized(width, height, grid))
        size = _TILE * width / across, _TILE * height / down
        if grid == (1, 1):
            return [Region("whole image", 0, 0, *size, side, side)]
        whole = Region("global tile", 0, 0, width, height, side, side)  # squeezed, not padded
        return [*grid_of("tile", grid, size, side), whole]

    def layer_kinds(self, text_config: Mapping[str, Any]) -> tuple[LayerKind, ...]:
        chunk = text_config.get("attention_chunk_size", None if self.is_guard else 8192)
        return (LayerKind(chunk=chunk), LayerKind()) if chunk else (LayerKind(),)

    def profiled(self, release: Release, max_model_len: int) -> tuple[Item, ...]:
        return (self.item(_TILE, _TILE * self.max_patches),)

    def template_caveat(self) -> str | None:
        return say("models.guard-template") if self.is_guard else None

    @property
    def template(self) -> str:
        if self.is_guard:
            return template_source("guard4", default_categories=GUARD_CATEGORIES)
        return super().template
