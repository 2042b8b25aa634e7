"""The size of a video or sound file, read with PyAV from its header and its two ends."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmlab.core import limits
from mmlab.core.errors import MmlabError, clip
from mmlab.core.media import Audio, Video

# Only formats that hold their own data: a playlist would open other files and addresses.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,ivf,h264,hevc,m4v,yuv4mpegpipe,"
    "wav,w64,mp3,flac,aac,aiff,caf,amr"
)
_SIZES = {"video": "1280x720x32", "audio": "30s"}
_MICROSECONDS = 1_000_000


def _size(source: bytes | str) -> int:
    return len(source) if isinstance(source, bytes) else os.path.getsize(source)


def _damaged(name: str, modality: str, why: str) -> MmlabError:
    usual = "an H.264 MP4" if modality == "video" else "a WAV file"
    return MmlabError(
        f"Cannot read {name} as {modality}: {why}. Copy it again, or save it as {usual}."
    )


def _too_large(name: str, modality: str, why: str) -> MmlabError:
    return MmlabError(f"{name} {why}. Cut it shorter, or give its size, as in {_SIZES[modality]}.")


@contextmanager
def _opened(source: bytes | str, name: str, modality: str) -> Iterator[tuple[Any, Any]]:
    """The container, and its first stream of this modality."""
    import av

    if isinstance(source, str) and not os.path.isfile(source):
        raise MmlabError(
            f"{clip(source)} is neither a file nor a size. "
            f"Write the {modality}'s size as {_SIZES[modality]}."
        )
    if _size(source) > limits.CLIP_BYTES:
        raise _too_large(name, modality, f"is over the limit of {limits.CLIP_BYTES >> 30} GiB")
    if not _size(source):
        raise _damaged(name, modality, "it is empty")
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    try:
        with (
            io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file,
            av.open(file, "r", container_options=options, metadata_errors="ignore") as container,
        ):
            streams = getattr(container.streams, modality)
            if not streams or streams[0].codec_context is None:
                raise _damaged(name, modality, f"it holds no {modality} that FFmpeg decodes")
            yield container, streams[0]
    except PermissionError as error:
        raise MmlabError(f"Cannot read {name}: permission denied.") from error
    except (av.FFmpegError, OSError, ValueError) as error:
        raise _damaged(name, modality, "it is damaged, cut short or of another kind") from error


def _packets(container: Any, stream: Any) -> Iterator[Any]:
    return (packet for packet in container.demux(stream) if packet.size)


def _last_time(container: Any, start: int) -> float:
    """In seconds. A sound track may outlast the picture, so any stream will do."""
    container.seek(start)
    times = (
        float((packet.pts + (packet.duration or 0)) * packet.time_base)
        for packet in _packets(container, list(container.streams))
        if packet.pts is not None
    )
    return max(times, default=0)


def _is_cut_short(container: Any) -> bool:
    """Whether the data end well before the time that the header gives."""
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
    """For a recording that was streamed, whose header gives no length."""
    if _size(source) > limits.FILE_BYTES:
        why = f"gives no length in its header, and is over {limits.FILE_BYTES >> 20} MiB"
        raise _too_large(name, "video", why)
    with _opened(source, name, "video") as (container, stream):
        return sum(1 for _ in _packets(container, stream))


def video_header(source: bytes | str, name: str) -> Video:
    """The numbers that OpenCV gives vLLM: it too trusts the header, and turns a phone's video."""
    with _opened(source, name, "video") as (container, stream):
        if max(stream.width, stream.height) > limits.VIDEO_SIDE:
            why = f"is {stream.width}×{stream.height}, over {limits.VIDEO_SIDE:,} px a side"
            raise MmlabError(f"{name} {why}. Scale it down.")
        first = next(container.decode(stream), None)
        if first is None:
            raise _damaged(name, "video", "it holds no frame")
        if _is_cut_short(container):
            raise _damaged(name, "video", "it ends before its header says, so it was cut short")
        fps = float(stream.average_rate or stream.guessed_rate or 25)
        seconds = (container.duration or 0) / _MICROSECONDS
        frames = stream.frames or math.floor(seconds * fps + 0.5) or _count_frames(source, name)
    if frames > limits.VIDEO_FRAMES:
        raise _too_large(name, "video", f"has more than {limits.VIDEO_FRAMES:,} frames")
    size = (
        (first.height, first.width) if first.rotation % 180 == 90 else (first.width, first.height)
    )
    return Video(*size, frames, fps, **_with_source(source, name))


def audio_header(source: bytes | str, name: str) -> Audio:
    with _opened(source, name, "audio") as (container, stream):
        seconds = (container.duration or 0) / _MICROSECONDS
        if stream.duration:
            seconds = float(stream.duration * stream.time_base)
    if seconds <= 0:
        raise _damaged(name, "audio", "its header gives no length")
    if seconds > limits.AUDIO_SECONDS:
        raise _too_large(name, "audio", f"lasts more than {limits.AUDIO_SECONDS:,} seconds")
    return Audio(seconds, **_with_source(source, name))
