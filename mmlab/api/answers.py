"""Looks inside an answer, and finds why it went wrong."""

from typing import Any

from mmlab.core.progress import Report, reporting
from mmlab.generate.engines.base import Engine
from mmlab.generate.engines.body import read_body
from mmlab.generate.triage import Triage, run_triage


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
        return run_triage(engine, read_body(request), reference, max_tokens, report)
