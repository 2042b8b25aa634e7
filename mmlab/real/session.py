"""Keeps a release imported in a child process, along with the most recently used servers."""

import atexit
import json
import re
import select
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmlab.core.errors import MmlabError
from mmlab.core.facts import sample
from mmlab.core.progress import Report
from mmlab.real.child import Child, child_environment
from mmlab.real.install import FrontEnd

HARNESS = Path(__file__).with_name("harness")
_SILENCE_SECONDS = 600
_IDLE_SECONDS = 900  # a warm release takes about 1.5 GB
_WARM_SERVERS = 3


def _patched_files(release: FrontEnd, scratch: Path) -> dict[str, str]:
    """Apply the shipped patch to copies of the files that it changes. Return them by module."""
    patch = sample("gemma3-newlines.patch")
    names = re.findall(r"(?m)^\+\+\+ b/(\S+)", patch.read_text())
    for name in names:
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(release.path[-2] / name, scratch / name)
    tool = ["git", "apply"] if shutil.which("git") else ["patch", "-p1", "-F0", "-i"]
    if subprocess.run([*tool, patch], cwd=scratch, capture_output=True, check=False).returncode:
        raise MmlabError("Could not run: the patch does not apply to this release. Use 0.36.0.")
    return {name.removesuffix(".py").replace("/", "."): str(scratch / name) for name in names}


def _exchange(
    connection: socket.socket, message: Any, activity: str, report: Report
) -> dict[str, Any]:
    """Send a line of JSON, and return the reply."""
    line, deadline = b"", time.monotonic() + _SILENCE_SECONDS
    connection.sendall(json.dumps(message).encode() + b"\n")
    while not line.endswith(b"\n"):
        if time.monotonic() > deadline:
            raise MmlabError(f"Could not run: vLLM did not respond for {_SILENCE_SECONDS} s.")
        if not select.select([connection], [], [], 0.25)[0]:
            report(activity, None)
        elif chunk := connection.recv(1 << 20):
            line += chunk
        else:
            raise ConnectionError
    answer: dict[str, Any] = json.loads(line)
    return answer


def require_run(answer: dict[str, Any]) -> dict[str, Any]:
    """Return a reply, or raise if the harness or the environment failed."""
    if "could_not_run" in answer:
        raise MmlabError(f"Could not run: {answer['could_not_run']}")
    return answer


class Session:
    """The harness running in one release, and the connections to its servers."""

    def __init__(self, release: FrontEnd, patched: bool) -> None:
        self.key = (release, patched)
        self._scratch = tempfile.TemporaryDirectory(prefix="mmlab-")
        self.folder = Path(self._scratch.name)
        # By deployment, as JSON: each running server's connection, and its first reply.
        self._connections: dict[str, socket.socket] = {}
        self._started: dict[str, dict[str, Any]] = {}
        self._answers: dict[str, dict[str, Any]] = {}
        variables = {
            "PYTHONPATH": ":".join(map(str, release.path)),
            "HF_HOME": str(self.folder / "hub"),
            "VLLM_CACHE_ROOT": str(self.folder / "cache"),
        }
        # Without bytecode, torch and vLLM are recompiled at each start, which doubles its time.
        dropped = ("VLLM_", "HF_TOKEN", "HUGGING_FACE_", "PYTHONDONTWRITEBYTECODE")
        patches = json.dumps(_patched_files(release, self.folder) if patched else {})
        command = [release.python, HARNESS / "listener.py", patches]
        self.child = Child(command, child_environment(variables, dropped), self.folder)

    def _connect(self, report: Report) -> socket.socket:
        while not (self.folder / "socket").exists():
            if self.child.wait(0.1) is not None:
                raise MmlabError(f"Could not run: {self.child.cause()}")
            report("Importing vLLM", None)
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(self.folder / "socket"))
        return connection

    def ask(self, script: Path, deployment: dict[str, Any], report: Report) -> dict[str, Any]:
        """Return what a script's function `answer` says of a deployment, in a fork of its own."""
        question = deployment | {"script": str(script)}
        key = json.dumps(question)
        if key not in self._answers:
            with self._connect(report) as connection:
                self._answers[key] = _exchange(connection, question, "Checking vLLM", report)
        return self._answers[key]

    def start(self, deployment: dict[str, Any], report: Report) -> dict[str, Any]:
        """Start a server, unless it is running, and return the settings that it resolved."""
        key = json.dumps(deployment)
        if key not in self._connections:
            if len(self._connections) == _WARM_SERVERS:
                oldest = next(iter(self._connections))
                self._connections.pop(oldest).close()
                self._started.pop(oldest, None)
            connection = self._connections[key] = self._connect(report)
            self._started[key] = _exchange(connection, deployment, "Starting vLLM", report)
        return self._started[key]

    def send(
        self, deployment: dict[str, Any], body: dict[str, Any], report: Report
    ) -> dict[str, Any]:
        """Send a request to a started server, and return what happened to it."""
        connection = self._connections[json.dumps(deployment)]
        return require_run(_exchange(connection, body, "Running vLLM", report))

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()
        self.child.close()
        self._scratch.cleanup()


class _Warm:
    """This process's only session. It ends with the process, or after a long idle time."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._session: Session | None = None
        self._timer = threading.Timer(_IDLE_SECONDS, self.close)

    def close(self) -> None:
        with self._lock:
            self._timer.cancel()
            if self._session:
                self._session.close()
            self._session = None

    @contextmanager
    def session(self, release: FrontEnd, patched: bool) -> Iterator[Session]:
        with self._lock:
            self._timer.cancel()
            last = self._session
            if last is None or last.key != (release, patched) or last.child.wait(0) is not None:
                self.close()
                last = self._session = Session(release, patched)
            try:
                yield last
            except ConnectionError:
                self.close()
                raise MmlabError(
                    "Could not run: vLLM's process died, most likely out of memory."
                ) from None
            except BaseException:  # a reply may still arrive, and the next caller would get it
                self.close()
                raise
            self._timer = threading.Timer(_IDLE_SECONDS, self.close)
            self._timer.daemon = True
            self._timer.start()


WARM = _Warm()
atexit.register(WARM.close)
