"""Checks the flags as they were typed against the release's own parser."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from mmlab.core.case import Flag, Launcher
from mmlab.core.flags import Parser, Spec, all_specs, long_flag, parsers
from mmlab.core.messages import Text, say
from mmlab.core.secrets import HIDDEN
from mmlab.read.flags import flag_name
from mmlab.simulate.command.refusal import listed, nearest
from mmlab.simulate.command.values import wrong_form

# The forms of value that the recording tried on each flag.
_FORMS = {
    "whole": r"\+?\d[\d_]*",
    "negative": r"-\d+",
    "fraction": r"-?(?:\d*\.\d+|\d+\.|[\d.]+[eE]-?\d+)",
    "suffix": r"\d+(?:\.\d+)?[kmgt]|\d+[KMGT]",
    "auto": "auto",
    "AUTO": "(?i:auto)",
    "None": "None|",
    "pairs": r"\w+=\d+(?:, ?\w+=\d+)*",
}
_READABLE_FORMS = ("json", "python", "pairs", "suffix")  # mmlab reads them whatever the release


class Mistake(NamedTuple):
    """A flag that the parser refuses."""

    flag: Flag
    why: Text
    meant: Flag | None = None  # the same in a form that can be read
    is_unknown: bool = False  # the parser has no flag of this name


def has_value(flag: Flag) -> bool:
    """Return False where the paste holds a variable or a secret in place of the flag's value."""
    return not any(re.search(r"\$|^\{[^:]*\}$", text) or HIDDEN in text for text in flag.values)


def _form(text: str) -> str:
    if text.lstrip().startswith(("{", "[")):
        try:
            json.loads(text)
        except (ValueError, RecursionError):
            return "python"
        return "json"
    return next((form for form, pattern in _FORMS.items() if re.fullmatch(pattern, text)), "word")


def _expected(spec: Spec) -> Text:
    if "json" in spec.forms or "whole" not in spec.forms:
        return say("command.pairs") if "pairs" in spec.forms else say("command.json")
    return say("command.number") if "fraction" in spec.forms else say("command.whole-number")


def _count_mistake(flag: Flag, spec: Spec) -> Mistake | None:
    name = long_flag(spec.name)
    if not flag.values and spec.values in ("one", "many"):
        return Mistake(flag, say("command.needs-value", flag=name))
    if flag.values and spec.values == "none":
        return Mistake(flag, say("command.takes-no-value", flag=name), flag)
    if len(flag.values) > 1 and spec.values != "many":
        meant = replace(flag, values=flag.values[:1])
        return Mistake(flag, say("command.takes-one-value", flag=name), meant)
    return None


def _form_mistake(flag: Flag, spec: Spec, release: str) -> Mistake | None:
    text, form = flag.values[0], _form(flag.values[0])
    takes_objects = "json" in spec.forms or "pairs" in spec.forms
    # The samples say little of a flag whose own class reads its value, but for broken JSON.
    if spec.name.endswith(("_config", "_overrides")) and not takes_objects:
        takes_other_forms = form != "python"
    else:
        takes_other_forms = not spec.forms
    if form in spec.forms or takes_other_forms:
        return None
    why = wrong_form(long_flag(spec.name), text, _expected(spec), release)
    digits = re.sub(r"[,_]|\.0$", "", text)
    if digits.isdigit() and "whole" in spec.forms and not takes_objects:
        return Mistake(flag, why, replace(flag, values=(digits,)))
    return Mistake(flag, why, flag if form in _READABLE_FORMS else None)


def _unknown_flag(flag: Flag, spelling: str, parser: Parser) -> Mistake:
    name, _ = flag_name(spelling)
    why = say("command.no-such-flag", release=parser.release, flag=spelling)
    # Another release's spelling, such as --disable-chunked-prefill, or the long form of -O.
    if name in parser.specs or name == "optimization_level":
        return Mistake(flag, why, flag)
    near = None if name in all_specs() else nearest(spelling, tuple(parser.spellings))
    keys = "".join(flag.spelling.partition(".")[1:])
    meant = replace(flag, spelling=near + keys) if near else None
    return Mistake(flag, why, meant, is_unknown=True)


def _unknown_keyword(flag: Flag, parser: Parser) -> Mistake | None:
    if flag.spelling in parser.keywords:
        return None
    why = say("command.no-such-keyword", release=parser.release, keyword=flag.spelling)
    if any(flag.spelling in other.keywords for other in parsers()) or flag.spelling in all_specs():
        return Mistake(flag, why, is_unknown=flag.spelling not in parser.specs)
    near = nearest(flag.spelling, tuple(sorted(parser.keywords)))
    return Mistake(flag, why, replace(flag, spelling=near) if near else None, is_unknown=True)


def _mistake(flag: Flag, launcher: Launcher, parser: Parser) -> Mistake | None:
    key, dot, _ = flag.spelling.partition(".")
    spelling, release = key.replace("_", "-"), parser.release
    variable = key.lstrip("-").replace("-", "_")
    if launcher != "other" and variable.startswith("VLLM_"):
        return Mistake(flag, say("command.variable-as-flag", variable=variable))
    if not spelling.startswith("-"):
        return _unknown_keyword(flag, parser) if launcher == "LLM" else None
    if launcher == "other" or spelling.startswith("-O"):
        return None
    flags = parser.completions(spelling)
    if len(flags) > 1:
        return Mistake(flag, say("command.ambiguous", flag=spelling, flags=listed(flags[:4])))
    if not flags:
        return _unknown_flag(flag, spelling, parser)
    if flags == ["--model"] and launcher == "vllm serve" and not parser.takes_model_flag:
        return Mistake(flag, say("command.model-flag", release=release), flag)
    if dot:
        why = say("command.dotted", release=release)
        return None if parser.takes_dotted_keys else Mistake(flag, why, flag)
    spec = parser.spellings[flags[0]]
    if mistake := _count_mistake(flag, spec):
        return mistake
    return _form_mistake(flag, spec, release) if flag.values and has_value(flag) else None


def mistakes(
    flags: Sequence[Flag], launcher: Launcher, asked: Sequence[Parser]
) -> Iterator[Mistake]:
    """Yield the flags that all of the parsers refuse, with the newest one's reason."""
    for flag in flags:
        answers = (_mistake(flag, launcher, parser) for parser in reversed(asked))
        if (mistake := next(answers)) and all(answers):
            yield mistake
