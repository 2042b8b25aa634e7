"""A case's way through vLLM, from start-up to the scheduler. One fault does not hide the next."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from mmlab.core.case import Case
from mmlab.core.finding import Finding, finding, not_checked
from mmlab.core.limits import TRACED_TOKENS
from mmlab.core.media import Cost, Image
from mmlab.core.messages import say
from mmlab.core.request import Part, Request, user_turn
from mmlab.core.trace import Trace
from mmlab.models.family import price
from mmlab.models.tokenizers import estimate_tokens
from mmlab.simulate.clips import CountedClip, byte_findings, count_clips, unchecked_clips
from mmlab.simulate.command.features import check_prompt_format
from mmlab.simulate.known_bugs import Conditions, check_known_bugs
from mmlab.simulate.prompt import choose_renderer
from mmlab.simulate.prompt_checks import check_prompt
from mmlab.simulate.request.checks import check_request
from mmlab.simulate.scheduler import run_scheduler
from mmlab.simulate.server import Server
from mmlab.simulate.simulation import Simulation, Startup
from mmlab.simulate.startup import float16_findings
from mmlab.simulate.trace import follow

T = TypeVar("T")
_ESTIMATE_ERROR = 0.35  # how far an estimated count of text tokens may be off
_THUMBNAIL = Image(64, 64)
# After one of these, it does not matter what the scheduler would do.
_BEFORE_THE_SCHEDULER = {
    "batch-too-small",
    "item-over-batch",
    "too-many-images",
    "media-too-large",
    "image-size-rejected",
}


class _Prompt(NamedTuple):
    gaps: tuple[int, ...]
    tokens: int  # before the media are expanded
    estimated_tokens: int = 0
    trace: Trace | None = None


def _followed_parts(request: Request) -> Request:
    """Return the request without the parts that mmlab cannot follow, such as image_embeds."""
    if not request.unjudged:
        return request
    return request.map_parts(lambda part: Part("text") if part.kind == "other" else part)


def _in_prompt_order(request: Request, images: Iterable[T], clips: Iterable[T]) -> tuple[T, ...]:
    """Merge a value for each image with one for each clip. Either may run out early."""
    images, clips = iter(images), iter(clips)
    merged = (next(images if item.modality == "image" else clips, None) for item in request.media)
    return tuple(value for value in merged if value is not None)


def _costs(request: Request, clips: Sequence[CountedClip], server: Server) -> tuple[Cost, ...]:
    """Return the cost of each medium, in the request's order."""
    images = price(server.family_for(request), tuple(map(server.as_received, request.images)))
    return _in_prompt_order(request, images, [clip.cost for clip in clips])


def _gaps(trace: Trace, lengths: list[int], trim: int) -> tuple[int, ...]:
    """Return the text tokens around the media, from the ranges or else from the total."""
    ranges = _in_prompt_order(trace.request, trace.ranges, trace.clip_ranges)
    if len(ranges) != len(lengths) or ranges != trace.media_ranges or trace.fix == "complete":
        text = trace.total - sum(lengths) if trace.search_ids else trace.prompt_total - len(lengths)
        return (max(0, text), *[0] * len(lengths))
    offsets, gaps, end = trace.token_offsets(), [], 0
    for place, length in zip(ranges, lengths, strict=True):
        begin = offsets[place.offset] - min(trim, length - place.length - trim)
        gaps.append(begin - end)
        end = begin + length
    return (*gaps, offsets[-1] - end)


def _traced_prompt(
    case: Case,
    request: Request,
    server: Server,
    clips: Sequence[CountedClip],
    costs: Sequence[Cost],
    image_tokens: float,
) -> _Prompt:
    """Follow the prompt token by token, with long clips left out and long images made small.

    A thumbnail has the same tokens at its edges, unless the family merges them with the text.
    """
    family, release = server.family, server.release
    image_costs = [cost for cost in costs if cost.modality == "image"]
    is_long = sum(cost.length for cost in image_costs) > image_tokens
    if is_long and family.has_formula and not family.joins(release):
        request = request.map_images(lambda _: _THUMBNAIL)
        costs = _costs(request, clips, server)

    clips_are_short = sum(clip.cost.length for clip in clips) <= TRACED_TOKENS
    clip_is_traced = [
        clips_are_short and bool(clip.rule) and server.model.takes(clip.cost.modality) is not False
        for clip in clips
    ]
    is_traced = _in_prompt_order(request, [True] * len(image_costs), clip_is_traced)
    if not all(is_traced):
        keeps = iter(is_traced)
        request = request.map_parts(
            lambda part: Part("text") if part.medium and not next(keeps) else part
        )

    trace = follow(request, server, choose_renderer(server, case.tokenizer), case.fix)
    lengths = [cost.length for cost, traced in zip(costs, is_traced, strict=True) if traced]
    gaps = list(_gaps(trace, lengths, family.range_trim(release)))
    for index, traced in enumerate(is_traced):
        if not traced:
            gaps.insert(index, 0)
    return _Prompt(tuple(gaps), trace.prompt_total, trace.estimated_tokens, trace)


def _processor_findings(
    request: Request, server: Server, costs: Sequence[Cost]
) -> Iterator[Finding]:
    for index, cost in enumerate(costs):
        if cost.error:
            message = say("simulate.size-refused", medium=cost.label)
            yield finding(
                "image-size-rejected", message, outcome="rejected", error=cost.error, image=index
            )
            break

    # The processor always follows a request's settings, but some releases' placeholders do not.
    if not costs or not request.processor_kwargs:
        return
    family = server.family.configured(request.processor_kwargs)
    processed = price(family, tuple(map(server.as_received, request.images)))
    placed = [(index, cost) for index, cost in enumerate(costs) if cost.modality == "image"]
    for cut, (index, placeholder) in zip(processed, placed, strict=False):
        if cut.grid != placeholder.grid:
            message = say(
                "simulate.tiles-misplaced",
                release=server.release.name,
                medium=cut.label,
                embeddings=cut.embeddings,
                placeholders=placeholder.embeddings,
            )
            fix = say("simulate.move-kwargs-to-server")
            yield finding("placeholder-mismatch", message, fix=fix, image=index)
            break


def _context_for_answer(request: Request, prompt: _Prompt, server: Server) -> int:
    """Return max_tokens plus what the server adds to it for its check: the unexpanded prompt."""
    if request.attached or not request.max_tokens:
        return 0
    return request.max_tokens + (0 if server.release.clamps_max_tokens else prompt.tokens)


def _context_needed(request: Request, prompt: _Prompt, total: int, server: Server) -> int:
    needed = max(total + 1, _context_for_answer(request, prompt, server))
    kept = request.options.get("truncate_prompt_tokens")
    if type(kept) is int and kept != 0 and not request.media:
        return min(needed, max(kept, 0) + (request.max_tokens or 1))
    return needed


def _context_findings(
    request: Request, prompt: _Prompt, total: int, server: Server, limit: int
) -> Iterator[Finding]:
    """Yield the overflow of the context. It is a warning if an estimated count decides it."""
    needed = _context_needed(request, prompt, total, server)
    margin = math.ceil(_ESTIMATE_ERROR * prompt.estimated_tokens)
    is_truncated = "truncate_prompt_tokens" in request.options and needed <= total
    is_close = needed - margin <= limit < needed + margin
    is_unsure = is_close and not is_truncated and (request.max_tokens or 0) < needed

    if needed <= limit:
        if is_unsure:
            message = say("simulate.context-is-close", needed=needed, limit=limit)
            yield finding("context-overflow", message, "warning")
        return
    if _context_for_answer(request, prompt, server) <= limit:
        media_tokens = total - sum(prompt.gaps)
        message = say("simulate.prompt-too-long", total=total, media=media_tokens, limit=limit)
    elif server.release.clamps_max_tokens or (request.max_tokens or 0) > limit:
        message = say("simulate.answer-too-long", answer=request.max_tokens, limit=limit)
    else:
        lengths = {"answer": request.max_tokens, "text": prompt.tokens, "limit": limit}
        message = say("simulate.text-and-answer-too-long", **lengths)
    if is_unsure:
        message = say("simulate.may-just-fit", overflow=message)
        yield finding("context-overflow", message, "warning", outcome="rejected")
    else:
        yield finding("context-overflow", message, outcome="rejected")


def calculate(
    case: Case, server: Server, startup: Startup, image_tokens: float = TRACED_TOKENS
) -> Simulation:
    """Run the case's request through a server that has started."""
    given, model, limits = case.request or user_turn("Hello"), server.model, startup.limits
    request = _followed_parts(given)
    counts_media = not model.uncounted and (model.takes_images or not request.images)
    clips = count_clips(request, server)
    costs = _costs(request, clips, server) if counts_media else ()
    if case.gaps is not None:
        prompt = _Prompt(case.gaps, sum(case.gaps))
    elif not counts_media:
        estimate = estimate_tokens(request.text)
        prompt = _Prompt((estimate,), estimate, estimate)
    else:
        prompt = _traced_prompt(case, request, server, clips, costs, image_tokens)
    total = sum(prompt.gaps) + sum(cost.length for cost in costs)
    needed = _context_needed(request, prompt, total, server)
    longest = max(total if costs else 0, limits.largest_item)

    overflow = list(_context_findings(request, prompt, total, server, limits.max_model_len))
    in_prompt = [
        *check_prompt(case, request, server, prompt.trace, longest),
        *_processor_findings(request, server, costs),
    ]
    is_answer_too_long = (request.max_tokens or 0) > limits.max_model_len
    overflows_first = is_answer_too_long and server.release.checks_max_tokens_first
    findings = [
        *startup.findings,
        *float16_findings(server, startup, case.request),
        *(check_prompt_format(server) if case.request else ()),
        *check_request(case, given, server),
        *byte_findings(request, costs, server),
        *(overflow + in_prompt if overflows_first else in_prompt + overflow),
    ]
    progress: tuple[int, ...] = ()
    is_scheduled = not limits.runs_v0 and min(needed, total + 1) <= limits.max_model_len
    if is_scheduled and _BEFORE_THE_SCHEDULER.isdisjoint(finding.code for finding in findings):
        stopped, progress = run_scheduler(costs, prompt.gaps, server, limits)
        if stopped:
            findings.append(stopped)
    findings += check_known_bugs(
        Conditions(server, limits, case.request and request, costs, prompt.gaps)
    )
    if startup.memory.finding:  # last, so that it hides no other stop
        findings.append(startup.memory.finding)
    findings += [*startup.memory.unchecked_findings, *unchecked_clips(request, clips, server)]
    if model.uncounted:
        what = say("simulate.prompt-not-counted", reason=model.uncounted)
        findings.append(not_checked(what, fix=say("simulate.give-model"), outcome="not checked"))

    if case.deployment is not server.deployment:
        case = replace(case, deployment=server.deployment)
    return Simulation(
        case=case,
        server=server,
        request=request,
        startup=startup,
        findings=tuple(findings),
        costs=costs,
        gaps=prompt.gaps,
        trace=prompt.trace,
        estimated_tokens=prompt.estimated_tokens,
        context_needed=needed,
        progress=progress,
    )
