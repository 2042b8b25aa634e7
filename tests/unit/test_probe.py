"""`probe` behind gateways and with network faults, and stalls in a log.

test_vllm_server.py and test_probe_starved.py have the real servers.
"""

import json
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import mmlab
from mmlab.generate.probe import watch
from tests.support.figures import flaws

GUARD = "meta-llama/Llama-Guard-4-12B"
QUICKLY = {"seconds": 0.1, "timeout": 0.5}
HELLO = [{"role": "user", "content": "Hello"}]
TOKENS, RUNNING, WAITING = "generation_tokens_total", "num_requests_running", "num_requests_waiting"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, text, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Location", self.server.url + "/elsewhere")
        self.end_headers()
        self.wfile.write(text.encode())

    def hold(self):
        """Send nothing, not even the headers, until the client hangs up."""
        self.connection.settimeout(30)
        if self.connection.recv(1) == b"":
            self.server.hung_up.set()

    def is_faulty(self):
        self.server.paths.append(self.path)
        fault = self.server.faults.get(self.path)
        if fault == "silent":
            self.hold()
        elif isinstance(fault, int):
            self.reply(fault, json.dumps({"error": {"message": self.server.reason}}))
        elif fault:
            self.reply(200, fault, "text/html")
        return bool(fault)

    def do_GET(self):
        if self.is_faulty():
            return
        if self.path == "/metrics":
            self.server.metrics.update(self.server.per_reading)
            lines = (f"vllm:{name} {value}\n" for name, value in self.server.metrics.items())
            self.reply(200, "".join(lines), "text/plain")
        elif self.path in ("/version", "/v1/models"):
            self.reply(200, json.dumps({"version": "0.9.2", "data": self.server.cards}))
        else:
            self.reply(404, "{}")

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        if not self.is_faulty():
            time.sleep(self.server.delay)
            self.server.metrics.update(self.server.per_answer)
            chunk = {"choices": [{"text": "Hi", "finish_reason": "length"}]}
            self.reply(200, f"data: {json.dumps(chunk)}\n\n", "text/event-stream")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(watch, "_SHORTEST_FREEZE", 0.5)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.url = f"http://127.0.0.1:{running.server_port}"
        running.cards = [{"id": "acme-filter", "root": GUARD}]
        running.metrics = Counter({TOKENS: 1000, RUNNING: 0, WAITING: 0})
        running.per_answer, running.per_reading = {TOKENS: 1}, {}
        running.faults, running.paths, running.bodies = {}, [], []
        running.delay, running.reason, running.hung_up = 0, "No", threading.Event()
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


def verdict(server, *request, **options):
    probe = mmlab.probe(server.url, *request, **QUICKLY | options)
    return probe.state, *(finding.code for finding in probe.findings)


def test_it_sends_two_small_requests_and_nothing_else(server):
    assert verdict(server, timeout=30) == ("healthy",)
    assert set(server.paths) == {"/v1/models", "/version", "/metrics", "/v1/completions"}
    assert [(body["prompt"], body["max_tokens"]) for body in server.bodies] == [("Hi", 1)] * 2


def test_a_local_server_is_asked_directly_under_any_of_its_urls(server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", server.url)  # which would get whole URLs as paths
    for path in ("/metrics", "/v1/chat/completions"):
        assert mmlab.probe(server.url + path, seconds=0.1).state == "healthy"


@pytest.mark.parametrize("fault", [404, 401, 302, "<html>Sign in</html>", "python_info 1.0\n"])
def test_without_metrics_there_is_no_tick(server, fault):
    server.faults["/metrics"] = fault
    probe = mmlab.probe(server.url)
    assert (probe.state, probe.status, probe.counters) == ("unknown", "not checked", ())
    assert "/metrics" in probe.summary
    assert "/elsewhere" not in server.paths
    server.faults["/v1/completions"] = "silent"
    assert verdict(server) == ("unknown", "request-timeout")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (401, "Pass api_key=, or set VLLM_API_KEY"),
        (302, "follows no redirect"),
        (502, "gateway"),
        ("silent", "did not reply within 0.5 s"),
        ("<html></html>", "Check the URL"),
    ],
)
def test_a_server_that_cannot_be_asked_gets_one_clear_error(server, command, fault, words):
    server.faults["/v1/models"] = fault
    status, error = command("probe", server.url, "--timeout", 0.5, "--api-key", "my-key-1")
    assert (status, words in error, "my-key-1" in error) == (2, True, False)
    assert "/elsewhere" not in server.paths


@pytest.mark.parametrize(
    "arguments", [{"seconds": 0}, {"timeout": float("nan")}, {"request": "vllm.json"}]
)
def test_bad_input_fails_before_anything_is_sent(server, arguments):
    with pytest.raises(mmlab.MmlabError):
        mmlab.probe(server.url, **arguments)
    assert server.paths == []


def test_a_gateway_that_only_passes_chat_and_has_several_names(server):
    server.faults["/v1/completions"] = 404
    server.cards += [{"id": "alias", "root": GUARD}, {"id": "lora", "parent": "alias"}]
    assert verdict(server, timeout=30) == ("healthy",)
    server.cards.append({"id": "another-model"})
    with pytest.raises(mmlab.MmlabError, match="Pass one of them as model="):
        mmlab.probe(server.url)


@pytest.mark.parametrize(
    ("status", "reason", "code"),
    [
        (504, "", "request-timeout"),
        (502, "", "server-unreachable"),
        (429, "Rate limit", "not-checked"),
        (500, "EngineCore encountered an issue. See stack trace (above)", "engine-died"),
        (500, "Something new", "unknown-error"),
    ],
)
def test_an_error_for_one_token_gives_no_state(server, status, reason, code):
    server.faults["/v1/completions"], server.reason = status, reason
    assert verdict(server, timeout=30) == ("unknown", code)


def test_a_refusal_by_a_working_server_with_a_queue_is_overload(server):
    server.faults["/v1/completions"], server.per_reading = 429, {TOKENS: 50}
    server.metrics.update({RUNNING: 8, WAITING: 40})
    assert verdict(server, timeout=30) == ("overloaded", "server-overloaded")


@pytest.mark.parametrize("change", [{"per_answer": {}}, {"per_reading": {TOKENS: -5}}])
def test_the_counters_of_another_replica_give_no_state(server, change):
    vars(server).update(change)
    assert verdict(server, timeout=30) == ("unknown", "not-checked")


@pytest.mark.parametrize(
    ("metrics", "per_reading", "expected"),
    [
        ({}, {}, ("frozen", "engine-frozen")),
        ({WAITING: 5, "kv_cache_usage_perc": 0.99}, {}, ("frozen", "kv-cache-full")),
        ({}, {WAITING: 1}, ("frozen", "engine-stalled")),
        ({WAITING: 5}, {TOKENS: 1}, ("overloaded", "server-overloaded")),
        ({WAITING: 5}, {TOKENS: 1, "num_preemptions_total": 1}, ("overloaded", "kv-cache-full")),
        # A slow server: in a long prefill, with long prefills before, and on its first request.
        ({RUNNING: 1}, {"kv_cache_usage_perc": 0.001}, ("overloaded", "server-overloaded")),
        (
            {f'request_prefill_time_seconds_bucket{{le="{le}"}}': 3 for le in ("40.0", "+Inf")},
            {},
            ("unknown", "request-timeout"),
        ),
        ({TOKENS: -1000}, {}, ("unknown", "request-timeout")),
    ],
)
def test_the_counters_tell_why_no_token_comes(server, metrics, per_reading, expected):
    server.faults["/v1/completions"], server.per_reading = "silent", per_reading
    server.metrics.update(metrics)
    assert verdict(server) == expected
    assert server.hung_up.wait(10)


def test_a_slow_answer_is_healthy_and_a_slow_prefill_beside_it_is_not_starved(server):
    server.delay = 0.6  # longer than it takes to count as frozen
    assert verdict(server, timeout=30) == ("healthy",)
    server.delay, server.per_reading = 0, {"kv_cache_usage_perc": 0.001}
    server.metrics[RUNNING] = 1
    assert verdict(server, timeout=30) == ("healthy",)


def test_a_sleeping_engine_gets_no_request(server):
    server.metrics['engine_sleep_state{sleep_state="awake"}'] = 0
    assert verdict(server, HELLO)[:2] == ("unknown", "engine-asleep")
    assert server.bodies == []


@pytest.mark.parametrize(
    ("model", "image"),
    [
        (GUARD, (1024, 1024)),
        (GUARD, {"type": "image_url", "image_url": {"url": "http://127.0.0.1/any-size.png"}}),
        ("/models/unheard-of", (64, 64)),
    ],
)
def test_an_image_that_may_hang_reaches_no_endpoint(server, model, image):
    server.cards[0]["root"] = model
    request = [{"role": "user", "content": ["Is this all right?", image]}]
    probe = mmlab.probe(server.url, request, seconds=0.1)
    assert probe.status == "not checked"
    assert "image_url" not in json.dumps(server.bodies)
    assert mmlab.probe(server.url, request, seconds=0.1, send=True).request_outcome == "answered"
    assert "image_url" in json.dumps(server.bodies)


def test_an_interrupt_cancels_the_request(server):
    def interrupt(*_):
        if server.bodies:
            raise KeyboardInterrupt

    server.faults["/v1/completions"] = "silent"
    with pytest.raises(KeyboardInterrupt):
        mmlab.probe(server.url, seconds=0.1, progress=interrupt)
    assert server.hung_up.wait(10)


def test_a_report_has_the_counters_and_no_host_key_served_name_or_prompt(server, tmp_path):
    server.faults["/v1/chat/completions"], server.reason = 400, "Cannot parse tangerine marmalade"
    request = {
        "model": "acme-filter",
        "messages": [{"role": "user", "content": "tangerine marmalade"}],
    }
    probe = mmlab.probe(server.url, request, api_key="my-key-1", seconds=0.1)
    assert (probe.request_outcome, "Cannot parse" in probe.summary) == ("failed", True)
    report = mmlab.report(probe)
    for ending in (".md", ".json", ".html"):
        text = report.to_bytes(ending).decode()
        assert [
            word for word in (server.url[7:], "my-key-1", "acme", "tangerine") if word in text
        ] == []
    assert "generated tokens" in report.to_bytes(".md").decode()
    (opened,) = mmlab.open_report(report.save(tmp_path / "probe.json")).results
    assert mmlab.table(opened).equals(mmlab.table(probe))
    assert flaws(mmlab.plot(opened)) == []


def test_diagnose_gives_a_stuck_server_no_tick(server, monkeypatch):
    monkeypatch.setattr(watch, "DEFAULT_TIMEOUT", 0.5)
    engine = mmlab.connect(server.url)
    server.faults["/v1/completions"] = "silent"
    frozen = mmlab.diagnose(HELLO, serve=engine)
    assert frozen.errors[0].code == "engine-frozen"
    assert b"Observed on the running server" in mmlab.report(frozen).to_bytes(".md")
    server.metrics["kv_cache_usage_perc"] = 1.0
    assert mmlab.diagnose(HELLO, serve=engine).errors[0].code == "kv-cache-full"
    server.faults["/v1/models"] = 502
    assert mmlab.diagnose(HELLO, serve=engine).errors[0].code == "server-unreachable"


def statistics(minute, running=3, waiting=0, kv=2.0, throughput=0.0, engine=0):
    return (
        f"(APIServer pid=1) INFO 07-14 {(23 + minute // 60) % 24:02}:{minute % 60:02}:00 [loggers.py:118] "
        f"Engine {engine:03}: Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: {throughput} "
        f"tokens/s, Running: {running} reqs, Waiting: {waiting} reqs, GPU KV cache usage: {kv}%\n"
    )


TWENTY_MINUTES = range(50, 71)  # across midnight


@pytest.mark.parametrize(
    ("lines", "code"),
    [
        ([statistics(minute) for minute in TWENTY_MINUTES], "engine-stalled"),
        ([statistics(50), statistics(70)], "engine-stalled"),
        ([statistics(minute, 0, 12, 99.8) for minute in TWENTY_MINUTES], "kv-cache-full"),
        (
            [statistics(50), statistics(70), statistics(70, throughput=9.5, engine=1)],
            "engine-stalled",
        ),
        ([statistics(50)], None),
        ([statistics(minute, kv=float(minute)) for minute in TWENTY_MINUTES], None),  # a prefill
        ([statistics(minute, running=0) for minute in TWENTY_MINUTES], None),
        ([statistics(50), statistics(70), statistics(71, throughput=10.0)], None),
    ],
)
def test_a_log_without_throughput_is_a_fault_once_it_has_lasted(command, tmp_path, lines, code):
    (tmp_path / "server.log").write_text("".join(lines))
    request = json.dumps([{"role": "user", "content": ["What is this?", [640, 480]]}])
    serve = "vllm serve google/gemma-3-4b-it --max-num-batched-tokens 8192"
    given = (
        "--serve",
        serve,
        "--vllm",
        "0.11.0",
        "--gpu",
        "H100",
        "--log",
        tmp_path / "server.log",
    )
    status, answer = command("diagnose", request, *given)
    errors = [row for row in answer["findings"] if row["severity"] == "error"]
    assert (status, [row["code"] for row in errors]) == ((1, [code]) if code else (0, []))
    assert all("20 minutes" in row["message"] for row in errors)
    assert "encoder-hang" not in [row["code"] for row in answer["findings"]]


def test_a_long_stall_confirms_a_calculated_hang():
    request = [{"role": "user", "content": ["Look", (1024, 1024)]}]
    log = statistics(50) + statistics(70)
    (error,) = mmlab.diagnose(request, log=log, model=GUARD, vllm="0.9.2").errors
    assert (error.code, error.how) == ("encoder-hang", "calculated and log")
