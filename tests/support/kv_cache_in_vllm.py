"""Measures one GPU's weights and KV cache with vLLM's own model classes on the meta device.

The harness runs this inside a release, and gives it the globals `deployment` and `reply`.
"""

import bisect
import contextlib
import importlib
import os
import re
import traceback
from typing import Any, NoReturn
from unittest import mock

from api_server import Reply, configure
from machine import fill, find


def _join_groups(config: Any, tensor: int, pipeline: int, stage: int) -> None:
    """Set up process groups that only report their size, since nothing is ever sent."""
    parallel = config.parallel_config
    state = importlib.import_module("vllm.distributed.parallel_state")
    parallel.tensor_parallel_size, parallel.pipeline_parallel_size = tensor, pipeline
    sizes = {"_TP": tensor, "_EP": tensor, "_ETP": tensor, "_PP": pipeline}
    for name in ("_WORLD", "_DP", "_DCP", "_PCP", *sizes):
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


def _measure(config: Any, tensor: int, pipeline: int, available: int) -> dict[str, Any]:
    stages, weights = [], []
    for stage in range(pipeline):
        _join_groups(config, tensor, pipeline, stage)
        parameters = _build(config).parameters()
        weights.append(sum(weight.numel() * weight.element_size() for weight in parameters))
        stages.append(_layers(config))

    def starts(mebibytes: int) -> bool:
        with contextlib.suppress(ValueError):
            return bool(_plan(config, stages, mebibytes * 2**20))
        return False

    logged = re.search(r"per request: ([\d.]+)x", " ".join(_plan(config, stages, available)))
    assert logged
    return {
        "weights": max(weights),
        "least_mib": bisect.bisect_left(range(available // 2**20), True, key=starts),
        "concurrency": float(logged[1]),
    }


def run_kv_cache(deployment: dict[str, Any], reply: Reply) -> NoReturn:
    """Reply with the weights' bytes, the smallest cache that starts, and the logged concurrency."""
    try:
        config = configure(deployment, {})[1]
        config.cache_config.enable_extensible_kv_cache = False  # it asks a real GPU's allocator
        # It is checked against the RAM of this machine.
        config.cache_config.swap_space = config.cache_config.swap_space_bytes = 0
        _stand_in_for_the_gpu()
        with find("set_current_vllm_config", "config")(config):
            reply(_measure(config, **deployment["kv_cache"]))
    except BaseException:
        reply({"could_not_run": traceback.format_exc()[-1500:]})
    finally:
        os._exit(0)


run_kv_cache(deployment, reply)  # noqa: F821
