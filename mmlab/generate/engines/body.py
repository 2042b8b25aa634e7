"""Reads a request body for an engine, and writes it for a server as the user wrote it."""

import hashlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import PIL.Image

from mmlab.core.errors import MmlabError
from mmlab.core.media import Image, to_png
from mmlab.core.messages import say
from mmlab.core.patches import Patches, orientation_of
from mmlab.core.request import PROMPT_OPTIONS, Message, Part, Request
from mmlab.core.storage import to_plain
from mmlab.generate.engines.settings import SAMPLING_NAMES, Settings
from mmlab.read.pasted import pasted_value
from mmlab.read.request import read_request
from mmlab.read.text import names_a_photo

_SET_BY_ENGINE = ("max_completion_tokens", "stream", "stream_options", "return_token_ids")
_NO_EFFECT = ("user", "metadata", "store", "request_id", "priority", "cache_salt")
# The values with which a field does nothing. For any other field, those are the empty values.
_NEUTRAL_VALUES = {
    "n": (1,),
    "best_of": (1,),
    "length_penalty": (1,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
}


@dataclass(frozen=True)
class _OriginalMessage(Message):
    """A message that keeps its JSON, since parsing drops unknown keys and the form of content."""

    original: Mapping[str, Any] = field(default_factory=dict)


def embed(image: Image) -> Image:
    try:
        return image.embedded()
    except OSError as error:
        raise MmlabError(f"Cannot read {image.name or 'an image'}: {error.strerror}.") from error


def _with_original_messages(request: Request, source: Any) -> Request:
    """Return the request with each message's JSON from `source`, if that has any."""
    for wrapper in ("body", "request", "messages"):
        if isinstance(source, Mapping) and isinstance(source.get(wrapper), (Mapping, list, tuple)):
            source = source[wrapper]
    if not isinstance(source, (list, tuple)) or len(source) != len(request.messages):
        return request
    messages = tuple(
        _OriginalMessage(message.role, message.parts, message.extra, original=original)
        for message, original in zip(request.messages, source, strict=True)
    )
    return replace(request, messages=messages)


def read_body(source: Any, images: Any = None, embeds: bool = True) -> Request:
    """Return the request. With `embeds` its image files are loaded, so that it outlives them."""
    value = pasted_value(source)
    request = read_request(value, images)
    for part in request.parts:
        if part.kind == "text" and names_a_photo(part.text):
            advice = f"To send the photo, write {{'image': {part.text!r}}}."
            warnings.warn(f"{part.text!r} goes to the model as text. {advice}", stacklevel=3)
    if embeds and any(image.path for image in request.images):
        request = request.map_images(embed)
    return _with_original_messages(request, value)


def without_original_json(request: Request) -> Request:
    messages = (Message(message.role, message.parts, message.extra) for message in request.messages)
    return replace(request, messages=tuple(messages))


def as_stored(request: Request) -> Request:
    """Return the request as a result keeps it: with its images, and without the original JSON."""
    return without_original_json(request).map_images(embed)


def fingerprint(request: Request) -> Any:
    """Return JSON values that tell requests apart, with a digest in place of each image's file."""

    def identify(image: Image) -> Any:
        if not image.has_pixels:
            return image.url or image.size
        return hashlib.sha256(embed(image).data).hexdigest()

    return to_plain(replace(request, model=None).body(identify))


def upright_pixels(image: Image) -> PIL.Image.Image:
    """Return the pixels, turned and mirrored as the file's EXIF tag asks."""
    size = image.upright().size
    return Patches(*size, 0, (), orientation_of(image)).picture(image, within=max(size))


def scaled_size(size: tuple[int, int], max_side: int | None) -> tuple[int, int]:
    """Return the size with its longer side at most `max_side`. Nothing is scaled up."""
    if not max_side or max(size) <= max_side:
        return size
    width, height = (max(1, round(side * max_side / max(size))) for side in size)
    return width, height


def _scaled(image: Image, max_side: int) -> Image:
    """Return the image as a client scales it down: upright, and as a PNG, which loses no more."""
    if not image.known:
        raise MmlabError("max_image_side cannot scale an image that is only a URL. Give its file.")
    if max(image.size) <= max_side:
        return image
    size = scaled_size(image.upright().size, max_side)
    if not image.has_pixels:
        return Image(*size)
    picture = upright_pixels(image).resize(size, PIL.Image.Resampling.LANCZOS)
    return Image(*size, name=image.name, data=to_png(picture))


def _with_scaled_images(message: Message, max_side: int) -> Message:
    parts = tuple(
        replace(part, image=_scaled(part.image, max_side)) if part.image else part
        for part in message.parts
    )
    if parts == message.parts or not isinstance(message, _OriginalMessage):
        return replace(message, parts=parts)
    # The original JSON has the large image, and may have a uuid under which a server caches it.
    content = [
        written if new == old else None
        for written, old, new in zip(message.original["content"], message.parts, parts, strict=True)
    ]
    return replace(message, parts=parts, original={**message.original, "content": content})


def as_sent(request: Request, settings: Settings) -> Request:
    """Return the request at the settings' resolution, which is what an engine is given.

    The settings' `mm_processor_kwargs` are added to the request's own, and win over them.
    """
    if settings.mm_processor_kwargs:
        kwargs = request.processor_kwargs | settings.mm_processor_kwargs
        request = request.with_options(mm_processor_kwargs=kwargs)
    if not (max_side := settings.max_image_side):
        return request
    if not request.messages:
        return request.map_images(lambda image: _scaled(image, max_side))
    messages = (_with_scaled_images(message, max_side) for message in request.messages)
    return replace(request, messages=tuple(messages))


def _image_to_send(image: Image, original: Mapping[str, Any]) -> Mapping[str, Any]:
    image_url = original.get("image_url")
    details = dict(image_url) if isinstance(image_url, Mapping) else {}
    if str(details.get("url")).startswith("data:"):
        return original
    url = image.url if image.url and not image.known else image.data_url()
    return {"type": "image_url", "image_url": details | {"url": url}}


def _part_to_send(part: Part, written: object = None) -> Mapping[str, Any]:
    """Return a content part. Only text and images can be written without their original JSON."""
    original: Mapping[str, Any] = written if isinstance(written, Mapping) else {}
    if part.image:
        return _image_to_send(part.image, original)
    if original:
        return original
    if part.kind != "text":
        raise MmlabError(say("engines.cannot-send-part", kind=part.text or part.kind))
    return {"type": "text", "text": part.text}


def _message_to_send(message: Message) -> dict[str, Any]:
    if not isinstance(message, _OriginalMessage):
        content = [_part_to_send(part) for part in message.parts]
        return {"role": message.role, "content": content} | message.extra
    sent = dict(message.original)
    if isinstance(sent.get("content"), (list, tuple)):
        sent["content"] = list(map(_part_to_send, message.parts, sent["content"]))
    return sent


def body_to_send(request: Request) -> dict[str, Any]:
    """Return the body for a server, without the model and the sampling settings."""
    if request.options.get("n") not in (None, 1):
        raise MmlabError(say("engines.several-choices"))
    options = request.without_options(*SAMPLING_NAMES, *_SET_BY_ENGINE).options
    if request.messages:
        return {"messages": list(map(_message_to_send, request.messages))} | options
    if request.attached:
        raise MmlabError(say("engines.images-need-messages"))
    ids = request.prompt_token_ids
    return {"prompt": request.prompt if ids is None else list(ids)} | options


def body_settings(request: Request) -> dict[str, Any]:
    """Return the sampling settings that the request's body names."""
    options = {name: value for name, value in request.options.items() if value not in (None, "")}
    if "max_completion_tokens" in options:
        options["max_tokens"] = options["max_completion_tokens"]
    if type(options.get("logprobs")) is int:  # /v1/completions takes a count in place of True
        options |= {"logprobs": True, "top_logprobs": options["logprobs"]}
    return {name: value for name, value in options.items() if name in SAMPLING_NAMES}


def server_only_fields(request: Request) -> list[str]:
    """Return the body's fields that may change the answer and that only a server implements."""
    rest = request.without_options(*SAMPLING_NAMES, *PROMPT_OPTIONS, *_SET_BY_ENGINE, *_NO_EFFECT)
    return [
        name
        for name, value in rest.options.items()
        if value is not None and value not in _NEUTRAL_VALUES.get(name, (False, "", [], {}))
    ]
