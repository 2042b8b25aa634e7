"""Reads the flags that decide GPU memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmlab.core.deployment import Deployment
from mmlab.core.errors import NotCovered, clip
from mmlab.core.flags import long_flag, read_value
from mmlab.core.gpus import GIB as GIB
from mmlab.core.messages import say

_ONE_BYTE_CACHES = ("fp8", "fp8_e4m3", "fp8_e5m2")
_MOST_GPUS, _MOST_ADAPTERS = 1024, 4096
_DEFAULT_LORA_RANK = 16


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
