"""A real vLLM server on the CPU, through `serve`, `connect` and `probe`. The last test kills it."""

import json
import sys
from contextlib import suppress

import openai
import psutil
import pytest

import mmlab
from mmlab.generate.probe.watch import silence_that_means_frozen
from tests.support import assets
from tests.support.docstrings import run_example
from tests.support.scheduler_server import open_requests, wait_until

RAIN = [{"role": "user", "content": "Write a poem about rain."}]
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
CPU = {
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
}
FLAGS = {"dtype": "float32", "enforce_eager": True, "enable_chunked_prefill": False}


@pytest.fixture(scope="module")
def server():
    assets.hub_model(assets.SMOL_LM)
    flags = FLAGS | {"python": assets.cpu_vllm_python(), "env": CPU, "max_num_seqs": 4}
    with run_example("serve", flags=flags)["server"] as engine:
        family = psutil.Process(engine.pid).children(recursive=True)
        yield engine
    assert not [p for p in psutil.wait_procs(family, 10)[1] if p.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(
    "penalty",
    [{}, {"repetition_penalty": 1.3}, {"presence_penalty": 1.5}, {"frequency_penalty": 0.7}],
)
def test_greedy_tokens_equal_transformers_under_each_penalty(server, smol, penalty):
    settings = {"temperature": 0, "max_tokens": 32, "logprobs": True, **penalty}
    theirs, ours = server.generate(RAIN, **settings), smol.generate(RAIN, **settings)
    assert (theirs.token_ids, theirs.text) == (ours.token_ids, ours.text)
    assert theirs.prompt_tokens == ours.prompt_tokens
    assert theirs.logprobs == pytest.approx(ours.logprobs, abs=0.01)


def test_connect_reads_what_the_server_offers(server, smol):
    run_example("connect", url=server.url, api_key=server.api_key)
    with mmlab.connect(server.url, api_key=server.api_key) as engine:
        assert (engine.deployment.vllm[:6], engine.deployment.max_model_len) == ("0.32.0", 1024)
        assert engine.gauges()["num_requests_running"] == 0
        assert engine.special_ids()["stop"] == smol.special_ids()["stop"]
        raw = {"temperature": 0, "max_tokens": 5, "logprobs": True}
        assert (
            engine.generate("Once upon", **raw).token_ids
            == smol.generate("Once upon", **raw).token_ids
        )
        engine.deployment = mmlab.core.deployment.Deployment(
            "m", vllm="0.9.2"
        )  # the old way to ids
        for request in (RAIN, "Once upon"):
            theirs, ours = engine.generate(request, **raw), smol.generate(request, **raw)
            assert (theirs.token_ids, theirs.pieces) == (ours.token_ids, ours.pieces)
            assert theirs.top_logprobs[0] == pytest.approx(ours.top_logprobs[0], abs=0.01)
    with pytest.raises(mmlab.MmlabError, match="API key"):
        mmlab.connect(server.url, api_key="wrong")


def test_inspect_shows_what_a_servers_logprobs_allow(server, smol):
    for given in (None, "It is Lyon."):
        theirs = mmlab.inspect(server, FRANCE, given, temperature=0, max_tokens=8)
        ours = mmlab.inspect(smol, FRANCE, given, temperature=0, max_tokens=8)
        table = mmlab.table(theirs)
        assert table.id.tolist() == list(ours.token_ids)
        assert table.logprob.tolist() == pytest.approx(mmlab.table(ours).logprob.tolist(), abs=0.01)
        assert theirs.tokens[0].alternatives[0].text == ours.tokens[0].alternatives[0].text
        assert table[["entropy", "logprob_after", "image_gain"]].isna().all().all()
        assert "are missing" in mmlab.text(theirs)
    branches = [
        one.branch(engine, 2, " not", max_tokens=4)
        for one, engine in ((theirs, server), (ours, smol))
    ]
    assert branches[0].text == branches[1].text
    assert mmlab.plot(branches[0], "fork").axes


def test_explain_finds_a_real_servers_penalty_in_its_response(server, smol):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.api_key) as client:
        body = {"model": server.model, "messages": RAIN, "temperature": 0, "max_tokens": 24}
        response = client.chat.completions.create(**body, extra_body={"repetition_penalty": 1.2})
    result = mmlab.explain(smol, body, response)
    assert result.penalty["repetition_penalty"] == pytest.approx(1.2, abs=0.05)


def test_triage_compares_the_server_with_a_reference(server, smol):
    request = {"messages": FRANCE, "temperature": 0.2, "stop": ["END"], "user": "me"}
    triage = mmlab.triage(server, request, reference=smol, max_tokens=12)
    assert triage.cause == "none"
    assert {check.name for check in triage.checks[1:] if check.status != "pass"} == {
        "More resolution"
    }
    # The body goes as it is, so the user learns that this release refuses what others ignore.
    with pytest.raises(mmlab.MmlabError, match="HTTP 400: `tools` must not be an empty array"):
        mmlab.triage(server, request | {"tools": []})


@pytest.mark.parametrize(
    "ending",
    [
        {"stop": ["ital of F", "zz"]},
        {"stop": "capital", "min_tokens": 12},
        {"stop_token_ids": [314]},
        {"ignore_eos": True},
        {"logit_bias": {"504": -100}},
    ],
)
def test_answers_end_where_vllm_ends_them(server, smol, ending):
    body = {"messages": FRANCE, "temperature": 0, "max_tokens": 16, **ending}
    theirs, ours = server.generate(body), smol.generate(body)
    assert (theirs.token_ids, theirs.text) == (ours.token_ids, ours.text)
    assert theirs.finish_reason == ours.finish_reason
    assert theirs.mean_logprob == pytest.approx(ours.mean_logprob, abs=0.01)


def test_a_real_body_and_repetition_detection_reach_vllm(server):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    answer = server.generate({"messages": FRANCE, "response_format": form, "temperature": 0})
    assert list(json.loads(answer.text)) == ["ok"]
    watch = {"max_pattern_size": 8, "min_count": 3}
    one_word = {"temperature": 0, "max_tokens": 8, "logit_bias": {787: 100}}
    assert server.generate(RAIN, **one_word).finish_reason == "length"
    answer = server.generate(RAIN, **one_word, repetition_detection=watch)
    assert (answer.finish_reason, answer.token_ids) == ("repetition", (787,) * 3)


def test_outputs_reads_vllms_own_responses(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.api_key) as client:
        options = {"model": server.model, "max_tokens": 24}
        healthy = client.chat.completions.create(messages=FRANCE, temperature=0, **options)
        wild = client.chat.completions.create(
            messages=RAIN, temperature=2, n=2, seed=1, logprobs=True, **options
        )
    assert [reading.label for reading in mmlab.outputs([healthy, wild]).readings] == [
        "ok",
        "gibberish",
        "gibberish",
    ]


def long_requests(server, count):
    return open_requests(server, RAIN, count, server.api_key, max_tokens=900, ignore_eos=True)


def requests_in(server):
    gauges = server.gauges()
    return gauges["num_requests_running"], gauges["num_requests_waiting"]


def test_probe_finds_an_idle_server_healthy(server, command, monkeypatch):
    run_example("probe", url=server.url, api_key=server.api_key)
    status, error = command("probe", server.url)
    assert (status, "rejected the API key" in error) == (2, True)

    monkeypatch.setenv("VLLM_API_KEY", server.api_key)
    request = json.dumps({"messages": FRANCE, "max_tokens": 500})
    status, answer = command("probe", server.url + "/v1", request, "--seconds", 1)
    assert (status, answer["state"], answer["findings"]) == (0, "healthy", [])
    assert (answer["request_outcome"], answer["tokenized"]["matches"]) == ("answered", "both")
    first, *_, last = answer["counters"]
    assert last["generated_tokens"] - first["generated_tokens"] == 3
    assert mmlab.diagnose(FRANCE, serve=server).errors == ()


def test_probe_notices_ids_that_are_not_the_processors(server, gemma_folder):
    probe = mmlab.probe(server, FRANCE, serve=f"vllm serve {gemma_folder}", seconds=0.2)
    assert (probe.state, probe.tokenized.matches) == ("healthy", "neither")
    assert probe.findings[0].code == "token-drift"


def test_probe_tells_a_busy_server_from_one_with_more_load_than_it_takes(server):
    with long_requests(server, 2):
        wait_until(lambda: requests_in(server) == (2, 0))
        assert mmlab.probe(server, seconds=2).state == "healthy"
        with long_requests(server, 10):
            wait_until(lambda: requests_in(server) == (4, 8))
            probe = mmlab.probe(server, seconds=2)
            assert (probe.state, probe.errors[0].code) == ("overloaded", "server-overloaded")
            assert max(reading.waiting for reading in probe.counters) == 9
            wait_until(lambda: requests_in(server) == (4, 8))  # its own request is cancelled
    wait_until(lambda: requests_in(server) == (0, 0))


def test_probe_finds_a_stopped_engine_frozen(server):
    processes = psutil.Process(server.pid).children(recursive=True)
    (engine,) = [process for process in processes if "EngineCore" in process.name()]
    engine.suspend()
    try:
        hasty = mmlab.probe(server, timeout=1)
        probe = mmlab.probe(server, timeout=silence_that_means_frozen(hasty.counters[-1]))
    finally:
        engine.resume()
    assert (hasty.state, hasty.errors[0].code) == ("unknown", "request-timeout")
    assert (probe.state, probe.errors[0].code) == ("frozen", "engine-frozen")
    assert mmlab.probe(server, seconds=0.5).state == "healthy"


def test_a_failed_start_gives_the_logs_cause():
    with pytest.raises(mmlab.MmlabError, match="No module named 'vllm'"):
        mmlab.serve("any", python=sys.executable)


@pytest.mark.slow
def test_a_real_failed_start_gives_vllms_own_reason():
    model, flags = assets.hub_model(assets.SMOL_LM), FLAGS | {"max_model_len": 99_999}
    with pytest.raises(mmlab.MmlabError, match=r"max_model_len \(99999\) is greater than"):
        mmlab.serve(model, python=assets.cpu_vllm_python(), env=CPU, **flags)


def test_a_server_killed_mid_sweep_loses_no_finished_row(server):
    def kill(text, fraction):
        if fraction > 0:
            with suppress(psutil.NoSuchProcess):  # an earlier report has killed it
                for process in psutil.Process(server.pid).children():
                    process.kill()

    with mmlab.connect(server.url, api_key=server.api_key, concurrency=1, retries=0) as engine:
        runs = mmlab.sweep(engine, RAIN, {"warm": {}}, seeds=3, max_tokens=8, progress=kill)
    assert [run.generation.failed for run in runs.runs] == [False, True, True]
    assert "Check that the server is running" in runs.error
