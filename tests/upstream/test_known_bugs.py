"""The known bugs and limits that can be shown without a GPU, on real vLLM and transformers."""

import shutil

import PIL.Image
import pytest

import mmlab
from mmlab.core.deployment import Deployment
from mmlab.core.media import Image
from mmlab.core.request import user_turn
from mmlab.read.request import read_request
from mmlab.real import session
from tests.support.clips import video_chat

# The harness has no linear-attention layers, so this turns on what the scheduler does for them.
ALIGNED_CHUNKS = """
_build_unaligned_scheduler = _build_scheduler

def _build_scheduler(config):
    scheduler = _build_unaligned_scheduler(config)
    scheduler.need_mamba_block_aligned_split = True
    return scheduler

_BLOCK = 528
"""


def verify(request, **deployment):
    return mmlab.verify(request, serve=Deployment(**deployment), progress=False)


def test_qwen2s_loader_takes_the_frames_that_its_processor_does():
    import transformers
    from transformers.video_utils import VideoMetadata

    processor = transformers.Qwen2VLVideoProcessor()
    for frames in range(8, 500):
        taken = processor.sample_frames(VideoMetadata(frames, fps=24), fps=2)
        cost = mmlab.cost(f"640x360x{frames}@24", "qwen2-vl", vllm="0.35.0").videos[0]
        assert cost.loaded_frames == len(taken), frames


@pytest.mark.parametrize("size", [(640, 480), (900, 3), (37, 2000)])
def test_gemma_4_12b_has_the_formula_of_its_family(size):
    import transformers

    output = transformers.Gemma4UnifiedImageProcessor()(PIL.Image.new("RGB", size))
    cost = mmlab.cost(size, "google/gemma-4-12B-it").images[0]
    assert cost.embeddings == output["num_soft_tokens_per_image"][0]


@pytest.mark.slow
def test_0_20_0_places_more_tokens_for_a_thin_image_than_the_processor_makes():
    import transformers

    run = verify(user_turn(Image(900, 3)), model="gemma4", vllm="0.20.0", gpu="H100")
    output = transformers.Gemma4ImageProcessor()(PIL.Image.new("RGB", (900, 3)))
    assert (run.measured.ids.count(258880), output["num_soft_tokens_per_image"][0]) == (289, 280)
    assert (run.agrees, run.errors[0].code) == (True, "placeholder-mismatch")


@pytest.mark.slow
@pytest.mark.parametrize(("vllm", "outcome"), [("0.19.0", "hang"), ("0.29.0", "ok")])
def test_aligned_chunks_hang_on_two_images_over_the_cache(vllm, outcome, tmp_path, monkeypatch):
    harness = shutil.copytree(session.HARNESS, tmp_path / "harness")
    with (harness / "engine_core.py").open("a") as file:
        file.write(ALIGNED_CHUNKS)
    monkeypatch.setattr(session, "HARNESS", harness)
    deployment = {
        "model": "qwen3.5",
        "vllm": vllm,
        "max_model_len": 8192,
        "max_num_batched_tokens": 2048,
        "mm_processor_kwargs": {"max_pixels": 1_572_864},
        "limit_mm_per_prompt": {"video": 0},
    }
    session.WARM.close()
    try:
        large = verify(user_turn(Image(1200, 1200), Image(1200, 1100), "Compare"), **deployment)
        small = verify(user_turn(Image(1200, 1200), Image(640, 480), "Compare"), **deployment)
    finally:
        session.WARM.close()
    assert (large.measured.outcome, small.measured.outcome) == (outcome, "ok")


@pytest.mark.slow
def test_0_35_0_agrees_on_decoded_bytes_an_extra_frame_and_gemma_4_12b():
    images, needed = user_turn(Image(640, 480), Image(320, 240)), 4 * (640 * 480 + 320 * 240)
    runs = [
        verify(images, model="gemma3", vllm="0.35.0", max_decode_bytes=needed - 1),
        verify(images, model="gemma3", vllm="0.35.0", max_decode_bytes=needed),
        verify(read_request(video_chat("112x84x367@24")), model="qwen2-vl", vllm="0.35.0"),
        verify(images, model="google/gemma-4-12B-it", vllm="0.35.0"),
    ]
    assert [(run.outcome, run.agrees) for run in runs] == [("rejected", True), *[("ok", True)] * 3]
