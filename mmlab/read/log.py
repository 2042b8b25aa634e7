"""Logs, tracebacks, error replies and collect_env's output, as one Log."""

import os
import re
from collections.abc import Sequence
from typing import Any

from mmlab.core import limits
from mmlab.core.case import Log
from mmlab.core.errors import MmlabError
from mmlab.core.known_errors import recognise
from mmlab.core.secrets import Secrets
from mmlab.read import log_facts
from mmlab.read.log_failures import read_failures
from mmlab.read.log_lines import Line, split_lines
from mmlab.read.text import is_file, read_text

# What each start prints once, in this order. The engine's line comes once for each engine.
_START_SIGNS = (
    re.compile(r"vLLM (?:API )?server version|[▀█] +version "),
    re.compile(r"non-default args:|args: Namespace\("),
    re.compile(r"Initializing an? (?:V[01] )?LLM engine"),
)
_STATISTICS = "generation throughput"


def _start_step(line: str) -> int | None:
    if log_facts.is_command(line):
        return -1
    return next((step for step, sign in enumerate(_START_SIGNS) if sign.search(line)), None)


def _last_start(lines: Sequence[Line]) -> int:
    """Where the signs of a start last begin again."""
    start = 0
    steps: list[int] = []
    for at, line in enumerate(lines):
        if (step := _start_step(line.text)) is None:
            continue
        is_another_engine = step == len(_START_SIGNS) - 1 and len(set(steps)) > 1
        if step in steps and not is_another_engine:
            start, steps = at, []
        steps.append(step)
    return start


def _shortened(text: str) -> str:
    """A server says what it is at its start, and fails at its end."""
    half = limits.LOG_CHARS // 2
    return text if len(text) <= limits.LOG_CHARS else f"{text[:half]}\n{text[-half:]}"


def _without_secrets(lines: list[Line], secrets: Secrets) -> list[Line]:
    text = "\n".join(line.text for line in lines)  # a key may stand on the line after its flag
    secrets.learn(text)
    hidden = secrets.hide(text).split("\n")
    return [line._replace(text=text) for line, text in zip(lines, hidden, strict=True)]


def read_log(*texts: str, secrets: Secrets | None = None) -> Log:
    """The settings are those of the last start. The failures are those of all."""
    lines = [line for text in texts for line in (*split_lines(_shortened(text)), Line("", "INFO"))]
    if secrets:
        lines = _without_secrets(lines, secrets)
    start = _last_start(lines)
    failures, others = read_failures(lines, start)
    remarks = "\n".join(line.text for line in others if line.level != "WARNING")
    every = tuple(line.text for line in lines if line.text)
    latest = tuple(line.text for line in lines[start:] if line.text)
    whole = "\n".join(every)
    facts: dict[str, Any] = log_facts.versions(whole) | {
        "use_v1": log_facts.uses_v1("\n".join(latest), whole),
        "command": log_facts.command(latest),
        "flags": log_facts.flags(latest),
        "environment": log_facts.environment([line.text for line in lines if not line.level]),
    }
    is_log = any(line.text and (line.level or line.process) for line in lines)
    is_log = is_log or _STATISTICS in whole or facts["use_v1"] is not None
    return Log(
        latest,
        failures=tuple(failures),
        remarks=remarks,
        warnings="\n".join(line.text for line in others if line.level == "WARNING"),
        is_understood=bool(is_log or failures or any(facts.values()) or any(recognise(remarks))),
        is_shortened=any(len(text) > limits.LOG_CHARS for text in texts),
        is_given=True,
        **facts,
    )


def looks_like_log(text: str) -> bool:
    """Whether a text holds log lines, an error or collect_env's output, and not only a command."""
    log = read_log(text)
    has_stamps = any(line.level or line.process for line in split_lines(_shortened(text)))
    return bool(has_stamps or log.failures or log.environment or any(recognise(log.remarks)))


def _text(source: Any) -> str:
    if not isinstance(source, (str, os.PathLike)):
        raise MmlabError("Give the log as text or as the path of a file.")
    text = os.fspath(source)
    is_one_word = len(text.split()) == 1 and "\n" not in text and not text.endswith("Error")
    if not isinstance(source, str) or is_file(text) or is_one_word:
        return read_text(source, errors="replace")
    return text


def read_logs(source: Any, secrets: Secrets) -> Log:
    """A text or a file, a list of them, or None."""
    sources = source if isinstance(source, (list, tuple)) else [source]
    texts = [_text(each) for each in sources if each is not None and each != ""]
    return read_log(*texts, secrets=secrets) if texts else Log()
