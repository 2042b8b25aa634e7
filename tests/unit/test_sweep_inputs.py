"""Where a sweep's prompts come from, how it resumes, and how it compares engines."""

import json
import os
import tracemalloc

import pandas
import PIL.Image
import pytest

import mmlab
from tests.support.scripted import Scripted

ONE = {"settings": {"greedy": {"temperature": 0}}, "seeds": 1, "baseline": False}


def echo():
    return Scripted(lambda text, settings: f"Answer to {text}")


def sweep(prompts, engine=None, **options):
    return mmlab.sweep(engine or echo(), prompts=prompts, **ONE | options)


def jsonl(path, *rows):
    path.write_bytes("\r\n".join(map(json.dumps, rows)).encode("utf-8-sig"))
    return path


@pytest.fixture
def pages(tmp_path):
    (folder := tmp_path / "pages" / "more").mkdir(parents=True)
    for name, width in (("b.PNG", 30), ("a.jpg", 20), ("more/a.png", 40)):
        PIL.Image.new("RGB", (width, 10)).save(folder.parent / name)
    (folder.parent / "a.txt").write_bytes("Answer to\r\nWhat?\r\n".encode("utf-16"))
    (folder.parent / "b.TXT").write_bytes("Answer to What!".encode("utf-8-sig"))
    (folder.parent / "scan.pdf").write_bytes(b"%PDF-1.4")
    return folder.parent


def test_a_folder_gives_its_images_by_name_with_the_texts_beside_them(pages):
    engine = echo()
    runs = sweep(pages, engine, question="What?")
    table = mmlab.table(runs)
    assert list(table.prompt) == ["a.jpg", "b.PNG", "more/a.png"]
    assert list(table.cer[:2]) == [0, 1 / 15]
    assert pandas.isna(table.cer[2])
    assert [request.images[0].width for request in runs.prompts.values()] == [20, 30, 40]
    assert engine.calls == [3]
    assert "scan.pdf" in mmlab.text(runs)
    assert "cer" not in mmlab.table(sweep(pages, question="What?", expected=False))


@pytest.mark.parametrize(
    "expected",
    [
        {"a": "x", "b.PNG": "y", "more/a": None},
        ["x", "y", None],
        pandas.Series(["x", "y", None]),
        pandas.Series(["y", "x"], index=["b", "a.jpg"]),
    ],
)
def test_expected_answers_come_by_name_or_in_order(pages, expected):
    assert sweep(pages, question="?", expected=expected).expected == {"a.jpg": "x", "b.PNG": "y"}


def test_json_lines_keep_their_ids_and_find_images_beside_the_file(pages):
    chat = [{"role": "user", "content": [{"image": "b.PNG"}, "Two"]}]
    path = jsonl(
        pages / "rows.JSONL",
        {"id": 0, "image": "a.jpg", "truth": "Answer to One", "split": "test"},
        {"custom_id": "batch", "method": "POST", "body": {"messages": chat}, "truth": 12},
        {"request_id": "flat", "messages": chat, "max_tokens": 7},
        {"question": "Three"},
        {"images": ["a.jpg", "b.PNG"], "prompt": "Four"},
    )
    runs = sweep(path, question="One", expected="truth")
    assert {name: (r.text, len(r.images)) for name, r in runs.prompts.items()} == {
        "0": ("One", 1),
        "batch": ("Two", 1),
        "flat": ("Two", 1),
        "line 4": ("Three", 0),
        "line 5": ("Four", 2),
    }
    assert runs.expected == {"0": "Answer to One", "batch": "12"}
    assert runs.runs[2].generation.settings.max_tokens == 7
    assert not runs.prompts["0"].options
    assert "These columns were not used: split." in mmlab.text(runs)


def test_a_scan_keeps_a_rows_request_id(tmp_path):
    messages = [{"role": "user", "content": "word " * 300}]
    path = jsonl(tmp_path / "rows.jsonl", {"request_id": "mine", "messages": messages})
    scan = mmlab.scan(
        path, serve="vllm serve google/gemma-3-4b-it --max-model-len 128", progress=False
    )
    assert [row.name for row in scan.problems] == ["mine"]


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        (None, {}, "Say what to ask"),
        (None, {"question": "?", "expected": {"c": "x"}}, "expected has 'c'"),
        (None, {"question": "?", "expected": ["x"]}, "1 texts for 3 prompts"),
        (None, {"question": "?", "expected": "text"}, "expected is a dict"),
        ([], {}, "no prompt or image"),
        ([{"id": 1, "prompt": "a"}] * 2, {}, "line 2: An earlier row has the id"),
        ([{"prompt": "a"}, {"text": "b"}], {}, 'line 2: It needs "messages"'),
        ([{"image": "gone.png"}], {"question": "?"}, "line 1: .*gone.png"),
        ([{"prompt": "a"}], {"expected": "truth"}, "has the column 'truth'"),
        ([{"prompt": "a"}], {"expected": True}, "No image has a .txt"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(pages, rows, options, words):
    engine = echo()
    with pytest.raises(mmlab.MmlabError, match=words):
        sweep(pages if rows is None else jsonl(pages / "rows.jsonl", *rows), engine, **options)
    assert engine.calls == []


def test_a_large_folder_is_not_held_in_memory(tmp_path):
    noise = PIL.Image.frombytes("RGB", (600, 600), os.urandom(600 * 600 * 3))
    noise.save(tmp_path / "0.bmp")
    for number in range(1, 100):
        os.link(tmp_path / "0.bmp", tmp_path / f"{number}.bmp")
    sweep({"warm up": "Hi"})
    tracemalloc.start()
    runs = sweep(tmp_path, question="?", save_to=tmp_path / "progress.jsonl")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6 < len(runs.runs) * 600 * 600 * 3
    (tmp_path / "99.bmp").unlink()
    opened = mmlab.open_sweep(runs.only(["98.bmp", "99.bmp"]).save(tmp_path / "runs.json"))
    kept, gone = (request.images[0] for request in opened.prompts.values())
    assert kept.pixels().tobytes() == noise.tobytes()
    assert (gone.size, gone.has_pixels) == ((600, 600), False)
    assert "only their sizes were saved" in mmlab.text(opened)


def test_the_same_call_resumes_after_a_lost_kernel(pages, tmp_path):
    def lose_the_kernel(text, fraction):
        if fraction > 0.6:
            raise SystemExit

    options = {"question": "What?", "seeds": 2, "save_to": tmp_path / "progress.jsonl"}
    with pytest.raises(SystemExit):
        sweep(pages, progress=lose_the_kernel, **options)
    with options["save_to"].open("a") as file:
        file.write('{"key": "half a li')
    engine = echo()
    assert sweep(pages, engine, **options).runs == sweep(pages, question="What?", seeds=2).runs
    assert "6 runs came from" in mmlab.text(sweep(pages, engine, **options))
    assert engine.calls == [2]

    PIL.Image.new("RGB", (30, 10), "red").save(pages / "b.PNG")
    sweep(pages, engine, **options)
    sweep(pages, engine, **options, max_image_side=[None, 8])
    sweep(pages, engine, **options | {"question": "Why?"})
    sweep(pages, engine, **options | {"seeds": 3})
    assert engine.calls == [2, 2, 6, 6, 3]
    with pytest.raises(mmlab.MmlabError, match="Repeat the call"):
        mmlab.open_sweep(options["save_to"])


def test_a_stopped_sweep_compares_its_settings_on_the_prompts_that_all_finished():
    def answer(text, settings):
        if text == "b" and settings.top_k == 2:
            raise KeyboardInterrupt
        return "Fine."

    runs = sweep(["a", "b"], Scripted(answer), top_k=[1, 2])
    assert len(runs.runs) == 3
    assert [runs.rate(name, "ok") for name in runs.settings] == [(1, 1), (1, 1)]


def test_a_failed_run_is_tried_again(tmp_path):
    failing = Scripted(lambda *_: {"finish_reason": "error", "error": "HTTP 503"})
    assert sweep(["Hi"], failing, save_to=tmp_path / "progress").error
    assert not sweep(["Hi"], save_to=tmp_path / "progress").error


def test_progress_is_never_written_into_another_file(tmp_path):
    (notes := tmp_path / "notes.jsonl").write_text("mine")
    with pytest.raises(mmlab.MmlabError, match="Choose another name"):
        sweep(["Hi"], save_to=notes)
    assert notes.read_text() == "mine"


def test_two_engines_are_compared_prompt_by_prompt(tmp_path):
    new = Scripted(lambda text, settings: f"{'Reply' if text == 'b' else 'Answer'} to {text}")
    runs = mmlab.sweep({"old": echo(), "new": new}, prompts={"1": "a", "2": "b"}, seeds=1)
    runs = mmlab.open_sweep(runs.save(tmp_path / "runs.json"))
    assert list(mmlab.table(runs).engine) == ["old", "new"] * 2
    assert [(d.prompt, d.diff) for d in runs.differences("old", "new")] == [
        ("2", "[-Answer-]{+Reply+} to b")
    ]
    assert "differ on 1 of 2 prompts" in runs.summary
    assert "[-Answer-]{+Reply+} to b" in mmlab.text(runs)
    assert runs.worst_prompt() == "2"
    explorer = mmlab.explore(runs, engine={"old": echo(), "new": new})
    explorer.controls["generate"].click()
    assert [run.generation.text for run in explorer.result.runs] == list(mmlab.table(runs).text)
