"""Faults in the prompt that the model is given: markers, BOS, template and truncation."""

import re
from collections.abc import Iterator
from dataclasses import replace

from mmlab.core.case import Case
from mmlab.core.finding import Finding, finding
from mmlab.core.messages import counted, join, say
from mmlab.core.request import Part, Request
from mmlab.core.trace import Trace
from mmlab.models.files import read_template
from mmlab.models.template import TemplateRefusal
from mmlab.simulate import prompt
from mmlab.simulate.request.tool_calls import follows_tools, tool_definitions
from mmlab.simulate.server import Server

_BASE_MODEL = re.compile(r"(?i)gemma-(?:3-\d+b-pt|3-270m|4-e?\d+b(?:-a\d+b)?)$")
_PROMPT_FLAGS = ("chat_template", "tokenizer", "tokenizer_mode", "config")


def follows_prompt(request: Request, server: Server) -> bool:
    """Return False if a flag, a field or tools make vLLM render another prompt than mmlab does."""
    flags = server.deployment.other_flags
    if any(flags.get(name, "auto") != "auto" for name in _PROMPT_FLAGS):
        return False
    return follows_tools(request, server) and not request.options.get("chat_template")


def _trace_finding(trace: Trace, cause: str, server: Server) -> Finding:
    evidence = trace.error or ""
    if cause in ("marker-missing", "marker-extra") and trace.prompt_ids and not trace.request.clips:
        marker = server.family.marker
        markers = sum(trace.pieces[token] == marker for token in trace.prompt_ids)
        images = counted(len(trace.request.media), "image")
        count = say("prompt.marker-count", markers=markers, marker=marker, images=images)
        evidence = join([count, evidence])
    is_server_error = cause == "newline-merge" or (
        cause == "marker-missing" and not server.release.no_marker_is_client_error
    )
    failure = "error" if is_server_error else "rejected"
    return finding(
        cause,
        trace.answer,
        "warning" if cause == "token-drift" else "error",
        evidence=evidence,
        outcome=failure if trace.verdict == "error" else "ok",
        error=trace.error,
    )


def _bos_findings(trace: Trace, server: Server) -> Iterator[Finding]:
    bos, ids = server.family.bos, trace.prompt_ids
    if not bos or not ids:
        return
    count = next((index for index, token in enumerate(ids) if trace.pieces[token] != bos), len(ids))
    evidence = say("prompt.bos-count", count=count, bos=bos)
    if count == 0:
        yield finding("bos-missing", say("prompt.bos-missing", bos=bos), evidence=evidence)
    elif count > 1:
        message = say("prompt.bos-doubled", count=count, bos=bos)
        # vLLM's own offline image examples do this, and their answers survive it.
        is_harmless = bool(trace.request.attached)
        yield finding(
            "bos-doubled", message, "warning" if is_harmless else "error", evidence=evidence
        )


def _template_findings(request: Request, server: Server) -> Iterator[Finding]:
    model = server.model
    if model.folder and (model.folder / "tokenizer_config.json").is_file():
        # vLLM has templates of its own for some of the vision models without a formula.
        needs_own = model.family.has_formula or not model.takes_images
        is_missing = needs_own and not read_template(model.folder)
        details = {"evidence": say("prompt.no-template-in-files"), "how": "model files"}
    else:
        is_missing = bool(_BASE_MODEL.search(model.name))
        details = {"evidence": say("prompt.named-as-base-model")}
    turn_token = model.family.turn_token
    if request.messages and is_missing and "chat_template" not in server.deployment.other_flags:
        yield finding("template-missing", say("prompt.no-template"), "error", **details)
    elif request.prompt is not None and not is_missing and turn_token not in request.prompt:
        evidence = say("prompt.no-turn-token", token=turn_token)
        yield finding("template-missing", say("prompt.bare-prompt"), "warning", evidence=evidence)


def _with_tagged_texts(request: Request) -> tuple[Request, dict[str, int]]:
    """Replace each text by a unique tag. Returns the request, and each tag's message number."""
    messages, tags = [], dict[str, int]()
    for number, message in enumerate(request.messages, 1):
        parts = []
        for part in message.parts:
            if part.text.strip():
                part = Part("text", f"text{len(tags)}here")
                tags[part.text] = number
            parts.append(part)
        messages.append(replace(message, parts=tuple(parts)))
    return replace(request, messages=tuple(messages)), tags


def _dropped_content(trace: Trace, server: Server, tokenizer: str) -> Iterator[Finding]:
    """Find what the chat template leaves out. Texts become tags, since "a" is in any prompt."""
    if not trace.flattened or trace.prompt is None:
        return
    request, tags = _with_tagged_texts(trace.request)
    renderer = prompt.choose_renderer(server, tokenizer)
    try:
        flattened = prompt.flatten(request, server, renderer)
        rendered = prompt.render(request, flattened, trace.content_format, renderer)
    except TemplateRefusal:  # this template reads the texts themselves
        return
    evidence = say("prompt.content-format", format=trace.content_format)
    has_lone_image = any(
        {part.kind for part in message.parts} == {"image"} for message in request.messages
    )
    if lost := [number for tag, number in tags.items() if tag not in rendered]:
        message = say("prompt.text-dropped", number=lost[0])
        yield finding("content-dropped", message, evidence=evidence)
    elif trace.cause == "marker-missing" and has_lone_image:
        yield finding("content-dropped", say("prompt.image-dropped"), evidence=evidence)
    elif any(tool["function"]["name"] not in rendered for tool in tool_definitions(request) or ()):
        message, fix = say("prompt.tools-dropped"), say("prompt.use-tool-template")
        yield finding("content-dropped", message, "warning", fix=fix)


def _truncation_findings(trace: Trace, server: Server, longest: int) -> Iterator[Finding]:
    if saved := prompt.choose_renderer(server).tokenizer.saved_truncation:
        yield finding(
            "image-truncated",
            say("prompt.tokenizer-truncates", limit=saved),
            "error" if longest > saved else "warning",
            evidence=say("prompt.image-prompt-length", tokens=longest),
            how="model files",
        )
    kept = trace.request.options.get("truncate_prompt_tokens")
    if type(kept) is int and kept > 0 and trace.ranges:
        pieces = [trace.pieces[token] for token in trace.prompt_ids]
        from_marker = trace.prompt_ids[pieces.index(server.family.marker) :]
        distance = sum(trace.weights.get(token, 1) for token in from_marker)
        if distance > kept:
            message = say("prompt.request-truncates", kept=kept)
            evidence = say("prompt.marker-distance", tokens=distance)
            yield finding("image-truncated", message, evidence=evidence)


def check_prompt(
    case: Case, request: Request, server: Server, trace: Trace | None, longest: int
) -> Iterator[Finding]:
    """Yield the prompt's faults. `longest` is the most tokens that a prompt with an image takes."""
    if case.gaps is not None:  # the text is only counted
        return
    if trace and follows_prompt(request, server):
        if trace.cause and trace.cause != "image-size-rejected":
            yield _trace_finding(trace, trace.cause, server)
        yield from _bos_findings(trace, server)
        yield from _dropped_content(trace, server, case.tokenizer)
    yield from _template_findings(request, server)
    if trace and server.model.takes_images:
        yield from _truncation_findings(trace, server, longest)
