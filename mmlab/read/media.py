"""Reads videos and audio in any form that users have them, and media of any modality."""

import os
import re
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from mmlab.core import limits
from mmlab.core.errors import MmlabError, clip
from mmlab.core.media import Audio, Medium, Video
from mmlab.core.messages import say
from mmlab.core.secrets import redact
from mmlab.core.storage import remember_input
from mmlab.read.clip_files import audio_header, video_header
from mmlab.read.images import ELIDED, decode_base64, is_count, is_size, listed, read_image

C = TypeVar("C", Video, Audio)
_VIDEO_NAME = re.compile(
    r"(?i)\.(?:mp4|m4v|mov|mkv|webm|avi|mpe?g|m?2?ts|flv|wmv|ogv|3gp|h26[45])$"
)
_AUDIO_NAME = re.compile(r"(?i)\.(?:wav|mp3|flac|ogg|oga|opus|m4a|aac|aiff?)$")
# MP4 and its relatives (but not AVIF or HEIC), Matroska and AVI.
_VIDEO_HEADER = re.compile(rb"(?s).{4}ftyp(?!avi|hei|m[is]f)|\x1aE\xdf\xa3|RIFF.{4}AVI")
_VIDEO_SIZE = re.compile(
    r"(?i)\s*(\d{1,12})\s*[x×*]\s*(\d{1,12})\s*[x×*]\s*(\d{1,12})\s*"
    r"(?:@\s*(jpeg|\d{1,6}(?:\.\d{1,20})?)\s*(?:fps)?\s*)?"
)
_SECONDS = re.compile(r"\s*(\d{1,9}(?:\.\d{1,20})?)\s*s\s*")


def _from_size(width: Any, height: Any, frames: Any) -> Video:
    side, most = limits.VIDEO_SIDE, limits.VIDEO_FRAMES
    if not (is_count(width, side) and is_count(height, side) and is_count(frames, most)):
        size = f"{clip(width)}×{clip(height)}×{clip(frames)}"
        raise MmlabError(say("read.bad-video-size", size=size, side=side, frames=most))
    return Video(int(width), int(height), int(frames))


def _from_text(size: re.Match[str]) -> Video:
    video, rate = _from_size(*map(int, size.groups()[:3])), (size[4] or "").lower()
    if rate == "jpeg":
        return replace(video, stills=True)
    if rate and not 0.001 <= float(rate) <= 1000:
        raise MmlabError(say("read.bad-frame-rate", rate=rate))
    return replace(video, fps=float(rate or 0))


def _from_array(shape: tuple[int, ...]) -> Video:
    """Read frames with their channels last, as NumPy has them, or first, as torch has."""
    frames, *picture = shape
    height, width = picture[:2] if picture[2] in (1, 3, 4) else picture[1:]
    return _from_size(width, height, frames)


def _from_frames(frames: Any) -> Video:
    first = frames[0]
    if len(getattr(first, "shape", ())) == 3:
        return _from_array((len(frames), *first.shape))
    image = read_image(first)
    return _from_size(*image.size, len(frames)) if image.known else Video()


def _from_file(source: Any, kind: type[C], header: Callable[[bytes | str, str], C]) -> C | None:
    """Read bytes, a data URL, a URL or a path. Return None for any other value."""
    if isinstance(source, (bytes, bytearray, memoryview)):
        return header(bytes(source), f"uploaded {kind.modality}")
    if isinstance(source, str):
        if source.startswith("data:"):
            if ELIDED.search(source):
                return kind()
            data = decode_base64(source.partition(",")[2], kind.modality)
            return header(data, f"inline {kind.modality}")
        if source.startswith("file://") and os.path.isfile(source.removeprefix("file://")):
            source = source.removeprefix("file://")
        elif re.match(r"(?i)[a-z][a-z0-9]+://", source):  # on the web, or on the server
            return kind(url=source)
    if isinstance(source, (str, os.PathLike)):
        path = os.path.expanduser(source)
        remember_input(path)
        return header(path, os.path.basename(path))
    return None


def read_video(source: Any) -> Video:
    """Read a size, a path, a data URL, bytes, an array or a list of frames. None is unknown."""
    if source is None or isinstance(source, Video):
        return source or Video()
    if is_size(source, dimensions=3):
        return _from_size(*source)
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], dict):
        source = source[0]  # the LLM class takes frames with their metadata
    if len(getattr(source, "shape", ())) == 4:
        return _from_array(tuple(source.shape))
    if isinstance(source, (list, tuple)) and source and not is_size(source):
        return _from_frames(source)
    if isinstance(source, str) and (size := _VIDEO_SIZE.fullmatch(source)):
        return _from_text(size)
    if isinstance(source, str) and source.lower().startswith("data:video/jpeg"):
        if ELIDED.search(source):
            return Video()
        first, *others = source.split(",")[1:] or [""]
        return replace(_from_frames([decode_base64(first, "video"), *others]), stills=True)
    if video := _from_file(source, Video, video_header):
        return video
    raise MmlabError(say("read.not-a-video", source=clip(source)))


def read_audio(source: Any) -> Audio:
    """Read a length such as "30s", a path, a data URL, bytes, or samples with their rate."""
    if source is None or isinstance(source, Audio):
        return source or Audio()
    if isinstance(source, str) and (length := _SECONDS.fullmatch(source)):
        seconds = float(length[1])
    elif isinstance(source, tuple) and len(source) == 2 and hasattr(source[0], "shape"):
        seconds = max(source[0].shape) / float(source[1] or 16000)
    elif audio := _from_file(source, Audio, audio_header):
        return audio
    else:
        raise MmlabError(say("read.not-audio", source=clip(source)))
    if not 0 < seconds <= limits.AUDIO_SECONDS:
        raise MmlabError(say("read.bad-audio-length", most=limits.AUDIO_SECONDS))
    return Audio(seconds)


READERS: dict[str, Callable[[Any], Medium]] = {
    "image": read_image,
    "video": read_video,
    "audio": read_audio,
}


def is_remote_clip(source: Any) -> bool:
    """Return whether a request's text for a clip is neither a size, data nor a local file."""
    if not isinstance(source, str) or source.startswith("data:"):
        return False
    path = os.path.expanduser(source.removeprefix("file://"))
    return not (_VIDEO_SIZE.fullmatch(source) or _SECONDS.fullmatch(source) or os.path.isfile(path))


def modality_of(source: Any) -> str:
    """Return a source's modality by its form or its name. Nothing is opened."""
    if isinstance(source, (Video, Audio)):
        return source.modality
    if is_size(source, dimensions=3) or len(getattr(source, "shape", ())) == 4:
        return "video"
    if isinstance(source, (bytes, bytearray, memoryview)):
        return "video" if _VIDEO_HEADER.match(source) else "image"
    if not isinstance(source, (str, os.PathLike)):
        return "image"
    text = os.fspath(source)
    if text.startswith("data:"):
        return text[5:10] if text[5:10] in ("video", "audio") else "image"
    name = text.partition("?")[0] if "://" in text else text
    if _VIDEO_SIZE.fullmatch(text) or _VIDEO_NAME.search(name):
        return "video"
    return "audio" if _SECONDS.fullmatch(text) or _AUDIO_NAME.search(name) else "image"


def read_medium(source: Any) -> Medium:
    return READERS[modality_of(source)](source)


def read_media(sources: Any) -> tuple[Medium, ...]:
    return tuple(map(read_medium, listed(sources)))


def fetch_medium(medium: Medium) -> Medium:
    """Download a medium that is only a web URL, within the limits on size and time."""
    import httpx

    if medium.known or not medium.url.lower().startswith("http"):
        return medium
    seconds, data = limits.FETCH_SECONDS, bytearray()
    deadline = time.monotonic() + seconds
    try:
        with httpx.stream("GET", medium.url, timeout=seconds, follow_redirects=True) as reply:
            if reply.is_error:
                raise ValueError(f"HTTP {reply.status_code}")
            for chunk in reply.iter_bytes():
                data += chunk
                if len(data) > limits.FETCH_BYTES:
                    raise ValueError(f"it is over the limit of {limits.FETCH_BYTES >> 20} MiB")
                if time.monotonic() > deadline:
                    raise ValueError(f"it takes more than {seconds} s")
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        url, reason = clip(redact(medium.url)), redact(str(error))
        raise MmlabError(f"Cannot fetch {url}: {reason}. Give its size instead.") from None
    return replace(READERS[medium.modality](bytes(data)), name="", url=medium.url)
