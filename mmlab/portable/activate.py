"""Makes the copy of mmlab that a notebook has just unpacked the one that its kernel uses.

The set-up cell runs this file by its path, before mmlab or its dependencies can be imported.
An installed mmlab is left as it is.
"""

import atexit
import os
import runpy
import shlex
import shutil
import sys
from pathlib import Path

DIGEST_FILE = "digest.txt"


def _is_imported(folder: Path) -> bool:
    """Return whether the kernel already uses an identical copy, as when the cell is run again."""
    location = getattr(sys.modules.get("mmlab"), "__file__", None)
    if not location:
        return False
    digest = Path(location).parents[1] / DIGEST_FILE
    return digest.is_file() and digest.read_text() == (folder / DIGEST_FILE).read_text()


def _prepend(variable: str, folder: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, (str(folder), os.environ.get(variable))))


def _add_command(folder: Path) -> None:
    """Make `!mmlab` and `!python -m mmlab` run this copy."""
    command = folder / "bin" / "mmlab"
    command.parent.mkdir()
    command.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m mmlab "$@"\n')
    command.chmod(0o755)
    _prepend("PATH", command.parent)
    _prepend("PYTHONPATH", folder)


def activate(folder: Path) -> None:
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    if sys.version_info < (3, 11):  # noqa: UP036  (no installer has checked it)
        raise RuntimeError("mmlab needs Python 3.11 or later. Choose another kernel.")
    if _is_imported(folder):
        return
    packages = runpy.run_path(str(folder / "mmlab" / "core" / "packages.py"))
    packages["install"](packages["missing"]())
    for name in [name for name in sys.modules if name.partition(".")[0] == "mmlab"]:
        del sys.modules[name]
    sys.path.insert(0, str(folder))
    _add_command(folder)


if __name__ == "<run_path>":
    activate(Path(__file__).parents[2])
