"""Text and HTML views, and the one verdict that heads every view of a case."""

import subprocess
import sys
from dataclasses import replace

import matplotlib.figure
import PIL.Image
import pytest

import mmlab
from mmlab.analysis.verify import Verification
from mmlab.core.behaviour import Behaviour
from mmlab.core.finding import finding, not_checked
from mmlab.core.result import CaseResult
from mmlab.show.blocks import Table
from mmlab.show.canvas import to_png
from mmlab.show.catalogue import plot_kinds
from mmlab.show.to_text import to_text
from tests.support.figures import words_in

MARKER = "<start_of_image>"
HOSTILE = '<script>alert(1)</script><img src=x onerror="y"> $\\frac{ \x1b[2J'
NOT_CHECKED = not_checked("--quux.")
WARNING = finding("token-drift", "Some ids differ.", "warning")
REJECTED = finding("too-many-images", "One image too many.", outcome="rejected")
ELSEWHERE = finding("encoder-hang", "It would hang on a T4.", "note", hypothetical=True)


def test_text_views_load_nothing_heavy():
    code = """
import sys, mmlab
diagnosis = mmlab.diagnose(mmlab.sample("guard4-square-image.json"))
for result in (diagnosis, diagnosis.fit, diagnosis.trace, mmlab.memory("gemma3", gpu="L4")):
    mmlab.text(result)
print(*{"torch", "transformers", "matplotlib", "pandas"} & {*sys.modules})
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_the_trace_shows_every_stage_with_runs_folded():
    page = mmlab.html(mmlab.tokens(mmlab.sample("gemma3-newline-merge.json")))
    for wanted in ("flattening", "chat template", "&lt;image_soft_token&gt; ×256", "109 · merged"):
        assert wanted in page
    assert "107 · wanted 108" in page


@pytest.mark.parametrize("length", [45, 200])
def test_a_long_cell_leaves_the_columns_after_it_in_place(length):
    text = to_text([Table(("name", "@1", "#1"), [["x" * length, "@2", "#2"], ["", "@3", "#3"]])])
    assert "x" * length in text
    for sign in "@#":
        starts = [line.index(sign) for line in text.splitlines() if sign in line]
        assert starts == starts[:1] * 3


def test_users_text_stays_text():
    trace = mmlab.tokens(f"{HOSTILE}{MARKER}\n{HOSTILE}", "gemma3", images=(9, 9))
    assert "<script" not in mmlab.html(trace)
    assert "<img" not in mmlab.html(trace)
    assert "\x1b" not in mmlab.text(trace)
    assert to_png(mmlab.plot(trace)).startswith(b"\x89PNG")


def test_a_huge_prompt_gives_a_small_view_that_keeps_the_fault():
    prompt = ("word\n" * 1200 + MARKER) * 49 + "last" + MARKER + "\nend"
    trace = mmlab.tokens(prompt, "gemma3", images=[(64, 64)] * 50)
    assert trace.total > 128_000
    page = mmlab.html(trace)
    assert len(page) < 200_000
    assert "109 · merged" in page
    assert trace.miss.image == 49


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    """One result of each kind about a case with nothing wrong."""
    folder = tmp_path_factory.mktemp("photos")
    PIL.Image.new("1", (64, 64)).save(folder / "photo.png")
    request = [{"role": "user", "content": [(64, 64), "Hi"]}]
    server = {"gpu": "A100 80GB", "vllm": "0.35.0"}
    trace = mmlab.tokens(request, "gemma3", **server)
    ran = Behaviour("ok")
    (probe,) = mmlab.open_report(mmlab.sample("starved-probe.json")).results
    return [
        trace,
        mmlab.diagnose(request, serve="vllm serve gemma3", **server),
        mmlab.budget((64, 64), "gemma3", **server),
        mmlab.budget_map("gemma3", points=8, **server),
        mmlab.scan(folder, "gemma3", progress=False, **server),
        mmlab.memory("gemma3", **server),
        mmlab.worst_case("guard4", **server),
        Verification(trace.basis, trace.request, trace.deployment, ran, ran, True, False),
        replace(probe, state="healthy", findings=(), request=None, request_outcome=None),
    ]


def test_every_kind_of_result_about_a_case_can_earn_a_tick(healthy):
    assert {type(result) for result in healthy} == set(CaseResult.__subclasses__())
    for result in healthy:
        assert "✓" in mmlab.text(result)
        assert mmlab.text(result).count(result.answer) == 1


@pytest.mark.parametrize(
    ("findings", "sign"),
    [((REJECTED, WARNING, NOT_CHECKED), "✕"), ((WARNING, NOT_CHECKED), "▲"), ((NOT_CHECKED,), "•")],
    ids=["rejected", "warning", "not checked"],
)
def test_a_view_leads_with_the_worst_finding_and_shows_no_tick(healthy, findings, sign):
    for result in healthy:
        result = replace(result, findings=findings)
        text, page = mmlab.text(result), mmlab.html(result)
        headline = next(line for line in text.splitlines() if line[0] in "✓▲✕•")
        assert headline.startswith(sign)
        assert findings[0].message in headline
        assert ("--quux" in headline) == (sign != "✕")
        assert [text.count(one.message) for one in findings] == [1] * len(findings)
        assert findings[0].fix in text
        assert "✓" not in text + page
        assert "0,158,115" not in page, "nothing is green"


def test_every_figure_of_a_case_leads_with_its_verdict(healthy):
    for result in healthy[:1] + healthy[2:]:  # a diagnosis draws its fit's or trace's figure
        result = replace(result, findings=(NOT_CHECKED,))
        for kind in plot_kinds(result):
            ax = matplotlib.figure.Figure().subplots()
            words = words_in(mmlab.plot(result, kind, ax=ax))
            assert ax.get_title("left").startswith("• Not checked: --quux."), kind
            assert "✓" not in words, kind


def test_a_note_on_another_gpu_is_folded_and_keeps_the_tick(healthy):
    other = replace(ELSEWHERE, message="It would hang on 0.9.2.")
    lines = mmlab.text(replace(healthy[2], findings=(ELSEWHERE, other))).splitlines()
    assert lines[0].startswith("✓ Runs. It fits")
    assert lines[1] == "With another GPU, release or image: encoder-hang"
    assert sum(line.startswith("  • encoder-hang") for line in lines) == 2


def test_a_fit_gives_its_own_fix_in_place_of_general_advice():
    fit = mmlab.budget((4000, 4000), "guard4", vllm="0.9.2", gpu="A100 80GB")
    assert "--max-num-batched-tokens 2467" in mmlab.text(fit)
    assert fit.findings[0].fix not in mmlab.text(fit)
