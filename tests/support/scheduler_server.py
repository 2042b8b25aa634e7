"""Serves Guard 4 on vLLM 0.9.2's real scheduler, without weights, and sends it other traffic.

`python -m tests.support.scheduler_server` records the probe that notebook 6 shows.
"""

import json
import socket
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import mmlab
from mmlab.core.messages import fixed
from mmlab.generate.engines.body import body_to_send, read_body
from mmlab.generate.engines.served import _free_port, _is_ready
from mmlab.models.registry import find_model
from mmlab.models.stand_in import write_folder
from mmlab.real.child import Child, child_environment
from mmlab.real.session import HARNESS
from tests.support.assets import real_vllm

GUARD = "meta-llama/Llama-Guard-4-12B"
SCRIPT = Path(__file__).with_name("scheduler_server_in_vllm.py")
SIXTEEN_TILES = [{"role": "user", "content": ["Is this all right to post?", (1024, 1024)]}]


@contextmanager
def scheduler_server():
    """Yield the server's URL."""
    release, port = real_vllm("0.9.2"), _free_port(None)
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        write_folder(find_model(GUARD), [], folder)
        variables = {
            "PYTHONPATH": ":".join(map(str, (HARNESS, *release.path))),
            "VLLM_CACHE_ROOT": scratch,
        }
        flags = [f"--model={folder}", f"--served-model-name={GUARD}", "--max-model-len=16384"]
        flags += ["--host=127.0.0.1", f"--port={port}", "--enforce-eager"]
        flags += ["--disable-mm-preprocessor-cache"]  # its other half is in the engine process
        environment = child_environment(variables, ("VLLM_", "PYTHONDONTWRITEBYTECODE"))
        child = Child([release.python, SCRIPT, *flags], environment, Path(scratch))
        try:
            while not _is_ready(url):
                assert child.wait(0.5) is None, child.log[-3000:]
            yield url
        finally:
            child.close()


@contextmanager
def open_requests(engine, request, count=1, api_key="", **settings):
    """Send requests as other clients would, and disconnect at the end without reading them."""
    prompt = body_to_send(read_body(request))
    body = json.dumps(prompt | settings | {"model": engine.model}).encode()
    head = (
        f"POST /v1/{'chat/' if 'messages' in prompt else ''}completions HTTP/1.1\r\n"
        f"Host: localhost\r\nAuthorization: Bearer {api_key}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    address = ("127.0.0.1", urlsplit(engine.url).port)
    connections = [socket.create_connection(address) for _ in range(count)]
    try:
        for connection in connections:
            connection.sendall(head.encode() + body)
        yield
    finally:
        for connection in connections:
            connection.close()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def complete(engine, tokens):
    body = {"model": engine.model, "prompt": "Hello", "max_tokens": tokens}
    with engine.post("/v1/completions", body) as reply:
        assert reply["usage"]["completion_tokens"] == tokens


def running_requests(engine):
    """Return the running gauge after one token, since 0.9.2 updates it only with a token."""
    complete(engine, 1)
    return engine.gauges()["num_requests_running"]


def record():
    serve = f"vllm serve {GUARD} --max-model-len 16384"
    with (
        scheduler_server() as url,
        mmlab.connect(url) as engine,
        open_requests(engine, SIXTEEN_TILES),
    ):
        wait_until(lambda: running_requests(engine) == 1)
        probe = mmlab.probe(url, SIXTEEN_TILES, serve=serve, gpu="A100")
    note = fixed("vLLM's real API server and scheduler ran on a CPU, around a stand-in model.")
    probe = replace(probe, basis=probe.basis.with_notes(note))
    mmlab.report(probe, keep_text=True).save(Path(__file__).parents[2] / "data/starved-probe.json")


if __name__ == "__main__":
    record()
