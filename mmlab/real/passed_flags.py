"""Decides which of a user's flags a real run gets. None may run code or reach the network."""

import re
from typing import Any

from mmlab.core.facts import read_facts
from mmlab.core.flags import all_specs, has_flag, read_value
from mmlab.simulate.command.flags import PLUGINS
from mmlab.simulate.command.quantization import checkpoint_method, has_own_config
from mmlab.simulate.server import Server

_PLAIN_WORD = re.compile(r"(?:[\w+][\w+-]*)?", re.ASCII)


def _table() -> Any:
    return read_facts("real_flags.toml")


def _is_plain(value: Any, key: str = "") -> bool:
    """Return whether a value holds only numbers and words that cannot name code or a place."""
    if isinstance(value, dict):
        return all(
            _is_plain(name) and _is_plain(inner, f"{key} {name}") for name, inner in value.items()
        )
    if isinstance(value, (list, tuple)):
        return all(_is_plain(read_value(item), key) for item in value)
    if not isinstance(value, str):
        return value is None or isinstance(value, (int, float))
    names_a_place = re.search(_table()["except_keys"], key) and value != "ngram"
    return bool(_PLAIN_WORD.fullmatch(value)) and not names_a_place


def is_safe(name: str, given: Any) -> bool:
    """Return whether a flag or a variable with this value can be given to a real release."""
    table, spec, value = _table(), all_specs().get(name), read_value(given)
    if name in table["any_text"]:
        words = value if isinstance(value, (list, tuple)) else [value]
        return not any(str(word).startswith("-") for word in words)  # it would be read as a flag
    is_excepted = str(value).lower() in table["except_words"] and name not in PLUGINS
    if name in table["never"] or is_excepted or not _is_plain(value):
        return False
    if name in table["words"]:
        return True
    if spec is None or isinstance(value, dict):
        return False
    return spec.values == "none" or bool(spec.choices) or "whole" in spec.forms


def _can_be_judged(name: str, server: Server) -> bool:
    """Return whether the real run would treat a flag as the user's own server does."""
    deployment, model = server.deployment, server.model
    if name == "quantization":  # a stand-in config lacks the checkpoint's quantization_config
        return has_own_config(model) or checkpoint_method(model) == ""
    if PLUGINS.get(name) in deployment.other_flags:  # which is withheld, and adds names
        return False
    # The LLM class has keywords that the same release's command line lacks.
    return not deployment.offline or has_flag(name, deployment.vllm)


def passed_flags(server: Server) -> dict[str, Any]:
    """Return those of the deployment's other flags that a real run gets."""
    return {
        name: value
        for name, value in server.deployment.other_flags.items()
        if is_safe(name, value) and _can_be_judged(name, server)
    }
