"""Qwen2-VL and its successors: one embedding a cell, between `min_pixels` and `max_pixels`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from packaging.version import Version

from mmlab.core.messages import fixed, say
from mmlab.core.releases import Release
from mmlab.models.clip_rule import Frames
from mmlab.models.family import CostGrid, Formula, Ints, Item, content_template, uniform_costs
from mmlab.models.qwen_video import MOST_RATIO, Qwen2Video, Qwen3Video

_NAMES = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_VISION_NAMES = (
    "<|vision_start|>",
    "<|vision_end|>",
    "<|vision_pad|>",
    "<|image_pad|>",
    "<|video_pad|>",
)


def _atoms(first: int) -> dict[str, int]:
    return {name: first + at for at, name in enumerate(_NAMES)} | {
        name: first + 9 + at for at, name in enumerate(_VISION_NAMES)
    }


def _fullest_grid(cells: int) -> tuple[int, int]:
    """The most cells up to `cells` in a shape that the processor takes, near a square."""
    for count in range(max(cells, 1), 0, -1):
        rows = next(side for side in range(math.isqrt(count), 0, -1) if count % side == 0)
        if count / rows**2 <= MOST_RATIO:
            return rows, count // rows
    return 1, 1


@dataclass(frozen=True)
class Qwen2(Formula):
    """Defaults are from the Instruct models' published preprocessor_config.json."""

    min_pixels: int = 3136
    max_pixels: int = 12845056
    patch_size: int = 14
    merge_size: int = 2
    # Before transformers 4.53 a side under one cell is refused, and the word in the error differs.
    small_side_word: str | None = field(default=None, repr=False)
    profiled_pixels: int | None = field(default=None, repr=False)  # in place of max_pixels

    video_formula: Qwen2Video = field(default=Qwen2Video(), repr=False)

    key = "qwen2"
    title = fixed("Qwen2-VL and Qwen2.5-VL")
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_vl", "qwen2_5_vl")
    name_pattern = r"qwen[-_ ]?2(?:[._]?5)?[-_ ]?vl"
    short_names: ClassVar = {
        "qwen25vl": "Qwen/Qwen2.5-VL-7B-Instruct",
        "qwen2vl": "Qwen/Qwen2-VL-7B-Instruct",
    }
    unit = "cell"
    knobs = ("min_pixels", "max_pixels")
    aliases: ClassVar = {"size.shortest_edge": "min_pixels", "size.longest_edge": "max_pixels"}
    marker = embedding_token = "<|image_pad|>"
    turn_token = "<|im_start|>"
    atoms: ClassVar = _atoms(151643)
    byte_level_split = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    default_system: ClassVar[str] = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"

    @property
    def cell(self) -> int:
        return self.patch_size * self.merge_size

    @property
    def video(self) -> Qwen2Video:
        return self.video_formula

    def takes(self, modality: str, config: Mapping[str, Any]) -> bool:
        return modality == "video"

    def for_model(self, name: str, files: Mapping[str, Any]) -> Self:
        """A video has settings of its own, or else those of an image."""
        nested = (files.get("processor_config.json") or {}).get("video_processor")
        own = nested or files.get("video_preprocessor_config.json")
        video = self.video.from_file(own or files.get("preprocessor_config.json") or {})
        if count := files.get("count_tokens"):
            video = video.for_tokenizer(count)
        return replace(super().for_model(name, files), video_formula=video)

    def configured(self, kwargs: Mapping[str, Any]) -> Self:
        if not kwargs:
            return self
        return replace(super().configured(kwargs), video_formula=self.video.configured(kwargs))

    def unknown_settings(self, kwargs: Mapping[str, Any]) -> list[str]:
        known = (*self.video.settings, "size")
        if (kwargs.get("do_sample_frames") or False) is False:
            known += ("do_sample_frames",)
        names = super().unknown_settings(kwargs)
        return [name for name in names if name.removeprefix("videos_kwargs.") not in known]

    def for_versions(self, release: Release, transformers: Version) -> Self:
        self = replace(self, video_formula=self.video.for_versions(release, transformers))
        if not release.qwen_profiles_its_setting:
            return replace(self, profiled_pixels=self.max_pixels)
        if transformers >= Version("4.53"):
            return self
        return replace(self, small_side_word="and" if transformers >= Version("4.51") else "or")

    def notes(self) -> tuple[str, ...]:
        old = say("models.qwen-small-sides", cell=self.cell)
        return (old,) if self.small_side_word else ()

    def costs(self, width: Ints, height: Ints) -> CostGrid:
        cell, pixels = self.cell, width * height
        rounded = [np.rint(side / cell) for side in (height, width)]
        area = rounded[0] * rounded[1] * cell**2
        down, up = np.sqrt(pixels / self.max_pixels), np.sqrt(self.min_pixels / pixels)
        least = 0 if self.small_side_word else 1
        rows, columns = (
            np.where(
                area > self.max_pixels,
                np.maximum(least, np.floor(side / down / cell)),
                np.where(area < self.min_pixels, np.ceil(side * up / cell), plain),
            )
            for side, plain in zip((height, width), rounded, strict=True)
        )
        short = np.minimum(width, height)
        accepted = (np.maximum(width, height) / short <= MOST_RATIO) & (rows * columns > 0)
        if self.small_side_word:
            accepted &= short >= cell
        return uniform_costs(rows, columns, 0, accepted)

    def refusal(self, width: int, height: int) -> str:
        ratio = max(width, height) / min(width, height)
        if self.small_side_word and min(width, height) < self.cell:
            key = (
                "upstream.side-too-small-and"
                if self.small_side_word == "and"
                else "upstream.side-too-small-or"
            )
            return say(key, height=height, width=width, cell=self.cell)
        if ratio > MOST_RATIO:
            return say("upstream.aspect-ratio", limit=MOST_RATIO, ratio=ratio)
        return super().refusal(width, height)

    def expansion(self, width: int, height: int) -> str:
        return self.embedding_token * self.cost(width, height)[2]

    def placeholder(self) -> str:
        return f"<|vision_start|>{self.marker}<|vision_end|>"

    def _fullest(self, cells: int) -> Item:
        rows, columns = _fullest_grid(cells)
        return self.item(columns * self.cell, rows * self.cell)

    def _video(self, release: Release, max_model_len: int, image: int) -> int:
        """Pairs of frames, each pair as large as the largest image."""
        room = max_model_len - image if release.qwen_video_leaves_room_for_image else max_model_len
        pairs = release.qwen_video_frame_pairs
        tokens = max(1, min(room // image, pairs)) * image
        if release.qwen_video_fills_context and (steps := min(-(-room // image), pairs)) > 1:
            smaller = steps * self._fullest(min(room // steps, image)).embeddings
            return smaller if tokens < smaller <= room else tokens
        return tokens

    def profiled(self, release: Release, max_model_len: int) -> tuple[Item, ...]:
        if release.qwen_profiles_a_square:
            image = self.item(9999999, 9999999)
            side = math.isqrt(image.embeddings) * self.cell
            image = image._replace(size=(side, side))
        else:
            profiled = replace(self, max_pixels=self.profiled_pixels or self.max_pixels)
            image = profiled._fullest(profiled.max_pixels // self.cell**2)
        video = self._video(release, max_model_len, max(1, image.embeddings))
        return image, Item("video", video, video)

    @property
    def template(self) -> str:
        return (
            "{% if messages[0]['role'] != 'system' %}" + self.default_system + "{% endif %}"
            "{% for message in messages %}<|im_start|>{{ message['role'] ~ '\\n' }}"
            + content_template(self.placeholder(), video=self.video.placeholder)
            + "<|im_end|>\n{% endfor %}"
            "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
        )

    def _config(self, name: str) -> tuple[str, dict[str, Any]]:
        """The architecture's stem, and the config's other keys."""
        is_first = "2-vl" in name.lower().replace("_", "-")
        return "Qwen2VL" if is_first else "Qwen2_5_VL", {
            "model_type": "qwen2_vl" if is_first else "qwen2_5_vl",
            "max_position_embeddings": 32768 if is_first else 128000,
            "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        }

    def built_in_files(self, name: str) -> dict[str, Any]:
        stem, config = self._config(name)
        ids = {
            "image": "image_pad",
            "video": "video_pad",
            "vision_start": "vision_start",
            "vision_end": "vision_end",
        }
        config |= {f"{key}_token_id": self.atoms[f"<|{token}|>"] for key, token in ids.items()}
        default = type(self)()
        settings = {"patch_size": default.patch_size, "merge_size": 2, "temporal_patch_size": 2}
        return {
            "config.json": config
            | {"architectures": [f"{stem}ForConditionalGeneration"], "torch_dtype": "bfloat16"},
            "tokenizer_config.json": {
                "tokenizer_class": "Qwen2TokenizerFast",
                "eos_token": "<|im_end|>",
                "pad_token": "<|endoftext|>",
            },
            "preprocessor_config.json": settings
            | {
                "image_processor_type": "Qwen2VLImageProcessor",
                "processor_class": f"{stem.replace('Qwen3_5', 'Qwen3VL')}Processor",
                "min_pixels": default.min_pixels,
                "max_pixels": default.max_pixels,
            },
        }


@dataclass(frozen=True)
class Qwen3(Qwen2):
    min_pixels: int = 65536
    max_pixels: int = 16777216
    patch_size: int = 16
    video_formula: Qwen3Video = field(default=Qwen3Video(), repr=False)

    key = "qwen3"
    title = fixed("Qwen3-VL")
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl", "qwen3_vl_moe")
    name_pattern = r"qwen[-_ ]?3[-_ ]?vl"
    short_names: ClassVar = {"qwen3vl": "Qwen/Qwen3-VL-8B-Instruct"}
    default_system = ""

    def unknown_settings(self, kwargs: Mapping[str, Any]) -> list[str]:
        """Its video processor raises on these two, and only some releases keep them from it."""
        nested = ("videos_kwargs.min_pixels", "videos_kwargs.max_pixels")
        return [*super().unknown_settings(kwargs), *(n for n in self._flat(kwargs) if n in nested)]

    def _video(self, release: Release, max_model_len: int, image: int) -> int:
        made, scaled_to = self.video_formula.profiled_pixels
        cells = made // (2 * self.cell**2)
        if release.qwen3_video_has_margin:
            return int(cells * 12.5)
        rows, columns = _fullest_grid(cells)
        frames = Frames(columns * self.cell, rows * self.cell, range(2))
        return replace(self.video_formula, max_pixels=scaled_to).cost(frames).embeddings

    def _config(self, name: str) -> tuple[str, dict[str, Any]]:
        rope = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}
        text = {"max_position_embeddings": 262144, "rope_scaling": rope}
        return "Qwen3VL", {"model_type": "qwen3_vl", "text_config": text}

    def built_in_files(self, name: str) -> dict[str, Any]:
        size = {"shortest_edge": 4096, "longest_edge": Qwen3Video.max_pixels}
        video = {"video_processor_type": "Qwen3VLVideoProcessor", "size": size, "patch_size": 16}
        return super().built_in_files(name) | {"video_preprocessor_config.json": video}


@dataclass(frozen=True)
class Qwen35(Qwen3):
    """The later models share Qwen3-VL's processor, under a larger vocabulary."""

    key = "qwen35"
    title = fixed("Qwen3.5 and later")
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5", "qwen3_5_moe")
    name_pattern = r"qwen[-_ ]?3[._][5-9]"
    short_names: ClassVar = {"qwen35": "Qwen/Qwen3.5-9B"}
    atoms: ClassVar = _atoms(248044)

    @property
    def template(self) -> str:
        return (
            "{% for message in messages %}{% if message['role'] == 'system' %}"
            "{% if not loop.first %}{{ raise_exception('A system message must come first.') }}"
            "{% endif %}{% for part in message['content'] if part['type'] == 'image' %}"
            "{{ raise_exception('A system message cannot hold an image.') }}{% endfor %}"
            "{% endif %}{% endfor %}{% if 'user' not in messages | map(attribute='role') %}"
            "{{ raise_exception('The messages hold no user turn.') }}{% endif %}"
        ) + super().template

    def _config(self, name: str) -> tuple[str, dict[str, Any]]:
        return "Qwen3_5", {
            "model_type": "qwen3_5",
            "text_config": {"max_position_embeddings": 262144},
        }


FAMILIES = (Qwen2(), Qwen3(), Qwen35())
