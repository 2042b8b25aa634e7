"""vLLM's ids and the processor's through Gemma 3's real architecture, tokenizer and processor."""

from dataclasses import replace

import PIL.Image
import pytest
import torch
import transformers

import mmlab
from tests.support import assets, figures

MARKER = "<start_of_image>"
PHOTO = PIL.Image.radial_gradient("L").convert("RGB").resize((700, 300))
DRIFTS = f"Look:\n\n\n{MARKER}\n\n\nWhat is it?"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, processors):
    """Random weights, so the answers are nonsense; but each token changes them."""
    folder, real = tmp_path_factory.mktemp("gemma3"), processors["gemma3"]
    small = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    text = {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 32, "sliding_window": 512}
    config = transformers.Gemma3Config(
        text_config=small | text | {"initializer_range": 1.0, "sliding_window_pattern": 2},
        vision_config=small | {"num_hidden_layers": 1, "image_size": 224, "patch_size": 14},
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    model.save_pretrained(folder)
    images = transformers.Gemma3ImageProcessor(size={"height": 224, "width": 224})
    transformers.Gemma3Processor(images, real.tokenizer, real.chat_template).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    with mmlab.load(folder, device="cpu", dtype="float32", progress=False) as engine:
        yield engine


@pytest.mark.parametrize("kwargs", [{}, {"do_pan_and_scan": True}])
def test_both_sides_equal_plain_runs_of_the_model(engine, folder, kwargs):
    trace = mmlab.tokens(DRIFTS, folder, images=PHOTO, mm_processor_kwargs=kwargs)
    result = mmlab.compare_ids(engine, trace, max_tokens=3)
    from_processor = dict(
        engine.processor(text=DRIFTS, images=[PHOTO], return_tensors="pt", **kwargs)
    )
    ids = torch.tensor([trace.ids])
    from_vllm = {"input_ids": ids, "token_type_ids": (ids == 262144).long()}
    from_vllm["pixel_values"] = from_processor["pixel_values"]
    assert ids.shape != from_processor["input_ids"].shape
    chances = []
    for side, inputs in ((result.vllm, from_vllm), (result.processor, from_processor)):
        inputs.pop("num_crops", None)
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        plain = engine.model.generate(**inputs, do_sample=False, **options)
        assert side.token_ids == tuple(plain.sequences[0, -3:].tolist())
        chances.append(plain.logits[0][0].softmax(0))
        assert max(side.top_logprobs[0].values()) == pytest.approx(
            chances[-1].max().log().item(), abs=1e-3
        )
    assert 0 < result.moved <= (chances[0] - chances[1]).abs().sum() / 2 + 1e-6
    assert (result.places, result.without_images) == (len(trace.differences), False)
    assert mmlab.table(result).query("step == 0").vllm.max() == pytest.approx(
        chances[0].max().item(), 1e-3
    )
    assert figures.flaws(mmlab.plot(result)) == []
    assert "The next token" in mmlab.html(result)


def test_the_example_bug_has_the_right_ids_and_still_fails(engine, folder):
    request = [{"role": "user", "content": [PHOTO, "What is it?"]}]
    trace = mmlab.tokens(request, folder, content_format="string")
    result = mmlab.compare_ids(engine, trace, max_tokens=1)
    assert (result.places, result.moved) == (0, 0)
    assert mmlab.text(result).startswith("✕")
    assert "vLLM fails" in result.summary


def test_a_real_models_answer_forks_where_the_prompt_differs(smol):
    trace = mmlab.tokens("The capital of France is", assets.SMOL_LM)
    other = mmlab.tokens("The capital of Spain is", assets.SMOL_LM)
    result = mmlab.compare_ids(smol, replace(trace, ids=other.ids), max_tokens=2)
    assert "at token 1 of the greedy answer, vLLM's ids give ' Madrid'" in result.summary
    assert result.moved > 0.3


def test_a_trace_that_the_engine_cannot_read_is_refused(smol, engine, folder):
    with pytest.raises(mmlab.MmlabError, match="different tokenizer"):
        mmlab.compare_ids(smol, mmlab.tokens(DRIFTS, folder, images=PHOTO))
    with pytest.raises(mmlab.MmlabError, match="tokenizer was not available"):
        mmlab.compare_ids(engine, mmlab.tokens(DRIFTS, "gemma3", images=PHOTO, tokenizer="outline"))
    with pytest.raises(mmlab.MmlabError, match="not a trace"):
        mmlab.compare_ids(engine, "Hello")


@pytest.mark.slow
def test_a_real_servers_tokenize_gives_the_calculated_drift(folder):
    from tests.upstream.test_vllm_server import CPU, FLAGS

    flags = FLAGS | {"max_model_len": 2048, "chat_template_content_format": "string"}
    flags["load_format"] = "dummy"  # vLLM 0.32 does not know the names under which these are saved
    env = CPU | {"VLLM_TARGET_DEVICE": "cpu"}
    with mmlab.serve(folder, python=assets.cpu_vllm_python(), env=env, **flags) as server:
        results = {}
        for name, text in {"drifts": DRIFTS, "fails": "What is it?", "same": f"A{MARKER}B"}.items():
            request = [{"role": "user", "content": [PHOTO, text]}]
            trace = mmlab.tokens(request, folder, content_format="string", vllm="0.32.0")
            results[name] = mmlab.compare_ids(server, trace, max_tokens=2)
    assert [result.server.matches for result in results.values()] == ["vllm", "failed", "both"]
    assert "without the image embeddings" in results["drifts"].summary
