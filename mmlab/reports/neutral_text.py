"""Replaces a prompt's words with neutral text, and checks that the findings stay the same.

What findings depend on is kept: the number of tokens, the markers and white space at the edges.
"""

import json
import math
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from mmlab.analysis.bisect import Bisection
from mmlab.analysis.diagnose import Diagnosis
from mmlab.analysis.verify import Verification
from mmlab.core.case import Case
from mmlab.core.errors import MmlabError, NotCovered
from mmlab.core.messages import say
from mmlab.core.request import Message, Part, Request
from mmlab.core.result import CaseResult, Result, rewrite
from mmlab.core.secrets import HIDDEN
from mmlab.core.trace import Trace
from mmlab.generate.probe.probe import Probe
from mmlab.models.family import Family
from mmlab.models.names import hint_for
from mmlab.models.shape import shape_of
from mmlab.models.tokenizers import OutlineTokenizer, Tokenizer
from mmlab.reports.public_names import MARKER, POLICY, strings_in
from mmlab.simulate.prompt import choose_renderer
from mmlab.simulate.simulate import simulate
from mmlab.simulate.simulation import Simulation

R = TypeVar("R", bound=Result)
FILLER = "word"
ORDINARY_ID = 1000  # a plain token in any vocabulary
# The options that a chat template writes into the prompt, or that shape the answer like a prompt.
_TEXT_OPTIONS = (
    *("tools", "tool_choice", "chat_template_kwargs", "documents"),
    *("stop", "response_format"),
)
_ROLES = POLICY["roles"]
_PROTOCOL_WORDS = frozenset(POLICY["protocol_words"])
_MARKER_LIKE = re.compile(r"<[^<>\s]{1,40}>|\[[A-Z_/]{1,20}\]")
_NEUTRAL_WORD = re.compile(rf"{FILLER}s*|name\d+x*")
_QUOTE = re.compile(r"""(?<!\w)(?:'[^'\n]*'|"[^"\n]*")""")
_WORD = re.compile(r"[^\W_]+")


def is_neutral(text: str) -> bool:
    """Return whether a text, or the JSON of a value, has only filler, markers and API words."""
    unescaped = re.sub(r"\\[nrt\\\"]|\btrue\b|\bfalse\b|\b1\b", " ", text)
    words = re.findall(r"[^\s\"'{}\[\]:,#/]+", re.sub(MARKER, " ", unescaped))
    return all(
        _NEUTRAL_WORD.fullmatch(word) or word in _PROTOCOL_WORDS or word in _ROLES for word in words
    )


class NeutralText:
    """Replaces the words of a model's requests. Equal texts get equal replacements."""

    def __init__(
        self, model: str, tokenizer: Tokenizer | None = None, vocabulary_size: int | None = None
    ) -> None:
        self._vocabulary_size = vocabulary_size or math.inf
        self._tokenizer = tokenizer or OutlineTokenizer(Family())
        hint = hint_for(model)
        self._model_markers = set(filter(None, (hint.marker, hint.pad))) if hint else set()
        self._fillers: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def _count(self, text: str) -> int:
        return sum(map(self._tokenizer.weight, self._tokenizer.encode(text)))

    def _is_special_token(self, text: str) -> bool:
        return self._tokenizer.exact and len(self._tokenizer.encode(text)) == 1

    def _filler(self, stretch: str, extra_tokens: int = 0) -> str:
        """Return filler with the stretch's edges and number of tokens."""
        lead = stretch[: len(stretch) - len(stretch.lstrip())]
        trail = stretch[len(stretch.rstrip()) :]
        wanted = self._count(stretch) + extra_tokens

        def filled(words: int, suffix: str = "") -> str:
            return lead + " ".join([FILLER] * max(1, words)) + suffix + trail

        if self._count(filled(wanted)) == wanted:
            return filled(wanted)
        words = bisect_right(range(1, wanted + 1), wanted, key=lambda n: self._count(filled(n)))
        # An estimated count goes by letters, and whole words can step over it.
        candidates = (filled(words, "s" * letters) for letters in range(5))
        return next((text for text in candidates if self._count(text) == wanted), filled(words))

    def lengthen(self, tokens: int) -> None:
        """Add tokens to the longest filler so far, to make up for merges at the texts' edges."""
        if self._fillers:
            longest = max(self._fillers, key=len)
            self._fillers[longest] = self._filler(longest, tokens)

    def text(self, text: str) -> str:
        """Return the text with filler in place of each stretch between its markers."""
        special = filter(self._is_special_token, set(_MARKER_LIKE.findall(text)))
        markers = sorted({*self._model_markers, *special}, key=len, reverse=True)
        marker = "|".join([*map(re.escape, markers), MARKER])
        # A role after a marker is part of the turn's header.
        pieces = re.split(rf"((?:{marker})(?:(?:{'|'.join(_ROLES)})(?=[\n<]))?)", text)
        for stretch in pieces[::2]:
            if stretch.strip() and stretch not in self._fillers:
                self._fillers[stretch] = self._filler(stretch)
        pieces[::2] = [self._fillers.get(stretch, stretch) for stretch in pieces[::2]]
        return "".join(pieces)

    def _name(self, name: str) -> str:
        if name in _PROTOCOL_WORDS:
            return name
        # Mistral's template insists on the length of a tool call's id.
        numbered = f"name{len(self._names) + 1}".ljust(min(len(name), 64), "x")
        return self._names.setdefault(name, numbered)

    def _json(self, value: Any, key: str = "") -> Any:
        if isinstance(value, Mapping):
            return {self._name(str(k)): self._json(item, k) for k, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self._json(item) for item in value]
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, (int, float)):
            return 1
        text = str(value)
        if key == "arguments":
            with suppress(ValueError, RecursionError):
                return json.dumps(self._json(json.loads(text)))
        if key == "$ref":
            return "/".join(step if step == "#" else self._name(step) for step in text.split("/"))
        return self._name(text) if re.fullmatch(r"[\w$.-]{1,64}", text) else self.text(text)

    def _ids(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        """Return the ids with filler in place of all but markers, roles and line breaks."""
        tokenizer = self._tokenizer
        filler = tokenizer.encode(f" {FILLER}")[-1] if tokenizer.exact else ORDINARY_ID
        pieces = {token: tokenizer.decode([token]) for token in set(ids) if tokenizer.knows(token)}
        markers = {token for token, piece in pieces.items() if _MARKER_LIKE.fullmatch(piece)}
        largest = max(ids)

        def is_kept(at: int) -> bool:
            piece = pieces.get(ids[at])
            if piece is None:
                # vLLM rejects an id beyond the vocabulary, and names the largest.
                return ids[at] == largest and largest >= self._vocabulary_size
            if piece in _ROLES:
                return at > 0 and ids[at - 1] in markers
            if piece.isspace():
                return "\n" in piece or not markers.isdisjoint(ids[at + 1 : at + 2])
            return ids[at] in markers

        return tuple(token if is_kept(at) else filler for at, token in enumerate(ids))

    def _part(self, part: Part) -> Part:
        return replace(part, text=self.text(part.text)) if part.kind == "text" else part

    def _message(self, message: Message) -> Message:
        is_known = message.role.strip().lower() in _ROLES
        role = message.role if is_known else self._name(message.role)
        return Message(role, tuple(map(self._part, message.parts)), self._json(message.extra))

    def request(self, request: Request) -> Request:
        options = {
            name: self._json(value) if name in _TEXT_OPTIONS else value
            for name, value in request.options.items()
        }
        ids = request.prompt_token_ids
        return replace(
            request,
            messages=tuple(map(self._message, request.messages)),
            prompt=request.prompt and self.text(request.prompt),
            prompt_token_ids=ids and self._ids(ids),
            options=options,
        )


def with_note(result: R, note: str) -> R:
    assumptions = tuple(dict.fromkeys((*result.basis.assumptions, note)))
    return replace(result, basis=replace(result.basis, assumptions=assumptions))


def without_ids(run: Verification) -> Verification:
    """Return a real run without its token ids. A disagreement about them still shows."""
    measured = replace(run.measured, ids=() if "ids" in run.disagreements else None)
    return replace(run, measured=measured, calculated=replace(run.calculated, ids=None))


def _needs_the_words(code: str | None) -> MmlabError:
    return MmlabError(
        f"The finding {code} changes when the prompt's words are replaced, so the report would "
        "not show it. Pass keep_text=True (--keep-text) to publish the words after reading them."
    )


def _calculated_codes(simulation: Simulation) -> set[str]:
    """Return the codes that hold for any text, unlike what a real run recorded of one prompt."""
    findings = simulation.findings
    return {f.code for f in findings if f.severity != "note" and f.how != "real vLLM"}


def _fit_neutral_text(case: Case, request: Request) -> tuple[NeutralText, Simulation | None]:
    """Return neutral text for the request, and its simulation if the model allows one."""
    model = case.deployment.model
    try:
        original = simulate(case)
    except MmlabError:
        return NeutralText(model), None
    if original.server.model.uncounted:
        return NeutralText(model), None
    tokenizer, vocabulary_size = choose_renderer(original.server, case.tokenizer).tokenizer, None
    with suppress(NotCovered):
        vocabulary_size = shape_of(original.server.model).text.get("vocab_size")
    neutral = NeutralText(model, tokenizer, vocabulary_size)
    simulation = simulate(replace(case, request=neutral.request(request)))
    if missing_tokens := original.total - simulation.total:
        neutral.lengthen(missing_tokens)
        simulation = simulate(replace(case, request=neutral.request(request)))
    if changed := _calculated_codes(original) ^ _calculated_codes(simulation):
        raise _needs_the_words(min(changed))
    return neutral, simulation


def _retraced(trace: Trace | None, simulation: Simulation | None) -> Trace | None:
    """Return the neutral request's trace in place of the original's, if there is one."""
    if trace is None or simulation is None or simulation.trace is None:
        return None
    again = simulation.trace
    if again.cause != trace.cause:
        raise _needs_the_words(trace.cause or again.cause)
    basis = trace.basis if again.tokenizer == trace.tokenizer else again.basis
    return replace(again, basis=basis, workaround=trace.workaround)


def _replace_words(result: CaseResult, neutral: NeutralText, simulation: Simulation | None) -> Any:
    """Replace each request, the trace, and the trace's sentence, which names its tokens."""
    old = result if isinstance(result, Trace) else getattr(result, "trace", None)
    new = _retraced(old, simulation)
    reworded = {old.answer: new.answer} if old and new else {}

    def change(value: Any) -> Any:
        if isinstance(value, Request):
            return neutral.request(value)
        if isinstance(value, Trace):
            return replace(new, findings=value.findings) if new else None
        return reworded.get(value, value) if isinstance(value, str) else value

    return rewrite(result, change)


def without_text(result: Result) -> Any:
    """Return a calculation or a real run with neutral text, and any other result unchanged."""
    if isinstance(result, Bisection):
        runs = tuple(map(without_text, result.runs))
        return with_note(replace(result, runs=runs), say("report.ran-the-original"))
    if not isinstance(result, CaseResult):
        return result
    if isinstance(result, Probe) and result.request and result.deployment:
        neutral, _ = _fit_neutral_text(Case(result.request, result.deployment), result.request)
        return with_note(_replace_words(result, neutral, None), say("report.ran-the-original"))
    if not isinstance(result, (Diagnosis, Trace, Verification)) or result.request is None:
        return _replace_words(result, NeutralText(result.basis.model), None)

    case = Case(result.request, result.deployment)
    if isinstance(result, Trace):
        tokenizer = "outline" if result.tokenizer == "outline" else "auto"
        case = replace(case, fix=result.fix, tokenizer=tokenizer)
    neutral, simulation = _fit_neutral_text(case, result.request)
    replaced = _replace_words(result, neutral, simulation)
    if replaced is None:
        raise MmlabError(
            "The trace cannot be calculated again without the prompt's words, because its model's "
            "files are not available. Pass keep_text=True to publish the words."
        )
    if isinstance(replaced, Verification):
        return with_note(without_ids(replaced), say("report.ran-the-original"))
    note = say("report.recalculated") if simulation else say("report.not-recalculated")
    return with_note(replaced, note)


def texts_of(request: Request) -> list[str]:
    """Return every string of a request that may end up in its prompt."""
    parts = [part.text for part in request.parts]
    messages = [(message.role, message.extra) for message in request.messages]
    options = [request.options.get(name) for name in _TEXT_OPTIONS]
    return list(strings_in([request.prompt, parts, messages, options]))


class PromptWords:
    """The words that `without_text` replaces. An error line may quote them all the same."""

    def __init__(self, results: Sequence[Result]) -> None:
        texts: list[str] = []
        for result in results:
            for run in result.runs if isinstance(result, Bisection) else [result]:
                if isinstance(run, (Diagnosis, Trace, Verification, Probe)) and run.request:
                    texts += texts_of(run.request)
        self._words = " ".join(_WORD.findall(" ".join(dict.fromkeys(texts)).lower()))

    def _has(self, text: str) -> bool:
        words = " ".join(_WORD.findall(text.lower()))
        return bool(words) and not is_neutral(text) and words in self._words

    def hide(self, error: str) -> str:
        """Hide the prompt's quoted words, long words and runs of three words in an error line."""
        error = _QUOTE.sub(lambda quote: HIDDEN if self._has(quote[0]) else quote[0], error)
        words = list(_WORD.finditer(error))
        hidden: set[int] = set()
        for index, word in enumerate(words):
            is_distinctive = len(word[0]) >= 6 or not word[0].isascii()
            if is_distinctive and self._has(word[0]):
                hidden.add(word.start())
            run = words[index : index + 3]
            if len(run) == 3 and self._has(" ".join(match[0] for match in run)):
                hidden.update(match.start() for match in run)
        return _WORD.sub(lambda word: HIDDEN if word.start() in hidden else word[0], error)
