"""The range of a flag or of a request's field, written with pydantic's keys: ge, gt, le and lt."""

import operator
from collections.abc import Mapping
from typing import Any

from mmlab.core.messages import Text, join, say

_KINDS = {
    "ge": (operator.ge, "command.at-least"),
    "gt": (operator.gt, "command.above"),
    "le": (operator.le, "command.at-most"),
    "lt": (operator.lt, "command.below"),
}


def is_within(number: float, bounds: Mapping[str, Any]) -> bool:
    return all(holds(number, bounds[kind]) for kind, (holds, _) in _KINDS.items() if kind in bounds)


def range_in_words(bounds: Mapping[str, Any]) -> Text:
    """Return words such as "above 0 and at most 1"."""
    limits = [say(key, bound=bounds[kind]) for kind, (_, key) in _KINDS.items() if kind in bounds]
    return join(limits, " and ")
