"""What advice can say about a model that is known only by name."""

import re
from typing import NamedTuple

from mmlab.core.facts import read_facts


class Hint(NamedTuple):
    """An entry of facts/models/hints.toml, which explains the fields."""

    name_pattern: str
    marker: str
    setting: str = ""
    pad: str = ""


def hint_for(*names: str) -> Hint | None:
    """Return the hint for the first name that has one. A name may also be a traceback's files."""
    for name in names:
        for entry in read_facts("models/hints.toml")["hint"]:
            if re.search(entry["name_pattern"], name, re.IGNORECASE):
                return Hint(**entry)
    return None
