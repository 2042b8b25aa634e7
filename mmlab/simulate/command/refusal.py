"""Builds the findings of a start that fails or was not checked, and the changes that fix it."""

import difflib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from mmlab.core.deployment import Deployment
from mmlab.core.facts import read_facts
from mmlab.core.finding import Change, Finding, finding, not_checked
from mmlab.core.flags import long_flag
from mmlab.core.messages import Text, join, say

_LONGEST_QUOTE = 80


def refusal(
    code: str, why: Text, *changes: Change, is_certain: bool = True, **details: Any
) -> Finding:
    """Return the error that vLLM does not start, or a warning where that rests on an assumption."""
    if changes:
        details = {"fix": say("command.fix", step=changes[0].text), "changes": changes} | details
    if is_certain:
        return finding(code, say("command.does-not-start", why=why), outcome="error", **details)
    details.pop("error", None)
    return finding(code, say("command.may-not-start", why=why), "warning", **details)


def unchecked_effect(what: Text) -> Finding:
    """Return the not-checked finding for a setting that the user can try without."""
    return not_checked(what, fix=say("command.try-without"))


def unchecked_start(what: Text) -> Finding:
    """Return the not-checked finding for a question that the server's log would answer."""
    return not_checked(what, fix=say("command.try-it"))


def serve_with(deployment: Deployment, **flags: Any) -> Change:
    return Change(say("command.serve-with", flags=deployment.spell(flags)), flags)


def leave_out(name: str) -> Change:
    return Change(say("command.leave-out", flag=long_flag(name)), {name: None})


def use_release(release: str) -> Change:
    flags = {"vllm": release, "transformers": None}
    return Change(say("command.use-release", release=release), flags)


def spelled(path: str) -> str:
    """Return a flag, or a key of its JSON, as it is typed: --speculative-config.method."""
    name, dot, keys = path.partition(".")
    return f"{long_flag(name)}{dot}{keys}"


def short(value: Any) -> str:
    """Return a user's value, cut to a length that a sentence can quote."""
    text = str(value)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}…"


def listed(names: Sequence[Any]) -> Text:
    return join(names, ", ")


@lru_cache  # a search for a fix asks again at every start
def nearest(typed: str, choices: tuple[str, ...]) -> str | None:
    """Return the choice that was probably meant, whatever its case."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    typed = typed.lower().removeprefix("torch.")[:_LONGEST_QUOTE]
    meant = read_facts("flag_rules.toml")["meant"].get(typed)
    if meant not in by_lower_case:
        meant = next(iter(difflib.get_close_matches(typed, by_lower_case, 1, 0.8)), None)
    return by_lower_case.get(meant or "")
