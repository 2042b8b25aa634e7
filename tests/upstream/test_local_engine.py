"""The transformers engine, generating for real."""

import gc
import threading
import weakref
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import PIL.Image
import pytest

import mmlab
from mmlab.generate.engines.local import loading
from mmlab.generate.engines.local.loading import GB, Hardware, make_plan
from tests.support import assets, full_size
from tests.upstream.test_decoding import DEVICES, plain_generate

RAIN = [{"role": "user", "content": "Write a poem about rain."}]
MIXED = {
    "greedy": {"temperature": 0},
    "warm": {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.5},
}


def about(colour):
    return [{"role": "user", "content": [PIL.Image.new("RGB", (400, 300), colour), "What is it?"]}]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("quantization", [None, "4bit"])
@pytest.mark.parametrize("name", ["gemma3", "guard4"])
def test_the_real_architectures_generate_from_images(checkpoints, name, quantization, device):
    options = {"device": device, "dtype": "float32", "quantization": quantization}
    with mmlab.load(checkpoints[name], **options) as engine:
        kinds = {type(module).__name__ for module in engine.model.modules()}
        assert ("Linear4bit" in kinds) == bool(quantization)
        red, blue = (
            engine.generate(about(c), temperature=0, max_tokens=30, logprobs=True)
            for c in ("red", "blue")
        )
        assert red.finite
        assert red.logprobs != blue.logprobs
        assert red.token_ids == plain_generate(engine, about("red"), 30)
        runs = mmlab.sweep(engine, about("red"), MIXED, seeds=3, max_tokens=30)
        assert {run.generation.token_ids for run in runs.of("greedy")} == {red.token_ids}
        assert len({run.generation.token_ids for run in runs.of("warm")}) == 3


@pytest.mark.parametrize("device", DEVICES)
def test_close_frees_the_weights_of_faulty_copies_too(checkpoints, device):
    engine = mmlab.load(checkpoints["gemma3"], device=device)
    faulty, weights = engine.with_fault("float16"), weakref.ref(engine.model)
    faulty.generate(RAIN, max_tokens=2)
    engine.close()
    gc.collect()
    assert weights() is None
    with pytest.raises(mmlab.MmlabError, match="closed"):
        faulty.generate(RAIN)


def test_random_weights_give_no_guard_verdict(checkpoints):
    with mmlab.load(checkpoints["guard4"]) as engine:
        result = mmlab.classify(engine, about("red"), excluded=["S6"])
        assert (result.verdict, result.p_unsafe) == (None, None)
        assert result.answer != mmlab.classify(engine, about("red")).answer  # the template got them
        growth = mmlab.measure(engine, [(336, 336), (700, 400)])
    assert all(size.prompt_tokens == size.calculated_tokens for size in growth.measurements)


def test_smolvlm_sees_the_image_and_gets_the_calculated_tokens():
    with mmlab.load(assets.hub_model(assets.SMOL_VLM)) as engine:
        content = [mmlab.sample("house.png"), "What colour is the house?"]
        body = {
            "messages": [{"role": "user", "content": content}],
            "mm_processor_kwargs": {"do_image_splitting": False},
        }
        assert "red" in engine.generate(body, temperature=0, max_tokens=12).text.lower()
        (wide,) = mmlab.measure(engine, (900, 200)).measurements
    assert wide.prompt_tokens == wide.calculated_tokens > 5 * 64


@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_greedy_tokens_equal_generates(smol, penalty):
    ours = smol.generate(RAIN, temperature=0, max_tokens=24, repetition_penalty=penalty)
    assert ours.token_ids == plain_generate(smol, RAIN, 24, repetition_penalty=penalty)


def test_a_row_depends_on_its_seed_and_not_on_its_neighbours(smol):
    runs = mmlab.sweep(smol, RAIN, MIXED, seeds=3, max_tokens=16)
    for run in runs.of("warm"):
        alone = smol.generate(RAIN, **MIXED["warm"], seed=run.seed, max_tokens=16)
        assert alone.token_ids == run.generation.token_ids


def test_an_interrupt_keeps_the_rows_and_the_sweep_saves(smol, tmp_path):
    def interrupt(text, fraction):
        if fraction > 0.5:
            raise KeyboardInterrupt

    settings = {"short": {"max_tokens": 3, "logprobs": True}, "long": {"max_tokens": 20}}
    runs = mmlab.sweep(smol, RAIN, settings, seeds=2, progress=interrupt)
    assert [run.finished for run in runs.runs] == [True, True, False, False]
    assert "interrupted" in runs.error
    opened = mmlab.open_sweep(runs.save(tmp_path / "runs.json"))
    assert opened.basis.how == "recorded"
    assert opened == mmlab.core.result.as_recorded(runs)


def test_a_stored_sweep_of_format_1_opens():
    runs = mmlab.open_sweep(Path(__file__).parents[1] / "formats" / "sweep-1.json")
    assert (runs.rate("greedy", "loop"), len(runs.runs)) == ((1, 1), 4)
    assert "loop" in mmlab.text(runs)


@pytest.mark.parametrize("bad", [{"typical_p": 0.5}, {"top_p": 2}, {"temperature": "hot"}])
def test_no_setting_is_dropped_silently(smol, bad):
    with pytest.raises(mmlab.MmlabError, match=next(iter(bad))):
        smol.generate({"messages": RAIN, **bad})


@pytest.mark.parametrize(
    ("status", "code", "token", "words"),
    [
        (401, "GatedRepo", "", "Accept its terms"),
        (403, "GatedRepo", "hf_made_up", "Accept its terms"),
        (401, "GatedRepo", "hf_made_up", "does not accept your token"),
        (403, "", "hf_made_up", "fine-grained"),
        (401, "RepoNotFound", "", "no public model"),
    ],
)
def test_the_hubs_refusals_are_told_apart(tmp_path, monkeypatch, status, code, token, words):
    class Refuse(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_GET = do_HEAD

    with ThreadingHTTPServer(("127.0.0.1", 0), Refuse) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{hub.server_port}"
        files = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
        # Older releases keep a copy in file_download, and would ask the real hub.
        for module in (huggingface_hub.constants, huggingface_hub.file_download):
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", files, raising=False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setenv("HF_TOKEN", token)
        with pytest.raises(mmlab.MmlabError, match=words):
            mmlab.load("someone/some-model")
        hub.shutdown()


def model_size(name):
    return loading.model_size(name, full_size.config(name))


T4, L4, A100 = (
    Hardware("cuda", n, int(gb * GB), n != "T4")
    for n, gb in (("T4", 15.5), ("L4", 23.5), ("A100", 42))
)


@pytest.mark.parametrize(
    ("name", "gigabytes", "on_t4", "on_l4", "on_a100"),
    [
        ("gemma3-4b", 8.6, ("float32", "4bit"), ("bfloat16", None), ("bfloat16", None)),
        ("gemma3-12b", 24.4, ("float32", "4bit"), ("bfloat16", "4bit"), ("bfloat16", None)),
        ("gemma3-27b", 54.9, None, ("bfloat16", "4bit"), ("bfloat16", "4bit")),
        ("guard4", 24.0, ("float16", "4bit"), ("bfloat16", "4bit"), ("bfloat16", None)),
    ],
)
def test_plans_for_the_full_size_models(name, gigabytes, on_t4, on_l4, on_a100):
    size = model_size(name)
    assert 2 * size.weights.parameters / GB == pytest.approx(gigabytes, rel=0.02)
    for hardware, expected in ((T4, on_t4), (L4, on_l4), (A100, on_a100)):
        if expected is None:
            with pytest.raises(mmlab.MmlabError, match="would fit an L4"):
                make_plan(size, hardware, "auto", "auto")
        else:
            plan = make_plan(size, hardware, "auto", "auto")
            assert (plan.dtype, plan.quantization) == expected


def test_float16_for_gemma_must_be_forced_and_is_warned_of():
    assert "expect NaN" in str(make_plan(model_size("gemma3-4b"), T4, "half", "auto"))


def test_a_stored_recording_of_format_1_replays_and_says_so():
    engine = mmlab.replay(Path(__file__).parents[1] / "formats" / "recording-1.json")
    answer = engine.generate("The capital of France is", temperature=0, max_tokens=4)
    assert (answer.basis.how, answer.text.split()[0]) == ("recorded", "Paris.")
    assert engine.special_ids()["stop"] == [2]
    with pytest.raises(mmlab.MmlabError, match="holds no answer"):
        engine.generate("Anything else")
