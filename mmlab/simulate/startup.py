"""Whether a server starts, and what it settles before any request."""

from collections.abc import Iterator
from typing import Any

from packaging.version import Version

from mmlab.core.behaviour import Limits
from mmlab.core.finding import Finding, finding
from mmlab.core.messages import say
from mmlab.core.releases import first_with
from mmlab.simulate import recorded
from mmlab.simulate.limits import (
    UNKNOWN_LENGTH,
    gpu_notes,
    limits_of,
    max_num_seqs,
    needs_whole_prompts,
)
from mmlab.simulate.server import Server
from mmlab.simulate.simulation import Startup

# Flags that came later than 0.8.0, each with the release rule that says who has it.
LATER_FLAGS = {
    "interleave_mm_strings": "has_interleave_flag",
    "media_io_kwargs": "has_media_io_flag",
    "performance_mode": "has_performance_mode",
    "trust_request_mm_kwargs": "has_trust_kwargs_flag",
    "encoder_cache_size": "has_encoder_cache_flag",
}
# These dropped sliding_window_pattern from Gemma 3's config class.
_TRANSFORMERS_WITHOUT_PATTERN = (Version("4.53.0"), Version("4.53.1"))
_CONFIG_OVERRIDES = ("hf_overrides", "rope_scaling", "hf_config_path")


def _no_start(code: str, why: str, error: str) -> Finding:
    return finding(code, f"vLLM does not start: {why}", outcome="error", error=error)


def refused_flags(server: Server) -> list[str]:
    lacking = [name for name, rule in LATER_FLAGS.items() if not getattr(server.release, rule)]
    given = server.deployment.flags() if lacking else {}
    return [name for name in lacking if name in given]


def _flag_findings(server: Server) -> Iterator[Finding]:
    if server.deployment.use_v1 is False and server.release.v0 == "refused":
        why = f"VLLM_USE_V1 is 0, and {server.release.name} has no V0 engine any more."
        yield _no_start("flag-refused", why, "AssertionError")
    for name in refused_flags(server)[:1]:
        flag = f"--{name.replace('_', '-')}"
        why = f"{server.release.name} has no {flag}, which came in {first_with(LATER_FLAGS[name])}."
        yield _no_start("flag-refused", why, say("vllm.unknown-flag", flag=flag))


def _stored_dtype(config: dict[str, Any]) -> str | None:
    stored = config.get("torch_dtype") or config.get("dtype")
    return stored if isinstance(stored, str) else None


def _refuses_float16(server: Server) -> bool:
    return server.model.config.get("model_type") in server.release.refuses_float16


def _dtype(server: Server) -> str | None:
    model, rule = server.model, server.release.auto_dtype
    if server.deployment.asked_dtype != "auto":
        return server.deployment.asked_dtype
    if not model.config:
        return None
    top, text = _stored_dtype(model.config), _stored_dtype(model.text_config)
    stored = (text if rule == "text config" else top or text) or "float32"
    if rule == "first valid":
        usable = {"bfloat16": server.gpu.has_bfloat16, "float16": not _refuses_float16(server)}
        if usable.get(stored):
            return stored
        return next((name for name, works in usable.items() if works), "float32")
    if stored == "float32" or (rule == "fallback" and not server.gpu.has_bfloat16):
        return "float16"
    return stored


def _dtype_findings(server: Server, dtype: str | None) -> Iterator[Finding]:
    release = server.release.name
    if dtype == "float16" and _refuses_float16(server):
        error = say("vllm.float16-refused", model_type=server.model.config["model_type"])
        yield _no_start("dtype-refused", f"{release} refuses float16 for this model.", error)
    elif dtype == "bfloat16" and not server.gpu.has_bfloat16:
        why = f"the dtype is bfloat16, which the {server.gpu.name} lacks."
        yield _no_start("dtype-refused", why, say("vllm.no-bfloat16"))
    elif dtype == "float16" and server.family.float16_overflows:
        is_chosen = server.deployment.asked_dtype == "auto"
        who = f"vLLM {release} chooses float16 by itself" if is_chosen else "The dtype is float16"
        yield finding(
            "float16-overflow",
            f"{who}, in which {server.family.title} overflows and writes empty text.",
            evidence="Its activations pass 65504, the logits turn NaN, and every token is <pad>.",
        )


def depends_on_transformers(server: Server) -> bool:
    """Whether this model and release rely on a key that some transformers releases dropped."""
    text = server.model.text_config
    return (
        text.get("model_type") == "gemma3_text"
        and "sliding_window_pattern" not in text
        and server.release.without_window_pattern != "keeps"
    )


def _keeps_local_attention(server: Server) -> bool | None:
    if server.model.text_config.get("model_type") != "gemma3_text":
        return None
    is_dropped = server.transformers in _TRANSFORMERS_WITHOUT_PATTERN
    return not (is_dropped and depends_on_transformers(server))


def _attention_findings(server: Server) -> Iterator[Finding]:
    transformers = f"transformers {server.transformers}"
    if _keeps_local_attention(server) is not False:
        if problem := server.family.config_problem(server.model.text_config):
            message = "The model's config.json has lost its local attention settings."
            yield finding("attention-config", message, evidence=problem, how="model files")
    elif server.release.without_window_pattern == "crashes":
        why = f"{transformers} has no sliding_window_pattern."
        yield _no_start("attention-config", why, say("vllm.no-pattern"))
    else:
        yield finding(
            "attention-config",
            f"With {transformers}, vLLM {server.release.name} does not recognise Gemma 3's local "
            "layers, so the output loops or is empty.",
            evidence="Without sliding_window_pattern, 5 layers in 6 get RoPE theta 1e6, not 1e4.",
        )


def _length_findings(server: Server) -> Iterator[Finding]:
    deployment, own = server.deployment, server.model.context_length
    asked = deployment.max_model_len
    is_overridden = deployment.allow_long_max_model_len or any(
        name in deployment.other_flags for name in _CONFIG_OVERRIDES
    )
    if asked and own and asked > own and not is_overridden:
        why = f"--max-model-len is {asked}, and the model's own context length is {own}."
        error = say("vllm.longer-than-model", length=asked)
        yield _no_start("max-model-len-too-large", why, error)


def _batch_findings(server: Server, limits: Limits) -> Iterator[Finding]:
    batch, length, seqs = limits.batch, limits.max_model_len, max_num_seqs(server)
    has = f"--max-num-batched-tokens is {batch}"
    seqs_give_way = (
        server.release.default_seqs == "within batch" and not server.deployment.max_num_seqs
    )
    if needs_whole_prompts(server) and batch < length < UNKNOWN_LENGTH:
        why = f"{has}. Without chunked prefill it must be at least --max-model-len, {length}."
        error = say("vllm.batch-under-length", batch=batch, length=length)
        yield _no_start("batch-too-small", why, error)
    elif limits.runs_v0:
        return
    elif batch < seqs and not seqs_give_way:
        why = f"{has}, and must be at least --max-num-seqs, {seqs}."
        yield _no_start(
            "batch-too-small", why, say("vllm.batch-under-seqs", batch=batch, seqs=seqs)
        )
    elif limits.whole_items and (item := limits.largest_item) > batch:
        why = f"{has}, and must hold the largest {limits.largest_modality}, of {item} tokens."
        yield _no_start("item-over-batch", why, say("vllm.item-over-batch", item=item, batch=batch))


def start(server: Server) -> Startup:
    (limits, items), dtype = limits_of(server), _dtype(server)
    findings = [
        *_flag_findings(server),
        *_dtype_findings(server, dtype),
        *_attention_findings(server),
        *_length_findings(server),
        *_batch_findings(server, limits),
    ]
    real = recorded.recall(server, recorded.start_question(server)) or {}
    if real.get("error") and all(each.outcome == "ok" for each in findings):
        findings.append(recorded.real_finding(server, "error", real["error"]))
    notes = gpu_notes(server)
    if not server.family.has_formula and limits.profiled and limits.largest_item:
        notes += (f"The profiler's largest item is from a real run of vLLM {server.release.name}.",)
    return Startup(limits, items, dtype, _keeps_local_attention(server), tuple(findings), notes)
