"""A chat request or a raw prompt."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mmlab.core.errors import MmlabError
from mmlab.core.media import Audio, Image, Medium, Video

# Body keys that shape the prompt.
PROMPT_OPTIONS = (
    "add_special_tokens",
    "add_generation_prompt",
    "chat_template_kwargs",
    "mm_processor_kwargs",
    "media_io_kwargs",
    "tools",
    "tool_choice",
)


@dataclass(frozen=True)
class Part:
    """Text or a medium. For the kind "other", which mmlab cannot follow, `text` is the type."""

    kind: Literal["text", "image", "video", "audio", "other"]
    text: str = ""
    image: Image | None = None
    video: Video | None = None
    audio: Audio | None = None

    @classmethod
    def of(cls, content: str | Medium) -> "Part":
        match content:
            case str():
                return cls("text", content)
            case Image():
                return cls("image", image=content)
            case Video():
                return cls("video", video=content)
        return cls("audio", audio=content)

    @property
    def medium(self) -> Medium | None:
        return self.image or self.video or self.audio


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[Part, ...]
    extra: dict[str, Any] = field(default_factory=dict)  # tool_calls, tool_call_id and name


def _size_or_url(clip: Video | Audio) -> Any:
    return clip.spelled


@dataclass(frozen=True)
class Request:
    """Either messages, or a raw prompt (text or ids) with the media that go beside it."""

    messages: tuple[Message, ...] = ()
    prompt: str | None = None
    prompt_token_ids: tuple[int, ...] | None = None
    attached: tuple[Part, ...] = ()
    model: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # the body's other keys
    unknown_keys: tuple[str, ...] = ()  # in its messages and parts, such as Ollama's "images"

    @property
    def parts(self) -> tuple[Part, ...]:
        return tuple(part for message in self.messages for part in message.parts) + self.attached

    @property
    def media(self) -> tuple[Medium, ...]:
        """The images, videos and audio clips, in the order of the prompt."""
        return tuple(part.medium for part in self.parts if part.medium)

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple(part.image for part in self.parts if part.image)

    @property
    def videos(self) -> tuple[Video, ...]:
        return tuple(part.video for part in self.parts if part.video)

    @property
    def clips(self) -> tuple[Video | Audio, ...]:
        return tuple(medium for medium in self.media if not isinstance(medium, Image))

    @property
    def uses_tools(self) -> bool:
        calls = any("tool_calls" in message.extra for message in self.messages)
        return calls or bool(self.options.get("tools"))

    @property
    def unjudged(self) -> tuple[str, ...]:
        """The kinds of content, such as image_embeds, that mmlab cannot follow."""
        return tuple(dict.fromkeys(part.text for part in self.parts if part.kind == "other"))

    @property
    def text(self) -> str:
        return self.prompt or "\n".join(part.text for part in self.parts if part.kind == "text")

    @property
    def max_tokens(self) -> int | None:
        """The limit on the answer. Like the server, this reads 100.0 and "100" as 100."""
        asked = self.options.get("max_completion_tokens") or self.options.get("max_tokens")
        if type(asked) is int:
            return asked
        digits = str(asked).removesuffix(".0")
        return int(digits) if digits.isdecimal() and len(digits) < 20 else None

    @property
    def processor_kwargs(self) -> dict[str, Any]:
        return self.option("mm_processor_kwargs")

    def require_followed(self) -> None:
        """Raise if the request has content that mmlab cannot follow."""
        if self.unjudged:
            raise MmlabError(
                "mmlab follows text, images, videos and audio, but this request has "
                f"{', '.join(self.unjudged)}. Remove those to check the rest."
            )

    def with_options(self, **options: Any) -> "Request":
        return replace(self, options=self.options | options)

    def without_options(self, *names: str) -> "Request":
        kept = {name: value for name, value in self.options.items() if name not in names}
        return replace(self, options=kept)

    def option(self, name: str) -> dict[str, Any]:
        """Return a copy of a field whose value is an object, or an empty one if it is not set."""
        return dict(self.options.get(name) or {})

    def map_parts(self, change: Callable[[Part], Part]) -> "Request":
        messages = (
            replace(message, parts=tuple(map(change, message.parts))) for message in self.messages
        )
        return replace(self, messages=tuple(messages), attached=tuple(map(change, self.attached)))

    def map_images(self, change: Callable[[Image], Image]) -> "Request":
        return self.map_parts(
            lambda part: replace(part, image=change(part.image)) if part.image else part
        )

    def map_media(self, change: Callable[[Medium], Medium]) -> "Request":
        return self.map_parts(lambda part: Part.of(change(part.medium)) if part.medium else part)

    def with_unknown_as(self, stand_in: Image | Video) -> "Request":
        """Return the request with the stand-in for each medium of its kind and of unknown size."""

        def sized(medium: Medium) -> Medium:
            is_unknown = medium.modality == stand_in.modality and not medium.known
            return replace(stand_in, url=medium.url) if is_unknown else medium

        return self.map_media(sized)

    def body(
        self, image: Callable[[Image], Any], clip: Callable[[Video | Audio], Any] = _size_or_url
    ) -> dict[str, Any]:
        """Return the request as vLLM takes it, using `image` and `clip` to write each medium."""

        def write(medium: Medium) -> Any:
            return image(medium) if isinstance(medium, Image) else clip(medium)

        body: dict[str, Any] = {"model": self.model} if self.model else {}
        if self.messages:
            body["messages"] = [_message_body(message, write) for message in self.messages]
        elif self.prompt_token_ids is not None:
            body["prompt_token_ids"] = list(self.prompt_token_ids)
        else:
            body["prompt"] = self.prompt
        for part in self.attached:
            if part.medium:
                attached = body.setdefault("multi_modal_data", {})
                attached.setdefault(part.medium.modality, []).append(write(part.medium))
        return body | self.options


def _message_body(message: Message, write: Callable[[Medium], Any]) -> dict[str, Any]:
    content = [_part_body(part, write) for part in message.parts]
    return {"role": message.role, "content": content} | message.extra


def _part_body(part: Part, write: Callable[[Medium], Any]) -> dict[str, Any]:
    if part.medium:
        return {"type": f"{part.kind}_url", f"{part.kind}_url": {"url": write(part.medium)}}
    return {"type": "text", "text": part.text} if part.kind == "text" else {"type": part.text}


def user_turn(*content: str | Medium, **options: Any) -> Request:
    """Return a chat request with one user message."""
    return Request((Message("user", tuple(map(Part.of, content))),), options=options)
