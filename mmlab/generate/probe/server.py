"""The probe's connection to a server. It follows no redirect, and leaves no request open."""

import re
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import openai

from mmlab.core.errors import MmlabError
from mmlab.core.messages import Text, fixed, join, say
from mmlab.generate.engines.remote import RemoteEngine
from mmlab.generate.engines.settings import Settings
from mmlab.generate.engines.stream import Stream
from mmlab.generate.probe.counters import Counters, read_counters

_CONNECTED = ("connection.connect_tcp.complete", "connection.start_tls.complete")
_LOOPBACK = re.compile(r"https?://(?:localhost|127\.0\.0\.1|\[::1\])(?:[:/]|$)")
_GATEWAY_STATUSES = (502, 504)


@dataclass(frozen=True)
class Sent:
    """What became of a request for one token. Times are seconds since the probe started."""

    start: float
    end: float
    outcome: Literal["answered", "failed", "cancelled"]
    status: int | None = None  # of an HTTP error
    error: str = ""
    prompt_tokens: int | None = None

    @property
    def seconds(self) -> float:
        return self.end - self.start


class ProbedServer(RemoteEngine):
    """A server whose requests are watched one by one, and are never retried."""

    def __init__(
        self, url: str, model: str | None, api_key: str | None, timeout: float, hint: str | None
    ) -> None:
        """`hint` is a model's name that is used if the server has it."""
        self._hint = hint
        self._sockets: list[socket.socket] = []
        url = re.sub(r"/(?:metrics|health)/?$", "", url.strip())
        http_client = openai.DefaultHttpxClient(
            follow_redirects=False,
            trust_env=not _LOOPBACK.match(url),  # a proxy's loopback is another machine's
            event_hooks={"request": [self._trace]},
        )
        try:
            super().__init__(
                url, model, api_key, timeout=timeout, retries=0, http_client=http_client
            )
        except BaseException:
            http_client.close()
            raise
        self._quick_client = self._client  # a loaded server is slow to write its metrics too
        self.is_vllm = False  # so that a request asks for no logprobs or ids, which could fail
        self._started = time.monotonic()

    @staticmethod
    def address_of(engine: RemoteEngine) -> tuple[str, str, str]:
        """Return the URL, the model and the API key of an engine from `connect` or `serve`."""
        return engine._root, engine.model, engine._key

    def _trace(self, request: Any) -> None:
        """Keep each socket. A stream has none to close while a gateway holds back the headers."""

        def on_event(name: str, details: dict[str, Any]) -> None:
            if name in _CONNECTED:
                self._sockets.append(details["return_value"].get_extra_info("socket"))

        request.extensions["trace"] = on_event

    def _default_model(self, cards: dict[str, Any]) -> str | None:
        """Choose any name of one vLLM server: its aliases and LoRA adapters share the engine."""
        if self._hint in cards:
            return self._hint
        bases = [name for name, card in cards.items() if not card.get("parent")]
        roots = {str(cards[name].get("root") or name) for name in bases}
        return bases[0] if len(roots) == 1 else super()._default_model(cards)

    def _describe_error(self, error: Exception) -> Text:
        status = getattr(error, "status_code", None) or 0
        if isinstance(error, openai.APITimeoutError):
            return say("probe.no-reply", url=self.url, seconds=self.timeout)
        if 300 <= status < 400:
            return say("probe.redirect", url=self.url, status=status)
        if status in _GATEWAY_STATUSES:
            return say("probe.gateway-error", url=self.url, status=status)
        return super()._describe_error(error)

    @property
    def seconds(self) -> float:
        """The time since the probe started."""
        return round(time.monotonic() - self._started, 3)

    def counters(self) -> Counters:
        """Read /metrics, or raise an error that says why there are no counters."""
        asked = self.seconds  # the counters are at least this recent
        try:
            counters = read_counters(self._metrics_page(), self.model, asked)
        except openai.APIStatusError as error:
            raise MmlabError(say("probe.metrics-status", status=error.status_code)) from None
        except openai.OpenAIError:
            raise MmlabError(say("probe.metrics-no-reply")) from None
        except (ValueError, LookupError):
            counters = None
        if counters is None:
            raise MmlabError(say("probe.metrics-not-vllm"))
        return counters

    def ask_for_token(self, prompt: dict[str, Any]) -> "Pending":
        """Start a request for one token, and return at once."""
        stream = self._new_stream(prompt, Settings(temperature=0, max_tokens=1))
        return Pending(self, stream, self._client.with_options(timeout=None))

    def outcome_of(self, stream: Stream, start: float) -> Sent:
        """Return what became of a stream that has just ended."""
        end, answer = self.seconds, stream.generation(self.basis)
        if stream.failure:
            status = getattr(stream.failure, "status_code", None)
            error = self._describe_error(stream.failure)
            full_stop = "" if error.endswith(".") else fixed(".")
            return Sent(start, end, "failed", status, join([error, full_stop], ""))
        if answer.finish_reason in ("abort", "error"):
            return Sent(start, end, "failed", error=say("engines.aborted", url=self.url))
        return Sent(start, end, "answered", prompt_tokens=answer.prompt_tokens)

    def close(self) -> None:
        for connection in self._sockets:
            with suppress(OSError):  # it is closed already
                connection.shutdown(socket.SHUT_RDWR)
        super().close()


class Pending:
    """A request in flight, which a thread of its own reads."""

    def __init__(self, server: ProbedServer, stream: Stream, client: openai.OpenAI) -> None:
        self._server, self._stream = server, stream
        self.start = server.seconds
        self.result: Sent | None = None
        self.ended = threading.Event()
        threading.Thread(target=self._read, args=[client], daemon=True).start()

    def _read(self, client: openai.OpenAI) -> None:
        self._stream.read(client, 0, threading.Event())
        self.result = self._server.outcome_of(self._stream, self.start)
        self.ended.set()

    def finish(self) -> Sent:
        """Return the request's result, and cancel it if it has none yet."""
        if result := self.result:
            return result
        self._stream.cancel()
        return Sent(self.start, self._server.seconds, "cancelled")
