"""`explain` on answers that another implementation wrote, and on each injected fault."""

import json

import numpy as np
import PIL.Image
import pytest
import torch

import mmlab
from benchmarks import answer_cases
from mmlab.core.releases import first_with
from mmlab.generate.engines.faults import FAULTS
from tests.support import tiny
from tests.support.figures import flaws, words_in

PHOTO = PIL.Image.open(mmlab.sample("house.png")).convert("RGB").resize((60, 26))
GREEDY = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}
ROWS = [json.loads(line) for line in answer_cases.ANSWERS.read_text("utf-8").splitlines()]


def user(*content):
    return [{"role": "user", "content": list(content)}]


REQUEST = user(PHOTO, "What is it?")


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Its window holds the image, and its logits are spread enough for a penalty to show."""
    folder = tiny.gemma3(tmp_path_factory.mktemp("gemma"), sliding_window=200)
    with mmlab.load(folder, progress=False, dtype="float32") as engine:
        with torch.no_grad():
            engine.model.lm_head.weight.mul_(30)
        yield engine


def explain(engine, answer, request=REQUEST, **settings):
    return mmlab.explain(engine, request, list(answer.token_ids), **GREEDY | settings)


@pytest.mark.parametrize("fault", sorted({*FAULTS} - {"float16", "no-stop-token"}))
def test_each_injected_fault_is_named(gemma, fault):
    request = REQUEST
    answer = gemma.with_fault(fault).generate(request, **GREEDY)
    assert answer.token_ids != gemma.generate(request, **GREEDY).token_ids
    result = explain(gemma, answer, request)
    assert result.cause == fault, result.candidates
    assert result.fix in mmlab.text(result)


def test_pan_and_scan_is_found_on_either_side(gemma):
    cropped = {"mm_processor_kwargs": {"do_pan_and_scan": True}}
    request = user(PHOTO.resize((600, 260)), "What is it?")
    result = explain(gemma, gemma.generate(request, **GREEDY, **cropped), request)
    assert '"do_pan_and_scan": true' in result.summary
    assert (
        explain(gemma, gemma.generate(request, **GREEDY), request, **cropped).cause
        == "image-resolution"
    )


@pytest.mark.parametrize(
    "penalty", [{"repetition_penalty": 1.37}, {"frequency_penalty": 0.8}, {"presence_penalty": 1.5}]
)
def test_a_penalty_is_found_with_its_value_unless_the_request_names_it(gemma, penalty):
    settings = {"max_tokens": 80}
    answer = gemma.generate(REQUEST, **GREEDY | settings, **penalty)
    result = explain(gemma, answer, **settings)
    ((name, value),) = penalty.items()
    assert (result.cause, result.penalty[name]) == ("penalty", pytest.approx(value, rel=0.3))
    assert explain(gemma, answer, **settings, **penalty).cause == "none"


def test_each_distinct_image_is_encoded_once(gemma):
    answer, seen = gemma.generate(REQUEST, **GREEDY), []
    with gemma.model.model.vision_tower.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(kwargs["pixel_values"].cpu().numpy().tobytes()),
        with_kwargs=True,
    ):
        pairs = [(REQUEST, answer), (user(PHOTO, "And now?"), [70, 71])]
        mmlab.explain(gemma, pairs, temperature=0)
    assert len(seen) == len(set(seen)) > 5


def test_sampled_answers_are_blamed_only_with_enough_evidence(gemma):
    settings = {"temperature": 0.8, "top_p": 0.9, "max_tokens": 30, "ignore_eos": True}
    request = user("Tell me something.")
    for seed in range(3):
        answer = gemma.generate(request, **settings, seed=seed)
        result = mmlab.explain(gemma, request, answer.token_ids, **settings)
        assert result.cause == "none"
    assert "✓" not in mmlab.text(result)
    assert mmlab.explain(gemma, request, answer.token_ids, **GREEDY).cause == "unexplained"


def test_pairs_are_joint_evidence(gemma):
    settings = {"temperature": 1, "max_tokens": 6, "ignore_eos": True}
    requests = [user(f"Question {number}") for number in range(12)]
    broken = gemma.with_fault("bos-doubled")
    answers = [
        broken.generate(one, **settings, seed=seed).token_ids for seed, one in enumerate(requests)
    ]
    together = mmlab.explain(gemma, list(zip(requests, answers, strict=True)), **settings)
    assert together.cause == "bos-doubled"
    assert mmlab.explain(gemma, requests, answers, **settings).candidates == together.candidates
    alone = [
        mmlab.explain(gemma, *pair, **settings).cause
        for pair in zip(requests, answers, strict=True)
    ]
    assert "none" in alone


def test_causes_that_cannot_be_told_apart_are_both_named(gemma):
    """This picture's blue is its red turned by 180 degrees, so both faults give the same pixels."""
    red = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (56, 56), np.uint8))
    picture = PIL.Image.merge("RGB", (red, PIL.Image.new("L", red.size), red.rotate(180)))
    request = user(picture, "What is it?")
    result = explain(gemma, gemma.with_fault("image-bgr").generate(request, **GREEDY), request)
    assert set(result.causes) == {"image-bgr", "image-rotated"}
    assert "would tell them apart" in result.summary
    figure = mmlab.plot(result)
    assert flaws(figure) == []
    assert "image-rotated: explains it" in words_in(figure)
    assert mmlab.table(result).cause.tolist()[:2] == list(result.causes)
    (opened,) = mmlab.open_report(json.loads(mmlab.report(result).to_bytes(".json"))).results
    assert (opened.causes, opened.candidates, opened.deciding) == (
        result.causes,
        result.candidates,
        result.deciding,
    )


def test_triage_uses_a_local_reference(gemma):
    triage = mmlab.triage(gemma.with_fault("image-bgr"), REQUEST, reference=gemma, max_tokens=24)
    assert (triage.cause, triage.cure) == ("image-bgr", FAULTS["image-bgr"]["fix"])


def test_the_fix_for_a_causal_mask_names_the_release():
    assert first_with("gemma3_is_bidirectional") in FAULTS["image-causal"]["fix"]


@pytest.mark.parametrize(
    "fault",
    [
        "none",
        "no-stop-token",
        "no-template",
        pytest.param("penalty", marks=pytest.mark.slow),  # test_vllm_server.py has a real server's
    ],
)
def test_text_that_transformers_wrote_in_bfloat16(smol, fault):
    rows = [row for row in ROWS if not row["image"] and not row["settings"]["temperature"]]
    sound = {row["question"]: row["answer"] for row in rows if row["fault"] == "none"}
    changed = (row for row in rows if fault == "none" or row["answer"] != sound[row["question"]])
    row = next(row for row in changed if row["fault"] == fault)
    assert (
        mmlab.explain(smol, user(row["question"]), row["answer"].strip(), temperature=0).cause
        == fault
    )


def test_a_wrong_word_or_a_wrong_end_gets_no_tick(smol):
    request = user("What is the capital of France?")
    for text, settings in (
        ("The capital of France is Lyon.", {}),
        ("The capital of", {"max_tokens": 50}),
    ):
        assert mmlab.explain(smol, request, text, temperature=0, **settings).cause == "unexplained"
