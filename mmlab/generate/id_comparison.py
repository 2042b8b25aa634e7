"""Does the wrong token matter? A model's answers to vLLM's ids and to its processor's."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mmlab.core.deployment import Deployment
from mmlab.core.errors import clip
from mmlab.core.messages import counted
from mmlab.core.result import Result
from mmlab.generate.engines.base import Generation

Match = Literal["both", "vllm", "processor", "neither", "unexpanded", "failed"]
_MATCHES: dict[Match, str] = {
    "both": "gives these same ids.",
    "vllm": "gives vLLM's ids as calculated, not the processor's.",
    "processor": "gives the processor's ids, so this server does not drift.",
    "neither": "gives other ids than either. Check its release, flags and chat template.",
    "unexpanded": "leaves images unexpanded, so it cannot tell the two apart.",
    "failed": "gave no ids.",
}


@dataclass(frozen=True)
class Tokenized:
    """What a server's /tokenize says of the request."""

    matches: Match
    tokens: int | None = None
    parts_at: int | None = None  # the first position at which it differs from vLLM's calculated ids
    error: str | None = None

    def __str__(self) -> str:
        where = f" They part at position {self.parts_at}." if self.matches == "neither" else ""
        return f"The server's /tokenize {_MATCHES[self.matches]}{where} {self.error or ''}".strip()


class Chance(NamedTuple):
    """A token's probability on each side. None where it is not among that side's likeliest."""

    token: str
    vllm: float | None
    processor: float | None


def first_difference(ours: tuple[int, ...], theirs: tuple[int, ...]) -> int | None:
    if ours == theirs:
        return None
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(ours), len(theirs)))


@dataclass(frozen=True)
class IdComparison(Result):
    """Where the two prompts are the same, the model ran once and both sides hold that answer."""

    deployment: Deployment  # for which vLLM's ids were calculated
    places: int  # in which the two prompts differ
    vllm: Generation
    processor: Generation
    checked: bool = True  # False: the model has no formula, so vLLM's own ids are not known
    without_images: bool = False  # the engine could not take ids together with pixels
    vllm_fails: bool = False  # on this request, before its model runs
    server: Tokenized | None = None

    @property
    def fork(self) -> int | None:
        """The first token, from 0, in which the greedy answers differ."""
        return first_difference(self.vllm.token_ids, self.processor.token_ids)

    def chances(self, step: int = 0) -> list[Chance]:
        """The likeliest tokens at one step of the answer, the likeliest first."""
        ours, theirs = (
            {token: math.exp(value) for token, value in side.top_logprobs[step].items()}
            for side in (self.vllm, self.processor)
        )
        found = [Chance(token, ours.get(token), theirs.get(token)) for token in ours | theirs]
        return sorted(found, key=lambda each: -max(each.vllm or 0, each.processor or 0))

    @property
    def moved(self) -> float:
        """The total variation distance between the two next-token distributions, at least."""
        chances = self.chances()
        # A token that one side does not list is no likelier there than the last that it lists.
        our_last = min(each.vllm for each in chances if each.vllm is not None)
        their_last = min(each.processor for each in chances if each.processor is not None)
        gained = lost = 0.0
        for _, ours, theirs in chances:
            gained += max(0.0, (ours or 0) - (their_last if theirs is None else theirs))
            lost += max(0.0, (theirs or 0) - (our_last if ours is None else ours))
        return max(gained, lost)

    @property
    def _finding(self) -> str:
        if self.vllm == self.processor and not self.places:
            if not self.checked:
                return "mmlab cannot calculate vLLM's ids for this model; the processor's ran."
            return "The calculation gives vLLM the processor's ids, so there is no wrong token."
        moved = f"At least {self.moved:.1%} of the next token's probability moves."
        if (fork := self.fork) is None:
            tokens = counted(len(self.vllm.token_ids), "token")
            return f"The greedy answer is the same for {tokens}. {moved}"
        ours, theirs = (clip(side.pieces[fork], 24) for side in (self.vllm, self.processor))
        return (
            f"It matters here: at token {fork + 1} of the greedy answer, vLLM's ids give {ours} "
            f"and the processor's {theirs}. {moved}"
        )

    @property
    def summary(self) -> str:
        said = [self._finding]
        if self.vllm_fails:
            said.append("vLLM fails on this request before its model runs.")
        if self.without_images:
            said.append("The model ran without the images' embeddings.")
        if self.server:
            said.append(str(self.server))
        return " ".join(said)
