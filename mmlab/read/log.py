"""Reads logs, tracebacks, error replies and collect_env's output into one Log."""

import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmlab.core import limits
from mmlab.core.case import Log
from mmlab.core.errors import MmlabError
from mmlab.core.known_errors import recognise
from mmlab.core.log import Failure
from mmlab.core.secrets import Secrets
from mmlab.read import log_facts
from mmlab.read.log_failures import find_failures
from mmlab.read.log_lines import Line, split_lines
from mmlab.read.log_stalls import find_stall
from mmlab.read.text import is_path, read_text

# What each start prints once, in this order. The engine's line comes once for each engine.
_START_SIGNS = (
    re.compile(r"vLLM (?:API )?server version|[▀█] +version "),
    re.compile(r"non-default args:|args: Namespace\("),
    re.compile(r"Initializing an? (?:V[01] )?LLM engine"),
)
_EVENTS = re.compile(
    r"(?P<ready>Application startup complete)"
    r"|(?P<answered>POST \S{1,2000} \"?HTTP/[\d.]+\"? 200\b)"
    r"|(?P<finished>Processed prompts: 100%)"
    r"|(?P<busy>generation throughput|(?:Adding requests|Processed prompts): +\d)"
)
_ABOUT_A_REQUEST = re.compile(r"(?i)request|prompt|completion|cmpl-|image|video|audio|media")
_AT_EXIT = "died unexpectedly, shutting down client"  # vLLM issue 28838
_FEW_LINES = 12
_HEAD_CHARS = 4_000


def _start_step(line: str) -> int | None:
    """Return which of a start's signs a line is. The command comes before them all."""
    if log_facts.is_command(line):
        return -1
    return next((step for step, sign in enumerate(_START_SIGNS) if sign.search(line)), None)


class _Timeline:
    """The starts and successes among a log's lines, which tell whether a failure did harm."""

    def __init__(self, texts: Sequence[Sequence[Line]]) -> None:
        self.last_start = 0
        self._events: list[tuple[int, str]] = []
        steps: list[int] = []
        index = 0
        for lines in texts:
            self._events.append((index - 1, "edge"))  # two texts need not be in order
            for line in lines:
                if (step := _start_step(line.text)) is not None:
                    is_another_engine = step == len(_START_SIGNS) - 1 and len(set(steps)) > 1
                    if step in steps and not is_another_engine:
                        self.last_start, steps = index, []
                    steps.append(step)
                    self._events.append((index, "start"))
                elif event := _EVENTS.search(line.text):
                    self._events.append((index, event.lastgroup or ""))
                index += 1
        self._places: dict[str, list[int]] = {}
        for place, kind in self._events:
            self._places.setdefault(kind, []).append(place)

    def _next(self, kind: str, index: int) -> float:
        places = self._places.get(kind, [])
        position = bisect_right(places, index)
        return places[position] if position < len(places) else float("inf")

    def _follows(self, kind: str, index: int) -> bool:
        """Return whether such an event comes after the line, within the same text."""
        return self._next(kind, index) < self._next("edge", index)

    @property
    def has_started(self) -> bool:
        later = (kind for place, kind in self._events if place >= self.last_start)
        return any(kind not in ("start", "edge") for kind in later)

    def has_answered_since(self, index: int) -> bool:
        return self._follows("answered", index) or self._follows("finished", index)

    def is_overcome(self, index: int, text: str, is_loose: bool) -> bool:
        """Return whether the log shows that a failure did no harm. A loose one is only a line."""
        before = self._events[bisect_left(self._events, (index, "")) - 1][1]
        if _AT_EXIT in text:
            return before == "finished" and not self._follows("busy", index)
        if before == "start" and self._follows("finished", index):
            return is_loose or not _ABOUT_A_REQUEST.search(text)
        is_restarted = self._next("start", index) < self._next("ready", index)
        is_starting = before == "start" or (before == "edge" and not is_restarted)
        if is_starting and self._follows("ready", index):
            return True
        return is_loose and not _ABOUT_A_REQUEST.search(text) and self.has_answered_since(index)


def _weighed(failure: Failure, index: int, timeline: _Timeline) -> Failure:
    """Return the failure with what the rest of the log says of it."""
    text = " ".join(map(str, failure.chain))
    if failure.kind == "status" and "GET " not in text:
        # A server that goes on to answer refused one request, and is not at fault as a whole.
        is_passing = (failure.status or 500) < 500 and timeline.has_answered_since(index)
        failure = replace(failure, is_fault=not is_passing)
    elif timeline.is_overcome(index, text, failure.kind == "status" or not failure.is_fault):
        failure = replace(failure, is_overcome=True, is_fault=False)
    return replace(failure, is_earlier=index < timeline.last_start)


def _distinct(failures: Sequence[Failure]) -> tuple[Failure, ...]:
    """Return each failure once: first those that did harm, and those since the last start."""
    distinct: dict[str, Failure] = {}
    for failure in sorted(failures, key=lambda failure: (failure.is_overcome, failure.is_earlier)):
        key = re.sub(r"0x[0-9a-f]+", "", " ".join(map(str, failure.chain)))
        first = distinct.setdefault(key, failure)
        if not first.chain[0].frames:  # vLLM logs some errors twice, and once with frames
            first = replace(first, chain=failure.chain)
        distinct[key] = replace(first, is_fault=first.is_fault or failure.is_fault)
    return tuple(distinct.values())


def _lines_of(text: str, secrets: Secrets | None) -> list[Line]:
    half = limits.LOG_CHARS // 2  # a server says what it is at its start, and fails at its end
    lines = split_lines(text if len(text) <= 2 * half else f"{text[:half]}\n{text[-half:]}")
    if secrets:
        secrets.learn("\n".join(line.text for line in lines))  # a key may follow on the next line
    return [*lines, Line("", "INFO")]


def read_log(*texts: str, secrets: Secrets | None = None) -> Log:
    """Return the settings of the last start, and the failures of all."""
    lines_by_text = [_lines_of(text, secrets) for text in texts]
    timeline = _Timeline(lines_by_text)
    lines = [line for lines_of_text in lines_by_text for line in lines_of_text]
    if secrets:
        hidden = secrets.hide("\n".join(line.text for line in lines)).split("\n")
        lines = [line._replace(text=text) for line, text in zip(lines, hidden, strict=True)]
    failures, others = find_failures(lines)
    remarks = dict.fromkeys(
        line.text
        for index, line in others
        if line.level != "WARNING" and not timeline.is_overcome(index, line.text, is_loose=True)
    )
    warnings = dict.fromkeys(line.text for _, line in others if line.level == "WARNING")
    latest = tuple(line.text for line in lines[timeline.last_start :] if line.text)
    whole = "\n".join(line.text for line in lines if line.text)
    facts: dict[str, Any] = log_facts.versions_in(whole) | {
        "use_v1": log_facts.uses_v1("\n".join(latest), whole),
        "command": log_facts.command_in(latest),
        "flags": log_facts.flags_in(latest),
        "environment": log_facts.collect_env_in([line.text for line in lines if not line.level]),
        "has_started": timeline.has_started,
    }
    has_facts = any(facts.values()) or facts["use_v1"] is not None
    has_signs = _has_stamps(lines) or failures or has_facts
    return Log(
        latest,
        failures=_distinct([_weighed(failure, index, timeline) for index, failure in failures]),
        remarks="\n".join(remarks),
        warnings="\n".join(warnings),
        is_understood=bool(has_signs or any(recognise("\n".join(remarks)))),
        is_shortened=any(len(text) > limits.LOG_CHARS for text in texts),
        is_given=True,
        stall=find_stall(lines[timeline.last_start :]),
        lists_all_flags=any(log_facts.NON_DEFAULT_ARGS in line for line in latest),
        **facts,
    )


def _has_stamps(lines: Sequence[Line]) -> bool:
    return any(line.text and (line.level or line.process) for line in lines)


def looks_like_log(text: str) -> bool:
    """Return whether a text holds log lines, an error or collect_env's output."""
    if _has_stamps(split_lines(text[:_HEAD_CHARS])):  # most logs show at once
        return True
    lines = _lines_of(text, None)
    if _has_stamps(lines) or log_facts.collect_env_in([line.text for line in lines]):
        return True
    failures, others = find_failures(lines)
    return bool(failures or any(recognise("\n".join(line.text for _, line in others))))


def as_picked_out(log: Log) -> Log:
    """Return a short log with its error lines as faults, since its author complains of them."""
    if len(log.lines) > _FEW_LINES:
        return log
    failures = [
        replace(failure, is_fault=True, is_overcome=False)
        if failure.kind in ("line", "status")
        else failure
        for failure in log.failures
    ]
    return replace(log, failures=tuple(failures))


def log_texts(source: Any) -> list[str]:
    """Return the texts of a log that is given as text, a file, a list of them, or None."""
    texts = []
    for item in source if isinstance(source, (list, tuple)) else [source]:
        if item is not None and not isinstance(item, (str, os.PathLike)):
            raise MmlabError("Give the log as text or as the path of a file.")
        if item:
            texts.append(read_text(item, errors="replace") if is_path(item) else str(item))
    return texts
