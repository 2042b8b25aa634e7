"""A view as a list of plain blocks. Text, HTML and Markdown are all written from these."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mmlab.core.result import Basis

Tone = Literal["good", "warn", "bad", "info"]
GLYPHS: dict[Tone, str] = {"good": "✓", "warn": "▲", "bad": "✕", "info": "•"}
ChipKind = Literal["text", "special", "embedding", "bookkeeping", "merged", "fault", "aside"]


@dataclass(frozen=True)
class Chip:
    label: str
    kind: ChipKind = "text"
    token: int | None = None
    note: str = ""  # in words, since plain text has no colours


@dataclass(frozen=True)
class Chips:
    chips: Sequence[Chip]


@dataclass(frozen=True)
class Status:
    tone: Tone
    text: str

    def __str__(self) -> str:
        return f"{GLYPHS[self.tone]} {self.text}"


@dataclass(frozen=True)
class Marked:
    """A model's output in pieces, each with whether it is a repeat of a loop."""

    stretches: Sequence[tuple[str, bool]]
    status: Status


Cell = str | Status | Chips | Marked


@dataclass(frozen=True)
class Banner:
    tone: Tone
    label: str
    text: str


@dataclass(frozen=True)
class Line:
    label: str
    text: str


@dataclass(frozen=True)
class Small:
    text: str


@dataclass(frozen=True)
class Code:
    text: str
    language: str = "text"


@dataclass(frozen=True)
class Table:
    head: Sequence[str]
    rows: Sequence[Sequence[Cell]]


@dataclass(frozen=True)
class Fold:
    title: str
    blocks: Sequence["Block"]
    open: bool = False


Block = Banner | Line | Small | Code | Table | Fold | Chips | Marked


def footer(basis: Basis) -> list[Block]:
    return [Small(" ".join((f"{basis}.", *basis.assumptions)))]


def more(count: int, what: str) -> list[Block]:
    """Return a line that counts the rows that were left out, if there are any."""
    return [Small(f"… and {count:,} more {what}")] if count > 0 else []


def shorten(text: str, max_length: int) -> str:
    """Return the text, without its middle if it is too long."""
    if len(text) <= max_length:
        return text
    half = max_length // 2
    return f"{text[:half]} … {len(text) - 2 * half:,} characters … {text[-half:]}"


def from_to(first: str, last: str) -> str:
    """Return "0.9.0 to 0.9.2", or one name if both are the same."""
    return first if first == last else f"{first} to {last}"
