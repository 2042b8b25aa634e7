"""The state that the host keeps for one row of a batch: its tokens, its repeats and its end."""

import random
from collections.abc import Collection, Sequence

from mmlab.generate.engines.local.repeats import Decode, RepeatPenalties
from mmlab.generate.engines.settings import Settings


class Row:
    """One answer while it is being generated."""

    def __init__(
        self, settings: Settings, prompt: Sequence[int], eos: Collection[int], decode: Decode
    ) -> None:
        self.settings, self.prompt, self._decode = settings, prompt, decode
        seed = None if settings.seed == -1 else settings.seed
        self.random_key = random.Random(seed).getrandbits(63)
        self.banned_until_min_tokens = {*eos, *settings.stop_token_ids}
        self._stop_ids = {*(() if settings.ignore_eos else eos), *settings.stop_token_ids}
        self.repeats = None
        if settings.no_repeat_ngram_size or settings.dry_multiplier:
            self.repeats = RepeatPenalties(settings, prompt, decode)
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.entropies: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.finish_reason = ""
        self.error: str | None = None
        self.max_length = settings.max_tokens
        # All of its prompt's encoding and prefill, as if no other row shared them, and an equal
        # share of each step that it took part in.
        self.seconds = 0.0
        self._searched = 0  # no stop string ends within this many characters
        self._stop_offset: int | None = None

    @property
    def text(self) -> str:
        has_stop_id = self.tokens and self.tokens[-1] in self._stop_ids
        return self._decode(self.tokens[:-1] if has_stop_id else self.tokens)[: self._stop_offset]

    @property
    def position(self) -> int:
        """The number of tokens before its last one, which is the next step's input."""
        return len(self.prompt) + len(self.tokens) - 1

    def _find_stop_string(self) -> int | None:
        """Return the offset of the stop string that the new text completes first, if any."""
        text = self.text.rstrip("\ufffd")  # the next token may complete this character
        searched, self._searched = self._searched, len(text)
        if len(self.tokens) <= self.settings.min_tokens:
            return None
        starts_by_end: dict[int, int] = {}
        for stop in self.settings.stop:
            start = text.find(stop, max(0, searched - len(stop) + 1))
            if start >= 0:
                starts_by_end.setdefault(start + len(stop), start)
        return starts_by_end[min(starts_by_end)] if starts_by_end else None

    def fail(self, error: str) -> None:
        self.finish_reason, self.error = "error", error

    def begin_with(self, start: Sequence[int]) -> None:
        """Take given tokens as the answer's first. They do not count towards max_tokens."""
        self.max_length += len(start)
        for token in start:
            if not self.finish_reason:
                self.add(token, 0.0)

    def add(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if self.repeats:
            self.repeats.add(token)
        if self.settings.stop and token not in self._stop_ids:
            self._stop_offset = self._find_stop_string()
        if token in self._stop_ids or self._stop_offset is not None:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_length:
            self.finish_reason = "length"
