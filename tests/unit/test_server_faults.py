"""Network faults, from a small server on loopback. test_vllm_server.py has the real one."""

import json
import math
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import mmlab
from mmlab.core import messages
from mmlab.generate.engines import remote
from mmlab.generate.engines.settings import Settings
from mmlab.generate.engines.usage import Span, share_of_time
from mmlab.generate.guard import read_verdict
from mmlab.read.request import read_request

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"greedy": {"temperature": 0}}
METRICS = (
    'vllm:num_requests_running{engine="0"} 1.0\nvllm:num_requests_waiting{engine="0"} 0.0\n'
    'vllm:num_requests_waiting_by_reason{reason="capacity"} 5.0\n'
)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, text, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Retry-After-Ms", str(1000 * self.server.pause))
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        page = self.server.pages.get(self.path)
        self.reply(200 if page else 404, page or "{}")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/detokenize":
            text = self.server.token_texts.get(body["tokens"][0])
            return self.reply(200 if text else 404, json.dumps({"prompt": text}))
        self.server.bodies.append(body)
        if self.server.barrier:
            self.server.barrier.wait(10)
        fault = self.server.script.pop(0) if self.server.script else "answer"
        choice = {
            "delta": {"content": "Hi"},
            "finish_reason": "stop" if fault == "answer" else None,
        }
        if isinstance(fault, int):
            self.reply(fault, json.dumps({"error": {"message": self.headers["Authorization"]}}))
        elif isinstance(fault, list):
            self.reply(200, "", "text/event-stream")
            for chunk in fault:
                self.server.finished.wait(self.server.pause)
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
        elif fault == "html":
            self.reply(200, "<html>Sign in</html>", "text/html")
        elif fault == "pings":
            self.reply(200, "", "text/event-stream")
            try:
                while not self.server.finished.wait(0.05):
                    self.wfile.write(b": ping\n\n")
            except OSError:
                self.server.hung_up.set()
        else:
            data = "{oops" if fault == "garbage" else json.dumps({"choices": [choice]})
            self.reply(200, f"data: {data}\n\n", "text/event-stream")


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.script, running.finished, running.hung_up = [], threading.Event(), threading.Event()
        running.bodies, running.pause = [], 0.001
        running.token_texts, running.barrier = {}, None
        running.url = f"http://127.0.0.1:{running.server_port}"
        running.pages = {
            "/v1/models": json.dumps(
                {"data": [{"id": "guard", "root": "meta-llama/Llama-Guard-4-12B"}]}
            ),
            "/version": '{"version": "0.9.2"}',
            "/metrics": METRICS,
        }
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.finished.set()
        running.shutdown()


def test_429_and_503_are_retried(server):
    server.script += [429, 503]
    assert mmlab.connect(server.url + "/v1/").generate(HELLO).text == "Hi"


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("html", "did not return the JSON"),
        ("garbage", "did not return the JSON"),
        ("cut", "failed or was lost"),
        (400, "HTTP 400"),
        (401, "API key"),
    ],
)
def test_a_failed_row_is_explained_and_the_others_are_kept(server, fault, words):
    server.script += ["answer", fault]
    engine = mmlab.connect(server.url, api_key="my-key-1", concurrency=1)
    runs = mmlab.sweep(engine, HELLO, GREEDY, seeds=3)
    assert [run.reading.label for run in runs.runs] == ["ok", "error", "ok"]
    assert words in runs.error
    assert "my-key-1" not in mmlab.text(runs)


def test_a_silent_request_ends_as_stalled_with_the_gauges_and_the_budget(server):
    server.script.append("pings")
    request = [{"role": "user", "content": ["Is this all right?", (1024, 1024)]}]
    answer = mmlab.connect(server.url, timeout=0.5).generate(request)
    assert answer.finish_reason == "stalled"
    assert "num_requests_running 1, num_requests_waiting 0." in answer.error
    assert "2467 tokens against an encoder budget of 2448" in answer.error
    assert server.hung_up.wait(10)


def test_a_server_that_is_not_vllm_may_ignore_settings_and_we_say_so(server):
    del server.pages["/version"]
    answer = mmlab.connect(server.url).generate(HELLO, min_p=0.1)
    assert "may ignore min_p" in " ".join(answer.basis.assumptions)


def test_a_server_that_is_gone_or_is_not_an_api(server):
    server.pages["/v1/models"] = "<html></html>"
    with pytest.raises(mmlab.MmlabError, match="did not return the JSON"):
        mmlab.connect(server.url)
    server.shutdown()
    server.server_close()
    with pytest.raises(mmlab.MmlabError, match="Check that the server is running"):
        mmlab.connect(server.url, retries=0)


def chunk(delta, finish_reason=None, **more):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason, **more}]}


def test_waiting_for_a_retry_is_no_stall(server):
    server.script, server.pause = [503, 429], 0.4
    assert mmlab.connect(server.url, timeout=0.7).generate(HELLO).finish_reason == "stop"


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_reasoning_is_read_and_keeps_a_stream_alive(server, key):
    server.script, server.pause = (
        [[chunk({key: "Let me think again. " * 2})] * 8 + [chunk({}, "length")]],
        0.1,
    )
    (run,) = mmlab.sweep(mmlab.connect(server.url, timeout=0.7), HELLO, GREEDY, seeds=1).runs
    assert (run.generation.text, run.generation.reasoning[:6], run.reading.label) == (
        "",
        "Let me",
        "loop",
    )


def test_an_answer_whose_reasoning_used_up_max_tokens_is_empty(server):
    server.script.append([chunk({"reasoning": "Let me think about this."}, "length")])
    answer = mmlab.connect(server.url).generate(HELLO)
    assert "empty: the reasoning used up max_tokens" in mmlab.text(answer)


def test_odd_but_valid_chunks_do_not_fail_a_good_run(server):
    logprobs = {"content": [{"token": "Hi", "logprob": -0.5, "top_logprobs": None}]}
    calls = ({"name": "wave", "arguments": "{"}, {"name": None, "arguments": "}"})
    server.script.append(
        [
            chunk({"content": [{"type": "text", "text": "Hi"}]}, logprobs=logprobs),
            *(chunk({"tool_calls": [{"index": 0, "function": call}]}) for call in calls),
            chunk(None, "tool_calls"),
            {"usage": {"prompt_tokens": 7}},
        ]
    )
    answer = mmlab.connect(server.url).generate(HELLO, logprobs=True)
    assert (answer.text, answer.logprobs, answer.prompt_tokens) == ("Hi", (-0.5,), 7)
    assert answer.tool_calls == ({"name": "wave", "arguments": "{}"},)


def test_an_aborted_answer_is_a_failure(server):
    server.script.append([chunk({"content": "Hi"}, "abort")])
    with pytest.raises(mmlab.MmlabError, match="aborted"):
        mmlab.connect(server.url).generate(HELLO)


def test_an_interrupt_keeps_what_had_come(server):
    server.script, server.pause = [[chunk({"content": "so "})] * 500], 0.01
    calls = iter(range(3))

    def interrupt(*_):
        if next(calls, None) is None:
            raise KeyboardInterrupt

    (run,) = mmlab.sweep(mmlab.connect(server.url), HELLO, GREEDY, seeds=1, progress=interrupt).runs
    assert (run.reading.label, run.generation.text[:3]) == ("unfinished", "so ")


def test_vllm_behind_kserve_gets_every_setting_but_in_the_baseline(server):
    server.pages = {"/openai/v1/models": json.dumps({"data": [{"id": "m", "owned_by": "vllm"}]})}
    with pytest.raises(mmlab.MmlabError, match="/openai/v1"):
        mmlab.connect(server.url)
    engine = mmlab.connect(server.url + "/openai/v1", concurrency=1)
    runs = mmlab.sweep(engine, HELLO, temperature=[0.5], seeds=1)
    baseline, row = server.bodies
    assert (row["top_k"], row["min_p"], row["repetition_penalty"]) == (-1, 0, 1)
    assert not {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"} & baseline.keys()
    assert [row["temperature"] for row in runs.rows()] == [None, 0.5]


def test_a_body_is_sent_as_it_is(server):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    picture = {"type": "image_url", "image_url": {"url": "http://127.0.0.1/a.png", "detail": "low"}}
    audio = {"type": "audio_url", "audio_url": {"url": "http://127.0.0.1/a.wav"}}
    body = {
        "messages": [
            {
                "role": "user",
                "name": "me",
                "content": [picture, audio],
            },
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "a cat"},
        ],
        "tools": [{"type": "function", "function": {"name": "look"}}],
        "response_format": {"type": "json_object"},
        "stop": ["END"],
        "vllm_xargs": {"mine": 1},
        "seed": -1,
    }
    mmlab.connect(server.url).generate(json.dumps(body))
    assert {key: server.bodies[0][key] for key in body} == body


def test_a_video_that_cannot_be_sent_is_not_dropped(server):
    request = [{"role": "user", "content": [(64, 64, 8), "What happens?"]}]
    with pytest.raises(mmlab.MmlabError, match="cannot send this request's video"):
        mmlab.connect(server.url).generate(request)
    assert server.bodies == []


def test_a_setting_that_the_servers_release_lacks_is_marked(server):
    settings = {
        "watch": {"repetition_detection": {"max_pattern_size": 9, "min_count": 3}},
        "plain": {},
    }
    runs = mmlab.sweep(mmlab.connect(server.url), HELLO, settings, seeds=1)
    assert runs.lacking == {
        "watch": "vLLM 0.9.2 has no repetition_detection, which was added in 0.17.0"
    }


@pytest.mark.parametrize(
    ("version", "is_capped", "ids_field"),
    [
        ("0.6.3", False, "return_tokens_as_token_ids"),
        ("0.10.1.1", False, "return_tokens_as_token_ids"),
        ("0.10.2", False, "return_token_ids"),
        ("0.23.0", False, "return_token_ids"),
        ("0.24.0", True, "return_token_ids"),
        ("0.1.dev1+g1234", True, "return_token_ids"),
        ("dev", True, "return_token_ids"),
    ],
)
def test_the_servers_version_chooses_its_rules(server, version, is_capped, ids_field):
    server.pages["/version"] = json.dumps({"version": version})
    runs = mmlab.sweep(mmlab.connect(server.url), HELLO, {"hot": {"temperature": 3}}, seeds=1)
    assert ("hot" in runs.lacking) == is_capped
    assert [name for name in server.bodies[0] if name.startswith("return_")] == [ids_field]


@pytest.mark.parametrize(
    ("page", "gauges"),
    [
        (
            "# HELP vllm:num_requests_running Running.\n# TYPE vllm:num_requests_running gauge\n"
            'vllm:num_requests_running{engine="0",model_name="a} b"} 2.0\n'
            'vllm:num_requests_running{engine="1",model_name="a} b"} 1e1 1700000000\n'
            "num_requests_waiting 7.0\n",
            {"num_requests_running": 12},
        ),
        ("<html><p>Sign in</p></html>", {}),
        ('{"detail": "no metrics"}', {}),
    ],
)
def test_gauges_are_added_up_over_engines(server, page, gauges):
    server.pages["/metrics"] = page
    assert mmlab.connect(server.url).gauges() == gauges


def test_no_decision_depends_on_the_wording_of_an_error(server, monkeypatch):
    monkeypatch.setattr(messages, "read_facts", lambda _: defaultdict(lambda: "nan HTTP 404"))
    del server.pages["/v1/models"]
    engine = mmlab.connect(server.url, "my-model", concurrency=1)
    server.script += [[{"error": {"message": "Out of range float values"}}], 400]
    runs = mmlab.sweep(engine, HELLO, GREEDY, seeds=2)
    assert [run.generation.finite for run in runs.runs] == [False, None]
    server.pages["/v1/models"] = "<html></html>"
    with pytest.raises(mmlab.MmlabError):
        mmlab.connect(server.url, "my-model")


def job(*content, **settings):
    return read_request([{"role": "user", "content": list(content)}]), Settings(**settings)


def test_requests_of_different_prompts_are_in_flight_together_and_built_in_turn(
    server, monkeypatch
):
    built, body_to_send = [], remote.body_to_send
    monkeypatch.setattr(remote, "body_to_send", lambda r: built.append(r) or body_to_send(r))
    server.barrier = threading.Barrier(3)  # no request is answered before three have come
    jobs, snapshots = [job((64, 64), f"Page {number}") for number in range(9)], {}
    engine = mmlab.connect(server.url, concurrency=3, retries=0)
    for done, (index, answer) in enumerate(engine.run(jobs, snapshots=snapshots)):
        assert (answer.text, snapshots[index]()) == ("Hi", answer)
        assert len(built) <= done + 3
    assert len(snapshots) == len(server.bodies) == 9


def test_a_body_that_cannot_be_built_fails_alone(server):
    jobs = [job("Hello"), job((64, 64, 8), "What happens?"), job((800, 400), max_image_side=80)]
    answers = dict(mmlab.connect(server.url, concurrency=1).run(jobs))
    assert [answers[index].finish_reason for index in range(3)] == ["stop", "error", "stop"]
    assert read_request(server.bodies[1]).images[0].size == (80, 40)


def test_image_tokens_are_counted_in_the_ids_that_the_server_returns(server):
    rule, image = [9] * 40, [5, *[7] * 12, 6, *[7] * 12, 6]
    prompts = [
        (job((64, 64), "-" * 40), [*image, *rule], None),  # the longest run is the text's
        (job((64, 64), "What?"), [1, *image, 8, 8], 24),
        (job((64, 64), "-" * 40), [*image, *rule], 24),
        (job((64, 64), "What?"), None, None),  # as before vLLM 0.10.2
        (job("-" * 40), rule, 0),
    ]
    for _, ids, _ in prompts:
        server.script.append([{"prompt_token_ids": ids}, chunk({"content": "Hi"}, "stop")])
    answers = dict(mmlab.connect(server.url, concurrency=1).run([row[0] for row in prompts]))
    assert [answers[index].image_tokens for index in range(5)] == [row[2] for row in prompts]


def test_a_servers_time_is_divided_by_the_tokens_that_each_request_adds_to_a_step():
    large, small, late = Span(0, 10, 12, 900), Span(0, 10, 16, 100), Span(20, 21, 23, 50)
    spans = [large, small, late]
    assert [share_of_time(span, spans) for span in spans] == pytest.approx([9 + 1, 1 + 1 + 4, 3])


@pytest.mark.parametrize("has_detokenize", [True, False])
def test_tokens_that_an_old_release_names_by_id_get_their_texts_or_a_note(server, has_detokenize):
    server.token_texts = {5: "unsafe", 6: "safe"} if has_detokenize else {}
    top = [{"token": f"token_id:{id}", "logprob": math.log(p)} for id, p in ((5, 0.6), (6, 0.2))]
    logprobs = {"content": [top[0] | {"top_logprobs": top}]}
    server.script.append([chunk({"content": "unsafe"}, "stop", logprobs=logprobs)])
    answer = mmlab.connect(server.url).generate(HELLO, logprobs=True)
    assert answer.token_ids == (5,)
    assert ("/detokenize" in " ".join(answer.basis.assumptions)) != has_detokenize
    if has_detokenize:
        assert (answer.pieces, set(answer.top_logprobs[0])) == (("unsafe",), {"safe", "unsafe"})
        assert read_verdict(answer, ()).p_unsafe == pytest.approx(0.75)
