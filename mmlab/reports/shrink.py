"""Reduces a diagnosis to the smallest request that keeps its finding."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from mmlab.analysis.diagnose import Diagnosis, diagnose_case
from mmlab.core.case import Case
from mmlab.core.errors import MmlabError, NotCovered
from mmlab.core.finding import Finding
from mmlab.core.media import Image
from mmlab.core.messages import say
from mmlab.core.request import Message, Request
from mmlab.reports.neutral_text import FILLER, with_note
from mmlab.simulate.simulate import simulate, vary
from mmlab.simulate.simulation import Simulation

_MOST_TRIES = 600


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
    from_log = {
        name: getattr(logged, name) for name in ("severity", "how", "traceback", "log_line")
    }
    return replace(calculated, **from_log)


def shrink(diagnosis: Diagnosis) -> Diagnosis:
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
    code = next((f.code for f in diagnosis.findings if f.severity != "note"), None)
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
