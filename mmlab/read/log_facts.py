"""What a log says of its server: versions, GPU, command and settings."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from mmlab.core.deployment import MEMORY_FLAGS
from mmlab.core.errors import MmlabError
from mmlab.core.gpus import find_gpu
from mmlab.core.secrets import SECRET_FLAGS
from mmlab.read.text import parse_value

_VERSION = r"v?(\d+\.\d+\.(?:\d+|dev)[\w.+]*)"
_VERSIONS = {
    "vllm": re.compile(
        r"(?i)(?:vllm(?: api)?(?: server)? version\W{0,40}|LLM engine \("
        r"|^ {0,8}vllm(?:==|[ \t]{1,60}:? ?)"
        r"|[▀█] +version |vllm_version\W{1,4}|^Name: vllm\nVersion: )" + _VERSION,
        re.MULTILINE,
    ),
    "transformers": re.compile(
        r"(?i)(?<![\w-])transformers`?(?:==|\s+version\W{0,40}|:? +)" + _VERSION
    ),
}
_GPU = re.compile(
    r"GPU \d+ ?: ([^(]+)|Your (.{1,60}?) GPU has|Your device '([^']+)'|^\|?\s+\d+\s+(\S.{5,34})"
    r"|device_name=(\w+)"
)
_ENGINE = re.compile(r"Initializing a V([01]) LLM engine|Falling back to V(0)")
_USE_V1 = re.compile(r"(?m)^(?:export )?VLLM_USE_V1=([01])$")
# In the order of trust: a later line's value gives way to an earlier one's.
ARGUMENT_LINES = ("non-default args:", "args: Namespace(", "LLM engine (")
_SETTING = re.compile(
    r"""\b(\w{1,60})'?[=:] ?\[?(\{[^{}]*(?:\{[^{}]*\}[^{}]*)*\}|'[^']*'|[\w./-]+)"""
)
_NON_DEFAULT = re.compile(
    r"""'(\w{1,60})': (\{[^{}]*(?:\{[^{}]*\}[^{}]*)*\}|\[[^][]*\]|'[^']*'|\w+\(.*\)|[\w.-]+)"""
)
_WANTED = {
    *("model", "model_tag", "dtype", "max_model_len", "max_num_batched_tokens", "max_num_seqs"),
    *("chat_template", "chat_template_content_format", "interleave_mm_strings"),
    *("mm_processor_kwargs", "limit_mm_per_prompt", "disable_chunked_mm_input"),
    *("encoder_cache_size", "language_model_only", "enable_chunked_prefill"),
    *("served_model_name", "performance_mode", "trust_request_mm_kwargs"),
    *("hf_overrides", "tokenizer", "tokenizer_mode", "config_format", "load_format"),
    *("allowed_local_media_path", "media_io_kwargs", "trust_remote_code"),
    *MEMORY_FLAGS,
    *SECRET_FLAGS,
}
# The lines that list every setting print the defaults too.
_DEFAULTS = ("None", "auto", "{}", "", "LoadFormat.AUTO", "ConfigFormat.AUTO")
_OWN_DEFAULTS = {
    "tensor_parallel_size": "1",
    "pipeline_parallel_size": "1",
    "data_parallel_size": "1",
    "decode_context_parallel_size": "1",
    "enable_expert_parallel": "False",
    "cpu_offload_gb": "0",
    "enforce_eager": "False",
    "trust_remote_code": "False",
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


def versions(text: str) -> dict[str, str]:
    """The last that the text names. Some logs name the GPU only in a warning or a file's name."""
    found = {
        package: named[-1].rstrip(".")
        for package, pattern in _VERSIONS.items()
        if (named := pattern.findall(text))
    }
    for line in dict.fromkeys(text.split("\n")):
        if (card := _GPU.search(line)) and find_gpu(name := card[card.lastindex or 0].strip()):
            found["gpu"] = re.split(r"\s{2,}", name)[0].replace("_", " ")
    return found


def uses_v1(start: str, whole: str) -> bool | None:
    """The engine that started, or else the one that the environment asks for."""
    if engines := _ENGINE.findall(start):
        return bool(engines[-1][0] == "1")
    asked = _USE_V1.search(whole)
    return asked[1] == "1" if asked else None


def _settings(line: str) -> dict[str, Any]:
    texts: dict[str, str] = {}
    for name, text in _SETTING.findall(line):
        if name in _WANTED:
            texts.setdefault(name, text.strip("'"))
    found = {}
    for name, text in texts.items():
        if text in (*_DEFAULTS, _OWN_DEFAULTS.get(name)):
            continue
        with contextlib.suppress(MmlabError):  # an object that holds more than plain values
            found[name] = parse_value(text, name) if text.startswith("{") else text
    return found


def flags(lines: Sequence[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for sign in reversed(ARGUMENT_LINES):
        for line in lines:
            if sign in line:
                found |= _settings(line.partition(sign)[2].replace("with config: ", ""))
    if "model_tag" in found:  # `vllm serve NAME` leaves "model" at its default
        found["model"] = found.pop("model_tag")
    text = "\n".join(lines)
    for name, pattern in _SENTENCES.items():
        if values := re.findall(pattern, text):
            found.setdefault(name, values[-1])
    if found.get("tokenizer") == found.get("model"):
        found.pop("tokenizer", None)
    return found


def non_default_flags(lines: Sequence[str]) -> dict[str, Any]:
    """Return every flag that the server says it was given, where its value is a plain one."""
    given = {}
    for line in lines:
        for name, text in _NON_DEFAULT.findall(line.partition("non-default args:")[2]):
            with contextlib.suppress(MmlabError):
                given[name] = parse_value(text, name)
    return given


def is_command(line: str) -> bool:
    return "vllm" in line and "error: " not in line and bool(_COMMAND.search(line))


def command(lines: Sequence[str]) -> str | None:
    for at, line in enumerate(lines):
        if is_command(line) and (start := _COMMAND.search(line)):
            end = at + 1
            while end < len(lines) and lines[end].lstrip().startswith("--"):
                end += 1
            return "\n".join([line[start.start(1) :], *lines[at + 1 : end]])
    return None


def environment(lines: Sequence[str]) -> str:
    """collect_env's output, which ends with its list of environment variables."""
    start = next((at for at, line in enumerate(lines) if _ENVIRONMENT_START.search(line)), None)
    if start is None:
        return ""
    kept, has_variables = [], False
    for line in lines[start:]:
        is_variable = bool(re.match(r"[A-Z][A-Z\d_]+=", line))
        if _ENVIRONMENT_END.match(line) or (has_variables and not is_variable):
            break
        has_variables = is_variable
        kept.append(line)
    return "\n".join(kept)
