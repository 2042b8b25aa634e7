"""The masks that mmlab draws against those that reach the layers of transformers' own models."""

import json

import numpy as np
import pytest
import torch
import transformers as t

import mmlab
from mmlab.show.attention import embedding_blocks
from tests.support.figures import words_in

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
TEXT = SMALL | {"vocab_size": 8, "num_key_value_heads": 1, "head_dim": 16, "num_hidden_layers": 6}
VISION = SMALL | {"num_hidden_layers": 1}
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def gemma3(window):
    config = t.Gemma3Config(text_config=TEXT | {"sliding_window": window}, vision_config=VISION)
    return t.Gemma3Model, config, "token_type_ids"


def gemma4(window, both_ways):
    text = {"sliding_window": window, "use_bidirectional_attention": both_ways}
    text |= {"hidden_size_per_layer_input": 0, "global_head_dim": 16}
    return t.Gemma4Model, t.Gemma4Config(text_config=TEXT | text), "mm_token_type_ids"


def llama4(chunk):
    dense = {"moe_layers": [], "intermediate_size_mlp": 16, "attention_chunk_size": chunk}
    return t.Llama4TextModel, t.Llama4TextConfig(**TEXT, **dense, **IDS), None


def qwen(**window):
    return t.Qwen2Model, t.Qwen2Config(**TEXT, **window), None


def real_masks(model_class, config, kinds_name, is_embedding):
    """The distinct masks, in the order of the layers that first get them."""
    config._attn_implementation = "eager"
    model, masks = model_class(config).eval(), {}

    def record(module, args, kwargs):
        mask = (kwargs["attention_mask"][0, 0] == 0).numpy()
        masks.setdefault(mask.tobytes(), mask)

    for layer in getattr(model, "language_model", model).layers:
        layer.self_attn.register_forward_pre_hook(record, with_kwargs=True)
    kinds = {kinds_name: torch.tensor(is_embedding[None]).long()} if kinds_name else {}
    with torch.inference_mode():
        model(input_ids=torch.full((1, len(is_embedding)), 3), use_cache=False, **kinds)
    return list(masks.values())


PAN = {"do_pan_and_scan": True}
CASES = {
    "gemma3, longer than its window": ("gemma3", gemma3(1024), PAN, None),
    "gemma3, an image wider than the window": ("gemma3", gemma3(100), {}, True),
    "gemma4": ("gemma4", gemma4(1024, "vision"), {"max_soft_tokens": 560}, None),
    "gemma4, causal": ("google/gemma-4-E2B-it", gemma4(512, None), {}, None),
    "llama4": ("llama4", llama4(200), {"max_patches": 1}, True),
    "guard4": ("guard4", llama4(None), {"max_patches": 1}, None),
    "qwen, whose config names a window that is off": ("qwen", qwen(sliding_window=50), {}, True),
}


@pytest.mark.parametrize("case", CASES)
def test_the_masks_are_those_that_transformers_builds(case, tmp_path):
    model, (model_class, config, kinds_name), kwargs, own_config = CASES[case]
    if own_config:
        kind = {"qwen": "qwen2_5_vl"}.get(model, model)
        text = config.get_text_config().to_dict() | (
            {"sliding_window": 50} if model == "qwen" else {}
        )
        whole = {"model_type": kind, "text_config": text, "vision_config": {}}
        (tmp_path / "config.json").write_text(json.dumps(whole))
        model = tmp_path
    request = [{"role": "user", "content": ["Compare", (600, 280), (300, 300), "word " * 40]}]
    trace = mmlab.tokens(request, model, mm_processor_kwargs=kwargs, tokenizer="outline")
    is_embedding = np.zeros(trace.total, bool)
    is_embedding[mmlab.table(trace).dropna(subset="image").offset] = True
    real = real_masks(model_class, config, kinds_name, is_embedding)
    blocks = embedding_blocks(trace)
    ours = [layer.mask(np.arange(trace.total), blocks) for layer in trace.attention.layers]
    assert len(ours) == len(real)
    assert all(map(np.array_equal, ours, real))
    if trace.total <= 720:  # the figure then has a pixel for each pair of positions
        drawn = [
            np.isin(ax.images[0].get_array(), (1, 2)) for ax in mmlab.plot(trace, "attention").axes
        ]
        assert all(map(np.array_equal, drawn, real))


def test_the_figure_says_where_a_release_attends_causally():
    request = [{"role": "user", "content": [(64, 64), "Hi"]}]
    old, new = (mmlab.tokens(request, "gemma3", vllm=each) for each in ("0.12.0", "0.13.0"))
    assert "not in this vLLM" in words_in(mmlab.plot(old, "attention"))
    assert "not in this vLLM" not in words_in(mmlab.plot(new, "attention"))
