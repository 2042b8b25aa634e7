"""Qwen2-VL and its successors: one embedding per cell, between `min_pixels` and `max_pixels`.

A video's frames go in pairs, and each pair costs as much as one image of the same grid.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from packaging.version import Version

from mmlab.core.media import VideoCost
from mmlab.core.messages import say
from mmlab.core.releases import NEWEST, Release, TransformersRules, transformers_rules
from mmlab.models.clip_rule import ClipRule, Frames
from mmlab.models.family import (
    CostGrid,
    Files,
    Formula,
    Ints,
    Item,
    TokenCounter,
    checked_settings,
    template_source,
    uniform_costs,
)
from mmlab.models.tokenizers import Tokenizer

_MAX_RATIO = 200  # of the long side to the short one
_START, _PAD, _END = "<|vision_start|>", "<|video_pad|>", "<|vision_end|>"
_SIZE_KEYS = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
_PAIR = 2
_NEWEST_TRANSFORMERS = transformers_rules(Version(NEWEST.transformers))


def _video_settings(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the processor settings that affect a video, under flat names."""
    nested = kwargs.get("videos_kwargs")
    given = {**kwargs, **(nested if isinstance(nested, Mapping) else {})}
    size = given["size"] if isinstance(given.get("size"), Mapping) else {}
    from_size = {name: size.get(key) for key, name in _SIZE_KEYS.items()}
    return from_size | {name: value for name, value in given.items() if value is not None}


def _without_pixel_limits(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _without_pixel_limits(value) if isinstance(value, Mapping) else value
        for name, value in kwargs.items()
        if name not in _SIZE_KEYS.values()
    }


@dataclass(frozen=True)
class Qwen2Video(ClipRule):
    """`min_pixels` and `max_pixels` apply to each frame."""

    min_pixels: int = 3136
    max_pixels: int = 12845056
    patch_size: int = 14
    merge_size: int = 2
    fps: float = 2.0
    min_frames: int = 4
    max_frames: int = 768
    cap_pixels_per_frame: bool = False
    max_video_tokens: int = 128000
    release: Release = NEWEST
    transformers: TransformersRules = _NEWEST_TRANSFORMERS

    settings: ClassVar[tuple[str, ...]] = (
        *("min_pixels", "max_pixels", "patch_size", "merge_size", "fps"),
        *("min_frames", "max_frames", "cap_pixels_per_frame", "max_video_tokens"),
    )
    loader = "qwen2_vl"
    marker = embedding_token = _PAD
    placeholder = _START + _PAD + _END

    @property
    def cell(self) -> int:
        return self.patch_size * self.merge_size

    @property
    def takes_max_pixels(self) -> bool:
        return self.transformers.qwen_video_takes_max_pixels

    def for_tokenizer(self, count_tokens: TokenCounter) -> Self:
        return self

    def with_file_settings(self, settings: Mapping[str, Any]) -> Self:
        """Return the formula with the settings of a model's file, all of which take effect."""
        given = _video_settings(settings)
        if isinstance(given.get("fps"), list):  # qwen-vl-utils gives one for each video
            given["fps"] = next(iter(given["fps"]), self.fps)
        current = {name: getattr(self, name) for name in self.settings}
        return replace(self, **checked_settings(given, current))

    def configured(self, kwargs: Mapping[str, Any]) -> Self:
        """Return the formula with those `mm_processor_kwargs` that reach a video."""
        effective = kwargs if self.takes_max_pixels else _without_pixel_limits(kwargs)
        return self.with_file_settings(effective)

    def _fit(
        self, width: int, height: int, frames: int, rounded_frames: int, max_pixels: int
    ) -> tuple[int, int]:
        """Return the rows and columns that bring all frames together within the pixel limits."""
        if (ratio := max(width, height) / min(width, height)) > _MAX_RATIO:
            raise ValueError(say("upstream.aspect-ratio", limit=_MAX_RATIO, ratio=ratio))
        cell, pixels = self.cell, frames * height * width
        rows, columns = round(height / cell), round(width / cell)
        rounded_pixels = rounded_frames * rows * columns * cell**2
        if rounded_pixels > max_pixels:
            shrink = math.sqrt(pixels / max_pixels)
            rows, columns = (max(1, math.floor(side / shrink / cell)) for side in (height, width))
        elif rounded_pixels < self.min_pixels:
            grow = math.sqrt(self.min_pixels / pixels)
            rows, columns = (math.ceil(side * grow / cell) for side in (height, width))
        return rows, columns

    def _grid(self, width: int, height: int, frames: int) -> tuple[int, int]:
        """Return the rows and columns of a pair of frames, or raise the processor's ValueError."""
        max_pixels = self.max_pixels
        if self.cap_pixels_per_frame:
            share = int(self.max_video_tokens * self.cell * self.cell * 0.9) * _PAIR // frames
            max_pixels = max(min(max_pixels, share), int(self.min_pixels * 1.05))
        return self._fit(width, height, 1, 1, max_pixels)

    def _sampled(self, clip: Frames) -> Frames:
        """Return the frames that the processor encodes."""
        return clip

    def _extra_tokens(self, clip: Frames) -> int:
        """Return the number of tokens that are not embeddings."""
        return 0

    def cost(self, clip: Frames) -> VideoCost:
        sampled = self._sampled(clip)
        frames = len(sampled.indices)
        try:
            rows, columns = self._grid(clip.width, clip.height, frames)
        except ValueError as error:
            return clip.cost(frames, error=error.args[0])
        embeddings = math.ceil(frames / _PAIR) * rows * columns
        length = embeddings + self._extra_tokens(sampled)
        return clip.cost(frames, grid=(rows, columns), embeddings=embeddings, length=length)

    def ids(self, clip: Frames, tokenizer: Tokenizer) -> list[int]:
        return tokenizer.encode(_PAD) * self.cost(clip).embeddings


def _timestamp(clip: Frames, pair: int) -> str:
    """Return the time midway between a pair's frames. An odd last frame is paired with itself."""
    first = clip.indices[_PAIR * pair]
    second = clip.indices[min(_PAIR * pair + 1, len(clip.indices) - 1)]
    return f"{(first / clip.fps + second / clip.fps) / 2:.1f}"


@dataclass(frozen=True)
class Qwen3Video(Qwen2Video):
    """The pixel limits apply to all frames together, and each pair starts with a timestamp."""

    min_pixels: int = 4096
    max_pixels: int = 25165824
    patch_size: int = 16
    max_video_tokens: int = 768
    num_frames: int = 0  # 0 samples by `fps`
    # The pixels of the profiler's two dummy frames, and the limit to which it scales them.
    profiled_pixels: tuple[int, int] = (25165824, 25165824)
    default_pixels: int = 25165824  # `max_pixels` by the model's files
    timestamp_tokens: int = 6  # in "<0.2 seconds>"; each further digit adds one

    settings = (*Qwen2Video.settings, "num_frames")
    loader = "qwen3_vl"

    def for_tokenizer(self, count_tokens: TokenCounter) -> Self:
        return replace(self, timestamp_tokens=count_tokens("<0.2 seconds>"))

    def with_file_settings(self, settings: Mapping[str, Any]) -> Self:
        rule = super().with_file_settings(settings)
        pixels = rule.max_pixels
        return replace(rule, profiled_pixels=(pixels, pixels), default_pixels=pixels)

    @property
    def takes_max_pixels(self) -> bool:
        """The processor only knows `size`, but later vLLM releases convert max_pixels to it."""
        return self.release.qwen3_video_follows_processor

    def configured(self, kwargs: Mapping[str, Any]) -> Self:
        by_all = self.with_file_settings(kwargs)
        by_size = self.with_file_settings(_without_pixel_limits(kwargs))
        profiled = {
            "file": self.profiled_pixels,
            "size": (by_size.max_pixels, by_all.max_pixels),
            "max_pixels": (by_all.max_pixels, by_all.max_pixels),
        }
        rule = by_all if self.takes_max_pixels else by_size
        return replace(
            rule,
            profiled_pixels=profiled[self.release.qwen3_profiles_video_by],
            default_pixels=self.default_pixels,
        )

    def max_pixels_notes(self, given: Any) -> list[str]:
        if type(given) is not int or given == self.default_pixels:
            return []
        return [say("media.max-pixels-replaces", given=given, default=self.default_pixels)]

    @property
    def processor_replaces(self) -> str:
        return self.marker if self.transformers.qwen3_video_keeps_wrapper else self.placeholder

    @property
    def vllm_replaces(self) -> str:
        follows = self.release.qwen3_video_follows_processor
        return self.processor_replaces if follows else self.placeholder

    def _grid(self, width: int, height: int, frames: int) -> tuple[int, int]:
        cell, max_pixels = self.cell, self.max_pixels
        pads = self.transformers.qwen3_video_pads_odd_frames
        if frames < _PAIR and not pads:
            raise ValueError(say("upstream.too-few-frames", frames=frames, minimum=_PAIR))
        if min(width, height) < cell:
            if not self.transformers.qwen3_video_scales_small_sides:
                error = say("upstream.side-too-small-or", height=height, width=width, cell=cell)
                raise ValueError(error)
            scale = cell / min(width, height)
            width, height = int(width * scale), int(height * scale)
        if self.cap_pixels_per_frame:
            share = min(self.max_video_tokens * cell**2, max_pixels // frames)
            max_pixels = max(share, int(self.min_pixels * 1.05)) * frames
        pairs = math.ceil(frames / _PAIR) if pads else round(frames / _PAIR)
        return self._fit(width, height, frames, pairs * _PAIR, max_pixels)

    def _sampled(self, clip: Frames) -> Frames:
        if not clip.may_resample:
            return clip
        total = len(clip.indices)
        by_rate = int(total / clip.fps * self.fps)
        count = self.num_frames or min(max(by_rate, self.min_frames), self.max_frames, total)
        indices = tuple(np.linspace(0, total - 1, count).round().astype(int).tolist())
        fps = self.fps if self.release.qwen3_times_frames_by_sampling_rate else clip.fps
        return replace(clip, indices=indices, fps=fps)

    def _extra_tokens(self, clip: Frames) -> int:
        pairs = range(math.ceil(len(clip.indices) / _PAIR))

        def digits(pair: int) -> int:
            return len(_timestamp(clip, pair)) - len(".0")

        extra_digits = sum(
            len(pairs) - bisect_left(pairs, count, key=digits)
            for count in range(2, digits(pairs[-1]) + 1)
        )
        return len(pairs) * (self.timestamp_tokens + len((_START, _END))) + extra_digits

    def ids(self, clip: Frames, tokenizer: Tokenizer) -> list[int]:
        sampled, (rows, columns) = self._sampled(clip), self.cost(clip).grid
        start, pad, end = tokenizer.encode(self.placeholder)
        ids = []
        for pair in range(math.ceil(len(sampled.indices) / _PAIR)):
            words = ["<", *_timestamp(sampled, pair), " seconds", ">"]
            ids += [*tokenizer.encode_words(words), start, *[pad] * (rows * columns), end]
        return ids

    def tensor_bytes(self, cost: VideoCost) -> int:
        # Three bytes per pixel, since the GPU normalises them, and a copy to concatenate videos.
        return 2 * cost.embeddings * _PAIR * self.cell**2 * 3


def _fullest_grid(cells: int) -> tuple[int, int]:
    """Return the squarest grid that the processor accepts with the most cells up to `cells`."""
    for count in range(max(cells, 1), 0, -1):
        rows = next(side for side in range(math.isqrt(count), 0, -1) if count % side == 0)
        if count / rows**2 <= _MAX_RATIO:
            return rows, count // rows
    return 1, 1


@dataclass(frozen=True)
class Qwen2(Formula):
    """Defaults are from the Instruct models' published preprocessor_config.json."""

    min_pixels: int = 3136
    max_pixels: int = 12845056
    patch_size: int = 14
    merge_size: int = 2
    # The key of the error for a side shorter than one cell, if transformers rejects those.
    small_side_error: str = field(default="", repr=False)
    profiled_pixels: int | None = field(default=None, repr=False)  # in place of max_pixels
    video_formula: Qwen2Video = field(default=Qwen2Video(), repr=False)

    key = "qwen2"
    unit = "cell"
    knobs = ("min_pixels", "max_pixels")
    aliases: ClassVar = {"size.shortest_edge": "min_pixels", "size.longest_edge": "max_pixels"}
    byte_level_split = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )

    @property
    def cell(self) -> int:
        return self.patch_size * self.merge_size

    @property
    def video(self) -> Qwen2Video:
        return self.video_formula

    @property
    def template(self) -> str:
        """Qwen3-VL's template is the plainest, and each of the others adds an opening to it."""
        opening = "" if self.key == Qwen3.key else template_source(self.key)
        return opening + template_source(Qwen3.key)

    def takes(self, modality: str, config: Mapping[str, Any]) -> bool:
        return modality == "video"

    def for_model(self, name: str, files: Files, count_tokens: TokenCounter | None) -> Self:
        video = self.video.with_file_settings(
            files["processor_config.json"].get("video_processor")
            or files["video_preprocessor_config.json"]
            or files["preprocessor_config.json"]
        )
        if count_tokens:
            video = video.for_tokenizer(count_tokens)
        return replace(super().for_model(name, files, count_tokens), video_formula=video)

    def configured(self, kwargs: Mapping[str, Any]) -> Self:
        if not kwargs:
            return self
        return replace(super().configured(kwargs), video_formula=self.video.configured(kwargs))

    def unknown_settings(self, kwargs: Mapping[str, Any]) -> list[str]:
        known = (*self.video.settings, "size")
        if not kwargs.get("do_sample_frames"):
            known += ("do_sample_frames",)
        names = super().unknown_settings(kwargs)
        return [name for name in names if name.removeprefix("videos_kwargs.") not in known]

    def for_versions(self, release: Release, transformers: Version) -> Self:
        rules = transformers_rules(transformers)
        video = replace(self.video, release=release, transformers=rules)
        if not release.qwen_profiles_its_setting:
            return replace(self, video_formula=video, profiled_pixels=self.max_pixels)
        return replace(self, video_formula=video, small_side_error=rules.qwen_small_side_error)

    def notes(self) -> tuple[str, ...]:
        return (say("models.qwen-small-sides", cell=self.cell),) if self.small_side_error else ()

    def costs(self, width: Ints, height: Ints) -> CostGrid:
        cell, pixels = self.cell, width * height
        area = np.rint(height / cell) * np.rint(width / cell) * cell**2
        shrink, grow = np.sqrt(pixels / self.max_pixels), np.sqrt(self.min_pixels / pixels)

        def cells_along(side: Ints) -> Any:
            shrunk = np.maximum(0 if self.small_side_error else 1, np.floor(side / shrink / cell))
            grown, rounded = np.ceil(side * grow / cell), np.rint(side / cell)
            return np.where(
                area > self.max_pixels, shrunk, np.where(area < self.min_pixels, grown, rounded)
            )

        rows, columns, short = cells_along(height), cells_along(width), np.minimum(width, height)
        accepted = (np.maximum(width, height) / short <= _MAX_RATIO) & (rows * columns > 0)
        if self.small_side_error:
            accepted &= short >= cell
        return uniform_costs(rows, columns, 0, accepted)

    def refusal(self, width: int, height: int) -> str:
        if self.small_side_error and min(width, height) < self.cell:
            return say(self.small_side_error, height=height, width=width, cell=self.cell)
        if (ratio := max(width, height) / min(width, height)) > _MAX_RATIO:
            return say("upstream.aspect-ratio", limit=_MAX_RATIO, ratio=ratio)
        return super().refusal(width, height)

    def resized_size(self, width: int, height: int) -> tuple[int, int]:
        rows, columns = self.cost(width, height)[:2]
        return columns * self.cell, rows * self.cell

    def expansion(self, width: int, height: int) -> str:
        return self.embedding_token * self.cost(width, height)[2]

    def placeholder(self) -> str:
        return f"<|vision_start|>{self.marker}<|vision_end|>"

    def _fullest_image(self, cells: int) -> Item:
        rows, columns = _fullest_grid(cells)
        return self.item(columns * self.cell, rows * self.cell)

    def _profiled_video(self, release: Release, max_model_len: int, image: int) -> int:
        """Return the tokens of the profiler's video: pairs of frames, of `image` tokens each."""
        room = max_model_len - image if release.qwen_video_leaves_room_for_image else max_model_len
        max_pairs = release.qwen_video_frame_pairs
        tokens = max(1, min(room // image, max_pairs)) * image
        pairs = min(math.ceil(room / image), max_pairs)
        if release.qwen_video_fills_context and pairs > 1:
            filled = pairs * self._fullest_image(min(room // pairs, image)).embeddings
            return filled if tokens < filled <= room else tokens
        return tokens

    def profiled(self, release: Release, max_model_len: int) -> tuple[Item, ...]:
        if release.qwen_profiles_a_square:
            image = self.item(9999999, 9999999)
            side = math.isqrt(image.embeddings) * self.cell
            image = image._replace(size=(side, side))
        else:
            profiled = replace(self, max_pixels=self.profiled_pixels or self.max_pixels)
            image = profiled._fullest_image(profiled.max_pixels // self.cell**2)
        video = self._profiled_video(release, max_model_len, max(1, image.embeddings))
        return image, Item("video", video, video)


@dataclass(frozen=True)
class Qwen3(Qwen2):
    min_pixels: int = 65536
    max_pixels: int = 16777216
    patch_size: int = 16
    video_formula: Qwen3Video = field(default=Qwen3Video(), repr=False)

    key = "qwen3"

    def unknown_settings(self, kwargs: Mapping[str, Any]) -> list[str]:
        # The video processor raises an error for these two, and only some releases filter them out.
        rejected = ("videos_kwargs.min_pixels", "videos_kwargs.max_pixels")
        given = [name for name in self._flatten(kwargs) if name in rejected]
        return super().unknown_settings(kwargs) + given

    def _profiled_video(self, release: Release, max_model_len: int, image: int) -> int:
        dummy_pixels, max_pixels = self.video_formula.profiled_pixels
        cells = dummy_pixels // (2 * self.cell**2)
        if release.qwen3_video_has_margin:
            return int(cells * 12.5)
        rows, columns = _fullest_grid(cells)
        frames = Frames(columns * self.cell, rows * self.cell, range(2))
        return replace(self.video_formula, max_pixels=max_pixels).cost(frames).embeddings


class Qwen35(Qwen3):
    """The later models have Qwen3-VL's processor and a larger vocabulary."""

    key = "qwen35"
