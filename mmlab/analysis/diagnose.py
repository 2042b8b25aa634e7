"""Why does this request fail? A case's findings, ranked, each with its fix."""

from dataclasses import dataclass, field, replace

from mmlab.analysis.budget import Fit, fit_of
from mmlab.core.case import Case, Understood
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError, NotCovered
from mmlab.core.finding import NOT_CHECKED, Finding, Status, not_checked
from mmlab.core.messages import Text, counted, join, say
from mmlab.core.request import Request
from mmlab.core.result import Basis, CaseResult
from mmlab.core.trace import Trace
from mmlab.diagnosis.log_dating import date_log
from mmlab.diagnosis.verdict import input_findings, judge, rank_findings
from mmlab.simulate.command.checks import check_command
from mmlab.simulate.command.versions import unsupported_model
from mmlab.simulate.prompt_checks import follows_prompt
from mmlab.simulate.server import Server
from mmlab.simulate.simulate import simulate

_WORST_FIRST: tuple[Status, ...] = ("fault", "warning", "not checked", "no fault found")


@dataclass(frozen=True)
class Diagnosis(CaseResult):
    request: Request | None
    deployment: Deployment
    sharpen: tuple[str, ...]  # what else would make the answer firmer
    public_model: str  # a hub id that behaves like the model, which may be a local folder
    trace: Trace | None = field(default=None, repr=False)
    fit: Fit | None = field(default=None, repr=False)
    reading: Understood | None = field(default=None, repr=False)  # what was made of the paste
    symptom: str | None = None
    environment: str = field(default="", repr=False)  # collect_env's output, if it was given
    memory_note: str = ""  # why GPU memory was not checked

    @property
    def codes(self) -> tuple[str, ...]:
        return tuple(finding.code for finding in self.findings)

    @property
    def answer(self) -> str:
        """What a tick covers, or how many errors follow the first."""
        if len(self.errors) > 1:
            return say("verdict.more-errors", errors=counted(len(self.errors) - 1, "more error"))
        if self.status != "no fault found":
            return ""
        covered = say("verdict.request-reaches-model") if self.request else say("verdict.starts")
        codes = join((finding.code for finding in self.findings if finding.hypothetical), ", ")
        may_differ = say("verdict.may-differ", codes=codes) if codes else ""
        return join([covered, may_differ, self.memory_note])


def _missing_inputs(case: Case, server: Server | None) -> tuple[Text, ...]:
    """Return the inputs that would make the answer more certain."""
    request, deployment = case.request, case.deployment
    transformers_matters = server and server.family.float16_overflows
    inputs = (
        (request is None, say("verdict.add-request")),
        (not deployment.model, say("verdict.add-model")),
        (not case.knows_flags, say("verdict.add-command")),
        (not deployment.vllm, say("verdict.add-vllm")),
        (transformers_matters and not deployment.transformers, say("verdict.add-transformers")),
        (not deployment.gpu, say("verdict.add-gpu")),
        (request and not all(video.known for video in request.videos), say("verdict.add-video")),
        (request and not all(image.known for image in request.images), say("verdict.add-image")),
        (server and deployment.model and not server.model.folder, say("verdict.add-folder")),
        (not case.log.is_given, say("verdict.add-log")),
    )
    return tuple(what for is_missing, what in inputs if is_missing)


def _diagnosis(
    case: Case, server: Server | None, basis: Basis, findings: tuple[Finding, ...]
) -> Diagnosis:
    """Return what every diagnosis has, even if nothing could be calculated."""
    if not case.deployment.vllm and (dating := date_log(case.log)):
        basis = basis.with_notes(dating.note)
    if overcome := sum(failure.is_overcome for failure in case.log.failures):
        lines = counted(overcome, "error line")
        basis = basis.with_notes(say("verdict.outweighed", failures=lines))
    model = server.deployment.model if server else case.deployment.model
    return Diagnosis(
        basis=basis,
        findings=findings,
        request=case.request,
        deployment=replace(case.deployment, model=model),  # with its flags as they were typed
        sharpen=_missing_inputs(case, server),
        public_model=server.model.public_name if server else model,
        reading=case.reading,
        symptom=case.symptom,
        environment=case.log.environment,
    )


def _diagnose_without_calculation(case: Case, reason: MmlabError) -> Diagnosis:
    unsupported = unsupported_model(case.deployment) or not_checked(reason.args[0])
    findings = rank_findings(case, [*input_findings(check_command(case)), unsupported])
    basis = Basis("calculated", case.deployment.model, assumptions=case.reading.assumed)
    return _diagnosis(case, None, basis, findings)


def _diagnose_one(case: Case, with_fit: bool) -> Diagnosis:
    try:
        simulation = simulate(case)
    except MmlabError as reason:
        # What a log shows stands, even beside a release or a setting that mmlab cannot follow.
        if not isinstance(reason, NotCovered) and not case.log.failures:
            raise
        return _diagnose_without_calculation(case, reason)

    findings = judge(simulation, thorough=True)
    unchecked = simulation.startup.memory.unchecked
    memory_note = say("verdict.memory-not-checked", reason=unchecked) if unchecked else ""
    basis = simulation.basis.with_notes(memory_note)
    diagnosis = _diagnosis(case, simulation.server, basis, findings)

    verdict = tuple(replace(finding, passing=None) for finding in findings)
    trace = fit = None
    is_followed = case.request and follows_prompt(case.request, simulation.server)
    if is_followed and simulation.trace and simulation.has_whole_trace:
        trace = replace(simulation.trace, findings=verdict)
    if with_fit and simulation.costs and all(medium.known for medium in simulation.request.media):
        fit = fit_of(simulation, verdict)
    return replace(diagnosis, trace=trace, fit=fit, memory_note=memory_note)


def _worst_first(diagnosis: Diagnosis) -> tuple[int, int]:
    """Return a sort key. Among equals, the case that explains the log comes first."""
    confirmed = sum(error.is_logged and error.how != "log" for error in diagnosis.errors)
    return _WORST_FIRST.index(diagnosis.status), -confirmed


def diagnose_case(case: Case, with_fit: bool = True) -> Diagnosis:
    """Return the case's findings, ranked, each with its fix.

    Of a paste's several requests and commands, the worst is returned, with all that was not checked
    in any of them. Only figures and reports need the fit, which takes half of the time.
    """
    has_input = case.request or case.deployment.model or case.log.is_given or case.knows_flags
    if not (has_input or case.symptom or case.reading.unread):
        raise MmlabError("There is nothing to diagnose. Give a request, a serve command or a log.")
    cases = (case, *(replace(other, symptom=case.symptom) for other in case.others))
    diagnoses = [_diagnose_one(one, with_fit) for one in cases]
    if len(diagnoses) == 1:
        return diagnoses[0]
    index = min(range(len(diagnoses)), key=lambda index: _worst_first(diagnoses[index]))
    note = say("verdict.worst-of-several", count=len(diagnoses), number=index + 1)
    worst = diagnoses[index]
    messages = {finding.message for finding in worst.findings}
    unchecked_elsewhere = {
        finding.message: finding
        for diagnosis in diagnoses
        for finding in diagnosis.findings
        if finding.code == NOT_CHECKED and finding.message not in messages
    }
    findings = (*worst.findings, *unchecked_elsewhere.values())
    return replace(worst, basis=worst.basis.with_notes(note), findings=findings)
