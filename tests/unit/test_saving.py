"""Saving loses nothing: no input, no mode and no link."""

import os
import shutil
from pathlib import Path

import pytest

import mmlab
from mmlab.core import storage
from mmlab.core.storage import write_atomically


@pytest.fixture
def case(tmp_path):
    return shutil.copyfile(mmlab.sample("guard4-square-image.json"), tmp_path / "bug.json")


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_a_report_never_replaces_the_request(command, case, tmp_path, link):
    before, target = case.read_bytes(), case
    if link:
        link(case, target := tmp_path / "other.json")
    status, message = command("diagnose", case, "--report", target)
    assert (status, case.read_bytes()) == (2, before)
    assert "one of the inputs" in message


def test_nor_the_log(tmp_path):
    log = tmp_path / "issue.md"
    log.write_text("ValueError: At most 1 image(s) may be provided in one request.\n")
    with pytest.raises(mmlab.MmlabError, match="one of the inputs"):
        mmlab.report(mmlab.diagnose(log=log)).save(log)
    assert log.read_text().startswith("ValueError")
    assert list(tmp_path.iterdir()) == [log]


def test_a_report_that_was_opened_can_be_saved_again(case, tmp_path):
    path = mmlab.report(mmlab.diagnose(case)).save(tmp_path / "report.json")
    assert mmlab.open_report(mmlab.open_report(path).save(path)).results[0].errors


def test_a_replaced_file_keeps_its_mode_and_its_symbolic_link(tmp_path):
    file, other = tmp_path / "bug.md", tmp_path / "other.md"
    file.write_text("old")
    file.chmod(0o600)
    os.symlink(file, other)
    write_atomically(other, b"new")
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("new", 0o600)
    assert other.samefile(file)
    assert other.is_symlink()
    assert len(list(tmp_path.iterdir())) == 2


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos" / "inner").mkdir(parents=True)
    return shutil.copyfile(mmlab.sample("house.png"), tmp_path / "photos" / "inner" / "a.png")


@pytest.fixture
def no_slow_work(monkeypatch):
    for name in ("scan", "memory", "verify"):
        monkeypatch.setattr(mmlab, name, lambda *_, **__: pytest.fail("It refused too late."))


@pytest.mark.parametrize(
    "words",
    [
        "scan {folder} --plot {photo}",
        "scan {photo} --plot {photo}",
        "memory --gpu L4 --image {photo} --plot {photo}",
        "memory {folder} --gpu L4 --plot {photo}",
    ],
)
def test_a_plot_never_replaces_a_photo(command, photos, words, no_slow_work):
    before = photos.read_bytes()
    words = [word.format(folder=photos.parents[1], photo=photos) for word in words.split()]
    status, message = command(*words, "--model", "guard4")
    assert (status, photos.read_bytes()) == (2, before)
    assert "one of the inputs" in message


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_nor_a_photo_that_the_folder_links_to(command, photos, tmp_path, link, no_slow_work):
    (tmp_path / "links").mkdir()
    link(photos, tmp_path / "links" / "b.png")
    assert "one of the inputs" in command("scan", tmp_path / "links", "--plot", photos)[1]


def test_a_scan_may_write_its_table_into_its_folder_twice(command, photos):
    words = ("scan", photos.parent, "--model", "gemma3", "--csv", photos.with_name("rows.csv"))
    assert [command(*words)[1]["total"] for _ in range(2)] == [1, 1]


def test_a_folder_is_remembered_without_its_files(photos):
    storage.remember_input(photos.parents[1])
    before = set(storage._input_files)
    storage.remember_input(photos)
    assert storage._input_files == before
    with pytest.raises(mmlab.MmlabError, match="one of the inputs"):
        write_atomically(photos, b"")


@pytest.mark.parametrize(
    ("flag", "name"), [("--plot", "a.jpg"), ("--csv", "a.png"), ("--csv", "missing/a.csv")]
)
def test_a_wrong_name_is_refused_first(command, tmp_path, flag, name, no_slow_work):
    assert command("scan", tmp_path, "--model", "gemma3", flag, tmp_path / name)[0] == 2
    assert list(tmp_path.iterdir()) == []


def test_a_read_only_file_is_never_replaced(command, case, tmp_path, no_slow_work):
    target = tmp_path / "bug.md"
    target.write_text("old")
    target.chmod(0o444)
    assert "read-only" in command("verify", case, "--report", target)[1]
    with pytest.raises(mmlab.MmlabError, match="read-only"):
        write_atomically(target, b"new")
    assert target.read_text() == "old"


def test_nor_one_that_the_user_did_not_name(case, tmp_path, capsys):
    (tmp_path / "bug_no_gpu.py").write_text("mine")
    mmlab.report(mmlab.diagnose(case)).save(tmp_path / "bug.py")
    assert (tmp_path / "bug_no_gpu.py").read_text() == "mine"
    assert "bug_no_gpu.py exists" in capsys.readouterr().err


def test_a_report_does_not_replace_the_sweep_that_it_is_about(tmp_path):
    stored = Path(__file__).parents[1] / "formats" / "sweep-1.json"
    path = shutil.copyfile(stored, tmp_path / "runs.json")
    sweep = mmlab.open_sweep(path)
    with pytest.raises(mmlab.MmlabError, match="one of the inputs"):
        mmlab.report(sweep).save(path)
    assert sweep.save(path) == path


def test_saving_names_the_model_and_the_finding(case, tmp_path, capsys):
    mmlab.report(mmlab.diagnose(case)).save(tmp_path / "bug.md")
    assert "bug.md (meta-llama/Llama-Guard-4-12B: encoder-hang)" in capsys.readouterr().err


def test_a_photo_that_was_read_from_python_is_never_replaced(photos):
    mmlab.cost(photos, "gemma3")
    sweep = mmlab.open_sweep(Path(__file__).parents[1] / "formats" / "sweep-1.json")
    with pytest.raises(mmlab.MmlabError, match="one of the inputs"):
        sweep.save(photos)


def test_a_hard_link_that_the_user_did_not_name_keeps_its_contents(tmp_path):
    (tmp_path / "backup.md").write_text("old")
    os.link(tmp_path / "backup.md", tmp_path / "bug.md")
    write_atomically(tmp_path / "bug.md", b"new")
    assert [(tmp_path / name).read_text() for name in ("backup.md", "bug.md")] == ["old", "new"]


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe.md")
    with pytest.raises(mmlab.MmlabError, match="not a regular file"):
        write_atomically(tmp_path / "pipe.md", b"new")
    assert (tmp_path / "pipe.md").is_fifo()
