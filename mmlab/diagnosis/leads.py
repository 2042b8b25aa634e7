"""Where no message says why a case failed, its author's words or its circumstances may."""

from collections.abc import Iterator

from mmlab.core.case import Case
from mmlab.core.finding import Finding, finding
from mmlab.diagnosis.circumstances import by_age, by_gpu, by_image, by_release_and_log
from mmlab.diagnosis.guesses import Guess
from mmlab.diagnosis.told import told_in
from mmlab.read.prose import complains
from mmlab.simulate.server import Server

_SAY_NOTHING = ("unknown-error", "engine-died", "cuda-error")


def _of_request(case: Case, server: Server | None) -> Iterator[Guess]:
    yield from told_in(case)
    if server is None or server.model.uncounted:  # else the calculation has judged the image
        yield from by_image(case)


def _of_crash(case: Case, server: Server | None) -> Iterator[Guess]:
    yield from by_release_and_log(case)
    yield from _of_request(case, server)
    yield from by_gpu(case)
    yield from by_age(case)


def with_lead(found: Finding, case: Case, server: Server | None, is_status: bool) -> Finding:
    """A server that answers, if only with a status, has its model and its kernels."""
    if found.code not in _SAY_NOTHING or found.severity != "error":
        return found
    lead = next((_of_request if is_status else _of_crash)(case, server), None)
    return lead.applied(found) if lead else found


def told_alone(case: Case, server: Server | None) -> Finding | None:
    """For a case without an error in its log. A symptom has suspects of its own."""
    if case.symptom:
        return None
    lead = next(_of_request(case, server) if complains(case.prose) else told_in(case), None)
    evidence = "No error message was given, so the author's words stand in for a log."
    blank = finding("unknown-error", "", evidence=evidence, how="log")
    return lead and lead.applied(blank)
