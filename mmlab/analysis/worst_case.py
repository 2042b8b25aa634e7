"""Can any image break this server? The costliest image against what vLLM's profiler assumes."""

from collections.abc import Iterator
from dataclasses import dataclass

from mmlab.analysis.budget import Fit, fit_of
from mmlab.core.media import Image, ImageCost
from mmlab.core.messages import join, say
from mmlab.core.result import CaseResult
from mmlab.diagnosis.image_sizes import LONGEST_SIDE, PROCESSED_SIDES, costliest
from mmlab.diagnosis.verdict import judge
from mmlab.simulate.simulate import vary, with_lone_medium
from mmlab.simulate.simulation import Simulation

_GRID_POINTS = 400
_TEXT_TOKENS = 20


@dataclass(frozen=True)
class WorstCase(CaseResult):
    """`fit` is the costliest image under flags at which it fails, or None if it never does."""

    cost: ImageCost
    profiled: int | None  # the profiler's largest image as it counts it; None if not checked
    charge: int  # the costliest image, as the scheduler counts it
    fit: Fit | None

    @property
    def found(self) -> bool:
        return self.fit is not None

    @property
    def answer(self) -> str:
        figures = {"size": self.cost.size_text, "charge": self.charge, "length": self.cost.length}
        costliest = say("analysis.costliest", **figures)
        if self.profiled is None:
            return costliest
        if self.fit is None:
            outcome = say("analysis.worst-case-fits")
        else:
            outcome = say("analysis.worst-case-fails", batch=self.fit.limits.batch)
        return join([costliest, say("analysis.profiler-assumes", tokens=self.profiled), outcome])


def _deployments(simulation: Simulation) -> Iterator[Simulation]:
    """Yield the user's own, then the largest batches that could fail, then those without video."""
    bases, (cost,) = [simulation], simulation.costs
    if any(item.modality == "video" for item in simulation.startup.items):
        limits = simulation.server.deployment.limit_mm_per_prompt | {"video": 0}
        bases.append(vary(simulation, limit_mm_per_prompt=limits))
    batches = {cost.length - 1, simulation.limits.charge(cost) - 1} - {0, -1}
    for base in bases:
        yield base
        for batch in sorted(batches, reverse=True):
            seqs = {"max_num_seqs": batch} if batch < 1024 else {}
            yield vary(base, None, max_num_batched_tokens=batch, **seqs)


def find_worst_case(simulation: Simulation) -> WorstCase:
    limits, family, items = simulation.limits, simulation.server.family, simulation.startup.items
    image = Image(*costliest(family, limits.scheduler_charges, _GRID_POINTS))
    simulation = with_lone_medium(simulation, image, _TEXT_TOKENS)
    causes = ("encoder-hang", "encoder-rejected")
    failing = next((tried for tried in _deployments(simulation) if tried.cause in causes), None)
    findings = judge(failing or simulation)
    if family.has_formula:
        note = say("analysis.searched-on-grid", side=LONGEST_SIDE)
    else:
        note = say("analysis.few-sizes-tried", count=len(PROCESSED_SIDES) ** 2)
    profiled = getattr(items[0], limits.profiler_counts) if items else 0
    (cost,) = simulation.costs
    assert isinstance(cost, ImageCost)
    return WorstCase(
        basis=simulation.server.basis(*simulation.startup.notes, note),
        findings=findings,
        cost=cost,
        profiled=profiled if limits.profiled else None,
        charge=limits.charge(cost),
        fit=fit_of(failing, findings) if failing else None,
    )
