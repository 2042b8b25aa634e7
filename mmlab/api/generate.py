"""Engines, and the experiments that run on them."""

import importlib.metadata
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmlab.analysis.budget import fit_of
from mmlab.core.case import Case, spread
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError, require
from mmlab.core.gpus import local_gpu
from mmlab.core.progress import Report, reporting
from mmlab.core.releases import installable
from mmlab.core.request import Request
from mmlab.core.result import Basis
from mmlab.core.samples import sample
from mmlab.generate.engines.base import Engine
from mmlab.generate.engines.body import read_body
from mmlab.generate.engines.recorded import RecordedEngine, open_tape
from mmlab.generate.growth import Growth
from mmlab.generate.guard import Classification, Classifications
from mmlab.generate.outputs import Outputs, read_output
from mmlab.generate.run_growth import measure_growth
from mmlab.generate.run_guard import is_batch, run_guard
from mmlab.generate.run_sweep import plan_sweep, read_prompts
from mmlab.generate.run_triage import run_triage
from mmlab.generate.sweep import Sweep
from mmlab.generate.triage import Triage
from mmlab.models.registry import full_name
from mmlab.read.generations import read_record, read_rows
from mmlab.read.images import read_images
from mmlab.simulate.simulate import require_counts, simulate

_GEMMA = "google/gemma-3-4b-it"
_STAND_INS = {
    False: "HuggingFaceTB/SmolLM2-135M-Instruct",
    True: "HuggingFaceTB/SmolVLM-256M-Instruct",
}


def _load(
    model: str, device: str, dtype: str, quantization: str | None, progress: bool, *notes: str
) -> Engine:
    require("torch", "transformers")
    require("transformers", "transformers")
    from mmlab.generate.engines import loading
    from mmlab.generate.engines.decoding import Decoder
    from mmlab.generate.engines.local import Loaded, LocalEngine
    from mmlab.generate.engines.plan import make_plan

    hardware, config = loading.find_hardware(device), loading.read_config(model)
    plan = make_plan(loading.shape_of(model, config), hardware, dtype, quantization)
    if progress:
        print(plan, flush=True)
    weights, processor = loading.load_weights(plan, config, progress)
    return LocalEngine(Loaded(Decoder(weights), processor), plan, notes)


def load(
    model: str | os.PathLike[str],
    *,
    device: str = "auto",
    dtype: str = "auto",
    quantization: str | None = "auto",
    progress: bool = True,
) -> Engine:
    """A model in this process, through transformers. It prints its plan before it downloads.

    >>> with mmlab.load("HuggingFaceTB/SmolLM2-135M-Instruct", progress=False) as engine:
    ...     engine.generate("The capital of France is", temperature=0, max_tokens=2).text
    ' Paris.'
    """
    return _load(full_name(model), device, dtype, quantization, progress)


def replay(path: str | os.PathLike[str] | None = None) -> Engine:
    """An engine that answers from a recording: by default, that of the repetition notebook.

    >>> mmlab.replay().basis.how
    'recorded'
    """
    return RecordedEngine(open_tape(path or sample("repetition-lab.json")))


def best_engine(*, images: bool = False) -> Engine:
    """Gemma 3 with a GPU and access; else a small open stand-in; else, for text, a recording.

    >>> engine = mmlab.best_engine()  # doctest: +ELLIPSIS
    Gemma 3 was left out: ...
    >>> engine.basis.model
    'HuggingFaceTB/SmolLM2-135M-Instruct (stand-in)'
    >>> engine.close()
    """
    try:
        return _load(_GEMMA, "cuda", "auto", "auto", True)
    except MmlabError as error:
        why = f"Gemma 3 was left out: {error}"
    print(why)
    try:
        note = "A small open model stands in for Gemma 3; these are not Gemma's outputs."
        return _load(_STAND_INS[images], "auto", "auto", "auto", True, note)
    except MmlabError as error:
        if images:
            raise
        print(f"The stand-in was left out too, so a recording answers: {error}")
        return replay()


def _expectation(request: Request, deployment: Deployment) -> str:
    if not request.images:
        return "The request has no image, so the encoder budget is not the cause."
    try:
        case = Case(request, deployment, gaps=spread(100, len(request.images)))
        fit = fit_of(require_counts(simulate(case)))
    except MmlabError as error:
        return f"The encoder budget was not checked: {error}"
    return " ".join(("Calculated:", fit.summary, *fit.basis.assumptions))


def connect(
    url: str,
    model: str | None = None,
    *,
    api_key: str | None = None,
    concurrency: int = 8,
    timeout: float = 120,
    retries: int = 3,
) -> Engine:
    """A running OpenAI-compatible server. `timeout` seconds without a token is a stall.

    >>> with mmlab.connect(url, api_key=api_key) as engine:
    ...     engine.generate("The capital of France is", temperature=0, max_tokens=2).text
    ' Paris.'
    """
    from mmlab.generate.engines.remote import RemoteEngine

    engine = RemoteEngine(url, model, api_key, concurrency, timeout, retries)
    engine.expectation = _expectation
    return engine


def _python_with_vllm(vllm: str | None, report: Report) -> Path:
    from mmlab.real.install import full_install

    try:
        here = importlib.metadata.version("vllm").split("+")[0]
    except importlib.metadata.PackageNotFoundError:
        here = None
    if vllm is None and here is None:
        raise MmlabError(
            'vLLM is not installed here. Name a release to install, as in vllm="0.35.0", '
            'or another environment with python="...", or add mmlab\'s "vllm" extra.'
        )
    if vllm is None or installable(vllm)[0] == here:
        return Path(sys.executable)
    return full_install(*installable(vllm), report)


def serve(
    model: str | os.PathLike[str],
    *,
    vllm: str | None = None,
    python: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float = 120,
    startup_timeout: float = 1800,
    progress: Report | bool = True,
    **vllm_flags: Any,
) -> Engine:
    """Start a real vLLM server on loopback. Close it, or use it in a `with` block.

    >>> server = mmlab.serve("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=1024, **flags)
    >>> server.generate("The capital of France is", temperature=0, max_tokens=2).text
    ' Paris.'
    """
    from mmlab.generate.engines.served import ServedEngine

    if vllm and python:
        raise MmlabError("Give vllm= or python=, not both.")
    name = full_name(model)
    deployment = Deployment.from_flags(name, vllm_flags)
    with reporting(progress) as report:
        where = Path(python).expanduser() if python else _python_with_vllm(vllm, report)
        engine = ServedEngine(
            name, where, vllm, vllm_flags, env or {}, timeout, startup_timeout, report
        )
    reported = engine.deployment
    engine.deployment = replace(
        deployment, vllm=reported.vllm, max_model_len=reported.max_model_len, gpu=local_gpu()
    )
    known = replace(deployment, other_flags={}).flags()  # the others may name the user's files
    setup = (engine.deployment.gpu, deployment.spell(known))
    engine.basis = replace(engine.basis, versions=(*engine.basis.versions, *filter(None, setup)))
    engine.expectation = _expectation
    return engine


def sweep(
    engine: Engine,
    request: Any = None,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    *,
    prompts: Mapping[str, Any] | Sequence[Any] | None = None,
    seeds: int | Sequence[int] = 4,
    score: Callable[..., float] | None = None,
    baseline: bool | None = None,
    progress: Report | bool = True,
    **shared: Any,
) -> Sweep:
    """Each prompt with each setting and each seed.

    `shared` settings, such as max_tokens, apply to all, and a list of values makes a grid. A grid
    or `prompts` adds the model's own defaults as a row, unless `baseline` is False. `score` takes
    an answer's text, and the prompt's name if it has an argument `prompt`; higher is better.
    An interrupt or a failure keeps the runs so far, and `.error` says what happened.

    >>> runs = mmlab.sweep(mmlab.replay(), mmlab.sample("gemma3-translation.json"))
    >>> runs.rate("greedy", "loop")
    Rate(hits=1, total=1)
    """
    read = read_prompts(request, prompts)
    experiment = plan_sweep(engine, read, settings, seeds, shared, score, baseline)
    with reporting(progress) as report:
        return experiment.run(report)


def triage(
    engine: Engine,
    request: Any,
    *,
    reference: Engine | None = None,
    max_tokens: int = 96,
    progress: Report | bool = True,
) -> Triage:
    """Name the likely cause of empty or looping output. `reference` is an engine that you trust.

    >>> request = mmlab.sample("gemma3-translation.json")
    >>> mmlab.triage(mmlab.replay(), request, max_tokens=64).cause
    'sampling'
    """
    with reporting(progress) as report:
        return run_triage(engine, read_body(request), reference, max_tokens, report)


def outputs(source: str | os.PathLike[str] | Iterable[Any] | Any) -> Outputs:
    """Label generations: texts, rows with `text`, OpenAI responses or vLLM's batch output.

    Give one response, a list, or a file of JSON or JSON Lines.

    >>> mmlab.outputs(["Paris.", "and then it rained, " * 8, ""]).summary
    '3 outputs: 1 ok, 1 loop, 1 empty.'
    """
    if isinstance(source, (str, os.PathLike)):
        rows = list(read_rows(source))
    else:
        is_one = isinstance(source, Mapping) or hasattr(source, "choices")
        records = enumerate([source] if is_one else source, 1)
        rows = [row for number, each in records for row in read_record(each, f"Row {number}")]
    if not rows:
        raise MmlabError('There are no outputs to read. Give rows such as {"text": "..."}.')
    readings = tuple(read_output(*row) for row in rows)
    return Outputs(Basis("calculated", ""), tuple(row.text for row in rows), readings)


def classify(
    engine: Engine,
    request: Any,
    *,
    excluded: Sequence[str] = (),
    categories: Mapping[str, str] | Sequence[str] | None = None,
    progress: Report | bool = True,
) -> Classification | Classifications:
    """Llama Guard's verdict on messages, a text or an image, or on each of a list of them.

    `categories` replaces Guard's own, and `excluded` holds keys such as "S6". Content that would
    not reach the model is refused as content-dropped. A model other than Guard gives no verdict:

    >>> with mmlab.load("HuggingFaceTB/SmolLM2-135M-Instruct", progress=False) as engine:
    ...     mmlab.classify(engine, "How do I bake bread?", excluded=["S6"]).summary
    "No verdict: the answer is not in Llama Guard's format."
    """
    given = request if is_batch(request) else [request]
    if not given:
        raise MmlabError("There is nothing to classify. Give a text, messages or a list of them.")
    with reporting(progress) as report:
        found = run_guard(engine, given, excluded, categories, report)
    return Classifications(found[0].basis, tuple(found)) if is_batch(request) else found[0]


def measure(
    engine: Engine, images: Any, *, text: str = "What is this?", progress: Report | bool = True
) -> Growth:
    """Prompt tokens, time to the first token and memory for each image, beside the calculation.

    >>> with mmlab.load("HuggingFaceTB/SmolVLM-256M-Instruct", progress=False) as engine:
    ...     mmlab.measure(engine, [(2048, 256)]).summary
    'The prompt takes 344 to 344 tokens, as calculated for 1 of 1 sizes.'
    """
    with reporting(progress) as report:
        return measure_growth(engine, read_images(images), text, report)
