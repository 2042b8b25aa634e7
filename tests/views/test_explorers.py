"""The explorers' logic, through their widgets. tests/e2e drives them in JupyterLab."""

import base64
import datetime
import json
import re
import sys
from functools import cache
from pathlib import Path

import pytest

import mmlab
from mmlab.show.canvas import to_png, without_frame
from tests.support.clips import write_video
from tests.support.explorers import (
    buttons,
    cards,
    curl,
    guard_fit,
    hanging_fit,
    photo,
    run_code,
    screen,
    shown_png,
    tab,
    words,
)
from tests.support.scripted import Scripted

GUARD = "meta-llama/Llama-Guard-4-12B"
HEALTHY = {"model": "google/gemma-3-4b-it", "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(autouse=True)
def beside_a_notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tokens():
    request = mmlab.sample("gemma3-newline-merge.json")
    return mmlab.explore(mmlab.tokens(request, content_format="string"), plot=None)


@pytest.fixture
def budget():
    return mmlab.explore(hanging_fit(), plot=None)


@cache
def example_diagnosis():
    return mmlab.diagnose(mmlab.sample("guard4-square-image.json"))


@pytest.fixture
def diagnosis():
    explorer = mmlab.explore(example_diagnosis(), plot=None)
    explorer.controls["ending"].value = ".md"
    return explorer


def upload(explorer, ending=".jpg", **files):
    now = datetime.datetime.now(datetime.UTC)
    control = explorer.controls["upload"]
    if isinstance(control.value, dict):  # ipywidgets 7
        names = [{"name": f"{name}{ending}"} for name in files]
        state = {"metadata": names, "data": list(map(memoryview, files.values()))}
        control.set_state(state | {"_counter": control._counter + 1})
        return
    control.value = [
        {
            "name": f"{name}{ending}",
            "type": "",
            "size": len(data),
            "content": data,
            "last_modified": now,
        }
        for name, data in files.items()
    ]


def with_image(url, model=GUARD, **options):
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Hi"}]
    return {"model": model, "messages": [{"role": "user", "content": content}], **options}


def assert_its_code_draws_it(explorer):
    with without_frame():
        result, figure = run_code(explorer.code)
    assert to_png(figure) == shown_png(explorer)
    assert words(result.summary) in screen(explorer)


def test_token_controls_change_the_verdict_and_the_call_reproduces_it(tokens):
    assert tokens.result.verdict == "error"
    for name, value, verdict in [
        ("vllm", "0.8.0", "differs"),
        ("vllm", "0.9.2", "error"),
        ("fix", "complete", "same"),
        ("fix", "released", "error"),
        ("content_format", "openai", "same"),
        ("do_pan_and_scan", True, "same"),
        ("own_model", GUARD, "error"),  # Guard takes no system message
    ]:
        tokens.controls[name].value = value
        assert tokens.result.verdict == verdict, name
        assert eval(tokens.call).ids == tokens.result.ids


def test_parts_are_edited_added_moved_and_dropped(tokens):
    editor = tokens.editor
    tokens.controls["content_format"].value = "openai"
    editor.rows[1].value.value = "\nedited"
    assert "starts with 1 newline: edited" in screen(tokens)
    editor.move(editor.rows[3], -1)
    assert "edited<start_of_image>picture:" in tokens.result.prompt
    editor.add(editor.rows[2].part())
    assert len(tokens.result.ranges) == 2
    for row in list(editor.rows):
        editor.drop(row)
    assert "has no parts" in screen(tokens)
    assert tokens.is_stale


def test_photos_take_the_samples_place_and_are_then_added(tokens):
    upload(tokens, a=photo(300, 200), b=photo(100, 400))
    Path("c.jpg").write_bytes(photo(64, 32))
    tokens.controls["path"].value = '"c.jpg"'
    sizes = [image.size for image in tokens.result.request.images]
    assert sizes == [(300, 200), (100, 400), (64, 32)]
    assert run_code(tokens.code)[0] == tokens.result


def test_a_pasted_request_leaves_nothing_of_the_sample(tokens):
    url = "data:image/jpeg;base64," + base64.b64encode(photo(700, 300, noise=16)).decode()
    body = with_image(url, max_tokens=5)
    tokens.controls["paste"].value = curl(body)
    assert tokens.result.ids == mmlab.tokens(body).ids
    assert tokens.result.request.options == {"max_tokens": 5}
    assert tokens.controls["content_format"].value == "auto"
    assert run_code(tokens.code)[0].ids == tokens.result.ids


def test_budget_controls_change_the_verdict_and_the_call_reproduces_it(budget):
    for name, value, outcome in [
        ("gpu", "H100", "ok"),
        ("max_num_batched_tokens", "2,048", "hang"),
        ("max_patches", "9", "ok"),
        ("max_model_len", "1500", "rejected"),
        ("width", 300, "rejected"),
        ("text_tokens", "5", "ok"),
        ("flags", """--limit-mm-per-prompt '{"image": 0}'""", "rejected"),
    ]:
        budget.controls[name].value = value
        assert budget.result.outcome == outcome, name
        assert eval(budget.call) == budget.result


def test_nothing_is_clamped():
    explorer = mmlab.explore(mmlab.budget((640, 480), "gemma3"), plot=None)
    explorer.controls["width"].value = 20_000
    assert explorer.result.cost.width == 20_000
    explorer.controls["max_model_len"].value = "200000"
    assert explorer.result.outcome == "error"
    explorer.controls["height"].value = 0
    assert "20000×0 is not an image size" in screen(explorer)


def test_a_wrong_value_takes_the_view_away_and_the_explorer_lives_on(budget):
    assert "encoder-hang" in screen(budget)
    budget.controls["max_model_len"].value = "lots"
    assert "must be a whole number" in screen(budget)
    assert "encoder-hang" not in screen(budget)
    assert "encoder-hang" not in budget._repr_mimebundle_()["text/html"]
    budget.controls["max_model_len"].value = "100"
    assert "must be a whole number" not in screen(budget)
    assert budget.result.outcome == "rejected"


def test_a_choice_of_nothing_shows_its_name():
    explorer = mmlab.explore(mmlab.budget((640, 480), "guard4"), plot=None)
    assert explorer.controls["gpu"].label == "not given"


def test_a_resized_photo_stays_and_counts_when_it_is_uploaded_again(budget):
    square = photo(1100, 1100)
    upload(budget, mine=square)
    assert budget.result.outcome == "hang"
    budget.controls["take_size"].click()
    (image,) = budget.result.images
    assert (budget.result.outcome, image.pixels().size) == ("ok", image.size)
    assert image.pixels().getpixel((9, 9))[0] > 150
    assert run_code(budget.code)[0] == budget.result
    upload(budget, mine=square)
    assert (budget.result.outcome, len(budget.result.images)) == ("hang", 2)
    assert [path.name for path in Path("mmlab-inputs").glob("*.jpg")] == ["mine.jpg"]
    budget.controls["take_flags"].click()
    assert (budget.result.outcome, budget.controls["max_num_batched_tokens"].value) == (
        "ok",
        "2467",
    )


def test_a_turned_photo_has_the_size_that_the_release_reads(budget):
    upload(budget, phone=photo(800, 400, turned=True))
    assert budget.controls["width"].value == 800
    budget.controls["vllm"].value = "0.35.0"
    assert (budget.controls["width"].value, budget.controls["height"].value) == (400, 800)
    budget.controls["width"].value = 200
    assert budget.result.images[0].pixels().getpixel((190, 9))[0] > 150  # red is now top right
    assert run_code(budget.code)[0] == budget.result


def test_two_photos_of_one_name_are_both_kept(budget):
    upload(budget, same=photo(300, 200))
    first = budget.code
    upload(budget, same=photo(500, 200), other=photo(100, 100))
    budget.controls["height"].value = 150
    assert [image.size for image in budget.result.images] == [(300, 200), (500, 200), (100, 150)]
    assert run_code(first)[0].cost.width == 300


@pytest.mark.parametrize(
    ("data", "reason"),
    [(b"", "not an image"), (b"<html>", "not an image"), (photo(900, 900)[:3000], "Cannot decode")],
    ids=["empty", "no image", "cut short"],
)
def test_a_bad_upload_is_named_and_changes_nothing(budget, data, reason):
    upload(budget, bad=data)
    assert reason in screen(budget)
    assert "bad.jpg" in screen(budget)
    assert budget.result.cost.width == 4000
    assert not list(Path().glob("mmlab-inputs/*.jpg"))


def test_a_pasted_request_says_what_the_budget_leaves_out(budget):
    budget.controls["paste"].value = curl(with_image("https://example.com/a.jpg", max_tokens=9))
    assert "Not used here: max_tokens" in screen(budget)
    assert "only a URL" in screen(budget)
    upload(budget, a=photo(700, 300))
    assert budget.result.cost.grid == (1, 3)


def test_a_figure_is_saved_and_coded_as_it_is_shown():
    budget = mmlab.explore(mmlab.budget((640, 480), "guard4"), plot="scheduler")
    budget.controls["plot"].value = "releases"
    assert_its_code_draws_it(budget)

    def offered():
        link = budget.view.picture.download.widget.value
        return link and base64.b64decode(link.split("base64,")[1].split('"')[0])

    buttons(budget)["Save PNG"].click()
    assert offered() == to_png(mmlab.plot(budget.result, "releases"))
    buttons(budget)["Save SVG"].click()
    assert b"<svg" in offered()
    budget.controls["width"].value = 0
    assert not offered()
    assert "Save PNG" not in buttons(budget)
    assert shown_png(budget) is None


SERVE = "vllm serve google/gemma-3-4b-it"
GEMMA_REQUEST = with_image("64x64", "google/gemma-3-4b-it")


def assert_is_failed(explorer, code):
    assert code in [error.code for error in explorer.result.errors]
    assert f"✕ {code}" in screen(explorer)
    assert "✓" not in screen(explorer)


@pytest.mark.parametrize("name", ["tokens", "budget"])
def test_a_pasted_serve_command_reaches_the_call(name, request):
    explorer = request.getfixturevalue(name)
    explorer.controls["paste"].value = f"{SERVE} --dtype float16\n{curl(GEMMA_REQUEST)}"
    assert_is_failed(explorer, "dtype-refused")
    assert "--dtype float16" in explorer.call
    explorer.controls["flags"].value = ""
    assert "dtype-refused" not in screen(explorer)


@pytest.mark.parametrize("name", ["tokens", "budget"])
def test_a_fault_that_no_control_holds_stays_until_it_is_left_out(name, request):
    explorer = request.getfixturevalue(name)
    log = "ERROR 07-22 09:14:02 [core.py:588] torch.OutOfMemoryError: CUDA out of memory."
    paste = f"{SERVE}\n{curl(GEMMA_REQUEST)}\n\n{log}\n"
    (error,) = mmlab.diagnose(paste).errors
    explorer.controls["paste"].value = paste
    explorer.controls["vllm"].value = "0.35.0"
    assert_is_failed(explorer, error.code)
    buttons(explorer)["Check without that part"].click()
    assert not explorer.result.errors
    assert "Check without that part" not in buttons(explorer)


@pytest.mark.parametrize("flag", ["--max-modl-len 100", "--quux"])
def test_an_unknown_flag_is_in_the_headline(flag):
    explorer = mmlab.explore(mmlab.budget((640, 480), "gemma3"), plot=None)
    assert "✓" in screen(explorer)
    explorer.controls["flags"].value = flag
    assert flag.split()[0] in screen(explorer)
    assert "✓" not in screen(explorer)


def test_an_explorer_keeps_every_setting_of_its_result():
    serve = (
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 vllm serve qwen2.5-vl -tp 2 --max-model-len 9000 "
        """--chat-template-content-format string --limit-mm-per-prompt '{"image": 3}' """
        """--mm-processor-kwargs '{"max_pixels": 200704}' --api-key sk-0123456789abcdefgh"""
    )
    server = {"serve": serve, "vllm": "0.10.1", "gpu": "L4", "transformers": "4.55.2"}
    for result in (
        mmlab.tokens(with_image("64x64", None), **server),
        mmlab.budget((64, 64), **server),
        mmlab.budget("64x64x4", **server),
        mmlab.budget_map(points=2, **server),
        mmlab.memory(**server),
    ):
        explorer = mmlab.explore(result, plot=None)
        assert explorer.result.deployment == result.deployment.changed(tensor_parallel_size=2)
        assert explorer.result.deployment.command() == result.deployment.command()
        assert "sk-0123" not in explorer.code


def test_a_fit_keeps_the_fault_of_the_request_that_it_came_from():
    diagnosis = mmlab.diagnose(mmlab.sample("gemma3-newline-merge.json"))
    assert_is_failed(mmlab.explore(diagnosis.fit, plot=None), "newline-merge")


def test_a_requests_own_processor_settings_withhold_the_tick(budget):
    body = GEMMA_REQUEST | {"mm_processor_kwargs": {"do_pan_and_scan": True}}
    budget.controls["paste"].value = curl(body)
    assert budget.result.status == "not checked"
    assert "mm_processor_kwargs" in budget.result.summary


def report_of(explorer):
    link = explorer._attachment.download.widget.value
    return link and base64.b64decode(link.split("base64,")[1].split('"')[0]).decode()


def test_the_code_of_a_diagnosis_draws_its_figure():
    diagnosis = mmlab.diagnose(mmlab.sample("gemma3-newline-merge.json"))
    assert_its_code_draws_it(mmlab.explore(diagnosis))


def test_only_what_the_reader_gave_counts(diagnosis):
    assert diagnosis.result.codes[0] == "encoder-hang"
    assert run_code(diagnosis.code)[0].codes == diagnosis.result.codes
    diagnosis.controls["gpu"].value = "H100"
    assert not diagnosis.result.errors
    diagnosis.controls["gpu"].value = ""
    diagnosis.controls["paste"].value = curl(HEALTHY)
    assert diagnosis.result == mmlab.diagnose(curl(HEALTHY))
    assert "encoder-hang" not in screen(diagnosis)


def test_a_second_log_leaves_nothing_of_the_first(diagnosis):
    start = (
        "INFO 07-22 09:14:02 [cli_args.py:325] non-default args: {'model': 'google/gemma-3-4b-it'"
    )
    diagnosis.controls["paste"].value = start + ", 'dtype': 'half'}"
    assert "dtype-refused" in diagnosis.result.codes
    diagnosis.controls["paste"].value = start + "}"
    assert diagnosis.result.deployment.dtype == "auto"


def test_a_report_is_withdrawn_when_its_inputs_change(diagnosis):
    tab(diagnosis, "report")
    diagnosis.controls["report"].click()
    assert "encoder-hang" in report_of(diagnosis)
    diagnosis.controls["gpu"].value = "H100"
    assert "Stale" in screen(diagnosis)
    assert not report_of(diagnosis)
    diagnosis.controls["gpu"].value = ""
    assert "Stale" not in screen(diagnosis)
    diagnosis.controls["paste"].value = "asdf qwer"
    diagnosis.controls["report"].click()
    assert not report_of(diagnosis)
    assert "encoder-hang" not in screen(diagnosis)


def test_after_a_paste_the_result_and_the_report_are_never_the_examples(diagnosis):
    diagnosis.controls["paste"].value = "vllm serve google/gemma-3-4b-it --dtype float16"
    diagnosis.controls["report"].click()
    for text in (report_of(diagnosis), mmlab.report(diagnosis.result).to_bytes(".md").decode()):
        assert "dtype-refused" in text
        assert "Guard" not in text
    diagnosis.controls["vllm"].value = "not a version"
    with pytest.raises(mmlab.MmlabError, match="no diagnosis"):
        mmlab.report(diagnosis.result)


def test_a_key_is_in_neither_the_code_nor_the_saved_view(diagnosis):
    key = "sk-" + "a1" * 12
    diagnosis.controls["paste"].value = f"{curl(HEALTHY)} -H 'Authorization: Bearer {key}'"
    assert key not in diagnosis.code + json.dumps(diagnosis._repr_mimebundle_())
    assert run_code(diagnosis.code)[0].findings == diagnosis.result.findings


def test_a_failed_run_is_said_once_and_goes_with_its_inputs():
    explorer = mmlab.explore(mmlab.matrix(), plot=None)
    explorer.controls["serve"].value = ""
    explorer.controls["verify"].click()
    assert screen(explorer).count("Could not run") == 1
    assert explorer.controls["case"].value == "your own"
    explorer.controls["case"].value = "Guard 4: 4000×4000, A100"
    assert "Could not run" not in screen(explorer)
    assert explorer.editor.request().images[0].size == (4000, 4000)


def test_choosing_a_row_shows_its_runs_and_a_release_on_which_it_fails():
    matrix = mmlab.matrix()
    explorer = mmlab.explore(matrix, plot=None)
    explorer.controls["case"].value = title = "Guard 4: 4000×4000, A100"
    outcomes = {cell.release: cell.measured for cell in matrix.cells if cell.case == title}
    assert outcomes[explorer.controls["vllm"].value] == "hang"
    assert "0.8.4 to 0.10.0" in screen(explorer)
    assert "--max-num-batched-tokens 2467" in screen(explorer)
    assert run_code(explorer.code)[0] == explorer.result
    explorer.controls["gpu"].value = "H100"
    assert (explorer.is_stale, "Stale" in screen(explorer)) == (True, True)


SIZES = {"small": (641, 478), "square": (1100, 1100), "strip": (2400, 700), "tall": (800, 1400)}


def test_photos_added_one_at_a_time_are_all_listed_each_with_its_own_verdict(budget):
    budget.controls["gpu"].value = "A100 80GB"
    for name, size in SIZES.items():
        upload(budget, **{name: photo(*size)})
    assert [image.size for image in budget.result.images] == list(SIZES.values())
    outcomes = []
    for card, (name, size) in zip(cards(budget), SIZES.items(), strict=True):
        alone = guard_fit(size, gpu="A100 80GB")
        outcomes.append(alone.outcome)
        verdict = {"ok": "• fits on its own", "hang": "✕ hangs"}[alone.outcome]
        assert card == f"{name}.jpg {size[0]}×{size[1]}, {alone.cost.length:,} tokens {verdict}"
    assert set(outcomes) == {"ok", "hang"}
    for card, outcome in zip(list(budget.media.cards), outcomes, strict=True):
        if outcome == "hang":
            card.remove.click()
            card.remove.click()
    assert budget.result.outcome == "ok"
    assert [card.endswith("✓ fits") for card in cards(budget)] == [True] * outcomes.count("ok")


def test_the_photo_that_vllm_loses_is_the_one_that_is_marked():
    prompt = "<start_of_image> and <start_of_image>\nWhat differs?"
    explorer = mmlab.explore(mmlab.tokens(prompt, "gemma3", images=[(64, 64), (99, 99)]), plot=None)
    assert ["✕" in card for card in cards(explorer)] == [False, True]


def test_without_a_photo_the_budget_says_that_it_is_empty(budget):
    buttons(budget)["Remove"].click()
    assert "Empty. Add a photo" in screen(budget)
    assert "encoder-hang" not in screen(budget)
    budget.controls["path"].value = "700 x 300"
    assert budget.result.cost.grid == (1, 3)


def test_every_fix_button_makes_the_request_run():
    small = {"gpu": "A100 80GB", "mm_processor_kwargs": {"max_pixels": 460800}}
    fits = [
        guard_fit([(641, 478), (1100, 1100), (3000, 800)]),
        mmlab.budget("1280x720x900@30", "qwen2-vl", vllm="0.11.0", **small),
        mmlab.budget("1280x720x900@30", "qwen2-vl", vllm="0.36.0", **small),
    ]
    for fit in fits:
        names = [
            name for name in mmlab.explore(fit, plot=None).controls if name.startswith("take_")
        ]
        assert len(names) >= 3
        for name in names:
            explorer = mmlab.explore(fit, plot=None)
            explorer.controls[name].click()
            explorer.controls[name].click()
            assert explorer.result.outcome == "ok", explorer.controls[name].description


def test_a_video_is_uploaded_and_read_again_when_it_is_overwritten():
    explorer = mmlab.explore(mmlab.budget("1280x720x32", "qwen2-vl"), plot=None)
    write_video(Path("short.mp4"), 64, 48, 8)
    upload(explorer, ending=".MP4", clip=Path("short.mp4").read_bytes())
    (video,) = explorer.result.clips
    assert (video.size, cards(explorer)[0].split()[0]) == ((64, 48, 8), "clip.MP4")
    write_video(Path("other.mp4"), 96, 64, 12)
    Path("other.mp4").replace(video.path)
    explorer.controls["path"].value = video.path
    assert [clip.size for clip in explorer.result.clips] == [(96, 64, 12)]
    Path("short.mp4").replace(video.path)
    explorer.changed()
    assert explorer.result == mmlab.budget(video.path, "qwen2-vl", vllm=explorer.result.release)


def test_the_number_of_gpus_has_a_control():
    explorer = mmlab.explore(mmlab.budget((336, 336), "guard4", gpu="L4", max_model_len=8192))
    assert explorer.result.verdict.cause == "out-of-memory"
    explorer.controls["tensor_parallel_size"].value = "2"
    assert explorer.result.outcome == "ok"
    explorer.controls["flags"].value = "-tp 4"
    assert "in its own box and in the other flags" in screen(explorer)


def test_the_explorer_of_a_memory_layout_keeps_its_images():
    sizes = [(640, 480), (2000, 500)]
    memory = mmlab.memory("guard4", gpu="A100", max_model_len=9000, images=sizes, text_tokens=700)
    explorer = mmlab.explore(memory)
    assert [image.size for image in explorer.result.images] == sizes
    assert explorer.memory.result.load == memory.load
    assert "is an example" in screen(mmlab.explore(mmlab.memory("guard4", gpu="A100"), plot=None))


def test_only_the_open_tab_is_drawn(monkeypatch):
    drawn = []

    def plot(result, kind):
        drawn.append(kind)
        return mmlab.plot(result, kind)

    monkeypatch.setattr("mmlab.widgets.picture.plot", plot)
    explorer = mmlab.explore(hanging_fit(), plot="scheduler")
    explorer.controls["gpu"].value = "H100"
    assert "import mmlab" not in screen(explorer)
    assert "import mmlab" in tab(explorer, "code")
    assert (drawn, explorer.memory.result) == (["scheduler"] * 2, None)


def test_a_wrong_option_gets_an_error_that_lists_the_right_ones():
    with pytest.raises(mmlab.MmlabError, match=r"no such plot.*scheduler"):
        mmlab.explore(hanging_fit(), plot="nope")
    with pytest.raises(mmlab.MmlabError, match=r"takes no engine=.*plot"):
        mmlab.explore(hanging_fit(), engine=None)


def test_the_example_is_labelled_and_an_emptied_box_says_that_it_is_empty(diagnosis):
    assert "Example. The box is empty" in screen(diagnosis)
    diagnosis.controls["paste"].value = curl(HEALTHY)
    assert "Example" not in screen(diagnosis)
    diagnosis.controls["paste"].value = " "
    assert "Empty. Paste" in screen(diagnosis)
    assert "encoder-hang" not in screen(diagnosis) + diagnosis._repr_mimebundle_()["text/html"]


def test_advice_names_the_controls_and_a_leftover_photo_blocks_nothing(diagnosis):
    body = with_image("https://example.com/a.jpg")
    body["messages"][0]["content"] *= 2
    diagnosis.controls["gpu"].value, diagnosis.controls["vllm"].value = "A100", "0.9.2"
    diagnosis.controls["paste"].value = curl(body)
    assert "--image" in mmlab.text(diagnosis.result)
    assert not re.search(r"images=|--image|--fetch", tab(diagnosis, "details"))
    upload(diagnosis, first=photo(700, 300))
    assert [image.known for image in diagnosis.result.request.images] == [True, False]
    upload(diagnosis, second=photo(1100, 1100))
    assert ["hangs" in card for card in cards(diagnosis)] == [False, True]
    assert run_code(diagnosis.code)[0].codes == diagnosis.result.codes
    diagnosis.controls["paste"].value = curl(HEALTHY)
    assert diagnosis.result == mmlab.diagnose(curl(HEALTHY), gpu="A100", vllm="0.9.2")
    assert ["not used" in card for card in cards(diagnosis)] == [True, True]


def test_a_photo_beside_a_bare_command_makes_the_request(diagnosis):
    diagnosis.controls["paste"].value = f"vllm serve {GUARD}\nMy 640x480 image hangs."
    upload(diagnosis, mine=photo(1100, 1100))
    assert diagnosis.result.request.images[0].size == (1100, 1100)


def test_a_double_click_keeps_an_answer_once():
    explorer = mmlab.explore(Scripted(lambda *_: "Red."), request=HEALTHY, plot=None)
    assert "There is no answer yet" in screen(explorer)
    explorer.controls["ask"].click()
    explorer.controls["reply"].click()
    explorer.controls["reply"].click()
    roles = [message.role for message in explorer.editor.request().messages]
    assert roles == ["user", "assistant", "user"]


def test_the_images_inside_a_paste_have_their_own_verdicts(diagnosis):
    body = with_image("641x478")
    body["messages"][0]["content"].insert(
        0, {"type": "image_url", "image_url": {"url": "1100x1100"}}
    )
    diagnosis.controls["gpu"].value, diagnosis.controls["vllm"].value = "A100", "0.9.2"
    diagnosis.controls["paste"].value = curl(body)
    assert [card.endswith("✕ hangs") for card in cards(diagnosis)] == [True, False]
    assert "Remove" not in buttons(diagnosis)


def test_on_colab_a_slow_call_keeps_the_kernel_busy_and_an_interrupt_stops_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "google.colab", object())
    screens = []

    def interrupted(*_):
        screens.append(screen(explorer))
        raise KeyboardInterrupt

    explorer = mmlab.explore(Scripted(interrupted), request=HEALTHY, plot=None)
    explorer.controls["ask"]._handle_custom_msg({"event": "click"}, [])
    assert "Runtime > Interrupt execution" in screens[0]
    assert "Stopped" in screen(explorer)
    assert not explorer.controls["ask"].disabled
