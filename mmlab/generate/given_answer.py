"""Reads an answer that was written elsewhere: a text, ids, a response or one of mmlab's results."""

from collections.abc import Mapping
from typing import Any

from mmlab.core.errors import MmlabError, clip
from mmlab.core.result import Basis
from mmlab.generate.engines.base import Generation
from mmlab.generate.engines.settings import Settings
from mmlab.read.generations import read_record

_GIVEN = Basis("recorded", "")


def is_ids(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and all(type(item) is int for item in value)


def _read_response(response: Mapping[str, Any]) -> Generation:
    rows = read_record(response, "The answer")
    if len(rows) > 1:
        raise MmlabError(f"The response has {len(rows)} choices. Give the text of one.")
    choice = (response.get("choices") or [response])[0]
    return Generation(
        _GIVEN,
        Settings(),
        rows[0].text,
        rows[0].finish_reason or "",
        token_ids=tuple(choice.get("token_ids") or ()),
        prompt_tokens=(response.get("usage") or {}).get("prompt_tokens"),
        error=rows[0].text if rows[0].finish_reason == "error" else None,
    )


def read_answer(value: Any) -> Generation:
    """Return the answer. Its finish reason is empty where it is not known."""
    value = getattr(value, "generation", value)  # a sweep's run, or an inspected answer
    if hasattr(value, "tolist"):
        value = value.tolist()
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    if isinstance(value, str):
        value = Generation(_GIVEN, Settings(), value, "")
    elif is_ids(value):
        value = Generation(_GIVEN, Settings(), "", "", tuple(value))
    elif isinstance(value, Mapping):
        value = _read_response(value)
    if not isinstance(value, Generation):
        raise MmlabError(
            f"{clip(value)} is not an answer. Give its text, a flat list of its token ids, the "
            "server's response or a sweep's run."
        )
    if value.failed:
        raise MmlabError(f"The request got no answer to look at: {value.summary}")
    return value


def own_settings(answer: Generation) -> dict[str, Any]:
    """Return the settings with which mmlab asked for this answer, if it did."""
    if answer.basis is _GIVEN:
        return {}
    omitted = ("unset", *answer.settings.unset)
    return {name: value for name, value in vars(answer.settings).items() if name not in omitted}
