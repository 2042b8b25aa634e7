"""The notebooks as they are stored. test_browser.py and test_installs.py run them."""

import re
import subprocess
import sys

import nbformat
import pytest

import mmlab
from mmlab.portable.cell import set_up_source
from scripts.notebooks import MODELS, NOTEBOOKS, WIDGET, number_of
from tests.support.notebooks import FINDINGS, outputs_of, shown


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_stored_notebook_suits_every_viewer(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert path.stat().st_size < 1_000_000
    assert "widgets" not in notebook.metadata
    assert any("image/png" in output.get("data", {}) for output in notebook.cells[2].outputs)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    assert all(output.get("name") != "stderr" for output in outputs_of(notebook))
    assert all(finding in shown(notebook) for finding in FINDINGS[str(number_of(path))])
    for unwanted in (WIDGET, "<script", "<style", "it/s]", "site-packages/", ".cache", "/tmp/"):
        assert unwanted not in shown(notebook)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_every_notebook_has_the_folded_set_up_cell(path):
    """If not, run `scripts/notebooks.py --stamp`."""
    cell = nbformat.read(path, as_version=4).cells[1]
    assert cell.source == set_up_source(MODELS.get(number_of(path), ()))
    assert (cell.metadata.cellView, cell.metadata.jupyter.source_hidden) == ("form", True)


def test_the_set_up_cell_installs_a_clone_or_says_what_is_missing(tmp_path):
    """On a Python without mmlab. test_installs.py has it install a wheel for real."""
    show_pip = "import subprocess; subprocess.run = lambda words, check: print(words[-1])\n"
    command = [sys.executable, "-S", "-E", "-c", show_pip + set_up_source()]
    alone = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "mmlab is not installed. Put its wheel" in alone.stderr
    (tmp_path / "mmlab" / "mmlab").mkdir(parents=True)
    (tmp_path / "mmlab" / "mmlab" / "__init__.py").touch()
    beside = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert beside.stdout == f"{tmp_path / 'mmlab'}\n"


def test_notebook_6_saves_the_readers_bug_and_not_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cells, names = nbformat.read(NOTEBOOKS[5], as_version=4).cells, {}
    for cell in cells:
        if cell.cell_type == "code":
            exec(cell.source, names)
    assert [finding.code for finding in names["diagnosis"].findings] == ["encoder-hang"]
    instruction = re.search(r"run `(.*?save.*?)`", cells[-1].source)[1]

    paste_box = names["explorer"].controls["paste"]
    paste_box.value = "vllm serve google/gemma-3-4b-it --dtype half"
    exec(instruction, names)
    assert "Saved bug.zip (google/gemma-3-4b-it: dtype-refused)" in capsys.readouterr().err
    saved = mmlab.open_report("bug.zip")
    assert saved.results[0].deployment.model == "google/gemma-3-4b-it"
    assert saved.title == names["report"].title
    assert "dtype-refused" in names["report"]._repr_html_()

    paste_box.value = "asdf qwer"
    with pytest.raises(mmlab.MmlabError, match="There is no diagnosis"):
        names["report"].save("nothing.zip")
    assert not (tmp_path / "nothing.zip").exists()
