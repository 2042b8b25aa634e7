"""Reads generations as people keep them: plain rows, OpenAI responses, and vLLM's batch output."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from mmlab.core.errors import MmlabError, clip
from mmlab.read.text import read_records

# Other APIs' words for vLLM's finish reasons.
_FINISH_REASONS = {
    **dict.fromkeys(("max_tokens", "max_output_tokens", "model_length"), "length"),
    "completed": "stop",
    "incomplete": "length",
    "cancelled": "abort",
}


class Row(NamedTuple):
    text: str  # for the finish_reason "error", what went wrong
    finish_reason: str | None = None
    prompt: str = ""
    tokens: int | None = None
    finite: bool | None = None
    mean_logprob: float | None = None
    only_reasoning: bool = False
    id: str | None = None  # by which the user knows the request


def all_said(reasoning: str, content: str, calls: Iterable[Mapping[str, str]] = ()) -> str:
    """Return all the text that a model generated, since a loop may be in any part of it."""
    called = (f"{call.get('name')}({call.get('arguments') or ''})" for call in calls)
    return "\n".join(filter(None, (reasoning, content, *called)))


def is_only_reasoning(reasoning: str, content: str, calls: Sequence[object]) -> bool:
    """Return whether the model reasoned, and the client got neither an answer nor a tool call."""
    return bool(reasoning) and not content.strip() and not calls


def message_texts(message: Mapping[str, Any]) -> tuple[str, str]:
    """Return the reasoning and the content of a message, or of a stream's delta."""
    content = message.get("content") or message.get("refusal") or ""
    reasoning = message.get("reasoning") or message.get("reasoning_content") or ""
    if isinstance(content, list):
        parts = [{"text": part} if isinstance(part, str) else part for part in content]
        thoughts = (message_texts({"content": part.get("thinking")})[1] for part in parts)
        reasoning += "".join(thoughts)
        content = "".join(part.get("text") or part.get("refusal") or "" for part in parts)
    if not isinstance(content, str) or not isinstance(reasoning, str):
        raise TypeError("content is not text")
    return reasoning, content


def _logprobs(logprobs: Any) -> list[float]:
    if isinstance(logprobs, Mapping):
        chat = [entry["logprob"] for entry in logprobs.get("content") or ()]
        logprobs = chat or logprobs.get("token_logprobs")
    values = logprobs if isinstance(logprobs, list) else ()
    return [value for value in values if isinstance(value, (int, float))]


def _finish_reason(value: Any) -> str | None:
    reason = value.strip().lower() if isinstance(value, str) else ""
    return _FINISH_REASONS.get(reason, reason) or None


def _choice(choice: Mapping[str, Any], prompt: Any) -> Row:
    message = choice.get("message") or {"content": choice["text"]}
    calls = [call.get("function") or call for call in message.get("tool_calls") or ()]
    ids, logprobs = choice.get("token_ids"), _logprobs(choice.get("logprobs"))
    has_nan = any(map(math.isnan, logprobs))
    reasoning, content = message_texts(message)
    return Row(
        text=all_said(reasoning, content, calls),
        finish_reason=_finish_reason(choice.get("finish_reason")),
        prompt=prompt if isinstance(prompt, str) else "",
        tokens=len(ids if isinstance(ids, list) else logprobs) or None,
        finite=False if has_nan else None,
        mean_logprob=fmean(logprobs) if logprobs and not has_nan else None,
        only_reasoning=is_only_reasoning(reasoning, content, calls),
    )


def _responses_api(response: Mapping[str, Any]) -> Row:
    reasoning, answer = [], []
    for item in response["output"]:
        calls = [item] if item.get("type") == "function_call" else []
        if text := all_said(*message_texts(item), calls):
            if item.get("type") == "reasoning":
                reasoning.append(text)
            else:
                answer.append(text)
    reason = (response.get("incomplete_details") or {}).get("reason") or response.get("status")
    return Row(
        "\n".join([*reasoning, *answer]),
        _finish_reason(reason),
        only_reasoning=is_only_reasoning("".join(reasoning), "".join(answer), ()),
    )


def _error_message(error: Any) -> str:
    if not isinstance(error, Mapping):
        return str(error)
    inner = error.get("error") or error  # a batch file wraps it once more
    return str(inner.get("message") or inner) if isinstance(inner, Mapping) else str(inner)


def _rows(record: Mapping[str, Any]) -> list[Row]:
    if "text" in record and not isinstance(record["text"], Mapping):
        return [_choice(record, record.get("prompt"))]
    if record.get("error"):
        return [Row(_error_message(record["error"]), "error")]
    if record.get("object") == "error":
        return [Row(_error_message(record), "error")]
    if "response" in record:  # a line of a batch's output
        return _rows(record["response"].get("body") or record["response"])
    if "output" in record:
        return [_responses_api(record)]
    choices = record["outputs"] if "outputs" in record else record["choices"]
    return [_choice(choice, record.get("prompt")) for choice in choices] or [Row("")]


def _record_id(record: Mapping[str, Any]) -> str | None:
    """Return the id that the client chose, or else the one that the server gave."""
    response = record.get("response")
    for key in ("custom_id", "request_id", "id"):
        for source in (record, response if isinstance(response, Mapping) else {}):
            if source.get(key) not in (None, ""):
                return str(source[key])
    return None


def read_record(record: Any, where: str) -> list[Row]:
    """Return one row for a text or an object with `text`, and one for each choice of a response."""
    if isinstance(record, str):
        return [Row(record)]
    try:
        fields = record.model_dump() if hasattr(record, "model_dump") else record
        return [row._replace(id=_record_id(fields)) for row in _rows(fields)]
    except (AttributeError, KeyError, TypeError):
        raise MmlabError(
            f'{where} needs a "text" key that holds text, or the "choices" of a whole OpenAI '
            f"response: {clip(record)}"
        ) from None


def read_rows(path: str | os.PathLike[str]) -> Iterator[Row]:
    for where, record in read_records(path):
        if isinstance(record, MmlabError):
            raise record
        yield from read_record(record, where)
