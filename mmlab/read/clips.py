"""Reads videos and audio in any form that users have them, and media of any modality."""

import io
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from mmlab.core import limits
from mmlab.core.errors import MmlabError, clip
from mmlab.core.media import Audio, Medium, Video
from mmlab.core.messages import say
from mmlab.core.secrets import redact
from mmlab.core.storage import remember_input
from mmlab.read.images import (
    ELIDED,
    check_media_count,
    decode_base64,
    is_count,
    is_size,
    read_image,
)

# Only formats that hold their own data: a playlist would open other files and URLs.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,ivf,h264,hevc,m4v,yuv4mpegpipe,"
    "wav,w64,mp3,flac,aac,aiff,caf,amr"
)
_SIZES = {"video": "1280x720x32", "audio": "30s"}
_MICROSECONDS = 1_000_000


def _size(source: bytes | str) -> int:
    return len(source) if isinstance(source, bytes) else os.path.getsize(source)


def _damaged(name: str, modality: str, why: str) -> MmlabError:
    if modality == "video":
        return MmlabError(say("read.damaged-video", name=name, why=why))
    return MmlabError(say("read.damaged-audio", name=name, why=why))


def _too_large(name: str, modality: str, why: str) -> MmlabError:
    return MmlabError(say("read.clip-too-large", name=name, why=why, example=_SIZES[modality]))


@contextmanager
def _open_stream(source: bytes | str, name: str, modality: str) -> Iterator[tuple[Any, Any]]:
    """Open the container, and yield it with its first stream of this modality."""
    import av

    if isinstance(source, str) and not os.path.isfile(source):
        raise MmlabError(say("read.no-clip-file", source=clip(source), example=_SIZES[modality]))
    if _size(source) > limits.CLIP_BYTES:
        raise _too_large(name, modality, say("read.clip-over-bytes", gib=limits.CLIP_BYTES >> 30))
    if not _size(source):
        raise _damaged(name, modality, say("read.clip-empty"))
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    try:
        with (
            io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file,
            av.open(file, "r", container_options=options, metadata_errors="ignore") as container,
        ):
            streams = getattr(container.streams, modality)
            if not streams or streams[0].codec_context is None:
                raise _damaged(name, modality, say("read.clip-no-stream", modality=modality))
            yield container, streams[0]
    except PermissionError as error:
        raise MmlabError(say("read.no-permission", name=name)) from error
    except (av.FFmpegError, OSError, ValueError) as error:
        raise _damaged(name, modality, say("read.clip-unreadable")) from error


def _packets(container: Any, stream: Any) -> Iterator[Any]:
    return (packet for packet in container.demux(stream) if packet.size)


def _last_time(container: Any, start: int) -> float:
    """Return when the data end, in seconds. An audio track may outlast the picture."""
    container.seek(start)
    times = (
        float((packet.pts + (packet.duration or 0)) * packet.time_base)
        for packet in _packets(container, list(container.streams))
        if packet.pts is not None
    )
    return max(times, default=0)


def _is_truncated(container: Any) -> bool:
    """Return whether the data end well before the time that the header gives."""
    if not container.duration:
        return False
    start = container.start_time or 0
    end = start + container.duration
    wanted = (end - max(_MICROSECONDS, container.duration / 10)) / _MICROSECONDS
    # A file without an index may not find its end, so it is read through before it is blamed.
    return bool(_last_time(container, end) < wanted and _last_time(container, start) < wanted)


def _with_source(source: bytes | str, name: str) -> dict[str, Any]:
    return {"name": name, "data" if isinstance(source, bytes) else "path": source}


def _count_frames(source: bytes | str, name: str) -> int:
    """Count the frames of a streamed recording, whose header gives no length."""
    if _size(source) > limits.FILE_BYTES:
        why = say("read.clip-uncountable", mib=limits.FILE_BYTES >> 20)
        raise _too_large(name, "video", why)
    with _open_stream(source, name, "video") as (container, stream):
        return sum(1 for _ in _packets(container, stream))


def video_header(source: bytes | str, name: str) -> Video:
    """Return the numbers that OpenCV gives vLLM. It too trusts the header, and rotates a video."""
    with _open_stream(source, name, "video") as (container, stream):
        if max(stream.width, stream.height) > limits.VIDEO_SIDE:
            size_text, most = f"{stream.width}×{stream.height}", limits.VIDEO_SIDE
            raise MmlabError(say("read.video-too-wide", name=name, size=size_text, most=most))
        first = next(container.decode(stream), None)
        if first is None:
            raise _damaged(name, "video", say("read.clip-no-frame"))
        if _is_truncated(container):
            raise _damaged(name, "video", say("read.clip-truncated"))
        fps = float(stream.average_rate or stream.guessed_rate or 25)
        seconds = (container.duration or 0) / _MICROSECONDS
        frames = stream.frames or math.floor(seconds * fps + 0.5) or _count_frames(source, name)
    if frames > limits.VIDEO_FRAMES:
        raise _too_large(name, "video", say("read.clip-over-frames", most=limits.VIDEO_FRAMES))
    size = (
        (first.height, first.width) if first.rotation % 180 == 90 else (first.width, first.height)
    )
    return Video(*size, frames, fps, **_with_source(source, name))


def audio_header(source: bytes | str, name: str) -> Audio:
    with _open_stream(source, name, "audio") as (container, stream):
        seconds = (container.duration or 0) / _MICROSECONDS
        if stream.duration:
            seconds = float(stream.duration * stream.time_base)
    if seconds <= 0:
        raise _damaged(name, "audio", say("read.clip-no-length"))
    if seconds > limits.AUDIO_SECONDS:
        raise _too_large(name, "audio", say("read.clip-over-seconds", most=limits.AUDIO_SECONDS))
    return Audio(seconds, **_with_source(source, name))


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
    """Read one medium or several."""
    if sources is None:
        return ()
    if is_size(sources) or is_size(sources, dimensions=3) or not isinstance(sources, (list, tuple)):
        sources = [sources]
    check_media_count(len(sources))
    return tuple(map(read_medium, sources))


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
