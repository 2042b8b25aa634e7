"""Checks the quantization of the weights and the KV cache against the checkpoint and the GPU."""

import re
from collections.abc import Iterator

from mmlab.core.errors import NotCovered
from mmlab.core.finding import Finding, not_checked
from mmlab.core.flags import read_value
from mmlab.core.messages import say
from mmlab.core.release_facts import fact, has_check
from mmlab.models.model import Model, stored_dtype
from mmlab.models.shape import bits_in, shape_of
from mmlab.models.weights import DTYPE_BYTES
from mmlab.simulate.command.refusal import (
    leave_out,
    listed,
    refusal,
    serve_with,
    unchecked_effect,
    unchecked_start,
)
from mmlab.simulate.server import Server

_CODE = "quantization-unsupported"
_AT_LOADING = ("fp8", "bitsandbytes")  # these can quantize a plain checkpoint
_FORMATS = (*_AT_LOADING, "awq", "gptq", "compressed-tensors", "modelopt")
# Qwen's checkpoints are what their names say. Others' "AWQ" or "FP8" may be in any format.
_QWEN_NAME = re.compile(r"(?:\AQwen/|\A[/.~].*/|\A)Qwen[^/]*-(AWQ|GPTQ|FP8)(?:-Int\d)?/?\Z")


def has_own_config(model: Model) -> bool:
    return model.folder is not None and (model.folder / "config.json").is_file()


def checkpoint_method(model: Model) -> str | None:
    """Return how a checkpoint is quantized: "" if it is not, and None if that is not known."""
    if model.folder and model.config and has_own_config(model):
        key = "quantization_config"
        settings = model.config.get(key) or model.text_config.get(key)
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


def _checkpoint_finding(model: Model, asked: str) -> Finding | None:
    """Return the finding for a --quantization that does not, or may not, suit the checkpoint."""
    stored, wanted = checkpoint_method(model), _format(asked)
    is_plain = stored == "" or (stored is None and not bits_in(model.name))
    if (is_plain and asked in _AT_LOADING) or (wanted and wanted == stored):
        return None
    if wanted and stored == "":
        why = say("command.not-quantized", method=asked)
    elif wanted and stored and _format(stored):
        why = say("command.other-method", method=asked, stored=stored)
    else:
        what = say("command.method-unknown", method=asked)
        return not_checked(what, fix=say("command.let-vllm-choose"))
    return refusal(_CODE, why, leave_out("quantization"))


def _kernel_findings(server: Server, methods: list[str], is_asked: bool) -> Iterator[Finding]:
    """Yield what stops all of the methods among which vLLM chooses."""
    deployment, gpu, method = server.deployment, server.known_gpu, methods[0]
    needs = [need for name in methods if (need := fact("quantization", name, server.release))]
    if not needs:
        return
    without_flag = [leave_out("quantization")] if is_asked else []
    usable = [need for need in needs if not gpu or divmod(need["capability"], 10) <= gpu.capability]
    if gpu and not usable:
        least = min(need["capability"] for need in needs) / 10
        has = float("{}.{}".format(*gpu.capability))
        why = say("command.capability", method=method, least=least, gpu=gpu.name, capability=has)
        changes = [] if checkpoint_method(server.model) else without_flag
        yield refusal(_CODE, why, *changes)
        return
    dtypes = sorted({dtype for need in usable for dtype in need["dtypes"]})
    dtype: str | None = deployment.asked_dtype
    if dtype == "auto" and "bfloat16" not in dtypes and server.gpu.has_bfloat16:
        dtype = stored_dtype(server.model.config) if has_own_config(server.model) else None
        if not dtype:
            what = say("command.stored-dtype", method=method, release=server.release.name)
            yield not_checked(what, fix=say("command.let-vllm-choose"))
    if dtype in DTYPE_BYTES and dtype not in dtypes:
        why = say("command.method-dtype", method=method, dtype=dtype, dtypes=listed(dtypes))
        yield refusal("dtype-refused", why, *without_flag, serve_with(deployment, dtype=dtypes[0]))


def _weight_findings(server: Server) -> Iterator[Finding]:
    flags, model, gpu = server.deployment.other_flags, server.model, server.known_gpu
    if asked := str(read_value(flags.get("quantization")) or "").lower():
        if not fact("names quantization", asked, server.release):
            return  # check_flags refuses it
        if mismatch := _checkpoint_finding(model, asked):
            yield mismatch
        else:
            yield from _kernel_findings(server, [asked], is_asked=True)
    elif "quantization_config" in model.config or bits_in(model.name):
        stored = checkpoint_method(model)
        is_new_format = "fp4" in model.name.lower()
        if stored and _format(stored) and not fact("names quantization", stored, server.release):
            why = say("command.no-such-method", release=server.release.name, method=stored)
            yield refusal(_CODE, why, is_certain=bool(server.deployment.vllm))
        elif stored and fact("quantization", stored, server.release) and not is_new_format:
            yield from _kernel_findings(server, [stored, f"{stored}_marlin"], is_asked=False)
        elif stored != "" and gpu and gpu.capability < ((10, 0) if is_new_format else (8, 0)):
            yield unchecked_start(say("command.checkpoint-kernels", gpu=gpu.name))


def _half_cache_findings(server: Server, cache_dtype: str) -> Iterator[Finding]:
    """Yield a float16 or bfloat16 KV cache that differs from the model's dtype, or may differ."""
    dtype: str | None = server.deployment.asked_dtype
    if dtype == "auto" and server.family.has_formula and server.gpu.has_bfloat16:
        dtype = stored_dtype(server.model.config)
    if dtype == cache_dtype:
        return
    if dtype in DTYPE_BYTES and has_check("cache dtype", server.release):
        why = say("command.cache-dtype", cache=cache_dtype, dtype=dtype)
        yield refusal("dtype-refused", why, leave_out("kv_cache_dtype"))
    else:
        yield unchecked_effect(say("command.other-cache-dtype", cache=cache_dtype))


def _fp8_cache_findings(server: Server, cache_dtype: str) -> Iterator[Finding]:
    """Yield an fp8 KV cache for which the usual attention backend has no kernels on this GPU."""
    release, capability = server.release, server.gpu.capability
    if release.v0 == "ignored":  # Triton, which bidirectional attention may need, needs Ada
        is_supported = capability >= ((8, 9) if server.family.bidirectional(release) else (8, 0))
    else:  # FlashAttention alone is tried, and at first it takes fp8 only on Hopper
        supported = [(9, 0)] if release.v0_below_ampere else [(9, 0), (10, 0)]
        is_supported = capability in supported and cache_dtype != "fp8_e5m2"
    if is_supported:
        return
    values = {"release": release.name, "cache": cache_dtype, "gpu": server.gpu.name}
    if server.deployment.use_v1 and release.v0 == "runs" and capability < (9, 0):
        why = say("command.cache-needs-v0", **values)
        yield refusal("flag-refused", why, leave_out("kv_cache_dtype"))
    else:
        yield unchecked_effect(say("command.cache-kernels", **values))


def check_quantization(server: Server) -> Iterator[Finding]:
    """Yield a quantization that the checkpoint, the GPU or the dtype does not allow."""
    yield from _weight_findings(server)
    cache_dtype = server.deployment.other_flags.get("kv_cache_dtype")
    if cache_dtype in ("float16", "bfloat16"):
        yield from _half_cache_findings(server, cache_dtype)
    elif cache_dtype in ("fp8", "fp8_e4m3", "fp8_e5m2") and server.known_gpu:
        yield from _fp8_cache_findings(server, cache_dtype)
