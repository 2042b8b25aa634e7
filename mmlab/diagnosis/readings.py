"""A known error, read with its numbers and with what else is known of the case.

One message often has several causes. The catalogue gives the general one, and a reading here
the one that these numbers, this model and this request point to.
"""

import json
import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mmlab.core.finding import CAUSES, Finding
from mmlab.diagnosis.clues import Clues, recoded
from mmlab.diagnosis.marker_readings import lost_marker, placeholder_counts
from mmlab.models.hints import cheaper_images
from mmlab.simulate.command_checks import who_knows

_ANSWER_TOKENS = 256
_MULTIMODAL_NAME = re.compile(r"(?i)vl\b|vl[-_\d]|vision|multimodal|omni|ocr|audio")
_LATER_PARTS = ("video_url", "audio_url", "input_audio", "image_embeds", "image_pil")
_TRIAL_TEXT = re.compile(r"data=\{'text': '(?:<[^<>]{1,40}>|\[IMG\])*'")


def _taken_for_text(found: Finding, clues: Clues) -> Finding:
    """A release that lacks a vision model falls back on a text model's code."""
    looks_multimodal = clues.hint or _MULTIMODAL_NAME.search(clues.case.deployment.model)
    takes_images = clues.server is None or clues.server.model.takes_images
    if "multimodal model" not in clues.match.wording or not looks_multimodal or not takes_images:
        return found
    message = "This release loads the checkpoint as a text model: it does not know its vision part."
    return recoded("model-unsupported", found, message)


def _architecture(found: Finding, clues: Clues) -> Finding:
    name = clues.match.values.get("architecture", "")
    if "gguf" in f"{clues.case.deployment.model} {clues.case.prose}".lower():
        fix = f"Serve the safetensors checkpoint: few vision models load from GGUF. {found.fix}"
        found = replace(found, fix=fix)
    if not name.isidentifier():
        return found
    return replace(found, fix=f"{found.fix} {who_knows(name)}")


def _part_type(found: Finding, clues: Clues) -> Finding:
    if clues.match.values.get("kind", "").strip("'") not in _LATER_PARTS:
        return found
    return replace(found, fix="That is the right form, and this release lacks it. Upgrade vLLM.")


def _trial_input(found: Finding, clues: Clues) -> Finding:
    """vLLM's own trial prompt is empty, or nothing but markers."""
    is_trial = clues.in_profiling or _TRIAL_TEXT.search(found.evidence)
    if not clues.match.entry.follows or not is_trial:
        return found
    message = "The model's processor fails on vLLM's own trial input, before any request."
    return recoded("version-mismatch", found, message)


def _key_value_flag(found: Finding, clues: Clues) -> Finding:
    values = clues.match.values
    pairs = re.findall(r"(\w+)=(\d{1,12})", values.get("value", ""))
    if not pairs:
        return _taken_for_text(found, clues)
    flag, value = values.get("flag", "limit-mm-per-prompt"), {k: int(n) for k, n in pairs}
    return replace(found, fix=f"Write it as --{flag.split('/')[0]} '{json.dumps(value)}'.")


def _item_limit(found: Finding, clues: Clues) -> Finding:
    match, request = clues.match, clues.case.request
    modality, most = match.values.get("modality", "image"), match.number("most")
    if f"too-many-{modality}s" in CAUSES:
        found = replace(found, code=f"too-many-{modality}s")
    if most is None or match.entry.fix:
        return _taken_for_text(found, clues)
    sent = sum(each.modality == modality for each in request.media) if request else 0
    count = match.number("count") or (sent if sent > most else None)
    limit = clues.case.deployment.limit_mm_per_prompt | {modality: count or max(4, 2 * most)}
    need = "" if count else f", or however many {modality}s a whole conversation holds"
    fix = f"Serve with {clues.spell(limit_mm_per_prompt=limit)}{need}."
    if not clues.case.deployment.vllm:
        fix += f" Before vLLM 0.8.5, write {modality}={limit[modality]}."
    return replace(found, fix=fix)


def _overflow(found: Finding, clues: Clues) -> Finding:
    match, cheaper = clues.match, cheaper_images(clues.hint)
    length, limit = match.number("length"), match.number("limit")
    if match.entry.fix:
        return found
    if length is None or limit is None:
        return replace(found, fix=f"Raise --max-model-len, as far as the model allows. {cheaper}")
    own = clues.server.model.context_length if clues.server else None
    needed, steps = length + (match.number("answer") or _ANSWER_TOKENS), []
    if match.number("answer") and length < limit:
        steps.append(f"Send max_tokens {limit - length} or less, or none.")
    if own is None:
        steps.append(f"If the model's own context allows, serve with --max-model-len {needed}.")
    elif needed <= own:
        steps.append(f"Serve with --max-model-len {needed} or more, up to the model's {own}.")
    else:
        steps.append(f"The model's own context is {own}, so a higher limit is no cure.")
    return replace(found, fix=" ".join([*steps, cheaper]))


def _with_cheaper_images(found: Finding, clues: Clues) -> Finding:
    return replace(found, fix=f"{found.fix} {cheaper_images(clues.hint)}")


def _memory(found: Finding, clues: Clues) -> Finding:
    values = clues.match.values
    if "free" in values:
        free, total = (float(values[name].replace(",", "")) for name in ("free", "total"))
        share = math.floor(100 * free / max(total, 1)) / 100
        return replace(found, fix=f"{found.fix.removesuffix('.')} to {share} or less.")
    is_encoder = re.search(r"profil|encode", found.message)
    return _with_cheaper_images(found, clues) if is_encoder else found


_READINGS: dict[str, Callable[[Finding, Clues], Finding]] = {
    "model-unsupported": _architecture,
    "request-invalid": _part_type,
    "processor-setting": _trial_input,
    "flag-refused": _key_value_flag,
    "too-many-images": _item_limit,
    "placeholder-mismatch": placeholder_counts,
    "marker-missing": lost_marker,
    "context-overflow": _overflow,
    "encoder-rejected": _with_cheaper_images,
    "out-of-memory": _memory,
}


def read_match(clues: Clues, **details: Any) -> Finding:
    found = clues.match.finding(how="log", **details)
    return _READINGS[found.code](found, clues) if found.code in _READINGS else found
