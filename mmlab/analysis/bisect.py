"""Which release changed this? Where a request's outcome changes, in few real runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from mmlab.analysis.verify import Verification, verify_case, versions_run
from mmlab.core.case import Case
from mmlab.core.errors import MmlabError
from mmlab.core.messages import counted, join, say
from mmlab.core.progress import Report
from mmlab.core.releases import RELEASES, find_release, first_with
from mmlab.core.result import Basis, Result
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
    searched: bool  # the calculation was wrong somewhere, so a binary search ran

    @property
    def edges(self) -> tuple[Edge, ...]:
        return tuple(
            Edge(older.deployment.vllm or "", newer.deployment.vllm or "", older.state, newer.state)
            for older, newer in pairwise(self.runs)
            if older.state != newer.state
        )

    @property
    def summary(self) -> str:
        runs = counted(len(self.runs), "real run")
        if not self.edges:
            return say("real.no-edge", state=self.runs[0].state, runs=runs)
        edges = (
            say("real.edge", was=edge.was, becomes=edge.becomes, release=edge.after)
            for edge in self.edges
        )
        return say("real.edges", edges=join(edges, "; "), runs=runs)


def search(calculated: Sequence[str], run: Callable[[int], str]) -> tuple[list[int], bool]:
    """Run each side of each calculated edge. If any run surprises, halve every gap that changes.

    Returns the indices that were run, and whether a search was needed.
    """
    last = len(calculated) - 1
    edges = [index for index in range(last) if calculated[index] != calculated[index + 1]]
    first_choice = {side for index in edges for side in (index, index + 1)} or {0, last}
    states = {index: run(index) for index in sorted(first_choice)}
    if all(state == calculated[index] for index, state in states.items()):
        return sorted(states), False

    to_run = {0, last} - states.keys()
    while True:
        states |= {index: run(index) for index in sorted(to_run)}
        to_run = {
            (low + high) // 2
            for low, high in pairwise(sorted(states))
            if high - low > 1 and states[low] != states[high]
        }
        if not to_run:
            return sorted(states), True


def _calculated_states(case: Case, first: str | None, last: str | None) -> dict[str, str]:
    """Return the calculated state on each release in the range that takes the flags."""
    simulation = simulate(case, download=True)
    oldest, newest = find_release(first or RELEASES[0].name)[0], find_release(last)[0]
    by_release = {
        release.name: vary(simulation, vllm=release.name)
        for release in releases_for(simulation.server.model)
        if oldest.version <= release.version <= newest.version
    }
    if not by_release:
        raise MmlabError("There is no release between `first` and `last`. Put the older first.")
    names = [name for name, varied in by_release.items() if varied.cause != "flag-refused"]
    overflows = simulation.server.family.float16_overflows
    states = {name: by_release[name].behaviour.state(overflows) for name in names or by_release}
    # What is not checked is expected to run. If it does not, the search finds out.
    return {name: "ok" if state == "not checked" else state for name, state in states.items()}


def bisect_releases(case: Case, first: str | None, last: str | None, report: Report) -> Bisection:
    """Run the case on the releases that it takes to find where its outcome changes."""
    if case.request and case.request.videos:
        first = first or first_with("installs_video_decoder")
    states = _calculated_states(case, first, last)
    names = list(states)
    runs: dict[int, Verification] = {}

    def run(index: int) -> str:
        def step(text: str, fraction: float | None) -> None:
            report(f"Run {len(runs) + 1}, {names[index]}: {text}", fraction)

        deployment = replace(case.deployment, vllm=names[index])
        runs[index] = verify_case(replace(case, deployment=deployment), step)
        return runs[index].state

    tried, searched = search(list(states.values()), run)
    first_run = runs[tried[0]].basis
    versions = versions_run(say("real.release-range", first=names[0], last=names[-1]), case)
    notes = (*first_run.assumptions, say("real.gaps-not-run"))
    basis = Basis("measured", first_run.model, versions, notes)
    return Bisection(basis, tuple(runs[index] for index in tried), searched)
