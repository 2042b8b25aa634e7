"""Each known upstream bug is found where its conditions hold, and nowhere else."""

import json
from pathlib import Path

import pytest

import mmlab
from mmlab.core.finding import CAUSES
from mmlab.core.flags import all_specs
from mmlab.core.media import Image
from mmlab.core.releases import RELEASES
from mmlab.core.request import user_turn
from mmlab.models.registry import all_families
from mmlab.simulate.known_bugs import Conditions, known_bugs

BUGS = known_bugs()
NAMES = [release.name for release in RELEASES]
PHOTO, LARGE = Image(640, 480), Image(3024, 4032)
LOOK = user_turn("Look", PHOTO)
GEMMA4 = "google/gemma-4-31B-it --max-num-batched-tokens 4096"
FINE = """--mm-processor-kwargs '{"max_soft_tokens": 1120}'"""
SCOUT, QWEN3 = "meta-llama/Llama-4-Scout-17B-16E-Instruct", "Qwen/Qwen3-VL-8B-Instruct"
QWEN2, QWEN25 = "Qwen/Qwen2-VL-7B-Instruct", "Qwen/Qwen2.5-VL-7B-Instruct"
QWEN35 = "Qwen/Qwen3.5-35B-A3B --enable-prefix-caching"


def words(count):
    return user_turn("word " * count)


# For each bug, a command and a request that meet it, and then near misses.
CASES = {
    "exif-rotation-ignored": [(QWEN2, user_turn(Image(640, 480, rotated=True))), (QWEN2, LOOK)],
    "gemma3-causal-images": [("gemma3-4b", LOOK), ("gemma3-4b", words(3))],
    "gemma4-causal-images": [(GEMMA4, LOOK), ("google/gemma-4-E4B-it", LOOK)],
    "gemma4-image-over-window": [
        (f"{GEMMA4} {FINE}", LOOK),
        (GEMMA4, LOOK),
        (f"google/gemma-4-E4B-it {FINE}", LOOK),
    ],
    "gemma4-thin-image": [(GEMMA4, user_turn(Image(900, 3))), (GEMMA4, user_turn(Image(900, 4)))],
    "gemma4-mixed-soft-tokens": [
        (GEMMA4, LOOK.with_options(mm_processor_kwargs={"max_soft_tokens": 560})),
        (GEMMA4, LOOK.with_options(mm_processor_kwargs={"max_soft_tokens": 280})),
    ],
    "llama4-qk-norm": [(SCOUT, LOOK), ("meta-llama/Llama-4-Maverick-17B-128E-Instruct", LOOK)],
    "llama4-temperature-tuning": [(SCOUT, words(40_000)), (SCOUT, words(3))],
    "llama4-long-prompt-on-v0": [
        (f"VLLM_USE_V1=0 vllm serve {SCOUT}", words(10_000)),
        (SCOUT, words(10_000)),
    ],
    "qwen2-tensor-parallel": [
        (f"{QWEN2} -tp 2", LOOK),
        (QWEN2, LOOK),
        (f"{QWEN25} -tp 2", LOOK),
        (f"{QWEN2} -tp 2 --mm-encoder-tp-mode data", LOOK),
    ],
    "qwen25-window-mask": [(QWEN25, LOOK), (QWEN2, LOOK)],
    "qwen3-deepstack-buffer": [(QWEN3, LOOK), (QWEN3, words(3))],
    "qwen3-deepstack-compiled": [(QWEN3, LOOK), (f"{QWEN3} --enforce-eager", LOOK)],
    "qwen35-two-images": [
        (QWEN35, user_turn(LARGE, LARGE, "Compare")),
        (QWEN35, user_turn(LARGE, PHOTO, "Compare")),
        (QWEN35, user_turn(LARGE, "word " * 3000, LARGE)),
        ("Qwen/Qwen3.5-35B-A3B", user_turn(LARGE, LARGE, "Compare")),
    ],
}


def diagnose(command, request, vllm):
    serve = command if "vllm serve" in command else f"vllm serve {command}"
    return mmlab.diagnose(request, serve=serve, vllm=vllm)


def found(name, command, request, vllm):
    findings = diagnose(command, request, vllm).findings
    return next((f for f in findings if f.source == BUGS[name].source), None)


@pytest.mark.parametrize("name", CASES)
def test_a_bug_is_found_only_in_its_releases_and_under_its_conditions(name):
    bug, (meets, *misses) = BUGS[name], CASES[name]
    for vllm in {bug.first, NAMES[NAMES.index(bug.fixed) - 1]}:
        finding = found(name, *meets, vllm)
        assert (finding.how, finding.code) == ("known bug", bug.code)
        assert f"fixed in {bug.fixed}" in finding.message
        assert bug.fixed in finding.fix
        assert ("It was reproduced" in finding.evidence) == bool(bug.reproduced)
    assert found(name, *meets, bug.fixed) is None
    assert [miss for miss in misses if found(name, *miss, bug.first)] == []


@pytest.mark.parametrize("name", BUGS)
def test_an_entry_names_only_what_exists(name):
    bug = BUGS[name]
    assert bug.source.startswith("https://github.com/")
    assert bug.code in CAUSES
    assert {bug.first, bug.fixed or bug.first} <= set(NAMES)
    assert set(bug.families) <= {family.key for family in all_families()}
    for key in (*bug.when, *(bug.unless or ()), *(bug.error_when or ())):
        is_condition = isinstance(getattr(Conditions, key, None), property)
        assert is_condition or key[2:].replace("-", "_") in all_specs()


def test_the_manual_links_every_bug():
    page = (Path(__file__).parents[2] / "docs" / "known-bugs.md").read_text("utf-8")
    assert [name for name, bug in BUGS.items() if bug.source not in page] == []


def test_an_image_over_the_window_is_an_error_only_for_the_model_without_an_encoder():
    def severity(size, vllm):
        command = f"google/gemma-4-{size}-it {FINE}"
        finding = found("gemma4-image-over-window", command, LOOK, vllm)
        return finding and finding.severity

    assert (severity("12B", "0.24.0"), severity("31B", "0.27.0")) == ("error", "warning")
    on_each_runner = [severity("26B-A4B", vllm) for vllm in ("0.24.0", "0.27.0", "0.29.0")]
    assert on_each_runner == ["warning", None, "warning"]


def test_two_photos_hang_until_prefix_caching_is_off():
    error = diagnose(QWEN35, user_turn(LARGE, LARGE), "0.19.1").errors[0]
    assert (error.code, error.outcome) == ("encoder-hang", "hang")
    assert "--no-enable-prefix-caching" in error.passing.deployment.command()
    apart = diagnose(QWEN35, user_turn(LARGE, "word " * 300, LARGE), "0.19.1")
    assert (apart.status, apart.findings[0].code) == ("warning", "encoder-hang")


def test_a_scan_lists_each_known_bug(tmp_path):
    body = LOOK.body(lambda image: "640x480")
    (tmp_path / "rows.jsonl").write_text(json.dumps(body))
    scan = mmlab.scan(tmp_path / "rows.jsonl", QWEN3, vllm="0.20.0")
    assert [finding.code for finding in scan.findings] == ["known-bug", "known-bug"]


def test_gemma_4_12b_needs_a_later_release_than_its_family():
    error = diagnose("google/gemma-4-12B-it", LOOK, "0.19.0").errors[0]
    assert (error.code, error.passing.deployment.vllm) == ("model-unsupported", "0.23.0")


def test_a_removed_field_withholds_the_tick():
    request = words(3).with_options(guided_json={"type": "object"})
    finding = diagnose("gemma3-4b", request, "0.35.0").findings[0]
    assert (finding.code, finding.severity) == ("field-ignored", "warning")
    assert diagnose("gemma3-4b", request, "0.11.2").status == "no fault found"


def test_images_count_four_bytes_a_pixel_against_the_decoded_limit():
    photos = [Image(8000, 6000)] * 4
    error = diagnose("gemma3-4b", user_turn(*photos), "0.33.0").errors[0]
    assert (error.code, "768 MB" in error.message) == ("media-too-large", True)
    assert not diagnose("gemma3-4b", user_turn(*photos[:3]), "0.33.0").errors
    assert not diagnose("gemma3-4b", user_turn(*photos), "0.32.0").errors
