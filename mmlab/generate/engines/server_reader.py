"""Looks inside an answer as far as a server's logprobs allow."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from mmlab.core.errors import MmlabError
from mmlab.core.messages import say
from mmlab.core.progress import Report
from mmlab.core.request import Message, Part, Request
from mmlab.generate.engines.answer_tokens import Alternative, Inside, Token
from mmlab.generate.engines.base import Engine, Generation, with_notes
from mmlab.generate.engines.body import as_sent, body_to_send
from mmlab.generate.engines.settings import Settings


def _with_start(request: Request, text: str) -> Request:
    """Return the request with the beginning of an answer as part of its prompt."""
    if request.prompt_token_ids is not None:
        raise MmlabError("A server cannot add a text to a prompt of ids. Give the prompt as text.")
    if not request.messages:
        return replace(request, prompt=f"{request.prompt}{text}")
    started = replace(request, messages=(*request.messages, Message("assistant", (Part.of(text),))))
    return started.with_options(continue_final_message=True, add_generation_prompt=False)


def _likeliest_first(alternatives: Any) -> tuple[Alternative, ...]:
    return tuple(sorted(alternatives, key=lambda other: -other.logprob))


def _from_logprobs(answer: Generation) -> list[Token]:
    ids: Sequence[int | None] = answer.token_ids
    if len(ids) != len(answer.pieces):
        ids = [None] * len(answer.pieces)
    columns = zip(ids, answer.pieces, answer.logprobs, answer.top_logprobs, strict=True)
    tokens = []
    for token, text, logprob, top in columns:
        others = [Alternative(None, piece, value) for piece, value in top.items() if piece != text]
        alternatives = _likeliest_first([Alternative(token, text, logprob), *others])
        tokens.append(Token(token, text, logprob, alternatives=alternatives))
    return tokens


def _from_prompt_logprobs(token: int, entries: dict[str, Any]) -> Token:
    alternatives = {
        int(key): Alternative(int(key), entry.get("decoded_token") or "", float(entry["logprob"]))
        for key, entry in entries.items()
    }
    text, logprob = alternatives[token].text, alternatives[token].logprob
    return Token(token, text, logprob, alternatives=_likeliest_first(alternatives.values()))


class ServerReader:
    """Reads from a server or a recording, which give logprobs and nothing else."""

    def __init__(self, engine: Engine, report: Report) -> None:
        self._engine: Any = engine
        self._report = report

    def _score(self, request: Request, settings: Settings, answer: Generation) -> list[Token]:
        """Return a given answer's tokens, from the logprobs of a prompt that ends with it."""
        if not self._engine.is_server:
            raise MmlabError(say("engines.not-recorded"))
        prompt = self._engine.prompt_ids(request)
        if answer.token_ids and not request.images:
            whole = Request(prompt_token_ids=(*prompt, *answer.token_ids))
        elif answer.text:
            whole = _with_start(request, answer.text)
        elif answer.token_ids:
            raise MmlabError("A server takes no ids beside images. Give the answer's text.")
        else:
            return []
        ids = self._engine.prompt_ids(whole)
        pairs = enumerate(zip(prompt, ids, strict=False))  # the answer may merge with the last id
        start = next((at for at, (old, new) in pairs if old != new), len(prompt))
        body = body_to_send(whole) | {"max_tokens": 1, "prompt_logprobs": settings.top_logprobs}
        path = "/v1/chat/completions" if whole.messages else "/v1/completions"
        with self._engine.post(path, body) as reply:
            entries = reply.get("prompt_logprobs") or reply["choices"][0].get("prompt_logprobs")
            if not entries:
                raise MmlabError(
                    "The server returns no prompt_logprobs, so it cannot read a given answer. "
                    "Leave the answer out, or use a model from mmlab.load."
                )
            return list(map(_from_prompt_logprobs, ids[start:], entries[start - len(ids) :]))

    def read(self, request: Request, settings: Settings, answer: Generation | None) -> Inside:
        if answer is None:
            answer = self._engine.run_one(request, replace(settings, logprobs=True), self._report)
            assert answer is not None
            if answer.failed:
                raise MmlabError(answer.summary)
            tokens = _from_logprobs(answer)
        else:
            tokens = self._score(as_sent(request, settings), settings, answer)
            pieces = [token.text for token in tokens]
            answer = Generation(
                self._engine.basis,
                settings,
                "".join(pieces),
                answer.finish_reason,
                token_ids=tuple(token.id or 0 for token in tokens),
                finite=all(math.isfinite(token.logprob) for token in tokens),
                token_ends=tuple(accumulate(map(len, pieces))),
            )
        basis = with_notes(answer.basis, say("inspect.server-lacks"))
        return Inside(replace(answer, basis=basis), tuple(tokens))

    def go_on(
        self, request: Request, settings: Settings, start: Sequence[Token], choice: str | int
    ) -> Generation:
        if not isinstance(choice, str):
            raise MmlabError("A server goes on from a text, not from a token id. Give the text.")
        text = "".join(token.text for token in start) + choice
        rest: Generation = self._engine.run_one(_with_start(request, text), settings, self._report)
        if rest.failed:
            raise MmlabError(rest.summary)
        return Generation(rest.basis, settings, text + rest.text, rest.finish_reason)
