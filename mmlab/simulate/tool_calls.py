"""A request's tool definitions and tool calls, as vLLM hands them to the chat template."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mmlab.core.case import Case
from mmlab.core.errors import MmlabError, clip
from mmlab.core.finding import Change, Finding, finding, not_checked
from mmlab.core.messages import say
from mmlab.core.request import Message, Request
from mmlab.models.template import load_template
from mmlab.simulate.server import Server

TOOL_FLAGS = ("enable_auto_tool_choice", "tool_call_parser")


def _functions(value: Any, name: str) -> list[Mapping[str, Any]]:
    is_list = isinstance(value, (list, tuple))
    if not is_list or not all(
        isinstance(each, Mapping) and isinstance(each.get("function"), Mapping) for each in value
    ):
        raise MmlabError(
            f'"{name}" must be a list of {{"type": "function", "function": {{"name": ...}}}}, '
            f"not {clip(value)}."
        )
    return list(value)


def tool_definitions(request: Request) -> list[dict[str, Any]] | None:
    """vLLM writes each function's three keys in its own order, also those that were left out."""
    keys = ("name", "description", "parameters")
    tools = _functions(request.options.get("tools") or [], "tools")
    functions = [dict.fromkeys(keys) | dict(tool["function"]) for tool in tools]
    return [{"type": "function", "function": each} for each in functions] or None


def _parsed(arguments: Any) -> Any:
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str | None) else arguments
    except ValueError as error:
        raise MmlabError(f"A tool call's arguments must be JSON, not {clip(arguments)}.") from error


def turn_extras(message: Message) -> dict[str, Any]:
    """A message's other keys, with the arguments of its calls as objects."""
    if "tool_calls" not in message.extra:
        return message.extra
    calls = [
        {
            **call,
            "function": {
                **call["function"],
                "arguments": _parsed(call["function"].get("arguments")),
            },
        }
        for call in _functions(message.extra["tool_calls"], "tool_calls")
    ]
    return message.extra | {"tool_calls": calls}


def follows_tools(request: Request, server: Server) -> bool:
    """Only a model's own template says how it writes tools."""
    model = server.model
    return not request.uses_tools or bool(
        model.folder and load_template(model.folder, model.signature)
    )


def tool_findings(case: Case, request: Request, server: Server) -> Iterator[Finding]:
    if not follows_tools(request, server):
        fix = "Give the model's folder (model=, --model)."
        yield not_checked("the request's tools, since its chat template is not at hand.", fix=fix)
    chooses = request.options.get("tools") and request.options.get("tool_choice") in (None, "auto")
    flags = server.deployment.other_flags
    # Mistral's own tokenizer needs neither flag.
    is_exempt = server.deployment.offline or server.family.key == "pixtral"
    if not chooses or is_exempt or all(flags.get(name) for name in TOOL_FLAGS):
        return
    needs = "--enable-auto-tool-choice and --tool-call-parser"
    if not case.knows_flags:
        yield not_checked(f"whether the server has {needs}, which the request's tools need.")
        return
    without_choice = replace(request, options=request.options | {"tool_choice": "none"})
    yield finding(
        "flag-missing",
        f"vLLM refuses a request with tools, since the server lacks {needs}.",
        outcome="rejected",
        error=say("vllm.auto-tool-choice"),
        changes=(Change(say("request.enable-tools"), request=without_choice),),
    )
