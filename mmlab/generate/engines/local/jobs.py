"""Groups an engine's jobs by prompt, and keeps track of which row answers which of them."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from mmlab.core.request import Request
from mmlab.generate.engines.base import Job
from mmlab.generate.engines.local.rows import Row
from mmlab.generate.engines.settings import Settings


@dataclass(eq=False)
class Group:
    """The unanswered jobs that share a prefill: one request, at one resolution."""

    request: Request
    jobs: dict[int, Settings] = field(default_factory=dict)  # by index
    answer_start: Sequence[int] = ()
    is_too_large: bool = False  # it ran out of memory alone

    def distinct_jobs(self) -> Iterable[list[int]]:
        """Return the indices for each row. Greedy jobs that differ only in seed need just one."""
        indices: dict[Settings | int, list[int]] = {}
        for index, settings in self.jobs.items():
            distinct = replace(settings, seed=0) if settings.greedy else settings
            indices.setdefault(index if distinct.seed == -1 else distinct, []).append(index)
        return indices.values()


def group_jobs(jobs: Sequence[Job]) -> list[Group]:
    """Return the groups. Those that can share their images' features come one after another."""
    by_pixels: dict[object, dict[object, list[Group]]] = {}
    for index, (request, settings) in enumerate(jobs):
        resolution = repr([request.options.get("mm_processor_kwargs"), settings.resolution()])
        by_text = by_pixels.setdefault((request.images, resolution), {})
        # A request's options cannot be hashed, so the last step is a comparison.
        similar = by_text.setdefault((request.parts, request.prompt, request.prompt_token_ids), [])
        group = next((group for group in similar if group.request == request), None)
        if group is None:
            similar.append(group := Group(request))
        group.jobs[index] = settings
    return [group for texts in by_pixels.values() for groups in texts.values() for group in groups]


class JobQueue:
    """The groups that wait, and the jobs of each row that has been made."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.waiting = deque(groups)
        self.started: dict[Row, tuple[Group, list[int]]] = {}
        self._total = self._unanswered = sum(len(group.jobs) for group in groups)

    def jobs_of(self, row: Row) -> Iterator[tuple[int, Settings]]:
        group, indices = self.started[row]
        return ((index, group.jobs[index]) for index in indices)

    def finish(self, row: Row) -> None:
        group, indices = self.started.pop(row)
        for index in indices:
            del group.jobs[index]
        self._unanswered -= len(indices)

    def restart(self) -> None:
        """Put the unfinished jobs back at the front."""
        groups = dict.fromkeys(group for group, _ in self.started.values())
        self.waiting.extendleft(reversed(groups))
        self.started = {}

    def fraction_done(self) -> float:
        begun = sum(
            len(indices) * len(row.tokens) / row.max_length
            for row, (_, indices) in self.started.items()
        )
        return 1 - (self._unanswered - begun) / self._total
