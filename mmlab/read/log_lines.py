"""Splits a log into lines, without the prefixes of Docker, Kubernetes, systemd, Slurm and Ray."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

_LONGEST_LINE = 20_000
_ESCAPE = r"\x1b|\\x1b|\\u001b|\\033|#033|\^\[|\ufffd"
_COLOUR = re.compile(rf"(?:{_ESCAPE})\[[0-9;?]{{0,20}}[A-Za-z]|\[[0-9;]{{1,12}}m(?=[(\s]|$)")
_LEVELS = "DEBUG|INFO|WARNING|ERROR|CRITICAL"
_STAMP = rf"(?:{_LEVELS}) (?:\d{{4}}-)?\d\d-\d\d [\d:.,]+ "
_PROCESS = r"\([^()]{0,80}pid=\d+[^()]{0,60}\)"
_UNIT = r"[\w.-]{1,80}\ [\w.@-]{1,80}\[\d+\]:\ ?"  # journald's host and unit
_PREFIX = re.compile(
    rf"""(?: (?P<process>{_PROCESS}|\[rank\d+\]:?)\ ?
          | \[[\w.-]{{1,30}}\]\ ?(?=(?:{_LEVELS})\ \d)               # VLLM_LOGGING_PREFIX
          | \[pod/[^\]]{{1,200}}\]:?\ ?
          | [\w.-]{{1,80}}\ +\|\ ?                                   # docker compose
          | [A-Z][a-z]{{2}}\ [\ \d]\d\ [\d:.]{{8,15}}\ {_UNIT}
          | \[?\d{{4}}-\d\d-\d\d[T\ ][\d:.,]+(?:Z|[+-][\d:]+)?\]?:?\ (?:-\ )?
            (?:std(?:out|err)\ [FP]\ |{_UNIT})?
          | \ {{0,3}}\d{{1,4}}:\                                     # srun --label
          | (?:[\w.]{{1,60}}\ -\ |\|\ )?(?P<level>{_LEVELS})      # also logging's and loguru's
            (?:\ (?:\d{{4}}-)?\d\d-\d\d\ [\d:.,]+(?:\ |$)(?:\[?[\w./-]+:\d+\]\ ?)?
               |:\ {{2,5}}|:[\w.]+:|\ -\ |\ {{1,5}}\|\ (?:\S+\ [-|]\ )?)
          | \[?(?P<letter>[DIWE])\d{{3,4}}\ [\d:.]+\ (?:\d+\ )?\S+:\d+\]\ ?   # torch's own
          | \ {{1,8}}\|(?:\ |$)                                      # an exception group
        ){{0,8}}""",
    re.VERBOSE,
)
_PYTHON_WARNING = re.compile(r":\d{1,9}: \w{0,60}Warning: ")
_LETTERS = {"D": "DEBUG", "I": "INFO", "W": "WARNING", "E": "ERROR"}
# stern and similar tools write a few bare words before each line. They show before these.
_AFTER_WORDS = re.compile(
    rf"((?:[^\s(]{{1,200}} ){{1,4}}?)(?:{_PROCESS}|{_STAMP}|INFO:  |Traceback \(most|  File \")"
)
_MOST_WORDS = 4
_RECORD_KEYS = ("log", "MESSAGE", "textPayload", "message", "msg")
_RECORD_SIGNS = {"stream", "time", "timestamp", "asctime", "levelname", "level", "_PID"}
# Where a line ended, in a log whose line breaks were lost or escaped.
_LOST_BREAK = re.compile(
    rf'\\n(?= *File \\?"|[\w.]+Error\b)'
    rf"|(?<=[^\s|:)\]]) (?=(?:{_PROCESS} )?{_STAMP}|Traceback \(most)"
)


class Line(NamedTuple):
    text: str
    level: str = ""
    process: str = ""  # workers write at the same time, so their tracebacks interleave
    prefix: str = ""  # with the time, if the line has one


def _without_colour(line: str) -> str:
    line = _COLOUR.sub("", line[:_LONGEST_LINE].replace("\xa0", " ").replace("\0", ""))
    return line.rstrip().removesuffix("^M").rstrip().rsplit("\r", 1)[-1]


def _without_prefix(line: Line) -> Line:
    """Return the line with the level and process that its prefix names, in place of the prefix."""
    prefix = _PREFIX.match(line.text)
    assert prefix  # it may be empty
    level = prefix["level"] or _LETTERS.get(prefix["letter"]) or line.level
    if not level and _PYTHON_WARNING.search(line.text):
        level = "WARNING"
    return Line(line.text[prefix.end() :], level, prefix["process"] or line.process, prefix[0])


def clean_line(line: str) -> str:
    """Return a line without colour codes and without the process, time and level before it."""
    return _without_prefix(Line(_without_colour(line))).text


def _unpacked(line: str) -> str:
    """Return the text in one record of a JSON log, such as Docker's. Other lines stay."""
    try:
        record = json.loads(line) if line.startswith('{"') else {}
    except (ValueError, RecursionError):
        return line
    texts = [record[key] for key in _RECORD_KEYS if isinstance(record.get(key), str)]
    if not texts or not ("log" in record or _RECORD_SIGNS & record.keys()):
        return line
    level = str(record.get("levelname") or record.get("level") or "").upper()
    text = f"{level} - {texts[0]}" if level in _LEVELS.split("|") else texts[0]
    text = text.removesuffix("\n")
    return f"{text}\n{record['exc_info']}" if record.get("exc_info") else text


def _raw_lines(text: str) -> Iterator[str]:
    for record in text.replace("\r\n", "\n").split("\n"):
        for line in _unpacked(record.lstrip("\0")).split("\n"):
            if "Received request" in line:  # what a user wrote in a prompt is no fact of the server
                continue
            line = _without_colour(line)
            yield from _LOST_BREAK.split(line) if len(line) > 400 else [line]


def _without_words(line: Line, prefixes: set[str]) -> Line:
    words = line.text.split(" ", _MOST_WORDS)
    for count in range(min(len(words), _MOST_WORDS), 0, -1):
        if (prefix := " ".join(words[:count]) + " ") in prefixes:
            return _without_prefix(line._replace(text=line.text[len(prefix) :]))
    return line


def split_lines(text: str) -> list[Line]:
    lines = [_without_prefix(Line(raw)) for raw in _raw_lines(text)]
    matches = (_AFTER_WORDS.match(line.text) for line in lines if not line.level)
    if prefixes := {match[1] for match in matches if match}:
        return [line if line.level else _without_words(line, prefixes) for line in lines]
    return lines
