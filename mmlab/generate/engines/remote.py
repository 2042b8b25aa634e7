"""The engine for an OpenAI-compatible server. It streams each answer, so that it notices a hang."""

import json
import math
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import openai
from prometheus_client.parser import text_string_to_metric_families

from mmlab.analysis.budget import fit_of
from mmlab.core.case import Case, spread
from mmlab.core.deployment import Deployment, whole_number
from mmlab.core.errors import MmlabError, clip
from mmlab.core.messages import Text, fixed, join, say
from mmlab.core.progress import Report, silent
from mmlab.core.request import PROMPT_OPTIONS, Request
from mmlab.core.result import Basis
from mmlab.core.secrets import HIDDEN, redact
from mmlab.generate.engines.base import Engine, Generation, Job, Results, Snapshots, with_notes
from mmlab.generate.engines.body import as_sent, body_to_send
from mmlab.generate.engines.settings import (
    BASIC_SETTINGS,
    Settings,
    server_release,
    why_unsupported,
)
from mmlab.generate.engines.stream import Stream
from mmlab.generate.engines.usage import Span, find_image_token, share_of_time
from mmlab.read.request import read_request
from mmlab.simulate.simulate import require_counts, simulate

_GAUGES = (
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_usage_perc",
    "gpu_cache_usage_perc",
)
_TOKENIZE_FIELDS = ("messages", "prompt", "tools", "continue_final_message", *PROMPT_OPTIONS)
_OPENAI_SETTINGS = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "stop")
_VLLM_SETTINGS = ("top_k", "min_p", "repetition_penalty")
_BAD_JSON = (ValueError, TypeError, LookupError, AttributeError)  # or JSON of another shape
_NAN_ERROR = re.compile(r"(?i)Out of range float|\bnan\b")  # vLLM cannot write NaN as JSON


def _check_encoder_budget(request: Request, deployment: Deployment) -> Text:
    """Return what the calculation says about a request that has stalled."""
    if not request.images:
        return say("engines.budget-no-image")
    try:
        case = Case(request, deployment, gaps=spread(100, len(request.images)))
        fit = fit_of(require_counts(simulate(case)))
    except MmlabError as error:
        return say("engines.budget-not-checked", reason=error.args[0])
    return say("engines.budget-calculated", result=join([fit.summary, *fit.basis.assumptions]))


def _deployment_of(card: dict[str, Any], version: Any) -> Deployment:
    """Return what a model card and /version say. Other servers may put anything in either."""
    model, length = card.get("root") or card["id"], card.get("max_model_len")
    return Deployment(
        model,
        vllm=version if isinstance(version, str) else None,
        max_model_len=length if type(length) is int else None,
        other_flags={} if model == card["id"] else {"served_model_name": card["id"]},
    )


class RemoteEngine(Engine):
    """A running server, reached through the official OpenAI client."""

    is_server = True

    def __init__(
        self,
        url: str,
        model: str | None = None,
        api_key: str | None = None,
        concurrency: int = 8,
        timeout: float = 120,
        retries: int = 3,
        http_client: Any = None,
    ) -> None:
        if not re.match(r"https?://[^/]", url):
            raise MmlabError(f"{clip(redact(url))} is not a URL such as http://localhost:8000.")
        if timeout <= 0:
            raise MmlabError("timeout must be above 0 seconds.")
        self._root = re.sub(r"/v1(/(chat/)?completions|/models)?$", "", url.rstrip("/"))
        self.url, self.timeout = redact(self._root), timeout
        self._concurrency = whole_number(concurrency, "concurrency")
        # OPENAI_API_KEY is not read: it must not be sent to anyone but OpenAI.
        self._key = api_key or os.environ.get("VLLM_API_KEY") or ""
        self._client = openai.OpenAI(
            base_url=f"{self._root}/v1",
            api_key=self._key or "none",
            timeout=timeout,
            max_retries=whole_number(retries, "retries", least=0),
            http_client=http_client,
        )
        self._quick_client = self._client.with_options(timeout=min(5, timeout), max_retries=0)
        card = self._find_model(model)
        self.model: str = card["id"]
        version = self._get_if_available("/version").get("version")
        self.deployment = _deployment_of(card, version)
        # KServe and gateways have no /version, but they pass on vLLM's model card.
        has_vllm_card = card.get("owned_by") == "vllm" or self.deployment.max_model_len is not None
        self.is_vllm = bool(version) or has_vllm_card
        kind = "vLLM" if self.is_vllm else "the server"
        server = f"vLLM {version}" if version else f"{kind} at {urlsplit(self._root).hostname}"
        self.basis = Basis("measured", self.model, (server,))
        self._image_token: int | None = None  # known once a prompt has shown it
        self._token_texts: dict[int, str] = {}

    def _server_message(self, error: Exception) -> str:
        """Return the server's own words in an error, without the API key."""
        message = ""
        if isinstance(error, openai.APIStatusError):
            body = error.body.get("message") if isinstance(error.body, dict) else error.body
            message = str(body or error.message)
        elif type(error) is openai.APIError:  # sent in the middle of a stream
            message = error.message
        return redact(message.replace(self._key, HIDDEN) if self._key else message)[:600]

    def _describe_error(self, error: Exception) -> Text:
        reason = self._server_message(error)
        if isinstance(error, (openai.AuthenticationError, openai.PermissionDeniedError)):
            return say("engines.key-rejected", url=self.url)
        if isinstance(error, openai.APIStatusError):
            return say("engines.http-error", url=self.url, status=error.status_code, reason=reason)
        if isinstance(error, _BAD_JSON):
            return say("engines.bad-json", url=self.url)
        if reason:
            return say("engines.stream-error", url=self.url, reason=reason)
        return say("engines.connection-failed", url=self.url)

    @contextmanager
    def post(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        """Yield the reply's JSON. An error while reading it counts as the server's."""
        try:
            body = body | {"model": self.model}
            yield json.loads(self._client.post(self._root + path, body=body, cast_to=str))
        except (openai.OpenAIError, *_BAD_JSON) as error:
            raise MmlabError(self._describe_error(error)) from None

    def _get_if_available(self, path: str) -> dict[str, Any]:
        with suppress(openai.OpenAIError, *_BAD_JSON):
            return dict(json.loads(self._quick_client.get(self._root + path, cast_to=str)))
        return {}

    def _find_model(self, model: str | None) -> dict[str, Any]:
        """Return the card of the named model, or of the only one that is served."""
        try:
            reply = json.loads(self._client.get("/models", cast_to=str))
            cards = {card["id"]: card for card in reply["data"]}
        except (openai.OpenAIError, *_BAD_JSON) as error:
            if "data" in self._get_if_available("/openai/v1/models"):
                raise MmlabError(f"This is KServe. Connect to {self.url}/openai/v1.") from None
            if model and isinstance(error, openai.NotFoundError):
                return {"id": model}
            raise MmlabError(self._describe_error(error)) from None
        model = model or self._default_model(cards)
        if model in cards:
            return dict(cards[model])
        raise MmlabError(f"{self.url} serves {clip([*cards], 300)}. Pass one of them as model=.")

    def _default_model(self, cards: dict[str, Any]) -> str | None:
        return next(iter(cards)) if len(cards) == 1 else None

    def _metrics_page(self) -> str:
        url = self._root.removesuffix("/openai") + "/metrics"  # KServe has it beside /openai
        return self._quick_client.get(url, cast_to=str)

    def gauges(self) -> dict[str, float]:
        """Return vLLM's gauges for running and waiting requests and cache use, over all engines."""
        totals: dict[str, float] = {}
        with suppress(openai.OpenAIError, ValueError):
            for family in text_string_to_metric_families(self._metrics_page()):
                prefix, _, name = family.name.partition(":")
                if prefix == "vllm" and name in _GAUGES:
                    for sample in family.samples:
                        totals[name] = totals.get(name, 0.0) + sample.value
        return totals

    def prompt_ids(self, request: Request) -> list[int]:
        if request.prompt_token_ids is not None:
            return list(request.prompt_token_ids)
        body = body_to_send(request)
        body = {name: value for name, value in body.items() if name in _TOKENIZE_FIELDS}
        with self.post("/tokenize", body) as reply:
            return list(reply["tokens"])

    def prompt_length(self, request: Request) -> int | None:
        with suppress(MmlabError):  # gateways have no /tokenize
            return len(self.prompt_ids(request))
        answer = self.run_one(request, Settings(temperature=0, max_tokens=1))
        if answer.failed:
            raise MmlabError(answer.summary)
        return answer.prompt_tokens

    def score(self, ids: Sequence[int]) -> list[float]:
        body = {"prompt": list(ids), "max_tokens": 1, "prompt_logprobs": 0}
        with self.post("/v1/completions", body) as reply:
            entries = zip(reply["choices"][0]["prompt_logprobs"][1:], ids[1:], strict=True)
            return [float(entry[str(token)]["logprob"]) for entry, token in entries]

    def special_ids(self) -> dict[str, list[int]]:
        """Find the special ids from what the tokenizer and the template put around a word."""
        with_special = self.prompt_ids(read_request({"prompt": "Yes", "add_special_tokens": True}))
        word = self.prompt_ids(read_request({"prompt": "Yes", "add_special_tokens": False}))
        messages = [{"role": "user", "content": "No"}, {"role": "assistant", "content": "Yes"}]
        chat = read_request({"messages": messages, "add_generation_prompt": False})
        after_answer: list[int] = []
        with suppress(MmlabError, ValueError):  # the model has no chat template
            ids = self.prompt_ids(chat)
            word_end = len(ids) - ids[::-1].index(word[-1])
            after_answer = ids[word_end:]
        before_word = with_special[: with_special.index(word[0])]
        return {"bos": before_word[:1], "stop": after_answer[:1]}

    def _new_stream(self, prompt: dict[str, Any], settings: Settings) -> Stream:
        """Prepare a request with every basic setting, or vLLM would use the model's defaults."""
        fields = {name: getattr(settings, name) for name in (*BASIC_SETTINGS, "seed")}
        fields |= settings.given() | {"top_k": settings.top_k or -1}
        omitted = {"logprobs", "top_logprobs", "unset", *settings.unset}
        if not self.is_vllm:  # other servers reject fields that they do not know
            omitted |= set(_VLLM_SETTINGS) - settings.changed().keys()
        body = prompt | {name: value for name, value in fields.items() if name not in omitted}
        if xargs := settings.vllm_xargs():
            body["vllm_xargs"] = (prompt.get("vllm_xargs") or {}) | xargs
        if settings.logprobs or self.is_vllm:  # the sampled tokens' logprobs give mean_logprob
            top = settings.top_logprobs if settings.logprobs else 0
            is_chat = "messages" in prompt
            body |= {"logprobs": True, "top_logprobs": top} if is_chat else {"logprobs": top}
        ids_in_logprobs = not server_release(self.deployment.vllm).returns_token_ids
        if self.is_vllm:
            body["return_tokens_as_token_ids" if ids_in_logprobs else "return_token_ids"] = True
        body |= {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        return Stream(body, settings, self._detokenize)

    def _basis_for(self, settings: Settings) -> Basis:
        """Return the basis, with a note on any setting that this server may not apply."""
        if self.is_vllm:
            problem = why_unsupported(settings, self.deployment.vllm)
            notes = [say("engines.settings-ignored", problem=problem)] if problem else []
        elif names := [name for name in settings.changed() if name not in _OPENAI_SETTINGS]:
            notes = [say("engines.may-ignore", names=fixed(", ".join(names)))]
        else:
            notes = [say("engines.own-defaults", names=fixed(", ".join(_VLLM_SETTINGS)))]
        return with_notes(self.basis, *notes)

    def _describe_stall(self, request: Request) -> Text:
        gauges = [
            say("engines.gauge", name=fixed(name), value=value)
            for name, value in self.gauges().items()
        ]
        return say(
            "engines.stalled",
            seconds=self.timeout,
            gauges=join(gauges, ", ") or say("engines.no-gauges"),
            budget=_check_encoder_budget(request, self.deployment),
        )

    def _detokenize(self, token: int) -> str | None:
        """Return a token's text as the server decodes it, or None if it does not."""
        if token not in self._token_texts:
            with suppress(MmlabError), self.post("/detokenize", {"tokens": [token]}) as reply:
                self._token_texts[token] = str(reply["prompt"])
        return self._token_texts.get(token)

    def _count_image_tokens(self, request: Request, prompt_ids: list[int]) -> int | None:
        """Count in the ids that the server returned. Releases without them do not expand images
        in /tokenize either, so there the count is unknown."""
        if not request.images:
            return 0
        if self._image_token is None:
            self._image_token = find_image_token(request, prompt_ids)
        if self._image_token is None or not prompt_ids:
            return None
        return prompt_ids.count(self._image_token)

    def _result(self, stream: Stream, request: Request, spans: list[Span]) -> Generation:
        """Return the answer of a stream that has ended or stalled."""
        has_stalled = not stream.done
        answer = stream.generation(self._basis_for(stream.settings))
        answer = replace(answer, image_tokens=self._count_image_tokens(request, stream.prompt_ids))
        if has_stalled:
            return replace(answer, finish_reason="stalled", error=self._describe_stall(request))
        if answer.finish_reason in ("abort", "error"):
            error = say("engines.aborted", url=self.url)
            return replace(answer, finish_reason="error", error=error)
        if stream.failure:
            error = self._describe_error(stream.failure)
            finite = False if _NAN_ERROR.search(self._server_message(stream.failure)) else None
            return replace(answer, finish_reason="error", error=error, finite=finite)
        return replace(answer, seconds=share_of_time(stream.span, spans))

    def run(
        self, jobs: Sequence[Job], report: Report = silent, snapshots: Snapshots | None = None
    ) -> Results:
        """Keep `concurrency` requests in flight. A body exists only while its request does."""
        snapshots = {} if snapshots is None else snapshots
        started = 0
        prompt_of = (
            None  # the latest body serves the next jobs too, if they differ only in sampling
        )
        running: dict[int, tuple[Request, Stream]] = {}
        spans: list[Span] = []  # of the running requests, and of those that overlap them
        any_done = threading.Event()
        # The client waits longer than we do, so the gauges still count a stalled request.
        client = self._client.with_options(timeout=self.timeout + 10, max_retries=0)
        read_arguments = (client, self._client.max_retries, any_done)
        try:
            while started < len(jobs) or running:
                while started < len(jobs) and len(running) < self._concurrency:
                    index, started = started, started + 1
                    request, settings = jobs[index]
                    try:
                        if prompt_of != (request, settings.resolution()):
                            prompt = body_to_send(as_sent(request, settings))
                            prompt_of = request, settings.resolution()
                    except MmlabError as error:
                        reason = error.args[0]
                        yield index, Generation(self.basis, settings, "", "error", error=reason)
                        continue
                    stream = self._new_stream(prompt, settings)
                    running[index] = request, stream
                    spans.append(stream.span)
                    snapshots[index] = partial(stream.generation, self.basis)
                    threading.Thread(target=stream.read, args=read_arguments, daemon=True).start()
                any_done.wait(0.1 if running else 0)
                any_done.clear()
                for index, (request, stream) in list(running.items()):
                    if stream.done or time.monotonic() - stream.last_progress > self.timeout:
                        answer = self._result(stream, request, spans)
                        snapshots[index] = partial(replace, answer)  # lets go of the body
                        del running[index]
                        stream.cancel()
                        yield index, answer
                oldest = min((stream.span.sent for _, stream in running.values()), default=math.inf)
                spans = [span for span in spans if span.ended > oldest]
                report("Generating", (started - len(running)) / len(jobs))
        finally:
            for _, stream in running.values():
                stream.cancel()

    def close(self) -> None:
        self._client.close()
