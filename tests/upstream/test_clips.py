"""Videos, sounds and tools against the real processors and templates."""

import random
import subprocess
import warnings

import numpy as np
import pytest
import transformers as t
from transformers.video_utils import VideoMetadata

import mmlab
from mmlab.read.media import read_video
from tests.support import assets, families
from tests.support.clips import write_sound, write_video
from tests.upstream.test_families import real_processor

SMOL_VIDEO = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
QUICK = {"do_rescale": False, "do_normalize": False, "resample": 0}  # none changes a count
WRAPPED = "<|vision_start|><|video_pad|><|vision_end|>"


def qwen_processor(model):
    """transformers' own classes, with the model's published settings."""
    tokenizer, _ = families.tokenizer_with(
        "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"
    )
    if model == "qwen2.5-vl":
        videos = t.Qwen2VLVideoProcessor(size={"shortest_edge": 3136, "longest_edge": 12845056})
        return t.Qwen2_5_VLProcessor(t.Qwen2VLImageProcessor(), tokenizer, videos)
    videos = t.Qwen3VLVideoProcessor(size={"shortest_edge": 4096, "longest_edge": 25165824})
    return t.Qwen3VLProcessor(t.Qwen2VLImageProcessor(patch_size=16), tokenizer, videos)


def processed(processor, text, size, /, **kwargs):
    """The ids for these frames, 2 a second; none where the processor refuses them."""
    width, height, frames = size
    metadata = VideoMetadata(frames, fps=2.0, duration=frames / 2, frames_indices=[*range(frames)])
    video = np.zeros((frames, height, width, 3), np.uint8)
    given = {"video_metadata": [metadata], "do_sample_frames": False, "add_special_tokens": False}
    try:
        with warnings.catch_warnings(action="ignore"):
            output = processor(
                text=[text], videos=[video], input_data_format="channels_last", **given, **kwargs
            )
    except ValueError:
        return []
    return [int(token) for token in output["input_ids"][0]]


def random_sizes(seed, count, pixels):
    chance, sizes = random.Random(seed), [(4100, 20, 2), (20, 20, 3), (64, 64, 1), (32, 32, 420)]
    while len(sizes) < count:
        size = (
            *(round(2 ** chance.uniform(4, 10.5)) for _ in "wh"),
            round(2 ** chance.uniform(0, 7)),
        )
        if np.prod(size) < pixels:
            sizes.append(size)
    return sizes


@pytest.mark.parametrize("model", ["qwen2.5-vl", "qwen3-vl"])
@pytest.mark.parametrize(
    ("kwargs", "count"),
    [
        ({}, 80),
        ({"size": {"shortest_edge": 50_000, "longest_edge": 150_000}}, 60),
        ({"cap_pixels_per_frame": True, "max_video_tokens": 100}, 30),
    ],
)
def test_qwens_formula_equals_its_processor(model, kwargs, count):
    processor, sizes = qwen_processor(model), random_sizes(count, count, 3e6)
    pad = processor.tokenizer.convert_tokens_to_ids("<|video_pad|>")
    costs = mmlab.cost(sizes, model, mm_processor_kwargs=kwargs).videos
    for size, cost in zip(sizes, costs, strict=True):
        ids = processed(processor, "<|video_pad|>", size, **kwargs, **QUICK)
        assert (cost.embeddings, cost.length) == (ids.count(pad), len(ids)), size
    assert any(cost.error for cost in costs)


def test_qwen3_scales_a_video_beyond_its_own_pixels_as_its_processor_does():
    ids = processed(qwen_processor("qwen3-vl"), WRAPPED, (1280, 720, 33), **QUICK)
    assert mmlab.cost("1280x720x33", "qwen3-vl").videos[0].length == len(ids) < 17 * 40 * 22


@pytest.mark.parametrize("before", ["Look\n", "Look "])
def test_a_trace_holds_the_processors_ids_for_a_video_beside_an_image(tmp_path, before):
    processor = qwen_processor("qwen3-vl")
    processor.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_vl"}')
    prompt = f"{before}{WRAPPED} and <|vision_start|><|image_pad|><|vision_end|>?"
    trace = mmlab.tokens(prompt, tmp_path, images=[(96, 64, 45), (70, 90)])
    image = np.zeros((90, 70, 3), np.uint8)
    assert list(trace.reference_ids) == processed(processor, prompt, (96, 64, 45), images=[image])
    assert trace.verdict == ("same" if before == "Look\n" else "differs")
    (video,), (picture,) = trace.clip_ranges, trace.ranges
    assert trace.pieces[trace.ids[video.offset + video.length]] == " and"
    assert trace.pieces[trace.ids[picture.offset - 1]] == "<|vision_start|>"


@pytest.mark.parametrize(
    ("size", "fps"), [((320, 240, 100), 24), ((90, 160, 9), 30), ((64, 48, 30), 4)]
)
def test_smolvlm2_counts_a_real_file_as_its_processor_does(tmp_path, size, fps):
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(SMOL_VIDEO, allow_patterns=["*.json", "*.txt"])
    except Exception as error:
        assets.unavailable(SMOL_VIDEO, error)
    path, processor = (
        write_video(tmp_path / "a.mp4", *size, fps),
        t.AutoProcessor.from_pretrained(folder),
    )
    frames, metadata = t.video_utils.load_video(str(path), backend="pyav")
    output = processor(
        text=["<video>"], videos=[frames], video_metadata=[metadata], do_sample_frames=True, **QUICK
    )
    ids = [int(token) for token in output["input_ids"][0]]
    (cost,) = mmlab.cost(path, SMOL_VIDEO).videos
    assert (cost.embeddings, cost.length) == (ids.count(processor.image_token_id), len(ids))
    assert cost.frames == len(output["pixel_values"][0])
    chat = [{"role": "user", "content": [path, "What happens?"]}]
    assert mmlab.diagnose(chat, model=SMOL_VIDEO).codes[0] == "modality-unsupported"


@pytest.mark.parametrize("name", ["llava_onevision", "internvl", "glm4v"])
def test_a_model_without_a_formula_counts_video_with_its_processor(tmp_path, name):
    processor, _ = families.write(name, tmp_path)
    ids = processed(processor, processor.video_token, (200, 120, 6))
    (cost,) = mmlab.cost((200, 120, 6), tmp_path).videos
    assert cost.length == len(ids) >= cost.embeddings > len(ids) / 2
    chat = [{"role": "user", "content": [(200, 120, 6), "Look"]}]
    assert "not-checked" in mmlab.diagnose(chat, model=tmp_path).codes


def test_a_model_that_only_hears_counts_a_sound_with_its_processor(tmp_path):
    tokenizer, number = families.tokenizer_with("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>")
    processor = t.Qwen2AudioProcessor(t.WhisperFeatureExtractor(feature_size=128), tokenizer)
    processor.save_pretrained(tmp_path)
    t.Qwen2AudioConfig(audio_token_index=number("<|AUDIO|>")).save_pretrained(tmp_path)
    sound = write_sound(tmp_path / "a.wav", 7.3, rate=44100)
    chat = [
        {
            "role": "user",
            "content": [{"type": "audio", "audio": str(sound)}, {"type": "text", "text": "Who?"}],
        }
    ]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    samples = np.zeros(round(7.3 * 16000), np.float32)
    ids = processor(text=[text], audio=[samples], sampling_rate=16000)["input_ids"][0]
    assert list(mmlab.tokens(chat, tmp_path).ids) == list(ids)
    assert mmlab.cost(sound, tmp_path).audio[0].embeddings == list(ids).count(number("<|AUDIO|>"))
    found = mmlab.diagnose(chat, serve=f"vllm serve {tmp_path} --max-model-len 150")
    assert found.codes[0] == "context-overflow"


def test_a_files_header_gives_what_vllms_decoder_reads(tmp_path):
    paths = [
        write_video(tmp_path / "ntsc.mp4", 96, 64, 100, 30000 / 1001, "libx264"),
        write_video(tmp_path / "phone.mov", 96, 64, 31, 24, rotation=270),
        write_video(tmp_path / "a.mkv", 50, 30, 77, 12.5),
        write_video(tmp_path / "a.webm", 64, 64, 45, 30, "libvpx"),
        write_video(tmp_path / "a.avi", 64, 48, 1, 15),
    ]
    script = (
        "import sys, cv2\n"
        "for file in map(cv2.VideoCapture, sys.argv[1:]):\n"
        "    frames, fps = file.get(cv2.CAP_PROP_FRAME_COUNT), file.get(cv2.CAP_PROP_FPS)\n"
        "    print(*file.read()[1].shape[1::-1], frames, fps)"
    )
    command = [assets.real_vllm("0.36.0").python, "-c", script, *paths]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    for video, line in zip(map(read_video, paths), lines, strict=True):
        assert (*video.size, video.fps) == pytest.approx(tuple(map(float, line.split()))), (
            video.name
        )


def test_gemma_4_has_a_formula_for_images_and_its_processor_for_clips(tmp_path):
    processor = real_processor("gemma4", tmp_path)
    processor.save_pretrained(tmp_path)
    t.Gemma4Config(audio_config={}).save_pretrained(tmp_path)
    costs = mmlab.cost([(200, 120, 4), "2.5s"], tmp_path)
    assert costs.videos[0].length == len(processed(processor, processor.video_token, (200, 120, 4)))
    sound = processor(
        text=["<|audio|>"], audio=[np.zeros(40000, np.float32)], add_special_tokens=False
    )
    assert costs.audio[0].length == len(sound["input_ids"][0]) > 2


def test_qwen3s_max_pixels_replaces_a_larger_limit_for_video_and_the_result_says_so():
    """vLLM passes max_pixels on as the video processor's size, which the matrix has runs of."""
    size, under_default = (1920, 1080, 20), 4096**2 - 1  # the default is that of images
    processor, lengths = qwen_processor("qwen3-vl"), []
    for kwargs in ({}, {"max_pixels": under_default}):
        edges = {"shortest_edge": 4096, "longest_edge": kwargs.get("max_pixels", 25165824)}
        costs = mmlab.cost(size, "qwen3-vl", mm_processor_kwargs=kwargs)
        lengths.append(len(processed(processor, "<|video_pad|>", size, size=edges, **QUICK)))
        assert costs.videos[0].length == lengths[-1]
        assert ("replace the default of 25,165,824" in mmlab.text(costs)) == bool(kwargs)
    assert lengths == [12040, 8060]
