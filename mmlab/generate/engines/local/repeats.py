"""The penalties for continuing a repeated sequence: the n-gram ban and DRY."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from mmlab.generate.engines.settings import Settings

Decode = Callable[[list[int]], str]
_MAX_DRY_LENGTH = 50  # by this length the penalty exceeds any logit


class RepeatPenalties:
    """Applies no_repeat_ngram_size and DRY. Both count the prompt, unless the ban has a window."""

    def __init__(self, settings: Settings, prompt: Sequence[int], decode: Decode) -> None:
        self._settings, self._decode = settings, decode
        self._prompt_length = len(prompt)
        start = max(0, len(prompt) - max(_MAX_DRY_LENGTH, settings.no_repeat_ngram_size))
        self._tokens = np.array(prompt[:start], np.int64)
        # For each token, how many of the tokens just before it equal the end of the text.
        self._matched = np.zeros(start, np.int64)
        self._since_breaker = 0
        for token in prompt[start:]:
            self.add(token)

    def _is_breaker(self, token: int) -> bool:
        text = self._decode([token])
        return any(breaker in text for breaker in self._settings.dry_sequence_breakers)

    def add(self, token: int) -> None:
        self._matched = np.append(0, np.where(self._tokens == token, self._matched + 1, 0))
        self._tokens = np.append(self._tokens, token)
        self._since_breaker = 0 if self._is_breaker(token) else self._since_breaker + 1

    def _banned(self) -> set[int]:
        """Return the tokens that would complete an n-gram which lies wholly in the window."""
        size, window = self._settings.no_repeat_ngram_size, self._settings.no_repeat_ngram_window
        start = max(self._prompt_length, len(self._tokens) - window) if window else 0
        ends = slice(start + size - 1, None)
        banned = self._tokens[ends][self._matched[ends] >= size - 1]
        return set(banned.tolist()).difference(self._settings.no_repeat_ngram_whitelist)

    def penalties(self) -> dict[int, float]:
        """Return what to subtract from the logit of each token that would continue a repeat."""
        settings = self._settings
        penalties: dict[int, float] = {}
        if settings.dry_multiplier:
            lengths = np.minimum(self._matched, min(self._since_breaker, _MAX_DRY_LENGTH))
            for position in np.flatnonzero(lengths >= settings.dry_allowed_length):
                token = int(self._tokens[position])
                if token in penalties or not self._is_breaker(token):
                    excess = int(lengths[position]) - settings.dry_allowed_length
                    penalty = settings.dry_multiplier * settings.dry_base**excess
                    penalties[token] = max(penalties.get(token, 0), penalty)
        if settings.no_repeat_ngram_size:
            penalties |= dict.fromkeys(self._banned(), math.inf)
        return penalties
