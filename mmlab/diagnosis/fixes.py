"""The search for a fix. A change is offered as checked only if the calculation shows it to work."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from mmlab.core.errors import MmlabError
from mmlab.core.finding import NOT_CHECKED, Change, Finding, Passing
from mmlab.core.messages import Text, join, say
from mmlab.diagnosis import limit_fixes, request_fixes
from mmlab.diagnosis.limit_fixes import LIMIT_CODES, SIZE_CODES, serve_with
from mmlab.diagnosis.memory_fixes import memory_fixes, outgrows_memory
from mmlab.simulate.known_bugs import KNOWN_BUG
from mmlab.simulate.memory.verdict import MEMORY_CODES
from mmlab.simulate.server import releases_for
from mmlab.simulate.simulate import vary
from mmlab.simulate.simulation import Simulation

_LONGEST_CHAIN = 4
DTYPE_CODES = frozenset({"dtype-refused", "float16-overflow"})


def _apply(change: Change, simulation: Simulation) -> Simulation:
    return vary(simulation, change.request, **change.flags)


def _dtype_changes(simulation: Simulation) -> Iterator[Change]:
    yield serve_with(simulation, dtype="bfloat16")
    if not simulation.server.family.float16_overflows:
        yield serve_with(simulation, dtype="float16")
    yield serve_with(simulation, dtype="float32")


def _transformers_changes(simulation: Simulation) -> Iterator[Change]:
    yield Change(say("fix.install-transformers", version="4.53.2"), {"transformers": "4.53.2"})


def _memory_changes(simulation: Simulation) -> Iterator[Change]:
    if simulation.codes & DTYPE_CODES:  # the dtype decides the size of the weights
        for dtype in _dtype_changes(simulation):
            changed = _apply(dtype, simulation)
            if changed.codes & DTYPE_CODES:
                continue
            for _, change in memory_fixes(changed):
                text = say("fix.and-also", first=dtype.text, second=change.text)
                yield Change(text, dtype.flags | change.flags)
    yield from (change for _, change in memory_fixes(simulation))


def _upgrades(simulation: Simulation) -> Iterator[Change]:
    """Yield an upgrade to the next release, and then to the newest."""
    server = simulation.server
    later = [
        release.name
        for release in releases_for(server.model)
        if release.version > server.release.version
    ]
    for name in dict.fromkeys(later[:1] + later[-1:]):
        yield Change(say("fix.upgrade", release=name), {"vllm": name, "transformers": None})


_CHANGES: dict[str, Callable[[Simulation], Iterable[Change]]] = {
    **dict.fromkeys(LIMIT_CODES, limit_fixes.limit_changes),
    **dict.fromkeys(MEMORY_CODES, _memory_changes),
    **dict.fromkeys(DTYPE_CODES, _dtype_changes),
    "attention-config": _transformers_changes,
    "template-refused": request_fixes.turn_changes,
    "template-missing": request_fixes.template_changes,
    "content-dropped": request_fixes.delivery_changes,
    "marker-missing": request_fixes.boundary_changes,
    "marker-extra": request_fixes.boundary_changes,
    "newline-merge": request_fixes.boundary_changes,
    "token-drift": request_fixes.boundary_changes,
    "bos-missing": request_fixes.bos_changes,
    "bos-doubled": request_fixes.bos_changes,
    "image-truncated": request_fixes.truncation_changes,
}


def _candidates(finding: Finding, simulation: Simulation) -> Iterator[Change]:
    """Yield the changes that the check proposed, and then the usual ones for its code."""
    yield from finding.changes
    if finding.code in _CHANGES and finding.code in simulation.codes:
        yield from _CHANGES[finding.code](simulation)


def _is_gone(finding: Finding, simulation: Simulation) -> bool:
    if finding.changes:  # another flag or field may have a finding of the same code
        return all(other.message != finding.message for other in simulation.findings)
    return finding.code not in simulation.codes


def _search(
    finding: Finding, simulation: Simulation, candidates: Iterable[Change], depth: int = 0
) -> tuple[list[str], Simulation] | None:
    """Return changes after which this finding and every error are gone, and the result."""
    partial = []
    for change in candidates:
        with contextlib.suppress(MmlabError):
            changed = _apply(change, simulation)
            if not _is_gone(finding, changed):
                continue
            errors = changed.errors + outgrows_memory(simulation, changed)
            if not errors:
                return [change.text], changed
            if depth < _LONGEST_CHAIN:
                partial.append((change, changed, errors[0]))
    # A change that brings a new error is the last resort.
    partial.sort(key=lambda attempt: attempt[2].code not in simulation.codes)
    for change, changed, error in partial:
        rest = _search(error, changed, _candidates(error, changed), depth + 1)
        if rest and _is_gone(finding, rest[1]):
            return [change.text, *rest[0]], rest[1]
    return None


def _other_memory_fixes(simulation: Simulation) -> Iterator[Text]:
    for cost, change in list(memory_fixes(simulation))[1:]:
        yield say("fix.or-with", cost=cost, step=change.text)


def with_fix(finding: Finding, simulation: Simulation) -> Finding:
    """Return the finding with a fix that passes, or else with the advice that it has."""
    # The calculation cannot judge a fix for what it did not see.
    is_calculated = finding.code in simulation.codes and finding.how != "real vLLM"
    if finding.code == NOT_CHECKED or not (is_calculated or finding.changes):
        return finding
    if finding.how == KNOWN_BUG and finding.severity == "note":  # not worth a search
        return finding
    solution = _search(finding, simulation, _candidates(finding, simulation))
    if not solution and is_calculated:
        solution = _search(finding, simulation, _upgrades(simulation))
    sentences = [finding.fix]
    if solution:
        (first, *later), passing = solution
        sentences = [say("fix.first", step=first), *(say("fix.also", step=step) for step in later)]
        if finding.code in MEMORY_CODES:
            sentences += _other_memory_fixes(simulation)
        finding = replace(finding, passing=Passing(passing.request, passing.server.deployment))
    if finding.code in SIZE_CODES and (cheaper := limit_fixes.cheaper_images(simulation)):
        sentences.append(cheaper)
    return replace(finding, fix=join(sentences))


def own_fix(finding: Finding, simulation: Simulation) -> str:
    """Return the first change that ends this finding alone, or else its advice."""
    for change in _candidates(finding, simulation):
        with contextlib.suppress(MmlabError):
            if _is_gone(finding, _apply(change, simulation)):
                return say("fix.first", step=change.text)
    return finding.fix


def workaround(simulation: Simulation) -> str | None:
    """Return the first change that makes a trace's ids right, or else one that ends its error."""
    trace = simulation.trace
    if trace is None or trace.cause not in _CHANGES or trace.cause in LIMIT_CODES:
        return None
    second_best = None
    for change in _CHANGES[trace.cause](simulation):
        changed = _apply(change, simulation).trace
        if changed and changed.verdict == "same":
            return say("fix.first", step=change.text)
        if changed and changed.verdict == "differs" and trace.verdict == "error":
            second_best = second_best or say("fix.first", step=change.text)
    return second_best
