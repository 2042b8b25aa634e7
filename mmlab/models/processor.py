"""Counts media tokens by running any model's own Hugging Face processor, once per size."""

import json
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from mmlab.core import limits
from mmlab.core.errors import MmlabError, NotCovered
from mmlab.core.media import Audio, AudioCost, VideoCost, blank
from mmlab.core.messages import say
from mmlab.core.progress import reporting
from mmlab.models.clip_rule import ClipRule, Frames, Received
from mmlab.models.family import CostGrid, Family, Ints
from mmlab.models.tokenizers import ProcessorTokenizer, Tokenizer

_PROBES: dict[str, Received] = {"video": Frames(448, 448, range(4)), "audio": Audio(4.0)}
_PROBE_SIZE = (448, 448)
_PARTS = {"video": ("video_processor",), "audio": ("feature_extractor", "audio_processor")}
Expansion = tuple[int, ...] | str  # the ids that replace a marker, or the processor's error


def _expand(processor: Any, marker: str, kwargs: str, **media: Any) -> Expansion:
    """Run a processor on one marker and its media. `kwargs` is JSON."""
    options = {"add_special_tokens": False, **json.loads(kwargs), **media}
    try:
        with warnings.catch_warnings(action="ignore"):
            output = processor(text=[marker], **options)
    except (ValueError, RuntimeError, ArithmeticError) as error:
        return str(error) or type(error).__name__
    except Exception as error:  # not about this input: the processor or its settings are broken
        raise NotCovered(say("models.processor-fails", reason=repr(error))) from error
    return tuple(map(int, output["input_ids"][0]))


def _most_common_id(probe: Expansion, modality: str) -> int:
    """Return the most common id in an ordinary input's expansion. It may not be the marker's."""
    if isinstance(probe, str):
        raise NotCovered(say("models.processor-rejects-probe", modality=modality, reason=probe))
    return Counter(probe).most_common(1)[0][0]


def part_for(processor: Any, modality: str) -> Any:
    """Return the part of a processor that handles a modality, or None."""
    parts = (getattr(processor, name, None) for name in _PARTS[modality])
    part = next(filter(None, parts), None)
    return part if modality == "video" or hasattr(part, "sampling_rate") else None


def marker_for(processor: Any, modality: str) -> str:
    """Return the processor's marker for a modality, or "" if it names none."""
    for owner in (processor, processor.tokenizer):
        if token := getattr(owner, f"{modality}_token", None):
            return str(token)
    return ""


def _metadata(clip: Frames) -> Any:
    from transformers.video_utils import VideoMetadata

    total = clip.file_frames or len(clip.indices)
    return VideoMetadata(
        total_num_frames=total,
        fps=clip.fps,
        duration=total / clip.fps,
        frames_indices=list(clip.indices),
    )


def _video_inputs(clip: Frames) -> dict[str, Any]:
    frames, limit = len(clip.indices), limits.PROCESSED_PIXELS
    if frames * clip.height * clip.width > limit:
        size = {"frames": frames, "width": clip.width, "height": clip.height}
        raise NotCovered(say("models.too-many-pixels", limit=limit, **size))
    return {
        "videos": [np.zeros((frames, clip.height, clip.width, 3), np.uint8)],
        "video_metadata": [_metadata(clip)],
        "do_sample_frames": False,
    }


@lru_cache(maxsize=1024)
def _expand_clip(rule: "ProcessorClips", clip: Received) -> Expansion:
    if isinstance(clip, Frames):
        return _expand(rule.processor, rule.marker, rule.kwargs, **_video_inputs(clip))
    rate = part_for(rule.processor, "audio").sampling_rate
    samples = np.zeros(max(1, round(clip.seconds * rate)), np.float32)
    return _expand(rule.processor, rule.marker, rule.kwargs, audio=[samples], sampling_rate=rate)


@dataclass(frozen=True)
class ProcessorClips(ClipRule):
    processor: Any
    modality: str
    kwargs: str = "{}"  # as JSON, to be hashable
    always_samples: bool = False  # because no vLLM loader samples the frames first

    @property
    def marker(self) -> str:
        return marker_for(self.processor, self.modality)

    @property
    def embedding_token(self) -> str:
        return str(self.processor.tokenizer.convert_ids_to_tokens(self._embedding_id))

    @cached_property
    def _embedding_id(self) -> int:
        probe = _expand_clip(replace(self, kwargs="{}"), _PROBES[self.modality])
        token = _most_common_id(probe, self.modality)
        if len(probe) == 1:
            raise NotCovered(say("models.marker-not-expanded", modality=self.modality))
        return token

    def _sampled(self, clip: Received) -> Received:
        """Return the frames that the processor would pick, so that only those are allocated."""
        if not isinstance(clip, Frames) or not clip.may_resample:
            return clip
        part, kwargs = self.processor.video_processor, json.loads(self.kwargs)
        if not (self.always_samples or kwargs.get("do_sample_frames", part.do_sample_frames)):
            return clip
        given = {name: kwargs[name] for name in ("fps", "num_frames") if name in kwargs}
        defaults = {name: getattr(part, name, None) for name in ("fps", "num_frames")}
        indices = part.sample_frames(metadata=_metadata(clip), **(given or defaults))
        return replace(clip, indices=tuple(map(int, indices)))

    def cost(self, clip: Received) -> VideoCost | AudioCost:
        try:
            sampled = self._sampled(clip)
            ids = _expand_clip(self, sampled)
        except ValueError as error:  # the video is too short to sample
            sampled, ids = clip, str(error)
        counts: dict[str, Any] = {"error": ids}
        if not isinstance(ids, str):
            counts = {"embeddings": ids.count(self._embedding_id), "length": len(ids)}
        if isinstance(clip, Frames) and isinstance(sampled, Frames):
            return clip.cost(len(sampled.indices), **counts)
        assert isinstance(clip, Audio)
        return AudioCost(clip.seconds, **counts)

    def ids(self, clip: Received, tokenizer: Tokenizer) -> list[int]:
        return list(map(int, _expand_clip(self, self._sampled(clip))))


@lru_cache(maxsize=8192)
def _expand_image(family: "ProcessorFamily", width: int, height: int) -> Expansion:
    try:
        image = blank(width, height)
    except MmlabError as too_large:
        return str(too_large)
    return _expand(family.processor, family.marker, family.kwargs, images=[image])


@dataclass(frozen=True)
class ProcessorFamily(Family):
    """A model without a formula."""

    processor: Any = field(default=None, repr=False)
    image_token: str = field(default="", repr=False)
    kwargs: str = field(default="{}", repr=False)  # as JSON, to be hashable

    @property
    def marker(self) -> str:
        return self.image_token

    @cached_property
    def embedding_token(self) -> str:
        if not self.marker:
            return ""
        probe = _expand_image(replace(self, kwargs="{}"), *_PROBE_SIZE)
        return str(self.processor.tokenizer.convert_ids_to_tokens(_most_common_id(probe, "image")))

    def takes(self, modality: str, config: Mapping[str, Any]) -> bool | None:
        if part_for(self.processor, modality) and marker_for(self.processor, modality):
            return True
        # For a model with remote code, vLLM often has its own processor, which accepts more.
        is_stock = type(self.processor).__module__.startswith("transformers.")
        return False if is_stock and not any(modality in key for key in config) else None

    def own_tokenizer(self) -> Tokenizer:
        return ProcessorTokenizer(self.processor.tokenizer)

    def configured(self, kwargs: Mapping[str, Any]) -> Self:
        merged = json.loads(self.kwargs) | dict(kwargs)
        return replace(self, kwargs=json.dumps(merged, default=str)) if kwargs else self

    def unknown_settings(self, kwargs: Mapping[str, Any]) -> list[str]:
        return []

    def notes(self) -> tuple[str, ...]:
        return (say("models.counted-by-processor"),)

    def costs(self, width: Ints, height: Ints) -> CostGrid:
        widths, heights = np.broadcast_arrays(width, height)
        embedding = self.processor.tokenizer.convert_tokens_to_ids(self.embedding_token)
        counts = np.zeros((2, widths.size), np.int64)
        with reporting(widths.size > 8) as report:
            for index, size in enumerate(zip(widths.flat, heights.flat, strict=True)):
                report("Running the processor", index / widths.size)
                if not isinstance(ids := _expand_image(self, int(size[0]), int(size[1])), str):
                    counts[:, index] = ids.count(embedding), len(ids)
        embeddings, length = counts.reshape(2, *widths.shape)
        return CostGrid(np.sign(length), np.sign(length), embeddings, length)

    def refusal(self, width: int, height: int) -> str:
        error = _expand_image(self, width, height)
        assert isinstance(error, str)
        return error

    def expansion(self, width: int, height: int) -> str:
        tokenizer = self.own_tokenizer()
        return tokenizer.decode(self.expansion_ids(width, height, tokenizer))

    def expansion_ids(self, width: int, height: int, tokenizer: Tokenizer) -> list[int]:
        return list(map(int, _expand_image(self, width, height)))


def _image_token(processor: Any, config: Mapping[str, Any]) -> str:
    if not hasattr(processor, "image_processor") and part_for(processor, "audio"):
        return ""  # an audio-only model
    if marker := marker_for(processor, "image"):
        return marker
    token = config.get("image_token_id") or config.get("image_token_index")
    if token is None:
        raise NotCovered(say("models.no-image-token"))
    return str(processor.tokenizer.convert_ids_to_tokens(token))


@lru_cache(maxsize=8)
def load_processor(
    folder: Path, signature: str, trust_remote_code: bool
) -> tuple[ProcessorFamily, dict[str, Any]]:
    """Return the family, and the text config with its class's defaults filled in."""
    try:
        import transformers
    except ImportError as error:
        raise NotCovered(say("models.needs-transformers")) from error
    options = {"trust_remote_code": trust_remote_code}
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        processor = transformers.AutoProcessor.from_pretrained(folder, **options)
        config = transformers.AutoConfig.from_pretrained(folder, **options)
        family = ProcessorFamily(processor, _image_token(processor, config.to_dict()))
    except NotCovered:
        raise
    except Exception as error:  # each processor class fails in its own way
        reason = " ".join(str(error).split())[:200]
        raise NotCovered(say("models.processor-does-not-load", reason=reason)) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    return family, config.get_text_config().to_dict()
