"""A report's first script, as it is saved, on a vLLM that generates on the CPU."""

import os
import re
import subprocess
import zipfile

import pytest
import transformers

import mmlab
from mmlab.generate.engines.settings import NGRAM_PROCESSOR
from tests.support import assets
from tests.upstream.test_vllm_server import CPU
from tests.upstream.test_vllm_server import FLAGS as FLAG_VALUES

pytestmark = pytest.mark.slow  # each start of vLLM takes most of a minute
FLAGS = "--dtype float32 --enforce-eager --no-enable-chunked-prefill"
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}


def run(made, tmp_path, *arguments, **variables):
    zipfile.ZipFile(made.save(tmp_path / "report.zip")).extractall(tmp_path)
    python, script = assets.cpu_vllm_python(), tmp_path / "report.py"
    env = os.environ | CPU | QUIET | variables | {"PATH": f"{python.parent}:{os.environ['PATH']}"}
    # `vllm serve` asks for the version of "vllm", and this build has another name.
    (alias := tmp_path / "site" / "vllm-0.32.0.dist-info").mkdir(parents=True, exist_ok=True)
    (alias / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm\nVersion: 0.32.0+cpu\n")
    env["PYTHONPATH"] = str(alias.parent)
    done = subprocess.run(
        [python, script, *arguments], env=env, capture_output=True, text=True, timeout=1500
    )
    (tmp_path / "output.txt").write_text(done.stdout + done.stderr)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def test_the_llm_script_fails_for_its_reason_and_its_control_answers(tmp_path):
    found = mmlab.diagnose(
        [{"role": "user", "content": [(64, 64), (64, 48), "What colour are these?"]}],
        serve=f"vllm serve {assets.hub_model(assets.SMOL_VLM)} {FLAGS} --max-model-len 512 "
        """--limit-mm-per-prompt '{"image": 1}' --mm-processor-kwargs '{"size": {"longest_edge": 512}}'""",
        vllm="0.32.0",
    )
    assert found.codes[0] == "too-many-images"
    done = run(mmlab.report(found), tmp_path)
    assert done.stdout.splitlines()[-2:] == ["request: FAULT", "control: passes"]
    assert "At most 1 image(s)" in done.stderr
    assert re.search(r"(?m)^control: \d+ prompt tokens, '.*\w", done.stdout)


def test_the_server_script_fails_for_its_reason_and_its_control_answers(tmp_path):
    found = mmlab.diagnose(
        {"messages": [{"role": "user", "content": "word " * 200}], "max_tokens": 4},
        serve=f"vllm serve {assets.hub_model(assets.SMOL_LM)} {FLAGS} --max-model-len 128",
        vllm="0.32.0",
    )
    assert found.codes[0] == "context-overflow"
    fault, control = run(mmlab.report(found), tmp_path).stdout.splitlines()[-2:]
    assert fault.startswith("request: FAULT: HTTP 400")
    assert "128" in fault
    assert control.startswith("control: passes")


def test_the_script_for_wrong_output_asks_transformers_too(tmp_path):
    found = mmlab.diagnose(
        [{"role": "user", "content": "What is the capital of France?"}],
        serve=f"vllm serve {assets.hub_model(assets.SMOL_LM)} {FLAGS} --max-model-len 256",
        vllm="0.32.0",
    )
    done = run(mmlab.report(found, keep_text=True), tmp_path)
    answers = dict(re.findall(r"(?m)^(request|transformers): (.*)", done.stdout))
    assert answers["request"] == answers["transformers"]
    assert "Paris" in answers["request"]


def test_a_sweep_of_resolutions_and_its_script_on_a_real_server(tmp_path):
    model, page = assets.hub_model(assets.SMOL_VLM), mmlab.sample("invoice.png")
    ban = {"no_repeat_ngram_size": 3, "no_repeat_ngram_window": 16}
    settings = {
        "one tile": {},
        "ban": ban | {"no_repeat_ngram_whitelist": [32]},  # "0"
        "three tiles": {
            "mm_processor_kwargs": {"size": {"longest_edge": 1024}},
            "max_image_side": 900,
        },
    }
    options = {"question": "Transcribe the text in this image.", "temperature": 0, "max_tokens": 28}
    options |= {
        "seeds": 1,
        "baseline": False,
        "mm_processor_kwargs": {"size": {"longest_edge": 512}},
    }
    flags = FLAG_VALUES | {"trust_request_mm_kwargs": True, "skip_mm_profiling": True}
    flags |= {"max_model_len": 512, "max_num_seqs": 4, "limit_mm_per_prompt": {"image": 1}}
    flags |= {
        "mm_processor_kwargs": options["mm_processor_kwargs"],
        "logits_processors": NGRAM_PROCESSOR,
    }
    with (
        mmlab.serve(
            model, python=assets.cpu_vllm_python(), env=CPU, timeout=600, **flags
        ) as server,
        mmlab.load(model, device="cpu", progress=False) as local,
    ):
        runs = mmlab.sweep(
            {"vllm": server, "local": local}, settings=settings, prompts=[page], **options
        )
        served = runs.only(settings=[f"vllm, {name}" for name in settings])
        report = mmlab.report(served, keep_images=True)
        on_server = run(report, tmp_path, server.url, VLLM_API_KEY=server.api_key).stdout
    assert not runs.error

    processor = transformers.AutoProcessor.from_pretrained(model)
    for row in runs.rows():
        images = [runs.request.images[0].pixels(row["max_image_side"])]
        (ids,) = processor(text="<image>", images=images, **row["mm_processor_kwargs"])["input_ids"]
        assert row["image_tokens"] == ids.count(processor.image_token_id)
    assert [runs.differences(*pair) for pair in runs.engine_pairs()] == [[], [], []]
    assert runs.differences("vllm, one tile", "vllm, ban")
    lines = [
        f"{row['setting']}, seed 0: {row['prompt_tokens']} prompt tokens, {row['text']!r}"
        for row in served.rows()
    ]
    assert on_server.splitlines() == lines
    offline = run(report, tmp_path).stdout
    assert all(line in offline for line in lines)
    assert f"as in vllm, three tiles: {lines[2].partition(': ')[2]}" in offline
