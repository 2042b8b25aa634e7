"""Checks the user's request against the server: by calculation first, and then by sending it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from mmlab.core.case import Case
from mmlab.core.errors import MmlabError
from mmlab.core.finding import NOT_CHECKED, Finding, finding, not_checked
from mmlab.core.messages import Text, say
from mmlab.core.request import Request
from mmlab.core.trace import Trace
from mmlab.diagnosis.verdict import judge
from mmlab.generate.engines.body import body_to_send
from mmlab.generate.id_comparison import Tokenized, ask_server
from mmlab.generate.probe.server import Sent
from mmlab.generate.probe.state import State, failure_finding
from mmlab.generate.probe.watch import Watch
from mmlab.simulate.simulate import simulate
from mmlab.simulate.simulation import Simulation

# "would starve" is by calculation, for a request that was not sent.
RequestOutcome = Literal["answered", "failed", "starves", "would starve", "unanswered", "not sent"]
_MAY_NOT_START = ("model-unsupported", "version-mismatch")  # doubts that a running server settles


class RequestCheck(NamedTuple):
    outcome: RequestOutcome
    findings: list[Finding]
    notes: tuple[str, ...]
    sent: Sent | None = None
    tokenized: Tokenized | None = None


class _Calculation(NamedTuple):
    simulation: Simulation | None
    findings: Sequence[Finding]
    risk: Text | None  # why the request might harm the server


def _calculate(case: Case) -> _Calculation:
    """Calculate what the server does with the request, and whether its media are safe to send."""
    assert case.request
    unknown = say("probe.risk-unknown") if case.request.media else None
    try:
        simulation = simulate(case)
    except MmlabError as error:
        return _Calculation(None, [not_checked(error.args[0])], unknown)
    if simulation.startup.fails:  # but it runs, so the command is not this server's
        return _Calculation(None, [not_checked(say("probe.other-command"))], unknown)

    verdict = judge(simulation.without_memory, thorough=True)
    findings = [finding for finding in verdict if finding.code not in _MAY_NOT_START]
    risk = None
    if any(finding.outcome == "hang" for finding in findings):
        risk = say("probe.risk-hang")
    elif simulation.outcome == "error":
        risk = say("probe.risk-error")
    elif simulation.outcome == "not checked" or simulation.server.model.uncounted:
        risk = unknown
    return _Calculation(simulation, findings, risk if case.request.media else None)


def _send(watch: Watch, body: Request) -> tuple[RequestOutcome, Sent]:
    """Send the request for one token. It starves if later requests overtake it for a timeout."""
    pending = watch.server.ask_for_token(body_to_send(body.without_options("n", "best_of")))
    watch.wait_for(pending)
    beside = None if pending.result else watch.observe()
    sent = pending.finish()
    if sent.outcome != "cancelled":
        return sent.outcome, sent
    # The counters rule out a slow download or a long prefill, unless other traffic hides them.
    if beside and beside.is_answered and beside.readings:
        is_in_engine = all(reading.open_requests for reading in beside.fresh_readings)
        if beside.unserved.stuck or (beside.other_tokens > 0 and is_in_engine):
            return "starves", sent
    return "unanswered", sent


def _starving(calculation: _Calculation, sent: Sent) -> list[Finding]:
    """Return the findings for a request that was seen to starve, with its cause if it is known."""
    seen = say("probe.request-starves", seconds=sent.seconds)
    stop = calculation.simulation and calculation.simulation.stop
    for cause in calculation.findings:
        if stop and stop.outcome == "hang" and cause.code == stop.code:
            others = [other for other in calculation.findings if other is not cause]
            how = "calculated and measured"
            confirmed = replace(cause, severity="error", message=stop.message, how=how)
            return [replace(confirmed, evidence=seen), *others]
    starved = finding("request-starved", seen, fix=say("probe.explain-starving"), how="measured")
    return [starved, *calculation.findings]


def _findings_after(
    outcome: RequestOutcome, sent: Sent, calculation: _Calculation
) -> list[Finding]:
    """Return the calculated findings, corrected by what the server did."""
    if outcome == "starves":
        return _starving(calculation, sent)
    if outcome == "unanswered":
        what = say("probe.request-unanswered", seconds=sent.seconds)
        fix = say("probe.wait-longer", seconds=round(4 * sent.seconds))
        return [*calculation.findings, not_checked(what, fix=fix)]
    if outcome == "failed":
        failure = failure_finding(sent, say("probe.request-failed", error=sent.error))
        return [failure, *calculation.findings]
    # Only the faults that vLLM does not notice can be left.
    unnoticed = (finding for finding in calculation.findings if finding.outcome == "ok")
    return [finding for finding in unnoticed if finding.code != NOT_CHECKED]


def _comparable_trace(simulation: Simulation | None) -> Trace | None:
    """Return the trace if it has the ids of the model's own tokenizer and processor."""
    if not simulation or not simulation.trace or not simulation.has_whole_trace:
        return None
    trace = simulation.trace
    is_exact = trace.tokenizer == "model" and all(medium.known for medium in trace.request.media)
    return trace if is_exact and trace.reference_ids else None


def _tokenizing_findings(tokenized: Tokenized, trace: Trace, sent: Sent | None) -> list[Finding]:
    expected = len(trace.reference_ids or ())
    if tokenized.matches == "failed":
        what = say("probe.no-tokenize", error=tokenized.error)
        return [not_checked(what, fix=say("probe.skip-gateway"))]
    if tokenized.matches in ("both", "processor"):
        return []
    tokens = tokenized.tokens
    if tokenized.matches == "unexpanded":  # the answer's usage has the length with the images
        tokens = sent.prompt_tokens if sent else None
        if tokens in (None, expected):
            return []
    message = say("probe.other-ids", tokens=tokens, expected=expected)
    fix = say("probe.compare-ids")
    return [finding("token-drift", message, "warning", fix=fix, how="measured")]


def check_request(
    watch: Watch, state: State, case: Case, body: Request, send: bool
) -> RequestCheck:
    """Return what the server does with the request. `send` sends it even if it may do harm."""
    calculation = _calculate(case)
    simulation, findings = calculation.simulation, list(calculation.findings)
    notes = simulation.without_memory.basis.assumptions if simulation else ()
    would_starve = bool(simulation and simulation.outcome == "hang")
    outcome: RequestOutcome = "would starve" if would_starve else "not sent"
    sent = None
    if calculation.risk and not send:
        what = say("probe.not-sent", reason=calculation.risk)
        findings.append(not_checked(what, fix=say("probe.send-anyway")))
    elif state == "frozen" or not watch.pings or watch.pings[-1].outcome == "cancelled":
        what = say("probe.not-sent", reason=say("probe.not-answering"))
        findings.append(not_checked(what, fix=say("probe.probe-again")))
    else:
        outcome, sent = _send(watch, body)
        findings = _findings_after(outcome, sent, calculation)

    # Some releases' /tokenize puts media into a cache that the engine is then assumed to share.
    # So it only gets media that the engine has had.
    if body.media and outcome not in ("answered", "starves"):
        return RequestCheck(outcome, findings, notes, sent)
    trace = _comparable_trace(simulation)
    if trace is None:
        findings.append(not_checked(say("probe.no-processor"), fix=say("probe.give-model-files")))
        return RequestCheck(outcome, findings, notes, sent)
    tokenized = ask_server(watch.server, replace(trace, request=body))
    if tokenized.matches == "processor":  # whatever was calculated, this server has it right
        findings = [finding for finding in findings if finding.code != "token-drift"]
    findings += _tokenizing_findings(tokenized, trace, sent)
    return RequestCheck(outcome, findings, notes, sent, tokenized)
