"""Reads what a start-up log says of GPU memory."""

import re
from functools import lru_cache

_NUMBER = r"(-?\d[\d,]{0,12}(?:\.\d{1,20})?)"
_FIGURES = {
    "gpu_gib": (
        r"total_gpu_memory \(N ?GiB",
        r"Free memory on device \S{0,9} ?\([\d.]{1,9}/N GiB",
        r"has a total capacity of N GiB",
    ),
    "utilization": (r"x gpu_memory_utilization \(N\)", r"GPU memory utilization (?:is )?\(N,"),
    "weights_gib": (r"(?:Model loading took|Loading model weights took|weights take) N ?Gi?B",),
    "kv_cache_gib": (
        r"Available KV cache memory: N GiB",
        r"available KV cache memory \(N GiB",
        r"reserved for KV Cache is N ?GiB",
    ),
    "kv_cache_tokens": (r"can be stored in KV cache \(N\)",),
    "concurrency": (r"Maximum concurrency for [\d,]{1,12} tokens per request: Nx",),
}
_PATTERNS = [
    (name, re.compile(pattern.replace("N", _NUMBER)))
    for name, patterns in _FIGURES.items()
    for pattern in patterns
]
_HAS_STARTED = re.compile(r"Application startup complete|Avg prompt throughput|init engine \(")


@lru_cache(maxsize=1)  # a search for a fix asks many times
def memory_figures(lines: tuple[str, ...]) -> dict[str, float]:
    """Return the figures of the fullest GPU by name, with "started" if the server did."""
    text = " ".join(" ".join(lines).split())  # terminals and issue forms wrap lines
    figures = {"started": 1.0} if _HAS_STARTED.search(text) else {}
    for name, pattern in _PATTERNS:
        values = [float(number.replace(",", "")) for number in pattern.findall(text)]
        values = [value for value in values if value > 0 or name == "kv_cache_gib"]
        if values:
            figures.setdefault(name, max(values) if name == "weights_gib" else min(values))
    return figures
