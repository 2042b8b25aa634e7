"""Every plot kind for every family: nothing clipped or overprinted, nothing against the verdict."""

import matplotlib.figure
import PIL.Image
import pytest

import mmlab
from mmlab.models.registry import all_families
from mmlab.show.catalogue import plot_kinds
from tests.support.figures import flaws, title_of, words_in

PAN = {"mm_processor_kwargs": {"do_pan_and_scan": True}}
MODELS = [family.examples()[0] for family in all_families()]
FITS = {
    "hangs": ((4000, 4000), "guard4", {"vllm": "0.9.2", "gpu": "A100"}),
    "longer than the budget, and runs": ((4000, 4000), "guard4", {"gpu": "A100"}),
    "overflows": ((4000, 3000), "qwen2.5-vl", {"max_model_len": 8192}),
    "many steps": ((4000, 3000), "qwen2.5-vl", {"vllm": "0.9.2"}),
    "rejected size": ((5000, 10), "qwen2.5-vl", {}),
    "does not start": ((3000, 1000), "gemma3", {"max_num_batched_tokens": 128, **PAN}),
    "V0": ((640, 480), "gemma3", {"vllm": "0.8.0"}),
    "too many images": ([(500, 300)] * 2, "smolvlm", {"limit_mm_per_prompt": {"image": 1}}),
}


def chat(model, *content, **options):
    request = [{"role": "user", "content": list(content)}]
    return mmlab.tokens(request, model, tokenizer="outline", **options)


def figures_of(result):
    for kind in plot_kinds(result):
        try:
            yield kind, mmlab.plot(result, kind)
        except mmlab.MmlabError as refusal:
            assert kind in ("scheduler", "image", "concurrency"), refusal


@pytest.mark.parametrize("model", MODELS)
def test_a_traces_figures_are_whole(model):
    trace = chat(model, "A" * 90 + " नमस्ते", (1500, 500), (300, 1100), "What is $x$ 你好?")
    for kind, figure in figures_of(trace):
        assert flaws(figure) == [], kind


@pytest.mark.parametrize("model", [*MODELS, mmlab.sample("llava-next-stand-in")])
def test_a_fits_figures_are_whole_for_every_family(model):
    for kind, figure in figures_of(mmlab.budget((3000, 2000), model)):
        assert flaws(figure) == [], kind


@pytest.mark.parametrize("case", FITS)
def test_a_fits_figures_are_whole_and_open_with_its_verdict(case):
    size, model, settings = FITS[case]
    fit = mmlab.budget(size, model, **settings)
    for kind, figure in figures_of(fit):
        assert flaws(figure) == [], kind
        assert figure.axes[0].get_xlabel(), kind
        assert "calculated" in words_in(figure), kind
        title = title_of(figure)
        assert title.startswith("✕") == bool(fit.errors), kind
        assert all(error.message in title for error in fit.errors[:1]), kind
        if kind == "scheduler":
            assert ("both requests finish" in title) == (fit.outcome == "ok")


@pytest.mark.parametrize("kind", ["tiles", "size"])
@pytest.mark.parametrize("case", list(FITS)[:4])
def test_the_star_is_over_the_line_only_if_the_request_fails(case, kind):
    size, model, settings = FITS[case]
    fit = mmlab.budget(size, model, **settings)
    ax = matplotlib.figure.Figure().subplots()
    mmlab.plot(fit, kind, ax=ax)
    (star,) = [line for line in ax.lines if line.get_label() == "your image"]
    (limit,) = [line for line in ax.lines if line.get_color() == "#D55E00"]
    assert (star.get_ydata()[0] > limit.get_ydata()[0]) == (fit.outcome != "ok")


@pytest.mark.parametrize("kind", ["boundary", "patches", "attention"])
def test_a_figure_of_a_failing_request_says_that_it_fails(kind):
    trace = chat("gemma3", (640, 480), "What is it?", content_format="string")
    assert title_of(mmlab.plot(trace, kind)).startswith("✕ vLLM loses image 1")
    ax = matplotlib.figure.Figure(figsize=(9, 6)).subplots()
    assert "✕ vLLM loses image 1" in words_in(mmlab.plot(trace, kind, ax=ax))


def test_other_results_figures_are_whole(tmp_path):
    for number, size in enumerate([(1024, 1024), (640, 480), (640, 470), (2000, 500)]):
        PIL.Image.new("1", size).save(tmp_path / f"{number}.png")
    scan = mmlab.scan(tmp_path, "guard4", vllm="0.9.2", gpu="A100", progress=False)
    results = [
        scan,
        mmlab.compare(),
        mmlab.newline_grid("gemma3", max_newlines=2),
        mmlab.memory("gemma3", gpu="L4", dtype="float16"),
        mmlab.budget("1280x720x32", "qwen2.5-vl", vllm="0.9.2"),
    ]
    for result in results:
        for kind, figure in figures_of(result):
            assert flaws(figure) == [], kind


def test_the_matrix_says_drift_where_real_ids_are_not_the_processors():
    matrix = mmlab.matrix()
    newest = {c.case: c.measured for c in matrix.cells if c.release == "0.36.0"}
    drifting = [case for case, state in newest.items() if state == "drift"]
    assert drifting == ["Gemma 3: 3 newlines before"]
    oldest = {c.case: c.measured for c in matrix.cells if c.release == "0.8.0"}
    assert oldest["Gemma 3: lone image, string"] == "drift"  # it merges no newlines at all
    assert (mmlab.table(matrix).measured == "drift").any()
    assert "0.36.0: drift" in mmlab.text(matrix)
    assert flaws(mmlab.plot(matrix)) == []
