"""What a paste really sends and starts is recorded, and nothing is dropped or repaired in silence."""

import json
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import mmlab
from mmlab.read.case import read_case

MODEL = "google/gemma-3-4b-it"
SERVE = f"vllm serve {MODEL}"
BODY = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}]}
JSON = json.dumps(BODY)
URL = "http://localhost:8000/v1/chat/completions"
CURL = f"curl {URL} -H 'Content-Type: application/json'"
DOCKER = f"vllm/vllm-openai:v0.35.0 --model {MODEL}"


def read(*pastes, **arguments):
    return read_case(list(pastes), forgiving=True, **arguments)


def remarks(case):
    """Return all that the reader holds against the tick."""
    return [(f.code, f.severity) for f in case.input_findings] + ["unread"] * len(
        case.reading.unread
    )


@pytest.fixture(scope="module")
def server():
    """A loopback server that notes each request that it gets."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            received.append((self.command, self.path, self.headers, body))
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(b"{}")

        do_POST = do_GET = do_PUT = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{listener.server_port}", received
        listener.shutdown()


def is_json_object(data):
    try:
        return isinstance(json.loads(data), dict)
    except ValueError:
        return False


CHAT = "ROOT/v1/chat/completions"
HTTPX = f"import httpx, json\nbody = {BODY}\n"
URLLIB = f"import json\nfrom urllib.request import Request, urlopen\nbody = {BODY}\n"
REALLY_SENT = [
    f"curl -s {CHAT} -d '{JSON}'",
    f"curl -sS -XPUT --url {CHAT} --json '{JSON}' --oauth2-bearer k",
    f"curl -s ROOT/v1/completions -H 'content-type:text/plain' -u a:b --data-raw '{JSON}'",
    f"curl -s {CHAT} -H 'Authorization: k' -d '{JSON[:-1]},}}'",
    f'curl -s {CHAT} -H "Authorization: Bearer k" -d "{BODY}"',
    f"curl -s {CHAT} -d '{JSON.replace(chr(34), chr(92) + chr(34))}'",
    f"curl -s {CHAT} -d '{JSON.replace('Hi', 'H' + chr(10) + 'i')}'",
    f"echo '{JSON.replace('Hi', 'H' + chr(10) + 'i')}' | curl -s {CHAT} -d @-",
    f"{HTTPX}httpx.post('{CHAT}', json=body, headers={{'Authorization': 'Bearer k'}})",
    f"{HTTPX}httpx.post('{CHAT}', json=json.dumps(body))",
    f"{HTTPX}httpx.post('{CHAT}', content=json.dumps(body))",
    f"{HTTPX}httpx.post('{CHAT}', content=str(body))",
    f"{HTTPX}httpx.request('GET', '{CHAT}', data={{'prompt': 'a'}})",
    f"{URLLIB}urlopen(Request('{CHAT}', json.dumps(body).encode()))",
    f"import openai\nopenai.OpenAI(base_url='ROOT', api_key='k').chat.completions.create(**{BODY})",
]


@pytest.mark.parametrize("paste", REALLY_SENT)
def test_the_client_is_what_running_the_paste_sends(paste, server, monkeypatch):
    root, received = server
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    paste = paste.replace("ROOT", root)
    if paste.startswith("import"):
        exec(paste, {})
    else:
        assert shutil.which("curl"), "this test needs curl"
        subprocess.run(["bash", "-c", paste], check=True, capture_output=True)
    method, path, headers, body = received.pop()
    client = read(paste).client
    assert (client.method, client.url) == (method, root + path)
    assert client.headers.get("content-type") == headers["content-type"]
    assert client.sends_key == headers.get("authorization", "").startswith("Bearer ")
    assert (not client.json_error) == is_json_object(body)


@pytest.mark.parametrize(
    ("served", "sent", "matches"),
    [
        (f"{SERVE} --api-key one two", "two", True),
        (f"VLLM_API_KEY=one {SERVE}", "two", False),
        (f"{SERVE} --api-key $KEY", "$KEY", True),
        (f"{SERVE} --api-key $KEY", "two", None),
        (SERVE, "two", None),
    ],
)
def test_a_key_is_compared_and_not_kept(served, sent, matches):
    client = read(served, f"{CURL} -H \"Authorization: Bearer {sent}\" -d '{JSON}'").client
    assert (client.key_matches, client.headers["authorization"]) == (matches, "Bearer [hidden]")


def test_keywords_are_kept_even_where_their_values_are_unknown():
    client = read(
        f"llm = LLM('{MODEL}')\n"
        "llm.generate({'prompt': 'a', 'b': 1}, SamplingParams(max_new_tokens=n), use_tqdm=False)"
    ).client
    assert (client.sampling_keywords, client.call_keywords) == (("max_new_tokens",), ("use_tqdm",))
    assert client.body_keys == ("prompt", "b")
    client = read(f"c.chat.completions.create(**{BODY}, top_k=k, extra_body={{'min_p': 0}})").client
    assert client.sdk_keywords == ("model", "messages", "top_k", "extra_body")
    assert client.body_keys == ("model", "messages", "top_k", "min_p")


def test_keys_that_are_not_read_are_named():
    part = {"type": "image_url", "image_url": {"url": "8x8", "fps": 1}, "max_pixels": 9}
    message = {"role": "user", "content": [part], "images": ["a"], "audio": None}
    request = read(json.dumps({"messages": [message], "prompt": "a"})).request
    assert request.unknown_keys == ("images", "max_pixels", "fps", "prompt")


REFUSED, INVALID = "flag-refused", "request-invalid"
COMPOSE = f"services:\n  a:\n    image: vllm/vllm-openai\n    command: --model {MODEL}\n"


@pytest.mark.parametrize(
    ("paste", "remark"),
    [
        (f"{SERVE} \\ \n  --port 8000", (REFUSED, "error")),
        (f"{SERVE} \\ # the port\n  --port 8000", (REFUSED, "error")),
        (f"{SERVE}\n  --port 8000", (REFUSED, "warning")),
        (f"{SERVE} \\\n  # --seed 1\n  --port 8000", (REFUSED, "warning")),
        (f"{SERVE} —port 8000", (REFUSED, "warning")),
        (f"{SERVE} --dtype “auto”", (REFUSED, "warning")),
        (f'{SERVE} --limit-mm-per-prompt {{"image": 1}}', (REFUSED, "warning")),
        (f"{SERVE} --api-key -madeup", (REFUSED, "error")),
        (f"{CURL} \\ \n -d '{JSON}'", (INVALID, "error")),
        (f"{CURL} -d '{JSON.replace('Hi', 'It' + chr(39) + 's')}'", (INVALID, "error")),
        (f"{SERVE}\n{CURL} -d '{JSON[:-1]}'", (INVALID, "error")),
        (f"{SERVE}\n{CURL} -d '{{\"messages\": 3}}'", (INVALID, "error")),
        (f"{SERVE}\n{CURL} -d '{{\"messages\": [...]}}'", "unread"),
        (f"{SERVE}\n{CURL} -d '{{\"messages\": []}}'", (INVALID, "error")),
        (f'{SERVE}\n{{"messages": [...]}}', "unread"),
        ("m = []\nfill(m)\nclient.chat.completions.create(messages=m)", "unread"),
        (f"{CURL} --tr-encoding -d '{JSON}'", "unread"),
        (f"{CURL} -d '{JSON}' -d a=1", "unread"),
        (f"{SERVE}\ncurl localhost:8000/v1/audio/transcriptions -F file=@a.wav", "unread"),
        (f"docker run -p 8000:8000 {DOCKER}", ("gpu-unavailable", "warning")),
        (f"docker run --gpus all {DOCKER}", ("server-unreachable", "warning")),
        (f"docker run --gpus all -p 80:80 {DOCKER}", ("server-unreachable", "warning")),
        (
            f"docker run --gpus 1 -p 1:8000 {DOCKER} --host localhost",
            ("server-unreachable", "warning"),
        ),
        (f"docker run --gpus device=0 --net host {DOCKER} -tp 2", ("parallel-size", "error")),
        (f"docker run --gpus all --net host --env-file .env {DOCKER}", "unread"),
        (f"docker run $OPTIONS {DOCKER}", "unread"),
        (f"{COMPOSE}    ports: ['8000:8000']\n", ("gpu-unavailable", "warning")),
        (f"{COMPOSE}    env_file: .env\n", "unread"),
        (f"srun --gres=gpu:0 {SERVE}", "unread"),
        (f"bash -c 'patch -p1 -i a.diff && {SERVE}'", "unread"),
        (f"{SERVE}\nhelm install vllm ./chart --set dtype=half", "unread"),
        (f"modelURL: {MODEL}\nvllmConfig:\n  neverHeardOf: 1\n", "unread"),
        (f"OpenAI().chat.completions.create(**{BODY})", ("server-unreachable", "warning")),
        (f"OpenAI(base_url=u, proxy=p).chat.completions.create(**{BODY})", "unread"),
        (f"client.chat.completions.create(**{BODY}, temperature=t)", "unread"),
        (f"requests.post(url, json={BODY}, files=f)", "unread"),
        (f"llm = LLM('{MODEL}')\nllm.generate('a', load())", "unread"),
        (f"llm = LLM('{MODEL}')\nllm.embed('a')", "unread"),
    ],
)
def test_nothing_is_dropped_or_repaired_in_silence(paste, remark):
    assert remarks(read(paste)) == [remark]


@pytest.mark.parametrize(
    "paste",
    [
        f"# Serving\n\n```\ncd ~/work\necho go  # start\nnohup uv run {SERVE} > log 2>&1 &\n```",
        f"sudo -E env A=1 python3 -u -m vllm.entrypoints.openai.api_server \\\n --model {MODEL}",
        f'ARGS=(--port 8000\n  --seed 1)\n{SERVE} "${{ARGS[@]}}"',
        f"{CURL} -sSN --max-time 9 -o out.json -w '%{{http_code}}' -d '{JSON}' | jq .",
        f"{SERVE}\ncurl localhost:8000/health",
        f"[Unit]\nDescription=Our own server\n[Service]\nExecStart={SERVE}\nRestart=always",
        f"docker run -itd --rm --runtime nvidia --gpus all -v a:/b --ipc=host -p 8000:8000 {DOCKER}",
        f"docker run --device /dev/kfd --network=host {DOCKER}",
        f"docker run -p 8000:8000 vllm/vllm-openai-cpu --model {MODEL}",
        f"{COMPOSE}    ports: ['8000:8000']\n    runtime: nvidia\n    ipc: host\n",
    ],
)
def test_what_cannot_matter_is_not_remarked_on(paste):
    assert remarks(read(paste)) == []


def test_a_slip_is_only_a_warning_where_the_log_shows_that_the_command_ran():
    log = f"INFO 07-14 10:00:05 [a.py:3] non-default args: {{'model': '{MODEL}'}}"
    assert remarks(read(f"{SERVE} \\ \n  --port 8000", log=log)) == [(REFUSED, "warning")]


def test_a_request_goes_to_the_server_whose_port_it_calls():
    first = f"docker run --gpus all -p 8001:8000 {DOCKER} --seed 1"
    case = read(first, f"{SERVE} --port 8002", f"{CURL.replace('8000', '8001')} -d '{JSON}'")
    assert (case.published_ports, case.deployment.other_flags) == ({8001: 8000}, {"seed": "1"})
    assert [other.request for other in case.others] == [None]


def test_an_adapter_is_a_served_name():
    adapters = """a=/x '{"name": "b", "path": "/y"}'"""
    assert read(f"{SERVE} --lora-modules {adapters}").reading.served_names == (MODEL, "a", "b")


@pytest.mark.parametrize(
    "body",
    ['{"messages": 3}', '{"messages": [3]}', '{"messages": [{"role": "user", "content": 3}]}'],
)
@pytest.mark.parametrize("company", [[], ["--serve", SERVE], [SERVE], ["Here is my request."]])
def test_a_bad_request_never_passes(command, body, company):
    assert command("diagnose", body, *company)[0] != 0


def test_a_prompt_may_come_with_its_server():
    case = read_case(f"{SERVE} --dtype half\n\n{CURL} -d '{JSON}'", allow_prompt=True)
    assert (case.deployment.dtype, case.request.text) == ("half", "Hi")
    question = f"What does this do?\n{SERVE}"
    assert read_case(question, allow_prompt=True).request.prompt == question
    with pytest.raises(mmlab.MmlabError, match="Unknown setting"):
        read_case(BODY, never_heard_of=1)
