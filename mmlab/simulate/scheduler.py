"""vLLM's V1 scheduler, restated for one request with images."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple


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
    blocked_by: int | None  # the image at which the request waits for ever


@lru_cache(maxsize=256)
def schedule(total: int, slots: tuple[Slot, ...], rules: Rules) -> Schedule:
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


def _advance(last: Work, allowed: int, answered: int, answer: int) -> Work:
    if last.state in ("done", ""):
        return last._replace(state="", tokens=0)
    if last.computed == last.prompt:
        return last._replace(state="done" if answered + 1 == answer else "answering", tokens=1)
    tokens = min(allowed, last.prompt - last.computed)
    return Work("reading" if tokens else "waiting", tokens, last.computed + tokens, last.prompt)


def beside_text(
    progress: tuple[int, ...], total: int, batch: int, text: int = 20, answer: int = 2
) -> list[Step]:
    """The image request's steps, with a short text request that gets what is left of each batch."""
    steps = [Step(0, Work("waiting", 0, 0, total), Work("waiting", 0, 0, text))]
    image_answered = text_answered = 0
    while True:
        _, image, other = steps[-1]
        at = len(steps) - 1
        allowed = progress[at] - image.computed if at < len(progress) else 0
        image = _advance(image, allowed, image_answered, answer)
        if image.state == "waiting":
            image = image._replace(state="stalled")
        other = _advance(other, batch - image.tokens, text_answered, answer)
        if image.state == "answering":
            image_answered += 1
        if other.state == "answering":
            text_answered += 1
        if image.state == other.state == "":
            return steps[1:]
        steps.append(Step(at + 1, image, other))
        if image.state == steps[-2].image.state == "stalled" and steps[-2].text.state == "":
            return steps[1:]
