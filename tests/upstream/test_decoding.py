"""The decode loop against transformers' `generate`, for every family, on the CPU and on CUDA."""

import os
import subprocess
import sys
import time
import weakref
from contextlib import contextmanager
from dataclasses import replace

import PIL.Image
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mmlab
from mmlab.core.request import Request
from mmlab.generate.engines.local import loading, prefill
from mmlab.generate.engines.local.rows import Row
from mmlab.generate.engines.local.sampling import Sampler
from mmlab.generate.engines.local.steps import SharedSteps
from mmlab.generate.engines.settings import Settings
from mmlab.models.processor import load_processor
from mmlab.read.request import read_request
from tests.support import tiny

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]
FAMILIES = [*tiny.VISION_MODELS, *tiny.TEXT_MODELS]
GENERAL_FAMILIES = ("qwen3_5", "gemma2", "phi3")  # these run with transformers' own cache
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


def greedy(max_tokens=4, **others):
    return Settings(temperature=0, max_tokens=max_tokens, ignore_eos=True, **others)


def ask(*content):
    return read_request([{"role": "user", "content": list(content)}])


def mixed_requests(takes_images):
    """Return prompts that are shorter and longer than the tiny models' windows and chunks."""
    texts = [ask("Write a poem."), ask("Hi"), ask("Ho!"), ask("Tell me all about the rain. " * 2)]
    if not takes_images:
        return texts
    tall, large = PHOTO.rotate(30).resize((60, 130)), PHOTO.rotate(60).resize((700, 340))
    images = [ask(PHOTO, "What is it?"), ask(tall, "And this?"), ask("Compare", large, PHOTO)]
    return [texts[0], images[0], *texts[1:], *images[1:], ask(PHOTO, "Where?")]


@contextmanager
def forward_passes(engine):
    """Yield a list that collects the shape of the ids in each of the model's passes."""
    shapes = []

    def note(_, __, inputs):
        shapes.append(tuple(inputs["input_ids"].shape))

    with engine.model.register_forward_pre_hook(note, with_kwargs=True):
        yield shapes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FAMILIES)
def test_greedy_tokens_equal_generates_alone_and_in_a_mixed_batch(
    tmp_path, monkeypatch, name, device
):
    monkeypatch.setattr(prefill, "_MIN_SAVED_TOKENS", 1)  # so that short texts share their start
    folder = tiny.checkpoint(tmp_path, name)
    requests = mixed_requests(name in tiny.VISION_MODELS)
    lengths = [30, 30, 7, 12, 5, 16, 9, 11][: len(requests)]
    with mmlab.load(folder, device=device, dtype="float32", progress=False) as engine:
        expected = [
            plain_generate(engine, request, length, eos_token_id=None)
            for request, length in zip(requests, lengths, strict=True)
        ]
        assert expected[0] != expected[1]
        jobs = list(zip(requests, map(greedy, lengths), strict=True))
        for index in (1, 0):
            assert engine.run_one(*jobs[index]).token_ids == expected[index]
        others = [Settings(**{"max_tokens": 14} | row, seed=1) for row in MIXED.values()]
        jobs += [(requests[index], row) for index, row in zip((0, 1, 1, 3), others, strict=True)]
        expected += [engine.run_one(*job).token_ids for job in jobs[len(requests) :]]
        for engine.max_batch in (None, 4):
            with forward_passes(engine) as shapes:
                answers = dict(engine.run(jobs))
            assert [answers[index].token_ids for index in range(len(jobs))] == expected
            assert len(shapes) < sum(map(len, expected)) / 2
        eager = "eager mode" in " ".join(answers[0].basis.assumptions)
        assert eager == (device == "cuda" and name in GENERAL_FAMILIES), answers[0].basis
        assert answers[0].image_tokens == 0
        if name in tiny.VISION_MODELS:
            family, _ = load_processor(folder, "", False)
            assert answers[1].image_tokens == family.cost(*PHOTO.size)[2]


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
    with torch.no_grad():
        prompt = prefill.run_prefill(engine.model.cpu(), {"input_ids": torch.tensor([[1, 50, 60]])})
    model = type(engine.model)(engine.model.config).to("meta")
    for layer in prompt.cache.layers:
        layer.keys, layer.values = layer.keys.to("meta"), layer.values.to("meta")
    kinds = [*list(MIXED.values())[1:], MIXED["short"] | {"logprobs": True, "min_tokens": 3}]
    rows = [
        Row(Settings(**kind, seed=s), [1, 50, 60], [2], str) for kind in kinds for s in range(seeds)
    ]
    for row in rows:
        row.add(70, 0.0)
    steps = SharedSteps(model, prompt, 2**30)
    steps.add(prompt, rows)
    sampler = Sampler(rows, model.config.vocab_size, "meta")
    with torch.inference_mode(), Spy() as spy:
        logits = steps.forward(rows)
        sampler.record(logits, sampler.choose(logits))
    assert all(len(row.tokens) == 2 for row in rows)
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


@pytest.fixture(scope="module")
def gemma(checkpoints):
    with mmlab.load(checkpoints["gemma3"], device="cpu", progress=False) as engine:
        yield engine


def token_ids(answers):
    return {index: answer.token_ids for index, answer in answers.items()}


def text_jobs(count, **settings):
    requests = (read_request(f"Question number {number}?") for number in range(count))
    return [(request, greedy(**settings)) for request in requests]


def test_a_finished_row_gives_its_place_to_the_next(gemma, monkeypatch):
    monkeypatch.setattr(gemma, "max_batch", 3)
    lengths = [13, 3, 4, 5, 5, 4, 3, 2, 6]
    jobs = [(job[0], greedy(length)) for job, length in zip(text_jobs(9), lengths, strict=True)]
    with forward_passes(gemma) as shapes:
        answers = dict(gemma.run(jobs))
    assert [len(answers[index].token_ids) for index in range(9)] == lengths
    widths = [rows for rows, tokens in shapes if tokens == 1]
    assert sum(widths) == sum(lengths) - len(lengths)  # a first token comes from the prefill
    assert widths == sorted(widths, reverse=True) and widths[:9] == [3] * 9


def test_rows_of_one_prompt_share_one_prefill_and_greedy_seeds_one_row(gemma, monkeypatch):
    monkeypatch.setattr(gemma, "max_batch", 2)
    rows = [Settings(seed=seed, max_tokens=3 + seed, ignore_eos=True) for seed in range(4)]
    rows += [greedy(5, seed=seed) for seed in range(4)]
    jobs = [(read_request(messages), row) for row in rows for messages in (IMAGE, TEXT)]
    with forward_passes(gemma) as shapes:
        answers = dict(gemma.run(jobs))
    assert len([tokens for _, tokens in shapes if tokens > 1]) == 2
    assert sum(rows for rows, tokens in shapes if tokens == 1) == 2 * (2 + 3 + 4 + 5 + 4)
    assert token_ids(answers) == token_ids({i: gemma.run_one(*job) for i, job in enumerate(jobs)})


def test_equal_jobs_without_a_seed_get_answers_of_their_own(gemma):
    jobs = [(read_request(TEXT), Settings(seed=-1, max_tokens=12, ignore_eos=True))] * 2
    assert len(set(token_ids(dict(gemma.run(jobs))).values())) == 2


def test_texts_are_prefilled_together_and_their_common_start_once(tmp_path):
    start = "You are a careful assistant who answers in few words. " * 2
    questions = ["Why?", "Why not?", "Where is it?", "Who is there, then?"]
    jobs = [(read_request(start + question), greedy(6)) for question in questions]
    with mmlab.load(tiny.text_model(tmp_path, "llama"), device="cpu", progress=False) as engine:
        with forward_passes(engine) as shapes:
            answers = dict(engine.run(jobs))
        assert shapes[:2] == [(1, len(f"_{start}Wh")), (4, len("o is there, then?"))]
        for index, question in enumerate(questions):
            assert answers[index].token_ids == plain_generate(engine, start + question, 6)


def test_each_image_is_encoded_once_for_each_resolution(gemma):
    wide = PHOTO.resize((1200, 300))
    crops = {"do_pan_and_scan": True}
    jobs = [
        (ask(photo, question), greedy(2, mm_processor_kwargs=kwargs))
        for question in ("What is it?", "Where is it?")
        for photo in (wide, wide.rotate(45))
        for kwargs in ({}, crops)
    ]
    tiles = []
    tower = gemma.model.model.vision_tower
    with tower.register_forward_hook(lambda _, __, output: tiles.append(len(output[0]))):
        answers = dict(gemma.run(jobs))
    assert tiles == [1, 5, 1, 5]
    assert [answers[index].image_tokens for index in range(8)] == [4, 20] * 4


def test_a_job_is_charged_for_its_image_even_if_another_had_it_encoded(gemma, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def take(seconds):
        return lambda *_: now.__setitem__(0, now[0] + seconds)

    jobs = [(ask(PHOTO, "What?"), greedy(3)), (ask(PHOTO, "Why?"), greedy(3))]
    jobs.append((ask("No image"), greedy(4)))
    with (
        gemma.model.model.vision_tower.register_forward_hook(take(100)),
        gemma.model.register_forward_hook(take(3)),
    ):
        answers = dict(gemma.run(jobs))
    # Its image, its prefill, and its share of each step.
    assert [answers[index].seconds for index in range(3)] == [105, 105, 3 + 1 + 1 + 3]


def test_jobs_are_encoded_when_their_turn_comes_and_are_freed_afterwards(gemma, monkeypatch):
    encode, pixels, snapshots = gemma.encode, [], {}

    def watched_encode(request):
        inputs = encode(request)
        pixels.append(weakref.ref(inputs["pixel_values"]))
        return inputs

    monkeypatch.setattr(gemma, "encode", watched_encode)
    monkeypatch.setattr(gemma, "max_batch", 2)
    jobs = [(ask(PHOTO.rotate(angle), "What?"), greedy(3)) for angle in range(10)]
    for done, (index, answer) in enumerate(gemma.run(jobs, snapshots=snapshots), 1):
        assert len(snapshots) == len(pixels) <= done + 1
        assert sum(tensor() is not None for tensor in pixels) <= 1
        assert snapshots[index]() == answer
    assert done == 10


def test_an_interrupt_leaves_a_snapshot_of_every_started_job(gemma):
    def interrupt(_, fraction):
        if fraction > 0.4:
            raise KeyboardInterrupt

    jobs, snapshots = text_jobs(3, max_tokens=10), {}
    with pytest.raises(KeyboardInterrupt):
        list(gemma.run(jobs, interrupt, snapshots))
    whole = dict(gemma.run(jobs))
    for index in range(3):
        part = snapshots[index]()
        assert (part.finish_reason, part.token_ids) == ("unfinished", whole[index].token_ids[:5])


def test_a_jobs_error_is_its_answer_and_spares_the_others(gemma):
    good, photo = read_request(TEXT), read_request(IMAGE)
    damaged = photo.map_images(lambda image: replace(image, data=image.embedded().data[:200]))
    no_pixels = Request(prompt_token_ids=(1, gemma.model.config.image_token_id, 10**6))
    bad = {
        "exceed the model's context": (good, greedy(9000)),
        "Cannot decode": (damaged, greedy()),
        "outside the vocabulary": (no_pixels, greedy()),
        "does not support tools": (good.with_options(tools=[{"type": "function"}]), greedy()),
        "processor": (photo, greedy(mm_processor_kwargs={"size": "large"})),
        "failed on this request": (ask(PHOTO, "<image_soft_token>"), greedy()),
    }
    jobs = [(good, greedy()), *bad.values(), (photo, greedy())]
    answers = dict(gemma.run(jobs))
    for index, words in enumerate(bad, 1):
        assert answers[index].finish_reason == "error"
        assert words in answers[index].error
    for index in (0, 7):
        assert answers[index].token_ids == gemma.run_one(*jobs[index]).token_ids


def test_a_row_of_nan_leaves_nothing_behind_for_the_next_in_its_place(tmp_path):
    with mmlab.load(tiny.text_model(tmp_path, "llama"), device="cpu", progress=False) as engine:
        engine.model.get_input_embeddings().weight.data[99] = torch.nan
        engine.max_batch = 2
        poisoned = Request(prompt_token_ids=(1, 99, *range(20, 40)))
        jobs = [(read_request("A long question"), greedy(20)), (poisoned, greedy(8))]
        jobs.append((read_request("Hi"), greedy(8)))
        answers = dict(engine.run(jobs))
    assert [answers[index].finite for index in range(3)] == [True, False, True]


def test_long_answers_outgrow_the_cache_and_little_memory_narrows_the_batch(gemma, monkeypatch):
    jobs = text_jobs(3, max_tokens=140)
    together = dict(gemma.run(jobs))
    assert together[2].token_ids == plain_generate(gemma, jobs[2][0], 140, eos_token_id=None)
    hardware = replace(loading.find_hardware("cpu"), free_bytes=1000)
    monkeypatch.setattr(loading, "find_hardware", lambda _: hardware)
    with forward_passes(gemma) as shapes:
        narrow = dict(gemma.run(text_jobs(3, max_tokens=5)))
    assert {rows for rows, tokens in shapes if tokens == 1} == {1}
    assert all(narrow[index].token_ids == together[index].token_ids[:5] for index in range(3))


def test_a_batch_that_runs_out_of_memory_is_split_until_one_job_is_to_blame(gemma):
    def run_out(_, __, inputs):
        rows, tokens = inputs["input_ids"].shape
        if (rows > 3 and tokens == 1) or tokens > 100:
            raise torch.OutOfMemoryError

    jobs = [(request, Settings(max_tokens=6, seed=3)) for request, _ in text_jobs(9)]
    jobs.insert(4, (read_request("long " * 30), greedy()))
    whole = dict(gemma.run(jobs))
    with gemma.model.register_forward_pre_hook(run_out, with_kwargs=True):
        split = dict(gemma.run(jobs))
    assert "Out of memory" in split[4].error
    assert token_ids(split) == token_ids(whole) | {4: ()}


def test_the_captured_step_gives_the_eager_steps_tokens_in_tritons_interpreter(tmp_path):
    run_interpreted(tmp_path, "gemma3_text")


@pytest.mark.slow
def test_the_captured_step_of_every_family_does_too(tmp_path):
    run_interpreted(tmp_path, *(name for name in FAMILIES if name not in GENERAL_FAMILIES))


def run_interpreted(folder, *names):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.support.interpreted_graph", folder, *names]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def test_a_failed_capture_falls_back_to_eager_steps_and_says_so(checkpoints, gemma):
    jobs = text_jobs(3, max_tokens=5)
    with mmlab.load(checkpoints["gemma3"], device="cpu", progress=False) as engine:
        engine._decoder.can_capture = True  # which a CPU cannot
        answers = dict(engine.run(jobs))
    for index, expected in gemma.run(jobs):
        assert answers[index].token_ids == expected.token_ids
        assert "capturing the graph failed" in answers[index].basis.assumptions[-1]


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
