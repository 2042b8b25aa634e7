"""The built-in chat templates leave out and refuse what the real ones do."""

import pytest

import mmlab

PHOTO = (640, 480)
STRING = "--chat-template-content-format string"


def turn(role, *content):
    return {"role": role, "content": list(content)}


def errors(messages, model, flags=""):
    diagnosis = mmlab.diagnose(
        messages,
        serve=f"vllm serve {model} --max-model-len 20000 {flags}",
        vllm="0.35.0",
        gpu="H100",
    )
    return list(diagnosis.errors)


def prompt(messages, **kwargs):
    body = {"messages": messages, "chat_template_kwargs": kwargs, "add_generation_prompt": False}
    return mmlab.tokens(body, "guard4", tokenizer="outline").prompt


def test_guards_prompt_has_the_real_structure():
    text, image = prompt([turn("user", "hi")]), prompt([turn("user", "one", PHOTO, "two")])
    assert text.count("<|header_start|>") == 2
    assert text.endswith("assistant<|header_end|>\n\n")
    assert ("S14" in text, "S14" in image) == (True, False)
    assert "<|image|>User: one" in image
    assert "last Agent" in prompt([turn("user", "hi"), turn("assistant", "no")])
    custom = prompt(
        [turn("user", "hi")], categories={"A": "Spam", "B": "Ham"}, excluded_category_keys=["B"]
    )
    assert ("A: Spam" in custom, "Ham" in custom, "S1" in custom) == (True, False, False)


@pytest.mark.parametrize(
    ("content", "flags", "fix"),
    [
        (["a"], STRING, "content-format openai"),
        (["Look", PHOTO], STRING, "content-format openai"),
        ([PHOTO], "", "a text"),
        ([PHOTO], STRING, "content-format openai"),
    ],
)
def test_content_that_does_not_reach_guard_is_the_first_finding(content, flags, fix):
    first = errors([turn("user", *content)], "meta-llama/Llama-Guard-4-12B", flags)[0]
    assert (first.code, fix in first.fix, first.passing is not None) == (
        "content-dropped",
        True,
        True,
    )


@pytest.mark.parametrize(
    ("model", "roles", "refused"),
    [
        ("meta-llama/Llama-Guard-4-12B", "user assistant", False),
        ("meta-llama/Llama-Guard-4-12B", "system user", True),
        ("mistralai/Mistral-Small-3.1-24B-Instruct-2503", "system user assistant user", False),
        ("mistralai/Mistral-Small-3.1-24B-Instruct-2503", "system user user", True),
        ("mistralai/Mistral-Small-3.1-24B-Instruct-2503", "assistant user", True),
        ("Qwen/Qwen3.5-9B", "system user user", False),
        ("Qwen/Qwen3.5-9B", "user system user", True),
        ("Qwen/Qwen3.5-9B", "system assistant", True),
        ("Qwen/Qwen3-VL-8B-Instruct", "user system user", False),
    ],
)
def test_roles(model, roles, refused):
    findings = errors([turn(role, "Hello") for role in roles.split()], model)
    assert [finding.code for finding in findings] == (["template-refused"] if refused else [])


def test_qwen35_refuses_an_image_in_a_system_message():
    (finding,) = errors([turn("system", "Judge", PHOTO), turn("user", "Well?")], "Qwen/Qwen3.5-9B")
    assert finding.code == "template-refused"
