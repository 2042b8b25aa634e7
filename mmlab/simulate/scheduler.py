"""Whether a prompt is admitted and ever finished: vLLM's V1 scheduler, restated for one request."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from mmlab.core.behaviour import Limits
from mmlab.core.finding import CAUSES, Finding, finding, not_checked
from mmlab.core.media import Cost
from mmlab.core.messages import join, say
from mmlab.simulate.limits import has_shrunk_budget
from mmlab.simulate.server import Server

_SCHEDULER_SOURCE = (
    "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/core/sched/scheduler.py"
)
_VIDEO_HANG = "https://github.com/vllm-project/vllm/issues/26223"
_TEXT_PROMPT, _ANSWER = 20, 2  # the tokens of the example in `beside_text`


class Slot(NamedTuple):
    """An image as the scheduler sees it."""

    offset: int
    length: int
    charge: int  # what it takes from the encoder budget


@dataclass(frozen=True)
class Rules:
    batch: int  # tokens a step
    budget: int  # encoder tokens a step
    cache: int  # encoder tokens held until their image is fully read
    whole_items: bool = False  # a step stops short of an image that it cannot finish
    waits_for_whole_item: bool = False  # even when the image comes first in the step


class Schedule(NamedTuple):
    progress: tuple[int, ...]  # prompt tokens computed after each step
    blocked_by: int | None  # the image at which the request hangs forever


@lru_cache(maxsize=256)
def _schedule(total: int, slots: tuple[Slot, ...], rules: Rules) -> Schedule:
    """Step until the prompt is computed, or until a step changes nothing."""
    progress: list[int] = []
    computed = done = encoded = 0  # slots[:done] are freed; slots[done:encoded] are in the cache
    while computed < total:
        end = min(total, computed + rules.batch)
        budget = rules.budget
        free = rules.cache - sum(slot.charge for slot in slots[done:encoded])
        while encoded < len(slots) and slots[encoded].offset < end:
            offset, length, charge = slots[encoded]
            may_wait = computed < offset or rules.waits_for_whole_item
            cut = rules.whole_items and may_wait and end < offset + length
            if cut or charge > min(budget, free):
                end = max(offset, computed)
                break
            budget, free, encoded = budget - charge, free - charge, encoded + 1
        if end == computed:
            return Schedule(tuple(progress), encoded)
        computed = end
        progress.append(computed)
        while done < encoded and slots[done].offset + slots[done].length <= computed:
            done += 1
    return Schedule(tuple(progress), None)


def _slots(costs: Sequence[Cost], gaps: Sequence[int], limits: Limits) -> list[Slot]:
    slots, offset, trim = [], 0, limits.range_trim
    for cost, gap in zip(costs, gaps, strict=False):
        length = cost.length - 2 * trim
        slots.append(Slot(offset + gap + trim, length, limits.charge(cost)))
        offset += gap + cost.length
    return slots


def _admission_finding(
    index: int, slot: Slot, cost: Cost, server: Server, limits: Limits
) -> Finding | None:
    if slot.charge > limits.ceiling and not limits.profiled:
        what = say(
            "scheduler.unprofiled", medium=cost.label, charge=slot.charge, batch=limits.batch
        )
        return not_checked(what, outcome="not checked", image=index)
    if slot.charge > limits.cache and (wording := server.release.over_budget_error):
        figures = {"charge": slot.charge, "budget": limits.cache}
        message = say("scheduler.rejected", medium=cost.label, **figures)
        if has_shrunk_budget(server):
            message = join((message, say("startup.shrunk-budget")))
        error = say(wording, modality=cost.modality, **figures)
        return finding("encoder-rejected", message, outcome="rejected", error=error, image=index)
    return None


def _hang_finding(index: int, slot: Slot, cost: Cost, limits: Limits) -> Finding:
    source = _SCHEDULER_SOURCE  # no upstream issue describes the two rarer hangs
    if slot.charge > limits.ceiling:
        message = say(
            "scheduler.over-budget",
            medium=cost.label,
            charge=slot.charge,
            budget=limits.ceiling,
            excess=slot.charge - limits.ceiling,
        )
        source = _VIDEO_HANG if cost.modality == "video" else CAUSES["encoder-hang"].source
    elif limits.whole_items and slot.length > limits.batch:
        message = say(
            "scheduler.over-batch", medium=cost.label, length=slot.length, batch=limits.batch
        )
    else:
        message = say("scheduler.shared-token", medium=cost.label, cache=limits.cache)
    evidence = say("scheduler.limits", batch=limits.batch, largest=limits.largest_item)
    return finding(
        "encoder-hang", message, outcome="hang", evidence=evidence, image=index, source=source
    )


def run_scheduler(
    costs: Sequence[Cost], gaps: Sequence[int], server: Server, limits: Limits
) -> tuple[Finding | None, tuple[int, ...]]:
    """Return what stops the prompt, if anything, and its computed tokens after each step.

    `gaps` are the text tokens before each medium and after the last; -1 is a shared token.
    """
    release = server.release
    slots = _slots(costs, gaps, limits)
    for index, (slot, cost) in enumerate(zip(slots, costs, strict=True)):
        if stopped := _admission_finding(index, slot, cost, server, limits):
            return stopped, ()
    rules = Rules(
        limits.batch, limits.budget, limits.cache, limits.whole_items, release.waits_for_whole_item
    )
    total = sum(gaps) + sum(cost.length for cost in costs)
    progress, blocked = _schedule(total, tuple(slots), rules)
    if blocked is None:
        return None, progress
    return _hang_finding(blocked, slots[blocked], costs[blocked], limits), progress


class Work(NamedTuple):
    """What one request got in one step. The state is empty once it has finished."""

    state: str
    tokens: int
    computed: int
    prompt: int


class Step(NamedTuple):
    number: int
    image: Work
    text: Work


def _advance(last: Work, allowed: int, answered: int) -> Work:
    if last.state in ("done", ""):
        return last._replace(state="", tokens=0)
    if last.computed == last.prompt:
        return last._replace(state="done" if answered + 1 == _ANSWER else "answering", tokens=1)
    tokens = min(allowed, last.prompt - last.computed)
    return Work("reading" if tokens else "waiting", tokens, last.computed + tokens, last.prompt)


def beside_text(progress: tuple[int, ...], total: int, batch: int) -> list[Step]:
    """Return the image request's steps, beside a text request that gets the rest of each batch."""
    steps = [Step(0, Work("waiting", 0, 0, total), Work("waiting", 0, 0, _TEXT_PROMPT))]
    image_answered = text_answered = 0
    while True:
        number, image, text = steps[-1]
        allowed = progress[number] - image.computed if number < len(progress) else 0
        image = _advance(image, allowed, image_answered)
        if image.state == "waiting":
            image = image._replace(state="stalled")
        text = _advance(text, batch - image.tokens, text_answered)
        if image.state == "answering":
            image_answered += 1
        if text.state == "answering":
            text_answered += 1
        if image.state == text.state == "":
            return steps[1:]
        steps.append(Step(number + 1, image, text))
        if image.state == steps[-2].image.state == "stalled" and steps[-2].text.state == "":
            return steps[1:]
