"""Reads what a log says about its server: versions, GPU, command, settings and memory."""

import contextlib
import re
from collections.abc import Container, Sequence
from functools import lru_cache
from typing import Any

from mmlab.core.deployment import MEMORY_FLAGS
from mmlab.core.errors import MmlabError
from mmlab.core.facts import read_facts
from mmlab.core.flags import all_specs
from mmlab.core.gpus import find_gpu
from mmlab.core.secrets import SECRET_FLAGS
from mmlab.read.text import parse_value

_NUMBER = r"(-?\d[\d,]{0,12}(?:\.\d{1,20})?)"
_HAS_STARTED = r"Application startup complete|Avg prompt throughput|init engine \("
NON_DEFAULT_ARGS = "non-default args:"
_VERSION = r"v?(\d+\.\d+\.(?:\d+|dev)[\w.+]*)"
_VERSIONS = {
    "vllm": r"(?im)(?:vllm(?: api)?(?: server)? version\W{0,40}|LLM engine \("
    r"|^ {0,8}vllm(?:==|[ \t]{1,60}:? ?)"
    r"|[▀█] +version |vllm_version\W{1,4}|^Name: vllm\nVersion: )" + _VERSION,
    "transformers": r"(?i)(?<![\w-])transformers`?(?:==|\s+version\W{0,40}|:? +)" + _VERSION,
}
_GPU = (
    r"GPU \d+ ?: ([^(]+)|Your (.{1,60}?) GPU has|Your device '([^']+)'|^\|?\s+\d+\s+(\S.{5,34})"
    r"|device_name=(\w+)"
)
_ENGINE = r"Initializing a V([01]) LLM engine|Falling back to V(0)"
_USE_V1 = r"(?m)^(?:export )?VLLM_USE_V1=([01])$"
_SETTING = (
    r"""\b(\w{1,60})'?[=:] ?"""
    r"""(\{[^{}]*(?:\{[^{}]*\}[^{}]*)*\}|\[(?:'[^']*'|[^]['])*+\]|'[^']*'|[\w./-]+)"""
)
_CONFIG_OBJECT = r"\w{1,60}Config\((?:[^()]|\([^()]{0,2000}\)){0,20000}+\)"
_FULL_LINES = ("LLM engine (", "args: Namespace(")
_COMMAND = r"(?:^|[$#+] )((?:\w+=\S+ ){0,20}(?:vllm serve|python\S* -m vllm\.))"
_ENVIRONMENT_START = r"Collecting environment information|^PyTorch version\s*:"
_ENVIRONMENT_END = r"```|</details>|###|Traceback \(most"


@lru_cache(maxsize=1)  # a search for a fix asks many times
def memory_figures(lines: tuple[str, ...]) -> dict[str, float]:
    """Return the figures of the fullest GPU by name, with "started" if the server did."""
    if not lines:  # spares compiling the patterns
        return {}
    text = " ".join(" ".join(lines).split())  # terminals and issue forms wrap lines
    figures = {"started": 1.0} if re.search(_HAS_STARTED, text) else {}
    for name, patterns in read_facts("log_wording.toml")["memory"].items():
        for pattern in patterns:
            numbers = re.findall(pattern.replace("N", _NUMBER), text)
            values = [float(number.replace(",", "")) for number in numbers]
            values = [value for value in values if value > 0 or name == "kv_cache_gib"]
            if values:
                figures.setdefault(name, max(values) if name == "weights_gib" else min(values))
    return figures


def versions_in(text: str) -> dict[str, str]:
    """Return the last versions and GPU that the text names, even in a warning or a file's name."""
    versions = {}
    for package, pattern in _VERSIONS.items():
        if named := re.findall(pattern, text):
            versions[package] = named[-1].rstrip(".")
    for line in dict.fromkeys(text.split("\n")):
        if card := re.search(_GPU, line):
            name = card[card.lastindex or 0].strip()
            if find_gpu(name):
                versions["gpu"] = re.split(r"\s{2,}", name)[0].replace("_", " ")
    return versions


def uses_v1(last_start: str, whole_log: str) -> bool | None:
    """Return whether the V1 engine started, or else whether the environment asks for it."""
    if engines := re.findall(_ENGINE, last_start):
        return bool(engines[-1][0] == "1")
    asked = re.search(_USE_V1, whole_log)
    return asked[1] == "1" if asked else None


def _settings(line: str, names: Container[str]) -> dict[str, Any]:
    """Return the settings of a line that have one of these names, and are not at their default."""
    wording = read_facts("log_wording.toml")
    texts: dict[str, str] = {}
    for name, text in re.findall(_SETTING, line):
        if name in names:
            texts.setdefault(name, text.strip("'"))
    settings = {}
    for name, text in texts.items():
        if text not in (*wording["unset"], wording["defaults"].get(name)):
            with contextlib.suppress(MmlabError):  # an object that holds more than plain values
                settings[name] = parse_value(text, name) if text.startswith(("{", "[")) else text
    return settings


def flags_in(lines: Sequence[str]) -> dict[str, Any]:
    """Return the server's flags by name. The line of what it was given wins over the others."""
    wording = read_facts("log_wording.toml")
    taken = {*wording["taken_from_full_lines"], *MEMORY_FLAGS, *SECRET_FLAGS}
    flags: dict[str, Any] = {}
    for sign in (*_FULL_LINES, NON_DEFAULT_ARGS):
        for line in lines:
            if sign not in line:
                continue
            settings = line.partition(sign)[2].replace("with config: ", "")
            if sign == NON_DEFAULT_ARGS:
                flags |= _settings(re.sub(_CONFIG_OBJECT, "None", settings), {*all_specs(), *taken})
            else:
                flags |= _settings(settings, taken)
    flags.pop("config", None)  # its flags are listed too
    if "model_tag" in flags:  # `vllm serve NAME` leaves "model" at its default
        flags["model"] = flags.pop("model_tag")
    text = "\n".join(lines)
    for name, pattern in wording["sentences"].items():
        if values := re.findall(pattern, text):
            flags.setdefault(name, values[-1])
    if flags.get("tokenizer") == flags.get("model"):
        flags.pop("tokenizer", None)
    return flags


def is_command(line: str) -> bool:
    return "vllm" in line and "error: " not in line and bool(re.search(_COMMAND, line))


def command_in(lines: Sequence[str]) -> str | None:
    for index, line in enumerate(lines):
        if is_command(line) and (start := re.search(_COMMAND, line)):
            end = index + 1
            while end < len(lines) and lines[end].lstrip().startswith("--"):
                end += 1
            return "\n".join([line[start.start(1) :], *lines[index + 1 : end]])
    return None


def collect_env_in(lines: Sequence[str]) -> str:
    """Return collect_env's output, which ends with its list of environment variables."""
    starts = (index for index, line in enumerate(lines) if re.search(_ENVIRONMENT_START, line))
    kept, has_variables = [], False
    for line in lines[next(starts, len(lines)) :]:
        is_variable = bool(re.match(r"[A-Z][A-Z\d_]+=", line))
        if re.match(_ENVIRONMENT_END, line) or (has_variables and not is_variable):
            break
        has_variables = is_variable
        kept.append(line)
    return "\n".join(kept)
