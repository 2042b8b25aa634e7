"""Whether a deployment fits its GPU."""

import itertools
import os
from dataclasses import replace
from typing import Any

from mmlab.analysis.memory import Memory, memory_of
from mmlab.core.case import Case, spread
from mmlab.core.deployment import whole_number
from mmlab.core.errors import MmlabError
from mmlab.core.request import Request, user_turn
from mmlab.read.case import read_case
from mmlab.read.clips import read_media
from mmlab.read.dataset import read_dataset
from mmlab.simulate.simulate import require_counts, simulate, vary, with_lone_medium
from mmlab.simulate.simulation import Simulation

_MOST_REQUESTS = 1000


def _is_dataset(request: Any) -> bool:
    is_path = isinstance(request, (str, os.PathLike))
    return is_path and (os.path.isdir(request) or str(request).endswith((".jsonl", ".jsonl.gz")))


def _observe_dataset(source: Any, seen: Simulation, text_tokens: int) -> list[Simulation]:
    requests = []
    for name, item in itertools.islice(read_dataset(source), _MOST_REQUESTS):
        if isinstance(item, MmlabError):
            raise MmlabError(f"{name}: {item} `scan` lists all such items.")
        if isinstance(item, Request):
            requests.append(vary(seen, item))
        else:
            requests.append(with_lone_medium(seen, item, text_tokens))
    if not requests:
        raise MmlabError(f"{source} holds no request or image.")
    return requests


def _observe(case: Case) -> Simulation:
    """The hub is asked only where the built-in sizes leave the weights in doubt."""
    seen = simulate(case)
    account = seen.startup.memory.account
    is_exact = account and not account.setting.shape.doubt and not account.setting.shape.bits
    return seen if is_exact else simulate(case, download=True)


def memory(
    model: str | os.PathLike[str] | None = None,
    *,
    gpu: str | None = None,
    vllm: str | None = None,
    serve: Any = None,
    log: str | os.PathLike[str] | None = None,
    request: Any = None,
    images: Any = None,
    text_tokens: int = 100,
    trust_remote_code: bool = False,
    **flags: Any,
) -> Memory:
    """One GPU's memory: whether vLLM starts, the longest context, and the requests at once.

    `flags` are vLLM's own: tensor_parallel_size, max_model_len, quantization, kv_cache_dtype and
    so on. `serve` gives them as a command. The figures in a start-up `log` replace the estimates.
    `request` is what `diagnose` takes, or what `scan` does, of which the first 1,000 items count.
    Without one, `images` and `text_tokens` make a request.

    >>> found = mmlab.memory("guard4", gpu="L4", tensor_parallel_size=2, max_model_len=8192)
    >>> found.fits, found.kv_bytes_per_request / 2**30
    (True, 0.75)
    >>> mmlab.memory("guard4", gpu="L4").cures[0].cost
    'quantisation'
    """
    text, source, shown = whole_number(text_tokens, "text_tokens", least=0), None, []
    if _is_dataset(request):
        source, request = request, None
    elif request is None and images is not None:
        shown = list(read_media(images))
        request, images = user_turn(*shown), None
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
        raise MmlabError("Name the model, or give the serve command.")
    if not case.deployment.gpu and not case.log.is_given:
        raise MmlabError('Name the GPU as nvidia-smi does, such as "L4" or "A100-SXM4-80GB".')
    if not case.log.is_given:  # the arguments are all the flags that there are
        case = replace(case, knows_flags=True)
    if shown:
        case = replace(case, gaps=spread(text, len(shown)))
    elif not case.request and not source:
        case = replace(case, gaps=(text,))
    seen = _observe(case)
    requests = [seen] if case.request else []
    if source:
        requests = _observe_dataset(source, seen, text)
    if any(each.request.media for each in requests):
        require_counts(seen)
    return memory_of(requests[0] if requests else seen, requests)
