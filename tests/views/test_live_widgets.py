"""What the kernel sends to the shipped scripts, and what it does with their messages."""

import threading
from pathlib import Path

import ipywidgets
import numpy as np
import pytest

import mmlab
from mmlab.models.registry import all_families
from mmlab.widgets import inputs
from mmlab.widgets.runner import Runner
from mmlab.widgets.tokens import Pointing
from tests.support.explorers import buttons, guard_fit, hanging_fit, load_scripts, photo, screen

MODELS = [family.public_name() for family in all_families()]


@pytest.fixture
def budget(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return load_scripts(mmlab.explore(hanging_fit()))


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
    for image in (0, 1):
        assert pointing.show(trace, image)
        runs = [piece for piece in pointing.scene["pieces"] if "count" in piece]
        positions = [run["position"] + n for run in runs for n in range(run["count"])]
        assert positions == mmlab.table(trace).query(f"image == {image}").offset.tolist()


def test_the_maps_arrays_are_the_apis_and_are_sent_once(budget):
    live = find(budget.widget, "DragMap")
    plane = live.plane
    sides = plane["sides"]
    arrays = {
        name: np.frombuffer(data, "<f4").reshape(len(sides), -1)
        for name, data in live.costs.items()
    }
    arrays["fault"] = np.frombuffer(plane["faults"], np.uint8).reshape(len(sides), -1)
    for row, column in np.random.default_rng(0).integers(len(sides), size=(8, 2)):
        fit = guard_fit((sides[column], sides[row]))
        at = {name: array[row, column] for name, array in arrays.items()}
        assert (at["rows"], at["columns"], at["charge"]) == (*fit.cost.grid, fit.charge)
        assert (plane["tones"][int(at["fault"])] == "good") == (fit.outcome == "ok")
    for dot in plane["common"]:
        fit = guard_fit((dot["width"], dot["height"]))
        assert (dot["rows"], dot["columns"], dot["charge"]) == (*fit.cost.grid, fit.charge)
        assert (plane["tones"][dot["fault"]] == "good") == (fit.outcome == "ok")
    live._handle_custom_msg({"width": 700, "height": 300}, [])
    assert (budget.result.cost.grid, live.chosen["columns"]) == ((1, 3), 3)
    assert live.plane is plane
    budget.controls["gpu"].value = "H100"
    assert live.plane["budget"] == 8192


def test_the_pointers_read_outs_carry_the_verdict(budget):
    live = find(budget.widget, "DragMap")
    budget.controls["gpu"].value = "H100"
    assert live.chosen["verdict"]["tone"] == "good"
    budget.controls["flags"].value = "--quux"
    assert "✓" not in str(live.chosen)


def test_a_token_that_differs_silently_is_marked():
    trace = mmlab.tokens("Look:\n\n\n<start_of_image>Well?", "gemma3", images=(64, 64))
    (difference,), pointing = trace.differences, Pointing()
    pointing.show(trace, 0)
    marked = [piece["id"] for piece in pointing.scene["pieces"] if piece.get("kind") == "differs"]
    assert marked == list(trace.ids[difference.start : difference.end]) != []


def test_a_new_photo_is_the_one_that_is_shown(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    request = [{"role": "user", "content": [(64, 64), "Well?"]}]
    explorer = load_scripts(mmlab.explore(mmlab.tokens(request, "gemma3")))
    for width in (300, 500):
        Path(f"{width}.jpg").write_bytes(photo(width, 200))
        explorer.controls["path"].value = f"{width}.jpg"
        assert explorer.pointing.scene["width"] == width
    buttons(explorer)["Show 300.jpg"].click()
    assert explorer.pointing.scene["width"] == 300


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
    runner, started, go_on, runs = (
        Runner(ipywidgets.VBox()),
        threading.Event(),
        threading.Event(),
        [],
    )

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
