"""Keeps a release imported, and runs one server for each connection to its socket.

Usage: listener.py PATCHED_FILES_AS_JSON. A connection sends a deployment and then requests, one
JSON value a line, and gets one line back for each. A deployment may instead name a "script", whose
function `answer` is called with it in place of the server. What that returns is the only reply.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import Any

from api_server import prepare, run_deployment
from machine import find

_IMPORTED = Path("imported.txt")


def _preload(architectures: list[str]) -> None:
    """Import what a server needs before forking, so that later servers start faster."""
    registry = find("ModelRegistry", "model_executor.models")
    for name in architectures:
        if name in registry.models:
            with contextlib.suppress(Exception):  # the server will report the error
                registry.models[name].load_model_cls()
    for name in _IMPORTED.read_text().split() if _IMPORTED.exists() else ():
        if name not in sys.modules and name.startswith(("vllm.", "transformers.", "torch.")):
            with contextlib.suppress(Exception):
                importlib.import_module(name)


def _serve(connection: socket.socket) -> None:
    with connection, connection.makefile("rb") as lines:
        deployment = json.loads(lines.readline())
        _preload(deployment["architectures"])
        gc.freeze()  # or each fork's collector would copy most of this process's memory
        if os.fork():
            return
        gc.enable()

        def reply(answer: dict[str, Any]) -> None:
            if "outcome" not in answer:  # the first reply: start-up has imported everything
                _IMPORTED.write_text("\n".join(sys.modules))
            connection.sendall(json.dumps(answer).encode() + b"\n")

        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if "script" not in deployment:
            run_deployment(deployment, map(json.loads, lines), reply)
        try:
            reply(runpy.run_path(deployment["script"])["answer"](deployment))
        except BaseException:
            reply({"could_not_run": traceback.format_exc()[-1500:]})
        finally:
            os._exit(0)


def main() -> None:
    gc.disable()  # this process only imports, and searching for garbage is a quarter of that time
    prepare(json.loads(sys.argv[1]))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # a finished server leaves no zombie
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("binding")
        listener.listen()
        os.rename("binding", "socket")  # so that it accepts connections as soon as it appears
        while True:
            _serve(listener.accept()[0])


if __name__ == "__main__":
    main()
