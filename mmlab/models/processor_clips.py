"""Counts video and audio tokens by running any model's own processor, once per size."""

import json
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from mmlab.core import limits
from mmlab.core.errors import NotCovered
from mmlab.core.media import Audio, AudioCost, VideoCost
from mmlab.core.messages import say
from mmlab.models.clip_rule import ClipRule, Frames, Received
from mmlab.models.tokenizers import Tokenizer

_PROBES: dict[str, Received] = {"video": Frames(448, 448, range(4)), "audio": Audio(4.0)}
_PARTS = {"video": ("video_processor",), "audio": ("feature_extractor", "audio_processor")}
Expansion = tuple[int, ...] | str  # the ids that replace a marker, or the processor's error


def expand(processor: Any, marker: str, kwargs: str, **media: Any) -> Expansion:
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


def embedding_id(probe: Expansion, modality: str) -> int:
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
        raise NotCovered(
            say(
                "models.too-many-pixels",
                frames=frames,
                width=clip.width,
                height=clip.height,
                limit=limit,
            )
        )
    return {
        "videos": [np.zeros((frames, clip.height, clip.width, 3), np.uint8)],
        "video_metadata": [_metadata(clip)],
        "do_sample_frames": False,
    }


@lru_cache(maxsize=1024)
def _expand_clip(rule: "ProcessorClips", clip: Received) -> Expansion:
    if isinstance(clip, Frames):
        return expand(rule.processor, rule.marker, rule.kwargs, **_video_inputs(clip))
    rate = part_for(rule.processor, "audio").sampling_rate
    samples = np.zeros(max(1, round(clip.seconds * rate)), np.float32)
    return expand(rule.processor, rule.marker, rule.kwargs, audio=[samples], sampling_rate=rate)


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
        token = embedding_id(probe, self.modality)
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
