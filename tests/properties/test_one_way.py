"""Every answer is read from the same simulation, and every input by the same reader."""

import json
import pickle
import random
import subprocess
import sys

import pytest

import mmlab
from mmlab.core.deployment import Deployment
from mmlab.core.releases import RELEASES
from mmlab.show.canvas import to_png

GEMMA, GUARD = "google/gemma-3-4b-it", "meta-llama/Llama-Guard-4-12B"
NO_START = {
    "attention-config": {"model": GEMMA, "vllm": "0.10.0", "transformers": "4.53.1", "gpu": "L4"},
    "dtype-refused": {"model": GEMMA, "vllm": "0.8.4", "gpu": "T4"},
    "max-model-len-too-large": {
        "model": GUARD,
        "vllm": "0.35.0",
        "gpu": "H100",
        "max_model_len": 200_000,
    },
    "flag-refused": {"model": GUARD, "vllm": "0.9.2", "gpu": "H100", "encoder_cache_size": 4096},
    "item-over-batch": {"model": "gemma4", "vllm": "0.20.0", "gpu": "A100"},
}


def chat(*content, **options):
    return {"messages": [{"role": "user", "content": list(content)}], **options}


def errors(found):
    return [finding.code for finding in found.errors]


@pytest.mark.parametrize("code", NO_START)
def test_a_server_that_does_not_start_is_never_ok(code):
    settings = NO_START[code]
    found, fit = (
        mmlab.diagnose(chat("Look", (640, 480)), serve=Deployment(**settings)),
        mmlab.budget((640, 480), **settings),
    )
    assert errors(found) == [code]
    assert found.errors[0].passing
    for each in (fit, found.fit, mmlab.explore(fit, plot="releases").result):
        assert (each.outcome, each.verdict.cause) == ("error", code)
    sizes = mmlab.budget_map(**settings, points=8)
    assert {sizes.causes[fault] for fault in sizes.faults.flat} == {code}
    assert "does not start" in sizes.summary
    assert mmlab.scan(mmlab.sample("house.png"), serve=Deployment(**settings)).counts == {code: 1}


def test_budget_and_diagnose_give_one_verdict_on_random_deployments():
    rng, outcomes = random.Random(0), set()
    for _ in range(30):
        size = rng.choice([(640, 480), (1024, 1024), (4000, 1000)])
        settings = {
            "model": rng.choice([GEMMA, GUARD, GUARD, "qwen2.5-vl"]),
            "vllm": rng.choice(RELEASES[3:13] + RELEASES[-3:]).name,
            "gpu": rng.choice(["T4", "A100", "A100", "H100"]),
            "dtype": rng.choice(["auto", "auto", "bfloat16"]),
            "max_num_batched_tokens": rng.choice([None, None, 258]),
            "max_model_len": rng.choice([None, None, 1000, 200_000]),
        }
        found = mmlab.diagnose(chat("Look", size), serve=Deployment(**settings))
        fit = mmlab.budget(size, **settings, text_tokens=20)
        stops = [
            each.code
            for each in found.findings
            if each.outcome != "ok" and each.severity == "error"
        ]
        assert fit.verdict.cause in (stops or [None]), settings
        outcomes.add(fit.outcome)
    assert outcomes == {"ok", "hang", "rejected", "error"}


def test_a_silent_fault_shows_beside_an_image_that_fits():
    fit = mmlab.budget((640, 480), GEMMA, vllm="0.9.2", transformers="4.53.1")
    assert (fit.outcome, errors(fit)) == ("ok", ["attention-config"])
    assert mmlab.text(fit).startswith("✕")


@pytest.mark.parametrize(
    ("model", "length"), [("llama4", 10_485_760), ("pixtral", 1_024_000), ("gemma3-1b", 32_768)]
)
def test_a_context_beyond_the_models_own_needs_vllms_switch(model, length):
    def codes(command):
        return errors(mmlab.diagnose(serve=f"{command} -tp 4 -pp 4", vllm="0.35.0", gpu="B200"))

    assert codes(f"vllm serve {model} --max-model-len {length}") == []
    longer = f"vllm serve {model} --max-model-len {length + 1}"
    assert codes(longer) == ["max-model-len-too-large"]
    assert codes(f"VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 {longer}") == []


@pytest.mark.parametrize(
    ("request_", "flags", "gpu", "code"),
    [
        (chat("Hi"), "--dtype bfloat16", "T4", "dtype-refused"),
        (chat("Hi"), "--max-num-batched-tokens 100 --max-num-seqs 200", "L4", "batch-too-small"),
        (chat("Hi"), "--performance-mode throughput", "L4", "flag-refused"),
        (chat((9, 9), (9, 9)), "--limit-mm-per-prompt.image 1", "L4", "too-many-images"),
        (chat("Hi", max_tokens=600), "--max-model-len 512", "L4", "context-overflow"),
        (chat("word " * 2000, (9, 9)), "--max-model-len 512", "L4", "context-overflow"),
    ],
)
def test_the_rules_for_every_model_hold_without_any_files(request_, flags, gpu, code):
    found = mmlab.diagnose(
        request_, serve=f"vllm serve someone/unheard-of {flags}", vllm="0.12.0", gpu=gpu
    )
    assert errors(found) == [code]
    assert "not-checked" in found.codes


BODY = {"model": GEMMA, "messages": [{"role": "user", "content": ["Look", [64, 64]]}]}


@pytest.mark.parametrize(
    "paste", [json.dumps(BODY), f"body = {BODY!r}", f"curl localhost:8000 -d '{json.dumps(BODY)}'"]
)
def test_tokens_reads_what_diagnose_reads(paste):
    trace = mmlab.tokens(paste, content_format="string")
    assert (trace.request, trace.cause) == (mmlab.diagnose(paste).request, "newline-merge")


@pytest.mark.parametrize("paste", ["request.json", "my cases/request.JSON", json.dumps(BODY)[:-3]])
def test_a_missing_file_or_a_broken_paste_is_no_prompt(paste):
    for call in (lambda: mmlab.tokens(paste, GEMMA), lambda: mmlab.sweep(mmlab.replay(), paste)):
        with pytest.raises(mmlab.MmlabError, match=r"Check the path|neither JSON"):
            call()


@pytest.mark.parametrize(
    "prompt",
    [
        "[INST] Hi [/INST]",
        "curl is a tool. Explain it",
        "(a) or (b)?",
        "# Title\n[x]",
        "What is in a.json",
    ],
)
def test_a_prompt_that_looks_like_code_stays_a_prompt(prompt):
    assert mmlab.tokens(prompt, GEMMA).request.prompt == prompt


def test_a_template_may_mark_the_generation(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma3"}')
    (tmp_path / "chat_template.jinja").write_text(
        "{% generation %}{{ messages[0].content }}!{% endgeneration %}"
    )
    assert mmlab.tokens(chat("Hi"), tmp_path).prompt == "Hi!"


def test_a_stored_fit_draws_without_looking_its_model_up(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text('{"model_type": "llama4"}')
    fit = mmlab.budget((4000, 4000), tmp_path / "model", vllm="0.9.2", max_model_len=9000)
    path = mmlab.report(fit).save(tmp_path / "bug.json")
    (tmp_path / "model" / "config.json").unlink()
    opened = mmlab.open_report(path)
    for result in (fit, opened.results[0]):
        assert all(mmlab.plot(result, kind).axes for kind in ("map", "tiles", "size", "image"))
    assert b"encoder-hang" in opened.to_bytes(".py")


def test_a_fit_can_be_sent_to_another_process():
    fit = mmlab.budget((4000, 4000), "guard4", vllm="0.9.2", gpu="A100")
    sent = pickle.loads(pickle.dumps(fit))
    assert sent == fit
    assert to_png(mmlab.plot(sent, "map")) == to_png(mmlab.plot(fit, "map"))


@pytest.mark.parametrize("name", ["guard4-square-image.json", "gemma3-newline-merge.json"])
def test_the_diagnose_command_imports_nothing_heavy(name):
    heavy = {"torch", "transformers", "matplotlib", "pydantic", "pandas"}
    code = f"import sys; from mmlab.cli import main; main(['diagnose', {str(mmlab.sample(name))!r}]); sys.exit(str({heavy} & {{*sys.modules}}))"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
        == "set()\n"
    )


@pytest.mark.parametrize(("vllm", "codes"), [("0.20.0", ["placeholder-mismatch"]), ("0.35.0", [])])
def test_tiles_that_the_placeholder_does_not_follow_are_a_fault(vllm, codes):
    request = {
        "messages": [{"role": "user", "content": ["Look", (1000, 1000)]}],
        "mm_processor_kwargs": {"max_patches": 4},
    }
    serve = "vllm serve guard4 --trust-request-mm-kwargs" if not codes else "vllm serve guard4"
    found = mmlab.diagnose(request, serve=serve, vllm=vllm, gpu="H100")
    assert [each.code for each in found.errors] == codes
