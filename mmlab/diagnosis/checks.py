"""The faults in an observation: those that vLLM meets, and those that it does not notice."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from mmlab.core.finding import Finding, finding
from mmlab.diagnosis.dropped import content_dropped
from mmlab.diagnosis.precision import float16
from mmlab.models.files import read_template
from mmlab.simulate.calculate import follows_prompt
from mmlab.simulate.media_checks import local_files
from mmlab.simulate.prompt import choose_tools
from mmlab.simulate.simulation import Simulation

ESTIMATE_ERROR = 0.35  # how far an estimated count of text tokens may be off
_BASE_MODEL = re.compile(r"(?i)gemma-(?:3-\d+b-pt|3-270m|4-e?\d+b(?:-a\d+b)?)$")


def _turns_on_estimate(seen: Simulation) -> bool:
    """Whether an estimated count of the text is too near the limit to tell."""
    needed, margin = seen.context_needed, math.ceil(ESTIMATE_ERROR * seen.estimated_tokens)
    is_near = needed - margin <= seen.limits.max_model_len < needed + margin
    is_cut = "truncate_prompt_tokens" in seen.request.options and needed <= seen.total
    return is_near and not is_cut and (seen.request.max_tokens or 0) < needed


def observed(seen: Simulation) -> Iterator[Finding]:
    is_unsure = _turns_on_estimate(seen)
    for found in seen.findings:
        if found.code == "context-overflow" and is_unsure:
            message = f"{found.message} The text's share is an estimate, so it may just fit."
            yield replace(found, message=message, severity="warning")
        elif found.code != "not-checked":
            yield found
    if is_unsure:
        message = (
            f"The request needs about {seen.context_needed} of --max-model-len "
            f"{seen.limits.max_model_len}. The text's share is an estimate, so it may not fit."
        )
        yield finding("context-overflow", message, "warning")


def bos(seen: Simulation) -> Iterator[Finding]:
    trace, text = seen.trace, seen.server.family.bos
    if not text or not trace or not trace.prompt_ids:
        return
    if not follows_prompt(seen.case.request or seen.request, seen.server):
        return
    ids = trace.prompt_ids
    count = next((at for at, token in enumerate(ids) if trace.pieces[token] != text), len(ids))
    evidence = f"{count} × {text} at the prompt's start; 1 is right."
    if count == 0:
        message = f"The prompt does not begin with {text}, without which the output collapses."
        yield finding("bos-missing", message, evidence=evidence)
    elif count > 1:
        message = f"The prompt begins with {count} {text}: the tokenizer adds its own."
        # vLLM's own offline image examples are written so, and their answers survive it.
        yield finding(
            "bos-doubled",
            message,
            "warning" if seen.request.attached else "error",
            evidence=evidence,
        )


def template(seen: Simulation) -> Iterator[Finding]:
    request, model = seen.request, seen.server.model
    if model.folder and (model.folder / "tokenizer_config.json").is_file():
        # vLLM has templates of its own for some models without a formula.
        is_missing = not read_template(model.folder) and (
            model.family.has_formula or not model.takes_images
        )
        details = {"evidence": "Its files hold none.", "how": "model files"}
    else:
        is_missing = bool(_BASE_MODEL.search(model.name))
        details = {"evidence": "Its name is that of a base model."}
    turn = model.family.turn_token
    if (
        request.messages
        and is_missing
        and "chat_template" not in seen.server.deployment.other_flags
    ):
        message = "The model has no chat template, so vLLM refuses chat requests."
        yield finding("template-missing", message, "error", **details)
    elif request.prompt is not None and not is_missing and turn not in request.prompt:
        message = "A chat model gets a prompt without its turn format, and may stop at once."
        yield finding(
            "template-missing", message, "warning", evidence=f"The prompt holds no {turn}."
        )


def truncation(seen: Simulation) -> Iterator[Finding]:
    trace, server = seen.trace, seen.server
    if trace is None or not server.model.takes_images:
        return
    if saved := choose_tools(server).tokenizer.saved_truncation:
        needed = max(trace.total if seen.costs else 0, seen.limits.largest_item)
        yield finding(
            "image-truncated",
            f"tokenizer.json was saved with truncation at {saved} tokens, which cuts images short.",
            "error" if needed > saved else "warning",
            evidence=f"An image prompt here takes {needed} tokens.",
            how="model files",
        )
    kept = seen.request.options.get("truncate_prompt_tokens")
    if type(kept) is int and kept > 0 and trace.ranges:
        pieces = [trace.pieces[token] for token in trace.prompt_ids]
        after_marker = trace.prompt_ids[pieces.index(server.family.marker) :]
        if (tail := sum(trace.weights.get(token, 1) for token in after_marker)) > kept:
            message = f"truncate_prompt_tokens keeps the last {kept} tokens, and cuts off an image."
            evidence = f"The first marker stands {tail} tokens from the end."
            yield finding("image-truncated", message, evidence=evidence)


CHECKS = (observed, bos, template, content_dropped, truncation, local_files, float16)


def faults_of(seen: Simulation) -> dict[str, Finding]:
    """The first finding of each code, without the notes on what was not checked."""
    faults: dict[str, Finding] = {}
    for check in CHECKS:
        for found in check(seen):
            faults.setdefault(found.code, found)
    return faults
