"""Marks a value that a paste does not hold, such as a shell variable, where it stands in text."""

import re
from collections.abc import Callable
from typing import Any

from mmlab.core.messages import Text
from mmlab.core.result import T, rewrite

# Private-use characters pass through JSON, YAML and the shell as ordinary letters.
UNKNOWN = re.compile("\uf8f0([^\uf8f0\uf8f1]*)\uf8f1")


def unknown(name: str) -> str:
    """Return the mark for a value. `name` is the user's own: a variable or an expression."""
    plain = re.sub(r"""["'`\\\uf8f0\uf8f1]""", "", name[:200])
    return f"\uf8f0{' '.join(plain.split())[:60]}\uf8f1"


def is_unknown(value: object) -> bool:
    return isinstance(value, str) and bool(UNKNOWN.fullmatch(value))


def unknowns_in(value: object) -> list[str]:
    """Return the names of the unknowns in a text, or in a tree of plain values."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, (list, tuple)):
        return [name for item in value for name in unknowns_in(item)]
    return UNKNOWN.findall(value) if isinstance(value, str) else []


def shown(text: str) -> str:
    """Return the text with each unknown as {its name}, or as the shell's own $NAME."""
    return UNKNOWN.sub(lambda mark: mark[1] if mark[1][:1] == "$" else f"{{{mark[1]}}}", text)


def as_template(text: str) -> str:
    """Return a word as a Deployment keeps it: $NAME for a shell variable, $$ for a dollar sign."""
    template = ""
    pieces = UNKNOWN.split(text)
    for index, piece in enumerate(pieces):
        if index % 2 == 0:
            template += piece.replace("$", "$$")
        elif re.fullmatch(r"\$[A-Za-z_]\w*", piece):
            runs_on = re.match(r"\w", pieces[index + 1])
            template += f"${{{piece[1:]}}}" if runs_on else piece
        else:
            template += shown(unknown(piece)).replace("$", "$$")
    return template


def map_text(value: T, change: Callable[[str], str]) -> T:
    """Return a tree of values with `change` applied to the user's text, but not to templates."""

    def change_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Text):
            return leaf.map_values(change_leaf)
        return change(leaf) if isinstance(leaf, str) else leaf

    return rewrite(value, change_leaf)
