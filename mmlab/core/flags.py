"""What each release's own parser takes, as scripts/record_flags.py recorded it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from mmlab.core import facts

TABLE = facts.FOLDER / "flags.json"
# One sample for each form of value. The recording tries them all on every flag.
FORMS = {
    "whole": "7",
    "negative": "-1",
    "fraction": "0.5",
    "suffix": "8k",
    "auto": "auto",
    "AUTO": "AUTO",
    "None": "None",
    "json": '{"image": 1}',
    "python": "{'image': 1}",
    "pairs": "image=1",
    "word": "abc",
}


class Spec(NamedTuple):
    name: str  # max_model_len
    values: Literal["none", "one", "optional", "many"] = "one"
    aliases: tuple[str, ...] = ()  # -tp
    off: tuple[str, ...] = ()  # --no-enable-x, --disable-x
    choices: tuple[str, ...] = ()
    forms: tuple[str, ...] = ()  # none are listed where any text will do


def long_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True, eq=False)
class Parser:
    release: str
    specs: dict[str, Spec]
    keywords: frozenset[str]  # of LLM(...) and EngineArgs(...)
    takes_dotted_keys: bool  # --limit-mm-per-prompt.image 1
    takes_model_flag: bool  # vllm serve --model NAME

    @cached_property
    def spellings(self) -> dict[str, Spec]:
        return {
            spelling: spec
            for spec in self.specs.values()
            for spelling in (long_flag(spec.name), *spec.aliases, *spec.off)
        }

    def completions(self, spelling: str) -> list[str]:
        """argparse takes a flag whole, or a beginning that only one flag has."""
        if spelling in self.spellings:
            return [spelling]
        return [each for each in self.spellings if each.startswith(spelling) and len(spelling) > 2]


@cache
def parsers() -> tuple[Parser, ...]:
    """Oldest first. The file holds what changed from one release to the next."""
    found, specs, keywords = [], dict[str, Spec](), frozenset[str]()
    for row in json.loads(TABLE.read_text("utf-8"))["releases"]:
        specs = {name: spec for name, spec in specs.items() if name not in row["gone"]}
        for name, entry in row["flags"].items():
            lists: Any = {key: tuple(each) for key, each in entry.items() if key != "values"}
            specs[name] = Spec(name, entry.get("values", "one"), **lists)
        keywords ^= frozenset(row["keywords_added_or_gone"])
        found.append(Parser(row["release"], specs, keywords, row["dotted"], row["model_flag"]))
    return tuple(found)


def _numbers(version: str | None) -> tuple[int, ...]:
    found = re.search(r"(\d{1,6})\.(\d{1,6})(?:\.(\d{1,6}))?", version or "")
    return tuple(int(each or 0) for each in found.groups()) if found else ()


@cache
def parsers_for(version: str | None) -> tuple[Parser, ...]:
    """The release's own or, for one that was not recorded, those on either side of it.

    With no version that is the newest. Outside the recorded range there is none.
    """
    asked = _numbers(version)
    if not asked:
        return parsers()[-1:]
    before = [each for each in parsers() if _numbers(each.release) < asked]
    rest = parsers()[len(before) :]
    if rest and _numbers(rest[0].release) == asked and not re.search("dev|rc", version or ""):
        return rest[:1]
    return (before[-1], rest[0]) if before and rest else ()


@cache
def all_specs() -> dict[str, Spec]:
    """Every flag that any release has, as the last to have it takes it."""
    return {name: spec for parser in parsers() for name, spec in parser.specs.items()}


def flag_names() -> frozenset[str]:
    return frozenset(all_specs())


@lru_cache(maxsize=1024)
def resolve(spelling: str) -> tuple[str, bool] | None:
    """The name that a spelling such as -tp has in some release, and whether it turns it off."""
    if (name := spelling.removeprefix("--").replace("-", "_")) in all_specs():
        return name, False
    exact = [parser for parser in parsers() if spelling in parser.spellings]
    for parser in reversed(exact or parsers()):
        if len(found := parser.completions(spelling)) == 1:
            spec = parser.spellings[found[0]]
            return spec.name, found[0] in spec.off
    return None


def _switch(flag: str, is_on: bool, spec: Spec | None) -> list[str]:
    if spec is None:
        return [flag if is_on else f"--no-{flag[2:]}"]
    if spec.values == "one" or (spec.values == "optional" and not is_on):
        return [flag, str(is_on)]
    return [flag] if is_on else list(spec.off[:1])  # a switch without an off form is off already


def _word(value: Any, spec: Spec | None) -> str:
    if isinstance(value, dict) and spec and "pairs" in spec.forms and "json" not in spec.forms:
        return ",".join(f"{key}={count}" for key, count in value.items())
    if value == "auto" and spec and spec.forms and "auto" not in spec.forms:
        return "-1"
    return json.dumps(value, default=str) if isinstance(value, (dict, list)) else str(value)


def arguments(flags: Mapping[str, Any], vllm: str | None) -> list[str]:
    """Keyword flags as the words of a command line that this release's parser accepts."""
    is_older = bool(_numbers(vllm)) and _numbers(vllm) < _numbers(parsers()[1].release)
    parser = (parsers_for(vllm) or (parsers()[0 if is_older else -1],))[0]
    words = []
    for name, value in flags.items():
        flag, spec = long_flag(name), parser.specs.get(name)
        if name == "optimization_level":  # the one spelling that every release takes
            words.append(f"-O{value}")
        elif isinstance(value, bool):
            words += _switch(flag, value, spec)
        elif isinstance(value, (list, tuple)) and (spec is None or spec.values == "many"):
            words += [flag, *(_word(each, None) for each in value)] if value else []
        elif value is not None:
            word = _word(value, spec)
            words += [f"{flag}={word}"] if re.match(r"-\D", word) else [flag, word]
    return words
