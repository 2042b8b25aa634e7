"""The settings of one answer, with vLLM's names and meanings."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Annotated, Any, Literal, Self, get_type_hints

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from mmlab.core.errors import MmlabError, NotCovered, clip
from mmlab.core.messages import Text, fixed, join, say
from mmlab.core.releases import NEWEST, RELEASES, Release, find_release, first_with, vllm_version

# What vLLM takes from a model's generation_config.json when a request leaves it out.
MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# Always sent to vLLM and listed in a table. The others appear only when they are used.
BASIC_SETTINGS = (*MODEL_DEFAULTS, "presence_penalty", "frequency_penalty", "max_tokens")
# These change the request and not the sampling. `as_sent` is the one place that applies them.
RESOLUTION_SETTINGS = ("mm_processor_kwargs", "max_image_side")
_NOT_SAMPLING = ("max_tokens", "seed", "logprobs", "top_logprobs", "unset")
NGRAM_PROCESSOR = "vllm.model_executor.models.deepseek_ocr:NGramPerReqLogitsProcessor"

_Count = Annotated[int, Field(ge=0, le=2**31)]
_Strings = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
_Biases = dict[_Count, Annotated[float, Field(ge=-100, le=100)]]
_Detection = dict[Literal["max_pattern_size", "min_pattern_size", "min_count"], _Count]


def _as_json(value: Any) -> Any:
    """Return JSON values for a flag's JSON text, or for values that include tuples or NumPy's."""
    text = value if isinstance(value, str) else json.dumps(value, default=_from_numpy)
    return json.loads(text) or {}


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise ValueError(f"JSON cannot hold a {type(value).__name__}")
    return value.tolist()


_Kwargs = Annotated[dict[str, Any], BeforeValidator(_as_json)]


@dataclass(frozen=True)
class Settings:
    """How one answer is made. The server chooses only the settings that `unset` names."""

    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, le=2**31)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(gt=0, le=100)] = 1.0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    max_tokens: Annotated[int, Field(ge=1, le=2**20)] = 96
    seed: Annotated[int, Field(ge=-1, lt=2**63)] = 0  # -1 means unseeded
    logprobs: Annotated[bool, BeforeValidator(bool)] = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 5
    stop: _Strings = ()
    stop_token_ids: tuple[_Count, ...] = ()
    ignore_eos: bool = False
    min_tokens: _Count = 0
    logit_bias: _Biases = field(default_factory=dict, hash=False)
    no_repeat_ngram_size: _Count = 0
    no_repeat_ngram_window: _Count = 0  # the answer's last tokens; 0 means all, and the prompt too
    no_repeat_ngram_whitelist: tuple[_Count, ...] = ()  # ids that are never banned
    dry_multiplier: Annotated[float, Field(ge=0, le=100)] = 0.0
    dry_base: Annotated[float, Field(ge=1, le=4)] = 1.75
    dry_allowed_length: Annotated[int, Field(ge=1, le=50)] = 2
    dry_sequence_breakers: _Strings = ("\n", ":", '"', "*")
    repetition_detection: _Detection = field(default_factory=dict, hash=False)
    mm_processor_kwargs: _Kwargs = field(default_factory=dict, hash=False)
    max_image_side: Annotated[int, Field(ge=1, le=2**20)] | None = None  # in pixels
    unset: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, validator in _validators().items():
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, validator.validate_python(value))
            except ValidationError as error:
                reason = error.errors()[0]["msg"]
                raise MmlabError(f"Invalid {name}: {clip(value)}. {reason}.") from None
        if self.min_tokens > self.max_tokens:
            raise MmlabError(
                f"min_tokens {self.min_tokens} is above max_tokens {self.max_tokens}. Lower it."
            )
        if 0 < self.no_repeat_ngram_window < self.no_repeat_ngram_size:
            raise MmlabError(
                f"no_repeat_ngram_window {self.no_repeat_ngram_window} holds no n-gram of "
                f"{self.no_repeat_ngram_size} tokens, so nothing would be banned. Raise it."
            )

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Return the settings that a user's mapping names, refusing unknown names."""
        if unknown := [name for name in values if name not in SETTING_NAMES]:
            raise MmlabError(
                f"Unknown setting {clip(unknown[0])}. Choose from: {', '.join(SETTING_NAMES)}."
            )
        return cls(**values)

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5

    def given(self) -> dict[str, Any]:
        """Return every field that differs from its default, apart from the resolution."""
        return {
            name: value
            for name, value in vars(self).items()
            if value != _DEFAULTS[name] and name not in RESOLUTION_SETTINGS
        }

    def resolution(self) -> dict[str, Any]:
        """Return the resolution settings that are used."""
        return {name: getattr(self, name) for name in RESOLUTION_SETTINGS if getattr(self, name)}

    def vllm_xargs(self) -> dict[str, Any]:
        """Return the n-gram ban as vLLM's NGRAM_PROCESSOR takes it, which needs a window."""
        size, window = self.no_repeat_ngram_size, self.no_repeat_ngram_window
        if size < 2 or not window:
            return {}
        whitelist = list(self.no_repeat_ngram_whitelist)
        return {"ngram_size": size, "window_size": window, "whitelist_token_ids": whitelist}

    def changed(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults and affect the choice of a token."""
        return {name: value for name, value in self.given().items() if name not in _NOT_SAMPLING}

    def shown(self) -> dict[str, Any]:
        """Return the temperature and the changed settings, except those that the server chooses."""
        values = {"temperature": self.temperature} | self.changed() | self.resolution()
        return {name: value for name, value in values.items() if name not in self.unset}


@cache
def _validators() -> dict[str, TypeAdapter[Any]]:
    hints = get_type_hints(Settings, include_extras=True)
    return {name: TypeAdapter(hint) for name, hint in hints.items()}


SETTING_NAMES = tuple(setting.name for setting in fields(Settings) if setting.name != "unset")
SAMPLING_NAMES = tuple(name for name in SETTING_NAMES if name not in RESOLUTION_SETTINGS)
_DEFAULTS = vars(Settings())


def format_settings(values: Mapping[str, Any]) -> str:
    """Return settings as keyword arguments, as in "temperature=0.7, top_k=40"."""
    return ", ".join(
        f"{name}={value:g}" if isinstance(value, float) else f"{name}={value!r}"
        for name, value in values.items()
    )


def _leaves(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        yield from _leaves(value) if isinstance(value, Mapping) else [f"{name}={value}"]


def resolution_words(settings: Settings) -> list[str]:
    """Return the resolution in short, as in ["longest_edge=512"]."""
    return list(_leaves(settings.resolution()))


def server_release(version: str | None) -> Release:
    """Return the release whose rules apply to a server that reports this version."""
    try:
        return find_release(version)[0]
    except NotCovered:
        is_source_build = vllm_version(version).release < (0, 2)  # 0.1.dev1
        return NEWEST if is_source_build else RELEASES[0]
    except MmlabError:
        return NEWEST


def why_unsupported(settings: Settings, version: str | None) -> Text:
    """Return what this vLLM version lacks of the settings, or an empty text.

    The server's reply cannot tell, since vLLM ignores a field that it does not know.
    """
    release = server_release(version)
    vllm = join([fixed("vLLM"), version])
    problems = []
    if settings.no_repeat_ngram_size and not (
        settings.vllm_xargs() and release.has_ngram_processor
    ):
        problems.append(
            say("sweep.no-ngram-ban", vllm=vllm, first=first_with("has_ngram_processor"))
        )
    if settings.dry_multiplier:
        problems.append(say("engines.no-such-setting", vllm=vllm, name=fixed("dry_multiplier")))
    if settings.repetition_detection and not release.has_repetition_detection:
        first = first_with("has_repetition_detection")
        problems.append(say("engines.no-repetition-detection", vllm=vllm, first=first))
    if settings.temperature > release.max_temperature:
        problems.append(say("engines.temperature-limit", vllm=vllm, limit=release.max_temperature))
    return join(problems, "; ")
