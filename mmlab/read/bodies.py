"""A pasted request's unknown values, each as an unknown of its kind."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from mmlab.core.errors import MmlabError, clip
from mmlab.core.media import Audio, Image, Video
from mmlab.core.request import PROMPT_OPTIONS
from mmlab.read.images import read_image
from mmlab.read.unknown import UNKNOWN, shown, unknowns_in

# Where the first is unknown, the second cannot be judged.
_DEPENDANTS = {
    "stream": "stream_options",
    "tools": "tool_choice",
    "logprobs": "top_logprobs",
    "add_generation_prompt": "continue_final_message",
}
_MATTERS = (*PROMPT_OPTIONS, "max_tokens", "max_completion_tokens", "tools", "extra_body", "**")
_MEDIA = {"image": Image, "video": Video, "audio": Audio}
# A "written" request is a value with no client around it, and may use mmlab's own short forms.
Route = Literal["written", "http", "LLM.chat", "LLM.generate"]
_SIZE = re.compile(r"\d+x\d+")
_PATH = re.compile(r"(?i)[^:<>{}]{1,300}\.(?:jpe?g|png|webp|gif|bmp|tiff?)")
_BASE64 = re.compile(r"(data:[\w/.+-]{0,40};base64,)?(?!.*xxxx)([A-Za-z\d+/=]{64,})")
_SHORTENED = 2_000  # less base64 than this, with a picture's first bytes, was cut for the paste


def _refused_address(source: str) -> str:
    """The head of what vLLM cannot open either, or "" for what only stands in for an image."""
    if _PATH.fullmatch(source):
        return source
    if not (found := _BASE64.fullmatch(source)):
        return ""
    is_shortened = len(source) < _SHORTENED and found[2].startswith(("/9j/", "iVBOR", "UklGR"))
    if found[1]:
        return "" if is_shortened else found[1]
    return source[:16]


def _is_left_out(value: Any) -> bool:
    return isinstance(value, str) and bool(UNKNOWN.fullmatch(value))


def _lacks_url(part: Mapping[str, Any]) -> bool:
    """An image_url part, or its kin, without the inner {"url": ...}. A uuid may stand for it."""
    inner = part.get(part["type"])
    if not part["type"].endswith("_url") or "uuid" in part or "**" in part or _is_left_out(inner):
        return False
    return not (isinstance(inner, Mapping) and inner.keys() & {"url", "**"})


class Body:
    """`value` is what read_request takes, or None where the messages themselves are unknown."""

    def __init__(self, value: Any, route: Route = "written", forgives_images: bool = True) -> None:
        self.route = route
        self.is_offline = route.startswith("LLM")
        self.sent_part_types: list[str] = []
        self.unread: list[str] = []
        self.unknown_texts: list[str] = []
        self._forgives_images = forgives_images
        named = value.get("model") if isinstance(value, Mapping) else None
        self.model = named if isinstance(named, str) and not unknowns_in(named) else ""
        self.value = self._body(value) if isinstance(value, Mapping) else self._messages(value)

    def _text(self, value: Any) -> Any:
        self.unknown_texts += unknowns_in(value)
        return shown(value) if isinstance(value, str) else value

    def _medium(self, source: Any, modality: str) -> Any:
        if isinstance(source, Mapping):
            keys = [key for key in ("url", "data") if key in source]
            # Otherwise it stays whole, with keys such as "detail" that a server should get.
            needs_reading = unknowns_in(source) or (modality == "image" and self._forgives_images)
            return self._medium(source[keys[0]], modality) if keys and needs_reading else source
        if not (names := unknowns_in(source)):
            return self._image(source) if modality == "image" else source
        if modality == "image" and _SIZE.fullmatch(names[-1]):
            return names[-1]  # a picture that the script draws or resizes
        is_address = isinstance(source, str) and re.match(r"(?:https?|file)://", source)
        return _MEDIA[modality](url=shown(source) if is_address else "")

    def _image(self, source: Any) -> Any:
        if not self._forgives_images or not isinstance(source, str):
            return source
        if self.route == "http" and _PATH.fullmatch(source):  # even if the file is here
            return Image(url=source)
        try:
            return read_image(source)
        except MmlabError as error:
            if not self.is_offline and (address := _refused_address(source)):
                return Image(url=address)
            reason = str(error).partition(". ")[0]
            self.unread.append(f"an image, which is taken to be of unknown size: {reason}.")
            return Image()

    def _part(self, part: Any) -> Any:
        if not isinstance(part, Mapping):
            return self._text(part)
        kind = part.get("type")
        is_sent = self.route in ("http", "LLM.chat") and isinstance(kind, str)
        if is_sent and not _SIZE.fullmatch(str(part.get(kind))):  # which is mmlab's short form
            self.sent_part_types.append(f"flat {kind}" if _lacks_url(part) else str(kind))
        read = {}
        for key, value in part.items():
            modality = next((each for each in _MEDIA if each in str(key)), None)
            if key in ("url", "path"):
                modality = next((each for each in _MEDIA if each in str(part.get("type"))), None)
            read[key] = self._medium(value, modality) if modality else self._text(value)
        return read

    def _known(self, items: Any, what: str) -> list[Any]:
        for name in (shown(each) for each in items if _is_left_out(each)):
            self.unread.append(f"the {what} {name}, which the paste does not hold.")
        return [each for each in items if not _is_left_out(each)]

    def _message(self, message: Any) -> Any:
        if not isinstance(message, Mapping):
            return message
        content = message.get("content")
        if isinstance(content, (list, tuple)):
            return {**message, "content": [self._part(p) for p in self._known(content, "part")]}
        return {**message, "content": self._text(content)}

    def _messages(self, messages: Any) -> Any:
        if _is_left_out(messages):
            messages = [messages]
        if not isinstance(messages, (list, tuple)) or not messages:
            return messages
        return [self._message(each) for each in self._known(messages, "messages in")] or None

    def _attached(self, data: Any) -> Any:
        if _is_left_out(data):
            self.unread.append(f"the media in {shown(data)}, which the paste does not hold.")
            return {}
        if not isinstance(data, Mapping):
            return data
        read = dict(data)
        for modality in (each for each in _MEDIA if unknowns_in(data.get(each))):
            is_several = isinstance(data[modality], list) and modality == "image"
            sources = data[modality] if is_several else [data[modality]]
            read[modality] = [self._medium(each, modality) for each in sources]
        return read

    def _body(self, body: Mapping[str, Any]) -> Any:
        read = {}
        for key, value in body.items():
            if key == "messages":
                read[key] = self._messages(value)
            elif key in ("prompt", "prompt_token_ids") and unknowns_in(value):
                # Whatever is missing from a raw prompt may be its markers or its turn format.
                is_whole = not isinstance(value, str) or _is_left_out(value)
                read[key] = None if is_whole else self._text(value)
                if is_whole:
                    self.unread.append(
                        f"the prompt {clip(unknowns_in(value)[0])}, which only a run gives."
                    )
            elif key == "multi_modal_data":
                read[key] = self._attached(value)
            elif not (names := unknowns_in(value)):
                read[key] = value
            elif key in _MATTERS:
                self.unread.append(
                    f"the request's {key}, whose value {clip(names[0])} is not known."
                )
        for key, dependant in _DEPENDANTS.items():
            if key not in read and (key in body or "**" in body):
                read.pop(dependant, None)
        is_gone = any(
            key in read and read[key] is None and body[key]
            for key in ("messages", "prompt", "prompt_token_ids")
        )
        return None if is_gone else read
