"""Narrows a known error's cause and fix by its numbers, its frames and the rest of the case.

One message often has several causes. The catalogue gives the general one. It is narrowed here only
where the case proves which one it is.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from mmlab.core import known_errors
from mmlab.core.case import Case
from mmlab.core.finding import CAUSES, Finding
from mmlab.core.known_errors import Match
from mmlab.core.messages import Text, fixed, join, say
from mmlab.diagnosis.request_fixes import FOREIGN_MARKER
from mmlab.models.names import Hint, hint_for
from mmlab.simulate.server import Server
from mmlab.simulate.simulation import ANSWER_TOKENS

_LATER_PART_TYPES = ("video_url", "audio_url", "input_audio", "image_embeds", "image_pil")
_DUMMY_PROMPT = re.compile(r"data=\{'text': '(?:<[^<>]{1,40}>|\[IMG\])*'")
_IMAGE_TOKEN = re.compile(r"<\|?\w{0,12}(?:pad|patch|soft_token|IMG_CONTEXT|image|IMAGE)\|?>")


@dataclass(frozen=True)
class Context:
    """A known error's match, with everything else that is known about its case."""

    match: Match
    frames: str  # the traceback's files and functions
    case: Case
    server: Server | None

    @cached_property
    def hint(self) -> Hint | None:
        known_as = self.server.model.known_as if self.server else ""
        return hint_for(known_as, self.case.deployment.model, self.frames)

    @property
    def marker(self) -> str:
        if self.server and self.server.family.placeholder():
            return self.server.family.placeholder()
        return self.hint.marker if self.hint else ""

    @property
    def in_profiling(self) -> bool:
        return bool(re.search(r"profil|dummy", self.frames))


def _recoded(finding: Finding, code: str, message: str, fix: str = "") -> Finding:
    cause = CAUSES[code]
    return replace(
        finding, code=code, message=message, fix=fix or fixed(cause.fix), source=cause.source
    )


def _explained(finding: Finding, reason: Text, fix: Text) -> Finding:
    return replace(finding, message=join([finding.message, reason]), fix=fix)


def _cheaper_images(context: Context) -> Text:
    if context.hint and context.hint.setting:
        return say("narrowing.cheaper-by-setting", setting=fixed(context.hint.setting))
    return say("narrowing.fewer-images")


def _with_cheaper_images(finding: Finding, context: Context) -> Finding:
    return replace(finding, fix=join([finding.fix, _cheaper_images(context)]))


def _loaded_as_text_model(finding: Finding, context: Context) -> Finding:
    """Blame the release if it lacks the vision model, and so loaded only its language model."""
    takes_images = context.server is None or context.server.model.takes_images
    if "multimodal model" in context.match.wording and context.hint and takes_images:
        return _recoded(finding, "model-unsupported", say("narrowing.loaded-as-text"))
    return finding


def _architecture(finding: Finding, context: Context) -> Finding:
    name, advice = context.match.values.get("architecture", ""), [finding.fix]
    if "gguf" in context.case.deployment.model.lower():
        advice.insert(0, say("narrowing.avoid-gguf"))
    if name.isidentifier():
        newest = known_errors.releases()["surveyed"][-1]
        having = known_errors.releases()["architectures"].get(name)
        if not having:
            advice.append(say("narrowing.no-release-has-it", newest=newest, architecture=name))
        elif newest in having:
            advice.append(say("narrowing.added-in", release=having[0]))
        else:
            advice.append(say("narrowing.dropped-after", release=having[-1]))
    return replace(finding, fix=join(advice))


def _part_type(finding: Finding, context: Context) -> Finding:
    if context.match.values.get("kind", "").strip("'") in _LATER_PART_TYPES:
        return replace(finding, fix=say("narrowing.part-type-is-newer"))
    return finding


def _dummy_input(finding: Finding, context: Context) -> Finding:
    """Blame the versions if the processor fails on vLLM's dummy prompt, which has no text."""
    is_dummy = context.in_profiling or _DUMMY_PROMPT.search(finding.log_line)
    if context.match.entry.follows and is_dummy:
        return _recoded(finding, "version-mismatch", say("narrowing.fails-on-dummy"))
    return finding


def _key_value_flag(finding: Finding, context: Context) -> Finding:
    values = context.match.values
    pairs = re.findall(r"(\w+)=(\d{1,12})", values.get("value", ""))
    if not pairs:
        return _loaded_as_text_model(finding, context)
    name = values.get("flag", "limit-mm-per-prompt").split("/")[0].replace("-", "_")
    # The error shows that the release takes JSON, whichever release was named.
    newest = replace(context.case.deployment, vllm=None)
    spelled = newest.spell({name: {key: int(count) for key, count in pairs}})
    return replace(finding, fix=say("narrowing.write-as", flags=spelled))


def _item_limit(finding: Finding, context: Context) -> Finding:
    match, request, deployment = context.match, context.case.request, context.case.deployment
    modality, most = match.values.get("modality", "image"), match.number("most")
    if most is None or match.entry.fix:
        return _loaded_as_text_model(finding, context)
    sent = sum(medium.modality == modality for medium in request.media) if request else 0
    count = match.number("count") or (sent if sent > most else None)
    limits = deployment.limit_mm_per_prompt | {modality: count or max(4, 2 * most)}
    flags = deployment.spell({"limit_mm_per_prompt": limits})
    if count:
        advice = [say("narrowing.serve-with", flags=flags)]
    else:
        advice = [say("narrowing.serve-with-enough", flags=flags, modality=modality)]
    if not deployment.vllm:
        advice.append(say("narrowing.older-spelling", modality=modality, count=limits[modality]))
    return replace(finding, fix=join(advice))


def _context_overflow(finding: Finding, context: Context) -> Finding:
    match = context.match
    length, limit, answer = match.number("length"), match.number("limit"), match.number("answer")
    if match.entry.fix:
        return finding
    if length is None or limit is None:
        return replace(
            finding, fix=join([say("narrowing.raise-context"), _cheaper_images(context)])
        )
    longest = context.server.model.context_length if context.server else None
    needed, advice = length + (answer or ANSWER_TOKENS), []
    if answer and length < limit:
        advice.append(say("narrowing.lower-max-tokens", room=limit - length))
    if longest is None:
        advice.append(say("narrowing.raise-context-if-allowed", needed=needed))
    elif needed <= longest:
        advice.append(say("narrowing.raise-context-to", needed=needed, longest=longest))
    else:
        advice.append(say("narrowing.context-is-at-maximum", longest=longest))
    return replace(finding, fix=join([*advice, _cheaper_images(context)]))


def _out_of_memory(finding: Finding, context: Context) -> Finding:
    values = context.match.values
    if "free" in values and "total" in values:
        free, total = (float(values[name].replace(",", "")) for name in ("free", "total"))
        share = math.floor(100 * free / max(total, 1)) / 100
        return replace(finding, fix=say("narrowing.free-memory", share=share))
    in_encoder = context.in_profiling or re.search("encode|multimodal", context.frames)
    return _with_cheaper_images(finding, context) if in_encoder else finding


def _typed_image_token(context: Context) -> str | None:
    """Return an image token that the user typed, beyond the markers that a raw prompt needs."""
    request = context.case.request
    if request is None:
        return None
    typed = _IMAGE_TOKEN.findall(request.text)
    surplus = typed if request.messages else typed[len(request.media) :]
    return surplus[0] if surplus else None


def _placeholder_counts(finding: Finding, context: Context) -> Finding:
    embeddings = context.match.number("embeddings")
    placeholders = context.match.number("placeholders")
    if embeddings is not None and placeholders is not None and placeholders < embeddings:
        if placeholders <= 1:
            return _explained(finding, say("narrowing.not-expanded"), say("narrowing.expand-fix"))
        fix = say("narrowing.cut-short-fix", embeddings=embeddings)
        return _explained(finding, say("narrowing.cut-short"), fix)
    if embeddings is not None and embeddings == placeholders:
        return _recoded(finding, "version-mismatch", say("narrowing.other-width"))
    if token := _typed_image_token(context):
        reason = say("narrowing.typed-token", token=token)
        return _explained(finding, reason, say("narrowing.remove-token", token=token))
    if embeddings is None or placeholders is None:
        return finding
    return _explained(finding, say("narrowing.too-many"), say("narrowing.too-many-next-step"))


def _merged_newline(finding: Finding, context: Context) -> Finding:
    # The releases that say "placeholders" have another message for a missing marker.
    is_string_format = context.case.deployment.content_format == "string"
    if "placeholders" in context.match.wording or is_string_format:
        return _recoded(finding, "newline-merge", join([finding.message, say("narrowing.merged")]))
    message = join([finding.message, say("narrowing.merged-or-missing")])
    fix = join([fixed(CAUSES["newline-merge"].fix), say("narrowing.gemma-raw-prompt")])
    return _recoded(finding, "newline-merge", message, fix)


def _lost_marker(finding: Finding, context: Context) -> Finding:
    match, request, marker = context.match, context.case.request, context.marker
    markers, images = match.number("markers"), match.number("images")
    if markers and images and markers > images:
        return _recoded(finding, "marker-extra", finding.message)
    if context.in_profiling:
        return _explained(finding, say("narrowing.dummy-lost"), say("narrowing.copy-tokenizer"))
    raw_fix = say("narrowing.write-marker", marker=fixed(marker) or say("narrowing.its-marker"))
    template_fix = say("narrowing.use-base-template")
    if request and request.prompt is not None and not (marker and marker in request.prompt):
        if foreign := FOREIGN_MARKER.search(request.prompt):
            return _explained(finding, say("narrowing.foreign-marker", marker=foreign[0]), raw_fix)
        return replace(finding, fix=raw_fix)
    messages = request.messages if request else ()
    for turn in messages:
        if turn.role != "user" and any(part.medium for part in turn.parts):
            message = join([finding.message, say("narrowing.media-in-role", role=turn.role)])
            return _recoded(finding, "content-dropped", message, template_fix)
    if marker == "<start_of_image>" and match.wording.startswith("Expected"):
        return _merged_newline(finding, context)
    if messages:
        return _explained(finding, say("narrowing.template-writes-none"), template_fix)
    return replace(finding, fix=join([raw_fix, say("narrowing.if-chat"), template_fix]))


_NARROWERS: dict[str, Callable[[Finding, Context], Finding]] = {
    "model-unsupported": _architecture,
    "request-invalid": _part_type,
    "processor-setting": _dummy_input,
    "flag-refused": _key_value_flag,
    "too-many-images": _item_limit,
    "placeholder-mismatch": _placeholder_counts,
    "marker-missing": _lost_marker,
    "context-overflow": _context_overflow,
    "encoder-rejected": _with_cheaper_images,
    "out-of-memory": _out_of_memory,
}


def narrow(finding: Finding, context: Context) -> Finding:
    """Return a known error's finding, made as specific as its case allows."""
    return _NARROWERS[finding.code](finding, context) if finding.code in _NARROWERS else finding
