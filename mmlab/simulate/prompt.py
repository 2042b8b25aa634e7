"""From messages to a prompt: vLLM's flattening, then the chat template."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from mmlab.core.errors import MmlabError
from mmlab.core.messages import say
from mmlab.core.request import Message, Part, Request
from mmlab.models.template import (
    ChatTemplate,
    TemplateRefusal,
    Turn,
    built_in_template,
    load_template,
)
from mmlab.models.tokenizers import OutlineTokenizer, Tokenizer, load_tokenizer
from mmlab.simulate.clips import count_clips
from mmlab.simulate.request.tool_calls import tool_definitions, turn_extras
from mmlab.simulate.server import Server


class TooManyMarkers(Exception):
    """In the string format, a message has more typed markers than images."""


@dataclass(frozen=True)
class Renderer:
    """The tokenizer and the chat template in use, with notes on any that is a stand-in."""

    tokenizer: Tokenizer
    template: ChatTemplate
    notes: tuple[str, ...]


def choose_renderer(server: Server, choice: str = "auto") -> Renderer:
    """Return the model's own tokenizer and template if they are available, or stand-ins."""
    model, family = server.model, server.family
    folder = None if choice == "outline" and family.has_formula else model.folder
    template = load_template(folder, model.signature) if folder else None
    notes = [] if template else [family.template_caveat()]
    tokenizer = family.own_tokenizer()
    if not tokenizer and folder and (folder / "tokenizer.json").is_file():
        tokenizer = load_tokenizer(folder / "tokenizer.json")
    if not tokenizer and choice == "model":
        raise MmlabError(
            f"The tokenizer of {model.name} is not available. Accept its licence on "
            "huggingface.co and run `hf auth login`, or give a folder with its tokenizer.json."
        )
    if not tokenizer:
        tokenizer = OutlineTokenizer(family)
        notes.append(say("media.outline-tokenizer"))
    if folder and not template:
        notes.append(say("media.built-in-template"))
    template = template or built_in_template(family.template)
    return Renderer(tokenizer, template, tuple(filter(None, notes)))


def content_format(server: Server, renderer: Renderer) -> str:
    """Return how the template gets a message's content: "string" or "openai"."""
    given = server.deployment.content_format
    return renderer.template.content_format(server.release) if given == "auto" else given


def _as_string(message: Message, placeholders: dict[str, str], server: Server) -> str:
    """Return a message as one string, with a placeholder first for each medium that lacks one."""
    interleave = server.deployment.interleave_mm_strings
    texts = []
    for part in message.parts:
        if part.medium and interleave:
            texts.append(placeholders[part.kind])
        elif not part.medium and part.text:
            texts.append(part.text)
    text, lines = "\n".join(texts), []
    counts = Counter(placeholders[part.kind] for part in message.parts if part.medium)
    del counts[""]  # a model for which vLLM writes nothing
    for placeholder, count in counts.items():
        if (missing := count - text.count(placeholder)) < 0:
            raise TooManyMarkers(say("vllm.more-markers", marker=placeholder))
        lines += [placeholder] * missing
    if text or server.release.newline_after_lone_image:
        lines.append(text)
    return "\n".join(lines)


def _placeholders(request: Request, server: Server) -> dict[str, str]:
    clips = count_clips(request, server)
    others = {clip.cost.modality: clip.rule.placeholder for clip in clips if clip.rule}
    return {"image": server.family.string_placeholder(server.release), **others}


def developer_as_system(turns: tuple[Message, ...]) -> tuple[Message, ...]:
    """Return the messages with the role "developer" renamed to "system", as vLLM does.

    If that leaves a system message after the first position, all are joined into a first one.
    """
    if all(turn.role != "developer" for turn in turns):
        return turns
    turns = tuple(
        Message("system", turn.parts) if turn.role == "developer" else turn for turn in turns
    )
    if all(turn.role != "system" for turn in turns[1:]):
        return turns
    texts = [
        "\n".join(part.text for part in turn.parts if not part.medium)
        for turn in turns
        if turn.role == "system"
    ]
    system = Message("system", (Part("text", "\n\n".join(filter(None, texts))),))
    return (system, *(turn for turn in turns if turn.role != "system"))


def flatten(request: Request, server: Server, renderer: Renderer) -> tuple[Message, ...]:
    """Return the messages as the template gets them: one text each, or their parts as sent."""
    turns = request.messages
    if content_format(server, renderer) == "string":
        placeholders = _placeholders(request, server)
        turns = tuple(
            replace(turn, parts=(Part("text", _as_string(turn, placeholders, server)),))
            for turn in turns
        )
    renames = server.release.developer_is_system and not renderer.template.knows_developer
    return developer_as_system(turns) if renames else turns


def _turn(message: Message, form: str) -> Turn:
    turn = {"role": message.role, **turn_extras(message)}
    is_tool_result = message.role == "tool" and not any(part.medium for part in message.parts)
    if form == "string" or is_tool_result:
        return turn | {"content": "\n".join(part.text for part in message.parts)}
    parts = [
        {"type": part.kind} if part.medium else {"type": "text", "text": part.text}
        for part in message.parts
    ]
    return turn | {"content": parts}


def _up_to_final_text(prompt: str, message: Message) -> str:
    """Cut the prompt after the last message's text, as continue_final_message asks."""
    texts = [part.text for part in message.parts if not part.medium]
    if not texts or texts[-1].strip() not in prompt:
        raise TemplateRefusal(say("request.nothing-to-continue"))
    text = texts[-1].lstrip()
    start = prompt.rindex(text.rstrip())
    keeps_spaces = prompt.startswith(text, start)
    return prompt[:start] + (text if keeps_spaces else text.rstrip())


def render(request: Request, flattened: tuple[Message, ...], form: str, renderer: Renderer) -> str:
    """Return the prompt that the chat template makes of the flattened messages."""
    options: dict[str, Any] = request.option("chat_template_kwargs")
    options.pop("turns", None)
    options["add_generation_prompt"] = bool(request.options.get("add_generation_prompt", True))
    if definitions := tool_definitions(request):
        options["tools"] = definitions
    turns = [_turn(message, form) for message in flattened]
    prompt = renderer.template.render(turns, **options)
    if request.options.get("continue_final_message") and not options["add_generation_prompt"]:
        return _up_to_final_text(prompt, flattened[-1])
    return prompt


def special_prefix(request: Request, server: Server, tokenizer: Tokenizer) -> list[int]:
    """Return the BOS that vLLM adds: by default to a raw prompt, but not to a chat."""
    by_default = not request.messages and server.family.adds_bos
    return tokenizer.prefix() if request.options.get("add_special_tokens", by_default) else []
