"""A request with neutral text in place of its words.

What findings depend on stays: the number of tokens, the markers, and the white space at the edges.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mmlab.core.request import Message, Part, Request
from mmlab.diagnosis.edits import FOREIGN_MARKER
from mmlab.models.family import Family
from mmlab.models.hints import hint_for
from mmlab.models.registry import FAMILIES
from mmlab.models.tokenizers import OutlineTokenizer, Tokenizer

FILLER = "word"
_ORDINARY_ID = 1000  # a plain token in any vocabulary
# The options that a chat template writes into the prompt, or that shape the answer as one does.
TEXT_OPTIONS = (
    *("tools", "tool_choice", "stop", "response_format", "chat_template_kwargs", "documents"),
)
_ROLES = (
    *("system", "developer", "user", "assistant", "tool", "function", "model", "ipython"),
    *("human", "gpt", "ai", "bot"),
)
# The keys and values that OpenAI's API and JSON Schema define.
_PROTOCOL_WORDS = frozenset(
    """
    type function name description parameters strict arguments id index tool_calls tool_call_id
    reasoning reasoning_content auto none required text json_object json_schema structural_tag
    schema properties items enum const default title additionalProperties anyOf oneOf allOf $ref
    $defs minimum maximum minLength maxLength minItems maxItems pattern format object array string
    number integer boolean null enable_thinking thinking reasoning_effort low medium high
    """.split()  # noqa: SIM905
)
_ATOMS = {atom for family in FAMILIES for atom in family.atoms if atom.strip()}
_KNOWN_MARKER = "|".join(
    [FOREIGN_MARKER.pattern, *map(re.escape, sorted(_ATOMS, key=len, reverse=True))]
)
_MARKER_LIKE = re.compile(r"<[^<>\s]{1,40}>|\[[A-Z_/]{1,20}\]")
_NEUTRAL_WORD = re.compile(rf"{FILLER}s*|name\d+x*")


def is_neutral(text: str) -> bool:
    """Return whether a text, or the JSON of a value, holds nothing of the user's to read."""
    unescaped = re.sub(r"\\[nrt\\\"]|\btrue\b|\bfalse\b|\b1\b", " ", text)
    words = re.findall(r"[^\s\"'{}\[\]:,#/]+", re.sub(_KNOWN_MARKER, " ", unescaped))
    return all(
        _NEUTRAL_WORD.fullmatch(word) or word in _PROTOCOL_WORDS or word in _ROLES for word in words
    )


class NeutralText:
    """Replaces the words of a model's requests. Equal texts get equal replacements."""

    def __init__(self, model: str, tokenizer: Tokenizer | None = None) -> None:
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
        special = filter(self._is_special_token, set(_MARKER_LIKE.findall(text)))
        own = sorted({*self._model_markers, *special}, key=len, reverse=True)
        marker = "|".join([*map(re.escape, own), _KNOWN_MARKER])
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
        tokenizer = self._tokenizer
        filler = tokenizer.encode(f" {FILLER}")[-1] if tokenizer.exact else _ORDINARY_ID
        pieces = {token: tokenizer.decode([token]) for token in set(ids) if tokenizer.knows(token)}
        markers = {token for token, piece in pieces.items() if _MARKER_LIKE.fullmatch(piece)}

        def is_kept(at: int) -> bool:
            piece = pieces.get(ids[at])
            if piece is None:
                return tokenizer.exact  # an id outside the vocabulary spells nothing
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
            name: self._json(value) if name in TEXT_OPTIONS else value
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
