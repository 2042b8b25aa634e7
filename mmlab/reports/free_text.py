"""The user's text that a report holds, and the words that tell a reviewer where it is from."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from mmlab.core.result import Result
from mmlab.reports.allow_list import Rule, map_fields
from mmlab.reports.neutral_text import is_neutral
from mmlab.reports.public_names import strings_in

FREE_TEXT_OPTIONS = ("tools", "stop", "response_format")
_PLACE_OF_FIELD = {
    **dict.fromkeys(("error", "log_line", "stopped"), "an error"),
    **dict.fromkeys(("fix", "workaround", "video_cures"), "a suggested fix"),
    **dict.fromkeys(("assumptions", "memory_note"), "a note on how the result is known"),
    "sharpen": "the advice on which input to add",
}
_PLACE_OF_CLASS = {
    "Check": "the evidence of a triage",
    "Classification": "a classification",
    "Deployment": "the serve command",
    "Finding": "a finding",
    "Generation": "an answer",
    "MemoryCure": "a suggested fix",
    "Message": "a message",
    "Outputs": "an answer",
    "Part": "the prompt",
    "Raised": "an error",
    "Reading": "the label of an answer",
    "Recommendation": "the recommendation",
    "Request": "the request",
    "Run": "the name of a prompt or setting",
    "Settings": "the sampling settings",
    "Sweep": "the name of a prompt or setting",
    "Verdict": "the verdict on the encoder budget",
    "VideoFix": "a suggested fix",
}


class FreeText(NamedTuple):
    where: str  # such as "the prompt"
    text: str


def place_of(owner: Any, field: str) -> str:
    """Return what a reviewer would call a field of a dataclass."""
    return _PLACE_OF_FIELD.get(field) or _PLACE_OF_CLASS.get(type(owner).__name__, "a result")


def whole_texts(value: Any) -> list[str]:
    """Return each string of a list, and an object such as a tool's definition as one text."""
    if isinstance(value, (list, tuple)):
        return [text for item in value for text in whole_texts(item)]
    if isinstance(value, dict):
        return [json.dumps(value, ensure_ascii=False, default=str)] if value else []
    return list(strings_in(value))


def stored_free_text(results: Sequence[Result]) -> tuple[FreeText, ...]:
    """Return the prompts, answers and logged errors in results that were published earlier."""
    places: dict[str, str] = {}

    def note(owner: Any, name: str, rule: Rule | None, value: Any) -> Any:
        texts = value if rule in ("free_text", "error") or name == "log_line" else None
        if rule == "options":
            texts = [value.get(key) for key in FREE_TEXT_OPTIONS]
        for text in whole_texts(texts):
            places.setdefault(text, place_of(owner, name))
        return value

    map_fields(tuple(results), note)
    return tuple(FreeText(where, text) for text, where in places.items() if not is_neutral(text))
