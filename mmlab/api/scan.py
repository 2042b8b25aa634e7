"""Whole datasets, the costliest image, and models side by side."""

import csv as csv_module
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, fields, replace
from typing import Any

from mmlab.analysis.cost import Comparison, compare_models
from mmlab.analysis.scan import Scan, Scanned, scan_entries
from mmlab.analysis.worst_case import WorstCase, find_worst_case
from mmlab.api.calculate import ModelName, observe_images
from mmlab.core.deployment import whole_number
from mmlab.core.errors import MmlabError
from mmlab.core.progress import Report, reporting
from mmlab.core.request import Request
from mmlab.core.storage import atomic_file
from mmlab.models.registry import FAMILIES
from mmlab.read.case import read_case
from mmlab.read.dataset import read_dataset
from mmlab.read.images import read_image
from mmlab.simulate.simulate import require_counts, simulate


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a cell that begins like a formula."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
    return f"'{value}" if is_formula else value


@contextmanager
def _csv_rows(path: str | os.PathLike[str] | None) -> Iterator[Callable[[Scanned], object]]:
    if path is None:
        yield lambda row: None
        return
    # The byte-order mark tells Excel that this is UTF-8.
    with atomic_file(path, "x", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv_module.writer(file)
        writer.writerow(each.name for each in fields(Scanned))
        yield lambda row: writer.writerow(map(_as_text, astuple(row)))


def scan(
    source: str | os.PathLike[str],
    model: ModelName | None = None,
    *,
    serve: Any = None,
    vllm: str | None = None,
    transformers: str | None = None,
    gpu: str | None = None,
    text_tokens: int = 100,
    csv: str | os.PathLike[str] | None = None,
    progress: Report | bool = True,
    trust_remote_code: bool = False,
) -> Scan:
    """Check a folder of images, or a JSON Lines file of requests, before sending it.

    `text_tokens` go with each image of a folder. `csv` gets one row an item.

    >>> mmlab.scan(mmlab.sample("house.png"), "guard4", vllm="0.9.2", gpu="A100").counts
    {'encoder-hang': 1}
    """
    if csv and os.path.realpath(csv) == os.path.realpath(source):
        raise MmlabError("The CSV would overwrite the file that is scanned. Give it another name.")
    versions: dict[str, Any] = {"vllm": vllm, "transformers": transformers, "gpu": gpu}
    case = read_case(model=model, serve=serve, trust_remote_code=trust_remote_code, **versions)
    entries, done = read_dataset(source), itertools.count(1)
    if not case.deployment.model:
        head = list(itertools.islice(entries, 20))
        names = [item.model for _, item in head if isinstance(item, Request) and item.model]
        if not names:
            raise MmlabError("Name the model, or give the serve command.")
        case = replace(case, deployment=replace(case.deployment, model=names[0]))
        entries = itertools.chain(head, entries)
    seen = require_counts(simulate(replace(case, gaps=(0,))))
    with reporting(progress) as report, _csv_rows(csv) as write:

        def on_row(row: Scanned) -> None:
            write(row)
            if (count := next(done)) % 100 == 1:
                report(f"Scanned {count:,}", None)

        return scan_entries(entries, seen, whole_number(text_tokens, "text_tokens", 0), on_row)


def worst_case(
    model: ModelName, *, vllm: str | None = None, gpu: str | None = None, **flags: Any
) -> WorstCase:
    """The costliest image against the profiler's. Its `.fit` goes to `verify` and `report`.

    >>> worst = mmlab.worst_case("mistral-small-3", vllm="0.9.2", gpu="A100")
    >>> worst.charge, worst.profiled, worst.fit.outcome
    (3080, 3025, 'hang')
    """
    return find_worst_case(observe_images((64, 64), model, vllm=vllm, gpu=gpu, **flags))


def compare(
    models: Sequence[ModelName] | None = None,
    *,
    shape: tuple[int, int] = (4, 3),
    vllm: str | None = None,
) -> Comparison:
    """Cost against image size for several models; by default, one of each family.

    >>> [curve.lengths[-1] for curve in mmlab.compare(["gemma3", "guard4"]).curves]
    [260, 1887]
    """
    names = [models] if isinstance(models, (str, os.PathLike)) else models
    names = names or [family.examples()[0] for family in FAMILIES]
    servers = [observe_images((64, 64), name, vllm=vllm).server for name in names]
    return compare_models(servers, read_image(shape).size)
