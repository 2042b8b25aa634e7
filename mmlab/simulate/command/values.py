"""Checks one flag's name and value against a release: its choices, range and JSON keys."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mmlab.core.facts import read_facts
from mmlab.core.flags import Spec, parsers_for, read_value
from mmlab.core.messages import Text, join, say
from mmlab.core.release_facts import fact, has_check, names_in, releases_with
from mmlab.core.releases import RELEASES, Release
from mmlab.simulate.bounds import is_within, range_in_words
from mmlab.simulate.command.refusal import listed, nearest, short, spelled

_OBJECTS = (
    *("limit_mm_per_prompt", "mm_processor_kwargs", "media_io_kwargs", "hf_overrides"),
    *("rope_scaling", "speculative_config", "override_generation_config"),
    "default_chat_template_kwargs",
)
# vLLM changes the case of these flags' values before it looks them up.
_ANY_CASE = (
    *("quantization", "load_format", "tokenizer_mode", "model_impl", "attention_backend"),
    *("mm_encoder_attn_backend", "attention_config.backend", "compilation_config.cudagraph_mode"),
)
_EXACT_NAMES = ("quantization", "tool_call_parser", "reasoning_parser")  # these have no "auto"
_SAME_NAMES = {
    "mm_encoder_attn_backend": "attention_backend",
    "attention_config.backend": "attention_backend",
}
_MOST_CHOICES = 40


class BadValue(NamedTuple):
    why: Text
    meant: Any = None  # a value that the release takes, where one is close
    other_release: str | None = None  # one that takes the value as it is
    is_certain: bool = True


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def wrong_form(flag: str, value: Any, expected: Text, release: str) -> Text:
    """Say that a flag or a variable takes another kind of value."""
    values = {"release": release, "flag": flag, "value": short(value)}
    return say("command.wrong-form", expected=expected, **values)


def _out_of_range(path: str, value: Any, release: Release) -> BadValue | None:
    bounds = read_facts("flag_rules.toml")["bounds"].get(path) or fact("bounds", path, release)
    if not bounds or isinstance(value, (dict, list)):
        return None
    if _is_number(value) and is_within(value, bounds):
        return None
    allowed = range_in_words(bounds)
    why = say("command.out-of-range", flag=spelled(path), value=short(value), range=allowed)
    is_fraction = 1 in (bounds.get("le"), bounds.get("lt"))
    is_percentage = is_fraction and _is_number(value) and 10 <= value <= 100
    return BadValue(why, value / 100 if is_percentage else None)


def _meant_choice(value: Any, choices: tuple[str, ...]) -> Any:
    if _is_number(value):
        larger = [int(choice) for choice in choices if choice.isdigit() and int(choice) > value]
        return min(larger, default=None)
    return nearest(str(value), choices)


def _numbers_in_order(choice: str) -> tuple[int, str]:
    return int(choice) if choice.isdigit() else 0, choice


def _not_a_choice(path: str, value: Any, spec: Spec | None, release: Release) -> BadValue | None:
    table = f"names {_SAME_NAMES.get(path, path)}"
    by_parser = spec.choices if spec and spec.values == "one" else ()
    choices = by_parser or (() if path == "model_impl" else names_in(table, release))
    text = str(value)
    spellings = {text, text.lower(), text.upper()} if path in _ANY_CASE else {text}
    if not choices or spellings & set(choices) or (path == "dtype" and text.lower() in choices):
        return None
    is_enum_number = path == "compilation_config.cudagraph_mode" and text.isdigit()
    is_alias = path not in _EXACT_NAMES and (text.lower() in ("auto", "slow") or "." in text)
    if not by_parser and (is_alias or is_enum_number):
        return None  # vLLM first resolves an alias, a class to import or an enum's number
    values = {"release": release.name, "flag": spelled(path), "value": short(text)}
    why = say("command.not-a-choice", **values)
    if having := releases_with(table, text):
        why = join((why, releases_in_words([other.name for other in having], release)))
        other = having[0] if having[0].version > release.version else having[-1]
        return BadValue(why, other_release=other.name)
    shown = sorted(set(choices) - {"None"}, key=_numbers_in_order)
    if len(shown) <= _MOST_CHOICES:
        why = join((why, say("command.choices", choices=listed(shown))))
    return BadValue(why, _meant_choice(value, choices))


def releases_in_words(having: Sequence[str], release: Release) -> Text:
    """Return a sentence on the releases that have something which `release` lacks."""
    names = [other.name for other in RELEASES]
    if names.index(having[0]) > names.index(release.name):
        return say("command.added-in", release=having[0])
    return say("command.last-in", release=having[-1])


def _expected_type(name: str, value: Any, spec: Spec) -> Text | None:
    """Return the kind of value that a flag takes, if this value is of another kind."""
    if isinstance(value, str) and value.startswith("{") and name.endswith("_config"):
        return None if "python" in spec.forms else say("command.json")
    if name in _OBJECTS and not isinstance(value, dict):
        return say("command.json")
    if spec.values != "one" or "whole" not in spec.forms or "json" in spec.forms:
        return None
    if "fraction" in spec.forms:
        return None if _is_number(value) else say("command.number")
    return None if _is_number(value) and value % 1 == 0 else say("command.whole-number")


def _bad_key(name: str, key: Any, settings: dict[Any, Any], release: Release) -> BadValue | None:
    """Return why a release refuses one key of a flag's JSON, or that key's value."""
    keys, path, value = names_in(f"keys {name}", release), f"{name}.{key}", settings[key]
    if keys and "*" not in keys and key not in keys:
        meant = nearest(str(key), keys)
        renamed = {meant if old == key else old: inner for old, inner in settings.items()}
        why = say("command.no-such-key", release=release.name, flag=spelled(name), key=key)
        return BadValue(why, renamed if meant else None)
    if name == "media_io_kwargs" and not isinstance(value, dict):
        return BadValue(wrong_form(spelled(path), value, say("command.json"), release.name))
    if name == "limit_mm_per_prompt":
        has_options = isinstance(value, dict) and has_check("limit options", release)
        count = value.get("count", 0) if has_options else value
        if type(count) is int and count >= 0:
            return None
        why = wrong_form(spelled(path), value, say("command.count"), release.name)
        # A release without the options starts with a negative count, and then takes no such item.
        return BadValue(
            why, is_certain=type(count) is not int or has_check("limit options", release)
        )
    bad = _not_a_choice(path, value, None, release) or _out_of_range(path, value, release)
    return bad._replace(meant=settings | {key: bad.meant}) if bad and bad.meant else bad


def bad_value(name: str, given: Any, release: Release, is_read: bool = True) -> BadValue | None:
    """Return why a release refuses a flag's value, or None.

    Without `is_read`, vLLM's parser sees the value and nothing after it does.
    """
    value = read_value(given)
    specs = [parser.specs[name] for parser in parsers_for(release.name) if name in parser.specs]
    if given == "None" and specs and specs[0].choices:
        value = given  # argparse compares the word itself
    if value is None or not specs or (value == "auto" and "auto" in specs[0].forms):
        return None
    if expected := _expected_type(name, value, specs[0]):
        return BadValue(wrong_form(spelled(name), value, expected, release.name))
    if not is_read and not specs[0].choices:
        return None
    if isinstance(value, dict):
        return next(filter(None, (_bad_key(name, key, value, release) for key in value)), None)
    refusals = [_not_a_choice(name, value, spec, release) for spec in specs]
    return refusals[0] if all(refusals) else _out_of_range(name, value, release)
