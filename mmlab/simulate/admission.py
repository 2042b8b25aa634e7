"""Whether a running server admits a request, and whether its scheduler ever finishes it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mmlab.core.behaviour import Limits
from mmlab.core.finding import Finding, finding, not_checked
from mmlab.core.media import Cost
from mmlab.core.messages import say
from mmlab.core.request import Request
from mmlab.simulate.limits import item_limit
from mmlab.simulate.request_checks import refused_fields
from mmlab.simulate.scheduler import Rules, Slot, schedule
from mmlab.simulate.server import Server

_REQUEST_KWARGS = ("mm_processor_kwargs", "media_io_kwargs")

_SCHEDULER = "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/core/sched/scheduler.py"


def body_findings(request: Request, server: Server) -> Iterator[Finding]:
    """What vLLM refuses before it builds the prompt."""
    deployment = server.deployment
    if refusals := refused_fields(request, server):
        what = ". It also refuses ".join(each.what for each in refusals)
        message = f"vLLM {server.release.name} refuses {what}."
        yield finding("request-invalid", message, outcome="rejected")
    is_trusted = deployment.trust_request_mm_kwargs or deployment.offline or request.attached
    own = next((name for name in _REQUEST_KWARGS if request.option(name)), None)
    if own and server.release.has_trust_kwargs_flag and not is_trusted:
        yield finding(
            "request-kwargs-refused",
            f"vLLM {server.release.name} refuses a request that sets its own {own}.",
            outcome="rejected",
            error=say("vllm.untrusted-kwargs", name=own),
        )
    for modality, count in Counter(each.modality for each in request.media).items():
        if modality != "image" and server.model.takes(modality) is False:
            message = f"vLLM takes no {modality} for {server.model.name}, and refuses the request."
            yield finding("modality-unsupported", message, outcome="rejected")
        elif modality == "image" and not server.model.takes_images:
            message = f"{server.model.name} is a text model, and the request has {modality}s."
            yield finding("too-many-images", message, outcome="rejected")
        elif count > (most := item_limit(server, modality)):
            message = f"The request has {count} {modality}s and vLLM admits {most}."
            yield finding("too-many-images", message, outcome="rejected")


def _slots(costs: Sequence[Cost], gaps: Sequence[int], trim: int, limits: Limits) -> list[Slot]:
    slots, offset = [], 0
    for cost, gap in zip(costs, gaps, strict=False):
        length = cost.length - 2 * trim
        slots.append(Slot(offset + gap + trim, length, min(limits.charge(cost), length)))
        offset += gap + cost.length
    return slots


def _why_it_waits(slot: Slot, limits: Limits) -> str:
    if slot.charge > limits.ceiling:
        return (
            f"the scheduler charges {slot.charge} tokens against an encoder budget of "
            f"{limits.ceiling}, {slot.charge - limits.ceiling} too many"
        )
    if limits.whole_items and slot.length > limits.batch:
        return (
            f"its {slot.length} tokens must go in one step, and --max-num-batched-tokens is "
            f"{limits.batch}"
        )
    return (
        f"it shares a token with the image before it, and the encoder cache of {limits.cache} "
        "cannot hold both"
    )


def run_scheduler(
    costs: Sequence[Cost], gaps: Sequence[int], server: Server, limits: Limits
) -> tuple[Finding | None, tuple[int, ...]]:
    """What stops the prompt, if anything, and its tokens computed after each step.

    `gaps` are the text tokens before each item and after the last; -1 is a shared token.
    """
    release = server.release
    slots = _slots(costs, gaps, server.family.range_trim(release), limits)
    for index, (slot, cost) in enumerate(zip(slots, costs, strict=True)):
        if slot.charge > limits.ceiling and not limits.profiled:
            what = (
                f"whether the {cost.label} fits the encoder budget. It is charged {slot.charge} "
                f"tokens, more than the batch of {limits.batch}, so vLLM's profiler decides. "
                "`verify` asks the real release."
            )
            return not_checked(what, outcome="not checked", image=index), ()
        if slot.charge > limits.cache and release.over_budget_error:
            message = (
                f"vLLM refuses the {cost.label} with HTTP 400: {slot.charge} embeddings against "
                f"an encoder budget of {limits.cache}."
            )
            error = say(
                release.over_budget_error,
                charge=slot.charge,
                budget=limits.cache,
                modality=cost.modality,
            )
            return finding(
                "encoder-rejected", message, outcome="rejected", error=error, image=index
            ), ()
    rules = Rules(
        limits.batch, limits.budget, limits.cache, limits.whole_items, release.waits_for_whole_item
    )
    total = sum(gaps) + sum(cost.length for cost in costs)
    progress, blocked = schedule(total, tuple(slots), rules)
    if blocked is None:
        return None, progress
    message = f"The {costs[blocked].label} waits for ever: {_why_it_waits(slots[blocked], limits)}."
    evidence = (
        f"--max-num-batched-tokens is {limits.batch}, and the profiler's largest item is "
        f"{limits.largest_item}."
    )
    found = finding("encoder-hang", message, outcome="hang", evidence=evidence, image=blocked)
    # The catalogue cites the hang over the budget. No issue tells of the other two.
    if slots[blocked].charge <= limits.ceiling:
        found = replace(found, source=_SCHEDULER)
    elif costs[blocked].modality == "video":
        found = replace(found, source="https://github.com/vllm-project/vllm/issues/26223")
    return found, progress
