"""What all figures share. test_every_figure.py draws every kind for every family."""

import io
import xml.etree.ElementTree as ElementTree
from dataclasses import replace

import matplotlib.figure
import PIL.Image
import pytest
from IPython.core.formatters import DisplayFormatter

import mmlab
from mmlab.show.canvas import to_png, to_svg
from tests.support.figures import flaws, title_of, words_in

MARKER = "<start_of_image>"


def test_a_figure_stands_alone_as_png_and_svg():
    command = (
        "vllm serve guard4 --max-num-batched-tokens 2100 --api-key sk-0123456789abcdefgh "
        f"--served-model-name {'W' * 300} --tokenizer https://me:hunter2@example.com/t"
    )
    request = [{"role": "user", "content": ["Hi", (4000, 4000)]}]
    figure = mmlab.plot(mmlab.diagnose(request, serve=command, vllm="0.9.2", gpu="A100").fit)
    footer = " ".join(figure.texts[1].get_text().split())
    for wanted in ("Llama-Guard-4-12B", "vLLM 0.9.2", "GPU A100", "--max-num-batched-tokens 2100"):
        assert wanted in footer
    assert "hunter2" not in footer
    assert "sk-0123" not in footer
    assert flaws(figure) == []
    assert PIL.Image.open(io.BytesIO(to_png(figure, dpi=200))).width == 1800
    svg = to_svg(figure)
    assert ElementTree.fromstring(svg).tag.endswith("svg")
    assert b"GPU A100" in svg


def test_the_boundary_shows_typed_newlines_and_a_shared_token():
    trace = mmlab.tokens(f"\n{MARKER}{MARKER}\n\n\nHi", "gemma3", images=[(9, 9)] * 2)
    before, between, after = mmlab.plot(trace).axes
    assert "\\n\n107" in [text.get_text() for text in before.texts]
    assert "\\n\\n\\n\n109" in [text.get_text() for text in after.texts]
    first, second = (line.get_xdata() for line in between.lines if len(line.get_xdata()) == 2)
    assert first[0] < second[0] < first[1] < second[1], "both ranges hold token 110"
    assert "image 1 ⟧ ⟦ image 2 [\\n\\n\\n\\n 110 (also ends image 1)]" in mmlab.text(trace)


def test_the_check_sees_clipped_and_overprinted_words():
    figure = matplotlib.figure.Figure()
    for x, text in ((0.5, "one"), (0.51, "two"), (0.99, "three")):
        figure.text(x, 0.5, text)
    assert flaws(figure) == ["clipped: 'three'", "overprinted: 'one' and 'two'"]


def test_the_overshoot_can_be_read_from_the_plot():
    words = words_in(mmlab.plot(mmlab.budget((4000, 4000), "guard4", vllm="0.9.2"), "tiles"))
    assert "+19" in words
    assert "19 too many" in words


def test_a_plot_goes_into_given_axes():
    left, right = matplotlib.figure.Figure().subplots(1, 2)
    mmlab.plot(mmlab.budget_map("guard4", vllm="0.9.2", points=50), ax=right)
    assert "hang" in right.get_title("left")
    assert not left.has_data()


def test_a_wrong_kind_lists_the_right_ones():
    with pytest.raises(mmlab.MmlabError, match="tiles, map"):
        mmlab.plot(mmlab.budget((9, 9), "guard4"), "pie")


def test_a_title_names_nothing_private():
    serve = "vllm serve gemma3 --served-model-name acme-prod --dtype float16"
    request = {"model": "acme-prod", "messages": [{"role": "user", "content": [(64, 64)]}]}
    trace = mmlab.tokens(request, serve=serve)
    worst = replace(trace.findings[0], message="acme-prod at http://gpu.acme.example, /srv/acme")
    title = title_of(mmlab.plot(replace(trace, findings=(worst,))))
    assert title.startswith("✕")
    assert "acme" not in title


def test_a_notebook_shows_a_figure_without_pyplot():
    figure = mmlab.plot(mmlab.newline_grid("gemma3", max_newlines=0))
    assert DisplayFormatter().format(figure)[0]["image/png"]
