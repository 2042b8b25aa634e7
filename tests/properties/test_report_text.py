"""By default a report holds none of the prompt's words, and still shows the finding."""

import dataclasses
import json
import random
from pathlib import Path

import pytest

import mmlab
from mmlab.models.tokenizers import estimate_tokens
from mmlab.reports.neutral_text import NeutralText, without_text
from tests.properties.test_report_privacy import (
    GEMMA,
    GUARD,
    ON,
    assert_absent,
    chat,
    no_figures,  # noqa: F401
    stored_results,
)

BIG = (4000, 4000)
SCHEMA = {"type": "object", "properties": {"zorba": {"enum": ["zorba one"], "default": 187123}}}
TOOL = {"type": "function", "function": {"name": "zorba", "parameters": SCHEMA}}


def with_call(arguments):
    call = {"id": "zorba", "function": {"name": "zorba", "arguments": arguments}}
    turns = [
        {"role": "user", "content": "log in", "name": "zorba"},
        {"role": "assistant", "content": "ok", "tool_calls": [call], "reasoning": "zorba knows"},
        {"role": "tool", "content": "zorba is in", "tool_call_id": "zorba", "name": "zorba"},
    ]
    return {"messages": [*turns, *chat("Is this ok?", BIG)["messages"]]}


REQUESTS = {
    "a host": chat("see intranet.zorbabank.fr for it", BIG),
    "a password in Markdown": chat("**Password:** Zorba#2024x", BIG),
    "a password in Chinese": chat("密码：Zorba#2024x", BIG),
    "a word that looks like a marker": chat("<zorba> [ZORBA] <|zorba|> 187123", BIG),
    "arguments as an object": with_call({"password": "zorbaargpw", "zorba": 187123}),
    "arguments as JSON": with_call(json.dumps({"password": "zorbaargpw", "pin": 187123})),
    "tools": chat("Hi", BIG, tools=[TOOL], tool_choice=TOOL),
    "stop strings": chat("Hi", BIG, stop=["zorba", "the zorba end"]),
    "a schema": chat("Hi", BIG, response_format={"type": "json_schema", "json_schema": SCHEMA}),
    "template variables": chat("Hi", BIG, chat_template_kwargs={"zorba": "zorba 187123"}),
    "a role": {"messages": [{"role": "zorba", "content": ["Hi", BIG]}]},
    "a raw prompt": {"prompt": "zorba<|image|>zorba", "multi_modal_data": {"image": BIG}},
    "ids": {"prompt_token_ids": [200000, 187123, 200090], "multi_modal_data": {"image": BIG}},
}


@pytest.mark.parametrize("name", REQUESTS)
def test_no_word_of_the_prompt_is_in_any_form(name):
    found = mmlab.diagnose(REQUESTS[name], model=GUARD, **ON)
    made = mmlab.report(found, *filter(None, [found.trace]))
    for word in ("zorba", "187123"):
        assert_absent(word, made)
    assert made.results[0].codes == found.codes
    assert made.results[0].status == found.status
    assert made.free_text == ()


def test_nor_is_a_word_that_a_finding_quotes():
    """These words are common enough to stand in mmlab's own sentences."""
    prompt = "<bos><start_of_turn>user\nthe private budget <start_of_image>\nis this<end_of_turn>"
    found = mmlab.diagnose(
        {"prompt": prompt, "multi_modal_data": {"image": (64, 64)}}, model=GEMMA, **ON
    )
    made = mmlab.report(found)
    assert_absent("private budget", made)
    assert "newline-merge" in made.results[0].codes
    assert made.results[0].request.prompt == (
        "<bos><start_of_turn>user\nword word word word <start_of_image>\nword word<end_of_turn>"
    )


@pytest.mark.parametrize(
    "error",
    [
        "KeyError: 'zorba'",
        "RuntimeError: cannot parse: pay the zorba bill",
        "RuntimeError: bad input {'text': 'please pay the zorb",
    ],
)
def test_nor_a_word_that_an_error_quotes(error):
    request = chat("Please pay the zorba bill.", (64, 64))
    found = mmlab.diagnose(request, model=GEMMA, log=f"{error}\n", **ON)
    made = mmlab.report(found)
    assert_absent("pay the", made)
    assert_absent("'zorba", made)
    assert error.partition(":")[0] in made.to_bytes(".md").decode()


def test_keep_text_publishes_the_words_after_review(command, tmp_path):
    request = tmp_path / "request.json"
    request.write_text(json.dumps(chat("Ask zorba", model=GEMMA)))
    for flags in ([], ["--keep-text"]):
        command("diagnose", request, "--report", tmp_path / "bug.md", *flags)
        assert ("Ask zorba" in (tmp_path / "bug.md").read_text()) == bool(flags)
    made = mmlab.report(mmlab.diagnose(request), keep_text=True)
    assert made.free_text == (("the prompt", "Ask zorba"),)


@pytest.mark.parametrize("name", ["a password in Markdown", "a password in Chinese"])
def test_kept_text_still_loses_a_named_password(name):
    found = mmlab.diagnose(REQUESTS[name], model=GUARD, **ON)
    assert_absent("zorba", mmlab.report(found, keep_text=True))


def test_kept_tool_arguments_still_lose_a_password():
    request = with_call({"password": "quokka"})
    assert_absent("quokka", mmlab.report(mmlab.diagnose(request, model=GUARD), keep_text=True))


def test_neutral_text_keeps_the_length_and_the_edges():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices("abc 12密\n.", k=rng.randrange(1, 200)))
        neutral = NeutralText(GEMMA).text(text)
        assert estimate_tokens(neutral) == estimate_tokens(text) or len(text.strip()) < 5
        assert neutral.replace(neutral.strip(), "") == text.replace(text.strip(), "")


def test_a_prompt_that_overflows_by_one_token_still_does():
    request = chat("Why, zorba? 12345. " * 40, (64, 64))
    total = mmlab.tokens(request, GEMMA, tokenizer="outline").total
    found = mmlab.diagnose(request, serve=f"vllm serve {GEMMA} --max-model-len {total}", **ON)
    made = mmlab.report(found)
    assert made.results[0].trace.total == total
    assert made.reproduction.finding.code == "context-overflow"
    assert made.reproduction.is_shown


def test_an_id_beyond_the_vocabulary_is_still_rejected():
    found = mmlab.diagnose({"prompt_token_ids": [2, 4321, 900_001, 900_002]}, model=GEMMA, **ON)
    made = mmlab.report(found)
    assert made.results[0].request.prompt_token_ids == (2, 1000, 1000, 900_002)
    assert (made.reproduction.finding.code, made.reproduction.is_shown) == ("request-invalid", True)


def test_a_finding_that_needs_the_words_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma3"}')
    (tmp_path / "chat_template.jinja").write_text(
        "{% if 'zorba' in messages[0].content %}{{ raise_exception('No.') }}{% endif %}"
        "<bos>{{ messages[0].content }}"
    )
    found = mmlab.diagnose(chat("Ask zorba"), model=tmp_path, **ON)
    assert found.codes[0] == "template-refused"
    with pytest.raises(mmlab.MmlabError, match="keep_text"):
        mmlab.report(found)
    assert mmlab.report(found, keep_text=True).results[0].codes[0] == "template-refused"


def test_a_real_run_keeps_what_was_measured_and_says_what_it_ran():
    found, run = stored_results()[:2]
    assert run.measured.ids
    made = mmlab.report(found, run)
    published = made.results[1]
    assert published.measured == dataclasses.replace(run.measured, ids=None)
    assert (published.agrees, published.summary) == (run.agrees, run.summary)
    assert published.request.text != run.request.text
    assert "It ran the original prompt" in made.to_bytes(".md").decode()
    differing = dataclasses.replace(run, measured=dataclasses.replace(run.measured, ids=(1, 2)))
    assert mmlab.report(differing).results[0].disagreements == differing.disagreements == ("ids",)


def test_a_report_about_generated_text_keeps_it():
    sweep = mmlab.open_sweep(Path(__file__).parents[1] / "formats" / "sweep-1.json")
    assert without_text(sweep) is sweep
    shown = [each.text for each in mmlab.report(sweep).free_text]
    assert sweep.runs[0].generation.text in shown


def frame(path, function):
    return f'  File "/opt/site-packages/{path}", line 10, in {function}\n    x()\n'


def test_only_frames_of_released_code_keep_their_names():
    frames = [
        frame("vllm/model_executor/models/zorbabank_vl.py", "load"),
        frame("transformers/models/zorbabank/modeling_zorbabank.py", "forward"),
        frame("vllm/multimodal/utils.py", "load_zorbabank"),
        frame("torch/nn/modules/module.py", "_call_impl"),
        frame("vllm/model_executor/models/gemma3_mm.py", "forward"),
    ]
    log = f"Traceback (most recent call last):\n{''.join(frames)}RuntimeError: boom\n"
    made = mmlab.report(mmlab.diagnose(log=log))
    assert_absent("zorba", made)
    text = made.to_bytes(".md").decode()
    assert 'vllm/multimodal/utils.py", line 10' in text
    assert 'torch/nn/modules/module.py", line 10, in _call_impl' in text
    assert 'gemma3_mm.py", line 10, in forward' in text


@pytest.mark.parametrize(
    ("name", "public"),
    [
        ("saves/zorbabank-Llama-Guard-4-12B", GUARD),
        ("zorbabank/gemma-3-27b-it", "google/gemma-3-27b-it"),
        ("Qwen/Qwen2.5-VL-72B-zorbabank", "Qwen/Qwen2.5-VL-72B-Instruct"),
        ("zorbabank/vision", "local-model"),
    ],
)
@pytest.mark.parametrize("keep_text", [False, True])
def test_a_name_that_only_looks_like_a_hub_id_is_not_published(name, public, keep_text):
    found = mmlab.diagnose(chat("Is this ok?", BIG, model=name), serve=f"vllm serve {name}")
    made = mmlab.report(found, keep_text=keep_text)
    assert_absent("zorba", made)
    assert made.reproduction.given.model == public
