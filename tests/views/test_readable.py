"""Figures show what the verdict says, in the reader's script, at a size that fits one screen."""

import logging
import os
import re

import PIL.Image
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

import mmlab
from mmlab.analysis.budget import with_charts
from mmlab.show import canvas, fonts
from tests.support.figures import flaws, title_of, words_in

DRIFT = "Look\n\n\n<start_of_image>What is it?"


def write_font(path, characters):
    """A font that draws a triangle for each of these characters."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((500, 700))
    pen.lineTo((1000, 0))
    pen.closePath()
    glyphs = {".notdef": TTGlyphPen(None).glyph(), "triangle": pen.glyph()}
    font = FontBuilder(1000)
    font.setupGlyphOrder(list(glyphs))
    font.setupCharacterMap(dict.fromkeys(map(ord, characters), "triangle"))
    font.setupGlyf(glyphs)
    font.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": "Triangles", "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(path)
    return str(path)


@pytest.fixture
def one_font_installed(tmp_path, monkeypatch):
    (tmp_path / "damaged.ttf").write_bytes(b"not a font")
    paths = [str(tmp_path / "damaged.ttf"), write_font(tmp_path / "triangles.ttf", "这是")]
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: paths)
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [*font_manager.fontManager.ttflist])
    monkeypatch.setattr(fonts, "_fallbacks", {})
    fonts._font_files.cache_clear()
    fonts._fallback_for.cache_clear()
    yield
    fonts._font_files.cache_clear()
    fonts._fallback_for.cache_clear()


def test_a_character_is_an_escape_only_if_no_installed_font_has_it(one_font_installed, caplog):
    trace = mmlab.tokens("这是图<start_of_image>", "gemma3", images=(9, 9), tokenizer="outline")
    with caplog.at_level(logging.WARNING):
        figure = mmlab.plot(trace)
        assert flaws(figure) == []  # which fails on a missing glyph
    assert "这是\\u56fe" in words_in(figure)
    assert not caplog.records
    assert "这是图" in mmlab.text(trace)
    assert "这是图" in mmlab.html(trace)


def test_a_flag_in_chinese_is_printed_as_typed():
    serve = """vllm serve gemma3 --override-generation-config '{"stop": "这是"}'"""
    assert "这是" in mmlab.diagnose(serve=serve).deployment.command()


def test_ids_that_differ_silently_are_marked_on_both_sides_and_not_by_colour_alone():
    trace = mmlab.tokens(DRIFT, "gemma3", images=(9, 9), tokenizer="outline")
    assert trace.verdict == "differs"
    texts = [text.get_text() for text in mmlab.plot(trace).axes[0].texts]
    marked = [texts[index + 1].split()[-1] for index, text in enumerate(texts) if text == "≠"]
    assert marked == ["111", "109", "108"]  # the processor's, and then vLLM's
    expansion = mmlab.text(trace).partition("Image expansion")[2].partition("search")[0]
    assert re.findall(r"(\d+) \(≠ differs\)", expansion) == ["109", "108"]


@pytest.mark.parametrize(
    ("media", "model", "settings", "charge"),
    [
        ("1920x1080x20", "qwen3-vl", {}, 11960),  # of 12040, since time stamps are not charged
        ((640, 480), "gemma3", {"vllm": "0.8.1"}, 258),  # of 260
        ((640, 480), "gemma3", {}, 256),
    ],
)
def test_every_figure_charges_what_the_verdict_does(media, model, settings, charge):
    fit = mmlab.budget(media, model, **settings)
    assert f"It fits: {charge} tokens charged" in fit.summary
    assert fit.charge <= fit.budget
    assert f"is charged {charge} tokens" in title_of(mmlab.plot(fit))
    assert f"charged {charge}, budget {fit.budget}" in words_in(mmlab.plot(fit, "releases"))


def test_an_image_that_no_step_can_hold_is_drawn_against_the_batch():
    fit = mmlab.budget((640, 480), "gemma3", max_num_batched_tokens=257)
    assert fit.outcome == "hang"
    lines = {line.get_label(): line.get_ydata()[0] for line in mmlab.plot(fit).axes[0].lines}
    assert lines == {"your image": 260, "batch 257": 257}


def test_an_overwritten_photo_is_drawn_anew(tmp_path):
    path, reds = tmp_path / "photo.bmp", []
    for number, red in enumerate((0, 255)):
        PIL.Image.new("RGB", (64, 48), (red, 0, 0)).save(path)
        os.utime(path, (number, number))
        (picture,) = mmlab.plot(mmlab.budget(path, "gemma3"), "image").axes[0].images
        reds.append(picture.get_array()[0, 0, 0])
    assert reds == [0, 255]


def test_the_next_working_release_is_that_of_the_figure():
    kwargs = {"max_pixels": 460800}
    fit = mmlab.budget("1280x720x32", "qwen2-vl", vllm="0.11.0", mm_processor_kwargs=kwargs)
    outcomes = {row.release: row.outcome for row in with_charts(fit).by_release}
    assert [outcomes[name] for name in ("0.15.0", "0.16.0", "0.17.0")] == ["hang", "ok", "rejected"]
    assert "Next release that works: 0.16.0, although it fails again on 0.17.0" in mmlab.text(fit)


def test_the_default_figures_fit_an_explorer():
    results = [
        mmlab.tokens(DRIFT, "gemma3", images=(9, 9), tokenizer="outline"),
        mmlab.budget((4000, 4000), "guard4", vllm="0.9.2"),
        mmlab.budget("1280x720x32", "qwen2.5-vl"),
        mmlab.memory("qwen2.5-vl", gpu="A100", max_model_len=32768),
        mmlab.open_sweep(mmlab.sample("page-sweep.json")),
    ]
    with canvas.without_frame():
        assert max(mmlab.plot(result).bbox.height for result in results) <= 400


def test_a_sweep_with_wrong_answers_does_not_look_faultless():
    runs = mmlab.open_sweep(mmlab.sample("page-sweep.json"))
    assert max(run.cer for run in runs.runs if run.reading.label == "ok") > 0.8
    assert title_of(mmlab.plot(runs, "errors")).endswith("but it can still be wrong.")
    assert "• 82.8% off" in words_in(mmlab.plot(runs, "grid"))
