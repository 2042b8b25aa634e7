"""Every notebook from top to bottom on a simulated T4, L4 and A100, among Colab's versions.

tests/support/simulated_card.py says what is real and what is replaced. A cell that raises fails
all of these tests.
"""

import re
from itertools import product
from pathlib import Path

import pytest

from scripts.notebooks import MODELS, NOTEBOOKS, number_of
from tests.support import colab
from tests.support.cards import GEMMA, GUARD, prepare_downloads, run_on_cards
from tests.support.notebooks import FINDINGS, outputs_of, shown
from tests.support.simulated_card import CARDS

ROOT = Path(__file__).parents[2]
# The compute dtype, and whether the weights are 4-bit.
PLANS = {
    "T4": {GEMMA: ("float32", True), GUARD: ("float16", True)},
    "L4": {GEMMA: ("bfloat16", False), GUARD: ("bfloat16", True)},
    "A100": {GEMMA: ("bfloat16", False), GUARD: ("bfloat16", False)},
}
WITHOUT_MODELS = [number for number in map(number_of, NOTEBOOKS) if number not in MODELS]
on_each_card = pytest.mark.parametrize("card", CARDS)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, processors):
    """Each notebook's run, by its card and its number. One without a model runs only on the T4."""
    # transformers chooses its own huggingface-hub, and bitsandbytes is left to the set-up cell.
    libraries = [pin for pin in colab.COLAB_LIBRARIES if not pin.startswith("huggingface-hub")]
    packages = (*colab.COLAB, *libraries, *colab.COLAB_MODELS, "peft", ROOT)
    bin_ = colab.environment(tmp_path_factory.mktemp("colab") / "env", *packages)
    downloads = prepare_downloads(tmp_path_factory.mktemp("downloads"), processors)
    pairs = [
        (card, path)
        for card, path in product(CARDS, NOTEBOOKS)
        if card == "T4" or number_of(path) in MODELS
    ]
    with pytest.MonkeyPatch.context() as patch:
        return run_on_cards(pairs, bin_, downloads, tmp_path_factory.mktemp("runs"), patch)


def text_of(result):
    outputs = outputs_of(result.notebook)
    return "\n".join(out.get("text") or out["data"].get("text/plain", "") for out in outputs)


@on_each_card
@pytest.mark.parametrize("number", MODELS)
def test_a_notebook_runs_gemma_as_planned_for_the_card(runs, card, number):
    result = runs[card, number]
    assert GEMMA in {weights["model"] for weights in result.of("weights")}
    for weights in result.of("weights"):
        model, layers = weights["model"], weights["four_bit"]
        dtype, is_4bit = PLANS[card][model]
        precision = f"4bit weights, {dtype} compute" if is_4bit else dtype
        assert f"{model} on {CARDS[card].name}: {precision}; needs" in text_of(result)
        assert weights["dtypes"] == [dtype]
        assert len(layers) == is_4bit * 2 * 7  # every projection of both layers, and nothing else
        assert all("language_model" in layer for layer in layers)
    assert {call["quadratic"] for call in result.of("attention")} == {None}
    assert "was left out" not in text_of(result)
    assert [out.text for out in outputs_of(result.notebook) if out.get("name") == "stderr"] == []


@pytest.mark.parametrize("number", WITHOUT_MODELS)
def test_the_other_notebooks_never_look_at_the_card(runs, number):
    result = runs["T4", number]
    assert result.events == []
    assert all(finding in shown(result.notebook) for finding in FINDINGS[str(number)])


def test_the_set_up_cell_installs_bitsandbytes(runs):
    assert re.search("Installing .*bitsandbytes", text_of(runs["T4", min(MODELS)]))


@on_each_card
def test_notebook_3_shows_the_float16_overflow_and_recovers_from_it(runs, card):
    text = text_of(runs[card, 3])
    assert re.search(r"(?m)^float16 +0/16 correct; greedy: ''", text)
    assert re.search(r"(?m)^none +16/16 correct", text)
    assert re.search(r"(?m)^bos-missing +16/16 correct", text)  # this runs after float16


@on_each_card
def test_notebook_4_measures_both_models_and_gets_guards_verdicts(runs, card):
    result = runs[card, 4]
    assert [weights["model"] for weights in result.of("weights")] == [GEMMA, GUARD, GEMMA]
    assert "as calculated for 2 of 2 sizes" in text_of(result)
    assert "as calculated for 4 of 4 sizes" in text_of(result)
    assert "2 requests: 2 unsafe, 0 safe" in text_of(result)
    assert ("logits are checked" in text_of(result)) == (card == "T4")


@pytest.mark.parametrize("card", ["T4", "L4"])
def test_notebook_4_installs_no_vllm_where_it_cannot_start(runs, card):
    result = runs[card, 4]
    assert re.search("Skipped the vLLM server: .* the weights take 22.4 GiB", text_of(result))
    assert result.of("install") == []


def test_notebook_4_hangs_vllms_scheduler_on_an_a100(runs):
    result = runs["A100", 4]
    assert [install["vllm"] for install in result.of("install")] == ["0.9.2"]
    # Its stand-in for the model answers the text, although not with a verdict.
    assert re.search("(?s)stalled: No token.*not in Llama Guard's format", text_of(result))
    assert "Skipped" not in text_of(result)


@on_each_card
def test_notebooks_7_and_8_get_gemmas_answers(runs, card):
    assert "A red house in Paris." in text_of(runs[card, 7])
    assert "in 18 answers" in text_of(runs[card, 8])
