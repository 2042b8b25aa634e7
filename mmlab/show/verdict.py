"""The words and tones of outcomes, and the one headline that every view of a case carries."""

from collections.abc import Callable, Sequence

from mmlab.core.finding import NOT_CHECKED, Finding, headline_findings
from mmlab.core.result import CaseResult
from mmlab.show import blocks as b

# What vLLM does with a request, calculated or measured, and how its ids compare.
OUTCOMES = {
    "ok": b.Status("good", "runs"),
    "hang": b.Status("bad", "hangs"),
    "rejected": b.Status("bad", "rejected"),
    "error": b.Status("bad", "error"),
    "not checked": b.Status("info", "not checked"),
    "float16": b.Status("bad", "float16"),
    "no local attention": b.Status("bad", "no local attention"),
    "drift": b.Status("warn", "drift"),
    "same": b.Status("good", "same"),
    "differs": b.Status("warn", "differs"),
}
_TONES: dict[str, b.Tone] = {"error": "bad", "warning": "warn", "note": "info"}
_CAUSES = {
    "encoder-hang": "hangs",
    "encoder-rejected": "rejected: over the budget",
    "context-overflow": "rejected: over max_model_len",
    "image-size-rejected": "rejected by the processor",
    "too-many-images": "rejected: too many images",
    "request-kwargs-refused": "rejected: mm_processor_kwargs",
    "modality-unsupported": "rejected: unsupported modality",
    "media-too-large": "rejected: too many bytes",
    "flag-missing": "rejected: tools need flags",
}


def cause_status(cause: str | None) -> b.Status:
    """Return a short label for the finding code that stops a request, or for None."""
    if cause is None:
        return b.Status("good", "fits")
    if cause == NOT_CHECKED:
        return OUTCOMES["not checked"]
    return b.Status("bad", _CAUSES.get(cause, f"fails ({cause})"))


def earned(status: b.Status, result: CaseResult) -> b.Status:
    """Return the status of one detail of a result, with a tick only if the whole case has one."""
    if status.tone == "good" and result.status != "no fault found":
        return b.Status("info", status.text)
    return status


def _label(finding: Finding) -> str:
    return "Note" if finding.code == NOT_CHECKED else f"{finding.code} ({finding.severity})"


def headline(result: CaseResult, passing: str = "No fault found") -> b.Banner:
    """Return the case's verdict and then the result's own answer. `passing` labels a tick."""
    if result.status == "no fault found":
        return b.Banner("good", passing, result.summary)
    worst = headline_findings(result.findings)[0]
    label = "No verdict" if worst.code == NOT_CHECKED else _label(worst)
    return b.Banner(_TONES[worst.severity], label, result.summary)


def caveat(result: CaseResult) -> b.Status | None:
    """Return the headline without the result's own answer, or None if the case has its tick.

    This is for a figure or a read-out, which has a subject of its own.
    """
    messages = dict.fromkeys(finding.message for finding in headline_findings(result.findings))
    return b.Status(headline(result).tone, " ".join(messages)) if messages else None


def verdict_blocks(
    result: CaseResult,
    passing: str,
    fixes: Callable[[Finding], Sequence[b.Block]] = lambda finding: (),
) -> list[b.Block]:
    """Return the headline and the other findings, each followed by its evidence and fix.

    `fixes` gives the view's own fixes for a finding, if any, in place of its general advice.
    """
    in_headline = headline_findings(result.findings)
    in_headline += [finding for finding in result.findings if finding.message == result.answer]
    blocks: list[b.Block] = [headline(result, passing)]
    others: list[b.Block] = []
    folded: list[b.Block] = []
    folded_codes = []
    for finding in result.findings:
        banner = b.Banner(_TONES[finding.severity], _label(finding), finding.message)
        details = list(fixes(finding) or [b.Line("Advice", finding.fix)])
        if finding.evidence:
            details.insert(0, b.Line("Evidence", finding.evidence))
        if finding in in_headline:
            blocks += [block for block in details if block not in blocks]
        elif finding.hypothetical and (finding.severity == "note" or result.errors):
            # Beside a real error, even a warning of what might happen is a distraction.
            folded += [banner, *details]
            folded_codes.append(finding.code)
        else:
            others += [banner, *details]
    if folded:
        codes = ", ".join(dict.fromkeys(folded_codes))
        others.append(b.Fold(f"With another GPU, release or image: {codes}", folded))
    return blocks + others
