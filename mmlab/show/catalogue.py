"""Finds a result's views. Each result's own file declares them with the decorators here."""

import importlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from mmlab.core.errors import MmlabError, clip
from mmlab.core.result import Result
from mmlab.show.blocks import Block
from mmlab.show.canvas import Axes, Figure
from mmlab.show.tables import DataFrame, one_row

Function = TypeVar("Function", bound=Callable[..., Any])

# The file that declares each result's views. It is imported only when such a result is shown.
_FILES = {
    "Bisection": "verification",
    "BudgetMap": "budget_map",
    "Comparison": "cost",
    "Costs": "cost",
    "Diagnosis": "diagnosis",
    "Fit": "budget",
    "Matrix": "matrix",
    "Memory": "memory",
    "NewlineGrid": "newline_grid",
    "Scan": "scan",
    "Trace": "trace",
    "Verification": "verification",
    "WorstCase": "budget",
    # Results of generation.
    "Classification": "guard",
    "Classifications": "guard",
    "Generation": "generation",
    "Growth": "growth",
    "IdComparison": "id_comparison",
    "Outputs": "outputs",
    "Recommendation": "sweep",
    "Sweep": "sweep",
    "Triage": "triage",
}


class _Plot(NamedTuple):
    draw: Callable[[Any, Axes | None], Figure]
    applies: Callable[[Any], object] | None


@dataclass
class _Views:
    blocks: Callable[[Any], list[Block]] = field(init=False)
    table: Callable[[Any], DataFrame] = one_row
    plots: dict[str, _Plot] = field(default_factory=dict)


_VIEWS: dict[type, _Views] = defaultdict(_Views)


def text_view(result_type: type) -> Callable[[Function], Function]:
    """Declare the function that returns a result's blocks, for text, HTML and Markdown."""

    def declare(function: Function) -> Function:
        _VIEWS[result_type].blocks = function
        return function

    return declare


def table_view(result_type: type) -> Callable[[Function], Function]:
    """Declare the function that returns a result's table. Without one, the table has one row."""

    def declare(function: Function) -> Function:
        _VIEWS[result_type].table = function
        return function

    return declare


def plot_view(
    result_type: type, kind: str, when: Callable[[Any], object] | None = None
) -> Callable[[Function], Function]:
    """Declare a function of (result, ax) that draws one kind of plot. The first is the default.

    `when` limits the plot to the results for which it returns true.
    """

    def declare(function: Function) -> Function:
        _VIEWS[result_type].plots[kind] = _Plot(function, when)
        return function

    return declare


def _views(result: object) -> _Views:
    if not isinstance(result, Result):
        raise MmlabError(f"{clip(result)} is not a result. Pass what an mmlab function returned.")
    importlib.import_module(f"mmlab.show.{_FILES[type(result).__name__]}")
    return _VIEWS[type(result)]


def blocks_of(result: Result) -> list[Block]:
    return _views(result).blocks(result)


def table_of(result: Result) -> DataFrame:
    return _views(result).table(result)


def plot_kinds(result: Result) -> list[str]:
    plots = _views(result).plots
    return [kind for kind, plot in plots.items() if not plot.applies or plot.applies(result)]


def draw(result: Result, kind: str | None = None, ax: Axes | None = None) -> Figure:
    kinds = plot_kinds(result)
    kind = kind or next(iter(kinds), None)
    if kind is None or not kinds:
        raise MmlabError("This result has no plot. Show it with mmlab.table instead.")
    if kind not in kinds:
        raise MmlabError(f"This result has no such plot. Choose from: {', '.join(kinds)}.")
    return _views(result).plots[kind].draw(result, ax)
