"""Tests whether a wrong token matters, by running vLLM's ids and the processor's on one model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError, clip
from mmlab.core.messages import counted, join, say
from mmlab.core.progress import Report
from mmlab.core.request import Part, Request
from mmlab.core.result import Result
from mmlab.core.trace import Trace
from mmlab.generate.engines.base import Engine, Generation, report_part, with_notes
from mmlab.generate.engines.settings import Settings

Match = Literal["both", "vllm", "processor", "neither", "unexpanded", "failed"]
TOP_LOGPROBS = 20  # the most that a vLLM server returns by default


@dataclass(frozen=True)
class Tokenized:
    """Whose ids a server's /tokenize returns for the request."""

    matches: Match
    tokens: int | None = None
    parts_at: int | None = None  # where they first differ from the ids calculated for vLLM
    error: str | None = None

    def __str__(self) -> str:
        return {
            "both": say("ids.server-both"),
            "vllm": say("ids.server-vllm"),
            "processor": say("ids.server-processor"),
            "neither": say("ids.server-neither", position=self.parts_at),
            "unexpanded": say("ids.server-unexpanded"),
            "failed": say("ids.server-failed", reason=self.error or ""),
        }[self.matches]


class Chance(NamedTuple):
    """A token's probability on each side, or None where it is not among the top tokens."""

    token: str
    vllm: float | None
    processor: float | None


def first_difference(left: Sequence[int], right: Sequence[int]) -> int | None:
    for index, (first, second) in enumerate(zip(left, right, strict=False)):
        if first != second:
            return index
    return None if len(left) == len(right) else min(len(left), len(right))


def _probabilities(answer: Generation, step: int) -> dict[str, float]:
    return {token: math.exp(logprob) for token, logprob in answer.top_logprobs[step].items()}


def _least_gain(side: dict[str, float], other: dict[str, float]) -> float:
    """Return a lower bound on the probability that `side` gives tokens beyond what `other` does."""
    unlisted = min(other.values())  # an unlisted token is no likelier than the last listed one
    return sum(max(0.0, value - other.get(token, unlisted)) for token, value in side.items())


@dataclass(frozen=True)
class IdComparison(Result):
    """The answers to both prompts. If the prompts are equal, both sides hold the same answer."""

    deployment: Deployment  # for which vLLM's ids were calculated
    places: int  # in how many the two prompts differ
    vllm: Generation
    processor: Generation
    checked: bool = True  # False if the model has no formula, so that vLLM's ids are unknown
    without_images: bool = False  # the engine cannot take ids together with pixels
    vllm_fails: bool = False  # on this request, before the model runs
    server: Tokenized | None = None

    @property
    def fork(self) -> int | None:
        """The index of the first token in which the greedy answers differ."""
        return first_difference(self.vllm.token_ids, self.processor.token_ids)

    def chances(self, step: int = 0) -> list[Chance]:
        """Return the top tokens at one step of the answer, the most likely first."""
        vllm, processor = _probabilities(self.vllm, step), _probabilities(self.processor, step)
        rows = [Chance(token, vllm.get(token), processor.get(token)) for token in vllm | processor]
        return sorted(rows, key=lambda row: -max(row.vllm or 0, row.processor or 0))

    @property
    def moved(self) -> float:
        """A lower bound on the total variation distance between the next-token distributions."""
        vllm, processor = _probabilities(self.vllm, 0), _probabilities(self.processor, 0)
        return max(_least_gain(vllm, processor), _least_gain(processor, vllm))

    def _comparison(self) -> str:
        if self.vllm == self.processor and not self.places:
            return say("ids.same-ids") if self.checked else say("ids.not-calculated")
        fork, moved = self.fork, say("ids.moved", share=self.moved)
        if fork is None:
            tokens = counted(len(self.vllm.token_ids), "token")
            return say("ids.same-answer", tokens=tokens, moved=moved)
        return say(
            "ids.answers-differ",
            position=fork + 1,
            vllm=clip(self.vllm.pieces[fork], 24),
            processor=clip(self.processor.pieces[fork], 24),
            moved=moved,
        )

    @property
    def summary(self) -> str:
        sentences = [self._comparison()]
        if self.vllm_fails:
            sentences.append(say("ids.vllm-fails"))
        if self.without_images:
            sentences.append(say("ids.without-images"))
        if self.server:
            sentences.append(str(self.server))
        return join(sentences)


def _reference_ids(trace: Trace) -> tuple[int, ...]:
    """Return the processor's ids, after checking that the trace can be run on a model."""
    if not isinstance(trace, Trace):
        raise MmlabError(f"{clip(trace)} is not a trace. Pass what mmlab.tokens returned.")
    if trace.reference_ids is None:
        raise MmlabError(f"The processor gives no ids to compare with. {trace.summary}")
    if trace.tokenizer != "model":
        raise MmlabError(
            "This trace has no ids for its text, since the model's tokenizer was not available. "
            "Give mmlab.tokens the model's folder, or log in with `hf auth login`."
        )
    if not all(image.known for image in trace.request.images):
        raise MmlabError("An image is only a URL. Give mmlab.tokens its file with images=.")
    return trace.reference_ids


def _request_with_pixels(trace: Trace) -> Request:
    """Return the rendered prompt, with its images and their settings as the server has them."""
    images = [
        image if patches.orientation != 1 else replace(image, rotated=False)
        for image, patches in zip(trace.request.images, trace.patches, strict=True)
    ]
    kwargs = trace.deployment.mm_processor_kwargs | trace.request.processor_kwargs
    return Request(
        prompt=trace.prompt or "".join(trace.pieces[token] for token in trace.prompt_ids),
        attached=tuple(map(Part.of, images)),
        options={"mm_processor_kwargs": kwargs},
    )


def _require_same_model(engine: Engine, trace: Trace, uses_pixels: bool) -> None:
    loaded, traced = engine.basis.model, trace.basis.model
    fix = "Give mmlab.tokens the engine's model."
    if trace.prompt is not None:  # None if the request itself gave ids
        ids = engine.prompt_ids(Request(prompt=trace.prompt, options={"add_special_tokens": False}))
        if trace.prompt_ids[-len(ids) :] != tuple(ids):
            raise MmlabError(f"{loaded} has a different tokenizer from {traced}. {fix}")
    if uses_pixels:
        ids = engine.prompt_ids(_request_with_pixels(trace))
        if ids.count(trace.embedding_id) != trace.ids.count(trace.embedding_id):
            raise MmlabError(f"{loaded} splits these images differently from {traced}. {fix}")


def ask_server(engine: Engine, trace: Trace) -> Tokenized:
    """Return whose ids the server's /tokenize gives for the trace's request."""
    try:
        ids = tuple(engine.prompt_ids(trace.request))
    except MmlabError as error:
        return Tokenized("failed", error=error.args[0])
    matches: Match = "neither"
    if ids == trace.ids:
        matches = "both" if ids == trace.reference_ids else "vllm"
    elif ids == trace.reference_ids:
        matches = "processor"
    elif ids == trace.prompt_ids:
        matches = "unexpanded"
    return Tokenized(matches, len(ids), first_difference(ids, trace.ids))


def _answer(
    engine: Engine, trace: Trace, ids: tuple[int, ...], settings: Settings, report: Report
) -> Generation:
    if trace.request.images and (with_ids := engine.with_ids(ids)):
        answer = with_ids.run_one(_request_with_pixels(trace), settings, report)
    else:
        if trace.request.images:
            ids = tuple(token for token in ids if token != trace.embedding_id)
        answer = engine.run_one(Request(prompt_token_ids=ids), settings, report)
    if answer.failed:
        raise MmlabError(answer.summary)
    if answer.finite is False:
        raise MmlabError("The model's logits are NaN. Run mmlab.triage to find out why.")
    if not answer.token_ids or not answer.top_logprobs or not answer.top_logprobs[0]:
        raise MmlabError("The engine returns no token ids or no logprobs. Use mmlab.load or vLLM.")
    return answer


def run_id_comparison(
    engine: Engine, trace: Trace, max_tokens: int, report: Report
) -> IdComparison:
    reference_ids, images = _reference_ids(trace), trace.request.images
    greedy = Settings(
        temperature=0, max_tokens=max_tokens, logprobs=True, top_logprobs=TOP_LOGPROBS
    )
    without_images = bool(images) and engine.with_ids(()) is None
    _require_same_model(engine, trace, uses_pixels=bool(images) and not without_images)
    vllm = processor = _answer(engine, trace, trace.ids, greedy, report_part(report, 0, 1, 2))
    if reference_ids != trace.ids:
        processor = _answer(engine, trace, reference_ids, greedy, report_part(report, 1, 1, 2))
    flags = trace.deployment.spell(trace.deployment.flags()) or say("ids.default-flags")
    notes = [
        say("ids.calculated-for", release=trace.basis.versions[0], flags=flags),
        say("ids.this-prompt-only"),
    ]
    if without_images:
        notes.append(say("ids.no-pixels"))
    elif not all(image.has_pixels for image in images):
        notes.append(say("ids.blank-image"))
    return IdComparison(
        basis=with_notes(vllm.basis, *notes),
        deployment=trace.deployment,
        checked=trace.checked,
        places=len(trace.differences),
        vllm=vllm,
        processor=processor,
        without_images=without_images,
        vllm_fails=trace.verdict == "error",
        server=ask_server(engine, trace) if engine.is_server else None,
    )
