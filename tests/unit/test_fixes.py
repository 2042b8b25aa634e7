"""Fixes that hold beyond the one request, and faults that raise no error."""

import base64
import io
import json
import random

import PIL.Image
import pytest

import mmlab

GEMMA, GUARD = "google/gemma-3-4b-it", "meta-llama/Llama-Guard-4-12B"
QWEN = "Qwen/Qwen2.5-VL-7B-Instruct"
NEW = {"vllm": "0.35.0", "gpu": "H100"}


def chat(*content, **options):
    return {"messages": [{"role": "user", "content": [*content, "Look."]}], **options}


def address(url):
    return {"type": "image_url", "image_url": {"url": url}}


def noisy(kind):
    buffer = io.BytesIO()
    PIL.Image.frombytes("L", (200, 200), random.Random(1).randbytes(40_000)).save(buffer, kind)
    return buffer.getvalue()


def test_a_higher_limit_holds_the_largest_image_and_the_cheap_way_works():
    serve = f"vllm serve {QWEN} --max-model-len 2048"
    first = mmlab.diagnose(chat((1920, 1080), max_tokens=300), serve=serve, **NEW).findings[0]
    assert first.code == "context-overflow"
    assert first.passing.deployment.max_model_len >= 16384 + 300
    cheap = f"{serve} {first.fix.partition('detail, serve with ')[2].removesuffix('.')}"
    assert "max_pixels" in cheap
    assert not mmlab.diagnose(chat((5000, 5000), max_tokens=300), serve=cheap, **NEW).errors


def test_the_cheap_way_is_offered_beside_another_fault():
    serve = f"vllm serve {QWEN} --max-model-len 2048 --limit-mm-per-prompt.image 1"
    found = mmlab.diagnose(chat((1920, 1080), (1920, 1080)), serve=serve, **NEW)
    fixes = {each.code: each.fix for each in found.findings}
    assert "too-many-images" in fixes
    assert "max_pixels" in fixes["context-overflow"]


def test_a_higher_batch_holds_the_largest_image():
    serve = f"vllm serve {GUARD} --disable-chunked-mm-input --max-num-batched-tokens 2448"
    given = {"vllm": "0.9.2", "gpu": "A100"}
    first = mmlab.diagnose(chat((336, 5376)), serve=serve, **given).findings[0]
    assert first.code == "encoder-hang"
    assert not mmlab.diagnose(chat((4000, 4000)), serve=first.passing.deployment, **given).errors


def test_no_cure_passes_the_models_own_context():
    log = "ValueError: The decoder prompt (length 163270) is longer than the maximum model length of 128000."
    fix = mmlab.diagnose(model=QWEN, log=log).findings[0].fix
    assert ("--max-model-len" in fix, "max_pixels" in fix, "fps" in fix) == (False, True, True)


def test_a_scans_limit_leaves_room_for_the_answer(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        json.dumps(chat("3000x3000", max_tokens=10)).replace(
            '"3000x3000"', json.dumps(address("3000x3000"))
        )
    )
    found = mmlab.scan(tmp_path / "a.jsonl", serve=f"vllm serve {QWEN} --max-model-len 4096", **NEW)
    assert found.flags["max_model_len"] >= found.problems[0].total_tokens + 10


@pytest.mark.parametrize(
    ("model", "content", "severity"),
    [
        ("google/gemma-4-E4B-it", [(640, 480)], "error"),
        ("google/gemma-4-E4B-it", [], "warning"),
        (QWEN, [(640, 480)], "warning"),
        (f"{QWEN}-AWQ", [(640, 480)], None),
    ],
)
def test_float16(model, content, severity):
    found = mmlab.diagnose(chat(*content), serve=f"vllm serve {model} --dtype half", **NEW)
    assert {e.code: e.severity for e in found.findings}.get("float16-overflow") == severity


@pytest.mark.parametrize(
    ("flags", "codes"),
    [
        ("", ["media-not-allowed"]),
        ("--allowed-local-media-path /data/in", ["media-not-allowed"]),
        ("--allowed-local-media-path /data/", []),
    ],
)
def test_a_file_address_needs_its_flag(flags, codes):
    request = chat(address("file:///data/inbox/a.png"))
    found = mmlab.diagnose(request, serve=f"vllm serve {GEMMA} {flags}", **NEW)
    assert [each.code for each in found.errors] == codes
    assert all("path /data/inbox" in e.passing.deployment.command() for e in found.errors)


def test_bytes_that_the_server_cannot_decode():
    def codes(url):
        return [e.code for e in mmlab.diagnose(chat(address(url)), model=GEMMA, **NEW).errors]

    def inline(data):
        return f"data:image/jpeg;base64,{base64.b64encode(data).decode()}"

    assert codes(inline(noisy("JPEG")[:3000])) == ["media-unreadable"]
    assert codes("https://example.com/clip.mp4?a=1") == ["media-unreadable"]
    assert codes(inline(noisy("JPEG") + b"a phone's own data after the picture")) == []


def test_gemma3_with_no_versions_gets_a_folded_hint():
    found = mmlab.diagnose(chat(), model=GEMMA, gpu="L4")
    hint = found.findings[found.codes.index("attention-config")]
    assert (hint.hypothetical, found.status) == (True, "no fault found")
    assert "0.9.x with transformers 4.53.0" in hint.message
    assert "With another GPU, release or image" in mmlab.text(found)


def test_what_happened_comes_before_what_would_or_might():
    log = "ValueError: Cannot load local files without `--allowed-local-media-path`."
    found = mmlab.diagnose(serve=f"vllm serve {GEMMA} --max-model-len 200k", log=log)
    assert found.codes[:2] == ("media-not-allowed", "max-model-len-too-large")
    assert found.findings[-1].hypothetical


def test_what_was_given_is_not_asked_for():
    for given in ({"vllm": "0.6.3", "gpu": "A100"}, {"vllm": "0.35.0", "gpu": "MI300X"}):
        asked = " ".join(mmlab.diagnose(chat(), model=GEMMA, **given).sharpen)
        assert ("GPU" in asked, "request" in asked) == (False, False)


def test_a_scan_names_damaged_files_and_goes_on(tmp_path):
    avif = noisy("AVIF")
    files = {
        "whole.jpg": noisy("JPEG"),
        "truncated.jpg": noisy("JPEG")[:3000],
        "truncated.png": noisy("PNG")[:3000],
        "damaged.avif": avif.replace(b"pitm\0\0\0\0\0\1", b"pitm\0\0\0\0\0\7"),
    }
    (tmp_path / "images").mkdir()
    for name, data in files.items():
        (tmp_path / "images" / name).write_bytes(data)
    found = mmlab.scan(tmp_path / "images", GEMMA, csv=tmp_path / "rows.csv")
    assert found.counts == {"unreadable": 3, "ok": 1}
    assert len((tmp_path / "rows.csv").read_text().splitlines()) == 5


@pytest.mark.parametrize(
    ("symptom", "given", "code"),
    [
        ("repeats", {"model": GEMMA, "gpu": "L4"}, "attention-config"),
        ("empty", {"model": GEMMA, "gpu": "L4"}, "float16-overflow"),
        ("hangs", {"model": GUARD}, "encoder-hang"),
        ("repeats", {"request": chat(temperature=0), "model": GEMMA, **NEW}, "not-checked"),
        ("hangs", {"request": chat(), "model": GEMMA, **NEW}, "not-checked"),
        ("empty", {}, "not-checked"),
    ],
)
def test_a_symptom_ranks_its_causes_and_is_never_an_all_clear(symptom, given, code):
    found = mmlab.diagnose(symptom=symptom, **given)
    assert (found.findings[0].code, found.status) == (code, "not checked")


def test_a_release_from_before_the_model_is_a_fault():
    found = mmlab.diagnose(model="Qwen/Qwen3-VL-8B-Instruct", vllm="0.10.2")
    assert (found.status, found.findings[0].fix) == ("fault", "Upgrade to vLLM 0.11.0 or later.")


@pytest.mark.parametrize(
    "url", ["/srv/photos/a.jpg", base64.b64encode(noisy("PNG")).decode()], ids=["path", "base64"]
)
def test_an_image_url_that_is_no_address_is_the_fault(url):
    found = mmlab.diagnose(json.dumps(chat(address(url))), model=GEMMA, **NEW)
    assert [each.code for each in found.errors] == ["media-not-allowed"]
