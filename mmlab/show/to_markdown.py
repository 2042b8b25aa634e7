"""Blocks as GitHub Markdown, in which a user's text stays text."""

import re
from collections.abc import Iterable

from mmlab.show import blocks as b
from mmlab.show.to_text import cell_text, printable

_SPECIAL = re.compile(r"[\\`*\[\]|~$!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|^[-+=]")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@&#8203;", "#": "#&#8203;"}


def _as_html(text: str) -> str:
    """Escape text for HTML, and keep @name from notifying anyone and #1 from linking an issue."""
    line = printable(text).replace("\n", "↵")
    return re.sub(r"[&<>@#]", lambda match: _ENTITIES[match[0]], line)


def escape(text: str) -> str:
    return _as_html(_SPECIAL.sub(lambda match: "\\" + match[0], text))


def fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def _table(table: b.Table) -> str:
    rows = [[escape(cell_text(cell)) for cell in row] for row in table.rows]
    # Markdown has no table without a head.
    head = [escape(name) for name in table.head] or [""] * max(map(len, rows), default=1)
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def _block(block: b.Block) -> str:
    match block:
        case b.Banner(tone, label, text):
            return f"**{b.GLYPHS[tone]} {escape(label)}.** {escape(text)}"
        case b.Line(label, text):
            return f"**{escape(label)}:** {escape(text)}"
        case b.Small(text):
            return f"<sub>{escape(text)}</sub>"
        case b.Code(text, language):
            return fenced(text, language)
        case b.Table():
            return _table(block)
        case b.Fold(title, inner, is_open):
            start = f"<details{' open' if is_open else ''}><summary>{_as_html(title)}</summary>"
            return f"{start}\n\n{to_markdown(inner)}\n\n</details>"
    return fenced(cell_text(block))


def to_markdown(blocks: Iterable[b.Block]) -> str:
    return "\n\n".join(map(_block, blocks))
