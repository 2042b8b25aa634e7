"""The most frames, and the most pixels, at which a request's videos go through."""

import json
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from mmlab.core.media import Medium, Video, VideoCost
from mmlab.core.request import Request
from mmlab.simulate import video_sampling as sampling
from mmlab.simulate.clips import assumed
from mmlab.simulate.simulate import vary
from mmlab.simulate.simulation import Simulation

_LEAST_SIDE = 64  # a smaller video shows the model nothing
LONG_VIDEO = Video(1920, 1080, 18_000, 30.0)  # what a video of unknown size may be
_STEPS = 64  # of a search in which each step runs a processor


class VideoCure(NamedTuple):
    text: str  # a clause in the imperative
    request: Request
    flags: dict[str, Any]


def _costs(seen: Simulation) -> list[VideoCost]:
    return [cost for cost in seen.costs if isinstance(cost, VideoCost)]


def _map_videos(request: Request, change: Callable[[Video], Video]) -> Request:
    def each(medium: Medium) -> Medium:
        sized = assumed(medium) if isinstance(medium, Video) else None
        return change(sized.size_only()) if isinstance(sized, Video) else medium

    return request.map_media(each)


def with_unknown_as(request: Request, video: Video) -> Request:
    def sized(medium: Medium) -> Medium:
        is_unknown = isinstance(medium, Video) and not medium.known
        return replace(video, url=medium.url) if is_unknown else medium

    return request.map_media(sized)


def _last_that_works(
    seen: Simulation, steps: range, cure_at: Callable[[int], VideoCure]
) -> VideoCure | None:
    if not seen.server.family.video:
        steps = steps[:: max(1, len(steps) // _STEPS)]

    def fails(step: int) -> bool:
        cure = cure_at(step)
        request = with_unknown_as(cure.request, LONG_VIDEO)
        return vary(seen, request, **cure.flags).outcome not in ("ok", "not checked")

    at = bisect_left(steps, True, key=fails)
    return cure_at(steps[at - 1]) if at and not fails(steps[at - 1]) else None


def _with_video(kwargs: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    return kwargs | {"video": {**(kwargs.get("video") or {}), **settings}}


def _at_most(seen: Simulation, frames: int) -> VideoCure:
    """By the loader's setting where one bears on these videos, and else by what is sent."""
    request, server = seen.request, seen.server
    is_sampled = all(each.fps or each.stills or not each.known for each in request.videos)
    if request.attached or not is_sampled or not server.release.has_media_io_flag:
        cut = _map_videos(request, lambda video: replace(video, frames=min(video.frames, frames)))
        return VideoCure(f"give the model at most {frames} frames of a video", cut, {})
    own = request.option("media_io_kwargs")
    setting = {sampling.frames_setting(request, server): frames}
    if server.release.reads_request_media_kwargs and own.get("video"):
        kwargs = _with_video(own, setting)
        changed = replace(request, options=request.options | {"media_io_kwargs": kwargs})
        return VideoCure(f'send "media_io_kwargs": {json.dumps(kwargs)}', changed, {})
    flags = {"media_io_kwargs": _with_video(server.deployment.media_io_kwargs, setting)}
    return VideoCure(f"serve with {server.deployment.spell(flags)}", request, flags)


def fewer_frames(seen: Simulation) -> VideoCure | None:
    """In whole pairs, as most models encode them."""
    longest = vary(seen, with_unknown_as(seen.request, LONG_VIDEO))
    most = max(cost.loaded_frames for cost in _costs(longest))
    return _last_that_works(seen, range(2, most, 2), lambda frames: _at_most(seen, frames))


def _within(seen: Simulation, side: int) -> VideoCure:
    def scaled(video: Video) -> Video:
        share = min(1, side / max(video.width, video.height))
        # Encoders want even sides.
        width, height = (max(2, round(each * share / 2) * 2) for each in video.size[:2])
        return replace(video, width=width, height=height) if share < 1 else video

    request = _map_videos(seen.request, scaled)
    sizes = {f"{video.width}×{video.height}" for video in request.videos}
    if len(sizes) == 1:
        return VideoCure(f"scale the video down to {sizes.pop()}", request, {})
    return VideoCure(f"scale each video down to {side} px on its longer side", request, {})


def fewer_pixels(seen: Simulation) -> VideoCure | None:
    if not all(video.known for video in seen.request.videos):
        return None
    longest = max(max(cost.width, cost.height) for cost in _costs(seen))
    return _last_that_works(seen, range(_LEAST_SIDE, longest, 2), lambda side: _within(seen, side))


def video_cures(seen: Simulation) -> list[VideoCure]:
    if not any(cost.length for cost in _costs(seen)) or seen.startup.fails:
        return []
    return list(filter(None, (fewer_frames(seen), fewer_pixels(seen))))
