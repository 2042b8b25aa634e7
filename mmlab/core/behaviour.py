"""What vLLM does, in the terms that every source can report."""

from dataclasses import dataclass, field, fields

from mmlab.core.finding import Outcome
from mmlab.core.media import Cost
from mmlab.core.trace import Range


@dataclass(frozen=True)
class Limits:
    """What a deployment fixes when it starts."""

    batch: int
    largest_item: int  # as the profiler counts it
    largest_modality: str
    budget: int
    cache: int
    whole_items: bool
    max_model_len: int
    max_images: int
    profiler_counts: str
    scheduler_charges: str
    runs_v0: bool
    profiled: bool = True  # False: the largest item is not known, so the budget may be higher
    range_trim: int = 0  # the tokens at each end of an image that are outside its range

    @property
    def ceiling(self) -> int:
        """The most that one item may be charged."""
        return min(self.budget, self.cache)

    def charge(self, cost: Cost) -> int:
        in_range = max(0, cost.length - 2 * self.range_trim)
        return min(int(getattr(cost, self.scheduler_charges)), in_range)


@dataclass(frozen=True)
class Behaviour:
    """The facts on which the calculation and a real release are compared. None: never reached."""

    outcome: Outcome
    error: str | None = None
    dtype: str | None = None
    local_attention: bool | None = None
    budget: int | None = None
    ids: tuple[int, ...] | None = field(default=None, repr=False)
    ranges: tuple[Range, ...] | None = None
    unchecked: tuple[str, ...] = ()  # the fields that only a real release can fill

    def differences(self, measured: "Behaviour") -> tuple[str, ...]:
        """Return the fields that differ. An error is compared only if the calculation has one."""
        skipped = ("error", "unchecked", *self.unchecked)
        names = [member.name for member in fields(self) if member.name not in skipped]
        differing = [name for name in names if getattr(self, name) != getattr(measured, name)]
        if self.error and self.error not in (measured.error or ""):
            differing.append("error")
        return tuple(differing)

    def state(self, float16_overflows: bool) -> str:
        """Return the outcome in a word, with the two silent faults told apart from "ok"."""
        if self.outcome != "ok":
            return self.outcome
        if self.local_attention is False:
            return "no local attention"
        return "float16" if float16_overflows and self.dtype == "float16" else "ok"
