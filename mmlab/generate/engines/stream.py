"""Reads one streamed answer from an OpenAI-compatible server."""

import math
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import openai

from mmlab.core.messages import say
from mmlab.core.result import Basis
from mmlab.generate.engines.base import UNFINISHED, Generation, likeliest_first, with_notes
from mmlab.generate.engines.settings import Settings
from mmlab.generate.engines.usage import Span
from mmlab.read.generations import all_said, message_texts

_ID_PREFIX = "token_id:"  # with return_tokens_as_token_ids, vLLM writes each token as token_id:N
Detokenize = Callable[[int], str | None]


class _Token(NamedTuple):
    piece: str
    logprob: float
    top: dict[str, float]


def _logprob(value: Any) -> float:
    return math.nan if value is None else float(value)


def _read_tokens(logprobs: dict[str, Any]) -> Iterator[_Token]:
    """Read a chunk's logprobs, in the format of chat completions or of completions."""
    for entry in logprobs.get("content") or ():
        others = entry.get("top_logprobs") or ()
        top = likeliest_first((other["token"], _logprob(other["logprob"])) for other in others)
        yield _Token(entry["token"], _logprob(entry["logprob"]), top)
    pieces = logprobs.get("tokens") or ()
    values = logprobs.get("token_logprobs") or ()
    tops = logprobs.get("top_logprobs") or [None] * len(pieces)
    for piece, value, others in zip(pieces, values, tops, strict=False):
        top = likeliest_first((other, _logprob(value)) for other, value in (others or {}).items())
        yield _Token(piece, _logprob(value), top)


def _with_texts(tokens: list[_Token], detokenize: Detokenize) -> list[_Token] | None:
    """Return the tokens with texts in place of their ids, or None if a text is not available."""
    texts = {}
    for name in {name for token in tokens for name in (token.piece, *token.top)}:
        text = detokenize(int(name[len(_ID_PREFIX) :])) if name.startswith(_ID_PREFIX) else name
        if text is None:
            return None
        texts[name] = text
    return [
        # Least likely first, so that the likelier of two tokens with the same text is kept.
        _Token(
            texts[piece],
            logprob,
            {texts[name]: top[name] for name in sorted(top, key=top.__getitem__)},
        )
        for piece, logprob, top in tokens
    ]


def _retry_delay(error: Exception, attempt: int) -> float | None:
    """Return the seconds to wait before a retry, or None if a retry would not help."""
    backoff = min(8.0, 0.5 * 2.0**attempt)
    if not isinstance(error, openai.APIStatusError):
        return backoff if isinstance(error, openai.APIConnectionError) else None
    if error.status_code < 500 and error.status_code not in (408, 409, 429):
        return None
    for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return min(60.0, max(0.0, float(error.response.headers[header]) * unit))
    return backoff


class Stream:
    """One streamed request, which `read` fills in on a thread of its own."""

    def __init__(self, body: dict[str, Any], settings: Settings, detokenize: Detokenize) -> None:
        self._body, self.settings, self._detokenize = body, settings, detokenize
        self._response: Any = None
        self._cancelled = threading.Event()
        self._text = self._reasoning = self._finish_reason = ""
        self._tool_calls: dict[Any, dict[str, str]] = {}
        self._ids: list[int] = []
        self._token_ends: list[int] = []
        self._tokens: list[_Token] = []
        self.prompt_ids: list[int] = []  # vLLM returns them from 0.10.2
        self.span = Span()
        self.last_progress = time.monotonic()
        self.failure: Exception | None = None
        self.done = False

    def _add_chunk(self, chunk: Any) -> None:
        usage = chunk.get("usage") or {}
        self.prompt_ids = chunk.get("prompt_token_ids") or self.prompt_ids
        counted = len(self.prompt_ids) or self.span.prompt_tokens
        self.span.prompt_tokens = usage.get("prompt_tokens", counted)
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {"content": choice.get("text")}
            reasoning, text = message_texts(delta)
            ids, logprobs = choice.get("token_ids") or (), choice.get("logprobs") or {}
            self._reasoning += reasoning
            self._text += text
            self._ids += ids
            self._tokens += _read_tokens(logprobs)
            for part in delta.get("tool_calls") or ():
                call = self._tool_calls.setdefault(part.get("index"), {"name": "", "arguments": ""})
                for key in call:
                    call[key] += (part.get("function") or {}).get(key) or ""
            length = len(all_said(self._reasoning, self._text, self._tool_calls.values()))
            new_tokens = max(len(self._ids), len(self._tokens)) - len(self._token_ends)
            self._token_ends += [length] * new_tokens
            self._finish_reason = choice.get("finish_reason") or self._finish_reason
            if text or reasoning or ids or logprobs or delta.get("tool_calls"):
                self.last_progress = time.monotonic()
                self.span.first_token = min(self.span.first_token, self.last_progress)

    def _open(self, client: openai.OpenAI, retries: int) -> Any:
        """Send the request. Retrying here and not in the client keeps a wait from being a stall."""
        # A plain post, since the client has deprecated its method for /completions.
        path = "/chat/completions" if "messages" in self._body else "/completions"
        post = partial(client.post, cast_to=object, stream=True, stream_cls=openai.Stream[object])
        for attempt in range(retries + 1):
            try:
                return post(path, body=self._body)
            except openai.OpenAIError as error:
                delay = _retry_delay(error, attempt)
                if delay is None or attempt == retries:
                    raise
                self.last_progress = time.monotonic() + delay
                if self._cancelled.wait(delay):
                    raise

    def read(self, client: openai.OpenAI, retries: int, any_done: threading.Event) -> None:
        """Read the answer to its end, or keep the reason in `failure`. Then set `any_done`."""
        try:
            with self._open(client, retries) as chunks:
                self._response = chunks.response
                for chunk in chunks:
                    if self._cancelled.is_set():
                        break
                    self._add_chunk(chunk)
            if not self._finish_reason:  # the stream was cut, or the reply was not a stream
                is_stream = "event-stream" in self._response.headers.get("content-type", "")
                raise ConnectionError if is_stream else ValueError
        except Exception as error:  # a thread has no caller to raise to
            self.failure = error
        self.span.ended = time.monotonic()
        self.done = True
        any_done.set()

    def cancel(self) -> None:
        """Close the connection, so that the server aborts the request and `read` returns."""
        self._cancelled.set()
        self.span.ended = min(self.span.ended, time.monotonic())
        if self._response is not None and not self.done:
            with suppress(OSError, KeyError, AttributeError):
                connection = self._response.extensions["network_stream"].get_extra_info("socket")
                connection.shutdown(socket.SHUT_RDWR)

    def generation(self, basis: Basis) -> Generation:
        """Return the answer so far. Lists are copied first, since `read` may still add to them."""
        tokens, ids = list(self._tokens), list(self._ids)
        ids_in_logprobs = self._body.get("return_tokens_as_token_ids")
        if ids_in_logprobs:
            pieces = [token.piece for token in tokens if token.piece.startswith(_ID_PREFIX)]
            ids = [int(piece.removeprefix(_ID_PREFIX)) for piece in pieces]
        if self._finish_reason and not ids:
            basis = with_notes(basis, say("engines.no-token-ids"))
        if self._finish_reason and self.settings.logprobs and not tokens:
            basis = with_notes(basis, say("engines.no-logprobs"))
        logprobs = [token.logprob for token in tokens]
        finite = all(map(math.isfinite, logprobs)) if logprobs else None
        requested = tokens if self.settings.logprobs else []
        with_texts = _with_texts(requested, self._detokenize) if ids_in_logprobs else requested
        if with_texts is None:
            basis = with_notes(basis, say("engines.no-token-texts"))
        else:
            requested = with_texts
        return Generation(
            basis=basis,
            settings=self.settings,
            text=self._text,
            finish_reason=self._finish_reason or UNFINISHED,
            token_ids=tuple(ids),
            prompt_tokens=self.span.prompt_tokens,
            finite=finite,
            pieces=tuple(token.piece for token in requested),
            logprobs=tuple(token.logprob for token in requested),
            top_logprobs=tuple(token.top for token in requested),
            mean_logprob=fmean(logprobs) if finite else None,
            token_ends=tuple(self._token_ends),
            reasoning=self._reasoning,
            tool_calls=tuple(map(dict, list(self._tool_calls.values()))),
        )
