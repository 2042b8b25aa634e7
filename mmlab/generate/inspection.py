"""An inspected answer: what the model made of each token, and where it looked."""

import operator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mmlab.core.errors import MmlabError, clip
from mmlab.core.messages import counted, join, say
from mmlab.core.patches import Patches
from mmlab.core.progress import Report, reporting
from mmlab.core.request import Request
from mmlab.core.result import Result
from mmlab.core.storage import Bytes
from mmlab.generate.engines.answer_tokens import Token, mean_of
from mmlab.generate.engines.base import Engine, Generation
from mmlab.generate.engines.body import as_stored
from mmlab.generate.engines.settings import Settings
from mmlab.generate.given_answer import own_settings
from mmlab.generate.outputs import Reading, label_generation, loop_start_token, token_at
from mmlab.generate.readers import reader_for

if TYPE_CHECKING:
    from pandas import DataFrame

_NO_GAIN = 0.1  # nats per token, below which the images hardly matter


@dataclass(frozen=True)
class Inspection(Result):
    request: Request = field(repr=False)
    generation: Generation
    tokens: tuple[Token, ...] = field(repr=False)
    patches: tuple[Patches, ...] = field(default=(), repr=False)  # one for each image
    weights: Bytes = field(default=b"", repr=False)  # float32, [tokens, image tokens]
    parent: "Inspection | None" = field(default=None, repr=False)  # the answer it branched from

    @property
    def text(self) -> str:
        return self.generation.text

    @property
    def token_ids(self) -> tuple[int, ...]:
        return self.generation.token_ids

    @cached_property
    def reading(self) -> Reading:
        return label_generation(self.generation, self.request)

    @property
    def loop_start(self) -> int | None:
        """The position of the token in which a loop starts."""
        return loop_start_token(self.generation, self.reading.loop)

    @property
    def repeats(self) -> range:
        """The positions of a loop's repeats, which follow its first round."""
        loop = self.reading.loop
        if loop is None or not self.tokens:
            return range(0)
        first, last = (
            token_at(self.generation, at) or 0 for at in (loop.first_repeat, loop.end - 1)
        )
        return range(first, last + 1)

    def fork(self, other: "Inspection") -> int:
        """Return the position of the first token in which two answers differ."""
        pairs = enumerate(zip(self.tokens, other.tokens, strict=False))
        differing = (at for at, (one, two) in pairs if (one.id, one.text) != (two.id, two.text))
        return next(differing, min(len(self.tokens), len(other.tokens)))

    def _about_loop(self) -> str:
        sentence = say("inspect.loop", position=self.loop_start)
        repeats = self.tokens[self.repeats.start : self.repeats.stop]
        before = mean_of(self.tokens[: self.repeats.start], "image_gain")
        within = mean_of(repeats, "image_gain")
        if before is None or within is None:
            return sentence
        has_stopped = within < max(_NO_GAIN, before / 4)
        key = "inspect.loop-ignores-image" if has_stopped else "inspect.loop-uses-image"
        return join([sentence, say(key, before=before, within=within)])

    @property
    def summary(self) -> str:
        if not self.tokens:
            return say("inspect.no-tokens")
        if self.generation.finite is False:
            return say("inspect.nan")
        if self.repeats:
            return self._about_loop()
        position = min(range(len(self.tokens)), key=lambda at: self.tokens[at].logprob)
        least = {"position": position, "probability": np.exp(self.tokens[position].logprob)}
        sentence = say("inspect.least-likely", tokens=counted(len(self.tokens), "token"), **least)
        gain = mean_of(self.tokens, "image_gain")
        return sentence if gain is None else join([sentence, say("inspect.gain", gain=gain)])

    def check_position(self, position: Any) -> int:
        """Return the position as an index from 0. A negative one counts from the end."""
        try:
            return range(len(self.tokens))[operator.index(position)]
        except (IndexError, TypeError):
            raise MmlabError(
                f"The answer has no position {clip(position)}. Its {len(self.tokens):,} tokens "
                "are numbered from 0."
            ) from None

    def attention_weights(self) -> NDArray[np.float32]:
        """Return the attention as an array of [tokens, image tokens]."""
        if not self.weights:
            raise MmlabError(
                "This answer has no attention on images. That needs a request with an image, and "
                "a model from mmlab.load."
            )
        return np.frombuffer(self.weights, np.float32).reshape(len(self.tokens), -1)

    def attention(self, position: int) -> "DataFrame":
        """Return the attention with which this token was chosen, with a row for each image token.

        The boxes are in the pixels of the image's file, and the weights add up to the token's
        `image_attention`. A box is missing where mmlab does not know how the model splits images.
        """
        import pandas

        weights = self.attention_weights()[self.check_position(position)]
        boxes = [
            image.stored_boxes() if image.regions else np.full((image.embeddings, 4), np.nan)
            for image in self.patches
        ]
        frame = pandas.DataFrame(np.concatenate(boxes), columns=["left", "top", "right", "bottom"])
        frame.insert(0, "image", np.repeat(range(len(boxes)), list(map(len, boxes))))
        return frame.assign(weight=weights.astype(float))

    def branch(
        self,
        engine: Engine,
        position: int,
        token: str | int,
        *,
        progress: Report | bool = True,
        **settings: Any,
    ) -> "Inspection":
        """Put a text or a token id at this position, generate from there, and inspect the result.

        The settings are this answer's, unless you give others. `max_tokens` counts the new tokens.
        """
        position = self.check_position(position)
        if not isinstance(token, (str, int, np.integer)) or token == "":
            raise MmlabError(f"Give a text or a token id to go on from, not {clip(token)}.")
        merged = Settings.of(own_settings(self.generation) | settings)
        choice: str | int = token if isinstance(token, str) else int(token)
        for other in self.tokens[position].alternatives:
            if token == other.text and other.id is not None and engine.device:
                choice = other.id  # its text may encode to other ids
                break
        with reporting(progress) as report:
            reader = reader_for(engine, report)
            answer = reader.go_on(self.request, merged, self.tokens[:position], choice)
            branch = inspect_answer(engine, self.request, merged, answer, report)
        return replace(branch, parent=replace(self, parent=None))


def inspect_answer(
    engine: Engine, request: Request, settings: Settings, answer: Generation | None, report: Report
) -> Inspection:
    """Look inside the given answer, or else inside one that the engine generates."""
    inside = reader_for(engine, report).read(request, settings, answer)
    return Inspection(inside.generation.basis, as_stored(request), *inside)
