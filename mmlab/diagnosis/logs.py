"""A log's failures as findings: the known errors, the unknown ones, and where they happened."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from mmlab.core import limits
from mmlab.core.case import Case, Log
from mmlab.core.facts import read_facts
from mmlab.core.finding import Finding, Severity, not_checked
from mmlab.core.finding import finding as new_finding
from mmlab.core.known_errors import Match, recognise
from mmlab.core.log import Failure, Frame, Raised, Stall
from mmlab.core.messages import Text, counted, fixed, say
from mmlab.diagnosis.narrowing import Context, narrow
from mmlab.simulate.server import Server

FULL_KV_CACHE = 0.95  # the share in use from which the cache is taken to hold requests up
_MOST_FAILURES = 300  # distinct ones that are looked up: the first half and the last
_LONGEST_QUOTE = 400
_LIBRARY = re.compile(r".*(?:(?:site|dist)-packages/|/lib/python[\d.]+/|/(?=vllm/\w))(.+)")
_VLLM_SIGN = re.compile(r"(?i)vllm|openai|/v1/|EngineCore")
_LONGEST_STEP = 120  # seconds without throughput that a long prefill could explain
_DEFAULT_MODELS = ("facebook/opt-125m", "Qwen/Qwen3-0.6B")
_ENGINE_RUNS = ("LLM engine (", "Application startup complete", "generation throughput")
_LAST_TO_FAIL = ("engine-died", "server-unreachable")  # any other failure leads to these


# How much a failure tells. One that tells little is left out beside one that tells more.
_Group = Literal[
    "known",  # the catalogue names its cause
    "unknown",  # an exception or a crash that the catalogue lacks
    "remark",  # a known message in a loose line, after which the program went on
    "consequence",  # it only follows from another failure
    "reply",  # a server's error reply that the catalogue lacks
    "faint",  # a bare HTTP status, or a line at level ERROR
]
_GROUP_IF_UNKNOWN: dict[str, _Group] = {"status": "faint", "line": "faint", "reply": "reply"}


class Logged(NamedTuple):
    findings: list[Finding]  # in the log's order
    consequences: list[Finding]  # of a cause that the log does not hold
    symptom: str | None  # what the user or the log reports, apart from errors


def _from_log(
    code: str, message: Text, line: str, severity: Severity = "error", **details: object
) -> Finding:
    line = line[:_LONGEST_QUOTE]
    evidence = Text("{line}", line=line)
    return new_finding(
        code, message, severity, evidence=evidence, log_line=line, how="log", **details
    )


def _public_frame(frame: Frame) -> Frame:
    """Return a library's frame from its package on, and only the file name of any other."""
    path = frame.path.replace("\\", "/")
    if library := _LIBRARY.fullmatch(path):
        return replace(frame, path=library[1])
    return replace(frame, path=path.rpartition("/")[2], code="")


def _text(raised: Raised) -> str:
    """Return the exception as a line. A bare assert says nothing but its own source."""
    is_bare = raised.frames and not raised.message
    return f"{raised} {raised.frames[-1].code}" if is_bare else str(raised)


def _places(frames: Iterable[Frame]) -> str:
    return " ".join(f"{frame.path} {frame.function}" for frame in frames)


def _unknown_status(failure: Failure, line: str) -> Finding:
    if failure.status == 401:
        return _from_log("api-key-refused", say("log.unauthorized"), line)
    severity: Severity = "error" if failure.is_fault else "warning"
    message = say("log.only-status", status=failure.status) if failure.status else say("log.failed")
    fix = say("log.not-found-next-step") if failure.status == 404 else say("log.status-next-step")
    return _from_log("unknown-error", message, line, severity, fix=fix)


def _unknown_error(failure: Failure) -> Finding:
    """Say where an unknown error happened and what would tell more. It is given no cause."""
    root = failure.chain[0]
    line = _text(root)
    severity: Severity = "error" if failure.is_fault else "warning"
    if failure.kind == "argument":
        return _from_log("flag-refused", say("log.arguments-refused"), line)
    if failure.kind == "killed":
        return _from_log("engine-died", say("log.killed"), line, fix=say("log.killed-next-step"))
    if failure.kind == "status":
        return _unknown_status(failure, line)

    what = root.type.rpartition(".")[2] or say("log.an-error")
    message, fix = say("log.unknown", what=what), say("log.unknown-next-step")
    places = _places(map(_public_frame, root.frames))
    stages = read_facts("stages.toml")["stage"]
    if failure.is_foreign:
        message, fix = say("log.foreign", what=what), say("log.foreign-next-step")
    elif root.frames and not root.type:
        message, fix = say("log.cut-off"), say("log.cut-off-next-step")
    elif stage := next((stage for stage in stages if re.search(stage["frames"], places)), None):
        message = say("log.unknown-in-stage", what=what, where=fixed(stage["where"]))
        if stage.get("verifiable"):
            fix = say("log.verify-next-step")
    return _from_log("unknown-error", message, line, severity, fix=fix)


def _known_error(context: Context, line: str) -> Finding:
    line = line[:_LONGEST_QUOTE]
    finding = context.match.finding(how="log", evidence=Text("{line}", line=line), log_line=line)
    return narrow(finding, context)


def _read_failure(
    failure: Failure, case: Case, server: Server | None, is_about_vllm: bool
) -> tuple[_Group, Finding]:
    """Return the failure's group and its finding.

    The first exception of the chain that names a cause counts. A wrapper such as "the engine died"
    does not hide an unknown error under it.
    """
    places = _places(frame for raised in reversed(failure.chain) for frame in raised.frames)
    is_matchable = failure.kind != "status" and not failure.is_foreign
    allows_generic = is_about_vllm and not failure.is_from_other_library
    matches = [
        next(recognise(_text(raised), places, allows_generic), None) if is_matchable else None
        for raised in failure.chain
    ]
    group = _GROUP_IF_UNKNOWN.get(failure.kind, "unknown")
    finding = _unknown_error(failure)
    if finding.code in ("api-key-refused", "flag-refused"):
        group = "known"
    for raised, match in zip(failure.chain, matches, strict=True):
        if match is None:
            continue
        known = _known_error(Context(match, places, case, server), _text(raised))
        if not match.entry.follows or known.code != match.entry.code:
            group, finding = "known", known
            break
        if raised is failure.chain[0]:
            group, finding = "consequence", known
    if failure.kind == "exception" and not failure.is_fault:
        finding = replace(finding, severity="warning")
    if failure.is_earlier:
        finding = replace(finding, message=say("log.earlier", finding=finding.message))
    traceback = tuple(
        Raised(
            raised.type, match.rebuilt if match else "", tuple(map(_public_frame, raised.frames))
        )
        for raised, match in zip(failure.chain, matches, strict=True)
    )
    return group, replace(finding, traceback=traceback)


def _loose_matches(log: Log, is_about_vllm: bool) -> Iterator[tuple[_Group, Match]]:
    """Yield the known errors in lines that belong to no failure, each with its group."""
    for match in recognise(log.remarks, "", is_about_vllm):
        if match.entry.follows:
            yield "consequence", match
        else:
            yield "known" if match.entry.warns else "remark", match
    for match in recognise(log.warnings, "", is_about_vllm):
        if match.entry.warns:
            yield "known", match


def _first_of_each_code(findings: Iterable[Finding]) -> list[Finding]:
    """Return one finding for each code, errors first, without the harmless ones."""
    first: dict[str, Finding] = {}
    for finding in sorted(findings, key=lambda finding: finding.severity != "error"):
        if finding.code != "none":  # the catalogue's code for a harmless message
            first.setdefault(finding.code, finding)
    return list(first.values())


def _has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def _most_telling(groups: dict[_Group, list[Finding]]) -> tuple[list[Finding], list[Finding]]:
    """Return the failures worth stating, and the consequence to state if none explains it."""
    consequences = sorted(groups["consequence"], key=lambda finding: finding.code in _LAST_TO_FAIL)
    # The program went on after a loose line, but not after an exception.
    stated = groups["known"] + groups["unknown"] + groups["remark"]
    if _has_error(groups["known"] + groups["remark"]):
        return _first_of_each_code(stated), []
    if not _has_error(consequences):
        stated += groups["reply"]
    if _has_error(stated):
        consequences = [finding for finding in consequences if finding.code not in _LAST_TO_FAIL]
    elif not consequences:
        consequences = _first_of_each_code(groups["faint"])
    return _first_of_each_code(stated), _first_of_each_code(consequences[:1])


def _endless_wait(log: Log) -> Finding | None:
    """Return the finding for a log that ends while vLLM is waiting for something."""
    last = log.lines[-1] if log.lines else ""
    if "No available shared memory broadcast block" in last:
        fix = say("log.worker-next-step")
        return _from_log("worker-failed", say("log.waits-for-worker"), last, "warning", fix=fix)
    if "vLLM is using nccl==" in last:
        fix = say("log.nccl-next-step")
        return _from_log("unknown-error", say("log.ends-at-nccl"), last, "warning", fix=fix)
    return None


def _stalled_requests(stall: Stall | None) -> Finding | None:
    """Return the finding for a log whose last statistics show requests but no progress."""
    if stall is None:
        return None
    requests = counted(stall.running + stall.waiting, "request")
    is_long = stall.seconds >= _LONGEST_STEP
    if is_long:
        duration = counted(stall.seconds // 60, "minute")
        code, message = "engine-stalled", say("log.stalled", requests=requests, duration=duration)
    else:
        code, message = "unknown-error", say("log.idle", requests=requests)
    if stall.kv_cache_usage >= FULL_KV_CACHE:
        message = say("log.kv-cache-full", finding=message, usage=stall.kv_cache_usage)
        code = "kv-cache-full"
    fix = {"fix": say("verdict.hang-next-step")} if code == "unknown-error" else {}
    return _from_log(code, message, stall.line, "error" if is_long else "warning", **fix)


def _silent_faults(case: Case) -> Iterator[Finding]:
    """Yield what the log shows without an error: no GPU, or another model than was meant."""
    lines = case.log.lines
    # A Ray driver without a GPU logs this line too, but its engine then runs elsewhere.
    no_platform = next((line for line in lines if "No platform detected" in line), None)
    if no_platform and not any(sign in line for line in lines for sign in _ENGINE_RUNS):
        fix = say("log.no-platform-fix")
        yield _from_log("gpu-unavailable", say("log.no-platform"), no_platform, fix=fix)
    if not case.request or not case.request.media:
        return
    # Old releases print the default beside the model that was named, so only the engine counts.
    engine = "\n".join(line for line in lines if "LLM engine (" in line)
    for model in _DEFAULT_MODELS:
        if f"config: model='{model}'" in engine:
            message, fix = say("log.default-model", model=fixed(model)), say("log.name-the-model")
            yield new_finding("model-not-served", message, fix=fix, how="log")


def _unread(log: Log) -> Iterator[Finding]:
    if not log.is_understood:
        yield not_checked(say("log.not-a-log"), fix=say("log.give-a-log"))
    if log.is_shortened:
        what = say("log.middle", mebibytes=limits.LOG_CHARS >> 20)
        yield not_checked(what, fix=say("log.give-last-start"))
    if len(log.failures) > _MOST_FAILURES:
        what = say("log.middle-failures", count=len(log.failures) - _MOST_FAILURES)
        yield not_checked(what, fix=say("log.give-last-start"))


def _is_about_vllm(case: Case) -> bool:
    if case.request or case.deployment.model or case.deployment.vllm:
        return True
    return any(_VLLM_SIGN.search(text) for text in (case.prose, *case.log.lines))


def read_log_findings(case: Case, server: Server | None) -> Logged:
    """Return what the case's log shows. A failure that a later success outweighs is left out."""
    log, half = case.log, _MOST_FAILURES // 2
    if not log.is_given:
        return Logged([], [], case.symptom)
    is_about_vllm = _is_about_vllm(case)
    groups: dict[_Group, list[Finding]] = defaultdict(list)
    for failure in log.failures[:half] + log.failures[half:][-half:]:
        if not failure.is_overcome:
            group, finding = _read_failure(failure, case, server, is_about_vllm)
            groups[group].append(finding)
    for group, match in _loose_matches(log, is_about_vllm):
        groups[group].append(_known_error(Context(match, "", case, server), match.quote))

    findings, consequences = _most_telling(groups)
    idle = _stalled_requests(log.stall)
    timed_out = any(finding.code == "request-timeout" for finding in consequences)
    findings += [*_silent_faults(case), *filter(None, [_endless_wait(log), idle]), *_unread(log)]
    return Logged(findings, consequences, case.symptom or ("hangs" if timed_out or idle else None))
