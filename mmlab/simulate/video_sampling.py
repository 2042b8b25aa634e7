"""Which of a video's frames vLLM's loader hands to the processor."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmlab.core.errors import MmlabError, clip
from mmlab.core.media import Video
from mmlab.core.messages import join, say
from mmlab.core.releases import Release
from mmlab.core.request import Request
from mmlab.models.clip_rule import Frames
from mmlab.simulate.server import Server

# Qwen's loaders read the last three. The others read num_frames, and an fps that is given.
_DEFAULTS = {"num_frames": 32, "fps": 2, "min_frames": 4, "max_frames": 768}
# These choose a decoder, or matter only for other loaders or for damaged files.
_HARMLESS = ("backend", "max_duration", "frame_recovery", "num_ffmpeg_threads", "seek_mode")
_QWEN_LOADERS = ("qwen2_vl", "qwen3_vl")
_QWEN_CAPS = {"fps": 30, "max_frames": 768}  # only some releases let a setting exceed these


def _video_settings(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    given = kwargs.get("video") or {}
    if not isinstance(given, Mapping):
        raise MmlabError('Group media_io_kwargs by modality: {"video": {"num_frames": 16}}.')
    for name in _DEFAULTS:
        value = given.get(name, 0)
        if type(value) not in (int, float) or not abs(value) < 2**31:
            raise MmlabError(f"{name} in media_io_kwargs must be a number, not {clip(value)}.")
    return dict(given)


def whole(video: Video) -> Frames:
    """Return all of a video's frames, for a processor that samples by itself."""
    frames = Frames(video.width, video.height, range(video.frames))
    if not video.fps:
        return frames
    return replace(frames, fps=video.fps, file_frames=video.frames, may_resample=True)


@dataclass(frozen=True)
class Loader:
    """A release's video loader, with its settings from media_io_kwargs."""

    name: str  # as in vLLM. "opencv" takes evenly spaced frames.
    settings: Mapping[str, Any]
    release: Release

    @property
    def by_rate(self) -> bool:
        """Whether it samples by fps, whatever num_frames says."""
        return self.name in _QWEN_LOADERS

    def _get(self, name: str) -> Any:
        return self.settings.get(name, _DEFAULTS[name])

    @property
    def _fps_cap(self) -> float:
        """The most frames a second that even sampling takes, or 0 for no limit."""
        return max(0, self.settings.get("fps", 0)) if self._reads_fps else 0

    @property
    def _reads_fps(self) -> bool:
        return self.release.video_loader in ("fps", "by model")

    def unfollowed_settings(self) -> list[str]:
        """Return the names of the settings whose effect mmlab cannot calculate."""
        known = (*_DEFAULTS, *_HARMLESS, "video_backend")
        names = [name for name in self.settings if name not in known]
        if self.by_rate:
            names += [name for name, cap in _QWEN_CAPS.items() if self._get(name) > cap]
            names += [name for name in ("fps", "min_frames", "max_frames") if self._get(name) <= 0]
        elif self.name != "opencv":
            names.append("video_backend")
        return names

    def ignored_setting(self) -> str | None:
        """Return the limit on a file's frames that is set, and that the loader does not read."""
        if self.by_rate:
            unread = ["num_frames"]
        else:
            unread = ["max_frames"] if self._reads_fps else ["fps", "max_frames"]
        return next((name for name in unread if self.settings.get(name, 0) > 0), None)

    def _capped(self, frames: int) -> int:
        most = int(self._get("num_frames"))
        return min(frames, most) if most > 0 else frames

    def _sample_evenly(self, video: Video) -> Sequence[int]:
        count = self._capped(video.frames)
        if self._fps_cap:
            count = max(1, min(count, math.floor(video.frames / video.fps * self._fps_cap)))
        if count == video.frames:
            return range(count)
        return tuple(np.linspace(0, video.frames - 1, count, dtype=int).tolist())

    def _sample_by_rate(self, video: Video) -> Sequence[int]:
        wanted = max(video.frames / video.fps * self._get("fps"), self._get("min_frames"))
        count = int(min(wanted, self._get("max_frames"), video.frames))
        if self.name == "qwen2_vl":  # which takes whole pairs
            count = max(1, count - count % 2)
            # It calls torch.arange, where a step that was rounded down gives one more frame.
            step = video.frames / count
            starts = (int(index * step) for index in range(math.ceil(video.frames / step)))
            return tuple(min(start, video.frames - 1) for start in starts)
        return tuple(np.linspace(0, video.frames - 1, max(1, count)).round().astype(int).tolist())

    def load(self, video: Video) -> Frames:
        """Return the frames that it decodes from a video file, or takes from a list of stills."""
        frames = whole(video)
        if video.stills:
            fps = self.settings["fps"] if self.settings.get("fps", 0) > 0 else 1.0
            kept = range(self._capped(video.frames))
            return replace(frames, indices=kept, fps=fps, file_frames=video.frames)
        indices = self._sample_by_rate(video) if self.by_rate else self._sample_evenly(video)
        frames = replace(frames, indices=indices, may_resample=len(indices) == video.frames)
        if self.release.video_loader == "num_frames":  # it renumbers them, at the reduced rate
            rate = len(indices) / (video.frames / video.fps)
            return replace(frames, indices=range(len(indices)), fps=rate)
        return frames

    def note(self) -> str:
        """Say which frames it takes from a video file."""
        release = self.release.name
        if self.by_rate:
            fps, most = self._get("fps"), self._get("max_frames")
            return say("media.frames-by-rate", release=release, fps=fps, most=most)
        if (most := self._get("num_frames")) > 0:
            note = say("media.frames-evenly", release=release, most=most)
        else:
            note = say("media.every-frame", release=release)
        return join([note, say("media.fps-cap", fps=self._fps_cap)]) if self._fps_cap else note


def loader_for(request: Request, server: Server) -> Loader:
    """Return the loader with the server's settings, and the request's if vLLM reads those."""
    release, formula = server.release, server.family.video
    settings = _video_settings(server.deployment.media_io_kwargs)
    if release.reads_request_media_kwargs:
        requested = _video_settings(request.option("media_io_kwargs"))
        if "num_frames" in requested or "fps" in requested:  # either one replaces both
            settings.pop("num_frames", None)
            settings.pop("fps", None)
        settings |= requested
    default = formula.loader if formula and release.video_loader == "by model" else "opencv"
    return Loader(str(settings.get("video_backend") or default), settings, release)


def frames_setting(request: Request, server: Server) -> str:
    """Return the key of media_io_kwargs that caps the frames of this request's videos."""
    has_file = not all(video.stills for video in request.videos)
    return "max_frames" if loader_for(request, server).by_rate and has_file else "num_frames"
