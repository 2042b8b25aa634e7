"""Videos and sounds in any form that users have them. A web address is never fetched here."""

import base64
import binascii
import numbers
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from mmlab.core import limits
from mmlab.core.errors import MmlabError, clip
from mmlab.core.media import Audio, Medium, Video
from mmlab.core.storage import remember_input
from mmlab.read.clip_files import audio_header, video_header
from mmlab.read.images import check_image_count, is_size, read_image

C = TypeVar("C", Video, Audio)
VIDEO_NAME = re.compile(
    r"(?i)\.(?:mp4|m4v|mov|mkv|webm|avi|mpe?g|m2?ts|ts|flv|wmv|ogv|3gp|h26[45])$"
)
AUDIO_NAME = re.compile(r"(?i)\.(?:wav|mp3|flac|ogg|oga|opus|m4a|aac|aiff?)$")
_VIDEO_SIZE = re.compile(
    r"(?i)\s*(\d{1,12})\s*[x×*]\s*(\d{1,12})\s*[x×*]\s*(\d{1,12})\s*"
    r"(?:@\s*(jpeg|\d{1,6}(?:\.\d{1,20})?)\s*(?:fps)?\s*)?"
)
_SECONDS = re.compile(r"\s*(\d{1,9}(?:\.\d{1,20})?)\s*s\s*")
_ELIDED = re.compile(r"\.\.\.|[…<{$]")


def _sized(width: Any, height: Any, frames: Any) -> Video:
    sides = ((width, limits.VIDEO_SIDE), (height, limits.VIDEO_SIDE), (frames, limits.VIDEO_FRAMES))
    for value, most in sides:
        whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        if not whole or not 1 <= value <= most:
            raise MmlabError(
                f"{clip(width)}×{clip(height)}×{clip(frames)} is not a video size: width and "
                f"height are whole numbers from 1 to {limits.VIDEO_SIDE:,}, and frames from 1 to "
                f"{limits.VIDEO_FRAMES:,}."
            )
    return Video(int(width), int(height), int(frames))


def _is_video_size(value: object) -> bool:
    return (
        isinstance(value, (tuple, list))
        and len(value) == 3
        and all(isinstance(each, numbers.Number) for each in value)
    )


def _from_text(size: re.Match[str]) -> Video:
    video, rate = _sized(*map(int, size.groups()[:3])), (size[4] or "").lower()
    if rate == "jpeg":
        return replace(video, stills=True)
    if rate and not 0.001 <= float(rate) <= 1000:
        raise MmlabError(f"A frame rate is from 0.001 to 1000 a second, not {rate}.")
    return replace(video, fps=float(rate or 0))


def _from_array(shape: tuple[int, ...]) -> Video:
    """Frames with their channels last, as NumPy has them, or first, as torch has."""
    frames, *picture = shape
    height, width = picture[:2] if picture[2] in (1, 3, 4) else picture[1:]
    return _sized(width, height, frames)


def _from_frames(frames: Any) -> Video:
    first = frames[0]
    if len(getattr(first, "shape", ())) == 3:
        return _from_array((len(frames), *first.shape))
    image = read_image(first)
    return _sized(*image.size, len(frames)) if image.known else Video()


def _decoded(text: str, modality: str) -> bytes:
    try:
        return base64.b64decode(text + "==")
    except (binascii.Error, ValueError) as error:
        raise MmlabError(f"The {modality} is not valid base64. Paste all of it.") from error


def _from_file(source: Any, kind: type[C], header: Callable[[bytes | str, str], C]) -> C | None:
    """What videos and sounds have in common: bytes, a data URL, an address or a path."""
    if isinstance(source, (bytes, bytearray, memoryview)):
        return header(bytes(source), f"uploaded {kind.modality}")
    if isinstance(source, str):
        if source.startswith("data:"):
            if _ELIDED.search(source):
                return kind()
            data = _decoded(source.partition(",")[2], kind.modality)
            return header(data, f"inline {kind.modality}")
        if source.startswith("file://") and os.path.isfile(source[7:]):
            source = source[7:]
        elif re.match(r"(?i)[a-z][a-z0-9]+://", source):  # on the web, or on the server
            return kind(url=source)
    if isinstance(source, (str, os.PathLike)):
        path = os.path.expanduser(source)
        remember_input(path)
        return header(path, os.path.basename(path))
    return None


def read_video(source: Any) -> Video:
    """A size, a path, a data URL, bytes, an array or a list of frames. None is an unknown one."""
    if source is None or isinstance(source, Video):
        return source or Video()
    if _is_video_size(source):
        return _sized(*source)
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], dict):
        source = source[0]  # the LLM class takes frames with their metadata
    if len(getattr(source, "shape", ())) == 4:
        return _from_array(tuple(source.shape))
    if isinstance(source, (list, tuple)) and source and not is_size(source):
        return _from_frames(source)
    if isinstance(source, str) and (size := _VIDEO_SIZE.fullmatch(source)):
        return _from_text(size)
    if isinstance(source, str) and source.lower().startswith("data:video/jpeg"):
        if _ELIDED.search(source):
            return Video()
        stills = source.split(",")[1:] or [""]
        return replace(_from_frames([_decoded(stills[0], "video"), *stills[1:]]), stills=True)
    if video := _from_file(source, Video, video_header):
        return video
    raise MmlabError(f"{clip(source)} is not a video. Give a (width, height, frames) or a path.")


def read_audio(source: Any) -> Audio:
    """A length such as "30s", a path, a data URL, bytes, or samples with their rate."""
    if source is None or isinstance(source, Audio):
        return source or Audio()
    if isinstance(source, str) and (length := _SECONDS.fullmatch(source)):
        seconds = float(length[1])
    elif isinstance(source, tuple) and len(source) == 2 and hasattr(source[0], "shape"):
        seconds = max(source[0].shape) / float(source[1] or 16000)
    elif audio := _from_file(source, Audio, audio_header):
        return audio
    else:
        raise MmlabError(f'{clip(source)} is not a sound. Give a length such as "30s", or a path.')
    if not 0 < seconds <= limits.AUDIO_SECONDS:
        raise MmlabError(f"A sound lasts over 0 and at most {limits.AUDIO_SECONDS:,} seconds.")
    return Audio(seconds)


def is_elsewhere(source: Any) -> bool:
    """Whether a request's text for a clip is no size, no data and no file of this machine."""
    if not isinstance(source, str) or source.startswith("data:"):
        return False
    path = os.path.expanduser(source.removeprefix("file://"))
    return not (_VIDEO_SIZE.fullmatch(source) or _SECONDS.fullmatch(source) or os.path.isfile(path))


def modality_of(source: Any) -> str:
    """By its form or its name; nothing is opened."""
    if isinstance(source, (Video, Audio)):
        return source.modality
    if _is_video_size(source) or len(getattr(source, "shape", ())) == 4:
        return "video"
    if isinstance(source, (bytes, bytearray, memoryview)):
        # MP4 and its kin (but not AVIF or HEIC), Matroska and AVI.
        is_video = re.match(rb"(?s).{4}ftyp(?!avi|hei|m[is]f)|\x1aE\xdf\xa3|RIFF.{4}AVI", source)
        return "video" if is_video else "image"
    if not isinstance(source, (str, os.PathLike)):
        return "image"
    text = os.fspath(source)
    if text.startswith("data:"):
        return text[5:10] if text[5:10] in ("video", "audio") else "image"
    name = text.partition("?")[0] if "://" in text else text
    if _VIDEO_SIZE.fullmatch(text) or VIDEO_NAME.search(name):
        return "video"
    return "audio" if _SECONDS.fullmatch(text) or AUDIO_NAME.search(name) else "image"


def read_medium(source: Any) -> Medium:
    """An image, unless its form or its name says that it is a video or a sound."""
    modality = modality_of(source)
    if modality == "video":
        return read_video(source)
    return read_audio(source) if modality == "audio" else read_image(source)


def read_media(sources: Any) -> tuple[Medium, ...]:
    """One medium or several."""
    if sources is None:
        return ()
    if is_size(sources) or _is_video_size(sources) or not isinstance(sources, (list, tuple)):
        sources = [sources]
    check_image_count(len(sources))
    return tuple(map(read_medium, sources))
