"""Answers that need no GPU or weights."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmlab.analysis.budget import Fit, fit_of
from mmlab.analysis.budget_map import SMALLEST_SIDE, BudgetMap, map_sizes
from mmlab.analysis.cost import Comparison, Costs, compare_models, costs_of
from mmlab.analysis.diagnose import Diagnosis, diagnose_case
from mmlab.analysis.newline_grid import NewlineGrid, survey_newlines
from mmlab.analysis.worst_case import WorstCase, find_worst_case
from mmlab.api.models import model_name
from mmlab.core import limits
from mmlab.core.case import spread
from mmlab.core.deployment import whole_number
from mmlab.core.errors import MmlabError
from mmlab.core.finding import SEVERITIES, finding
from mmlab.core.media import Image
from mmlab.core.request import user_turn
from mmlab.core.trace import Trace
from mmlab.diagnosis.fixes import workaround
from mmlab.diagnosis.verdict import judge
from mmlab.models.registry import all_families
from mmlab.read.case import read_case
from mmlab.read.images import read_image
from mmlab.read.media import read_media
from mmlab.simulate.simulate import require_counts, simulate
from mmlab.simulate.simulation import Simulation

ModelName = Any  # a hub id, a short name, a folder, a processor or an engine
NO_MODEL = "Name the model, or give the serve command."
_PROBE_SECONDS = 2


def _simulate_media(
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
    case = read_case(user_turn(*media), model=model_name(model), **settings)
    if not case.deployment.model:
        raise MmlabError(NO_MODEL)
    return require_counts(simulate(replace(case, gaps=gaps, knows_flags=True)))


def _with_server_state(diagnosis: Diagnosis, engine: Any) -> Diagnosis:
    """Add what a probe finds, since no calculation shows that a running server is stuck."""
    from mmlab.api.probe import probe  # slow to import

    try:
        measured = probe(engine, seconds=_PROBE_SECONDS, progress=False).findings
    except MmlabError as error:
        measured = (finding("server-unreachable", error.args[0], how="measured"),)
    findings = sorted(
        (*measured, *diagnosis.findings), key=lambda finding: SEVERITIES.index(finding.severity)
    )
    return replace(diagnosis, findings=tuple(findings))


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
    """Find out what is wrong with a request or a deployment, and how to fix it.

    The findings are ranked with the worst first. Any one of these inputs is enough:

    - `request`: a request body or a list of messages. It can also be text, a file or a list of
      them, holding a Python script, a curl or serve command, a manifest, a log or a whole issue.
    - `serve`: a `vllm serve` command, a YAML config or Kubernetes manifest (as text or a file),
      or an engine from `connect`. Its server is then probed with two requests for one token.
    - `log`: a log, a traceback or collect_env's output, as text, a file or a list of them.

    If the request has image URLs, pass their sizes or files as `images`, or `fetch=True` to
    download them. If you see no error, set `symptom` to "hangs", "empty" or "repeats", and the
    findings that fit it come first.

    >>> request = [{"role": "user", "content": ["What is this?", (1024, 1024)]}]
    >>> diagnosis = mmlab.diagnose(request, serve="vllm serve guard4", vllm="0.9.2", gpu="A100")
    >>> worst = diagnosis.findings[0]
    >>> worst.code
    'encoder-hang'
    >>> worst.fix  # doctest: +ELLIPSIS
    'Serve with --max-num-batched-tokens 2467. Or...'
    """
    case = read_case(
        request,
        model=model_name(model),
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
    diagnosis = diagnose_case(replace(case, symptom=symptom or case.symptom))
    return _with_server_state(diagnosis, serve) if getattr(serve, "is_server", False) else diagnosis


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
    """Show how vLLM turns a request into token ids, and compare them with the processor's.

    `request` is anything that `diagnose` takes, or a raw prompt with `images`. If it includes a
    serve command, that command's flags are used. You can also pass `serve`, `gpu`, `transformers`
    and any vLLM flag as keywords.

    `tokenizer` is "model" for the model's own, "outline" for a built-in one that needs no download,
    or "auto" to use the model's own if it is available. `fix` chooses how Gemma 3's newlines are
    handled: "released" (as vLLM does), "pr" (with vLLM PR 17074) or "complete" (mmlab's patch).

    >>> trace = mmlab.tokens("Look: <start_of_image>\\nWhat is it?", "gemma3", images=(640, 480))
    >>> trace.verdict, trace.cause
    ('error', 'newline-merge')
    """
    case = read_case(
        request,
        model=model_name(model),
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
    """Check which runs of newlines next to an image break the prompt.

    Up to `max_newlines` are tried before, after and between images, with each `fix` of `tokens`.

    >>> grid = mmlab.newline_grid("gemma3", max_newlines=2)
    >>> grid.verdict("after", 1), grid.verdict("after", 1, fix="complete")
    ('error', 'same')
    """
    if whole_number(max_newlines, "max_newlines", least=0) > 64:
        raise MmlabError("max_newlines is at most 64.")
    case = replace(
        read_case(user_turn(Image(64, 64)), model=model_name(model), vllm=vllm), tokenizer=tokenizer
    )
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
    """Count the tokens that images, videos or audio clips take in a model's prompt.

    Pass one item or a list. An image is a (width, height), a file or a Pillow image. A video is a
    (width, height, frames) or a file. Audio is a duration such as "30s", or a file.

    >>> print(mmlab.cost((7000, 4000), "guard4").summary)
    7000×4000: grid 3 × 5, 2304 embeddings + 18 bookkeeping = 2322 tokens
    >>> mmlab.cost("1280x720x32", "qwen2.5-vl").videos[0].embeddings
    19136
    """
    simulation = _simulate_media(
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
    """Check whether a prompt with these images or videos runs, hangs or is rejected.

    Pass vLLM's flags as keywords, such as max_num_batched_tokens, or a whole command as `serve`.
    If the prompt fails, the result has the smallest `flags` and the `nearest_sizes` that work.

    >>> fit = mmlab.budget((1024, 1024), "guard4", vllm="0.9.2", gpu="A100")
    >>> fit.outcome, fit.charge, fit.budget, fit.flags
    ('hang', 2467, 2448, {'max_num_batched_tokens': 2467})
    """
    return fit_of(_simulate_media(images, model, text_tokens, vllm=vllm, gpu=gpu, **flags))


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
    """Check which image sizes run, hang or are rejected, as `budget` does for one size.

    The map has `points` widths and `points` heights, each of up to `max_side` pixels.

    >>> size_map = mmlab.budget_map("guard4", vllm="0.9.2", gpu="A100", points=50)
    >>> size_map.lengths.shape, size_map.causes
    ((50, 50), (None, 'encoder-hang'))
    """
    if whole_number(points, "points", least=2) > limits.MAP_POINTS:
        raise MmlabError(f"points is at most {limits.MAP_POINTS:,}.")
    if whole_number(max_side, "max_side", least=2 * SMALLEST_SIDE) > limits.IMAGE_SIDE:
        raise MmlabError(f"max_side is at most {limits.IMAGE_SIDE:,}.")
    smallest = (SMALLEST_SIDE, SMALLEST_SIDE)
    simulation = _simulate_media(smallest, model, text_tokens, vllm=vllm, gpu=gpu, **flags)
    return map_sizes(simulation, text_tokens, max_side, points, judge(simulation))


def worst_case(
    model: ModelName, *, vllm: str | None = None, gpu: str | None = None, **flags: Any
) -> WorstCase:
    """Check whether any image costs more tokens than vLLM's profiler expects.

    If one does, the result's `fit` is the failing case, which you can pass to `verify` or `report`.

    >>> worst = mmlab.worst_case("mistral-small-3", vllm="0.9.2", gpu="A100")
    >>> worst.charge, worst.profiled, worst.fit.outcome
    (3080, 3025, 'hang')
    """
    return find_worst_case(_simulate_media((64, 64), model, vllm=vllm, gpu=gpu, **flags))


def compare(
    models: Sequence[ModelName] | None = None,
    *,
    shape: tuple[int, int] = (4, 3),
    vllm: str | None = None,
) -> Comparison:
    """Compare how the token count grows with the image size in several models.

    By default, one model of each family is compared. `shape` is the images' aspect ratio.

    >>> [curve.lengths[-1] for curve in mmlab.compare(["gemma3", "guard4"]).curves]
    [260, 1887]
    """
    names = [models] if isinstance(models, (str, os.PathLike)) else models
    names = names or [family.examples()[0] for family in all_families()]
    servers = [_simulate_media((64, 64), name, vllm=vllm).server for name in names]
    return compare_models(servers, read_image(shape).size)
