"""How a model turns a video or an audio clip into tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from mmlab.core.media import Audio, AudioCost, VideoCost
from mmlab.models.tokenizers import Tokenizer


@dataclass(frozen=True)
class Frames:
    """A video as vLLM's loader passes it to the processor."""

    width: int
    height: int
    indices: Sequence[int]  # into the file's frames; a range or a tuple
    fps: float = 2.0  # turns an index into a time; the default is vLLM's for frames without times
    file_frames: int = 0  # 0 if there is no file
    may_resample: bool = False  # these are all of the file's frames, so the processor may sample

    def cost(self, frames: int, **counts: Any) -> VideoCost:
        """Return this video's cost, when the processor encodes `frames` of its frames."""
        counts |= {"file_frames": self.file_frames, "loaded_frames": len(self.indices)}
        return VideoCost(self.width, self.height, frames, **counts)


Received = Frames | Audio


class ClipRule:
    """One modality of one model under given settings: a formula, or the model's processor."""

    loader: ClassVar[str] = "opencv"  # vLLM's name for the way it samples this model's frames

    @property
    def marker(self) -> str:
        """The token that stands for a clip until it is expanded."""
        raise NotImplementedError

    @property
    def placeholder(self) -> str:
        """What vLLM's string format and the chat template write for a clip."""
        return self.marker

    @property
    def embedding_token(self) -> str:
        return self.marker

    @property
    def vllm_replaces(self) -> str:
        """The text that vLLM replaces with the clip's tokens: the marker or the placeholder."""
        return self.marker

    @property
    def processor_replaces(self) -> str:
        """The text that the processor replaces with them."""
        return self.marker

    @property
    def takes_max_pixels(self) -> bool:
        """Whether min_pixels and max_pixels in mm_processor_kwargs apply. `size` always does."""
        return True

    def max_pixels_notes(self, given: Any) -> list[str]:
        """Say what this max_pixels does to a video, if that is not what it does to an image."""
        return []

    def cost(self, clip: Any) -> VideoCost | AudioCost:
        """Return the cost of `Frames` or `Audio`, whichever is this rule's modality."""
        raise NotImplementedError

    def ids(self, clip: Any, tokenizer: Tokenizer) -> list[int]:
        """Return the token ids that the clip expands to."""
        raise NotImplementedError

    def tensor_bytes(self, cost: VideoCost) -> int:
        """Return what vLLM counts against VLLM_MAX_MEDIA_PREPROCESSING_BYTES, if it does."""
        return 0
