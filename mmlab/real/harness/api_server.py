"""Runs the release's own API server around the stand-in engine core, and sends it requests."""

import asyncio
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Any, NoReturn
from unittest import mock

import jinja2
from configure import SERVER_MODULES, configure, engine_config, runs_v0, serve_command
from engine_core import Core, keeps_local_attention, largest_item, replace_engine_core
from machine import describe_machine, find
from media import let_frames_through, with_media

Reply = Callable[[dict[str, Any]], None]
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_PLUGINS": "",
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
}
_ARGS = "vllm.engine.arg_utils.EngineArgs"
# These mean that the environment or this harness is at fault. They are never a verdict.
_HARNESS_ERRORS = (ImportError, OSError, TypeError, AttributeError, NameError, MemoryError)
# The one AttributeError that is vLLM's own, under any flags.
_DROPPED_KEY = "'Gemma3TextConfig' object has no attribute"
_raised: list[BaseException] = []  # by the current request


def _root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def _watch(owner: Any, method: str) -> None:
    """Record the errors of one of vLLM's methods. Some servers hide their text, or return a 400."""
    original = getattr(owner, method)

    def watched(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception as error:
            _raised.append(error)
            raise

    setattr(owner, method, watched)


def _refusal(status: int, message: str) -> dict[str, Any]:
    """Return "rejected" for a request that vLLM finds invalid, or "error" if it fails on it."""
    if not _raised:
        if status >= 500 or (status in (404, 405) and Core.current.generates):
            raise OSError(f"HTTP {status}: {message}")
        # Some releases add a frame of their own, with its path, to a validation error.
        return {"outcome": "rejected", "error": message.partition('\n\n  File "')[0]}
    error = _root_cause(_raised[0])
    client_error = find("VLLMClientError", "exceptions") or ValueError
    invalid = (ValueError, jinja2.TemplateError, client_error)
    if isinstance(_raised[0], invalid) or isinstance(error, invalid):
        return {"outcome": "rejected", "error": str(error)}
    if isinstance(error, _HARNESS_ERRORS):
        raise error
    return {"outcome": "error", "error": str(error)}


async def _post(app: Any, body: dict[str, Any]) -> dict[str, Any]:
    """Post directly to the ASGI application. It only responds if it refuses the request."""
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    headers = [(b"content-type", b"application/json")]
    scope = {
        "type": "http",
        "method": "POST",
        "path": path,
        "query_string": b"",
        "headers": headers,
    }
    inbox: asyncio.Queue[Any] = asyncio.Queue()
    outbox: asyncio.Queue[Any] = asyncio.Queue()
    inbox.put_nowait({"type": "http.request", "body": json.dumps(with_media(body, False)).encode()})
    try:
        await app(scope, inbox.get, outbox.put)
    except Exception as error:
        _raised.append(error)
        return _refusal(500, "")
    status, response = outbox.get_nowait()["status"], json.loads(outbox.get_nowait()["body"])
    return _refusal(status, response.get("error", response).get("message", str(response)))


async def _generate(app: Any, prompt: dict[str, Any], name: str) -> dict[str, Any]:
    """Pass a raw prompt with media directly to the engine, since it has no HTTP route."""
    from vllm import SamplingParams

    settings = prompt.pop("sampling_params")
    engine, prompt = app.state.engine_client, with_media(prompt, offline=True)
    try:
        async for _ in engine.generate(prompt, SamplingParams(**settings), name):
            pass
    except Exception as error:
        _raised.append(error)
        return _refusal(500, "")
    raise AssertionError("the stand-in core gives no output")


async def _send(app: Any, body: dict[str, Any], name: str) -> dict[str, Any]:
    stand_in = Core.current
    stand_in.arrived = asyncio.Future()
    _raised.clear()
    call = _generate(app, body, name) if "multi_modal_data" in body else _post(app, body)
    task = asyncio.ensure_future(call)
    await asyncio.wait([task, stand_in.arrived], return_when=asyncio.FIRST_COMPLETED)
    if not stand_in.arrived.done():
        return task.result()
    task.cancel()
    await asyncio.wait([task], timeout=5)
    return dict(stand_in.observe(stand_in.arrived.result()))


def _as_v1(args: Any, config: Any, offline: bool) -> Any:
    """Return a V1 config for a V0 one. The engines share the prompt stages, so those can run."""
    if limits := config.model_config.multimodal_config:
        args.limit_mm_per_prompt = {"image": limits.get_limit_per_prompt("image")}
    mock.patch(f"{_ARGS}._is_v1_supported_oracle", return_value=True).start()
    os.environ["VLLM_USE_V1"] = "1"
    return engine_config(args, offline)


async def _deploy(
    deployment: dict[str, Any], bodies: Iterable[Any], started: dict[str, Any], reply: Reply
) -> None:
    args, config = configure(deployment)
    started["dtype"] = str(config.model_config.dtype).removeprefix("torch.")
    started["runs_v0"] = runs_v0()
    started["local_attention"] = keeps_local_attention(config)
    if started["runs_v0"]:
        config = _as_v1(args, config, deployment["offline"])
    args.disable_log_stats = True  # the stand-in core has none

    async def answer_all(app: Any, *_: Any, **__: Any) -> None:
        Core.current.schedules = not started["runs_v0"]
        started["budget"] = None if started["runs_v0"] else Core.current.budget
        if deployment["find_largest_item"]:
            started["largest_item"] = largest_item(config)
            started["whole_items"] = getattr(
                config.scheduler_config, "disable_chunked_mm_input", False
            )
            started["max_model_len"] = config.model_config.max_model_len
        reply(started)
        for number, body in enumerate(bodies):
            reply(await _send(app, body, f"request-{number}"))
        os._exit(0)

    run_server = find("run_server", *SERVER_MODULES)
    mock.patch(f"{run_server.__module__}.serve_http", answer_all).start()
    mock.patch(f"{_ARGS}.create_engine_config", return_value=config).start()
    await run_server(args)


def prepare(patched: dict[str, str]) -> None:
    """Import vLLM once, for all the deployments that follow."""
    os.environ.update(_ENVIRONMENT)
    describe_machine(patched)
    replace_engine_core()
    _watch(find("BaseMultiModalProcessor", "multimodal.processing"), "apply")
    _watch(find("SamplingParams", "sampling_params"), "update_from_tokenizer")
    let_frames_through()
    find("run_server", *SERVER_MODULES)
    serve_command()


def failure(error: BaseException, is_configured: bool) -> dict[str, str]:
    """Return a failure to start as vLLM's own "start_error", or else as "could_not_run"."""
    root = _root_cause(error)
    is_harness_error = isinstance(root, (*_HARNESS_ERRORS, SystemExit))
    # Until its config is made, vLLM meets hardly a stand-in, and refuses some flags with TypeError.
    is_own = _DROPPED_KEY in str(root) or (isinstance(root, TypeError) and not is_configured)
    kind = "could_not_run" if is_harness_error and not is_own else "start_error"
    return {kind: f"{type(root).__name__}: {root}"}


def run_deployment(deployment: dict[str, Any], bodies: Iterable[Any], reply: Reply) -> NoReturn:
    """Reply with the result of the start-up, then once for each body. Ends the process."""
    started: dict[str, Any] = {"transformers": sys.modules["transformers"].__version__}
    try:
        asyncio.new_event_loop().run_until_complete(_deploy(deployment, bodies, started, reply))
    except BaseException as error:
        failed = failure(error, is_configured="dtype" in started)
        if "budget" in started:
            failed = {"could_not_run": "".join(failed.values())}
        if "could_not_run" in failed:
            traceback.print_exc()
        reply(started | failed)
    finally:
        os._exit(0)
