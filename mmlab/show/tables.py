"""Helpers for a result's table. pandas is imported only when a table is made."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from mmlab.core.result import Result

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
