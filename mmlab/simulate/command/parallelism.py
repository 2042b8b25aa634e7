"""Checks whether the model can be split as the flags ask, and whether there are enough GPUs."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from mmlab.core.errors import NotCovered
from mmlab.core.finding import Finding, not_checked
from mmlab.core.flags import read_value
from mmlab.core.gpus import gpu_count, is_slice
from mmlab.core.messages import Text, say
from mmlab.core.release_facts import fact, has_check
from mmlab.models.shape import Shape, shape_of, size
from mmlab.simulate.command.quantization import checkpoint_method
from mmlab.simulate.command.refusal import leave_out, refusal, serve_with, short, unchecked_start
from mmlab.simulate.command.variables import variable
from mmlab.simulate.server import Server

_FP8_BLOCK = 128
# The sizes that split one copy of the model, and those that multiply into the number of GPUs.
_MODEL_SPLITS = ("tensor_parallel_size", "pipeline_parallel_size", "decode_context_parallel_size")
_GPU_FACTORS = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")


def _parallel_size(flags: Mapping[str, Any], name: str) -> int:
    """Return a parallel size, which is 1 where it is not given or vLLM refuses it."""
    value = read_value(flags.get(name))
    is_whole = isinstance(value, (int, float)) and value % 1 == 0
    return int(value) if is_whole and value > 1 else 1


def _visible_gpus(server: Server) -> tuple[int | None, str]:
    """Return how many GPUs vLLM can see, or None if that is not known, and what says so."""
    for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
        devices = variable(server.deployment, name)
        if devices is not None and devices != "all":
            usable = re.findall(r"(?:^|,) *((?:\d|GPU-|MIG-)[^,]*)", devices)
            return len(set(usable)), f"{name}={short(devices)}"
    gpu = server.deployment.gpu or ""
    return gpu_count(gpu), gpu


def _gpu_findings(server: Server) -> Iterator[Finding]:
    flags = server.deployment.other_flags
    needed = math.prod(_parallel_size(flags, name) for name in _GPU_FACTORS)
    nodes = _parallel_size(flags, "nnodes")
    if needed % nodes:
        why = say("command.nodes", gpus=needed, nodes=nodes)
        yield refusal("parallel-size", why, leave_out("nnodes"))
    if needed > 1 and is_slice(server.deployment.gpu or ""):
        yield unchecked_start(say("command.across-slices"))
    visible, source = _visible_gpus(server)
    if visible is None or visible >= needed // nodes or "data_parallel_size_local" in flags:
        return
    values = {"needed": needed // nodes, "visible": visible, "source": source}
    if not visible:
        why = say("command.no-gpu-visible", source=source)
        yield refusal("gpu-unavailable", why, fix=say("command.show-more-gpus"))
    elif "ray" in (flags.get("distributed_executor_backend"), flags.get("data_parallel_backend")):
        yield not_checked(say("command.ray-cluster", **values), fix=say("command.ray-status"))
    else:
        why = say("command.too-few-gpus", **values)
        yield refusal("parallel-size", why, fix=say("command.show-more-gpus"))


def _why_no_split(shape: Shape, tensor: int) -> Text | None:
    heads = size(shape.text, "num_attention_heads", tensor)
    kv_heads = size(shape.text, "num_key_value_heads", heads)
    if heads % tensor:
        return say("command.heads", heads=heads, size=tensor)
    if kv_heads % tensor and tensor % kv_heads:
        return say("command.kv-heads", heads=kv_heads, size=tensor)
    if (linear_heads := size(shape.text, "linear_num_key_heads", tensor)) % tensor:
        return say("command.heads", heads=linear_heads, size=tensor)
    return None


def _tensor_findings(server: Server, shape: Shape, tensor: int) -> Iterator[Finding]:
    deployment, flags = server.deployment, server.deployment.other_flags
    if why := _why_no_split(shape, tensor):
        smaller = [n for n in (16, 8, 4, 2, 1) if n < tensor and not _why_no_split(shape, n)]
        changes = [serve_with(deployment, tensor_parallel_size=n) for n in smaller]
        heads = size(shape.text, "num_attention_heads", tensor)
        error = say("vllm.heads", heads=heads, size=tensor) if heads % tensor else None
        yield refusal("parallel-size", why, *changes, is_certain=not shape.doubt, error=error)
        return
    is_encoder_split = flags.get("mm_encoder_tp_mode") != "data" and server.family.key != "gemma4"
    if tensor.bit_count() > 1 or (is_encoder_split and shape.encoder_heads % tensor):
        yield unchecked_start(say("command.other-layers", size=tensor))
    expert_size = size(shape.text, "moe_intermediate_size", 0)
    if (
        expert_size // tensor % _FP8_BLOCK
        and not read_value(flags.get("enable_expert_parallel"))
        and checkpoint_method(server.model) == "fp8"
        and has_check("fp8 blocks", server.release)
        and not has_check("smaller fp8 blocks", server.release)
        and server.family.key.startswith("qwen")  # whose FP8 checkpoints have such blocks
    ):
        why = say("command.fp8-blocks", size=tensor, share=expert_size // tensor, block=_FP8_BLOCK)
        yield refusal("parallel-size", why, serve_with(deployment, enable_expert_parallel=True))


def _split_findings(server: Server, shape: Shape) -> Iterator[Finding]:
    flags, is_certain = server.deployment.other_flags, not shape.doubt
    tensor, pipeline, context = (_parallel_size(flags, name) for name in _MODEL_SPLITS)
    if tensor > 1:
        yield from _tensor_findings(server, shape, tensor)
    features = fact("architectures", server.model.architecture, server.release)
    layers = size(shape.text, "num_hidden_layers", pipeline)
    if pipeline > 1 and features is not None and "pipeline" not in features:
        why = say("command.no-pipeline", release=server.release.name)
        yield refusal("parallel-size", why, leave_out("pipeline_parallel_size"))
    elif pipeline > layers:
        why = say("command.too-many-stages", layers=layers, size=pipeline)
        change = leave_out("pipeline_parallel_size")
        yield refusal("parallel-size", why, change, is_certain=is_certain)
    kv_heads = size(shape.text, "num_key_value_heads", 1)
    is_latent = "kv_lora_rank" in shape.text  # such attention has one KV head
    if context > 1 and (tensor % context or (not is_latent and context * kv_heads > tensor)):
        why = say("command.context-parallel", size=context, tensor=tensor, heads=kv_heads)
        change = leave_out("decode_context_parallel_size")
        yield refusal("parallel-size", why, change, is_certain=is_certain)
    if read_value(flags.get("enable_expert_parallel")) is True and not shape.has_experts:
        change = leave_out("enable_expert_parallel")
        yield refusal("parallel-size", say("command.no-experts"), change, is_certain=is_certain)


def check_parallelism(server: Server) -> Iterator[Finding]:
    """Yield the parallel sizes that the model or the number of GPUs does not allow."""
    flags = server.deployment.other_flags
    yield from _gpu_findings(server)
    names = [name for name in _MODEL_SPLITS if _parallel_size(flags, name) > 1]
    if read_value(flags.get("enable_expert_parallel")) is True:
        names.append("enable_expert_parallel")
    if not names:
        return
    try:
        shape = shape_of(server.model)
    except NotCovered as reason:
        given = server.deployment.spell({name: flags[name] for name in names})
        what = say("command.split-unknown", flags=given, reason=reason.args[0])
        yield not_checked(what, fix=say("command.give-the-config"))
    else:
        yield from _split_findings(server, shape)
