"""Which of a video's frames vLLM's loader hands to the processor."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mmlab.core.errors import MmlabError, clip
from mmlab.core.media import Video
from mmlab.core.messages import join, say
from mmlab.core.request import Request
from mmlab.models.clip_rule import Frames
from mmlab.simulate.server import Server

_DEFAULT_FRAMES = 32
_NUMBERS = ("num_frames", "fps", "min_frames", "max_frames")
# These choose a decoder, or matter only for other loaders or for damaged files.
_HARMLESS = ("backend", "max_duration", "frame_recovery", "num_ffmpeg_threads", "seek_mode")
_QWEN_LOADERS = ("qwen2_vl", "qwen3_vl")
_QWEN_CAPS = {"fps": 30, "max_frames": 768}  # only some releases let a setting exceed these


def _video_settings(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    given = kwargs.get("video") or {}
    if not isinstance(given, Mapping):
        raise MmlabError('Group media_io_kwargs by modality: {"video": {"num_frames": 16}}.')
    for name in _NUMBERS:
        value = given.get(name, 0)
        if type(value) not in (int, float) or not abs(value) < 2**31:
            raise MmlabError(f"{name} in media_io_kwargs must be a number, not {clip(value)}.")
    return dict(given)


def loader_settings(request: Request, server: Server) -> dict[str, Any]:
    """Return the server's settings for video, overridden by the request's if vLLM reads those."""
    settings = _video_settings(server.deployment.media_io_kwargs)
    if not server.release.reads_request_media_kwargs:
        return settings
    own = _video_settings(request.option("media_io_kwargs"))
    if "num_frames" in own or "fps" in own:  # either one replaces both
        settings.pop("num_frames", None)
        settings.pop("fps", None)
    return settings | own


def loader_of(settings: Mapping[str, Any], server: Server) -> str:
    """Return the loader's name in vLLM. "opencv" takes evenly spaced frames."""
    formula = server.family.video
    own = formula.loader if formula and server.release.video_loader == "by model" else "opencv"
    return str(settings.get("video_backend") or own)


def unfollowed_settings(request: Request, server: Server) -> list[str]:
    """Return the names of the loader settings whose effect mmlab cannot calculate."""
    settings = loader_settings(request, server)
    loader = loader_of(settings, server)
    names = [name for name in settings if name not in (*_NUMBERS, *_HARMLESS, "video_backend")]
    if loader in _QWEN_LOADERS:
        names += [name for name, cap in _QWEN_CAPS.items() if settings.get(name, 0) > cap]
        names += [
            name for name in ("fps", "min_frames", "max_frames") if settings.get(name, 1) <= 0
        ]
    elif loader != "opencv":
        names.append("video_backend")
    return names


def ignored_setting(request: Request, server: Server) -> str | None:
    """Return the limit on a video file's frames that is set, and that the loader does not read."""
    settings = loader_settings(request, server)
    if loader_of(settings, server) in _QWEN_LOADERS:
        unread = ["num_frames"]
    elif server.release.video_loader in ("fps", "by model"):
        unread = ["max_frames"]
    else:
        unread = ["fps", "max_frames"]
    return next((name for name in unread if settings.get(name, 0) > 0), None)


def _evenly(video: Video, settings: Mapping[str, Any], takes_fps: bool) -> Sequence[int]:
    count, wanted = video.frames, int(settings.get("num_frames", _DEFAULT_FRAMES))
    if wanted > 0:
        count = min(count, wanted)
    if takes_fps and settings.get("fps", 0) > 0:
        count = max(1, min(count, math.floor(video.frames / video.fps * settings["fps"])))
    if count == video.frames:
        return range(count)
    return tuple(np.linspace(0, video.frames - 1, count, dtype=int).tolist())


def _by_rate(video: Video, settings: Mapping[str, Any], in_pairs: bool) -> Sequence[int]:
    """Return the frames that Qwen's loaders take: by fps, whatever num_frames says."""
    wanted = video.frames / video.fps * settings.get("fps", 2)
    least, most = settings.get("min_frames", 4), settings.get("max_frames", 768)
    count = int(min(max(wanted, least), most, video.frames))
    count = max(1, count - count % 2 if in_pairs else count)
    return tuple(np.linspace(0, video.frames - 1, count).round().astype(int).tolist())


def whole(video: Video) -> Frames:
    """Return all of a video's frames, for a processor that samples by itself."""
    frames = Frames(video.width, video.height, range(video.frames))
    if not video.fps:
        return frames
    return replace(frames, fps=video.fps, file_frames=video.frames, may_resample=True)


def load(video: Video, request: Request, server: Server) -> Frames:
    """Return the frames that the release's loader decodes from a video."""
    frames, loader_kind = whole(video), server.release.video_loader
    if not video.fps and not video.stills:
        return frames
    settings = loader_settings(request, server)
    if video.stills:
        wanted = int(settings.get("num_frames", _DEFAULT_FRAMES))
        indices = frames.indices[:wanted] if wanted > 0 else frames.indices
        fps = settings["fps"] if settings.get("fps", 0) > 0 else 1.0
        return replace(frames, indices=indices, fps=fps, file_frames=video.frames)
    loader = loader_of(settings, server)
    if loader in _QWEN_LOADERS:
        indices = _by_rate(video, settings, in_pairs=loader == "qwen2_vl")
    else:
        indices = _evenly(video, settings, takes_fps=loader_kind in ("fps", "by model"))
    frames = replace(frames, indices=indices, may_resample=len(indices) == video.frames)
    if loader_kind == "num_frames":  # this one renumbers the frames, at the reduced rate
        rate = len(indices) / (video.frames / video.fps)
        return replace(frames, indices=range(len(indices)), fps=rate)
    return frames


def sampling_note(request: Request, server: Server) -> str:
    """Say which frames the release takes from a video file."""
    settings, release = loader_settings(request, server), server.release.name
    if loader_of(settings, server) in _QWEN_LOADERS:
        fps, most = settings.get("fps", 2), settings.get("max_frames", 768)
        return say("media.frames-by-rate", release=release, fps=fps, most=most)
    most, fps = settings.get("num_frames", _DEFAULT_FRAMES), settings.get("fps", 0)
    if most > 0:
        note = say("media.frames-evenly", release=release, most=most)
    else:
        note = say("media.every-frame", release=release)
    if fps > 0 and server.release.video_loader in ("fps", "by model"):
        return join([note, say("media.fps-cap", fps=fps)])
    return note


def frames_setting(request: Request, server: Server) -> str:
    """Return the key of media_io_kwargs that caps the frames of this request's videos."""
    by_rate = loader_of(loader_settings(request, server), server) in _QWEN_LOADERS
    has_file = not all(video.stills for video in request.videos)
    return "max_frames" if by_rate and has_file else "num_frames"
