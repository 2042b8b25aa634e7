"""One request for each image size, timed to its first token."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from mmlab.core.case import Case
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError
from mmlab.core.media import Image
from mmlab.core.progress import Report
from mmlab.core.request import Request
from mmlab.generate.engines.base import Engine, Settings
from mmlab.generate.growth import Growth, Measurement
from mmlab.read.request import read_request
from mmlab.simulate.simulate import simulate


@contextmanager
def _peak_memory(device: str | None) -> Iterator[list[int]]:
    """Leaves in the list the most memory that the block added, if it runs in this process."""
    peak: list[int] = []
    if device == "cuda":
        import torch

        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield peak
        peak.append(torch.cuda.max_memory_allocated() - before)
    elif device == "cpu":
        process, done = psutil.Process(), threading.Event()
        samples = [process.memory_info().rss]

        def watch() -> None:
            while not done.wait(0.01):
                samples.append(process.memory_info().rss)

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield peak
        finally:
            done.set()
        peak.append(max(samples) - samples[0])
    else:
        yield peak


def _calculated(request: Request, deployment: Deployment) -> int | None:
    try:
        trace = simulate(Case(request, deployment), download=True).trace
    except MmlabError:
        return None
    return trace.total if trace and trace.tokenizer == "model" else None


def measure_growth(engine: Engine, images: tuple[Image, ...], text: str, report: Report) -> Growth:
    device = getattr(getattr(engine, "plan", None), "device", None)
    list(engine.run(read_request([{"role": "user", "content": text}]), [Settings(max_tokens=1)]))
    measurements = []
    for done, image in enumerate(images):
        report(f"Measuring {image}", done / len(images))
        request = read_request([{"role": "user", "content": [image, text]}])
        started = time.perf_counter()
        with _peak_memory(device) as peak:
            ((_, answer),) = engine.run(request, [Settings(temperature=0, max_tokens=1)])
        seconds = time.perf_counter() - started
        calculated = _calculated(request, engine.deployment)
        measurements.append(
            Measurement(
                *image.size,
                calculated,
                answer.prompt_tokens,
                seconds,
                max(peak, default=None),
                answer.error,
            )
        )
    return Growth(engine.basis, tuple(measurements))
