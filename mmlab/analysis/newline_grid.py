"""The verdict for each number of newlines before, after and between images, under each fix."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import product

from mmlab.core.case import FIXES
from mmlab.core.errors import MmlabError
from mmlab.core.messages import say
from mmlab.core.request import Request
from mmlab.core.result import Result
from mmlab.read.request import read_request
from mmlab.simulate.simulate import vary
from mmlab.simulate.simulation import Simulation

PLACES = ("before", "after", "between")


@dataclass(frozen=True)
class Layout:
    fix: str
    place: str
    newlines: int
    verdict: str


@dataclass(frozen=True)
class NewlineGrid(Result):
    layouts: tuple[Layout, ...]

    def verdict(self, place: str, newlines: int, fix: str = "released") -> str:
        for layout in self.layouts:
            if (layout.fix, layout.place, layout.newlines) == (fix, place, newlines):
                return layout.verdict
        raise MmlabError(f"The grid has no layout with {newlines} newlines {place}, {fix}.")

    def counts(self, fix: str) -> Counter[str]:
        return Counter(layout.verdict for layout in self.layouts if layout.fix == fix)

    @property
    def summary(self) -> str:
        counts = self.counts("released")
        layouts = counts.total()
        if counts["same"] == layouts:
            return say("analysis.newlines-all-same", layouts=layouts)
        errors, differing = counts["error"], counts["differs"]
        return say("analysis.newlines", layouts=layouts, errors=errors, differing=differing)


def layout_request(marker: str, place: str, newlines: int) -> Request:
    run = "\n" * newlines
    prompt = {
        "before": f"Look:{run}{marker}What is it?",
        "after": f"Look:{marker}{run}What is it?",
        "between": f"Look:{marker}{run}{marker}What is it?",
    }[place]
    return read_request({"prompt": prompt}, [(64, 64)] * prompt.count(marker))


def survey_newlines(simulation: Simulation, most: int) -> NewlineGrid:
    server = simulation.server
    if not server.family.has_formula:
        raise MmlabError(
            "Only real vLLM knows how it treats newlines beside this model's images. "
            "Give your own layouts to mmlab.verify_many."
        )
    layouts = []
    notes: tuple[str, ...] = ()
    for fix, place, run in product(FIXES, PLACES, range(most + 1)):
        patched = replace(simulation, case=replace(simulation.case, fix=fix))
        trace = vary(patched, layout_request(server.family.placeholder(), place, run)).trace
        assert trace
        layouts.append(Layout(fix, place, run, trace.verdict))
        notes = trace.basis.assumptions
    return NewlineGrid(server.basis(*notes), tuple(layouts))
