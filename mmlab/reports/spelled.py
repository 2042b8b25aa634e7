"""Token ids spell their text. Where the text loses a secret, the ids must lose it too."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from mmlab.analysis.verify import Verification
from mmlab.core.request import Request
from mmlab.core.result import rewrite
from mmlab.core.trace import Trace
from mmlab.generate.engines.base import Generation
from mmlab.reports.allowed import strings_of

T = TypeVar("T")
_FIRST_BLANK_ID = 10**9  # clear of the outline's ids
_SOME_WORD = 1000  # an ordinary token in any vocabulary
_SPECIAL = re.compile(r"<\|?/?[a-z_]{1,30}\|?>|\[/?[A-Z_]{1,20}\]")


def _is_words(piece: str) -> bool:
    return bool(piece.strip()) and not _SPECIAL.fullmatch(piece)


def _without_words(trace: Trace) -> Trace:
    """Each token of plain text becomes dots of its length, so that every position holds."""
    # Unsplit text keeps its id, which says nothing and carries its weight.
    blanked = {
        token: token if token < 0 else -_FIRST_BLANK_ID - len(piece)
        for token, piece in trace.pieces.items()
        if _is_words(piece)
    }

    def blank(ids: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(blanked.get(token, token) for token in ids)

    pieces = {token: piece for token, piece in trace.pieces.items() if token not in blanked}
    pieces |= {new: "•" * len(trace.pieces[old]) for old, new in blanked.items()}
    sequences = ("prompt_ids", "ids", "search_ids", "reference_ids", "bookkeeping_ids")
    changes: dict[str, Any] = {
        name: blank(ids) for name in sequences if (ids := getattr(trace, name))
    }
    if miss := trace.miss:
        expected, found = blank((miss.expected, miss.found))
        changes["miss"] = replace(miss, expected=expected, found=found)
    weights = dict.fromkeys(blanked.values(), 1) | trace.weights
    return replace(trace, pieces=pieces, weights=weights, **changes)


def spelled_by(trace: Trace) -> str:
    return "".join(trace.pieces.get(token, "") for token in trace.prompt_ids)


def without_spelled_secrets(results: T, scrub: Callable[[str], str], withholds: bool) -> T:
    """`withholds` says that a value was left out which a template may have put into the prompt."""
    secret_prompts: dict[tuple[int, ...], tuple[int, ...]] = {}

    def has_secret(*texts: Any) -> bool:
        return any(scrub(text) != text for text in strings_of(texts))

    def tells(request: Request) -> bool:
        parts = [part.text for part in request.parts]
        turns = [(message.role, message.extra) for message in request.messages]
        return has_secret(request.prompt, parts, turns, request.options.get("tools"))

    def blank_ids(value: Any) -> Any:
        match value:
            case Trace() if has_secret(value.prompt, spelled_by(value)):
                if ids := value.request.prompt_token_ids:
                    secret_prompts[ids] = tuple(
                        _SOME_WORD if _is_words(value.pieces[token]) else token for token in ids
                    )
                return _without_words(value)
            case Verification() if (
                withholds or value.request.prompt_token_ids or tells(value.request)
            ):
                # A disagreement on the ids must still show as one.
                differ = "ids" in value.disagreements
                return replace(
                    value,
                    measured=replace(value.measured, ids=() if differ else None),
                    calculated=replace(value.calculated, ids=None),
                )
            case Generation() if has_secret(value.text, value.reasoning, "".join(value.pieces)):
                per_token = ("pieces", "logprobs", "entropies", "top_logprobs", "token_ends")
                emptied: dict[str, Any] = dict.fromkeys(("token_ids", *per_token), ())
                return replace(value, **emptied)
        return value

    def blank_prompts(value: Any) -> Any:
        if isinstance(value, Request) and value.prompt_token_ids in secret_prompts:
            return replace(value, prompt_token_ids=secret_prompts[value.prompt_token_ids])
        return value

    return rewrite(rewrite(results, blank_ids), blank_prompts)
