"""The CPU time of a verdict, and of each figure as an explorer draws it, beside a bare plot."""

import io
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import PIL.Image
from matplotlib.figure import Figure

import mmlab
from mmlab.show import canvas
from mmlab.show.catalogue import blocks_of, plot_kinds

HANGING = {"vllm": "0.9.2", "gpu": "A100"}
SMALL_BUDGET = {"vllm": "0.11.0", "gpu": "A100", "mm_processor_kwargs": {"max_pixels": 460800}}


def milliseconds(work: Callable[[], object]) -> float:
    """The least CPU time of four runs, which other load on the machine changes least."""
    times = []
    for _ in range(4):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return 1e3 * min(times)


def bare_plot() -> None:
    figure = Figure(figsize=(9, 4.4))
    figure.subplots().plot([1, 2, 3])
    figure.savefig(io.BytesIO(), format="png")


def calls(photo: Path) -> dict[str, Callable[[], Any]]:
    chat = [{"role": "user", "content": [photo, "What is it?"]}]
    square = [{"role": "user", "content": [(1024, 1024), "What is it?"]}]
    photos = [photo, (641, 478), (1024, 1024), (3000, 2900)]
    diagnose = partial(mmlab.diagnose, square, **HANGING)
    return {
        "budget, four photos": partial(mmlab.budget, photos, "guard4", **HANGING),
        "budget, a video": partial(mmlab.budget, "1280x720x900@30", "qwen2-vl", **SMALL_BUDGET),
        "tokens, Gemma 3": partial(mmlab.tokens, chat, "gemma3", content_format="string"),
        "tokens, Guard 4": partial(mmlab.tokens, chat, "guard4"),
        "memory": partial(mmlab.memory, "guard4", gpu="A100", max_model_len=16384, images=photo),
        "diagnose, a hang": partial(diagnose, serve="vllm serve guard4 --max-model-len 16384"),
        "diagnose, a hang and a shortage of memory": partial(diagnose, serve="vllm serve guard4"),
    }


def verdict(call: Callable[[], Any]) -> None:
    blocks_of(call())


def picture(result: Any, kind: str) -> None:
    with canvas.without_frame():
        canvas.to_png(mmlab.plot(result, kind))


def main() -> None:
    bare = milliseconds(bare_plot)
    print(f"a bare plot: {bare:.0f} ms")
    with tempfile.TemporaryDirectory() as folder:
        photo = Path(folder, "photo.jpg")
        PIL.Image.effect_noise((4032, 3024), 20).convert("RGB").save(photo)
        for name, call in calls(photo).items():
            result = call()
            ratios = (
                f"{kind} {milliseconds(partial(picture, result, kind)) / bare:.1f}×"
                for kind in plot_kinds(result)
            )
            print(f"{name}: {milliseconds(partial(verdict, call)):.0f} ms; {', '.join(ratios)}")
