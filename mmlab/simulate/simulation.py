"""An observation: what vLLM does with a case. All that mmlab says of a request is read from one."""

from dataclasses import dataclass, field, replace

from mmlab.core.behaviour import Behaviour, Limits
from mmlab.core.case import Case
from mmlab.core.finding import Finding, Outcome
from mmlab.core.media import Cost
from mmlab.core.request import Request
from mmlab.core.result import Basis
from mmlab.core.trace import Trace
from mmlab.models.family import Item
from mmlab.simulate.clips import clip_notes
from mmlab.simulate.memory.verdict import MemoryCheck
from mmlab.simulate.server import Server


@dataclass(frozen=True)
class Startup:
    """What a server settles before any request."""

    limits: Limits
    items: tuple[Item, ...]  # by which its profiler sizes the encoder budget
    dtype: str | None
    local_attention: bool | None  # None for a model without local layers
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]
    # Apart from the findings, since it must hide none of them and no real run here can check it.
    memory: MemoryCheck = field(default_factory=MemoryCheck)

    @property
    def failure(self) -> Finding | None:
        """The first reason why the server does not start, its GPU's memory included."""
        reasons = (*self.findings, self.memory.finding)
        return next((each for each in reasons if each and each.outcome == "error"), None)

    @property
    def fails(self) -> bool:
        return any(each.outcome == "error" for each in self.findings)


@dataclass(frozen=True)
class Simulation:
    case: Case
    server: Server
    request: Request  # the case's, without what mmlab cannot follow
    startup: Startup
    findings: tuple[Finding, ...]  # in the order in which vLLM meets them
    costs: tuple[Cost, ...]
    gaps: tuple[int, ...]  # text tokens before each item, and after the last
    trace: Trace | None  # None where the text is only counted
    estimated_tokens: int  # how many of the text's tokens are an estimate
    context_needed: int  # the least max_model_len that admits the request
    progress: tuple[int, ...]  # prompt tokens computed after each scheduler step
    measured: Behaviour | None = None  # what a real release did

    @property
    def limits(self) -> Limits:
        return self.startup.limits

    @property
    def total(self) -> int:
        return sum(self.gaps) + sum(cost.length for cost in self.costs)

    @property
    def stop(self) -> Finding | None:
        """The first thing that keeps the request from running, or from being judged."""
        stops = [each for each in self.findings if each.outcome != "ok"]
        return min(stops, key=lambda each: each.outcome == "not checked", default=None)

    @property
    def outcome(self) -> Outcome:
        return self.stop.outcome if self.stop else "ok"

    @property
    def cause(self) -> str | None:
        return self.stop.code if self.stop else None

    @property
    def media_notes(self) -> list[str]:
        images = self.server.image_notes(self.request.images)
        return images + clip_notes(self.request, self.server)

    @property
    def without_memory(self) -> "Simulation":
        """As on a GPU with memory to spare, here and in all that is varied from it."""
        findings = tuple(each for each in self.findings if each is not self.startup.memory.finding)
        startup = replace(self.startup, memory=MemoryCheck(is_wanted=False))
        return replace(self, startup=startup, findings=findings)

    @property
    def basis(self) -> Basis:
        notes = self.trace.basis.assumptions if self.trace and self.case.request else ()
        return self.server.basis(
            *notes, *self.media_notes, *self.startup.notes, *self.startup.memory.notes
        )

    @property
    def behaviour(self) -> Behaviour:
        """The calculation's side of a comparison with a real release."""
        startup, limits, trace = self.startup, self.limits, self.trace
        if startup.memory.finding:
            return self.without_memory.behaviour
        found = Behaviour(self.outcome, self.stop.error if self.stop else None)
        if startup.fails:
            return found
        budget = limits.ceiling if limits.largest_item else 0
        found = replace(
            found,
            dtype=startup.dtype,
            local_attention=startup.local_attention,
            budget=None if limits.runs_v0 else budget,
        )
        if trace is None or self.outcome == "not checked":
            return replace(found, unchecked=("outcome", "budget", "ids", "ranges"))
        if self.outcome not in ("ok", "hang"):
            return found
        is_spelled = len(trace.request.media) == len(self.request.media)
        if "truncate_prompt_tokens" in self.request.options or not is_spelled:
            return replace(found, unchecked=("ids", "ranges"))
        if not self.server.family.has_formula or (
            trace.clip_ranges and not self.server.family.video
        ):
            return replace(found, ids=trace.ids, unchecked=("ranges",))
        return replace(found, ids=trace.ids, ranges=trace.media_ranges)
