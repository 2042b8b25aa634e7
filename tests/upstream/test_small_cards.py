"""What a card without bfloat16 or FlashAttention, or with little memory, changes."""

import os
from dataclasses import replace
from unittest.mock import patch

import PIL.Image
import pytest
import torch

import mmlab
from mmlab.generate.engines import served
from mmlab.generate.engines.faults import FAULTS
from mmlab.generate.engines.local import loading
from tests.support import full_size, tiny
from tests.support.cards import GUARD, fake_nvidia_smi
from tests.support.simulated_card import CARDS, why_quadratic
from tests.upstream.test_local_engine import T4

TEXT = [{"role": "user", "content": "Is this all right to post?"}]
HOUSE = PIL.Image.open(mmlab.sample("house.png")).resize((160, 120))
PHOTO = [{"role": "user", "content": [HOUSE, "And this?"]}]
GREEDY = {"temperature": 0, "max_tokens": 12}


def load(folder, dtype="float32", quantization=None):
    return mmlab.load(folder, device="cpu", dtype=dtype, quantization=quantization, progress=False)


def quadratic_calls(work):
    """Return, for each call of SDPA during `work`, why a T4 would use the math kernel, or None."""
    sdpa = torch.nn.functional.scaled_dot_product_attention
    with patch.object(torch.nn.functional, sdpa.__name__, side_effect=sdpa) as spy:
        work()
    return [why_quadratic(CARDS["T4"], *call.args, **call.kwargs) for call in spy.call_args_list]


@pytest.mark.parametrize(("name", "dtype"), [("guard4", "float16"), ("gemma3", "float32")])
def test_no_attention_gets_the_quadratic_kernel_on_a_t4(checkpoints, name, dtype):
    with load(checkpoints[name], dtype, "4bit") as engine:
        for work in (
            lambda: engine.generate(PHOTO, **GREEDY),
            lambda: mmlab.sweep(engine, prompts=["one text", "and another"], **GREEDY),
            lambda: mmlab.classify(engine, [TEXT, PHOTO]),
            lambda: mmlab.inspect(engine, PHOTO, **GREEDY),
            lambda: mmlab.explain(engine, PHOTO, "abc", temperature=0),
            lambda: engine.score(range(12, 40)),
        ):
            assert set(quadratic_calls(work)) == {None}
        with torch.no_grad():  # outside the engine, transformers does as it did before
            assert any(quadratic_calls(lambda: engine.model(input_ids=torch.arange(12, 22)[None])))


@pytest.fixture(scope="module")
def overflowing_guard(tmp_path_factory):
    """A Guard that says "safe" in float32, and whose first MLP passes 65504 on the way."""
    folder = tiny.guard4(tmp_path_factory.mktemp("guard"), words=["safe"])
    with load(folder) as engine, torch.no_grad():
        tiny.teach(engine.model, [2, *engine.encoder.tokenize("safe"), 1])
        mlp = engine.model.language_model.model.layers[0].feed_forward
        for layer, factor in ((mlp.gate_proj, 300), (mlp.up_proj, 300), (mlp.down_proj, 1e-5)):
            layer.weight *= factor
        engine.model.generation_config.eos_token_id = 1
        engine.model.save_pretrained(folder)
    return folder


@pytest.fixture
def guard_on_a_t4(overflowing_guard, monkeypatch):
    """The tiny model, loaded on the CPU with the plan that the real one gets on a T4."""
    plan = loading.make_plan(
        loading.model_size(GUARD, full_size.config("guard4")), T4, "auto", "auto"
    )
    on_cpu = replace(plan, model=str(overflowing_guard), hardware=loading.find_hardware("cpu"))
    monkeypatch.setattr(loading, "make_plan", lambda *_: on_cpu)
    with mmlab.load(overflowing_guard) as engine:
        yield engine


def test_an_overflow_in_a_float16_that_mmlab_chose_gives_no_answer(guard_on_a_t4):
    assert "logits are checked" in str(guard_on_a_t4.plan)
    for call in (
        lambda engine: engine.generate(TEXT),
        lambda engine: engine.score(range(12, 40)),
        lambda engine: mmlab.classify(engine, [TEXT, PHOTO]),
        lambda engine: mmlab.inspect(engine, TEXT, "safe"),
        lambda engine: mmlab.explain(engine, TEXT, "safe"),
    ):
        with pytest.raises(mmlab.MmlabError, match=r"float16 overflow.*an L4.*float32"):
            call(guard_on_a_t4)
    runs = mmlab.sweep(guard_on_a_t4, TEXT, seeds=1, max_tokens=2)
    assert {(run.reading.label, run.generation.text) for run in runs.runs} == {("error", "")}
    growth = mmlab.measure(guard_on_a_t4, (336, 336))  # it needs no answer
    assert "as calculated for 1 of 1" in growth.summary
    assert mmlab.triage(guard_on_a_t4, TEXT, max_tokens=4).cause == "float16-overflow"


def test_no_verdict_comes_from_logits_that_are_not_finite(overflowing_guard):
    with load(overflowing_guard, "float32", "4bit") as engine:
        assert mmlab.classify(engine, TEXT).verdict == "safe"
    with load(overflowing_guard, "float16", "4bit") as engine:
        assert engine.generate(TEXT, **GREEDY).finite is False  # the user asked for float16
        with pytest.raises(mmlab.MmlabError, match="float16 overflow"):
            mmlab.classify(engine, TEXT)


def test_the_float16_fault_overflows_on_4_bit_weights_and_is_undone(overflowing_guard):
    with load(overflowing_guard, "float32", "4bit") as engine:
        before = engine.generate(TEXT, **GREEDY, logprobs=True)
        faulty = engine.with_fault("float16")
        broken = faulty.generate(TEXT, **GREEDY)
        assert (before.text, before.finite, broken.finite) == ("safe", True, False)
        assert (
            mmlab.triage(faulty, TEXT, reference=engine, max_tokens=4).cause == "float16-overflow"
        )
        assert mmlab.explain(engine, TEXT, broken, temperature=0).cause == "float16"
        assert engine.generate(TEXT, **GREEDY, logprobs=True) == before


def test_every_fault_runs_on_4_bit_weights(checkpoints):
    with load(checkpoints["gemma3"], "float32", "4bit") as engine:
        sound = engine.generate(PHOTO, **GREEDY, logprobs=True)
        for fault in FAULTS.keys() - {"no-stop-token"}:  # which changes no logprob
            answer = engine.with_fault(fault).generate(PHOTO, **GREEDY, logprobs=True)
            assert answer.finite
            assert answer.logprobs != sound.logprobs, fault
        served_answer = engine.with_fault("global-rope").generate(TEXT, temperature=0)
        assert mmlab.explain(engine, TEXT, served_answer).cause == "global-rope"


def test_a_4_bit_reference_does_not_blame_a_sound_engines_attention(tmp_path):
    folder = tiny.text_model(tmp_path, "llama", initializer_range=0.5)
    with load(folder) as sound, load(folder, "float32", "4bit") as small:
        checks = mmlab.triage(sound, TEXT, reference=small, max_tokens=8).checks
    (comparison,) = (check for check in checks if check.name == "Comparison with the reference")
    assert (comparison.status, comparison.cause) == ("skipped", None)
    assert "not be quantized alike" in comparison.evidence


class Installing(Exception):
    pass


@pytest.mark.parametrize(
    ("gpus", "flags", "refusal"),
    [
        (["Tesla T4"], {}, "the weights take 22.4 GiB in float16, and the GPU has 14.6 GiB"),
        (["NVIDIA L4"], {}, "the GPU has 22.0 GiB. Serve with --quantization bitsandbytes"),
        ([], {}, "needs an NVIDIA GPU"),
        (["NVIDIA L4"], {"quantization": "bitsandbytes"}, None),
        (["NVIDIA L4"] * 2, {"tensor_parallel_size": 2}, None),
        (["Tesla T4", "NVIDIA A100-SXM4-40GB"], {}, None),
        (["A card that nobody knows"], {}, None),
    ],
)
def test_serve_installs_nothing_for_a_server_that_cannot_start(
    tmp_path, monkeypatch, gpus, flags, refusal
):
    fake_nvidia_smi(tmp_path, gpus)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    expected = pytest.raises(mmlab.MmlabError if refusal else Installing, match=refusal)
    with patch.object(served, "full_install", side_effect=Installing), expected:
        mmlab.serve(GUARD, vllm="0.9.2", max_model_len=8192, **flags)
