"""`mmlab.set_up`, on a described runtime and a hub on loopback. Every token here is made up."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

import mmlab
from mmlab.core import packages
from mmlab.core.errors import require
from mmlab.portable.cell import set_up_source

GEMMA, GUARD = "google/gemma-3-4b-it", "meta-llama/Llama-Guard-4-12B"
GATED = {"X-Error-Code": "GatedRepo"}
GRANTED = (200, {"ETag": "1", "X-Repo-Commit": "0" * 40, "Content-Length": "1"})
ANSWERS = {
    None: (401, GATED),
    "hf_revoked": (401, {"X-Error-Message": "Invalid credentials in Authorization header"}),
    "hf_narrow": (403, {}),
    "hf_new": (403, GATED),
    "hf_good": GRANTED,
    "hf_outage": (400, {}),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        status, headers = ANSWERS[token]
        if token == "hf_good" and GUARD in self.path:
            status, headers = ANSWERS["hf_new"]
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.setenv(name, "")
        yield
        server.shutdown()


@pytest.fixture(autouse=True)
def runtime(monkeypatch):
    """The installed versions can be changed, and pip's calls are noted instead of being run."""
    runtime = SimpleNamespace(versions={}, calls=[], error="")
    installed = packages.installed_version

    def pip(command, **_):
        with open(command[command.index("--constraint") + 1]) as pins:
            runtime.calls.append((command[command.index("--constraint") + 2 :], pins.read()))
        return SimpleNamespace(returncode=bool(runtime.error), stderr=runtime.error)

    monkeypatch.setattr(
        packages, "installed_version", lambda n: runtime.versions.get(n, installed(n))
    )
    monkeypatch.setattr(packages, "subprocess", SimpleNamespace(run=pip))
    return runtime


@pytest.mark.parametrize(
    ("token", "advice"),
    [
        ("", f"Accept the terms at https://huggingface.co/{GEMMA}, create a read token"),
        ("hf_revoked", "does not accept your token"),
        ("hf_narrow", "allow your token to read public gated repositories"),
        ("hf_new", f"Accept the terms at https://huggingface.co/{GEMMA} with your token's account"),
        ("hf_good", f"You have access to {GEMMA}."),
        ("hf_outage", "was not checked"),
    ],
)
def test_each_answer_of_the_hub_gets_its_advice(hub, monkeypatch, capsys, token, advice):
    monkeypatch.setenv("HF_TOKEN", token)
    mmlab.set_up("gemma3")
    printed = capsys.readouterr().out
    assert (advice in printed, "hf_" in printed) == (True, False)
    assert ("You have access" in printed) == (token == "hf_good")


def test_offline_there_is_no_verdict(hub, monkeypatch, capsys):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    mmlab.set_up(GEMMA)
    assert "was not checked" in capsys.readouterr().out


def test_a_colab_secret_that_is_added_or_replaced_later_is_used(hub, monkeypatch, capsys, tmp_path):
    secrets = {}
    colab = SimpleNamespace(userdata=SimpleNamespace(get=secrets.__getitem__))
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    mmlab.set_up(GEMMA, GUARD)
    (line,) = capsys.readouterr().out.splitlines()
    assert f"No access to {GEMMA} and {GUARD}" in line
    assert ("secret HF_TOKEN" in line, "hf auth" in line) == (True, False)
    for secrets["HF_TOKEN"] in ("hf_revoked", "hf_good\n"):
        mmlab.set_up(GEMMA, GUARD)
    revoked, gemma, guard = capsys.readouterr().out.splitlines()
    assert "does not accept your token" in revoked
    assert gemma == f"You have access to {GEMMA}."
    assert guard.startswith(f"No access to {GUARD} yet")
    assert list(tmp_path.iterdir()) == []

    monkeypatch.setenv("HF_TOKEN", "hf_narrow")  # the user's own choice wins, as in huggingface_hub
    mmlab.set_up()
    assert os.environ["HF_TOKEN"] == "hf_narrow"


@pytest.mark.skipif(sys.platform != "linux", reason="bitsandbytes is only required on Linux")
@pytest.mark.parametrize("has_gpu", [True, False])
def test_a_gpu_gets_bitsandbytes_around_the_torch_that_is_there(runtime, monkeypatch, has_gpu):
    monkeypatch.setattr("torch.cuda.is_available", lambda: has_gpu)
    runtime.versions = {"bitsandbytes": None, "num2words": None, "torchvision": None}
    runtime.versions |= {"torch": "2.11.0+cu128", "numpy": "2.1.3", "ipywidgets": "7.7.1"}
    mmlab.set_up()
    ((wanted, pins),) = runtime.calls
    assert wanted == ["bitsandbytes>=0.46"] * has_gpu + ["num2words>=0.5.14"]
    assert {"torch==2.11.0+cu128", "numpy==2.1.3", "ipywidgets==7.7.1"} <= {*pins.split()}


def test_a_complete_runtime_starts_no_installer(runtime):
    mmlab.set_up()
    assert runtime.calls == []


def test_an_old_torch_is_named_and_left_alone(runtime, capsys):
    runtime.versions = {"torch": "2.4.0"}
    mmlab.set_up()
    assert "needs torch>=2.6 (this is 2.4.0)" in capsys.readouterr().out
    assert runtime.calls == []


def test_a_failed_install_is_explained_and_the_notebook_goes_on(runtime, capsys):
    runtime.versions, runtime.error = {"peft": "0.1"}, "ERROR: No matching distribution"
    mmlab.set_up()
    assert "Could not install peft." in capsys.readouterr().out


def test_a_missing_package_is_named_with_a_command_that_needs_no_clone(runtime, monkeypatch):
    runtime.versions = {"peft": None}
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(mmlab.MmlabError, match=r"pip install peft$"):
        require("peft", "transformers")


def test_the_cell_of_a_notebook_without_a_model_does_not_even_import_mmlab():
    code = f"{set_up_source()}\nprint({{'mmlab', 'torch', 'huggingface_hub'}} & {{*sys.modules}})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
