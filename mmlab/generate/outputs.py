"""Labels generated text: a loop, empty, gibberish, an echo, in the wrong script, cut off or ok."""

import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import Literal

from mmlab.core.facts import read_facts
from mmlab.core.messages import counted, fixed, join, say
from mmlab.core.request import Request
from mmlab.core.result import Basis, Result
from mmlab.generate.engines.base import UNFINISHED, Generation
from mmlab.generate.loops import STOPPED, Loop, diversity, find_loop
from mmlab.read.generations import Row, is_only_reasoning

Label = Literal[
    "ok",
    "cut-off",
    "loop",
    "empty",
    "echo",
    "wrong-script",
    "gibberish",
    "stalled",
    "error",
    "unfinished",
]
NO_FAULT_FOUND = ("ok", "cut-off")  # in the text that there is
_HIDDEN_TOKEN = re.compile(
    r"<(?:pad|eos|bos|unk|/?s|unused\d+|end_of_turn)>|<\|[a-z_]{1,30}\|>|\[PAD\]|[\0\u200b\ufeff]"
)
_FUNCTION_WORDS = frozenset(read_facts("languages.toml")["function_words"].split())
_LANGUAGES_BY_SCRIPT = read_facts("languages.toml")["scripts"]
_REQUESTED_LANGUAGE = re.compile(
    r"(?i)\b(?:translat\w*[^.!?\n]{0,120}?\b(?:to|into)|(?:answer|reply|respond|write|say)"
    rf"[^.!?\n]{{0,60}}?\bin) ({'|'.join(chain(*_LANGUAGES_BY_SCRIPT.values()))})\b"
)
# Healthy sampling at temperature 1 costs 1 to 3 nats per token, and random tokens about 12.
_GIBBERISH_NATS = 6.0
_PAUSE = re.compile(r"[.,;:!?|)\]。，、；：！？।،](?:\s|$)|[。，、]|\n+")
_RUN_TOGETHER = re.compile(r"[a-z]{2}[A-Z][A-Za-z]|\ufffd")


@dataclass(frozen=True)
class Reading:
    """An output's label, and why it got it."""

    label: Label
    detail: str = ""  # for "ok", what mmlab cannot judge, which withholds the tick
    loop: Loop | None = None
    cut_off: bool = False  # by max_tokens, whatever the label


@dataclass(frozen=True)
class Outputs(Result):
    texts: tuple[str, ...]
    readings: tuple[Reading, ...]
    ids: tuple[str | None, ...] = ()  # each row's custom_id, request_id or id

    @property
    def summary(self) -> str:
        labels = Counter(reading.label for reading in self.readings).most_common()
        counts = (say("outputs.count", count=count, label=fixed(label)) for label, count in labels)
        total = counted(len(self.readings), "output")
        return say("outputs.summary", outputs=total, counts=join(counts, ", "))


def _why_empty(
    text: str, finish_reason: str | None, tokens: int | None, finite: bool | None
) -> str:
    if finite is False:
        return say("outputs.nan")
    hidden = tokens or 0  # a server strips special tokens from the text
    if text:
        hidden = len(_HIDDEN_TOKEN.findall(text))
    if hidden > 2:
        return say("outputs.hidden-tokens", count=hidden)
    if finish_reason == "length":
        return say("outputs.only-whitespace") if text else say("outputs.only-hidden")
    return say("outputs.stopped-at-once") if finish_reason == "stop" else say("outputs.no-text")


def _scripts(text: str) -> list[str]:
    """Return the script of each letter."""
    return [unicodedata.name(letter, "?").split()[0] for letter in text if letter.isalpha()]


def _word_scripts(word: str) -> set[str]:
    kana = ("HIRAGANA", "KATAKANA")  # Japanese mixes these with CJK within a word
    return {"CJK" if script.startswith(kana) else script for script in _scripts(word[:40])}


def _is_word_salad(text: str) -> bool:
    """Return whether words never repeat, have no grammar between them, and are oddly formed."""
    pieces = text.split()
    words = [piece for piece in pieces if sum(map(str.isalpha, piece)) > len(piece) / 2]
    bare_words = [word.strip("\"'.,;:!?()*").casefold() for word in words]
    count = len(words)
    if count < 16 or count < 0.7 * len(pieces) or len(set(bare_words)) < 0.93 * count:
        return False
    pauses = len(_PAUSE.findall(text))
    if sum(word in _FUNCTION_WORDS for word in bare_words) > 0.12 * count or pauses > 0.2 * count:
        return False
    scripts = list(map(_word_scripts, words))
    if len(set().union(*scripts)) >= 4 and max(map(len, scripts)) > 1:
        return True
    if scripts.count({"LATIN"}) < 0.7 * count:
        return False  # the remaining signs apply only to Latin letters
    run_together = sum(bool(_RUN_TOGETHER.search(word)) for word in words)
    capitals = sum(word[0].isupper() and before[-1].isalpha() for before, word in pairwise(words))
    if run_together > 0.4 * count or capitals > 0.6 * count:
        return False  # identifiers, hashtags or names
    has_no_pauses = pauses <= 0.06 * count and (capitals >= 0.12 * count or count >= 45)
    return run_together >= 2 or has_no_pauses


def _why_gibberish(text: str, tokens: int | None, mean_logprob: float | None) -> str | None:
    if mean_logprob is not None and -mean_logprob > _GIBBERISH_NATS and (tokens or 0) >= 8:
        return say("outputs.unlikely", nats=-mean_logprob)
    if text.count("\ufffd") > max(8, len(text) / 10):
        return say("outputs.not-text")
    last_words = re.findall(r"\S+\s*", text[-4000:])  # such an answer often starts well
    if any(_is_word_salad("".join(last_words[-count:])) for count in (60, 30)):
        return say("outputs.word-salad")
    return None


def _requested_language(prompt: str) -> str | None:
    match = _REQUESTED_LANGUAGE.search(prompt[:2000]) or _REQUESTED_LANGUAGE.search(prompt[-2000:])
    return match[1].lower() if match else None


def _why_wrong_script(text: str, prompt: str) -> str | None:
    language, scripts = _requested_language(prompt), _scripts(text[:4000])
    if not language or len(scripts) < 4 or re.search(r"(?i)romani[sz]|translitera|pinyin", prompt):
        return None
    # An answer may explain its translation in English, so a few right letters are enough.
    right = sum(language in _LANGUAGES_BY_SCRIPT.get(script, ()) for script in scripts)
    if right >= min(8, len(scripts) / 4):
        return None
    script = Counter(scripts).most_common(1)[0][0].capitalize()
    return say("outputs.wrong-script", language=fixed(language), script=fixed(script))


def _is_echo(text: str, prompt: str) -> bool:
    answer = " ".join(text.casefold().split()).strip("\"'“” ")
    question = " ".join(prompt.casefold().split())
    if len(answer) < max(20, 0.4 * len(question)):
        return False  # a short quote from a long prompt may be the right answer
    is_mostly_question = len(question) >= max(20, 0.8 * len(answer)) and question in answer
    return answer in question or is_mostly_question


def _what_is_not_judged(text: str, prompt: str) -> str:
    """Return why an answer without a fault may still be broken, if there is a reason to look."""
    if (diversity([text]) or 1) < 0.4:
        return say("outputs.repetitive")
    if language := _requested_language(prompt):
        return say("outputs.language-not-checked", language=fixed(language))
    return ""


def label_output(
    text: str,
    finish_reason: str | None = None,
    prompt: str = "",
    tokens: int | None = None,
    finite: bool | None = None,
    mean_logprob: float | None = None,
    only_reasoning: bool = False,
) -> Reading:
    """Label a text. For the finish reason "error", the text is the error's message."""
    if finish_reason == "error":
        return Reading("error", text)
    if finish_reason == "abort":
        return Reading("error", say("outputs.aborted"))
    if finish_reason == "content_filter":
        return Reading("error", say("outputs.filtered"))
    cut_off = finish_reason == "length"
    if not _HIDDEN_TOKEN.sub("", text).strip():
        return Reading("empty", _why_empty(text, finish_reason, tokens, finite), None, cut_off)
    if loop := find_loop(text, finish_reason, prompt):
        where = {"start": loop.start, "period": loop.period, "repeats": loop.repeats}
        return Reading("loop", say("outputs.loop", kind=fixed(loop.kind), **where), loop, cut_off)
    if finish_reason == "repetition":
        return Reading("loop", say("outputs.repetition-detection"))
    if only_reasoning:
        detail = say("outputs.reasoning-cut-off") if cut_off else say("outputs.only-reasoning")
        return Reading("empty", detail, None, cut_off)
    if finite is False:
        return Reading("gibberish", say("outputs.nan-text"), None, cut_off)
    if why := _why_gibberish(text, tokens, mean_logprob):
        return Reading("gibberish", why, None, cut_off)
    if _is_echo(text, prompt):
        return Reading("echo", say("outputs.echo"), None, cut_off)
    if why := _why_wrong_script(text, prompt):
        return Reading("wrong-script", why, None, cut_off)
    if cut_off:
        return Reading("cut-off", say("outputs.cut-off"), None, cut_off)
    if finish_reason and finish_reason not in STOPPED:
        return Reading("cut-off", say("outputs.unknown-finish", reason=finish_reason))
    return Reading("ok", _what_is_not_judged(text, prompt))


def label_rows(rows: Sequence[Row]) -> Outputs:
    """Label the rows that were read from texts, responses or a file."""
    readings = tuple(
        label_output(
            row.text,
            row.finish_reason,
            row.prompt,
            row.tokens,
            row.finite,
            row.mean_logprob,
            row.only_reasoning,
        )
        for row in rows
    )
    texts, ids = tuple(row.text for row in rows), tuple(row.id for row in rows)
    return Outputs(Basis("calculated", ""), texts, readings, ids)


def label_generation(answer: Generation, request: Request | None = None) -> Reading:
    """Label an engine's answer. Without its prompt, it gets no tick."""
    if answer.failed:
        label: Label = "stalled" if answer.finish_reason == "stalled" else "error"
        return Reading(label, answer.error or "")
    if answer.finish_reason == UNFINISHED:
        loop = find_loop(answer.full_text)
        return Reading("unfinished", say("outputs.loop-so-far") if loop else "", loop)
    prompt = request.text if request else answer.prompt
    reading = label_output(
        answer.full_text,
        answer.finish_reason,
        prompt or "",
        len(answer.token_ids),
        answer.finite,
        answer.mean_logprob,
        is_only_reasoning(answer.reasoning, answer.text, answer.tool_calls),
    )
    if prompt is None and reading == Reading("ok"):
        return Reading("ok", say("outputs.prompt-unknown"))
    return reading


def token_at(answer: Generation, character: int) -> int | None:
    """Return the index of the token that holds this character of the answer's full text."""
    if answer.token_ends:
        return min(bisect_right(answer.token_ends, character), len(answer.token_ends) - 1)
    # Not every tokenizer or stored sweep has the offsets, so estimate the position.
    lengths = list(map(len, answer.pieces)) if answer.pieces else [1] * len(answer.token_ids)
    ends = list(accumulate(lengths))
    if not ends:
        return None
    return bisect_right(ends, character * ends[-1] / max(len(answer.text), character + 1))


def loop_start_token(answer: Generation, loop: Loop | None) -> int | None:
    """Return the index of the token in which the loop starts, for tables and figures alike."""
    return token_at(answer, loop.start) if loop else None
