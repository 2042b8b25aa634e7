"""A sweep's views, its recommendation and its explorer's controls, on recorded answers."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import matplotlib.figure
import pytest

import mmlab
from mmlab.core.messages import Text
from mmlab.core.request import user_turn
from mmlab.core.result import Basis
from mmlab.generate.engines.base import Generation
from mmlab.generate.engines.settings import Settings
from mmlab.generate.outputs import label_generation
from mmlab.generate.runs import Run
from mmlab.generate.sweep import Sweep
from mmlab.generate.sweep_plan import BASELINE
from mmlab.read.images import read_image
from mmlab.show.canvas import to_png
from mmlab.show.tradeoff import best_tradeoffs
from mmlab.widgets.setting_lines import read_lines, write_line
from tests.support.explorers import screen, tab
from tests.support.figures import flaws, words_in
from tests.support.scripted import Scripted

FORMATS = Path(__file__).parents[1] / "formats"
HEALTHY, LOOP = "Answer {} is that it rains.", "and then it rained, " * 8 + "{}"
SALAD = (
    "fog Rug tiMe owl haStack Pin jar cup Elm tin map ore Keg lid bay sod Yam hut pew dew ink {}"
)


def sweep_of(texts, seeds=8):
    """Return a sweep in which each setting answers with its text, with the seed filled in."""
    basis, settings = Basis("recorded", "made-up answers"), dict.fromkeys(texts, Settings())
    runs = []
    for name, text in texts.items():
        for seed in range(seeds):
            answer = Generation(basis, Settings(seed=seed), text.format(seed), "length")
            runs.append(Run(name, answer, label_generation(answer)))
    return Sweep(basis, user_turn("Well?"), settings, tuple(range(seeds)), tuple(runs))


@pytest.mark.parametrize(
    ("texts", "setting", "words"),
    [
        ({BASELINE: LOOP, "salad": SALAD, "fix": HEALTHY}, "fix", "0 of 8 (0%–32%)"),
        ({BASELINE: HEALTHY, "greedy": LOOP}, BASELINE, "With “greedy”, 8 of 8"),
        ({BASELINE: HEALTHY, "salad": SALAD}, None, "Nothing loops in 16 answers"),
        ({BASELINE: LOOP, "salad": SALAD, "mute": ""}, None, "broken with 3 settings"),
    ],
)
def test_the_recommendation(texts, setting, words):
    advice = sweep_of(texts).recommend()
    assert advice.setting == setting
    assert words in " ".join(mmlab.text(advice).split())


@pytest.mark.parametrize("kind", ["grid", "rates", "heatmap", "price"])
def test_a_long_name_is_not_cut_in_each_figure(kind):
    names = ["T=0.5 rp=1.1 top_p=0.9", "costs $5 or $6, " + "temperature=0.5, " * 5 + "the end"]
    figure = mmlab.plot(sweep_of(dict.fromkeys(names, LOOP), seeds=2), kind)
    assert all(name in words_in(figure) for name in names)
    assert flaws(figure) == []


@pytest.mark.parametrize("kind", ["grid", "rates", "heatmap", "price"])
def test_a_sweep_stopped_before_its_first_token_is_drawn(kind):
    stopped = replace(sweep_of({"a": HEALTHY}), runs=(), stopped="It was interrupted.")
    assert to_png(mmlab.plot(stopped, kind))
    assert "0 of 8 runs finished" in mmlab.text(stopped)


def test_a_title_names_no_server_and_keeps_settings_and_tokens():
    reason = "http://gpu.acme.example:8000 broke off at '</s>' with max_tokens=5."
    words = words_in(mmlab.plot(replace(sweep_of({"a": HEALTHY}, seeds=1), stopped=reason)))
    assert "acme" not in words
    assert "broke off at '</s>' with max_tokens=5." in words


def test_every_long_answer_can_be_read_whole():
    long = " ".join(f"word{n}" for n in range(400)) + " {}"
    runs = sweep_of({"long": long})
    assert long.format(0) in mmlab.html(runs)
    assert "4 more answers" in mmlab.html(runs)
    explorer = mmlab.explore(runs, engine=mmlab.replay())
    tab(explorer, "answers")
    explorer.controls["answer"].value = 7
    assert long.format(7) in screen(explorer)


def test_a_stored_sweep_and_recording_of_format_2_open():
    runs = mmlab.open_sweep(FORMATS / "sweep-2.json")
    assert (runs.rate("temperature=0", "loop"), runs.price(BASELINE).score) == ((2, 2), 3)
    engine = mmlab.replay(FORMATS / "recording-2.json")
    again = mmlab.sweep(engine, prompts=runs.prompts, temperature=[0], seeds=1)
    assert [run.generation for run in again.runs] == [run.generation for run in runs.runs]


def test_a_stored_sweep_and_recording_of_format_3_open():
    runs = mmlab.open_sweep(FORMATS / "sweep-3.json")
    table = mmlab.table(runs)
    assert (list(table.image_tokens), list(table.cer.round(2))) == ([64, 192], [0.82, 0.51])
    assert runs.runs[0].generation.settings.mm_processor_kwargs == {"size": {"longest_edge": 512}}
    assert to_png(mmlab.plot(runs, "page"))
    engine = mmlab.replay(FORMATS / "recording-3.json")
    again = engine.generate(runs.request, **runs.runs[1].generation.settings.shown())
    assert (again.text, again.image_tokens) == (table.text[1], 192)
    same_size = runs.request.map_images(lambda _: read_image(mmlab.sample("sign.png")))
    with pytest.raises(mmlab.MmlabError, match="record"):
        engine.generate(same_size, **again.settings.shown())


@pytest.fixture(scope="module")
def pages():
    return mmlab.open_sweep(mmlab.sample("page-sweep.json"))


def test_the_tradeoff_rings_the_best_settings_and_draws_the_budget(pages):
    figure = mmlab.plot(pages, "tradeoff")
    means = mmlab.table(pages).groupby("image_tokens")[["cer", "seconds"]].mean()
    (best, *points, budget), (fastest, *_) = (ax.lines for ax in figure.axes)
    assert [line.get_xdata()[0] for line in points] == list(means.index)
    assert [line.get_ydata()[0] for line in points] == pytest.approx(list(100 * means.cer))
    assert list(best.get_xdata()) == [64, 192]
    assert list(fastest.get_xdata()) == pytest.approx(list(means.seconds[[64, 192]]))
    assert budget.get_xdata()[0] == mmlab.budget((1536, 512), pages.basis.model).budget
    assert flaws(figure) == []
    assert best_tradeoffs([(3, 1), (1, 5), (2, 5), (3, 1), (4, 1), (1, 6)]) == [1, 0, 3]


@pytest.mark.parametrize("kind", ["errors", "page", "grid", "price"])
def test_the_figures_of_a_sweep_of_pages_are_whole(pages, kind):
    assert flaws(mmlab.plot(pages, kind)) == []
    ax = matplotlib.figure.Figure(figsize=(9, 6)).subplots()
    assert "recorded" in words_in(mmlab.plot(pages, kind, ax=ax))


def test_the_explorer_keeps_the_expected_answers_and_each_resolution_is_written_once(
    pages, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    explorer = mmlab.explore(pages.only("sign.png"), engine=Scripted(lambda *_: ""))
    lines = explorer.controls["settings"]
    assert lines.value.count("512") == 1
    lines.value = lines.value.splitlines()[0].replace("512", "768")
    explorer.controls["generate"].click()
    (row,) = explorer.result.rows()
    assert (row["mm_processor_kwargs"], row["cer"]) == ({"size": {"longest_edge": 768}}, 1)


def test_many_prompts_on_two_engines_of_an_unknown_model_are_drawn():
    def answer(text, settings):
        if settings.max_image_side == 8:
            return {"finish_reason": "error", "error": "HTTP 400"}
        return {"text": "x" if text == "77" else text, "image_tokens": None, "seconds": None}

    engines = {name: Scripted(answer, "my-model") for name in ("old", "new")}
    page = {"image": str(mmlab.sample("sign.png"))}
    prompts = {f"${n}$": [{"role": "user", "content": [page, str(n)]}] for n in range(90)}
    expected = {name: name.strip("$") for name in prompts}
    runs = mmlab.sweep(engines, prompts=prompts, expected=expected, max_image_side=[8, 99], seeds=1)
    for kind in ("tradeoff", "errors", "page", "heatmap"):
        assert flaws(figure := mmlab.plot(runs, kind)) == [], kind
        assert kind not in ("errors", "page") or "$77$" in words_in(figure)


def test_settings_come_back_from_their_lines():
    rich = Settings(stop=["a: b", ","], logit_bias={3: -1}, dry_multiplier=0.8, max_tokens=7)
    rich = replace(rich, mm_processor_kwargs={"size": {"longest_edge": 9}}, max_image_side=8)
    named = {"note: odd": rich, "temperature=0.7": Settings(temperature=0.7), "plain": Settings()}
    read = read_lines("\n".join(write_line(name, row, 96) for name, row in named.items()))
    assert {name: Settings.of(values) for name, values in read.items()} == named
    assert list(read_lines("warm: temperature=0.7, top_p=[0.9, 1]")) == [
        "warm, top_p=0.9",
        "warm, top_p=1",
    ]


@pytest.mark.parametrize("text", ["", "warm", "a: top_k=1\na: top_k=2", "top_k=len('ab')"])
def test_lines_that_are_no_settings_are_refused(text):
    with pytest.raises(mmlab.MmlabError, match=r"Write a line|Rename"):
        read_lines(text)


def test_a_row_cannot_be_named_for_a_setting_that_it_does_not_run():
    assert read_lines("temperature=0, repetition_penalty=1: temperature=0")
    with pytest.raises(mmlab.MmlabError, match="another repetition_penalty"):
        read_lines("temperature=0, repetition_penalty=1.3: temperature=0")


def test_the_explorers_first_call_is_the_sweep_that_it_was_given():
    engine = mmlab.replay()
    runs = mmlab.sweep(engine, mmlab.sample("gemma3-translation.json"))
    explorer = mmlab.explore(runs, engine=engine)
    assert not explorer.is_stale
    explorer.controls["generate"].click()
    assert explorer.result is not runs
    assert explorer.result.runs == runs.runs
    assert runs.recommend().summary[:15] in explorer.view.advice.value


def test_each_prompt_keeps_its_edits_and_its_name():
    explorer = mmlab.explore(sweep_of({"a": HEALTHY}), engine=mmlab.replay())
    controls = explorer.controls
    controls["add prompt"].click()
    explorer.editor.rows[0].value.value = "Second"
    controls["name"].value = "mine"
    controls["editing"].index = 0
    assert explorer.editor.rows[0].value.value == "Well?"
    controls["name"].value = "mine"
    assert "Another prompt is named" in explorer.note.value
    texts = {name: request.text for name, request in explorer.prompts().items()}
    assert (texts, explorer.is_stale) == ({"request": "Well?", "mine": "Second"}, True)


def test_opening_and_printing_a_sweep_imports_nothing_heavy():
    code = (
        "import sys, mmlab\n"
        f"runs = mmlab.open_sweep({str(FORMATS / 'sweep-2.json')!r})\n"
        "mmlab.text(runs), mmlab.html(runs.recommend())\n"
        "print({'torch', 'transformers', 'openai', 'matplotlib', 'pandas'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_sentences_of_a_triage_and_a_recommendation_come_from_the_catalogue():
    engine, request = mmlab.replay(), mmlab.sample("gemma3-translation.json")
    triage = mmlab.triage(
        engine.with_fault("global-rope"), request, reference=engine, max_tokens=64
    )
    advice = mmlab.sweep(engine, request).recommend()
    sentences = [
        *(check.evidence for check in triage.checks),
        *(run.reading.detail for run in triage.sweep.runs if run.reading.detail),
        triage.basis.assumptions[-1],
        advice.headline,
        *advice.reasons,
    ]
    assert triage.cause == "attention-config"
    assert [sentence for sentence in sentences if not isinstance(sentence, Text)] == []


def test_a_report_names_the_injected_fault():
    engine = mmlab.replay().with_fault("global-rope")
    (runs,) = mmlab.report(mmlab.sweep(engine, mmlab.sample("gemma3-translation.json"))).results
    assert runs.basis.versions[-1] == "fault: global-rope"


def test_a_page_that_was_shrunk_before_the_processor_keeps_only_that_share():
    page = [{"role": "user", "content": [{"image": str(mmlab.sample("sign.png"))}, "Read."]}]
    runs = mmlab.sweep(
        Scripted(lambda *_: "x", "gemma3"), page, max_image_side=[192], seeds=1, baseline=False
    )
    share = 192 / max(runs.request.images[0].size)
    assert f"at {share:.0%} of its resolution" in words_in(mmlab.plot(runs, "page"))
