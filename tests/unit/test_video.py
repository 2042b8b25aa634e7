"""Videos through the calculation. Real processors and releases check its numbers elsewhere."""

import http.server
import json
import threading
from functools import partial

import pytest

import mmlab
from mmlab.analysis.budget import with_charts
from mmlab.cli import main
from tests.support.clips import write_video
from tests.support.figures import flaws

QWEN_2 = "vllm serve Qwen/Qwen2-VL-7B-Instruct --mm-processor-kwargs.max_pixels 460800"
MANY_FRAMES = f"""{QWEN_2} --media-io-kwargs '{{"video": {{"num_frames": 256}}}}'"""
ON_A100 = {"gpu": "A100 80GB", "vllm": "0.11.0"}
SMALL_BUDGET = {"mm_processor_kwargs": {"max_pixels": 460800}, **ON_A100}


def chat(url, kind="video_url", **options):
    parts = [{"type": kind, kind: {"url": url}}, {"type": "text", "text": "Summarise the clip."}]
    return {"messages": [{"role": "user", "content": parts}], **options}


def test_the_public_hang_is_foreseen_without_the_video_and_its_cure_holds_for_any():
    found = mmlab.diagnose(chat("https://example.invalid/a.mp4"), serve=MANY_FRAMES, **ON_A100)
    first = found.findings[0]
    assert (first.code, first.severity) == ("encoder-hang", "warning")
    assert '"num_frames": 14' in first.fix
    for size in ("3840x2160x90000@60", "640x360x40@10"):
        assert not mmlab.diagnose(chat(size), serve=first.passing.deployment).errors


@pytest.mark.parametrize(
    ("vllm", "code", "setting"),
    [
        ("0.11.0", "encoder-hang", "num_frames"),
        ("0.20.0", "encoder-rejected", "num_frames"),
        ("0.35.0", "encoder-rejected", "max_frames"),
    ],
)
def test_each_cure_for_a_long_video_is_the_last_that_works(vllm, code, setting):
    def outcome(size, **flags):
        return mmlab.budget(size, "qwen2-vl", **SMALL_BUDGET | {"vllm": vllm}, **flags).outcome

    (found,) = mmlab.diagnose(
        chat("1280x720x60@2"), serve=MANY_FRAMES, vllm=vllm, gpu="A100"
    ).errors
    assert found.code == code
    assert "scale the video down to" in found.fix
    frames = found.passing.deployment.media_io_kwargs["video"][setting]
    assert outcome("1280x720x60@2", media_io_kwargs={"video": {setting: frames}}) == "ok"
    assert outcome("1280x720x60@2", media_io_kwargs={"video": {setting: frames + 2}}) != "ok"


def test_the_map_has_its_edge_where_the_verdict_changes():
    fit = mmlab.budget("1000x600x90", "qwen2-vl", **SMALL_BUDGET)
    plane = with_charts(fit).video_map
    for size, most in zip(plane.sizes, plane.most_frames, strict=True):
        outcomes = [
            mmlab.budget((*size, n), "qwen2-vl", **SMALL_BUDGET).outcome for n in (most, most + 1)
        ]
        assert outcomes == ["ok", "hang"]
    for kind in (None, "scheduler", "releases"):
        assert flaws(mmlab.plot(fit, kind)) == []
    assert list(mmlab.table(fit)["frames"]) == [90]


def test_a_limit_in_bytes_is_named_and_its_variable_is_read():
    request, serve = chat("1920x1080x3000@30"), "vllm serve qwen3-vl --max-model-len 32768"
    (found,) = mmlab.diagnose(request, serve=serve, vllm="0.33.0", gpu="H100").errors
    assert (found.code, "1,244 MB" in found.message) == ("media-too-large", True)
    lifted = f"VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES=2000000000 {serve}"
    assert not mmlab.diagnose(request, serve=lifted, vllm="0.33.0", gpu="H100").errors


def test_a_refused_video_hides_no_other_fault():
    request = [{"role": "user", "content": [(64, 64, 4), (1024, 1024), "Look"]}]
    found = mmlab.diagnose(request, model="guard4", vllm="0.9.2", gpu="A100 80GB")
    assert {each.code for each in found.errors} == {"modality-unsupported", "encoder-hang"}
    assert all(each.passing for each in found.errors)
    with pytest.raises(mmlab.MmlabError, match="takes no video"):
        mmlab.cost("64x64x4", "gemma3")


def test_videos_have_their_own_limit():
    serve = """vllm serve qwen2.5-vl --limit-mm-per-prompt '{"video": 0}'"""
    (found,) = mmlab.diagnose(chat("64x64x4"), serve=serve, gpu="H100").errors
    assert found.passing.deployment.limit_mm_per_prompt == {"video": 1}


def test_a_video_in_an_image_part_is_a_finding():
    found = mmlab.diagnose(chat("data:video/mp4;base64,AAAA", "image_url"), model="qwen2.5-vl")
    assert (found.codes[0], "video_url" in found.findings[0].fix) == ("media-unreadable", True)


@pytest.mark.parametrize(
    ("request_", "serve", "words"),
    [
        (chat("64x64x4"), "gemma4", "request's video"),
        (chat("3s", "audio_url"), "google/gemma-4-E4B-it", "request's audio"),
        (chat("64x64x9@3"), "qwen3-vl --media-io-kwargs.video.video_backend mine", "video_backend"),
        (chat("64x64x4"), "qwen3-vl --video-pruning-rate 0.5", "pruning"),
        (
            chat("64x64x4", tools=[{"type": "function", "function": {"name": "f"}}]),
            "qwen3-vl --enable-auto-tool-choice --tool-call-parser hermes",
            "request's tools",
        ),
    ],
)
def test_what_is_not_counted_shows_in_the_headline(request_, serve, words):
    found = mmlab.diagnose(request_, serve=f"vllm serve {serve}", vllm="0.35.0", gpu="H200")
    assert (found.status, words in found.summary) == ("not checked", True)


def test_the_command_counts_sizes_and_files(tmp_path, capsys):
    path = write_video(tmp_path / "clip.mp4", 112, 84, 100, 10)
    words = ["cost", "qwen2.5-vl", "1280", "x", "720", "x", "32", str(path), "64x64", "--json"]
    assert main([*words, "--vllm", "0.11.0"]) == 0
    printed = json.loads(capsys.readouterr().out)
    rows = [(each["frames"], each["embeddings"], each["length"]) for each in printed["videos"]]
    assert rows == [(32, 19136, 19136), (32, 192, 192)]
    assert len(printed["images"]) == 1


def test_a_scan_takes_videos_beside_images(tmp_path):
    write_video(tmp_path / "short.mp4", 64, 48, 8)
    write_video(tmp_path / "long.MKV", 640, 360, 40)
    (tmp_path / "broken.mp4").write_bytes(b"\0" * 100)
    found = mmlab.scan(tmp_path, serve=QWEN_2, **ON_A100)
    assert found.counts == {"ok": 1, "encoder-hang": 1, "unreadable": 1}
    assert found.flags == {"max_num_batched_tokens": 16 * 23 * 13}


def test_a_video_is_fetched_when_asked(tmp_path):
    write_video(tmp_path / "a.mp4", 64, 48, 8)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        request = chat(f"http://127.0.0.1:{server.server_port}/a.mp4")
        found = mmlab.diagnose(request, model="qwen3-vl", fetch=True)
    assert found.request.videos[0].size == (64, 48, 8)


def test_a_report_keeps_a_videos_size_and_not_its_name(tmp_path):
    path = write_video(tmp_path / "holiday.mp4", 640, 360, 40)
    found = mmlab.diagnose(chat(str(path)), serve=QWEN_2, **ON_A100)
    saved = mmlab.report(found).save(tmp_path / "report.json")
    assert "holiday" not in saved.read_text()
    fit = mmlab.open_report(saved).results[0].fit
    assert fit.cost.frames == 32
    assert fit.video_map.most_frames == with_charts(found).fit.video_map.most_frames


def test_the_explorer_follows_its_controls():
    explorer = mmlab.explore(mmlab.budget("1280x720x900@30", "qwen2-vl", **SMALL_BUDGET))
    assert explorer.result.outcome == "hang"
    explorer.controls["media_io_kwargs"].value = '{"video": {"num_frames": 14}}'
    assert explorer.result.outcome == "ok"
    explorer.controls["video"].value = "1280x720x16"
    assert (explorer.result.outcome, explorer.result.cost.frames) == ("hang", 16)


@pytest.mark.parametrize("vllm", ["0.9.1", "0.11.0", "0.20.0", "0.35.0"])
@pytest.mark.parametrize(
    "media",
    [["1280x720x900@30"], ["1280x720x64"], ["1280x720x64@jpeg"], ["640x480", "1280x720x900@30"]],
)
def test_every_fix_for_a_video_is_accepted_as_data_and_as_printed(media, vllm):
    settings = {"gpu": "A100 80GB", "vllm": vllm}
    fit = mmlab.budget(media, serve=QWEN_2, **settings)
    assert fit.outcome != "ok"
    assert len(fit.video_fixes) == 2
    for fix, printed in zip(fit.video_fixes, fit.video_cures, strict=True):
        changed = fit.deployment.changed(**fix.flags or {})
        assert mmlab.budget(fix.media or media, serve=changed).outcome == "ok", fix
        if fix.flags:
            command = f"{QWEN_2} {printed.removeprefix('serve with ')}"
            assert mmlab.budget(media, serve=command, **settings).outcome == "ok", printed
    command = f"{QWEN_2} {fit.deployment.spell(fit.flags)}"
    assert mmlab.budget(media, serve=command, **settings).outcome == "ok"


def test_an_overwritten_file_gets_a_new_verdict(tmp_path):
    path = tmp_path / "clip.mp4"
    for size in ((64, 48), (128, 96)):
        write_video(path, *size, 8)
        assert mmlab.budget(path, "qwen2-vl").clips[0].size == (*size, 8)
