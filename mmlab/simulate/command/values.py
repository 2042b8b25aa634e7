"""Checks one flag's name and value against a release: its choices, range and JSON keys."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mmlab.core.facts import read_facts
from mmlab.core.flags import Spec, parsers_for, read_value
from mmlab.core.messages import Text, join, say
from mmlab.core.release_facts import fact, has_check, names_in, releases_with
from mmlab.core.releases import RELEASES, Release
from mmlab.simulate.command.refusal import listed, nearest, short, spelled

_COMPARISONS = {"ge": operator.ge, "gt": operator.gt, "le": operator.le, "lt": operator.lt}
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
_SAME_NAMES = {
    "mm_encoder_attn_backend": "attention_backend",
    "attention_config.backend": "attention_backend",
}
_MOST_CHOICES = 40


class BadValue(NamedTuple):
    why: Text
    meant: Any = None  # a value that the release takes, where one is close
    other_release: str | None = None  # one that takes the value as it is


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _bounds(path: str, release: Release) -> dict[str, float]:
    always = read_facts("flag_rules.toml")["bounds"].get(path)
    return dict(always or fact("bounds", path, release) or {})


def _in_words(bounds: dict[str, float]) -> Text:
    limits = {
        "ge": say("command.at-least", bound=bounds.get("ge")),
        "gt": say("command.above", bound=bounds.get("gt")),
        "le": say("command.at-most", bound=bounds.get("le")),
        "lt": say("command.below", bound=bounds.get("lt")),
    }
    first, *second = (limit for name, limit in limits.items() if name in bounds)
    return say("command.both", first=first, second=second[0]) if second else first


def _out_of_range(path: str, value: Any, release: Release) -> BadValue | None:
    bounds = _bounds(path, release)
    if not bounds or isinstance(value, (dict, list)):
        return None
    if _is_number(value) and all(_COMPARISONS[kind](value, bounds[kind]) for kind in bounds):
        return None
    why = say(
        "command.out-of-range", flag=spelled(path), value=short(value), range=_in_words(bounds)
    )
    is_percentage = (
        _is_number(value) and 1 in (bounds.get("le"), bounds.get("lt")) and 10 <= value <= 100
    )
    return BadValue(why, value / 100 if is_percentage else None)


def _meant_choice(value: Any, choices: tuple[str, ...]) -> Any:
    if _is_number(value):
        larger = [int(choice) for choice in choices if choice.isdigit() and int(choice) > value]
        return min(larger, default=None)
    return nearest(str(value), choices)


def _not_a_choice(path: str, value: Any, spec: Spec | None, release: Release) -> BadValue | None:
    table = f"names {_SAME_NAMES.get(path, path)}"
    by_parser = spec.choices if spec and spec.values == "one" else ()
    choices = by_parser or names_in(table, release)
    text = str(value)
    spellings = {text, text.lower(), text.upper()} if path in _ANY_CASE else {text}
    if not choices or spellings & set(choices) or (path == "dtype" and text.lower() in choices):
        return None
    if not by_parser and (
        text.lower() in ("auto", "slow") or "." in text or ("." in path and text.isdigit())
    ):
        return None  # an alias that vLLM resolves first, a class to import, or an enum's number
    shown = sorted(
        set(choices) - {"None"}, key=lambda choice: (choice.isdigit() and int(choice), choice)
    )
    values = {"release": release.name, "flag": spelled(path), "value": short(text)}
    why = say("command.not-a-choice", **values)
    if having := releases_with(table, text):
        why = join((why, releases_in_words([other.name for other in having], release)))
        other = having[0] if having[0].version > release.version else having[-1]
        return BadValue(why, other_release=other.name)
    if len(shown) <= _MOST_CHOICES:
        why = join((why, say("command.choices", choices=listed(shown))))
    return BadValue(why, _meant_choice(value, choices))


def releases_in_words(having: Sequence[str], release: Release) -> Text:
    """Return a sentence on the releases that have something which `release` lacks."""
    names = [other.name for other in RELEASES]
    if names.index(having[0]) > names.index(release.name):
        return say("command.added-in", release=having[0])
    return say("command.last-in", release=having[-1])


def _wrong_type(name: str, value: Any, spec: Spec, release: Release) -> BadValue | None:
    values = {"release": release.name, "flag": spelled(name), "value": short(value)}
    is_broken_json = str(value).startswith("{") and name.endswith("_config")
    if (name in _OBJECTS or is_broken_json) and not isinstance(value, dict):
        is_python_literal = is_broken_json and "python" in spec.forms
        why = say("command.wrong-form", expected=say("command.json"), **values)
        return None if is_python_literal else BadValue(why)
    if spec.values != "one" or "whole" not in spec.forms or "json" in spec.forms:
        return None
    if value == "auto" and "auto" in spec.forms:
        return None
    if "fraction" in spec.forms and not _is_number(value):
        return BadValue(say("command.wrong-form", expected=say("command.number"), **values))
    if "fraction" not in spec.forms and not (_is_number(value) and value % 1 == 0):
        return BadValue(say("command.wrong-form", expected=say("command.whole-number"), **values))
    return None


def _bad_keys(name: str, settings: dict[Any, Any], release: Release) -> Iterator[BadValue]:
    keys = names_in(f"keys {name}", release)
    for key, value in settings.items():
        path = f"{name}.{key}"
        values = {"release": release.name, "flag": spelled(path), "value": short(value)}
        if keys and "*" not in keys and key not in keys:
            meant = nearest(str(key), keys)
            renamed = {meant if old == key else old: inner for old, inner in settings.items()}
            why = say("command.no-such-key", release=release.name, flag=spelled(name), key=key)
            yield BadValue(why, renamed if meant else None)
        elif name == "media_io_kwargs" and not isinstance(value, dict):
            yield BadValue(say("command.wrong-form", expected=say("command.json"), **values))
        elif name == "limit_mm_per_prompt":
            has_options = isinstance(value, dict) and has_check("limit options", release)
            count = value.get("count", 0) if has_options else value
            if type(count) is not int or count < 0:
                expected = say("command.whole-number")
                yield BadValue(say("command.wrong-form", expected=expected, **values))
        elif bad := _not_a_choice(path, value, None, release) or _out_of_range(
            path, value, release
        ):
            yield bad._replace(meant=bad.meant and settings | {key: bad.meant})


def bad_value(name: str, given: Any, release: Release, is_read: bool = True) -> BadValue | None:
    """Return why a release refuses a flag's value, or None.

    Without `is_read`, vLLM's parser sees the value and nothing after it does.
    """
    value = read_value(given)
    specs = [parser.specs[name] for parser in parsers_for(release.name) if name in parser.specs]
    if value is None or not specs or (value == "auto" and "auto" in specs[0].forms):
        return None
    if bad := _wrong_type(name, value, specs[0], release):
        return bad
    if not is_read and not specs[0].choices:
        return None
    if isinstance(value, dict):
        return next(_bad_keys(name, value, release), None)
    refusals = [_not_a_choice(name, value, spec, release) for spec in specs]
    return refusals[0] if all(refusals) else _out_of_range(name, value, release)
