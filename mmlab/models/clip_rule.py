"""How a model turns a video or a sound into tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mmlab.core.media import Audio, AudioCost, VideoCost

if TYPE_CHECKING:
    from mmlab.models.tokenizers import Tokenizer

FRAMES_FPS = 2.0  # what vLLM assumes of frames that come without their times


@dataclass(frozen=True)
class Frames:
    """A video as vLLM's loader hands it to the processor."""

    width: int
    height: int
    indices: Sequence[int]  # of the file's frames; a range or a tuple
    fps: float = FRAMES_FPS  # by which an index becomes a time
    file_frames: int = 0  # 0 where there is no file
    may_resample: bool = False  # they are the whole file, so the processor may sample by itself

    def cost(self, frames: int, **counts: Any) -> VideoCost:
        sampling: dict[str, Any] = {
            "file_frames": self.file_frames,
            "loaded_frames": len(self.indices),
        }
        return VideoCost(self.width, self.height, frames, **counts, **sampling)


Received = Frames | Audio


class ClipRule:
    """One modality of one model, under given settings: a formula, or the model's processor."""

    @property
    def marker(self) -> str:
        """The token that stands for a clip until it is expanded."""
        raise NotImplementedError

    @property
    def placeholder(self) -> str:
        """What vLLM's string format and the template write for a clip."""
        return self.marker

    @property
    def embedding_token(self) -> str:
        return self.marker

    @property
    def vllm_replaces(self) -> str:
        """The text that gives way to the clip's tokens: the marker, or the whole placeholder."""
        return self.marker

    @property
    def processor_replaces(self) -> str:
        return self.marker

    def cost(self, clip: Any) -> VideoCost | AudioCost:
        """Of a `Frames` or an `Audio`, by the rule's modality."""
        raise NotImplementedError

    def ids(self, clip: Any, tokenizer: "Tokenizer") -> list[int]:
        raise NotImplementedError

    def tensor_bytes(self, cost: VideoCost) -> int:
        """What vLLM counts against VLLM_MAX_MEDIA_PREPROCESSING_BYTES, where it does."""
        return 0
