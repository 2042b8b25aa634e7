"""The views of a diagnosis: its findings, and the plot of the first one that has a plot."""

from mmlab.analysis.diagnose import Diagnosis
from mmlab.core.errors import MmlabError
from mmlab.core.finding import NOT_CHECKED, Finding
from mmlab.show import blocks as b
from mmlab.show.canvas import Axes, Figure
from mmlab.show.catalogue import draw, plot_view, table_view, text_view
from mmlab.show.reading import reading_blocks
from mmlab.show.tables import DataFrame, data_frame
from mmlab.show.verdict import verdict_blocks

_COLUMNS = ("code", "severity", "message", "fix", "evidence", "how", "source", "outcome", "image")
_FIT_PLOTS = {
    "media-too-large": "size",
    "encoder-hang": "tiles",
    "encoder-rejected": "size",
    "context-overflow": "size",
}


def _fix(finding: Finding, diagnosis: Diagnosis) -> list[b.Block]:
    label = "Fix (checked by calculation, not run)" if finding.passing else "Advice"
    blocks: list[b.Block] = [b.Line(label, finding.fix)]
    if finding.passing and finding.passing.deployment.command() != diagnosis.deployment.command():
        blocks.append(b.Code(finding.passing.deployment.command()))
    if finding.code != NOT_CHECKED:
        source = f" Source: {finding.source}" if finding.source else ""
        blocks.append(b.Small(f"Known from: {finding.how}.{source}"))
    return blocks


@text_view(Diagnosis)
def diagnosis_blocks(diagnosis: Diagnosis) -> list[b.Block]:
    blocks = reading_blocks(diagnosis)
    blocks += verdict_blocks(diagnosis, "No fault found", lambda finding: _fix(finding, diagnosis))
    if not diagnosis.errors and not diagnosis.symptom:
        advice = "only a running model can tell why: mmlab.triage(engine, request), notebook 3."
        blocks.append(b.Line("If the output is empty or loops", advice))
    if diagnosis.sharpen:
        blocks.append(b.Line("For a more certain answer, add", "; ".join(diagnosis.sharpen) + "."))
    return blocks + b.footer(diagnosis.basis)


@table_view(Diagnosis)
def findings_table(diagnosis: Diagnosis) -> DataFrame:
    rows = [[getattr(finding, name) for name in _COLUMNS] for finding in diagnosis.findings]
    return data_frame(rows, _COLUMNS).astype({"image": "Int64"})


@plot_view(Diagnosis, "fault")
def plot_fault(diagnosis: Diagnosis, ax: Axes | None) -> Figure:
    """Draw the first finding that has a plot."""
    trace, fit = diagnosis.trace, diagnosis.fit
    for code in diagnosis.codes:
        if code in ("newline-merge", "token-drift") and trace and trace.cause == code:
            return draw(trace, "boundary", ax)
        if code in _FIT_PLOTS and fit and fit.verdict.cause == code:
            if not fit.clips:
                return draw(fit, _FIT_PLOTS[code], ax)
            if fit.video_cost:
                return draw(fit, "frames", ax)
    raise MmlabError("No finding here has a plot. Plot the diagnosis's .trace or .fit instead.")
