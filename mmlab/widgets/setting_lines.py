"""A sweep's settings and seeds as the text that its explorer shows and reads."""

import ast
import re
from contextlib import suppress
from typing import Any

from mmlab.core.errors import MmlabError, clip
from mmlab.generate.engines.settings import SAMPLING_NAMES, Settings, format_settings
from mmlab.generate.sweep_plan import expand_grid, split_axes


def write_line(name: str, settings: Settings, default_max_tokens: int) -> str:
    """Return a setting as a line such as `warm: temperature=0.7, top_p=0.9`."""
    values = settings.shown()
    if settings.max_tokens != default_max_tokens:
        values["max_tokens"] = settings.max_tokens
    # A grid's row is named by its values. With both on the line, editing the name would do nothing.
    in_name = _parse_keywords(name) or {}
    is_true = all(getattr(settings, key, None) == value for key, value in in_name.items())
    arguments = format_settings(values)
    if name == arguments or (in_name and is_true and values.keys() <= in_name.keys()):
        return name
    if in_name and is_true:
        return format_settings(in_name | values)
    return f"{name}: {arguments}"


def _parse_keywords(text: str) -> dict[str, Any] | None:
    """Return the values of keyword arguments that are all literals, or else None."""
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        call = ast.parse(f"f({text})", mode="eval").body
        if isinstance(call, ast.Call) and not call.args and all(key.arg for key in call.keywords):
            return {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    return None


def _require_true_name(name: str, values: dict[str, Any]) -> None:
    """Refuse a name such as "temperature=0" for a row that runs with another temperature."""
    for key, named in (_parse_keywords(name) or {}).items():
        if key in SAMPLING_NAMES and named != values.get(key, getattr(Settings(), key, named)):
            raise MmlabError(
                f"{clip(name)} is only the row's name, and the row would run with another {key}. "
                "Write a line with the values alone, or give it another name."
            )


def _read_line(line: str) -> dict[str, dict[str, Any]]:
    # Both a name and a value may contain colons, so try each colon as the separator.
    for start in (0, *(colon.end() for colon in re.finditer(":", line))):
        values = _parse_keywords(line[start:])
        if values is not None:
            axes, constants = split_axes(values)
            default_name = format_settings(constants) if axes else line
            name = line[:start].removesuffix(":").strip() or default_name
            _require_true_name(name, values)
            return expand_grid({name: constants}, axes)
    raise MmlabError(f"Cannot read {clip(line)}. Write a line as: warm: temperature=0.7, top_p=0.9")


def read_lines(text: str) -> dict[str, dict[str, Any]]:
    """Return the named settings that the lines describe."""
    settings: dict[str, dict[str, Any]] = {}
    for line in filter(None, map(str.strip, text.splitlines())):
        for name, values in _read_line(line).items():
            if name in settings:
                raise MmlabError(f"Two settings are named {clip(name)}. Rename one.")
            settings[name] = values
    if not settings:
        raise MmlabError("There are no settings. Write a line such as: greedy: temperature=0")
    return settings


def write_seeds(seeds: tuple[int, ...]) -> str:
    return str(len(seeds) if seeds == tuple(range(len(seeds))) else list(seeds))


def read_seeds(text: str) -> int | list[int]:
    if not re.fullmatch(r"\s*\[?\s*(-?[0-9]{1,19}\b[\s,]*)+\]?\s*", text):
        raise MmlabError(f"seeds is a count such as 4, or a list such as [7, 9], not {clip(text)}.")
    numbers = list(map(int, re.findall(r"-?\d+", text)))
    return numbers if len(numbers) > 1 or "[" in text else numbers[0]
