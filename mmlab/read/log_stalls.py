"""Finds out from vLLM's statistics whether a log ends with requests that do not advance."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

from mmlab.core.log import Stall
from mmlab.read.log_lines import Line

_NO_THROUGHPUT = re.compile(r"prompt throughput: 0\.0 tokens/s, Avg generation throughput: 0\.0 ")
_ENGINE = re.compile(r"Engine (\d+):")
_CLOCK = re.compile(r"(\d\d):(\d\d):(\d\d)")
_SHORTEST_INTERVAL = 5  # seconds between two lines of statistics
_DAY = 86_400


def _figure(pattern: str, line: Line) -> float:
    match = re.search(pattern + r": (\d{1,9}(?:\.\d{1,9})?)", line.text)
    return float(match[1]) if match else 0


def _requests(line: Line) -> tuple[int, int]:
    return int(_figure("Running", line)), int(_figure("(?:Waiting|Pending)", line))


def _kv_cache_usage(line: Line) -> float:
    return _figure("KV cache usage", line) / 100


def _interval(earlier: Line, later: Line) -> int:
    """Return the seconds between two lines, by their stamps or else by how often vLLM logs."""
    times = [
        int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
        for line in (earlier, later)
        if (clock := _CLOCK.search(line.prefix))
    ]
    seconds = (times[1] - times[0]) % _DAY if len(times) == 2 else 0
    return seconds if 0 < seconds < _DAY // 2 else _SHORTEST_INTERVAL


def find_stall(lines: Iterable[Line]) -> Stall | None:
    """Return the longest stall with which any engine's statistics end."""
    stalled: dict[str, list[Line]] = defaultdict(list)
    for line in lines:
        if "generation throughput" not in line.text:
            continue
        engine = _ENGINE.search(line.text)
        run = stalled[engine[1] if engine else ""]
        is_stalled = _NO_THROUGHPUT.search(line.text) and any(_requests(line))
        # A long prefill has no throughput until it ends, but it fills the KV cache.
        if not is_stalled or (run and _kv_cache_usage(line) > _kv_cache_usage(run[-1])):
            run.clear()
        if is_stalled:
            run.append(line)
    stalls = [
        Stall(
            sum(_interval(*pair) for pair in pairwise(run)),
            *_requests(run[-1]),
            _kv_cache_usage(run[-1]),
            run[-1].text,
        )
        for run in stalled.values()
        if run
    ]
    return max(stalls, key=lambda stall: stall.seconds, default=None)
