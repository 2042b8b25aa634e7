"""Looks up each field's rule in facts/reports.toml, and walks a result by those rules."""

import dataclasses
import types
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from mmlab.core.facts import read_facts

Rule = Literal[
    "plain",  # published as it is: numbers, codes and mmlab's own labels
    "sentence",  # a template is published with its public values; a plain string is scanned
    "template",  # the same, but a plain string is hidden
    "error",  # the same, but a template's other values are scanned and not hidden
    "free_text",  # a prompt or an answer: scanned, and always listed for review
    "label",  # the user's name for something: scanned, and listed unless it is public
    "rendered",  # a rendered prompt: scanned, and listed if its template may be private
    "prompt_ids",  # listed for review, since anyone can decode them
    "model",  # a public hub id, or the one that stands in for it
    "version",  # without a private build label
    "names",  # only its public words
    "exception",  # an exception's class, if it is public
    "gpu",
    "settings",  # a JSON value's numbers and public names
    "flags",  # harmless flags with their values, and others by name only
    "options",  # the same for a request's fields
    "variables",  # known environment variables with public values
    "collect_env",
    "frames",  # file and function names from released source code
    "pixels",  # only with keep_images
    "private",  # never published, and cut out of any text that repeats it
    "dropped",  # never published, because another field has the part that may be
]
Change = Callable[[Any, str, Rule | None, Any], Any]


def _needs_no_rule(hint: Any) -> bool:
    origin, inner = get_origin(hint), get_args(hint)
    if origin is tuple and inner[-1] is ...:
        choices = get_args(inner[0]) if get_origin(inner[0]) is types.UnionType else inner[:1]
        return all(map(dataclasses.is_dataclass, choices))
    if origin in (tuple, Union, types.UnionType):
        return all(map(_needs_no_rule, inner))
    is_number = hint in (int, float, bool, types.NoneType)
    return is_number or origin is Literal or dataclasses.is_dataclass(hint)


@cache
def rules_of(owner: type) -> dict[str, Rule | None]:
    """Return the rule for each field of a dataclass, or None where the allow-list has none."""
    listed: dict[str, Rule] = {}
    for base in reversed(owner.__mro__):
        for rule, names in read_facts("reports.toml")["fields"].get(base.__name__, {}).items():
            listed |= dict.fromkeys(names, rule)
    hints = get_type_hints(owner)
    return {
        field.name: listed.get(field.name, "plain" if _needs_no_rule(hints[field.name]) else None)
        for field in dataclasses.fields(owner)
    }


def map_fields(value: Any, change: Change) -> Any:
    """Return a copy in which each field that is not plain is `change(owner, name, rule, value)`."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        owner: type = type(value)
        changed = {}
        for name, rule in rules_of(owner).items():
            inner = getattr(value, name)
            if rule not in (None, "private", "dropped"):
                inner = map_fields(inner, change)
            changed[name] = inner if rule == "plain" else change(value, name, rule, inner)
        return dataclasses.replace(value, **changed)
    if isinstance(value, dict):
        return {key: map_fields(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(
            item if type(item) is int else map_fields(item, change) for item in value
        )
    return value


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Change each string of one field, keys included. A dataclass inside has its own rules."""
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map_strings(item, change) for item in value)
    if value is None or isinstance(value, (int, float)) or dataclasses.is_dataclass(value):
        return value
    return change(value if isinstance(value, str) else str(value))


def left_out(owner: Any, name: str) -> Any:
    """Return the value that a field has when it is not published."""
    default = owner.__dataclass_fields__[name].default
    if default is not dataclasses.MISSING:
        return default
    value = getattr(owner, name)
    return type(value)() if isinstance(value, (bytes, tuple, dict)) else value and ""
