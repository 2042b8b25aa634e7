"""Finds loops in generated text, in any script, in nearly linear time.

There are three passes. The first finds characters that repeat exactly, ignoring list numbers. The
second finds prose that keeps its phrases while a word or two changes. The third finds a list that
only repeats its earlier items. Counting, tables, code and JSON repeat their form too, but each row
has new values, which sets them apart.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

_FORMATTING = r"""[ \t*_`"'“‘«„「『《(\[{<]"""  # may come between an item's number and its text
# "10. ", "Step 3: " or "| 4 |" at the start of a line, or "10. " before a word anywhere.
_LIST_NUMBER = re.compile(
    r"(?m)^[ \t*_#>(\[-]{0,6}(?:[^\W\d]{1,12} )?(\d{1,6})\*{0,2}"
    rf"(?:[.):\]、．](?={_FORMATTING}{{0,8}}[^\W\d])|\]?[.)](?=\*{{0,2}} ))"
    r"|^\| ?(\d{1,6}) *\|(?= *\W{0,4}[^\W\d])"
    rf"|(?<=\s)(\d{{1,6}})[.)](?= {_FORMATTING}{{0,8}}[^\W\d])"
)
_TRAILING_NUMBER = re.compile(r"\n[ \t*#(\[]{0,6}\d{1,6}[.)\]*]{0,4}\Z")  # an item without text
_BULLET_ITEM = re.compile(r"(?m)^([ \t]{0,12}(?:[-*+•–] |<li>)).*")
_LINK_OR_YEAR = re.compile(
    r"\]\([^)\n]{0,300}\)?|https?://\S+|<[^>\n]{0,300}>|[(\[:] ?(?:19|20)\d\d\b"
)
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # Thai, CJK, ...
_PUNCTUATION = r"!-/:-@\[-`{-~\u0964\u0965\u060c\u061f\u2000-\u206f\u3000-\u303f\uff00-\uff20"
_WORD = re.compile(rf"[{_UNSPACED}]|\d+|[^\s\d{_PUNCTUATION}{_UNSPACED}]+")
_CODE_OR_TABLE = re.compile(r"""[|{}\[\]=<>_\t\\]|["']:|\w\(|\w,\w|;\n|\n {2,}\S+:""")


@dataclass(frozen=True)
class Loop:
    """A repeating part of a text. `start`, `end` and `period` count characters."""

    start: int
    end: int
    period: int
    repeats: int
    kind: Literal["exact", "numbered", "mutating"]


class _ListItem(NamedTuple):
    start: int  # of its number or bullet
    text_start: int
    end: int


def _ngram_distances(codes: NDArray[Any], size: int) -> NDArray[Any]:
    """Return, for each n-gram, the distance back to its last occurrence, or 0 if it is new."""
    hashes, span = codes.astype(np.uint64), 1
    while span < size:
        step = min(span, size - span)
        hashes = hashes[:-step] * np.uint64(0x9E3779B97F4A7C15 + 2 * span) + hashes[step:]
        hashes ^= hashes >> np.uint64(29)
        span += step
    order = np.argsort(hashes, kind="stable")
    distances = np.zeros(len(hashes), np.int64)
    is_repeat = hashes[order[1:]] == hashes[order[:-1]]
    distances[order[1:][is_repeat]] = np.diff(order)[is_repeat]
    return distances


def _likely_periods(codes: NDArray[Any]) -> list[int]:
    periods: set[int] = set()
    for size in (4, 16, 64):
        if len(codes) > size:
            distances = _ngram_distances(codes, size)
            for part in (distances, distances[-300:]):  # a long text may end in a short loop
                counts = Counter(part[part > 0].tolist())
                periods.update(period for period, _ in counts.most_common(5))
    return sorted(periods)


def _periodic_spans(codes: NDArray[Any]) -> Iterator[tuple[int, int, int]]:
    """Yield (start, end, period) for the longest and the last span with each likely period."""
    for period in _likely_periods(codes):
        edges = np.diff(np.concatenate(([0], codes[:-period] == codes[period:], [0])))
        starts, ends = np.flatnonzero(edges > 0), np.flatnonzero(edges < 0) + period
        if len(starts):
            for index in {int(np.argmax(ends - starts)), len(starts) - 1}:
                yield int(starts[index]), int(ends[index]), period


def _is_loop(unit: str, length: int, text_length: int, is_cut_off: bool) -> bool:
    """Return whether `length` characters of this repeated unit are enough evidence of a loop."""
    repeats = length / len(unit)
    if not any(map(str.isalpha, unit)):  # horizontal rules, indentation, rows of zeros
        return repeats >= 8 and length >= (40 if is_cut_off else 400)
    if is_cut_off:
        return (
            repeats >= 10 or (repeats >= 3 and length >= 36) or (repeats >= 2.2 and length >= 120)
        )
    # The model moved on or stopped by itself, so a chorus or a few equal rows prove little.
    if _CODE_OR_TABLE.search(unit):
        return repeats >= 10 and length >= 200
    fills_the_text = repeats >= 4 and length >= max(48, 0.4 * text_length)
    return fills_the_text or (repeats >= 6 and length >= 160)


def _find_exact_loop(text: str, stopped: bool) -> Loop | None:
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    is_kept = np.ones(len(codes), bool)
    for number in _LIST_NUMBER.finditer(text):
        is_kept[slice(*number.span(number.lastindex or 0))] = False
    offsets = np.append(np.flatnonzero(is_kept), len(codes))  # of each kept character, in the text
    codes = codes[is_kept]
    loops = []
    for start, end, period in _periodic_spans(codes):
        unit = codes[start : start + period].tobytes().decode("utf-32-le", "surrogatepass")
        is_cut_off = not stopped and len(codes) - end <= 4  # the cut can split a character
        if _is_loop(unit, end - start, len(codes), is_cut_off):
            first, second, last = map(int, offsets[[start, start + period, end]])
            kind: Any = "numbered" if last - first > end - start + 2 else "exact"
            loops.append(Loop(first, last, second - first, (end - start) // period, kind))
    return max(loops, key=lambda loop: loop.end - loop.start, default=None)


def _best_span(scores: NDArray[Any]) -> tuple[int, int]:
    """Return the start and the end of the slice with the largest sum."""
    totals = np.concatenate(([0], np.cumsum(scores)))
    end = int(np.argmax(totals - np.minimum.accumulate(totals)))
    return end - int(np.argmin(totals[end::-1])), end


def _is_data(text: str, words: list[str], repeats: float) -> bool:
    """Return whether repetitive text is a table, code or a series of numbers."""
    numbers = sum(word.isdigit() for word in words)
    has_many_numbers = numbers > 1.4 * (repeats - 1) or numbers > 0.26 * len(words)
    return has_many_numbers or len(_CODE_OR_TABLE.findall(text)) >= repeats / 2


def _find_mutating_loop(text: str) -> Loop | None:
    # List numbers become spaces, so that offsets stay valid.
    unnumbered = _LIST_NUMBER.sub(lambda number: re.sub(r"\d", " ", number[0]), text)
    matches = list(_WORD.finditer(unnumbered))
    words = [match[0].casefold() for match in matches]
    if len(words) < 16:
        return None
    vocabulary: dict[str, int] = {}
    codes = np.array([vocabulary.setdefault(word, len(vocabulary)) for word in words])
    is_unspaced = len(re.findall(f"[{_UNSPACED}]", text)) > len(words) / 2
    size = 4 if is_unspaced else 3
    distances = _ngram_distances(codes, size)
    in_old_phrase = np.convolve(distances > 0, np.ones(size))[: len(words)] > 0
    start, end = _best_span(np.where(in_old_phrase, 1.0, -2.0))
    periods = [distance for distance in distances[start:end].tolist() if distance]
    if end - start < 6 * size or not periods:
        return None
    period = int(median(periods))
    repeats = 1 + (end - start) / period
    is_new_word = np.zeros(len(words), bool)
    is_new_word[np.unique(codes, return_index=True)[1]] = True
    has_new_content = in_old_phrase[start:end].mean() < 0.72 or is_new_word[start:end].mean() > 0.17
    first_word = max(0, start - period)
    if repeats < 3.8 or has_new_content or end - first_word < min(150, 0.35 * len(words)):
        return None
    first, last = matches[first_word].start(), matches[end - 1].end()
    if _is_data(text[first:last], words[start:end], repeats):
        return None
    return Loop(first, last, round((last - first) / repeats), int(repeats), "mutating")


def _lists(text: str) -> Iterator[list[_ListItem]]:
    """Yield the items of each numbered list, and then of each bulleted list."""
    items: list[_ListItem] = []
    numbers = list(_LIST_NUMBER.finditer(text))
    for number, following in zip(numbers, [*numbers[1:], None], strict=False):
        end = following.start() if following else len(text)
        items.append(_ListItem(number.start(), number.end(), end))
        if not following or int(following[following.lastindex or 0]) == 1:
            yield items
            items = []
    lines = list(_BULLET_ITEM.finditer(text))
    for line, following in zip(lines, [*lines[1:], None], strict=False):
        items.append(_ListItem(line.start(), line.end(1), line.end()))
        if not following or following[1] != line[1] or text[line.end() : following.start()].strip():
            yield items
            items = []


def _item_name(text: str, item: _ListItem) -> str:
    bare = _LINK_OR_YEAR.sub(" ", text[item.text_start : item.end])
    return " ".join(_WORD.findall(bare.casefold()))


def _find_list_loop(text: str, stopped: bool) -> Loop | None:
    if not stopped:
        text = _TRAILING_NUMBER.sub("", text)
    for items in _lists(text):
        if len(items) < 3:
            continue
        names = [_item_name(text, item) for item in items]
        first_index = {name: index for index, name in reversed(list(enumerate(names)))}
        # One-word items are left to the first pass, since a list of labels rightly repeats them.
        is_repeat = [first_index[name] < index and " " in name for index, name in enumerate(names)]
        is_cut_off = not stopped and not text[items[-1].end :].strip()
        if is_cut_off and is_repeat[-2] and not is_repeat[-1]:  # the last may be half of a repeat
            is_repeat[-1] = any(name.startswith(names[-1]) for name in names[:-1])
        start, end = _best_span(np.where(is_repeat, 1.0, -1.5))
        repeats = sum(is_repeat[start:end])
        is_stuck = repeats >= 3 or (repeats == 2 and len(names[start]) >= 40)
        if repeats >= 5 or (is_cut_off and end == len(items) and is_stuck):
            first = items[first_index[names[start]]].start
            rounds = 1 + (end - start) // max(1, len(set(names[start : end - 1])))
            return Loop(first, items[end - 1].end, items[start].start - first, rounds, "numbered")
    return None


def find_loop(text: str, stopped: bool = False) -> Loop | None:
    """Return the text's loop, if any. A repeat counts for less if the model `stopped` by itself."""
    exact, mutating = _find_exact_loop(text, stopped), _find_mutating_loop(text)
    if exact and mutating and mutating.end - mutating.start < 2 * (exact.end - exact.start):
        return exact
    return mutating or exact or _find_list_loop(text, stopped)


def diversity(texts: list[str]) -> float | None:
    """Return the share of distinct word pairs, which repeats within and across texts lower."""
    pairs = [pair for text in texts for pair in pairwise(_WORD.findall(text.casefold()))]
    return len(set(pairs)) / len(pairs) if pairs else None


def equal_words(text: str, max_words: int = 400) -> NDArray[Any]:
    """Return a matrix that says, for each pair of the first words, whether they are equal."""
    words = [word.casefold() for word in _WORD.findall(text)[:max_words]]
    codes = np.unique(words, return_inverse=True)[1]
    return np.equal.outer(codes, codes)
