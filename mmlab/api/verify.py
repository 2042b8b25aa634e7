"""Answers from real vLLM releases."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from mmlab.analysis.bisect import Bisection, bisect_releases
from mmlab.analysis.budget import Fit
from mmlab.analysis.diagnose import Diagnosis
from mmlab.analysis.matrix import Matrix, recorded_matrix
from mmlab.analysis.verify import Verification, verify_cases
from mmlab.analysis.worst_case import WorstCase
from mmlab.core.case import Case
from mmlab.core.errors import MmlabError
from mmlab.core.progress import Report, reporting
from mmlab.core.releases import NEWEST
from mmlab.core.request import user_turn
from mmlab.core.trace import Trace
from mmlab.read.case import read_case


def _case(source: Any, settings: dict[str, Any]) -> Case:
    """Return the case to run, from a request or from an earlier result."""
    if isinstance(source, WorstCase):
        if source.fit is None:
            raise MmlabError("The search found no failing image, so there is nothing to verify.")
        source = source.fit
    if isinstance(source, (Diagnosis, Trace, Fit, Verification)):
        settings = {"serve": source.deployment, **settings}
        case = read_case(source.request or user_turn("Hello"), **settings)
        case = replace(case, deployment=case.deployment.with_defaults_from(source.deployment))
    else:
        case = read_case(source, **settings)
    if case.request is None or not case.deployment.model:
        raise MmlabError("A real run needs a request and its model. Give both, or a serve command.")
    case.request.require_followed()
    return case


def verify_many(
    requests: Iterable[Any],
    *,
    fix: str = "released",
    progress: Report | bool = True,
    **settings: Any,
) -> list[Verification]:
    """Run `verify` on many requests or results, starting each server only once.

    >>> chats = [[{"role": "user", "content": parts}] for parts in (["Look", (64, 64)], ["Hi"])]
    >>> [run.outcome for run in mmlab.verify_many(chats, model="gemma3", content_format="string")]
    ['error', 'ok']
    """
    cases = [replace(_case(request, settings), fix=fix) for request in requests]
    with reporting(progress) as report:
        return verify_cases(cases, report)


def verify(
    request: Any, *, fix: str = "released", progress: Report | bool = True, **settings: Any
) -> Verification:
    """Run a request through the official vLLM release, on the CPU and without weights.

    Pass anything that `diagnose` takes, or a result of `diagnose`, `tokens` or `budget`. With
    `fix="complete"`, mmlab's Gemma 3 newline patch is applied first. vLLM's process stays alive for
    15 minutes, so later calls are fast.

    >>> mmlab.verify([{"role": "user", "content": ["Look", (64, 64)]}], model="gemma3").summary
    'Real vLLM 0.36.0 schedules the request, as calculated.'
    """
    return verify_many([request], fix=fix, progress=progress, **settings)[0]


def bisect(
    request: Any,
    *,
    first: str | None = None,
    last: str | None = None,
    fix: str = "released",
    progress: Report | bool = True,
    **settings: Any,
) -> Bisection:
    """Find the vLLM releases between `first` and `last` in which a request's outcome changes.

    The releases are really run, as in `verify`. With `fix="complete"`, each is patched first. The
    patch is written for the newest release, so `first` then defaults to that one.

    >>> request = [{"role": "user", "content": ["Look", (64, 64)]}]
    >>> mmlab.bisect(request, model="gemma3", first="0.36.0").edges
    ()
    """
    with reporting(progress) as report:
        case = replace(_case(request, settings), fix=fix)
        if fix == "complete":
            first = first or NEWEST.name
        return bisect_releases(case, first, last, report)


def matrix() -> Matrix:
    """Compare mmlab's calculation with recorded runs of test requests on real vLLM releases.

    >>> all(cell.agrees for cell in mmlab.matrix().cells)
    True
    """
    return recorded_matrix()
