"""Videos and sounds, as users have them."""

import base64
import io

import numpy as np
import PIL.Image
import pytest

from mmlab import MmlabError
from mmlab.core.media import Audio, Video
from mmlab.read.media import read_audio, read_media, read_medium, read_video
from mmlab.read.request import read_request
from tests.support.clips import write_sound, write_video


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {}),
        ("a.MOV", "mpeg4", {}),
        ("a.avi", "mpeg4", {}),
        ("a.mkv", "mpeg4", {}),
        ("a.ts", "libx264", {}),
        ("a.flv", "flv", {}),
        ("streamed.webm", "libvpx", {"live": "1"}),
        ("fragments.mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
    ],
)
def test_a_file_gives_its_size_in_every_container(tmp_path, name, codec, options):
    path = write_video(tmp_path / name, 96, 64, 75, 25, codec, **options)
    video = read_medium(path)
    assert (video.size, video.fps, video.name) == ((96, 64, 75), 25, name)
    inline = read_video(f"data:video/mp4;base64,{base64.b64encode(path.read_bytes()).decode()}")
    assert inline.size_only() == video.size_only() == read_video(video.spelled)


def test_a_phone_video_is_upright(tmp_path):
    assert read_video(write_video(tmp_path / "a.mp4", 96, 64, 5, rotation=90)).size == (64, 96, 5)


def test_sizes_arrays_and_lists_of_frames_agree():
    frames = np.zeros((6, 48, 64, 3), np.uint8)
    forms = [(64, 48, 6), "64x48x6", " 64 × 48 × 6", frames, frames.transpose(0, 3, 1, 2)]
    assert set(read_media(forms)) == {Video(64, 48, 6)}
    pictures = [PIL.Image.fromarray(frame) for frame in frames]
    for form in (pictures, list(frames), (frames, {"fps": 2})):
        assert read_request({"prompt": "a", "multi_modal_data": {"video": form}}).videos == (
            Video(64, 48, 6),
        )
    pictures[0].save(file := io.BytesIO(), "JPEG")
    stills = ",".join([base64.b64encode(file.getvalue()).decode()] * 6)
    assert read_video(f"data:video/jpeg;base64,{stills}") == Video(64, 48, 6, stills=True)


def test_a_request_keeps_its_clips_and_tool_calls_through_its_body(tmp_path):
    sound = base64.b64encode(write_sound(tmp_path / "a.wav", 1.5).read_bytes()).decode()
    parts = [
        {"type": "video_url", "video_url": {"url": "https://example.invalid/a.mp4"}},
        {"type": "input_audio", "input_audio": {"data": sound, "format": "wav"}},
        {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA..."}},
    ]
    calls = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
    chat = [{"role": "user", "content": parts}, {"role": "assistant", "tool_calls": calls}]
    assert [each.known for each in read_request(chat).media] == [False, True, False]
    request = read_request(chat, ["64x48x900@29.97", (8, 8, 2)])
    again = read_request(request.body(str))
    assert again.media == (Video(64, 48, 900, 29.97), Audio(1.5), Video(8, 8, 2))
    assert again.messages[1].extra == {"tool_calls": calls}


@pytest.mark.parametrize("name", ["a.mp4", "faststart.mp4", "a.mkv"])
def test_half_a_file_is_refused(tmp_path, name):
    options = {"movflags": "faststart"} if "fast" in name else {}
    data = write_video(tmp_path / name, 96, 64, 300, **options).read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) // 2])
    with pytest.raises(MmlabError, match=f"Cannot read {name} as video: .*cut short"):
        read_video(tmp_path / name)


def test_what_is_no_video_is_named(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "page.mp4").write_text("<html>Sign in</html>")
    write_video(tmp_path / "real.mp4", 32, 32, 2)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.mp4\n")
    with (tmp_path / "huge.mp4").open("wb") as file:
        file.truncate(5 * 2**30)
    for source, words in [
        (tmp_path / "empty.mp4", "it is empty"),
        (tmp_path / "page.mp4", "of another kind"),
        (tmp_path / "list.mp4", "of another kind"),
        (tmp_path / "huge.mp4", "limit of 4 GiB"),
        (tmp_path / "lost.mp4", "neither a file nor a size"),
        (write_sound(tmp_path / "a.wav", 1), "holds no video"),
        ("640x480x0", "not a video size"),
        ("640x480x8@0", "frame rate"),
        ((640, 480), "not a video"),
    ]:
        with pytest.raises(MmlabError, match=words):
            read_video(source)
    with pytest.raises(MmlabError, match="holds no audio"):
        read_audio(tmp_path / "real.mp4")
