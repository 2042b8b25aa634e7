"""Looks inside an answer with a model in this process."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from statistics import fmean
from typing import Any

import PIL.Image
import torch
from torch import Tensor

from mmlab.core.errors import MmlabError
from mmlab.core.media import Image
from mmlab.core.messages import say
from mmlab.core.patches import Patches, orientation_of
from mmlab.core.progress import Report
from mmlab.core.request import Request, user_turn
from mmlab.generate.engines.answer_tokens import Alternative, Inside, Token
from mmlab.generate.engines.base import Generation, with_notes
from mmlab.generate.engines.body import as_sent
from mmlab.generate.engines.local.encoding import Encoder, Inputs
from mmlab.generate.engines.local.engine import LocalEngine
from mmlab.generate.engines.local.forward import (
    POSITIONS_AT_ONCE,
    ImageAttention,
    answer_logits,
    encode_for_answer,
    logprobs_after,
    logprobs_before,
)
from mmlab.generate.engines.local.image_features import ImageFeatures
from mmlab.generate.engines.local.turns import sole_use
from mmlab.generate.engines.request_faults import change_pixels, with_image_faults
from mmlab.generate.engines.settings import Settings
from mmlab.models.family import Family
from mmlab.models.in_kernel import family_of

_with_grey_images = change_pixels(lambda picture: PIL.Image.new("RGB", picture.size, "grey"))


def family_in(engine: LocalEngine) -> Family:
    """Return the formula for the engine's images, with its processor's settings."""
    return family_of(engine.processor, engine.model.config.to_dict(), engine.plan.model)


def ids_of(encoder: Encoder, answer: Generation) -> list[int] | None:
    """Return the answer's own ids, unless it has none or they are from another tokenizer."""
    ids = list(answer.token_ids)
    if not answer.text:
        return ids or None
    return ids if answer.text.strip() in encoder.decode(ids) else None


class LocalReader:
    def __init__(self, engine: LocalEngine, report: Report) -> None:
        self._engine, self._encoder, self._report = engine, engine.encoder, report
        self._decode = engine.encoder.tokenizer.decode

    def _image_positions(self, inputs: Inputs) -> Tensor:
        image_id = getattr(self._engine.model.config, "image_token_id", -1)
        return (inputs["input_ids"][0] == image_id).nonzero()[:, 0]

    def _patches(self, original: Image, received: Image, request: Request) -> Patches:
        """Return where an image's tokens lie on the original, if its family has a formula."""
        family, regions = family_in(self._engine), []
        size, orientation = original.upright().size, orientation_of(original)
        alone = user_turn(received, mm_processor_kwargs=request.processor_kwargs)
        plain_encoder = replace(self._encoder, faults=("no-template",), forced_ids=None)
        count = len(self._image_positions(plain_encoder.encode(alone)))
        if family.has_formula and "image-rotated" not in self._encoder.faults:
            width, height = received.upright().size
            across, down = size[0] / width, size[1] / height
            regions = [
                replace(
                    region,
                    left=region.left * across,
                    top=region.top * down,
                    width=region.width * across,
                    height=region.height * down,
                )
                for region in family.configured(request.processor_kwargs).regions(width, height)
            ]
        is_right = sum(region.embeddings for region in regions) == count
        return Patches(*size, count, tuple(regions) if is_right else (), orientation)

    def _alternatives(
        self, ids: list[int], before: list[float], after: list[float], count: int
    ) -> dict[int, Alternative]:
        """Return a token, the `count` best before the settings, and the best that they leave."""
        return {
            token: Alternative(token, self._decode([token]), logprob, logprob_after)
            for rank, (token, logprob, logprob_after) in enumerate(
                zip(ids, before, after, strict=True)
            )
            if rank <= count or logprob_after > -math.inf
        }

    def _tokens(
        self, settings: Settings, prompt: list[int], ids: list[int], logits: Tensor
    ) -> Iterator[Token]:
        """Yield each token with all that the logits say about it."""
        stop_ids = {*self._engine.special_ids()["stop"], *settings.stop_token_ids}
        stop_index = [token for token in stop_ids if token < logits.shape[1]]
        count, pieces = settings.top_logprobs, iter(self._encoder.pieces(ids))
        logits = logits[: len(ids)]
        chunks = zip(
            torch.tensor(ids, device=logits.device)[:, None].split(POSITIONS_AT_ONCE),
            logprobs_before(logits),
            logprobs_after(self._engine, settings, prompt, ids, logits),
            strict=True,
        )
        for own, before, after in chunks if ids else ():
            others = torch.cat([own, before.topk(count).indices, after.topk(count).indices], 1)
            probabilities = before.exp()
            columns = (
                torch.special.entr(probabilities).sum(1),
                probabilities[:, stop_index].sum(1),
                others,
                before.gather(1, others),
                after.gather(1, others),
            )
            for entropy, stop, *rivals in zip(*(part.tolist() for part in columns), strict=True):
                by_id = self._alternatives(*rivals, count)  # type: ignore[call-arg]
                token = next(iter(by_id.values()))
                alternatives = tuple(sorted(by_id.values(), key=lambda other: -other.logprob))
                yield Token(
                    token.id,
                    next(pieces),
                    token.logprob,
                    entropy,
                    token.logprob_after,
                    stop,
                    alternatives=alternatives,
                )

    def _with_images(
        self, request: Request, tokens: list[Token], ids: list[int], weights: Tensor | None
    ) -> list[Token]:
        """Return the tokens with what the images add to each, and with their attention."""
        self._report("Reading the answer with grey images", None)
        grey = self._encoder.encode(_with_grey_images(request))
        logprobs = chain.from_iterable(logprobs_before(answer_logits(self._engine, grey, ids)))
        shares = [None] * len(ids) if weights is None else weights.sum(1).tolist()
        return [
            replace(token, image_gain=token.logprob - float(row[token.id]), image_attention=share)
            for token, row, share in zip(tokens, logprobs, shares, strict=False)
        ]

    def read(self, request: Request, settings: Settings, answer: Generation | None) -> Inside:
        model = self._engine.model
        # Generating encodes the images too.
        with sole_use(model, self._report), ImageFeatures().reused_by(model):
            return self._read(request, settings, answer)

    def _read(self, request: Request, settings: Settings, answer: Generation | None) -> Inside:
        engine, sent = self._engine, as_sent(request, settings)
        if answer is None:
            answer = engine.run_one(request, settings, self._report)
            if answer.failed:
                raise MmlabError(answer.summary)
            ids = list(answer.token_ids)
        else:
            ids = ids_of(self._encoder, answer) or self._encoder.tokenize(answer.text)
        self._report("Reading the answer", None)
        inputs = encode_for_answer(engine, sent, settings, ids)
        prompt, positions = inputs["input_ids"][0].tolist(), self._image_positions(inputs)
        received = with_image_faults(sent, self._encoder.faults).images
        watcher = ImageAttention(positions, len(prompt) - 1, len(ids)) if len(positions) else None
        tokens = list(
            self._tokens(settings, prompt, ids, answer_logits(engine, inputs, ids, watcher))
        )

        basis, weights = engine.basis, watcher.mean() if watcher and received else None
        patches: tuple[Patches, ...] = ()
        if received:
            tokens = self._with_images(sent, tokens, ids, weights)
            note = say("inspect.no-attention" if weights is None else "inspect.attention-caveat")
            basis = with_notes(basis, note)
        if weights is not None:
            pairs = zip(request.images, received, strict=True)
            patches = tuple(self._patches(original, image, sent) for original, image in pairs)
        logprobs = [token.logprob for token in tokens]
        finite = not any(map(math.isnan, logprobs))
        text = self._encoder.decode(ids)
        if answer.text and text.startswith(answer.text):
            text = answer.text  # without its stop string
        generation = Generation(
            basis,
            settings,
            text,
            answer.finish_reason,
            token_ids=tuple(ids),
            prompt_tokens=len(prompt),
            finite=finite,
            mean_logprob=fmean(logprobs) if finite and ids else None,
            token_ends=self._encoder.token_ends(ids),
        )
        data = b"" if weights is None else weights.numpy().tobytes()
        return Inside(generation, tuple(tokens), patches, data)

    def go_on(
        self, request: Request, settings: Settings, start: Sequence[Token], choice: str | int
    ) -> Generation:
        ids: list[Any] = [token.id for token in start]
        if None in ids:  # a server gave only the text
            ids = self._encoder.tokenize("".join(token.text for token in start))
        ids += self._encoder.tokenize(choice) if isinstance(choice, str) else [choice]
        sent = as_sent(request, settings)
        encode_for_answer(self._engine, sent, settings, ids)  # refuses an unknown id
        return self._engine.continue_from(sent, settings, ids, self._report)
