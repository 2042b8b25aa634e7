"""Answers about a whole dataset: which items fail, and how many run at once on a GPU."""

import csv as csv_module
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

from mmlab.analysis.dataset import DatasetJudge, cached_by_size
from mmlab.analysis.memory import Memory, memory_of
from mmlab.analysis.scan import Scan, Scanned, scan_entries
from mmlab.api.calculate import NO_MODEL, ModelName
from mmlab.core.case import Case, spread
from mmlab.core.deployment import whole_number
from mmlab.core.errors import MmlabError
from mmlab.core.messages import say
from mmlab.core.progress import Report, reporting
from mmlab.core.releases import NEWEST, vllm_version
from mmlab.core.request import Request, user_turn
from mmlab.core.storage import atomic_file
from mmlab.diagnosis.verdict import judge
from mmlab.read.case import read_case
from mmlab.read.dataset import Entry, SkippedFiles, holds_requests, read_dataset
from mmlab.read.media import read_media
from mmlab.read.url_sizes import UrlSizes
from mmlab.simulate.simulate import require_counts, simulate
from mmlab.simulate.simulation import Simulation

Source = str | os.PathLike[str]
_ROWS_SEARCHED_FOR_MODEL = 20


def _spreadsheet_safe(value: Any) -> Any:
    """Quote a cell that begins like a formula, which a spreadsheet would run."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
    return f"'{value}" if is_formula else value


@contextmanager
def _csv_writer(
    path: Source | None, with_changes: bool
) -> Iterator[Callable[[Scanned, list[str]], object]]:
    if path is None:
        yield lambda row, changes: None
        return
    # The byte-order mark tells Excel that this is UTF-8.
    with atomic_file(path, "x", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv_module.writer(file)
        columns = [column.name for column in fields(Scanned)]
        writer.writerow([*columns, "changes"] if with_changes else columns)

        def write(row: Scanned, changes: list[str]) -> None:
            cells = [_spreadsheet_safe(getattr(row, column)) for column in columns]
            writer.writerow([*cells, " ".join(changes)] if with_changes else cells)

        yield write


def _with_progress(entries: Iterator[Entry], report: Report) -> Iterator[Entry]:
    for count, entry in enumerate(entries):
        if count % 100 == 0:
            report(f"Scanned {count:,}", None)
        yield entry


def _releases_compared(case: Case, from_vllm: str, vllm: str | None) -> tuple[Case, Case]:
    """Return the case on the old release and on the new one, which by default is the newest."""
    deployment = case.deployment
    if not str(from_vllm).strip():  # such as a shell variable that is not set
        raise MmlabError("Name the release that you upgrade from, such as 0.9.2.")
    old, new = str(vllm_version(str(from_vllm))), str(vllm_version(deployment.vllm))
    if new == old and not vllm:  # the command names the release that runs today
        new = NEWEST.name
    return (
        replace(case, deployment=deployment.changed(vllm=old, transformers=None)),
        replace(case, deployment=deployment.changed(vllm=new)),
    )


def _server_alone(case: Case) -> Simulation:
    return require_counts(simulate(replace(case, request=None, gaps=(0,))))


def scan(
    source: Source,
    model: ModelName | None = None,
    *,
    serve: Any = None,
    vllm: str | None = None,
    transformers: str | None = None,
    gpu: str | None = None,
    from_vllm: str | None = None,
    images: Any = None,
    sizes: Any = None,
    fetch: bool = False,
    text_tokens: int = 100,
    csv: Source | None = None,
    progress: Report | bool = True,
    trust_remote_code: bool = False,
) -> Scan:
    """Check a folder of images or videos, or a JSON Lines file of requests, before you send it.

    Each file in a folder counts as one request with `text_tokens` tokens of text. If `csv` is a
    path, one row for each item is written to it.

    With `from_vllm`, `changes` lists what an upgrade from that release to `vllm` changes.

    An image that is only a URL gets its size from `sizes` (a dict by URL, or a CSV file), or else
    from a download if `fetch` is true, or else from `images`, which is one size for all of them.

    >>> mmlab.scan(mmlab.sample("house.png"), "guard4", vllm="0.9.2", gpu="A100").counts
    {'encoder-hang': 1}
    """
    text_tokens = whole_number(text_tokens, "text_tokens", least=0)
    versions: dict[str, Any] = {"vllm": vllm, "transformers": transformers, "gpu": gpu}
    case = read_case(model=model, serve=serve, trust_remote_code=trust_remote_code, **versions)
    skipped = SkippedFiles()
    url_sizes = UrlSizes(images, sizes, fetch)
    entries = read_dataset(source, skipped.add)
    if not case.deployment.model:
        head = list(itertools.islice(entries, _ROWS_SEARCHED_FOR_MODEL))
        names = [item.model for _, item in head if isinstance(item, Request) and item.model]
        if not names:
            raise MmlabError(NO_MODEL)
        case = replace(case, deployment=replace(case.deployment, model=names[0]))
        entries = itertools.chain(head, entries)
    old_server = None
    if from_vllm is not None:
        old_case, case = _releases_compared(case, from_vllm, vllm)
        old_server = _server_alone(old_case)
    server, has_requests = _server_alone(case), holds_requests(source)
    with reporting(progress) as report, _csv_writer(csv, bool(old_server)) as write:
        entries = _with_progress(url_sizes.apply(entries), report)
        scanned = scan_entries(entries, server, text_tokens, write, has_requests, old_server)
    notes = [skipped.note, *url_sizes.notes]
    if old_server:
        notes += old_server.server.release_notes
        notes.append("" if case.deployment.gpu else say("upgrade.no-gpu"))
    return replace(scanned, basis=scanned.basis.with_notes(*notes))


def _is_dataset(request: Any) -> bool:
    is_path = isinstance(request, (str, os.PathLike))
    return is_path and (os.path.isdir(request) or str(request).endswith((".jsonl", ".jsonl.gz")))


def _simulate_with_weights(case: Case) -> Simulation:
    """Simulate the case, asking the hub only if the built-in sizes leave the weights in doubt."""
    simulation = simulate(case)
    account = simulation.startup.memory.account
    is_exact = account and not account.setting.shape.doubt and not account.setting.shape.bits
    return simulation if is_exact else simulate(case, download=True)


def _memory_for_dataset(source: Source, server_alone: Simulation, text_tokens: int) -> Memory:
    dataset = DatasetJudge(server_alone, text_tokens)
    judge_item = cached_by_size(dataset.judge)

    def simulations(report: Report) -> Iterator[Simulation]:
        for name, item in _with_progress(read_dataset(source), report):
            if isinstance(item, MmlabError):
                raise MmlabError(f"{name}: {item} `scan` lists all such items.")
            simulation = judge_item(item).simulation
            yield require_counts(simulation) if simulation.request.media else simulation

    with reporting(True) as report:
        requests = simulations(report)
        first = next(requests, None)
        if first is None:
            raise MmlabError(f"{source} holds no request or image.")
        layout = memory_of(first, itertools.chain([first], requests))
    return replace(layout, findings=dataset.verdict())


def memory(
    model: ModelName | None = None,
    *,
    gpu: str | None = None,
    vllm: str | None = None,
    serve: Any = None,
    log: Source | None = None,
    request: Any = None,
    images: Any = None,
    text_tokens: int = 100,
    trust_remote_code: bool = False,
    **flags: Any,
) -> Memory:
    """Estimate whether vLLM starts on a GPU, its longest context, and how many requests fit.

    Pass vLLM's flags as keywords (tensor_parallel_size, max_model_len, quantization and so on), or
    a whole command as `serve`. If you pass a start-up `log`, its figures replace the estimates.

    To count concurrent requests like yours, pass a `request` in any form that `diagnose` or `scan`
    takes, or describe one with `images` and `text_tokens`. If the model does not fit, `cures` lists
    the fixes, starting with the one that gives up the least.

    >>> usage = mmlab.memory("guard4", gpu="L4", tensor_parallel_size=2, max_model_len=8192)
    >>> usage.fits, usage.kv_bytes_per_request / 2**30
    (True, 0.75)
    >>> mmlab.memory("guard4", gpu="L4").cures[0].cost
    'quantisation'
    """
    text_tokens = whole_number(text_tokens, "text_tokens", least=0)
    source, gaps = None, None
    if _is_dataset(request):
        source, request = request, None
    elif request is None and images is not None:
        media = read_media(images)
        request, images, gaps = user_turn(*media), None, spread(text_tokens, len(media))
    case = read_case(
        request,
        model=model,
        serve=serve,
        log=log,
        images=images,
        trust_remote_code=trust_remote_code,
        vllm=vllm,
        gpu=gpu,
        **flags,
    )
    if not case.deployment.model:
        raise MmlabError(NO_MODEL)
    if not case.deployment.gpu and not case.log.is_given:
        raise MmlabError('Name the GPU as nvidia-smi does, such as "L4" or "A100-SXM4-80GB".')
    # Without a log, the arguments are all the flags that there are.
    knows_flags = case.knows_flags or not case.log.is_given
    gaps = gaps if case.request else (text_tokens,)
    simulation = _simulate_with_weights(replace(case, gaps=gaps, knows_flags=knows_flags))
    if source:
        return _memory_for_dataset(source, simulation, text_tokens)
    if simulation.request.media:
        require_counts(simulation)
    layout = memory_of(simulation, [simulation] if case.request else [])
    return replace(layout, findings=judge(simulation))
