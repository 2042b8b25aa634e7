"""Rewrites commands as people paste them from bash, cmd, PowerShell or a browser into bash."""

import re
import shlex
from collections.abc import Iterable
from typing import NamedTuple

from mmlab.core.finding import Finding, finding
from mmlab.core.messages import say
from mmlab.read.text import straighten, unfence
from mmlab.read.unknown import unknown

PROMPT = (
    r"(?:(?:\([\w./-]{1,60}\) ?){0,3}"
    r"(?:\[?[\w.-]{1,60}@[\w.-]{1,80}[^\n$#%]{0,120}[$#%] ?|(?:PS )?[A-Z]:\\[^\n>]{0,120}> ?"
    r"|PS [^\n>]{0,120}> ?|(?:ba)?sh-[\d.]+[$#] |[$%>+❯] |!|\$(?=vllm |curl |docker )))"
)
# The stretches within which a newline or a dash is not the shell's to read. A JSON body in single
# quotes often has an apostrophe, as in "What's this?", which was meant as text.
STRETCH = r"""(?msx)
        (?P<heredoc> <<-?[ \t]*['"]?(?P<end>[A-Za-z_]\w*)['"]?[^\n]*\n.*?(?:^[ \t]*(?P=end)\b|\Z))
      | (?P<body> '\s*\{(?:[^']|(?<=[A-Za-z])'(?=[a-z]))*+')
      | (?P<quoted> \$'(?:[^'\\]|\\.)*+' | '[^']*+' | "(?:[^"\\]|\\.)*+")
      | (?P<json> (?<=[\s=])\{[ ]*["'][^\n]{0,2000}?\}(?=\s+-|[ \\]*$))
      | (?P<comment> [ \t]?(?<!\S)\#[^\n]*)
      | (?P<joint> (?:\\|(?<=\s)[`^])[ \t]*+(?:\#[^\n]*)?(?:\n|\Z)(?:\s*+(?=-))?
                 | \n(?:[ \t]*+\#[^\n]*\n){0,20}[ \t]*+(?=(?:--?|[—–]-?)[A-Za-z]))
      | (?P<dash> (?<=\s)(?:[—–]-?|\\[ ]+--)(?=[a-z]))
      | (?P<blank> (?<![<\d])<[A-Za-z][\w ./-]{0,60}> | (?<!\S)(?:\.\.\.|…)(?!\S)
                 | (?<=[ ])\([A-Za-z][\w ,.-]{0,200}\)(?=[ .]*$))
      | (?P<other> \\. | [\n()\xa0])
    """
_OPENING_SMART_QUOTE = r"(?:^|[\s=])[“”‘’„]"
_WINDOWS = r"(?m)^[ \t]*(?:PS |[A-Z]:\\)|\bcurl\.exe| [`^]$"
_POWERSHELL = r"""(?im)Invoke-(?:RestMethod|WebRequest)|^\$[\w:]+ *=|`"|@['"]$"""
_POWERSHELL_TEXT = (
    r"""(?s)@(['"])\n(.*?)(?:\n\1@|\Z)|'((?:[^']|'')*+)'|"((?:[^"`]|`.|"")*+)\""""
    r"|\$(?:env:)?(\w+)( *= *)?"
)
_SLIPS = {  # the message and the fix
    "blank-after-backslash": ("paste.trailing-blank", "paste.trailing-blank-fix"),
    "apostrophe": ("paste.apostrophe", "paste.apostrophe-fix"),
    "broken-line": ("paste.broken-line", "paste.broken-line-fix"),
    "joined-line": ("paste.joined-line", "paste.joined-line-fix"),
    "unquoted-json": ("paste.unquoted-json", "paste.unquoted-json-fix"),
    "typography": ("paste.typography", "paste.typography-fix"),
}


class Bash(NamedTuple):
    script: str
    slips: frozenset[str]  # what was repaired, and would break the command in a real shell
    is_from_windows: bool


def _from_powershell(match: re.Match[str]) -> str:
    quote, here, single, double, variable, equals = match.groups()
    if variable:
        return f"{variable}=" if equals else f'"${variable}"'
    if quote == "'" or single is not None:
        return shlex.quote(here if quote else single.replace("''", "'"))
    text = (here if quote else double.replace('""', '"')).replace("\\", "\\\\")
    escapes = {"n": "\n", "t": "\t", "r": "", "$": "\\$", "`": "\\`"}
    text = re.sub(r"`(.)", lambda escape: escapes.get(escape[1], escape[1]), text)
    return '"' + text.replace('"', '\\"').replace("$env:", "$") + '"'


def _from_cmd(text: str) -> str:
    if '^"' in text:  # Chrome's "Copy as cURL (cmd)" puts a caret before every special character
        text = re.sub(r"\^\n\n|\^(.)", lambda escape: escape[1] or "\n", text)
    text = re.sub(r'(?im)^set "?(\w+)=([^"\n]*)"?$', lambda s: f"{s[1]}={shlex.quote(s[2])}", text)
    text = re.sub(r'"\{ *"".*\}"', lambda body: body[0].replace('""', '\\"'), text, count=1)
    return re.sub(r"(?<![\w%])%([A-Za-z_]\w{2,})%", r"${\1}", text)


def _repair(stretch: re.Match[str], is_in_array: bool) -> tuple[str, str | None]:
    """Return a stretch as it was meant, and the slip in it."""
    text = stretch[0]
    match stretch.lastgroup:
        case "body" if "'" in text[1:-1]:
            return "'" + text[1:-1].replace("'", "'\\''") + "'", "apostrophe"
        case "json":  # typed without outer quotes, or copied from `ps`
            return shlex.quote(text), "unquoted-json"
        case "comment":
            return "", None
        case "joint" if text[1:2] in (" ", "\t", "#") and text[0] != "\n":
            return " ", "blank-after-backslash"
        case "joint":
            is_broken = text[0] == "\n" or text.count("\n") > 1
            return " ", "broken-line" if is_broken and not is_in_array else None
        case "dash":
            return "--", "joined-line" if text[0] == "\\" else "typography"
        case "blank":
            return shlex.quote(unknown(text.strip("<>"))), None
    return (" " if text == "\xa0" else text), None


def as_bash(text: str) -> Bash:
    """Return the script that was meant, without prompts and comments, and what was repaired."""
    is_from_windows, slips, depth = bool(re.search(_WINDOWS, text)), set(), 0
    text = re.sub(rf"(?m)^[ \t]*+{PROMPT}", "", unfence(text))
    text = re.sub(r"(?m)^(?:ExecStart=|Environment=\"?(\S+?)\"?$)", r"\1", text)  # systemd's
    # Curly quotes inside straight ones are the user's own text.
    if re.search(_OPENING_SMART_QUOTE, re.sub(r"""\\.|'[^']*'|"[^"]*\"""", "", text)):
        text = straighten(text)
        slips.add("typography")
    if re.search(_POWERSHELL, re.sub(r"'\{[^']*'", "", text)):
        text = re.sub(_POWERSHELL_TEXT, _from_powershell, text)
    elif "'{" not in text:
        text = _from_cmd(text)

    def repaired(stretch: re.Match[str]) -> str:
        nonlocal depth
        depth += {"(": 1, ")": -1}.get(stretch[0], 0)
        meant, slip = _repair(stretch, is_in_array=depth > 0)
        if slip:
            slips.add(slip)
        return meant

    script = re.sub(STRETCH, repaired, text)
    return Bash(script, frozenset(slips), is_from_windows)


def slip_findings(slips: Iterable[str], code: str) -> list[Finding]:
    """Return a finding for each slip. One that copying and pasting can cause is only a warning."""
    findings = []
    for slip in sorted(slips):
        message, fix = map(say, _SLIPS[slip])
        if slip in ("blank-after-backslash", "apostrophe"):
            findings.append(finding(code, message, fix=fix, outcome="error"))
        else:
            findings.append(finding(code, message, "warning", fix=fix))
    return findings
