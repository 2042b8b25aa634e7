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
    """Text, a medium, or something that mmlab cannot judge, with its type in `text`."""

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


def _spelled(clip: Video | Audio) -> Any:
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
        """In the order of the prompt."""
        return tuple(part.medium for part in self.parts if part.medium)

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple(part.image for part in self.parts if part.image)

    @property
    def videos(self) -> tuple[Video, ...]:
        return tuple(part.video for part in self.parts if part.video)

    @property
    def clips(self) -> tuple[Video | Audio, ...]:
        return tuple(each for each in self.media if not isinstance(each, Image))

    @property
    def uses_tools(self) -> bool:
        calls = any("tool_calls" in message.extra for message in self.messages)
        return calls or bool(self.options.get("tools"))

    @property
    def unjudged(self) -> tuple[str, ...]:
        """The kinds of content, such as image_embeds, that mmlab does not model."""
        return tuple(dict.fromkeys(part.text for part in self.parts if part.kind == "other"))

    @property
    def text(self) -> str:
        return self.prompt or "\n".join(part.text for part in self.parts if part.kind == "text")

    @property
    def max_tokens(self) -> int | None:
        asked = self.options.get("max_completion_tokens") or self.options.get("max_tokens")
        return asked if type(asked) is int else None

    @property
    def processor_kwargs(self) -> dict[str, Any]:
        return self.option("mm_processor_kwargs")

    def require_followed(self) -> None:
        if self.unjudged:
            raise MmlabError(
                "mmlab follows text, images, videos and sounds, and this request has "
                f"{', '.join(self.unjudged)}. Remove those to check the rest."
            )

    def without_options(self, *names: str) -> "Request":
        return replace(self, options={k: v for k, v in self.options.items() if k not in names})

    def option(self, name: str) -> dict[str, Any]:
        """A body key whose value is an object."""
        return dict(self.options.get(name) or {})

    def map_parts(self, change: Callable[[Part], Part]) -> "Request":
        messages = (replace(each, parts=tuple(map(change, each.parts))) for each in self.messages)
        return replace(self, messages=tuple(messages), attached=tuple(map(change, self.attached)))

    def map_images(self, change: Callable[[Image], Image]) -> "Request":
        return self.map_parts(
            lambda part: replace(part, image=change(part.image)) if part.image else part
        )

    def map_media(self, change: Callable[[Medium], Medium]) -> "Request":
        return self.map_parts(lambda part: Part.of(change(part.medium)) if part.medium else part)

    def body(
        self, image: Callable[[Image], Any], clip: Callable[[Video | Audio], Any] = _spelled
    ) -> dict[str, Any]:
        """The request as vLLM takes it, with `image` and `clip` to write each medium."""

        def write(medium: Medium) -> Any:
            return image(medium) if isinstance(medium, Image) else clip(medium)

        body: dict[str, Any] = {"model": self.model} if self.model else {}
        if self.messages:
            body["messages"] = [
                {"role": message.role, "content": [_spell(p, write) for p in message.parts]}
                | message.extra
                for message in self.messages
            ]
        elif self.prompt_token_ids is not None:
            body["prompt_token_ids"] = list(self.prompt_token_ids)
        else:
            body["prompt"] = self.prompt
        for medium in filter(None, (part.medium for part in self.attached)):
            attached = body.setdefault("multi_modal_data", {})
            attached.setdefault(medium.modality, []).append(write(medium))
        return body | self.options


def _spell(part: Part, write: Callable[[Medium], Any]) -> dict[str, Any]:
    if part.medium:
        return {"type": f"{part.kind}_url", f"{part.kind}_url": {"url": write(part.medium)}}
    return {"type": "text", "text": part.text} if part.kind == "text" else {"type": part.text}


def user_turn(*content: str | Medium, **options: Any) -> Request:
    return Request((Message("user", tuple(map(Part.of, content))),), options=options)
