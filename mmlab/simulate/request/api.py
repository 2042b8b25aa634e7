"""What each vLLM release accepts in a request, as scripts/record_request_fields.py recorded it."""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import takewhile
from numbers import Real
from typing import Any, NamedTuple

from mmlab.core.facts import read_facts
from mmlab.core.finding import Finding, finding
from mmlab.core.messages import Text, join, say
from mmlab.core.releases import RELEASES, Release
from mmlab.simulate.bounds import is_within, range_in_words

Schema = list[dict[str, Any]]  # the alternatives of a union; each has a "type" and its constraints

_BOOLEAN_WORDS = {"0", "1", "true", "false", "t", "f", "yes", "no", "y", "n", "on", "off"}
_JSON_TYPES = (str, Real, list, tuple, Mapping, type(None))
_TYPE_NAMES = {
    "int": "request.type-int",
    "float": "request.type-float",
    "bool": "request.type-bool",
    "str": "request.type-str",
    "list": "request.type-list",
}


class RequestApi(NamedTuple):
    """One release's tables. Those with the value 1 are sets of names."""

    chat_fields: dict[str, Schema]
    completion_fields: dict[str, Schema]
    limits: dict[str, int]  # the defaults of environment variables
    sampling_keywords: dict[str, int]
    prompt_keys: dict[str, int]  # of a prompt that is given to LLM.generate as a dict
    chat_keywords: dict[str, int]
    generate_keywords: dict[str, int]
    part_types: dict[str, int]
    routes: dict[str, int]  # those that take a POST
    rules: dict[str, int]

    def body_fields(self, is_chat: bool) -> dict[str, Schema]:
        return self.chat_fields if is_chat else self.completion_fields


class Mismatch(NamedTuple):
    """A value in a body that does not fit its schema."""

    path: str  # such as "tools[0].function"
    value: Any
    expected: Text
    is_missing: bool = False


@cache
def request_api(release: Release) -> RequestApi:
    """Return a release's tables, by applying the recorded changes of each release up to it."""
    rows = read_facts("request_fields.json")["releases"]
    tables: dict[str, dict[str, Any]] = {name: {} for name in RequestApi._fields}
    for earlier in takewhile(lambda earlier: earlier.version <= release.version, RELEASES):
        for name, changes in rows[earlier.name].items():
            merged = tables[name] | changes
            tables[name] = {key: value for key, value in merged.items() if value is not None}
    return RequestApi(**tables)


def request_table() -> Any:
    """Return the hand-written table of the pieces that mmlab checks or knows to be harmless."""
    return read_facts("request_fields.toml")


def invalid_request(message: Text, fix: Text) -> Finding:
    """Return the finding for a request that vLLM or the client's library rejects."""
    return finding("request-invalid", message, fix=fix, outcome="rejected")


def history(name: str, table: str, release: Release) -> Text | None:
    """Say when vLLM removed or added a name that this release's table lacks, if it ever had it."""
    rows = read_facts("request_fields.json")["releases"]
    changed = [other for other in RELEASES if name in rows[other.name].get(table, ())]
    if earlier := [other for other in changed if other.version <= release.version]:
        return say("request.removed-in", release=earlier[-1].name)
    return say("request.added-in", release=changed[0].name) if changed else None


def as_number(value: Any) -> float:
    """Return a value as the server reads a number ("0.7" is one too), or else NaN."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _has_type(value: Any, option: Mapping[str, Any]) -> bool:
    """Return whether pydantic, which converts where it can, takes a value for a type."""
    match option["type"]:
        case "null":
            return value is None
        case "str":
            return isinstance(value, str)
        case "literal":
            return isinstance(value, str) and value in option["values"]
        case "bool":
            return value.lower() in _BOOLEAN_WORDS if isinstance(value, str) else value in (0, 1)
        case "int":
            return isinstance(value, int) or as_number(value).is_integer()
        case "float":
            return isinstance(value, Real) or not math.isnan(as_number(value))
        case "list":
            return isinstance(value, list | tuple)
        case "dict" | "object":
            return isinstance(value, Mapping)
    return True


def _length_bounds(option: Mapping[str, Any]) -> dict[str, int]:
    kinds = {"min_length": "ge", "max_length": "le"}
    return {kind: option[key] for key, kind in kinds.items() if key in option}


def _is_within_bounds(value: Any, option: Mapping[str, Any]) -> bool:
    if option["type"] == "int":
        return is_within(value if isinstance(value, int) else as_number(value), option)
    return option["type"] not in ("str", "list") or is_within(len(value), _length_bounds(option))


def _describe(option: Mapping[str, Any]) -> Text:
    kind = option["type"]
    if kind == "literal":
        return say("request.type-literal", values=join(option["values"], ", "))
    if kind == "int" and (allowed := range_in_words(option)):
        return say("request.type-bounded-int", range=allowed)
    if kind == "str" and (allowed := range_in_words(_length_bounds(option))):
        return say("request.type-bounded-str", range=allowed)
    return say(_TYPE_NAMES.get(kind, "request.type-object"))


def _expected(schema: Schema) -> Text:
    descriptions = (_describe(option) for option in schema if option["type"] != "null")
    return join(dict.fromkeys(descriptions), ", or ")


def _children(
    value: Any, option: Mapping[str, Any], path: str
) -> Iterator[tuple[Any, Schema, str]]:
    """Yield each value inside a list or an object, with its schema and its path."""
    if option["type"] == "list":
        for index, item in enumerate(value):
            yield item, option["items"], f"{path}[{index}]"
    elif option["type"] == "dict":
        for key, item in value.items():
            yield item, option["items"], f"{path}.{key}"
    elif option["type"] == "object":
        for name, schema in option["fields"].items():
            if name in value:
                yield value[name], schema, f"{path}.{name}"


def _mismatch_inside(value: Any, option: Mapping[str, Any], path: str) -> Mismatch | None:
    for child in _children(value, option, path):
        if mismatch := find_mismatch(*child):
            return mismatch
    for name in option.get("required", ()):
        if name not in value:
            expected = _expected(option["fields"][name])
            return Mismatch(f"{path}.{name}", None, expected, is_missing=True)
    return None


def find_mismatch(value: Any, schema: Schema, path: str) -> Mismatch | None:
    """Return the first place where a value does not fit a schema, or None if it fits."""
    if not isinstance(value, _JSON_TYPES):  # a Python object, which a client would convert
        return None
    mismatches = [
        _mismatch_inside(value, option, path)
        for option in schema
        if _has_type(value, option) and _is_within_bounds(value, option)
    ]
    if not mismatches:
        return Mismatch(path, value, _expected(schema))
    return None if None in mismatches else mismatches[0]


def extra_keys(value: Any, schema: Schema, path: str) -> Iterator[str]:
    """Yield the path of each key inside a value that its schema lacks, and that vLLM ignores."""
    for option in schema:
        if _has_type(value, option) and not _mismatch_inside(value, option, path):
            if option["type"] == "object":
                yield from (f"{path}.{key}" for key in value if key not in option["fields"])
            for child in _children(value, option, path):
                yield from extra_keys(*child)
            return
