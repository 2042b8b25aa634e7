"""A log's failures as findings: what happened, known to the catalogue or not."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from mmlab.core import limits
from mmlab.core.case import Case, Log
from mmlab.core.finding import Finding, Severity, finding, not_checked
from mmlab.core.known_errors import Match, recognise
from mmlab.core.log import Failure, Frame, Raised
from mmlab.core.secrets import redact
from mmlab.diagnosis.clues import Clues
from mmlab.diagnosis.guesses import with_guess
from mmlab.diagnosis.leads import told_alone, with_lead
from mmlab.diagnosis.readings import read_match
from mmlab.diagnosis.silences import silent_faults
from mmlab.diagnosis.symptoms import suspects
from mmlab.read.log_failures import CLIENT_STATUS
from mmlab.read.prose import complains
from mmlab.simulate.server import Server

_MOST_FAILURES = 300  # distinct ones that are looked up: the first half, and the last
_FEW_LINES = 12  # of a log that was cut down to what matters
_CUT_OFF = "The traceback is cut off before its exception."
_LIBRARY = re.compile(r".*(?:(?:site|dist)-packages/|/lib/python[\d.]+/|/(?=vllm/\w))(.+)")
_BARE_REPLY = r"""(?:Error code: [45]00|Internal Server Error)\W*$|message['"]: ?['"]{2},"""
# These say least of all: every other failure leads to them.
_LAST_WORDS = ("engine-died", "server-unreachable")
_WRAPPERS = ("Worker failed with error", "Error in model execution")  # they quote the cause


class Logged(NamedTuple):
    causes: list[Finding]  # in the log's order
    unknown: list[Finding]  # errors that the catalogue does not know
    effects: list[Finding]  # what only follows from a cause that the log does not hold
    symptom: str | None  # what the user or the log tells of where nothing is raised
    status: Finding | None = None  # a failed request of which the log holds nothing else


def _public_frame(frame: Frame) -> Frame:
    """A library's frame from its package on, and of the user's own only the file's name."""
    path = frame.path.replace("\\", "/")
    if library := _LIBRARY.fullmatch(path):
        return replace(frame, path=library[1], code=redact(frame.code))
    return replace(frame, path=path.rpartition("/")[2], code="")


def _text(raised: Raised) -> str:
    """A bare assert says nothing but its own line."""
    is_bare = raised.frames and not raised.message
    return f"{raised} {raised.frames[-1].code}" if is_bare else str(raised)


def _places(raised: Iterable[Raised]) -> str:
    return " ".join(f"{frame.path} {frame.function}" for each in raised for frame in each.frames)


def _library_places(raised: Iterable[Raised]) -> str:
    """Without the user's folders, whose names may be anything."""

    def place(frame: Frame) -> str:
        remote = "transformers_modules/" if "transformers_modules" in frame.path else ""
        return f"{remote}{_public_frame(frame).path} {frame.function}"

    return " ".join(place(frame) for each in raised for frame in each.frames)


def _is_only_status(failure: Failure) -> bool:
    """A client's exception or a reply may say no more than an access log does."""
    root = failure.chain[0]
    said = _text(root)[:400]
    if failure.kind == "reply" or root.type.endswith("InternalServerError"):
        return bool(re.search(_BARE_REPLY, said))
    is_clients = bool(root.frames) and root.frames[-1].function.endswith("raise_for_status")
    return (is_clients and not root.type) or bool(re.search(CLIENT_STATUS, said))


def _weighed(failure: Failure, is_picked_out: bool) -> Failure:
    """vLLM may carry on after an error's line. It did not if someone picks that line out."""
    if _is_only_status(failure):
        failure = replace(failure, kind="status")
    if failure.kind in ("line", "status") and is_picked_out:
        return replace(failure, is_fault=True)
    return failure


def _unknown(failure: Failure, case: Case) -> Finding:
    root = failure.chain[0]
    quote = redact(_text(root))[:400]
    severity: Severity = "error" if failure.is_fault else "warning"
    if failure.kind == "argument":
        message = "vLLM does not start: it refuses its arguments."
        return finding("flag-refused", message, evidence=quote, how="log")
    has_raw_images = case.request is not None and case.request.attached
    if failure.kind == "status" and has_raw_images and "/v1/completions" in quote:
        message = "multi_modal_data belongs to the LLM class. /v1/completions takes no images."
        fix = "Post messages with an image_url part to /v1/chat/completions."
        return finding("request-invalid", message, evidence=quote, fix=fix, how="log")
    if failure.kind == "status":
        message = "A request failed, and the log holds only its HTTP status."
        fix = "Give the reply's body, and the server's log from just before this line."
        if re.search(r"\b400\b", quote):
            fix += (
                " With images, the usual reasons for HTTP 400 are more of them than "
                "--limit-mm-per-prompt admits, and more tokens than --max-model-len."
            )
        return finding("unknown-error", message, severity, evidence=quote, fix=fix, how="log")
    what = root.type.rpartition(".")[2] or "an error"
    message = f"The log holds {what}, with a message that mmlab does not know."
    found = finding("unknown-error", message, severity, evidence=quote, how="log")
    if failure.kind == "line" and root.message.startswith(" "):
        return found  # the middle of a dump, whose words tell nothing
    if root.frames and not root.type:
        found = replace(found, message=_CUT_OFF, fix="Give the traceback's last lines too.")
    line = root.frames[-1].code if root.frames else ""
    return with_guess(found, f"{what}: {quote}", _library_places(reversed(failure.chain)), line)


def _finding(failure: Failure, case: Case, server: Server | None) -> tuple[Finding, Match | None]:
    frames = _places(reversed(failure.chain))
    matches = [
        None if failure.kind == "status" else next(recognise(_text(each), frames), None)
        for each in failure.chain
    ]
    traceback = tuple(
        Raised(each.type, match.rebuilt if match else "", tuple(map(_public_frame, each.frames)))
        for each, match in zip(failure.chain, matches, strict=True)
    )
    telling = (at for at, each in enumerate(matches) if each and not each.entry.follows)
    at = next(telling, 0)
    if match := matches[at]:
        evidence = redact(_text(failure.chain[at]))[:400]
        found = read_match(Clues(match, frames, case, server), evidence=evidence)
        if match.wording in _WRAPPERS:
            found = with_guess(found, evidence, "", "")
        if failure.kind == "exception" and not failure.is_fault:
            found = replace(found, severity="warning")
    else:
        found = _unknown(failure, case)
    if failure.is_earlier:
        found = replace(found, message=f"Before the log's last start: {found.message}")
    return replace(found, traceback=traceback), match


def _unread(log: Log) -> Iterator[Finding]:
    if log.is_given and not log.is_understood:
        fix = "Give the server's output, a traceback, an error reply or collect_env's output."
        yield not_checked("the log, in which mmlab finds no log line, error or version.", fix=fix)
    if log.is_shortened:
        what = f"the middle of the log, which is over {limits.LOG_CHARS >> 20} MiB."
        yield not_checked(what, fix="Give the part from the last start to the failure.")
    if len(log.failures) > _MOST_FAILURES:
        what = f"{len(log.failures) - _MOST_FAILURES:,} failures in the middle of the log."
        yield not_checked(what, fix="Give the part from the last start to the failure.")


def _first_of_each_code(findings: list[Finding]) -> list[Finding]:
    first: dict[str, Finding] = {}
    for found in sorted(findings, key=lambda each: each.severity != "error"):
        first.setdefault(found.code, found)
    return list(first.values())


def _is_unknown(found: Finding) -> bool:
    return found.code == "unknown-error"


def _group(kind: str, match: Match | None) -> str:
    if match and match.entry.follows:
        return "effect"
    if match:
        return "remark" if kind == "remark" and not match.entry.warns else "known"
    return {"status": "faint", "line": "faint", "reply": "reply"}.get(kind, "unknown")


def logged_findings(case: Case, server: Server | None) -> Logged:
    log, half = case.log, _MOST_FAILURES // 2
    is_picked_out = len(log.lines) <= _FEW_LINES and complains(case.prose)
    looked_up = log.failures[:half] + log.failures[half:][-half:]
    failures = [_weighed(each, is_picked_out) for each in looked_up]
    read: list[tuple[str, Finding, Match | None]]
    read = [(failure.kind, *_finding(failure, case, server)) for failure in failures]
    loose = [*recognise(log.remarks), *(m for m in recognise(log.warnings) if m.entry.warns)]
    read += [("remark", read_match(Clues(match, "", case, server)), match) for match in loose]
    groups: dict[str, list[Finding]] = defaultdict(list)
    for kind, found, match in read:
        groups[_group(kind, match)].append(found)
    known, unknown, effects = groups["known"], groups["unknown"], groups["effect"]
    # The program went on after a loose line, and did not after an exception.
    if any(each.severity == "error" and each.message != _CUT_OFF for each in unknown):
        unknown += groups["remark"]
    else:
        known += groups["remark"]
    if not any(each.severity == "error" for each in known + effects):
        unknown += groups["reply"]
    causes = _first_of_each_code([each for each in known if each.code != "none"])
    named = {"none", *(each.code for each in causes)}
    unknown = _first_of_each_code([e for e in unknown if e.code not in named])
    effects.sort(key=lambda each: each.code in _LAST_WORDS)
    if any(each.severity == "error" for each in known):
        effects = []
    elif any(each.severity == "error" for each in unknown):
        effects = [each for each in effects if each.code not in _LAST_WORDS]
    elif not effects:
        effects = _first_of_each_code(sorted(groups["faint"], key=_is_unknown))
    timed_out = any(each.code == "request-timeout" for each in effects)
    symptom = case.symptom or ("hangs" if timed_out else None)
    causes += [*silent_faults(case), *_unread(log), *suspects(case, symptom)]
    status = next((e for kind, e, _ in read if kind == "status" and e in effects[:1]), None)
    if not any(each.severity == "error" for each in (*causes, *unknown, *effects)):
        effects = [told] if (told := told_alone(case, server)) else effects
    elif not any(each.severity == "error" for each in causes):
        unknown = _first_of_each_code([with_lead(each, case, server, False) for each in unknown])
        effects = [with_lead(each, case, server, each is status) for each in effects[:1]]
    return Logged(causes, unknown, effects[:1], symptom, status)
