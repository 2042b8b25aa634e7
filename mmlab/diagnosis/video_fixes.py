"""The most frames, and the most pixels, at which a request's videos go through."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from mmlab.core.finding import Change
from mmlab.core.flags import has_flag
from mmlab.core.media import Medium, Video, VideoCost
from mmlab.core.messages import say
from mmlab.core.request import Request
from mmlab.core.search import largest_that_works
from mmlab.simulate.clips import assumed
from mmlab.simulate.simulate import vary
from mmlab.simulate.simulation import Simulation
from mmlab.simulate.video_sampling import frames_setting

LONG_VIDEO = Video(1920, 1080, 18_000, 30.0)  # what a video of unknown size may be
_SMALLEST_SIDE = 64  # a smaller video shows the model nothing
_PROCESSED_STEPS = 64  # of a search in which each step runs a processor


class VideoChange(NamedTuple):
    label: str  # short enough for a button
    change: Change


def _video_costs(simulation: Simulation) -> list[VideoCost]:
    return [cost for cost in simulation.costs if isinstance(cost, VideoCost)]


def _map_videos(request: Request, change: Callable[[Video], Video]) -> Request:
    def changed(medium: Medium) -> Medium:
        sized = assumed(medium) if isinstance(medium, Video) else None
        return change(sized.size_only()) if isinstance(sized, Video) else medium

    return request.map_media(changed)


def _mildest(
    simulation: Simulation, steps: range, change_at: Callable[[int], VideoChange]
) -> VideoChange | None:
    """Return the change of the largest step that works, even for a long video of unknown size."""
    if not simulation.server.family.video:
        steps = steps[:: max(1, len(steps) // _PROCESSED_STEPS)]

    def works(step: int) -> bool:
        change = change_at(step).change
        request = (change.request or simulation.request).with_unknown_as(LONG_VIDEO)
        return vary(simulation, request, **change.flags).outcome in ("ok", "not checked")

    step = largest_that_works(steps, works)
    return change_at(step) if step is not None and works(step) else None


def _with_video_setting(kwargs: dict[str, Any], setting: dict[str, Any]) -> dict[str, Any]:
    return kwargs | {"video": {**(kwargs.get("video") or {}), **setting}}


def _frame_limit(simulation: Simulation, frames: int) -> Change:
    """Return a limit on frames: the loader's setting if one applies, or else a shorter video."""
    request, server = simulation.request, simulation.server
    is_sampled = all(video.fps or video.stills or not video.known for video in request.videos)
    if request.attached or not is_sampled or not has_flag("media_io_kwargs", server.release.name):
        cut = _map_videos(request, lambda video: replace(video, frames=min(video.frames, frames)))
        return Change(say("fix.fewer-frames", frames=frames), request=cut)
    setting = {frames_setting(request, server): frames}
    request_kwargs = request.option("media_io_kwargs")
    if server.release.reads_request_media_kwargs and request_kwargs.get("video"):
        kwargs = _with_video_setting(request_kwargs, setting)
        changed = request.with_options(media_io_kwargs=kwargs)
        return Change(say("fix.send-media-kwargs", kwargs=json.dumps(kwargs)), request=changed)
    flags = {"media_io_kwargs": _with_video_setting(server.deployment.media_io_kwargs, setting)}
    return Change(say("fix.serve-with", flags=server.deployment.spell(flags)), flags)


def _side_limit(simulation: Simulation, side: int) -> VideoChange:
    def scaled(video: Video) -> Video:
        share = side / max(video.width, video.height)
        if share >= 1:
            return video
        # Video encoders want even sides.
        width, height = (max(2, round(length * share / 2) * 2) for length in video.size[:2])
        return replace(video, width=width, height=height)

    request = _map_videos(simulation.request, scaled)
    sizes = {f"{video.width}×{video.height}" for video in request.videos}
    if len(sizes) == 1:
        size = sizes.pop()
        label, text = say("video.size-label", size=size), say("fix.scale-video", size=size)
    else:
        label, text = say("video.side-label", side=side), say("fix.scale-videos", side=side)
    return VideoChange(label, Change(text, request=request))


def video_changes(simulation: Simulation) -> list[VideoChange]:
    """Return the fix by fewer frames and the fix by fewer pixels. Each works on its own."""
    costs, request = _video_costs(simulation), simulation.request
    if not any(cost.length for cost in costs) or simulation.startup.fails:
        return []
    longest = vary(simulation, request.with_unknown_as(LONG_VIDEO))
    most_frames = max(cost.loaded_frames for cost in _video_costs(longest))
    pairs = range(2, most_frames, 2)  # most models encode frames in pairs

    def fewer_frames(frames: int) -> VideoChange:
        label = say("video.frames-label", frames=frames)
        return VideoChange(label, _frame_limit(simulation, frames))

    fixes = [_mildest(simulation, pairs, fewer_frames)]
    if all(video.known for video in request.videos):
        sides = range(_SMALLEST_SIDE, max(max(cost.width, cost.height) for cost in costs), 2)
        fixes.append(_mildest(simulation, sides, lambda side: _side_limit(simulation, side)))
    return list(filter(None, fixes))
