"""Reads vLLM's flags, from a command's words or a config's keys, into a Launch."""

import difflib
import json
import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mmlab.core.case import Flag, Launcher
from mmlab.core.deployment import COUNTS, VARIABLES, Deployment
from mmlab.core.errors import MmlabError, clip
from mmlab.core.finding import Finding
from mmlab.core.flags import all_specs, arguments, long_flag, read_value, resolve
from mmlab.core.messages import say
from mmlab.core.secrets import HIDDEN, is_secret_name
from mmlab.read.text import parse_value
from mmlab.read.unknown import UNKNOWN, as_template, is_unknown, shown, unknowns_in

_OBJECTS = ("mm_processor_kwargs", "limit_mm_per_prompt", "hf_overrides", "media_io_kwargs")
_MODELLED = (*COUNTS, *_OBJECTS, "dtype", "chat_template_content_format")
_MOST_WORDS = 1_000
_ADAPTER_NAME = r"""^([^={]+)=|["']name["']: *["']([^"']+)"""
# These may have a value that the paste does not hold, and the verdict still stands.
_MAY_BE_UNKNOWN = (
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
    unreadable: dict[str, str] = field(default_factory=dict)  # by flag: why its value is left out
    unread: tuple[str, ...] = ()
    assumed: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    keys: tuple[str, ...] = field(default=(), repr=False)  # the API keys that the server accepts
    published_ports: dict[int, int] | None = None
    has_unknown_ports: bool = False  # something that the paste does not show maps its ports
    is_config: bool = False  # it is only the text of a file for --config

    @property
    def config_file(self) -> str | None:
        """The name after --config, until that file's flags are added."""
        flags = self.deployment.other_flags
        return str(flags["config"]) if "config" in flags else None

    def adding(self, **items: Sequence[Any]) -> "Launch":
        """Return a copy with more items in `unread`, `assumed` or `findings`."""
        longer: Any = {name: (*getattr(self, name), *more) for name, more in items.items()}
        return replace(self, **longer)

    def with_settings(self, **settings: Any) -> "Launch":
        return replace(self, deployment=replace(self.deployment, **settings))

    def with_config(self, config: "Launch") -> "Launch":
        """Return this launch, with a config's flags for those that it does not set itself."""
        return replace(
            self,
            deployment=self.deployment.with_defaults_from(config.deployment).without("config"),
            flags=config.flags + self.flags,
            unknown=config.unknown | self.unknown,
            unreadable=config.unreadable | self.unreadable,
            keys=self.keys or config.keys,
        )

    def strict(self) -> Deployment:
        """Return the deployment, or refuse it if a flag that the calculation needs is unclear."""
        if self.unreadable:
            raise MmlabError(next(iter(self.unreadable.values())))
        for name, variable in self.unknown.items():
            if name in _MODELLED:
                flag = long_flag(name)
                raise MmlabError(f"{flag} is {variable}. Replace the variable with its value.")
        for name in self.deployment.other_flags.keys() - all_specs().keys():
            if self.flags and (near := difflib.get_close_matches(name, _MODELLED, 1, 0.85)):
                raise MmlabError(f"vLLM has no {long_flag(name)}. Write {long_flag(near[0])}.")
        return self.deployment


def is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", word))


def flag_name(spelling: str) -> tuple[str, bool]:
    """Return vLLM's own name for a flag, and whether this spelling turns it off."""
    key = spelling.partition(".")[0].replace("_", "-")
    if re.fullmatch(r"-O\d?", spelling):
        return "optimization_level", False
    if known := resolve(key if key.startswith("-") else f"--{key}"):
        return known
    name = key.lstrip("-").replace("-", "_")
    return name.removeprefix("no_"), name.startswith("no_")


def _take_values(spelling: str, words: deque[str]) -> list[str]:
    """Remove a flag's values from the words that follow it, and return them."""
    spec = all_specs().get(flag_name(spelling)[0])
    takes = "one" if spec is None or "." in spelling else spec.values
    if re.fullmatch(r"-O\d", spelling) or spelling.startswith("--no-"):
        takes = "none"
    values: list[str] = []
    while words and not is_flag(words[0]) and (takes == "many" or not values):
        if takes == "none" and words[0].lower() not in ("true", "false"):
            break
        values.append(words.popleft())
    return values


def split_flags(words: Sequence[str]) -> tuple[list[Flag], list[str]]:
    """Return the flags with their values, and the words that belong to no flag."""
    if len(words) > _MOST_WORDS:
        raise MmlabError(say("paste.command-too-long", most=_MOST_WORDS))
    flags, bare, rest = [], [], deque(words)
    while rest:
        word = rest.popleft()
        if not is_flag(word):
            bare.append(word)
            continue
        spelling, equals, attached = word.partition("=")
        values = [attached] if equals else _take_values(spelling, rest)
        flags.append(Flag(spelling, tuple(values)))
        lacks_key = not values and flag_name(spelling)[0] == "api_key"
        if lacks_key and rest and flag_name(rest[0].partition("=")[0])[0] not in all_specs():
            rest.popleft()  # a key with a leading dash, which vLLM's parser takes for a flag
            bare.append(f"-{HIDDEN}")
    return flags, bare


def _as_dict(value: Any) -> dict[str, Any]:
    value = read_value(value)
    return value if isinstance(value, dict) else {}


def settings_of(flags: Sequence[Flag]) -> dict[str, Any]:
    """Return the flags' values by name. A later flag wins, and dotted keys build an object."""
    settings: dict[str, Any] = {}
    for flag in flags:
        name, is_off = flag_name(flag.spelling)
        path, values = flag.spelling.split(".")[1:9], flag.values
        if path:
            inner = settings[name] = _as_dict(settings.get(name))
            for step in path[:-1]:
                inner[step] = _as_dict(inner.get(step))
                inner = inner[step]
            inner[path[-1]] = read_value(values[0]) if values else True
        elif name == "optimization_level":
            level = values[0] if values else flag.spelling[2:]
            settings[name if len(level) == 1 else "compilation_config"] = level
        elif len(values) > 1:
            settings[name] = list(values)
        elif is_off:
            settings[name] = False
        else:
            settings[name] = values[0] if values else True
    return settings


def _converted(name: str, value: Any) -> Any:
    """Return a flag's value in the type that a Deployment keeps."""
    spec, read, flag = all_specs().get(name), read_value(value), long_flag(name)
    if name in COUNTS:
        if read is not None and type(read) is not int:
            raise MmlabError(say("paste.needs-number", flag=flag, value=clip(value)))
        return read
    if name == "hf_overrides" and value == "None":  # vLLM keeps the word, and then refuses it
        return value
    if name in _OBJECTS:
        return parse_value(read, flag) if isinstance(read, str) else read
    if name == "dtype":
        dtype = str(value or "auto").lower().removeprefix("torch.")
        _ = Deployment("", dtype=dtype).asked_dtype  # it raises for a wrong one
        return dtype
    if isinstance(read, bool):
        return read
    if spec and spec.values == "none" and value is not None:
        if read not in (0, 1):
            raise MmlabError(say("paste.needs-switch", flag=flag, value=clip(value)))
        return read == 1
    return str(value) if name == "performance_mode" else value


def _printed_words(name: str, value: Any, flags: Sequence[Flag] = ()) -> list[str]:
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


def _variable_settings(variables: Mapping[str, str]) -> dict[str, Any]:
    """Return a Deployment's settings for these variables. A secret is passed on by its name."""
    settings: dict[str, Any] = {}
    others = dict(variables)
    for name, variable in VARIABLES.items():
        text = variables.get(variable, "").lower()
        if variable.endswith("_BYTES") and re.fullmatch(r"[0-9]{1,18}", text):
            settings[name] = int(others.pop(variable))
        elif text in ("0", "1", "true"):
            settings[name] = others.pop(variable) != "0"
    settings["environment"] = {
        name: f"${name}" if is_secret_name(name) and not is_unknown(value) else as_template(value)
        for name, value in others.items()
    }
    return settings


def _as_shown(flag: Flag) -> Flag:
    is_secret = is_secret_name(flag_name(flag.spelling)[0])
    return replace(flag, values=tuple(HIDDEN if is_secret else value for value in flag.values))


def keyword_flags(settings: Mapping[Any, Any]) -> list[Flag]:
    """Return a config's keys or a call's keywords as flags, spelled as they were given."""
    return [Flag(str(key), (str(value),)) for key, value in settings.items() if key != "model"]


def _read_settings(model: str, settings: Mapping[str, Any], flags: Sequence[Flag]) -> Launch:
    """Return a launch with the settings that can be read, and the names of the others."""
    read, unknown, unreadable, printed = {}, {}, {}, {}
    for name, value in settings.items():
        if is_secret_name(name) and not is_unknown(value):
            read[name] = value
        elif names := unknowns_in(value):
            printed[name] = _printed_words(name, value, flags)
            if not is_secret_name(name) and not re.match(_MAY_BE_UNKNOWN, name):
                unknown[name] = names[0]
        else:
            try:
                converted = _converted(name, value)
                if not Deployment.from_flags("", {name: converted}).flags():  # it is the default
                    printed[name] = _printed_words(name, converted)
                read[name] = converted
            except MmlabError as error:
                unreadable[name] = error.args[0]
    if read.get("hf_token") is True:  # alone, it means the token that `hf auth login` stored
        printed["hf_token"] = ["--hf-token"]
    deployment = Deployment.from_flags(model, read)
    deployment = replace(deployment, typed_flags=deployment.typed_flags | printed)
    return Launch(deployment, unknown=unknown, unreadable=unreadable)


def launch_of(
    given: Mapping[Any, Any],
    launcher: Launcher = "other",
    flags: Sequence[Flag] = (),
    variables: Mapping[str, str] | None = None,
) -> Launch:
    """Return the launch with these settings. A value that is unknown or unreadable is named."""
    if len(given) > _MOST_WORDS:
        raise MmlabError(say("paste.too-many-settings", most=_MOST_WORDS))
    settings, variables = {}, variables or {}
    for key, value in given.items():
        name, is_off = flag_name(f"-{key}" if key in ("tp", "pp", "dp") else str(key))
        settings[name] = not value if is_off else value
    model = settings.pop("model", None) or settings.pop("model_tag", "")
    if not isinstance(model, str):
        raise MmlabError(say("paste.model-needs-value"))
    if UNKNOWN.sub("?", model).rstrip("/").endswith("?"):  # $MODELS/gemma-3-4b-it still names one
        model = ""
    fitted = {}
    if str(settings.get("max_model_len")).lower() in ("-1", "auto"):
        del settings["max_model_len"]
        fitted["max_model_len"] = "auto"  # vLLM fits it to the KV cache
    keys = settings.get("api_key") or variables.get("VLLM_API_KEY")
    launch = _read_settings(shown(model), settings, flags)
    other_flags = launch.deployment.other_flags | fitted
    return replace(
        launch.with_settings(other_flags=other_flags, **_variable_settings(variables)),
        launcher=launcher,
        flags=tuple(map(_as_shown, flags)),
        environment={n: shown(value) for n, value in variables.items() if not is_secret_name(n)},
        keys=tuple(_as_list(keys)),
    )


def _as_list(value: Any) -> list[str]:
    return [str(item) for item in (value if isinstance(value, list) else [value]) if item]


def served_names(deployment: Deployment) -> tuple[str, ...]:
    """Return the names by which a request may call the model, or none if one is not known."""
    flags = deployment.other_flags
    names = _as_list(flags.get("served_model_name") or deployment.model)
    adapters = [
        re.search(_ADAPTER_NAME, adapter) for adapter in _as_list(flags.get("lora_modules"))
    ]
    has_unknown_names = (
        deployment.typed_flags.keys() & {"served_model_name", "lora_modules", "config", ""}
        or "config" in flags
        or (flags.get("enable_lora") and not adapters)  # they may be loaded while it runs
    )
    if has_unknown_names or not names or "$" in names[0]:
        return ()
    return (*names, *(name[1] or name[2] for name in adapters if name))
