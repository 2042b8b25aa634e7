"""Removes token ids wherever the text that they spell loses a secret."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from mmlab.analysis.verify import Verification
from mmlab.core.request import Request
from mmlab.core.result import Result, rewrite
from mmlab.core.trace import Trace
from mmlab.generate.engines.base import Generation
from mmlab.generate.explain.result import Explanation
from mmlab.generate.inspection import Inspection
from mmlab.reports.neutral_text import ORDINARY_ID, texts_of, without_ids

_SPECIAL_TOKEN = re.compile(r"<\|?/?[a-z_]{1,30}\|?>|\[/?[A-Z_]{1,20}\]")
_FIRST_BLANK_ID = -(10**9)  # below any id of the outline tokenizer
_TEMPLATE_OPTIONS = ("chat_template", "chat_template_kwargs", "documents")
_NO_TOKENS: dict[str, Any] = dict.fromkeys(
    ("token_ids", "pieces", "logprobs", "entropies", "top_logprobs", "token_ends"), ()
)


def _is_word(piece: str) -> bool:
    return bool(piece.strip()) and not _SPECIAL_TOKEN.fullmatch(piece)


def _blanked(trace: Trace) -> Trace:
    """Return the trace with dots for each token of plain text, so that all positions hold."""
    # The outline tokenizer's ids are below zero and spell nothing.
    blank_ids = {
        token: token if token < 0 else _FIRST_BLANK_ID - len(piece)
        for token, piece in trace.pieces.items()
        if _is_word(piece)
    }

    def blank(ids: Sequence[int]) -> tuple[int, ...]:
        return tuple(blank_ids.get(token, token) for token in ids)

    pieces = {token: piece for token, piece in trace.pieces.items() if token not in blank_ids}
    pieces |= {new: "•" * len(trace.pieces[old]) for old, new in blank_ids.items()}
    changes: dict[str, Any] = {}
    for name in ("prompt_ids", "ids", "search_ids", "reference_ids", "bookkeeping_ids"):
        if ids := getattr(trace, name):
            changes[name] = blank(ids)
    if trace.miss:
        expected, found = blank((trace.miss.expected, trace.miss.found))
        changes["miss"] = replace(trace.miss, expected=expected, found=found)
    weights = dict.fromkeys(blank_ids.values(), 1) | trace.weights
    return replace(trace, pieces=pieces, weights=weights, **changes)


def without_spelled_secrets(
    results: tuple[Result, ...], scrub: Callable[[str], str]
) -> tuple[Result, ...]:
    """Return the results without the ids of any prompt or answer that `scrub` changes."""
    blanked_prompts: dict[tuple[int, ...] | None, tuple[int, ...]] = {}

    def has_secret(*texts: str | None) -> bool:
        return any(scrub(text) != text for text in texts if text)

    def blank_ids(value: Any) -> Any:
        match value:
            case Trace(pieces=pieces, request=Request(prompt_token_ids=ids)):
                spelled = "".join(pieces.get(token, "") for token in value.prompt_ids)
                if has_secret(value.prompt, spelled):
                    if ids:
                        blanked_prompts[ids] = tuple(
                            ORDINARY_ID if _is_word(pieces[token]) else token for token in ids
                        )
                    return _blanked(value)
            case Verification(request=request):
                is_unscanned = any(name in request.options for name in _TEMPLATE_OPTIONS)
                if has_secret(*texts_of(request)) or is_unscanned or request.prompt_token_ids:
                    return without_ids(value)
            case Generation() if has_secret(value.text, value.reasoning, "".join(value.pieces)):
                return replace(value, **_NO_TOKENS)
            case Inspection() if has_secret(value.text, "".join(t.text for t in value.tokens)):
                return replace(value, tokens=(), weights=b"")
            case Explanation() if has_secret(*(answer.text for answer in value.answers)):
                return replace(value, deciding=())
        return value

    def blank_prompt(value: Any) -> Any:
        if isinstance(value, Request) and value.prompt_token_ids in blanked_prompts:
            return replace(value, prompt_token_ids=blanked_prompts[value.prompt_token_ids])
        return value

    return rewrite(rewrite(results, blank_ids), blank_prompt)
