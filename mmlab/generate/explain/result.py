"""Why a server gave the answer that it did: the candidates, and the choice among them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mmlab.core.messages import counted, fixed, join, say
from mmlab.core.request import Request
from mmlab.core.result import Result
from mmlab.generate.engines.base import Generation
from mmlab.generate.engines.faults import FAULTS
from mmlab.generate.engines.settings import Settings

NONE, UNEXPLAINED, PENALTY = "none", "unexplained", "penalty"
# In nats. By Markov's inequality, each of 13 faults gets such a lead over the true model for at
# most 1 answer in 13 × 50, so at most 1 sound answer in 50 is blamed on any of them.
BLAME = 6.5
# Rounding errors have far thinner tails than sampling: this lead is about three times their spread.
_BLAME_GREEDY = 4.0
TIE = 3.0
# A small penalty fits any answer, and so does a lost stop token if the answer never reached one.
_NEVER_RULED_OUT = (NONE, PENALTY, "no-stop-token")


@dataclass(frozen=True)
class Candidate:
    """One possible cause, in the form of it that explains the answers best."""

    cause: str
    detail: str
    fits: bool  # whether it could have written the answers
    cost: float  # their negative log likelihood, with a charge for each form that was tried
    gap: float  # the nats by which their tokens fall short of its best ones
    prompt_tokens: int  # of the first request
    gaps: tuple[float, ...] = ()  # at each deciding token


@dataclass(frozen=True)
class DecidingToken:
    answer: int  # its index
    position: int
    text: str  # empty for the end of the answer
    before: str  # the end of the text before it
    instead: str  # the sound model's likeliest token there


def choose_causes(
    candidates: Sequence[Candidate], is_greedy: bool, prompt_tokens: int | None
) -> tuple[str, ...]:
    """Return the cause, and after it any that cannot be told from it.

    `candidates` starts with the sound model. `prompt_tokens` is the server's count, if known.
    """
    sound, *faults = candidates
    fitting = [fault for fault in faults if fault.fits]
    needed = _BLAME_GREEDY if is_greedy else BLAME
    lead = needed if sound.fits else TIE
    blamed = sorted(
        (fault for fault in fitting if fault.cost <= sound.cost - lead),
        key=lambda fault: fault.cost,
    )
    if blamed:
        tied = [fault for fault in fitting if fault.cost <= blamed[0].cost + TIE]
        tied = [fault for fault in tied if fault.prompt_tokens == prompt_tokens] or tied
        return tuple(fault.cause for fault in sorted(tied, key=lambda fault: fault.cost))
    is_beaten = any(fault.cost <= sound.cost - needed for fault in faults)
    return (NONE,) if sound.fits and not is_beaten else (UNEXPLAINED,)


def _names(candidates: Sequence[Candidate]) -> str:
    return join((fixed(candidate.cause) for candidate in candidates), ", ")


@dataclass(frozen=True)
class Explanation(Result):
    causes: tuple[str, ...]  # more than one if the answers cannot tell them apart
    candidates: tuple[Candidate, ...]  # the best first
    deciding: tuple[DecidingToken, ...] = field(repr=False)
    requests: tuple[Request, ...] = field(repr=False)
    answers: tuple[Generation, ...] = field(repr=False)  # with the settings that were assumed
    penalty: dict[str, float] = field(default_factory=dict)  # each kind that fits, the best first

    @property
    def cause(self) -> str:
        return self.causes[0]

    @property
    def is_greedy(self) -> bool:
        return all(answer.settings.greedy for answer in self.answers)

    def candidate(self, cause: str) -> Candidate:
        return {candidate.cause: candidate for candidate in self.candidates}[cause]

    @property
    def not_ruled_out(self) -> list[Candidate]:
        """The faults under which the answers are about as likely as under the sound model."""
        limit = self.candidate(NONE).cost + TIE
        faults = (other for other in self.candidates if other.cause not in _NEVER_RULED_OUT)
        return [fault for fault in faults if fault.fits and fault.cost <= limit]

    def _describe(self, cause: str) -> str:
        detail = self.candidate(cause).detail
        what = say("explain.penalty") if cause == PENALTY else fixed(FAULTS[cause]["means"])
        return say("explain.with-detail", what=what, detail=detail) if detail else what

    def _about_tie(self) -> str:
        tied = list(map(self.candidate, self.causes))
        others = join(map(self._describe, self.causes[1:]), ", or ")
        if len({candidate.prompt_tokens for candidate in tied}) == 1:
            return say("explain.tie", others=others)
        counts = (
            say("explain.count", count=candidate.prompt_tokens, cause=fixed(candidate.cause))
            for candidate in tied
        )
        return say("explain.tie-with-counts", others=others, counts=join(counts, ", "))

    @property
    def summary(self) -> str:
        sound, tokens = self.candidate(NONE), sum(len(each.token_ids) for each in self.answers)
        amount = counted(tokens, "token")
        if self.cause == NONE:
            key = "explain.sound-greedy" if self.is_greedy else "explain.sound-sampled"
            rest = self.not_ruled_out and say("explain.open", causes=_names(self.not_ruled_out))
            return join([say(key, tokens=amount), rest or ""])
        if self.cause == UNEXPLAINED:
            closest = min(self.candidates, key=lambda candidate: candidate.cost)
            sentence = say("explain.unexplained", tokens=amount)
            if closest.cost > sound.cost / 2:
                return sentence
            return join([sentence, say("explain.closest", what=self._describe(closest.cause))])
        best = self.candidate(self.cause)
        evidence = say("explain.lead", tokens=amount, nats=sound.cost - best.cost)
        if self.is_greedy:
            evidence = say("explain.gaps", tokens=amount, gap=best.gap, sound=sound.gap)
        sentence = say("explain.cause", what=self._describe(self.cause), evidence=evidence)
        return join([sentence, self._about_tie() if self.causes[1:] else ""])

    def fix_for(self, cause: str) -> str:
        if cause == PENALTY:
            neutral = (f"{name}={getattr(Settings, name):g}" for name in self.penalty)
            return say("explain.fix-penalty", neutral=fixed(" and ".join(neutral)))
        if cause == UNEXPLAINED:
            return say("explain.fix-unexplained")
        return "" if cause == NONE else fixed(FAULTS[cause]["fix"])

    @property
    def fix(self) -> str:
        return self.fix_for(self.cause)
