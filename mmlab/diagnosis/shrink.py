"""The smallest request that keeps a finding."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from mmlab.analysis.diagnose import Diagnosis, diagnose_case
from mmlab.core.case import Case
from mmlab.core.errors import MmlabError, NotCovered
from mmlab.core.finding import Finding
from mmlab.core.media import Image
from mmlab.core.request import Message, Request
from mmlab.diagnosis.checks import faults_of
from mmlab.diagnosis.neutral_text import FILLER
from mmlab.simulate.simulate import simulate, vary
from mmlab.simulate.simulation import Simulation

_MOST_TRIES = 600


def _halves(count: int) -> Iterator[slice]:
    """Stretches to cut, the longest first."""
    size = count
    while size:
        yield from (slice(start, start + size) for start in range(0, count, size))
        size //= 2


def _smaller(request: Request) -> Iterator[Request]:
    messages = request.messages
    for size in (max(2, len(messages) // 4 * 2), 2, 1):  # turns go in pairs
        for at in range(len(messages) if len(messages) > size else 0):
            yield replace(request, messages=messages[:at] + messages[at + size :])
    for at, message in enumerate(messages):
        for cut in _halves(len(message.parts)):
            if parts := message.parts[: cut.start] + message.parts[cut.stop :]:
                yield replace(
                    request,
                    messages=(*messages[:at], Message(message.role, parts), *messages[at + 1 :]),
                )
    for name in request.options:
        yield request.without_options(name)
    yield replace(request, messages=tuple(Message(each.role, each.parts) for each in messages))
    yield request.map_parts(lambda part: replace(part, text=_first_half(part.text)))
    if request.prompt:
        lines = request.prompt.splitlines(keepends=True)
        for cut in _halves(len(lines)):
            yield replace(request, prompt="".join(lines[: cut.start] + lines[cut.stop :]) or FILLER)
        yield replace(request, prompt=_first_half(request.prompt))
    for share in (0.1, 0.5, 0.9):
        yield request.map_images(partial(_scaled, share=share))


def _first_half(text: str) -> str:
    """Return the first half of the words, with the white space at the end."""
    words = text.rstrip().split(" ")
    return " ".join(words[: (len(words) + 1) // 2]) + text[len(text.rstrip()) :]


def _scaled(image: Image, share: float) -> Image:
    width, height = (max(min(side, 64), round(side * share)) for side in image.size)
    return Image(width, height)


def _smallest(seen: Simulation, code: str | None) -> Request:
    before = faults_of(seen)

    def keeps(request: Request) -> bool:
        """The same fault, and no error that was not there."""
        try:
            faults = faults_of(vary(seen, request))
        except MmlabError:
            return False
        still = code is None or (code in faults and faults[code].severity == before[code].severity)
        return still and all(each in before or f.severity != "error" for each, f in faults.items())

    request = seen.request
    tries = 0
    while tries < _MOST_TRIES:
        for candidate in _smaller(request):
            tries += 1
            if tries < _MOST_TRIES and candidate != request and keeps(candidate):
                request = candidate
                break
        else:
            break
    return request


def _shrunk_request(found: Diagnosis, request: Request) -> Request:
    try:
        seen = simulate(Case(request, found.deployment))
    except NotCovered:
        return request
    code = next((each.code for each in found.findings if each.severity != "note"), None)
    if seen.server.model.uncounted or (code and code not in faults_of(seen)):
        # Nothing tells which part of the request brings the finding about, so all parts stay.
        return request
    return _smallest(seen, code)


def _with_log(old: Finding, new: Finding | None) -> Finding:
    if new is None or old.how == "log":
        return replace(old, passing=None)  # that request was not shrunk
    _, label, quote = old.evidence.partition("The log: ")
    evidence = f"{new.evidence} {label}{quote}".strip()
    return replace(
        new, severity=old.severity, how=old.how, evidence=evidence, traceback=old.traceback
    )


def shrink(found: Diagnosis) -> Diagnosis:
    """What a log showed stays, and stays first."""
    if found.request is None:
        return found
    again = diagnose_case(Case(_shrunk_request(found, found.request), found.deployment))
    fresh = {each.code: each for each in again.findings}
    logged = {f.code: _with_log(f, fresh.get(f.code)) for f in found.findings if "log" in f.how}
    notes = dict.fromkeys(
        (*found.basis.assumptions, *again.basis.assumptions, "The request was then shrunk.")
    )
    return replace(
        again,
        findings=(*logged.values(), *(f for f in again.findings if f.code not in logged)),
        sharpen=found.sharpen,
        symptom=found.symptom,
        environment=found.environment,
        basis=replace(again.basis, assumptions=tuple(notes)),
    )
