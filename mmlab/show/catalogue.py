"""Finds a result's views. Each result's own file declares them with the decorators here."""

import dataclasses
import importlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from mmlab.core.errors import MmlabError, clip
from mmlab.core.result import Result
from mmlab.show.blocks import Block
from mmlab.show.canvas import Axes, Figure

if TYPE_CHECKING:
    from pandas import DataFrame as DataFrame
else:
    DataFrame = Any

Row = dict[str, Any]


def data_frame(data: Any, columns: Sequence[str] | None = None) -> DataFrame:
    """Return a DataFrame from a list of rows or a dict of columns."""
    import pandas

    return pandas.DataFrame(data, columns=columns)


def records(values: Iterable[Any], kind: Any) -> DataFrame:
    """Return a row for each of these dataclasses. The columns are there even without a row."""
    names = [field.name for field in dataclasses.fields(kind)]
    return data_frame([[getattr(value, name) for name in names] for value in values], names)


def one_row(result: Result) -> DataFrame:
    """Return the result's numbers and strings, with its summary, as a single row."""
    scalars = {
        name: value
        for name, value in vars(result).items()
        if value is None or isinstance(value, (str, int, float))
    }
    return data_frame([scalars | {"summary": result.summary}])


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
    "Outputs": "generation",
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
