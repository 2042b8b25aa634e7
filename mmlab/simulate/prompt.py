"""From messages to a prompt: vLLM's flattening, then the chat template."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from mmlab.core.errors import MmlabError
from mmlab.core.messages import say
from mmlab.core.request import Message, Part, Request
from mmlab.models.template import ChatTemplate, Turn, built_in_template, load_template
from mmlab.models.tokenizers import OutlineTokenizer, Tokenizer, load_tokenizer
from mmlab.simulate.clips import count_clips
from mmlab.simulate.server import Server
from mmlab.simulate.tool_calls import tool_definitions, turn_extras


class TooManyMarkers(Exception):
    """The string format found more typed markers in a message than images."""


@dataclass(frozen=True)
class Tools:
    """The tokenizer and template in use, and what stands in for the model's own."""

    tokenizer: Tokenizer
    template: ChatTemplate
    notes: tuple[str, ...]


def choose_tools(server: Server, choice: str = "auto") -> Tools:
    model, family = server.model, server.family
    folder = None if choice == "outline" and family.has_formula else model.folder
    template = load_template(folder, model.signature) if folder else None
    notes = [] if template else [family.outline_caveat()]
    tokenizer = family.own_tokenizer()
    if not tokenizer and folder and (folder / "tokenizer.json").is_file():
        tokenizer = load_tokenizer(folder / "tokenizer.json")
    if not tokenizer and choice == "model":
        raise MmlabError(
            f"The tokenizer of {model.name} is not at hand. Accept its licence on "
            "huggingface.co and run `hf auth login`, or give a folder with its tokenizer.json."
        )
    if not tokenizer:
        tokenizer = OutlineTokenizer(family)
        notes.append(
            "Without the model's tokenizer, ids are exact at the edges of an image, and the "
            "number of text tokens is an estimate."
        )
    if folder and not template:
        notes.append("The model's files hold no chat template, so a built-in one is used.")
    return Tools(
        tokenizer, template or built_in_template(family.template), tuple(filter(None, notes))
    )


def content_format(server: Server, tools: Tools) -> str:
    given = server.deployment.content_format
    return tools.template.content_format(server.release.version) if given == "auto" else given


def _as_string(message: Message, placeholders: dict[str, str], server: Server) -> str:
    interleave = server.deployment.interleave_mm_strings
    texts = [
        placeholders[part.kind] if part.medium else part.text
        for part in message.parts
        if (interleave if part.medium else part.text)
    ]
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
    others = {each.cost.modality: each.rule.placeholder for each in clips if each.rule}
    return {"image": server.family.string_placeholder(server.release), **others}


def developer_as_system(turns: tuple[Message, ...]) -> tuple[Message, ...]:
    """The role renamed. Unless one system message then opens the chat, all are joined there."""
    if all(turn.role != "developer" for turn in turns):
        return turns
    turns = tuple(Message("system", t.parts) if t.role == "developer" else t for t in turns)
    if all(turn.role != "system" for turn in turns[1:]):
        return turns
    texts = [
        "\n".join(part.text for part in turn.parts if not part.medium)
        for turn in turns
        if turn.role == "system"
    ]
    system = Message("system", (Part("text", "\n\n".join(filter(None, texts))),))
    return (system, *(turn for turn in turns if turn.role != "system"))


def flatten(request: Request, server: Server, tools: Tools) -> tuple[Message, ...]:
    """The messages as the template gets them: one text each, or their parts as sent."""
    turns = request.messages
    if content_format(server, tools) == "string":
        placeholders = _placeholders(request, server)
        turns = tuple(
            replace(turn, parts=(Part("text", _as_string(turn, placeholders, server)),))
            for turn in turns
        )
    renames = server.release.developer_is_system and not tools.template.knows_developer
    return developer_as_system(turns) if renames else turns


def _turn(message: Message, form: str) -> Turn:
    turn = {"role": message.role, **turn_extras(message)}
    is_result = message.role == "tool" and not any(part.medium for part in message.parts)
    if form == "string" or is_result:
        return turn | {"content": "\n".join(part.text for part in message.parts)}
    parts = [
        {"type": part.kind} if part.medium else {"type": "text", "text": part.text}
        for part in message.parts
    ]
    return turn | {"content": parts}


def render(request: Request, flattened: tuple[Message, ...], form: str, tools: Tools) -> str:
    options: dict[str, Any] = request.option("chat_template_kwargs")
    options.pop("turns", None)
    options["add_generation_prompt"] = bool(request.options.get("add_generation_prompt", True))
    if definitions := tool_definitions(request):
        options["tools"] = definitions
    turns = [_turn(message, form) for message in flattened]
    return tools.template.render(turns, **options)


def special_prefix(request: Request, server: Server, tokenizer: Tokenizer) -> list[int]:
    """The BOS that vLLM adds: to a raw prompt, and not to a chat, unless the request says so."""
    by_default = not request.messages and server.family.adds_bos
    return tokenizer.prefix() if request.options.get("add_special_tokens", by_default) else []
