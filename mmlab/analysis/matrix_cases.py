"""The release matrix's requests with a video, each with the releases whose rules it pins."""

from dataclasses import replace
from typing import Any

from mmlab.core.case import Case
from mmlab.core.deployment import Deployment
from mmlab.core.media import Image, Video
from mmlab.core.request import Message, Part, Request, user_turn
from mmlab.core.samples import shipped

_QWEN_2 = "Qwen/Qwen2-VL-7B-Instruct"
_QWEN_3 = "Qwen/Qwen3-VL-8B-Instruct"
_FILE = Video(160, 90, 375, 25.0)


def _on_video(
    model: str, video: Video, options: dict[str, Any] | None = None, **flags: Any
) -> Case:
    request = user_turn(video, "Look", **options or {})
    flags.setdefault("max_model_len", 20000)
    return Case(request, Deployment(model, gpu="A100", **flags))


def _sampled(**settings: Any) -> dict[str, Any]:
    return {"media_io_kwargs": {"video": settings}}


VIDEO_CASES = {
    "Qwen2-VL: 64 frames, small max_pixels": (
        _on_video(
            _QWEN_2,
            Video(480, 270, 64, 2.0),
            mm_processor_kwargs={"max_pixels": 100_352},
            max_num_batched_tokens=2048,
            **_sampled(num_frames=64),
        ),
        "0.9.2 0.11.0 0.11.1 0.17.0 0.18.0 0.24.0 0.26.0 0.32.0 0.33.0 0.35.0",
    ),
    "Qwen3-VL: video file, fps 1": (
        _on_video(_QWEN_3, _FILE, **_sampled(num_frames=20, fps=1)),
        "0.11.1 0.24.0 0.35.0",
    ),
    "Qwen3-VL: video file, transformers 4.57.1": (
        _on_video(_QWEN_3, _FILE, transformers="4.57.1", **_sampled(num_frames=20, fps=1)),
        "0.11.0",
    ),
    "Qwen3-VL: video file, frames by request": (
        _on_video(_QWEN_3, _FILE, _sampled(num_frames=6)),
        "0.17.0 0.18.0 0.24.0",
    ),
    "Qwen3-VL: video, size": (
        _on_video(
            _QWEN_3,
            Video(320, 180, 8),
            mm_processor_kwargs={"size": {"shortest_edge": 4096, "longest_edge": 40_000_000}},
            limit_mm_per_prompt={"image": 0},
        ),
        "0.17.0",
    ),
    "Qwen3-VL: video, max_pixels": (
        _on_video(_QWEN_3, Video(320, 180, 8), mm_processor_kwargs={"max_pixels": 200_000}),
        "0.24.0 0.26.0 0.35.0",
    ),
    "Qwen3-VL: video, a large max_pixels": (
        _on_video(
            _QWEN_3,
            Video(320, 180, 8),
            mm_processor_kwargs={"max_pixels": 40_000_000},
            limit_mm_per_prompt={"image": 0},
        ),
        "0.32.0",
    ),
    "Qwen3-VL: one frame": (_on_video(_QWEN_3, Video(320, 180, 1)), "0.18.0 0.24.0"),
    "Qwen3-VL: 30 frames of 4K": (_on_video(_QWEN_3, Video(3840, 2160, 30, 2.0)), "0.33.0"),
    "Qwen3-VL: 136 frames, a large size": (
        _on_video(
            _QWEN_3,
            Video(1280, 720, 136),
            mm_processor_kwargs={"size": {"shortest_edge": 4096, "longest_edge": 200_000_000}},
            max_model_len=100_000,
        ),
        "0.35.0",
    ),
}


GEMMA, GUARD = "google/gemma-3-4b-it", "meta-llama/Llama-Guard-4-12B"
GEMMA_1B, GEMMA_4 = "google/gemma-3-1b-it", "google/gemma-4-26B-A4B-it"
QWEN, QWEN_3 = "Qwen/Qwen2.5-VL-7B-Instruct", "Qwen/Qwen3-VL-8B-Instruct"
PIXTRAL, QWEN_2 = "mistral-community/pixtral-12b", "Qwen/Qwen2-VL-7B-Instruct"
LLAVA = str(shipped("data") / "llava-next-stand-in")

_MARKER, _SMALL, _SQUARE = "<start_of_image>", Image(64, 48), Image(1024, 1024)
_TEXT, _LOOK = user_turn("Look"), user_turn("Look", _SMALL)
_MORE_TILES = user_turn("Look", Image(1680, 1680), mm_processor_kwargs={"max_patches": 25})
_CROPS = user_turn("Look", Image(1200, 300), mm_processor_kwargs={"do_pan_and_scan": True})
_DEVELOPER = Request((Message("developer", (Part("text", "Be brief."),)), *_TEXT.messages))
_SMALLER_QWEN = {"max_pixels": 1_003_520}


def _on(model: str, request: Request, gpu: str = "A100", **flags: Any) -> Case:
    return Case(request, Deployment(model, gpu=gpu, **flags))


def _look(width: int, height: int) -> Request:
    return user_turn("Look", Image(width, height))


def _asking(**fields: Any) -> Case:
    return _on(GEMMA, user_turn("Look", **fields))


def _raw(prompt: str) -> Case:
    images = (Part("image", image=_SMALL),) * max(1, prompt.count(_MARKER))
    return _on(GEMMA, Request(prompt=prompt, attached=images))


# Run on every release of the matrix.
CASES = {
    "Gemma 3: string format": _on(GEMMA, _LOOK, content_format="string"),
    "Gemma 3: lone image, string": _on(GEMMA, user_turn(_SMALL), content_format="string"),
    "Gemma 3: openai format": _on(GEMMA, _LOOK),
    "Gemma 3: 3 newlines before": _raw(f"Look\n\n\n{_MARKER}here"),
    "Gemma 3: adjacent images": _raw(f"Look{_MARKER}{_MARKER}here"),
    "Gemma 3: foreign marker": _raw("Look <image> here"),
    "Gemma 3: crops, batch 1024": _on(
        GEMMA,
        _look(1200, 300),
        max_num_batched_tokens=1024,
        mm_processor_kwargs={"do_pan_and_scan": True},
    ),
    "Gemma 3: batch 256": _on(GEMMA, _LOOK, max_num_batched_tokens=256, max_num_seqs=8),
    "Guard 4: 4000×4000, A100": _on(GUARD, _look(4000, 4000)),
    "Guard 4: 7000×4000, A100": _on(GUARD, _look(7000, 4000)),
    "Guard 4: 1024×1024, H100": _on(GUARD, _look(1024, 1024), gpu="H100"),
    "Guard 4: 1024×1024, B200": _on(GUARD, _look(1024, 1024), gpu="B200"),
    "Guard 4: over max_model_len": _on(GUARD, _look(1024, 1024), max_model_len=2000),
    "Gemma 3: --dtype half": _on(GEMMA, _TEXT, dtype="half"),
    "Gemma 3: T4, default dtype": _on(GEMMA, _TEXT, gpu="T4"),
    "Gemma 3 1B: T4, default dtype": _on(GEMMA_1B, _TEXT, gpu="T4"),
    "Gemma 3: transformers 4.53.1": _on(GEMMA, _TEXT, transformers="4.53.1"),
    "Qwen2.5-VL: 300×20": _on(
        QWEN, _look(300, 20), max_model_len=4000, mm_processor_kwargs=_SMALLER_QWEN
    ),
    "Qwen2.5-VL: 1120×896, batch 1024": _on(
        QWEN,
        _look(1120, 896),
        max_model_len=4000,
        max_num_batched_tokens=1024,
        mm_processor_kwargs=_SMALLER_QWEN,
        limit_mm_per_prompt={"video": 0},
    ),
    "LLaVA-NeXT (no formula): 672×672": _on(LLAVA, _look(672, 672)),
}

# Run only on both sides of the rule changes that each pins, since it shows nothing else.
EDGE_CASES = {
    "Gemma 3: crops by request": (
        _on(GEMMA, _CROPS, max_num_batched_tokens=1024),
        "0.15.0 0.16.0 0.19.0 0.20.0 0.30.0 0.31.0",
    ),
    "Gemma 3: crops, trusted": (
        _on(GEMMA, _CROPS, max_num_batched_tokens=1024, trust_request_mm_kwargs=True),
        "0.30.0 0.31.0 0.35.0",
    ),
    "Guard 4: 25 tiles by request": (
        _on(GUARD, _MORE_TILES),
        "0.9.2 0.20.0 0.30.0",
    ),
    "Guard 4: 25 tiles, trusted": (
        _on(GUARD, _MORE_TILES, trust_request_mm_kwargs=True),
        "0.31.0 0.34.0 0.35.0",
    ),
    "Guard 4: --encoder-cache-size": (_on(GUARD, _LOOK, encoder_cache_size=4096), "0.34.0 0.35.0"),
    "Guard 4: EXIF rotation": (
        _on(GUARD, user_turn("Look", Image(700, 300, rotated=True))),
        "0.23.0 0.24.0",
    ),
    "Gemma 3: A100 80 GB": (_on(GEMMA, _LOOK, gpu="A100 80GB"), "0.8.4 0.8.5 0.8.5.post1 0.9.0"),
    "Gemma 3: GB10": (_on(GEMMA, _LOOK, gpu="GB10"), "0.32.0 0.33.0"),
    "Gemma 3: batch 512": (_on(GEMMA, _LOOK, max_num_batched_tokens=512), "0.8.3 0.8.4"),
    "Gemma 3: batch 128": (_on(GEMMA, _TEXT, max_num_batched_tokens=128), "0.10.0 0.10.1"),
    "Gemma 3: --dtype float32": (_on(GEMMA, _LOOK, dtype="float32"), "0.9.1 0.9.2"),
    "Gemma 3: VLLM_USE_V1=0": (_on(GEMMA, _LOOK, use_v1=False), "0.10.2 0.11.0 0.11.1"),
    "Gemma 3: one short sequence": (
        _on(GEMMA, _LOOK, max_num_seqs=1, max_model_len=1000),
        "0.11.0 0.11.1",
    ),
    "Gemma 3: no chunked prefill": (
        _on(GEMMA, _LOOK, enable_chunked_prefill=False, max_num_batched_tokens=2048),
        "0.11.0 0.11.1",
    ),
    "Gemma 3: --performance-mode": (
        _on(GEMMA, _LOOK, performance_mode="throughput"),
        "0.16.0 0.17.0",
    ),
    "Gemma 3: interleaved strings": (
        _on(GEMMA, _LOOK, content_format="string", interleave_mm_strings=True),
        "0.9.2 0.10.0",
    ),
    "Gemma 3: developer role": (_on(GEMMA, _DEVELOPER), "0.22.0 0.23.0"),
    "Gemma 3: max_tokens fills the context": (
        _on(GEMMA, replace(_TEXT, options={"max_tokens": 1000}), max_model_len=1000),
        "0.31.0 0.32.0",
    ),
    "Gemma 3: repetition_penalty 3": (_asking(repetition_penalty=3), "0.8.3 0.8.4"),
    "Gemma 3: top_k 0": (_asking(top_k=0), "0.8.5.post1 0.9.0"),
    "Gemma 3: no tools in the list": (_asking(tools=[]), "0.19.0 0.20.0 0.33.0 0.34.0"),
    "Gemma 3: temperature 3": (_asking(temperature=3), "0.23.0 0.24.0"),
    "Gemma 3: tool_choice alone": (_asking(tool_choice="auto"), "0.34.0 0.35.0"),
    "Gemma 3: beyond its own context": (_on(GEMMA, _TEXT, max_model_len=200_000), "0.8.0 0.35.0"),
    "Gemma 4: default flags": (_on(GEMMA_4, _LOOK), "0.20.0 0.21.0 0.22.0"),
    "Gemma 4: transformers 5.5.0": (_on(GEMMA_4, _LOOK, transformers="5.5.0"), "0.19.0"),
    "Gemma 4: 1120 soft tokens": (
        _on(
            GEMMA_4,
            _TEXT,
            max_num_batched_tokens=1024,
            mm_processor_kwargs={"max_soft_tokens": 1120},
            limit_mm_per_prompt={"video": 0},
        ),
        "0.20.0 0.21.0",
    ),
    "Gemma 4: 4100×8": (_on(GEMMA_4, _look(4100, 8), gpu="H100"), "0.20.0 0.21.0"),
    "Pixtral: string format": (
        _on(PIXTRAL, _LOOK, content_format="string", max_model_len=8192),
        "0.9.1 0.9.2",
    ),
    "Qwen2-VL: lone image, string": (
        _on(QWEN_2, user_turn(_SMALL), content_format="string"),
        "0.15.0 0.16.0",
    ),
    "Qwen2.5-VL: long context": (
        _on(QWEN, _LOOK, max_model_len=20000, mm_processor_kwargs=_SMALLER_QWEN),
        "0.10.2 0.11.0",
    ),
    "Qwen3-VL: default flags": (_on(QWEN_3, _LOOK, max_model_len=20000), "0.12.0 0.13.0"),
    "Qwen3-VL: transformers 4.57.1": (
        _on(QWEN_3, _LOOK, max_model_len=20000, transformers="4.57.1"),
        "0.11.0",
    ),
    "Qwen3.5: default flags": (_on("Qwen/Qwen3.5-9B", _LOOK, max_model_len=20000), "0.17.0"),
    **VIDEO_CASES,
}
