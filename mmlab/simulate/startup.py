"""Whether a server starts, and what it settles before any request."""

import re
from collections.abc import Iterator

from mmlab.core.behaviour import Limits
from mmlab.core.finding import Finding, finding
from mmlab.core.messages import Text, say
from mmlab.core.releases import transformers_rules
from mmlab.core.request import Request
from mmlab.models.model import stored_dtype
from mmlab.simulate import recorded
from mmlab.simulate.command.checks import check_deployment
from mmlab.simulate.command.refusal import refusal
from mmlab.simulate.limits import (
    UNKNOWN_LENGTH,
    gpu_notes,
    limits_of,
    max_num_seqs,
    needs_whole_prompts,
)
from mmlab.simulate.server import Server
from mmlab.simulate.simulation import Startup

_CONFIG_OVERRIDES = ("hf_overrides", "rope_scaling", "hf_config_path")
# Published in float16, as most AWQ and GPTQ checkpoints of any model are.
_FLOAT16_NAME = re.compile(r"(?i)llava|awq|gptq|fp16")
_GEMMA4_OVERFLOW = "https://github.com/vllm-project/vllm/issues/40290"


def _refuses_float16(server: Server) -> bool:
    return server.model.config.get("model_type") in server.release.refuses_float16


def _dtype(server: Server) -> str | None:
    model, rule = server.model, server.release.auto_dtype
    if server.deployment.asked_dtype != "auto":
        return server.deployment.asked_dtype
    if not model.config:
        return None
    top, text = stored_dtype(model.config), stored_dtype(model.text_config)
    stored = (text if rule == "text config" else top or text) or "float32"
    if rule == "first valid":
        usable = {"bfloat16": server.gpu.has_bfloat16, "float16": not _refuses_float16(server)}
        if usable.get(stored):
            return stored
        return next((name for name, works in usable.items() if works), "float32")
    if stored == "float32" or (rule == "fallback" and not server.gpu.has_bfloat16):
        return "float16"
    return stored


def _why_float16(server: Server) -> Text:
    if server.deployment.asked_dtype == "auto":
        return say("startup.float16-chosen", release=server.release.name)
    return say("startup.float16-asked")


def _dtype_findings(server: Server, dtype: str | None) -> Iterator[Finding]:
    if dtype == "float16" and _refuses_float16(server):
        why = say("startup.float16-refused", release=server.release.name)
        error = say("vllm.float16-refused", model_type=server.model.config["model_type"])
        yield refusal("dtype-refused", why, error=error)
    elif dtype == "bfloat16" and not server.gpu.has_bfloat16:
        why = say("startup.no-bfloat16", gpu=server.gpu.name)
        yield refusal("dtype-refused", why, error=say("vllm.no-bfloat16"))
    elif dtype == "float16" and server.family.float16_overflows:
        message = say("startup.overflows", why=_why_float16(server), family=server.family.title)
        yield finding("float16-overflow", message, evidence=say("startup.overflow-evidence"))


def _is_trained_in_bfloat16(server: Server) -> bool:
    model = server.model
    if not model.folder and _FLOAT16_NAME.search(model.known_as):
        return False
    return "bfloat16" in (stored_dtype(model.config), stored_dtype(model.text_config))


def float16_findings(
    server: Server, startup: Startup, request: Request | None
) -> Iterator[Finding]:
    """Yield the risk of float16 for a model that does not overflow on every request."""
    if startup.dtype != "float16" or startup.fails or server.family.float16_overflows:
        return
    may_get_images = startup.limits.max_images and (request is None or request.media)
    if server.family.float16_overflows_with_images and may_get_images:
        yield finding(
            "float16-overflow",
            say("startup.gemma4-overflows", why=_why_float16(server)),
            evidence=say("startup.gemma4-overflow-evidence"),
            source=_GEMMA4_OVERFLOW,
        )
    elif _is_trained_in_bfloat16(server):
        message = say("startup.may-overflow", why=_why_float16(server))
        yield finding("float16-overflow", message, "warning")


def depends_on_transformers(server: Server) -> bool:
    """Return whether this model and release need a key that some transformers releases dropped."""
    text = server.model.text_config
    return (
        text.get("model_type") == "gemma3_text"
        and "sliding_window_pattern" not in text
        and server.release.without_window_pattern != "keeps"
    )


def _keeps_local_attention(server: Server) -> bool | None:
    if server.model.text_config.get("model_type") != "gemma3_text":
        return None
    if server.transformers and depends_on_transformers(server):
        return transformers_rules(server.transformers).has_sliding_window_pattern
    return True


def _attention_findings(server: Server) -> Iterator[Finding]:
    transformers = str(server.transformers)
    if _keeps_local_attention(server) is not False:
        if problem := server.family.config_problem(server.model.text_config):
            message = say("startup.config-lost-attention")
            yield finding("attention-config", message, evidence=problem, how="model files")
    elif server.release.without_window_pattern == "crashes":
        why = say("startup.no-window-pattern", transformers=transformers)
        yield refusal("attention-config", why, error=say("vllm.no-pattern"))
    else:
        release = server.release.name
        message = say("startup.attention-broken", transformers=transformers, release=release)
        yield finding("attention-config", message, evidence=say("startup.attention-evidence"))


def _length_findings(server: Server) -> Iterator[Finding]:
    deployment, context = server.deployment, server.model.context_length
    asked = deployment.max_model_len
    is_overridden = deployment.allow_long_max_model_len or any(
        name in deployment.other_flags for name in _CONFIG_OVERRIDES
    )
    if asked and context and asked > context and not is_overridden:
        why = say("startup.longer-than-model", asked=asked, context=context)
        error = say("vllm.longer-than-model", length=asked)
        yield refusal("max-model-len-too-large", why, error=error)


def _batch_findings(server: Server, limits: Limits) -> Iterator[Finding]:
    batch, length, seqs = limits.batch, limits.max_model_len, max_num_seqs(server)
    seqs_shrink_to_batch = (
        server.release.default_seqs == "within batch" and not server.deployment.max_num_seqs
    )
    if needs_whole_prompts(server) and batch < length < UNKNOWN_LENGTH:
        why = say("startup.batch-under-length", batch=batch, length=length)
        error = say("vllm.batch-under-length", batch=batch, length=length)
        yield refusal("batch-too-small", why, error=error)
    elif limits.runs_v0:
        return
    elif batch < seqs and not seqs_shrink_to_batch:
        why = say("startup.batch-under-seqs", batch=batch, seqs=seqs)
        error = say("vllm.batch-under-seqs", batch=batch, seqs=seqs)
        yield refusal("batch-too-small", why, error=error)
    elif limits.whole_items and limits.largest_item > batch:
        item, modality = limits.largest_item, limits.largest_modality
        why = say("startup.item-over-batch", batch=batch, modality=modality, item=item)
        error = say("vllm.item-over-batch", item=item, batch=batch)
        yield refusal("item-over-batch", why, error=error)


def start(server: Server) -> Startup:
    """Calculate the server's start-up, apart from its GPU memory."""
    (limits, items), dtype = limits_of(server), _dtype(server)
    findings = [
        *check_deployment(server),
        *_dtype_findings(server, dtype),
        *_attention_findings(server),
        *_length_findings(server),
        *_batch_findings(server, limits),
    ]
    recording = recorded.recall(server, recorded.start_question(server)) or {}
    if recording.get("error") and all(finding.outcome == "ok" for finding in findings):
        findings.append(recorded.real_finding(server, "error", recording["error"]))
    notes = gpu_notes(server)
    if not server.family.has_formula and limits.profiled and limits.largest_item:
        notes += (say("startup.profiled-by-real-run", release=server.release.name),)
    return Startup(limits, items, dtype, _keeps_local_attention(server), tuple(findings), notes)
