"""Answers that need no GPU or weights."""

import math
import os
from dataclasses import replace
from typing import Any

from mmlab.analysis.budget import Fit, fit_of
from mmlab.analysis.budget_map import SMALLEST_SIDE, BudgetMap, map_sizes
from mmlab.analysis.cost import Costs, costs_of
from mmlab.analysis.diagnose import Diagnosis, diagnose_case
from mmlab.analysis.newline_grid import NewlineGrid, survey_newlines
from mmlab.core import limits
from mmlab.core.case import spread
from mmlab.core.deployment import whole_number
from mmlab.core.errors import MmlabError
from mmlab.core.media import Image
from mmlab.core.request import user_turn
from mmlab.core.trace import Trace
from mmlab.diagnosis.fixes import workaround
from mmlab.diagnosis.verdict import judge
from mmlab.read.case import read_case
from mmlab.read.clips import read_media
from mmlab.simulate.simulate import require_counts, simulate
from mmlab.simulate.simulation import Simulation

ModelName = str | os.PathLike[str]


def simulate_media(
    images: Any, model: ModelName | None, text_tokens: int = 100, **settings: Any
) -> Simulation:
    """Simulate one prompt with these media, whose text is only counted."""
    media = read_media(images)
    if not media or not all(medium.known for medium in media):
        raise MmlabError(
            "Give each image or video as a file, or as a size such as 4000x3000 or 1280x720x32. "
            "URLs are not downloaded."
        )
    gaps = spread(whole_number(text_tokens, "text_tokens", least=0), len(media))
    case = read_case(user_turn(*media), model=model, **settings)
    if not case.deployment.model:
        raise MmlabError("Name the model, or give the serve command.")
    return require_counts(simulate(replace(case, gaps=gaps, knows_flags=True)))


def diagnose(
    request: Any = None,
    *,
    model: ModelName | None = None,
    serve: Any = None,
    vllm: str | None = None,
    transformers: str | None = None,
    gpu: str | None = None,
    log: Any = None,
    images: Any = None,
    fetch: bool = False,
    trust_remote_code: bool = False,
    symptom: str | None = None,
) -> Diagnosis:
    """Find what is wrong, worst first, each with a fix. Any one of the inputs is enough.

    `request`: a body or messages; or text, a file or a list of them, with any of a request, a
    Python script, a curl or serve command, a manifest, logs and collect_env, up to a whole issue.
    `serve`: a command, Kubernetes or YAML text or file, or an engine from `connect`.
    `log`: a log, a traceback or collect_env's output, as text, a file or a list of them.
    `images`: sizes or files for images that are only URLs; `fetch` downloads them instead.
    `symptom`: "hangs", "empty" or "repeats". The findings that fit it come first.

    >>> request = [{"role": "user", "content": ["What is this?", (1024, 1024)]}]
    >>> found = mmlab.diagnose(request, serve="vllm serve guard4", vllm="0.9.2", gpu="A100")
    >>> found.findings[0].code, found.findings[0].fix.partition(" Or")[0]
    ('encoder-hang', 'Serve with --max-num-batched-tokens 2467.')
    """
    case = read_case(
        request,
        model=model,
        serve=serve,
        log=log,
        images=images,
        fetch=fetch,
        forgiving=True,
        trust_remote_code=trust_remote_code,
        vllm=vllm,
        transformers=transformers,
        gpu=gpu,
    )
    return diagnose_case(replace(case, symptom=symptom or case.symptom))


def tokens(
    request: Any,
    model: ModelName | None = None,
    *,
    images: Any = None,
    vllm: str | None = None,
    content_format: str = "auto",
    interleave_mm_strings: bool = False,
    mm_processor_kwargs: dict[str, Any] | None = None,
    media_io_kwargs: dict[str, Any] | None = None,
    tokenizer: str = "auto",
    fix: str = "released",
    trust_remote_code: bool = False,
    **settings: Any,
) -> Trace:
    """Follow a request through vLLM's prompt stages, beside the Hugging Face processor.

    `request` is what `diagnose` takes, or a raw prompt with `images`. A serve command in it counts.
    `settings` are `serve`, `gpu`, `transformers` and vLLM's own flags.
    `tokenizer` is "model", "outline", or "auto": the model's own if it is available.
    `fix` is "released", "pr" (vLLM PR 17074) or "complete".

    >>> trace = mmlab.tokens("Look: <start_of_image>\\nWhat is it?", "gemma3", images=(640, 480))
    >>> trace.verdict, trace.cause
    ('error', 'newline-merge')
    """
    case = read_case(
        request,
        model=model,
        images=images,
        trust_remote_code=trust_remote_code,
        allow_prompt=True,
        vllm=vllm,
        content_format=content_format,
        interleave_mm_strings=interleave_mm_strings,
        mm_processor_kwargs=mm_processor_kwargs,
        media_io_kwargs=media_io_kwargs,
        **settings,
    )
    if case.request is None or not case.deployment.model:
        raise MmlabError(
            'Give a request and its model, as in mmlab.tokens(request, "google/gemma-3-4b-it").'
        )
    case.request.require_followed()
    case = replace(case, tokenizer=tokenizer, fix=fix)
    simulation = simulate(case, download=tokenizer != "outline", image_tokens=math.inf)
    trace = require_counts(simulation).trace
    if trace is None or not simulation.has_whole_trace:
        reason = f"The clips take over {limits.TRACED_TOKENS:,} tokens, too many to spell out."
        if simulation.stop and simulation.cause == "modality-unsupported":
            reason = simulation.stop.message
        raise MmlabError(f"{reason} mmlab.cost counts the tokens.")
    return replace(trace, findings=judge(simulation), workaround=workaround(simulation))


def newline_grid(
    model: ModelName, *, vllm: str | None = None, max_newlines: int = 6, tokenizer: str = "auto"
) -> NewlineGrid:
    """Find the verdict for each run of newlines beside an image, as released and with each fix.

    >>> grid = mmlab.newline_grid("gemma3", max_newlines=2)
    >>> grid.verdict("after", 1), grid.verdict("after", 1, fix="complete")
    ('error', 'same')
    """
    if whole_number(max_newlines, "max_newlines", least=0) > 64:
        raise MmlabError("max_newlines is at most 64.")
    case = replace(read_case(user_turn(Image(64, 64)), model=model, vllm=vllm), tokenizer=tokenizer)
    simulation = require_counts(simulate(case, download=tokenizer != "outline"))
    return survey_newlines(simulation, max_newlines)


def cost(
    images: Any,
    model: ModelName,
    *,
    vllm: str | None = None,
    transformers: str | None = None,
    mm_processor_kwargs: dict[str, Any] | None = None,
    media_io_kwargs: dict[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Costs:
    """Count the grid, embeddings and length of one image or a list: sizes, paths or Pillow images.

    A video is a file, or (width, height, frames). Audio is a file, or a length such as "30s".

    >>> print(mmlab.cost((7000, 4000), "guard4").summary)
    7000×4000: grid 3 × 5, 2304 embeddings + 18 bookkeeping = 2322 tokens
    >>> mmlab.cost("1280x720x32", "qwen2.5-vl").videos[0].embeddings
    19136
    """
    simulation = simulate_media(
        images,
        model,
        vllm=vllm,
        transformers=transformers,
        mm_processor_kwargs=mm_processor_kwargs,
        media_io_kwargs=media_io_kwargs,
        trust_remote_code=trust_remote_code,
    )
    for error in simulation.errors:
        if error.code == "flag-refused":  # costs have no verdict in which to say so
            raise MmlabError(f"{error.message} Leave it out, or choose another release.")
    return costs_of(simulation)


def budget(
    images: Any,
    model: ModelName | None = None,
    *,
    vllm: str | None = None,
    gpu: str | None = None,
    text_tokens: int = 100,
    **flags: Any,
) -> Fit:
    """Find whether a prompt with these images or videos runs, hangs or is rejected, and the fixes.

    `flags` are vLLM's own, such as max_num_batched_tokens, or `serve` with a whole command.

    >>> fit = mmlab.budget((1024, 1024), "guard4", vllm="0.9.2", gpu="A100")
    >>> fit.outcome, fit.charge, fit.budget, fit.flags
    ('hang', 2467, 2448, {'max_num_batched_tokens': 2467})
    """
    return fit_of(simulate_media(images, model, text_tokens, vllm=vllm, gpu=gpu, **flags))


def budget_map(
    model: ModelName | None = None,
    *,
    vllm: str | None = None,
    gpu: str | None = None,
    text_tokens: int = 100,
    max_side: int = 8192,
    points: int = 500,
    **flags: Any,
) -> BudgetMap:
    """Run `budget` for `points` × `points` sizes of up to `max_side` pixels a side.

    >>> sizes = mmlab.budget_map("guard4", vllm="0.9.2", gpu="A100", points=50)
    >>> sizes.lengths.shape, sizes.causes
    ((50, 50), (None, 'encoder-hang'))
    """
    if whole_number(points, "points", least=2) > limits.MAP_POINTS:
        raise MmlabError(f"points is at most {limits.MAP_POINTS:,}.")
    if whole_number(max_side, "max_side", least=2 * SMALLEST_SIDE) > limits.IMAGE_SIDE:
        raise MmlabError(f"max_side is at most {limits.IMAGE_SIDE:,}.")
    smallest = (SMALLEST_SIDE, SMALLEST_SIDE)
    simulation = simulate_media(smallest, model, text_tokens, vllm=vllm, gpu=gpu, **flags)
    return map_sizes(simulation, text_tokens, max_side, points, judge(simulation))
