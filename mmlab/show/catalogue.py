"""Finds a result's views. Each result's own file declares them with the decorators here."""

import dataclasses
import importlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import singledispatch
from typing import TYPE_CHECKING, Any, NamedTuple

from mmlab.core.errors import MmlabError, clip
from mmlab.core.result import Result
from mmlab.show.blocks import Block
from mmlab.show.canvas import Axes, Figure

if TYPE_CHECKING:
    from pandas import DataFrame as DataFrame
else:
    DataFrame = Any

Row = dict[str, Any]
Draw = Callable[[Any, Axes | None], Figure]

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
    "WorstCase": "worst_case",
    # Results of generation.
    "Classification": "guard",
    "Classifications": "guard",
    "Explanation": "explanation",
    "Generation": "generation",
    "Growth": "growth",
    "IdComparison": "id_comparison",
    "Inspection": "inspection",
    "Outputs": "generation",
    "Probe": "probe",
    "Recommendation": "sweep",
    "Sweep": "sweep",
    "Triage": "triage",
}


def data_frame(data: Any, columns: Sequence[str] | None = None) -> DataFrame:
    """Return a DataFrame from a list of rows or a dict of columns."""
    import pandas

    return pandas.DataFrame(data, columns=columns)


def records(values: Iterable[Any], kind: Any) -> DataFrame:
    """Return a row for each of these dataclasses. The columns are there even without a row."""
    names = [field.name for field in dataclasses.fields(kind)]
    return data_frame([[getattr(value, name) for name in names] for value in values], names)


@singledispatch
def _blocks(result: Result) -> list[Block]:
    raise NotImplementedError


@singledispatch
def _table(result: Result) -> DataFrame:
    """Return the default table: one row with the result's numbers, strings and summary."""
    scalars = {
        name: value
        for name, value in vars(result).items()
        if value is None or isinstance(value, (str, int, float))
    }
    return data_frame([scalars | {"summary": result.summary}])


text_view = _blocks.register  # declares a result's blocks, for text, HTML and Markdown
table_view = _table.register


class _Plot(NamedTuple):
    draw: Draw
    applies: Callable[[Any], object]


_PLOTS: dict[type, dict[str, _Plot]] = defaultdict(dict)


def plot_view(
    result_type: type, kind: str, when: Callable[[Any], object] = lambda result: True
) -> Callable[[Draw], Draw]:
    """Declare a function of (result, ax) that draws one kind of plot. The first is the default.

    `when` limits the plot to the results for which it returns true.
    """

    def declare(function: Draw) -> Draw:
        _PLOTS[result_type][kind] = _Plot(function, when)
        return function

    return declare


def _import_views(result: object) -> None:
    if not isinstance(result, Result):
        raise MmlabError(f"{clip(result)} is not a result. Pass what an mmlab function returned.")
    importlib.import_module(f"mmlab.show.{_FILES[type(result).__name__]}")


def blocks_of(result: Result) -> list[Block]:
    _import_views(result)
    return _blocks(result)


def table_of(result: Result) -> DataFrame:
    _import_views(result)
    return _table(result)


def plot_kinds(result: Result) -> list[str]:
    _import_views(result)
    return [kind for kind, plot in _PLOTS[type(result)].items() if plot.applies(result)]


def draw(result: Result, kind: str | None = None, ax: Axes | None = None) -> Figure:
    kinds = plot_kinds(result)
    if not kinds:
        raise MmlabError("This result has no plot. Show it with mmlab.table instead.")
    if kind and kind not in kinds:
        raise MmlabError(f"This result has no such plot. Choose from: {', '.join(kinds)}.")
    return _PLOTS[type(result)][kind or kinds[0]].draw(result, ax)
