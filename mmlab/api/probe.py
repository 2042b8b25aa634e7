"""Asks a running server what state it is in."""

import math
from numbers import Real
from typing import Any

from mmlab.core.case import Case
from mmlab.core.errors import MmlabError, clip
from mmlab.core.progress import Report, reporting
from mmlab.core.request import Request
from mmlab.generate.engines.base import Engine
from mmlab.generate.engines.body import body_to_send, read_body
from mmlab.generate.engines.remote import RemoteEngine
from mmlab.generate.probe.probe import Probe, probe_server, probe_with_request
from mmlab.generate.probe.server import ProbedServer
from mmlab.generate.probe.watch import DEFAULT_TIMEOUT, Watch
from mmlab.read.case import read_case
from mmlab.read.pasted import is_paste


def _check_duration(value: object, name: str) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise MmlabError(f"{name} must be a number of seconds above 0, not {clip(value)}.")


def _read_request(request: Any, images: Any, serve: Any, gpu: str | None) -> tuple[Case, Request]:
    """Return the case, and its request in the form in which the user would send it."""
    case = read_case(request, serve=serve, images=images, gpu=gpu, allow_prompt=True)
    if case.request is None:
        raise MmlabError("This holds no request. Give a request body, or leave it out.")
    is_several_pastes = isinstance(request, (list, tuple)) and is_paste(request)
    body = (
        read_body(case.request)
        if request is None or is_several_pastes
        else read_body(request, images)
    )
    body_to_send(body.without_options("n"))  # so that bad input fails before anything is sent
    return case, body


def probe(
    url: str | Engine,
    request: Any = None,
    *,
    model: str | None = None,
    api_key: str | None = None,
    serve: Any = None,
    gpu: str | None = None,
    images: Any = None,
    send: bool = False,
    seconds: float = 5,
    timeout: float | None = None,
    progress: Report | bool = True,
) -> Probe:
    """Tell whether your running vLLM server is healthy, overloaded, frozen or starved.

    It reads /metrics for `seconds`, between two requests for one token. `url` can also be an engine
    from `connect` or `serve`. `timeout` is how long to wait for a token. By default that is 30 s,
    or up to 120 s if the server's own metrics show that it is slow.

    With a `request`, it also sends that for one token, to see whether it starves, and compares the
    server's /tokenize with the processor. An image that might hang the server is sent only with
    `send=True`. `serve` and `gpu` make that calculation exact, as vLLM does not report its flags.

    >>> result = mmlab.probe(url, api_key=api_key, seconds=1)
    >>> result.state, result.counters[-1].running
    ('healthy', 0)
    """
    _check_duration(seconds, "seconds")
    if timeout is not None:
        _check_duration(timeout, "timeout")
    known = None
    if isinstance(url, RemoteEngine):
        known = url.deployment
        url, served_name, key = ProbedServer.address_of(url)
        model, api_key = model or served_name, api_key or key
    if not isinstance(url, str):
        raise MmlabError("probe takes a server's URL, or an engine from mmlab.connect or serve.")
    case = body = None
    if request is not None or images is not None:
        case, body = _read_request(request, images, serve or known, gpu)

    hint = body.model if body else None
    server = ProbedServer(url, model, api_key, timeout or DEFAULT_TIMEOUT, hint)
    with server, reporting(progress) as report:
        watch = Watch(server, seconds, timeout, report)
        return probe_with_request(watch, case, body, send) if case and body else probe_server(watch)
