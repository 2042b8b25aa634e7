"""Blocks as plain text for a terminal."""

import re
import textwrap
from collections.abc import Iterable

from mmlab.show import blocks as b

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MAX_COLUMN_WIDTH = 60


def _chip_text(chip: b.Chip) -> str:
    token = "" if chip.token is None else f" {chip.token}"
    note = f" ({chip.note})" if chip.note else ""
    return f"{chip.label}{note}" if chip.kind == "aside" else f"[{chip.label}{token}{note}]"


def cell_text(cell: b.Cell) -> str:
    match cell:
        case b.Chips(chips):
            return " ".join(map(_chip_text, chips))
        case b.Marked(stretches, status):
            body = "".join(f"⟦{text}⟧" if is_loop else text for text, is_loop in stretches)
            return f"{status}: {body}"
    return str(cell)


def _row(cells: list[str], widths: list[int]) -> str:
    """Return a table's row. After a cell that overflows its column, the row takes a new line."""
    lines, column_start = [""], 0
    for cell, width in zip(cells, widths, strict=True):
        if cell:
            if lines[-1] and len(lines[-1]) + 2 > column_start:
                lines.append("")
            lines[-1] = lines[-1].ljust(column_start) + cell
        column_start += width + 2
    return "\n".join(lines)


def _table(table: b.Table) -> str:
    rows = [[cell_text(cell).replace("\n", "\\n") for cell in row] for row in table.rows]
    if table.head:
        rows.insert(0, list(table.head))
    widths = [
        max((len(cell) for cell in column if len(cell) <= _MAX_COLUMN_WIDTH), default=0)
        for column in zip(*rows, strict=True)
    ]
    return "\n".join(_row(row, widths) for row in rows)


def _block(block: b.Block) -> str:
    match block:
        case b.Banner(tone, label, text):
            return f"{b.GLYPHS[tone]} {label}. {text}"
        case b.Line(label, text):
            return f"{label}: {text}"
        case b.Small(text):
            return f"({text})"
        case b.Code(text):
            return textwrap.indent(text, "    ")
        case b.Table():
            return _table(block)
        case b.Fold(title, inner):
            return f"{title}\n{textwrap.indent(to_text(inner), '  ')}"
    return cell_text(block)


def printable(text: str) -> str:
    """Escape control characters, so that a user's text cannot control the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def to_text(blocks: Iterable[b.Block]) -> str:
    return printable("\n".join(map(_block, blocks)))
