"""Python environments other than the project's, above all one with Colab's package versions."""

import json
import os
import subprocess
import sys

import uv

from scripts.notebooks import execute
from tests.support import assets

COLAB = [
    "ipywidgets==7.7.1",
    "ipython==7.34.0",
    "ipykernel==6.17.1",
    "numpy==2.1.3",
    "matplotlib==3.10.0",
    "pip",
]
# Colab has these too, in releases of early 2026. It lacks av, detect-secrets, pyjson5, rapidfuzz,
# tree-sitter and uv. lazy-loader is left out so that mmlab cannot even be imported at first.
COLAB_LIBRARIES = [
    "anywidget==0.9.21",
    "huggingface-hub==1.4.1",
    "nbformat==5.10.4",
    "openai==2.23.0",
    "pandas==2.2.*",
    "pillow==11.3.0",
    "psutil==5.9.5",
    "pydantic==2.12.3",
    "tokenizers==0.22.2",
    "traitlets==5.7.1",
]
COLAB_MODELS = ["torch==2.11.0", "torchvision==0.26.0", "transformers==5.15.0", "accelerate"]
# Children must not import this checkout. uv compiles nothing, so each would recompile its imports.
CLEAN = {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""}


def run(*command, **options):
    """Run a command that must succeed, without this checkout on its path. Return its output."""
    options.setdefault("env", os.environ | CLEAN)
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment(folder, *packages):
    """Create a virtual environment with these packages, and return its bin folder."""
    python = os.environ.get("COLAB_PYTHON", sys.executable)
    run(uv.find_uv_bin(), "venv", "--python", python, folder)
    try:
        run(uv.find_uv_bin(), "pip", "install", "--python", folder, *packages)
    except AssertionError as error:
        assets.unavailable("packages", error)
    return folder / "bin"


def in_kernel_of(bin_, path, folder, monkeypatch, **env):
    """Run a notebook in `folder` on another environment's Python, with `env` set in the kernel."""
    spec = bin_.parent / "jupyter" / "kernels" / "python3"
    spec.mkdir(parents=True, exist_ok=True)
    argv = [str(bin_ / "python"), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(
        json.dumps({"argv": argv, "display_name": "colab", "language": "python"})
    )
    monkeypatch.setenv("JUPYTER_PATH", str(bin_.parent / "jupyter"))
    return execute(path, folder, **CLEAN | env)
