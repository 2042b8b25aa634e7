"""The checks of a request's fields and of its client, against real vLLM releases."""

import json
import random
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

import mmlab
from mmlab.core.case import Case, Client, Understood
from mmlab.core.deployment import Deployment
from mmlab.core.releases import find_release
from mmlab.read.request import read_request
from mmlab.real import job, run
from mmlab.real.child import child_environment
from mmlab.real.session import HARNESS
from mmlab.simulate.request.api import request_api, request_table
from mmlab.simulate.request.checks import check_client
from tests.support import assets

RELEASES = [
    "0.9.2",
    "0.36.0",
    *(pytest.param(v, marks=pytest.mark.slow) for v in ("0.11.0", "0.19.0")),
]
PROBE = Path(__file__).parents[1] / "support" / "client_probe.py"
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
GOOD_HEADERS = {"content-type": "application/json", "authorization": "Bearer probe-key"}
GOOD = {
    "method": "POST",
    "path": "/v1/chat/completions",
    "headers": GOOD_HEADERS,
    "body": json.dumps(CHAT),
}
HTTP_REQUESTS = [
    GOOD | change
    for change in (
        {},
        {"method": "GET"},
        {"method": "PUT"},
        {"path": "/chat/completions"},
        {"path": "/v1/v1/chat/completions"},
        {"path": "/v1//chat/completions"},
        {"path": "/v1/chat/completion"},
        {"path": "/v1"},
        {"path": "/v1/chat/completions/"},
        {"path": "/v1/completions"},
        {"body": json.dumps({"prompt": "Hi"})},
        {"path": "/v1/completions", "body": json.dumps({"prompt": "Hi"})},
        {"path": "/v1/completions", "body": json.dumps({"prompt_token_ids": [1, 2]})},
        {"headers": {"authorization": "Bearer probe-key"}},
        {"headers": GOOD_HEADERS | {"content-type": "application/x-www-form-urlencoded"}},
        {"headers": GOOD_HEADERS | {"content-type": "application/json; charset=utf-8"}},
        {"headers": GOOD_HEADERS | {"content-type": "Application/JSON"}},
        {"headers": {"content-type": "application/json"}},
        {"headers": GOOD_HEADERS | {"authorization": "Bearer other"}},
        {"headers": dict.fromkeys(request_table()["headers"]["harmless"], "1") | GOOD_HEADERS},
    )
]


@cache
def probed(version):
    installed = assets.real_vllm(version)
    variables = {
        "PYTHONPATH": ":".join(map(str, (*installed.path, HARNESS))),
        "HF_HUB_OFFLINE": "1",
        "VLLM_PLUGINS": "",
        "VLLM_NO_USAGE_STATS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    printed = subprocess.check_output(
        [installed.python, "-P", PROBE],
        input=json.dumps(HTTP_REQUESTS),
        text=True,
        env=child_environment(variables, ("VLLM_", "PYTHONDONTWRITEBYTECODE")),
    )
    return json.loads(printed.splitlines()[-1])


def client_findings(sent, version):
    body, key = json.loads(sent["body"]), sent["headers"].get("authorization")
    client = Client(
        route="http",
        url=f"http://localhost:8000{sent['path']}",
        method=sent["method"],
        headers=sent["headers"],
        sends_key=key is not None,
        key_matches=key == GOOD_HEADERS["authorization"],
        body_keys=tuple(body),
    )
    deployment = replace(Deployment.from_flags("m", {"api_key": "probe-key"}), vllm=version)
    case = Case(None, deployment, client=client, reading=Understood(launcher="vllm serve"))
    return list(check_client(case, read_request(body)))


@pytest.mark.parametrize("version", RELEASES)
def test_the_recorded_names_are_those_of_the_imported_release(version):
    real, recorded = probed(version), request_api(find_release(version)[0])._asdict()
    tables = real.keys() - {"statuses"}
    assert {name: set(recorded[name]) for name in tables} == {
        name: set(real[name]) for name in tables
    }


@pytest.mark.parametrize("version", RELEASES)
def test_a_client_gets_a_finding_exactly_where_the_server_does_not_take_its_request(version):
    for sent, status in zip(HTTP_REQUESTS, probed(version)["statuses"], strict=True):
        severities = {finding.severity for finding in client_findings(sent, version)}
        expected = {200: set(), 307: {"warning"}}.get(status, {"error"})
        assert severities == expected, (sent, status)


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


PLAIN_SCHEMA = {
    "$defs": {"Kind": {"enum": ["cat", "dog"], "title": "Kind", "type": "string"}},
    "properties": {
        "kind": {"$ref": "#/$defs/Kind"},
        "age": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
        "names": {"type": "array", "items": {"type": "string"}, "description": "All of them"},
    },
    "required": ["kind"],
    "additionalProperties": False,
    "type": "object",
}
TOOL = {"type": "function", "function": {"name": "look"}}
ODD_VALUES = (None, True, 0, 1, -1, -2, 1.5, 100, "1", "word", "", [], ["word"], [1], {}, {"1": 1})
# Some servers answer any other type in these with HTTP 500, which ends a real run.
SAFE_TYPES = {
    "top_logprobs": int | float,
    "prompt_logprobs": int | float,
    "structured_outputs": dict,
}
COMPLETION_FIELDS = [
    {},
    {"prompt": ""},
    {"prompt": [9999999]},
    {"logprobs": True},
    {"logprobs": 5},
    {"logprobs": 21},
    {"max_tokens": 0},
    {"max_tokens": 0, "echo": True},
    {"max_tokens": None},
    {"n": None},
    {"suffix": "."},
]
CHAT_FIELDS = [
    {"response_format": schema_format(PLAIN_SCHEMA)},
    {"response_format": schema_format({"type": "str"})},
    {"response_format": {"type": "json_object"}},
    {"response_format": {"type": "json"}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": PLAIN_SCHEMA}}},
    {"structured_outputs": {"choice": ["yes", "no"]}},
    {"structured_outputs": {"regex": r"\w+@[^.]+\.(?:com|org)\n"}},
    {"structured_outputs": {"json": "{not json"}},
    {"structured_outputs": {"choice": ["yes"], "regex": "no"}},
    {"guided_json": PLAIN_SCHEMA},
    {"guided_choice": ["yes"], "guided_regex": "no"},
    {"tools": [{"name": "look"}], "tool_choice": "none"},
    {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "other"}}},
    {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "look"}}},
    {"tools": [TOOL], "tool_choice": "any"},
    {"stop": list("abcde")},
    {"stop_token_ids": list(range(129))},
    {"bad_words": [""]},
    {"logit_bias": {"word": 5}},
    {"logit_bias": {"9999999": 5}},
    {"allowed_token_ids": [9999999]},
    {"seed": 2**63},
    {"cache_salt": "a/b"},
    {"logprobs": True, "top_logprobs": -1},
    {"stream": True, "prompt_logprobs": 1},
    {"stream": True, "stream_options": {"include_usage": "perhaps"}},
    {"chat_template": "{{ messages[0].role }}"},
    {"max_tokens": "9000"},
    {"tool_choice": None},
    {"reasoning_effort": "word"},
    {"truncate_prompt_tokens": 0},
    {"truncate_prompt_tokens": 9000},
    {"continue_final_message": True, "add_generation_prompt": False},
]


def odd_bodies(version):
    """Return a body for each odd value in each field that mmlab vouches for."""
    api, table = request_api(find_release(version)[0]), request_table()["fields"]
    vouched = {*table["checked"], *table["harmless"]} - {"messages", "prompt", "model"}
    bodies = []
    for name in sorted(vouched & api.chat_fields.keys()):
        safe = [v for v in ODD_VALUES if v is None or isinstance(v, SAFE_TYPES.get(name, object))]
        bodies += [CHAT | {name: value} for value in safe]
    return bodies


@pytest.mark.parametrize("count", [40, pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("version", RELEASES)
def test_a_body_with_a_tick_runs_and_one_with_an_error_is_rejected(version, count, monkeypatch):
    assets.real_vllm(version)

    # A real run passes on only the fields that mmlab doubts. Here it must get them all.
    def with_all_fields(request, server):
        return job.describe_request(replace(request, options={}), server) | request.options

    monkeypatch.setattr(run, "describe_request", with_all_fields)
    bodies = odd_bodies(version)
    bodies = random.Random(version).sample(bodies, count) if count else bodies
    bodies += [CHAT | fields for fields in CHAT_FIELDS]
    bodies += [{"prompt": "<|im_start|>user\nHi"} | fields for fields in COMPLETION_FIELDS]
    serve = "vllm serve Qwen/Qwen2.5-VL-3B-Instruct --max-model-len 8192"
    statuses, wrong = [], []
    for body in bodies:
        try:
            diagnosis = mmlab.diagnose(body, serve=serve, vllm=version, gpu="H100 80GB")
        except mmlab.MmlabError:  # bad input gets no verdict
            continue
        statuses.append(diagnosis.status)
        if diagnosis.status in ("no fault found", "fault"):
            real = mmlab.verify(diagnosis, progress=False).measured
            # The stand-in engine compiles no grammar, so a constrained request waits in it.
            is_admitted = real.outcome in ("ok", "hang")
            if is_admitted != (diagnosis.status == "no fault found"):
                wrong.append((body, diagnosis.summary, real.error))
    assert not wrong, "\n".join(map(str, wrong))
    assert min(statuses.count("no fault found"), statuses.count("fault")) > 15
