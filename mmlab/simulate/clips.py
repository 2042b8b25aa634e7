"""What a request's videos and audio clips cost, and which media are too large for vLLM."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from mmlab.core.deployment import VARIABLES
from mmlab.core.errors import NotCovered
from mmlab.core.finding import Finding, finding, not_checked
from mmlab.core.media import Audio, AudioCost, Cost, Video, VideoCost
from mmlab.core.messages import join, say
from mmlab.core.request import Request
from mmlab.models.clip_rule import ClipRule, Received
from mmlab.simulate.server import Server
from mmlab.simulate.video_sampling import frames_setting, loader_for, whole

ASSUMED_VIDEO = Video(640, 360, 120, 24.0)
ASSUMED_AUDIO = Audio(10.0)
# For each byte limit, by its field in Release and Deployment: mmlab's message and vLLM's.
_BYTE_MESSAGES = {
    "max_decode_bytes": ("media.over-decode-bytes", "vllm.over-decode-bytes"),
    "max_preprocessing_bytes": ("media.over-preprocessing-bytes", "vllm.over-preprocessing-bytes"),
}


@dataclass(frozen=True)
class CountedClip:
    """One clip. Without a rule its cost is 0, and `uncounted` says why."""

    cost: VideoCost | AudioCost
    received: Received
    rule: ClipRule | None = None
    uncounted: str = ""


def assumed(clip: Video | Audio) -> Video | Audio:
    """Return the clip, or one of a typical size if its own size is not known."""
    if clip.known:
        return clip
    return ASSUMED_VIDEO if isinstance(clip, Video) else ASSUMED_AUDIO


def _rule(modality: str, request: Request, server: Server) -> ClipRule:
    """Return the formula or the processor that counts a modality. Raises NotCovered for none."""
    model, family = server.model, server.family_for(request)
    if modality == "video" and family.video:
        return family.video
    if model.uncounted or not model.folder:
        raise NotCovered(model.uncounted or say("media.no-model-files"))
    from mmlab.models.processor import ProcessorClips, load_processor, marker_for, part_for

    processor = getattr(family, "processor", None)
    if processor is None:
        processor = load_processor(model.folder, model.signature, False)[0].processor
    if not part_for(processor, modality) or not marker_for(processor, modality):
        raise NotCovered(say("media.no-processor-part", modality=modality))
    kwargs = server.deployment.mm_processor_kwargs | request.processor_kwargs
    is_refused = model.takes(modality) is False
    return ProcessorClips(processor, modality, json.dumps(kwargs, default=str), is_refused)


def _is_countable(modality: str, server: Server) -> bool:
    # vLLM takes no video for SmolVLM2, but its processor can still count one.
    is_smol = modality == "video" and server.family.key == "smolvlm"
    return is_smol or server.model.takes(modality) is not False


def needs_files(request: Request, server: Server) -> bool:
    """Return whether the model's files could help to count the request's clips."""
    return any(_is_countable(clip.modality, server) for clip in request.clips)


def _count(clip: Video | Audio, request: Request, server: Server) -> CountedClip:
    is_refused, sized = server.model.takes(clip.modality) is False, assumed(clip)
    received: Received
    if isinstance(sized, Audio):
        received = sized.size_only()
        uncounted = CountedClip(AudioCost(sized.seconds, name=clip.name), received)
    else:
        is_loaded = not is_refused and (sized.fps or sized.stills)  # else it is only a size
        received = loader_for(request, server).load(sized) if is_loaded else whole(sized)
        uncounted = CountedClip(received.cost(len(received.indices), name=clip.name), received)
    if not _is_countable(clip.modality, server):
        return replace(uncounted, uncounted=say("media.not-taken", modality=clip.modality))
    try:
        rule = _rule(clip.modality, request, server)
        return CountedClip(replace(rule.cost(received), name=clip.name), received, rule)
    except NotCovered as reason:
        return replace(uncounted, uncounted=reason.args[0])


def count_clips(request: Request, server: Server) -> list[CountedClip]:
    """Return the cost of each video and audio clip, in the request's order."""
    return [_count(clip, request, server) for clip in request.clips]


def _assumed_size_note(clip: Video | Audio) -> str:
    if isinstance(clip, Audio):
        return say("media.assumed-audio", seconds=clip.seconds)
    size = {"width": clip.width, "height": clip.height, "frames": clip.frames}
    return say("media.assumed-video", **size, fps=clip.fps)


def clip_notes(request: Request, server: Server) -> list[str]:
    """Return the assumptions behind the clips' costs."""
    notes: list[str] = []
    for clip in request.clips:
        sized = assumed(clip)
        if not clip.known:
            notes.append(_assumed_size_note(sized))
        if server.model.takes(clip.modality) is False:
            if _is_countable(clip.modality, server):
                notes.append(say("media.counted-by-processor"))
        elif isinstance(sized, Video) and sized.fps:
            loader = loader_for(request, server)
            notes.append(loader.note())
            if ignored := loader.ignored_setting():
                notes.append(say("media.ignores", name=ignored))
            if not server.family.video and server.release.video_loader == "by model":
                notes.append(say("media.other-loaders"))
        elif isinstance(sized, Video) and not sized.stills:
            notes.append(say("media.all-frames"))
    formula = server.family.video
    kwargs = server.deployment.mm_processor_kwargs | request.processor_kwargs
    if request.videos and formula and "max_pixels" in kwargs and not formula.takes_max_pixels:
        notes.append(say("media.max-pixels-ignored"))
    elif request.videos and formula and "max_pixels" in kwargs:
        notes += formula.max_pixels_notes(kwargs["max_pixels"])
    return list(dict.fromkeys(notes))


def unchecked_clips(
    request: Request, clips: Sequence[CountedClip], server: Server
) -> Iterator[Finding]:
    """Yield what could not be checked about the request's clips, and settings that do nothing."""
    taken = [clip for clip in clips if server.model.takes(clip.cost.modality) is not False]
    for modality, reason in {clip.cost.modality: clip.uncounted for clip in taken}.items():
        if reason and not server.model.uncounted:
            what = say("media.not-counted", modality=modality, reason=reason)
            yield not_checked(what, outcome="not checked")
    counted = {clip.cost.modality for clip in taken if clip.rule}
    for modality in dict.fromkeys(clip.modality for clip in request.clips if not clip.known):
        if modality in counted:
            what = say("media.size-unknown", modality=modality)
            yield not_checked(what, fix=say("media.give-size"))
    if "video" in counted:
        loader = loader_for(request, server)
        if names := loader.unfollowed_settings():
            yield not_checked(say("request.loader-settings", names=join(names, ", ")))
        has_file = any(video.fps or not video.known for video in request.videos)
        if has_file and (ignored := loader.ignored_setting()):
            message = say("media.limit-ignored", release=server.release.name, name=ignored)
            fix = say("media.limit-frames-with", name=frames_setting(request, server))
            yield finding("field-ignored", message, "warning", fix=fix)
        if server.deployment.other_flags.get("video_pruning_rate"):
            yield not_checked(say("media.pruning"))


def _decoded_bytes(cost: Cost) -> int:
    if isinstance(cost, VideoCost):
        return 3 * cost.width * cost.height * cost.loaded_frames
    return 4 * cost.width * cost.height  # as Pillow stores RGB; audio has no pixels


def byte_findings(request: Request, costs: Sequence[Cost], server: Server) -> Iterator[Finding]:
    """Yield a finding for the first byte limit that the request's media exceed."""
    videos = [cost for cost in costs if isinstance(cost, VideoCost)]
    if not costs or (videos and not server.model.takes("video")):
        return
    formula = server.family_for(request).video if videos else None
    needs = {
        "max_decode_bytes": 0 if request.attached else sum(map(_decoded_bytes, costs)),
        "max_preprocessing_bytes": sum(map(formula.tensor_bytes, videos)) if formula else 0,
    }
    for name, need in needs.items():
        default, given = getattr(server.release, name), getattr(server.deployment, name)
        limit = default if given is None else given
        if default and 0 < limit < need:
            ours, vllms = _BYTE_MESSAGES[name]
            largest = max(videos or costs, key=_decoded_bytes)
            megabytes = {"need": need / 1e6, "limit": limit / 1e6}
            message = say(ours, medium=largest.label, variable=VARIABLES[name], **megabytes)
            error, index = say(vllms, limit=limit), costs.index(largest)
            yield finding("media-too-large", message, outcome="rejected", error=error, image=index)
            return
