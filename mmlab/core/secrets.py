"""Finds keys, tokens and passwords in text, and removes them wherever they recur."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmlab.core.errors import MmlabError

HIDDEN = "[hidden]"
# vLLM's flags that take a secret, and the variable that stands for it in a printed command.
SECRET_FLAGS = {"api_key": "VLLM_API_KEY", "hf_token": "HF_TOKEN"}

_NAMES = (
    r"api[-_]?keys?|(?:hf|hub|access|auth|session|bearer|github|gh|id|refresh)[-_]?token|password"
    r"|passwd|secret(?:[-_]access)?(?:[-_]key)?|access[-_]key(?:[-_]id)?|credentials?"
    r"|(?-i:_TOKEN|_KEY)"
)
_SECRET_NAME = re.compile(rf"(?i)(?!allow)(?:.*(?:{_NAMES}|authorization|cookie|headers)|token)")

_QUOTE = r"""(?:\\{0,3}["'“”‘’])"""
_WORD = r"""[^\s"'“”‘’`,\])\\]"""
# What may stand between a flag and its value: quotes, commas, line breaks and YAML's dashes.
_GAP = r"""(?:\\n|[\s"'“”‘’,=\\]|[`^](?=\s)|-(?= )){1,80}+"""
_IS = rf"{_QUOTE}?[ \t]{{0,3}}[:=][ \t]{{0,3}}(?:\s{{0,40}}(?:\[|- )\s{{0,40}})?f?{_QUOTE}?"
_NO_VALUE = r"(?!--|\[?hidden|[<(\[]|(?:None|null|True|False|INFO|WARNING|ERROR|Traceback)\b)"
_VALUE = rf"""{_NO_VALUE}(?P<value>(?<=["'])[^"'\n\\,]{{1,200}}+(?=\\*["'])|{_WORD}++)"""
# --api-key takes several keys, on a command line and in a list.
_MORE_KEYS = (
    rf"(?P<more>(?:{_QUOTE}?,?\s{{1,40}}{_QUOTE}?(?=\w*[\d-])[A-Za-z][\w-]{{5,}}+(?!{_WORD}))*)"
)
_TOKENS = (
    r"(?:hf_|gh[pousr]_|github_pat_|sk-|xox[abp]-|nvapi-|gsk_)[\w-]{16,}"
    r"|AKIA[0-9A-Z]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+"
)
# Each pattern marks a secret as "value". It is tried only on text that has one of its hints,
# since a request may hold many megabytes of base64.
_PLACES = [
    (hints.split(), re.compile(pattern))
    for hints, pattern in (
        ("_ - akia aiza eyj", rf"\b(?P<value>{_TOKENS})"),
        ("key token password", rf"--(?:api[-_]key|hf[-_]token|token|password){_GAP}{_VALUE}"),
        ("key token passw secret credential", rf"(?i)(?:{_NAMES}){_IS}{_VALUE}"),
        ("value", rf"(?i)(?:{_NAMES}){_GAP}value{_IS}{_VALUE}"),
        ("getenv environ", rf"(?i)(?:getenv|environ\.get)\(.\w*(?:{_NAMES}).{_GAP}{_VALUE}"),
        ("environ", rf"(?i)environ\[.\w*(?:{_NAMES}).\]{_GAP}{_VALUE}"),
        (":-", rf"(?i)(?:{_NAMES}):-(?P<value>[^\s{{}}\"']+)\}}"),
        ("bearer", rf"(?i)\bbearer(?:\\n|[\s\\]){{1,40}}+{_NO_VALUE}(?P<value>{_WORD}{{3,}}+)"),
        (
            "authorization",
            rf"(?i)authorization{_IS}(?!bearer)(?:(?:basic|token|api-?key) )?+{_VALUE}",
        ),
        ("-u", rf"""(?<![\w-])(?:-[a-zA-Z]{{0,4}}u|--user)(?:{_GAP})?[\w.@-]{{0,80}}:{_VALUE}"""),
        ("@", r"://(?P<value>[^/\s@]{1,512})@"),
    )
]
_KEY_LISTS = re.compile(rf"(?i)api[-_]keys?(?:{_IS}|{_GAP}){_VALUE}{_MORE_KEYS}")
_VARIABLE = re.compile(r"\$\{?(\w+).*|\{(\w+)\}|([A-Za-z_]\w*)")
_SIGNED_URL = re.compile(r"""(\bhttps?://[^\s"'?#]{1,2048})\?[^\s"'\\]+""")
_HOME = re.compile(r"(?:/(?:home|Users)/|[A-Za-z]:\\+Users\\+)[^/\\\s\"':]+")
_PLACEHOLDER = re.compile(
    r"(?i)password|anything|whatever|placeholder|required|optional|localhost|not[-_ ]?\w+"
    r"|api[-_]?key|os\..*|\d{1,7}|[a-z]{1,7}|.{0,5}"
)
_MOST_SECRETS = 200


def is_secret_name(name: str) -> bool:
    """Return whether a flag, variable or keyword of this name holds a secret."""
    return bool(_SECRET_NAME.fullmatch(name))


def _places(text: str) -> Iterator[re.Pattern[str]]:
    lower = text.lower()
    return (pattern for hints, pattern in _PLACES if any(hint in lower for hint in hints))


def _hide_match(match: re.Match[str]) -> str:
    if match["value"].startswith(("$", "{", "os.", "args.")):  # a variable's name is no secret
        return match[0]
    start, end = match.span("value")
    return match.string[match.start() : start] + HIDDEN + match.string[end : match.end()]


def _assigned(name: str, text: str) -> list[str]:
    """Return the literal values that a shell or Python script gives to a variable."""
    pattern = rf"(?:(?<![\w.-])|(?<=\\n)){name}(?:=|(?:: str)? ?= ?(?={_QUOTE})){_QUOTE}?{_VALUE}"
    return [match["value"] for match in re.finditer(pattern, text)]


class Secrets:
    """The secret values that some texts give.

    A short or ordinary word, such as EMPTY, is hidden only where it stands as a secret. Any other
    value is hidden wherever it recurs.
    """

    def __init__(self, *texts: str) -> None:
        self._values: set[str] = set()
        for name, value in os.environ.items():
            if len(value) >= 8 and is_secret_name(name):
                self.add(value)
        for text in texts:
            self.learn(text)

    def add(self, value: str) -> None:
        is_literal = not value.startswith(("$", "{", "/", "~")) and "\n" not in value
        if is_literal and not _PLACEHOLDER.fullmatch(value) and len(self._values) < _MOST_SECRETS:
            self._values.add(value)

    def learn(self, text: str) -> None:
        """Add the values that the text gives as secrets, directly or through a variable."""
        given = [match["value"] for place in _places(text) for match in place.finditer(text)]
        for match in _KEY_LISTS.finditer(text) if given else ():
            given += re.findall(r"[\w-]+", match["more"])
        for value in list(dict.fromkeys(given))[:_MOST_SECRETS]:
            variable = _VARIABLE.fullmatch(value)
            assigned = _assigned(variable[variable.lastindex or 0], text) if variable else []
            for secret in assigned or [value, value.partition(":")[2], value.strip("-.;}")]:
                self.add(secret)

    def hide(self, text: str) -> str:
        """Return the text without the learned values, or anything else that stands as a secret."""
        for value in sorted(self._values, key=len, reverse=True):
            text = text.replace(value, HIDDEN)
        for place in _places(text):
            text = place.sub(_hide_match, text)
        return _SIGNED_URL.sub(rf"\1?{HIDDEN}", text)

    def hide_in_prompt(self, text: str) -> str:
        """Return a prompt without the keys that were given elsewhere. Its own words stay."""
        for value in sorted(self._values, key=len, reverse=True):
            if not value.isalpha() and value in text and value not in Secrets(text)._values:
                text = text.replace(value, HIDDEN)
        return text

    @contextmanager
    def hidden_from_errors(self) -> Iterator[None]:
        try:
            yield
        except MmlabError as error:
            error.args = (self.hide(str(error)),)
            raise error from None


def without_home(text: str) -> str:
    """Return the text with each home folder as ~."""
    text, home = _HOME.sub("~", text), str(Path.home())
    return re.sub(rf"(?<![\w.]){re.escape(home)}(?!\w)", "~", text) if len(home) > 1 else text


def redact(text: str) -> str:
    """Return text that no reader has cleaned, such as a child's output, fit to be shown."""
    hidden = Secrets(text).hide(text)
    return without_home(hidden.replace(f"://{HIDDEN}@", "://").replace(f"?{HIDDEN}", ""))
