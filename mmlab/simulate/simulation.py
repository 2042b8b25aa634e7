"""A simulation: what vLLM does with a case. Every answer about a request is read from one."""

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
from mmlab.simulate.known_bugs import KNOWN_BUG
from mmlab.simulate.memory.verdict import MemoryCheck
from mmlab.simulate.server import Server

ANSWER_TOKENS = 256  # the room left for an answer when the request sets no max_tokens


@dataclass(frozen=True)
class Startup:
    """What a server settles before any request."""

    limits: Limits
    items: tuple[Item, ...]  # the dummy media by which the profiler sizes the encoder budget
    dtype: str | None
    local_attention: bool | None  # None for a model without sliding-window layers
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]
    # Kept apart, because it must not hide the other findings and a real run cannot check it.
    memory: MemoryCheck = field(default_factory=MemoryCheck)

    @property
    def fails(self) -> bool:
        """Whether the server fails to start even with enough GPU memory."""
        return any(finding.outcome == "error" for finding in self.findings)


@dataclass(frozen=True)
class Simulation:
    case: Case
    server: Server
    request: Request  # the case's request, without the parts that mmlab cannot follow
    startup: Startup
    findings: tuple[Finding, ...]  # in the order in which vLLM meets them
    costs: tuple[Cost, ...]
    gaps: tuple[int, ...]  # text tokens before each medium, and after the last
    trace: Trace | None  # None if the text is only counted
    estimated_tokens: int  # how many of the text's tokens are an estimate
    context_needed: int  # the smallest max_model_len that admits the request
    progress: tuple[int, ...]  # prompt tokens computed after each scheduler step

    @property
    def limits(self) -> Limits:
        return self.startup.limits

    @property
    def total(self) -> int:
        return sum(self.gaps) + sum(cost.length for cost in self.costs)

    @property
    def answer_tokens(self) -> int:
        return self.request.max_tokens or ANSWER_TOKENS

    @property
    def has_whole_trace(self) -> bool:
        """Whether the trace has every medium at its real size. Long media are only counted."""
        return self.trace is not None and self.trace.request.media == self.request.media

    @property
    def stop(self) -> Finding | None:
        """The first finding that keeps the request from running, or else from being judged."""
        stops = [finding for finding in self.findings if finding.outcome != "ok"]
        failures = [finding for finding in stops if finding.outcome != "not checked"]
        return next(iter(failures or stops), None)

    @property
    def outcome(self) -> Outcome:
        return self.stop.outcome if self.stop else "ok"

    @property
    def cause(self) -> str | None:
        return self.stop.code if self.stop else None

    @property
    def codes(self) -> set[str]:
        return {finding.code for finding in self.findings}

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def media_notes(self) -> list[str]:
        return self.server.image_notes(self.request.images) + clip_notes(self.request, self.server)

    @property
    def without_memory(self) -> "Simulation":
        """The same on a GPU with memory to spare, also in every simulation varied from it."""
        shortage = self.startup.memory.finding
        findings = tuple(finding for finding in self.findings if finding is not shortage)
        startup = replace(self.startup, memory=MemoryCheck(is_wanted=False))
        return replace(self, startup=startup, findings=findings)

    @property
    def basis(self) -> Basis:
        prompt_notes = self.trace.basis.assumptions if self.trace and self.case.request else ()
        return self.server.basis(
            *self.case.reading.assumed,
            *prompt_notes,
            *self.media_notes,
            *self.startup.notes,
            *self.startup.memory.notes,
        )

    @property
    def behaviour(self) -> Behaviour:
        """The calculation's side of a comparison with a real release."""
        startup, limits, trace = self.startup, self.limits, self.trace
        if startup.memory.finding:
            return self.without_memory.behaviour
        if self.stop and self.stop.how == KNOWN_BUG:  # these need the model or its real KV cache
            others = tuple(finding for finding in self.findings if finding.how != KNOWN_BUG)
            return replace(self, findings=others).behaviour
        behaviour = Behaviour(self.outcome, self.stop.error if self.stop else None)
        if startup.fails:
            return behaviour
        budget = limits.ceiling if limits.largest_item else 0
        behaviour = replace(
            behaviour,
            dtype=startup.dtype,
            local_attention=startup.local_attention,
            budget=None if limits.runs_v0 else budget,
        )
        if trace is None or self.outcome == "not checked":
            return replace(behaviour, unchecked=("outcome", "budget", "ids", "ranges"))
        if self.outcome not in ("ok", "hang"):
            return behaviour
        if "truncate_prompt_tokens" in self.request.options or not self.has_whole_trace:
            return replace(behaviour, unchecked=("ids", "ranges"))
        family = self.server.family
        if not family.has_formula or (trace.clip_ranges and not family.video):
            return replace(behaviour, ids=trace.ids, unchecked=("ranges",))
        return replace(behaviour, ids=trace.ids, ranges=trace.media_ranges)
