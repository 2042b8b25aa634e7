"""Whole issues and mixed pastes: the parts are sorted, and nothing unread passes in silence."""

import json
import re
from pathlib import Path

import pytest

import mmlab
from mmlab.read.case import read_case

ISSUES = Path(__file__).parents[1] / "data" / "issues"
GEMMA, GUARD = "google/gemma-3-4b-it", "meta-llama/Llama-Guard-4-12B"
EXAMPLE_BUGS = {
    "newline-merge": (GEMMA, "0.8.4", "NVIDIA H100 80GB HBM3"),
    "encoder-hang": (GUARD, "0.9.2", "NVIDIA A100-SXM4-80GB"),
    "attention-config": (GEMMA, "0.9.2", "NVIDIA L4"),
}
FORMS = {
    "as filed": lambda text: text,
    "without fences": lambda text: re.sub(r"(?m)^```.*\n", "", text),
    "from Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "quoted in a reply": lambda text: re.sub(r"(?m)^", "> ", text),
    "in pre tags": lambda text: re.sub(r"(?ms)^```\w*\n(.*?)^```", r"<pre>\n\1</pre>", text),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("code", EXAMPLE_BUGS)
def test_an_issue_gives_its_cause_with_no_flag_added(command, tmp_path, code, form):
    text = FORMS[form]((ISSUES / f"{code}.md").read_text())
    (tmp_path / "issue.md").write_bytes(text.encode())
    status, answer = command("diagnose", tmp_path / "issue.md")
    first, understood = answer["findings"][0], answer["understood"]
    assert (status, first["code"], first["severity"], first["fix_checked"]) == (
        1,
        code,
        "error",
        True,
    )
    assert (understood["model"], understood["vllm"], understood["gpu"]) == EXAMPLE_BUGS[code]
    assert {"a Python script", "a serve command", "collect_env"} <= set(understood["parts"])
    assert [each[:9] for each in understood["unread"]] == ["the prose"]


def test_what_was_understood_stands_first():
    text = mmlab.text(mmlab.diagnose(ISSUES / "encoder-hang.md"))
    words = [
        "a Python script",
        GUARD,
        "--max-model-len 8192",
        "4000×4000",
        "Not understood",
        "encoder-hang",
    ]
    assert sorted(words, key=text.index) == words


def test_the_parts_that_a_report_needs():
    reading = mmlab.diagnose(ISSUES / "newline-merge.md").reading
    assert "--max_model_len 8192" in map(str, reading.flags)
    assert reading.environment == {"CUDA_VISIBLE_DEVICES": "0"}
    assert "transformers==4.51.3" in reading.collect_env
    assert "Expected there to be 1 prompt updates" in reading.traceback


def test_several_files_and_logs_are_one_case(command, tmp_path):
    files = {
        "serve.sh": f"vllm serve {GUARD}",
        "body.json": json.dumps(
            [{"role": "user", "content": ["Ok?", {"type": "image", "image": "4000x4000"}]}]
        ),
        "a.log": "INFO 07-22 10:00:00 [api_server.py:1395] vLLM API server version 0.9.2\n",
        "env.txt": "Collecting environment information...\nGPU 0: NVIDIA A100-SXM4-80GB\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    serve, body, log, env = (tmp_path / name for name in files)
    status, answer = command("diagnose", serve, body, "--log", log, "--log", env)
    assert (status, [each["code"] for each in answer["findings"]]) == (1, ["encoder-hang"])
    assert mmlab.diagnose([env, log, body, serve]).codes == ("encoder-hang",)


HEALTHY = f"```\nvllm serve {GEMMA}\n```\n"


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("It prints nothing for half of my photos.", "the prose"),
        ("```java\nvar reply = client.send(photo);\n```", "the block that begins"),
        ("```\nvllm bench serve --dataset-name random\n```", "the command 'vllm bench"),
        ('```\n{"messages": [{"role": "user", "content": oops}]}\n```', "the request. "),
        ("```\ncurl localhost/v1/chat/completions -d @absent.json\n```", "absent.json"),
        ("```python\nclient.chat.completions.create(messages=[\n```", "does not parse"),
        ('```\n{"choices": [{"message": {"role": "assistant", "content": ""}}]}\n```', "reply"),
        ("```\n" + '{"prompt": "<start_of_turn>a"}\n' * 12 + "```", "after the first 8"),
    ],
)
def test_an_unread_part_is_in_the_headline(more, words):
    assert mmlab.diagnose(HEALTHY, vllm="0.35.0", gpu="L4").status == "no fault found"
    found = mmlab.diagnose(HEALTHY + more, vllm="0.35.0", gpu="L4")
    assert found.status == "not checked"
    assert words in found.summary
    assert "No fault found" not in mmlab.text(found)


def test_words_fill_in_only_what_nothing_else_tells():
    words = "I serve gemma-3-27b-it with vLLM 0.9.2 and transformers==4.53.1 on 2x A100."
    found = mmlab.diagnose(words)
    assert (found.codes[0], found.deployment.gpu) == ("attention-config", "A100")
    assert "which the text names" in mmlab.text(found)
    assert (
        mmlab.diagnose(
            f"{words}\n\nINFO 08-20 10:00:00 [a.py:1] vLLM API server version 0.10.1"
        ).deployment.vllm
        == "0.10.1"
    )
    assert mmlab.diagnose(f"{words} It worked with vllm 0.8.4.").deployment.vllm is None


def test_a_command_within_a_sentence():
    found = mmlab.diagnose(f"I start it with `vllm serve {GEMMA} --dtype half` and it's silent.")
    assert found.deployment.dtype == "half"


def test_in_a_terminals_history_the_last_start_counts():
    started = "INFO 07-22 10:00:00 [api_server.py:1395] vLLM API server version 0.35.0\n"
    history = f"$ vllm serve {GEMMA} --dtype half\n{started}$ vllm serve {GEMMA}\n{started}"
    assert mmlab.diagnose(history, gpu="L4").status == "no fault found"


def test_code_in_a_traceback_is_no_script():
    traceback = (
        'Traceback (most recent call last):\n  File "a.py", line 3, in <module>\n'
        '    llm = LLM(model=name, dtype="half")\n          ~~~^^^^\nRuntimeError: no\n'
    )
    assert mmlab.diagnose(traceback).reading.parts == ("a log",)


def test_an_image_without_a_request_is_checked():
    found = mmlab.diagnose(
        serve=f"vllm serve {GUARD}", images="1024x1024", vllm="0.9.2", gpu="A100 80GB"
    )
    assert [each.code for each in found.errors] == ["encoder-hang"]


@pytest.mark.parametrize(("named", "codes"), [("guard", ()), (GEMMA, ("model-not-served",))])
def test_a_request_must_name_what_is_served(named, codes):
    request = {"model": named, "messages": [{"role": "user", "content": "Hi"}]}
    serve = f"vllm serve {GEMMA} --served-model-name a guard"
    assert mmlab.diagnose(request, serve=serve, vllm="0.35.0", gpu="L4").codes == codes


@pytest.mark.parametrize(
    ("flags", "vllm", "is_said"),
    [("", "0.35.0", True), ("--tokenizer-mode hf", "0.35.0", False), ("", "0.11.0", False)],
)
def test_mistrals_own_format_is_not_called_checked(flags, vllm, is_said):
    serve = f"vllm serve mistralai/Mistral-Small-3.1-24B-Instruct-2503 {flags}"
    found = mmlab.diagnose([{"role": "user", "content": "Hi"}], serve=serve, vllm=vllm, gpu="H100")
    assert found.status == ("not checked" if is_said else "no fault found")


def test_nonsense_is_refused():
    with pytest.raises(mmlab.MmlabError, match="that mmlab can read"):
        mmlab.diagnose("lorem ipsum dolor\nsit amet")


@pytest.mark.parametrize("words", ["never come back", "never return", "wait forever"])
def test_a_hang_in_other_words(words):
    found = mmlab.diagnose(f"# Llama Guard 4 on vLLM 0.9.2\n\nRequests with a photo {words}.")
    assert found.symptom == "hangs"


def test_an_issue_of_words_alone_is_ranked_by_its_symptom():
    found = mmlab.diagnose(
        "# [Bug]: gemma 3 4b output\n\nWith docker vllm v0.9.2 it does not hang, but repeats itself."
    )
    assert (found.symptom, found.codes[0]) == ("repeats", "attention-config")


@pytest.mark.parametrize(
    "text",
    [
        'The body is {"model": "m", "messages": [{"role": "user", "content": "Hi"}]} and it fails.',
        'const r = await openai.chat.completions.create({\n  model: "m",\n  messages: [{ role: "user", content: "Hi" }],\n});',
        "llm = ChatOpenAI(model='m')\nllm.invoke([HumanMessage(content='Hi')])",
        '  "model": "m",\n  "messages": [\n    {"role": "user", "content": "Hi"}\n  ]\n',
    ],
)
def test_a_request_in_other_company(text):
    request = mmlab.diagnose(text).request
    assert (request.model, request.text) == ("m", "Hi")


def test_a_notebook_gives_its_code_and_its_error():
    cell = {
        "cell_type": "code",
        "source": ["!pip install vllm==0.8.4\n", f"llm = LLM('{GEMMA}', dtype='half')"],
        "outputs": [{"traceback": ["\x1b[31mOutOfMemoryError\x1b[0m: CUDA out of memory."]}],
    }
    found = mmlab.diagnose(json.dumps({"cells": [cell], "nbformat": 4}))
    assert (found.deployment.vllm, found.codes[:2]) == (
        "0.8.4",
        ("out-of-memory", "float16-overflow"),
    )


@pytest.mark.parametrize(
    "text",
    [
        f"# [Bug]: RuntimeError: CUDA out of memory.\n\nvllm serve {GEMMA}",
        f"from vllm import LLM\nllm = LLM('{GEMMA}')\n# RuntimeError: CUDA out of memory.",
    ],
)
def test_an_error_in_a_title_or_a_comment(text):
    assert mmlab.diagnose(text).codes[0] == "out-of-memory"


@pytest.mark.parametrize(
    ("words", "version"),
    [
        ("the vllm version is 0.9.2.", "0.9.2"),
        ("vllm，Version: 0.8.5.post1", "0.8.5.post1"),
        ("with vLLM v0.23.0", "0.23.0"),
        ("vllm          : 0.10.1rc2.dev51", "0.10.1rc2.dev51"),
    ],
)
def test_a_release_named_in_words(words, version):
    assert mmlab.diagnose(f"I serve {GEMMA}.\n{words}").deployment.vllm == version


@pytest.mark.parametrize(
    ("words", "may_matter", "symptom"),
    [
        ("This works fine for me, no errors and it never hangs:", False, None),
        ("## Setup\n\nI start the server on 2x A100 with the following command:", False, None),
        ("It runs without any problems on vLLM 0.35.0.", False, None),
        ("The model ignores my picture:", True, None),
        ("It works fine, but only with one image.", True, None),
        ("It used to work.", True, None),
        ("There are no errors, and the colours are off.", True, None),
        ("The answer is gibberish.", True, None),
        ("No error is raised, and the request never returns.", True, "hangs"),
        ("It never finishes: it repeats spaces until max_tokens.", True, "repeats"),
        ("It is stuck in a loop.", True, "repeats"),
        ("It does not stop repeating itself.", True, "repeats"),
        ("# Gemma 3 hangs on large photos\n", True, "hangs"),
    ],
)
def test_prose_withholds_the_tick_unless_it_is_known_to_be_harmless(words, may_matter, symptom):
    case = read_case(f"{words}\n\n{HEALTHY}", forgiving=True)
    assert (bool(case.reading.unread), case.symptom) == (may_matter, symptom)


@pytest.mark.parametrize(
    "text",
    [
        "```COMMAND```",
        "I run: ```bash\nCOMMAND```",
        "1. Start:\n\n   ```sh\n   COMMAND\n   ```",
        "~~~\nCOMMAND\n~~~",
        "<details><summary>Command</summary>\n```\nCOMMAND\n```\n</details>",
        "    ```\n    COMMAND\n    ```",
    ],
)
def test_a_fence_in_any_form(text):
    case = read_case(text.replace("COMMAND", f"vllm serve {GEMMA} --dtype half"), forgiving=True)
    assert (case.deployment.dtype, case.reading.unread) == ("half", ())
