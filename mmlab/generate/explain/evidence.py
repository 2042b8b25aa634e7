"""One request with its answer, scored under any suspect."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mmlab.core.request import Request
from mmlab.generate.engines.base import Generation
from mmlab.generate.engines.body import as_sent
from mmlab.generate.engines.local.engine import LocalEngine
from mmlab.generate.engines.local.forward import encode_for_answer
from mmlab.generate.engines.local.image_features import fingerprint
from mmlab.generate.engines.local.reader import ids_of
from mmlab.generate.engines.settings import Settings
from mmlab.generate.explain.likelihood import Answer, Score, Scorer
from mmlab.generate.explain.suspects import Suspect

_WEIGHT_FAULTS = ("global-rope", "float16")


class Pair(NamedTuple):
    request: Request
    answer: Generation
    settings: dict[str, Any]  # those that the request or the caller names


@dataclass(frozen=True)
class Trial:
    """A suspect's score for each pair."""

    suspect: Suspect
    scores: tuple[Score, ...]
    prompt_tokens: int
    charge: float = 0.0  # for the forms that were tried, since one of many fits by chance

    @property
    def rank(self) -> tuple[bool, float]:
        fits = all(score.fits for score in self.scores)
        return not fits, self.charge + sum(score.cost for score in self.scores)


class Evidence:
    """One request with its answer, and the sound model's score for it."""

    def __init__(self, engine: LocalEngine, pair: Pair) -> None:
        self._engine, self.pair, named = engine, pair, pair.settings
        # A server that is not told the temperature takes the model's, or else 1, and
        # transformers decodes greedily. A penalty that is not named is a suspect.
        defaults = engine.model_defaults() | {"repetition_penalty": 1.0}
        options = [defaults | named, named, {"temperature": 0} | named]
        self.samplings = list(dict.fromkeys(map(Settings.of, options)))
        if self.samplings[0].greedy and "temperature" in named:
            del self.samplings[1:]
        self.request = as_sent(pair.request, self.samplings[0])
        self.answer = self._read(pair)
        inputs = encode_for_answer(engine, self.request, self.samplings[0], self.answer.ids)
        self.scorer, self._key = Scorer(engine, inputs), fingerprint(inputs)
        self.sound = self.score(self.scorer)
        if text := self.answer.text:  # the others start with the white space that it needed
            spelled = engine.encoder.decode(list(self.sound.ids))
            if stripped := spelled[: max(0, spelled.find(text))]:
                ids = tuple(engine.encoder.tokenize(stripped + text))
                self.answer = self.answer._replace(ids=ids)
        self._scores = {self._key: self.sound}

    def _read(self, pair: Pair) -> Answer:
        encoder, settings = self._engine.encoder, self.samplings[0]
        own_ids = ids_of(encoder, pair.answer)
        # max_tokens may have cut the last character in two.
        ids = own_ids or encoder.tokenize(pair.answer.text.rstrip("\ufffd"))
        has_ended = pair.answer.finish_reason == "stop"
        if not pair.answer.finish_reason and "max_tokens" in pair.settings:
            has_ended = 1.2 * len(ids) + 2 < settings.max_tokens  # it may have had more ids
        text = None if own_ids else encoder.decode(ids)
        return Answer(tuple(ids), text, not ids or (has_ended and not settings.stop))

    @property
    def may_have_overflowed(self) -> bool:
        """Whether it has id 0 or no text. Short of that, float16 rounds less than bfloat16."""
        return 0 in self.answer.ids or not self._engine.encoder.decode([*self.answer.ids]).strip()

    def as_scored(self, score: Score) -> Generation:
        """Return the answer with a score's ids, and with the sampling that was taken for it."""
        temperature = score.settings.temperature
        settings = next(each for each in self.samplings if each.temperature == temperature)
        text, given = self._engine.encoder.decode(list(score.ids)), self.pair.answer
        return Generation(given.basis, settings, text, given.finish_reason, score.ids)

    def hides_its_end(self, score: Score) -> bool:
        """Return whether the answer ends where the model goes on, and may have been cut off."""
        return score.goes_on and not (self.answer.has_ended or self.pair.answer.finish_reason)

    def score(self, scorer: Scorer, **changes: Any) -> Score:
        scores = (scorer.score(replace(each, **changes), self.answer) for each in self.samplings)
        return min(scores, key=lambda score: score.rank)

    def under(self, suspect: Suspect) -> tuple[Score, int]:
        """Return the score and the prompt's length. Inputs that were scored are not run again."""
        if suspect.cause == "no-stop-token":
            return self.score(self.scorer, ignore_eos=True), len(self.scorer.prompt)
        engine, request = self._engine, self.request
        if suspect.change:
            request = suspect.change(request)
        else:
            engine = engine.with_fault(suspect.cause)
        inputs = encode_for_answer(engine, request, self.samplings[0], self.answer.ids)
        key = fingerprint([inputs, suspect.cause] if suspect.cause in _WEIGHT_FAULTS else inputs)
        if key not in self._scores:
            self._scores[key] = self.score(Scorer(engine, inputs))
        return self._scores[key], inputs["input_ids"].shape[1]
