"""Finds installed fonts for the characters that matplotlib's own fonts lack, such as Chinese."""

import re
import unicodedata
from dataclasses import replace
from functools import cache
from typing import Any

_NOT_REGULAR = re.compile(r"(?i)bold|italic|oblique|light|thin|black|medium|serif")
_PLACEHOLDERS = re.compile(r"(?i)last.?resort|blank")  # fonts that have a box for every character
_fallbacks: dict[str, frozenset[int]] = {}  # the characters of each font that is in use


@cache
def _characters_of(family: str) -> frozenset[int]:
    from matplotlib import font_manager

    path = font_manager.findfont(font_manager.FontProperties(family=[family]))
    return frozenset(font_manager.get_font(path).get_charmap()) | {ord("\n")}


@cache
def _font_files() -> list[str]:
    """Return the files, plainest first. matplotlib's own list misses newly installed fonts."""
    from matplotlib import font_manager

    paths = {font_manager.findfont("DejaVu Sans"), *font_manager.findSystemFonts()}
    usable = (str(path) for path in paths if not _PLACEHOLDERS.search(str(path)))
    return sorted(usable, key=lambda path: (bool(_NOT_REGULAR.search(path)), path))


def _register(font: Any) -> str:
    """Add a font under a name of its own, and for bold text too, where matplotlib would warn."""
    from matplotlib import font_manager

    entry = font_manager.ttfFontProperty(font)
    name = f"{entry.name} (fallback {len(_fallbacks) + 1})"
    font_manager.fontManager.ttflist += [
        replace(entry, name=name, weight=weight) for weight in (400, 700)
    ]
    _fallbacks[name] = frozenset(font.get_charmap())
    return name


@cache
def _fallback_for(char: str) -> str | None:
    """Return the family of an installed font that has this character."""
    from matplotlib.ft2font import FT2Font

    if not char.isprintable():  # an escape shows it, and a glyph would not
        return None
    for name, characters in _fallbacks.items():
        if ord(char) in characters:
            return name
    for path in _font_files():
        try:
            font = FT2Font(path)
        except (OSError, RuntimeError):  # such as a font of coloured bitmaps
            continue
        if font.scalable and font.get_char_index(ord(char)):
            return _register(font)
    return None


def legible(text: str, family: str = "sans-serif") -> str:
    """Replace characters that no installed font has with escapes, which say more than boxes."""
    known = _characters_of(family)
    return "".join(
        char if ord(char) in known or _fallback_for(char) else ascii(char)[1:-1] for char in text
    )


def add_fallbacks(text: Any) -> None:
    """Give a matplotlib `Text` the fonts that its characters need."""
    if (words := text.get_text()).isascii():
        return
    families = text.get_fontfamily()
    known = _characters_of(families[0])
    needed = (_fallback_for(char) for char in words if ord(char) not in known)
    text.set_fontfamily(list(dict.fromkeys([*families, *filter(None, needed)])))


def columns_of(text: str) -> int:
    """Return a text's width in monospaced letters. A Chinese character takes two."""
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)
