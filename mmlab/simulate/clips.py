"""A request's videos and sounds: which rule counts each, what it costs, and what vLLM refuses."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from mmlab.core.deployment import VARIABLES
from mmlab.core.errors import NotCovered
from mmlab.core.finding import Finding, finding, not_checked
from mmlab.core.media import Audio, AudioCost, Cost, ImageCost, Video, VideoCost
from mmlab.core.messages import say
from mmlab.core.request import Request
from mmlab.models.clip_rule import ClipRule, Received
from mmlab.simulate import video_sampling as sampling
from mmlab.simulate.server import Server

ASSUMED_VIDEO = Video(640, 360, 120, 24.0)
ASSUMED_AUDIO = Audio(10.0)


@dataclass(frozen=True)
class Counted:
    """One clip. Without a rule its cost is 0, and `uncounted` says why."""

    cost: VideoCost | AudioCost
    received: Received
    rule: ClipRule | None = None
    uncounted: str = ""


def assumed(clip: Video | Audio) -> Video | Audio:
    if clip.known:
        return clip
    return ASSUMED_VIDEO if isinstance(clip, Video) else ASSUMED_AUDIO


def _rule(modality: str, request: Request, server: Server) -> ClipRule:
    model, family = server.model, server.family_for(request)
    if modality == "video" and family.video:
        return family.video
    if model.uncounted or not model.folder:
        raise NotCovered(model.uncounted or "the model's files are not at hand.")
    from mmlab.models.processor import load_processor
    from mmlab.models.processor_clips import ProcessorClips, marker_for, part_for

    processor = getattr(family, "processor", None)
    if processor is None:
        processor = load_processor(model.folder, model.signature, False)[0].processor
    if not part_for(processor, modality) or not marker_for(processor, modality):
        raise NotCovered(f"the model's processor has no part for {modality}.")
    kwargs = server.deployment.mm_processor_kwargs | request.processor_kwargs
    is_refused = model.takes(modality) is False
    return ProcessorClips(processor, modality, json.dumps(kwargs, default=str), is_refused)


def _is_countable(modality: str, server: Server) -> bool:
    """Of the models for which vLLM takes no video, only SmolVLM2 has a processor that does."""
    is_smol = modality == "video" and server.family.key == "smolvlm"
    return is_smol or server.model.takes(modality) is not False


def needs_files(request: Request, server: Server) -> bool:
    return any(_is_countable(clip.modality, server) for clip in request.clips)


def _count(clip: Video | Audio, request: Request, server: Server) -> Counted:
    is_refused, sized = server.model.takes(clip.modality) is False, assumed(clip)
    received: Received
    if isinstance(sized, Audio):
        received, nothing = sized.size_only(), AudioCost(sized.seconds, name=clip.name)
        uncounted = Counted(nothing, received)
    else:
        received = sampling.whole(sized) if is_refused else sampling.load(sized, request, server)
        uncounted = Counted(received.cost(len(received.indices), name=clip.name), received)
    if not _is_countable(clip.modality, server):
        return replace(uncounted, uncounted=f"it takes no {clip.modality}.")
    try:
        rule = _rule(clip.modality, request, server)
        return Counted(replace(rule.cost(received), name=clip.name), received, rule)
    except NotCovered as reason:
        return replace(uncounted, uncounted=str(reason))


def count_clips(request: Request, server: Server) -> list[Counted]:
    return [_count(clip, request, server) for clip in request.clips]


def clip_notes(request: Request, server: Server) -> list[str]:
    """What the clips' costs rest on."""
    notes = []
    for clip in request.clips:
        if not clip.known:
            notes.append(f"A clip {clip} is taken to be {assumed(clip)}.")
        video = assumed(clip)
        if server.model.takes(clip.modality) is False:
            if _is_countable(clip.modality, server):
                notes.append("vLLM takes no video for this model. The count is its processor's.")
        elif isinstance(video, Video) and video.fps:
            notes.append(sampling.sampling_note(request, server))
            if not server.family.video and server.release.video_loader == "by model":
                notes.append("It has other ways for some models, which only `verify` follows.")
        elif isinstance(video, Video) and not video.stills:
            notes.append("A video given by its size has all its frames encoded, 2 a second.")
    formula = server.family.video
    kwargs = server.deployment.mm_processor_kwargs | request.processor_kwargs
    if request.videos and formula and "max_pixels" in kwargs and not formula.takes_max_pixels:
        notes.append("With these versions max_pixels does not reach a video; only size does.")
    return list(dict.fromkeys(notes))


def unchecked_clips(
    request: Request, clips: Sequence[Counted], server: Server
) -> Iterator[Finding]:
    taken = [each for each in clips if server.model.takes(each.cost.modality) is not False]
    for modality, why in {each.cost.modality: each.uncounted for each in taken}.items():
        if why and not server.model.uncounted:
            yield not_checked(f"the request's {modality}, since {why}", outcome="not checked")
    for modality in dict.fromkeys(clip.modality for clip in request.clips if not clip.known):
        if any(each.rule and each.cost.modality == modality for each in taken):
            fix = "Give its file or its size (images=, --image), or let mmlab fetch it (--fetch)."
            yield not_checked(f"the {modality} itself, whose size is not known.", fix=fix)
    if any(each.rule and each.cost.modality == "video" for each in taken):
        for name in sampling.unfollowed_settings(request, server):
            yield not_checked(f"{name} in media_io_kwargs, which mmlab does not follow.")
        if server.deployment.other_flags.get("video_pruning_rate"):
            yield not_checked("--video-pruning-rate, under which a video takes fewer tokens.")


def _decoded_bytes(cost: Cost) -> int:
    if isinstance(cost, VideoCost):
        return 3 * cost.width * cost.height * cost.loaded_frames
    return 3 * cost.width * cost.height if isinstance(cost, ImageCost) else 0


def byte_needs(
    request: Request, costs: Sequence[Cost], server: Server
) -> Iterator[tuple[str, int, int]]:
    """For each limit in bytes that applies: its field in Deployment, the need and the limit."""
    videos = [cost for cost in costs if isinstance(cost, VideoCost)]
    if not videos or not server.model.takes("video"):
        return
    formula = server.family_for(request).video
    needs = {
        "max_decode_bytes": 0 if request.attached else sum(map(_decoded_bytes, costs)),
        "max_preprocessing_bytes": sum(map(formula.tensor_bytes, videos)) if formula else 0,
    }
    for name, need in needs.items():
        default, given = getattr(server.release, name), getattr(server.deployment, name)
        if default and (limit := default if given is None else given) > 0:
            yield name, need, limit


def byte_findings(request: Request, costs: Sequence[Cost], server: Server) -> Iterator[Finding]:
    words = {
        "max_decode_bytes": ("decoded", "vllm.over-decode-bytes"),
        "max_preprocessing_bytes": ("preprocessed", "vllm.over-preprocessing-bytes"),
    }
    for name, need, limit in byte_needs(request, costs, server):
        if need > limit:
            videos = (at for at, cost in enumerate(costs) if isinstance(cost, VideoCost))
            index = max(videos, key=lambda at: _decoded_bytes(costs[at]))
            state, error = words[name]
            message = (
                f"vLLM refuses the {costs[index].label} with HTTP 400: the request takes "
                f"{need / 1e6:,.0f} MB once {state}, and {VARIABLES[name]} allows "
                f"{limit / 1e6:,.0f} MB."
            )
            error = say(error, limit=limit)
            yield finding("media-too-large", message, outcome="rejected", error=error, image=index)
            return
