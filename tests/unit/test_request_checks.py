"""Each piece of a request is checked, known not to matter, or named as not checked."""

import random
from dataclasses import replace

import pytest

import mmlab
from mmlab.core.case import Case, Client, Understood
from mmlab.core.deployment import Deployment
from mmlab.core.facts import read_facts
from mmlab.core.finding import NOT_CHECKED
from mmlab.core.media import Image, Video
from mmlab.core.releases import NEWEST, RELEASES
from mmlab.core.request import Message, Part, Request, user_turn
from mmlab.simulate.request.api import request_api, request_table
from mmlab.simulate.request.checks import check_client, check_request
from mmlab.simulate.server import resolve

QWEN = "Qwen/Qwen2.5-VL-7B-Instruct"
URL = "http://localhost:8000/v1/chat/completions"
JSON = {"content-type": "application/json"}
UNREACHABLE, INVALID = ("server-unreachable", "error"), ("request-invalid", "error")
UNCHECKED, IGNORED = (NOT_CHECKED, "note"), ("field-ignored", "warning")
DROPPED, NOT_SERVED = ("content-dropped", "error"), ("model-not-served", "error")
TOOL = {"type": "function", "function": {"name": "look"}}


def sent_case(request=None, flags=None, vllm="0.35.0", **client):
    """Return the case of a `vllm serve` command and a healthy curl, with some changes."""
    deployment = replace(Deployment.from_flags(QWEN, flags or {}), vllm=vllm)
    client = Client(**{"route": "http", "url": URL, "method": "POST", "headers": JSON} | client)
    reading = Understood(launcher="vllm serve", served_names=(QWEN,))
    return Case(request or user_turn("Hi"), deployment, client=client, reading=reading)


def findings(case):
    return [*check_client(case, case.request), *check_request(case, case.request, resolve(case))]


def verdicts(case):
    return [(finding.code, finding.severity) for finding in findings(case)]


def with_fields(vllm="0.35.0", flags=None, **fields):
    return sent_case(user_turn("Hi", **fields), flags, vllm)


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_every_release_is_recorded_and_the_table_lists_only_real_names():
    assert list(read_facts("request_fields.json")["releases"]) == [r.name for r in RELEASES]
    names = {name for release in RELEASES for table in request_api(release) for name in table}
    table = request_table()
    listed = [*table["fields"]["checked"], *table["fields"]["harmless"]]
    assert len(listed) == len(set(listed))
    assert {*listed, *table["equivalents"].values()} <= names


@pytest.mark.parametrize(
    ("url", "flags", "expected"),
    [
        (URL, {}, []),
        ("localhost:8000/v1/chat/completions", {}, []),
        ("http://0.0.0.0:8001/v1/chat/completions", {"port": 8001}, []),
        ("http://[::1]:8000/v1/chat/completions", {}, []),
        ("http://10.0.0.5:8000/v1/chat/completions", {"host": "0.0.0.0"}, []),
        ("http://$HOST:8000/v1/chat/completions", {}, []),
        ("http://localhost:8000/llm/v1/chat/completions", {"root_path": "/llm"}, []),
        ("https://localhost:8000/v1/chat/completions", {"ssl_certfile": "c.pem"}, []),
        (URL, {"port": 8001}, [UNREACHABLE]),
        (URL, {"ssl_certfile": "c.pem"}, [UNREACHABLE]),
        ("https://localhost:8000/v1/chat/completions", {}, [UNREACHABLE]),
        ("http://10.0.0.5:8000/v1/chat/completions", {"host": "127.0.0.1"}, [UNREACHABLE]),
        ("https://llm.example.com/v1/chat/completions", {}, [UNCHECKED]),
        ("http://localhost:$PORT/v1/chat/completions", {}, [UNCHECKED]),
        ("http://localhost:8000/chat/completions", {}, [INVALID]),
        ("http://10.0.0.5:8000/v1/v1/chat/completions", {}, [INVALID]),
        ("http://localhost:8000/llm/v1/chat/completions", {}, [INVALID]),
        ("http://localhost:8000/v1/completions", {}, [INVALID]),
        ("http://localhost:8000/api/chat", {}, [INVALID]),
        ("http://localhost:8000/tokenize", {}, [UNCHECKED]),
        (f"{URL}/", {}, [("request-invalid", "warning")]),
        (f"{URL}?temperature=0", {}, [UNCHECKED]),
    ],
)
def test_a_url_against_the_serve_command(url, flags, expected):
    assert verdicts(sent_case(flags=flags, url=url)) == expected


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://localhost:9000/v1/chat/completions", []),
        ("https://llm.example.com/v1/chat/completions", []),
        ("$BASE_URL/chat/completions", []),
        ("{base_url}/v1/completions", [INVALID]),
        ("http://localhost:8000/chat/completions", [INVALID]),
        ("http://localhost:8000/llm/v1/chat/completions", [UNCHECKED]),
        ("http://localhost:4000/chat/completions", [UNCHECKED]),
    ],
)
def test_a_url_without_a_serve_command(url, expected):
    assert verdicts(replace(sent_case(url=url), reading=Understood())) == expected


@pytest.mark.parametrize(
    ("origin", "published", "flags", "expected"),
    [
        ("localhost:9000", {9000: 8000}, {}, []),
        ("vllm:8000", {9000: 8000}, {}, []),
        ("localhost:8000", {9000: 8000}, {}, [UNREACHABLE]),
        ("localhost:8000", {8000: 8000}, {"port": 8001}, [UNREACHABLE]),
        ("localhost:8000", {8000: 8000}, {"host": "localhost"}, [UNREACHABLE]),
        ("localhost:8000", {}, {}, [("server-unreachable", "warning")]),
    ],
)
def test_a_containers_published_ports(origin, published, flags, expected):
    case = sent_case(flags=flags, url=f"http://{origin}/v1/chat/completions")
    assert verdicts(replace(case, published_ports=published)) == expected


@pytest.mark.parametrize(
    ("client", "expected"),
    [
        ({"headers": JSON | {"sec-fetch-mode": "cors", "x-request-id": "1"}}, []),
        ({"headers": JSON | {"content-encoding": "gzip"}}, [UNCHECKED]),
        ({"headers": {"content-type": "application/x-www-form-urlencoded"}}, [INVALID]),
        ({"headers": {}}, [INVALID]),
        ({"method": "GET"}, [INVALID]),
        ({"json_error": "Expecting value"}, [INVALID]),
        ({"sdk_keywords": ("model", "messages", "temperature", "extra_body", "timeout")}, []),
        ({"sdk_keywords": ("model", "messages", "top_k")}, [INVALID]),
        ({"sdk_keywords": ("messages",)}, [INVALID]),
        ({"sdk_keywords": ("messages", "**")}, []),
        ({"body_keys": ("messages", "multi_modal_data")}, [DROPPED]),
        ({"body_keys": ("messages", "extra_body")}, [IGNORED]),
    ],
)
def test_how_the_body_is_sent(client, expected):
    assert verdicts(sent_case(**client)) == expected


@pytest.mark.parametrize(
    ("sends_key", "key_matches", "expected"),
    [
        (True, True, []),
        (True, None, [UNCHECKED]),
        (True, False, [("api-key-refused", "error")]),
        (False, None, [("api-key-refused", "error")]),
    ],
)
def test_a_key_matters_only_to_a_server_that_has_one(sends_key, key_matches, expected):
    client = {"sends_key": sends_key, "key_matches": key_matches}
    assert verdicts(sent_case(flags={"api_key": "k"}, **client)) == expected
    assert verdicts(sent_case(**client)) == []


@pytest.mark.parametrize(
    ("asked", "served", "expected"),
    [
        (None, ("vl",), []),
        ("adapter", (QWEN, "adapter"), []),
        ("google/gemma-3-4b-it", ("gemma3-4b",), []),
        ("Qwen2.5-VL-7B-Instruct", (QWEN,), [NOT_SERVED]),
        (QWEN.lower(), (QWEN,), [NOT_SERVED]),
        ("/models/vl", ("/models/vl/",), [NOT_SERVED]),
        ("/home/me/vl", ("~/vl",), [UNCHECKED]),
    ],
)
def test_the_models_name_must_be_a_served_one(asked, served, expected):
    case = sent_case(replace(user_turn("Hi"), model=asked))
    assert verdicts(replace(case, reading=replace(case.reading, served_names=served))) == expected


@pytest.mark.parametrize(
    ("vllm", "client", "expected"),
    [
        ("0.11.0", {"sampling_keywords": ("temperature", "max_tokens", "seed")}, []),
        ("0.11.0", {"sampling_keywords": ("max_new_tokens",)}, [INVALID]),
        ("0.11.0", {"sampling_keywords": ("guided_decoding",)}, [UNCHECKED]),
        ("0.12.0", {"sampling_keywords": ("guided_decoding",)}, [INVALID]),
        ("0.35.0", {"call_keywords": ("sampling_params", "use_tqdm")}, []),
        ("0.35.0", {"call_keywords": ("temperature",)}, [INVALID]),
        ("0.35.0", {"call_keywords": ("lora_request",)}, [UNCHECKED]),
        ("0.8.5", {"call_keywords": ("chat_template_kwargs",)}, [INVALID]),
    ],
)
def test_the_llm_classes_keywords(vllm, client, expected):
    case = Case(user_turn("Hi"), Deployment(QWEN, vllm, offline=True))
    assert verdicts(replace(case, client=Client("LLM.chat", **client))) == expected


@pytest.mark.parametrize(
    ("vllm", "fields", "expected"),
    [
        ("0.35.0", {"temperature": "0.7", "seed": 1, "stream": False, "stop": None}, []),
        ("0.35.0", {"priority": 0, "chat_template_kwargs": {"enable_thinking": False}}, []),
        ("0.35.0", {"temperature": "warm"}, [INVALID]),
        ("0.35.0", {"max_tokens": 1.5}, [INVALID]),
        ("0.35.0", {"stream": "perhaps"}, [INVALID]),
        ("0.35.0", {"logprobs": 5}, [INVALID]),
        ("0.35.0", {"logit_bias": {"999999": 1}}, [INVALID]),
        ("0.35.0", {"logit_bias": {"99": 1}}, []),
        ("0.27.0", {"stop": list("abcde")}, []),
        ("0.28.0", {"stop": list("abcde")}, [INVALID]),
        ("0.11.0", {"guided_json": {"type": "object"}}, []),
        ("0.12.0", {"guided_json": {"type": "object"}}, [IGNORED]),
        ("0.9.2", {"structured_outputs": {"choice": ["a"]}}, [IGNORED]),
        ("0.35.0", {"structured_outputs": {"choice": ["a"]}}, []),
        ("0.35.0", {"structured_outputs": {"regex": "(?=a)b"}}, [UNCHECKED]),
        ("0.35.0", {"structured_outputs": {"grammar": 'root ::= "a"'}}, [UNCHECKED]),
        ("0.35.0", {"response_format": schema_format({"type": "str"})}, [INVALID]),
        ("0.35.0", {"response_format": schema_format({"$ref": "#/$defs/gone"})}, [UNCHECKED]),
        ("0.35.0", {"response_format": {"type": "json_object", "schema": {}}}, [UNCHECKED]),
        ("0.28.0", {"cache_salt": 3}, [INVALID]),  # its schema has no greatest length
        ("0.35.0", {"max_new_tokens": 100}, [IGNORED]),
        ("0.35.0", {"temprature": 0}, [IGNORED]),
        ("0.35.0", {"use_beam_search": True}, [UNCHECKED]),
        ("0.35.0", {"images": ["..."]}, [DROPPED]),
        ("0.9.2", {"chat_template": "{{ 1 }}"}, [UNCHECKED]),
        ("0.11.0", {"chat_template": "{{ 1 }}"}, [("flag-missing", "error"), UNCHECKED]),
    ],
)
def test_a_bodys_fields(vllm, fields, expected):
    assert verdicts(with_fields(vllm, **fields)) == expected


@pytest.mark.parametrize(("vllm", "is_refused"), [("0.13.0", False), ("0.14.0", True)])
def test_a_required_tool_needs_a_parser_from_0_14_0(vllm, is_refused):
    case = with_fields(vllm, tools=[TOOL], tool_choice="required")
    assert (("flag-missing", "error") in verdicts(case)) == is_refused


def test_only_the_server_reads_a_string_as_a_number():
    request = user_turn("Hi", temperature="0.7")
    assert verdicts(Case(request, Deployment(QWEN))) == []
    assert verdicts(Case(request, Deployment(QWEN, offline=True))) == [INVALID]


def test_one_change_mends_all_rejected_fields_and_keeps_the_others():
    case = with_fields(top_p=0, stop=5, top_logprobs=3, seed=7)
    (rejected,) = findings(case)
    mended = rejected.changes[0].request
    assert mended.options == {"top_logprobs": 3, "logprobs": True, "seed": 7}
    assert findings(replace(case, request=mended)) == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"unknown_keys": ("detail", "uuid")}, []),
        ({"unknown_keys": ("images",)}, [DROPPED]),
        ({"unknown_keys": ("max_pixels",)}, [IGNORED]),
        ({"messages": (Message("human", (Part.of("Hi"),)),)}, [UNCHECKED]),
        ({"messages": (Message("user", ()),)}, [("request-invalid", "warning")]),
    ],
)
def test_a_messages_keys_role_and_content(changes, expected):
    assert verdicts(sent_case(replace(user_turn("Hi"), **changes))) == expected


@pytest.mark.parametrize(
    ("vllm", "part_type", "is_refused"),
    [
        ("0.9.2", "input_text", True),
        ("0.10.0", "input_text", False),
        ("0.35.0", "image", True),
        ("0.35.0", "file", True),
        ("0.35.0", "flat image_url", True),
        ("0.35.0", "untyped image_url", False),
        ("0.35.0", "untyped text", True),
    ],
)
def test_a_part_type_needs_a_parser_in_the_release(vllm, part_type, is_refused):
    case = replace(sent_case(vllm=vllm), sent_part_types=(part_type,))
    assert verdicts(case) == [INVALID] * is_refused


@pytest.mark.parametrize(
    ("medium", "is_refused"),
    [
        (Image(url="https://Example.com:8443/cat.jpg"), False),
        (Image(url="https://cdn.example.com/cat.jpg"), True),
        (Image(url="https://example.com@example.org/cat.jpg"), True),
        (Video(url="https://example.org/cat.mp4"), True),
    ],
)
def test_a_medium_must_come_from_an_allowed_domain(medium, is_refused):
    case = sent_case(user_turn(medium), {"allowed_media_domains": ["example.com"]})
    assert verdicts(case) == [("media-not-allowed", "error")] * is_refused
    for finding in findings(case):
        allowed = case.deployment.changed(**finding.changes[0].flags)
        assert findings(replace(case, deployment=allowed)) == []


NEW = "zorblat"
NEW_PIECES = {
    "field": with_fields(**{NEW: 1}),
    "nested field": with_fields(stream=True, stream_options={NEW: 1}),
    "template kwarg": with_fields(chat_template_kwargs={NEW: 1}),
    "processor kwarg": with_fields("0.11.0", mm_processor_kwargs={NEW: 1}),
    "loader kwarg": with_fields("0.19.0", media_io_kwargs={NEW: {}}),
    "schema keyword": with_fields(response_format=schema_format({NEW: 1})),
    "header": sent_case(headers=JSON | {NEW: "1"}),
    "query": sent_case(url=f"{URL}?{NEW}=1"),
    "path": sent_case(url=f"http://localhost:8000/{NEW}"),
    "method": sent_case(method=NEW),
    "keyword": sent_case(sdk_keywords=("model", NEW)),
    "key": sent_case(replace(user_turn("Hi"), unknown_keys=(NEW,))),
    "role": sent_case(Request((Message(NEW, (Part.of("Hi"),)),))),
    "part": sent_case(Request((Message("user", (Part("other", NEW),)),))),
}


@pytest.mark.parametrize("kind", NEW_PIECES)
def test_a_piece_that_nobody_thought_of_is_named(kind):
    assert any(NEW in finding.message for finding in findings(NEW_PIECES[kind]))


def test_no_value_of_any_field_makes_a_check_raise():
    rng = random.Random(0)
    leaves = [None, True, 0, -1, 2.5, 10**400, float("nan"), "", "1", "json_schema", "{", "("]
    keys = ["type", "function", "name", "json", "regex", "json_schema", "schema", "required", "1"]

    def value(depth):
        kind = rng.choice(["leaf", "list", "dict"]) if depth else "leaf"
        if kind == "list":
            return [value(depth - 1) for _ in range(rng.randrange(3))]
        if kind == "dict":
            return {key: value(depth - 1) for key in rng.sample(keys, rng.randrange(4))}
        return rng.choice(leaves)

    # The reader refuses a value for these unless it is an object.
    objects = {"mm_processor_kwargs", "media_io_kwargs", "chat_template_kwargs"}
    names = sorted({*request_api(NEWEST).chat_fields, "guided_json", "guided_regex"} - objects)
    outcomes = set()
    for _ in range(600):
        fields = {name: value(3) for name in rng.sample(names, 3)}
        case = sent_case(user_turn("Hi", **fields), vllm=rng.choice(["0.9.2", "0.35.0"]))
        offline = replace(case.deployment, offline=rng.random() < 0.3)
        outcomes.update(verdicts(replace(case, deployment=offline)))
    assert {INVALID, UNCHECKED, IGNORED} <= outcomes


def test_continue_final_message_ends_the_prompt_with_the_last_text():
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2,"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    trace = mmlab.tokens({"messages": messages} | fields, model=QWEN)
    assert trace.prompt.endswith("assistant\n1, 2,")


@pytest.mark.parametrize(
    ("vllm", "fields", "expected"),
    [
        ("0.10.1", {"truncate_prompt_tokens": 200_000}, []),
        ("0.10.2", {"truncate_prompt_tokens": 200_000}, [INVALID]),
        ("0.15.1", {"truncate_prompt_tokens": 200_000}, [INVALID]),
        ("0.14.1", {"structured_outputs": {}}, [UNCHECKED]),
        ("0.15.0", {"structured_outputs": {}}, [INVALID]),
    ],
)
def test_a_refusal_starts_with_the_release_that_has_it(vllm, fields, expected):
    request = replace(user_turn("Hi"), options=fields)
    assert verdicts(sent_case(request, vllm=vllm)) == expected
