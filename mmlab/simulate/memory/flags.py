"""The flags that decide GPU memory, read from the words in which they were typed."""

import re
from dataclasses import dataclass
from typing import Any

from mmlab.core.deployment import Deployment
from mmlab.core.errors import NotCovered, clip
from mmlab.core.gpus import GIB as GIB

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": GIB}
_ONE_BYTE_CACHES = ("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc")
_MOST_GPUS = 1024


@dataclass(frozen=True)
class Flags:
    tensor: int
    pipeline: int
    data: int
    context: int  # the GPUs over which a request's KV cache is spread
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


def _number(flags: dict[str, Any], name: str, least: float, most: float) -> float | None:
    if flags.get(name) in (None, "None"):
        return None
    found = re.fullmatch(r"(\d{1,15}\.?\d{0,20}|\.\d{1,20})([kmgKMG]?)", str(flags[name]))
    number = float(found[1]) * _UNITS[found[2]] if found else -1
    if not least <= number <= most:
        raise NotCovered(
            f"--{name.replace('_', '-')} is {clip(flags[name])}, and must be a number from "
            f"{least:,} to {most:,}."
        )
    return number


def _count(flags: dict[str, Any], name: str) -> int:
    number = _number(flags, name, 1, _MOST_GPUS) or 1.0
    if not number.is_integer():
        raise NotCovered(f"--{name.replace('_', '-')} must be a whole number, not {number}.")
    return int(number)


def read_flags(deployment: Deployment) -> Flags:
    """Raises NotCovered for a value that cannot be read or counted."""
    flags = deployment.other_flags
    cache_dtype = str(flags.get("kv_cache_dtype") or "auto")
    if cache_dtype not in ("auto", "float16", "bfloat16", *_ONE_BYTE_CACHES):
        raise NotCovered(
            f"mmlab counts a --kv-cache-dtype of auto or fp8, and not {clip(cache_dtype)}."
        )
    method = str(flags.get("quantization") or "None")
    if method == "None" and flags.get("load_format") == "bitsandbytes":
        method = "bitsandbytes"
    cache_bytes = _number(flags, "kv_cache_memory_bytes", 0, 2**44)
    return Flags(
        tensor=_count(flags, "tensor_parallel_size"),
        pipeline=_count(flags, "pipeline_parallel_size"),
        data=_count(flags, "data_parallel_size"),
        context=_count(flags, "decode_context_parallel_size"),
        utilization=_number(flags, "gpu_memory_utilization", 0.01, 1),
        quantization=None if method == "None" else method.lower(),
        one_byte_cache=cache_dtype in _ONE_BYTE_CACHES,
        cache_bytes=int(cache_bytes) if cache_bytes else None,
        block_size=int(_number(flags, "block_size", 1, 2**16) or 0),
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
    )
