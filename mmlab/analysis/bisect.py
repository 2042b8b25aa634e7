"""The releases at which a request's outcome changes, in as few real runs as may be."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from mmlab.analysis.verify import Verification, verify_case
from mmlab.core.case import Case
from mmlab.core.errors import MmlabError
from mmlab.core.messages import counted
from mmlab.core.progress import Report
from mmlab.core.releases import find_release
from mmlab.core.result import Basis, Result
from mmlab.real.run import FIRST_WITH_VIDEO
from mmlab.simulate.server import releases_for
from mmlab.simulate.simulate import simulate, vary


@dataclass(frozen=True)
class Edge:
    """Two neighbouring releases, both really run, between which the outcome changes."""

    before: str
    after: str
    was: str
    becomes: str


@dataclass(frozen=True)
class Bisection(Result):
    runs: tuple[Verification, ...]  # in release order
    searched: bool  # the calculation was wrong somewhere, so a true search ran

    @property
    def edges(self) -> tuple[Edge, ...]:
        return tuple(
            Edge(a.deployment.vllm or "", b.deployment.vllm or "", a.state, b.state)
            for a, b in pairwise(self.runs)
            if a.state != b.state
        )

    @property
    def summary(self) -> str:
        changes = "; ".join(f"{e.was} → {e.becomes} at {e.after}" for e in self.edges)
        found = changes or f"The outcome is {self.runs[0].state} at both ends"
        return f"{found} ({counted(len(self.runs), 'real run')})."


def search(calculated: Sequence[str], run: Callable[[int], str]) -> tuple[list[int], bool]:
    """Run each side of each calculated edge. If any run surprises, halve every gap that changes.

    Returns the indices that were run, and whether a search was needed.
    """
    last = len(calculated) - 1
    edges = [at for at in range(last) if calculated[at] != calculated[at + 1]]
    first_choice = {side for at in edges for side in (at, at + 1)} or {0, last}
    seen = {at: run(at) for at in sorted(first_choice)}
    if all(state == calculated[at] for at, state in seen.items()):
        return sorted(seen), False
    todo = {0, last} - seen.keys()
    while True:
        seen |= {at: run(at) for at in sorted(todo)}
        gaps = [(a, b) for a, b in pairwise(sorted(seen)) if b - a > 1 and seen[a] != seen[b]]
        if not gaps:
            return sorted(seen), True
        todo = {(a + b) // 2 for a, b in gaps}


def _calculated_states(case: Case, first: str | None, last: str | None) -> dict[str, str]:
    seen = simulate(case, download=True)
    low, high = find_release(first or "0.8.0")[0].version, find_release(last)[0].version
    names = [r.name for r in releases_for(seen.server.model) if low <= r.version <= high]
    if not names:
        raise MmlabError("There is no release between `first` and `last`. Put the older first.")
    found = {name: vary(seen, vllm=name) for name in names}
    taken = {name: each for name, each in found.items() if each.cause != "flag-refused"} or found
    overflows = seen.server.family.float16_overflows
    # What is not checked is expected to run. If it does not, the search finds out.
    return {
        name: "ok" if each.outcome == "not checked" else each.behaviour.state(overflows)
        for name, each in taken.items()
    }


def bisect_releases(case: Case, first: str | None, last: str | None, report: Report) -> Bisection:
    if case.request and case.request.videos:
        first = first or FIRST_WITH_VIDEO
    states = _calculated_states(case, first, last)
    names = list(states)
    runs: dict[int, Verification] = {}

    def run(at: int) -> str:
        def step(text: str, fraction: float | None) -> None:
            report(f"Run {len(runs) + 1}, {names[at]}: {text}", fraction)

        deployment = replace(case.deployment, vllm=names[at])
        runs[at] = verify_case(replace(case, deployment=deployment), step)
        return runs[at].state

    tried, searched = search(list(states.values()), run)
    notes = (*runs[tried[0]].basis.assumptions, "Releases between two equal runs were not run.")
    versions = [f"vLLM {names[0]} to {names[-1]}"]
    if case.fix == "complete":
        versions.append("with mmlab's newline patch")
    basis = Basis("measured", runs[tried[0]].basis.model, tuple(versions), notes)
    return Bisection(basis, tuple(runs[at] for at in tried), searched)
