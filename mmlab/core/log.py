"""What went wrong in a log: exceptions with their frames, and failures that have none."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Frame:
    path: str
    line: int
    function: str
    code: str = ""


@dataclass(frozen=True)
class Raised:
    type: str  # "" where the log names none
    message: str
    frames: tuple[Frame, ...] = ()

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.type, self.message)))


@dataclass(frozen=True)
class Failure:
    """`status` is a bare HTTP status, and `line` a line at level ERROR with no exception."""

    kind: Literal["exception", "argument", "crash", "killed", "reply", "status", "line"]
    chain: tuple[Raised, ...]  # the root cause first
    is_fault: bool = True  # False where vLLM may have carried on
    is_earlier: bool = False  # it came before the log's last start
    status: int | None = None  # the HTTP status, where the failure gives one
    is_from_other_library: bool = False  # by its type, as in redis.ConnectionError
    is_foreign: bool = False  # raised by a program that is neither vLLM nor a client of it
    is_overcome: bool = False  # a later success in the log shows that it did no harm


@dataclass(frozen=True)
class Stall:
    """The end of a log, where an engine's statistics show open requests and no tokens."""

    seconds: int
    running: int
    waiting: int
    kv_cache_usage: float  # from 0 to 1
    line: str  # the last line of statistics


def format_traceback(chain: Sequence[Raised]) -> str:
    """Return a chain of exceptions as Python prints it."""
    blocks = []
    for raised in chain:
        lines = ["Traceback (most recent call last):"] if raised.frames else []
        for frame in raised.frames:
            lines.append(f'  File "{frame.path}", line {frame.line}, in {frame.function}')
            if frame.code:
                lines.append(f"    {frame.code}")
        blocks.append("\n".join([*lines, str(raised)]))
    return "\n\nThe above exception led to the following exception:\n\n".join(blocks)
