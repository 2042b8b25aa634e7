"""One list from what the log shows and what was calculated, the likeliest cause first."""

import re
from dataclasses import replace

from mmlab.core.finding import CAUSES, SEVERITIES, Finding
from mmlab.diagnosis.logged import Logged
from mmlab.diagnosis.symptoms import unexplained
from mmlab.simulate.memory.verdict import MEMORY_CODES

# vLLM's message for each of these is the same as for the faults beside it.
_EXPLAINED_BY = {
    "marker-missing": ("newline-merge", "content-dropped", "marker-extra", "image-truncated"),
    "newline-merge": ("marker-missing", "content-dropped", "image-truncated"),
    "content-dropped": ("marker-missing",),
    "placeholder-mismatch": ("marker-extra", "image-truncated"),
    "marker-extra": ("placeholder-mismatch",),
    "cuda-error": ("context-overflow", "marker-extra"),
    "weights-mismatch": ("model-unsupported",),
    "version-mismatch": ("model-unsupported",),
}
# A server that answers, if only with a status, is past these.
_START_UP_CODES = list(CAUSES)[: list(CAUSES).index("server-unreachable")]
_MEASURED_BY_LOG = ("kv-cache-too-small", "out-of-memory")


def _confirmed(ours: Finding, logged: Finding) -> Finding:
    """The calculation's finding, where the log shows that it happened."""
    # A stall in the log settles a hang that the calculation could only suspect.
    is_certain = logged.severity == "error" or logged.code == "encoder-hang"
    if not is_certain:
        return ours if not ours.hypothetical else logged
    if ours.hypothetical and logged.severity == "error":
        return logged  # ours has the figures of an image or a GPU that was made up
    is_vague = ours.severity != "error" and ours.code == logged.code
    log_says_more = is_vague or ours.code in _MEASURED_BY_LOG
    own_evidence = "" if ours.evidence in logged.evidence else ours.evidence
    return replace(
        ours,
        severity="error",
        hypothetical=False,
        message=logged.message if log_says_more and logged.severity == "error" else ours.message,
        fix=ours.fix if ours.passing or ours.code != logged.code else logged.fix,
        evidence=f"{own_evidence} The log: {logged.evidence}".strip(),
        how=ours.how if ours.how == "log" else f"{ours.how} and log",
        error=ours.error or logged.error,
        traceback=logged.traceback,
    )


def _same_fault(logged: Finding, others: list[Finding]) -> Finding | None:
    """A certain fault that explains the logged one, or else a suspected one that may."""
    codes = (logged.code, *_EXPLAINED_BY.get(logged.code, ()))
    same = [each for code in codes for each in others if each.code == code]
    same = [each for each in same if each.code == logged.code or not each.hypothetical]
    if not same or logged.code == "not-checked":
        return None
    return min(same, key=lambda each: each.severity != "error")


def _raises(found: Finding) -> bool:
    return found.outcome in ("error", "rejected")


def _fitting(findings: list[Finding], symptom: str | None) -> list[Finding]:
    def rank(found: Finding) -> tuple[bool, int, int]:
        usual = CAUSES[found.code].shows_as.index(symptom)
        return found.hypothetical, SEVERITIES.index(found.severity), usual

    fitting = (e for e in findings if symptom in CAUSES[e.code].shows_as and not _raises(e))
    return sorted(fitting, key=rank)


def _as_suspect(found: Finding) -> Finding:
    """What might happen elsewhere is a live suspect once the user sees it happen."""
    return replace(found, severity="warning", hypothetical=False) if found.hypothetical else found


def _behind_status(status: Finding, findings: list[Finding]) -> Finding | None:
    """A bare HTTP status makes a live suspect of a fault that might have raised."""
    is_refusal = not re.search(r"\b5\d\d\b|Internal Server", status.evidence)
    raising = [each for each in findings if _raises(each) and each.code not in MEMORY_CODES]
    if any(each.severity == "error" for each in raising):
        return None
    of_request = [each for each in raising if each.code not in _START_UP_CODES]
    return min(of_request, key=lambda e: is_refusal and e.outcome != "rejected", default=None)


def _as_likeliest(suspect: Finding, status: Finding) -> Finding:
    return replace(
        suspect,
        severity=status.severity,
        hypothetical=False,
        message=f"{status.message} This is only the likeliest cause: {suspect.message}",
        evidence=f"{suspect.evidence} The log: {status.evidence}".strip(),
    )


def _rank(found: Finding) -> tuple[bool, int, bool, int]:
    """A calculated shortage of memory comes after its equals, so that it hides none of them."""
    is_memory = found.code in MEMORY_CODES
    is_unsure = found.hypothetical or (is_memory and found.severity != "error")
    return is_unsure, SEVERITIES.index(found.severity), is_memory, list(CAUSES).index(found.code)


def ranked(calculated: list[Finding], logged: Logged) -> tuple[Finding, ...]:
    """What happened, what fits the symptom, what would happen, and last what might."""
    rest, happened, effects = list(calculated), [], []
    warnings_first = sorted(logged.causes, key=lambda each: each.severity == "error")
    for found in (*warnings_first, *logged.effects):
        if ours := _same_fault(found, rest):
            rest.remove(ours)
        merged = _confirmed(ours, found) if ours else found
        if found in logged.effects and not ours:
            effects.append(found)
        elif merged.severity == "error":
            happened.append(merged)
        else:
            rest.append(merged)
    rest.sort(key=_rank)
    if logged.status in effects and (suspect := _behind_status(logged.status, rest)):
        rest.remove(suspect)
        effects = [_as_likeliest(suspect, logged.status)]
    # A fault that must raise is the likeliest reading of a message that mmlab does not know.
    raising = [e for e in rest if logged.unknown and e.severity == "error" and _raises(e)]
    raising = [each for each in raising if each.code not in MEMORY_CODES]  # whose words are known
    unknown = [e for e in logged.unknown if e.code not in [r.code for r in (*happened, *raising)]]
    happened += raising + [each for each in unknown if each.severity == "error"]
    fitting = _fitting(rest, logged.symptom)
    rest = [each for each in rest if each not in (*fitting, *raising)]
    errors = [each for each in rest if each.severity == "error"]
    others = [each for each in (*unknown, *rest) if each.severity != "error"]
    if logged.symptom and not (happened or fitting or effects):
        others.insert(0, unexplained(logged.symptom))
    return (*happened, *map(_as_suspect, fitting), *errors, *effects, *others)
