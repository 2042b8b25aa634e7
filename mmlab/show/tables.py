"""Results as flat tables. docs/figures.md lists the columns."""

import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from mmlab.analysis.bisect import Bisection
from mmlab.analysis.budget import Fit
from mmlab.analysis.budget_map import BudgetMap
from mmlab.analysis.cost import Comparison, Costs
from mmlab.analysis.diagnose import Diagnosis
from mmlab.analysis.matrix import Cell, Matrix
from mmlab.analysis.newline_grid import Layout, NewlineGrid
from mmlab.analysis.scan import Scan, Scanned
from mmlab.analysis.verify import Verification
from mmlab.analysis.worst_case import WorstCase
from mmlab.core.behaviour import Behaviour
from mmlab.core.media import Cost
from mmlab.core.result import Result

Row = dict[str, Any]
_FINDING = ("code", "severity", "message", "fix", "evidence", "how", "source", "outcome", "image")


def _is_flat(value: Any) -> bool:
    return value is None or isinstance(value, (str, int, float))


def flat_fields(value: Any) -> Row:
    found = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return {name: each for name, each in found.items() if _is_flat(each)}


def records(values: Iterable[Any], kind: Any) -> pd.DataFrame:
    """A row for each of these dataclasses. The columns are there even without a row."""
    names = [each.name for each in dataclasses.fields(kind)]
    return pd.DataFrame([[getattr(each, name) for name in names] for each in values], columns=names)


def one_row(result: Result) -> pd.DataFrame:
    return pd.DataFrame([flat_fields(result) | {"summary": result.summary}])


def _cost(cost: Cost) -> Row:
    own = {name: getattr(cost, name) for name in ("frames", "seconds") if hasattr(cost, name)}
    return {
        "name": cost.name,
        "width": cost.width,
        "height": cost.height,
        **own,
        "rows": cost.grid[0],
        "columns": cost.grid[1],
        "embeddings": cost.embeddings,
        "bookkeeping": cost.bookkeeping,
        "length": cost.length,
        "error": cost.error,
    }


def costs_table(costs: Costs) -> pd.DataFrame:
    return pd.DataFrame([{"image": at} | _cost(each) for at, each in enumerate(costs.media)])


def fit_table(fit: Fit) -> pd.DataFrame:
    whole = {"budget": fit.budget, "outcome": fit.outcome, "cause": fit.verdict.cause}
    rows = [
        {"image": at, **_cost(cost), "charge": fit.limits.charge(cost), **whole}
        for at, cost in enumerate(fit.costs)
    ]
    return pd.DataFrame(rows)


def worst_case_table(found: WorstCase) -> pd.DataFrame:
    fit = found.fit
    failure = {"outcome": fit and fit.outcome, "batch": fit and fit.limits.batch}
    counts = {"charge": found.charge, "profiled": found.profiled}
    return pd.DataFrame([_cost(found.cost) | counts | failure]).drop(columns="name")


def map_table(sizes: BudgetMap) -> pd.DataFrame:
    widths, heights = np.meshgrid(sizes.widths, sizes.heights)
    planes = {
        "width": widths,
        "height": heights,
        "tiles": sizes.tiles,
        "embeddings": sizes.embeddings,
        "length": sizes.lengths,
        "cause": np.array(sizes.causes, object)[sizes.faults],
    }
    return pd.DataFrame({name: plane.ravel() for name, plane in planes.items()})


def comparison_table(found: Comparison) -> pd.DataFrame:
    across, down = found.shape
    rows = [
        {"model": curve.model, "width": width, "height": width * down // across, "length": length}
        for curve in found.curves
        for width, length in zip(curve.widths, curve.lengths, strict=True)
    ]
    return pd.DataFrame(rows)


def findings_table(found: Diagnosis) -> pd.DataFrame:
    rows = [[getattr(each, name) for name in _FINDING] for each in found.findings]
    return pd.DataFrame(rows, columns=_FINDING).astype({"image": "Int64"})


def newline_table(grid: NewlineGrid) -> pd.DataFrame:
    return records(grid.layouts, Layout)


def matrix_table(matrix: Matrix) -> pd.DataFrame:
    return records(matrix.cells, Cell)


def scan_table(scan: Scan) -> pd.DataFrame:
    rows = scan.items or scan.problems  # a report keeps only the problems
    if len(rows) < scan.total:
        warnings.warn(
            f"This table has {len(rows):,} of the {scan.total:,} items. For all of them, pass csv= "
            "to mmlab.scan and read that file.",
            stacklevel=4,
        )
    return records(rows, Scanned)


def _behaviour(side: str, behaviour: Behaviour) -> Row:
    row = {name: getattr(behaviour, name) for name in ("outcome", "error", "dtype", "budget")}
    row["tokens"] = None if behaviour.ids is None else len(behaviour.ids)
    return {f"{side}_{name}": value for name, value in row.items()}


def _run(run: Verification) -> Row:
    return {
        "release": run.deployment.vllm,
        "transformers": run.deployment.transformers,
        "state": run.state,
        "agrees": run.agrees,
        "disagreements": ", ".join(run.disagreements),
        "equals_processor": run.equals_processor,
        **_behaviour("measured", run.measured),
        **_behaviour("calculated", run.calculated),
    }


def verification_table(run: Verification) -> pd.DataFrame:
    return pd.DataFrame([_run(run)])


def bisection_table(found: Bisection) -> pd.DataFrame:
    return pd.DataFrame(map(_run, found.runs))
