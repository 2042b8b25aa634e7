"""Reads the data files in mmlab/facts/."""

import json
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parents[1] / "facts"


@cache
def read_facts(name: str) -> Any:
    """Return the contents of a JSON or TOML file in facts/. Callers must not change them."""
    text = (FOLDER / name).read_text("utf-8")
    return json.loads(text) if name.endswith(".json") else tomllib.loads(text)
