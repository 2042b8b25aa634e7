"""No function ticks what another calls an error, and none ticks a piece that it did not check."""

import json
import random

import pytest

import mmlab
from tests.support.broken_cases import PIECES, break_one_place, results_of, sound_case, statuses
from tests.support.explorers import screen


@pytest.mark.parametrize("seed", range(4))
def test_a_sound_case_is_ticked_by_every_function(seed, tmp_path):
    results = results_of(sound_case(random.Random(seed)), tmp_path)
    assert set(statuses(results).values()) == {"no fault found"}
    assert len(results) == 5
    assert all("✓" in mmlab.text(result) for result in results.values())


@pytest.mark.parametrize("seed", range(6))
def test_no_function_ticks_what_another_calls_an_error(seed, tmp_path):
    generator, faults = random.Random(seed), 0
    for _ in range(8):
        case = break_one_place(sound_case(generator), generator)
        results = results_of(case, tmp_path)
        verdicts = statuses(results)
        if "fault" in verdicts.values():
            faults += 1
            assert "no fault found" not in verdicts.values(), (case, verdicts)
        for name, result in results.items():
            if verdicts[name] not in ("refused", "no fault found"):
                assert "✓" not in mmlab.text(result).split("\n")[0], (case, name)
    assert faults, "no change broke anything"


@pytest.mark.parametrize("seed", range(10, 14))
def test_no_explorer_ticks_what_a_function_calls_an_error(seed, tmp_path):
    generator, verdicts = random.Random(seed), {}
    while "fault" not in verdicts.values():
        case = break_one_place(sound_case(generator), generator)
        results = results_of(case, tmp_path)
        verdicts = statuses(results)
    for name in sorted(results.keys() - {"scan"}):  # a scan has no explorer
        if verdicts[name] != "refused":
            explorer = mmlab.explore(results[name])
            assert explorer.result.status != "no fault found", (case, name)
            assert "✓" not in screen(explorer), (case, name)


@pytest.mark.parametrize("kind", PIECES)
def test_a_piece_that_mmlab_never_heard_of_is_in_the_headline(kind, tmp_path):
    generator = random.Random(kind)
    word = "".join(generator.choices("bcdfghjklmnpqrstvwxz", k=9))
    results = results_of(PIECES[kind](sound_case(generator), word), tmp_path)
    for name, result in results.items():
        headline = str(result) if isinstance(result, mmlab.MmlabError) else result.summary
        assert word in headline.lower(), (name, headline)
    assert "no fault found" not in statuses(results).values()


@pytest.mark.parametrize(
    ("model", "flags", "given", "code"),
    [
        ("gemma3", "--dtype float16", {"vllm": "0.8.4"}, "float16-overflow"),
        ("gemma3", "", {"vllm": "0.9.2", "transformers": "4.53.1"}, "attention-config"),
        ("gemma3", "--chat-template-content-format string", {}, "newline-merge"),
        ("guard4", "--chat-template-content-format string", {}, "content-dropped"),
        ("guard4", "--max-model-len 8192 --enable-prefix-cashing", {}, "flag-refused"),
    ],
)
def test_a_folder_of_photos_gets_the_faults_of_its_server(model, flags, given, code, command):
    given = {"serve": f"vllm serve {model} {flags}", "vllm": "0.35.0", "gpu": "H100"} | given
    photo = mmlab.sample("house.png")
    for result in (
        mmlab.scan(photo, **given),
        mmlab.budget(photo, **given),
        mmlab.budget_map(points=8, **given),
        mmlab.memory(images=photo, **given),
    ):
        assert code in [error.code for error in result.errors], type(result)
    options = [word for name, value in given.items() for word in (f"--{name}", value)]
    assert command("scan", photo, *options)[0] == 1
    assert command("memory", "--image", photo, *options)[0] == 1


@pytest.mark.parametrize(
    ("settings", "status", "named"),
    [
        ({"vidoe": {"fps": 1}}, "not checked", "vidoe"),
        ({"video": {"max_frames": 0}}, "not checked", "max_frames"),
        ({"video": {"fps": -3}}, "not checked", "fps"),
        ({"video": {"num_frames": 8}}, "warning", "ignores num_frames"),
        ({"video": {"fps": 1}}, "no fault found", "fits"),
    ],
)
def test_a_video_setting_that_does_nothing_gets_no_tick(settings, status, named):
    fit = mmlab.budget("640x360x300@30", "qwen2.5-vl", gpu="H100", media_io_kwargs=settings)
    assert (fit.status, named in fit.summary) == (status, True), fit.summary


def test_a_cost_is_not_counted_with_a_flag_that_the_release_lacks():
    settings = {"video": {"num_frames": 8}}
    with pytest.raises(mmlab.MmlabError, match="--media-io-kwargs"):
        mmlab.cost("640x360x300@30", "qwen2.5-vl", vllm="0.8.5", media_io_kwargs=settings)


def test_parallelism_across_slices_is_neither_ticked_nor_advised():
    given = {"gpu": "A100 MIG 1g.10gb", "max_model_len": 8192}
    assert mmlab.memory("gemma3-4b", tensor_parallel_size=2, **given).status == "not checked"
    assert "more GPUs" not in [fix.cost for fix in mmlab.memory("gemma3-4b", **given).cures]


def test_a_request_that_hangs_is_not_said_to_fit():
    given = {"gpu": "A100 80GB", "vllm": "0.9.2", "max_model_len": 8192}
    text = mmlab.text(mmlab.memory("guard4", images=(1024, 1024), **given))
    assert ("hangs" in text, "It fits" in text, "run at once" in text) == (True, False, False)


def test_a_malformed_row_is_an_invalid_request(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"messages": 3}')
    assert mmlab.scan(tmp_path / "a.jsonl", "gemma3").errors[0].code == "request-invalid"


def test_a_scan_finds_a_local_file_that_the_server_may_not_read(tmp_path):
    part = {"type": "image_url", "image_url": {"url": "file:///srv/a.jpg"}}
    (tmp_path / "a.jsonl").write_text(
        json.dumps({"messages": [{"role": "user", "content": [part]}]})
    )
    scan = mmlab.scan(tmp_path / "a.jsonl", serve="vllm serve gemma3", vllm="0.35.0")
    assert (scan.counts, scan.status) == ({"media-not-allowed": 1}, "fault")


def test_memory_counts_every_request_of_a_file(tmp_path):
    def line(words):
        return json.dumps({"messages": [{"role": "user", "content": "word " * words}]})

    (tmp_path / "a.jsonl").write_text("\n".join([line(1)] * 1001 + [line(9000)] * 3))
    given = {"gpu": "H100", "max_model_len": 4096}
    layout = mmlab.memory("gemma3-1b", request=tmp_path / "a.jsonl", **given)
    assert (layout.load.requests, layout.errors[0].code) == (1004, "context-overflow")


def test_a_hundred_photos_are_counted_without_spelling_out_their_tokens():
    def diagnose(count):
        request = [{"role": "user", "content": ["x", *[(4032, 3024)] * count]}]
        return mmlab.diagnose(request, model="qwen2.5-vl")

    one, hundred = diagnose(1), diagnose(100)
    codes = [error.code for error in hundred.errors]
    assert (codes, hundred.trace) == (["media-too-large", "context-overflow"], None)
    per_photo = one.fit.cost.length + 2  # with the tokens that open and close it
    assert hundred.fit.total == one.trace.total + 99 * per_photo


def test_a_warning_for_one_command_does_not_hide_what_was_not_checked_in_another():
    paste = "vllm serve gemma3\n\nvllm serve gemma3 --worker-cls my.Worker"
    diagnosis = mmlab.diagnose(paste, vllm="0.9.2", gpu="A100")
    assert (diagnosis.status, diagnosis.codes[0]) == ("not checked", "attention-config")
    assert "--worker-cls" in diagnosis.summary
