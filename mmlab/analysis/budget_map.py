"""Which sizes go through? Cost and verdict over a plane of image sizes, or of a video's sizes."""

from dataclasses import dataclass, field

import numpy as np

from mmlab.core.behaviour import Limits
from mmlab.core.deployment import Deployment
from mmlab.core.finding import NOT_CHECKED, Finding
from mmlab.core.media import Image, Video, VideoCost
from mmlab.core.messages import say
from mmlab.core.result import CaseResult
from mmlab.core.search import largest_that_works
from mmlab.core.storage import Array
from mmlab.diagnosis.verdict import merge_verdicts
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
_SHORT_SIDES: tuple[int, ...] = (144, 240, 360, 480, 720, 1080, 1440, 2160)  # of a video
_MOST_FRAMES = 768
_FRAME_COLUMNS = 36


@dataclass(frozen=True)
class NamedSize:
    name: str
    width: int
    height: int
    cause: str | None


@dataclass(frozen=True, eq=False)
class BudgetMap(CaseResult):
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

    @property
    def answer(self) -> str:
        is_fault = np.array([cause not in (None, NOT_CHECKED) for cause in self.causes])
        failing = is_fault[self.faults]
        share = float(failing.mean())
        if NOT_CHECKED in self.causes:
            return say("analysis.map-unprofiled", batch=self.limits.batch, share=share)
        if share == 0:
            return say("analysis.every-size-fits", budget=self.limits.ceiling)
        if share == 1:
            return say("analysis.no-size-fits")
        lengths = self.lengths[failing]
        if not lengths.any():
            return say("analysis.only-shapes-rejected")
        shortest = int(lengths[lengths > 0].min())
        if self.causes[1:] == ("encoder-hang",):
            return say("analysis.sizes-hang", tokens=shortest, share=share)
        return say("analysis.sizes-fail", tokens=shortest, share=share)


@dataclass(frozen=True, eq=False)
class VideoMap:
    """Arrays are indexed [resolution, frames]. `faults` indexes `causes`, whose first is None."""

    sizes: tuple[tuple[int, int], ...]
    frames: tuple[int, ...]
    causes: tuple[str | None, ...]
    most_frames: tuple[int, ...]  # for each size, up to which every count goes through
    lengths: Array = field(repr=False)
    faults: Array = field(repr=False)


def _faults_by_size(
    simulation: Simulation, sides: Ints, costs: CostGrid, text_tokens: int
) -> tuple[Ints, list[Finding]]:
    """Return a finding for each cause, and for each size 0 or that finding's number from 1.

    Only a few sizes are simulated. Among the sizes with equally many bookkeeping tokens, a cause
    holds for one stretch of lengths, so a binary search finds its ends.
    """
    embeddings, lengths = costs.embeddings.ravel(), costs.length.ravel()
    changes = (lengths[1:] != lengths[:-1]) | (embeddings[1:] != embeddings[:-1])
    starts = np.flatnonzero(np.concatenate(([True], changes)))
    # Sorted by bookkeeping tokens and then by length. A rejected size, of length 0, stands alone.
    groups = np.where(lengths[starts] > 0, lengths[starts] - embeddings[starts] + 1, 0)
    keys = groups.astype(np.int64) << 32 | lengths[starts]
    distinct, first, which = np.unique(keys, return_index=True, return_inverse=True)
    stops: dict[str, Finding] = {}
    numbers = np.full(len(distinct), -1, np.int8)

    def number_at(index: int) -> int:
        if numbers[index] < 0:
            row, column = divmod(int(starts[first[index]]), len(sides))
            image = Image(int(sides[column]), int(sides[row]))
            if stop := with_lone_medium(simulation, image, text_tokens).stop:
                stops.setdefault(stop.code, stop)
            numbers[index] = list(stops).index(stop.code) + 1 if stop else 0
        return int(numbers[index])

    def fill(low: int, high: int) -> None:
        if number_at(low) == number_at(high) and distinct[low] >> 32 == distinct[high] >> 32:
            numbers[low:high] = numbers[low]
        elif high - low > 1:
            fill(low, (low + high) // 2)
            fill((low + high) // 2, high)

    fill(0, len(distinct) - 1)
    faults = np.repeat(numbers[which], np.diff(starts, append=lengths.size))
    return faults.reshape(costs.length.shape), list(stops.values())


def map_sizes(
    simulation: Simulation,
    text_tokens: int,
    max_side: int,
    points: int,
    findings: tuple[Finding, ...] = (),
) -> BudgetMap:
    """Send one image of each size to the simulation's server, which has these findings."""
    server = simulation.server
    family = server.family_for(simulation.request)
    sides = np.geomspace(SMALLEST_SIDE, max_side, family.points(points)).round().astype(np.int64)
    costs = family.costs(sides[None, :], sides[:, None])
    faults, stops = _faults_by_size(simulation, sides, costs, text_tokens)
    common = []
    familiar: dict[str, Finding] = {}
    for name, size in COMMON_SIZES.items():
        stop = with_lone_medium(simulation, Image(*size), text_tokens).stop
        common.append(NamedSize(name, *size, stop.code if stop else None))
        if stop:
            familiar.setdefault(stop.code, stop)
    # The headline's example is a size that is marked on the map, where one fails.
    examples = [familiar.get(stop.code, stop) for stop in stops]
    return BudgetMap(
        basis=server.basis(*simulation.startup.notes),
        findings=merge_verdicts([findings, examples]),
        deployment=server.deployment,
        limits=simulation.limits,
        text_tokens=text_tokens,
        unit=family.unit,
        common=tuple(common),
        causes=(None, *(stop.code for stop in stops)),
        widths=sides,
        heights=sides,
        tiles=costs.rows * costs.columns,
        embeddings=costs.embeddings,
        lengths=costs.length,
        faults=faults,
    )


def map_video(simulation: Simulation, cost: VideoCost) -> VideoMap:
    """Send one video of this one's shape, beside as many other tokens as the request has."""
    short_sides, most, columns = _SHORT_SIDES, _MOST_FRAMES, _FRAME_COLUMNS
    if not simulation.server.family.video:  # each point takes a run of the processor
        short_sides, most, columns = (144, 360), 64, 6
    short_side = min(cost.width, cost.height)
    sizes = tuple(
        (round(cost.width * side / short_side), round(cost.height * side / short_side))
        for side in sorted({*short_sides, short_side})
    )
    pairs = np.geomspace(1, max(most, cost.frames) / 2, columns)
    frames: tuple[int, ...] = tuple(sorted({2 * round(count) for count in pairs.tolist()}))

    def send(size: tuple[int, int], count: int) -> Simulation:
        return with_lone_medium(simulation, Video(*size, count), simulation.total - cost.length)

    def edge(size: tuple[int, int], faults: Ints) -> int:
        if not faults.any():
            return frames[-1]
        column = int(np.flatnonzero(faults)[0])
        passing = frames[column - 1] if column else 0
        between = range(passing + 2, frames[column], 2)
        most = largest_that_works(between, lambda count: not send(size, count).cause)
        return most or passing

    causes: dict[str | None, int] = {None: 0}
    lengths, faults = np.zeros((2, len(sizes), len(frames)), np.int32)
    for row, size in enumerate(sizes):
        for column, count in enumerate(frames):
            sent = send(size, count)
            lengths[row, column] = min(sent.costs[0].length, 2**31 - 1)
            faults[row, column] = causes.setdefault(sent.cause, len(causes))
    most_frames = tuple(map(edge, sizes, faults))
    return VideoMap(sizes, frames, tuple(causes), most_frames, lengths, faults)
