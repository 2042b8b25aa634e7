"""Finds the exceptions, refused arguments, crashes and failed requests among a log's lines."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mmlab.core.log import Failure, Frame, Raised
from mmlab.read.log_lines import Line

_QUIET = ("DEBUG", "INFO")
_MESSAGE_LINES = 12
_MOST_FRAMES = 200
_TRACEBACK = "Traceback (most recent call last)"
_CHAINED = ("The above exception was the direct cause", "During handling of the above exception")
_FRAME = re.compile(
    r'File \\?"(?P<path>[^"\\][^"]{0,400}?)\\?", line (?P<line>\d{1,9})(?:, in (?P<name>[\w<>.]+))?'
)
_NOTEBOOK_FRAME = re.compile(
    r"(?:File )?(?P<path>[/~<]\S{1,400}?)(?::(?P<line>\d{1,9}),)? in (?P<name>[\w<>.]+).*"
)
_NOTEBOOK_CODE = re.compile(r"-*> *\d+ |Cell In ?\[")
_TYPE = r"(?:[A-Za-z_]\w{0,60}\.){0,8}"
_EXCEPTION = re.compile(
    rf"(?<![\w.])(?<!except )({_TYPE}(?:[A-Z]\w{{0,60}}(?:Error|Exception)|Exception|HTTPError))"
    r"(?:: ?(.*)|(?<=Error)$)"
)
_ANY_EXCEPTION = re.compile(rf"({_TYPE}(?:[A-Z]\w{{1,60}}|error))(?:: ?(.*))?")  # after frames
_SAYS_ERROR = re.compile(r"(?i)(?:error(?: (?:during|in|while) [\w ]{1,40})?|fatal): ")
# As asyncio and some loggers print an exception.
_REPR = (
    r"""\b(?:exception=|(?i:error|exception|failed): )([A-Z]\w{0,60}Error)\(['"](.{1,2000})['"]\)"""
)
_STOPPED_BY_HAND = ("KeyboardInterrupt", "SystemExit")
_HARMLESS = (*_STOPPED_BY_HAND, "CancelledError", "GeneratorExit", "ExceptionGroup")
_ACCESS = re.compile(
    r'"?(?:GET|POST|PUT|DELETE) \S{1,2000} "?HTTP/[\d.]+"? ([45]\d\d)\b[\w ]{0,30}'
)
# How aiohttp, requests and httpx report the status of a request to vLLM.
_CLIENT_STATUS = r"\b[45]\d\d(?:, message=| [A-Z]).{0,200}/v1/(?:chat/)?completions\W{0,4}$"
_EMPTY_REPLY = r"""(?:Error code: [45]\d\d|Internal Server Error)\W*$|message['"]: ?['"]{2},"""
_STATUS = re.compile(
    r"""(?i)(?:\bcode|\bstatus|HTTP(?:/[\d.]+| Error)?|Response)["':= \[]{1,4}([45]\d\d)\b"""
    r"|\b([45]\d\d)(?:, message=| (?:Client|Server|status|Bad|Not|Un|For|Internal|Service|Gate))"
)
_NAMED_STATUSES = {"Internal Server Error": 500, "Bad Gateway": 502, "Gateway Time": 504}
_EXIT = r"(?i:\bexit(?:ed)?(?: with)?[ _]?(?:code|status)?\W{1,12}|code=exited, status=)"
_KILLED = re.compile(
    rf"(?:OOMKilled|^Killed$|\d Killed\b|oom[-_]kill|Out of memory: Killed|{_EXIT}(?:137|(?<=-)9)\b"
    r"|status=9/KILL|\b[Ss]ignal:? (?:9\b|killed)|(?:by|with)(?: signal:?)? SIGKILL).*"
)
# 130, 143 and 15 come from Ctrl-C or a stop.
_FAILED_EXIT = re.compile(rf"{_EXIT}(?!(?:130|143|15)\b)[1-9]\d{{0,2}}\b")
_ONE_LINERS: dict[Any, re.Pattern[str]] = {  # by the failure's kind
    "argument": re.compile(r"(?:\bvllm|\.py|\bserve|\bapi_server)\]?: error: .+"),
    "reply": re.compile(
        r"""(?:["']object["']: ?["']error["']|["']error["']: ?[{"']|Error code: [45]\d\d).*"""
    ),
    "crash": re.compile(
        r"(?:Segmentation fault|Segfault encountered|Fatal Python error|Bus error"
        r"|Illegal instruction|terminate called after|\(core dumped\)|^Aborted$"
        r"|Assertion `.{1,300} failed|LLVM ERROR|Memory access fault by).*"
    ),
    "status": re.compile(
        r"(?:HTTP(?:/[\d.]+| Error)?|[Ss]tatus(?:[ _]code)?\W{0,3}|Response) \[?5\d\d\b.*"
        r"|(?:5\d\d )?(?:Internal Server Error|Bad Gateway|Gateway Time-?out)"
        rf"|{_CLIENT_STATUS}|\b[45]\d\d status code \(no body\)"
    ),
}
_LIBRARY_FOLDER = re.compile(
    r".*(?:(?:site|dist)-packages|/lib/python[\d.]+)/|.*transformers_mod|<"
)
# In the path of a frame, its code or an exception: vLLM, or a client that may be calling it.
_NEAR_VLLM = re.compile(
    r"(?i)vllm|\bllm\b|EngineArgs|EngineCore|openai|completions|qwen_\w+_utils"
    r"|\b(?:requests|httpx|urllib3?|aiohttp)[./]"
)


@dataclass
class _Process:
    """The traceback that one process is in the middle of."""

    chain: list[Raised] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)
    is_open: bool = False  # frames have begun, and their exception is still to come
    goes_on: bool = False  # the next exception belongs to this chain
    room: int = 0  # how many more lines the last message may take
    level: str = ""
    index: int = 0
    has_prefix: bool = False  # vLLM's logger or one of its processes wrote it


def _is_foreign(chain: Sequence[Raised]) -> bool:
    """Return whether a traceback shows the user's own program, and nothing of vLLM or a client."""
    frames = [frame for raised in chain for frame in raised.frames]
    paths = [frame.path.replace("\\", "/") for frame in frames]
    in_libraries = [_LIBRARY_FOLDER.sub("", path) for path in paths if _LIBRARY_FOLDER.match(path)]
    in_checkouts = [path for path in paths if re.search(r"(?:^|/)vllm(?:/|$)", path)]
    traces = [*in_libraries, *in_checkouts, *(frame.code for frame in frames), *map(str, chain)]
    return len(in_libraries) < len(paths) and not any(map(_NEAR_VLLM.search, traces))


def _names_other_library(raised: Raised) -> bool:
    """Return whether an exception with no traceback is from neither vLLM's stack nor a client."""
    is_near = _NEAR_VLLM.search(raised.type) or raised.type.startswith(("torch.", "zmq.", "http"))
    return "." in raised.type and not raised.frames and not is_near


def _with_status(failure: Failure) -> Failure:
    """Return the failure with its HTTP status. One that says no more becomes a bare status."""
    root = failure.chain[0]
    text = str(root)[:2000]
    is_from_sdk = "Error code: " in text
    if failure.kind == "reply" or is_from_sdk or root.type.endswith("InternalServerError"):
        is_bare = bool(re.search(_EMPTY_REPLY, text))
    else:
        last_function = root.frames[-1].function if root.frames else ""
        is_cut_off = not root.type and last_function.endswith("raise_for_status")
        is_bare = is_cut_off or bool(re.search(_CLIENT_STATUS, text))
    if is_bare:
        failure = replace(failure, kind="status")
    if failure.kind not in ("status", "reply") and not is_from_sdk:
        return failure  # any other status may be that of the hub, or of an image's host
    if number := _STATUS.search(text):
        return replace(failure, status=int(number[1] or number[2]))
    named = (status for name, status in _NAMED_STATUSES.items() if name in text)
    return replace(failure, status=next(named, None))


class _Reader:
    """Takes a log line by line. Each `_read_` method returns whether it took the line."""

    def __init__(self) -> None:
        self.failures: list[tuple[int, Failure]] = []
        self.failed_exits: list[tuple[int, Failure]] = []
        self.remarks: list[tuple[int, Line]] = []
        self.processes: dict[str, _Process] = defaultdict(_Process)

    def _add(self, index: int, kind: Any, text: str, is_fault: bool = True) -> None:
        self.failures.append((index, Failure(kind, (Raised("", text),), is_fault)))

    def close(self, process: _Process) -> None:
        """End a process's traceback, and add it as a failure."""
        if process.is_open:  # the paste ends before the exception
            last = process.frames[-1].code if process.frames else ""
            process.chain.append(Raised("", last, tuple(process.frames)))
        is_stopped = any(raised.type in _STOPPED_BY_HAND for raised in process.chain[:2])
        chain = tuple(raised for raised in process.chain if not raised.type.endswith(_HARMLESS))
        if chain and not is_stopped:
            is_foreign = not process.has_prefix and _is_foreign(chain)
            failure = Failure(
                "exception",
                chain,
                process.level != "WARNING",
                is_from_other_library=not process.has_prefix
                and all(map(_names_other_library, chain)),
                is_foreign=is_foreign,
            )
            self.failures.append((process.index, failure))
        process.chain, process.frames = [], []
        process.is_open, process.goes_on, process.room = False, False, 0

    def _open(self, process: _Process, line: Line, index: int) -> None:
        if not process.is_open and not process.goes_on:
            self.close(process)
        if not process.chain and not process.is_open:
            process.level, process.index = line.level, index
            process.has_prefix = bool(line.level or line.process)
        process.is_open, process.goes_on, process.room = True, False, 0

    def _add_frames(self, process: _Process, line: Line, index: int) -> str | None:
        """Add a line's frames, and return what follows them, or None if it has none."""
        text = line.text
        frames = list(_FRAME.finditer(text)) if "File " in text else []
        if not frames and process.is_open:
            text = re.sub(r"^File \[(\S{1,400})\]\(\S{1,900}\)", r"File \1", text)  # a link
            if frame := _NOTEBOOK_FRAME.fullmatch(text):
                frames = [frame]
        if not frames:
            return None
        self._open(process, line, index)
        process.frames += [Frame(f["path"], int(f["line"] or 0), f["name"] or "") for f in frames]
        del process.frames[:-_MOST_FRAMES]
        return text[frames[-1].end() :].strip()

    def _read_exception(self, process: _Process, line: Line, index: int) -> bool:
        text, match = line.text, None
        if process.is_open and line.level == process.level:
            match = _ANY_EXCEPTION.fullmatch(text)
        is_aside = line.level == "WARNING" and not process.is_open
        if not match and not is_aside and ("Error" in text or "Exception" in text):
            match = _EXCEPTION.search(text)
            if match and match[2] is None and match[0] != text.strip():
                match = None  # a name in code or prose
            match = match or re.search(_REPR, text)
        if not match:
            return False
        self._open(process, line, index)
        process.chain.append(Raised(match[1], match[2] or "", tuple(process.frames)))
        process.frames, process.is_open, process.room = [], False, _MESSAGE_LINES
        return True

    def _read_one_liner(self, line: Line, index: int) -> bool:
        if line.level == "WARNING":
            return False
        for kind, pattern in _ONE_LINERS.items():
            if match := pattern.search(line.text):
                self._add(index, kind, match[0])
                return True
        return False

    def _read_exit(self, line: Line, index: int) -> bool:
        """Note a process that was killed or that failed, whatever the line's level."""
        if not re.search(r"(?i)kill|exit|signal", line.text) or _EXCEPTION.search(line.text):
            return False
        if killed := _KILLED.search(line.text):
            self._add(index, "killed", killed[0])
        elif _FAILED_EXIT.search(line.text):
            self.failed_exits.append((index, Failure("crash", (Raised("", line.text),))))
        return bool(killed)

    def _add_code(self, process: _Process, text: str) -> None:
        is_marks = not text.strip(" ^~")
        if process.frames and not process.frames[-1].code and not is_marks:
            process.frames[-1] = replace(process.frames[-1], code=text.strip()[:300])

    def read(self, line: Line, index: int) -> None:
        process = self.processes[line.process]
        if access := _ACCESS.search(line.text):
            is_fault = access[1].startswith("5")
            if is_fault or re.search(r"POST | /v1/", access[0]):
                self._add(index, "status", access[0], is_fault)
            return
        if not process.is_open and self._read_exit(line, index):
            return
        if line.level in _QUIET or not line.text.strip():
            if line.level != process.level or process.room < _MESSAGE_LINES:
                process.room = 0
            return
        if line.text.lstrip().startswith(_CHAINED):
            process.goes_on, process.room = True, 0
            return
        if _TRACEBACK in line.text:
            self._open(process, line, index)
        rest = self._add_frames(process, line, index)
        if rest is not None:
            line = line._replace(text=f" {rest}")
        if process.is_open and _NOTEBOOK_CODE.match(line.text):
            return
        if self._read_exception(process, line, index):
            return
        lacks_code = process.frames and not process.frames[-1].code  # a paste may lose its indents
        if process.is_open and (line.text.startswith(" ") or lacks_code):
            self._add_code(process, line.text)
        elif self._read_one_liner(line, index) or _TRACEBACK in line.text:
            process.room = 0
        elif process.room and line.level == process.level:
            last = process.chain[-1]
            process.chain[-1] = replace(last, message=f"{last.message} {line.text.strip()}".strip())
            process.room -= 1
        else:
            self.remarks.append((index, line))
            if line.level in ("ERROR", "CRITICAL") or _SAYS_ERROR.match(line.text):
                self._add(index, "line", line.text, is_fault=False)


def find_failures(
    lines: Sequence[Line],
) -> tuple[list[tuple[int, Failure]], list[tuple[int, Line]]]:
    """Return the failures, and the other lines above the level INFO, each with its line's index."""
    reader = _Reader()
    for index, line in enumerate(lines):
        reader.read(line, index)
    for process in reader.processes.values():
        reader.close(process)
    failures = sorted(reader.failures, key=lambda pair: pair[0])
    if not any(failure.is_fault for _, failure in failures):  # else an exit code is only the effect
        failures += reader.failed_exits
    return [(index, _with_status(failure)) for index, failure in failures], reader.remarks
