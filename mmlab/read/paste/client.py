"""Reads the HTTP request that curl, wget or PowerShell sends."""

import re
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mmlab.core.case import Client
from mmlab.core.errors import MmlabError
from mmlab.core.facts import read_facts
from mmlab.core.messages import join, say
from mmlab.core.secrets import HIDDEN, is_secret_name
from mmlab.read.paste.body import Call, InvalidRequest
from mmlab.read.paste.dialects import slip_findings
from mmlab.read.paste.shell import Command, Shell
from mmlab.read.text import json_error, parse_value
from mmlab.read.unknown import UNKNOWN, is_unknown, shown, unknowns_in

CLIENTS = r"(?i:curl(?:\.exe)?|wget|Invoke-RestMethod|Invoke-WebRequest|irm|iwr)"
JSON_TYPE = "application/json"
FORM_TYPE = "application/x-www-form-urlencoded"
_STRING_OR_UNKNOWN = rf'(?s)"(?:[^"\\]|\\.)*+"?|{UNKNOWN.pattern}'


def parse_body(text: str) -> tuple[Any, str]:
    """Return the body that was meant, and why the text is not valid JSON if it is not."""
    # An unknown that stands for a number or a whole string becomes a string.
    quoted = re.sub(_STRING_OR_UNKNOWN, lambda s: s[0] if s[1] is None else f'"{s[0]}"', text)
    error = json_error(quoted)
    if re.match(r'\s*\{\s*\\"', text):
        return parse_body(_unescaped(text))[0], error
    return parse_value(quoted, say("paste.the-request")), error


def _unescaped(text: str) -> str:
    return re.sub(r'\\(["\\])', r"\1", text)


def parse_sent_body(text: str) -> tuple[Any, str]:
    """Parse a body that is really sent. One that was not shortened for the paste must be JSON."""
    try:
        return parse_body(text)
    except MmlabError as error:
        if unknowns_in(text) or re.search(r"\.\.\.|…|<\w", text):
            raise
        raise InvalidRequest(error.args[0]) from None


def http_call(
    body: Any,
    url: Any,
    method: Any,
    headers: Mapping[Any, Any] | None,
    content_type: str | None,
) -> Call:
    """Return an HTTP call. `headers` is None if unknown; `content_type` is the client's default."""
    is_known = isinstance(url, str) and not is_unknown(url)
    method = method.upper() if isinstance(method, str) and not unknowns_in(method) else None
    client = Client("http", re.sub(r"//[^/@]*@", "//", shown(url)) if is_known else None, method)
    if headers is None or "**" in headers:
        return Call(body, client)
    sent = {"content-type": content_type} if content_type else {}
    sent |= {str(name).lower(): str(value) for name, value in headers.items()}
    scheme, _, key = sent.get("authorization", "").partition(" ")
    shown_headers = {
        name: HIDDEN if is_secret_name(name) else shown(value) for name, value in sent.items()
    }
    is_bearer = scheme.lower() == "bearer" and bool(key)
    if is_bearer:
        shown_headers["authorization"] = f"Bearer {HIDDEN}"
    sends_key = None if unknowns_in(scheme) else is_bearer
    client = replace(client, headers=shown_headers, sends_key=sends_key)
    return Call(body, client, key if is_bearer else None)


def _read_options(program: str, words: list[str]) -> dict[str, list[str]]:
    """Return the values of a command's options by role, with what has no role as "unread"."""
    table = read_facts("client_options.toml")[program]
    roles = {name: role for role, names in table.items() for name in names.split()}
    options: dict[str, list[str]] = defaultdict(list)
    rest = deque(words)
    while rest:
        word = rest.popleft()
        if not word.startswith("-"):
            is_url = not options["url"] and re.search("[/:\uf8f0]|^localhost$", word)
            options["url" if is_url else "unread"].append(word)
            continue
        name, _, value = word.partition("=")
        if program == "powershell":
            name = name.lower()
        elif not word.startswith("--"):  # -sS or -XPOST
            name, value = word[:2], word[2:]
            if value and roles.get(name) == "switch":
                rest.appendleft(f"-{value}")
        role = roles.get(name, "unread")
        if role == "unread":
            options[role].append(name)
        elif role != "switch":
            options[role].append(rest.popleft() if rest and not value else value)
    return options


def _body_text(value: str, command: Command, shell: Shell) -> str:
    if not value.startswith("@"):
        return _unescaped(value) if command.is_from_windows and '{\\"' in value[:3] else value
    name = value[1:]
    text = command.stdin if name == "-" else shell.read(name)
    if text is None:
        missing = say("paste.body-in-file", name=shell.quote(name))
        raise MmlabError(join([missing, shell.local.refusal(name)]))
    return text


def _headers(options: Mapping[str, list[str]]) -> dict[str, str] | None:
    """Return the headers that the options set, or None if they are not all known."""
    headers = {}
    for header in (
        *(f"Content-Type: {value}" for value in options["type"]),
        *(f"Authorization: Basic {user}" for user in options["user"]),
        *(f"Authorization: Bearer {key}" for key in options["bearer"]),
        *options["header"],
    ):
        name, _, value = header.partition(":")
        if unknowns_in(name):
            return None
        headers[name.strip().lower()] = value.strip()
    return None if options["unread"] else headers  # an unknown option may set one


def read_client_command(command: Command, start: int, shell: Shell) -> Call | None:
    """Read the client that is word `start`. Return None if it sends no body, as a health check."""
    program = command.words[start].lower().removesuffix(".exe")
    program = program if program in ("curl", "wget") else "powershell"
    options = _read_options(program, command.words[start + 1 :])
    values = [*options["data"], *options["raw"], *options["json"]]
    if not values:
        if re.search(r"completions|/v1/audio", " ".join(command.words)):
            raise MmlabError(say("paste.no-body"))
        return None
    text = _body_text(values[0], command, shell)
    if is_unknown(text.strip()):
        raise MmlabError(say("paste.unknown-body", name=shown(text)))
    body, error = parse_sent_body(text)
    is_stripped = options["data"] and values[0].startswith("@")  # -d drops a file's line breaks
    if error and is_stripped and not json_error(re.sub(r"[\r\n]", "", text)):
        error = ""
    url = options["url"][0] if options["url"] else None
    default_method = "GET" if program == "powershell" else "POST"
    method = options["method"][-1] if options["method"] else default_method
    content_type = JSON_TYPE if options["json"] else FORM_TYPE
    call = http_call(body, url, method, _headers(options), content_type)
    unread = [shell.quote(word, 40) for word in (*options["unread"], *values[1:])]
    note = say("paste.client-options", options=join(unread[:5], ", "))
    return replace(
        call,
        client=replace(call.client, json_error=error),
        unread=(note,) if unread else (),
        findings=tuple(slip_findings(command.slips, "request-invalid")),
    )
