"""Runs the notebooks and stores them with outputs that every viewer can show.

With --stamp it runs nothing: it writes the set-up cell into each notebook, and lists the samples
and notebooks that a standalone notebook carries.
"""

import base64
import io
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
import PIL.Image
from nbclient import NotebookClient

from mmlab.portable.cell import folded, is_set_up, set_up_source
from mmlab.portable.package import SHIPPED_LIST


def number_of(path: Path) -> int:
    """Return the number that a notebook's name starts with."""
    return int(path.name.partition("-")[0])


NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("[0-9]*.ipynb"), key=number_of)
_GEMMA, _GUARD = "google/gemma-3-4b-it", "meta-llama/Llama-Guard-4-12B"
MODELS = {3: [_GEMMA], 4: [_GEMMA, _GUARD], 7: [_GEMMA], 8: [_GEMMA]}  # that each notebook runs
WIDGET = "application/vnd.jupyter.widget-view+json"
# An explorer's id and style sheet, and the style sheet of a DataFrame.
_LIVE_ONLY = r' id="mmlab-saved-\w+"|<style>.*</style>$|<style scoped>[^<]*</style>'


def execute(path: Path, cwd: Path, **env: str) -> nbformat.NotebookNode:
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(
        notebook,
        timeout=900,
        record_timing=False,
        store_widget_state=False,
        coalesce_streams=True,
        resources={"metadata": {"path": str(cwd)}},
    )
    client.execute(
        env=os.environ | {"MMLAB_PROGRESS": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1"} | env
    )
    return notebook


def smaller(encoded: str) -> str:
    """A PNG in 256 colours, which takes a third of the room."""
    picture = PIL.Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB")
    picture.quantize(method=PIL.Image.Quantize.MAXCOVERAGE).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def plain(output: nbformat.NotebookNode) -> nbformat.NotebookNode:
    """With small pictures, and without what ties an explorer's saved view to a live widget."""
    data = output.get("data", {})
    if "image/png" in data:
        data["image/png"] = smaller(data["image/png"])
    if "text/html" in data:
        html = re.sub(_LIVE_ONLY, "", data["text/html"])
        data["text/html"] = re.sub(r'(?<=png;base64,)[^"]+', lambda png: smaller(png[0]), html)
    return output


def stamp(path: Path) -> None:
    """Write the set-up cell into a notebook, as its second cell."""
    notebook = nbformat.read(path, as_version=4)
    set_up = notebook.cells[1]
    if not is_set_up(set_up.source):
        sys.exit(f'The second cell of {path} must start with "# @title Set-up".')
    set_up.update(source=set_up_source(MODELS.get(number_of(path), ())), metadata=folded())
    nbformat.write(notebook, path)


def tracked_samples_and_notebooks() -> str:
    command = ["git", "ls-files", "data", "notebooks"]
    return subprocess.check_output(command, cwd=NOTEBOOKS[0].parents[1], text=True)


def refresh(path: Path, cwd: Path) -> None:
    stamp(path)
    notebook = execute(path, cwd)
    notebook.cells[1].outputs = []  # the set-up cell speaks only of this machine
    notebook.metadata.language_info = {"name": "python"}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [
                plain(each) for each in cell.outputs if WIDGET not in each.get("data", {})
            ]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    if "--stamp" in sys.argv:
        SHIPPED_LIST.write_text(tracked_samples_and_notebooks())
    for chosen in [Path(name) for name in sys.argv[1:] if name != "--stamp"] or NOTEBOOKS:
        print(chosen.name, flush=True)
        if "--stamp" in sys.argv:
            stamp(chosen)
            continue
        with tempfile.TemporaryDirectory() as scratch:
            refresh(chosen, Path(scratch))
