"""A case's way through vLLM, from start-up to the scheduler. One fault does not hide the next."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

from mmlab.core.case import Case
from mmlab.core.finding import Finding, finding, not_checked
from mmlab.core.limits import TRACED_TOKENS
from mmlab.core.media import Cost
from mmlab.core.request import Part, Request, user_turn
from mmlab.core.trace import Trace
from mmlab.models.family import price
from mmlab.models.tokenizers import estimate_tokens
from mmlab.simulate.admission import body_findings, run_scheduler
from mmlab.simulate.clips import Counted, byte_findings, count_clips, unchecked_clips
from mmlab.simulate.prompt import choose_tools
from mmlab.simulate.server import Server
from mmlab.simulate.simulation import Simulation, Startup
from mmlab.simulate.tool_calls import follows_tools, tool_findings
from mmlab.simulate.trace import follow

# Flags that change the prompt or the limits in ways that mmlab does not follow.
_PROMPT_FLAGS = ("chat_template", "tokenizer", "tokenizer_mode", "hf_overrides", "config")
# After these, what the scheduler would do says nothing.
_BEFORE_THE_SCHEDULER = (
    "batch-too-small",
    "item-over-batch",
    "too-many-images",
    "media-too-large",
    "image-size-rejected",
)


def _followed_part(request: Request) -> Request:
    if not request.unjudged:
        return request
    return request.map_parts(lambda part: Part("text") if part.kind == "other" else part)


def _costs(request: Request, clips: Sequence[Counted], server: Server) -> tuple[Cost, ...]:
    """One for each medium, in the request's order."""
    received = tuple(map(server.as_received, request.images))
    images, others = iter(price(server.family_for(request), received)), iter(clips)
    return tuple(
        next(images) if each.modality == "image" else next(others).cost for each in request.media
    )


def _traced(request: Request, clips: Sequence[Counted], server: Server) -> list[bool]:
    """For each medium, whether the trace spells it out. Any other is only counted."""
    is_short = sum(each.cost.length for each in clips) <= TRACED_TOKENS
    spelled = (
        is_short and bool(each.rule) and server.model.takes(each.cost.modality) is not False
        for each in clips
    )
    return [each.modality == "image" or next(spelled) for each in request.media]


def _with_only(request: Request, kept: list[bool]) -> Request:
    keeps = iter(kept)
    return request.map_parts(lambda part: Part("text") if part.medium and not next(keeps) else part)


def _prompt_changers(request: Request, server: Server) -> list[str]:
    flags = server.deployment.other_flags
    names = [f"--{n.replace('_', '-')}" for n in _PROMPT_FLAGS if flags.get(n, "auto") != "auto"]
    if request.options.get("chat_template"):
        names.append("the request's chat_template")
    return names


def follows_prompt(request: Request, server: Server) -> bool:
    """False where the real prompt is not the one that mmlab renders."""
    return follows_tools(request, server) and not _prompt_changers(request, server)


def _left_out(request: Request, server: Server) -> Iterator[Finding]:
    for kind in request.unjudged:
        yield not_checked(f"the request's {kind}.")
    for changer in _prompt_changers(request, server):
        yield not_checked(f"the prompt, which {changer} may change.")
    kwargs = server.deployment.mm_processor_kwargs | request.processor_kwargs
    for name in server.family.unknown_settings(kwargs) if request.media else ():
        yield not_checked(f"the processor setting {name}, which mmlab does not know.")


def _gaps(trace: Trace, lengths: list[int], trim: int) -> tuple[int, ...]:
    """The text tokens around the images, from the ranges or, where there are none, the total."""
    images, clips = iter(trace.ranges), iter(trace.clip_ranges)
    kinds = (images if each.modality == "image" else clips for each in trace.request.media)
    places = tuple(filter(None, (next(kind, None) for kind in kinds)))
    if len(places) != len(lengths) or places != trace.media_ranges or trace.fix == "complete":
        text = trace.total - sum(lengths) if trace.search_ids else trace.prompt_total - len(lengths)
        return (max(0, text), *[0] * len(lengths))
    offsets, gaps, end = trace.token_offsets(), [], 0
    for place, length in zip(places, lengths, strict=True):
        begin = offsets[place.offset] - min(trim, length - place.length - trim)
        gaps.append(begin - end)
        end = begin + length
    return (*gaps, offsets[-1] - end)


def _prompt_finding(trace: Trace, server: Server) -> Finding:
    assert trace.cause
    evidence = trace.error or ""
    if (
        trace.cause in ("marker-missing", "marker-extra")
        and trace.prompt_ids
        and not trace.request.clips
    ):
        marker = server.family.marker
        markers = sum(trace.pieces[token] == marker for token in trace.prompt_ids)
        evidence = (
            f"{markers} × {marker} for {len(trace.request.media)} image(s). {evidence}".strip()
        )
    is_server_error = trace.cause == "newline-merge" or (
        trace.cause == "marker-missing" and not server.release.no_marker_is_client_error
    )
    failure = "error" if is_server_error else "rejected"
    return finding(
        trace.cause,
        trace.summary,
        "warning" if trace.cause == "token-drift" else "error",
        evidence=evidence,
        outcome=failure if trace.verdict == "error" else "ok",
        error=trace.error,
    )


def _size_findings(costs: Sequence[Cost]) -> list[Finding]:
    for index, cost in enumerate(costs):
        if cost.error:
            message = f"The processor refuses the {cost.label}."
            return [
                finding(
                    "image-size-rejected",
                    message,
                    outcome="rejected",
                    error=cost.error,
                    image=index,
                )
            ]
    return []


def _misplaced_findings(request: Request, server: Server, costs: Sequence[Cost]) -> list[Finding]:
    """The processor always follows a request's settings; some releases' placeholders do not."""
    family = server.family.configured(request.processor_kwargs)
    if not costs or family == server.family_for(request):
        return []
    processed = price(family, tuple(map(server.as_received, request.images)))
    places = [(index, cost) for index, cost in enumerate(costs) if cost.modality == "image"]
    for made, (index, placed) in zip(processed, places, strict=False):
        if made.grid != placed.grid:
            message = (
                f"vLLM {server.release.name} cuts the {made.label} by the request's "
                f"mm_processor_kwargs, into {made.embeddings} embeddings, but lays out the prompt "
                f"by the server's, for {placed.embeddings}. The model fails or sees wrong tiles."
            )
            fix = "Move the setting to the server's --mm-processor-kwargs."
            return [finding("placeholder-mismatch", message, fix=fix, image=index)]
    return []


def _with_answer(request: Request, text: int, server: Server) -> int:
    """max_tokens, and what the server adds to it for its check: the unexpanded prompt."""
    if request.attached or not request.max_tokens:
        return 0
    return request.max_tokens if server.release.clamps_max_tokens else text + request.max_tokens


def _overflow(message: str) -> Finding:
    return finding("context-overflow", message, outcome="rejected")


def calculate(case: Case, server: Server, startup: Startup) -> Simulation:
    given, model, limits = case.request or user_turn("Hello"), server.model, startup.limits
    request = _followed_part(given)
    counts_media = not model.uncounted and (model.takes_images or not request.images)
    clips = count_clips(request, server)
    costs = _costs(request, clips, server) if counts_media else ()

    trace, estimated, prompt_findings = None, 0, []
    if case.gaps is not None:
        gaps, text = case.gaps, sum(case.gaps)
    elif model.uncounted or (request.media and not counts_media):
        text = estimated = estimate_tokens(request.text)
        gaps = (text,)
    else:
        traced, tools = _traced(request, clips, server), choose_tools(server, case.tokenizer)
        trace = follow(
            request if all(traced) else _with_only(request, traced), server, tools, case.fix
        )
        lengths = [cost.length for cost in compress(costs, traced)]
        known = iter(_gaps(trace, lengths, server.family.range_trim(server.release)))
        gaps = (*(next(known) if is_traced else 0 for is_traced in traced), next(known))
        text, estimated = trace.prompt_total, trace.estimated_tokens
        if trace.cause not in (None, "image-size-rejected") and follows_prompt(given, server):
            prompt_findings = [_prompt_finding(trace, server)]

    total, limit = sum(gaps) + sum(cost.length for cost in costs), limits.max_model_len
    with_answer, kept = (
        _with_answer(request, text, server),
        request.options.get("truncate_prompt_tokens"),
    )
    needed = max(total + 1, with_answer)
    if type(kept) is int and kept != 0 and not request.media:
        needed = min(needed, max(kept, 0) + (request.max_tokens or 1))

    findings = [
        *startup.findings,
        *tool_findings(case, request, server),
        *body_findings(request, server),
    ]
    findings += byte_findings(request, costs, server)
    if min(needed, with_answer) > limit:
        beside = f" with {text} tokens of text" if with_answer > (request.max_tokens or 0) else ""
        findings.append(
            _overflow(f"max_tokens {request.max_tokens}{beside} exceeds --max-model-len {limit}.")
        )
    findings += (
        prompt_findings + _size_findings(costs) + _misplaced_findings(request, server, costs)
    )
    progress: tuple[int, ...] = ()
    if min(needed, total + 1) > limit:
        kinds = "media" if request.clips else "images"
        message = (
            f"The prompt takes {total} tokens, {total - sum(gaps)} of them for {kinds}, and "
            f"--max-model-len {limit} leaves no room for an answer."
        )
        findings.append(_overflow(message))
    elif not limits.runs_v0 and not any(each.code in _BEFORE_THE_SCHEDULER for each in findings):
        stopped, progress = run_scheduler(costs, gaps, server, limits)
        findings += filter(None, [stopped])
    findings += filter(None, [startup.memory.finding])  # last, so that it hides nothing
    findings += [*_left_out(given, server), *unchecked_clips(request, clips, server)]
    if model.uncounted:
        what = f"the prompt and its images, since {model.uncounted}"
        findings.append(not_checked(what, outcome="not checked"))
    case = replace(case, deployment=server.deployment)
    return Simulation(
        case,
        server,
        request,
        startup,
        tuple(findings),
        costs,
        gaps,
        trace,
        estimated,
        needed,
        progress,
    )
