"""Measures prompt tokens, time and memory for each image size, beside the calculated tokens."""

import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import psutil

from mmlab.core.case import Case
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError
from mmlab.core.media import Image
from mmlab.core.messages import say
from mmlab.core.progress import Report
from mmlab.core.request import Request
from mmlab.core.result import Result
from mmlab.generate.engines.base import Engine, Generation
from mmlab.generate.engines.body import as_sent
from mmlab.generate.engines.settings import Settings
from mmlab.read.request import read_request
from mmlab.simulate.simulate import simulate


@dataclass(frozen=True)
class Measurement:
    width: int
    height: int
    calculated_tokens: int | None  # None if mmlab cannot calculate this model's tokens
    prompt_tokens: int | None
    seconds: float  # to the first token
    peak_bytes: int | None  # on top of the memory already in use; None on a server
    error: str | None = None
    image_tokens: int | None = None
    mm_processor_kwargs: dict[str, Any] = field(default_factory=dict)
    max_image_side: int | None = None


@dataclass(frozen=True)
class Growth(Result):
    measurements: tuple[Measurement, ...]

    @property
    def successful(self) -> list[Measurement]:
        return [size for size in self.measurements if size.prompt_tokens is not None]

    @property
    def summary(self) -> str:
        sizes = self.successful
        if not sizes:
            return say("growth.nothing-measured")
        tokens = [size.prompt_tokens or 0 for size in sizes]
        least, most = min(tokens), max(tokens)
        span = least if least == most else say("growth.range", least=least, most=most)
        if any(size.calculated_tokens is None for size in sizes):
            return say("growth.measured", tokens=span)
        equal = sum(size.calculated_tokens == size.prompt_tokens for size in sizes)
        return say("growth.compared", tokens=span, equal=equal, sizes=len(sizes))


def _with_peak_memory(
    device: str | None, generate: Callable[[], Generation]
) -> tuple[Generation, int | None]:
    """Return the answer, and the most memory that it added on this process's device."""
    if device is None:
        return generate(), None
    if device.startswith("cuda"):
        import torch

        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        answer = generate()
        return answer, torch.cuda.max_memory_allocated(device) - before
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        answer = generate()
    finally:
        done.set()
    return answer, max(samples) - samples[0]


def _calculated_tokens(request: Request, deployment: Deployment) -> int | None:
    try:
        trace = simulate(Case(request, deployment), download=True).trace
    except MmlabError:
        return None
    return trace.total if trace and trace.tokenizer == "model" else None


def _measure(engine: Engine, image: Image, text: str, resolution: Settings) -> Measurement:
    request = as_sent(read_request([{"role": "user", "content": [image, text]}]), resolution)
    first_token = partial(engine.run_one, request, Settings(temperature=0, max_tokens=1))
    started = time.perf_counter()
    answer, peak = _with_peak_memory(engine.device, first_token)
    seconds = time.perf_counter() - started
    # As a flag, since not every release takes the settings from a request.
    kwargs = engine.deployment.mm_processor_kwargs | request.processor_kwargs
    calculated = _calculated_tokens(
        request.without_options("mm_processor_kwargs"),
        replace(engine.deployment, mm_processor_kwargs=kwargs),
    )
    measured = Measurement(
        *image.size, calculated, answer.prompt_tokens, seconds, peak, answer.error
    )
    return replace(measured, image_tokens=answer.image_tokens, **resolution.resolution())


def measure_growth(
    engine: Engine, images: tuple[Image, ...], text: str, rows: list[Settings], report: Report
) -> Growth:
    warm_up = read_request([{"role": "user", "content": text}])
    engine.run_one(warm_up, Settings(max_tokens=1), lambda text, _: report(text, 0))
    measurements = []
    for done, (image, resolution) in enumerate(itertools.product(images, rows)):
        report(f"Measuring {image}", done / (len(images) * len(rows)))
        measurements.append(_measure(engine, image, text, resolution))
    return Growth(engine.basis, tuple(measurements))
