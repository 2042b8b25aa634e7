"""What a name alone says of a model: the built-in one that it means, or a hint for advice."""

import re
from functools import lru_cache
from typing import NamedTuple

from mmlab.core.facts import read_facts


class Hint(NamedTuple):
    """An entry of facts/models/hints.toml, which explains the fields."""

    name_pattern: str
    marker: str
    setting: str = ""
    pad: str = ""


def hint_for(*names: str) -> Hint | None:
    """Return the hint for the first name that has one. A name may also be a traceback's files."""
    for name in names:
        for entry in read_facts("models/hints.toml")["hint"]:
            if re.search(entry["name_pattern"], name, re.IGNORECASE):
                return Hint(**entry)
    return None


LOCAL_MODEL = "local-model"  # the public name of a model that is like no known one
# Rewrites between names that mean the same sizes. They work on lower-case words with hyphens.
_SAME_SIZES = (
    (r"medgemma-(?:1-5-)?(?=\d+b(?!-text))", "gemma-3-"),
    (r"qwen-?3-[6-9](?=-)", "qwen3-5"),
    (r"smolvlm2", "smolvlm"),
    (r"small-3-2", "small-3-1"),
    (r"-(?:it|pt|instruct|thinking|base|video|2\d[01]\d|17b-\d+e)(?=-|$)", ""),
)


class NameMatch(NamedTuple):
    name: str  # a hub id in facts/shapes.json
    is_whole: bool  # the given name has no other words, so it is unlikely to be a variant


def _size_words(name: str) -> str:
    """Return the words of a name that identify a model's sizes."""
    words = re.sub(r"[\W_]+", "-", name.lower())
    for pattern, replacement in _SAME_SIZES:
        words = re.sub(pattern, replacement, words)
    return words.strip("-")


@lru_cache(maxsize=64)
def built_in_model_named(name: str) -> NameMatch | None:
    """Return the built-in model that a hub id or a path refers to."""
    built_in = read_facts("shapes.json")
    if name in built_in:
        return NameMatch(name, True)
    parts = [_size_words(part) for part in re.split(r"/|--", name) if part]
    for known in sorted(built_in, key=len, reverse=True):
        pattern = "-?".join(re.findall(r"[a-z]+|\d+", _size_words(known.split("/")[1])))
        for part in parts:
            if match := re.search(rf"(?<![a-z0-9]){pattern}(?![a-z0-9])", part):
                return NameMatch(known, match[0] == part)
    return None
