"""A chat request or raw prompt, from any of the shapes in which people write one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mmlab.core.errors import MmlabError, clip
from mmlab.core.media import Audio, Image, Medium, Video
from mmlab.core.request import Message, Part, Request
from mmlab.read.clips import (
    is_elsewhere,
    modality_of,
    read_audio,
    read_media,
    read_medium,
    read_video,
)
from mmlab.read.images import check_image_count, read_image, read_images
from mmlab.read.pasted import pasted_value
from mmlab.read.text import check_nesting

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_IMAGE_TYPES = ("image_url", "image", "image_pil", "input_image")
_VIDEO_TYPES = ("video_url", "video", "input_video")
_AUDIO_TYPES = ("audio_url", "audio", "input_audio")
_EXTRA_KEYS = ("tool_calls", "tool_call_id", "name")
_CONTENT_KEYS = ("messages", "prompt", "prompt_token_ids", "multi_modal_data", "model")


def _source(part: Mapping[str, Any], types: tuple[str, ...]) -> Any:
    keys = (*types, "url", "path", "size")
    source = next((part[key] for key in keys if part.get(key) is not None), None)
    if not isinstance(source, Mapping):
        return source
    if isinstance(data := source.get("data"), str):  # input_audio's bare base64
        return data if data.startswith("data:") else f"data:;base64,{data}"
    return source.get("url")


def _image_part(part: Mapping[str, Any]) -> Part:
    source = _source(part, _IMAGE_TYPES)
    if isinstance(source, str) and "://" not in source and modality_of(source) == "video":
        return Part.of(Image(url="video.mp4"))  # a diagnosis says that the server cannot read it
    return Part("image", image=Image() if source is None else read_image(source))


def _text(value: Any, where: str) -> str:
    if not isinstance(value, str):
        raise MmlabError(f"{where} must be text, not {clip(value)}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise MmlabError(f"{where} holds half of a surrogate pair. Remove it.") from error
    return value


def _part(part: Any, where: str) -> Part:
    if isinstance(part, str):
        return Part("text", _text(part, where))
    if not isinstance(part, Mapping):
        return Part.of(read_medium(part))
    kind = part.get("type") or next((key for key in part if key != "uuid"), None)
    if kind in _TEXT_TYPES:
        return Part("text", _text(part.get("text", part.get("refusal")), f'"text" in {where}'))
    if kind in _IMAGE_TYPES:
        return _image_part(part)
    if kind in _VIDEO_TYPES:
        source = _source(part, _VIDEO_TYPES)
        return Part.of(Video(url=source) if is_elsewhere(source) else read_video(source))
    if kind in _AUDIO_TYPES:
        source = _source(part, _AUDIO_TYPES)
        return Part.of(Audio(url=source) if is_elsewhere(source) else read_audio(source))
    return Part("other", _text(kind, f'"type" in {where}'))


def _message(message: Any, number: int) -> Message:
    where = f"message {number}"
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise MmlabError(f'Message {number} needs a "role" and a "content": {clip(message)}')
    content = message.get("content")
    if content is None:
        content = []
    elif isinstance(content, str):
        content = [content]
    elif not isinstance(content, (list, tuple)):
        raise MmlabError(f'"content" in {where} must be text or a list of parts: {clip(content)}')
    parts = [_part(part, where) for part in content]
    extra = {key: message[key] for key in _EXTRA_KEYS if message.get(key)}
    return Message(_text(message["role"], f'"role" in {where}'), tuple(parts), extra)


def _listed(value: Any) -> list[Any]:
    """The clips under one key of multi_modal_data, where a list may also be one video."""
    if not isinstance(value, list):
        return [] if value is None else [value]
    first = value[0] if value else None
    is_one = type(first) is int or hasattr(first, "mode") or len(getattr(first, "shape", ())) == 3
    return [value] if is_one else value


def _attached(data: Any) -> tuple[Part, ...]:
    if not isinstance(data, Mapping):
        raise MmlabError('"multi_modal_data" must be an object such as {"image": ...}.')
    media: list[Medium] = [
        *read_images(data.get("image")),
        *map(read_video, _listed(data.get("video"))),
        *map(read_audio, _listed(data.get("audio"))),
    ]
    others = (Part("other", str(kind)) for kind in data if kind not in ("image", "video", "audio"))
    return (*map(Part.of, media), *others)


def _token_ids(ids: Any) -> tuple[int, ...]:
    if not isinstance(ids, (list, tuple)) or not all(
        type(each) is int and 0 <= each < 2**31 for each in ids
    ):
        raise MmlabError(
            f"A prompt is one text or one list of token ids, not {clip(ids)}. "
            "Check a batch of prompts one at a time."
        )
    return tuple(ids)


def _options(body: Mapping[str, Any]) -> dict[str, Any]:
    options = {str(key): value for key, value in body.items() if key not in _CONTENT_KEYS}
    if isinstance(options.get("extra_body"), Mapping):  # the OpenAI client's spelling
        options |= options.pop("extra_body")
    for name in ("mm_processor_kwargs", "chat_template_kwargs", "media_io_kwargs"):
        if not isinstance(options.get(name) or {}, Mapping):
            raise MmlabError(f'"{name}" must be an object, not {clip(options[name])}.')
    return options


def _from_body(body: Mapping[str, Any]) -> Request:
    model = body.get("model")
    request = Request(model=model if isinstance(model, str) else None, options=_options(body))
    if "messages" in body:
        messages = body["messages"]
        if not isinstance(messages, (list, tuple)) or not messages:
            raise MmlabError('"messages" must be a list of at least one message.')
        read = tuple(_message(message, number) for number, message in enumerate(messages, 1))
        return replace(request, messages=read)
    request = replace(request, attached=_attached(body.get("multi_modal_data") or {}))
    prompt = body.get("prompt_token_ids", body.get("prompt"))
    if prompt is None:
        raise MmlabError('The request has no "messages", "prompt" or "prompt_token_ids". Add one.')
    if isinstance(prompt, (list, tuple)) and len(prompt) == 1 and type(prompt[0]) is not int:
        prompt = prompt[0]
    if isinstance(prompt, str):
        return replace(request, prompt=_text(prompt, '"prompt"'))
    return replace(request, prompt_token_ids=_token_ids(prompt))


def _from_value(value: Any) -> Request:
    if isinstance(value, (list, tuple)):
        is_ids = bool(value) and type(value[0]) is int
        return _from_body({"prompt" if is_ids else "messages": value})
    if not isinstance(value, Mapping):
        raise MmlabError(f"{clip(value)} is not a request. Give a request body or its messages.")
    for wrapper in ("body", "request"):  # a line of an OpenAI batch file; a sample case
        if isinstance(value.get(wrapper), Mapping):
            return _from_body(value[wrapper])
    return _from_body({"messages": [value]} if "role" in value else value)


def read_request(source: Any, images: Any = None) -> Request:
    """A body or a message list, as a value, a paste or a file; or a raw prompt and its `images`."""
    if isinstance(source, Request):
        request = source
    else:
        request = _from_value(check_nesting(pasted_value(source), "The request"))
    if images is not None:
        request = _with_media(request, read_media(images))
    check_image_count(len(request.media))
    return request


def _with_media(request: Request, media: tuple[Medium, ...]) -> Request:
    """The given media in place of those whose size is not known, modality by modality."""
    if not request.messages and not request.media:
        return replace(request, attached=request.attached + tuple(map(Part.of, media)))
    given: dict[str, list[Medium]] = {}
    for medium in media:
        given.setdefault(medium.modality, []).append(medium)
    for modality, sized in given.items():
        unknown = sum(each.modality == modality and not each.known for each in request.media)
        if unknown != len(sized):
            raise MmlabError(
                f"{len(sized)} {modality}(s) were given for {unknown} {modality} part(s) without a "
                "size. Give one for each, in order."
            )

    def sized_one(old: Medium) -> Medium:
        if old.known or old.modality not in given:
            return old
        return replace(given[old.modality].pop(0), url=old.url)  # vLLM may refuse the address

    return request.map_media(sized_one)
