"""The views of the worst case, which is the costliest image that a server can get."""

from mmlab.analysis.worst_case import WorstCase
from mmlab.show import blocks as b
from mmlab.show.catalogue import DataFrame, data_frame, table_view, text_view
from mmlab.show.cost import cost_row
from mmlab.show.verdict import verdict_blocks


@text_view(WorstCase)
def worst_case_blocks(worst: WorstCase) -> list[b.Block]:
    blocks = verdict_blocks(worst, "Worst case")
    if worst.fit:
        command = b.Code(worst.fit.deployment.command())
        blocks.append(b.Fold("The server on which it fails", [command], open=True))
    return blocks + b.footer(worst.basis)


@table_view(WorstCase)
def worst_case_table(worst: WorstCase) -> DataFrame:
    fit = worst.fit
    counts = {"charge": worst.charge, "profiled": worst.profiled}
    failure = {"outcome": fit and fit.outcome, "batch": fit and fit.limits.batch}
    return data_frame([cost_row(worst.cost) | counts | failure]).drop(columns="name")
