"""All the text in a report that is not mmlab's own, for the user to read before posting it."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from mmlab.core.finding import Finding
from mmlab.core.messages import counted
from mmlab.core.request import Request
from mmlab.core.trace import Trace
from mmlab.diagnosis.neutral_text import is_neutral
from mmlab.reports.allowed import Rule, map_fields, strings_of
from mmlab.reports.harmless import FREE_OPTIONS
from mmlab.reports.public_names import is_public_model
from mmlab.reports.spelled import spelled_by
from mmlab.reports.vocabulary import foreign_words, words_of
from mmlab.reports.without_text import has_neutral_text
from mmlab.show import blocks as b

_NO_FREE_TEXT = ("tokens", "pixels", "collect_env", "model", "frames")
_PLACES = {
    "Part": "the prompt",
    "Request": "the request",
    "Message": "a message",
    "Trace": "the rendered prompt",
    "Finding": "a finding",
    "Generation": "an answer",
    "Outputs": "an answer",
    "Deployment": "the serve command",
}


class FreeText(NamedTuple):
    where: str  # "the prompt"
    text: str


def _texts(value: Any) -> list[str]:
    """Each string of a row, and an object such as a tool's definition as one text."""
    if isinstance(value, (list, tuple)):
        return [text for item in value for text in _texts(item)]
    if isinstance(value, dict):
        return [json.dumps(value, ensure_ascii=False, default=str)] if value else []
    return strings_of(value)


def list_free_text(results: Sequence[Any], title: str) -> tuple[FreeText, ...]:
    """It reads what is to be published, so it also holds for a report that was opened."""
    is_replaced = all(map(has_neutral_text, results))
    whole: dict[str, str] = {}  # shown whatever its words
    if_foreign: dict[str, str] = {}  # shown only for a word that nothing else shows

    def note(owner: Any, name: str, rule: Rule | None, value: Any) -> Any:
        where = _PLACES.get(type(owner).__name__, f"a result's {name.replace('_', ' ')}")
        if isinstance(owner, Request) and name == "prompt_token_ids" and value and not is_replaced:
            ids = " ".join(map(str, value))
            whole[ids] = f"the prompt's {counted(len(value), 'id')}, which anyone can decode"
        elif isinstance(owner, Trace) and name == "pieces":
            if_foreign.setdefault(spelled_by(owner), where)
        elif rule == "model" and value and not is_public_model(value.partition(" (")[0]):
            if_foreign.setdefault(value, "the model's name")
        elif rule == "free":
            whole.update(dict.fromkeys(_texts(value), where))
        elif rule == "error" and name == "evidence" and isinstance(owner, Finding):
            whole[value] = "an error"
        elif rule not in _NO_FREE_TEXT and not isinstance(value, bytes):
            if rule == "options":
                whole.update(dict.fromkeys(_texts([*map(value.get, FREE_OPTIONS)]), where))
            for text in strings_of(value):
                if_foreign.setdefault(text, "an error" if rule == "error" else where)
        return value

    map_fields(tuple(results), note)
    listed = [FreeText(where, text) for text, where in whole.items() if not is_neutral(text)]
    shown = words_of(" ".join(whole))
    for text, where in (*if_foreign.items(), (title, "the title")):
        if not all(map(is_neutral, foreign_words(text, shown))):
            listed.append(FreeText(where, text))
            shown |= words_of(text)
    return tuple(listed)


def review_blocks(texts: Sequence[FreeText]) -> list[b.Block]:
    if not texts:
        return [b.Banner("good", "No free text", "This report holds no words of yours.")]
    advice = (
        "This is all the free text in the report. Keys, addresses and base64 were taken out where "
        "they were recognised; names and private matters in plain words were not."
    )
    blocks: list[b.Block] = [b.Banner("warn", "Read this before you post", advice)]
    for where, text in texts:
        blocks += [b.Small(f"From {where}:"), b.Code(text)]
    return blocks
