"""Reads all that a user gives into one Case.

Where sources disagree, an argument wins over a command, a command over a log, and a log over prose.
"""

import os
import re
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import reduce
from typing import Any

from mmlab.core import limits
from mmlab.core.case import Case, Log, Understood
from mmlab.core.deployment import FOR_PRINTING, Deployment
from mmlab.core.errors import MmlabError, clip
from mmlab.core.finding import Finding
from mmlab.core.flags import all_specs
from mmlab.core.log import format_traceback
from mmlab.core.media import Image
from mmlab.core.messages import join, say
from mmlab.core.request import Request, user_turn
from mmlab.core.secrets import SECRET_FLAGS, Secrets, without_home
from mmlab.read.flags import Launch, launch_of, served_names
from mmlab.read.media import fetch_medium, read_media
from mmlab.read.paste import prose
from mmlab.read.paste.body import Body, Call, InvalidRequest
from mmlab.read.paste.container import server_port
from mmlab.read.paste.contents import Contents, Paste
from mmlab.read.paste.local_files import USERS_FILES
from mmlab.read.paste.shell import Shell
from mmlab.read.pasted import (
    is_paste,
    is_raw_prompt,
    keeping_secrets,
    nothing_in,
    read_paste,
    read_serve,
    without_secrets,
)
from mmlab.read.request import read_request
from mmlab.read.unknown import map_text, shown

_NO_LAUNCH = Launch(Deployment(""))
_NO_CALL = Call(None)
_STARTS_VLLM = r"(?m)^\W*(?:\w+=\S+ )*(?:vllm serve|python\S* -m vllm|docker run|from vllm)"
_QUESTION = "What is this?"  # for media that come without a request


@dataclass(frozen=True)
class _Sent:
    """One of a paste's requests, after it was read."""

    request: Request | None = None
    call: Call = _NO_CALL
    part_types: tuple[str, ...] = ()


def _stated_deployment(model: Any, settings: Mapping[str, Any], secrets: Secrets) -> Deployment:
    """Return the deployment that the arguments state."""
    field_names = {setting.name for setting in fields(Deployment)}
    if unknown := settings.keys() - field_names - all_specs().keys():
        choices = ", ".join(sorted(field_names - {"model", *FOR_PRINTING}))
        raise MmlabError(
            f"Unknown setting {min(unknown)}. Use the name of a vLLM flag, with underscores, or "
            f"one of: {choices}."
        )
    given = {name: value for name, value in settings.items() if value is not None and value != ""}
    keys = {name: given.pop(name) for name in SECRET_FLAGS if name in given}
    secrets.learn(repr(keys))
    return Deployment.from_flags(os.fspath(model or ""), keys).changed(**given)


def _describes_a_problem(contents: Contents) -> bool:
    """Return whether words alone will do: they name a model or a symptom, or complain of vLLM."""
    text, words = contents.searched_text, contents.words
    if "model" in prose.named_in(text) or prose.symptom_in(words):
        return True
    return bool(re.search(r"(?i)vllm|\[Bug\]", words)) and prose.complains(words)


def _read_source(source: Any, allow_prompt: bool, secrets: Secrets) -> Contents:
    """Return what a paste holds. A value or a raw prompt gives one call, and no parts."""
    shell = Shell(secrets, USERS_FILES)
    if source is None:
        return Contents(shell)
    if not is_paste(source):
        return Contents(shell, calls=[Call(source)])
    if allow_prompt and is_raw_prompt(source):
        if re.search(_STARTS_VLLM, source) and (contents := read_paste(source, secrets)).calls:
            return contents
        return Contents(shell, calls=[Call({"prompt": source})])
    contents = read_paste(source, secrets)
    if contents.is_empty and (contents.errors or not _describes_a_problem(contents)):
        raise nothing_in(source, contents)
    return contents


def _add_serve(contents: Contents, serve: Any) -> None:
    """Add the deployment that was given apart. An engine from `connect` knows its own."""
    given = read_serve(getattr(serve, "deployment", serve), contents.shell.secrets)
    if given.launches and contents.launches:
        contents.assumed.append(say("paste.command-replaced"))
    contents.launches = given.launches or contents.launches
    contents.calls = contents.calls or given.calls
    for name, items in vars(given).items():
        if name not in ("shell", "launches", "calls"):
            getattr(contents, name).extend(items)


def _unwrap_sample(contents: Contents) -> dict[str, str]:
    """Replace a sample case by its request, and return its serve command, versions and GPU."""
    body = contents.calls[0].body if contents.calls else None
    if not isinstance(body, Mapping) or not isinstance(body.get("request"), Mapping):
        return {}
    contents.calls[0] = replace(contents.calls[0], body=body["request"])
    return {
        key: str(body[key]) for key in ("serve", "vllm", "transformers", "gpu") if body.get(key)
    }


def _read_call(call: Call, images: Any, forgiving: bool) -> _Sent:
    body = Body(call, forgives_images=forgiving)
    value = body.value if forgiving else body.require_known()
    unread = [*call.unread, *body.unread]
    if body.unknown_texts:
        names = join(map(clip, list(dict.fromkeys(body.unknown_texts))[:5]), ", ")
        unread.append(say("paste.unknown-text", names=names))
    try:
        request = None if value is None else read_request(value, images)
    except InvalidRequest as error:
        if _is_incomplete(call):
            raise MmlabError(error.args[0]) from None
        raise
    return _Sent(request, replace(call, unread=tuple(unread)), tuple(body.sent_part_types))


def _is_incomplete(call: Call) -> bool:
    """Return whether an invalid body may be a valid one, shortened or meant for another API."""
    is_for_other_api = call.client.url and "completions" not in call.client.url
    has_gaps = re.search(r"Ellipsis|'(?:\.\.\.|…)'", repr(call.body))
    return bool(is_for_other_api or has_gaps)


def _read_requests(contents: Contents, images: Any, forgiving: bool) -> list[_Sent]:
    """Return a paste's requests. The given `images` go to the first, or make one of their own."""
    # An unreadable request is only noted if the paste has something else to diagnose.
    has_more = len(contents.parts) + len(contents.logs) > 1 or bool(contents.words)
    may_skip = forgiving and images is None and has_more
    requests = []
    for number, call in enumerate(contents.calls[: limits.CASES_A_PASTE + 1]):
        with contents.reading(say("paste.the-body")) if may_skip else nullcontext():
            requests.append(_read_call(call, images if number == 0 else None, forgiving))
    if images is None:
        contents.unread += contents.unopened
    elif not any(sent.request for sent in requests):
        contents.assumed.append(say("paste.media-after-text"))
        request = user_turn(_QUESTION, *read_media(images))
        return [replace(requests[0] if requests else _Sent(), request=request)]
    return requests


def _with_size(sent: _Sent, size: Image, contents: Contents) -> _Sent:
    """Return the request with the size that the prose names, for the images that it lacks."""
    request = sent.request or user_turn(_QUESTION, Image())
    if all(image.known for image in request.images):
        return sent
    contents.assumed.append(say("paste.size-from-prose", size=str(size)))
    sized = request.map_images(lambda image: image if image.known else replace(size, url=image.url))
    return replace(sent, request=sized)


def _with_fetched_media(sent: _Sent) -> _Sent:
    return replace(sent, request=sent.request.map_media(fetch_medium)) if sent.request else sent


def _read_logs(given: Any, contents: Contents) -> Log:
    if not given and not contents.logs:
        return Log()
    from mmlab.read.log import as_picked_out, log_texts, read_log  # slow to import

    texts = [*log_texts(given), *contents.logs]
    log = read_log(*texts, secrets=contents.shell.secrets) if texts else Log()
    return as_picked_out(log) if prose.complains(contents.words) else log


def _logged_launch(log: Log, contents: Contents) -> Launch:
    """Return the launch for the command that a log echoes, if the paste has no other."""
    if log.command and not contents.launches:
        with contents.reading(say("paste.the-logged-command")):
            if launches := read_serve(Paste(log.command), contents.shell.secrets).launches:
                return replace(launches[0], findings=())  # a shell has already split it
    return _NO_LAUNCH


def _fit(call: Call, launch: Launch) -> tuple[bool, bool, bool]:
    """Return whether a launch has the call's kind, its port and its model."""
    ports = launch.published_ports or [server_port(launch)]
    is_named = call.model in served_names(launch.deployment)
    return launch.deployment.offline == call.is_offline, call.port in ports, is_named


def _pair(requests: list[_Sent], launches: list[Launch]) -> list[tuple[_Sent, Launch]]:
    """Return each request with each launch that it could have gone to."""
    launches = launches[: limits.CASES_A_PASTE + 1]
    launches = [launch for index, launch in enumerate(launches) if launch not in launches[:index]]
    pairs = []
    for sent in requests:
        best = max(_fit(sent.call, launch) for launch in launches)
        pairs += [(sent, launch) for launch in launches if _fit(sent.call, launch) == best]
    used = [launch for _, launch in pairs]
    return pairs + [(_Sent(), launch) for launch in launches if launch not in used]


def _published_ports(call: Call, launch: Launch) -> dict[int, int] | None:
    """Return a container's ports. Where they are not known, the client's is taken to reach it."""
    if launch.has_unknown_ports:
        return {call.port: server_port(launch) or 8000}
    return launch.published_ports


def _input_findings(
    contents: Contents, sent: _Sent, launch: Launch, log: Log, has_run: bool
) -> tuple[Finding, ...]:
    """Return what is wrong with the paste as typed. A command that has run was typed otherwise."""
    typed = [*launch.findings, *sent.call.findings]
    if log.has_started:
        typed = [finding for finding in typed if finding.code != "gpu-unavailable"]
    if has_run:
        typed = [replace(finding, severity="warning", outcome="ok") for finding in typed]
    return (*contents.findings, *typed)


def _understood(contents: Contents, log: Log, sent: _Sent, launch: Launch) -> Understood:
    parts, unread = list(contents.parts), [*contents.unread, *launch.unread, *sent.call.unread]
    if prose.own_words(contents.words):
        parts.append(say("paste.part-prose"))
    if prose.may_matter(contents.words):
        unread.append(say("paste.prose"))
    if log.environment:
        parts.append(say("paste.part-collect-env"))
    if log.failures or (log.lines and not log.environment):
        parts.append(say("paste.part-log"))
    faults = (failure for failure in log.failures if failure.is_fault)
    raised = [fault.chain for fault in faults if fault.kind == "exception"]
    return Understood(
        parts=tuple(dict.fromkeys(parts)),
        launcher=launch.launcher,
        flags=launch.flags,
        environment=launch.environment,
        collect_env=without_home(log.environment),
        traceback=without_home(format_traceback(raised[0])) if raised else "",
        assumed=tuple(dict.fromkeys([*contents.assumed, *launch.assumed])),
        unread=tuple(dict.fromkeys(unread))[: limits.NOTES_A_PASTE],
        unknown_flags=launch.unknown,
    )


def _merge_by_priority(*deployments: Deployment) -> Deployment:
    return reduce(Deployment.with_defaults_from, deployments)


def _build_case(
    sent: _Sent, launch: Launch, contents: Contents, log: Log, stated: Deployment, named: Deployment
) -> Case:
    """Return the case of one request and one launch. `named` is what a sample case names."""
    knows_flags = bool(contents.launches or log.command or log.flags)
    versions = Deployment("", log.vllm, log.transformers, log.gpu, use_v1=log.use_v1)
    from_log = versions.with_defaults_from(launch_of(log.flags or {}).deployment)
    from_command = launch.deployment
    started = (
        from_command.with_defaults_from(from_log)
        if contents.launches
        else from_log.with_defaults_from(from_command)
    )
    is_raw = bool(sent.request and sent.request.attached)  # only the LLM class takes that
    requested_model = sent.request.model if sent.request else None
    from_request = Deployment(
        sent.call.model or requested_model or "",
        offline=(sent.call.is_offline or is_raw) and not knows_flags,
    )
    deployment, notes = prose.fill_from_prose(
        _merge_by_priority(stated, started, named, from_request), contents.searched_text
    )
    shows_all_flags = launch.flags or launch.launcher != "other" or log.lists_all_flags
    reading = _understood(contents, log, sent, launch)
    symptom = prose.symptom_in(contents.words) or next(filter(None, contents.symptoms), None)
    has_run = bool(log.failures or log.flags or symptom)
    return Case(
        sent.request,
        deployment,
        log,
        knows_flags,
        reading=replace(
            reading,
            assumed=(*reading.assumed, *notes),
            served_names=served_names(started) if shows_all_flags else (),
        ),
        prose=contents.searched_text,
        sent_part_types=sent.part_types,
        symptom=symptom,
        client=sent.call.client_for(launch.keys),
        published_ports=_published_ports(sent.call, launch),
        unreadable_flags=launch.unreadable,
        input_findings=_input_findings(contents, sent, launch, log, has_run),
    )


def _without_secrets(case: Case, secrets: Secrets) -> Case:
    """Return the case without its secrets. The log lost them before its failures were read."""

    def hide(text: str) -> str:
        return secrets.hide(shown(text))

    def hide_in_request(text: str) -> str:
        return text if text == case.deployment.model else secrets.hide_in_prompt(text)

    names = map_text(case.reading.served_names, hide_in_request)
    return replace(
        case,
        request=map_text(case.request, hide_in_request),
        deployment=without_secrets(case.deployment, secrets),
        reading=replace(map_text(case.reading, hide), served_names=names),
        prose=hide(case.prose),
        client=map_text(case.client, hide),
        unreadable_flags=map_text(case.unreadable_flags, hide),
        input_findings=map_text(case.input_findings, hide),
    )


def read_case(
    request: Any = None,
    *,
    model: str | os.PathLike[str] | None = None,
    serve: Any = None,
    log: Any = None,
    images: Any = None,
    symptom: str | None = None,
    fetch: bool = False,
    trust_remote_code: bool = False,
    allow_prompt: bool = False,
    forgiving: bool = False,
    **settings: Any,
) -> Case:
    """Return the case that the arguments describe, without any value that was given as a secret.

    `request` is a value, or pastes that hold anything; with `allow_prompt`, also a raw prompt.
    `settings` are a Deployment's fields or vLLM's flags. With `forgiving`, a part that cannot be
    read is named in the case's `reading`, and does not raise.
    """
    with keeping_secrets() as secrets:
        stated = _stated_deployment(model, settings, secrets)
        contents = _read_source(request, allow_prompt, secrets)
        is_value = bool(contents.calls) and not contents.parts
        sample = _unwrap_sample(contents)
        named = Deployment("", sample.get("vllm"), sample.get("transformers"), sample.get("gpu"))
        if serve or "serve" in sample:
            _add_serve(contents, serve or Paste(sample["serve"], contents.shell.local))
        if contents.errors and not forgiving:
            raise contents.errors[0]

        if is_value:
            requests = [_Sent(read_request(contents.calls[0].body, images), contents.calls[0])]
        else:
            requests = _read_requests(contents, images, forgiving)
        if forgiving and images is None and (size := prose.image_size_in(contents.searched_text)):
            requests = [_with_size(sent, Image(*size), contents) for sent in requests or [_Sent()]]
        if fetch:
            requests = list(map(_with_fetched_media, requests))

        logged = _read_logs(log, contents)
        pairs = _pair(requests, contents.launches or [_logged_launch(logged, contents)])
        if len(pairs) > limits.CASES_A_PASTE:
            contents.unread.append(say("paste.too-many-cases", most=limits.CASES_A_PASTE))
        cases = []
        for sent, launch in pairs[: limits.CASES_A_PASTE]:
            if not forgiving:
                launch.strict()
            case = _build_case(sent, launch, contents, logged, stated, named)
            case = replace(
                case, symptom=symptom or case.symptom, trust_remote_code=trust_remote_code
            )
            cases.append(_without_secrets(case, secrets))
    return replace(cases[0], others=tuple(cases[1:]))
