"""Looks up what scripts/record_names.py recorded from each release's source.

The tables in facts/release_facts.json, and what a name has in each:

    names FLAG      True for each value that the flag takes after the parser, such as a tool parser
    keys FLAG       True for each key of the flag's JSON, and for "*" if other keys are ignored
    bounds          a flag's bounds, as pydantic's ge, gt, le and lt
    variables       "int", "float", "text", a list of choices, or "refused"
    quantization    a method's least compute capability and its dtypes
    architectures   a list with "lora", "pipeline" or "refused"
    requires        the versions of a package that the wheel requires
    errors          True for each message in facts/flag_rules.toml that the release has

The file has each name once, with the releases in which its value changes.
"""

from functools import cache, lru_cache
from typing import Any

from mmlab.core.facts import read_facts
from mmlab.core.releases import RELEASES, Release

_ORDER = {release.name: position for position, release in enumerate(RELEASES)}


def _table(table: str) -> dict[str, dict[str, Any]]:
    tables: dict[str, dict[str, dict[str, Any]]] = read_facts("release_facts.json")
    return tables.get(table, {})


def fact(table: str, name: str, release: Release) -> Any:
    """Return what a name has in a release, or None if the release lacks it."""
    value = None
    for first, changed in _table(table).get(name, {}).items():
        if _ORDER[first] <= _ORDER[release.name]:
            value = changed
    return value


@cache
def names_in(table: str, release: Release) -> tuple[str, ...]:
    """Return the names that a release has in a table."""
    return tuple(name for name in _table(table) if fact(table, name, release) is not None)


@lru_cache
def releases_with(table: str, name: str) -> tuple[Release, ...]:
    """Return the releases that have a name, oldest first."""
    return tuple(release for release in RELEASES if fact(table, name, release) is not None)


def has_check(name: str, release: Release) -> bool:
    """Return whether a release has one of the checks that flag_rules.toml cites by name."""
    error = next(rule for rule in read_facts("flag_rules.toml")["cited"] if rule["name"] == name)
    return bool(fact("errors", error["error"], release))
