"""Triage must name each injected fault without being told, on real weights."""

import pytest

import mmlab
from tests.support import assets

FEW_SHOT = (
    "English: Good morning.\nHindi: सुप्रभात।\nEnglish: Thank you.\nHindi: धन्यवाद।\n"
    "English: Be the change you wish to see in the world.\nHindi:"
)
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
CAUSES = {
    "global-rope": "attention-config",
    "bos-missing": "bos-missing",
    "bos-doubled": "bos-doubled",
    "no-stop-token": "stop-token-missing",
    "no-template": "template-missing",
}


@pytest.fixture(scope="module")
def gemma():
    with mmlab.load(assets.gemma_270m(), device="cpu") as engine:
        yield engine


@pytest.mark.parametrize("fault", CAUSES)
def test_triage_names_each_fault_on_smollm(smol, fault):
    max_tokens = 12 if fault == "no-stop-token" else 4  # the answer ends after 7
    assert (
        mmlab.triage(smol.with_fault(fault), FRANCE, max_tokens=max_tokens).cause == CAUSES[fault]
    )


def test_triage_finds_nothing_in_a_healthy_answer(smol):
    assert mmlab.triage(smol, FRANCE, reference=smol, max_tokens=12).cause == "none"


@pytest.mark.slow  # triage's docstring example has the same model's recorded answers to this
def test_triage_finds_the_sampling_in_a_true_loop(smol):
    triage = mmlab.triage(smol, mmlab.sample("gemma3-translation.json"), max_tokens=56)
    assert triage.cause == "sampling"


def test_float16_makes_gemma_empty_under_any_sampling_and_switches_out_again(gemma):
    before = gemma.generate(FEW_SHOT, temperature=0, max_tokens=6, logprobs=True)
    settings = {"greedy": {"temperature": 0}, "advice": {"temperature": 0.7, "top_p": 0.9}}
    runs = mmlab.sweep(gemma.with_fault("float16"), FEW_SHOT, settings, seeds=1, max_tokens=6)
    assert {(run.reading.label, run.generation.token_ids) for run in runs.runs} == {
        ("empty", (0,) * 6)
    }
    assert "NaN" in runs.runs[0].reading.detail
    assert before.text.strip()
    assert gemma.generate(FEW_SHOT, temperature=0, max_tokens=6, logprobs=True) == before


def test_global_rope_wrecks_gemmas_text(gemma):
    broken = gemma.with_fault("global-rope")
    answer = broken.generate(FEW_SHOT, temperature=0, max_tokens=40)
    assert mmlab.outputs([{"text": answer.text}]).readings[0].label == "loop"
    ids = gemma.prompt_ids(mmlab.read.request.read_request(FEW_SHOT))
    assert sum(broken.score(ids)) < 1.5 * sum(gemma.score(ids))


@pytest.mark.slow
@pytest.mark.parametrize("with_reference", [False, True])
@pytest.mark.parametrize(
    "fault", ["float16", "global-rope", "bos-missing", "bos-doubled", "no-template"]
)
def test_triage_names_each_fault_on_gemma(gemma, fault, with_reference):
    request = FRANCE if fault == "no-template" else FEW_SHOT
    reference = gemma if with_reference else None
    triage = mmlab.triage(gemma.with_fault(fault), request, reference=reference, max_tokens=16)
    assert triage.cause == CAUSES.get(fault, "float16-overflow")


def test_explain_finds_gemmas_global_rope_and_float16_from_the_text_alone(gemma):
    text = gemma.with_fault("global-rope").generate(FEW_SHOT, temperature=0, max_tokens=24).text
    assert mmlab.explain(gemma, FEW_SHOT, text, temperature=0).cause == "global-rope"
    assert mmlab.explain(gemma, FEW_SHOT, "", temperature=0).cause == "float16"


@pytest.mark.slow
def test_triage_tries_more_resolution_before_it_blames_the_sampling():
    content = [mmlab.sample("receipt.png"), "Transcribe this receipt."]
    one_tile = {"size": {"longest_edge": 512}}
    request = {"messages": [{"role": "user", "content": content}], "mm_processor_kwargs": one_tile}
    with mmlab.load(assets.hub_model(assets.SMOL_VLM), device="cpu", progress=False) as engine:
        triage = mmlab.triage(engine, request | {"temperature": 0}, max_tokens=64)
    assert triage.cause == "resolution"
    assert '"longest_edge": 1024' in mmlab.text(triage)
