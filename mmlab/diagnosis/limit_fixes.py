"""Fixes for a request that is over a limit: raise the limit, or make the request cheaper."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mmlab.core.errors import MmlabError
from mmlab.core.finding import Change
from mmlab.core.media import Image
from mmlab.core.messages import Text, fixed, say
from mmlab.core.request import Request
from mmlab.core.search import smallest_that_works
from mmlab.diagnosis.image_fixes import image_fixes
from mmlab.diagnosis.image_sizes import costliest
from mmlab.diagnosis.memory_fixes import memory_fixes
from mmlab.diagnosis.request_fixes import without_images
from mmlab.diagnosis.video_fixes import video_changes
from mmlab.models.names import hint_for
from mmlab.simulate.limits import UNKNOWN_LENGTH, item_limit
from mmlab.simulate.memory.verdict import MEMORY_CODES
from mmlab.simulate.simulate import vary, with_counted_text
from mmlab.simulate.simulation import Simulation

_BATCH_CODES = ("encoder-hang", "encoder-rejected", "item-over-batch", "batch-too-small")
SIZE_CODES = ("encoder-hang", "encoder-rejected", "context-overflow")
LIMIT_CODES = (
    *_BATCH_CODES,
    "context-overflow",
    "max-model-len-too-large",
    "too-many-images",
    "request-kwargs-refused",
    "image-size-rejected",
    "media-too-large",
)
_MOST_RAISED = 6
_HALVINGS = 10


def serve_with(simulation: Simulation, **flags: Any) -> Change:
    """Return the change that sets these flags."""
    return Change(say("fix.serve-with", flags=simulation.server.deployment.spell(flags)), flags)


def _limit_hit(simulation: Simulation) -> str | None:
    """Return the code of the first limit that stops the request, whatever else does."""
    stops = (finding.code for finding in simulation.findings if finding.outcome != "ok")
    return next((code for code in stops if code in LIMIT_CODES), None)


def _raised_batch(simulation: Simulation) -> dict[str, Any] | None:
    """Return the smallest batch, or else encoder cache, that admits the request."""
    limits, deployment = simulation.limits, simulation.server.deployment
    quick = simulation.without_memory

    def is_enough(batch: int) -> bool:
        return _limit_hit(vary(quick, max_num_batched_tokens=batch)) not in _BATCH_CODES

    # Mostly the costliest item decides, which saves the search.
    usual = max(map(limits.charge, simulation.costs), default=0)
    if usual > limits.batch and is_enough(usual) and not is_enough(usual - 1):
        return {"max_num_batched_tokens": usual}
    context = min(limits.max_model_len, 2**24)
    most = max(simulation.total, limits.largest_item, context, deployment.max_num_seqs or 0)
    if batch := smallest_that_works(range(limits.batch + 1, most + 2048), is_enough):
        return {"max_num_batched_tokens": batch}
    if deployment.encoder_cache_size and simulation.costs:
        return {"encoder_cache_size": max(map(limits.charge, simulation.costs))}
    return None


def _raised_limit(simulation: Simulation) -> dict[str, Any] | None:
    """Return the one flag that lifts the first limit that is hit, by as little as possible."""
    code, server = _limit_hit(simulation), simulation.server
    context = server.model.context_length or UNKNOWN_LENGTH
    if code == "too-many-images" and (server.model.takes_images or simulation.costs):
        counts = Counter(medium.modality for medium in simulation.request.media)
        over = {kind: count for kind, count in counts.items() if count > item_limit(server, kind)}
        return {"limit_mm_per_prompt": server.deployment.limit_mm_per_prompt | over}
    if code == "request-kwargs-refused":
        return {"trust_request_mm_kwargs": True}
    if code == "max-model-len-too-large":
        return {"max_model_len": context}
    if code == "context-overflow" and simulation.context_needed <= context:
        with_answer = simulation.total + simulation.answer_tokens
        return {"max_model_len": min(max(simulation.context_needed, with_answer), context)}
    return _raised_batch(simulation) if code in _BATCH_CODES else None


def _memory_flags(simulation: Simulation) -> dict[str, Any] | None:
    """Return the cheapest flags that end a shortage of memory on the same GPU."""
    if simulation.cause not in MEMORY_CODES:
        return None
    options = (change.flags for _, change in memory_fixes(simulation))
    return next((flags for flags in options if "gpu" not in flags), None)


def smallest_flags(simulation: Simulation) -> dict[str, Any] | None:
    """Return the limits to raise so that the request goes through, or None if no flag helps."""
    flags: dict[str, Any] = {}
    for _ in range(_MOST_RAISED):
        if simulation.outcome in ("ok", "not checked"):
            return flags
        more = _raised_limit(simulation) or _memory_flags(simulation)
        if more is None:
            break
        flags, simulation = flags | more, vary(simulation, **more)
    return None


def _with_more_text(simulation: Simulation, tokens: int) -> Simulation:
    *gaps, last = simulation.gaps
    return with_counted_text(simulation, (*gaps, last + tokens))


def _with_room(simulation: Simulation) -> Simulation:
    """Count the text. If the context is short, add the answer and the estimate's error to it."""
    if simulation.context_needed <= simulation.limits.max_model_len:
        return with_counted_text(simulation)
    spare = math.ceil(simulation.estimated_tokens / 2) + simulation.answer_tokens
    request = simulation.request.without_options("max_tokens", "max_completion_tokens")
    return _with_more_text(replace(simulation, request=request), spare)


def _with_largest_image(simulation: Simulation) -> Request | None:
    """Return the request with the model's costliest image in place of its own costliest."""
    server, images = simulation.server, list(simulation.request.images)
    family = server.family_for(simulation.request)
    if not family.has_formula or not images or not simulation.costs:
        return None
    lengths = [cost.length for cost in simulation.costs if cost.modality == "image"]
    images[lengths.index(max(lengths))] = Image(*costliest(family))
    replacements = iter(images)
    return simulation.request.map_images(lambda _: next(replacements))


def _higher_limits(counted: Simulation) -> Iterator[Change]:
    """Yield the limits at which the model's largest image passes too, then this request's own."""
    counted = counted.without_memory  # the search goes on to fix that too
    flags = smallest_flags(counted) or _raised_limit(counted)
    if not flags:
        return
    if _limit_hit(counted) in SIZE_CODES and (largest := _with_largest_image(counted)):
        for_largest = smallest_flags(vary(counted, largest)) or {}
        higher = {
            name: for_largest[name]
            for name in ("max_model_len", "max_num_batched_tokens")
            if name in flags and for_largest.get(name, 0) > flags[name]
        }
        if higher:
            change = serve_with(counted, **flags | higher)
            yield replace(change, text=say("fix.holds-largest", step=change.text))
    yield serve_with(counted, **flags)


def _shorter_video(counted: Simulation) -> Iterator[Change]:
    """Yield the first fix for a video, naming the others too: only the user knows what matters."""
    fixes = [change for _, change in video_changes(counted)]
    if not fixes:
        return
    text = fixes[0].text
    for other in fixes[1:]:
        text = say("fix.or-else", first=text, second=other.text)
    is_known = all(video.known for video in counted.request.videos)
    if is_known and (flags := smallest_flags(counted)):
        whole = say("fix.keep-whole", step=serve_with(counted, **flags).text)
        text = say("fix.or-else", first=text, second=whole)
    yield replace(fixes[0], text=text)


def limit_changes(simulation: Simulation) -> Iterator[Change]:
    """Yield the changes to try against a limit, those that lose least first."""
    request, limit = simulation.request, simulation.limits.max_model_len
    if request.images and not simulation.server.model.takes_images:
        yield Change(say("fix.send-no-images"), request=without_images(request))
    is_tight, counted = simulation.context_needed > limit, _with_room(simulation)
    margin = math.ceil(simulation.estimated_tokens / 2) if is_tight else 0
    yield from _shorter_video(counted)
    yield from _higher_limits(_with_more_text(simulation, margin))
    if simulation.costs and request.images and not simulation.startup.fails:
        yield from image_fixes(request, counted)
    room = limit - simulation.total - margin
    if is_tight and room > 0:
        options = counted.request.options | {"max_tokens": room}
        text = say("fix.send-max-tokens", room=room)
        yield Change(text, request=replace(request, options=options))


def _cheaper_settings(simulation: Simulation) -> Iterator[dict[str, Any]]:
    """Yield processor settings that lower an image's cost, the mildest first."""
    family = simulation.server.family
    for name in family.knobs:
        value = getattr(family, name)
        if value is True:
            yield {name: False}
        elif name.startswith("max_"):
            yield from ({name: value >> step} for step in range(1, _HALVINGS) if value >> step)


def cheaper_images(simulation: Simulation) -> Text | None:
    """Return a sentence on the processor setting under which the present limits are enough."""
    server = simulation.server
    if not server.family.has_formula:
        hint = hint_for(server.model.known_as)
        if hint and hint.setting and simulation.request.images:
            return say("fix.cheaper-for-example", setting=fixed(hint.setting))
        return None
    if _limit_hit(simulation) == "too-many-images":  # that is another finding's matter
        simulation = vary(simulation, None, **_raised_limit(simulation) or {})
    counted = _with_room(simulation)
    largest = _with_largest_image(counted)
    if largest is None:
        return None
    for setting in _cheaper_settings(counted):
        flags = {"mm_processor_kwargs": server.deployment.mm_processor_kwargs | setting}
        with contextlib.suppress(MmlabError):  # a value that the processor does not take
            requests = (counted.request, largest)
            if all(vary(counted, request, **flags).outcome == "ok" for request in requests):
                return say("fix.cheaper", flags=server.deployment.spell(flags))
    return None
