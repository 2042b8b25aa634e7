"""The body that curl, wget or PowerShell sends."""

import re
from typing import Any

from mmlab.core.errors import MmlabError, clip
from mmlab.read.local_files import WHY_NOT_OPENED
from mmlab.read.shell import Command, Shell
from mmlab.read.text import parse_value
from mmlab.read.unknown import UNKNOWN, shown

CLIENTS = r"(?i:curl(?:\.exe)?|wget|Invoke-RestMethod|Invoke-WebRequest|irm|iwr)"
_DATA_FLAG = re.compile(
    r"(?s)(?:--(?:data(?:-raw|-binary|-ascii)?|json|post-data|body-data)|(?i:-Body))(?:=(.*))?"
    r"|-[sSvkLNifg#]*d(.+)?"
)
_STRING_OR_UNKNOWN = re.compile(rf'"(?:[^"\\]|\\.)*+"?|{UNKNOWN.pattern}', re.DOTALL)


def _typed_body(words: list[str]) -> str | None:
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if flag := _DATA_FLAG.fullmatch(word):
            return flag[1] or flag[2] or following
    return None


def parse_body(text: str, what: str) -> Any:
    if re.match(r'\s*\{\s*\\"', text):  # Windows takes one more level of escapes off
        text = re.sub(r'\\(["\\])', r"\1", text)
    # An unknown that stands for a number or a whole string becomes a string.
    quoted = _STRING_OR_UNKNOWN.sub(lambda s: s[0] if s[1] is None else f'"{s[0]}"', text)
    return parse_value(quoted, what)


def sent_body(command: Command, shell: Shell) -> Any:
    """None for a call without one, such as a health check."""
    body = _typed_body(command.words)
    if body is None:
        if any("completions" in word for word in command.words):
            raise MmlabError("The curl command has no body. Paste it with its -d '...' part.")
        return None
    if body.startswith("@"):
        name = body[1:]
        body = command.stdin if name == "-" else shell.read(name)
        if body is None:
            why = f" {WHY_NOT_OPENED}" if shell.local.refuses(name) else ""
            raise MmlabError(
                f"The curl command's body is in {clip(shown(name))}. Paste that too.{why}"
            )
    if UNKNOWN.fullmatch(body.strip()):
        raise MmlabError(f"The curl command's body is {shown(body)}. Paste its value.")
    return parse_body(body, "The curl command's body")
