"""Content that a chat template leaves out, so that the model answers without having seen it."""

from collections.abc import Iterator
from dataclasses import replace

from mmlab.core.finding import Finding, finding
from mmlab.core.request import Message, Part, Request
from mmlab.models.template import TemplateRefusal
from mmlab.simulate import prompt
from mmlab.simulate.calculate import follows_prompt
from mmlab.simulate.simulation import Simulation
from mmlab.simulate.tool_calls import tool_definitions


def _tag(message: int, part: int) -> str:
    return f"text{message}of{part}here"


def content_dropped(seen: Simulation) -> Iterator[Finding]:
    """Each text is swapped for a tag of its own, since a short one may stand in any prompt."""
    trace, request, server = seen.trace, seen.request, seen.server
    if not (trace and trace.flattened and trace.prompt is not None):
        return
    if not follows_prompt(seen.case.request or request, server):
        return
    request, tagged, places = trace.request, [], []  # without clips that are only counted
    for m, message in enumerate(request.messages):
        texts = [p for p, part in enumerate(message.parts) if part.text.strip()]
        places += [(m, p) for p in texts]
        parts = (Part("text", _tag(m, p)) if p in texts else e for p, e in enumerate(message.parts))
        tagged.append(replace(message, parts=tuple(parts)))
    tools = prompt.choose_tools(server, seen.case.tokenizer)
    probe = replace(request, messages=tuple(tagged))
    try:
        text = prompt.render(
            probe, prompt.flatten(probe, server, tools), trace.content_format, tools
        )
    except TemplateRefusal:  # it reads the texts themselves
        return
    evidence = f"The content format is {trace.content_format}."
    if lost := [m for m, p in places if _tag(m, p) not in text]:
        said = f"The chat template leaves out text of message {lost[0] + 1}, and raises nothing."
        yield finding("content-dropped", f"{said} The model never sees it.", evidence=evidence)
    elif trace.cause == "marker-missing" and with_texts(request) != request:
        said = "The chat template leaves out an image that has no text in its message."
        yield finding("content-dropped", said, evidence=evidence)
    elif any(tool["function"]["name"] not in text for tool in tool_definitions(request) or ()):
        said = "The chat template leaves out the request's tools, so the model cannot call them."
        fix = "Pass a template that writes tools with --chat-template."
        yield finding("content-dropped", said, "warning", fix=fix)


def with_texts(request: Request) -> Request:
    """Guard 4's template writes a message's images only beside a text. An empty one will do."""
    messages = [
        Message(each.role, (*each.parts, Part("text")))
        if {part.kind for part in each.parts} == {"image"}
        else each
        for each in request.messages
    ]
    return replace(request, messages=tuple(messages))


def with_joined_texts(request: Request) -> Request:
    """Gemma 3's template reads only the first part of a system message."""
    messages = []
    for each in request.messages:
        texts = [part.text for part in each.parts if not part.medium]
        parts = (*(part for part in each.parts if part.medium), Part("text", "\n".join(texts)))
        messages.append(replace(each, parts=parts) if len(texts) > 1 else each)
    return replace(request, messages=tuple(messages))
