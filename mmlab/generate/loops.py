"""Finds loops in generated text, in any script, in nearly linear time.

A loop is a repeat that the model cannot leave. Where an answer was cut off in a repeat, a few
rounds are enough: of the same characters apart from list numbers, of prose that keeps its phrases
while a word or two changes, or of a list's earlier items. Counting, tables, code and JSON repeat
their form too, but each row has new values, which sets them apart.

Where the model left the repeat or stopped by itself, repeating proves nothing, since forms, tables
and choruses repeat. It is then a loop only if it goes on for longer than any of those would.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from statistics import median
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

# The finish reasons of an answer that ended by itself. The last three are other servers' words.
STOPPED = ("stop", "tool_calls", "function_call", "eos_token", "stop_sequence", "end_turn")

_FORMATTING = r"""[ \t*_`"'“‘«„「『《(\[{<]"""  # may come between an item's number and its text
# "10. ", "Step 3: " or "| 4 |" at the start of a line, or "10. " before a word anywhere.
_LIST_NUMBER = re.compile(
    r"(?m)^[ \t*_#>(\[-]{0,6}(?:[^\W\d]{1,12} ?)?(\d{1,6})\*{0,2}"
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
_TAG = re.compile(r"<[^<>\n]{0,300}(?:>|\Z)|\A[^<>\s]{0,300}>")  # a unit may start within a tag
_FORM_ROW = re.compile(r"""[|\t{\[<&_"☐☑□✓]|\.{4}|\d[.,:]\d""")  # cells, blanks, boxes or amounts
_RULE_OR_CELLS = re.compile(r"[-._=…·─|\s]*")
_ASKS_FOR_ITEMS = re.compile(
    r"(?i)\b(?:list|name|suggest|recommend|give|here are)(?: me| of)? \d+ "
)
# One word many times in a row, also over several lines that hold nothing else.
_STUTTER = re.compile(r"(?<!\S)(\S{1,40} )\1{11,}+(?:\W{1,40}?\1{12,}+)*+")


@dataclass(frozen=True)
class Loop:
    """A repeating part of a text. `start`, `end` and `period` count characters."""

    start: int
    end: int
    period: int
    repeats: int
    kind: Literal["exact", "numbered", "mutating"]

    @property
    def first_repeat(self) -> int:
        """The character at which the text begins to repeat itself, one period after `start`."""
        return self.start + self.period

    def start_token(self, token_ends: Sequence[int]) -> int:
        """Return the index of the token in which the loop starts."""
        return min(bisect_right(token_ends, self.start), len(token_ends) - 1)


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


def _is_cut_off_loop(unit: str, length: int) -> bool:
    """Return whether an answer that was cut off in `length` characters of this unit was looping."""
    repeats = length / len(unit)
    content = _TAG.sub("|", unit)
    if not any(map(str.isalpha, content)):
        # The cut may fall in a dot leader, a rule or a row of empty cells.
        may_be_a_line = content.strip() and _RULE_OR_CELLS.fullmatch(content)
        return repeats >= 8 and length >= (120 if may_be_a_line else 40)
    return repeats >= 10 or (repeats >= 3 and length >= 36) or (repeats >= 2.2 and length >= 120)


def _is_longer_than_a_form(unit: str, length: int, is_numbered: bool, stopped: bool) -> bool:
    """Return whether a repeat that the model left is too long for a form, a table or a chorus."""
    repeats = length / len(unit)
    if is_numbered or _FORM_ROW.search(unit) or not any(map(str.isalpha, unit)):
        return repeats >= 100 and length >= 400  # more rows than a page holds
    if "\n" in unit:
        return repeats >= 30 and length >= 400
    return repeats >= (12 if stopped else 8) and length >= 200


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
        first, second, last = map(int, offsets[[start, start + period, end]])
        is_numbered = last - first > end - start + 2
        if not stopped and len(codes) - end <= 4:  # the cut can split a character
            is_loop = _is_cut_off_loop(unit, end - start)
        else:
            is_loop = _is_longer_than_a_form(unit, end - start, is_numbered, stopped)
        if is_loop:
            kind: Any = "numbered" if is_numbered else "exact"
            loops.append(Loop(first, last, second - first, (end - start) // period, kind))
    for stutter in _STUTTER.finditer(text):
        run, word = stutter[0], stutter[1]
        if _is_longer_than_a_form(word, len(run), is_numbered=False, stopped=stopped):
            loops.append(Loop(*stutter.span(), len(word), run.count(word), "exact"))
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


def _without_list_numbers(text: str) -> str:
    """Return the text with spaces for its list numbers, so that offsets stay valid."""
    return _LIST_NUMBER.sub(lambda number: re.sub(r"\d", " ", number[0]), text)


def _find_mutating_loop(text: str, stopped: bool) -> Loop | None:
    matches = list(_WORD.finditer(_without_list_numbers(text)))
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
    loop = Loop(first, last, round((last - first) / repeats), int(repeats), "mutating")
    if not stopped and len(words) - end <= 10:
        return loop
    # The model left it. A checklist looks the same, but each of its rounds names something new.
    unit, is_numbered = text[first : loop.first_repeat], _LIST_NUMBER.search(text, first, last)
    is_too_long = _is_longer_than_a_form(unit, last - first, bool(is_numbered), stopped)
    return loop if is_too_long and is_new_word[start:end].sum() <= 3 else None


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


def _find_list_loop(text: str, must_differ: bool) -> Loop | None:
    """Find a list that only goes through its earlier items again."""
    text = _TRAILING_NUMBER.sub("", text)
    for items in _lists(text):
        if len(items) < 3:
            continue
        names = [_item_name(text, item) for item in items]
        first_index = {name: index for index, name in reversed(list(enumerate(names)))}
        # One-word items are left to the first pass, since a list of labels rightly repeats them.
        is_repeat = [first_index[name] < index and " " in name for index, name in enumerate(names)]
        if is_repeat[-2] and not is_repeat[-1]:  # the last may be half of a repeat
            is_repeat[-1] = any(name.startswith(names[-1]) for name in names[:-1])
        start, end = _best_span(np.where(is_repeat, 1.0, -1.5))
        repeats = sum(is_repeat[start:end])
        is_stuck = repeats >= 3 or (repeats == 2 and len(names[start]) >= 40)
        rest = text[items[end - 1].end :].strip()
        if (repeats >= 5 and (must_differ or len(rest) < 200)) or (is_stuck and not rest):
            first = items[first_index[names[start]]].start
            rounds = 1 + (end - start) // max(1, len(set(names[start : end - 1])))
            return Loop(first, items[end - 1].end, items[start].start - first, rounds, "numbered")
    return None


def _find_stuck_list(text: str, must_differ: bool) -> Loop | None:
    """Find a list of different things that stays on one of them to its end.

    Unless its items are known to differ, it must go back to an earlier item among several, since a
    checklist has only one or two values, and a form's filler is not among its entries.
    """
    for items in _lists(text):
        # A closing remark is no part of the last item.
        lines = [text[item.text_start : item.end].strip().partition("\n\n")[0] for item in items]
        stuck = len(list(takewhile(lines[-1].__eq__, reversed(lines))))
        earlier = set(lines[:-stuck])
        if stuck >= 6 and (must_differ or (len(earlier) >= 3 and lines[-1] in earlier)):
            first, second = items[-stuck].start, items[1 - stuck].start
            end = text.index(lines[-1], items[-1].text_start) + len(lines[-1])
            return Loop(first, end, second - first, stuck, "numbered")
    return None


def find_loop(text: str, finish_reason: str | None = None, prompt: str = "") -> Loop | None:
    """Return the text's loop, if any. Without a finish reason, the text may have been cut off."""
    stopped = finish_reason in STOPPED
    exact, mutating = _find_exact_loop(text, stopped), _find_mutating_loop(text, stopped)
    if exact and mutating and mutating.end - mutating.start < 2 * (exact.end - exact.start):
        return exact
    if mutating or exact:
        return mutating or exact
    # "List 20 names" is not answered by one name twenty times, wherever the model stops.
    must_differ = bool(_ASKS_FOR_ITEMS.search(f"{prompt[-300:]}\n{text[:100]}"))
    cycle = _find_list_loop(text, must_differ) if must_differ or not stopped else None
    return cycle or _find_stuck_list(text, must_differ)


def diversity(texts: list[str]) -> float | None:
    """Return the share of distinct word pairs, which repeats within and across texts lower."""
    words = (_WORD.findall(_without_list_numbers(text).casefold()) for text in texts)
    pairs = [pair for text_words in words for pair in pairwise(text_words)]
    return len(set(pairs)) / len(pairs) if pairs else None


def equal_words(text: str, max_words: int = 400) -> NDArray[Any]:
    """Return a matrix that says, for each pair of the first words, whether they are equal."""
    words = [word.casefold() for word in _WORD.findall(text)[:max_words]]
    codes = np.unique(words, return_inverse=True)[1]
    return np.equal.outer(codes, codes)
