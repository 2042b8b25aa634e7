"""The costliest image that a processor accepts, against what vLLM's profiler assumes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mmlab.analysis.budget import Fit, fit_of
from mmlab.core.media import Image, ImageCost
from mmlab.core.result import Result
from mmlab.models.family import Family, Ints
from mmlab.simulate.simulate import vary, with_lone_medium
from mmlab.simulate.simulation import Simulation

LONGEST_SIDE = 60_000
_PROCESSED_SIDES = (64, 768, 1536, 3072)  # where each size costs a run of the processor
MOST_PIXELS = 89_478_485  # above this, Pillow warns of a decompression bomb


@lru_cache(maxsize=32)
def costliest(family: Family, measure: str, points: int) -> tuple[int, int]:
    """The smallest size of the highest cost, on a grid that is refined around its best points."""
    sides = np.array(_PROCESSED_SIDES)
    if family.has_formula:
        slivers = range(1, points // 4)  # they round most
        sides = _distinct([*np.geomspace(1, LONGEST_SIDE, points), *slivers])

    def best_of(widths: Ints, heights: Ints, count: int) -> list[tuple[int, int, int]]:
        pixels = widths[None, :] * heights[:, None]
        cost = getattr(family.costs(widths[None, :], heights[:, None]), measure).astype(np.int64)
        rank = np.where(pixels <= MOST_PIXELS, cost * 2**28 - pixels, -1)
        top = np.unravel_index(np.argsort(-rank, axis=None)[:count], rank.shape)
        return [
            (int(rank[y, x]), int(widths[x]), int(heights[y])) for y, x in zip(*top, strict=True)
        ]

    found = best_of(sides, sides, 1 + points // 20)
    if family.has_formula:
        found += [best_of(_around(width), _around(height), 1)[0] for _, width, height in found]
    return max(found)[1:]


def _around(side: int) -> Ints:
    return _distinct(np.linspace(max(1, side * 0.92 - 2), side * 1.08 + 2, 64))


def _distinct(sides: Iterable[float]) -> Ints:
    """np.unique would import numpy.ma, which a short command notices."""
    return np.array(sorted(set(map(int, sides))), dtype=np.int64)


@dataclass(frozen=True)
class WorstCase(Result):
    """`fit` is the costliest image under flags at which it fails, or None if it never does."""

    cost: ImageCost
    profiled: int | None  # the profiler's largest image as it counts it; None if not checked
    charge: int  # the costliest image, as the scheduler counts it
    fit: Fit | None

    @property
    def found(self) -> bool:
        return self.fit is not None

    @property
    def summary(self) -> str:
        costliest = (
            f"The costliest image, {self.cost.width}×{self.cost.height}, is charged {self.charge} "
            f"and is {self.cost.length} long"
        )
        if self.profiled is None:
            return f"Not checked. {costliest}. What the profiler assumes takes a run of `verify`."
        figures = f"{costliest}; the profiler assumes {self.profiled}."
        if self.fit is None:
            return f"None found. {figures}"
        verb = "hangs" if self.fit.outcome == "hang" else "is refused"
        return f"{figures} It {verb} at a batch of {self.fit.limits.batch}."


def _deployments(seen: Simulation) -> Iterator[Simulation]:
    """The user's own, then the largest batches that could fail, then those without video."""
    bases, (cost,) = [seen], seen.costs
    if any(item.modality == "video" for item in seen.startup.items):
        limit = seen.server.deployment.limit_mm_per_prompt | {"video": 0}
        bases.append(vary(seen, limit_mm_per_prompt=limit))
    for base in bases:
        yield base
        for batch in sorted(
            {cost.length - 1, seen.limits.charge(cost) - 1} - {0, -1}, reverse=True
        ):
            seqs = {"max_num_seqs": batch} if batch < 1024 else {}
            yield vary(base, None, **seqs, max_num_batched_tokens=batch)


def find_worst_case(seen: Simulation) -> WorstCase:
    limits, family = seen.limits, seen.server.family
    seen = with_lone_medium(seen, Image(*costliest(family, limits.scheduler_charges, 400)), 20)
    failing = (e for e in _deployments(seen) if e.cause in ("encoder-hang", "encoder-rejected"))
    hit = next(failing, None)
    items = seen.startup.items
    profiled = getattr(items[0], limits.profiler_counts) if items else 0
    note = f"Sizes up to {LONGEST_SIDE} px a side were searched on a refined grid, not one by one."
    if not family.has_formula:
        note = f"Only {len(_PROCESSED_SIDES) ** 2} sizes were tried, since each runs the processor."
    (cost,) = seen.costs
    assert isinstance(cost, ImageCost)
    return WorstCase(
        basis=seen.server.basis(*seen.startup.notes, note),
        cost=cost,
        profiled=profiled if limits.profiled else None,
        charge=limits.charge(cost),
        fit=fit_of(hit) if hit else None,
    )
