"""Checks the features that only some models have: parsers, LoRA, drafts, backends and formats."""

import os
from collections.abc import Iterator
from typing import Any

from mmlab.core.errors import NotCovered
from mmlab.core.facts import read_facts
from mmlab.core.finding import Change, Finding, not_checked
from mmlab.core.flags import has_flag, long_flag
from mmlab.core.messages import say
from mmlab.core.release_facts import fact, has_check, releases_with
from mmlab.models.registry import full_name
from mmlab.models.shape import shape_of
from mmlab.simulate.command.flags import setting
from mmlab.simulate.command.refusal import (
    leave_out,
    listed,
    refusal,
    serve_with,
    short,
    unchecked_effect,
    unchecked_start,
    use_release,
)
from mmlab.simulate.command.values import bad_value
from mmlab.simulate.command.variables import BACKEND, unset, variable
from mmlab.simulate.limits import UNKNOWN_LENGTH, asked_image_size, dummy_image, runs_v0
from mmlab.simulate.server import Server

_MISTRAL_FLAGS = ("tokenizer_mode", "config_format", "load_format")
_DECODER_BACKENDS = ("FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION")
_KERNEL_BLOCK = 16
_MEDIA_FLAGS = (
    *("limit_mm_per_prompt", "mm_processor_kwargs"),
    *("disable_mm_preprocessor_cache", "interleave_mm_strings"),
)
_LATER_MEDIA_FLAGS = ("video_pruning_rate", "mm_shm_cache_max_object_size_mb")


def usual_parsers(server: Server, flag: str) -> list[str]:
    """Return the release's tool or reasoning parsers that are known to suit the model."""
    names = read_facts("flag_rules.toml")["parsers"].get(server.family.key, {}).get(flag, [])
    return [name for name in names if fact(f"names {flag}", name, server.release)]


def _parser_findings(server: Server) -> Iterator[Finding]:
    flags = server.deployment.other_flags
    for flag in ("tool_call_parser", "reasoning_parser"):
        name, usual = str(flags.get(flag) or ""), usual_parsers(server, flag)
        if not name or name in usual:
            continue
        is_read = flag == "reasoning_parser" or flags.get("enable_auto_tool_choice")
        if is_read and not fact(f"names {flag}", name, server.release):
            continue  # check_flags reports it
        what = say("command.parser-fit", flag=long_flag(flag), name=short(name))
        if usual:
            yield not_checked(what, fix=say("command.usual-parser", names=listed(usual)))
        else:
            yield unchecked_effect(what)


def _lora_findings(server: Server) -> Iterator[Finding]:
    if setting(server.deployment.other_flags, "enable_lora") is not True:
        return
    architecture = server.model.architecture
    features = fact("architectures", architecture, server.release)
    if features is not None and "lora" not in features:
        having = releases_with("architectures", architecture)
        later = [r.name for r in having if "lora" in fact("architectures", architecture, r)]
        why = say("command.no-lora", release=server.release.name)
        yield refusal("lora-unsupported", why, *map(use_release, later[:1]))
        return
    try:
        is_counted = features is not None and not shape_of(server.model).has_experts
    except NotCovered:
        is_counted = False
    if not is_counted:
        yield unchecked_start(say("command.lora-unknown"))


def _draft_findings(server: Server) -> Iterator[Finding]:
    config = setting(server.deployment.other_flags, "speculative_config")
    if not isinstance(config, dict) or not config:
        return
    method, change = str(config.get("method") or ""), leave_out("speculative_config")
    if not method and not config.get("model"):
        yield refusal("flag-refused", say("command.draft-missing"), change)
    elif method == "draft_model" and has_check("draft model", server.release):
        yield refusal("flag-refused", say("command.no-drafts", release=server.release.name), change)
    elif method.endswith("mtp") and not config.get("model") and server.family.key != "qwen35":
        if server.family.has_formula and server.family.key != "gemma4":
            yield refusal("flag-refused", say("command.no-mtp", model=server.family.title), change)
        else:
            yield unchecked_effect(say("command.mtp-unknown"))


def _chosen_backend(server: Server) -> tuple[str, Change]:
    """Return the attention backend that was asked for, or "", and the change that drops it."""
    deployment, flags = server.deployment, server.deployment.other_flags
    for path in ("attention_backend", "attention_config.backend"):
        if name := setting(flags, path):
            return str(name).upper(), leave_out(path.partition(".")[0])
    name = variable(deployment, BACKEND) if fact("variables", BACKEND, server.release) else None
    return name or "", unset(deployment, BACKEND)


def _usual_backends(server: Server, reaches_encoder: bool) -> list[str]:
    """Return the attention backends that are known to run this model on this GPU."""
    deployment, family = server.deployment, server.family
    if not server.gpu.has_bfloat16 or deployment.asked_dtype == "float32":
        return []
    if reaches_encoder:  # to 0.10.2 it then imports flash-attn, which vLLM does not install
        backends = [] if server.release.v0 == "runs" else ["FLASH_ATTN"]
    elif family.bidirectional(server.release) or family.key == "gemma4":
        backends = ["TRITON_ATTN"]
    elif family.key.startswith("qwen"):
        backends = ["FLASH_ATTN", "TRITON_ATTN", "FLASHINFER"]
    else:
        backends = ["FLASH_ATTN", "TRITON_ATTN"]
    has_fp8_cache = str(deployment.other_flags.get("kv_cache_dtype")).startswith("fp8")
    if has_fp8_cache and server.gpu.capability != (9, 0):
        return [name for name in backends if name != "FLASH_ATTN"]
    return backends


def _backend_findings(server: Server) -> Iterator[Finding]:
    (name, change), release, gpu = _chosen_backend(server), server.release, server.gpu
    if not name:
        return
    kind = name.removesuffix("_VLLM_V1")
    reaches_encoder = server.family.key.startswith("qwen") and release.encoder_follows_backend
    is_known = fact("names attention_backend", name, release)
    if kind == "FLASH_ATTN" and not gpu.has_bfloat16 and release.v0 != "runs":
        yield refusal("kernel-unsupported", say("command.no-flash-attention", gpu=gpu.name), change)
    elif is_known and reaches_encoder and kind in _DECODER_BACKENDS and release.v0 != "ignored":
        why = say("command.encoder-backend", release=release.name, name=name)
        yield refusal("kernel-unsupported", why, change)
    elif not is_known or kind not in _usual_backends(server, reaches_encoder):
        what = say("command.backend-fit", name=short(name))
        yield not_checked(what, fix=say("command.default-backend"))


def _block_findings(server: Server) -> Iterator[Finding]:
    block = setting(server.deployment.other_flags, "block_size")
    if not isinstance(block, int) or block % _KERNEL_BLOCK == 0:
        return
    if bad_value("block_size", block, server.release):  # check_flags reports it
        return
    # The old engine falls back to xFormers, and from 0.11.1 FlexAttention takes a power of two.
    has_fallback = runs_v0(server) or server.release.v0 == "ignored" or not server.gpu.has_bfloat16
    if has_fallback and block.bit_count() == 1:
        yield unchecked_effect(say("command.block-fallback", size=block))
    else:
        why = say("command.block-size", size=block, multiple=_KERNEL_BLOCK)
        yield refusal("flag-refused", why, leave_out("block_size"))


def _state_findings(server: Server) -> Iterator[Finding]:
    """Yield what prefix caching forbids in a model with linear attention."""
    deployment, release = server.deployment, server.release
    asked = setting(deployment.other_flags, "enable_prefix_caching")
    caches_prefixes = release.memory.caches_states if asked is None else asked
    if server.family.key != "qwen35" or not caches_prefixes:
        return
    is_unchunked = deployment.enable_chunked_prefill is False
    if deployment.disable_chunked_mm_input and has_check("whole items with states", release):
        why = say("command.states", flag="--disable-chunked-mm-input")
    elif asked and is_unchunked and has_check("whole prompts with states", release):
        why = say("command.states", flag="--no-enable-chunked-prefill")
    else:
        return
    yield refusal("flag-refused", why, serve_with(deployment, enable_prefix_caching=False))


def _image_size_findings(server: Server) -> Iterator[Finding]:
    """Yield a size for the profiler's image that the processor refuses, or that is not followed."""
    if not any(asked_image_size(server)):
        return
    family = server.family
    is_followed = server.release.profiles_asked_size and family.has_formula
    dummy = dummy_image(server, family.profiled(server.release, UNKNOWN_LENGTH))
    if not is_followed or (dummy and not dummy.length):
        yield unchecked_effect(say("command.image-size"))


def unread_media_flags(server: Server) -> list[str]:
    """Return the media flags of a text model that a release may refuse, whatever their values."""
    if not server.family.has_formula or server.model.takes_images:
        return []
    names = _LATER_MEDIA_FLAGS + (_MEDIA_FLAGS if server.release.refuses_unused_media_flags else ())
    flags = server.deployment.flags()
    given = (name for name in names if flags.get(name) not in (None, False))
    return [name for name in given if has_flag(name, server.deployment.vllm)]


def _media_flag_findings(server: Server) -> Iterator[Finding]:
    for name in unread_media_flags(server):
        if name == "limit_mm_per_prompt":
            why = say("command.text-only", release=server.release.name, flag=long_flag(name))
            yield refusal("flag-refused", why, leave_out(name))
        else:
            yield unchecked_effect(say("command.unused-flag", flag=long_flag(name)))


def _overrides(server: Server) -> dict[str, Any]:
    """Return what the flags override in the language model's config."""
    flags = server.deployment.other_flags
    given = (setting(flags, "hf_overrides"), setting(flags, "hf_overrides.text_config"))
    overrides = {"rope_scaling": setting(flags, "rope_scaling")}
    for config in given:
        overrides |= config if isinstance(config, dict) else {}
    return overrides


def _longest_context(server: Server, rope: Any, positions: Any) -> int | None:
    """Return the most that an override allows, or None if mmlab does not follow the override."""
    longest = positions if isinstance(positions, int) else server.model.context_length
    if not rope or not longest:
        return longest
    is_yarn = isinstance(rope, dict) and "yarn" in (rope.get("rope_type"), rope.get("type"))
    if not is_yarn or "mrope_section" not in rope:  # without it, Qwen loses its image positions
        return None
    base, factor = rope.get("original_max_position_embeddings", longest), rope.get("factor")
    if not isinstance(base, int) or not isinstance(factor, (int, float)) or not 0 < factor < 1000:
        return None
    return int(max(longest, base * factor))


def _rope_findings(server: Server) -> Iterator[Finding]:
    deployment, overrides = server.deployment, _overrides(server)
    flags = deployment.other_flags
    rope = overrides.get("rope_parameters") or overrides["rope_scaling"]
    positions = overrides.get("max_position_embeddings")
    if not rope and not positions:
        return
    longest = _longest_context(server, rope, positions)
    asked, original = deployment.max_model_len or 0, server.model.context_length or 0
    # Whether an override lengthens the context depends on the release and on the config's layout.
    # Before 0.11.1, one for text_config replaces all of that config.
    replaces_config = server.release.v0 != "ignored" and setting(flags, "hf_overrides.text_config")
    # A vision model may read its length from text_config, which a top-level key does not reach.
    may_be_unread = server.model.takes_images and setting(
        flags, "hf_overrides.max_position_embeddings"
    )
    if longest and asked > longest and may_be_unread:
        yield unchecked_effect(say("command.rope"))
    elif longest and asked > longest and not deployment.allow_long_max_model_len:
        why = say("command.longer-than-rope", length=asked, longest=longest)
        change = serve_with(deployment, max_model_len=original or longest)
        yield refusal("max-model-len-too-large", why, change)
    elif not longest or not asked or replaces_config:
        yield unchecked_effect(say("command.rope"))
    elif asked > original and not deployment.allow_long_max_model_len:
        yield not_checked(say("command.rope"), fix=say("command.allow-long"))


def _has_mistral_weights(server: Server) -> bool:
    name = server.model.name
    if os.path.isdir(name):
        return any(file.startswith("consolidated") for file in os.listdir(name))
    return name.lower().startswith("mistralai/")


def _format_findings(server: Server) -> Iterator[Finding]:
    flags, family = server.deployment.other_flags, server.family
    asked = [name for name in _MISTRAL_FLAGS if flags.get(name) == "mistral"]
    if asked and family.has_formula and family.key != "pixtral":
        why = say("command.not-mistral", flag=long_flag(asked[0]), model=family.title)
        names = listed([long_flag(name) for name in asked])
        change = Change(say("command.leave-out", flag=names), dict.fromkeys(asked))
        yield refusal("tokenizer-mode", why, change)
    elif asked and not _has_mistral_weights(server):
        yield unchecked_start(say("command.mistral-files"))
    if flags.get("tokenizer") and full_name(str(flags["tokenizer"])) != server.model.name:
        yield unchecked_effect(say("command.unlisted", pieces="--tokenizer"))


def check_prompt_format(server: Server) -> Iterator[Finding]:
    """Yield a not-checked finding if Mistral's own tokenizer builds a request's prompt."""
    mode = server.deployment.other_flags.get("tokenizer_mode", "auto")
    is_used = mode == "mistral" or (mode == "auto" and server.release.prefers_mistral_format)
    if is_used and _has_mistral_weights(server):
        hf_mode = "hf" if server.release.prefers_mistral_format else "auto"
        flags = server.deployment.spell(dict.fromkeys(_MISTRAL_FLAGS, hf_mode))
        yield not_checked(say("command.mistral-prompt"), fix=say("command.hf-format", flags=flags))


def check_features(server: Server) -> Iterator[Finding]:
    """Yield the features that the model or the GPU does not have, or is not known to have."""
    yield from _format_findings(server)
    for name in server.family.unknown_settings(server.deployment.mm_processor_kwargs):
        what = say("command.processor-setting", name=name)
        yield not_checked(what, fix=say("command.check-setting"))
    yield from _state_findings(server)
    yield from _image_size_findings(server)
    yield from _media_flag_findings(server)
    if server.deployment.other_flags or server.deployment.environment:
        yield from _parser_findings(server)
        yield from _lora_findings(server)
        yield from _draft_findings(server)
        yield from _backend_findings(server)
        yield from _block_findings(server)
        yield from _rope_findings(server)
