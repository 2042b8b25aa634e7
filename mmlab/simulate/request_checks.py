"""The fields of a request, other than its prompt, that vLLM refuses."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from packaging.version import Version

from mmlab.core.case import Case
from mmlab.core.errors import NotCovered, clip
from mmlab.core.finding import Change, Finding, finding, not_checked
from mmlab.core.messages import say
from mmlab.core.releases import Release, find_release
from mmlab.core.request import Part, Request
from mmlab.models.registry import full_name
from mmlab.simulate.limits import item_limit
from mmlab.simulate.media_checks import check_local_files, check_markers, unreadable_images
from mmlab.simulate.server import Server
from mmlab.simulate.tool_calls import tool_findings

_FORMATS = ("text", "json_object", "json_schema", "structural_tag")
_DEFAULT_MAX_LOGPROBS = 20


class Refusal(NamedTuple):
    fields: tuple[str, ...]  # those that bring it about; without the first it is gone
    what: str
    instead: Mapping[str, Any] | None = None  # a gentler cure than to leave the field out


class _Range(NamedTuple):
    least: float
    most: float = math.inf
    excludes_least: bool = False
    is_whole: bool = False

    def holds(self, value: float) -> bool:
        if not math.isfinite(value) or (self.is_whole and not value.is_integer()):
            return False
        if self.excludes_least and value == self.least:
            return False
        return self.least <= value <= self.most

    def __str__(self) -> str:
        kind = "a whole number" if self.is_whole else "a number"
        start = f"above {self.least:g}" if self.excludes_least else f"of at least {self.least:g}"
        end = f" and at most {self.most:g}" if self.most < math.inf else ""
        return f"{kind} {start}{end}"


def _ranges(release: Release) -> dict[str, _Range]:
    return {
        "temperature": _Range(0, release.max_temperature),
        "top_p": _Range(0, 1, excludes_least=True),
        "top_k": _Range(-1, is_whole=True),
        "min_p": _Range(0, 1),
        "presence_penalty": _Range(-2, 2),
        "frequency_penalty": _Range(-2, 2),
        "repetition_penalty": _Range(0, release.max_repetition_penalty, excludes_least=True),
        "n": _Range(1, is_whole=True),
        "max_tokens": _Range(1, is_whole=True),
        "min_tokens": _Range(0, is_whole=True),
    }


def _number(value: Any) -> float:
    """The server reads "0.7" as a number too. Anything else is NaN, which is in no range."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _sampling_refusals(request: Request, release: Release) -> Iterator[Refusal]:
    given = {name: value for name, value in request.options.items() if value is not None}
    if given.get("use_beam_search"):  # which has other settings
        return
    if given.get("max_completion_tokens"):  # which takes its place
        given.pop("max_tokens", None)
    numbers = {name: _number(value) for name, value in given.items()}
    for name, allowed in _ranges(release).items():
        if name in given and not allowed.holds(numbers[name]):
            yield Refusal((name,), f"{name} {clip(given[name])}: it must be {allowed}")
    if numbers.get("top_k") == 0 and not release.takes_top_k_zero:
        yield Refusal(("top_k",), "top_k 0: it switches top_k off with -1", {"top_k": -1})
    if numbers.get("n", 1) > 1 and numbers.get("temperature") == 0:
        yield Refusal(("n", "temperature"), "n above 1 at temperature 0, which has only one answer")
    if numbers.get("min_tokens", 0) > (request.max_tokens or math.inf) > 0:
        yield Refusal(("min_tokens",), "a min_tokens above max_tokens")
    stop = given.get("stop")
    if stop == "" or (isinstance(stop, (list, tuple)) and "" in stop):
        yield Refusal(("stop",), "an empty string in stop")


def _chat_refusals(options: Mapping[str, Any], server: Server) -> Iterator[Refusal]:
    release, tools, choice = server.release, options.get("tools"), options.get("tool_choice")
    top = _number(options.get("top_logprobs"))
    most = _number(server.deployment.other_flags.get("max_logprobs", _DEFAULT_MAX_LOGPROBS))
    if top > 0 and not options.get("logprobs"):
        yield Refusal(("top_logprobs",), "top_logprobs without logprobs", {"logprobs": True})
    elif top > most >= 0:
        what = f"top_logprobs {top:g}, which is above --max-logprobs {most:g}"
        yield Refusal(("top_logprobs", "logprobs"), what, {"top_logprobs": int(most)})
    if tools == [] and release.refuses_empty_tools:
        yield Refusal(("tools",), "an empty list of tools")
    needs_tools = choice not in (None, "none") and (choice != "auto" or release.auto_needs_tools)
    if tools is None and needs_tools:
        yield Refusal(("tool_choice",), "a tool_choice without tools")
    if options.get("continue_final_message") and options.get("add_generation_prompt", True):
        what = "continue_final_message beside add_generation_prompt, which is on by default"
        yield Refusal(("continue_final_message",), what, {"add_generation_prompt": False})


def _http_refusals(options: Mapping[str, Any]) -> Iterator[Refusal]:
    if options.get("stream_options") and not options.get("stream"):
        yield Refusal(("stream_options",), "stream_options without stream")
    form = options.get("response_format")
    if not isinstance(form, Mapping):  # a script may give a class, of which its client makes one
        return
    if form.get("type") not in _FORMATS:
        what = f"this response_format: its type must be one of {', '.join(_FORMATS)}"
        yield Refusal(("response_format",), what)
    elif form["type"] == "json_schema" and "json_schema" not in form:
        yield Refusal(("response_format",), 'a response_format that lacks its "json_schema"')


def refused_fields(request: Request, server: Server) -> list[Refusal]:
    found = list(_sampling_refusals(request, server.release))
    if not (server.deployment.offline or request.attached):
        found += _http_refusals(request.options)
        if request.messages:
            found += _chat_refusals(request.options, server)
    return found


def mended_fields(request: Request, server: Server) -> tuple[dict[str, Any], list[str]]:
    """The body's other keys with nothing refused among them, and each change in words."""
    options, steps = dict(request.options), []
    for refusal in refused_fields(request, server):
        if refusal.instead:
            options |= refusal.instead
            steps.append(f"send {json.dumps(refusal.instead)[1:-1]}")
        else:
            options.pop(refusal.fields[0], None)
            steps.append(f"leave out {refusal.fields[0]}")
    return options, steps


# The first release with each type in its MM_PARSER_MAP, and the type that every release has.
LATER_TYPES = {
    "image_pil": ("0.9.2", "image_url"),
    "input_text": ("0.10.0", "text"),
    "input_image": ("0.10.0", "image_url"),
    "output_text": ("0.12.0", "text"),
}
NEVER_TYPES = {
    "image": "image_url",
    "video": "video_url",
    "audio": "audio_url",
    "input_video": "video_url",
}


def _spelled(kind: str) -> str:
    value = "..." if kind == "text" else '{"url": ...}'
    return f'{{"type": "{kind}", "{kind}": {value}}}'


def _is_before(vllm: str | None, since: str) -> bool:
    try:
        return find_release(vllm)[0].version < Version(since)
    except NotCovered:  # older than all that mmlab knows
        return True


def refused_parts(case: Case, vllm: str | None) -> Iterator[Finding]:
    for kind in case.sent_part_types:
        if kind in NEVER_TYPES:
            message = f'A part has the type "{kind}", which is not vLLM\'s form. vLLM refuses it.'
            fix = f"Send {_spelled(NEVER_TYPES[kind])}."
        elif (flat := kind.removeprefix("flat ")) != kind and flat in NEVER_TYPES.values():
            message = f'A part of the type "{flat}" lacks its inner "url". vLLM cannot read it.'
            fix = f"Send {_spelled(flat)}."
        elif kind in LATER_TYPES and _is_before(vllm, LATER_TYPES[kind][0]):
            since, instead = LATER_TYPES[kind]
            message = f'A part has the type "{kind}", which vLLM refuses before {since}.'
            fix = f"Send {_spelled(instead)}, or upgrade."
        else:
            continue
        yield finding("request-invalid", message, fix=fix, outcome="rejected")
        return


def _check_model_name(case: Case, request: Request) -> Iterator[Finding]:
    asked, served = request.model, case.reading.served_names
    if not asked or not served or case.deployment.offline or any("$" in name for name in served):
        return
    if full_name(asked) not in map(full_name, served):
        message = say("request.other-model", asked=asked, served=served[0])
        fix = say("request.use-served-name", asked=asked, served=served[0])
        yield finding("model-not-served", message, fix=fix, outcome="rejected")


def check_client(case: Case, request: Request) -> Iterator[Finding]:
    """Yield the faults in how a request is written and sent. This needs no model."""
    yield from _check_model_name(case, request)
    yield from refused_parts(case, case.deployment.vllm)
    yield from unreadable_images(request)


def _check_modalities(request: Request, server: Server) -> Iterator[Finding]:
    model = server.model
    for modality, count in Counter(medium.modality for medium in request.media).items():
        if modality != "image" and model.takes(modality) is False:
            message = say("request.modality-unsupported", modality=modality, model=model.name)
            without = request.map_parts(
                lambda part: (
                    Part("text") if part.medium and model.takes(part.kind) is False else part
                )
            )
            change = Change(say("request.leave-out-media", modality=modality), request=without)
            yield finding("modality-unsupported", message, outcome="rejected", changes=(change,))
        elif modality == "image" and not model.takes_images:
            message = say("request.text-model", model=model.name)
            yield finding("too-many-images", message, outcome="rejected")
        elif count > (limit := item_limit(server, modality)):
            message = say("request.too-many", count=count, modality=modality, limit=limit)
            yield finding("too-many-images", message, outcome="rejected")


def check_request(case: Case, request: Request, server: Server) -> Iterator[Finding]:
    """Yield what this server refuses in a request before it builds the prompt."""
    deployment, release = server.deployment, server.release
    yield from tool_findings(case, request, server)
    if refusals := refused_fields(request, server):
        what = ". It also refuses ".join(refusal.what for refusal in refusals)
        options, steps = mended_fields(request, server)
        change = Change(", and ".join(steps), request=replace(request, options=options))
        message = f"vLLM {release.name} refuses {what}."
        yield finding("request-invalid", message, outcome="rejected", changes=(change,))
    is_trusted = deployment.trust_request_mm_kwargs or deployment.offline or request.attached
    own = next(
        (name for name in ("mm_processor_kwargs", "media_io_kwargs") if request.option(name)), None
    )
    if own and release.has_trust_kwargs_flag and not is_trusted:
        message = say("request.untrusted-kwargs", release=release.name, name=own)
        error = say("vllm.untrusted-kwargs", name=own)
        yield finding("request-kwargs-refused", message, outcome="rejected", error=error)
    yield from _check_modalities(request, server)
    yield from check_local_files(case, request, server)
    yield from check_markers(request, server)
    for kind in request.unjudged:
        yield not_checked(say("request.part-not-followed", kind=kind))
    if request.options.get("chat_template"):
        yield not_checked(say("request.own-template"))
    kwargs = deployment.mm_processor_kwargs | request.processor_kwargs
    for name in server.family.unknown_settings(kwargs) if request.media else ():
        yield not_checked(say("request.unknown-processor-setting", name=name))
