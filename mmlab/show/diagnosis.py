"""The views of a diagnosis: what was understood, its findings, and a plot of the first."""

from collections import Counter
from typing import Any

from mmlab.analysis.diagnose import Diagnosis
from mmlab.core.case import Understood
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError
from mmlab.core.finding import NOT_CHECKED, Finding
from mmlab.core.messages import counted
from mmlab.core.request import Request
from mmlab.show import blocks as b
from mmlab.show.canvas import Axes, Figure
from mmlab.show.catalogue import DataFrame, data_frame, draw, plot_view, table_view, text_view
from mmlab.show.verdict import verdict_blocks

_MAX_LENGTH = 400
_COLUMNS = ("code", "severity", "message", "fix", "evidence", "how", "source", "outcome", "image")
_FIT_PLOTS = {
    "media-too-large": "size",
    "encoder-hang": "tiles",
    "encoder-rejected": "size",
    "context-overflow": "size",
}


def _content(request: Request) -> str:
    if request.messages:
        roles = ", ".join(message.role for message in request.messages)
        what = f"{counted(len(request.messages), 'message')} ({b.shorten(roles, 80)})"
    else:
        what = "a raw prompt"
    media = Counter(f"{medium.modality} {medium}" for medium in request.media)
    named = [name if count == 1 else f"{count} × {name}" for name, count in media.items()]
    return "; ".join([what, *named, *request.unjudged])


def _flags(reading: Understood, deployment: Deployment) -> str:
    variables = [f"{name}={value}" for name, value in deployment.variables().items()]
    flags = " ".join(map(str, reading.flags)) or deployment.spell(deployment.flags())
    return " ".join([*variables, flags]).strip()


def understood(diagnosis: Diagnosis) -> dict[str, Any]:
    """Return what was understood, for `--json`."""
    reading, deployment = diagnosis.reading or Understood(), diagnosis.deployment
    named = {
        key: getattr(deployment, key) or None for key in ("model", "vllm", "transformers", "gpu")
    }
    return named | {
        "parts": reading.parts,
        "flags": _flags(reading, deployment),
        "request": diagnosis.request and _content(diagnosis.request),
        "unread": reading.unread,
    }


def _reading_blocks(diagnosis: Diagnosis) -> list[b.Block]:
    reading, deployment = diagnosis.reading, diagnosis.deployment
    if reading is None or not reading.parts:
        return []
    facts = [
        deployment.model or "no model",
        f"vLLM {deployment.vllm}" if deployment.vllm else "no release",
        deployment.transformers and f"transformers {deployment.transformers}",
        deployment.gpu or "no GPU named",
    ]
    lines = {
        "Read": "; ".join(reading.parts),
        "Understood": " · ".join(filter(None, facts)),
        "Flags": _flags(reading, deployment),
        "Request": _content(diagnosis.request) if diagnosis.request else "",
        "Not understood": " ".join(piece[0].upper() + piece[1:] for piece in reading.unread),
    }
    return [b.Line(label, b.shorten(text, _MAX_LENGTH)) for label, text in lines.items() if text]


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
    blocks = _reading_blocks(diagnosis)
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
    raise MmlabError("None of these findings has a plot.")
