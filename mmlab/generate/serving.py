"""What a sweep's setting means on a vLLM server: its flags, its budget and the requests at once."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import PIL.Image

from mmlab.analysis.memory import memory_of
from mmlab.core.case import Case
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError
from mmlab.core.gpus import DEFAULT_GPU
from mmlab.core.media import Image
from mmlab.core.messages import Text, counted, say
from mmlab.core.request import PROMPT_OPTIONS, Request, user_turn
from mmlab.generate.engines.body import as_sent, upright_pixels
from mmlab.generate.engines.settings import MODEL_DEFAULTS, NGRAM_PROCESSOR, Settings
from mmlab.simulate.simulate import require_counts, simulate, with_request
from mmlab.simulate.simulation import Simulation

_MOST_REQUESTS = 64  # of a larger dataset, an even sample is calculated
_CONTEXT_STEP = 4096


class Capacity(NamedTuple):
    at_once: int | None
    notes: tuple[Text, ...]


def serve_flags(settings: Settings, deployment: Deployment, with_sampling: bool) -> str:
    """Return the flags that make the settings a server's defaults, as far as flags can."""
    flags: dict[str, Any] = {}
    if kwargs := settings.mm_processor_kwargs:
        flags["mm_processor_kwargs"] = deployment.mm_processor_kwargs | kwargs
    if with_sampling and not settings.unset:
        defaults = {name: getattr(settings, name) for name in MODEL_DEFAULTS}
        flags["override_generation_config"] = defaults | {"top_k": settings.top_k or -1}
    if settings.vllm_xargs():
        flags["logits_processors"] = NGRAM_PROCESSOR
    return deployment.spell(flags)


def _sizes_only(request: Request, settings: Settings) -> Request:
    request = as_sent(request.map_images(Image.size_only), settings)
    options = {name: value for name, value in request.options.items() if name in PROMPT_OPTIONS}
    return replace(request, model=None, options=options | {"max_tokens": settings.max_tokens})


def _simulate(request: Request, settings: Settings, deployment: Deployment) -> Simulation:
    """Simulate the request on a server that has its processor settings as a flag."""
    request = _sizes_only(request, settings)
    kwargs = deployment.mm_processor_kwargs | request.processor_kwargs
    case = Case(
        request.without_options("mm_processor_kwargs"),
        replace(deployment, mm_processor_kwargs=kwargs),
    )
    return require_counts(simulate(case))


def capacity(requests: Sequence[Request], settings: Settings, deployment: Deployment) -> Capacity:
    """Return how many such requests a server runs at once, and why it might run none."""
    assumed_gpu = deployment.gpu is None
    deployment = deployment.changed(gpu=deployment.gpu or DEFAULT_GPU.name)
    sample = [
        _sizes_only(request, settings).without_options("mm_processor_kwargs")
        for request in requests[:: math.ceil(len(requests) / _MOST_REQUESTS)]
    ]
    try:
        server = _simulate(requests[0], settings, deployment)
        if not deployment.max_model_len:  # the model's whole context seldom fits
            needed = max(with_request(server, request).context_needed for request in sample)
            rounded = _CONTEXT_STEP * math.ceil(needed / _CONTEXT_STEP)
            context = min(rounded, server.limits.max_model_len)
            server = _simulate(requests[0], settings, deployment.changed(max_model_len=context))
        simulations = [with_request(server, request) for request in sample]
        memory = memory_of(server, simulations)
    except MmlabError as error:
        return Capacity(None, (say("sweep.at-once-unknown", reason=error.args[0]),))
    at_once = memory.load.at_once if memory.load else 0
    where = say(
        "sweep.server",
        release=server.server.release.name,
        gpu=deployment.gpu,
        context=memory.max_model_len,
    )
    key = "sweep.at-once-capped" if at_once == memory.max_num_seqs else "sweep.at-once"
    notes = [say(key, server=where, requests=counted(at_once, "such request"))]
    if errors := [error for simulation in simulations for error in simulation.errors]:
        notes.append(say("sweep.server-fails", finding=errors[0].message))
    if assumed_gpu:
        notes.append(say("sweep.name-your-gpu"))
    return Capacity(at_once, tuple(notes))


def encoder_budget(deployment: Deployment) -> tuple[int, str] | None:
    """Return the most tokens that the server gives one image, and its release, if known."""
    try:
        simulation = require_counts(simulate(Case(None, deployment)))
    except MmlabError:
        return None
    limits = simulation.limits
    is_known = limits.profiled and limits.largest_item and not limits.runs_v0
    return (limits.ceiling, simulation.server.release.name) if is_known else None


def as_model_gets_it(
    request: Request, settings: Settings, deployment: Deployment
) -> tuple[PIL.Image.Image, bool]:
    """Return the request's first image after resizing, and whether the processor's is included."""
    sent = as_sent(user_turn(request.images[0], **request.options), settings)
    picture = upright_pixels(sent.images[0])
    try:
        size = _simulate(sent, settings, deployment).server.family.resized_size(*picture.size)
    except MmlabError:
        size = None
    return picture.resize(size or picture.size, PIL.Image.Resampling.BICUBIC), size is not None
