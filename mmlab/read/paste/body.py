"""Prepares a pasted request body for reading: each unknown value becomes an unknown of its kind."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mmlab.core.case import Client
from mmlab.core.errors import MmlabError, clip
from mmlab.core.finding import Finding
from mmlab.core.media import Image
from mmlab.core.messages import say
from mmlab.core.secrets import HIDDEN
from mmlab.read.images import read_image
from mmlab.read.paste.local_files import MEDIA, modality_in
from mmlab.read.text import IMAGE_ENDING
from mmlab.read.unknown import is_unknown, shown, unknowns_in

# Where the first is unknown, the second cannot be judged.
_DEPENDANTS = {
    "stream": "stream_options",
    "tools": "tool_choice",
    "logprobs": "top_logprobs",
    "add_generation_prompt": "continue_final_message",
}
_MAY_BE_UNKNOWN = ("model", "user", "seed", "stream", "request_id")
_SIZE = r"\d+x\d+"
_IMAGE_PATH = rf"[^:<>{{}}]{{1,300}}{IMAGE_ENDING}"
_CLIP_PATH = r"[^:<>{}]{1,300}\.[A-Za-z]\w{1,3}"
_BASE64 = r"(data:[\w/.+-]{0,40};base64,)?(?!.*xxxx)([A-Za-z\d+/=]{64,})"
_SHORTENED = 2_000  # less base64 than this, with a picture's first bytes, was cut for the paste


class InvalidRequest(MmlabError):
    """A request whose very shape vLLM would refuse."""


@dataclass(frozen=True)
class Call:
    """One request of a paste, and how it is sent."""

    body: Any
    client: Client = field(default_factory=Client)
    key: str | None = field(default=None, repr=False)  # the API key that it sends
    unread: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()

    @property
    def is_offline(self) -> bool:
        return self.client.route.startswith("LLM")

    @property
    def port(self) -> int:
        url = self.client.url or ""
        if typed := re.search(r":(\d{1,5})(?:/|$)", url):
            return int(typed[1])
        return 443 if url.startswith("https") else 80

    @property
    def model(self) -> str:
        named = self.body.get("model") if isinstance(self.body, Mapping) else None
        return named if isinstance(named, str) and not unknowns_in(named) else ""

    def _body_keys(self) -> tuple[str, ...]:
        if self.client.body_keys or not isinstance(self.body, Mapping):
            return self.client.body_keys
        body = dict(self.body)
        is_raw_http = self.client.route == "http" and not self.client.sdk_keywords
        if isinstance(body.get("extra_body"), Mapping) and not is_raw_http:
            body |= body.pop("extra_body")  # the SDK merges it into the body
        return tuple(map(str, body))

    def _key_matches(self, server_keys: tuple[str, ...]) -> bool | None:
        keys = [self.key or "", *server_keys]
        if not self.key or not server_keys or any(HIDDEN in key for key in keys):
            return None
        if self.key in server_keys:
            return True
        return None if unknowns_in(keys) else False

    def client_for(self, server_keys: tuple[str, ...]) -> Client:
        """Return the client with its body's keys, and whether it sends one of these API keys."""
        matches = self._key_matches(server_keys)
        return replace(self.client, body_keys=self._body_keys(), key_matches=matches)


def _refused_url(source: str) -> str:
    """Return the start of what vLLM cannot open either, or "" for a stand-in for an image."""
    if re.fullmatch(_IMAGE_PATH, source):
        return source
    if not (encoded := re.fullmatch(_BASE64, source)):
        return ""
    is_shortened = len(source) < _SHORTENED and encoded[2].startswith(("/9j/", "iVBOR", "UklGR"))
    if encoded[1]:
        return "" if is_shortened else encoded[1]
    return source[:16]


def _sent_type(part: Mapping[str, Any]) -> str:
    """Return a part's type, with "untyped" or "flat" (no inner "url") before it where it is so."""
    kind = part.get("type")
    if not isinstance(kind, str):
        return f"untyped {next((key for key in part if key != 'uuid'), '')}"
    inner = part.get(kind)
    if not kind.endswith("_url") or "uuid" in part or "**" in part or is_unknown(inner):
        return kind
    return kind if isinstance(inner, Mapping) and inner.keys() & {"url", "**"} else f"flat {kind}"


class Body:
    """A call's body without its unknowns, each of which is noted.

    `value` is what read_request takes, or None where the messages themselves are unknown.
    """

    def __init__(self, call: Call, forgives_images: bool) -> None:
        self.sent_part_types: list[str] = []
        self.unread: list[str] = []
        self.unknown_texts: list[str] = []
        self._call, self._forgives_images = call, forgives_images
        body = call.body
        self.value = self._body(body) if isinstance(body, Mapping) else self._messages(body)

    def require_known(self) -> Any:
        """Return the value, for work that needs all of a request."""
        unknown = [*self.unread, *(f"the text {clip(name)}." for name in self.unknown_texts)]
        if unknown:
            raise MmlabError(f"mmlab cannot know {unknown[0]} Put its value in its place.")
        return self.value

    def _text(self, value: Any) -> Any:
        self.unknown_texts += unknowns_in(value)
        return shown(value) if isinstance(value, str) else value

    def _medium(self, source: Any, modality: str) -> Any:
        if isinstance(source, Mapping):
            if "url" in source:
                return {**source, "url": self._medium(source["url"], modality)}
            return MEDIA[modality]() if unknowns_in(source) else source
        if names := unknowns_in(source):
            if modality == "image" and re.fullmatch(_SIZE, names[-1]):
                return names[-1]  # a picture that the script draws or resizes
            is_url = isinstance(source, str) and re.match(r"(?:https?|file)://", source)
            return MEDIA[modality](url=shown(source) if is_url else "")
        if not self._forgives_images or not isinstance(source, str):
            return source
        path = _IMAGE_PATH if modality == "image" else _CLIP_PATH
        if self._call.client.route == "http" and re.fullmatch(path, source):
            return MEDIA[modality](url=source)  # only the path is sent, even if the file is here
        return self._image(source) if modality == "image" else source

    def _image(self, source: str) -> Image:
        try:
            return read_image(source)
        except MmlabError:
            if not self._call.is_offline and (url := _refused_url(source)):
                return Image(url=url)
            self.unread.append(say("paste.unreadable-image", source=clip(source, 40)))
            return Image()

    def _part(self, part: Any) -> Any:
        if not isinstance(part, Mapping):
            return self._text(part)
        is_short_form = re.fullmatch(
            _SIZE, str(part.get(str(part.get("type"))))[:40]
        )  # mmlab's own
        if self._call.client.route in ("http", "LLM.chat") and not is_short_form:
            self.sent_part_types.append(_sent_type(part))
        read = {}
        for key, value in part.items():
            modality = modality_in(part.get("type") if key in ("url", "path") else key)
            read[key] = self._medium(value, modality) if modality else self._text(value)
        return read

    def _message(self, message: Any) -> Any:
        if not isinstance(message, Mapping):
            return message
        content = message.get("content")
        if not isinstance(content, (list, tuple)):
            return {**message, "content": self._text(content)}
        for part in filter(is_unknown, content):
            self.unread.append(say("paste.unknown-part", name=shown(part)))
        return {**message, "content": [self._part(p) for p in content if not is_unknown(p)]}

    def _messages(self, messages: Any) -> Any:
        if is_unknown(messages):
            messages = [messages]
        if not isinstance(messages, (list, tuple)) or not messages:
            return messages
        for message in filter(is_unknown, messages):
            self.unread.append(say("paste.unknown-messages", name=shown(message)))
        return [self._message(message) for message in messages if not is_unknown(message)] or None

    def _prompt(self, prompt: Any) -> Any:
        if isinstance(prompt, str) and not is_unknown(prompt):
            return self._text(prompt)
        # Whatever is missing from a raw prompt may be its markers or its turn format.
        self.unread.append(say("paste.unknown-prompt", name=clip(unknowns_in(prompt)[0])))
        return None

    def _attached(self, data: Any) -> Any:
        if is_unknown(data):
            self.unread.append(say("paste.unknown-media", name=shown(data)))
            return {}
        if not isinstance(data, Mapping):
            return data
        read = dict(data)
        for modality in MEDIA:
            if unknowns_in(data.get(modality)):
                is_several = isinstance(data[modality], list) and modality == "image"
                sources = data[modality] if is_several else [data[modality]]
                read[modality] = [self._medium(source, modality) for source in sources]
        return read

    def _body(self, body: Mapping[str, Any]) -> Any:
        read = {}
        for key, value in body.items():
            if key == "messages":
                read[key] = self._messages(value)
            elif key == "multi_modal_data":
                read[key] = self._attached(value)
            elif not (names := unknowns_in(value)):
                read[key] = value
            elif key in ("prompt", "prompt_token_ids"):
                read[key] = self._prompt(value)
            elif key not in _MAY_BE_UNKNOWN:
                self.unread.append(say("paste.unknown-field", key=key, name=clip(names[0])))
        for key, dependant in _DEPENDANTS.items():
            if key not in read and (key in body or "**" in body):
                read.pop(dependant, None)
        prompt_keys = read.keys() & {"messages", "prompt", "prompt_token_ids"}
        is_gone = any(read[key] is None and body[key] for key in prompt_keys)
        return None if is_gone or ("**" in body and not prompt_keys) else read
