"""Grids, prompts, prices, stopping and the added settings, on real weights."""

import csv
import json
import shutil

import PIL.Image
import pytest

import mmlab
import mmlab.widgets.sweep
from mmlab.show.canvas import to_png
from tests.support.explorers import screen
from tests.upstream.test_decoding import IMAGE, PHOTO, TEXT, plain_generate

MOVIES = [{"role": "user", "content": "List 20 good movies."}]
FRANCE = [{"role": "user", "content": "What is the capital of France? Be brief."}]
RAIN = [{"role": "user", "content": "Write a poem about rain."}]


@pytest.fixture(scope="module")
def tiny(checkpoints, tmp_path_factory):
    """With defaults of its own, as Gemma and Qwen have."""
    folder = shutil.copytree(checkpoints["gemma3"], tmp_path_factory.mktemp("own") / "model")
    own = {"do_sample": True, "top_k": 1, "repetition_penalty": 1.5, "eos_token_id": 2}
    (folder / "generation_config.json").write_text(json.dumps(own))
    with mmlab.load(folder, device="cpu", progress=False) as engine:
        yield engine


@pytest.fixture(scope="module")
def lab(smol):
    settings = {
        "greedy": {"temperature": 0},
        "penalty": {"temperature": 0, "repetition_penalty": 1.3},
        "dry": {"temperature": 0, "dry_multiplier": 2, "dry_sequence_breakers": [":"]},
        "boiling": {"temperature": 2},
    }
    prompts = {"movies": MOVIES, "france": FRANCE}

    def score(text, prompt):
        return "Paris" in text if prompt == "france" else len(set(text.splitlines())) / 10

    options = {"seeds": 2, "max_tokens": 80, "baseline": False}
    return mmlab.sweep(smol, prompts=prompts, settings=settings, score=score, **options)


def test_lists_make_a_grid_beside_the_models_own_defaults(tiny):
    runs = mmlab.sweep(
        tiny, TEXT, temperature=[0, 0.7], top_p=(0.9, 1.0), stop=["zz"], seeds=3, max_tokens=9
    )
    table = mmlab.table(runs)
    assert len(table) == 5 * 3
    assert set(zip(table.temperature[3:], table.top_p[3:], strict=True)) == {
        (0, 0.9),
        (0, 1),
        (0.7, 0.9),
        (0.7, 1),
    }
    (own,) = {run.generation.token_ids for run in runs.of("model defaults")}
    assert own == plain_generate(tiny, TEXT, 9)  # which applies the folder's penalty
    assert own != runs.of("temperature=0, top_p=1")[0].generation.token_ids
    assert runs.rate("model defaults", "loop").total == 1
    labels = mmlab.plot(runs, "heatmap").axes[0].get_yticklabels()
    assert [label.get_text() for label in labels] == [
        "temperature=0.0",
        "temperature=0.7",
        "model defaults",
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"request": TEXT, "prompts": {"a": TEXT}}, "one request"),
        ({"request": TEXT, "temperature": []}, "from 1 to"),
        ({"request": TEXT, "top_k": range(10**4)}, "from 1 to"),
        ({"request": TEXT, "settings": {"a": {"top_k": 1}}, "top_k": [2, 3]}, "Give it once"),
        ({"request": TEXT, "score": 3}, "must be a function"),
        ({"request": TEXT, "min_tokens": 200}, "above max_tokens"),
        ({"request": TEXT, "repetition_detection": {"min_count": 3}}, "use a server"),
        (
            {"request": {"messages": TEXT, "response_format": {"type": "json_object"}}},
            "use a server",
        ),
    ],
)
def test_a_sweep_that_cannot_be_run_as_asked_is_refused(tiny, arguments, words):
    with pytest.raises(mmlab.MmlabError, match=words):
        mmlab.sweep(tiny, **arguments)


def test_rates_pool_over_prompts_and_each_setting_shows_its_price(lab):
    assert lab.rate("greedy", "loop") == (1, 2)
    assert lab.rate("greedy", "loop", prompt="movies") == (1, 1)
    assert (lab.rate("penalty", "loop"), lab.rate("dry", "loop")) == ((0, 2), (0, 2))
    assert lab.rate("boiling", "gibberish") == (4, 4)
    assert lab.price("boiling").mean_logprob < -6 < lab.price("penalty").mean_logprob
    assert lab.price("boiling").score < lab.price("penalty").score
    assert lab.price("greedy").diversity < lab.price("penalty").diversity


def test_the_recommendation_passes_over_gibberish_and_what_vllm_lacks(lab):
    advice = lab.recommend()
    assert (advice.setting, advice.loops) == ("penalty", (0, 2))
    assert "vLLM has no dry_multiplier" in mmlab.text(advice)
    assert "not enough evidence to rule out chance" in advice.summary
    assert "dry (not in vLLM)" in mmlab.text(lab)


def test_a_few_runs_neither_blame_nor_clear_the_sampling(smol):
    options = {"temperature": [0, 0.3], "seeds": 2, "max_tokens": 10}
    assert "rests on 5 answers" in mmlab.sweep(smol, FRANCE, **options).recommend().summary
    mute = mmlab.sweep(smol, FRANCE, logit_bias={2: 100}, baseline=False, **options)
    assert "broken with 2 settings" in mute.recommend().summary


def test_the_likelihood_is_that_of_the_unpenalised_model(smol, lab):
    answer = lab.of("penalty", "movies")[0].generation
    ids = smol.prompt_ids(lab.prompts["movies"])
    scores = smol.score([*ids, *answer.token_ids])[len(ids) - 1 :]
    assert answer.mean_logprob == pytest.approx(sum(scores) / len(scores), abs=1e-3)


def test_a_sweep_goes_to_csv_and_json_and_every_figure(smol, lab, tmp_path):
    with lab.save(tmp_path / "runs.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["text"].removeprefix("'") for row in rows] == [r.generation.text for r in lab.runs]
    assert {"prompt", "setting", "top_p", "dry_multiplier", "seed", "tokens", "score"} < rows[
        0
    ].keys()
    looped, start = lab.runs[0], int(rows[0]["loop_start_token"])
    before, through = (
        len(smol.processor.decode(looped.generation.token_ids[:n])) for n in (start, start + 1)
    )
    assert before <= looped.reading.loop.start < through
    assert mmlab.open_sweep(lab.save(tmp_path / "runs.json")) == mmlab.core.result.as_recorded(lab)
    for kind in ("grid", "rates", "heatmap", "price"):
        assert to_png(mmlab.plot(lab, kind))


def test_a_stopped_sweep_keeps_its_unfinished_rows_and_counts_no_half_setting(tiny):
    settings = {
        "brief": {"max_tokens": 3},
        "ends by chance": {"stop_token_ids": list(range(20, 60))},
    }
    options = {
        "prompts": {"a": TEXT, "b": "Hello"},
        "settings": settings,
        "seeds": 12,
        "baseline": False,
    }
    whole = mmlab.sweep(tiny, **options, max_tokens=20)

    reports = iter(range(4))

    def interrupt(text, fraction):
        if ": 0 of" not in text and next(reports, None) is None:
            raise KeyboardInterrupt

    early = mmlab.sweep(tiny, **options, max_tokens=20, progress=interrupt)
    assert {run.finished for run in early.of("ends by chance")} == {True, False}
    for run, full in zip(early.runs, whole.runs, strict=True):
        tokens = run.generation.token_ids
        assert tokens == full.generation.token_ids[: len(tokens)] != ()
    assert [early.rate(name, "loop").total for name in settings] == [24, 0]
    assert "interrupted" in early.error
    assert "not enough evidence" in early.recommend().summary


def test_the_explorer_shows_rows_as_they_grow_on_a_photo_and_stop_keeps_them(tiny, monkeypatch):
    monkeypatch.setattr(mmlab.widgets.sweep, "_REDRAW_SECONDS", 0)
    explorer = mmlab.explore(mmlab.sweep(tiny, IMAGE, seeds=1, max_tokens=2), engine=tiny)
    controls, shown = explorer.controls, []

    def stop_at_the_third_view(change):
        shown.append(screen(explorer))
        if len(shown) == 3:
            controls["stop"].click()

    explorer.growing.observe(stop_at_the_third_view, "value")
    controls["settings"].value = "brief: max_tokens=1\nendless: ignore_eos=True"
    controls["max_tokens"].value = "5000"
    controls["generate"].click()
    assert "endless 0" in shown[0] and "growing" in shown[0] and shown[0] != shown[1]
    brief, endless = explorer.result.runs
    assert (brief.finished, endless.finished) == (True, False)
    assert explorer.result.request.images[0].size == PHOTO.size
    assert "1 of 2 runs finished. It was interrupted." in screen(explorer)
    assert not explorer.growing.value


def test_a_sweep_outlives_its_image_file_and_a_failing_score(tiny, tmp_path):
    PIL.Image.new("RGB", (60, 40)).save(photo := tmp_path / "photo.png")
    request = [{"role": "user", "content": [photo, "What?"]}]
    runs = mmlab.sweep(
        tiny,
        request,
        seeds=1,
        max_tokens=3,
        score=lambda text: 1 / 0,
        progress=lambda *_: photo.unlink(missing_ok=True),
    )
    assert runs.request.images[0].data
    assert "ZeroDivisionError" in mmlab.text(runs)


def test_stop_min_tokens_and_no_repeat_ngram_size_equal_generates(smol):
    for ours, theirs, prompt in (
        ({"min_tokens": 14}, {"min_new_tokens": 14}, FRANCE),
        ({"no_repeat_ngram_size": 2}, {"no_repeat_ngram_size": 2}, RAIN),
        ({"stop": ["pital o"]}, {"stop_strings": ["pital o"], "tokenizer": smol.processor}, FRANCE),
    ):
        answer = smol.generate(prompt, temperature=0, max_tokens=16, **ours)
        assert answer.token_ids == plain_generate(smol, prompt, 16, **theirs)
    assert (answer.text, answer.finish_reason) == ("The ca", "stop")


def test_triage_takes_a_real_body_and_uses_the_models_defaults_as_vllm_does(tiny):
    body = {"messages": TEXT, "stop": "zz", "tools": [], "n": 1, "seed": -1, "stream": True}
    sent = mmlab.triage(tiny, body, max_tokens=6).sweep.settings["as sent"]
    assert (sent.temperature, sent.top_k, sent.repetition_penalty, sent.stop) == (
        1,
        1,
        1.5,
        ("zz",),
    )
