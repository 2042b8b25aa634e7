"""The causes behind vLLM's few messages about markers and placeholders."""

import math
import re
from dataclasses import replace

from mmlab.core.finding import CAUSES, Finding
from mmlab.diagnosis.clues import Clues, recoded
from mmlab.diagnosis.edits import FOREIGN_MARKER

_FEW = 16  # placeholders too many that someone may have typed
_TYPED_PAD = re.compile(r"<\|?\w{0,12}(?:pad|patch|soft_token|IMG_CONTEXT|image|IMAGE)\|?>")


def _typed_pads(clues: Clues) -> list[str]:
    request = clues.case.request
    if request is None:
        return []
    typed = _TYPED_PAD.findall(request.text)
    return typed if request.messages else typed[len(request.media) :]


def _missing_items(clues: Clues, extra: int) -> int:
    """From a sum of equal items, as in "256 + 256 = 512". Twice as many is a second expansion."""
    terms = re.search(r"assign ([1-9]\d{0,8})(?: \+ \1)+ = (\d{1,12})", clues.match.quote)
    if terms is None or extra >= int(terms[2]) or extra % int(terms[1]):
        return 0
    return extra // int(terms[1])


def _more_placeholders(found: Finding, clues: Clues, extra: int) -> Finding:
    if typed := _typed_pads(clues):
        why = f"The text itself holds {typed[0]}, which counts as a placeholder."
        fix = f"Take {typed[0]} out of the text: vLLM writes it for each image."
    elif extra <= _FEW:
        pad = (clues.hint and clues.hint.pad) or "such as <|image_pad|> or <image>"
        why = (
            f"So few over means {extra} stray placeholder token(s): typed in the text, or written "
            "by the model and sent back to it."
        )
        fix = (
            f"Take the image token ({pad}) out of all text, earlier answers included, and keep the "
            "model from writing it with bad_words or logit_bias."
        )
    elif missing := _missing_items(clues, extra):
        why = f"That is room for {missing} more image(s) than the request brought."
        fix = "Write one marker for each image that you send, earlier turns included."
    else:
        why = (
            "The prompt was expanded twice, or for another image size than the encoder got: "
            "vLLM and the processor count differently."
        )
        fix = (
            "Send the prompt with one marker an image, not the processor's expanded ids. Install "
            "the transformers that this vLLM asks for, and try without mm_processor_kwargs."
        )
    return replace(found, message=f"{found.message} {why}", fix=fix)


def _fewer_placeholders(found: Finding, clues: Clues, embeddings: int, places: int) -> Finding:
    if places <= 1:
        why = "The image's marker is missing or was not expanded, or its id is not the model's."
        fix = (
            "Write the model's own marker once for each image, and use the base model's "
            "tokenizer files. If both are right, or no request was sent yet, upgrade vLLM."
        )
    else:
        why = "The placeholders were cut short: by chunked prefill, or by the context's end."
        if clues.in_profiling:
            why = "vLLM's profiling prompt is too short for the largest media that the flags allow."
        fix = (
            "Turn chunked prefill off (--no-enable-chunked-prefill, in old releases "
            "--enable-chunked-prefill=False), keep --max-num-batched-tokens and --max-model-len "
            f"well above {embeddings}, and truncate no prompt; or upgrade vLLM, whose V1 engine "
            "can split an image."
        )
    return replace(found, message=f"{found.message} {why}", fix=fix)


def placeholder_counts(found: Finding, clues: Clues) -> Finding:
    embeddings, places = clues.match.number("embeddings"), clues.match.number("placeholders")
    if embeddings is None or places is None:
        return _more_placeholders(found, clues, 1) if _typed_pads(clues) else found
    if places > embeddings:
        return _more_placeholders(found, clues, places - embeddings)
    if places < embeddings:
        return _fewer_placeholders(found, clues, embeddings, places)
    message = "The embeddings are as many as their placeholders, but have another width."
    return recoded("version-mismatch", found, message)


def _merged_newline(found: Finding, clues: Clues) -> Finding:
    # Releases that say "placeholders" have another message for a missing marker.
    case, why = clues.case, "A newline after the image merged with the image's own."
    is_certain = "placeholders" in clues.match.wording or case.deployment.content_format == "string"
    if is_certain:
        return recoded("newline-merge", found, f"{found.message} {why}")
    why = "Either a newline follows the image, or its marker is missing: give the request to tell."
    fix = f"{CAUSES['newline-merge'].fix} A raw prompt needs <start_of_image> for each image."
    return recoded("newline-merge", found, f"{found.message} {why}", fix)


def lost_marker(found: Finding, clues: Clues) -> Finding:
    match, request, marker = clues.match, clues.case.request, clues.marker
    if (match.number("markers") or 0) > (match.number("images") or math.inf):
        return recoded("marker-extra", found, found.message)
    own = f"the model's own marker, {marker}," if marker else "the model's own image marker"
    raw_fix = (
        f"In a raw prompt, write {own} once for each image; or send messages to llm.chat(...) or "
        "the chat endpoint, which write it for you."
    )
    template_fix = (
        "Use the base model's chat template, with --chat-template if the checkpoint has lost it, "
        "and put images in a user message."
    )
    if "audio" in match.values.get("modality", "") and re.search(
        "(?i)omni", " ".join((*clues.names, clues.case.prose))
    ):
        why = "With use_audio_in_video, a video from the processor's cache can lose its audio."
        fix = f"{CAUSES['cache-out-of-sync'].fix} {raw_fix}"
        return replace(found, message=f"{found.message} {why}", fix=fix)
    if clues.in_profiling:
        why = "That was vLLM's own trial prompt, so the tokenizer lacks the model's image token."
        fix = "Copy the base model's tokenizer and processor files, and keep vLLM's transformers."
        return replace(found, message=f"{found.message} {why}", fix=fix)
    if request and request.prompt is not None and not (marker and marker in request.prompt):
        foreign = FOREIGN_MARKER.search(request.prompt)
        why = f"The prompt has {foreign[0]}, which is not this model's." if foreign else ""
        return replace(found, message=f"{found.message} {why}".strip(), fix=raw_fix)
    roles = {m.role for m in request.messages if any(p.medium for p in m.parts)} if request else ()
    if others := sorted(set(roles) - {"user"}):
        why = f"The chat template writes no marker for media in a {others[0]} message."
        return recoded("content-dropped", found, f"{found.message} {why}", template_fix)
    if marker == "<start_of_image>" and match.wording.startswith("Expected"):
        return _merged_newline(found, clues)
    if request and request.messages:
        why = "The chat template does not write the model's marker for each image."
        return replace(found, message=f"{found.message} {why}", fix=template_fix)
    fix = f"{raw_fix} If these were chat messages, the template drops the image. {template_fix}"
    if not marker and match.wording.startswith("Expected"):
        fix += " On Gemma 3, a newline after the image does this too."
    return replace(found, fix=fix)
