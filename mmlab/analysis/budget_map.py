"""Cost and verdict over a whole plane of image sizes."""

from dataclasses import dataclass, field

import numpy as np

from mmlab.core.behaviour import Limits
from mmlab.core.deployment import Deployment
from mmlab.core.media import Image, Video, VideoCost
from mmlab.core.result import Result
from mmlab.core.storage import Array
from mmlab.models.family import CostGrid, Ints
from mmlab.simulate.simulate import with_lone_medium
from mmlab.simulate.simulation import Simulation

SMALLEST_SIDE = 128
COMMON_SIZES = {
    "VGA": (640, 480),
    "1024² generated": (1024, 1024),
    "Full HD": (1920, 1080),
    "4K screen": (3840, 2160),
    "phone screen": (1170, 2532),
    "12 MP photo": (4032, 3024),
    "24 MP camera": (6000, 4000),
    "A4, 300 dpi": (2480, 3508),
    "Letter, 100 dpi": (850, 1100),
}


@dataclass(frozen=True)
class NamedSize:
    name: str
    width: int
    height: int
    cause: str | None


@dataclass(frozen=True, eq=False)
class BudgetMap(Result):
    """Arrays are indexed [height, width]. `faults` indexes `causes`, whose first entry is None."""

    deployment: Deployment
    limits: Limits
    text_tokens: int
    unit: str
    common: tuple[NamedSize, ...]
    causes: tuple[str | None, ...]
    widths: Array = field(repr=False)
    heights: Array = field(repr=False)
    tiles: Array = field(repr=False)
    embeddings: Array = field(repr=False)
    lengths: Array = field(repr=False)
    faults: Array = field(repr=False)
    start_failure: str | None = None

    @property
    def summary(self) -> str:
        if self.start_failure:
            return self.start_failure
        is_fault = np.array([cause not in (None, "not-checked") for cause in self.causes])
        failing = is_fault[self.faults]
        if "not-checked" in self.causes:
            return (
                f"Not checked: images charged over {self.limits.batch} tokens, for which vLLM's "
                f"profiler decides. {failing.mean():.0%} of the sizes shown fail for other reasons."
            )
        if not failing.any():
            return f"Every size fits the encoder budget of {self.limits.ceiling}."
        if failing.all():
            return "No size goes through under these flags."
        verb = "hang" if self.causes[1:] == ("encoder-hang",) else "fail"
        lengths = self.lengths[failing]
        if not lengths.any():
            return "The processor refuses the most extreme shapes; every other size fits."
        return (
            f"Images of {lengths[lengths > 0].min()} tokens or more {verb}: "
            f"{failing.mean():.0%} of the sizes shown."
        )


def _causes(
    seen: Simulation, sizes: Ints, costs: CostGrid, text_tokens: int
) -> tuple[Ints, tuple[str | None, ...]]:
    """For each size of the plane, an index into the causes found."""
    embeddings, lengths = costs.embeddings.ravel(), costs.length.ravel()
    changes = (lengths[1:] != lengths[:-1]) | (embeddings[1:] != embeddings[:-1])
    starts = np.flatnonzero(np.concatenate(([True], changes)))
    # Sorted by bookkeeping tokens and then by length. A refused size, of length 0, stands alone.
    groups = np.where(lengths[starts] > 0, lengths[starts] - embeddings[starts] + 1, 0)
    keys = groups.astype(np.int64) << 32 | lengths[starts]
    distinct, first, which = np.unique(keys, return_index=True, return_inverse=True)
    causes: dict[str | None, int] = {None: 0}
    codes = np.full(len(distinct), -1, np.int8)

    def code_at(at: int) -> int:
        if codes[at] < 0:
            row, column = divmod(int(starts[first[at]]), len(sizes))
            cause = with_lone_medium(
                seen, Image(int(sizes[column]), int(sizes[row])), text_tokens
            ).cause
            codes[at] = causes.setdefault(cause, len(causes))
        return int(codes[at])

    def fill(low: int, high: int) -> None:
        """At equal bookkeeping a cause holds for one stretch of lengths, so its ends will do."""
        if code_at(low) == code_at(high) and distinct[low] >> 32 == distinct[high] >> 32:
            codes[low:high] = codes[low]
        elif high - low > 1:
            fill(low, (low + high) // 2)
            fill((low + high) // 2, high)

    fill(0, len(distinct) - 1)
    faults = np.repeat(codes[which], np.diff(starts, append=lengths.size))
    return faults.reshape(costs.length.shape), tuple(causes)


def map_sizes(seen: Simulation, text_tokens: int, max_side: int, points: int) -> BudgetMap:
    """One image of each size on the observation's server."""
    family = seen.server.family_for(seen.request)
    sides = np.geomspace(SMALLEST_SIDE, max_side, family.points(points)).round().astype(np.int64)
    costs = family.costs(sides[None, :], sides[:, None])
    faults, causes = _causes(seen, sides, costs, text_tokens)
    common = tuple(
        NamedSize(name, *size, with_lone_medium(seen, Image(*size), text_tokens).cause)
        for name, size in COMMON_SIZES.items()
    )
    return BudgetMap(
        basis=seen.server.basis(*seen.startup.notes),
        deployment=seen.server.deployment,
        limits=seen.limits,
        text_tokens=text_tokens,
        unit=family.unit,
        common=common,
        causes=causes,
        widths=sides,
        heights=sides,
        tiles=costs.rows * costs.columns,
        embeddings=costs.embeddings,
        lengths=costs.length,
        faults=faults,
        start_failure=failure.message if (failure := seen.startup.failure) else None,
    )


SHORT_SIDES = (144, 240, 360, 480, 720, 1080, 1440, 2160)
_MOST_FRAMES = 768
_COLUMNS = 36


@dataclass(frozen=True, eq=False)
class VideoMap:
    """Arrays are indexed [resolution, frames]. `faults` indexes `causes`, whose first is None."""

    sizes: tuple[tuple[int, int], ...]
    frames: tuple[int, ...]
    causes: tuple[str | None, ...]
    most_frames: tuple[int, ...]  # for each size, up to which every count goes through
    lengths: Array = field(repr=False)
    faults: Array = field(repr=False)


def _sizes(cost: VideoCost, shorts: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    own = min(cost.width, cost.height)
    return tuple(
        (round(cost.width * short / own), round(cost.height * short / own))
        for short in sorted({*shorts, own})
    )


def map_video(seen: Simulation, cost: VideoCost) -> VideoMap:
    """One video alone, of this one's shape, beside as many other tokens as the request has."""
    if seen.server.family.video:
        sizes, most, columns = _sizes(cost, SHORT_SIDES), _MOST_FRAMES, _COLUMNS
    else:  # each point is a run of the processor
        sizes, most, columns = _sizes(cost, (144, 360)), 64, 6
    pairs = np.geomspace(1, max(most, cost.frames) / 2, columns)
    frames = tuple(sorted({2 * round(each) for each in pairs.tolist()}))
    causes: dict[str | None, int] = {None: 0}
    lengths, faults = np.zeros((2, len(sizes), len(frames)), np.int32)
    others = seen.total - cost.length

    def observed(size: tuple[int, int], count: int) -> Simulation:
        return with_lone_medium(seen, Video(*size, count), others)

    most_frames = []
    for row, size in enumerate(sizes):
        for column, count in enumerate(frames):
            there = observed(size, count)
            lengths[row, column] = min(there.costs[0].length, 2**31 - 1)
            faults[row, column] = causes.setdefault(there.cause, len(causes))
        failing = np.flatnonzero(faults[row])
        works = frames[-1] if not failing.size else (0, *frames)[failing[0]]
        while failing.size and not observed(size, works + 2).cause:  # the edge between two columns
            works += 2
        most_frames.append(works)
    return VideoMap(sizes, frames, tuple(causes), tuple(most_frames), lengths, faults)
