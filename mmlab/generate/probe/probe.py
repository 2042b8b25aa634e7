"""Is this server healthy, overloaded, frozen or starved? And is this request the cause?"""

from dataclasses import dataclass, field, replace

from mmlab.core.case import Case
from mmlab.core.deployment import Deployment
from mmlab.core.finding import Finding
from mmlab.core.messages import Text, join, say
from mmlab.core.request import Request
from mmlab.core.result import CaseResult
from mmlab.diagnosis.verdict import merge_verdicts
from mmlab.generate.engines.base import with_notes
from mmlab.generate.engines.body import as_stored
from mmlab.generate.id_comparison import Tokenized
from mmlab.generate.probe.counters import Counters
from mmlab.generate.probe.request import RequestOutcome, check_request
from mmlab.generate.probe.server import Sent
from mmlab.generate.probe.state import State, gauges_of, judge_server
from mmlab.generate.probe.watch import Watch


@dataclass(frozen=True)
class Probe(CaseResult):
    """A server's state, with the counters and the one-token requests that show it."""

    state: State
    counters: tuple[Counters, ...] = field(repr=False)  # each reading of /metrics
    pings: tuple[Sent, ...] = field(repr=False)  # the probe's own requests for one token
    # With a request of the user's:
    request: Request | None = field(default=None, repr=False)
    deployment: Deployment | None = field(default=None, repr=False)  # as it was calculated
    request_outcome: RequestOutcome | None = None
    sent: Sent | None = field(default=None, repr=False)
    tokenized: Tokenized | None = field(default=None, repr=False)

    @property
    def blames_request(self) -> bool:
        return self.request_outcome in ("starves", "would starve", "failed")

    def _about_server(self) -> Text | None:
        """Describe a healthy server. Any other state has a finding that does."""
        if self.state != "healthy":
            return None
        ping = self.pings[0]
        reading = next(reading for reading in self.counters if reading.seconds >= ping.end)
        healthy = say("probe.healthy", seconds=ping.seconds, gauges=gauges_of(reading))
        is_busy = all(now.running for now in self.counters if now.seconds >= ping.end)
        return join([healthy, say("probe.traffic-may-hide") if is_busy else None])

    def _about_request(self) -> Text | None:
        if self.request_outcome == "answered" and self.sent:
            return say("probe.request-answered", seconds=self.sent.seconds)
        if self.request_outcome == "starves":
            return say("probe.is-the-one")
        if self.request_outcome == "would starve":
            return say("probe.would-starve")
        return None

    def _about_ids(self) -> Text | None:
        match self.tokenized:
            case Tokenized(matches="both" | "processor"):
                return say("probe.same-ids")
            case Tokenized(matches="unexpanded"):
                return say("probe.same-text-ids")
        return None

    @property
    def answer(self) -> str:
        return join([self._about_server(), self._about_request(), self._about_ids()])


def _deployment_for(case: Case, reported: Deployment) -> Deployment:
    """Return the user's flags and model, with the release and the limit that the server reports."""
    given = case.deployment
    if not case.knows_flags or not given.model:  # a request only has the served name
        flags = reported.other_flags | given.other_flags
        given = replace(given, model=reported.model, other_flags=flags)
    return replace(
        given,
        vllm=reported.vllm or given.vllm,
        offline=False,
        max_model_len=reported.max_model_len or given.max_model_len,
    )


def _with_likely_fix(findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
    """Give a starving server the fix for the user's request, if that one would hang."""
    starved, *others = findings
    for hang in others:
        if hang.outcome == "hang" and not hang.hypothetical:
            return replace(starved, fix=say("probe.if-it-is-this", fix=hang.fix)), *others
    return findings


def probe_server(watch: Watch) -> Probe:
    """Watch the server, and return its state."""
    observation = watch.observe()
    state, finding = judge_server(observation)
    basis = replace(watch.server.basis, model=watch.server.deployment.model)
    findings = (finding,) if finding else ()
    return Probe(basis, state, observation.readings, observation.pings, findings=findings)


def probe_with_request(watch: Watch, case: Case, body: Request, send: bool) -> Probe:
    """Return the server's state, and what it does with the case's request, sent as `body`."""
    probe = probe_server(watch)
    deployment = _deployment_for(case, watch.server.deployment)
    calculated = Case(as_stored(body), deployment, knows_flags=case.knows_flags)
    check = check_request(watch, probe.state, calculated, body, send)
    notes = [*check.notes, *([] if case.knows_flags else [say("probe.default-flags")])]
    state = probe.state
    if check.outcome == "starves":
        state = "starved"
    elif check.outcome == "unanswered" and state == "healthy":
        state = "unknown"
    findings = merge_verdicts([probe.findings, check.findings])
    return replace(
        probe,
        basis=with_notes(replace(probe.basis, model=deployment.model), *notes),
        findings=_with_likely_fix(findings) if probe.state == "starved" else findings,
        state=state,
        counters=tuple(watch.readings),
        pings=tuple(watch.pings),
        request=case.request,
        deployment=deployment,
        request_outcome=check.outcome,
        sent=check.sent,
        tokenized=check.tokenized,
    )
