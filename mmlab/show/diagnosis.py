"""The views of a diagnosis: its findings, and the plot of the first one that has a plot."""

from mmlab.analysis.diagnose import Diagnosis
from mmlab.core.errors import MmlabError
from mmlab.core.finding import Finding
from mmlab.show import blocks as b
from mmlab.show.canvas import Axes, Figure
from mmlab.show.catalogue import draw, plot_view, table_view, text_view
from mmlab.show.reading import reading_blocks
from mmlab.show.tables import DataFrame, data_frame

_COLUMNS = ("code", "severity", "message", "fix", "evidence", "how", "source", "outcome", "image")
_FIT_PLOTS = {
    "media-too-large": "size",
    "encoder-hang": "tiles",
    "encoder-rejected": "size",
    "context-overflow": "size",
}


def _finding(finding: Finding, found: Diagnosis) -> list[b.Block]:
    blocks: list[b.Block] = [
        b.Banner(
            b.SEVERITIES[finding.severity], f"{finding.code} ({finding.severity})", finding.message
        )
    ]
    if finding.evidence:
        blocks.append(b.Line("Evidence", finding.evidence))
    blocks.append(
        b.Line(
            "Fix (checked by calculation, not run)" if finding.passing else "Advice", finding.fix
        )
    )
    if finding.passing and finding.passing.deployment.flags() != found.deployment.flags():
        blocks.append(b.Code(finding.passing.deployment.command()))
    source = f" Source: {finding.source}" if finding.source else ""
    if finding.code != "not-checked":
        blocks.append(b.Small(f"Known from: {finding.how}.{source}"))
    return blocks


@text_view(Diagnosis)
def diagnosis_blocks(found: Diagnosis) -> list[b.Block]:
    blocks = reading_blocks(found)
    if found.status == "no fault found":
        blocks.append(b.Banner("good", "No fault found", found.summary))
    # Beside a fault that is there, even a warning of what might be is a distraction.
    folded = [
        e for e in found.findings if e.hypothetical and (found.errors or e.severity == "note")
    ]
    for finding in found.findings:
        if finding not in folded:
            blocks += _finding(finding, found)
    if folded:
        title = f"With another GPU, release or image: {', '.join(each.code for each in folded)}"
        blocks.append(b.Fold(title, [block for each in folded for block in _finding(each, found)]))
    if not found.errors and not found.symptom:
        advice = "it takes a running model to say why: mmlab.triage(engine, request), notebook 3."
        blocks.append(b.Line("If the output is empty or loops", advice))
    if found.sharpen:
        blocks.append(b.Line("For a firmer answer, add", "; ".join(found.sharpen) + "."))
    return blocks + b.footer(found.basis)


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
