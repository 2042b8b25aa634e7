"""A real release's behaviour beside the calculation."""

from collections.abc import Sequence
from dataclasses import dataclass

from mmlab.core.behaviour import Behaviour
from mmlab.core.case import Case
from mmlab.core.deployment import Deployment
from mmlab.core.finding import Outcome
from mmlab.core.progress import Report
from mmlab.core.request import Request
from mmlab.core.result import Basis, Result
from mmlab.simulate.simulate import simulate

_PHRASES = {
    "ok": "schedules the request",
    "hang": "admits the request and never schedules it",
    "rejected": "refuses the request",
    "error": "raises an error",
}


@dataclass(frozen=True)
class Verification(Result):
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
    def summary(self) -> str:
        aside = {"float16": ", in float16", "no local attention": ", without local attention"}
        did = (
            f"Real vLLM {self.deployment.vllm} {_PHRASES[self.outcome]}{aside.get(self.state, '')}"
        )
        if self.equals_processor is False:
            did += ", with other ids than the processor's"
        if "outcome" in self.calculated.unchecked:
            return f"{did}. mmlab has no calculation to compare with that."
        if self.agrees:
            return f"{did}, as calculated."
        return f"{did}. The calculation disagrees on: {', '.join(self.disagreements)}."


def verify_case(case: Case, report: Report) -> Verification:
    assert case.request
    seen = simulate(case, real=True, report=report)
    server, measured = seen.server, seen.measured
    assert measured
    versions = [f"vLLM {server.deployment.vllm}", f"transformers {server.deployment.transformers}"]
    if case.fix == "complete":
        versions.append("with mmlab's newline patch")
    notes = (*seen.startup.notes, *seen.media_notes)
    return Verification(
        basis=Basis("measured", server.model.name, tuple(versions), notes),
        request=case.request,
        deployment=server.deployment,
        measured=measured,
        calculated=seen.behaviour,
        equals_processor=measured.ids == seen.trace.reference_ids
        if measured.ids and seen.trace
        else None,
        float16_overflows=server.family.float16_overflows,
    )


def verify_cases(cases: Sequence[Case], report: Report) -> list[Verification]:
    """Run release by release and server by server, so that each starts once."""
    runs: dict[int, Verification] = {}

    def start_up(at: int) -> str:
        deployment = cases[at].deployment
        return repr((deployment.vllm, deployment.transformers, deployment))

    def step(text: str, fraction: float | None) -> None:
        report(text, len(runs) / len(cases))

    for at in sorted(range(len(cases)), key=start_up):
        runs[at] = verify_case(cases[at], step)
        step("Running vLLM", None)
    return [runs[at] for at in range(len(cases))]
