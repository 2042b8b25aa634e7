"""Downloads of a model's files, by the real client from a mock hub on loopback."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mmlab.core.messages import say

TOKEN = "hf_made_up"
CONFIG = b'{"model_type": "gemma3"}'
COMMIT = "0" * 40
# The client reads its settings when it is imported, so it needs a process of its own.
CLIENT = """
import json, os, pathlib, time
from mmlab.models.files import download_folder

def ask(name):
    answer = download_folder(name, False)
    return answer if isinstance(answer, str) else os.listdir(answer)

names = ("google/open", "meta-llama/open", "google/gated", "a/missing", "a/forbidden", "a/hangs-up")
answers = {name: ask(name) for name in names}
answers["a/flaky"] = [ask("a/flaky"), ask("a/flaky")]
later = time.monotonic() + 600
time.monotonic = lambda: later
answers["a/flaky"].append(ask("a/flaky"))
ask("google/gated")
pathlib.Path(os.environ["HF_HOME"], "token").write_text(os.environ["LOGIN"])
answers["after login"] = ask("google/gated")
print(json.dumps(answers))
"""


class Hub(BaseHTTPRequestHandler):
    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        self.server.paths.append(self.path)
        if "hangs-up" in self.path:
            return
        if "gated" in self.path and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply(401, X_Error_Code="GatedRepo")
        elif "missing" in self.path:
            self.reply(401, X_Error_Code="RepoNotFound")
        elif "forbidden" in self.path or sum("flaky" in path for path in self.server.paths) == 1:
            self.reply(403)
        elif "/tree/" in self.path:
            file = {"type": "file", "path": "config.json", "size": len(CONFIG), "oid": "1" * 40}
            self.reply(200, json.dumps([file]).encode())
        elif self.path.startswith("/api/"):
            model = {"id": "model", "sha": COMMIT, "siblings": [{"rfilename": "config.json"}]}
            self.reply(200, json.dumps(model).encode())
        else:
            self.reply(200, CONFIG, ETag="1" * 40, X_Repo_Commit=COMMIT)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.paths = []
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("HF_", "HUGGING"))
        }
        env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path_factory.mktemp("hub")),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
            "LOGIN": TOKEN,
        }
        run = subprocess.run(
            [sys.executable, "-c", CLIENT], env=env, capture_output=True, text=True
        )
        hub.shutdown()
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


@pytest.mark.parametrize("name", ["google/open", "meta-llama/open"])
def test_an_open_model_needs_no_token_whoever_owns_it(answers, name):
    assert answers[name] == ["config.json"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("google/gated", say("models.gated")),
        ("a/missing", say("models.not-on-hub")),
        ("a/forbidden", say("models.hub-refuses", status=403)),
        ("a/hangs-up", say("models.hub-unreachable")),
    ],
)
def test_the_reason_for_missing_files_is_the_hubs_own_answer(answers, name, reason):
    assert answers[name] == reason


def test_a_login_takes_effect_at_once(answers):
    assert answers["after login"] == ["config.json"]


def test_a_failure_is_remembered_only_for_a_while(answers):
    refusal = say("models.hub-refuses", status=403)
    assert answers["a/flaky"] == [refusal, refusal, ["config.json"]]
