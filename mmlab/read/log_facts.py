"""Reads what a log says about its server: versions, GPU, command, settings and memory."""

import contextlib
import re
from collections.abc import Container, Sequence
from functools import lru_cache
from typing import Any

from mmlab.core.deployment import MEMORY_FLAGS
from mmlab.core.errors import MmlabError
from mmlab.core.flags import all_specs
from mmlab.core.gpus import find_gpu
from mmlab.core.secrets import SECRET_FLAGS
from mmlab.read.text import parse_value

_NUMBER = r"(-?\d[\d,]{0,12}(?:\.\d{1,20})?)"
_FIGURES = {  # N stands for the number
    "gpu_gib": (
        r"total_gpu_memory \(N ?GiB",
        r"Free memory on device \S{0,9} ?\([\d.]{1,9}/N GiB",
        r"has a total capacity of N GiB",
    ),
    "utilization": (r"x gpu_memory_utilization \(N\)", r"GPU memory utilization (?:is )?\(N,"),
    "weights_gib": (r"(?:Model loading took|Loading model weights took|weights take) N ?Gi?B",),
    "kv_cache_gib": (
        r"Available KV cache memory: N GiB",
        r"available KV cache memory \(N GiB",
        r"reserved for KV Cache is N ?GiB",
    ),
    "kv_cache_tokens": (r"can be stored in KV cache \(N\)",),
    "concurrency": (r"Maximum concurrency for [\d,]{1,12} tokens per request: Nx",),
}
_HAS_STARTED = re.compile(r"Application startup complete|Avg prompt throughput|init engine \(")


@lru_cache(maxsize=1)  # a search for a fix asks many times
def memory_figures(lines: tuple[str, ...]) -> dict[str, float]:
    """Return the figures of the fullest GPU by name, with "started" if the server did."""
    text = " ".join(" ".join(lines).split())  # terminals and issue forms wrap lines
    figures = {"started": 1.0} if _HAS_STARTED.search(text) else {}
    for name, patterns in _FIGURES.items():
        for pattern in patterns:
            numbers = re.findall(pattern.replace("N", _NUMBER), text)
            values = [float(number.replace(",", "")) for number in numbers]
            values = [value for value in values if value > 0 or name == "kv_cache_gib"]
            if values:
                figures.setdefault(name, max(values) if name == "weights_gib" else min(values))
    return figures


NON_DEFAULT_ARGS = "non-default args:"
_VERSION = r"v?(\d+\.\d+\.(?:\d+|dev)[\w.+]*)"
_VERSIONS = {
    "vllm": r"(?im)(?:vllm(?: api)?(?: server)? version\W{0,40}|LLM engine \("
    r"|^ {0,8}vllm(?:==|[ \t]{1,60}:? ?)"
    r"|[▀█] +version |vllm_version\W{1,4}|^Name: vllm\nVersion: )" + _VERSION,
    "transformers": r"(?i)(?<![\w-])transformers`?(?:==|\s+version\W{0,40}|:? +)" + _VERSION,
}
_GPU = re.compile(
    r"GPU \d+ ?: ([^(]+)|Your (.{1,60}?) GPU has|Your device '([^']+)'|^\|?\s+\d+\s+(\S.{5,34})"
    r"|device_name=(\w+)"
)
_ENGINE = re.compile(r"Initializing a V([01]) LLM engine|Falling back to V(0)")
_USE_V1 = re.compile(r"(?m)^(?:export )?VLLM_USE_V1=([01])$")
_SETTING = re.compile(
    r"""\b(\w{1,60})'?[=:] ?"""
    r"""(\{[^{}]*(?:\{[^{}]*\}[^{}]*)*\}|\[(?:'[^']*'|[^]['])*+\]|'[^']*'|[\w./-]+)"""
)
_CONFIG_OBJECT = re.compile(r"\w{1,60}Config\((?:[^()]|\([^()]{0,2000}\)){0,20000}+\)")
# These lines print every setting, with defaults that vary by release, so only some are taken.
_FULL_LINES = ("LLM engine (", "args: Namespace(")
_TAKEN = {
    *("model", "model_tag", "dtype", "max_model_len", "max_num_batched_tokens", "max_num_seqs"),
    *("chat_template", "chat_template_content_format", "interleave_mm_strings"),
    *("mm_processor_kwargs", "limit_mm_per_prompt", "disable_chunked_mm_input"),
    *("encoder_cache_size", "language_model_only", "enable_chunked_prefill"),
    *("served_model_name", "performance_mode", "trust_request_mm_kwargs"),
    *("hf_overrides", "tokenizer", "tokenizer_mode", "config_format", "load_format"),
    *("allowed_local_media_path", "media_io_kwargs", "trust_remote_code"),
    *("host", "port", "enable_auto_tool_choice", "tool_call_parser"),
    *MEMORY_FLAGS,
    *SECRET_FLAGS,
}
_DEFAULTS = ("None", "auto", "{}", "", "LoadFormat.AUTO", "ConfigFormat.AUTO")
_DEFAULT_BY_FLAG = {
    "tensor_parallel_size": "1",
    "pipeline_parallel_size": "1",
    "data_parallel_size": "1",
    "decode_context_parallel_size": "1",
    "enable_expert_parallel": "False",
    "cpu_offload_gb": "0",
    "enforce_eager": "False",
    "trust_remote_code": "False",
    "enable_auto_tool_choice": "False",
    "port": "8000",
}
_SENTENCES = {
    "max_num_batched_tokens": r"Chunked prefill is enabled with max_num_batched_tokens=(\d+)",
    "max_model_len": r"(?:Using max model len |\bmax_seq_len=)(\d+)",
    "chat_template_content_format": r"You specified `--chat-template-content-format (\w+)`",
    "model": r"(?:Starting to load model |[▀█] +model +)([\w./-]+?)(?:\.\.\.|\s|$)",
}
_COMMAND = re.compile(r"(?:^|[$#+] )((?:\w+=\S+ ){0,20}(?:vllm serve|python\S* -m vllm\.))")
_ENVIRONMENT_START = re.compile(r"Collecting environment information|^PyTorch version\s*:")
_ENVIRONMENT_END = re.compile(r"```|</details>|###|Traceback \(most")


def versions_in(text: str) -> dict[str, str]:
    """Return the last versions and GPU that the text names, even in a warning or a file's name."""
    versions = {}
    for package, pattern in _VERSIONS.items():
        if named := re.findall(pattern, text):
            versions[package] = named[-1].rstrip(".")
    for line in dict.fromkeys(text.split("\n")):
        if card := _GPU.search(line):
            name = card[card.lastindex or 0].strip()
            if find_gpu(name):
                versions["gpu"] = re.split(r"\s{2,}", name)[0].replace("_", " ")
    return versions


def uses_v1(last_start: str, whole_log: str) -> bool | None:
    """Return whether the V1 engine started, or else whether the environment asks for it."""
    if engines := _ENGINE.findall(last_start):
        return bool(engines[-1][0] == "1")
    asked = _USE_V1.search(whole_log)
    return asked[1] == "1" if asked else None


def _settings(line: str, names: Container[str]) -> dict[str, Any]:
    texts: dict[str, str] = {}
    for name, text in _SETTING.findall(line):
        if name in names:
            texts.setdefault(name, text.strip("'"))
    settings = {}
    for name, text in texts.items():
        if text not in (*_DEFAULTS, _DEFAULT_BY_FLAG.get(name)):
            with contextlib.suppress(MmlabError):  # an object that holds more than plain values
                settings[name] = parse_value(text, name) if text.startswith(("{", "[")) else text
    return settings


def flags_in(lines: Sequence[str]) -> dict[str, Any]:
    """Return the server's flags by name. The line of what it was given wins over the others."""
    flags: dict[str, Any] = {}
    for sign in (*_FULL_LINES, NON_DEFAULT_ARGS):
        for line in lines:
            if sign not in line:
                continue
            settings = line.partition(sign)[2].replace("with config: ", "")
            if sign == NON_DEFAULT_ARGS:
                flags |= _settings(_CONFIG_OBJECT.sub("None", settings), {*all_specs(), *_TAKEN})
            else:
                flags |= _settings(settings, _TAKEN)
    flags.pop("config", None)  # its flags are listed too
    if "model_tag" in flags:  # `vllm serve NAME` leaves "model" at its default
        flags["model"] = flags.pop("model_tag")
    text = "\n".join(lines)
    for name, pattern in _SENTENCES.items():
        if values := re.findall(pattern, text):
            flags.setdefault(name, values[-1])
    if flags.get("tokenizer") == flags.get("model"):
        flags.pop("tokenizer", None)
    return flags


def is_command(line: str) -> bool:
    return "vllm" in line and "error: " not in line and bool(_COMMAND.search(line))


def command_in(lines: Sequence[str]) -> str | None:
    for index, line in enumerate(lines):
        if is_command(line) and (start := _COMMAND.search(line)):
            end = index + 1
            while end < len(lines) and lines[end].lstrip().startswith("--"):
                end += 1
            return "\n".join([line[start.start(1) :], *lines[index + 1 : end]])
    return None


def collect_env_in(lines: Sequence[str]) -> str:
    """Return collect_env's output, which ends with its list of environment variables."""
    starts = (index for index, line in enumerate(lines) if _ENVIRONMENT_START.search(line))
    kept, has_variables = [], False
    for line in lines[next(starts, len(lines)) :]:
        is_variable = bool(re.match(r"[A-Z][A-Z\d_]+=", line))
        if _ENVIRONMENT_END.match(line) or (has_variables and not is_variable):
            break
        has_variables = is_variable
        kept.append(line)
    return "\n".join(kept)
