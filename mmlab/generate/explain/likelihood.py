"""How likely it is that a model, with given inputs and settings, wrote a given answer.

Rounding in bfloat16 moves each logit a little, which acts like sampling at a small temperature.
So greedy and sampled answers are scored alike: by their negative log likelihood, in nats.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmlab.generate.engines.local.encoding import Inputs
from mmlab.generate.engines.local.engine import LocalEngine
from mmlab.generate.engines.local.forward import POSITIONS_AT_ONCE, answer_logits, logprobs_after
from mmlab.generate.engines.settings import Settings

_ROUNDING = 1 / 320  # of the largest logit; bfloat16 has 8 bits
_MAX_COST = 20.0  # of one token, so that one place cannot decide a ranking alone
_IMPOSSIBLE = 16.0  # the surprise of a token that rules a candidate out
_AFTER_A_STOP: dict[str, Any] = {"cost": _MAX_COST, "gap": _MAX_COST, "surprise": math.inf}
_SURPRISING = 4.0  # from here on, another spelling of the same text is looked for
_MAX_RESPELLINGS = 12
_RIVALS = 8  # the likeliest tokens, among which another spelling may start
_LEAST_RIVAL = 12.0  # the cost beyond which a token is no rival
_SHORTLIST = 64  # the likeliest tokens, on which a penalty's value is fitted


class Answer(NamedTuple):
    ids: tuple[int, ...]
    text: str | None  # set if the ids are only one way to spell it
    has_ended: bool  # a stop token must follow, which the text does not show


class Step(NamedTuple):
    """One token under one candidate."""

    cost: float
    gap: float  # by how many nats it falls short of the best token
    surprise: float  # -log of the chance of a token that is at most as likely
    expected: float  # the mean of the cost, had the candidate written it
    variance: float
    rivals: list[int]  # the likeliest tokens, in order


@dataclass(frozen=True)
class Score:
    ids: tuple[int, ...]
    steps: tuple[Step, ...]  # with one more than `ids` for the end of an answer that has ended
    goes_on: bool  # the model would not have ended the answer here
    settings: Settings

    @property
    def cost(self) -> float:
        return sum(step.cost for step in self.steps)

    @property
    def fits(self) -> bool:
        """Whether the candidate could have written the answer."""
        excess = self.cost - sum(step.expected for step in self.steps)
        spread = math.sqrt(sum(step.variance for step in self.steps))
        allowed = 10 + 3 * spread + 0.08 * len(self.steps)  # real rounding may be twice ours
        return excess < allowed and all(step.surprise < _IMPOSSIBLE for step in self.steps)

    @property
    def rank(self) -> tuple[bool, float]:
        return not self.fits, self.cost


def _rounding(logits: Tensor) -> Tensor:
    """Return the temperature that stands for the rounding at each position."""
    largest = torch.maximum(logits.amax(1), -logits.amin(1)).float()
    return (largest * _ROUNDING).nan_to_num(posinf=0.1).clamp(1e-4, 0.5)


def _steps(logprobs: Tensor, drawn: Tensor, tokens: list[int]) -> list[Step]:
    index = torch.tensor(tokens, device=drawn.device)[:, None]
    own, chances = drawn.gather(1, index), drawn.exp()
    expected = -(chances * drawn).sum(1)
    columns = (
        -own[:, 0].clamp(min=-_MAX_COST),
        (logprobs.amax(1) - logprobs.gather(1, index)[:, 0]).clamp(max=99),
        -chances.where(drawn <= own, 0).sum(1).log(),
        expected,
        ((chances * drawn**2).sum(1) - expected**2).clamp(min=0),
    )
    best = drawn.topk(_RIVALS)
    likely = best.indices.where(best.values > -_LEAST_RIVAL, -1).tolist()
    rivals = [[token for token in row if token >= 0] for row in likely]
    return [
        Step(*row) for row in zip(*(column.tolist() for column in columns), rivals, strict=True)
    ]


class Scorer:
    """Scores answers to one prompt. It runs the model once for each spelling."""

    def __init__(self, engine: LocalEngine, inputs: Inputs) -> None:
        self._engine, self._inputs, self._encoder = engine, inputs, engine.encoder
        self.prompt: list[int] = inputs["input_ids"][0].tolist()
        self._end_ids = engine.special_ids()["stop"] or [0]
        self._last_logits: dict[tuple[int, ...], Tensor] = {}

    def _logits(self, ids: tuple[int, ...]) -> Tensor:
        if ids not in self._last_logits:
            logits = answer_logits(self._engine, self._inputs, ids).clone()
            # Samplers take id 0 where the logits have overflowed.
            overflowed = logits.isnan().any(1) | logits.isposinf().any(1)
            logits[overflowed] = 0
            logits[overflowed, 0] = _MAX_COST * 2
            if overflowed[-1] and not self._encoder.decode([0]):  # pad tokens end the text too
                logits[-1, self._end_ids] = _MAX_COST * 2
            # The first spelling is kept beside the latest, since every penalty starts from it.
            self._last_logits = dict(list(self._last_logits.items())[:1]) | {ids: logits}
        return self._last_logits[ids]

    def _after(self, settings: Settings, ids: tuple[int, ...]) -> Iterator[Tensor]:
        return logprobs_after(self._engine, settings, self.prompt, ids, self._logits(ids))

    def _distributions(
        self, settings: Settings, ids: tuple[int, ...]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield, in chunks, the logprobs after the penalties and those of the draw."""
        kept = None
        if not settings.greedy and (settings.top_p < 1 or settings.top_k > 0 or settings.min_p):
            # Rounding can let one more token into top_p, however unlikely that one is.
            kept = self._after(replace(settings, top_p=(1 + 3 * settings.top_p) / 4), ids)
        penalised = self._after(replace(settings, temperature=0), ids)
        noises = _rounding(self._logits(ids))[:, None].split(POSITIONS_AT_ONCE)
        for logprobs, noise in zip(penalised, noises, strict=True):
            scores = logprobs / noise.clamp(min=settings.temperature)
            if kept:
                edge = logprobs.where(next(kept).isfinite(), 0).amin(1, keepdim=True)
                scores -= (edge - logprobs).clamp(min=0) / noise
            # A CPU is slow on the tiny numbers that lower scores would give.
            scores = (scores - scores.amax(1, keepdim=True)).clamp_(min=-60)
            yield logprobs, scores.log_softmax(1)

    def _score(self, settings: Settings, ids: tuple[int, ...], has_ended: bool) -> Score:
        steps: list[Step] = []
        for logprobs, drawn in self._distributions(settings, ids):
            tokens = list(ids[len(steps) : len(steps) + len(drawn)])
            if len(tokens) < len(drawn):
                tokens.append(self._end_ids[int(drawn[-1, self._end_ids].argmax())])
            steps += _steps(logprobs, drawn, tokens)
        stop_ids = {*settings.stop_token_ids}
        if not settings.ignore_eos:
            stop_ids |= {*self._engine.special_ids()["stop"]}
        for position, token in enumerate(ids[:-1], 1):
            if token in stop_ids:
                steps[position] = steps[position]._replace(**_AFTER_A_STOP)
        has_stop_id = bool(ids) and ids[-1] in stop_ids
        goes_on = not has_stop_id and steps[-1].surprise > _SURPRISING
        if has_stop_id or not has_ended:
            steps.pop()
        return Score(ids, tuple(steps), goes_on, settings)

    def _respelled(self, score: Score, position: int, text: str) -> tuple[int, ...] | None:
        """Return ids that spell the same text with another likely token at this position."""
        may_stop = not score.settings.ignore_eos
        for rival in score.steps[position].rivals:
            if rival in score.ids[position : position + 1] or (may_stop and rival in self._end_ids):
                continue
            start = (*score.ids[:position], rival)
            spelled = self._encoder.decode(list(start))
            if not text[:1].isspace():  # a client may have stripped the answer
                spelled = spelled.lstrip()
            if text.startswith(spelled) or text == spelled.rstrip():
                ids = (*start, *self._encoder.tokenize(text[len(spelled) :]))
                if self._encoder.decode(list(ids)).strip() == text.strip():
                    return ids
        return None

    def score(self, settings: Settings, answer: Answer) -> Score:
        """Return the answer's score, in the likeliest spelling if only its text is known."""
        best = score = self._score(settings, answer.ids, answer.has_ended)
        if answer.text is None:
            return best
        position, tried = 0, {answer.ids}
        while position < len(score.steps) and len(tried) <= _MAX_RESPELLINGS:
            # A wrong spelling may show only a token or two later.
            suspicious = range(position, max(-1, position - 3), -1)
            for place in suspicious if score.steps[position].surprise > _SURPRISING else ():
                ids = self._respelled(score, place, answer.text)
                if ids is None or ids in tried:
                    continue
                tried.add(ids)
                other = self._score(settings, ids, answer.has_ended)
                best = min(best, other, key=lambda spelling: spelling.rank)
                if other.cost < score.cost or (settings.greedy and place == position):
                    score, position = other, place
                    break
            if score.steps[position].surprise >= _IMPOSSIBLE:
                break
            position += 1
        return best

    def penalty_costs(self, score: Score, name: str, values: Sequence[float]) -> Tensor:
        """Return roughly what the scored tokens would cost with each value of one more penalty."""
        settings = replace(score.settings, **{name: getattr(Settings, name)})
        logits = self._logits(score.ids)
        amounts = torch.tensor(values, device=logits.device)[:, None]
        counts = torch.zeros(logits.shape[1], device=logits.device)
        if name == "repetition_penalty":
            counts[[token for token in self.prompt if token < len(counts)]] = 1
        total = torch.zeros(len(values), device=logits.device)
        penalised = chain.from_iterable(self._after(replace(settings, temperature=0), score.ids))
        rows = zip(score.ids, logits, penalised, _rounding(logits).tolist(), strict=False)
        for token, raw, logprobs, noise in rows:
            best = logprobs.topk(_SHORTLIST).indices
            shortlist = torch.cat([best.new_tensor([token]), best[best != token]])
            raw, seen = raw[shortlist].float(), counts[shortlist]
            if name == "repetition_penalty":
                change = (raw / amounts).where(raw > 0, raw * amounts) - raw
            else:
                change = -amounts * (seen if name == "frequency_penalty" else 1)
            scores = (logprobs[shortlist] + change * (seen > 0)) / max(settings.temperature, noise)
            total -= scores.log_softmax(1)[:, 0].clamp(min=-_MAX_COST)
            counts[token] += 1
        return total.cpu()
