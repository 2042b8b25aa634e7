"""Finds what ships with mmlab: the tables in mmlab/facts/, the samples and the notebooks."""

import json
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from mmlab.core.errors import MmlabError, clip

_PACKAGE = Path(__file__).parents[1]
FOLDER = _PACKAGE / "facts"


def shipped(folder: str) -> Path:
    """Return `data` or `notebooks`: inside the package in a wheel, and beside it in a clone."""
    return _PACKAGE / folder if (_PACKAGE / folder).is_dir() else _PACKAGE.parent / folder


def sample(name: str) -> Path:
    """Return the path of a sample request, image, model folder or recording, by name.

    >>> mmlab.sample("house.png").is_file()
    True
    """
    files = {path.name: path for path in sorted(shipped("data").rglob("*"))}
    if name not in files:
        raise MmlabError(f"There is no sample {clip(name)}. Choose from: {', '.join(files)}.")
    return files[name]


@cache
def read_facts(name: str) -> Any:
    """Return the contents of a JSON or TOML file in facts/. Callers must not change them."""
    text = (FOLDER / name).read_text("utf-8")
    return json.loads(text) if name.endswith(".json") else tomllib.loads(text)
