"""A video or a sound through any model's own processor: each size is really processed, once."""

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


def part_for(processor: Any, modality: str) -> Any:
    """The processor's part for this modality, or None where it has none."""
    parts = (getattr(processor, name, None) for name in _PARTS[modality])
    part = next(filter(None, parts), None)
    return part if modality == "video" or hasattr(part, "sampling_rate") else None


def marker_for(processor: Any, modality: str) -> str:
    owners = (processor, processor.tokenizer)
    return str(next(filter(None, (getattr(each, f"{modality}_token", "") for each in owners)), ""))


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
    shape = (len(clip.indices), clip.height, clip.width, 3)
    if shape[0] * clip.height * clip.width > limits.PROCESSED_PIXELS:
        raise NotCovered(
            say(
                "models.too-many-pixels",
                frames=shape[0],
                width=clip.width,
                height=clip.height,
                limit=limits.PROCESSED_PIXELS,
            )
        )
    return {
        "videos": [np.zeros(shape, np.uint8)],
        "video_metadata": [_metadata(clip)],
        "do_sample_frames": False,
    }


@lru_cache(maxsize=1024)
def _process(rule: "ProcessorClips", clip: Received) -> tuple[int, ...] | str:
    """The ids in place of the marker, or the processor's error."""
    if isinstance(clip, Frames):
        inputs = _video_inputs(clip)
    else:
        rate = part_for(rule.processor, "audio").sampling_rate
        samples = np.zeros(max(1, round(clip.seconds * rate)), np.float32)
        inputs = {"audio": [samples], "sampling_rate": rate}
    options = {"add_special_tokens": False, **json.loads(rule.kwargs), **inputs}
    try:
        with warnings.catch_warnings(action="ignore"):
            output = rule.processor(text=[rule.marker], **options)
    except (ValueError, RuntimeError, ArithmeticError) as error:
        return str(error) or type(error).__name__
    except Exception as error:  # no refusal of this size: the processor or its settings are broken
        raise NotCovered(say("models.processor-fails", reason=repr(error))) from error
    return tuple(map(int, output["input_ids"][0]))


@dataclass(frozen=True)
class ProcessorClips(ClipRule):
    processor: Any
    modality: str
    kwargs: str = "{}"  # as JSON, to be hashable
    always_samples: bool = False  # no loader of vLLM's stands before it

    @property
    def marker(self) -> str:
        return marker_for(self.processor, self.modality)

    @property
    def embedding_token(self) -> str:
        return str(self.processor.tokenizer.convert_ids_to_tokens(self._embedding_id))

    @cached_property
    def _embedding_id(self) -> int:
        """The commonest token of an expansion, which need not be the marker."""
        ids = _process(replace(self, kwargs="{}"), _PROBES[self.modality])
        if isinstance(ids, str):
            raise NotCovered(
                say("models.processor-rejects-probe", modality=self.modality, reason=ids)
            )
        if len(ids) == 1:
            raise NotCovered(say("models.marker-not-expanded", modality=self.modality))
        return Counter(ids).most_common(1)[0][0]

    def _taken(self, clip: Received) -> Received:
        """The processor's own choice of frames is asked first, so that only those are made."""
        if not isinstance(clip, Frames) or not clip.may_resample:
            return clip
        part, kwargs = self.processor.video_processor, json.loads(self.kwargs)
        if not (self.always_samples or kwargs.get("do_sample_frames", part.do_sample_frames)):
            return clip
        given = {name: kwargs[name] for name in ("fps", "num_frames") if name in kwargs}
        own = {name: getattr(part, name, None) for name in ("fps", "num_frames")}
        indices = part.sample_frames(metadata=_metadata(clip), **(given or own))
        return replace(clip, indices=tuple(map(int, indices)))

    def cost(self, clip: Received) -> VideoCost | AudioCost:
        try:
            taken = self._taken(clip)
            ids = _process(self, taken)
        except ValueError as error:  # it cannot sample so short a video
            taken, ids = clip, str(error)
        counts: dict[str, Any] = {"error": ids}
        if not isinstance(ids, str):
            counts = {"embeddings": ids.count(self._embedding_id), "length": len(ids)}
        if isinstance(clip, Frames) and isinstance(taken, Frames):
            return clip.cost(len(taken.indices), **counts)
        assert isinstance(clip, Audio)
        return AudioCost(clip.seconds, **counts)

    def ids(self, clip: Received, tokenizer: Tokenizer) -> list[int]:
        return list(map(int, _process(self, self._taken(clip))))
