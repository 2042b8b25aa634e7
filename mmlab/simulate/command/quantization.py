"""Checks the quantization of the weights and the KV cache against the checkpoint and the GPU."""

import re
from collections.abc import Iterator
from typing import Any

from mmlab.core.errors import NotCovered
from mmlab.core.finding import Finding, not_checked
from mmlab.core.flags import read_value
from mmlab.core.messages import say
from mmlab.core.release_facts import fact, has_check
from mmlab.models.model import Model
from mmlab.models.shape import bits_in, shape_of
from mmlab.simulate.command.refusal import leave_out, listed, refusal, serve_with
from mmlab.simulate.server import Server

_CODE = "quantization-unsupported"
_AT_LOADING = ("fp8", "bitsandbytes")  # these can quantize a plain checkpoint
_FORMATS = (*_AT_LOADING, "awq", "gptq", "compressed-tensors", "modelopt")
# Qwen's checkpoints are what their names say. Others' "AWQ" or "FP8" may be in any format.
_QWEN_NAME = re.compile(r"(?:\AQwen/|\A[/.~].*/|\A)Qwen[^/]*-(AWQ|GPTQ|FP8)(?:-Int\d)?/?\Z")


def _own_config(model: Model) -> dict[str, Any] | None:
    has_file = model.folder is not None and (model.folder / "config.json").is_file()
    return model.config if has_file else None


def checkpoint_method(model: Model) -> str | None:
    """Return how a checkpoint is quantized: "" if it is not, and None if that is not known."""
    if model.folder and (config := _own_config(model)):
        settings = config.get("quantization_config") or model.text_config.get("quantization_config")
        if isinstance(settings, dict):
            return str(settings.get("quant_method") or "").lower() or None
        return None if any(model.folder.glob("*quant*.json")) else ""
    if named := _QWEN_NAME.search(model.name):
        return named[1].lower()
    try:
        shape = shape_of(model)
    except NotCovered:
        return None
    return None if shape.bits or shape.doubt else ""


def _format(method: str) -> str | None:
    """Return the checkpoint format that a method reads: awq for awq_marlin or auto_awq."""
    name = re.sub(r"\Aauto_|_marlin\Z|(?<=modelopt)_.*", "", method)
    return name if name in _FORMATS else None


def _checkpoint_finding(server: Server, asked: str) -> Finding | None:
    stored, model = checkpoint_method(server.model), server.model
    is_plain = stored == "" or (stored is None and not bits_in(model.name))
    if (is_plain and asked in _AT_LOADING) or (
        stored and _format(asked) == stored == _format(stored)
    ):
        return None
    if stored == "" and _format(asked):
        why = say("command.not-quantized", method=asked)
        return refusal(_CODE, why, leave_out("quantization"))
    if stored and _format(asked) and _format(stored):
        why = say("command.other-method", method=asked, stored=stored)
        return refusal(_CODE, why, leave_out("quantization"))
    return not_checked(
        say("command.method-unknown", method=asked), fix=say("command.let-vllm-choose")
    )


def _kernel_findings(server: Server, methods: list[str], is_asked: bool) -> Iterator[Finding]:
    """Yield what stops all of the methods among which vLLM chooses."""
    deployment, gpu, method = server.deployment, server.known_gpu, methods[0]
    needs = [need for name in methods if (need := fact("quantization", name, server.release))]
    if not needs:
        return
    usable = [need for need in needs if not gpu or divmod(need["capability"], 10) <= gpu.capability]
    if gpu and not usable:
        least = min(need["capability"] for need in needs) / 10
        has = float("{}.{}".format(*gpu.capability))
        why = say("command.capability", method=method, least=least, gpu=gpu.name, capability=has)
        changes = [leave_out("quantization")] * (is_asked and not checkpoint_method(server.model))
        yield refusal(_CODE, why, *changes)
        return
    dtypes = sorted({dtype for need in usable for dtype in need["dtypes"]})
    dtype, config = deployment.asked_dtype, _own_config(server.model) or {}
    if dtype == "auto" and "bfloat16" not in dtypes and server.gpu.has_bfloat16:
        dtype = config.get("torch_dtype") or config.get("dtype") or ""
        if not dtype:
            what = say("command.stored-dtype", method=method, release=server.release.name)
            yield not_checked(what, fix=say("command.let-vllm-choose"))
    if dtype in ("bfloat16", "float16", "float32") and dtype not in dtypes:
        why = say("command.method-dtype", method=method, dtype=dtype, dtypes=listed(dtypes))
        changes = [leave_out("quantization")] * is_asked + [serve_with(deployment, dtype=dtypes[0])]
        yield refusal("dtype-refused", why, *changes)


def _weight_findings(server: Server) -> Iterator[Finding]:
    flags, model, gpu = server.deployment.other_flags, server.model, server.known_gpu
    if asked := str(read_value(flags.get("quantization")) or "").lower():
        if fact("names quantization", asked, server.release):  # else check_flags refuses it
            mismatch = _checkpoint_finding(server, asked)
            yield from [mismatch] if mismatch else _kernel_findings(server, [asked], True)
    elif "quantization_config" in model.config or bits_in(model.name):
        stored = checkpoint_method(model)
        is_new_format = bool(re.search("fp4", model.name, re.IGNORECASE))
        if stored and _format(stored) and not fact("names quantization", stored, server.release):
            why = say("command.no-such-method", release=server.release.name, method=stored)
            yield refusal(_CODE, why, is_certain=bool(server.deployment.vllm))
        elif stored and fact("quantization", stored, server.release) and not is_new_format:
            yield from _kernel_findings(server, [stored, f"{stored}_marlin"], False)
        elif stored != "" and gpu and gpu.capability < ((10, 0) if is_new_format else (8, 0)):
            what = say("command.checkpoint-kernels", gpu=gpu.name)
            yield not_checked(what, fix=say("command.try-it"))


def _cache_findings(server: Server) -> Iterator[Finding]:
    deployment, release, gpu = server.deployment, server.release, server.known_gpu
    cache_dtype = str(deployment.other_flags.get("kv_cache_dtype"))
    if cache_dtype in ("float16", "bfloat16"):
        dtype = deployment.asked_dtype
        if dtype == "auto" and server.family.has_formula and server.gpu.has_bfloat16:
            dtype = str(server.model.config.get("torch_dtype") or server.model.config.get("dtype"))
        if (
            dtype in ("float16", "bfloat16", "float32")
            and dtype != cache_dtype
            and has_check("cache dtype", release)
        ):
            why = say("command.cache-dtype", cache=cache_dtype, dtype=dtype)
            yield refusal("dtype-refused", why, leave_out("kv_cache_dtype"))
        elif dtype != cache_dtype:
            yield not_checked(
                say("command.other-cache-dtype", cache=cache_dtype), fix=say("command.try-without")
            )
    elif cache_dtype in ("fp8", "fp8_e4m3", "fp8_e5m2") and gpu:
        if release.v0 != "ignored":  # FlashAttention alone is tried, and only on Hopper takes fp8
            is_supported = gpu.capability == (9, 0) or (
                gpu.capability == (10, 0) and not release.v0_below_ampere
            )
            is_supported = is_supported and cache_dtype != "fp8_e5m2"
        else:  # Triton, which bidirectional attention may need, takes it from Ada on
            is_supported = gpu.capability >= (
                (8, 9) if server.family.bidirectional(release) else (8, 0)
            )
        values = {"release": release.name, "cache": cache_dtype, "gpu": gpu.name}
        if (
            not is_supported
            and deployment.use_v1
            and release.v0 == "runs"
            and gpu.capability < (9, 0)
        ):
            why = say("command.cache-needs-v0", **values)
            yield refusal("flag-refused", why, leave_out("kv_cache_dtype"))
        elif not is_supported:
            yield not_checked(
                say("command.cache-kernels", **values), fix=say("command.try-without")
            )


def check_quantization(server: Server) -> Iterator[Finding]:
    """Yield a quantization that the checkpoint, the GPU or the dtype does not allow."""
    yield from _weight_findings(server)
    yield from _cache_findings(server)
