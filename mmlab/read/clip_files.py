"""Reads the size and length of a video or an audio file, as vLLM's decoders see them."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmlab.core import limits
from mmlab.core.errors import MmlabError, clip
from mmlab.core.media import Audio, Video
from mmlab.core.messages import say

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
    is_rotated = first.rotation % 180 == 90
    size = (first.height, first.width) if is_rotated else (first.width, first.height)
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
