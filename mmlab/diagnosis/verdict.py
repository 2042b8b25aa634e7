"""The one ranked list of findings that a case gives. Every result's headline is read from it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import IntEnum

from mmlab.core.case import Case
from mmlab.core.finding import CAUSES, NOT_CHECKED, SEVERITIES, Finding, not_checked
from mmlab.core.messages import join, say
from mmlab.diagnosis.fixes import with_fix
from mmlab.diagnosis.logs import Logged, read_log_findings
from mmlab.diagnosis.missing_inputs import weigh_findings
from mmlab.simulate.memory.verdict import MEMORY_CODES
from mmlab.simulate.request.checks import check_client
from mmlab.simulate.server import Server
from mmlab.simulate.simulation import Simulation

_ORDER_IN_VLLM = {code: index for index, code in enumerate(CAUSES)}


class _Rank(IntEnum):
    """The order among findings of one severity."""

    HAPPENED = 0  # a known error in the log
    MUST_RAISE = 1  # calculated, and so a candidate for an unknown error in the log
    UNKNOWN_ERROR = 2
    FITS_SYMPTOM = 3
    CALCULATED = 4
    HYPOTHETICAL = 5
    SHORT_OF_MEMORY = 6  # an estimate, which should hide no exact finding
    CONSEQUENCE = 7  # such as a dead engine, which only follows from another failure


def input_findings(case: Case) -> list[Finding]:
    """Return what is wrong with the input as it was typed and sent, and what was not read."""
    unread = [not_checked(what, fix=say("verdict.paste-it")) for what in case.reading.unread]
    sent = check_client(case, case.request) if case.request else ()
    return [*case.input_findings, *sent, *unread]


def _raises(finding: Finding) -> bool:
    return finding.outcome in ("error", "rejected")


def _fits_symptom(finding: Finding, symptom: str | None) -> bool:
    return symptom in CAUSES[finding.code].shows_as and not _raises(finding)


def _explanation(logged: Finding, calculated: Sequence[Finding]) -> Finding | None:
    """Return the calculated finding that is the same fault as a logged one."""
    if logged.code in (NOT_CHECKED, "unknown-error"):
        return None
    same = [finding for finding in calculated if finding.code == logged.code]
    same += [
        finding
        for code in CAUSES[logged.code].explained_by
        for finding in calculated
        if finding.code == code and not finding.hypothetical
    ]
    return min(same, key=lambda finding: finding.severity != "error", default=None)


def _confirmed(calculated: Finding, logged: Finding) -> Finding:
    """Merge a calculated finding with the log's proof that it happened."""
    if calculated.hypothetical:
        return logged  # the calculation's figures are those of a made-up image or GPU
    if logged.severity != "error":
        return calculated
    is_same_code = calculated.code == logged.code
    was_in_doubt = is_same_code and calculated.severity != "error"
    log_says_more = was_in_doubt or calculated.code in MEMORY_CODES
    evidence = "" if calculated.evidence is calculated.error else calculated.evidence
    return replace(
        calculated,
        severity="error",
        message=logged.message if log_says_more else calculated.message,
        fix=logged.fix if is_same_code and not calculated.passing else calculated.fix,
        evidence=join([evidence, say("log.quoted", line=logged.evidence)]),
        how=f"{calculated.how} and log",
        error=calculated.error or logged.error,
        traceback=logged.traceback,
        log_line=logged.log_line,
    )


def _unless_started(finding: Finding, server_findings: Sequence[Finding]) -> Finding:
    """Weaken a calculated failure to start, given a log in which the server has started."""
    is_about_server = any(other.message == finding.message for other in server_findings)
    if finding.outcome != "error" or not is_about_server:
        return finding
    message = say("verdict.started-anyway", finding=finding.message)
    return replace(finding, severity="warning", message=message)


def _rank(finding: Finding, logged: Logged) -> _Rank:
    if finding in logged.consequences:
        return _Rank.CONSEQUENCE
    if finding.is_logged:
        return _Rank.UNKNOWN_ERROR if finding.code == "unknown-error" else _Rank.HAPPENED
    if _fits_symptom(finding, logged.symptom):
        return _Rank.FITS_SYMPTOM
    if finding.hypothetical:
        return _Rank.HYPOTHETICAL
    if finding.code in MEMORY_CODES:
        return _Rank.SHORT_OF_MEMORY
    has_unknown_error = any(other.code == "unknown-error" for other in logged.findings)
    return _Rank.MUST_RAISE if has_unknown_error and _raises(finding) else _Rank.CALCULATED


def _sort_key(finding: Finding, logged: Logged) -> tuple[int, ...]:
    severity = SEVERITIES.index(finding.severity)
    # What was not checked comes before the notes on what might happen elsewhere.
    rank = _Rank.HAPPENED if finding.code == NOT_CHECKED else _rank(finding, logged)
    if rank == _Rank.FITS_SYMPTOM:  # a cause lists its most usual symptom first
        usual = CAUSES[finding.code].shows_as.index(logged.symptom)
        return severity, rank, finding.hypothetical, usual
    # A log's findings keep the log's order.
    return severity, rank, 0 if finding.is_logged else _ORDER_IN_VLLM[finding.code]


def _with_symptom(findings: list[Finding], symptom: str | None) -> list[Finding]:
    """Warn of hypothetical faults that fit the symptom, and say so if nothing explains it."""
    if symptom is None:
        return findings
    is_explained = any(
        (_fits_symptom(finding, symptom) and not finding.hypothetical)
        or (finding.is_logged and finding.severity == "error")
        for finding in findings
    )
    findings = [
        replace(finding, severity="warning")
        if finding.hypothetical and _fits_symptom(finding, symptom)
        else finding
        for finding in findings
    ]
    if is_explained:
        return findings
    what, next_step = {
        "hangs": (say("verdict.hang"), say("verdict.hang-next-step")),
        "empty": (say("verdict.empty"), say("verdict.output-next-step")),
        "repeats": (say("verdict.repeats"), say("verdict.output-next-step")),
    }[symptom]
    return [not_checked(what, fix=next_step), *findings]


def rank_findings(
    case: Case, calculated: Iterable[Finding], server: Server | None = None
) -> tuple[Finding, ...]:
    """Merge calculated findings with those of the case's log, and put the worst first."""
    logged = read_log_findings(case, server)
    distinct = {(finding.code, finding.message): finding for finding in calculated}
    remaining = [replace(finding, changes=()) for finding in distinct.values()]
    merged = []
    for finding in (*logged.findings, *logged.consequences):
        if explanation := _explanation(finding, remaining):
            remaining.remove(explanation)
            finding = _confirmed(explanation, finding)
        merged.append(finding)
    findings = _with_symptom(merged + remaining, logged.symptom)
    return tuple(sorted(findings, key=lambda finding: _sort_key(finding, logged)))


def judge(simulation: Simulation, *, thorough: bool = False) -> tuple[Finding, ...]:
    """Return the case's findings, ranked.

    `thorough` also searches for fixes, and adds notes on other releases and GPUs. It changes no
    error or warning, so all results agree on the verdict.
    """
    case = simulation.case
    weighed = [(finding, simulation) for finding in input_findings(case)]
    weighed += weigh_findings(simulation, with_notes=thorough)
    findings = [
        with_fix(finding, shown_in) if thorough else finding for finding, shown_in in weighed
    ]
    if case.log.has_started:
        findings = [_unless_started(finding, simulation.startup.findings) for finding in findings]
    return rank_findings(case, findings, simulation.server)


def merge_verdicts(verdicts: Iterable[Sequence[Finding]]) -> tuple[Finding, ...]:
    """Merge the ranked findings of several cases into one list, with each fault once."""
    findings = sorted(
        (finding for verdict in verdicts for finding in verdict),
        key=lambda finding: (SEVERITIES.index(finding.severity), finding.hypothetical),
    )
    first: dict[str, Finding] = {}
    for finding in findings:
        # These two codes each stand for many causes.
        cause = {NOT_CHECKED: finding.message, "known-bug": finding.source}.get(finding.code)
        first.setdefault(cause or finding.code, finding)
    return tuple(first.values())
