"""Finds the smallest case that shows a report's finding, and the nearest that passes."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mmlab.analysis.diagnose import Diagnosis, diagnose_case
from mmlab.core.case import Case
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError, NotCovered
from mmlab.core.finding import Finding
from mmlab.core.media import Image, Medium, Video
from mmlab.core.messages import say
from mmlab.core.request import Message, Request, user_turn
from mmlab.diagnosis.fixes import with_fix
from mmlab.diagnosis.image_sizes import costliest
from mmlab.reports.neutral_text import FILLER, with_note
from mmlab.reports.no_gpu_script import harness_data
from mmlab.simulate.memory.verdict import MEMORY_CODES
from mmlab.simulate.simulate import simulate, vary
from mmlab.simulate.simulation import Simulation

WRONG_OUTPUT = ("float16-overflow", "attention-config", "token-drift", "bos-missing", "bos-doubled")
_QUESTION = "Describe this image."
_PHOTO = Image(640, 480)
_LONGEST_EXAMPLE = 2**15  # tokens
_MOST_TRIES = 600  # of a smaller request


@dataclass(frozen=True)
class Attempt:
    """A request to a deployment, as a script sends it."""

    request: Request
    deployment: Deployment
    batch: int | None = None  # max_num_batched_tokens, as the server sets it


@dataclass(frozen=True)
class Reproduction:
    finding: Finding | None
    given: Deployment  # the user's own
    failing: Attempt | None = None  # None if no model is named
    control: Attempt | None = None
    is_example: bool = False  # mmlab chose the failing case, because the user's lacks something
    is_shown: bool = False  # the calculation shows the finding in the failing case
    takes_images: bool = True
    harness: dict[str, Any] | None = None  # the data of the script that needs no GPU


def _main_finding(diagnosis: Diagnosis) -> Finding | None:
    """Return the first error or warning."""
    return next((finding for finding in diagnosis.findings if finding.severity != "note"), None)


def _cuts(count: int) -> Iterator[slice]:
    """Yield ranges to cut out of a sequence, the longest first."""
    size = count
    while size:
        yield from (slice(start, start + size) for start in range(0, count, size))
        size //= 2


def _first_half(text: str) -> str:
    """Return the first half of the words, with the white space at the end."""
    words = text.rstrip().split(" ")
    return " ".join(words[: (len(words) + 1) // 2]) + text[len(text.rstrip()) :]


def _scaled(image: Image, share: float) -> Image:
    width, height = (max(min(side, 64), round(side * share)) for side in image.size)
    return Image(width, height)


def _fewer_messages(messages: tuple[Message, ...]) -> Iterator[tuple[Message, ...]]:
    for size in (max(2, len(messages) // 4 * 2), 2, 1):  # turns come in pairs
        if len(messages) > size:
            yield from (messages[:at] + messages[at + size :] for at in range(len(messages)))
    for index, message in enumerate(messages):
        for cut in _cuts(len(message.parts)):
            if parts := message.parts[: cut.start] + message.parts[cut.stop :]:
                yield (*messages[:index], Message(message.role, parts), *messages[index + 1 :])
    yield tuple(Message(message.role, message.parts) for message in messages)


def _smaller_requests(request: Request) -> Iterator[Request]:
    for messages in _fewer_messages(request.messages):
        yield replace(request, messages=messages)
    for name in request.options:
        yield request.without_options(name)
    yield request.map_parts(lambda part: replace(part, text=_first_half(part.text)))
    if request.prompt:
        lines = request.prompt.splitlines(keepends=True)
        for cut in _cuts(len(lines)):
            yield replace(request, prompt="".join(lines[: cut.start] + lines[cut.stop :]) or FILLER)
        yield replace(request, prompt=_first_half(request.prompt))
    for share in (0.1, 0.5, 0.9):
        yield request.map_images(partial(_scaled, share=share))


def _smallest(simulation: Simulation, code: str | None) -> Request:
    """Cut the request down for as long as it keeps the finding and gets no new error."""
    wanted = {(f.code, f.severity) for f in simulation.findings if f.code == code}

    def keeps_finding(request: Request) -> bool:
        try:
            changed = vary(simulation, request)
        except MmlabError:
            return False
        has_new_error = any(error.code not in simulation.codes for error in changed.errors)
        return not has_new_error and wanted <= {(f.code, f.severity) for f in changed.findings}

    request, tries = simulation.request, 0
    while True:
        for candidate in _smaller_requests(request):
            tries += 1
            if tries < _MOST_TRIES and candidate != request and keeps_finding(candidate):
                request = candidate
                break
        else:
            return request


def _with_log(logged: Finding, calculated: Finding | None) -> Finding:
    """Return a logged finding with the figures of the shrunk request, if it has any."""
    if calculated is None or logged.how == "log":
        return replace(logged, passing=None)
    from_log = ("severity", "how", "traceback", "log_line")
    return replace(calculated, **{name: getattr(logged, name) for name in from_log})


def smallest_case(diagnosis: Diagnosis) -> Diagnosis:
    """Return the diagnosis of the smallest request with its first finding.

    It is unchanged if the calculation does not show that finding, since nothing then tells which
    part of the request causes it.
    """
    if diagnosis.request is None:
        return diagnosis
    try:
        simulation = simulate(Case(diagnosis.request, diagnosis.deployment))
    except NotCovered:
        return diagnosis
    main = _main_finding(diagnosis)
    code = main.code if main else None
    if simulation.server.model.uncounted or (code and code not in simulation.codes):
        return diagnosis

    shrunk = diagnose_case(Case(_smallest(simulation, code), diagnosis.deployment))
    calculated = {finding.code: finding for finding in shrunk.findings}
    logged = [_with_log(f, calculated.get(f.code)) for f in diagnosis.findings if f.is_logged]
    logged_codes = {finding.code for finding in logged}
    others = [finding for finding in shrunk.findings if finding.code not in logged_codes]
    shrunk = replace(
        diagnosis,
        request=shrunk.request,
        findings=(*logged, *others),
        trace=shrunk.trace,
        fit=shrunk.fit,
        reading=None,
    )
    return with_note(shrunk, say("report.shrunk"))


def _as_file(medium: Medium) -> Medium:
    """Return a video as a script sends it to a server: as a file, which vLLM then samples."""
    if isinstance(medium, Video) and medium.known:
        return replace(medium, fps=medium.fps or 2.0, stills=False)
    return medium


def _simulate(request: Request, deployment: Deployment, model: str) -> Simulation:
    if request.messages:
        request = request.map_media(_as_file)
    return simulate(Case(request, replace(deployment, model=model), tokenizer="outline"))


def _example_requests(simulation: Simulation) -> Iterator[Request]:
    server, limits = simulation.server, simulation.limits
    if server.model.takes_images and not server.model.uncounted:
        yield user_turn(_QUESTION, _PHOTO)
        yield user_turn(_QUESTION, Image(*costliest(server.family, "length", 160)))
        if limits.max_images < 16:
            yield user_turn(_QUESTION, *[_PHOTO] * (limits.max_images + 1))
    yield user_turn("Hello")
    if limits.max_model_len <= _LONGEST_EXAMPLE:
        yield user_turn("word " * 2 * limits.max_model_len)


def _find_example(finding: Finding, simulation: Simulation, given: Deployment) -> Simulation | None:
    """Search for a case with a finding that comes from a log, or needs another GPU or image."""
    requests, deployments = [simulation.request], [given]
    if passing := finding.passing:
        requests.append(passing.request)
        deployments.append(replace(given, vllm=passing.deployment.vllm, gpu=passing.deployment.gpu))
    if finding.code == "attention-config" and not given.transformers:
        deployments.append(replace(given, transformers="4.53.1"))
    if finding.code == "newline-merge":
        deployments.append(replace(given, content_format="string"))
    for request in (*requests, *_example_requests(simulation)):
        for deployment in deployments:
            with suppress(MmlabError):
                example = _simulate(request, deployment, simulation.server.model.name)
                if finding.code in example.codes:
                    return example
    return None


def _find_control(code: str, failing: Simulation, model: str) -> tuple[str, Simulation] | None:
    """Return a fix for the failing case and its simulation, if a script can run it."""
    fixed = with_fix(next(f for f in failing.findings if f.code == code), failing)
    if not fixed.passing or fixed.passing.deployment.other_flags.get("chat_template") is not None:
        return None
    request = fixed.passing.request
    if request == failing.request:  # which lacks the parts that mmlab does not follow
        request = failing.case.request or request
    return fixed.fix, _simulate(request, fixed.passing.deployment, model)


def _harness_shows(finding: Finding, failing: Simulation | None) -> bool:
    """Return whether the harness, which runs no model and has no GPU memory, shows the finding."""
    if failing is None or finding.code in MEMORY_CODES:
        return False
    return finding.code in WRONG_OUTPUT or finding.code == failing.cause


def _attempt(simulation: Simulation, public_model: str) -> Attempt:
    server = simulation.server
    request = (simulation.case.request or simulation.request).map_images(server.as_received)
    return Attempt(request, replace(server.deployment, model=public_model), simulation.limits.batch)


def reproduction_of(diagnosis: Diagnosis, model: str) -> Reproduction:
    """Return the reproduction of a published diagnosis, checked just as a maintainer gets it.

    `model` locates the model's files: it is the public name, or a folder that has none.
    """
    finding = _main_finding(diagnosis)
    given, request = diagnosis.deployment, diagnosis.request or user_turn("Hello")
    if not given.model:
        return Reproduction(finding, given)
    try:
        simulation = _simulate(request, given, model)
    except MmlabError:  # mmlab cannot follow this release or model
        attempt = Attempt(request, given)
        return Reproduction(finding, given, attempt, is_example=not diagnosis.request)

    failing = None
    if finding and finding.code != "unknown-error":
        is_shown = finding.code in simulation.codes
        failing = simulation if is_shown else _find_example(finding, simulation, given)
    cases = {"request": failing or simulation}
    control = _find_control(finding.code, failing, model) if finding and failing else None
    if finding and control:
        fix, cases["control"] = control
        finding = replace(finding, fix=fix)
    harness = None
    if simulation.server.model.config and (not finding or _harness_shows(finding, failing)):
        with suppress(MmlabError):  # it takes no audio, and no very long video
            harness = harness_data(finding, cases, given.model)
    attempts = {name: _attempt(case, given.model) for name, case in cases.items()}
    return Reproduction(
        finding=finding and replace(finding, passing=None),
        given=given,
        failing=attempts["request"],
        control=attempts.get("control"),
        is_example=not diagnosis.request or cases["request"] is not simulation,
        is_shown=failing is not None,
        takes_images=simulation.server.model.takes_images,
        harness=harness,
    )
