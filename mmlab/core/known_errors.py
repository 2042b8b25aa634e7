"""The catalogue of error messages, and the search for them in a text.

An entry's `says` are wordings of one error. In a wording, {name} stands for any text, {#name}
for a number and … for text that does not matter. `cause` and `cure` may use those names.
"""

import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from mmlab.core import facts
from mmlab.core.finding import CAUSES, Finding, Severity, finding
from mmlab.core.secrets import redact

FOLDER = facts.FOLDER / "known_errors"
_SLOT = re.compile(r"\{(#?)([a-z_]+)\}|…")
_NAME = re.compile(r"\{([a-z_]+)\}")
_NUMBER = r"-?\d[\d,]{0,20}(?:\.\d{1,20})?(?<!,)"
_MOST_TRIES = 20  # of one wording in one text, so that time stays linear
_REACH = 3000  # how far from a wording's longest phrase the rest may stand
# Markdown drops backticks, and a message inside JSON has its quotes escaped.
_PLAIN = str.maketrans({"`": None, "\\": None, '"': "'", "’": "'", "‘": "'", "“": "'", "”": "'"})


@dataclass(frozen=True)
class Entry:
    code: str
    says: Sequence[str]
    cause: str
    fix: str = ""  # else the code's own
    source: str = ""
    severity: Severity = "error"
    context: str = ""  # a pattern that the traceback's files and functions must hold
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

    @property
    def rebuilt(self) -> str:
        """The message with its numbers, and with none of the user's names, paths or text."""
        return _SLOT.sub(lambda slot: self.values[slot[2]] if slot[1] else "…", self.wording)

    def finding(self, **details: Any) -> Finding:
        def filled(text: str) -> str:
            return _NAME.sub(lambda name: redact(self.values[name[1]])[:200], text)

        entry, cause = self.entry, CAUSES[self.entry.code]
        own = {
            "fix": filled(entry.fix or cause.fix),
            "source": entry.source or cause.source,
            "evidence": redact(self.quote)[:400],
            "error": self.rebuilt,
        }
        return finding(entry.code, filled(entry.cause), entry.severity, **own | details)


@cache
def entries() -> tuple[Entry, ...]:
    texts = (path.read_text("utf-8") for path in sorted(FOLDER.glob("*.toml")))
    return tuple(Entry(**each) for text in texts for each in tomllib.loads(text)["error"])


@cache
def _wordings() -> list[tuple[Entry, str]]:
    """The most telling first: a cause, then one with a context, then the longer wording."""

    def rank(pair: tuple[Entry, str]) -> tuple[bool, bool, int]:
        entry, wording = pair
        return entry.follows, not entry.context, -len(_SLOT.sub("", wording))

    return sorted(((entry, wording) for entry in entries() for wording in entry.says), key=rank)


@cache
def releases() -> Any:
    """Which surveyed releases have a wording or an architecture, from scripts/error_sites.py."""
    return json.loads((FOLDER / "releases.json").read_bytes())


def plain(text: str) -> str:
    return " ".join(text.replace("\\n", " ").translate(_PLAIN).split())


@cache
def _phrase(wording: str) -> str:
    return max(_SLOT.split(plain(wording))[::3], key=len)


@cache
def _pattern(wording: str) -> re.Pattern[str]:
    text, parts, end = plain(wording), [], 0
    for slot in _SLOT.finditer(text):
        if slot[1]:
            inner = _NUMBER
        elif slot.start() == 0 or slot.end() == len(text):
            inner = r"[^\s',]{0,200}[^\s',.:]"
        else:
            inner = ".{0,300}?"
        parts += [
            re.escape(text[end : slot.start()]),
            f"(?P<{slot[2]}>{inner})" if slot[2] else inner,
        ]
        end = slot.end()
    return re.compile("".join(parts) + re.escape(text[end:]))


def search(wording: str, text: str) -> re.Match[str] | None:
    """`text` is plain. Most wordings are never compiled, since their longest phrase is absent."""
    at = text.find(_phrase(wording))
    for _ in range(_MOST_TRIES):
        if at < 0:
            break
        if found := _pattern(wording).search(text, max(0, at - _REACH), at + _REACH):
            return found
        at = text.find(_phrase(wording), at + _REACH // 2)
    return None


def recognise(text: str, context: str = "") -> Iterator[Match]:
    """The known errors in a text. Where two claim the same words, the more telling wins."""
    text = plain(text)
    taken: list[tuple[int, int]] = []
    for entry, wording in _wordings() if text else ():
        found = search(wording, text)
        if not found or not re.search(entry.context, context):
            continue
        if all(found.end() <= start or end <= found.start() for start, end in taken):
            taken.append(found.span())
            yield Match(entry, wording, found.groupdict(), found[0])


def known_errors(text: str, **details: Any) -> Iterator[Finding]:
    """The errors in a text that name a cause, as findings."""
    for match in recognise(text):
        if match.entry.severity == "error" and not match.entry.follows:
            yield match.finding(**details)
