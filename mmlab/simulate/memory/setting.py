"""Describes a deployment by what decides its memory, and works out each GPU's share of it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from mmlab.core.behaviour import Limits
from mmlab.core.deployment import Deployment
from mmlab.core.errors import NotCovered, clip
from mmlab.core.flags import long_flag, read_value
from mmlab.core.gpus import GIB
from mmlab.core.messages import say
from mmlab.core.releases import MemoryRules
from mmlab.models.family import Item
from mmlab.models.shape import Layer, Shape, bits_in, layers_of, size, state_bytes
from mmlab.models.weights import DTYPE_BYTES, MATRICES, QUANTISED_BYTES
from mmlab.simulate.memory.kv_cache import KvCache

_ONE_BYTE_CACHES = ("fp8", "fp8_e4m3", "fp8_e5m2")
_MOST_GPUS, _MOST_ADAPTERS = 1024, 4096
_DEFAULT_LORA_RANK = 16
_MOST_BYTES = {4: 0.65, 8: 1.03}  # of a quantized weight, with small groups and their scales
# With these vLLM turns its extensible KV cache off. Most KV connectors do too.
_FIX_THE_CACHE = (
    *("kv_cache_memory_bytes", "num_gpu_blocks_override"),
    *("enable_elastic_ep", "kv_transfer_config"),
)
_WHOLE_ENCODERS = ("gemma4",)  # vLLM runs transformers' own tower, which it cannot split


class UncountableFlag(NotCovered):
    """A flag's value that vLLM refuses or mmlab does not know. The command's checks report it."""


@dataclass(frozen=True)
class Flags:
    tensor: int
    pipeline: int
    data: int
    context: int  # the number of GPUs over which a request's KV cache is spread
    utilization: float | None
    quantization: str | None
    one_byte_cache: bool
    cache_bytes: int | None
    allows_extensible_cache: bool
    block_size: int  # 0 leaves it to the release
    offloaded_bytes: int
    eager: bool
    is_async: bool
    hybrid_manager: bool
    shards_encoder: bool
    profiles_encoder: bool
    caches_prefixes: bool | None
    fits_context: bool  # --max-model-len auto
    lora_ranks: int  # the sum over all the adapters that the GPU has room for


def _number(flags: Mapping[str, Any], name: str, least: float, most: float) -> float | None:
    value = flags.get(name)
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not least <= value <= most:
        values = {"flag": long_flag(name), "value": clip(value), "least": least, "most": most}
        # vLLM itself takes a larger value for most of these.
        is_refused = name == "gpu_memory_utilization" or not isinstance(value, (int, float))
        error = UncountableFlag if is_refused or value <= 0 else NotCovered
        raise error(say("memory.out-of-range", **values))
    return value


def _count(flags: Mapping[str, Any], name: str, most: int, default: int = 1) -> int:
    number = _number(flags, name, 1, most) or default
    if number % 1:
        raise UncountableFlag(say("memory.not-whole", flag=long_flag(name), value=number))
    return int(number)


def _lora_ranks(flags: Mapping[str, Any]) -> int:
    if flags.get("enable_lora") is not True:
        return 0
    rank = _count(flags, "max_lora_rank", _MOST_ADAPTERS, _DEFAULT_LORA_RANK)
    return rank * _count(flags, "max_loras", _MOST_ADAPTERS)


def read_flags(deployment: Deployment) -> Flags:
    """Return the deployment's memory flags, or raise NotCovered for one that cannot be counted."""
    flags = {name: read_value(value) for name, value in deployment.other_flags.items()}
    cache_dtype = flags.get("kv_cache_dtype") or "auto"
    if cache_dtype not in ("auto", "float16", "bfloat16", *_ONE_BYTE_CACHES):
        raise UncountableFlag(say("memory.cache-dtype", dtype=clip(cache_dtype)))
    method = flags.get("quantization")
    if not method and flags.get("load_format") == "bitsandbytes":
        method = "bitsandbytes"
    cache_bytes = _number(flags, "kv_cache_memory_bytes", 0, 2**44)
    utilization = _number(flags, "gpu_memory_utilization", 0, 1)
    if utilization == 0:
        raise UncountableFlag(say("memory.no-share"))
    return Flags(
        tensor=_count(flags, "tensor_parallel_size", _MOST_GPUS),
        pipeline=_count(flags, "pipeline_parallel_size", _MOST_GPUS),
        data=_count(flags, "data_parallel_size", _MOST_GPUS),
        context=_count(flags, "decode_context_parallel_size", _MOST_GPUS),
        utilization=utilization,
        quantization=str(method).lower() if method else None,
        one_byte_cache=cache_dtype in _ONE_BYTE_CACHES,
        cache_bytes=int(cache_bytes) if cache_bytes else None,
        allows_extensible_cache=flags.get("enable_extensible_kv_cache") is not False
        and all(flags.get(name) in (None, False) for name in _FIX_THE_CACHE),
        block_size=_count(flags, "block_size", 2**16, default=0),
        offloaded_bytes=int((_number(flags, "cpu_offload_gb", 0, 10_000) or 0) * GIB),
        eager=flags.get("enforce_eager") is True,
        is_async=flags.get("async_scheduling") is not False,
        hybrid_manager=not (
            flags.get("disable_hybrid_kv_cache_manager") is True
            or flags.get("disable_sliding_window") is True
        ),
        shards_encoder=flags.get("mm_encoder_tp_mode") != "data",
        profiles_encoder=flags.get("skip_mm_profiling") is not True,
        caches_prefixes=flags.get("enable_prefix_caching"),
        fits_context=flags.get("max_model_len") == "auto",
        lora_ranks=_lora_ranks(flags),
    )


class Span(NamedTuple):
    """Bytes: an estimate, and the range around it. All three are equal where they are exact."""

    low: int
    estimate: int
    high: int


@dataclass(frozen=True)
class Setting:
    shape: Shape
    rules: MemoryRules
    flags: Flags
    limits: Limits
    items: tuple[Item, ...]
    dtype: str
    max_num_seqs: int
    dummy_image: Item | None = None  # where --limit-mm-per-prompt shrinks the profiler's image

    @property
    def has_extensible_cache(self) -> bool:
        return self.rules.has_extensible_cache and self.flags.allows_extensible_cache

    @property
    def default_utilization(self) -> float:
        return 1.0 if self.has_extensible_cache else self.rules.utilization

    @property
    def number_bytes(self) -> int:
        return DTYPE_BYTES[self.dtype]

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        return layers_of(self.shape.text)

    @property
    def encoder_shards(self) -> int:
        """The number of GPUs over which the vision encoder is split."""
        heads, flags = self.shape.encoder_heads, self.flags
        if not flags.shards_encoder or self.shape.config.get("model_type") in _WHOLE_ENCODERS:
            return 1
        return flags.tensor if heads and heads % flags.tensor == 0 else 1

    @property
    def bits(self) -> tuple[int, ...]:
        """The bits that a quantized weight may have, if the checkpoint's bytes are not known."""
        method = self.flags.quantization
        if self.shape.weights.packed or not method:
            return self.shape.bits
        return self.shape.bits or bits_in(method) or (4, 8)

    def stages(self) -> list[range]:
        """Return each pipeline stage's layers. Extra layers go to the stages before the last."""
        count, flags = len(self.layers), self.flags
        heads = size(self.shape.text, "num_attention_heads")
        if heads % flags.tensor or count < flags.pipeline:
            sizes = {"tensor": flags.tensor, "pipeline": flags.pipeline}
            raise UncountableFlag(say("memory.no-split", heads=heads, layers=count, **sizes))
        per_stage, spare = divmod(count, flags.pipeline)
        stages, start = [], 0
        for from_last in reversed(range(flags.pipeline)):
            end = start + per_stage + (1 if 0 < from_last <= spare else 0)
            stages.append(range(start, end))
            start = end
        return stages

    def _shares(self, stage: range) -> dict[str, float]:
        """Return the share of each kind of weight that a GPU holds."""
        tensor, count = self.flags.tensor, len(self.layers)
        depth = len(stage) / count
        has_encoder = self.limits.max_images or self.items or not self.rules.drops_unused_encoder
        return {
            "encoder": 1 / self.encoder_shards if has_encoder else 0,
            "embedding": 1 / tensor,
            "head": 1 / tensor if stage.stop == count else 0,
            "whole": depth,
            "kv": depth / min(tensor, max(1, *(layer.heads for layer in self.layers))),
            "linear": depth / tensor,
            "experts": depth / (tensor * self.flags.data),
        }

    def weights(self, stage: range) -> Span:
        """Return a GPU's bytes of weights. For a quantized model without headers it is a range."""
        shares, weights, bits = self._shares(stage), self.shape.weights, self.bits
        if not bits:
            exact = weights.bytes(self.dtype, shares=shares)
            span = Span(exact, exact, exact)
        else:
            fewest_roles = ("experts",) if "experts" in weights.floats else MATRICES
            span = Span(
                weights.bytes(self.dtype, bits[0] / 8, shares, (*MATRICES, "encoder", "head")),
                weights.bytes(self.dtype, QUANTISED_BYTES[bits[0]], shares),
                weights.bytes(self.dtype, _MOST_BYTES[bits[-1]], shares, fewest_roles),
            )
        return Span(*(max(0, end - self.flags.offloaded_bytes) for end in span))

    def loading_bytes(self, stage: range) -> int:
        """Return what an early release loads before it quantizes a plain checkpoint to fp8."""
        is_plain = not self.shape.bits and not self.shape.weights.packed
        if self.flags.quantization != "fp8" or not is_plain or self.rules.streams_fp8:
            return 0
        return replace(self, flags=replace(self.flags, quantization=None)).weights(stage).low

    def _steps_in_flight(self) -> int:
        if not self.rules.counts_steps_in_flight:
            return 1
        return self.flags.pipeline + 1 if self.flags.is_async else self.flags.pipeline

    def kv_cache(self, stage: range) -> KvCache:
        flags, rules = self.flags, self.rules
        if self.limits.runs_v0:
            rules = MemoryRules()
        elif not flags.hybrid_manager:
            rules = replace(rules, frees_windows=False, frees_chunks=False)
        caches_states = flags.caches_prefixes
        if caches_states is None:
            caches_states = rules.caches_states
        split = {
            layer: layer._replace(heads=max(1, layer.heads // flags.tensor))
            for layer in set(self.layers)
        }
        return KvCache(
            rules=rules,
            layers=tuple(split[layer] for layer in self.layers),
            stage=stage,
            number_bytes=1 if flags.one_byte_cache else self.number_bytes,
            state_bytes=state_bytes(self.shape.text, self.number_bytes) // flags.tensor,
            block_size=flags.block_size or rules.block_size,
            in_flight=self._steps_in_flight() * self.limits.batch,
            states=rules.cached_states if caches_states else 1,
            spread=flags.context,
        )
