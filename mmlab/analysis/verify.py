"""What does the real release do? Its behaviour beside the calculation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mmlab.core.behaviour import Behaviour
from mmlab.core.case import Case
from mmlab.core.deployment import Deployment
from mmlab.core.finding import Finding, Outcome, finding, not_checked
from mmlab.core.flags import all_specs, cannot_matter, long_flag
from mmlab.core.messages import Text, join, say
from mmlab.core.progress import Report
from mmlab.core.request import Request
from mmlab.core.result import Basis, CaseResult
from mmlab.core.secrets import redact
from mmlab.diagnosis.verdict import judge, merge_verdicts
from mmlab.models.shape import shape_of
from mmlab.real.run import RealRun, run_real
from mmlab.simulate.command.flags import unlisted_flags
from mmlab.simulate.command.versions import unknown_release
from mmlab.simulate.memory.verdict import RealCache, check_memory
from mmlab.simulate.recorded import real_finding
from mmlab.simulate.simulate import simulate, vary
from mmlab.simulate.simulation import Simulation

# The calculation holds these against the client's request, and a real run adds nothing to that.
_ADDRESS_FLAGS = ("host", "port", "api_key", "ssl_certfile", "ssl_keyfile")


@dataclass(frozen=True)
class Verification(CaseResult):
    request: Request
    deployment: Deployment  # with the releases that really ran
    measured: Behaviour
    calculated: Behaviour
    equals_processor: bool | None  # the measured ids against the Hugging Face processor's
    float16_overflows: bool
    withheld: tuple[str, ...] = ()  # the flags that the real run did not get
    kv_cache: RealCache | None = None  # by the release's own arithmetic
    calculated_kv_cache: RealCache | None = None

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
        without = say("real.ran-without", flags=join(self.withheld, ", "))
        return join((self._comparison, without)) if self.withheld else self._comparison

    @property
    def _comparison(self) -> Text:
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


def _withheld(given: Deployment, ran: Deployment) -> dict[str, Any]:
    """Return the flags that the real run did not get, with their values."""
    unknown = {
        name: words[-1] for name, words in given.typed_flags.items() if "$" in "".join(words)
    }
    flags = unknown | given.other_flags
    return {name: value for name, value in flags.items() if name and name not in ran.flags()}


def _may_matter(name: str, value: Any) -> bool:
    """Return whether a flag is neither harmless nor one that only says where the server listens."""
    return not cannot_matter(name, value) and name not in _ADDRESS_FLAGS


def _unchecked_flags(withheld: dict[str, Any], run: RealRun) -> Iterator[Finding]:
    """Yield the finding for the withheld flags that only vLLM could judge."""
    if run.doubtful_error:
        what = say("real.doubtful-start", error=redact(run.doubtful_error)[:300])
        yield not_checked(what, fix=say("real.calculated-only"))
    elif flags := [long_flag(name) for name, value in withheld.items() if _may_matter(name, value)]:
        what = say("real.flags-withheld", flags=join(flags, ", "))
        yield not_checked(what, fix=say("real.calculated-only"))


def _without_answered(simulation: Simulation, run: RealRun) -> Simulation:
    """Return the simulation without the open questions that the real run has answered."""
    server = simulation.server
    answered = [unknown_release(server)]
    if "least_mib" in run.worker:  # vLLM got as far with these flags as it can without a GPU
        answered.append(unlisted_flags(server.deployment, server.release))
    findings = tuple(finding for finding in simulation.findings if finding not in answered)
    return replace(simulation, findings=findings)


def _with_real_cache(simulation: Simulation, real: RealCache) -> Simulation:
    """Return the simulation with its GPU memory judged by the release's own KV cache."""
    case, server, startup = simulation.case, simulation.server, simulation.startup
    memory = check_memory(
        case, server, startup.limits, startup.items, startup.dtype, startup.memory.log, real
    )
    findings = [finding for finding in simulation.findings if finding is not startup.memory.finding]
    findings += [memory.finding] if memory.finding else []
    return replace(simulation, startup=replace(startup, memory=memory), findings=tuple(findings))


def _cache_findings(simulation: Simulation, run: RealRun) -> Iterator[Finding]:
    """Yield vLLM's refusal of a KV cache whose size the command itself fixes."""
    if error := run.worker.get("cache_error"):
        refusal = real_finding(simulation.server, "error", error)
        is_certain = not shape_of(simulation.server.model).doubt
        yield refusal if is_certain else replace(refusal, severity="warning")


def _worker_note(run: RealRun) -> Text:
    if error := run.worker.get("build_error"):
        return say("real.not-built", error=redact(error)[:200])
    return say("real.built") if run.worker else say("real.cache-not-run")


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
    account, real_cache = simulation.startup.memory.account, None
    if "least_mib" in run.worker:
        real_cache = RealCache(run.worker["utilization"], run.worker["least_mib"] * 2**20)
        simulation = _with_real_cache(simulation, real_cache)
    withheld = _withheld(simulation.server.deployment, ran)
    if case.trust_remote_code:
        withheld.pop("trust_remote_code", None)
    findings = [
        *_cache_findings(simulation, run),
        *_real_findings(run, judge(_without_answered(simulation, run))),
        *_unchecked_flags(withheld, run),
    ]
    versions = versions_run(
        say("simulate.vllm-version", version=ran.vllm),
        case,
        say("simulate.transformers-version", version=ran.transformers),
    )
    notes = (*run.notes, _worker_note(run), *run.simulation.startup.notes, *simulation.media_notes)
    return Verification(
        basis=Basis("measured", server.model.name, versions, notes),
        findings=merge_verdicts([findings]),
        request=case.request,
        deployment=replace(simulation.server.deployment, model=server.model.name),
        measured=run.measured,
        calculated=run.simulation.behaviour,
        equals_processor=run.equals_processor,
        float16_overflows=server.family.float16_overflows,
        withheld=tuple(long_flag(name) for name in withheld if name in all_specs()),
        kv_cache=real_cache,
        calculated_kv_cache=RealCache(account.utilization, account.needed) if account else None,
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
