"""Weights and KV bytes against published counts, recorded real runs and public logs."""

import json
import struct
from dataclasses import replace
from itertools import pairwise

import pytest

import mmlab
from mmlab.core.releases import RELEASES
from mmlab.models.registry import find_model
from mmlab.models.shape import built_in, shape_of
from mmlab.simulate.memory import verdict
from tests.support import kv_cache
from tests.support.startup_logs import GIB, LOGS

RUNS = json.loads(kv_cache.RECORD.read_text())
BUILT_IN_LOGS = [each for each in LOGS if "config" not in each]
CACHE_RULES = (
    *("start_checks", "frees_windows", "checks_chunks", "frees_chunks", "block_size"),
    *("reserves_null_block", "counts_steps_in_flight", "caches_states", "cached_states"),
)
# The hub's own counts, from the checkpoints' headers.
PUBLISHED = {
    "google/gemma-3-27b-it": 27_432_406_640,
    "google/gemma-4-31B-it": 31_273_086_512,
    "meta-llama/Llama-Guard-4-12B": 12_001_097_216,
    "Qwen/Qwen2.5-VL-7B-Instruct": 8_292_166_656,
    "Qwen/Qwen2.5-VL-32B-Instruct": 33_452_718_336,
    "Qwen/Qwen3-VL-30B-A3B-Instruct": 31_070_754_032,
    "mistralai/Mistral-Small-3.1-24B-Instruct-2503": 24_011_361_280,
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_built_in_weights_are_the_published_ones(name):
    assert mmlab.memory(name, gpu="B200").weights_bytes == 2 * PUBLISHED[name]
    assert mmlab.memory(name, gpu="B200", dtype="float32").weights_bytes == 4 * PUBLISHED[name]


@pytest.mark.parametrize("name", built_in())
def test_each_built_in_model_is_found_by_a_path(name):
    shape = shape_of(find_model(f"/srv/models/{name.split('/')[1].lower()}/"))
    assert (shape.source, shape.bits, shape.doubt) == (f"the built-in sizes of {name}", (), "")


@pytest.mark.parametrize(
    ("name", "known", "bits"),
    [
        ("unsloth/gemma-3-12b-it-unsloth-bnb-4bit", "gemma-3-12b-it", (4,)),
        ("google/gemma-3-27b-it-qat-q4_0-unquantized", "gemma-3-27b-it", ()),
        ("google/medgemma-4b-it", "gemma-3-4b-it", ()),
        (
            "/hub/models--Qwen--Qwen2-VL-7B-Instruct-GPTQ-Int8/snapshots/4b",
            "Qwen2-VL-7B-Instruct",
            (8,),
        ),
        ("Qwen/Qwen3.6-35B-A3B-FP8", "Qwen3.5-35B-A3B", (8,)),
        ("/m/Mistral-Small-3.2-24B-Instruct-2506", "Mistral-Small-3.1-24B-Instruct-2503", ()),
    ],
)
def test_a_name_tells_the_sizes_and_the_quantisation(name, known, bits):
    shape = shape_of(find_model(name))
    assert (shape.source.rpartition("/")[2], shape.bits) == (known, bits)


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run['release']} {run['case']}")
def test_weights_and_cache_are_those_of_a_recorded_real_run(run):
    ours = kv_cache.calculated(run["case"], run["release"])
    assert kv_cache.has_the_same_cache(ours, run), ours
    # Small tensors that every GPU holds whole, such as the tower's biases, are split here.
    assert ours["weights"] == pytest.approx(run["weights"], rel=0.015)


@pytest.mark.parametrize(
    ("before", "release", "rule"),
    [
        pytest.param(before, release, rule, id=f"{release.name} {rule}")
        for before, release in pairwise(RELEASES)
        for rule in CACHE_RULES
        if getattr(before.memory, rule) != getattr(release.memory, rule)
    ],
)
def test_a_real_run_pins_each_change_in_the_count(before, release, rule, monkeypatch):
    name, frozen = release.name, replace(release.memory, **{rule: getattr(before.memory, rule)})
    monkeypatch.setitem(vars(release), "memory", frozen)
    runs = [run for run in RUNS if run["release"] == name]
    assert not all(
        kv_cache.has_the_same_cache(kv_cache.calculated(r["case"], name), r) for r in runs
    )


@pytest.mark.parametrize("log", BUILT_IN_LOGS, ids=lambda log: log["name"])
def test_a_public_log_lies_inside_the_range_and_gets_no_wrong_verdict(log):
    setup = {key: log[key] for key in ("serve", "gpu", "vllm")}
    found = mmlab.memory(**setup)
    # The log's card may differ a little from the table's.
    left = log["kv_cache_gib"] + found.usable_bytes / GIB - log["usable_gib"]
    assert found.kv_cache_range[0] <= max(0, left) * GIB <= found.kv_cache_range[1]
    assert 0 <= log["weights_gib"] - found.weights_bytes / GIB < 0.7  # vLLM adds its RoPE tables
    if log["concurrency"]:
        held = log["kv_cache_gib"] * GIB / found.kv_bytes_per_request
        assert held == pytest.approx(log["concurrency"], rel=0.015)
    severities = [
        f.severity for f in mmlab.diagnose(**setup).findings if f.code in verdict.MEMORY_CODES
    ]
    assert "error" not in severities if log["starts"] else severities


def write_checkpoint(folder, tensors, **config):
    """Write a checkpoint whose tensors are all zeros."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape, size) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(end))
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    plain = {"model_type": "llama", "max_position_embeddings": 4096, "torch_dtype": "float16"}
    (folder / "config.json").write_text(json.dumps(sizes | plain | config))


def test_a_quantised_checkpoint_counts_as_stored(tmp_path):
    tensors = {
        "model.embed_tokens.weight": ("F32", [100, 64], 25600),  # cast to float16
        "lm_head.weight": ("F32", [100, 64], 25600),  # tied, so left out
        "model.layers.0.mlp.up_proj.qweight": ("I32", [64, 32], 8192),
        "model.layers.0.mlp.up_proj.scales": ("F32", [1, 256], 1024),
        "mtp.fc.weight": ("F16", [64, 128], 16384),  # a draft head, which is not loaded
    }
    quantised = {"quant_method": "awq", "bits": 4}
    write_checkpoint(tmp_path, tensors, tie_word_embeddings=True, quantization_config=quantised)
    for flags in ({}, {"quantization": "awq"}):
        assert mmlab.memory(tmp_path, gpu="L4", **flags).weights_bytes == 12800 + 8192 + 1024


@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"\x02\0\0\0\0\0\0\0[]"]
)
def test_a_file_without_a_header_is_named(tmp_path, content):
    write_checkpoint(tmp_path, {})
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(mmlab.MmlabError, match=r"model\.safetensors has no safetensors header"):
        mmlab.memory(tmp_path, gpu="L4")


def test_a_fine_tuned_gemma_takes_the_sizes_that_its_config_leaves_out(tmp_path):
    """The published config.json of the 4B model names neither its heads nor its vocabulary."""
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    config = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "torch_dtype": "bfloat16",
        "text_config": text | {"model_type": "gemma3_text", "sliding_window": 1024},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    own, published = (mmlab.memory(each, gpu="L4") for each in (tmp_path, "gemma3-4b"))
    assert (own.parts, own.kv_bytes_per_request) == (
        published.parts,
        published.kv_bytes_per_request,
    )


def test_a_compressed_tensors_group_may_be_a_list_of_layers(tmp_path):
    quantised = {"quant_method": "compressed-tensors", "config_groups": {"W4A16": ["Linear"]}}
    write_checkpoint(tmp_path, {}, quantization_config=quantised)
    assert mmlab.diagnose(f"vllm serve {tmp_path}", vllm="0.35.0", gpu="L4").summary
