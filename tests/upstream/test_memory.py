"""Weights and KV bytes against transformers' models, real checkpoints and real vLLM."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import mmlab
from mmlab.models import weights
from mmlab.models.files import cached_folder
from mmlab.models.shape import built_in
from tests.support import assets, kv_cache, startup_logs

ONE_OF_EACH = (
    "gemma-3-4b",
    "gemma-4-E2B",
    "Guard-4",
    "Qwen2.5-VL-3B",
    "Qwen3-VL-2B",
    "Qwen3.5-0.8B",
)


def marked(name):
    return (
        name
        if any(each in name for each in ONE_OF_EACH)
        else pytest.param(name, marks=pytest.mark.slow)
    )


@pytest.mark.parametrize("name", [marked(name) for name in built_in()])
def test_built_in_weights_are_those_of_transformers_model(name):
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(built_in()[name]["config"])))
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    found = mmlab.memory(f"/srv/{name}", gpu="B200", dtype="bfloat16")
    assert found.weights_bytes == 2 * model.num_parameters()


@pytest.mark.parametrize("name", [assets.SMOL_LM, assets.SMOL_VLM])
def test_a_real_checkpoints_headers_its_config_and_its_loaded_weights_agree(name, tmp_path):
    folder = cached_folder(assets.hub_model(name))
    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, config.architectures[0]).from_pretrained(folder, dtype="bfloat16")
    loaded = sum(each.numel() * each.element_size() for each in model.parameters())
    shutil.copy(Path(folder) / "config.json", tmp_path)
    for source, place in (("safetensors headers", folder), ("config.json", tmp_path)):
        found = mmlab.memory(place, gpu="L4", dtype="bfloat16")
        assert found.weights_bytes == loaded
        assert source in " ".join(found.basis.assumptions)


def test_headers_on_the_hub_are_those_on_disk():
    folder = cached_folder(assets.hub_model(assets.SMOL_LM))
    assert sorted(weights.hub_tensors(assets.SMOL_LM)) == sorted(weights.folder_tensors(folder))


@pytest.mark.parametrize("log", startup_logs.LOGS, ids=lambda log: log["name"])
def test_the_estimates_range_holds_a_public_log(log, tmp_path):
    overhead = startup_logs.account_for(log, tmp_path).overhead
    assert overhead.low <= startup_logs.logged_overhead(log) * startup_logs.GIB <= overhead.high


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("windows", "stages") else pytest.param(name, marks=pytest.mark.slow)
        for name in kv_cache.CASES
    ],
)
def test_weights_and_cache_are_those_of_the_newest_release(name):
    real, ours = kv_cache.run_real(name, "0.36.0"), kv_cache.calculated(name, "0.36.0")
    assert kv_cache.has_the_same_cache(ours, real), (ours, real)
    assert ours["weights"] == pytest.approx(real["weights"], rel=0.015)
