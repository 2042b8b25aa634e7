"""vLLM's flags: what each release's parser takes, and how values are read and written.

scripts/record_flags.py records the parsers.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from mmlab.core.errors import MmlabError
from mmlab.core.facts import FOLDER, read_facts
from mmlab.core.releases import vllm_version

TABLE = FOLDER / "flags.json"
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
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_SCALES |= {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_NUMBER = re.compile(
    r"([-+]?(?:\d[\d_]{0,20}(?:\.\d{0,20})?|\.\d{1,20})(?:[eE]-?\d\d?)?)([kmgtKMGT]?)", re.ASCII
)
_PAIRS = re.compile(r"\w+=\d{1,9}(?:, ?\w+=\d{1,9})*", re.ASCII)
_WORDS = {"true": True, "false": False, "none": None}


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
        """Return the flags that a spelling may stand for. argparse takes a unique prefix."""
        if spelling in self.spellings:
            return [spelling]
        return [flag for flag in self.spellings if flag.startswith(spelling) and len(spelling) > 2]


@cache
def parsers() -> tuple[Parser, ...]:
    """Return the parsers, oldest first. The file holds what changed from one to the next."""
    recorded, specs, keywords = [], dict[str, Spec](), frozenset[str]()
    for row in read_facts(TABLE.name)["releases"]:
        specs = {name: spec for name, spec in specs.items() if name not in row["gone"]}
        for name, entry in row["flags"].items():
            lists: Any = {key: tuple(words) for key, words in entry.items() if key != "values"}
            specs[name] = Spec(name, entry.get("values", "one"), **lists)
        keywords ^= frozenset(row["keywords_added_or_gone"])
        recorded.append(Parser(row["release"], specs, keywords, row["dotted"], row["model_flag"]))
    return tuple(recorded)


@lru_cache
def parsers_for(vllm: str | None) -> tuple[Parser, ...]:
    """Return a release's parser or, if it was not recorded, those on either side of it.

    Outside the recorded releases that is the nearest one. Without a version it is the newest.
    """
    try:
        version = vllm_version(vllm)
    except MmlabError:  # find_release reports it, and a command can be printed without
        return parsers()[-1:]
    before = [parser for parser in parsers() if vllm_version(parser.release) <= version]
    if before and vllm_version(before[-1].release) == version:
        return (before[-1],)
    after = parsers()[len(before) :]
    return (*before[-1:], *after[:1])


@cache
def all_specs() -> dict[str, Spec]:
    """Return every flag of any release, as the last release to have it defines it."""
    return {name: spec for parser in parsers() for name, spec in parser.specs.items()}


def has_flag(name: str, vllm: str | None) -> bool:
    """Return whether a release has a flag or, if it was not recorded, may have it."""
    return any(name in parser.specs for parser in parsers_for(vllm))


@lru_cache(maxsize=1024)
def resolve(spelling: str) -> tuple[str, bool] | None:
    """Return the flag that a spelling such as -tp means, and whether it turns that flag off."""
    if (name := spelling.removeprefix("--").replace("-", "_")) in all_specs():
        return name, False
    exact = [parser for parser in parsers() if spelling in parser.spellings]
    for parser in reversed(exact or parsers()):
        if len(flags := parser.completions(spelling)) == 1:
            spec = parser.spellings[flags[0]]
            return spec.name, flags[0] in spec.off
    return None


def read_value(value: Any) -> Any:
    """Return a flag's value as vLLM reads it. A text that is none of these stays as it is.

    >>> [read_value(text) for text in ("8k", "8K", "0.9", "True", "image=4", '{"a": [1]}', "auto")]
    [8000, 8192, 0.9, True, {'image': 4}, {'a': [1]}, 'auto']
    """
    if not isinstance(value, str):
        return value
    text = value.strip()
    if number := _NUMBER.fullmatch(text):
        digits, suffix = number[1].replace("_", ""), number[2]
        if digits.lstrip("+-").isdigit():
            return int(digits) * _SCALES[suffix]
        return round(float(digits) * _SCALES[suffix]) if suffix else float(digits)
    if _PAIRS.fullmatch(text):
        return {key: int(count) for key, count in re.findall(r"(\w+)=(\d+)", text)}
    if text.startswith(("{", "[")):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return value
    return _WORDS.get(text.lower(), value)


def _switch(flag: str, is_on: bool, spec: Spec | None) -> list[str]:
    """Return the words that turn a flag on or off."""
    if spec is None:
        return [flag if is_on else f"--no-{flag[2:]}"]
    if spec.values == "one" or (spec.values == "optional" and not is_on):
        return [flag, str(is_on)]
    return [flag] if is_on else list(spec.off[:1])  # a switch without an off form is off already


def _word(value: Any, spec: Spec | None) -> str:
    """Return a value in a form that the flag takes."""
    if isinstance(value, dict) and spec and "pairs" in spec.forms and "json" not in spec.forms:
        return ",".join(f"{key}={count}" for key, count in value.items())
    if value == "auto" and spec and spec.forms and "auto" not in spec.forms:
        return "-1"
    if isinstance(value, float) and value.is_integer() and spec and "fraction" not in spec.forms:
        return str(int(value))
    is_json = isinstance(value, (dict, list))
    return json.dumps(value, ensure_ascii=False, default=str) if is_json else str(value)


def arguments(flags: Mapping[str, Any], vllm: str | None) -> list[str]:
    """Return flags as the words of a command line that this release's parser accepts."""
    parser = parsers_for(vllm)[0]
    words = []
    for name, value in flags.items():
        flag, spec = long_flag(name), parser.specs.get(name)
        if name == "optimization_level":  # the one spelling that every release takes
            words.append(f"-O{value}")
        elif isinstance(value, bool):
            words += _switch(flag, value, spec)
        elif isinstance(value, (list, tuple)) and (spec is None or spec.values == "many"):
            words += [flag, *(_word(item, None) for item in value)] if value else []
        elif value is not None:
            word = _word(value, spec)
            words += [f"{flag}={word}"] if re.match(r"-\D", word) else [flag, word]
    return words


class Listing(NamedTuple):
    is_harmless: bool  # else mmlab's calculation reads it
    values: list[Any] | dict[str, float] | None = None  # choices or a range; None for any value


@cache
def listings() -> dict[str, Listing]:
    """Return each listed name, which may be a key such as "flag.key" or a prefix such as "A_*"."""
    table = read_facts("flag_effects.toml")
    listed: dict[str, Listing] = {}
    for group in (table["modelled"], *table["harmless"]):
        is_harmless = group is not table["modelled"]
        listed |= {name: Listing(is_harmless) for name in group.get("any", ())}
        for name, values in group.get("only", {}).items():
            listed[name] = Listing(is_harmless, values)
    return listed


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
    elif "." in name or value not in (None, "", [], {}):  # a key's null is not its default
        yield name, value, None


def _is_doubtful_none(name: str, value: Any) -> bool:
    """Return whether a flag was given the word None, which only some flags take for no value."""
    spec = all_specs().get(name)
    if spec is None or value != "None" or name == "quantization":
        return False
    return spec.values != "one" or "None" not in spec.forms or "whole" not in spec.forms


def unlisted(name: str, value: Any) -> dict[str, Any]:
    """Return the parts of a setting that are neither modelled nor harmless, with their values."""
    if _is_doubtful_none(name, value):
        return {name: value}
    return {part: inner for part, inner, listing in _parts(name, read_value(value)) if not listing}


def cannot_matter(name: str, value: Any) -> bool:
    """Return whether a flag or a variable with this value is unable to change the verdict."""
    return all(listing and listing.is_harmless for *_, listing in _parts(name, read_value(value)))
