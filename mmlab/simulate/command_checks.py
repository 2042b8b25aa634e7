"""A command's flags, against what the release's own parser takes."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mmlab.core import known_errors as known
from mmlab.core.case import Case, Flag, Understood
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError, clip
from mmlab.core.finding import Finding, finding, not_checked
from mmlab.core.flags import Parser, Spec, all_specs, long_flag, parsers, parsers_for
from mmlab.core.messages import say
from mmlab.core.releases import parse_version
from mmlab.core.secrets import HIDDEN
from mmlab.models.registry import find_model
from mmlab.read.flags import flag_name, launch_of, settings_of
from mmlab.simulate.server import Server, releases_for

_FORMS = {
    "whole": r"\+?\d[\d_]*",
    "negative": r"-\d+",
    "fraction": r"-?(?:\d*\.\d+|\d+\.|[\d.]+[eE]-?\d+)",
    "suffix": r"\d+(?:\.\d+)?[kKmMgGtT]",
    "auto": "auto",
    "AUTO": "(?i:auto)",
    "None": "None|",
    "pairs": r"\w+=\d+(?:, ?\w+=\d+)*",
}
_SYNONYMS = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "--tp": "--tensor-parallel-size",
    "--tp-size": "--tensor-parallel-size",
    "--context-length": "--max-model-len",
}


class Refusal(NamedTuple):
    why: str  # follows the release's name
    meant: Flag | None  # the same in a form that can be read; None leaves it out
    is_certain: bool = True  # a plugin or a fork may add flags and choices
    is_name: bool = False  # the name is at fault, not the value


def _form(text: str) -> str:
    if text.lstrip().startswith(("{", "[")):
        try:
            json.loads(text)
        except (ValueError, RecursionError):
            return "python"
        return "json"
    return next((form for form, pattern in _FORMS.items() if re.fullmatch(pattern, text)), "word")


def _nearest(typed: str, choices: Sequence[str], cutoff: float = 0.8) -> str | None:
    if _SYNONYMS.get(typed) in choices:
        return _SYNONYMS[typed]
    return next(iter(difflib.get_close_matches(typed[:80], choices, 1, cutoff)), None)


def _takes(spec: Spec) -> str:
    if "json" in spec.forms or "pairs" in spec.forms:
        return "JSON" if "json" in spec.forms else "key=value pairs"
    return "a number" if "fraction" in spec.forms else "a whole number"


def _value_refusal(flag: Flag, spec: Spec) -> Refusal | None:
    name, value = long_flag(spec.name), flag.values[0] if flag.values else None
    if value is None:
        needs_one = spec.values == "one"
        return Refusal(f"needs a value after {name}.", None) if needs_one else None
    if spec.values == "none":
        return Refusal(f"takes no value after {name}.", flag)
    if spec.values != "many" and len(flag.values) > 1:
        return Refusal(f"takes one value after {name}.", replace(flag, values=(value,)))
    if re.search(r"\$|^\{[^:]*\}$", value) or HIDDEN in value:  # its real value is not here
        return None
    if spec.choices and value not in spec.choices and value.lower() not in spec.choices:
        near = _nearest(value.lower().removeprefix("torch."), spec.choices)
        why = f"takes no {clip(value)} for {name}, only {', '.join(spec.choices[:12])}"
        why += " and others." if len(spec.choices) > 12 else "."
        is_certain = bool(near) or spec.name in ("dtype", "chat_template_content_format")
        return Refusal(why, replace(flag, values=(near,)) if near else None, is_certain)
    form = _form(value)
    knows_objects = "json" in spec.forms or "pairs" in spec.forms
    is_config = spec.name.endswith("_config")  # these have parsers of their own
    if (
        not spec.forms
        or form in spec.forms
        or (is_config and not (knows_objects and form == "python"))
    ):
        return None
    why = f"takes {_takes(spec)} for {name}, not {clip(value)}."
    is_readable = form in ("json", "python", "pairs", "suffix")
    digits = re.sub(r"[,_]|\.0$", "", value)
    if digits.isdigit() and "whole" in spec.forms and not knows_objects:
        return Refusal(why, replace(flag, values=(digits,)))
    return Refusal(why, flag if is_readable else None)


def _span(name: str) -> str:
    having = [each.release for each in parsers() if name in each.specs]
    if having[-1] == parsers()[-1].release:
        return f"which came in {having[0]}"
    return f"which {having[-1]} was the last to have"


def _name_refusal(flag: Flag, spelling: str, parser: Parser) -> Refusal:
    name, _ = flag_name(spelling)
    if name in parser.specs:  # another release's spelling, such as --disable-chunked-prefill
        return Refusal(f"has no {spelling}.", flag, is_name=True)
    if name in all_specs():
        return Refusal(f"has no {spelling}, {_span(name)}.", None, is_name=True)
    near = _nearest(spelling, list(parser.spellings))
    meant = near and replace(flag, spelling=near + "".join(flag.spelling.partition(".")[1:]))
    return Refusal(f"has no {spelling}.", meant or None, bool(near), is_name=True)


def _keyword_refusal(flag: Flag, parser: Parser) -> Refusal | None:
    if flag.spelling in parser.keywords:
        return None
    why = f"has no keyword {flag.spelling} in LLM(...)."
    if any(flag.spelling in each.keywords for each in parsers()):
        return Refusal(why, None, is_name=True)
    near = _nearest(flag.spelling, sorted(parser.keywords))
    return Refusal(why, replace(flag, spelling=near) if near else None, bool(near), is_name=True)


def refusal_of(flag: Flag, launcher: str, parser: Parser) -> Refusal | None:
    key, dot, _ = flag.spelling.partition(".")
    spelling = key.replace("_", "-")
    if not spelling.startswith("-"):
        return _keyword_refusal(flag, parser) if launcher == "LLM" else None
    if launcher == "other" or re.match(r"-O", spelling):
        return None
    found = parser.completions(spelling)
    if len(found) > 1:
        why = f"cannot tell whether {spelling} means {' or '.join(found[:4])}."
        return Refusal(why, None, is_name=True)
    if not found:
        return _name_refusal(flag, spelling, parser)
    if found == ["--model"] and launcher == "vllm serve" and not parser.takes_model_flag:
        return Refusal("takes the model right after `vllm serve`, not as --model.", flag)
    if dot:
        return None if parser.takes_dotted_keys else Refusal("takes no dotted keys.", flag)
    return _value_refusal(flag, parser.spellings[found[0]])


def refusals(reading: Understood, vllm: str | None) -> Iterator[tuple[Flag, Refusal]]:
    """Between two recorded releases, only what both refuse. Outside them, or with no release
    given, only what all refuse is certain."""
    sides = parsers_for(vllm) if vllm and re.match(r"v?0\.([89]|[12]\d|3[0-5])\b", vllm) else ()
    for flag in reading.flags:
        asked = (refusal_of(flag, reading.launcher, each) for each in sides or parsers()[::-1])
        if (first := next(asked)) is None:
            continue
        if all(asked):
            is_old = bool(vllm) and not sides  # its flags were never recorded
            yield flag, first._replace(is_certain=first.is_certain and not is_old)
        elif not sides and not (vllm and re.search(r"\d\.\d", vllm)):
            yield flag, first._replace(is_certain=False)


def mended(deployment: Deployment, flag: Flag, meant: Flag | None) -> Deployment:
    """As if the flag had been typed as it was meant, or not at all."""
    name, _ = flag_name(flag.spelling)
    if meant == flag:
        return deployment
    deployment = deployment.without(name)
    try:
        return launch_of(settings_of([meant] if meant else [])).deployment.over(deployment)
    except MmlabError:  # a mistyped --model without its value
        return deployment


# vLLM has had these exactly since their formulas hold. It had the other families earlier.
_SINCE_THEIR_FORMULA = ("llama4", "gemma4", "qwen3", "qwen35")


def too_old(deployment: Deployment) -> Finding | None:
    """For a case that could not be calculated. A development build may already have the model."""
    try:
        model, version = find_model(deployment.model), parse_version(deployment.vllm or "", "vllm")
    except MmlabError:
        return None
    if model.family.key not in _SINCE_THEIR_FORMULA or version.is_prerelease:
        return None
    first = releases_for(model)[0]
    if version >= first.version:
        return None
    message = f"vLLM {deployment.vllm} does not know {model.family.title}."
    fix = f"Upgrade to vLLM {first.name} or later."
    return finding("model-unsupported", message, fix=fix, outcome="error")


def who_knows(architecture: str) -> str:
    """A sentence on the surveyed releases whose registry has an architecture."""
    surveyed = known.releases()["surveyed"]
    having = known.releases()["architectures"].get(architecture)
    if not having:
        return f"Even vLLM {surveyed[-1]} has no multimodal {architecture}."
    if surveyed[-1] not in having:
        return f"vLLM {having[-1]} has it, and later releases have dropped it."
    return f"vLLM {having[0]} and later have it."


unsupported_model = too_old


def check_command(case: Case) -> Case:
    """Return the case as it was meant, with a finding for each flag that the parser refuses."""
    deployment, findings = case.deployment, []
    release = deployment.vllm or parsers()[-1].release
    for flag, refusal in refusals(case.reading, deployment.vllm):
        deployment = mended(deployment, flag, refusal.meant)
        message = say("command.refused", release=release, why=refusal.why)
        if refusal.is_certain:
            findings.append(finding("flag-refused", message, outcome="error"))
        else:
            findings.append(not_checked(message))
    return replace(case, deployment=deployment, input_findings=(*case.input_findings, *findings))


def check_deployment(server: Server) -> Iterable[Finding]:
    """Return what stops this server from starting, and the flags that were not checked."""
    specs = parsers_for(server.release.name)[0].specs
    for name in server.deployment.flags():
        if name in all_specs() and name not in specs:
            flag = long_flag(name)
            why = f"has no {flag}."
            message = say("command.refused", release=server.release.name, why=why)
            error = say("vllm.unknown-flag", flag=flag)
            yield finding("flag-refused", message, outcome="error", error=error)


def cannot_matter(name: str, value: Any) -> bool:
    """Return whether a flag is listed as unable to change the verdict."""
    return name in ("host", "port", "served_model_name", "seed")
