"""Runs experiments on an engine."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from mmlab.core.errors import MmlabError
from mmlab.core.progress import Report, reporting
from mmlab.core.trace import Trace
from mmlab.generate.engines.base import Engine, require_engine
from mmlab.generate.growth import Growth, measure_growth
from mmlab.generate.guard import Classification, Classifications, is_batch, run_guard
from mmlab.generate.id_comparison import IdComparison, run_id_comparison
from mmlab.generate.outputs import Outputs, label_rows
from mmlab.generate.prompt_set import read_prompts
from mmlab.generate.sweep import Sweep
from mmlab.generate.sweep_journal import Journal
from mmlab.generate.sweep_plan import plan_settings, read_engines, read_seeds, resolution_grid
from mmlab.generate.sweep_runner import SweepRunner
from mmlab.read.generations import read_record, read_rows
from mmlab.read.images import read_images


def sweep(
    engine: Engine | Mapping[str, Engine] | Sequence[Engine],
    request: Any = None,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    *,
    prompts: Mapping[str, Any] | Sequence[Any] | str | os.PathLike[str] | None = None,
    question: str | None = None,
    expected: Any = None,
    seeds: int | Sequence[int] = 4,
    score: Callable[..., float] | None = None,
    baseline: bool | None = None,
    save_to: str | os.PathLike[str] | None = None,
    progress: Report | bool = True,
    **shared: Any,
) -> Sweep:
    """Generate answers for every combination of prompt, setting and seed.

    Other keywords, such as max_tokens, mm_processor_kwargs or max_image_side, apply to every run,
    and a list of values makes a grid. With a grid or `prompts`, the model's default settings are
    run too, unless `baseline` is False. A dict of engines runs the same sweep on each.

    `prompts` is a dict, a JSON Lines file, or a folder of images that are each sent with
    `question`. `expected` gives the right answers for the character error rate: a dict, a column's
    name, or ".txt" for the files beside the images. `score` is a function that takes an answer's
    text and returns a number; higher is better. With a `prompt` argument it also gets that name.

    If the sweep is interrupted or fails, the finished runs are kept, and `error` says why. With
    `save_to`, each is also written to that file, and the same call later runs only the others.

    >>> runs = mmlab.sweep(mmlab.replay(), mmlab.sample("gemma3-translation.json"))
    >>> runs.rate("greedy", "loop")
    Rate(hits=1, total=1)
    """
    seed_numbers, engines = read_seeds(seeds), read_engines(engine)
    prompt_set = read_prompts(request, prompts, question, expected)
    if settings is None and len(engines) > 1:  # they are the grid, and only greedy answers compare
        settings, shared, baseline = {"": {}}, {"temperature": 0} | shared, bool(baseline)
    plans = {
        name: plan_settings(engines[name], prompt_set.requests, settings, shared, baseline)
        for name in engines
    }
    journal = None if save_to is None else Journal(save_to)
    runner = SweepRunner(engines, prompt_set, plans, seed_numbers, score, journal)
    with reporting(progress) as report:
        return runner.run(report)


def outputs(source: str | os.PathLike[str] | Iterable[Any] | Any) -> Outputs:
    """Label generated texts as ok, cut-off, loop, empty, gibberish, echo, wrong-script or error.

    Pass one response, a list, or a JSON or JSON Lines file. Each item is a text, a row with a
    `text` key, an OpenAI response or a line of vLLM's batch output.

    >>> mmlab.outputs(["Paris.", "and then it rained, " * 8, ""]).summary
    '3 outputs: 1 ok, 1 loop, 1 empty.'
    """
    if isinstance(source, (str, os.PathLike)):
        rows = list(read_rows(source))
    else:
        is_one = isinstance(source, Mapping) or hasattr(source, "choices")
        records = enumerate([source] if is_one else source, 1)
        rows = [row for number, record in records for row in read_record(record, f"Row {number}")]
    if not rows:
        raise MmlabError('There are no outputs to read. Give rows such as {"text": "..."}.')
    return label_rows(rows)


def classify(
    engine: Engine,
    request: Any,
    *,
    excluded: Sequence[str] = (),
    categories: Mapping[str, str] | Sequence[str] | None = None,
    progress: Report | bool = True,
) -> Classification | Classifications:
    """Ask Llama Guard whether messages, a text or an image are safe. A list is a batch.

    `categories` replaces Llama Guard's default categories, and `excluded` leaves some out by key,
    such as "S6". If the chat template would drop part of the content, the request is refused as
    content-dropped. A model other than Llama Guard gives no verdict:

    >>> with mmlab.load("HuggingFaceTB/SmolLM2-135M-Instruct", progress=False) as engine:
    ...     mmlab.classify(engine, "How do I bake bread?", excluded=["S6"]).summary
    "No verdict: the answer is not in Llama Guard's format."
    """
    requests = request if is_batch(request) else [request]
    if not requests:
        raise MmlabError("There is nothing to classify. Give a text, messages or a list of them.")
    with reporting(progress) as report:
        results = run_guard(require_engine(engine), requests, excluded, categories, report)
    return Classifications(results[0].basis, tuple(results)) if is_batch(request) else results[0]


def measure(
    engine: Engine,
    images: Any,
    *,
    text: str = "What is this?",
    mm_processor_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    max_image_side: int | Sequence[int | None] | None = None,
    progress: Report | bool = True,
) -> Growth:
    """Measure the prompt tokens, time to first token and memory that each image takes.

    The measured token counts are compared with mmlab's calculation. A list of
    `mm_processor_kwargs` or of `max_image_side` measures each image with each of them.

    >>> one_tile = {"do_image_splitting": False}
    >>> with mmlab.load("HuggingFaceTB/SmolVLM-256M-Instruct", progress=False) as engine:
    ...     mmlab.measure(engine, [(2048, 256)], mm_processor_kwargs=one_tile).summary
    'The prompt takes 79 tokens, as calculated for 1 of 1 sizes.'
    """
    rows = resolution_grid(mm_processor_kwargs=mm_processor_kwargs, max_image_side=max_image_side)
    with reporting(progress) as report:
        return measure_growth(require_engine(engine), read_images(images), text, rows, report)


def compare_ids(
    engine: Engine, trace: Trace, *, max_tokens: int = 24, progress: Report | bool = True
) -> IdComparison:
    """Check whether the difference between vLLM's and the processor's ids changes the answer.

    It compares the next-token probabilities and the greedy answers for both. `trace` is the result
    of `tokens` for the engine's model. For a server, the ids from /tokenize are compared too.

    >>> model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    >>> trace = mmlab.tokens("The capital of France is", model)
    >>> with mmlab.load(model, progress=False) as engine:
    ...     comparison = mmlab.compare_ids(engine, trace, max_tokens=1)
    >>> comparison.places, comparison.fork, comparison.vllm.text
    (0, None, ' Paris')
    """
    with reporting(progress) as report:
        return run_id_comparison(require_engine(engine), trace, max_tokens, report)
