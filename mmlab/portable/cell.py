"""The set-up cell, which is the first code cell of every notebook and of every report."""

import base64
import json
from collections.abc import Sequence
from typing import Any

_INSTALL = """\
# @title Set-up: installs what this notebook needs
import importlib.util
import subprocess
import sys
from pathlib import Path

SOURCE = ""  # mmlab's wheel, clone or "git+https://..." URL, unless it is beside this notebook
if not getattr(importlib.util.find_spec("mmlab"), "origin", None):
    clones = [path for path in (Path("mmlab"), Path("..")) if (path / "mmlab/__init__.py").exists()]
    nearby = [Path(SOURCE)] if SOURCE else [*Path().glob("mmlab-*.whl"), *clones]
    if not nearby:
        raise RuntimeError(
            "mmlab is not installed. Put its wheel beside this notebook or set SOURCE. "
            "A notebook that was written with --standalone needs neither."
        )
    source = SOURCE if "://" in SOURCE else nearby[0].expanduser().resolve()
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", source], check=True)
    sys.modules.pop("mmlab", None)
    importlib.invalidate_caches()"""
# The imports keep the long lines out of a traceback's context.
_UNPACK = '''\
# @title Set-up: unpacks mmlab, which this notebook carries, and installs what it needs
PACKAGE = """{package}"""
import base64, io, lzma, runpy, tempfile, zipfile

try:
    archive = zipfile.ZipFile(io.BytesIO(lzma.decompress(base64.b64decode(PACKAGE))))
except (ValueError, lzma.LZMAError):
    raise RuntimeError("The package in this cell is damaged. Get the notebook again.") from None
archive.extractall(unpacked := tempfile.mkdtemp(prefix="mmlab-"))
runpy.run_path(f"{{unpacked}}/mmlab/portable/activate.py")
del PACKAGE, archive, unpacked'''
_FOR_MODELS = "\n\nimport mmlab  # noqa: E402\n\nmmlab.set_up("
# An editor struggles with one huge line, and a viewer that does not fold shows every line.
_LINE_LENGTH = 200_000


def folded() -> dict[str, Any]:
    """Return the metadata that folds a cell on Colab and in JupyterLab."""
    return {"cellView": "form", "jupyter": {"source_hidden": True}}


def set_up_source(models: Sequence[str] = ()) -> str:
    """Return the cell for a notebook that runs these models. With none, it imports nothing."""
    return f"{_INSTALL}{_FOR_MODELS}{', '.join(map(json.dumps, models))})" if models else _INSTALL


def is_set_up(source: str) -> bool:
    return source.startswith("# @title Set-up")


def carrying(source: str, package: bytes) -> str:
    """Return a set-up cell that unpacks `package` instead of looking for mmlab."""
    text = base64.b64encode(package).decode()
    lines = (text[start : start + _LINE_LENGTH] for start in range(0, len(text), _LINE_LENGTH))
    _, call, arguments = source.partition(_FOR_MODELS)
    return _UNPACK.format(package="\n".join(lines)) + call + arguments
