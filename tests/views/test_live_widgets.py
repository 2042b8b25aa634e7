"""What the kernel sends to the shipped scripts, and what it does with their messages."""

import threading
from pathlib import Path

import numpy as np
import pytest

import mmlab
from mmlab.models.registry import all_families
from mmlab.widgets import inputs
from mmlab.widgets.explorer import Runner
from mmlab.widgets.tokens import Pointing
from tests.support.explorers import guard_fit, hanging_fit, photo, screen

MODELS = [family.public_name() for family in all_families()]


@pytest.fixture
def budget(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    explorer = mmlab.explore(hanging_fit(), plot=None)
    explorer.page.open()
    explorer.page.script.loaded = True
    return explorer


def find(widget, kind):
    if type(widget).__name__ == kind:
        return widget
    return next(
        filter(None, (find(child, kind) for child in getattr(widget, "children", ()))), None
    )


@pytest.mark.parametrize("model", MODELS)
def test_each_embedding_stands_once_in_the_mosaics_at_its_position(model):
    request = [{"role": "user", "content": [(300, 200), "and", (900, 500), "differ how?"]}]
    trace, pointing = mmlab.tokens(request, model, tokenizer="outline"), Pointing()
    pointing.show(trace)
    for image in (0, 1):
        pointing.image.index = image
        runs = [piece for piece in pointing.script.scene["pieces"] if "count" in piece]
        positions = [run["position"] + n for run in runs for n in range(run["count"])]
        assert positions == mmlab.table(trace).query(f"image == {image}").offset.tolist()


def test_the_maps_arrays_are_the_apis_and_are_sent_once(budget):
    live = find(budget.widget, "DragMap")
    plane = live.plane
    sides = plane["sides"]
    arrays = {
        name: np.frombuffer(data, "<f4").reshape(len(sides), -1)
        for name, data in plane["arrays"].items()
    }
    for row, column in np.random.default_rng(0).integers(len(sides), size=(8, 2)):
        fit = guard_fit((sides[column], sides[row]))
        at = {name: array[row, column] for name, array in arrays.items()}
        assert (at["rows"], at["columns"], at["charge"]) == (*fit.cost.grid, fit.charge)
        assert (plane["tones"][int(at["fault"])] == "good") == (fit.outcome == "ok")
    live._handle_custom_msg({"width": 700, "height": 300}, [])
    assert (budget.result.cost.grid, live.chosen["columns"]) == ((1, 3), 3)
    assert live.plane is plane
    budget.controls["gpu"].value = "H100"
    assert live.plane["budget"] == 8192


def test_the_pointers_read_outs_carry_the_verdict(budget):
    live = find(budget.widget, "DragMap")
    budget.controls["gpu"].value = "H100"
    assert (live.chosen["caveat"], live.chosen["verdict"]["tone"]) == ("", "good")
    budget.controls["flags"].value = "--quux"
    assert "--quux" in live.chosen["caveat"]
    assert "✓" not in str(live.chosen)
    request = [{"role": "user", "content": [(64, 64)]}]
    trace, pointing = mmlab.tokens(request, "gemma3", dtype="float16"), Pointing()
    pointing.show(trace)
    assert pointing.script.scene["caveat"] == f"✕ {trace.errors[0].message}"


def test_an_upload_is_put_together_and_one_too_large_is_refused(budget):
    receive, data = find(budget.widget, "_Uploader")._handle_custom_msg, photo(700, 300)
    receive({"begin": "cut off.jpg", "size": 9, "first": True}, [])
    receive({"begin": "../mine.jpg", "size": len(data), "first": True}, [])
    for piece in (data[:1000], data[1000:]):
        receive({}, [memoryview(piece)])
    receive({"end": True}, [])
    (image,) = budget.result.images
    assert (Path(image.path).parent.name, Path(image.path).read_bytes()) == ("mmlab-inputs", data)
    receive({"begin": "big.jpg", "size": inputs.UPLOAD_BYTES + 1, "first": True}, [])
    receive({"end": True}, [])
    assert "big.jpg is over 100 MB" in screen(budget)


def test_a_file_that_changed_is_read_again(budget):
    for width in (700, 300):
        Path("mine.jpg").write_bytes(photo(width, 300))
        budget.controls["path"].value = "mine.jpg"
        assert budget.result.cost.width == width


def test_a_second_click_runs_nothing_and_stop_ends_the_job():
    runner, started, go_on, runs = Runner(), threading.Event(), threading.Event(), []

    def job():
        started.set()
        go_on.wait()
        try:
            runner.report("working", None)
        except KeyboardInterrupt:
            runs.append("stopped")
        else:
            runs.append("ran")

    thread = threading.Thread(target=runner.run, args=("call", job))
    thread.start()
    started.wait()
    runner.run("call", lambda: runs.append("second click"))
    runner.stop.click()
    go_on.set()
    thread.join()
    runner.run("another call", job)
    assert runs == ["stopped", "ran"]


def test_a_photos_name_as_text_is_warned_of():
    request = [{"role": "user", "content": ["photo.jpg", "What is this?"]}]
    engine = mmlab.replay()
    assert "This is sent as text" in screen(mmlab.explore(engine, request=request))
    with pytest.warns(match="goes to the model as text"), pytest.raises(mmlab.MmlabError):
        engine.generate(request)  # which the recording cannot answer
