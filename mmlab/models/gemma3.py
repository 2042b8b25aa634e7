"""Gemma 3: 256 embeddings per image between blank lines, and optional pan-and-scan crops."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from mmlab.core.messages import say
from mmlab.core.patches import Region, grid_of
from mmlab.core.releases import Release
from mmlab.core.trace import LOCAL_AND_GLOBAL, LayerKind
from mmlab.models.family import CostGrid, Files, Formula, Ints, Item, TokenCounter, check_at_most

_SIDE = 896  # of the square into which the image and each crop are stretched
# What the processor writes before an image that it crops, and between the image and its crops.
_BEFORE_IMAGE = "Here is the original image "
_BEFORE_CROPS = " and here are some crops to help you see better "


@dataclass(frozen=True)
class Gemma3(Formula):
    """Defaults are from transformers' Gemma3Processor."""

    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: int = 256
    pan_and_scan_max_num_crops: int = 4
    pan_and_scan_min_ratio_to_activate: float = 1.2
    image_seq_length: int = 256

    key = "gemma3"
    unit = "crop"
    knobs = ("do_pan_and_scan",)

    def __post_init__(self) -> None:
        check_at_most("pan_and_scan_max_num_crops", self.pan_and_scan_max_num_crops, 256)
        check_at_most("image_seq_length", self.image_seq_length, 4096)

    def for_model(self, name: str, files: Files, count_tokens: TokenCounter | None) -> Self:
        # The processor's own defaults override the image processor's file, so that is not read.
        length = files["processor_config.json"].get("image_seq_length")
        return self.configured({"image_seq_length": length})

    def bidirectional(self, release: Release) -> bool:
        return release.gemma3_is_bidirectional

    def runs_on_v1(self, release: Release) -> bool:
        return release.gemma3_runs_on_v1

    def config_problem(self, text_config: Mapping[str, Any]) -> str | None:
        if not (window := text_config.get("sliding_window", 1)):
            return say("models.no-sliding-window", value=json.dumps(window))
        types = text_config.get("layer_types")
        if isinstance(types, list) and len(types) >= 6 and len(set(map(str, types))) == 1:
            return say("models.one-layer-type", layer_type=str(types[0]))
        if (pattern := text_config.get("sliding_window_pattern", 6)) != 6:
            return say("models.wrong-window-pattern", value=json.dumps(pattern))
        ropes = text_config.get("rope_parameters")
        local = ropes.get("sliding_attention") if isinstance(ropes, dict) else None
        theta = local.get("rope_theta") if isinstance(local, dict) else None
        if (theta := text_config.get("rope_local_base_freq", theta or 10_000)) != 10_000:
            return say("models.wrong-local-theta", value=json.dumps(theta))
        return None

    def _crops(self, width: Ints, height: Ints) -> Ints:
        """Return the number of pan-and-scan crops, which is 0 for an image that is not cropped."""
        long, short = np.maximum(width, height), np.minimum(width, height)
        if not self.do_pan_and_scan:
            return np.zeros_like(long)
        ratio, min_size = long / short, self.pan_and_scan_min_crop_size
        crops = np.minimum(np.floor(ratio + 0.5).astype(long.dtype), long // min_size)
        crops = np.minimum(np.maximum(crops, 2), self.pan_and_scan_max_num_crops)
        large_enough = np.minimum(-(-long // crops), short) >= min_size
        return np.where(large_enough & (ratio >= self.pan_and_scan_min_ratio_to_activate), crops, 0)

    def costs(self, width: Ints, height: Ints) -> CostGrid:
        crops = self._crops(width, height)
        cells, wide = np.maximum(crops, 1), width >= height
        phrases = len(self.phrases[_BEFORE_IMAGE]) + len(self.phrases[_BEFORE_CROPS])
        words = np.where(crops > 0, phrases + crops - 1, 0)  # with a space between crops
        return CostGrid(
            rows=np.where(wide, 1, cells),
            columns=np.where(wide, cells, 1),
            embeddings=(crops + 1) * self.image_seq_length,
            length=(crops + 1) * (self.image_seq_length + 4) + words,
        )

    def expansion(self, width: int, height: int) -> str:
        embeddings = self.embedding_token * self.image_seq_length
        image = f"\n\n{self.marker}{embeddings}<end_of_image>\n\n"
        crops = self.cost(width, height)[2] // self.image_seq_length - 1
        if not crops:
            return image
        return _BEFORE_IMAGE + image + _BEFORE_CROPS + " ".join([image] * crops)

    def regions(self, width: int, height: int) -> list[Region]:
        side = math.isqrt(self.image_seq_length)
        rows, columns, embeddings, _ = self.cost(width, height)
        whole = Region("whole image", 0, 0, width, height, side, side)
        if embeddings == self.image_seq_length:
            return [whole]
        size = math.ceil(width / columns), math.ceil(height / rows)
        *crops, last = grid_of("crop", (rows, columns), size, side)
        # The last crop stops at the image's edge, and is stretched like the others.
        return [whole, *crops, replace(last, width=width - last.left, height=height - last.top)]

    def resized_size(self, width: int, height: int) -> tuple[int, int]:
        rows, columns = self.cost(width, height)[:2]
        return columns * _SIDE, rows * _SIDE

    def layer_kinds(self, text_config: Mapping[str, Any]) -> tuple[LayerKind, ...]:
        usual = {"layer_types": text_config.get("layer_types") or LOCAL_AND_GLOBAL}
        layers = super().layer_kinds({**text_config, **usual})
        return tuple(replace(layer, images_both_ways=True) for layer in layers)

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
