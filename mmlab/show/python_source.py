"""Values as Python source code, in which a user's text stays text."""

import math
import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmlab.show.to_text import printable

WIDTH = 96
_REPEATED = re.compile(r"(.{1,12}?)\1{19,}+", re.DOTALL)


@dataclass(frozen=True)
class Source:
    """Code that stands for a value, such as a call that makes an image."""

    code: str

    def __repr__(self) -> str:
        return self.code


def _quoted(text: str) -> str:
    quoted = str.__repr__(text)
    return quoted if '"' in text else f'"{quoted[1:-1]}"'


def _string(text: str) -> str:
    """Return a string's source, with each long repetition written as a product."""
    terms, end = [], 0
    for run in _REPEATED.finditer(text):
        if run.start() > end:
            terms.append(_quoted(text[end : run.start()]))
        terms.append(f"{_quoted(run[1])} * {len(run[0]) // len(run[1])}")
        end = run.end()
    if end < len(text) or not terms:
        terms.append(_quoted(text[end:]))
    # Python's compiler recurses once for each term of a sum.
    return " + ".join(terms) if len(terms) < 100 else _quoted(text)


def _dedented(item: str) -> str:
    return item.replace("\n    ", "\n")


def literal(value: Any, indent: int = 0) -> str:
    """Return a value's source, on one line if that fits and otherwise with a line for each item.

    An object that is not JSON-like, such as a `Source`, is written as its repr.
    """
    if isinstance(value, str):
        return _string(value)
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, Mapping):
        items = [f"{literal(key)}: {literal(item, indent + 4)}" for key, item in value.items()]
        left, right = "{", "}"
    elif isinstance(value, (list, tuple)):
        items = [literal(item, indent + 4) for item in value]
        left, right = ("[", "]") if isinstance(value, list) else ("(", ")")
    else:
        return repr(value).replace("\n", "\n" + " " * indent)

    if isinstance(value, tuple) and len(items) == 1:
        return f"({_dedented(items[0])},)"
    line = f"{left}{', '.join(items)}{right}"
    is_row_of_numbers = all(item.isdigit() for item in items)
    if is_row_of_numbers or ("\n" not in line and indent + len(line) <= WIDTH):
        return line
    is_message = isinstance(value, Mapping) and list(value) == ["role", "content"]
    if (is_message or len(items) == 1) and "\n" in items[-1]:
        return f"{left}{', '.join([*items[:-1], _dedented(items[-1])])}{right}"
    lines = "".join(f"{' ' * (indent + 4)}{item},\n" for item in items)
    return f"{left}\n{lines}{' ' * indent}{right}"


def comment(text: str) -> str:
    """Return a text as wrapped comment lines."""
    one_line = " ".join(printable(text).split())
    return textwrap.fill(
        one_line, WIDTH, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False
    )
