"""What a generation is: a loop, empty, gibberish, an echo, in the wrong script, or sound."""

import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from mmlab.core.messages import counted
from mmlab.core.request import Request
from mmlab.core.result import Result
from mmlab.generate.engines.base import UNFINISHED, Generation
from mmlab.generate.gibberish import why_gibberish
from mmlab.generate.loops import Loop, find_loop
from mmlab.read.generations import all_said

Label = Literal[
    "ok", "loop", "empty", "echo", "wrong-script", "gibberish", "stalled", "error", "unfinished"
]
_HIDDEN = re.compile(
    r"<(?:pad|eos|bos|unk|/?s|unused\d+|end_of_turn)>|<\|[a-z_]{1,30}\|>|\[PAD\]|[\0\u200b\ufeff]"
)
# The first word of the Unicode names of a language's letters.
_SCRIPTS = {
    language: scripts.split()
    for scripts, languages in {
        "DEVANAGARI": "hindi marathi nepali sanskrit",
        "BENGALI": "bengali bangla assamese",
        "GURMUKHI ARABIC": "punjabi",
        "ARABIC": "arabic urdu persian farsi pashto",
        "CYRILLIC": "russian ukrainian bulgarian belarusian macedonian",
        "CJK": "chinese mandarin cantonese",
        "HIRAGANA KATAKANA CJK": "japanese",
        "HANGUL": "korean",
        "ETHIOPIC": "amharic",
        "LATIN": "english french german spanish italian portuguese dutch polish turkish vietnamese",
        **{name.upper(): name for name in ("tamil", "telugu", "kannada", "malayalam", "gujarati")},
        **{name.upper(): name for name in ("greek", "hebrew", "thai", "georgian", "armenian")},
    }.items()
    for language in languages.split()
}
_ASKED = re.compile(
    r"\b(?:translat\w*[^.!?\n]{0,120}?\b(?:to|into)|(?:answer|reply|respond|write|say)"
    rf"[^.!?\n]{{0,60}}?\bin) ({'|'.join(_SCRIPTS)})\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Reading:
    label: Label
    detail: str = ""
    loop: Loop | None = None
    cut_off: bool = False  # by max_tokens; no fault in itself


@dataclass(frozen=True)
class Outputs(Result):
    texts: tuple[str, ...]
    readings: tuple[Reading, ...]

    @property
    def summary(self) -> str:
        counts = Counter(reading.label for reading in self.readings)
        tally = ", ".join(f"{count} {label}" for label, count in counts.most_common())
        return f"{counted(len(self.readings), 'output')}: {tally}."


def _why_empty(
    text: str, finish_reason: str | None, tokens: int | None, finite: bool | None
) -> str:
    if finite is False:
        return "the logits are NaN, so every token is the hidden id 0"
    hidden = len(_HIDDEN.findall(text)) or (0 if text else tokens or 0)
    if hidden > 2:
        return f"{hidden} hidden tokens, such as <pad>"
    if finish_reason == "length":
        return (
            "blank space up to the length limit" if text else "hidden tokens up to the length limit"
        )
    return "the model stopped at once" if finish_reason == "stop" else "no visible text"


def _wrong_script(text: str, prompt: str) -> str | None:
    asked = _ASKED.search(prompt[:2000]) or _ASKED.search(prompt[-2000:])
    letters = [unicodedata.name(each, "?").split()[0] for each in text[:4000] if each.isalpha()]
    if not asked or len(letters) < 4 or re.search(r"(?i)romani[sz]|translitera|pinyin", prompt):
        return None
    # An answer may explain its translation in English, so a little of the script will do.
    right = sum(script in _SCRIPTS[asked[1].lower()] for script in letters)
    if right >= min(8, len(letters) / 4):
        return None
    used = Counter(letters).most_common(1)[0][0]
    return f"{asked[1].capitalize()} was asked for, and the text is in {used.capitalize()} script"


def _is_echo(text: str, prompt: str) -> bool:
    said, asked = (" ".join(each.casefold().split()) for each in (text, prompt))
    said = said.strip("\"'“” ")
    # A quotation from a long prompt can be the answer; most of the prompt again is not.
    return len(said) >= max(20, 0.4 * len(asked)) and (
        said in asked or (len(asked) >= max(20, 0.8 * len(said)) and asked in said)
    )


def read_output(
    text: str,
    finish_reason: str | None = None,
    prompt: str = "",
    tokens: int | None = None,
    finite: bool | None = None,
    mean_logprob: float | None = None,
) -> Reading:
    if finish_reason in ("error", "abort"):
        return Reading("error", text if finish_reason == "error" else "the server aborted it")
    cut_off = finish_reason == "length"
    if not _HIDDEN.sub("", text).strip():
        return Reading("empty", _why_empty(text, finish_reason, tokens, finite), None, cut_off)
    if loop := find_loop(text, stopped=finish_reason == "stop"):
        detail = f"{loop.kind}, from character {loop.start}, period {loop.period}, ×{loop.repeats}"
        return Reading("loop", detail, loop, cut_off)
    if finish_reason == "repetition":
        return Reading("loop", "vLLM's repetition detection ended it")
    if why := why_gibberish(text, tokens, mean_logprob):
        return Reading("gibberish", why, None, cut_off)
    if _is_echo(text, prompt):
        return Reading("echo", "it repeats the prompt", None, cut_off)
    if wrong := _wrong_script(text, prompt):
        return Reading("wrong-script", wrong, None, cut_off)
    return Reading("ok", "cut off by max_tokens" if cut_off else "", None, cut_off)


def token_at(generation: Generation, character: int) -> int | None:
    """The index of the token that holds a character of all that was said."""
    lengths = list(map(len, generation.pieces)) or [1] * len(generation.token_ids)
    ends = generation.token_ends or list(accumulate(lengths))
    if not ends:
        return None
    if generation.token_ends:
        return min(bisect_right(ends, character), len(ends) - 1)
    # Older runs did not keep where their tokens end, so the place is scaled.
    return bisect_right(ends, character * ends[-1] / max(len(generation.text), character + 1))


def loop_start_token(generation: Generation, reading: Reading) -> int | None:
    return token_at(generation, reading.loop.start) if reading.loop else None


def read_generation(generation: Generation, request: Request | None = None) -> Reading:
    if generation.failed:
        label: Label = "stalled" if generation.finish_reason == "stalled" else "error"
        return Reading(label, generation.error or "")
    text = all_said(generation.reasoning, generation.text, generation.tool_calls)
    if generation.finish_reason == UNFINISHED:
        loop = find_loop(text)
        return Reading("unfinished", "it loops so far" if loop else "", loop)
    return read_output(
        text,
        generation.finish_reason,
        request.text if request else "",
        len(generation.token_ids),
        generation.finite,
        generation.mean_logprob,
    )
