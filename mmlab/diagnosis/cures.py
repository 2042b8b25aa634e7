"""The changes to try against each cause. Only one that is observed to work is offered."""

import contextlib
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError
from mmlab.core.finding import Finding, Passing
from mmlab.core.request import Part
from mmlab.diagnosis import changes, edits, sizes
from mmlab.diagnosis.changes import Change, sentence, serve_with
from mmlab.diagnosis.cheaper import cheaper_way, with_largest_image
from mmlab.diagnosis.checks import faults_of
from mmlab.diagnosis.memory_cures import memory_cures, other_cures, outgrown
from mmlab.diagnosis.video_cures import video_cures
from mmlab.simulate.limits import item_limit
from mmlab.simulate.memory.verdict import MEMORY_CODES
from mmlab.simulate.server import releases_for
from mmlab.simulate.simulate import vary, with_counted_text
from mmlab.simulate.simulation import Simulation
from mmlab.simulate.startup import refused_flags

_BATCH_CAUSES = ("encoder-hang", "encoder-rejected", "item-over-batch", "batch-too-small")
_SIZE_CAUSES = ("encoder-hang", "encoder-rejected", "context-overflow")
_LONGEST_CHAIN = 4
_ANSWER_TOKENS = 256  # the room left for an answer whose length is not given


def _limit_cause(seen: Simulation) -> str | None:
    """The first limit that stops the request, whatever else does."""
    stops = (each.code for each in seen.findings if each.outcome not in ("ok", "not checked"))
    return next((code for code in stops if code not in _CHANGES), None)


def _raised_limit(seen: Simulation) -> dict[str, Any] | None:
    """The one flag that lifts that limit, by as little as will do."""
    cause = _limit_cause(seen)
    limits, deployment, context = (
        seen.limits,
        seen.server.deployment,
        seen.server.model.context_length,
    )
    if cause == "too-many-images" and (seen.server.model.takes_images or seen.costs):
        counts = Counter(each.modality for each in seen.request.media)
        over = {kind: n for kind, n in counts.items() if n > item_limit(seen.server, kind)}
        return {"limit_mm_per_prompt": deployment.limit_mm_per_prompt | over}
    if cause == "request-kwargs-refused":
        return {"trust_request_mm_kwargs": True}
    if cause == "max-model-len-too-large":
        return {"max_model_len": context}
    if cause == "context-overflow" and seen.context_needed <= (context or 2**31 - 1):
        with_answer = seen.total + (seen.request.max_tokens or _ANSWER_TOKENS)
        return {"max_model_len": min(max(seen.context_needed, with_answer), context or 2**31 - 1)}
    if cause not in _BATCH_CAUSES:
        return None

    def is_enough(batch: int) -> bool:
        return _limit_cause(vary(seen, max_num_batched_tokens=batch)) not in _BATCH_CAUSES

    most = max(
        seen.total,
        limits.largest_item,
        min(limits.max_model_len, 2**24),
        deployment.max_num_seqs or 0,
    )
    batches = range(limits.batch + 1, most + 2048)
    if (at := bisect_left(batches, True, key=is_enough)) < len(batches):
        return {"max_num_batched_tokens": batches[at]}
    if deployment.encoder_cache_size and seen.costs:
        return {"encoder_cache_size": max(map(limits.charge, seen.costs))}
    return None


def _memory_flags(seen: Simulation) -> dict[str, Any] | None:
    cures = memory_cures(seen) if seen.cause in MEMORY_CODES else ()
    return next((cure.flags for cure in cures if "gpu" not in cure.flags), None)


def smallest_flags(seen: Simulation) -> dict[str, Any] | None:
    """The limits to raise so that the request goes through. None where no flag helps."""
    flags: dict[str, Any] = {}
    for _ in range(6):
        if seen.outcome in ("ok", "not checked"):
            return flags
        if (more := _raised_limit(seen) or _memory_flags(seen)) is None:
            break
        flags, seen = flags | more, vary(seen, **more)
    return None


def _with_more_text(seen: Simulation, tokens: int) -> Simulation:
    return with_counted_text(seen, (*seen.gaps[:-1], seen.gaps[-1] + tokens))


def _with_room(seen: Simulation) -> Simulation:
    """Its text counted. Where the context is short, also the answer and an estimate's error."""
    if seen.context_needed <= seen.limits.max_model_len:
        return with_counted_text(seen)
    spare = math.ceil(seen.estimated_tokens / 2) + (seen.request.max_tokens or _ANSWER_TOKENS)
    request = seen.request.without_options("max_tokens", "max_completion_tokens")
    return _with_more_text(replace(seen, request=request), spare)


def _flag_limits(counted: Simulation) -> Iterator[Change]:
    """First the limits at which the model's largest image passes too, then this request's own."""
    counted = counted.without_memory  # the search goes on to cure that too
    flags = smallest_flags(counted) or _raised_limit(counted)
    if not flags:
        return
    own = serve_with(counted, **flags)
    if _limit_cause(counted) in _SIZE_CAUSES and (largest := with_largest_image(counted)):
        for_largest = smallest_flags(vary(counted, largest)) or {}
        sized = flags.keys() & for_largest.keys() & {"max_model_len", "max_num_batched_tokens"}
        if higher := {name: for_largest[name] for name in sized if for_largest[name] > flags[name]}:
            change = serve_with(counted, **flags | higher)
            text = f"{change.text.removesuffix('.')}, which holds the model's largest image too."
            yield replace(change, text=text)
    yield own


def _video_changes(counted: Simulation) -> Iterator[Change]:
    """The first that works, with the others named too: which loses least is the user's to say."""
    cures = video_cures(counted)
    texts = [sentence([cure.text]) for cure in cures[:1]] + [f"Or {c.text}." for c in cures[1:]]
    is_known = all(video.known for video in counted.request.videos)
    if cures and is_known and (flags := smallest_flags(counted)):
        texts.append(f"Or keep it whole, and serve with {counted.server.deployment.spell(flags)}.")
    for cure in cures[:1]:
        yield Change(" ".join(texts), cure.request, cure.flags)


def _modality_changes(seen: Simulation) -> Iterator[Change]:
    def kept(part: Part) -> Part:
        is_refused = part.medium and seen.server.model.takes(part.kind) is False
        return Part("text") if is_refused else part

    kind = next(
        e.modality for e in seen.request.media if seen.server.model.takes(e.modality) is False
    )
    text = f"Leave the {kind} out, or use a model that takes it."
    if kind == "video" and seen.server.model.takes_images:
        text = f"{text} This one takes single frames as image_url parts."
    yield Change(text, seen.request.map_parts(kept))


def _tool_changes(seen: Simulation) -> Iterator[Change]:
    text = (
        "Serve with --enable-auto-tool-choice and the model's --tool-call-parser, or send "
        '"tool_choice": "none".'
    )
    yield Change(
        text, replace(seen.request, options=seen.request.options | {"tool_choice": "none"})
    )


def _limit_changes(seen: Simulation) -> Iterator[Change]:
    request, unsure = seen.request, math.ceil(seen.estimated_tokens / 2)
    if not seen.server.model.takes_images and request.images:
        yield Change("Send no images.", edits.without_images(request))
    is_tight, counted = seen.context_needed > seen.limits.max_model_len, _with_room(seen)
    yield from _video_changes(counted)
    yield from _flag_limits(_with_more_text(seen, unsure if is_tight else 0))
    searches = (sizes.scaled_sizes, sizes.cropped_sizes, sizes.padded_sizes)
    for search in searches if seen.costs and request.images and not seen.startup.fails else ():
        if found := search(counted):
            distinct = [f"{width}×{height}" for width, height in dict.fromkeys(found)]
            text = f"Send the image(s) at {', '.join(distinct)}."
            if len(distinct) > 8:
                text = f"Scale each image down to at most {max(map(math.prod, found)):,} pixels."
            yield Change(text, sizes.resized(request, found))
    if is_tight and (room := seen.limits.max_model_len - seen.total - unsure) > 0:
        options = counted.request.options | {"max_tokens": room}
        yield Change(f"Send max_tokens {room}.", replace(request, options=options))


def _flag_changes(seen: Simulation) -> Iterator[Change]:
    default, given = vars(Deployment("")), seen.server.deployment.flags()
    if seen.server.deployment.use_v1 is False:
        yield Change("Unset VLLM_USE_V1.", flags={"use_v1": None})
    if names := refused_flags(seen.server):
        spelled = seen.server.deployment.spell({name: given[name] for name in names})
        yield Change(f"Leave out {spelled}.", flags={name: default[name] for name in names})


def _dtype_changes(seen: Simulation) -> Iterator[Change]:
    yield serve_with(seen, dtype="bfloat16")
    if not seen.server.family.float16_overflows:
        yield serve_with(seen, dtype="float16")
    yield serve_with(seen, dtype="float32")


def _transformers_changes(seen: Simulation) -> Iterator[Change]:
    yield Change("Install transformers 4.53.2.", flags={"transformers": "4.53.2"})


def _memory_changes(seen: Simulation) -> Iterator[Change]:
    # The dtype decides the weights, so a wrong one is mended first.
    if faults_of(seen).keys() & {"dtype-refused", "float16-overflow"}:
        for change in _dtype_changes(seen):
            mended = change.applied(seen)
            if not faults_of(mended).keys() & {"dtype-refused", "float16-overflow"}:
                for cure in memory_cures(mended):
                    yield Change(f"{change.text} {cure.fix}", flags=change.flags | cure.flags)
    yield from (Change(cure.fix, flags=cure.flags) for cure in memory_cures(seen))


def _upgrades(seen: Simulation) -> Iterator[Change]:
    server = seen.server
    later = [r.name for r in releases_for(server.model) if r.version > server.release.version]
    for name in dict.fromkeys(later[:1] + later[-1:]):
        yield Change(f"Upgrade to vLLM {name}.", flags={"vllm": name, "transformers": None})


_CHANGES: dict[str, Callable[[Simulation], Iterator[Change]]] = {
    "flag-refused": _flag_changes,
    "flag-missing": _tool_changes,
    "modality-unsupported": _modality_changes,
    "dtype-refused": _dtype_changes,
    "float16-overflow": _dtype_changes,
    "attention-config": _transformers_changes,
    "media-not-allowed": changes.local_file_changes,
    "request-invalid": changes.field_changes,
    "template-refused": changes.turn_changes,
    "template-missing": changes.template_changes,
    "content-dropped": changes.delivery_changes,
    "marker-missing": changes.boundary_changes,
    "marker-extra": changes.boundary_changes,
    "newline-merge": changes.boundary_changes,
    "token-drift": changes.boundary_changes,
    "bos-missing": changes.bos_changes,
    "bos-doubled": changes.bos_changes,
    "image-truncated": changes.truncation_changes,
    **dict.fromkeys(MEMORY_CODES, _memory_changes),
}


def _changes(code: str, seen: Simulation) -> Iterator[Change]:
    return _CHANGES.get(code, _limit_changes)(seen)


def _search(
    code: str, seen: Simulation, candidates: Iterator[Change], depth: int = 0
) -> tuple[list[str], Simulation] | None:
    """Changes, one after another, until this fault and every error are gone."""
    partial = []
    for change in candidates:
        with contextlib.suppress(MmlabError):
            changed = change.applied(seen)
            left = faults_of(changed)
            errors = [each.code for each in left.values() if each.severity == "error"]
            errors += outgrown(seen, changed)
            if code not in left and not errors:
                return [change.text], changed
            if code not in left and depth < _LONGEST_CHAIN:
                partial.append((change.text, changed, errors[0]))
    known = faults_of(seen)
    # A change that brings a new error is the last resort.
    for text, changed, error in sorted(partial, key=lambda each: each[2] not in known):
        rest = _search(error, changed, _changes(error, changed), depth + 1)
        if rest and code not in faults_of(rest[1]):
            return [text, *rest[0]], rest[1]
    return None


def _with_all_items(seen: Simulation) -> Simulation:
    """With the limit on their number lifted, which is another finding's matter."""
    flags = _raised_limit(seen) if _limit_cause(seen) == "too-many-images" else None
    return vary(seen, **flags) if flags else seen


def with_fix(found: Finding, seen: Simulation) -> Finding:
    """The finding with a fix that passes, or else with the catalogue's advice."""
    code = found.code
    if found.how == "real vLLM":  # the calculation did not see it, so it cannot judge a cure
        return found
    if cured := _search(code, seen, _changes(code, seen)) or _search(code, seen, _upgrades(seen)):
        (first, *later), fixed = cured
        steps = [first, *(f"Also {step[0].lower()}{step[1:]}" for step in later)]
        if code in MEMORY_CODES:
            steps += other_cures(seen)
        passing = Passing(fixed.request, fixed.server.deployment)
        found = replace(found, fix=" ".join(steps), passing=passing)
    if code in _SIZE_CAUSES and (cheaper := cheaper_way(_with_room(_with_all_items(seen)))):
        found = replace(found, fix=f"{found.fix} {cheaper}")
    return found


def workaround(seen: Simulation) -> str | None:
    """For a trace: the first change that makes the ids equal, or else one that ends the error."""
    trace, second_best = seen.trace, None
    if trace is None or trace.cause in (None, "image-size-rejected"):
        return None
    for change in _changes(trace.cause or "", seen):
        changed = change.applied(seen).trace
        if changed and changed.verdict == "same":
            return change.text
        if changed and changed.verdict == "differs" and trace.verdict == "error":
            second_best = second_best or change.text
    return second_best
