"""The values of a request's fields that vLLM rejects: wrong types, ranges and combinations."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from mmlab.core.errors import NotCovered, clip
from mmlab.core.finding import Change, Finding, finding, not_checked
from mmlab.core.messages import Text, join, say
from mmlab.core.releases import Release
from mmlab.core.request import Request
from mmlab.models.shape import shape_of
from mmlab.simulate.bounds import is_within, range_in_words
from mmlab.simulate.request.api import (
    as_number,
    find_mismatch,
    invalid_request,
    request_api,
    request_table,
)
from mmlab.simulate.request.structured_outputs import CONSTRAINTS, count_constraints
from mmlab.simulate.server import Server

Fields = Mapping[str, Any]

_DEFAULT_MAX_LOGPROBS = 20
_CACHE_SALT = re.compile(r"[^@/\\\0]{1,128}")
_GUIDES = ("guided_json", "guided_regex", "guided_choice")
_LIMIT_VARIABLES = {
    "n": "VLLM_MAX_N_SEQUENCES",
    "stop": "VLLM_MAX_STOP_STRINGS",
    "stop_token_ids": "VLLM_MAX_STOP_TOKEN_IDS",
    "bad_words": "VLLM_MAX_NUM_BAD_WORDS",
}


class Refusal(NamedTuple):
    fields: tuple[str, ...]  # those that cause it; without the first one it is gone
    what: Text  # completes "vLLM rejects "
    instead: Fields | None = None  # a gentler fix than leaving the field out


def uses_llm_class(request: Request, server: Server) -> bool:
    """Return whether a request goes to the LLM class, which alone takes media beside a prompt."""
    return server.deployment.offline or bool(request.attached)


def _over_limit(name: str, count: float, limit: float, setting: str) -> Text:
    return say("request.over", name=name, count=count, limit=limit, setting=setting)


def _shown(value: Any) -> Any:
    return value if type(value) in (int, float) else clip(value)


def _must_be(name: str, value: Any, expected: Text) -> Refusal:
    what = say("request.must-be", name=name, value=_shown(value), expected=expected)
    return Refusal((name,), what)


def _type_refusals(fields: Fields, schemas: Fields) -> Iterator[Refusal]:
    for name, value in fields.items():
        mismatch = find_mismatch(value, schemas[name], name) if name in schemas else None
        if mismatch and mismatch.is_missing:
            what = say("request.missing-key", name=mismatch.path, expected=mismatch.expected)
            yield Refusal((name,), what)
        elif mismatch:
            refusal = _must_be(mismatch.path, mismatch.value, mismatch.expected)
            yield refusal._replace(fields=(name,))


def _sampling_bounds(release: Release) -> dict[str, dict[str, float]]:
    bounds = dict(request_table()["bounds"])
    largest = {
        "temperature": release.max_temperature,
        "repetition_penalty": release.max_repetition_penalty,
    }
    for name, most in largest.items():
        if most < math.inf:
            bounds[name] = bounds[name] | {"le": most}
    return bounds


def _sampling_refusals(fields: Fields, request: Request, release: Release) -> Iterator[Refusal]:
    bounds = _sampling_bounds(release)
    only_echoes = fields.get("echo") and fields.get("max_tokens") == 0 and not request.messages
    if only_echoes or fields.get("max_completion_tokens"):  # which replaces max_tokens
        del bounds["max_tokens"]
    numbers = {name: as_number(value) for name, value in fields.items() if name in bounds}
    for name, number in numbers.items():
        if not math.isfinite(number):
            yield _must_be(name, fields[name], say("request.type-float"))
        elif not is_within(number, bounds[name]):
            yield _must_be(name, fields[name], range_in_words(bounds[name]))
    if numbers.get("top_k") == 0 and not release.takes_top_k_zero:
        yield Refusal(("top_k",), say("request.top-k-zero"), {"top_k": -1})
    if numbers.get("n", 1) > 1 and numbers.get("temperature") == 0:
        yield Refusal(("n", "temperature"), say("request.several-greedy"))
    if 0 < (request.max_tokens or 0) < numbers.get("min_tokens", 0):
        yield Refusal(("min_tokens",), say("request.min-above-max"))


def _quoted_numbers(fields: Fields) -> Iterator[Refusal]:
    """Yield the numbers that are given as strings, which only the server converts."""
    for name in request_table()["bounds"]:
        if isinstance(value := fields.get(name), str):
            yield _must_be(name, value, say("request.type-float"))


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | Mapping) else [value]


def _list_refusals(fields: Fields, server: Server) -> Iterator[Refusal]:
    api = request_api(server.release)
    for name in ("stop", "bad_words"):
        if name in fields and "" in _as_list(fields[name]):
            yield Refusal((name,), say("request.empty-string", name=name))
    if fields.get("allowed_token_ids") == []:
        yield Refusal(("allowed_token_ids",), say("request.empty-list", name="allowed_token_ids"))
    for name, variable in _LIMIT_VARIABLES.items():
        if name in fields and variable in api.limits:
            limit = as_number(server.deployment.environment.get(variable, api.limits[variable]))
            count = as_number(fields[name]) if name == "n" else len(_as_list(fields[name]))
            if count > limit:
                yield Refusal((name,), _over_limit(name, count, limit, variable))


def _vocabulary_size(server: Server) -> int | None:
    try:
        size = shape_of(server.model).text.get("vocab_size")
    except NotCovered:
        size = server.model.text_config.get("vocab_size")
    return size if isinstance(size, int) else None


def _foreign_id(ids: Any, server: Server) -> Any:
    """Return the first of some token ids that cannot be one of the model's, or None."""
    size = _vocabulary_size(server) or math.inf
    foreign = (token for token in _as_list(ids) if not 0 <= as_number(token) < size)
    return next(foreign, None)


def _token_id_refusals(fields: Fields, server: Server) -> Iterator[Refusal]:
    for name in ("logit_bias", "allowed_token_ids"):
        if name in fields and (token := _foreign_id(fields[name], server)) is not None:
            yield Refusal((name,), say("request.foreign-id", name=name, token=_shown(token)))


def _logprobs_refusals(fields: Fields, server: Server, is_chat: bool) -> Iterator[Refusal]:
    count_field = "top_logprobs" if is_chat else "logprobs"
    limit = as_number(server.deployment.other_flags.get("max_logprobs", _DEFAULT_MAX_LOGPROBS))
    if is_chat and as_number(fields.get("top_logprobs")) > 0 and not fields.get("logprobs"):
        yield Refusal(("top_logprobs",), say("request.needs-logprobs"), {"logprobs": True})
    for name in (count_field, "prompt_logprobs"):
        count = as_number(fields.get(name))
        if count > limit >= 0:
            what = _over_limit(name, count, limit, "--max-logprobs")
            yield Refusal((name, "logprobs"), what, {name: int(limit)})
        elif count < -1 or (count == -1 and limit != -1):  # -1 asks for the whole vocabulary
            bounds = {"ge": 0, "le": int(limit)} if 0 <= limit < math.inf else {"ge": 0}
            refusal = _must_be(name, fields[name], range_in_words(bounds))
            yield refusal._replace(fields=(name, "logprobs"))


def _constraint_refusals(fields: Fields, release: Release) -> Iterator[Refusal]:
    match fields.get("response_format"):
        case {"type": "json_schema", **rest} if not rest.get("json_schema"):
            yield Refusal(("response_format",), say("request.no-json-schema"))
    if isinstance(outputs := fields.get("structured_outputs"), Mapping):
        count = count_constraints(outputs)
        if count > 1 or (count == 0 and "refuses_no_constraint" in request_api(release).rules):
            what = say("request.one-constraint", kinds=join(CONSTRAINTS, ", "))
            yield Refusal(("structured_outputs",), what)
    guides = tuple(name for name in _GUIDES if name in fields)
    if len(guides) > 1:
        yield Refusal(guides, say("request.exclusive", first=guides[0], second=guides[1]))


def _server_refusals(fields: Fields, release: Release, is_chat: bool) -> Iterator[Refusal]:
    rules = request_api(release).rules
    # vLLM compares these counts before it converts them.
    unconverted = (str, bool) if "refuses_boolean_count" in rules else str
    for name in ("top_logprobs" if is_chat else "logprobs", "prompt_logprobs"):
        if isinstance(fields.get(name), unconverted):
            yield _must_be(name, fields[name], say("request.type-int"))
    if fields.get("stream_options") and not fields.get("stream"):
        yield Refusal(("stream_options",), say("request.needs-stream"))
    if fields.get("stream") and as_number(fields.get("prompt_logprobs")) > 0:
        what = say("request.exclusive", first="prompt_logprobs", second="stream")
        yield Refusal(("prompt_logprobs", "stream"), what)
    if "suffix" in fields and "refuses_suffix" in rules:
        yield Refusal(("suffix",), say("request.suffix"))
    salt = fields.get("cache_salt")
    if salt == "" or (salt and "restricts_cache_salt" in rules and not _CACHE_SALT.fullmatch(salt)):
        yield Refusal(("cache_salt",), say("request.cache-salt"))


def _truncation_refusals(fields: Fields, server: Server) -> Iterator[Refusal]:
    name = "truncate_prompt_tokens"
    if name not in fields:
        return
    count = as_number(fields[name])
    limit = server.deployment.max_model_len or server.model.context_length or math.inf
    if count == 0:
        yield Refusal((name,), say("request.truncates-to-nothing"))
    elif count > limit and "refuses_long_truncation" in request_api(server.release).rules:
        yield Refusal((name,), _over_limit(name, count, limit, "--max-model-len"))


def _tool_refusals(fields: Fields, request: Request, release: Release) -> Iterator[Refusal]:
    tools, choice = fields.get("tools"), fields.get("tool_choice")
    if tools == [] and release.refuses_empty_tools:
        yield Refusal(("tools",), say("request.empty-list", name="tools"))
    is_null = "tool_choice" in request.options and request.options["tool_choice"] is None
    if is_null and request.messages and "refuses_null_tool_choice" in request_api(release).rules:
        yield Refusal(("tool_choice",), say("request.null-tool-choice"))
    needs_tools = choice not in (None, "none") and (choice != "auto" or release.auto_needs_tools)
    if needs_tools and request.options.get("tools") is None:
        yield Refusal(("tool_choice",), say("request.needs-tools"))
    elif isinstance(choice, Mapping) and tools is not None:
        name = choice["function"]["name"]
        if all(tool["function"]["name"] != name for tool in tools):
            yield Refusal(("tool_choice",), say("request.unlisted-tool", name=clip(name)))


def refused_fields(request: Request, server: Server) -> list[Refusal]:
    """Return each reason why vLLM rejects the fields that a request has beside its prompt."""
    if not request.options:
        return []
    release, is_chat = server.release, bool(request.messages)
    is_offline, api = uses_llm_class(request, server), request_api(release)
    # SamplingParams takes a field as /v1/completions does.
    schemas = api.body_fields(is_chat and not is_offline)
    names = schemas.keys() & api.sampling_keywords.keys() if is_offline else schemas.keys()
    given = {name: value for name, value in request.options.items() if name in names}
    if is_offline:
        given = {name: value for name, value in given.items() if value is not None}

    refusals = list(_type_refusals(given, schemas))
    mistyped = {refusal.fields[0] for refusal in refusals}
    fields = {
        name: value for name, value in given.items() if value is not None and name not in mistyped
    }
    if not fields.get("use_beam_search"):  # which has its own settings
        refusals += _sampling_refusals(fields, request, release)
    refusals += _list_refusals(fields, server)
    refusals += _token_id_refusals(fields, server)
    refusals += _logprobs_refusals(fields, server, is_chat and not is_offline)
    refusals += _constraint_refusals(fields, release)
    if is_offline:
        refusals += _quoted_numbers(fields)
    else:
        refusals += _server_refusals(fields, release, is_chat)
        refusals += _truncation_refusals(fields, server)
        refusals += _tool_refusals(fields, request, release)
    continues = is_chat and request.options.get("continue_final_message")
    if continues and request.options.get("add_generation_prompt", True):
        instead = {"add_generation_prompt": False}
        refusals.append(Refusal(("continue_final_message",), say("request.continue"), instead))
    return refusals


def _fix_for(request: Request, refusals: list[Refusal]) -> Change:
    options, steps = dict(request.options), []
    for refusal in refusals:
        if refusal.instead:
            ((name, value),) = refusal.instead.items()
            options[name] = value
            steps.append(
                say("request.send", name=name, value=json.dumps(value, ensure_ascii=False))
            )
        else:
            options.pop(refusal.fields[0], None)
            steps.append(say("request.leave-out", name=refusal.fields[0]))
    return Change(join(dict.fromkeys(steps), ", and "), request=replace(request, options=options))


def _token_id_findings(request: Request, server: Server) -> Iterator[Finding]:
    """Yield what the model's vocabulary says of token ids that no refusal covers."""
    ids, options = request.prompt_token_ids, request.options
    if ids and _foreign_id([max(ids)], server) is not None:
        what = say("request.foreign-id", name="prompt", token=max(ids))
        message = say("request.rejects", release=server.release.name, what=what)
        yield invalid_request(message, say("request.use-own-tokenizer"))
    stop_ids = options.get("stop_token_ids")
    if stop_ids and (token := _foreign_id(stop_ids, server)) is not None:
        message = say("request.foreign-stop-id", token=_shown(token))
        yield finding("request-invalid", message, "warning", fix=say("request.use-own-tokenizer"))
    names = [name for name in ("logit_bias", "allowed_token_ids") if options.get(name)]
    if names and not _vocabulary_size(server):
        yield not_checked(say("request.vocabulary-unknown", names=join(names, ", ")))


def check_fields(request: Request, server: Server) -> Iterator[Finding]:
    """Yield one finding for all the rejected fields, with the change that fixes them together."""
    release = server.release.name
    if refusals := refused_fields(request, server):
        first, *others = (refusal.what for refusal in refusals)
        sentences = [say("request.rejects", release=release, what=first)]
        sentences += [say("request.also-rejects", what=what) for what in others]
        changes = (_fix_for(request, refusals),)
        yield finding("request-invalid", join(sentences), outcome="rejected", changes=changes)
    yield from _token_id_findings(request, server)
    if request.options.get("max_completion_tokens") in (0, "0"):
        yield not_checked(say("request.zero-tokens"), fix=say("request.try-without"))
    is_sent_empty = request.prompt == "" and not uses_llm_class(request, server)
    if is_sent_empty and "refuses_empty_prompt" in request_api(server.release).rules:
        message = say("request.rejects", release=release, what=say("request.empty-prompt"))
        yield finding("request-invalid", message, outcome="rejected")
