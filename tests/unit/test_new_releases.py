"""The calculation against what was recorded from real releases, and the adding of a release."""

import json
from collections import Counter

import pytest

import mmlab
from mmlab.core.releases import NEWEST
from scripts import add_release, record_commands, release_changes

ROWS = record_commands.read_rows(record_commands.RANDOM)
GUARD = "vllm serve meta-llama/Llama-Guard-4-12B --max-model-len 8192"
SMALL_DUMMY = """--limit-mm-per-prompt '{"image": {"count": 1, "width": 512, "height": 512}}'"""
PHOTO = [{"role": "user", "content": ["Look", (1024, 1024)]}]
QWEN_32B = "vllm serve Qwen/Qwen3-VL-32B-Instruct --max-model-len 40000"


@pytest.mark.parametrize("vllm", record_commands.RANDOM_RELEASES)
def test_no_refused_random_command_has_a_tick_and_no_accepted_one_an_error(vllm):
    rows = [row for row in ROWS if row["vllm"] == vllm]
    assert Counter("only_listed" in row for row in rows) == {False: 300, True: 300}
    assert [row for row in rows if record_commands.mistake(row)] == []


def test_a_wrong_verdict_counts_as_a_mistake():
    row = {"vllm": NEWEST.name, "gpu": "H100", "command": GUARD}
    assert record_commands.mistake(row | {"error": "ValueError"}) == "tick"
    assert record_commands.mistake(row | {"command": f"{GUARD} -tp 3", "error": None}) == "error"


@pytest.mark.parametrize("vllm", json.loads(record_commands.DEFAULTS.read_text()))
def test_the_defaults_are_those_that_the_release_resolved(vllm):
    assert list(release_changes.wrong_defaults(vllm)) == []


def test_the_changes_name_a_new_flag_and_a_changed_default():
    assert "--release-weight-page-cache" in " ".join(release_changes.changes())
    lines = release_changes.differences("defaults", {"a": 0.92, "b": 1}, {"a": 1.0, "c": 1})
    assert list(lines) == [
        "defaults, new: c",
        "defaults, gone: b",
        "defaults, changed: a (0.92 → 1.0)",
    ]


def test_a_release_gets_its_block_once_and_an_old_one_is_refused(tmp_path, monkeypatch):
    table = tmp_path / "releases.toml"
    table.write_text(before := add_release.TABLE.read_text())
    monkeypatch.setattr(add_release, "TABLE", table)
    monkeypatch.setattr(add_release, "upload_date", lambda _: "2030-01-02")
    for _ in range(2):
        add_release.add_to_table("9.0.0")
    assert table.read_text().replace('[vllm."9.0.0"]\ndate = "2030-01-02"\n\n', "", 1) == before
    with pytest.raises(SystemExit, match="older than"):
        add_release.add_to_table("0.9.2")


def test_the_newest_releases_flag_exists_and_a_newer_release_is_named():
    command = f"{GUARD} --release-weight-page-cache"
    assert mmlab.diagnose(command, vllm="latest", gpu="H100").status == "no fault found"
    assert mmlab.diagnose(command, vllm="0.35.0", gpu="H100").codes == ("flag-refused",)
    newer = mmlab.diagnose(command, vllm="0.99.0", gpu="H100")
    assert newer.status == "not checked"
    assert all(words in newer.summary for words in ("0.99.0", "newer", "mmlab verify"))


def test_a_size_in_the_image_limit_shrinks_the_encoder_budget():
    given = {"serve": f"{GUARD} {SMALL_DUMMY}", "vllm": "0.35.0", "gpu": "A100"}
    (error,) = mmlab.diagnose(PHOTO, **given).errors
    assert (error.code, "2048" in error.message) == ("encoder-rejected", True)
    assert not mmlab.diagnose(PHOTO, serve=error.passing.deployment).errors
    assert not mmlab.diagnose(PHOTO, **given | {"serve": GUARD}).errors
    assert mmlab.diagnose(PHOTO, **given | {"vllm": "0.14.0"}).status == "not checked"


def test_a_pasted_rejection_is_explained_by_the_size_in_the_image_limit():
    log = (
        "ValueError: The decoder prompt contains a(n) image item with 2448 embedding tokens, which "
        "exceeds the pre-allocated encoder cache size 2048. Please reduce the input size or "
        "increase the encoder cache size by setting --limit-mm-per-prompt at startup."
    )
    given = {"serve": f"{GUARD} {SMALL_DUMMY}", "vllm": "0.35.0", "gpu": "A100", "log": log}
    for request in (PHOTO, None):
        error = mmlab.diagnose(request, **given).errors[0]
        assert error.code == "encoder-rejected"
        assert "width and height" in f"{error.message} {error.fix}"


def test_a_size_in_the_image_limit_lowers_qwens_memory_but_not_its_budget():
    serve = "vllm serve Qwen/Qwen2.5-VL-7B-Instruct --limit-mm-per-prompt.video 0"
    small = f"{serve} --limit-mm-per-prompt.image.width 512 --limit-mm-per-prompt.image.height 512"
    whole, shrunk = (mmlab.memory(serve=command, gpu="H100") for command in (serve, small))
    assert shrunk.encoder_peak_bytes < whole.encoder_peak_bytes / 10
    assert mmlab.budget((3000, 3000), serve=small, gpu="H100").status == "no fault found"


@pytest.mark.parametrize(
    ("vllm", "flags", "fits"),
    [
        ("0.33.0", "", False),
        ("0.34.0", "", True),
        ("0.36.0", "", True),
        ("0.36.0", "--no-enable-extensible-kv-cache", False),
        ("0.36.0", "--gpu-memory-utilization 0.92", False),
    ],
)
def test_the_extensible_kv_cache_takes_the_whole_gpu(vllm, flags, fits):
    assert mmlab.memory(serve=f"{QWEN_32B} {flags}", vllm=vllm, gpu="H100").fits == fits


def test_no_fix_lowers_the_default_utilization():
    layout = mmlab.memory(serve=QWEN_32B.replace("40000", "100000"), vllm="0.35.0", gpu="H100")
    assert layout.cures
    assert [cure for cure in layout.cures if "gpu_memory_utilization" in cure.flags] == []


def test_a_kv_cache_of_a_given_size_is_too_small_on_any_gpu():
    assert mmlab.diagnose(f"{GUARD} --kv-cache-memory-bytes 1G").codes[0] == "kv-cache-too-small"
    assert not mmlab.diagnose(f"{GUARD} --kv-cache-memory-bytes 2G").errors
