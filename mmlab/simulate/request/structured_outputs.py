"""Whether vLLM can compile the JSON schema, regex or choices that constrain an answer.

mmlab vouches only for a plain subset, which every backend takes. Anything else is not checked.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from mmlab.core.errors import clip
from mmlab.core.finding import Finding, not_checked
from mmlab.core.messages import Text, say
from mmlab.core.releases import Release
from mmlab.core.request import Request
from mmlab.simulate.request.api import invalid_request, request_api

CONSTRAINTS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_ANNOTATIONS = ("title", "description", "default", "examples", "const", "$schema")
_OPTIONS = ("disable_any_whitespace", "disable_additional_properties", "json_object")
# Characters, classes, groups and repeats, without anchors, lookarounds or backreferences.
_PLAIN_REGEX = re.compile(r"(?:[^\\(^$]|\\[dswnt.\\()\[\]{}|+*?-]|\((?:\?:)?(?!\?)|(?<=\[)\^)+")


class _Invalid(Exception):
    """No backend compiles the constraint. The argument completes "vLLM rejects "."""


def _subschemas(keyword: str, value: Any) -> list[Any] | None:
    """Return the schemas inside a keyword's value, or None if it has no plain form."""
    match keyword, value:
        case (("properties" | "$defs" | "definitions"), Mapping()):
            return list(value.values())
        case "anyOf", [_, *_]:
            return list(value)
        case (("items" | "additionalProperties"), Mapping()):
            return [value]
        case ("additionalProperties", bool()) | ("enum", [_, *_]):
            return []
        case "required", [*names] if all(isinstance(name, str) for name in names):
            return []
        case "type", str() if value not in _TYPES:
            raise _Invalid(say("request.schema-type", type=clip(value)))
        case "type", str():
            return []
        case "type", [_, *_] if all(name in _TYPES for name in value):
            return []
    return [] if keyword in _ANNOTATIONS else None


def _unknown_keyword(schema: Any) -> str | None:
    """Return the first keyword of a JSON schema that is outside the plain subset, if any."""
    references = ["#"]
    for section in ("$defs", "definitions"):
        if isinstance(schema, Mapping) and isinstance(schema.get(section), Mapping):
            references += [f"#/{section}/{name}" for name in schema[section]]
    pending = [schema]
    while pending:
        node = pending.pop()
        if not isinstance(node, Mapping):
            return clip(node)
        for keyword, value in node.items():
            inner = [] if keyword == "$ref" and value in references else _subschemas(keyword, value)
            if inner is None:
                return str(keyword)
            pending += inner
    return None


def _is_plain_regex(pattern: str) -> bool:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError):
        return False
    return bool(_PLAIN_REGEX.fullmatch(pattern))


def _doubt(kind: str, value: Any, name: str) -> Text | None:
    """Say what was not checked in one constraint. Raises _Invalid for a certain fault."""
    if kind == "json" and value != "":
        try:
            schema = json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError):
            raise _Invalid(say("request.schema-not-json", name=name)) from None
        keyword = _unknown_keyword(schema)
        if keyword is None:
            return None
        return say("request.schema-keyword", keyword=keyword, name=name)
    is_plain_regex = kind == "regex" and isinstance(value, str) and _is_plain_regex(value)
    if is_plain_regex or (kind in ("choice", *_OPTIONS) and value):
        return None
    return say("request.constraint", name=name)


def count_constraints(outputs: Mapping[str, Any]) -> int:
    """Return how many kinds of constraint a `structured_outputs` field sets."""
    return sum(outputs.get(kind) is not None for kind in CONSTRAINTS)


def _constraints(fields: Mapping[str, Any]) -> Iterator[tuple[str, Any, str]]:
    """Yield each constraint's kind and value, and its name in the body."""
    for kind in ("json", "regex", "choice"):
        yield kind, fields.get(f"guided_{kind}"), f"guided_{kind}"
    if isinstance(outputs := fields.get("structured_outputs"), Mapping):
        for kind, value in outputs.items():
            yield kind, value, f"structured_outputs.{kind}"
    match fields.get("response_format"):
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            yield "json", schema, "response_format"
        case {"type": "json_schema" | "structural_tag"} as other:
            yield "other", other, "response_format"


def check_structured_outputs(request: Request, release: Release) -> Iterator[Finding]:
    """Yield each constraint on the answer that vLLM rejects or that mmlab cannot vouch for."""
    accepted = request_api(release).body_fields(bool(request.messages))
    fields = {name: value for name, value in request.options.items() if name in accepted}
    outputs = fields.get("structured_outputs")
    is_empty = isinstance(outputs, Mapping) and not count_constraints(outputs)
    if is_empty and "refuses_no_constraint" not in request_api(release).rules:
        doubt = say("request.constraint", name="structured_outputs")
        yield not_checked(doubt, fix=say("request.try-constraint"))
    for kind, value, name in _constraints(fields):
        if value is None:
            continue
        try:
            if what := _doubt(kind, value, name):
                yield not_checked(what, fix=say("request.try-constraint"))
        except _Invalid as error:
            message = say("request.rejects", release=release.name, what=error.args[0])
            yield invalid_request(message, say("request.mend-schema"))
