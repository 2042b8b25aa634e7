"""A stand-in for the engine core: the real scheduler, and a model that generates one token."""

import asyncio
import importlib
from typing import Any
from unittest import mock

from machine import fill, find

_BLOCK = 16
_MAX_TOKENS = 2**21
_IDLE_STEPS = 5  # a lone request that gets no tokens for this many steps never will


class _Ids(list[int]):
    def tolist(self) -> list[int]:  # 0.11.1 and 0.11.2 expect arrays
        return list(self)


def _cache_groups(kv: Any) -> list[Any]:
    """Return one full-attention layer, so small that the KV cache is never the limit."""
    import torch

    shape = {"block_size": _BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    if hasattr(kv, "ManagerConfig"):  # from 0.35.0
        manager = find("FullAttentionManager", "v1.core.single_type_kv_cache_manager")
        layer = kv.KVCacheLayerConfig(
            kv.ManagerConfig(manager, manager.Params()), kv.AttentionSpec(**shape)
        )
        return [kv.KVCacheGroup.from_layers({"layer": layer})]
    if not hasattr(kv, "KVCacheGroupSpec"):  # until 0.8.3 the scheduler takes no groups
        return []
    return [kv.KVCacheGroupSpec(["layer"], fill(kv.FullAttentionSpec, **shape, use_mla=False))]


def _build_scheduler(config: Any) -> Any:
    blocks = min(config.model_config.max_model_len, _MAX_TOKENS) // _BLOCK + 64
    cache = config.cache_config
    cache.block_size, cache.num_gpu_blocks, cache.enable_prefix_caching = _BLOCK, blocks, False
    config.scheduler_config.async_scheduling = False
    kv = importlib.import_module("vllm.v1.kv_cache_interface")
    groups = _cache_groups(kv)
    layout = fill(
        kv.KVCacheConfig, num_blocks=blocks, tensors={}, kv_cache_tensors=[], kv_cache_groups=groups
    )
    return fill(
        find("Scheduler", "v1.core.sched.scheduler", "v1.core.scheduler"),
        **{name: value for name, value in vars(config).items() if name.endswith("_config")},
        vllm_config=config,
        kv_cache_config=layout,
        structured_output_manager=find("StructuredOutputManager", "v1.structured_output")(config),
        block_size=_BLOCK,
        hash_block_size=_BLOCK,
        log_stats=False,
    )


def _budget(scheduler: Any) -> int:
    return int(
        min(scheduler.max_num_encoder_input_tokens, scheduler.encoder_cache_manager.cache_size)
    )


def largest_item(config: Any) -> int:
    """Return the profiler's largest item, which is the encoder budget for the smallest batch."""
    smallest: dict[str, Any] = {"max_num_encoder_input_tokens": 1, "encoder_cache_size": 1}
    with mock.patch.multiple(config.scheduler_config, **smallest):
        return _budget(_build_scheduler(config))


def _ranges(request: Any) -> list[list[int]]:
    features = getattr(request, "mm_features", None)
    positions = getattr(request, "mm_placeholders", None) or ()
    if features:
        positions = [feature.mm_position for feature in features]
    spans = (span if isinstance(span, dict) else vars(span) for span in positions)
    return [[span["offset"], span["length"]] for span in spans]


class Core:
    """Takes the place of AsyncLLM's client for the engine process."""

    current: "Core"

    def __init__(self, config: Any) -> None:
        Core.current = self
        self.scheduler = _build_scheduler(config)
        self.budget = _budget(self.scheduler)
        self.schedules = True
        self.generates = config.model_config.runner_type == "generate"
        self.arrived: asyncio.Future[Any] = asyncio.Future()
        self.resources = mock.Mock(engine_dead=False)
        self.engine_ranks_managed = [0]

    def __getattr__(self, name: str) -> Any:
        return mock.AsyncMock(return_value=None) if name.endswith("_async") else mock.MagicMock()

    async def get_supported_tasks_async(self) -> tuple[str, ...]:
        return ("generate",) if self.generates else ("embed",)

    async def get_output_async(self) -> None:
        await asyncio.Future()

    async def add_request_async(self, request: Any) -> None:
        self.arrived.set_result(request)

    def _model_output(self, request: Any, tokens: int, computed: int) -> Any:
        ids = [request.request_id] if tokens else []
        sampled = [0] if computed >= request.num_prompt_tokens else []
        return fill(
            find("ModelRunnerOutput", "v1.outputs"),
            req_ids=ids,
            req_id_to_index=dict.fromkeys(ids, 0),
            sampled_token_ids=[_Ids(sampled) for _ in ids],
            prompt_logprobs_dict={},
            pooler_output=[],
        )

    def _finishes(self, sent: Any) -> bool:
        """Return whether the scheduler gets through the whole prompt."""
        module = importlib.import_module("vllm.v1.request")
        request = fill(module.Request.from_engine_core_request, request=sent)
        self.scheduler.add_request(request)
        computed = idle = 0
        while computed < request.num_prompt_tokens and idle < _IDLE_STEPS:
            step = self.scheduler.schedule()
            tokens = step.total_num_scheduled_tokens
            computed, idle = computed + tokens, 0 if tokens else idle + 1
            self.scheduler.update_from_output(step, self._model_output(request, tokens, computed))
        self.scheduler.finish_requests(request.request_id, module.RequestStatus.FINISHED_ABORTED)
        self.scheduler.schedule()
        return idle < _IDLE_STEPS

    def observe(self, request: Any) -> dict[str, Any]:
        return {
            "outcome": "ok" if not self.schedules or self._finishes(request) else "hang",
            "ids": list(request.prompt_token_ids),
            "ranges": _ranges(request),
        }


def replace_engine_core() -> None:
    def make(*args: Any, **kwargs: Any) -> Core:
        return Core(kwargs.get("vllm_config") or args[0])

    module: Any = importlib.import_module("vllm.v1.engine.async_llm")
    module.EngineCoreClient = mock.Mock(make_client=make, make_async_mp_client=make)
    module.AsyncMPClient = make
    module.Executor = mock.Mock()


def keeps_local_attention(config: Any) -> bool | None:
    """Return whether any of Gemma 3's attention layers, built without weights, has a window."""
    text = config.model_config.hf_text_config
    if text.model_type != "gemma3_text":
        return None
    module: Any = importlib.import_module("vllm.model_executor.models.gemma3")
    heavy = ("QKVParallelLinear", "RowParallelLinear", "GemmaRMSNorm", "get_rope", "Attention")
    parts: dict[str, Any] = {name: mock.MagicMock() for name in heavy}
    with mock.patch.multiple(module, get_tensor_model_parallel_world_size=lambda: 1, **parts):
        for layer in range(6):
            fill(
                module.Gemma3Attention,
                config=text,
                hidden_size=text.hidden_size,
                num_heads=text.num_attention_heads,
                num_kv_heads=text.num_key_value_heads,
                head_dim=text.head_dim,
                max_position_embeddings=text.max_position_embeddings,
                prefix=f"model.layers.{layer}.self_attn",
            )
    return any(
        call.kwargs.get("per_layer_sliding_window") for call in parts["Attention"].call_args_list
    )
