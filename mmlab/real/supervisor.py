"""Runs a command, and ends its whole process group when the parent exits in any way.

This is a script. Its stdin is a pipe from the parent, which the system closes even on SIGKILL.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys


def _signal_group(child: "subprocess.Popen[bytes]", signal_number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal_number)


def main(command: list[str]) -> int:
    parent = os.getppid()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"OSError: cannot run {command[0]}: {error.strerror}")
        return 127
    try:
        # A fork of the parent can hold the pipe open, so the parent's id is watched too.
        while child.poll() is None and os.getppid() == parent:
            if select.select([sys.stdin], [], [], 0.1)[0]:
                break
    finally:
        _signal_group(child, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(8)
        _signal_group(child, signal.SIGKILL)
    return child.wait()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
