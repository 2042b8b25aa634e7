"""mmlab away from its checkout: from a wheel, from a git URL, and carried by a notebook."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import uv

import mmlab
from mmlab.portable.notebooks import copy_notebooks
from mmlab.portable.package import package_files
from scripts.notebooks import MODELS, NOTEBOOKS, WIDGET, number_of
from tests.support.colab import CLEAN, COLAB, COLAB_LIBRARIES, environment, in_kernel_of, run
from tests.support.notebooks import FINDINGS, outputs_of, shown

ROOT = Path(__file__).parents[2]
# Without torch only notebook 3 has answers, from a recording. test_cards.py runs the models.
WITHOUT_TORCH = [path for path in NOTEBOOKS if number_of(path) not in MODELS.keys() - {3}]


def check_with_a_real_tokenizer(bin_, gemma_folder):
    case = mmlab.sample("gemma3-newline-merge.json")
    code = (
        f"import mmlab; print(mmlab.diagnose({str(case)!r}, model={str(gemma_folder)!r}).trace.ids)"
    )
    ids = mmlab.diagnose(case, model=gemma_folder).trace.ids
    assert run(bin_ / "python", "-I", "-c", code) == f"{ids}\n"


def test_the_base_install_from_a_git_url(tmp_path, gemma_folder):
    clone = tmp_path / "clone"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "test"],
    ):
        run("git", *words, cwd=clone)
    bin_ = environment(tmp_path / "env", f"mmlab @ git+{clone.as_uri()}")
    assert not re.search(
        r"(?m)^(torch|transformers|vllm)\b",
        run(uv.find_uv_bin(), "pip", "freeze", "--python", bin_ / "python"),
    )
    assert "2467" in run(bin_ / "mmlab", "cost", "guard4", "4000x4000", cwd=tmp_path)
    check_with_a_real_tokenizer(bin_, gemma_folder)  # on the newest of each dependency

    (tmp_path / "nb").mkdir()
    (tmp_path / "nb" / NOTEBOOKS[0].name).write_text("mine")
    copied = json.loads(run(bin_ / "mmlab", "lab", "nb", "--no-open", "--json", cwd=tmp_path))[
        "copied"
    ]
    assert copied == [path.name for path in NOTEBOOKS[1:]]
    assert (tmp_path / "nb" / NOTEBOOKS[0].name).read_text() == "mine"
    for words, extra in (
        (["-m", "mmlab", "lab"], "lab"),
        (["-c", "import mmlab; mmlab.load('gemma3')"], "transformers"),
    ):
        options = {"cwd": tmp_path, "env": os.environ | CLEAN}
        refused = subprocess.run(
            [bin_ / "python", *words], capture_output=True, text=True, **options
        )
        assert f'"{extra}" extra: pip install' in refused.stderr

    code = "from mmlab.portable.package import package_files; print(*package_files(True))"
    assert set(run(bin_ / "python", "-I", "-c", code).split()) == set(package_files(True))


@pytest.fixture(scope="module")
def colab(tmp_path_factory):
    """An environment without mmlab. The first notebook that runs installs what else it lacks."""
    return environment(tmp_path_factory.mktemp("colab") / "env", *COLAB, *COLAB_LIBRARIES)


@pytest.fixture(scope="module")
def standalone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standalone")
    copy_notebooks(folder, standalone=True)
    return folder


def versions(bin_):
    return set(run(uv.find_uv_bin(), "pip", "freeze", "--python", bin_ / "python").splitlines())


def run_cells(bin_, folder, monkeypatch, *sources):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / "cells.ipynb")
    return in_kernel_of(bin_, folder / "cells.ipynb", folder, monkeypatch)


def set_up_of(path):
    return nbformat.read(path, as_version=4).cells[1].source


@pytest.mark.parametrize("path", WITHOUT_TORCH, ids=lambda path: path.stem)
def test_a_standalone_notebook_runs_alone_among_colabs_packages(
    path, colab, standalone, tmp_path, monkeypatch
):
    before = versions(colab)
    notebook = in_kernel_of(colab, standalone / path.name, tmp_path, monkeypatch)
    assert before <= versions(colab)
    assert not any(line.startswith(("mmlab", "torch")) for line in versions(colab))
    assert all(finding in shown(notebook) for finding in FINDINGS[str(number_of(path))])
    assert WIDGET in shown(notebook)
    assert all(output.name == "stdout" for output in notebook.cells[1].outputs)
    if number_of(path) in MODELS:
        assert "google/gemma-3-4b-it" in notebook.cells[1].outputs[-1].text
        # Without torch, as without a network, the recording answers and says so.
        assert "recorded · HuggingFaceTB/SmolLM2-135M-Instruct (stand-in)" in shown(notebook)
        assert "measured ·" not in shown(notebook)
        assert "clone" not in shown(notebook)


def test_the_carried_copy_replaces_another_and_writes_the_other_notebooks(
    colab, standalone, tmp_path, monkeypatch
):
    (tmp_path / "mmlab").mkdir()
    (tmp_path / "mmlab" / "__init__.py").write_text("__version__ = '0.0.1'")
    set_up = set_up_of(standalone / NOTEBOOKS[0].name)
    index = nbformat.read(standalone / NOTEBOOKS[0].name, as_version=4).cells[-1].source
    notebook = run_cells(
        colab,
        tmp_path,
        monkeypatch,
        "import mmlab; print(mmlab.__version__)",
        set_up,
        "import mmlab as first; print(first.__version__, first.cost((4000, 4000), 'guard4').images[0].length)",
        set_up,
        "import mmlab; assert mmlab is first",
        re.search("`(!mmlab .*?)`", index)[1],
    )
    printed = [
        output.text.strip() for output in outputs_of(notebook) if "Installing" not in output.text
    ]
    assert printed[:2] == ["0.0.1", f"{mmlab.__version__} 2467"]
    assert printed[2].startswith(f"Copied {len(NOTEBOOKS)} standalone notebooks")
    assert all(
        set_up_of(tmp_path / path.name) == set_up_of(standalone / path.name) for path in NOTEBOOKS
    )


@pytest.mark.parametrize("is_standalone", [True, False])
def test_a_reports_notebook_runs_by_itself_or_beside_a_wheel(
    is_standalone, colab, tmp_path, monkeypatch, request
):
    report = mmlab.report(mmlab.diagnose(mmlab.sample("guard4-square-image.json")))
    path = report.save(tmp_path / "bug.ipynb", standalone=is_standalone)
    if not is_standalone:
        run(uv.find_uv_bin(), "build", "--wheel", "--out-dir", tmp_path, ROOT)
        request.addfinalizer(
            lambda: run(uv.find_uv_bin(), "pip", "uninstall", "--python", colab / "python", "mmlab")
        )
    before = versions(colab)
    stored, again = nbformat.read(path, 4), in_kernel_of(colab, path, tmp_path, monkeypatch)
    assert stored.cells[-1].outputs[0].data == again.cells[-1].outputs[0].data
    assert before <= versions(colab)


@pytest.mark.slow
def test_the_oldest_release_of_each_dependency(tmp_path):
    oldest = ("--resolution", "lowest-direct", f"{ROOT}[transformers]", "pytest>=8")
    files = [
        "tests/upstream/test_local_engine.py",
        "tests/unit/test_server_faults.py",
        "tests/views/test_explorers.py",
    ]
    bin_ = environment(tmp_path / "env", *oldest)
    assert " passed" in run(bin_ / "python", "-m", "pytest", *files, cwd=ROOT)


def test_the_readmes_examples(tmp_path, monkeypatch):
    text = (ROOT / "README.md").read_text()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(ROOT / "data")
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, {})
    commands = re.findall(r"(?m)^\$ \.venv/bin/(mmlab .*)\n((?:[^$`].*\n)*)", text)
    assert commands
    for line, expected in commands:
        done = subprocess.run(
            f"{sys.executable} -m {line}", shell=True, capture_output=True, text=True
        )
        assert all(each in done.stdout for each in expected.splitlines()), done
