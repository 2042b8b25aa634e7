"""What a standalone notebook carries. tests/e2e/test_installs.py runs such notebooks."""

import json
import lzma
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import nbformat
import pytest

import mmlab
from mmlab.cli import main
from mmlab.portable import cell, notebooks, package
from mmlab.reports import documents
from scripts.notebooks import NOTEBOOKS, tracked_samples_and_notebooks

ROOT = Path(__file__).parents[2]
NEEDS_A_CLONE = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git clone")


@pytest.fixture(autouse=True)
def small_package(monkeypatch):
    """Compressing the real one takes seconds."""
    for module in (notebooks, documents):
        monkeypatch.setattr(module, "packed", lambda with_notebooks: lzma.compress(b"stand-in"))


def git(*words, cwd=ROOT):
    return subprocess.check_output(["git", *words], cwd=cwd, text=True)


@NEEDS_A_CLONE
def test_every_tracked_file_of_the_package_is_carried():
    """If not, run `scripts/notebooks.py --stamp`, or add the new kind of file to package._CODE."""
    assert package.shipped_names() == tracked_samples_and_notebooks().splitlines()
    tracked = {*git("ls-files", "mmlab").split()} - {"mmlab/facts/models/README.md"}
    tracked |= {f"mmlab/{name}" for name in package.shipped_names()}
    assert {name for name in package.package_files(True) if "dist-info" not in name} == tracked


@pytest.mark.parametrize("with_git", [True, False])
def test_nothing_of_the_users_is_carried(tmp_path, with_git):
    for folder in ("mmlab", "data", "notebooks"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.pyc"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    secret = "my-made-up-secret"
    strays = ["data/mine.png", "data/cases/mine.json", "notebooks/Untitled.ipynb", "mmlab/.env"]
    strays += ["mmlab/notes.txt", "mmlab/.ipynb_checkpoints/a.py", "mmlab/__pycache__/a.pyc"]
    path = tmp_path / "notebooks" / NOTEBOOKS[0].name
    notebook = nbformat.read(path, as_version=4)
    notebook.cells[2].outputs.append(nbformat.v4.new_output("stream", text=secret))
    if with_git:
        git("init", "-q", cwd=tmp_path)
        git("add", ".", cwd=tmp_path)
        strays += ["mmlab/scratch.py", "mmlab/facts/mine.json"]
        notebook.cells[2].source += f"\nkey = '{secret}'"
    nbformat.write(notebook, path)
    for name in strays:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(secret)
    code = (
        "import sys, mmlab.portable.package as p; assert p.__file__.startswith(sys.argv[1])\n"
        "for name, data in p.package_files(True).items(): sys.stdout.buffer.write(name.encode() + data)"
    )
    carried = subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=tmp_path)
    assert f"mmlab/notebooks/{path.name}{{".encode() in carried
    assert [text for text in (secret, str(tmp_path), str(ROOT)) if text.encode() in carried] == []


def test_a_report_carries_the_samples_but_no_notebook():
    names = package.package_files(with_notebooks=False)
    assert "mmlab/data/house.png" in names
    assert not any(name.endswith(".ipynb") for name in names)


def test_lab_changes_only_the_set_up_and_the_links(command, tmp_path):
    status, answer = command("lab", tmp_path, "--standalone", "--no-open")
    assert (status, answer) == (0, {"copied": [path.name for path in NOTEBOOKS], "skipped": []})
    for path in NOTEBOOKS:
        plain, written = (nbformat.read(file, 4) for file in (path, tmp_path / path.name))
        nbformat.validate(written)
        assert written.cells[1].metadata == cell.folded()
        code = [[c for c in each.cells[2:] if c.cell_type == "code"] for each in (plain, written)]
        assert code[0] == code[1]
        prose = " ".join(c.source for c in written.cells if c.cell_type == "markdown")
        assert re.findall(r"\]\((?!#|https://)[^)]*\)", prose) == []
        listed = re.findall(r"(?m)^- `(.*?)`: .*\w", written.cells[-1].source)
        assert listed == [other.name for other in NOTEBOOKS if other != path]


def test_no_cell_relies_on_an_import_of_the_ordinary_set_up_cell(tmp_path):
    notebooks.copy_notebooks(tmp_path, standalone=True)
    undefined_names = [
        "check",
        "--no-cache",
        "--config",
        ROOT / "pyproject.toml",
        "--select",
        "F821",
    ]
    subprocess.run([sys.executable, "-m", "ruff", *undefined_names, tmp_path], check=True)


def test_lab_keeps_the_users_files_and_names_them(tmp_path, capsys):
    mine, link = tmp_path / NOTEBOOKS[0].name, tmp_path / NOTEBOOKS[1].name
    mine.write_text("mine")
    link.symlink_to(tmp_path / "gone")
    assert main(["lab", str(tmp_path), "--standalone", "--no-open"]) == 0
    assert f"left as they are: {mine.name}, {link.name}." in capsys.readouterr().out
    assert (mine.read_text(), (tmp_path / "gone").exists()) == ("mine", False)


def test_a_cut_package_gets_one_clear_error():
    with pytest.raises(RuntimeError, match="package in this cell is damaged"):
        exec(cell.carrying(cell.set_up_source(), lzma.compress(bytes(1000))[:-9]), {})


def test_a_standalone_report_differs_only_in_its_set_up_and_still_opens(command, tmp_path):
    request = mmlab.sample("guard4-square-image.json")
    assert command("diagnose", request, "--report", tmp_path / "bug.zip", "--standalone")[0] == 1
    with zipfile.ZipFile(tmp_path / "bug.zip") as archive:
        path = archive.extract("report.ipynb", tmp_path)
    report = mmlab.open_report(path)
    assert report.finding.code == "encoder-hang"
    carrying = json.loads(Path(path).read_bytes())["cells"]
    plain = json.loads(report.to_bytes(".ipynb"))["cells"]
    assert "PACKAGE = " in "".join(carrying[1]["source"])
    assert "".join(plain[1]["source"]) == cell.set_up_source()
    assert [c["source"] for c in carrying[2:]] == [c["source"] for c in plain[2:]]
    with pytest.raises(mmlab.MmlabError, match="Only a notebook can carry mmlab"):
        report.save(tmp_path / "bug.md", standalone=True)
    assert not (tmp_path / "bug.md").exists()


@pytest.mark.parametrize("more", [[], ["--report", "bug.md"]])
def test_the_flag_needs_a_notebook_to_go_into(command, more):
    status, message = command("diagnose", "vllm serve gemma3", "--standalone", *more)
    assert (status, "ends in .ipynb or .zip" in message) == (2, True)
