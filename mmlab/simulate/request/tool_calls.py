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
from mmlab.simulate.request.api import request_api
from mmlab.simulate.server import Server

TOOL_FLAGS = ("enable_auto_tool_choice", "tool_call_parser")


def _is_function_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(entry, Mapping) and isinstance(entry.get("function"), Mapping) for entry in value
    )


def tool_definitions(request: Request) -> list[dict[str, Any]] | None:
    """Return the tools as the template gets them, or None if there are no well-formed ones.

    vLLM writes each function's three keys in its own order, also those that were left out.
    """
    tools = request.options.get("tools")
    if not tools or not _is_function_list(tools):
        return None
    defaults = {"name": "", "description": None, "parameters": None}
    return [{"type": "function", "function": defaults | dict(tool["function"])} for tool in tools]


def _with_parsed_arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments")
    try:
        parsed = json.loads(arguments or "{}") if isinstance(arguments, str | None) else arguments
    except (ValueError, RecursionError) as error:
        raise MmlabError(f"A tool call's arguments must be JSON, not {clip(arguments)}.") from error
    return {**call, "function": {**call["function"], "arguments": parsed}}


def turn_extras(message: Message) -> dict[str, Any]:
    """Return a message's other keys, with the arguments of its tool calls parsed."""
    if "tool_calls" not in message.extra:
        return message.extra
    calls = message.extra["tool_calls"]
    if not _is_function_list(calls):
        raise MmlabError(
            '"tool_calls" must be a list of {"type": "function", "function": {"name": ...}}, '
            f"not {clip(calls)}."
        )
    return message.extra | {"tool_calls": list(map(_with_parsed_arguments, calls))}


def follows_tools(request: Request, server: Server) -> bool:
    """Return False if the request uses tools and the model's own template is not available."""
    if not request.uses_tools:
        return True
    model = server.model
    return bool(model.folder and load_template(model.folder, model.signature))


def _missing_flags(request: Request, server: Server) -> tuple[str, ...]:
    """Return the flags that the request's tool_choice needs, if the server lacks any of them."""
    choice, flags = request.options.get("tool_choice"), server.deployment.other_flags
    needed: tuple[str, ...] = ()
    if choice in (None, "auto"):
        needed = TOOL_FLAGS
    elif choice != "none" and "forced_tool_needs_parser" in request_api(server.release).rules:
        needed = ("tool_call_parser",)
    is_exempt = server.deployment.offline or server.family.key == "pixtral"  # Mistral's tokenizer
    return () if is_exempt or all(flags.get(name) for name in needed) else needed


def check_tools(case: Case, request: Request, server: Server) -> Iterator[Finding]:
    """Yield a finding if the server lacks the flags that a request's tools need."""
    if not follows_tools(request, server):
        yield not_checked(say("request.tools-without-template"), fix=say("request.give-folder"))
    if not request.options.get("tools"):
        return
    if server.deployment.offline and not tool_definitions(request):  # a server would reject them
        yield not_checked(say("request.fields-not-followed", names="tools"))
    if not (missing := _missing_flags(request, server)):
        return
    is_auto = missing == TOOL_FLAGS
    flags = say("request.both-tool-flags") if is_auto else say("request.parser-flag")
    if not case.knows_flags:
        yield not_checked(say("request.tool-flags-unknown", flags=flags))
        return
    without_choice = replace(request, options=request.options | {"tool_choice": "none"})
    yield finding(
        "flag-missing",
        say("request.tool-flags-missing", flags=flags),
        outcome="rejected",
        error=say("vllm.auto-tool-choice") if is_auto else None,
        changes=(Change(say("request.enable-tools", flags=flags), request=without_choice),),
    )
