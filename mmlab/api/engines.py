"""Creates engines: local models, servers and recordings."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError, require
from mmlab.core.facts import sample
from mmlab.core.messages import say
from mmlab.core.progress import Report, reporting
from mmlab.generate.engines.base import Engine
from mmlab.generate.engines.recorded import RecordedEngine, open_tape
from mmlab.models.registry import full_name

_GEMMA = "google/gemma-3-4b-it"
_TEXT_STAND_IN = "HuggingFaceTB/SmolLM2-135M-Instruct"
_VISION_STAND_IN = "HuggingFaceTB/SmolVLM-256M-Instruct"


def _require_transformers() -> None:
    require("torch", "transformers")
    require("transformers", "transformers")


def _load(model: str, processor: Any = None, **options: Any) -> Engine:
    _require_transformers()
    from mmlab.generate.engines.local.opening import open_model

    return open_model(model, processor, **options)


def load(
    model: Any,
    processor: Any = None,
    *,
    device: Any = "auto",
    dtype: str = "auto",
    quantization: str | None = "auto",
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: bool = True,
) -> Engine:
    """Return a transformers model in this process as an engine.

    `model` is a hub id or a folder, of a model or a PEFT adapter. Before anything is downloaded,
    a line says how it will be loaded. `device` is any torch device, and "cuda" means all GPUs.

    It can also be a model that you have loaded, with its `processor` or tokenizer. The engine then
    runs those very objects, and leaves them as they are.

    >>> with mmlab.load("HuggingFaceTB/SmolLM2-135M-Instruct", progress=False) as engine:
    ...     engine.generate("The capital of France is", temperature=0, max_tokens=2).text
    ' Paris.'
    """
    if isinstance(model, (str, os.PathLike)):
        return _load(
            full_name(model),
            processor,
            device=device,
            dtype=str(dtype).removeprefix("torch."),
            quantization=quantization,
            revision=revision,
            trust_remote_code=trust_remote_code,
            progress=progress,
        )
    if (device, dtype, quantization, revision) != ("auto", "auto", "auto", None):
        raise MmlabError(
            "A model that is already loaded is used as it is. Leave out device, dtype, "
            "quantization and revision, or give the model's name."
        )
    _require_transformers()
    from mmlab.generate.engines.local.opening import adopt_model

    return adopt_model(model, processor)


def replay(path: str | os.PathLike[str] | None = None) -> Engine:
    """Return an engine that replays recorded answers, by default the repetition notebook's.

    >>> mmlab.replay().basis.how
    'recorded'
    """
    return RecordedEngine(open_tape(path or sample("repetition-lab.json")))


def best_engine(*, images: bool = False) -> Engine:
    """Return the best engine that this machine can run.

    That is Gemma 3 if there is a GPU for it, and otherwise a small stand-in model. If neither can
    be loaded, a recording is replayed, unless you ask for a model that takes `images`.

    >>> engine = mmlab.best_engine()  # doctest: +ELLIPSIS
    Gemma 3 was left out: ...
    >>> engine.basis.model
    'HuggingFaceTB/SmolLM2-135M-Instruct (stand-in)'
    >>> engine.close()
    """
    try:
        return _load(_GEMMA, device="cuda")
    except MmlabError as error:
        print(f"Gemma 3 was left out: {error}")
    try:
        stand_in = _VISION_STAND_IN if images else _TEXT_STAND_IN
        return _load(stand_in, stand_in_note=say("engines.stand-in"))
    except MmlabError as error:
        if images:
            raise MmlabError(
                f"No model that takes images could be loaded. {error} To use a running server "
                "instead, call mmlab.connect(url)."
            ) from None
        print(f"The stand-in could not be loaded either, so a recording is used: {error}")
        return replay()


def connect(
    url: str,
    model: str | None = None,
    *,
    api_key: str | None = None,
    concurrency: int = 8,
    timeout: float = 120,
    retries: int = 3,
) -> Engine:
    """Connect to an OpenAI-compatible server, and return it as an engine.

    A request counts as stalled after `timeout` seconds without a new token.

    >>> with mmlab.connect(url, api_key=api_key) as engine:
    ...     engine.generate("The capital of France is", temperature=0, max_tokens=2).text
    ' Paris.'
    """
    from mmlab.generate.engines.remote import RemoteEngine

    return RemoteEngine(url, model, api_key, concurrency, timeout, retries)


def _require_memory(model: str, vllm: str, gpus: Iterable[str], flags: Mapping[str, Any]) -> None:
    """Raise if even the optimistic estimate of the server's memory fits none of the GPUs."""
    from mmlab.api.datasets import memory

    refusals = []
    for gpu in gpus:
        try:
            usage = memory(model, vllm=vllm, gpu=gpu, **flags)
        except MmlabError:  # what cannot be calculated is left to vLLM
            return
        if usage.finding is None or usage.finding.severity != "error":
            return
        fix = usage.cures[0].fix if usage.cures else usage.finding.fix
        refusals.append(f"By calculation for the {gpu}, {usage.finding.message} {fix}")
    if refusals:
        raise MmlabError(f"{refusals[0]} `mmlab.memory` lists the other fixes.")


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
    """Start a real vLLM server on localhost, and return it as an engine.

    Pass vLLM's flags as keywords. Call `close` to stop the server, or use it in a `with` block.
    A server that cannot fit the GPU is refused before anything is downloaded, unless you name
    your own environment with `python`.

    >>> server = mmlab.serve("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=1024, **flags)
    >>> server.generate("The capital of France is", temperature=0, max_tokens=2).text
    ' Paris.'
    """
    from mmlab.generate.engines import served

    if vllm and python:
        raise MmlabError("Give vllm= or python=, not both.")
    deployment = Deployment.from_flags(full_name(model), vllm_flags)
    if not python and (release := vllm or served.installed_vllm()):
        _require_memory(deployment.model, release, dict.fromkeys(served.local_gpus()), vllm_flags)
    with reporting(progress) as report:
        python = Path(python).expanduser() if python else served.python_with_vllm(vllm, report)
        return served.ServedEngine(
            deployment, python, vllm, vllm_flags, env or {}, timeout, startup_timeout, report
        )
