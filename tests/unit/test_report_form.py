"""A report fills vLLM's bug form, and all of it is about one finding."""

import ast
import base64
import io
import json
import re
import wave

import pytest

import mmlab
from mmlab.read.media import read_audio
from mmlab.show.python_source import literal

GEMMA = "google/gemma-3-4b-it"
LOOK = [{"role": "user", "content": ["Acme's plan", (640, 480)]}]
TRACEBACK = """Traceback (most recent call last):
  File "/home/alice/.venv/lib/python3.12/site-packages/vllm/multimodal/processing.py", line 1600, in apply
    self._validate_mm_placeholders(mm_placeholders, mm_item_counts)
"""
LOST = f"{TRACEBACK}RuntimeError: Expected there to be 1 prompt placeholders corresponding to 1 image items, but instead found 0 prompt placeholders!\n"
UNKNOWN = f"{TRACEBACK}KeyError: 'zanzibar'\n"
COLLECT_ENV = """Collecting environment information...
OS                           : Ubuntu 22.04.5 LTS (x86_64)
GCC version                  : (Ubuntu 11.4.0-1ubuntu1~22.04) 11.4.0
PyTorch version              : 2.7.0+cu126
Python version               : 3.12.11 (main, Jun  4 2025, 08:56:18) [GCC 11.4.0] (64-bit runtime)
GPU models and configuration : GPU 0: NVIDIA A100-SXM4-80GB
[pip3] nvidia-cublas-cu12==12.6.4.1
[pip3] transformers==4.53.2
vLLM Version                 : 0.9.2
LD_LIBRARY_PATH=/usr/local/cuda/lib64
NCCL_CUMEM_ENABLE=0
"""


def written(ending, *results, **options):
    return mmlab.report(*results, **options).to_bytes(ending).decode()


def test_the_markdown_has_the_forms_fields_and_states_the_finding_once():
    found = mmlab.diagnose(mmlab.sample("guard4-square-image.json"))
    text = written(".md", found)
    assert re.findall("(?m)^### (.*)", text) == ["Your current environment", "🐛 Describe the bug"]
    assert text.startswith("## [Bug]: Llama-Guard-4-12B: ")
    assert text.count("2467 tokens") == 1
    assert "python collect_env.py" in text
    assert "**Calculated, not run:**" in text
    assert "Observed" not in text
    assert "https://github.com/vllm-project/vllm/issues/21344" in text
    assert "It passes from 0.10.1" in text
    script = written(".py", found)
    assert f"```python\n{script}```" in text
    assert len([line for line in script.splitlines() if line]) < 36
    assert set(re.findall(r"from (\S+) import", script)) == {"PIL", "vllm"}


def test_the_users_environment_and_traceback_are_there():
    found = mmlab.diagnose(LOOK, model=GEMMA, log=f"{COLLECT_ENV}\n{LOST}")
    for text in (written(".md", found), written(".md", found, shrink=True)):
        for line in COLLECT_ENV.splitlines()[1:]:
            wanted = re.sub(r" +:", ":", line).removeprefix("[pip3] ")
            wanted = wanted.removeprefix("GPU models and configuration: ")
            assert (wanted in text) != line.startswith("LD_"), line
        assert (
            'File "vllm/multimodal/processing.py", line 1600, in apply\nRuntimeError: Exp' in text
        )
        assert "alice" not in text
    assert "Acme" not in text


def test_title_script_and_control_are_about_the_logs_error():
    found = mmlab.diagnose(model=GEMMA, log=LOST, vllm="0.35.0")
    made = mmlab.report(found)
    assert found.findings[0].message.startswith(made.title)
    for ending in (".py", "_no_gpu.py"):
        script = made.to_bytes(ending).decode()
        assert "newline-merge" in script
        assert "dtype-refused" not in script
    plan = made.reproduction
    for attempt, fails in ((plan.failing, True), (plan.control, False)):
        again = mmlab.diagnose(attempt.request, serve=attempt.deployment)
        assert ("newline-merge" in again.codes) == fails
    assert "chosen by mmlab" in made.to_bytes(".md").decode()


@pytest.mark.parametrize("shrink", [False, True])
def test_a_finding_that_only_the_log_shows_is_never_denied(shrink):
    made = mmlab.report(mmlab.diagnose(LOOK, model=GEMMA, gpu="A100", log=UNKNOWN), shrink=shrink)
    assert "KeyError" in made.title
    assert len(made.results[0].request.parts) == 2
    text = made.to_bytes(".md").decode()
    assert "in apply\nKeyError: 'zanzibar'" in text
    assert "**Not reproduced:**" in text
    assert "may pass" in made.to_bytes(".py").decode()
    cells = json.loads(made.to_bytes(".ipynb"))["cells"]
    assert "No fault found" not in str(cells)
    assert "not recalculated" in str(cells[-1])
    with pytest.raises(mmlab.MmlabError, match="no such script"):
        made.to_bytes("_no_gpu.py")


def test_shrink_takes_a_model_of_which_nothing_is_known():
    made = mmlab.report(mmlab.diagnose(LOOK, model="/mnt/unknown", log=UNKNOWN), shrink=True)
    assert made.results[0].request.text == "word word"
    assert "Replace local-model" in made.to_bytes(".py").decode()


def test_the_text_of_a_reopened_report_is_labelled_in_plain_words():
    diagnosis = mmlab.diagnose(LOOK, model=GEMMA, log=LOST)
    opened = mmlab.open_report(json.loads(written(".json", diagnosis)))
    places = {text.where for text in mmlab.report(opened.results).free_text}
    assert {"a finding", "an error", "the advice on which input to add"} <= places
    assert not any(place.startswith("a result") for place in places)


def test_a_saved_script_brings_the_one_that_needs_no_gpu(tmp_path):
    mmlab.report(mmlab.diagnose(mmlab.sample("gemma3-newline-merge.json"))).save(tmp_path / "a.py")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.py", "a_no_gpu.py"]
    script = ast.parse((tmp_path / "a_no_gpu.py").read_text())
    assert "What is replaced, and why" in ast.get_docstring(script)
    # The harness's modules share one namespace there.
    names = [node.name for node in script.body if hasattr(node, "name")]
    names += [ast.unparse(node.targets[0]) for node in script.body if isinstance(node, ast.Assign)]
    assert len(names) == len(set(names))


def test_the_script_makes_the_video_and_sound_that_it_sends():
    video = {"type": "video_url", "video_url": {"url": "640x360x60@30"}}
    sound = {"type": "audio_url", "audio_url": {"url": "2.5s"}}
    request = {"messages": [{"role": "user", "content": ["Look", video, sound]}]}
    script = written(".py", mmlab.diagnose(request, model="Qwen/Qwen2.5-VL-7B-Instruct"))
    assert "video(640, 360, 60, 30.0)" in script
    makers = {"io": io, "wave": wave, "base64": base64}
    exec(re.search(r"(?s)def audio.*?\n\n", script)[0], makers)
    assert "audio(2.5)" in script
    assert read_audio(makers["audio"](2.5)).seconds == 2.5


@pytest.mark.parametrize(
    "value",
    [
        ["it's", 'a "b"', "'\"\\", "\n    x\n", "\0\u2028", None, 1.5, {1: [True]}],
        {"role": "user", "content": [{"text": "long " * 9 + "\n    text"}] * 9},
        ["ab" * 50 + "c", "\\" * 41, "<bos>\n" + "word " * 99 + "end", "", ("a",), (640, 480)],
    ],
)
def test_a_literal_reads_back_as_its_value(value):
    assert eval(literal(value), {"__builtins__": {}}) == value
