"""Reads a chat request or a raw prompt, in any of the shapes in which people write one."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mmlab.core.errors import MmlabError, clip
from mmlab.core.media import Audio, Image, Medium, Video
from mmlab.core.messages import say
from mmlab.core.request import Message, Part, Request
from mmlab.read.images import check_media_count, read_image, read_images
from mmlab.read.media import (
    is_remote_clip,
    modality_of,
    read_audio,
    read_media,
    read_medium,
    read_video,
)
from mmlab.read.paste.body import InvalidRequest
from mmlab.read.paste.local_files import SOURCE_KEYS
from mmlab.read.pasted import pasted_value
from mmlab.read.text import check_nesting

# The types of part that mmlab reads. Each is also a key under which the content may stand.
_PART_TYPES = {
    "text": ("text", "input_text", "output_text", "refusal"),
    "image": ("image_url", "image", "image_pil", "input_image"),
    "video": ("video_url", "video", "input_video"),
    "audio": ("audio_url", "audio", "input_audio"),
}
_KINDS = {name: kind for kind, names in _PART_TYPES.items() for name in names}
_PART_KEYS = ("type", "uuid", "data", "format", *SOURCE_KEYS)
_EXTRA_KEYS = ("tool_calls", "tool_call_id", "name")
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data")


def _source(part: Mapping[str, Any], kind: str) -> Any:
    keys = (*_PART_TYPES[kind], *SOURCE_KEYS)
    source = next((part[key] for key in keys if part.get(key) is not None), None)
    if not isinstance(source, Mapping):
        return source
    if isinstance(data := source.get("data"), str):  # input_audio's bare base64
        return data if data.startswith("data:") else f"data:;base64,{data}"
    return source.get("url")


def _image(source: Any) -> Image:
    if isinstance(source, str) and "://" not in source and modality_of(source) == "video":
        return Image(url="video.mp4")  # a diagnosis says that the server cannot read it
    return Image() if source is None else read_image(source)


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise InvalidRequest(say("read.not-text", key=key, value=clip(value)))
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(say("read.lone-surrogate", key=key)) from error
    return value


def _type_of(part: Mapping[str, Any]) -> str:
    return _text(part.get("type") or next((key for key in part if key != "uuid"), None), "type")


def _part(part: Any) -> Part:
    if isinstance(part, str):
        return Part("text", _text(part, "content"))
    if not isinstance(part, Mapping):
        return Part.of(read_medium(part))
    kind = _KINDS.get(_type_of(part))
    if kind is None:
        return Part("other", _type_of(part))
    if kind == "text":
        return Part("text", _text(part.get("text", part.get("refusal")), "text"))
    source = _source(part, kind)
    if kind == "video":
        return Part.of(Video(url=source) if is_remote_clip(source) else read_video(source))
    if kind == "audio":
        return Part.of(Audio(url=source) if is_remote_clip(source) else read_audio(source))
    return Part.of(_image(source))


def _message(message: Any, number: int) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequest(say("read.no-role", number=number, message=clip(message)))
    content = message.get("content")
    if content is None:
        content = []
    elif isinstance(content, str):
        content = [content]
    elif not isinstance(content, (list, tuple)):
        raise InvalidRequest(say("read.bad-content", number=number, content=clip(content)))
    extra = {key: message[key] for key in _EXTRA_KEYS if message.get(key)}
    return Message(_text(message["role"], "role"), tuple(map(_part, content)), extra)


def _other_keys(value: Mapping[str, Any], known: tuple[str, ...]) -> Iterator[str]:
    for key, item in value.items():
        is_empty = item is None or (isinstance(item, (str, list, dict)) and not item)
        if key not in known and not is_empty:
            yield str(key)


def _unknown_keys(message: Mapping[str, Any]) -> Iterator[str]:
    """Yield the keys of a message and its parts that `_message` leaves out."""
    yield from _other_keys(message, ("role", "content", *_EXTRA_KEYS))
    content = message.get("content")
    for part in content if isinstance(content, (list, tuple)) else ():
        if isinstance(part, Mapping) and (kind := _KINDS.get(_type_of(part))):
            yield from _other_keys(part, (*_PART_KEYS, *_PART_TYPES[kind]))
            for key in _PART_TYPES[kind]:
                if isinstance(part.get(key), Mapping):
                    yield from _other_keys(part[key], _PART_KEYS)


def _clips_in(value: Any) -> list[Any]:
    """Return the clips under one key of multi_modal_data, where a list may also be one video."""
    if not isinstance(value, list):
        return [] if value is None else [value]
    first = value[0] if value else None
    is_one = type(first) is int or hasattr(first, "mode") or len(getattr(first, "shape", ())) == 3
    return [value] if is_one else value


def _attached(data: Any) -> tuple[Part, ...]:
    if not isinstance(data, Mapping):
        raise InvalidRequest(say("read.not-an-object", key="multi_modal_data", value=clip(data)))
    media: list[Medium] = [
        *read_images(data.get("image")),
        *map(read_video, _clips_in(data.get("video"))),
        *map(read_audio, _clips_in(data.get("audio"))),
    ]
    others = (Part("other", str(kind)) for kind in data if kind not in ("image", "video", "audio"))
    return (*map(Part.of, media), *others)


def _token_ids(ids: Any) -> tuple[int, ...]:
    is_list = isinstance(ids, (list, tuple))
    if not is_list or not all(type(token) is int and 0 <= token < 2**31 for token in ids):
        raise MmlabError(say("read.bad-prompt", prompt=clip(ids)))
    return tuple(ids)


def _options(body: Mapping[str, Any]) -> dict[str, Any]:
    read_apart = ("messages", "model", *_PROMPT_KEYS)
    options = {str(key): value for key, value in body.items() if key not in read_apart}
    if isinstance(options.get("extra_body"), Mapping):  # the OpenAI client's spelling
        options |= options.pop("extra_body")
    for key in ("mm_processor_kwargs", "chat_template_kwargs", "media_io_kwargs"):
        if not isinstance(options.get(key) or {}, Mapping):
            raise InvalidRequest(say("read.not-an-object", key=key, value=clip(options[key])))
    return options


def _with_messages(request: Request, body: Mapping[str, Any]) -> Request:
    messages = body["messages"]
    if not isinstance(messages, (list, tuple)) or not messages:
        raise InvalidRequest(say("read.bad-messages"))
    read = tuple(_message(message, number) for number, message in enumerate(messages, 1))
    keys = [key for message in messages for key in _unknown_keys(message)]
    keys += [key for key in _PROMPT_KEYS if body.get(key) is not None]
    return replace(request, messages=read, unknown_keys=tuple(dict.fromkeys(keys)))


def _from_body(body: Mapping[str, Any]) -> Request:
    model = None if body.get("model") is None else _text(body["model"], "model")
    request = Request(model=model, options=_options(body))
    if "messages" in body:
        return _with_messages(request, body)
    request = replace(request, attached=_attached(body.get("multi_modal_data") or {}))
    prompt = body.get("prompt_token_ids", body.get("prompt"))
    if prompt is None:
        raise InvalidRequest(say("read.no-prompt"))
    if isinstance(prompt, (list, tuple)) and len(prompt) == 1 and type(prompt[0]) is not int:
        prompt = prompt[0]
    if isinstance(prompt, str):
        return replace(request, prompt=_text(prompt, "prompt"))
    return replace(request, prompt_token_ids=_token_ids(prompt))


def _from_value(value: Any) -> Request:
    if isinstance(value, (list, tuple)):
        is_ids = bool(value) and type(value[0]) is int
        return _from_body({"prompt" if is_ids else "messages": value})
    if not isinstance(value, Mapping):
        raise InvalidRequest(say("read.not-a-request", value=clip(value)))
    for wrapper in ("body", "request"):  # a line of an OpenAI batch file; a sample case
        if isinstance(value.get(wrapper), Mapping):
            return _from_body(value[wrapper])
    return _from_body({"messages": [value]} if "role" in value else value)


def _with_media(request: Request, media: tuple[Medium, ...]) -> Request:
    """Put the given media in place of those whose size is not known, modality by modality."""
    if not request.messages and not request.media:
        return replace(request, attached=request.attached + tuple(map(Part.of, media)))
    given: dict[str, list[Medium]] = {}
    for medium in media:
        given.setdefault(medium.modality, []).append(medium)
    for modality, sized in given.items():
        needed = sum(old.modality == modality and not old.known for old in request.media)
        if needed != len(sized):
            raise MmlabError(
                f"{len(sized)} {modality}(s) were given for {needed} {modality} part(s) without a "
                "size. Give one for each, in order."
            )

    def with_size(old: Medium) -> Medium:
        if old.known or old.modality not in given:
            return old
        return replace(given[old.modality].pop(0), url=old.url)  # vLLM may refuse the URL

    return request.map_media(with_size)


def read_request(source: Any, images: Any = None) -> Request:
    """Read a body or messages (a value, a paste or a file), or a raw prompt with its `images`."""
    if isinstance(source, Request):
        request = source
    else:
        request = _from_value(check_nesting(pasted_value(source)))
    if images is not None:
        request = _with_media(request, read_media(images))
    check_media_count(len(request.media))
    return request
