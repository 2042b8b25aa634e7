"""Looks a flag or a variable up in facts/flag_effects.toml: modelled, harmless or not listed."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from mmlab.core.facts import read_facts
from mmlab.core.flags import read_value


class Listing(NamedTuple):
    is_harmless: bool  # else mmlab's calculation reads it
    values: list[Any] | dict[str, float] | None = None  # choices or a range; None for any value


@cache
def listings() -> dict[str, Listing]:
    """Return each listed name, which may be a key such as "flag.key" or a prefix such as "A_*"."""
    table = read_facts("flag_effects.toml")
    return {
        name: Listing(group is not table["modelled"], values)
        for group in (table["modelled"], *table["harmless"])
        for name, values in (dict.fromkeys(group.get("any", ())) | group.get("only", {})).items()
    }


@cache
def _prefixes() -> tuple[str, ...]:
    return tuple(name.removesuffix("*") for name in listings() if name.endswith("*"))


def _is_among(value: Any, values: list[Any] | dict[str, float]) -> bool:
    if isinstance(value, (list, tuple)):
        return all(_is_among(read_value(item), values) for item in value)
    if isinstance(values, list):
        return str(value).lower() in (str(choice).lower() for choice in values)
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
    return is_number and values["min"] <= value <= values.get("max", value)


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any, Listing | None]]:
    """Yield a setting, or each key of its JSON, with its value and the listing that covers it."""
    listing = listings().get(name)
    if name.startswith(_prefixes()):
        listing = Listing(is_harmless=True)
    if listing and (listing.values is None or _is_among(value, listing.values)):
        yield name, value, listing
    elif isinstance(value, dict) and any(listed.startswith(f"{name}.") for listed in listings()):
        for key, inner in value.items():
            yield from _parts(f"{name}.{key}", inner)
    elif value not in (None, "", [], {}):
        yield name, value, None


def unlisted(name: str, value: Any) -> dict[str, Any]:
    """Return the parts of a setting that are neither modelled nor harmless, with their values."""
    return {part: inner for part, inner, listing in _parts(name, read_value(value)) if not listing}


def cannot_matter(name: str, value: Any) -> bool:
    """Return whether a flag or a variable with this value is unable to change the verdict."""
    return all(listing and listing.is_harmless for *_, listing in _parts(name, read_value(value)))
