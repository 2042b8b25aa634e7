"""Brings results stored in formats 1 and 2 up to format 3, in which each has its findings.

Without them, a stored failure would open with a green tick.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from mmlab.analysis.budget import Fit
from mmlab.analysis.budget_map import BudgetMap
from mmlab.analysis.scan import Scan
from mmlab.analysis.verify import Verification
from mmlab.analysis.worst_case import WorstCase
from mmlab.core.case import Case
from mmlab.core.errors import MmlabError
from mmlab.core.finding import CAUSES, NOT_CHECKED, SEVERITIES, Finding, finding, not_checked
from mmlab.core.known_errors import known_errors
from mmlab.core.messages import say
from mmlab.core.result import CaseResult, rewrite
from mmlab.core.storage import to_plain
from mmlab.core.trace import Trace
from mmlab.models.names import built_in_model_named
from mmlab.simulate.simulate import simulate

T = TypeVar("T")
_LOG_LABEL = "The log: "  # what stood before the log's line in a stored finding's evidence
_CODE_OF_STATE = {
    "hang": "encoder-hang",
    "float16": "float16-overflow",
    "no local attention": "attention-config",
}


def with_current_fields(kind: str, stored: Any) -> Any:
    """Return a result's JSON with the fields that format 3 dropped moved into its findings."""
    stored = dict(stored)
    if kind == "Memory":
        findings = (stored.pop("other_fault", None), stored.get("finding"))
        stored["findings"] = list(filter(None, findings))
    if kind == "BudgetMap" and (message := stored.pop("start_failure", None)):
        code = next(filter(None, stored["causes"]), None)
        stored["findings"] = [to_plain(_stored_finding(code, message, outcome="error"))]
    return stored


def _stored_finding(code: str | None, message: str, **details: Any) -> Finding:
    if code == NOT_CHECKED:
        return finding(code, message, "note")
    severity: Any = "warning" if code == "token-drift" else "error"
    return finding(
        code if code and code in CAUSES else "unknown-error", message, severity, **details
    )


def _cause_of_run(run: Verification) -> str | None:
    """Return a failed run's cause. One error message can have several, so calculate it first."""
    if run.agrees and built_in_model_named(run.deployment.model):
        with suppress(MmlabError):
            simulation = simulate(Case(run.request, run.deployment, tokenizer="outline"))
            if simulation.cause and simulation.outcome == run.outcome:
                return simulation.cause
    known = next(known_errors(run.measured.error or ""), None)
    if known and not CAUSES[known.code].explained_by:
        return known.code
    return _CODE_OF_STATE.get(run.state)


def _findings_of_run(run: Verification) -> Iterator[Finding]:
    error = run.measured.error
    if run.state != "ok":
        code = _cause_of_run(run)
        yield _stored_finding(code, run.answer, outcome=run.outcome, error=error, how="real vLLM")
    if run.equals_processor is False:
        yield _stored_finding("token-drift", run.answer, how="real vLLM")
    if not run.agrees:
        yield not_checked(say("real.disagreement", fields=", ".join(run.disagreements)))


def _findings_of(result: CaseResult) -> Iterator[Finding]:
    match result:
        case Trace() if result.cause:
            outcome = "error" if result.verdict == "error" else "ok"
            yield _stored_finding(result.cause, result.answer, outcome=outcome, error=result.error)
        case Trace() if not result.checked:
            yield _stored_finding(NOT_CHECKED, result.answer)
        case Fit(verdict=verdict) if verdict.outcome != "ok":
            details = {"outcome": verdict.outcome, "error": verdict.error, "image": verdict.image}
            yield _stored_finding(verdict.cause, verdict.reason, **details)
        case BudgetMap():
            yield from (_stored_finding(code, result.answer) for code in result.causes if code)
        case Scan():
            first_rows = {row.code: row for row in reversed(result.problems)}
            for code, row in first_rows.items():
                yield _stored_finding(
                    "media-unreadable" if code == "unreadable" else code, row.detail
                )
        case WorstCase() if result.fit:
            yield from result.fit.findings
        case WorstCase() if result.profiled is None:
            yield not_checked(say("report.profiler-not-run"))
        case Verification():
            yield from _findings_of_run(result)


def add_findings(stored: T) -> T:
    """Return restored values with findings in each result, and a log line in each logged one."""

    def migrate(value: Any) -> Any:
        if isinstance(value, Finding) and value.is_logged:
            return replace(value, log_line=value.evidence.rpartition(_LOG_LABEL)[2])
        if isinstance(value, CaseResult) and not value.findings:
            ranked = sorted(_findings_of(value), key=lambda new: SEVERITIES.index(new.severity))
            return replace(value, findings=tuple(ranked))
        return value

    return rewrite(stored, migrate)
