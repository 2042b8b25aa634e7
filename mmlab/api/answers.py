"""Looks inside an answer, and finds why it went wrong."""

from collections.abc import Mapping
from typing import Any

from mmlab.core.errors import MmlabError
from mmlab.core.progress import Report, reporting
from mmlab.core.request import Request
from mmlab.generate.engines.base import Engine, Generation, require_engine
from mmlab.generate.engines.body import body_settings, read_body
from mmlab.generate.engines.settings import Settings
from mmlab.generate.explain.result import Explanation
from mmlab.generate.given_answer import is_ids, own_settings, read_answer
from mmlab.generate.guard import is_batch
from mmlab.generate.inspection import Inspection, inspect_answer
from mmlab.generate.triage import Triage, run_triage


def _settings_for(request: Request, answer: Generation | None, given: Mapping[str, Any]) -> Any:
    """Return the settings that the caller names, or else the request, or else the answer."""
    return (own_settings(answer) if answer else {}) | body_settings(request) | dict(given)


def inspect(
    engine: Engine,
    request: Any,
    answer: Any = None,
    *,
    images: Any = None,
    progress: Report | bool = True,
    **settings: Any,
) -> Inspection:
    """Look inside an answer: each token's probability and alternatives, and where the model looked.

    `answer` is a text, token ids, a server's response or a sweep's run. Without one, the engine
    generates it. Other keywords are sampling settings, as in `generate`.

    `table` gives a row for each token, `.attention(position)` its attention on the images, and
    `.branch` goes on from another token. A server can tell only the logprobs.

    >>> with mmlab.load("HuggingFaceTB/SmolLM2-135M-Instruct", progress=False) as engine:
    ...     answer = mmlab.inspect(engine, "The capital of France is", " Rome.")
    >>> answer.tokens[0].text, answer.tokens[0].alternatives[0].text
    (' Rome', ' Paris')
    """
    request = read_body(request, images)
    given = None if answer is None else read_answer(answer)
    values = Settings.of(_settings_for(request, given, settings))
    with reporting(progress) as report:
        return inspect_answer(require_engine(engine), request, values, given, report)


def _read_pairs(request: Any, answer: Any) -> list[tuple[Any, Any]]:
    """Return the pairs from one request and its answer, from two lists, or from a list of pairs."""
    if answer is None:
        pairs = request if isinstance(request, (list, tuple)) else ()
        if pairs and all(isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in pairs):
            return list(map(tuple, pairs))
        raise MmlabError("Give the request and the server's answer, or a list of such pairs.")
    if not isinstance(answer, (list, tuple)) or is_ids(answer):
        return [(request, answer)]
    if not is_batch(request):  # several answers to one request
        return [(request, item) for item in answer]
    if len(request) != len(answer):
        raise MmlabError(f"There are {len(request)} requests for {len(answer)} answers.")
    return list(zip(request, answer, strict=True))


def explain(
    engine: Engine,
    request: Any,
    answer: Any = None,
    *,
    images: Any = None,
    progress: Report | bool = True,
    **settings: Any,
) -> Explanation:
    """Find out why a server's answer differs from that of a model that you trust.

    The answer is scored under `engine`, from `load`, and under each known fault. `.cause` is the
    one that explains it, "none" if the sound model does, and "unexplained" if nothing does.

    `answer` is a text, token ids or the whole response. Other keywords are the sampling settings
    that were sent, where the request does not have them. For joint evidence, give a list of
    (request, answer) pairs in place of both.

    >>> request = [{"role": "user", "content": "Write a poem about rain."}]
    >>> with mmlab.load("HuggingFaceTB/SmolLM2-135M-Instruct", progress=False) as engine:
    ...     served = engine.generate(request, temperature=0, repetition_penalty=1.3, max_tokens=20)
    ...     mmlab.explain(engine, request, served.text, temperature=0, progress=False).cause
    'penalty'
    """
    if require_engine(engine).device is None:
        raise MmlabError(
            "explain scores the answer with a model that you trust, in this process. Pass one "
            "from mmlab.load, with the server's answer as text."
        )
    from mmlab.generate.explain.evidence import Pair  # these need torch
    from mmlab.generate.explain.run import explain_answers

    pairs = []
    for source, value in _read_pairs(request, answer):
        body, given = read_body(source, images), read_answer(value)
        # Where the caller names the sampling, that is all that the request had.
        named = _settings_for(body, None if settings else given, settings)
        pairs.append(Pair(body, given, named))
    local: Any = engine
    with reporting(progress) as report:
        return explain_answers(local, pairs, report)


def triage(
    engine: Engine,
    request: Any,
    *,
    reference: Engine | None = None,
    max_tokens: int = 96,
    progress: Report | bool = True,
) -> Triage:
    """Find the likely cause of empty or repetitive output, by running experiments on the engine.

    `reference` is an engine that you trust, whose answers are used for comparison.

    >>> request = mmlab.sample("gemma3-translation.json")
    >>> mmlab.triage(mmlab.replay(), request, max_tokens=64).cause
    'sampling'
    """
    with reporting(progress) as report:
        return run_triage(
            require_engine(engine),
            read_body(request),
            reference and require_engine(reference),
            max_tokens,
            report,
        )
