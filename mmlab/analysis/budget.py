"""Do these images fit? Media against a deployment's encoder budget and context, with the fixes."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from mmlab.analysis.budget_map import NamedSize, VideoMap, map_sizes, map_video
from mmlab.analysis.cost import Series, cost_by_tiles, cost_by_width
from mmlab.core.behaviour import Limits
from mmlab.core.case import Case
from mmlab.core.deployment import Deployment
from mmlab.core.finding import Finding, Outcome
from mmlab.core.media import Audio, Cost, Image, Medium, Video, VideoCost
from mmlab.core.messages import say
from mmlab.core.patches import Patches
from mmlab.core.releases import Release
from mmlab.core.request import Request, user_turn
from mmlab.core.result import CaseResult, Result
from mmlab.core.storage import Array, Bytes
from mmlab.diagnosis.image_fixes import cropped_sizes, scaled_sizes
from mmlab.diagnosis.limit_fixes import smallest_flags
from mmlab.diagnosis.verdict import judge
from mmlab.diagnosis.video_fixes import VideoChange, video_changes
from mmlab.models.family import CostGrid
from mmlab.simulate.server import releases_for
from mmlab.simulate.simulate import require_counts, simulate, vary, with_counted_text
from mmlab.simulate.simulation import Simulation
from mmlab.simulate.trace import patches_of

_SHAPES = ((1, 1), (4, 3), (16, 9), (4, 1))
_PLANES = ("widths", "heights", "tiles", "embeddings", "lengths", "faults")
_MAP_POINTS = 200

AnyResult = TypeVar("AnyResult", bound=Result)


@dataclass(frozen=True, eq=False)
class Charts:
    """The data for a fit's figures."""

    unit: str
    by_tiles: Series  # the costliest image of each tile count
    by_shape: tuple[Series, ...]
    patches: Patches  # of the image in focus
    common: tuple[NamedSize, ...]
    causes: tuple[str | None, ...]
    planes: Bytes = field(repr=False)  # the map's arrays as a compressed .npz

    def map_arrays(self) -> dict[str, Array]:
        with np.load(io.BytesIO(self.planes), allow_pickle=False) as arrays:
            return {name: arrays[name] for name in _PLANES}


def _focus_of(costs: Sequence[Cost], at_fault: int | None) -> int:
    """Return the index of the medium at fault, or else of the costliest."""
    if at_fault is not None:
        return at_fault
    return max(range(len(costs)), key=lambda index: costs[index].length)


@dataclass(frozen=True)
class Verdict:
    """The first finding that stops the request, or else that it fits."""

    outcome: Outcome
    cause: str | None = None  # a finding code
    reason: str = ""
    error: str | None = None  # vLLM's own words
    image: int | None = None  # the index of the medium at fault
    progress: tuple[int, ...] = ()  # prompt tokens computed after each step


@dataclass(frozen=True)
class ReleaseFit:
    release: str
    outcome: Outcome
    cause: str | None
    charge: int
    budget: int


@dataclass(frozen=True)
class VideoFix:
    """A change that lets the videos through. One in the request's own settings has only a text."""

    text: str  # short enough for a button
    flags: dict[str, Any] | None = None  # as `Deployment.changed` takes them
    media: tuple[str, ...] | None = None  # a size for each of `Fit.media`, as `budget` takes them


@dataclass(frozen=True)
class Fit(CaseResult):
    deployment: Deployment
    release: str  # the row of the release table that applies
    images: tuple[Image, ...]
    costs: tuple[Cost, ...]
    gaps: tuple[int, ...]  # text tokens before each medium, and after the last
    limits: Limits
    verdict: Verdict
    flags: dict[str, Any] | None  # the smallest change that works
    nearest_sizes: tuple[tuple[int, int], ...] | None  # of any shape
    scaled_sizes: tuple[tuple[int, int], ...] | None  # of the same shape
    # This, `charts` and `video_map` are only for figures. `with_charts` fills them in.
    by_release: tuple[ReleaseFit, ...] = field(default=(), repr=False, compare=False)
    request_kwargs: dict[str, Any] = field(default_factory=dict)  # the request's own settings
    charts: Charts | None = field(default=None, repr=False, compare=False)
    clips: tuple[Video | Audio, ...] = ()
    request_media_kwargs: dict[str, Any] = field(default_factory=dict)
    video_cures: tuple[str, ...] = ()  # each works on its own
    video_fixes: tuple[VideoFix, ...] = field(default=(), repr=False)  # the same, as data
    video_map: VideoMap | None = field(default=None, repr=False, compare=False)
    upgrades: tuple[ReleaseFit, ...] = field(default=(), repr=False)  # where the outcome turns

    @cached_property
    def _simulation(self) -> Simulation:
        """What the figures are calculated from. Only a copy or a stored fit simulates again."""
        return simulate(Case(self.request, self.deployment, gaps=self.gaps, knows_flags=True))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_simulation"}

    @property
    def media(self) -> tuple[Medium, ...]:
        """The images and clips, in the order of `costs`."""
        images, clips = iter(self.images), iter(self.clips)
        return tuple(
            next(images) if cost.modality == "image" else next(clips) for cost in self.costs
        )

    @property
    def video_cost(self) -> VideoCost | None:
        """The video at fault, or else the costliest that could be counted."""
        by_length = sorted(self.costs, key=lambda cost: -cost.length)
        videos = (cost for cost in (self.cost, *by_length) if isinstance(cost, VideoCost))
        return next((video for video in videos if video.length), None)

    @property
    def request(self) -> Request:
        """A request with these media, and about as much text."""
        words = " ".join(["word"] * max(1, sum(self.gaps)))
        options = {
            "mm_processor_kwargs": self.request_kwargs,
            "media_io_kwargs": self.request_media_kwargs,
        }
        given = {name: value for name, value in options.items() if value}
        return user_turn(*self.media, words, **given)

    @property
    def outcome(self) -> Outcome:
        return self.verdict.outcome

    @property
    def focus(self) -> int:
        """The index of the medium at fault, or else of the costliest."""
        return _focus_of(self.costs, self.verdict.image)

    @property
    def cost(self) -> Cost:
        return self.costs[self.focus]

    @property
    def charge(self) -> int:
        return self.limits.charge(self.cost)

    @property
    def budget(self) -> int:
        return self.limits.ceiling

    @property
    def total(self) -> int:
        return sum(self.gaps) + sum(cost.length for cost in self.costs)

    @property
    def later_releases(self) -> tuple[ReleaseFit, ...]:
        """The verdicts that are known for later releases, oldest first."""
        names = [row.release for row in self.by_release]
        return self.upgrades or (self.by_release[names.index(self.release) + 1 :] if names else ())

    @property
    def next_working_release(self) -> str | None:
        """The first later release on which a request that fails here goes through."""
        return next((row.release for row in self.later_releases if row.outcome == "ok"), None)

    @property
    def answer(self) -> str:
        """That it fits. If it does not, a finding says so."""
        return self.verdict.reason if self.outcome == "ok" else ""


def _verdict(simulation: Simulation) -> Verdict:
    limits, progress = simulation.limits, simulation.progress
    if stop := simulation.stop:
        return Verdict(stop.outcome, stop.code, stop.message, stop.error, stop.image, progress)
    if limits.runs_v0:
        return Verdict("ok", reason=say("analysis.v0-has-no-budget"))
    figures = {"charge": max(map(limits.charge, simulation.costs)), "budget": limits.ceiling}
    if limits.profiled:
        return Verdict("ok", reason=say("analysis.fits", **figures), progress=progress)
    return Verdict("ok", reason=say("analysis.fits-unprofiled", **figures), progress=progress)


def _on_releases(simulation: Simulation, releases: Sequence[Release]) -> Iterator[ReleaseFit]:
    """Yield the verdict on each release that takes the flags, with its own transformers."""
    for release in releases:
        varied = simulation
        if release is not simulation.server.release:
            varied = vary(simulation, vllm=release.name, transformers=None)
            if varied.cause == "flag-refused":
                continue
        charge = max(map(varied.limits.charge, varied.costs))
        yield ReleaseFit(release.name, varied.outcome, varied.cause, charge, varied.limits.ceiling)


def _upgrades(simulation: Simulation) -> Iterator[ReleaseFit]:
    """Yield the next release that works. If the newest fails, add the first that fails again."""
    own = simulation.server.release
    later = [
        other for other in releases_for(simulation.server.model) if other.version > own.version
    ]
    # Counting the GPU's memory takes most of the time, and can only add a fault.
    quick = simulation.without_memory
    for index, release in enumerate(later):
        if vary(quick, vllm=release.name, transformers=None).outcome != "ok":
            continue
        (working,) = _on_releases(simulation, [release])
        if working.outcome == "ok":
            yield working
            if any(row.outcome != "ok" for row in _on_releases(simulation, later[-1:])):
                rest = _on_releases(simulation, later[index + 1 :])
                yield next(row for row in rest if row.outcome != "ok")
            return


def _video_fix(found: VideoChange, simulation: Simulation) -> VideoFix:
    label, change = found
    if not change.request or change.request.media == simulation.request.media:
        return VideoFix(label, flags=change.flags or None)
    sizes = (
        "{}x{}".format(*simulation.server.as_received(medium).size)
        if isinstance(medium, Image)
        else medium.spelled or ""
        for medium in change.request.media
    )
    return VideoFix(label, media=tuple(sizes))


def _charts(simulation: Simulation) -> Charts:
    family = simulation.server.family_for(simulation.request)
    focus = _focus_of(simulation.costs, simulation.stop.image if simulation.stop else None)
    cost = simulation.costs[focus]
    longest = max(8192 if family.has_formula else 4096, cost.width, cost.height)
    sizes = map_sizes(simulation, simulation.total - cost.length, longest, _MAP_POINTS)
    planes = io.BytesIO()
    np.savez_compressed(planes, **{name: getattr(sizes, name).astype(np.int32) for name in _PLANES})
    # A processor is only asked for the sizes that it has already processed for the map.
    processed = CostGrid(sizes.tiles, sizes.tiles, sizes.embeddings, sizes.lengths)
    return Charts(
        unit=family.unit,
        by_tiles=cost_by_tiles(family, None if family.has_formula else processed),
        by_shape=tuple(cost_by_width(family, shape, longest) for shape in _SHAPES),
        patches=patches_of(simulation, simulation.request.images[focus]),
        common=sizes.common,
        causes=sizes.causes,
        planes=planes.getvalue(),
    )


def fit_of(simulation: Simulation, findings: tuple[Finding, ...] | None = None) -> Fit:
    """Return the fit, without the data for its figures. `findings` saves judging it again."""
    findings = judge(simulation) if findings is None else findings
    simulation = with_counted_text(simulation)
    request, server = simulation.request, simulation.server
    is_stopped = simulation.outcome not in ("ok", "not checked")
    can_resize = is_stopped and request.images and not simulation.startup.fails
    scaled = scaled_sizes(simulation) if can_resize else None
    for_videos = video_changes(simulation) if is_stopped else []
    fit = Fit(
        basis=simulation.basis,
        findings=findings,
        deployment=server.deployment,
        release=server.release.name,
        images=tuple(map(server.as_received, request.images)),
        costs=simulation.costs,
        gaps=simulation.gaps,
        limits=simulation.limits,
        verdict=_verdict(simulation),
        flags=smallest_flags(simulation) if is_stopped else None,
        nearest_sizes=(cropped_sizes(simulation) or scaled) if can_resize else None,
        scaled_sizes=scaled,
        upgrades=tuple(_upgrades(simulation)) if is_stopped else (),
        request_kwargs=request.processor_kwargs,
        clips=request.clips,
        request_media_kwargs=request.option("media_io_kwargs"),
        video_cures=tuple(change.text for _, change in for_videos),
        video_fixes=tuple(_video_fix(found, simulation) for found in for_videos),
    )
    vars(fit)["_simulation"] = simulation  # the model's files may change before a figure is drawn
    return fit


def _with_figure_data(fit: Fit, kind: str | None) -> Fit:
    lacks_releases = kind in (None, "releases") and not fit.by_release
    lacks_charts = kind not in ("releases", "scheduler") and not (fit.charts or fit.video_map)
    if not lacks_releases and not lacks_charts:
        return fit
    simulation = require_counts(fit._simulation)
    if lacks_releases:
        rows = _on_releases(simulation, releases_for(simulation.server.model))
        fit = replace(fit, by_release=tuple(rows))
    if lacks_charts and not fit.clips:
        return replace(fit, charts=_charts(simulation))
    if lacks_charts and fit.video_cost:
        return replace(fit, video_map=map_video(simulation, fit.video_cost))
    return fit


def with_charts(result: AnyResult, kind: str | None = None) -> AnyResult:
    """Return the result with the data for its fit's figures, or only for one kind of them."""
    fit = result if isinstance(result, Fit) else getattr(result, "fit", None)
    if fit is None:
        return result
    charted: Any = _with_figure_data(fit, kind)
    return charted if fit is result else replace(result, fit=charted)  # type: ignore[call-arg]
