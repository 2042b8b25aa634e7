"""mmlab away from its checkout: from a wheel, from a git URL, and among Colab's versions."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import uv

import mmlab
from scripts.notebooks import NOTEBOOKS, WIDGET, number_of
from tests.support.colab import COLAB, COLAB_MODELS, environment, in_kernel_of, run
from tests.support.notebooks import FINDINGS, shown

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(uv.find_uv_bin(), "build", "--wheel", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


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
        refused = subprocess.run(
            [bin_ / "python", *words], capture_output=True, text=True, cwd=tmp_path
        )
        assert f'"{extra}" extra' in refused.stderr


MOVE_CONTROLS = """
import io, ipywidgets, IPython, PIL.Image, mmlab
assert (ipywidgets.__version__, IPython.__version__) == ("7.7.1", "7.34.0")
assert "site-packages" in mmlab.__file__
explorer = mmlab.explore(mmlab.budget((4000, 4000), "guard4", vllm="0.9.2", gpu="A100"))
explorer.controls["gpu"].value = "H100"
assert explorer.result.outcome == "ok"
PIL.Image.new("RGB", (700, 300)).save(file := io.BytesIO(), "PNG")
upload = {"_counter": 1, "metadata": [{"name": "a.png"}], "data": [file.getbuffer()]}
explorer.controls["upload"].set_state(upload)
assert explorer.result.cost.grid == (1, 3)
explorer.page.open()
explorer.page.script.set_state({"loaded": True})
explorer.controls["width"].value = 1000
assert explorer.result.images[0].pixels().size == (1000, 300)
explorer
"""


def colab_session(tmp_path, wheel, packages, notebooks, monkeypatch):
    bin_ = environment(tmp_path / "env", *packages)
    shutil.copy(wheel, tmp_path)  # "uploaded"; the first set-up cell installs it

    def versions():
        return set(run(bin_ / "python", "-m", "pip", "freeze").splitlines())

    before = versions()
    executed = [in_kernel_of(bin_, path, tmp_path, monkeypatch) for path in notebooks]
    assert before < versions()
    for path, notebook in zip(notebooks, executed, strict=True):
        assert all(finding in shown(notebook) for finding in FINDINGS[str(number_of(path))])
    return bin_, executed


def test_the_notebooks_among_colabs_versions(tmp_path, wheel, monkeypatch):
    bin_, executed = colab_session(
        tmp_path, wheel, COLAB, [*NOTEBOOKS[:3], *NOTEBOOKS[4:6]], monkeypatch
    )
    assert all(WIDGET in shown(notebook) for notebook in executed)
    # Without torch, as without a network, the recording answers and says so.
    assert "recorded · HuggingFaceTB/SmolLM2-135M-Instruct (stand-in)" in shown(executed[2])
    assert "measured ·" not in shown(executed[2])

    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(MOVE_CONTROLS)]),
        tmp_path / "move.ipynb",
    )
    assert WIDGET in shown(in_kernel_of(bin_, tmp_path / "move.ipynb", tmp_path, monkeypatch))

    report = mmlab.report(mmlab.diagnose(mmlab.sample("guard4-square-image.json"))).save(
        tmp_path / "bug.ipynb"
    )
    stored, again = nbformat.read(report, 4), in_kernel_of(bin_, report, tmp_path, monkeypatch)
    assert stored.cells[-1].outputs[0].data == again.cells[-1].outputs[0].data


@pytest.mark.slow
def test_the_model_notebooks_on_colabs_torch(tmp_path, wheel, monkeypatch):
    _, executed = colab_session(tmp_path, wheel, COLAB + COLAB_MODELS, NOTEBOOKS[2:4], monkeypatch)
    assert all("measured ·" in shown(notebook) for notebook in executed)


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
