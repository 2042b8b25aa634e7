"""The catalogue of error messages in facts/known_errors/, and the search for them in a text.

An entry's `says` are wordings of one error. In a wording, {name} stands for any text, {#name} for a
number and … for text that does not matter. `cause` and `fix` may use those names.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from mmlab.core import facts
from mmlab.core.finding import CAUSES, Finding, Severity, finding
from mmlab.core.messages import Text
from mmlab.core.secrets import redact

FOLDER = facts.FOLDER / "known_errors"

_SLOT = re.compile(r"\{(#?)([a-z_]+)\}|…")
_BRACE_OR_SLOT = re.compile(r"\{#?([a-z_]+)\}|[{}]")
_NUMBER = r"-?\d[\d,]{0,20}(?:\.\d{1,20})?(?<!,)"
_MOST_TRIES = 20  # of one wording in one text, so that time stays linear
_REACH = 3000  # how far from a wording's longest phrase the rest may be
_LONGEST_VALUE = 200
# Markdown drops backticks, and a message inside JSON has its quotes escaped.
_PLAIN = str.maketrans({"`": None, "\\": None, '"': "'", "’": "'", "‘": "'", "“": "'", "”": "'"})


@dataclass(frozen=True)
class Entry:
    code: str
    says: Sequence[str]
    cause: str
    fix: str = ""  # else that of the code
    source: str = ""
    severity: Severity = "error"
    context: str = ""  # a pattern that the traceback's files and functions must match
    warns: bool = False  # vLLM logs it at the level WARNING, where other wordings do not count
    generic: bool = False  # any program may print it, so it counts only in a case about vLLM
    follows: bool = False  # it only follows from another error, which says more


class Match(NamedTuple):
    entry: Entry
    wording: str
    values: dict[str, str]
    quote: str

    def number(self, name: str) -> int | None:
        digits = self.values.get(name, "").replace(",", "")
        return int(digits) if digits.isdecimal() and len(digits) < 19 else None

    def _filled(self, words: str) -> Text:
        """Return the catalogue's words with the log's values. Other braces are only text."""
        values = {}

        def as_template(match: re.Match[str]) -> str:
            name = match[1]
            if not name:
                return match[0] * 2
            values[name] = redact(self.values[name])[:_LONGEST_VALUE]
            return "{" + name + "}"

        template = _BRACE_OR_SLOT.sub(as_template, words)
        return Text(template, **values)

    @property
    def rebuilt(self) -> Text:
        """The catalogue's wording, with the log's values in its slots."""
        return self._filled(self.wording)

    def finding(self, **details: Any) -> Finding:
        entry, cause = self.entry, CAUSES[self.entry.code]
        defaults = {
            "fix": self._filled(entry.fix or cause.fix),
            "source": entry.source or cause.source,
            "evidence": self.rebuilt,
            "error": self.rebuilt,
        }
        return finding(entry.code, self._filled(entry.cause), entry.severity, **defaults | details)


@cache
def entries() -> tuple[Entry, ...]:
    names = [f"known_errors/{path.name}" for path in sorted(FOLDER.glob("*.toml"))]
    return tuple(Entry(**entry) for name in names for entry in facts.read_facts(name)["error"])


@cache
def _wordings() -> list[tuple[Entry, str]]:
    """Return the most telling first: a cause, then one with a context, then the longer wording."""

    def rank(pair: tuple[Entry, str]) -> tuple[bool, bool, int]:
        entry, wording = pair
        return entry.follows, not entry.context, -len(_SLOT.sub("", wording))

    return sorted(((entry, wording) for entry in entries() for wording in entry.says), key=rank)


def releases() -> Any:
    """Return which surveyed releases have each wording and architecture."""
    return facts.read_facts("known_errors/releases.json")


def plain(text: str) -> str:
    """Return the text on one line, with one kind of quote and no escapes."""
    return " ".join(text.replace("\\n", " ").translate(_PLAIN).split())


@cache
def _longest_phrase(wording: str) -> str:
    return max(_SLOT.split(plain(wording))[::3], key=len)


@cache
def _pattern(wording: str) -> re.Pattern[str]:
    text, parts, end = plain(wording), [], 0
    for slot in _SLOT.finditer(text):
        if slot[1]:
            value = _NUMBER
        elif slot.start() == 0 or slot.end() == len(text):
            value = r"[^\s',]{0,200}[^\s',.:]"
        else:
            value = ".{0,300}?"
        parts.append(re.escape(text[end : slot.start()]))
        parts.append(f"(?P<{slot[2]}>{value})" if slot[2] else value)
        end = slot.end()
    return re.compile("".join(parts) + re.escape(text[end:]))


def search(wording: str, text: str) -> re.Match[str] | None:
    """Find a wording in plain text. It is only compiled if its longest phrase is there."""
    phrase = _longest_phrase(wording)
    position = text.find(phrase)
    for _ in range(_MOST_TRIES):
        if position < 0:
            break
        if match := _pattern(wording).search(text, max(0, position - _REACH), position + _REACH):
            return match
        position = text.find(phrase, position + _REACH // 2)
    return None


def recognise(text: str, context: str = "", is_about_vllm: bool = True) -> Iterator[Match]:
    """Yield the known errors in a text. If two claim the same words, the more telling wins."""
    text = plain(text)
    if not text:
        return  # without reading the catalogue
    taken: list[tuple[int, int]] = []
    for entry, wording in _wordings():
        if entry.generic and not is_about_vllm:
            continue
        match = search(wording, text)
        if not match or not re.search(entry.context, context):
            continue
        if all(match.end() <= start or end <= match.start() for start, end in taken):
            taken.append(match.span())
            yield Match(entry, wording, match.groupdict(), match[0])


def known_errors(text: str, **details: Any) -> Iterator[Finding]:
    """Yield the errors in a text that name a cause, as findings."""
    for match in recognise(text):
        if match.entry.severity == "error" and not match.entry.follows:
            yield match.finding(**details)
