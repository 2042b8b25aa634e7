"""A deployment and a request, as the harness takes them."""

import math
from dataclasses import replace
from typing import Any

from mmlab.core import limits
from mmlab.core.errors import MmlabError
from mmlab.core.flags import arguments
from mmlab.core.media import Audio, Image, Video
from mmlab.core.request import PROMPT_OPTIONS, Request
from mmlab.real.passed_flags import is_safe, passed_flags
from mmlab.simulate.clips import assumed
from mmlab.simulate.request.fields import refused_fields
from mmlab.simulate.server import ASSUMED_SIZE, Server

_SERVED_AS = "model"
_LOOPBACK = {"host": "127.0.0.1", "port": 0}
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


def passed_on(server: Server) -> Server:
    """Return the server with only those flags and variables that a real run gets."""
    variables = server.deployment.environment.items()
    return server.but(
        other_flags=passed_flags(server),
        environment={name: value for name, value in variables if is_safe(name, value)},
    )


def describe_deployment(server: Server, trust_remote_code: bool = False) -> dict[str, Any]:
    """Return what the harness needs to start a server, except for the model's folder."""
    deployment = passed_on(server).deployment
    flags = deployment.flags() | _LOOPBACK
    names = flags.get("served_model_name") or []
    flags["served_model_name"] = [_SERVED_AS, *(names if isinstance(names, list) else [names])]
    if trust_remote_code:
        flags["trust_remote_code"] = True
    if deployment.offline and server.release.has_trust_kwargs_flag:  # the LLM class trusts them
        flags["trust_request_mm_kwargs"] = True
    return {
        "arguments": arguments(flags, server.release.name),
        "architectures": server.model.config.get("architectures") or [],
        "gpu": vars(server.gpu),
        "env": deployment.environment | deployment.variables(),
        "offline": deployment.offline,
        "find_largest_item": not server.family.has_formula,
    }


def _describe_image(image: Image) -> dict[str, Any]:
    return {"size": image.size if image.known else ASSUMED_SIZE, "rotated": image.rotated}


def _describe_clip(clip: Video | Audio) -> dict[str, Any]:
    video = assumed(clip)
    if not isinstance(video, Video):
        raise MmlabError(
            "A real run takes no audio, since the releases are installed without their audio "
            "extra. Remove it to check the rest."
        )
    if math.prod(video.size) > limits.DECODED_PIXELS:
        raise MmlabError(f"A real run would take too long to decode {video}. Give a shorter video.")
    return {"size": video.size, "fps": video.fps, "stills": video.stills}


def _passed_settings(request: Request, server: Server) -> dict[str, Any]:
    """Return the sampling settings to send. Others, such as n, go only if they may be rejected."""
    doubtful = (name for refusal in refused_fields(request, server) for name in refusal.fields)
    names = {*_SAMPLING, *doubtful}
    settings = {name: value for name, value in request.options.items() if name in names}
    if request.max_tokens or not request.messages:  # the default for a raw prompt could overflow
        settings.setdefault("max_tokens", request.max_tokens or 1)
    return settings


def describe_request(request: Request, server: Server) -> dict[str, Any]:
    """Return the body for the harness, with a description in place of each image and video."""
    passed = (*PROMPT_OPTIONS, "truncate_prompt_tokens", "continue_final_message")
    options = {name: value for name, value in request.options.items() if name in passed}
    body = replace(request, model=None, options=options).body(_describe_image, _describe_clip)
    if "prompt_token_ids" in body and not request.media:
        body["prompt"] = body.pop("prompt_token_ids")
    settings = _passed_settings(request, server)
    if request.attached:
        return body | {"sampling_params": settings}
    return body | settings | {"model": _SERVED_AS}
