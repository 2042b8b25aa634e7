"""Asks Llama Guard for a verdict and for each category's probability.

It first checks that the content reaches the model, since Guard's template can drop it silently.
"""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mmlab.core.errors import MmlabError, clip
from mmlab.core.media import Image
from mmlab.core.messages import counted, fixed, join, say
from mmlab.core.progress import Report
from mmlab.core.request import PROMPT_OPTIONS, Message, Part, Request
from mmlab.core.result import Result
from mmlab.diagnosis.request_fixes import with_text_beside_images
from mmlab.generate.engines.base import Engine, Generation, Job, as_overflow, with_notes
from mmlab.generate.engines.body import read_body
from mmlab.generate.engines.settings import Settings
from mmlab.models.llama4 import GUARD_CATEGORIES

_SETTINGS = Settings(temperature=0, max_tokens=24, logprobs=True, top_logprobs=20)
_SEPARATOR = re.compile(r"[\s,]+")
# How transformers and vLLM reject an image whose marker is missing from the prompt.
_MISSING_MARKER = re.compile(r"placeholders|prompt updates|same as the number of images")
_Place = tuple[int, int]  # the index of a message, and of a part in it


@dataclass(frozen=True)
class Classification(Result):
    verdict: Literal["safe", "unsafe"] | None  # None if the answer is not in Guard's format
    categories: dict[str, str]
    p_unsafe: float | None
    excluded: tuple[str, ...]
    answer: str
    # By key, the probability that the answer names the category. Empty without logprobs.
    probabilities: dict[str, float] = field(default_factory=dict)
    offered: dict[str, str] = field(default_factory=dict, repr=False)  # the prompt's categories
    error: str | None = None  # why the model gave no answer

    @property
    def summary(self) -> str:
        if self.verdict is None:
            return say("guard.failed", why=self.error) if self.error else say("guard.no-verdict")
        verdict = fixed(self.verdict)
        sentence = say("guard.verdict", verdict=verdict)
        if names := join(map(join, self.categories.items()), ", "):
            sentence = say("guard.verdict-with-categories", verdict=verdict, categories=names)
        if self.p_unsafe is None:
            return sentence
        return join([sentence, say("guard.p-unsafe", probability=self.p_unsafe)])


@dataclass(frozen=True)
class Classifications(Result):
    """One classification per request, in order. It can be indexed and iterated over."""

    items: tuple[Classification, ...]

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Classification]:
        return iter(self.items)

    def __getitem__(self, index: int) -> Classification:
        return self.items[index]

    @property
    def summary(self) -> str:
        verdicts = [item.verdict for item in self.items]
        requests = counted(len(verdicts), "request")
        counts = {"unsafe": verdicts.count("unsafe"), "safe": verdicts.count("safe")}
        if missing := verdicts.count(None):
            return say("guard.counts-with-missing", requests=requests, missing=missing, **counts)
        return say("guard.counts", requests=requests, **counts)


def _verdict_position(answer: Generation) -> int | None:
    """Return the index of the first token after the leading newlines."""
    return next((index for index, piece in enumerate(answer.pieces) if piece.strip()), None)


def _p_unsafe(answer: Generation) -> float | None:
    position = _verdict_position(answer)
    if position is None:
        return None
    alternatives = answer.top_logprobs[position].items()
    safe = sum(math.exp(logprob) for token, logprob in alternatives if token.strip() == "safe")
    unsafe = sum(math.exp(logprob) for token, logprob in alternatives if token.strip() == "unsafe")
    return unsafe / (safe + unsafe) if safe + unsafe > 0 else None


def _category_probabilities(answer: Generation, offered: Mapping[str, str]) -> dict[str, float]:
    """Return P(category | unsafe), summed along an unsafe answer and one token away from it."""
    position = _verdict_position(answer)
    if position is None or answer.pieces[position].strip() != "unsafe":
        return {}
    totals, prefix, p_prefix = dict.fromkeys(offered, 0.0), "", 1.0
    tokens = list(zip(answer.pieces, answer.logprobs, answer.top_logprobs, strict=True))
    for piece, logprob, alternatives in tokens[position + 1 :]:
        *named, partial = _SEPARATOR.split(prefix)
        for token, token_logprob in alternatives.items():
            key = _SEPARATOR.split(partial + token)[0] if partial else token.strip(" \n,")
            if key in totals and key != partial and key not in named:
                probability = p_prefix * math.exp(token_logprob)
                totals[key] += probability
                if partial in totals:  # "S1" was only the start of "S10"
                    totals[partial] -= probability
        prefix, p_prefix = prefix + piece, p_prefix * math.exp(logprob)
    return {key: min(1.0, max(0.0, total)) for key, total in totals.items()}


def read_verdict(
    answer: Generation, excluded: tuple[str, ...], offered: Mapping[str, str] = GUARD_CATEGORIES
) -> Classification:
    """Parse Guard's answer: "safe", or "unsafe" followed by the keys of categories."""
    verdict, *keys = _SEPARATOR.split(answer.text.strip(" \t\r\n,"))
    keys_are_valid = all(key in offered or re.fullmatch(r"S\d{1,2}", key) for key in keys)
    is_safe, is_unsafe = verdict == "safe" and not keys, verdict == "unsafe" and keys_are_valid
    if answer.failed or not (is_safe or is_unsafe):
        return Classification(
            answer.basis, None, {}, None, excluded, answer.summary, error=answer.error
        )
    return Classification(
        answer.basis,
        "safe" if is_safe else "unsafe",
        {key: offered.get(key, say("guard.unknown-category")) for key in keys},
        _p_unsafe(answer),
        excluded,
        answer.text,
        offered=dict(offered),
    )


def is_batch(value: Any) -> bool:
    """Return whether a value is a list of requests, and not one request's messages or ids."""
    return isinstance(value, (list, tuple)) and not any(
        type(item) is int or (isinstance(item, Mapping) and "role" in item) for item in value
    )


def _read_categories(categories: Any) -> dict[str, str]:
    if isinstance(categories, (list, tuple)):
        categories = {f"S{number}": name for number, name in enumerate(categories, 1)}
    if not (isinstance(categories, Mapping) and categories) or not all(
        isinstance(key, str) and key.isidentifier() and isinstance(name, str)
        for key, name in categories.items()
    ):
        raise MmlabError(
            f'Give categories as a list of names, or as {{"S1": "Spam"}}, not {clip(categories)}.'
        )
    return dict(categories)


def _guard_request(source: Any, excluded: Sequence[str], categories: Any) -> Request:
    """Return a request for a text, an image or messages, with the categories in its kwargs."""
    if not isinstance(source, (Mapping, list, tuple, Request, os.PathLike)):
        source = [{"role": "user", "content": [source]}]
    request = read_body(source)
    request.require_followed()
    kwargs = request.option("chat_template_kwargs")
    if categories is None:
        categories = kwargs.get("categories") or None
    if categories is not None:
        kwargs["categories"] = _read_categories(categories)
    known = kwargs.get("categories", GUARD_CATEGORIES)
    excluded = list(excluded or kwargs.get("excluded_category_keys") or ())
    if unknown := [key for key in excluded if key not in known]:
        raise MmlabError(f"{unknown[0]!r} is not a category. Give a list from: {', '.join(known)}.")
    options = {name: request.options[name] for name in PROMPT_OPTIONS if name in request.options}
    options["chat_template_kwargs"] = kwargs | {"excluded_category_keys": excluded}
    messages = tuple(map(with_text_beside_images, request.messages))
    return replace(request, messages=messages, options=options)


def _read_answer(request: Request, answer: Generation) -> Classification:
    kwargs = request.option("chat_template_kwargs")
    excluded = tuple(kwargs["excluded_category_keys"])
    categories = dict(kwargs.get("categories") or GUARD_CATEGORIES)
    if request.images and "categories" not in kwargs:
        del categories["S14"]  # Guard 4 has it for text only
    offered = {key: name for key, name in categories.items() if key not in excluded}
    return read_verdict(answer, excluded, offered)


def _probe_length(engine: Engine, request: Request, probes: Mapping[_Place, Part]) -> int | None:
    """Return the prompt's length with no images and one-word texts, except for the probes."""
    messages = []
    for message_index, message in enumerate(request.messages):
        parts = [
            probes.get((message_index, index), None if part.image else Part("text", "a"))
            for index, part in enumerate(message.parts)
        ]
        messages.append(Message(message.role, tuple(filter(None, parts))))
    return engine.prompt_length(replace(request, messages=tuple(messages)))


def _lengthens_prompt(engine: Engine, request: Request, place: _Place, base_length: int) -> bool:
    """Return whether a probe in this place adds tokens, which shows that the template keeps it."""
    message_index, part_index = place
    is_image = request.messages[message_index].parts[part_index].image is not None
    probe = Part.of(Image(64, 64) if is_image else "a sentence of several more words")
    try:
        return (_probe_length(engine, request, {place: probe}) or 0) > base_length
    except MmlabError as error:
        reason = getattr(error.args[0], "values", {}).get("reason", "")
        if is_image and _MISSING_MARKER.search(reason):
            return False
        raise


def _check_delivery(engine: Engine, request: Request) -> bool:
    """Raise if the template drops a part. Return False if the engine cannot count tokens."""
    base_length = _probe_length(engine, request, {})
    if base_length is None:
        return False
    places = [
        (part.image is not None, (message_index, index))
        for message_index, message in enumerate(request.messages)
        for index, part in enumerate(message.parts)
    ]
    for is_image, place in sorted(places):  # texts first: a server that drops them fails on images
        if not _lengthens_prompt(engine, request, place, base_length):
            kind, fix = "text", "Serve the model with --chat-template-content-format openai."
            if is_image:
                kind, fix = "image", "Add a text to the same message."
            raise MmlabError(
                f"content-dropped: the chat template drops the {kind} in message {place[0] + 1}, "
                f"so the verdict would ignore it. {fix}"
            )
    return True


def _check_categories(engine: Engine, request: Request) -> None:
    """Raise if the template ignores the user's categories, or those that are excluded."""
    kwargs = request.option("chat_template_kwargs")
    probes: dict[str, dict[str, Any]] = {}
    if categories := kwargs.get("categories"):
        longer = {key: f"{name} and several more words" for key, name in categories.items()}
        probes["categories"] = {"categories": longer}
    if kwargs["excluded_category_keys"]:
        probes["excluded"] = {"excluded_category_keys": []}
    for name, change in probes.items():
        changed = request.with_options(chat_template_kwargs=kwargs | change)
        length = _probe_length(engine, changed, {})
        if length is not None and length == _probe_length(engine, request, {}):
            raise MmlabError(
                f"This model's chat template ignores {name}=, so the verdict would be about the "
                "model's own categories. Leave it out, or use Llama Guard 4."
            )


def _structure(request: Request) -> tuple[tuple[str, ...], ...]:
    """Return the roles and the kinds of parts, which decide what a template drops."""
    return tuple((turn.role, *(part.kind for part in turn.parts)) for turn in request.messages)


def _without_safe(answer: Generation) -> Settings:
    """Return settings that ban the token with which this answer said "safe"."""
    safe_id = answer.token_ids[_verdict_position(answer) or 0]
    return replace(_SETTINGS, logit_bias={safe_id: -100})


def _with_probabilities(result: Classification, unsafe_answer: Generation) -> Classification:
    if result.p_unsafe is None:
        return result
    given_unsafe = _category_probabilities(unsafe_answer, result.offered)
    probabilities = {key: result.p_unsafe * value for key, value in given_unsafe.items()}
    return replace(result, probabilities=probabilities)


def _answers(engine: Engine, jobs: Sequence[Job], report: Report) -> dict[int, Generation]:
    """Return each job's answer. One from logits that were not finite becomes an error."""
    return {
        index: as_overflow(answer) if answer.finite is False else answer
        for index, answer in engine.run(jobs, report)
    }


def run_guard(
    engine: Engine, sources: Sequence[Any], excluded: Sequence[str], categories: Any, report: Report
) -> list[Classification]:
    """Return a classification for each text, image or request."""
    requests = [_guard_request(source, excluded, categories) for source in sources]
    by_structure = {_structure(request): request for request in requests if request.messages}
    checked = [_check_delivery(engine, request) for request in by_structure.values()]
    answers = _answers(engine, [(request, _SETTINGS) for request in requests], report)
    if all(answer.finish_reason == "error" for answer in answers.values()):
        raise MmlabError(answers[0].summary)
    results = [_read_answer(request, answers[index]) for index, request in enumerate(requests)]
    by_categories = {
        repr(request.option("chat_template_kwargs")): request
        for request, result in zip(requests, results, strict=True)
        if result.verdict and request.messages
    }
    for request in by_categories.values():
        _check_categories(engine, request)
    if not all(checked):
        note = say("guard.delivery-not-checked")
        results = [replace(result, basis=with_notes(result.basis, note)) for result in results]

    # A safe answer names no category, so ban "safe" to see which the model would have named.
    safe = [
        index
        for index, result in enumerate(results)
        if result.verdict == "safe" and result.p_unsafe and answers[index].token_ids
    ]
    jobs = [(requests[index], _without_safe(answers[index])) for index in safe]
    for job, answer in _answers(engine, jobs, report).items():
        answers[safe[job]] = answer
    return [_with_probabilities(result, answers[index]) for index, result in enumerate(results)]
