"""vLLM's flags, from words or from a config's keys, as a Deployment."""

import difflib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mmlab.core.case import Flag, Launcher
from mmlab.core.deployment import COUNTS, VARIABLES, Deployment
from mmlab.core.errors import MmlabError, clip
from mmlab.core.flags import all_specs, arguments, long_flag, resolve
from mmlab.core.secrets import HIDDEN, is_secret_name
from mmlab.read.text import parse_value
from mmlab.read.unknown import UNKNOWN, as_template, shown, unknowns_in

_OBJECTS = ("mm_processor_kwargs", "limit_mm_per_prompt", "hf_overrides", "media_io_kwargs")
_MODELLED = (*COUNTS, *_OBJECTS, "dtype", "chat_template_content_format")
_MOST_WORDS = 1_000
_SCALES = {"": 1, "k": 1000, "K": 1024, "m": 10**6, "M": 2**20, "g": 10**9, "G": 2**30}
_COUNT = re.compile(r"(\d[\d_]{0,11})()|(\d{1,12}(?:\.\d{1,6})?)([kKmMgG])")
# Whatever their values are, no check turns on them.
_NO_MATTER = re.compile(
    r"host|port|uds|ssl_|root_path|download_dir|seed|served_model_name|uvicorn|.*log_|master_"
    r"|node_rank|allowed_(?:origins|headers|methods)|revision|data_parallel_(?:address|rpc_port)"
)


@dataclass(frozen=True)
class Launch:
    """One way in which a paste starts vLLM."""

    deployment: Deployment
    launcher: Launcher = "other"
    flags: tuple[Flag, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    unknown: dict[str, str] = field(default_factory=dict)  # by flag: what its value is called
    problems: dict[str, str] = field(default_factory=dict)  # by flag: why its value is left out
    unread: tuple[str, ...] = ()
    assumed: tuple[str, ...] = ()

    def strict(self) -> Deployment:
        """For work that cannot say "not checked"."""
        for problem in self.problems.values():
            raise MmlabError(problem)
        for name in self.unknown.keys() & set(_MODELLED):
            raise MmlabError(
                f"{long_flag(name)} is {self.unknown[name]}. Replace the variable with its value."
            )
        for name in self.deployment.other_flags.keys() - all_specs().keys():
            if self.flags and (near := difflib.get_close_matches(name, _MODELLED, 1, 0.85)):
                raise MmlabError(f"vLLM has no {long_flag(name)}. Write {long_flag(near[0])}.")
        return self.deployment


def is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", word))


def flag_name(spelling: str) -> tuple[str, bool]:
    """vLLM's own name, with underscores, and whether this spelling turns it off."""
    key = spelling.partition(".")[0].replace("_", "-")
    if re.fullmatch(r"-O\d?", spelling):
        return "optimization_level", False
    if known := resolve(key if key.startswith("-") else f"--{key}"):
        return known
    name = key.lstrip("-").replace("-", "_")
    return name.removeprefix("no_"), name.startswith("no_")


def split_flags(words: Sequence[str]) -> tuple[list[Flag], list[str]]:
    """The flags with their values, and the words that belong to none."""
    if len(words) > _MOST_WORDS:
        raise MmlabError(f"The command has over {_MOST_WORDS:,} words. Paste the command alone.")
    flags, bare, rest = [], [], list(reversed(words))
    while rest:
        word = rest.pop()
        if not is_flag(word):
            bare.append(word)
            continue
        spelling, equals, attached = word.partition("=")
        spec = all_specs().get(flag_name(spelling)[0])
        takes = "one" if spec is None or "." in spelling else spec.values
        if re.fullmatch(r"-O\d", word) or spelling.startswith("--no-"):
            takes = "none"
        values = [attached] if equals else []
        while rest and not equals and not is_flag(rest[-1]) and (takes == "many" or not values):
            if takes == "none" and rest[-1].lower() not in ("true", "false"):
                break
            values.append(rest.pop())
        flags.append(Flag(spelling, tuple(values)))
        is_key_next = spec and spec.name == "api_key" and not values and rest
        if is_key_next and flag_name(rest[-1].partition("=")[0])[0] not in all_specs():
            rest.pop()  # a key with a leading dash, which vLLM's parser does not take as the value
            bare.append(f"-{HIDDEN}")
    return flags, bare


def _count(text: str) -> int | None:
    """8k is 8000 and 8K is 8192, as in vLLM."""
    found = _COUNT.fullmatch(text)
    if not found:
        return None
    return round(float((found[1] or found[3]).replace("_", "")) * _SCALES[found[4] or ""])


def _scalar(text: str) -> Any:
    try:
        return _count(text) or parse_value(text, "the value")
    except MmlabError:
        return text


def _object(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"\w+=\d+(?:, ?\w+=\d+)*", value):  # image=4, as early releases wrote it
        return {key: _scalar(count) for key, count in re.findall(r"(\w+)=(\d+)", value)}
    return parse_value(value, long_flag(name))


def _as_dict(value: Any) -> dict[str, Any]:
    value = _scalar(value) if isinstance(value, str) else value
    return value if isinstance(value, dict) else {}


def settings_of(flags: Sequence[Flag]) -> dict[str, Any]:
    """By name. A later flag wins, and dotted keys build an object."""
    settings: dict[str, Any] = {}
    for flag in flags:
        name, is_off = flag_name(flag.spelling)
        path, values = flag.spelling.split(".")[1:9], flag.values
        if path:
            inner = settings[name] = _as_dict(settings.get(name))
            for step in path[:-1]:
                inner[step] = _as_dict(inner.get(step))
                inner = inner[step]
            inner[path[-1]] = _scalar(values[0]) if values else True
        elif name == "optimization_level":
            level = values[0] if values else flag.spelling[2:]
            settings[name if len(level) == 1 else "compilation_config"] = level
        elif len(values) > 1:
            settings[name] = list(values)
        else:
            settings[name] = values[0] if values and not is_off else not is_off
    return settings


def _typed(name: str, value: Any) -> Any:
    spec, text = all_specs().get(name), str(value)
    if name in COUNTS:
        if text != "None" and _count(text) is None:
            raise MmlabError(f"{long_flag(name)} needs a number, not {clip(value)}.")
        return _count(text)
    if name in _OBJECTS:
        return _object(name, value)
    if name == "dtype":
        dtype = str(value or "auto").lower().removeprefix("torch.")
        return Deployment("", dtype=dtype).asked_dtype and dtype  # it raises for a wrong one
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if spec and spec.values == "none" and value is not None:
        if text not in ("0", "1"):
            raise MmlabError(f"{long_flag(name)} is on or off, not {clip(value)}.")
        return text == "1"
    if name == "performance_mode":
        return text
    return value


def _variable(text: str, is_number: bool) -> int | bool | None:
    if is_number:
        return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None
    return {"0": False, "1": True, "true": True}.get(text.lower())


def _hidden(flag: Flag) -> Flag:
    if is_secret_name(flag_name(flag.spelling)[0]):
        return replace(flag, values=(HIDDEN,) * len(flag.values))
    return flag


def typed_words(name: str, value: Any, flags: Sequence[Flag] = ()) -> list[str]:
    """Return a flag's words as they were typed or, for a config's key, as a command has them."""
    typed = [
        word
        for flag in flags
        if flag.spelling.startswith("-") and flag_name(flag.spelling)[0] == name
        for word in (flag.spelling, *flag.values)
    ]
    if isinstance(value, dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return [as_template(word) for word in typed or arguments({name: value}, None)]


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for a printed command, where each secret is passed on by its name."""
    return {
        name: f"${name}"
        if is_secret_name(name) and not UNKNOWN.fullmatch(value)
        else as_template(value)
        for name, value in variables.items()
    }


def keyword_flags(settings: Mapping[Any, Any]) -> list[Flag]:
    """A config's keys or a call's keywords, to be shown as they were given."""
    return [Flag(str(key), (str(value),)) for key, value in settings.items() if key != "model"]


def launch_of(
    given: Mapping[Any, Any],
    launcher: Launcher = "other",
    flags: Sequence[Flag] = (),
    variables: Mapping[str, str] | None = None,
) -> Launch:
    """A value that cannot be read, or is not in the paste, is left out and named."""
    if len(given) > _MOST_WORDS:
        raise MmlabError(f"The deployment has over {_MOST_WORDS:,} settings. Give vLLM's alone.")
    settings = {}
    for key, value in given.items():
        name, is_off = flag_name(f"-{key}" if key in ("tp", "pp", "dp") else str(key))
        settings[name] = not value if is_off else value
    model = settings.pop("model", None) or settings.pop("model_tag", "")
    if not isinstance(model, str):
        raise MmlabError("--model needs a value: the model's hub id or folder.")
    read, other, unknown, problems, printed = {}, {}, {}, {}, {}
    for name, value in settings.items():
        if name == "max_model_len" and str(value).lower() in ("-1", "auto"):
            other[name] = "auto"  # vLLM fits it to the KV cache
        elif is_secret_name(name) and not UNKNOWN.fullmatch(str(value)):
            read[name] = value
        elif names := unknowns_in(value):
            printed[name] = typed_words(name, value, flags)
            if not is_secret_name(name) and not _NO_MATTER.match(name):
                unknown[name] = names[0]
        else:
            try:
                typed = _typed(name, value)
                Deployment.from_flags("", {name: typed})
                read[name] = typed
            except MmlabError as error:
                problems[name] = str(error)
    variables = variables or {}
    environment = {
        name: shown(value) for name, value in variables.items() if not is_secret_name(name)
    }
    switches: dict[str, Any] = {
        name: _variable(environment.get(variable, ""), is_number=variable.endswith("_BYTES"))
        for name, variable in VARIABLES.items()
    }
    if UNKNOWN.sub("?", model).rstrip("/").endswith("?"):  # $MODELS/gemma-3-4b-it still names one
        model = ""
    deployment = Deployment.from_flags(shown(model), read)
    changed = deployment.flags()
    for name, value in read.items():
        if name not in changed and not is_secret_name(name):  # it was given its default
            printed[name] = typed_words(name, value)
    if read.get("hf_token") is True:  # alone, it means the token that `hf auth login` stored
        printed["hf_token"] = ["--hf-token"]
    modelled = [VARIABLES[name] for name, value in switches.items() if value is not None]
    deployment = replace(
        deployment,
        other_flags=deployment.other_flags | other,
        typed_flags=deployment.typed_flags | printed,
        environment=_environment({n: v for n, v in variables.items() if n not in modelled}),
        **switches,
    )
    typed_flags = tuple(map(_hidden, flags))
    return Launch(deployment, launcher, typed_flags, environment, unknown, problems)
