"""Video in the Qwen-VL line: frames go in pairs, and each pair takes one embedding a cell."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from packaging.version import Version

from mmlab.core.media import VideoCost
from mmlab.core.messages import say
from mmlab.core.releases import NEWEST, Release
from mmlab.models.clip_rule import ClipRule, Frames
from mmlab.models.family import checked_setting

if TYPE_CHECKING:
    from mmlab.models.tokenizers import Tokenizer

MOST_RATIO = 200
_START, _PAD, _END = "<|vision_start|>", "<|video_pad|>", "<|vision_end|>"
_EDGES = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
_PAIR = 2


def video_settings(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The processor settings that bear on a video, by one flat name each."""
    nested = kwargs.get("videos_kwargs")
    given = {**kwargs, **(nested if isinstance(nested, Mapping) else {})}
    size = given.get("size")
    edges = size.items() if isinstance(size, Mapping) else ()
    flat = {_EDGES[name]: value for name, value in edges if name in _EDGES and value is not None}
    return flat | {name: value for name, value in given.items() if value is not None}


def _without_pixels(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _without_pixels(value) if isinstance(value, Mapping) else value
        for name, value in kwargs.items()
        if name not in _EDGES.values()
    }


def _refuse_ratio(width: int, height: int) -> None:
    if (ratio := max(width, height) / min(width, height)) > MOST_RATIO:
        raise ValueError(say("upstream.aspect-ratio", limit=MOST_RATIO, ratio=ratio))


@dataclass(frozen=True)
class Qwen2Video(ClipRule):
    """`min_pixels` and `max_pixels` hold for each frame."""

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
    transformers: Version = Version(NEWEST.transformers)  # noqa: RUF009

    settings: ClassVar[tuple[str, ...]] = (
        *("min_pixels", "max_pixels", "patch_size", "merge_size", "fps"),
        *("min_frames", "max_frames", "cap_pixels_per_frame", "max_video_tokens"),
    )
    loader: ClassVar[str] = "qwen2_vl"  # vLLM's name for its way of sampling frames
    marker = embedding_token = _PAD
    placeholder = _START + _PAD + _END

    @property
    def cell(self) -> int:
        return self.patch_size * self.merge_size

    def for_versions(self, release: Release, transformers: Version) -> Self:
        return replace(self, release=release, transformers=transformers)

    @property
    def takes_max_pixels(self) -> bool:
        """Whether min_pixels and max_pixels in mm_processor_kwargs reach a video. `size` does."""
        return not Version("4.57") <= self.transformers < Version("5")

    def for_tokenizer(self, count_tokens: Callable[[str], int]) -> Self:
        return self

    def from_file(self, settings: Mapping[str, Any]) -> Self:
        given = video_settings(settings)
        if isinstance(given.get("fps"), list):  # one for each video, as qwen-vl-utils gives it
            given["fps"] = next(iter(given["fps"]), self.fps)
        changes = {
            name: checked_setting(name, given[name], getattr(self, name))
            for name in self.settings
            if name in given
        }
        return replace(self, **changes)

    def configured(self, kwargs: Mapping[str, Any]) -> Self:
        return self.from_file(kwargs if self.takes_max_pixels else _without_pixels(kwargs))

    def _fitted(
        self, width: int, height: int, frames: int, counted: int, most: int
    ) -> tuple[int, int]:
        """Rows and columns that bring `frames` within the pixels; `counted` is `frames` rounded."""
        _refuse_ratio(width, height)
        cell, pixels = self.cell, frames * height * width
        rows, columns = round(height / cell), round(width / cell)
        if counted * rows * columns * cell**2 > most:
            down = math.sqrt(pixels / most)
            rows, columns = (max(1, math.floor(side / down / cell)) for side in (height, width))
        elif counted * rows * columns * cell**2 < self.min_pixels:
            up = math.sqrt(self.min_pixels / pixels)
            rows, columns = (math.ceil(side * up / cell) for side in (height, width))
        return rows, columns

    def _grid(self, width: int, height: int, frames: int) -> tuple[int, int]:
        most = self.max_pixels
        if self.cap_pixels_per_frame:
            share = int(self.max_video_tokens * self.cell * self.cell * 0.9) * _PAIR // frames
            most = max(min(most, share), int(self.min_pixels * 1.05))
        return self._fitted(width, height, 1, 1, most)

    def _taken(self, clip: Frames) -> Frames:
        """The frames that the processor encodes."""
        return clip

    def _bookkeeping(self, clip: Frames) -> int:
        return 0

    def cost(self, clip: Frames) -> VideoCost:
        taken = self._taken(clip)
        frames = len(taken.indices)
        try:
            rows, columns = self._grid(clip.width, clip.height, frames)
        except ValueError as error:
            return clip.cost(frames, error=error.args[0])
        embeddings = math.ceil(frames / _PAIR) * rows * columns
        length = embeddings + self._bookkeeping(taken)
        return clip.cost(frames, grid=(rows, columns), embeddings=embeddings, length=length)

    def ids(self, clip: Frames, tokenizer: "Tokenizer") -> list[int]:
        return tokenizer.encode(_PAD) * self.cost(clip).embeddings


def _stamp(indices: Sequence[int], fps: float, pair: int) -> str:
    """The time between a pair's two frames. An odd last frame is paired with itself."""
    first, second = indices[_PAIR * pair], indices[min(_PAIR * pair + 1, len(indices) - 1)]
    return f"{(first / fps + second / fps) / 2:.1f}"


@dataclass(frozen=True)
class Qwen3Video(Qwen2Video):
    """The pixels hold for all frames together, and each pair is led by its time."""

    min_pixels: int = 4096
    max_pixels: int = 25165824
    patch_size: int = 16
    max_video_tokens: int = 768
    num_frames: int = 0  # 0: by `fps`
    # The pixels of the two frames that vLLM's profiler makes, and those to which it scales them.
    profiled_pixels: tuple[int, int] = (25165824, 25165824)
    stamp_tokens: int = 6  # in "<0.2 seconds>"; each further digit is one more

    settings = (*Qwen2Video.settings, "num_frames")
    loader = "qwen3_vl"

    def for_tokenizer(self, count_tokens: Callable[[str], int]) -> Self:
        return replace(self, stamp_tokens=count_tokens("<0.2 seconds>"))

    def from_file(self, settings: Mapping[str, Any]) -> Self:
        rule = super().from_file(settings)
        return replace(rule, profiled_pixels=(rule.max_pixels, rule.max_pixels))

    @property
    def takes_max_pixels(self) -> bool:
        """The processor knows only `size`. Later releases turn max_pixels into that."""
        return self.release.qwen3_video_follows_processor

    def configured(self, kwargs: Mapping[str, Any]) -> Self:
        whole, sized = self.from_file(kwargs), self.from_file(_without_pixels(kwargs))
        profiled = {
            "file": self.profiled_pixels,
            "size": (sized.max_pixels, whole.max_pixels),
            "max_pixels": (whole.max_pixels, whole.max_pixels),
        }
        rule = whole if self.takes_max_pixels else sized
        return replace(rule, profiled_pixels=profiled[self.release.qwen3_profiles_video_by])

    @property
    def processor_replaces(self) -> str:
        keeps_wrapper = Version("5.10") <= self.transformers < Version("5.25")
        return self.marker if keeps_wrapper else self.placeholder

    @property
    def vllm_replaces(self) -> str:
        follows = self.release.qwen3_video_follows_processor
        return self.processor_replaces if follows else self.placeholder

    def _grid(self, width: int, height: int, frames: int) -> tuple[int, int]:
        cell, most = self.cell, self.max_pixels
        rounds_up = Version("5") <= self.transformers < Version("5.15")
        if frames < _PAIR and not rounds_up:
            raise ValueError(say("upstream.too-few-frames", frames=frames, minimum=_PAIR))
        if min(width, height) < cell:
            if self.transformers < Version("5.15"):
                raise ValueError(
                    say("upstream.side-too-small-or", height=height, width=width, cell=cell)
                )
            scale = cell / min(width, height)
            width, height = int(width * scale), int(height * scale)
        if self.cap_pixels_per_frame:
            share = min(self.max_video_tokens * cell**2, most // frames)
            most = max(share, int(self.min_pixels * 1.05)) * frames
        pairs = math.ceil(frames / _PAIR) if rounds_up else round(frames / _PAIR)
        return self._fitted(width, height, frames, pairs * _PAIR, most)

    def sampled_count(self, total: int, file_fps: float) -> int:
        wanted = int(total / file_fps * self.fps)
        return min(max(wanted, self.min_frames), self.max_frames, total)

    def _taken(self, clip: Frames) -> Frames:
        if not clip.may_resample:
            return clip
        total = len(clip.indices)
        count = self.num_frames or self.sampled_count(total, clip.fps)
        indices = tuple(np.linspace(0, total - 1, count).round().astype(int).tolist())
        # The first release with this model times the frames by the rate at which it samples them.
        is_first = self.release.video_loader == "num_frames"
        return replace(clip, indices=indices, fps=self.fps if is_first else clip.fps)

    def _bookkeeping(self, clip: Frames) -> int:
        pairs = range(math.ceil(len(clip.indices) / _PAIR))

        def digits(pair: int) -> int:
            return len(_stamp(clip.indices, clip.fps, pair)) - len(".0")

        further = range(2, digits(pairs[-1]) + 1)
        longer = sum(len(pairs) - bisect_left(pairs, count, key=digits) for count in further)
        return len(pairs) * (self.stamp_tokens + len((_START, _END))) + longer

    def ids(self, clip: Frames, tokenizer: "Tokenizer") -> list[int]:
        taken, (rows, columns) = self._taken(clip), self.cost(clip).grid
        start, pad, end = tokenizer.encode(self.placeholder)
        ids = []
        for pair in range(math.ceil(len(taken.indices) / _PAIR)):
            stamp = ["<", *_stamp(taken.indices, taken.fps, pair), " seconds", ">"]
            ids += [*tokenizer.encode_words(stamp), start, *[pad] * (rows * columns), end]
        return ids

    def tensor_bytes(self, cost: VideoCost) -> int:
        """Three bytes a pixel, since the GPU normalises them, and as much again to join videos."""
        return 2 * cost.embeddings * _PAIR * self.cell**2 * 3
