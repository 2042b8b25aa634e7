"""A diagnosis as blocks, and the picture of its first finding."""

from typing import TYPE_CHECKING

from mmlab.analysis.diagnose import Diagnosis
from mmlab.core.errors import MmlabError
from mmlab.core.finding import Finding
from mmlab.core.result import Result
from mmlab.show import blocks as b
from mmlab.show.catalogue import draw
from mmlab.show.reading import reading_blocks

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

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


def picture_of(found: Diagnosis) -> tuple[Result, str] | None:
    """The result and the plot that show the first finding that has a picture."""
    for code in found.codes:
        if code in ("newline-merge", "token-drift") and found.trace and found.trace.cause == code:
            return found.trace, "boundary"
        if code in _FIT_PLOTS and found.fit and found.fit.verdict.cause == code:
            if not found.fit.clips:
                return found.fit, _FIT_PLOTS[code]
            if found.fit.video_cost:
                return found.fit, "frames"
    return None


def plot_fault(found: Diagnosis, ax: "Axes | None") -> "Figure":
    if picture := picture_of(found):
        return draw(*picture, ax)
    raise MmlabError("No finding here has a picture. Plot the diagnosis's .trace or .fit instead.")
