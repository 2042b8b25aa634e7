"""Copies the notebooks to a folder, as they are or each with the package inside."""

import json
import os
import re
from pathlib import Path
from typing import Any

from mmlab.core.errors import MmlabError
from mmlab.core.facts import shipped
from mmlab.core.storage import write_atomically
from mmlab.portable import cell
from mmlab.portable.package import packed, shipped_names

_LINK_TO_A_FILE = re.compile(r"\[([^\[\]]+)\]\((?!#|\w+:)(?:\.\./)?([^()#\s]+\.\w+)(?:#[^()]*)?\)")
_OTHER_NOTEBOOKS = """\
## The other notebooks
This file carries them too. To write them beside it, run `!mmlab lab . --standalone --no-open` in \
a new cell. On Colab, download one from the Files panel, and open it with File > Upload notebook.
"""


def shipped_notebooks() -> list[Path]:
    """Return the notebooks in the order of their numbers."""
    paths = shipped("notebooks").glob("*.ipynb")
    return sorted(paths, key=lambda path: (path.name.partition("-")[0].zfill(9), path.name))


def _read(path: Path) -> Any:
    try:
        notebook = json.loads(path.read_bytes())
        for entry in notebook["cells"]:
            entry["source"] = "".join(entry["source"])
    except (ValueError, KeyError, TypeError) as error:
        raise MmlabError(f"{path} is not a notebook. Restore it or remove it.") from error
    return notebook


def _question(path: Path) -> str:
    return str(_read(path)["cells"][0]["source"].partition("\n")[0].lstrip("# "))


def _in_words(link: re.Match[str]) -> str:
    """Return what replaces a link to a file that will not be beside the notebook."""
    text, target = link.groups()
    if target.endswith(".ipynb"):
        return f"{text} (listed at the end)"
    return f"{text} (`{target}` in mmlab's repository)"


def _standalone(path: Path, others: list[Path]) -> bytes:
    notebook = _read(path)
    set_up = next((entry for entry in notebook["cells"] if cell.is_set_up(entry["source"])), None)
    if set_up is None:
        raise MmlabError(f"{path} has lost its set-up cell. Restore the notebook.")
    source = cell.carrying(set_up["source"], packed(with_notebooks=True))
    set_up.update(source=source, metadata=cell.folded())
    for entry in notebook["cells"]:
        if entry["cell_type"] == "markdown":
            entry["source"] = _LINK_TO_A_FILE.sub(_in_words, entry["source"])
    rows = [f"- `{other.name}`: {_question(other)}" for other in others]
    index = {"cell_type": "markdown", "id": "other-notebooks", "metadata": {}}
    notebook["cells"].append(index | {"source": "\n".join([_OTHER_NOTEBOOKS, *rows])})
    return json.dumps(notebook, indent=1, ensure_ascii=False).encode() + b"\n"


def copy_notebooks(folder: Path, standalone: bool) -> tuple[list[str], list[str]]:
    """Copy the notebooks, and return the names that were written and those that already existed."""
    notebooks = shipped_notebooks()
    if standalone:
        listed = shipped_names()
        notebooks = [path for path in notebooks if f"notebooks/{path.name}" in listed]
    if not notebooks:
        raise MmlabError("This copy of mmlab has no notebooks. A report carries only the package.")
    folder.mkdir(parents=True, exist_ok=True)
    copied, skipped = [], []
    for path in notebooks:
        if os.path.lexists(folder / path.name):
            skipped.append(path.name)
            continue
        others = [other for other in notebooks if other != path]
        data = _standalone(path, others) if standalone else path.read_bytes()
        write_atomically(folder / path.name, data)
        copied.append(path.name)
    return copied, skipped
