"""The decode loop against transformers' `generate`, for every family, on the CPU and on CUDA."""

import PIL.Image
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mmlab
from mmlab.generate.engines.local import decoding
from mmlab.generate.engines.local.rows import Row
from mmlab.generate.engines.local.sampling import Sampler
from mmlab.generate.engines.local.steps import SharedSteps, run_prefill
from mmlab.generate.engines.settings import Settings
from mmlab.read.request import read_request
from tests.support import tiny

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]
TEXT = [{"role": "user", "content": "Write a poem."}]
PHOTO = PIL.Image.radial_gradient("L").convert("RGB").resize((300, 200))
IMAGE = [{"role": "user", "content": [PHOTO, "What is it?"]}]
MIXED = {
    "short": {"temperature": 1, "top_k": 5, "min_p": 0.01, "max_tokens": 4},
    "greedy": {"temperature": 0},
    "penalised": {"temperature": 0, "repetition_penalty": 1.3},
    "warm": {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.5, "presence_penalty": 1},
}


def plain_generate(engine, messages, tokens, **options):
    inputs = engine.to_device(engine.encoder.encode(read_request(messages)))
    output = engine.model.generate(**inputs, max_new_tokens=tokens, do_sample=False, **options)
    return tuple(output[0, inputs["input_ids"].shape[1] :].tolist())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [*tiny.VISION_MODELS, *tiny.TEXT_MODELS])
def test_greedy_tokens_equal_generates_in_any_order_alone_and_in_a_batch(tmp_path, name, device):
    takes_images = name in tiny.VISION_MODELS
    folder = tiny.VISION_MODELS[name](tmp_path) if takes_images else tiny.text_model(tmp_path, name)
    prompts = [TEXT, IMAGE] if takes_images else [TEXT, [{"role": "user", "content": "Hi"}]]
    with mmlab.load(folder, device=device, dtype="float32", progress=False) as engine:
        expected = [plain_generate(engine, prompt, 30) for prompt in prompts]
        assert expected[0] != expected[1]
        for index in (0, 1, 0):
            alone = engine.generate(prompts[index], temperature=0, max_tokens=30)
            assert alone.token_ids == expected[index]
        for index in (1, 0):
            runs = mmlab.sweep(engine, prompts[index], MIXED, seeds=2, max_tokens=30)
            assert {run.generation.token_ids for run in runs.of("greedy")} == {expected[index]}
        warm = engine.generate(TEXT, **MIXED["warm"], seed=1, max_tokens=30)
        assert warm.token_ids == runs.of("warm")[1].generation.token_ids
        jobs = [
            (read_request(prompt), Settings(temperature=0, max_tokens=30)) for prompt in prompts
        ]
        together = dict(engine.run(jobs))
        assert [together[index].token_ids for index in (0, 1)] == expected
        eager = "eager mode" in " ".join(runs.basis.assumptions)
        assert eager == (device == "cuda" and name in ("qwen3_5", "gemma2", "phi3")), runs.basis


@pytest.mark.parametrize("device", DEVICES)
def test_faults_switch_in_and_out_between_steps_that_were_captured(checkpoints, device):
    with mmlab.load(checkpoints["gemma3"], device=device, dtype="float32") as engine:
        order = (engine, *map(engine.with_fault, ("global-rope", "float16")), engine)
        healthy, rope, half, again = (
            variant.generate(TEXT, temperature=0, max_tokens=12, logprobs=True) for variant in order
        )
    assert healthy == again
    assert healthy.logprobs[-1] not in (rope.logprobs[-1], half.logprobs[-1])


class Spy(TorchDispatchMode):
    """Counts operations, and answers with zeros whatever the host asks of the meta device."""

    def __init__(self):
        super().__init__()
        self.operations, self.to_host = 0, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operations += 1
        kwargs = kwargs or {}
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise AssertionError("the host waits for a value in the middle of a step")
        on_device = [arg for arg in tree_leaves(args) if torch.is_tensor(arg) and arg.is_meta]
        if on_device and kwargs.get("device") == torch.device("cpu"):
            self.to_host.append(args[0].numel())
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        return operation(*args, **kwargs)


def watch_a_step(engine, seeds):
    """The meta device holds no values, so whatever the host learns has to pass the spy."""
    prefill = run_prefill(engine.model.cpu(), {"input_ids": torch.tensor([[1, 50, 60]])})
    model = type(engine.model)(engine.model.config).to("meta")
    for layer in prefill.cache.layers:
        layer.keys, layer.values = layer.keys.to("meta"), layer.values.to("meta")
    kinds = [*list(MIXED.values())[1:], MIXED["short"] | {"logprobs": True, "min_tokens": 3}]
    rows = [
        Row(Settings(**kind, seed=s), [1, 50], [2], str) for kind in kinds for s in range(seeds)
    ]
    steps = SharedSteps(model, prefill, len(rows), 8)
    sampler = Sampler(rows, model.config.vocab_size, "meta")
    tokens = torch.zeros(len(rows), 1, dtype=torch.int64, device="meta")
    with torch.inference_mode(), Spy() as spy:
        logits = steps.forward(tokens)
        sampler.record(logits, sampler.choose(logits))
    assert all(len(row.tokens) == 1 for row in rows)
    return spy


def test_a_step_sends_the_host_a_few_numbers_per_row_in_a_fixed_number_of_operations(
    tmp_path, monkeypatch
):
    tolist = torch.Tensor.tolist
    with mmlab.load(tiny.text_model(tmp_path, "gemma3_text", vocab_size=5000), device="cpu") as e:
        monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: tolist(tensor.cpu()))
        few, many = watch_a_step(e, 2), watch_a_step(e, 16)
    assert many.operations == few.operations
    assert sum(many.to_host) == 64 * 2 + 16 * 11  # token and logprob; entropy and the top 5


def test_greedy_seeds_run_once_and_a_batch_that_overflows_is_split(checkpoints, monkeypatch):
    widths = []

    class ShortOfMemory(SharedSteps):
        def forward(self, tokens):
            widths.append(len(tokens))
            if len(tokens) > 3:
                raise torch.OutOfMemoryError
            return super().forward(tokens)

    with mmlab.load(checkpoints["gemma3"], device="cpu") as engine:
        whole = mmlab.sweep(engine, TEXT, MIXED, seeds=4, max_tokens=8)
        monkeypatch.setattr(decoding, "SharedSteps", ShortOfMemory)
        mmlab.sweep(engine, TEXT, {"greedy": MIXED["greedy"]}, seeds=8, max_tokens=8)
        assert widths == [1] * 7
        split = mmlab.sweep(engine, TEXT, MIXED, seeds=4, max_tokens=8)
    assert max(widths) > 3
    assert [run.generation.token_ids for run in split.runs] == [
        run.generation.token_ids for run in whole.runs
    ]


@pytest.mark.parametrize("name", ["gemma3", "qwen2_vl"])
def test_an_answer_continues_from_its_own_start_as_it_went_on_before(tmp_path, name):
    request, settings = read_request(IMAGE), Settings(**MIXED["warm"], max_tokens=20)
    with mmlab.load(tiny.VISION_MODELS[name](tmp_path), device="cpu", progress=False) as engine:
        whole = engine.run_one(request, settings)
        shorter = Settings(**MIXED["warm"], max_tokens=12)
        continued = engine.continue_from(request, shorter, whole.token_ids[:8])
        stopped = engine.continue_from(request, shorter, [50, 2])
    assert (continued.token_ids, continued.text) == (whole.token_ids, whole.text)
    assert (continued.prompt_tokens, continued.finish_reason) == (whole.prompt_tokens, "length")
    assert continued.image_tokens == whole.image_tokens > 0
    assert (stopped.token_ids, stopped.finish_reason) == ((50, 2), "stop")
