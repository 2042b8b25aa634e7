"""Images, videos and audio, and what each costs in tokens."""

import base64
import io
import mimetypes
import os
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import PIL.Image
import PIL.ImageOps

from mmlab.core import limits
from mmlab.core.errors import MmlabError, clip
from mmlab.core.messages import Text, say
from mmlab.core.storage import Bytes

DAMAGED = (OSError, ValueError, SyntaxError, EOFError, RuntimeError)  # what Pillow raises


@dataclass(frozen=True, kw_only=True)
class Clip:
    """The source of a video or audio clip. A clip without one is only a size."""

    name: str = ""
    url: str = ""
    data: Bytes = field(default=b"", repr=False)
    path: str = field(default="", repr=False)

    modality: ClassVar[str]  # vLLM's name, as in --limit-mm-per-prompt

    @property
    def has_file(self) -> bool:
        return bool(self.data or self.path)

    def size_only(self) -> Self:
        return replace(self, name="", url="", data=b"", path="")

    def embedded(self) -> Self:
        """Return the clip with its file read in, so that a stored copy needs no path."""
        if not self.path:
            return self
        if os.path.getsize(self.path) > limits.FILE_BYTES:
            raise MmlabError(
                f"{self.name} is over the limit of {limits.FILE_BYTES >> 20} MiB. Shorten it."
            )
        return replace(self, data=Path(self.path).read_bytes(), path="")

    def data_url(self) -> str:
        if not self.has_file:
            raise MmlabError(f"The {self.modality} {self} has no file to send. Give it as a file.")
        mime = mimetypes.guess_type(self.name)[0] or f"{self.modality}/mp4"
        return f"data:{mime};base64,{base64.b64encode(self.embedded().data).decode()}"


@dataclass(frozen=True)
class Video(Clip):
    """A video's size as it is shown. 0 × 0 means unknown.

    With an `fps`, `frames` are all that the file holds, and vLLM samples from them. Without, they
    are the frames that reach the processor.
    """

    width: int = 0
    height: int = 0
    frames: int = 0
    fps: float = 0.0
    stills: bool = False  # sent as a list of JPEGs, of which vLLM takes the first

    modality: ClassVar[str] = "video"

    @property
    def size(self) -> tuple[int, int, int]:
        return self.width, self.height, self.frames

    @property
    def known(self) -> bool:
        return self.width > 0

    @property
    def spelled(self) -> str | None:
        """The short form that `read_video` reads as a video of this size, or else its URL."""
        if not self.known:
            return self.url or None
        size = f"{self.width}x{self.height}x{self.frames}"
        if self.stills:
            return f"{size}@jpeg"
        return f"{size}@{self.fps!r}".removesuffix(".0") if self.fps else size

    def __str__(self) -> str:
        if not self.known:
            return "of unknown size"
        rate = f" at {self.fps:.4g} fps" if self.fps else ""
        return f"{self.width}×{self.height}×{self.frames}{rate}"


@dataclass(frozen=True)
class Audio(Clip):
    """An audio clip's length. 0 means unknown."""

    seconds: float = 0.0

    modality: ClassVar[str] = "audio"

    @property
    def known(self) -> bool:
        return self.seconds > 0

    @property
    def spelled(self) -> str | None:
        """The short form that `read_audio` reads as audio of this length, or else its URL."""
        return f"{self.seconds!r}s" if self.known else self.url or None

    def __str__(self) -> str:
        return f"{self.seconds:.4g} s" if self.known else "of unknown length"


@dataclass(frozen=True)
class Image:
    """An image's stored size, and its file where there is one. 0 × 0 means unknown."""

    width: int = 0
    height: int = 0
    rotated: bool = False  # its EXIF tag asks for a quarter turn
    name: str = ""
    url: str = ""
    data: Bytes = field(default=b"", repr=False)
    path: str = field(default="", repr=False)

    modality: ClassVar[str] = "image"  # vLLM's name, as in --limit-mm-per-prompt

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def known(self) -> bool:
        return self.width > 0

    @property
    def has_pixels(self) -> bool:
        return bool(self.data or self.path)

    def size_only(self) -> "Image":
        return Image(self.width, self.height, self.rotated)

    def upright(self) -> "Image":
        """Return the image with the size that it has after its EXIF rotation."""
        if not self.rotated:
            return self
        return replace(self, width=self.height, height=self.width, rotated=False)

    def pixels(self, within: int | None = None) -> PIL.Image.Image:
        """Return RGB pixels, scaled down to fit `within`. An image without a file is blank."""
        if not self.known:
            raise MmlabError(
                f"The image {clip(self.url or self.name)} was not fetched. Give it as a file."
            )
        if not self.has_pixels:
            scale = min(1.0, within / max(self.size)) if within else 1.0
            return blank(max(1, round(self.width * scale)), max(1, round(self.height * scale)))
        try:
            with open_picture(self.data or self.path) as file:
                is_rotated = file.size != self.size
                if within:
                    file.draft("RGB", (within, within))
                picture = to_rgb(PIL.ImageOps.exif_transpose(file) if is_rotated else file)
        except DAMAGED as error:
            raise MmlabError(f"Cannot decode {self.name or 'the image'}: {error}") from error
        if within:
            picture.thumbnail((within, within))
        return picture

    def embedded(self) -> "Image":
        """Return the image with its file read in, so that a stored copy needs no path."""
        return replace(self, data=Path(self.path).read_bytes(), path="") if self.path else self

    def data_url(self) -> str:
        data = self.embedded().data or to_png(self.pixels())
        with open_picture(data) as file:
            mime = file.get_format_mimetype() or "image/png"
        return f"data:{mime};base64,{base64.b64encode(data).decode()}"

    def __str__(self) -> str:
        return f"{self.width}×{self.height}" if self.known else "of unknown size"


def to_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Return the picture in RGB, with white behind anything transparent."""
    if picture.mode.startswith("I"):  # 16-bit grey would clip to white
        picture = picture.convert("I").point(lambda value: value * (1 / 257))
    if picture.has_transparency_data:
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def blank(width: int, height: int) -> PIL.Image.Image:
    """Return a plain stand-in for an image of which only the size matters."""
    if width * height > 2 * (PIL.Image.MAX_IMAGE_PIXELS or 2**62):
        raise MmlabError(f"{width}×{height} is more pixels than Pillow opens. Use a smaller image.")
    return PIL.Image.new("RGB", (width, height), (176, 196, 214))


def to_png(picture: PIL.Image.Image) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def open_picture(source: bytes | str) -> Any:
    """Open a file's bytes or its path with Pillow, without its warnings."""
    with warnings.catch_warnings(action="ignore"):  # large images, odd EXIF
        return PIL.Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)


Medium = Image | Video | Audio


class _Tokens:
    """What the costs of all media have in common."""

    embeddings: int
    length: int  # all tokens that replace the medium's marker; 0 if the processor rejects it

    @property
    def bookkeeping(self) -> int:
        """Separators, newlines, time stamps and other tokens that carry no embedding."""
        return self.length - self.embeddings

    def _token_sum(self) -> str:
        embeddings, bookkeeping = self.embeddings, self.bookkeeping
        return f"{embeddings} embeddings + {bookkeeping} bookkeeping = {self.length} tokens"


@dataclass(frozen=True)
class ImageCost(_Tokens):
    """An image's tokens. `error` says why the processor rejects it, if it does."""

    width: int
    height: int
    grid: tuple[int, int]
    embeddings: int
    length: int
    error: str | None = None
    name: str = ""

    modality: ClassVar[str] = Image.modality

    @property
    def size_text(self) -> str:
        return f"{self.width}×{self.height}"

    @property
    def label(self) -> Text:
        return say("media.image", width=self.width, height=self.height)

    def __str__(self) -> str:
        if self.error:
            return f"{self.size_text}: {self.error}"
        return f"{self.size_text}: grid {self.grid[0]} × {self.grid[1]}, {self._token_sum()}"


@dataclass(frozen=True)
class VideoCost(_Tokens):
    """A video's tokens. `frames` are those that are encoded, and `grid` is that of one frame."""

    width: int
    height: int
    frames: int
    grid: tuple[int, int] = (0, 0)
    embeddings: int = 0
    length: int = 0
    error: str | None = None
    name: str = ""
    file_frames: int = 0  # all that the file has; 0 if the frames were given directly
    loaded_frames: int = 0  # those that vLLM decodes, of which the processor may take fewer

    modality: ClassVar[str] = Video.modality

    @property
    def size_text(self) -> str:
        return f"{self.width}×{self.height}×{self.frames}"

    @property
    def label(self) -> Text:
        size = {"width": self.width, "height": self.height, "frames": self.frames}
        if self.file_frames > self.frames:
            return say("media.sampled-video", **size, file_frames=self.file_frames)
        return say("media.video", **size)

    def __str__(self) -> str:
        return f"{self.label}: {self.error or self._token_sum()}"


@dataclass(frozen=True)
class AudioCost(_Tokens):
    """An audio clip's tokens."""

    seconds: float
    embeddings: int = 0
    length: int = 0
    error: str | None = None
    name: str = ""

    modality: ClassVar[str] = Audio.modality
    width: ClassVar[int] = 0  # it has no picture
    height: ClassVar[int] = 0
    grid: ClassVar[tuple[int, int]] = (0, 0)

    @property
    def size_text(self) -> str:
        return f"{self.seconds:.4g} s"

    @property
    def label(self) -> Text:
        return say("media.audio", seconds=self.seconds)

    def __str__(self) -> str:
        return f"{self.label}: {self.error or self._token_sum()}"


Cost = ImageCost | VideoCost | AudioCost
