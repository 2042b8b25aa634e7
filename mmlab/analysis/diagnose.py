"""A case's findings, ranked, each with its fix."""

from dataclasses import dataclass, field, replace
from typing import Literal

from mmlab.analysis.budget import Fit, fit_of
from mmlab.core.case import Case, Understood
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError, NotCovered
from mmlab.core.finding import Finding, not_checked
from mmlab.core.messages import counted
from mmlab.core.request import Request
from mmlab.core.result import Basis, Result
from mmlab.core.secrets import redact
from mmlab.core.trace import Trace
from mmlab.diagnosis.dating import date
from mmlab.diagnosis.logged import logged_findings
from mmlab.diagnosis.ranking import ranked
from mmlab.diagnosis.unknowns import weighed_findings
from mmlab.read.prose import complains
from mmlab.simulate.calculate import follows_prompt
from mmlab.simulate.command_checks import too_old
from mmlab.simulate.server import Server
from mmlab.simulate.simulate import simulate
from mmlab.simulate.simulation import Simulation

_NO_MEMORY = "GPU memory was not checked"


@dataclass(frozen=True)
class Diagnosis(Result):
    request: Request | None
    deployment: Deployment
    findings: tuple[Finding, ...]
    sharpen: tuple[str, ...]  # what else would make the answer firmer
    public_model: str  # a hub id that behaves like the model, which may be a local folder
    trace: Trace | None = field(default=None, repr=False)
    fit: Fit | None = field(default=None, repr=False)
    reading: Understood | None = field(default=None, repr=False)  # what was made of the paste
    symptom: str | None = None
    environment: str = field(default="", repr=False)  # collect_env's output, where it was given

    @property
    def codes(self) -> tuple[str, ...]:
        return tuple(each.code for each in self.findings)

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(each for each in self.findings if each.severity == "error")

    @property
    def status(self) -> Literal["fault", "warning", "not checked", "no fault found"]:
        if self.errors:
            return "fault"
        if "not-checked" in self.codes:
            return "not checked"
        if any(each.severity == "warning" for each in self.findings):
            return "warning"
        return "no fault found"

    @property
    def summary(self) -> str:
        if self.status == "no fault found":
            notes = [each for each in self.basis.assumptions if each.startswith(_NO_MEMORY)]
            if possible := ", ".join(each.code for each in self.findings if each.hypothetical):
                notes.insert(0, f"Another GPU, release or image could give {possible}.")
            return " ".join(("None of the faults that mmlab knows shows here.", *notes))
        if self.status == "not checked":
            first, unchecked = self.findings[0], self.findings[self.codes.index("not-checked")]
            has_warning = first.severity == "warning" and not first.hypothetical
            return f"{first.message} {unchecked.message}" if has_warning else unchecked.message
        if len(self.errors) > 1:
            return (
                f"{self.findings[0].message} ({counted(len(self.errors) - 1, 'more error')} below.)"
            )
        return self.findings[0].message


def _missing(case: Case, server: Server | None) -> tuple[str, ...]:
    request, deployment = case.request, case.deployment
    is_missing = {
        "the request": request is None,
        "the model": not deployment.model,
        "the serve command": not case.knows_flags,
        "the vLLM version": not deployment.vllm,
        "the transformers version": server
        and server.family.float16_overflows
        and not deployment.transformers,
        "the GPU's name": not deployment.gpu,
        "the video's file, or its size such as 1280x720x900@30 (images=, --image)": (
            request and not all(video.known for video in request.videos)
        ),
        "each image's size (images=, --image), or leave to fetch it (fetch=, --fetch)": (
            request and not all(image.known for image in request.images)
        ),
        "the model's folder, for exact token counts and a check of its files": (
            server and deployment.model and not server.model.folder
        ),
        "the server's log": not case.log.is_given,
    }
    return tuple(what for what, missing in is_missing.items() if missing)


def _basis(seen: Simulation) -> Basis:
    basis, why = seen.basis, seen.startup.memory.unchecked
    notes = [f"{_NO_MEMORY}, since {why}"] if why else []
    if not seen.case.deployment.vllm and (dating := date(seen.case.log)):
        notes.append(str(dating))
    return replace(basis, assumptions=(*notes, *basis.assumptions))


def _diagnosis(case: Case, seen: Simulation | None, findings: list[Finding]) -> Diagnosis:
    """All that a diagnosis has, even where nothing could be calculated."""
    server = seen.server if seen else None
    return Diagnosis(
        basis=_basis(seen) if seen else Basis("calculated", case.deployment.model),
        request=case.request,
        deployment=server.deployment if server else case.deployment,
        findings=ranked(findings, logged_findings(case, server)),
        sharpen=_missing(case, server),
        public_model=server.model.public_name if server else case.deployment.model,
        symptom=case.symptom,
        environment=redact(case.log.environment),
    )


def diagnose_case(case: Case, with_fit: bool = True) -> Diagnosis:
    """The fit takes half of the time, and only figures and reports need it."""
    request = case.request
    is_told = case.symptom or complains(case.prose)
    if not (request or case.deployment.model or case.log.is_given or case.knows_flags or is_told):
        raise MmlabError("There is nothing to diagnose. Give a request, a serve command or a log.")
    try:
        seen = simulate(case)
    except MmlabError as reason:
        # What a log shows stands, even beside a release or a setting that mmlab cannot follow.
        if not isinstance(reason, NotCovered) and not case.log.failures:
            raise
        return _diagnosis(case, None, [too_old(case.deployment) or not_checked(str(reason))])
    unchecked = [each for each in seen.findings if each.code == "not-checked"]
    has_sizes = seen.costs and all(each.known for each in seen.request.media)
    return replace(
        _diagnosis(case, seen, weighed_findings(seen) + unchecked),
        trace=seen.trace if request and follows_prompt(request, seen.server) else None,
        fit=fit_of(seen) if with_fit and has_sizes else None,
    )
