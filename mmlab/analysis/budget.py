"""Media against a deployment's encoder budget and context, with the cures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from mmlab.analysis.budget_map import VideoMap, map_video
from mmlab.analysis.charts import Charts, charts_of, focus_of
from mmlab.core.behaviour import Limits
from mmlab.core.case import Case
from mmlab.core.deployment import Deployment
from mmlab.core.finding import Finding, Outcome
from mmlab.core.media import Audio, Cost, Image, Medium, Video, VideoCost
from mmlab.core.request import Request, user_turn
from mmlab.core.result import Result
from mmlab.diagnosis.cures import smallest_flags
from mmlab.diagnosis.sizes import cropped_sizes, scaled_sizes
from mmlab.diagnosis.video_cures import video_cures
from mmlab.simulate.server import releases_for
from mmlab.simulate.simulate import require_counts, simulate, vary, with_counted_text
from mmlab.simulate.simulation import Simulation

R = TypeVar("R", bound=Result)


@dataclass(frozen=True)
class Verdict:
    """The first finding that stops the request, or else that there is none."""

    outcome: Outcome
    cause: str | None = None  # a finding code
    reason: str = ""
    error: str | None = None  # vLLM's own words
    image: int | None = None  # the one at fault
    progress: tuple[int, ...] = ()  # prompt tokens computed after each step


@dataclass(frozen=True)
class ReleaseFit:
    release: str
    outcome: Outcome
    cause: str | None
    charge: int
    budget: int


@dataclass(frozen=True)
class Fit(Result):
    deployment: Deployment
    release: str  # the row of the release table that applies
    images: tuple[Image, ...]
    costs: tuple[Cost, ...]
    gaps: tuple[int, ...]  # text tokens before each image, and after the last
    limits: Limits
    verdict: Verdict
    flags: dict[str, Any] | None  # the smallest change that works
    nearest_sizes: tuple[tuple[int, int], ...] | None  # of any shape
    scaled_sizes: tuple[tuple[int, int], ...] | None  # of the same shape
    by_release: tuple[ReleaseFit, ...] = field(repr=False)
    request_kwargs: dict[str, Any] = field(default_factory=dict)  # the request's own settings
    findings: tuple[Finding, ...] = field(default=(), repr=False)  # all, not only the verdict's
    charts: Charts | None = field(default=None, repr=False, compare=False)
    clips: tuple[Video | Audio, ...] = ()
    request_media_kwargs: dict[str, Any] = field(default_factory=dict)
    video_cures: tuple[str, ...] = ()  # each works alone
    video_map: VideoMap | None = field(default=None, repr=False, compare=False)

    @property
    def media(self) -> tuple[Medium, ...]:
        """In the order of `costs`."""
        images, clips = iter(self.images), iter(self.clips)
        return tuple(next(images) if c.modality == "image" else next(clips) for c in self.costs)

    @property
    def video_cost(self) -> VideoCost | None:
        return _video_in_focus(self.costs, self.verdict.image)

    @property
    def request(self) -> Request:
        """A request with these media, and about as much text."""
        words = " ".join(["word"] * max(1, sum(self.gaps)))
        own = {
            "mm_processor_kwargs": self.request_kwargs,
            "media_io_kwargs": self.request_media_kwargs,
        }
        return user_turn(*self.media, words, **{name: v for name, v in own.items() if v})

    @property
    def outcome(self) -> Outcome:
        return self.verdict.outcome

    @property
    def focus(self) -> int:
        """The image at fault, or else the costliest."""
        return focus_of(self.costs, self.verdict.image)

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
    def next_working_release(self) -> str | None:
        """The first later release on which the same request goes through."""
        names = [each.release for each in self.by_release]
        later = self.by_release[names.index(self.release) + 1 :]
        return next((each.release for each in later if each.outcome == "ok"), None)

    @property
    def summary(self) -> str:
        return self.verdict.reason


def _video_in_focus(costs: Sequence[Cost], at_fault: int | None) -> VideoCost | None:
    """The video at fault, or else the costliest that was counted."""
    ranked = [costs[focus_of(costs, at_fault)], *sorted(costs, key=lambda cost: -cost.length)]
    return next((cost for cost in ranked if isinstance(cost, VideoCost) and cost.length), None)


def _with_figures(fit: Fit, seen: Simulation) -> Fit:
    if not fit.clips:
        return replace(fit, charts=charts_of(seen))
    video = fit.video_cost
    return replace(fit, video_map=map_video(seen, video) if video else None)


def _verdict(seen: Simulation) -> Verdict:
    if stop := seen.stop:
        return Verdict(stop.outcome, stop.code, stop.message, stop.error, stop.image, seen.progress)
    limits = seen.limits
    if limits.runs_v0:
        return Verdict("ok", reason="The V0 engine runs here; it has no encoder budget.")
    charge = max(map(limits.charge, seen.costs))
    budget = limits.ceiling if limits.profiled else f"at least {limits.ceiling}"
    reason = f"It fits: {charge} tokens charged against an encoder budget of {budget}."
    if not limits.profiled:
        reason += " vLLM's profiler was not checked."
    if doubt := seen.startup.memory.finding:
        reason += f" {doubt.message}"
    return Verdict("ok", reason=reason, progress=seen.progress)


def _across_releases(seen: Simulation) -> Iterator[ReleaseFit]:
    for release in releases_for(seen.server.model):
        there = vary(seen, vllm=release.name)
        if there.cause != "flag-refused" or release is seen.server.release:
            charge = max(map(there.limits.charge, there.costs))
            yield ReleaseFit(release.name, there.outcome, there.cause, charge, there.limits.ceiling)


def fit_of(seen: Simulation) -> Fit:
    """Without a formula the charts are left to `plot`: they take many runs of the processor."""
    seen = with_counted_text(seen)
    flags = nearest = scaled = None
    cures: tuple[str, ...] = ()
    if seen.outcome not in ("ok", "not checked"):
        flags = smallest_flags(seen)
        cures = tuple(cure.text for cure in video_cures(seen))
        if seen.request.images and not seen.startup.fails:
            scaled = scaled_sizes(seen)
            nearest = cropped_sizes(seen) or scaled
    fit = Fit(
        basis=seen.basis,
        deployment=seen.server.deployment,
        release=seen.server.release.name,
        images=tuple(map(seen.server.as_received, seen.request.images)),
        costs=seen.costs,
        gaps=seen.gaps,
        limits=seen.limits,
        verdict=_verdict(seen),
        flags=flags,
        nearest_sizes=nearest,
        scaled_sizes=scaled,
        by_release=tuple(_across_releases(seen)),
        request_kwargs=seen.request.processor_kwargs,
        findings=seen.findings,
        clips=seen.request.clips,
        request_media_kwargs=seen.request.option("media_io_kwargs"),
        video_cures=cures,
    )
    family = seen.server.family
    is_quick = family.video if fit.clips else family.has_formula
    return _with_figures(fit, seen) if is_quick else fit


def with_charts(result: R) -> R:
    """The result, with charts for its fit if that has none: it has no formula, or is an old one."""
    fit = result if isinstance(result, Fit) else getattr(result, "fit", None)
    if fit is None or fit.charts or fit.video_map:
        return result
    seen = require_counts(simulate(Case(fit.request, fit.deployment, gaps=fit.gaps)))
    charted: Any = _with_figures(fit, seen)
    return charted if fit is result else replace(result, fit=charted)  # type: ignore[call-arg]
