"""The names in a request: its fields, keywords, part types, keys and roles.

Each name is one that mmlab checks, one that is listed as harmless, or one that a finding names.
"""

import difflib
from collections.abc import Collection, Iterator

from mmlab.core.case import Case, Client
from mmlab.core.errors import clip
from mmlab.core.facts import read_facts
from mmlab.core.finding import CAUSES, Finding, finding, not_checked
from mmlab.core.messages import Text, join, say
from mmlab.core.releases import Release
from mmlab.core.request import Request
from mmlab.simulate.request.api import (
    extra_keys,
    history,
    invalid_request,
    request_api,
    request_table,
)

_SPREAD = "**"  # stands for keys that the paste does not hold, and is reported when it is read
_URL_PARTS = ("image_url", "video_url", "audio_url")
# vLLM tells the type of a part that has none by one of these keys.
_SELF_EVIDENT_PARTS = (*_URL_PARTS, "input_audio", "image_pil", "image_embeds", "audio_embeds")


def _meant(name: str, accepted: Collection[str]) -> str | None:
    """Return vLLM's name for what another library calls `name`, or the name that it misspells."""
    equivalent = request_table()["equivalents"].get(name)
    if equivalent in accepted:
        return str(equivalent)
    return next(iter(difflib.get_close_matches(name.lower(), accepted, n=1, cutoff=0.85)), None)


def _rename_or_drop(name: str, accepted: Collection[str]) -> Text:
    if meant := _meant(name, accepted):
        return say("request.use-instead", name=name, meant=meant)
    return say("request.remove", name=name)


def _check_llm_keywords(client: Client, release: Release) -> Iterator[Finding]:
    call_table = "chat_keywords" if client.route == "LLM.chat" else "generate_keywords"
    for callee, table, keywords in (
        ("SamplingParams", "sampling_keywords", client.sampling_keywords),
        (client.route, call_table, client.call_keywords),
    ):
        accepted = getattr(request_api(release), table)
        for name in keywords:
            if name not in accepted and name != _SPREAD:
                message = say("request.no-keyword", callee=callee, name=name, release=release.name)
                message = join([message, history(name, table, release)])
                yield invalid_request(message, _rename_or_drop(name, accepted))


def _sdk_keywords(is_chat: bool) -> set[str]:
    return set(read_facts("request_fields.json")["openai"]["chat" if is_chat else "completion"])


def _check_sdk_keywords(client: Client, is_chat: bool, release: Release) -> Iterator[Finding]:
    version = read_facts("request_fields.json")["openai"]["version"]
    accepted, fields = _sdk_keywords(is_chat), request_api(release).body_fields(is_chat)
    for name in client.sdk_keywords:
        if name not in accepted and name != _SPREAD:
            message = say("request.no-sdk-keyword", name=name, version=version)
            if name in fields:
                fix = say("request.use-extra-body", name=name)
            else:
                fix = _rename_or_drop(name, accepted)
            yield invalid_request(message, fix)
    if {"model", _SPREAD}.isdisjoint(client.sdk_keywords):
        yield invalid_request(say("request.sdk-needs-model"), say("request.pass-model"))


def _accepted_fields(case: Case, request: Request, release: Release) -> set[str]:
    """Return the names that vLLM reads, for the way in which the request is sent."""
    api, route = request_api(release), case.client.route
    # A prompt that a script makes with apply_chat_template is read as its messages.
    is_chat = bool(request.messages) and route != "LLM.generate"
    in_body = set(api.body_fields(is_chat))
    call_keywords = api.chat_keywords if is_chat else api.generate_keywords
    in_call = {*api.sampling_keywords, *call_keywords, *(() if is_chat else api.prompt_keys)}
    if route == "http":
        return in_body
    if route != "written":
        return in_call
    may_be_offline = case.deployment.offline or not is_chat
    return in_body | in_call if may_be_offline else in_body


def _ignored_media(name: str, request: Request, client: Client) -> Finding:
    if request.messages or client.route not in ("LLM.generate", "written"):
        fix = say("request.send-as-part")
    else:
        fix = say("request.send-as-multi-modal-data")
    message, source = say("request.media-ignored", name=name), CAUSES["field-ignored"].source
    return finding("content-dropped", message, fix=fix, source=source)


def _check_ignored_fields(
    case: Case, request: Request, release: Release, names: list[str], accepted: set[str]
) -> Iterator[Finding]:
    """Yield the fields that vLLM ignores: a warning if their purpose is clear, else not checked."""
    table = "chat_fields" if request.messages else "completion_fields"
    messages: list[Text | None] = []
    fixes, unknown = [], []
    for name in names:
        if name in request_table()["media_keys"]:
            yield _ignored_media(name, request, case.client)
        elif name == "prompt_token_ids" and "prompt" not in case.client.body_keys:
            yield invalid_request(say("request.no-prompt"), _rename_or_drop(name, accepted))
        elif name == "extra_body":
            messages.append(say("request.field-ignored", name=name, release=release.name))
            fixes.append(say("request.unwrap-extra-body"))
        elif (when := history(name, table, release)) or _meant(name, accepted):
            messages += [say("request.field-ignored", name=name, release=release.name), when]
            fixes.append(_rename_or_drop(name, accepted))
        else:
            unknown.append(name)
    if messages:
        yield finding("field-ignored", join(messages), "warning", fix=join(fixes))
    if unknown:
        what = say("request.unknown-fields", names=join(unknown, ", "), release=release.name)
        yield not_checked(what, fix=say("request.check-spelling"))


def _check_fields(case: Case, request: Request, release: Release) -> Iterator[Finding]:
    client, options, table = case.client, request.options, request_table()["fields"]
    accepted = _accepted_fields(case, request, release)
    keywords = (*client.sampling_keywords, *client.call_keywords)
    names = dict.fromkeys((*options, *client.body_keys, *keywords))
    # A keyword that the call does not have is reported as a TypeError, and is never sent.
    refused_by_sdk = set(client.sdk_keywords) - _sdk_keywords(bool(request.messages))
    skipped = {_SPREAD, *keywords, *refused_by_sdk}
    if client.route == "written" or client.sdk_keywords:  # mmlab and the SDK unwrap extra_body
        skipped.add("extra_body")
    ignored = [name for name in names if name not in accepted and name not in skipped]
    yield from _check_ignored_fields(case, request, release, ignored, accepted)

    known = {*table["checked"], *table["harmless"]}
    # An empty value, a zero or false is vLLM's default.
    unjudged = [name for name in names if name in accepted - known and options.get(name, True)]
    schemas = request_api(release).body_fields(bool(request.messages))
    for name, value in options.items():
        if name in schemas:
            unjudged += extra_keys(value, schemas[name], name)
    if unjudged:
        what = say("request.fields-not-followed", names=join(unjudged, ", "))
        yield not_checked(what, fix=say("request.try-without"))


def _part_example(kind: str) -> Text:
    return say("request.send-text-part") if kind == "text" else say("request.send-part", kind=kind)


def _check_part_types(case: Case, release: Release) -> Iterator[Finding]:
    accepted, equivalents = request_api(release).part_types, request_table()["parts"]["equivalents"]
    for sent in dict.fromkeys(case.sent_part_types):
        kind = sent.removeprefix("flat ").removeprefix("untyped ")
        form = sent.removesuffix(kind).strip()
        if form == "untyped" and kind not in _SELF_EVIDENT_PARTS:
            message = say("request.part-without-type", key=kind)
        elif kind not in accepted:
            message = say("request.part-type-refused", kind=kind, release=release.name)
            message = join([message, history(kind, "part_types", release)])
        elif form == "flat":
            message = say("request.part-without-url", kind=kind)
        else:
            continue
        meant = equivalents.get(kind, kind if kind in ("text", *_URL_PARTS) else "image_url")
        yield invalid_request(message, _part_example(meant))


def _check_messages(case: Case, request: Request) -> Iterator[Finding]:
    table, unknown = request_table(), []
    for key in dict.fromkeys(request.unknown_keys):
        if key in table["media_keys"]:
            yield _ignored_media(key, request, case.client)
        elif table["equivalents"].get(key) in ("mm_processor_kwargs", "media_io_kwargs"):
            fix = say("request.use-instead", name=key, meant=table["equivalents"][key])
            yield finding("field-ignored", say("request.key-ignored", name=key), "warning", fix=fix)
        elif key not in table["parts"]["harmless_keys"] and key != _SPREAD:
            unknown.append(key)
    if unknown:
        what = say("request.unknown-keys", names=join(unknown, ", "))
        yield not_checked(what, fix=say("request.check-spelling"))

    roles = dict.fromkeys(message.role for message in request.messages)
    if unusual := [clip(role) for role in roles if role not in table["roles"]]:
        fix = say("request.use-roles", roles=join(table["roles"], ", "))
        yield not_checked(say("request.unknown-roles", roles=join(unusual, ", ")), fix=fix)
    for number, message in enumerate(request.messages, 1):
        if message.role == "user" and not message.parts:
            text, fix = say("request.no-content", number=number), say("request.add-content")
            yield finding("request-invalid", text, "warning", fix=fix)
            break


def check_names(case: Case, request: Request, release: Release) -> Iterator[Finding]:
    """Yield each name in a request that vLLM rejects or ignores, or that mmlab cannot judge."""
    client = case.client
    if client.sdk_keywords:
        yield from _check_sdk_keywords(client, bool(request.messages), release)
    yield from _check_llm_keywords(client, release)
    yield from _check_part_types(case, release)
    yield from _check_fields(case, request, release)
    yield from _check_messages(case, request)
