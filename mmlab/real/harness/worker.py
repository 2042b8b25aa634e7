"""Builds the model on the meta device as vLLM's workers do, and runs its KV cache arithmetic.

This is a script for the listener. No kernel runs, so the memory that is left is an input.
"""

import bisect
import importlib
import re
from typing import Any
from unittest import mock

from configure import configure, runs_v0
from machine import fill, find

_MIB = 2**20
_AMPLE_MIB = 2**26


def _join_groups(config: Any, stage: int) -> None:
    """Set up process groups that only report their size, since nothing is ever sent."""
    parallel = config.parallel_config
    state = importlib.import_module("vllm.distributed.parallel_state")
    tensor, data = parallel.tensor_parallel_size, parallel.data_parallel_size
    sizes = {"_TP": tensor, "_ETP": tensor, "_DP": data, "_EP": tensor * data}
    sizes["_PP"] = parallel.pipeline_parallel_size
    sizes["_DCP"] = getattr(parallel, "decode_context_parallel_size", 1)
    for name in ("_WORLD", "_PCP", *sizes):
        size, rank = sizes.get(name, 1), stage if name == "_PP" else 0
        group = mock.MagicMock(world_size=size, rank_in_group=rank, rank=rank, local_rank=0)
        group.is_first_rank, group.is_last_rank = rank == 0, rank == size - 1
        group.device_group.size.return_value, group.device_group.rank.return_value = size, rank
        setattr(state, name, group)


def _stand_in_for_the_gpu() -> None:
    """Mock the kernels and streams that layers look up when they are built. None is ever used."""
    import torch

    importlib.import_module("vllm._custom_ops")  # first, as it checks which kernels exist
    lookup = type(torch.ops._C).__getattr__

    def any_kernel(namespace: Any, name: str) -> Any:
        try:
            return lookup(namespace, name)
        except AttributeError:
            if not namespace.name.endswith("_C") or name.startswith("__"):
                raise
            return mock.MagicMock()

    type(torch.ops._C).__getattr__ = any_kernel
    for name in ("Stream", "Event", "current_stream", "get_device_properties"):
        setattr(torch.cuda, name, mock.MagicMock())
    meta: Any = lambda *_: "meta"  # noqa: E731
    torch.cuda.current_device = torch.accelerator.current_device_index = meta


def _build(config: Any) -> Any:
    import torch

    loader = "model_executor.model_loader"
    build = find("initialize_model", f"{loader}.utils") or find(
        "_initialize_model", f"{loader}.loader"
    )
    config.compilation_config.static_forward_context.clear()
    torch.set_default_dtype(config.model_config.dtype)
    with torch.device("meta"):
        return build(vllm_config=config)


def _layers(config: Any) -> Any:
    """Return each layer's cache specification, as the model runner reports it to the engine."""
    platform = find("current_platform", "platforms")
    if hasattr(type(platform), "update_block_size_for_backend"):
        platform.update_block_size_for_backend(config)
    for name in ("get_kv_cache_layer_configs", "get_kv_cache_spec"):
        if ask := find(name, "v1.worker.gpu.attn_utils"):
            return ask(config)
    dtypes = find("STR_DTYPE_TO_TORCH_DTYPE", "utils.torch_utils", "utils")
    runner = mock.MagicMock(vllm_config=config, shared_kv_cache_layers={}, **{
        name: value for name, value in vars(config).items() if name.endswith("_config")
    })  # fmt: skip
    runner.kv_cache_dtype = dtypes.get(config.cache_config.cache_dtype, config.model_config.dtype)
    runner.attention_chunk_size = getattr(config.model_config, "attention_chunk_size", None)
    return find("GPUModelRunner", "v1.worker.gpu_model_runner").get_kv_cache_spec(runner)


def _plan(config: Any, stages: list[Any], available: int) -> list[str]:
    """Return the engine's log for `available` bytes per GPU. It raises if that is too little."""
    lines: list[str] = []

    def log(message: str, *values: Any, **_: Any) -> None:
        lines.append(message % values)

    core = mock.MagicMock(vllm_config=config)
    executor = core.model_executor
    for name in ("get_kv_cache_specs", "get_kv_cache_layer_configs"):
        getattr(executor, name).side_effect = lambda: [dict(layers) for layers in stages]
    executor.determine_available_memory.return_value = [available] * len(stages)
    executor.extensible_kv_cache_unsupported_reason.return_value = None  # CUDA's drivers have it
    if layouts := find("get_supported_kv_cache_layouts", "v1.attention.backends.utils"):
        attention = config.compilation_config.static_forward_context.values()
        backends = {layer.get_attn_backend() for layer in attention if hasattr(layer, "impl")}
        names = [layout.name for layout in layouts(backends)]
        executor.get_supported_kv_cache_layouts.return_value = [names] * len(stages)
    logger = mock.Mock(info=log, info_once=log)
    # Early releases change max_model_len when they refuse, so it is restored.
    length = mock.patch.object(
        config.model_config, "max_model_len", config.model_config.max_model_len
    )
    with mock.patch("vllm.v1.core.kv_cache_utils.logger", logger), length:
        fill(
            find("EngineCore", "v1.engine.core")._initialize_kv_caches,
            self=core,
            vllm_config=config,
        )
    return lines


def _least_mib(config: Any, stages: list[Any], guess: int) -> int:
    """Return the smallest KV cache with which vLLM starts. A right guess saves the search."""

    def starts(mebibytes: int) -> bool:
        try:
            _plan(config, stages, mebibytes * _MIB)
        except ValueError:
            return False
        return True

    if starts(guess) and not starts(guess - 1):
        return guess
    return bisect.bisect_left(range(_AMPLE_MIB), True, key=starts)


def _measure(config: Any, deployment: dict[str, Any]) -> dict[str, Any]:
    stages, weights, cache = [], [], config.cache_config
    for stage in range(config.parallel_config.pipeline_parallel_size):
        _join_groups(config, stage)
        parameters = _build(config).parameters()
        weights.append(sum(weight.numel() * weight.element_size() for weight in parameters))
        stages.append(_layers(config))
    available = getattr(cache, "kv_cache_memory_bytes", None) or deployment["available"]
    try:
        log = " ".join(_plan(config, stages, available or _AMPLE_MIB * _MIB))
    except ValueError as error:
        return {"cache_error": f"ValueError: {error}"}
    logged = re.search(r"per request: ([\d.]+)x", log)
    assert logged, "vLLM planned no KV cache"
    utilization = getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization)
    return {
        "weights": max(weights),
        "utilization": utilization,
        "least_mib": _least_mib(config, stages, deployment["guessed_mib"]),
        "concurrency": float(logged[1]),
    }


def answer(deployment: dict[str, Any]) -> dict[str, Any]:
    """Return one GPU's weights, the smallest KV cache that starts, and the memory utilization.

    `concurrency` is what vLLM logs for the deployment's `available` bytes. A failure is returned as
    `cache_error` if it is the KV cache's, and else as `build_error`, which a stand-in may cause.
    """
    try:
        config = configure(deployment)[1]
        if runs_v0():
            return {}
        _stand_in_for_the_gpu()
        with find("set_current_vllm_config", "config")(config):
            return _measure(config, deployment)
    except Exception as error:
        return {"build_error": f"{type(error).__name__}: {error}"}
