"""What real releases said of models without a formula, kept so that it is asked only once.

This is a cache: an entry holds no prompt, and goes out of date with the model's files.
"""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from mmlab.core.errors import MmlabError
from mmlab.core.finding import Finding, Outcome, finding
from mmlab.core.known_errors import known_errors
from mmlab.core.messages import say
from mmlab.core.request import Request
from mmlab.core.secrets import redact
from mmlab.core.storage import cache_folder, write_atomically
from mmlab.simulate.server import Server

_VERSION = 1


def _path(server: Server, question: list[Any]) -> Path:
    key = json.dumps([_VERSION, server.model.signature, server.release.name, question], default=str)
    return cache_folder() / "runs" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def profile_question(server: Server) -> list[Any]:
    """Return all that the profiler's largest item depends on."""
    names = ("mm_processor_kwargs", "limit_mm_per_prompt", "max_model_len", "language_model_only")
    return ["profile", [getattr(server.deployment, name) for name in names]]


def start_question(server: Server) -> list[Any]:
    deployment = server.deployment
    return ["start", deployment.flags(), deployment.variables(), deployment.offline, server.gpu]


def request_question(server: Server, request: Request) -> list[Any]:
    body = request.body(lambda image: (image.size, image.rotated))
    return [start_question(server), body]


def remember(server: Server, question: list[Any], answer: dict[str, Any]) -> None:
    path, entry = _path(server, question), answer | {"transformers": str(server.transformers)}
    with contextlib.suppress(OSError, MmlabError):  # a cache that cannot be written is only slow
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(entry).encode())


def recall(server: Server, question: list[Any]) -> dict[str, Any] | None:
    if server.family.has_formula or not server.model.folder:
        return None
    try:
        entry: dict[str, Any] = json.loads(_path(server, question).read_bytes())
    except (OSError, ValueError):
        return None
    is_same = server.transformers is None or str(server.transformers) == entry["transformers"]
    return entry if is_same else None


def real_finding(server: Server, outcome: Outcome, error: str | None) -> Finding:
    """Return a real release's failure, with the catalogue's cause if it knows the message."""
    details: dict[str, Any] = {"outcome": outcome, "error": error, "how": "real vLLM"}
    release = server.release.name
    if outcome == "hang":
        return finding("encoder-hang", say("real.hangs", release=release), **details)
    message = say("real.fails", release=release, error=redact(error or "")[:300])
    return next(known_errors(error or "", **details), finding("unknown-error", message, **details))
