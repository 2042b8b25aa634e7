"""A limit whose value a paste does not hold: for which values each finding holds."""

from bisect import bisect_left
from dataclasses import replace

from mmlab.analysis.diagnose import Diagnosis
from mmlab.core.case import Case
from mmlab.core.errors import NotCovered
from mmlab.core.finding import Finding
from mmlab.core.flags import long_flag
from mmlab.diagnosis.checks import faults_of
from mmlab.simulate.simulate import simulate, vary
from mmlab.simulate.simulation import Simulation

# The fault that too small a value brings, and the values that people give.
_TOO_SMALL = {
    "max_num_batched_tokens": ("encoder-hang", "encoder-rejected", "item-over-batch"),
    "encoder_cache_size": ("encoder-hang", "encoder-rejected"),
    "max_model_len": ("context-overflow",),
}
_USUAL = range(1024, 131_073)


def _fault(seen: Simulation, name: str, value: int) -> Finding | None:
    faults = faults_of(vary(seen, None, **{name: value}))
    return next((faults[code] for code in _TOO_SMALL[name] if code in faults), None)


def with_unknown_count(found: Diagnosis, case: Case, name: str) -> Diagnosis:
    if name not in _TOO_SMALL or case.request is None:
        return found
    try:
        seen = simulate(case)
    except NotCovered:
        return found
    smallest = _fault(seen, name, _USUAL[0])
    enough = bisect_left(_USUAL, True, key=lambda value: _fault(seen, name, value) is None)
    if smallest is None or enough == len(_USUAL):  # the value makes no difference
        return found
    flag, what = long_flag(name), case.reading.unknown_flags[name]
    holds = f"That holds if {what}, the value of {flag}, is under {_USUAL[enough]}."
    theirs = next((each for each in found.findings if each.code == smallest.code), None)
    if theirs and "log" in theirs.how:  # it happened
        return found
    fix = f"Make sure that {flag} is at least {_USUAL[enough]}."
    message = f"{(theirs or smallest).message} {holds}"
    ours = replace(smallest, severity="warning", message=message, fix=fix)
    errors = [each for each in found.errors if each is not theirs]
    rest = [each for each in found.findings if each.severity != "error" and each is not theirs]
    return replace(found, findings=(*errors, ours, *rest))
