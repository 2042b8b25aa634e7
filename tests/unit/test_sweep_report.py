"""A sweep's report. test_report_scripts_generating.py runs its script on a real vLLM."""

import base64
import io
import runpy
import zipfile
from dataclasses import replace

import PIL.Image
import pytest

import mmlab
from mmlab.generate.engines.body import as_sent, body_to_send
from tests.support.scripted import Scripted

LOOP = {"text": "and then it rained, " * 12, "finish_reason": "length"}
KWARGS = {"max_pixels": 50176}


@pytest.fixture(scope="module")
def runs():
    def page(name, **options):
        content = [{"image": str(mmlab.sample(f"{name}.png"))}, f"Read the {name}."]
        return {"messages": [{"role": "user", "content": content}], **options}

    prompts = {"first": page("sign"), "bad": page("terms", mm_processor_kwargs={"min_pixels": 784})}
    engine = Scripted(lambda text, _: LOOP if "terms" in text else "Closed on Monday.")
    settings = {"small": {"mm_processor_kwargs": KWARGS, "max_image_side": 300, "top_k": 5}}
    return mmlab.sweep(engine, prompts=prompts, settings=settings, seeds=2)


def pixels_in(body):
    url = body["messages"][0]["content"][0]["image_url"].pop("url")
    picture = PIL.Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    return picture.size, picture.convert("RGB").tobytes()


@pytest.mark.parametrize("setting", ["small", "model defaults"])
def test_the_script_sends_what_the_sweep_sent_for_the_prompt_that_failed(runs, setting, tmp_path):
    zipfile.ZipFile(io.BytesIO(mmlab.report(runs, keep_images=True).to_bytes(".zip"))).extractall(
        tmp_path
    )
    script = runpy.run_path(tmp_path / "report.py")
    theirs = script["body"](script["SETTINGS"][setting])
    ours = body_to_send(as_sent(runs.prompts["bad"], runs.settings[setting]))
    assert pixels_in(theirs) == pixels_in(ours)
    assert {name: theirs[name] for name in ours} == ours
    assert theirs.get("top_k") == (5 if setting == "small" else None)


def test_a_report_says_that_it_lacks_the_images_and_that_no_vllm_ran(runs):
    report = mmlab.report(runs)
    text = report.to_bytes(".md").decode()
    assert "[Bug]" not in text and "needs no other file" not in text
    assert "The report lacks the images" in text.partition("```")[0]
    assert "The report lacks the images" in report.to_bytes(".py").decode().replace("\n# ", " ")
    on_vllm = replace(runs, basis=replace(runs.basis, versions=("vLLM 0.35.0",)))
    assert mmlab.report(on_vllm).to_bytes(".md").startswith(b"## [Bug]: ")


def test_a_report_lists_the_expected_answers_and_keeps_a_recommendation(tmp_path):
    def answer(text, settings):
        return "Secret plan" + "s" * (text == "c" and settings.greedy) + "!" * (not settings.greedy)

    options = {"temperature": [0, 1], "seeds": 1, "baseline": False}
    runs = mmlab.sweep(
        Scripted(answer), prompts=[*"abcdef"], expected=["Secret plan"] * 6, **options
    )
    report = mmlab.report(runs, runs.recommend())
    assert any(
        "prompt 6" in shown.text and "Secret plan" in shown.text for shown in report.free_text
    )
    stored, advice = mmlab.open_report(report.save(tmp_path / "report.json")).results
    assert list(mmlab.table(stored).cer) == list(mmlab.table(runs).cer)
    assert advice.setting == "temperature=0"
