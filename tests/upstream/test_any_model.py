"""Families without a formula, against their own processors and a real vLLM release."""

import json
import shutil
from types import SimpleNamespace

import PIL.Image
import pytest

import mmlab
from tests.support import assets, families

SIZES = [(640, 480), (333, 1000), (1500, 1500), (2000, 90)]
ON = {"vllm": "0.36.0", "gpu": "L4"}


def chat(*content, **options):
    return {"messages": [{"role": "user", "content": list(content)}], **options}


def errors(found):
    return [finding.code for finding in found.errors]


@pytest.fixture
def model(request, tmp_path):
    folder = tmp_path / request.param
    processor, placeholder = families.write(request.param, folder)
    return SimpleNamespace(folder=folder, processor=processor, placeholder=placeholder)


@pytest.fixture
def llava(tmp_path):
    """A copy, of which no real run is on record."""
    return shutil.copytree(mmlab.sample("llava-next-stand-in"), tmp_path / "llava")


def processor_ids(model, sizes):
    parts = [{"type": "text", "text": "Compare"}, *[{"type": "image"}] * len(sizes)]
    prompt = model.processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    images = [PIL.Image.new("RGB", size) for size in sizes]
    return [
        int(token)
        for token in model.processor(text=[prompt], images=images, add_special_tokens=False)[
            "input_ids"
        ][0]
    ]


@pytest.mark.parametrize("model", families.FAMILIES, indirect=True)
def test_ids_and_lengths_equal_the_processors(model):
    trace, real = mmlab.tokens(chat("Compare", *SIZES), model.folder), processor_ids(model, SIZES)
    costs = mmlab.cost(SIZES, model.folder).images
    assert list(trace.ids) == real
    assert sum(cost.length - 1 for cost in costs) == len(real) - len(trace.prompt_ids)
    image_token = json.loads((model.folder / "config.json").read_text())
    image_token = image_token.get("image_token_id") or image_token["image_token_index"]
    assert sum(cost.embeddings for cost in costs) == real.count(image_token)


# Tiles and M-RoPE here, and LLaVA-NeXT's grids in the next test. `make test-slow` has the rest.
ON_THE_RELEASE = [
    pytest.param(name, marks=() if name == "glm4v" else pytest.mark.slow)
    for name in families.FAMILIES
]


@pytest.mark.parametrize("model", ON_THE_RELEASE, indirect=True)
def test_diagnose_and_the_real_release_find_the_same_faults(model):
    assets.real_vllm("0.36.0")
    serve, photo = f"vllm serve {model.folder}", {"multi_modal_data": {"image": [SIZES[0]]}}
    healthy = mmlab.diagnose(chat("Compare", SIZES[0]), serve=serve, **ON)
    assert (healthy.status, errors(healthy)) == ("not checked", [])
    faults = {
        "context-overflow": mmlab.diagnose(
            chat("word " * 1700, SIZES[0]), serve=f"{serve} --max-model-len 2000", **ON
        ),
        "marker-missing": mmlab.diagnose({"prompt": "Describe it.", **photo}, serve=serve, **ON),
        "dtype-refused": mmlab.diagnose(
            chat("Hi"), serve=f"{serve} --dtype bfloat16", vllm="0.36.0", gpu="V100 32GB"
        ),
    }
    extra = mmlab.diagnose(chat(f"{model.placeholder} and", SIZES[0]), serve=serve, **ON)
    for code, found in {**faults, "marker-extra": extra}.items():
        assert errors(found) == [code]
        assert found.errors[0].passing, code

    good, *bad = mmlab.verify_many([healthy, *faults.values()])
    assert (good.outcome, good.agrees) == ("ok", True)
    assert list(good.measured.ids) == processor_ids(model, SIZES[:1])
    assert [run.outcome for run in bad] == ["rejected", "rejected", "error"]
    assert mmlab.diagnose(healthy.request, serve=serve, **ON).status == "no fault found"


def test_the_profilers_item_is_not_checked_until_the_release_has_run(llava, tmp_path):
    assets.real_vllm("0.36.0")
    PIL.Image.new("RGB", (672, 672)).save(tmp_path / "a.png")
    before = mmlab.budget((672, 672), llava, **ON)
    assert (before.outcome, before.charge, before.flags) == ("not checked", 2928, None)
    assert mmlab.budget((672, 672), llava, **ON, max_num_batched_tokens=3000).outcome == "ok"
    assert mmlab.scan(tmp_path / "a.png", llava, **ON).counts == {"not-checked": 1}
    assert mmlab.worst_case(llava, **ON).summary.startswith("Not checked")
    assert mmlab.tokens(chat((672, 672)), llava).status == "not checked"

    (run,) = mmlab.bisect(chat("Look", (64, 64)), model=llava, gpu="L4", first="0.36.0").runs
    after = mmlab.budget((672, 672), llava, **ON)
    assert (after.outcome, after.budget) == ("ok", run.measured.budget)
    assert mmlab.scan(tmp_path / "a.png", llava, **ON).counts == {"ok": 1}
    assert mmlab.budget((672, 672), llava, vllm="0.34.0", gpu="L4").outcome == "not checked"
    (llava / "config.json").touch()
    assert mmlab.budget((672, 672), llava, **ON).outcome == "not checked"


def test_a_failure_that_only_the_real_release_knows_is_kept(llava):
    assets.real_vllm("0.36.0")
    config = json.loads((llava / "config.json").read_text()) | {"model_type": "unheard_of"}
    (llava / "config.json").write_text(json.dumps(config))
    request = chat("Look", (64, 64))
    assert mmlab.diagnose(request, model=llava, **ON).status == "not checked"
    assert mmlab.verify(request, model=llava, **ON).outcome == "error"
    assert errors(mmlab.diagnose(request, model=llava, **ON)) == ["model-unsupported"]


OWN_PROCESSOR = """
import pathlib, transformers
pathlib.Path({ran!r}).touch()
class OwnProcessor(transformers.LlavaNextProcessor):
    pass
"""


def test_remote_code_runs_only_when_the_user_asks(llava, tmp_path, monkeypatch):
    import transformers

    monkeypatch.setattr(
        transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    (llava / "own.py").write_text(OWN_PROCESSOR.format(ran=str(tmp_path / "ran")))
    for name in ("processor_config.json", "preprocessor_config.json", "config.json"):
        own = {"processor_class": "OwnProcessor", "auto_map": {"AutoProcessor": "own.OwnProcessor"}}
        (llava / name).write_text(json.dumps(json.loads((llava / name).read_text()) | own))
    mmlab.diagnose(chat("Look", (64, 64)), serve=f"vllm serve {llava} --trust-remote-code")
    assert not (tmp_path / "ran").exists()
    assert mmlab.cost((672, 672), llava, trust_remote_code=True).images[0].length == 2928
    assert (tmp_path / "ran").exists()


def test_a_stored_report_draws_without_its_model(llava, tmp_path):
    found = mmlab.diagnose(
        chat("Look", (672, 672)), serve=f"vllm serve {llava} --max-model-len 2000", **ON
    )
    path = mmlab.report(found, shrink=True).save(tmp_path / "bug.json")
    shutil.rmtree(llava)
    opened = mmlab.open_report(path)
    assert errors(opened.results[0]) == ["context-overflow"]
    assert all(
        mmlab.plot(opened.results[0].fit, kind).axes for kind in ("map", "tiles", "size", "image")
    )
    assert b"context-overflow" in opened.to_bytes(".py")


def test_a_text_model_is_checked_from_its_files():
    model = assets.hub_model(assets.SMOL_LM)
    assert errors(mmlab.diagnose(chat("word " * 9000), model=model, **ON)) == ["context-overflow"]
    assert errors(mmlab.diagnose(chat("Look", (9, 9)), model=model, **ON)) == ["too-many-images"]
