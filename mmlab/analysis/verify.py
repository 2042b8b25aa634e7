"""What does the real release do? Its behaviour beside the calculation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from mmlab.core.behaviour import Behaviour
from mmlab.core.case import Case
from mmlab.core.deployment import Deployment
from mmlab.core.finding import Finding, Outcome, finding, not_checked
from mmlab.core.flags import cannot_matter, long_flag
from mmlab.core.messages import Text, join, say
from mmlab.core.progress import Report
from mmlab.core.request import Request
from mmlab.core.result import Basis, CaseResult
from mmlab.diagnosis.verdict import judge, merge_verdicts
from mmlab.real.job import withheld_flags
from mmlab.real.run import RealRun, run_real
from mmlab.simulate.recorded import real_finding
from mmlab.simulate.simulate import simulate, vary
from mmlab.simulate.simulation import Simulation


@dataclass(frozen=True)
class Verification(CaseResult):
    request: Request
    deployment: Deployment  # with the releases that really ran
    measured: Behaviour
    calculated: Behaviour
    equals_processor: bool | None  # the measured ids against the Hugging Face processor's
    float16_overflows: bool

    @property
    def outcome(self) -> Outcome:
        return self.measured.outcome

    @property
    def state(self) -> str:
        return self.measured.state(self.float16_overflows)

    @property
    def disagreements(self) -> tuple[str, ...]:
        return self.calculated.differences(self.measured)

    @property
    def agrees(self) -> bool:
        return not self.disagreements

    @property
    def answer(self) -> str:
        did = {
            "ok": say("real.schedules"),
            "float16": say("real.schedules-in-float16"),
            "no local attention": say("real.schedules-without-windows"),
            "hang": say("real.never-schedules"),
            "rejected": say("real.rejects"),
            "error": say("real.raises"),
        }[self.state]
        if self.equals_processor is False:
            did = say("real.with-other-ids", did=did)
        values = {"release": self.deployment.vllm, "did": did}
        if "outcome" in self.calculated.unchecked:
            return say("real.not-compared", **values)
        if self.agrees:
            return say("real.agrees", **values)
        return say("real.disagrees", fields=join(self.disagreements, ", "), **values)


def _real_findings(run: RealRun, calculated: Sequence[Finding]) -> Iterator[Finding]:
    """Yield the calculated findings, corrected wherever the real release showed otherwise."""
    measured, expected = run.measured, run.simulation.behaviour
    disproved = set()
    if measured.outcome != expected.outcome:
        stops = (stop for stop in run.simulation.without_memory.findings if stop.outcome != "ok")
        disproved = {stop.code for stop in stops if stop.outcome != "not checked"}
        if measured.outcome != "ok":
            yield real_finding(run.simulation.server, measured.outcome, measured.error)
    yield from (finding for finding in calculated if finding.code not in disproved)
    if run.equals_processor is False:
        yield finding("token-drift", say("real.other-ids"), "warning", how="real vLLM")
    if differences := expected.differences(measured):
        what = say("real.disagreement", fields=join(differences, ", "))
        yield not_checked(what, fix=say("real.report-disagreement"))


def _not_passed_on(simulation: Simulation) -> list[Finding]:
    """Return a finding for the flags that could matter, but that the real run did not get."""
    withheld = withheld_flags(simulation.server.deployment)
    flags = [long_flag(name) for name, value in withheld.items() if not cannot_matter(name, value)]
    if not flags:
        return []
    what = say("real.flags-withheld", flags=join(flags, ", "))
    return [not_checked(what, fix=say("real.calculated-only"))]


def versions_run(run_on: Text, case: Case, *more: Text) -> tuple[Text, ...]:
    """Return a basis's versions, which also say if vLLM was patched."""
    return (run_on, *more, say("real.patched")) if case.fix == "complete" else (run_on, *more)


def verify_case(case: Case, report: Report) -> Verification:
    assert case.request
    simulation = simulate(case, download=True)
    run = run_real(simulation, report)
    server, ran = run.simulation.server, run.simulation.server.deployment
    # On the versions that really ran, and with what the run has just recorded.
    simulation = vary(simulation, vllm=ran.vllm, transformers=ran.transformers)
    findings = [*_real_findings(run, judge(simulation)), *_not_passed_on(simulation)]
    versions = versions_run(
        say("simulate.vllm-version", version=ran.vllm),
        case,
        say("simulate.transformers-version", version=ran.transformers),
    )
    notes = (*run.notes, *run.simulation.startup.notes, *simulation.media_notes)
    return Verification(
        basis=Basis("measured", server.model.name, versions, notes),
        findings=merge_verdicts([findings]),
        request=case.request,
        deployment=replace(simulation.server.deployment, model=server.model.name),
        measured=run.measured,
        calculated=run.simulation.behaviour,
        equals_processor=run.equals_processor,
        float16_overflows=server.family.float16_overflows,
    )


def verify_cases(cases: Sequence[Case], report: Report) -> list[Verification]:
    """Verify the cases release by release and server by server, so that each starts once."""
    runs: dict[int, Verification] = {}

    def server_of(index: int) -> str:
        deployment = cases[index].deployment
        return repr((deployment.vllm, deployment.transformers, deployment))

    def step(text: str, fraction: float | None) -> None:
        report(text, len(runs) / len(cases))

    for index in sorted(range(len(cases)), key=server_of):
        runs[index] = verify_case(cases[index], step)
        step("Running vLLM", None)
    return [runs[index] for index in range(len(cases))]
