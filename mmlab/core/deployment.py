"""Where a request runs: the model, the versions, the GPU and the vLLM flags that matter here."""

import numbers
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from mmlab.core.errors import MmlabError, clip
from mmlab.core.flags import all_specs, arguments, long_flag
from mmlab.core.secrets import SECRET_FLAGS, is_secret_name

CONTENT_FORMATS = ("auto", "string", "openai")
COUNTS = ("max_num_batched_tokens", "max_model_len", "encoder_cache_size", "max_num_seqs")
VARIABLES = {
    "use_v1": "VLLM_USE_V1",
    "allow_long_max_model_len": "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
    "max_decode_bytes": "VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES",
    "max_preprocessing_bytes": "VLLM_MAX_MEDIA_PREPROCESSING_BYTES",
}
# The flags in `other_flags` that decide GPU memory.
MEMORY_FLAGS = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "decode_context_parallel_size",
    "enable_expert_parallel",
    "gpu_memory_utilization",
    "quantization",
    "kv_cache_dtype",
    "kv_cache_memory_bytes",
    "num_gpu_blocks_override",
    "block_size",
    "cpu_offload_gb",
    "enforce_eager",
    "async_scheduling",
    "disable_hybrid_kv_cache_manager",
    "disable_sliding_window",
    "mm_encoder_tp_mode",
    "skip_mm_profiling",
)
_DTYPES = {"half": "float16", "float": "float32"}
_FLAG_NAMES = {"content_format": "chat_template_content_format"}
_FIELD_NAMES = {flag: name for name, flag in _FLAG_NAMES.items()}
# These hold what only a printed command needs, so no check and no stored report depends on them.
FOR_PRINTING = ("typed_flags", "environment")
_NOT_FLAGS = (
    *("model", "vllm", "transformers", "gpu", "offline", "other_flags"),
    *VARIABLES,
    *FOR_PRINTING,
)
_EXPANSION = re.compile(r"(\$\$|\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*\})", re.ASCII)
_HOME = re.compile(r"~[\w.-]*(?:/|\Z)", re.ASCII)


@dataclass(frozen=True)
class Deployment:
    """A model with its versions, GPU and flags. None leaves a setting at vLLM's default."""

    model: str
    vllm: str | None = None
    transformers: str | None = None
    gpu: str | None = None
    offline: bool = False  # the LLM class, not the server
    use_v1: bool | None = None
    content_format: str = "auto"
    interleave_mm_strings: bool = False
    max_num_batched_tokens: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    encoder_cache_size: int | None = None
    disable_chunked_mm_input: bool = False
    enable_chunked_prefill: bool | None = None
    language_model_only: bool = False
    performance_mode: str = "balanced"
    dtype: str = "auto"
    mm_processor_kwargs: dict[str, Any] = field(default_factory=dict)
    limit_mm_per_prompt: dict[str, Any] = field(default_factory=dict)
    other_flags: dict[str, Any] = field(default_factory=dict)
    trust_request_mm_kwargs: bool = False
    allow_long_max_model_len: bool | None = None
    media_io_kwargs: dict[str, Any] = field(default_factory=dict)
    max_decode_bytes: int | None = None  # 0 lifts the limit, here and below
    max_preprocessing_bytes: int | None = None
    # By name, the words of each flag that `flags()` lacks: a secret, a shell variable or a default.
    # Here and in `environment`, $NAME is a shell variable and $$ is a dollar sign.
    typed_flags: dict[str, list[str]] = field(default_factory=dict, compare=False)
    environment: dict[str, str] = field(default_factory=dict, compare=False)  # other variables

    def __post_init__(self) -> None:
        if self.content_format not in CONTENT_FORMATS:
            raise MmlabError(
                f"content_format is auto, string or openai, not {clip(self.content_format)}."
            )
        for name in COUNTS:
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(value, name))
        for name in ("mm_processor_kwargs", "limit_mm_per_prompt", "media_io_kwargs"):
            value = getattr(self, name) or {}
            if not isinstance(value, Mapping):
                raise MmlabError(f"{name} must be a JSON object, not {clip(value)}.")
            object.__setattr__(self, name, dict(value))
        for name in ("model", "vllm", "transformers", "gpu", "dtype", "performance_mode"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, str(value).strip())

    @classmethod
    def from_flags(cls, model: str, flags: Mapping[str, Any]) -> "Deployment":
        """Return a deployment from flags by vLLM's names, with a variable for each secret."""
        names = {
            _FLAG_NAMES.get(f.name, f.name): f.name for f in fields(cls) if f.name not in _NOT_FLAGS
        }
        known = {names[name]: value for name, value in flags.items() if name in names}
        other = {n: v for n, v in flags.items() if n not in names and not is_secret_name(n)}
        typed = {
            name: [long_flag(name), f"${SECRET_FLAGS.get(name, name.upper())}"]
            for name, value in flags.items()
            if is_secret_name(name) and value
        }
        return cls(model, other_flags=other, typed_flags=typed, **known)

    def flags(self) -> dict[str, Any]:
        """Return the flags that differ from vLLM's defaults, by vLLM's names."""
        chosen = {
            _FLAG_NAMES.get(name, name): value
            for name, value in vars(self).items()
            if name not in _NOT_FLAGS and value != _DEFAULTS[name]
        }
        return chosen | {n: value for n, value in self.other_flags.items() if n not in chosen}

    def variables(self) -> dict[str, str]:
        """Return the environment variables that have a field here and are set."""
        values = {variable: getattr(self, name) for name, variable in VARIABLES.items()}
        return {variable: f"{value:d}" for variable, value in values.items() if value is not None}

    @property
    def asked_dtype(self) -> str:
        given = _DTYPES.get(self.dtype.lower(), self.dtype.lower())
        if given not in ("auto", "float16", "bfloat16", "float32"):
            raise MmlabError(f"dtype is auto, float16, bfloat16 or float32, not {clip(given)}.")
        return given

    def with_defaults_from(self, other: "Deployment") -> "Deployment":
        """Return this deployment, with what it leaves at the default taken from the other."""
        chosen = {name: value for name, value in vars(self).items() if value != _DEFAULTS[name]}
        for name in ("other_flags", *FOR_PRINTING):
            chosen[name] = getattr(other, name) | getattr(self, name)
        return replace(other, **chosen)

    def changed(self, **settings: Any) -> "Deployment":
        """Return a copy with other fields, or other flags by vLLM's names. None removes a flag."""
        other_flags = dict(settings.pop("other_flags", self.other_flags))
        new_fields = {}
        for name, value in settings.items():
            name = _FIELD_NAMES.get(name, name)
            if name in _DEFAULTS:
                new_fields[name] = _DEFAULTS[name] if value is None else value
            elif value is None:
                other_flags.pop(name, None)
            else:
                other_flags[name] = value
        return replace(self, other_flags=other_flags, **new_fields)

    def without(self, flag: str) -> "Deployment":
        """Return this deployment without a flag, which is then not printed either."""
        if flag in _NOT_FLAGS:
            return self
        typed = {name: words for name, words in self.typed_flags.items() if name != flag}
        other = {name: value for name, value in self.other_flags.items() if name != flag}
        return self.changed(other_flags=other, typed_flags=typed, **{flag: None})

    def command(self) -> str:
        """Return the `vllm serve` command, with every flag and variable that was given."""
        flags, variables = self.flags(), self.environment | self.variables()
        words = [
            f"{name}={_expanding(value)}"
            for name, value in variables.items()
            if name.isidentifier()
        ]
        words += ["vllm", "serve", _expanding(self.model), self.spell(flags)]
        for name, typed in self.typed_flags.items():
            if name not in flags:
                words += [_expanding(word, is_one_word=_is_one_word(name)) for word in typed]
        return " ".join(filter(None, words))

    def spell(self, flags: Mapping[str, Any]) -> str:
        """Return flags as they are typed in a shell, for this deployment's release."""
        return " ".join(map(_quoted, arguments(flags, self.vllm)))


def _quoted(word: str) -> str:
    """Return the word quoted for a shell, except for a leading ~."""
    home = _HOME.match(word)
    if not home:
        return shlex.quote(word)
    rest = word[home.end() :]
    return home[0] + (shlex.quote(rest) if rest else "")


def _is_one_word(flag: str) -> bool:
    """Return whether a flag's value needs no quotes. "" names a variable that holds flags."""
    spec = all_specs().get(flag)
    return not flag or bool(spec and (spec.choices or (spec.forms and "json" not in spec.forms)))


def _expanding(template: str, is_one_word: bool = False) -> str:
    """Return a shell word in which $NAME expands, and nothing else is special."""
    pieces = _EXPANSION.split(template)
    if all(variable == "$$" for variable in pieces[1::2]):
        return _quoted(template.replace("$$", "$"))
    if is_one_word and _EXPANSION.fullmatch(template):
        return template
    home = _HOME.match(template)
    word = home[0] if home else ""
    pieces[0] = pieces[0].removeprefix(word)
    for index, piece in enumerate(pieces):
        is_variable = index % 2 == 1 and piece != "$$"
        if is_variable:
            word += f'"{piece}"'
        elif piece:
            word += shlex.quote(piece.replace("$$", "$"))
    return word


def whole_number(value: Any, name: str, least: int = 1) -> int:
    """Return a count as an int, or raise an error that names the setting."""
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or not least <= value < 2**31:
        raise MmlabError(f"{name} must be a whole number from {least} to 2³¹, not {clip(value)}.")
    return int(value)


_DEFAULTS = vars(Deployment(""))
