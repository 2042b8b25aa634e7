"""An answer drawn as running text, with each token shaded by a value."""

from collections.abc import Sequence
from typing import NamedTuple

from mmlab.show import canvas
from mmlab.show.canvas import Axes
from mmlab.show.fonts import columns_of

LINE_HEIGHT, _CHARACTER_WIDTH = 0.235, 0.0765  # inches, for the monospaced font at 9 points
_MAX_LINES = 28


class Placed(NamedTuple):
    position: int
    text: str
    line: int
    column: int


def visible(text: str) -> str:
    """Return a token's text with its line breaks and tabs shown."""
    return text.replace("\n", "↵").replace("\r", "←").replace("\t", "→")


def lay_out(texts: Sequence[str], inches: float, first: int = 0) -> list[Placed]:
    """Break the tokens from position `first` into lines. Those past the last line are left out."""
    columns, placed, line, column = int(inches / _CHARACTER_WIDTH), [], 0, 0
    # A list of short lines would take the whole figure.
    keeps_breaks = sum("\n" in text for text in texts[first:]) < _MAX_LINES / 2
    for position, text in enumerate(texts[first:], first):
        shown = canvas.legible(visible(text), "monospace")[:columns]
        while columns_of(shown) > columns:
            shown = shown[:-1]
        if column + columns_of(shown) > columns:
            line, column = line + 1, 0
        if line == _MAX_LINES:
            break
        placed.append(Placed(position, shown, line, column))
        column += columns_of(shown)
        if keeps_breaks and "\n" in text:
            line, column = line + 1, 0
    return placed


def height_of(placed: Sequence[Placed]) -> float:
    return LINE_HEIGHT * (placed[-1].line + 1 if placed else 1)


def draw_tokens(
    ax: Axes, placed: Sequence[Placed], shades: Sequence[float], underlined: range = range(0)
) -> None:
    """Draw the tokens. `shades` has a value from 0 to 1 for each position of the answer."""
    width, height = canvas.size_of(ax)
    ax.set(xlim=(0, width / _CHARACTER_WIDTH), ylim=(height / LINE_HEIGHT, 0))
    ax.set_axis_off()
    for token in placed:
        length, shade = columns_of(token.text), min(1.0, max(0.0, shades[token.position]))
        style = {"fc": (canvas.SKY, 0.9 * shade), "ec": "#CCCCCC", "lw": 0.4}
        canvas.rectangle(ax, token.column, token.line + 0.08, length, 0.8, **style)
        canvas.write(ax, token.column, token.line + 0.5, token.text, ha="left", family="monospace")
        if token.position in underlined:
            canvas.rectangle(ax, token.column, token.line + 0.84, length, 0.09, fc=canvas.RED, lw=0)
