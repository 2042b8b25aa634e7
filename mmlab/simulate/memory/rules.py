"""How each vLLM release counts GPU memory.

The rules were read from the released wheels. Each change in the count of the KV cache, but for
`pads_up_to`, is pinned by a real run in tests/data/kv-cache-runs.json.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

from packaging.version import Version

from mmlab.core.releases import Release


@dataclass(frozen=True)
class Rules:
    # v1/core/kv_cache_utils.py, later kv_cache_planning.py
    start_checks: Literal["whole layers", "layers", "first group", "groups"] = "whole layers"
    frees_windows: bool = False  # the hybrid manager: a local layer keeps only its window
    frees_chunks: bool = False  # Llama 4's local attention
    checks_chunks: bool = False  # the start counts on their being freed, even if they are not
    pads_up_to: float = 1  # kinds of layers whose numbers differ by less make one group each
    reserves_null_block: bool = False
    # config/vllm.py, max_in_flight_tokens: a window also holds the tokens of the steps under way
    counts_steps_in_flight: bool = False
    caches_states: bool = False  # prefix caching is on by default for linear attention too
    cached_states: int = 2  # how many states a request then holds in each layer
    # config/cache.py
    block_size: int = 16
    utilization: float = 0.9
    # v1/worker/gpu_worker.py and gpu_model_runner.py
    counts_graphs: bool = False
    fills_encoder_cache: bool = False  # the profiler pads its item to the whole encoder budget
    sorts_logits: bool = True  # for top-p, where FlashInfer is not installed
    drops_unused_encoder: bool = False
    # model_executor/layers/quantization
    has_bitsandbytes: bool = True
    streams_fp8: bool = False  # before, all weights were first loaded unquantised


CHANGES: dict[str, dict[str, Any]] = {
    "0.8.3": {"start_checks": "layers"},
    "0.9.1": {"frees_windows": True},
    "0.10.0": {"frees_chunks": True},
    "0.10.1": {"frees_chunks": False, "checks_chunks": True},
    "0.11.0": {"fills_encoder_cache": True},
    "0.12.0": {"pads_up_to": 1.25},
    "0.13.0": {"fills_encoder_cache": False, "streams_fp8": True},
    "0.14.0": {"start_checks": "first group", "frees_chunks": True},
    "0.15.0": {"drops_unused_encoder": True},
    "0.17.0": {"sorts_logits": False},
    "0.18.0": {"pads_up_to": 1.5},
    "0.19.0": {"start_checks": "groups"},
    "0.20.0": {"utilization": 0.92, "counts_graphs": True},
    "0.26.0": {"counts_steps_in_flight": True},
    "0.28.0": {"caches_states": True, "has_bitsandbytes": False},
    "0.29.0": {"reserves_null_block": True},
    "0.34.0": {"block_size": 64},
    "0.35.0": {"cached_states": 3},
}


@cache
def rules_of(release: Release) -> Rules:
    rules = Rules()
    for name, changes in CHANGES.items():
        if Version(name) <= release.version:
            rules = replace(rules, **changes)
    return rules
