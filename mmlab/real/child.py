"""A child process that cannot outlive this one, with its output kept in memory."""

import os
import re
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

from mmlab.core.errors import MmlabError
from mmlab.core.secrets import redact
from mmlab.read.log_lines import clean_line

# Regardless of the user's settings, vLLM reports no usage and communicates only on loopback.
VLLM_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
_EXCEPTION = re.compile(r"^[\w.]*(?:Error|Exception)\b.*|^.*\berror: .*")
_ECHOES = re.compile(r"Engine core initialization failed|root cause above|WorkerProc|EngineDead")


def child_environment(
    extra: Mapping[str, str] | None = None, without: tuple[str, ...] = ()
) -> dict[str, str]:
    """Return this process's environment for a child, so that it does not load our packages.

    Variables that start with a prefix in `without` are left out too.
    """
    dropped = ("PYTHONPATH", "PYTHONHOME", "MPLBACKEND", "VIRTUAL_ENV", *without)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    return {**inherited, "PYTHONUNBUFFERED": "1", **(extra or {}), **VLLM_ENVIRONMENT}


class Child:
    """A running command. Closing it ends the command and all of its descendants."""

    def __init__(
        self, command: Sequence[object], env: Mapping[str, str], cwd: Path | None = None
    ) -> None:
        if os.name != "posix":
            raise MmlabError("vLLM does not run on Windows. Use WSL.")
        supervisor = Path(__file__).with_name("supervisor.py")
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", supervisor, *map(str, command)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=env,
            cwd=cwd,
            start_new_session=True,  # so that Ctrl-C reaches only this process
        )
        self._lines: deque[str] = deque(maxlen=5000)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as stream:
            for line in stream:
                self._lines.append(line.decode(errors="replace").rstrip())

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def log(self) -> str:
        return redact("\n".join(self._lines.copy()))

    @property
    def last_line(self) -> str:
        return redact(clean_line(self._lines[-1])) if self._lines else ""

    def wait(self, seconds: float) -> int | None:
        """Return the exit status, or None if the command is still running after `seconds`."""
        try:
            status = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        self._reader.join(2)
        return status

    def finish(self, tick: Callable[[], None]) -> int:
        """Return the exit status, calling `tick` while waiting for it."""
        while (status := self.wait(0.25)) is None:
            tick()
        return status

    def cause(self) -> str:
        """Return the last error in the log that does not merely repeat an earlier one."""
        lines = [clean_line(line) for line in self.log.splitlines()]
        for index, line in reversed(list(enumerate(lines))):
            if _EXCEPTION.match(line) and not _ECHOES.search(line):
                details = lines[index + 1 : index + 3] if "validation error" in line else []
                return " ".join(part.strip() for part in [line, *details])[:1500]
        if self._process.returncode in (137, 247):
            return "it was killed, most likely because it ran out of memory"
        return " ".join(lines[-6:])[-1500:] or "it printed nothing"

    def close(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        self.wait(15)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
