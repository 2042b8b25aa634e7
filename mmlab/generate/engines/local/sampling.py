"""Samples the next token of all rows at once on the model's device, by vLLM's rules.

top_k and top_p are exact, yet the vocabulary is never sorted. Scores are held in blocks, as
[rows, blocks, _BLOCK], so that a search looks at the blocks first and then inside a few of them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmlab.generate.engines.local.rows import Row
from mmlab.generate.engines.settings import Settings

_BLOCK = 512
_GROUP = 32  # tokens that the CPU's shortcut for top_p keeps or drops together
_DIGIT_BITS = 15  # a float32 in [0, 1] has 30 bits, which order it like an integer
_BINS = 2**_DIGIT_BITS
_MIN_TEMPERATURE = 1e-2  # vLLM raises any smaller temperature to this, unless it is greedy
_MIN_SCORE = -80.0  # such a token is never drawn, and a CPU is slow on smaller weights
# SplitMix64's constants, as signed 64-bit integers.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_MIX_1 = 0xBF58476D1CE4E5B9 - 2**64
_MIX_2 = 0x94D049BB133111EB - 2**64


def _exponential_noise(keys: Tensor, counters: Tensor) -> Tensor:
    """Return noise from SplitMix64, so that a row's draws depend on its seed alone."""

    def shift_right(bits: Tensor, count: int) -> Tensor:
        return (bits >> count) & (2 ** (64 - count) - 1)

    bits = keys + counters * _GAMMA
    bits = (bits ^ shift_right(bits, 30)) * _MIX_1
    bits = (bits ^ shift_right(bits, 27)) * _MIX_2
    return -((shift_right(bits, 32).double() + 0.5) / 2**32).log()


def _select_block(values: Tensor, block: Tensor) -> Tensor:
    """Return each row's values in the block that `block`, [rows, 1], names."""
    return values.gather(1, block[:, :, None].expand(-1, -1, values.shape[2])).flatten(1)


class _TopP:
    """Zeroes each row's least likely tokens, up to 1 - top_p of its mass. No weight exceeds 1."""

    def __init__(self, top_p: Tensor, width: int) -> None:
        self._top_p = top_p
        # Reused between steps: on a CPU, allocating this much costs more than the arithmetic.
        dtypes = (torch.float64, torch.int64, torch.int32, torch.float32)
        self._scratch = [top_p.new_empty(len(top_p) * width, dtype=dtype) for dtype in dtypes]

    def _scratch_like(self, weights: Tensor) -> list[Tensor]:
        return [buffer[: weights.numel()].view(weights.shape) for buffer in self._scratch]

    def _lowest_bin(self, weights: Tensor, digits: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """Return the digit at which the mass from the top reaches `wanted`, and its part of it."""
        masses, bins, _, _ = self._scratch_like(weights)
        histogram = masses.new_zeros(len(masses), _BINS)
        bins.copy_(digits.bitwise_and_(_BINS - 1))  # the mask also keeps a NaN inside the table
        histogram = histogram.scatter_add_(1, bins, masses.copy_(weights)).flip(1)
        running = histogram.unflatten(1, (-1, _BLOCK)).cumsum(2)  # short scans are faster on a GPU
        totals = running[:, :, -1:]
        running = (running + (totals.cumsum(1) - totals)).flatten(1)
        index = torch.searchsorted(running, wanted).clamp_(max=_BINS - 1)
        above = running.gather(1, index) - histogram.gather(1, index)
        return (_BINS - 1 - index).int(), wanted - above

    def _cut(self, weights: Tensor, wanted: Tensor) -> None:
        """Find the smallest weight that stays, from histograms of its high and its low bits."""
        flat = weights.flatten(1)
        bits = flat.view(torch.int32)
        _, _, digits, spare = self._scratch_like(flat)
        torch.bitwise_right_shift(bits, _DIGIT_BITS, out=digits)
        high, wanted = self._lowest_bin(flat, digits, wanted)
        torch.mul(digits.eq_(high), bits, out=spare.view(torch.int32))  # only that bin's weights
        low, wanted = self._lowest_bin(spare, digits.copy_(bits), wanted)
        threshold = (high << _DIGIT_BITS | low).view(torch.float32)[:, :, None]

        # Among tokens with exactly that weight the lower ids stay, as in vLLM's GPU kernel.
        tied = torch.eq(weights, threshold, out=spare.view_as(weights))
        rank = torch.cumsum(tied, 2, out=digits.view(torch.float32).view_as(weights))
        counts = rank[:, :, -1:]
        room = (wanted[:, :, None] / threshold).ceil().float() - (counts.cumsum(1) - counts)
        stays = rank.le_(room).mul_(tied)
        weights.mul_(stays.add_(torch.gt(weights, threshold, out=tied)))

    def apply(self, weights: Tensor) -> None:
        groups = weights.view(len(weights), -1, _GROUP)
        wanted = self._top_p * weights.sum(2).sum(1, keepdim=True, dtype=torch.float64)
        if not weights.is_cpu:  # the shortcut would make the host wait, and saves little on a GPU
            return self._cut(weights, wanted)
        # If the groups' largest weights alone reach the wanted mass, the lighter groups can go.
        maxima = groups.amax(2)
        digits = maxima.view(torch.int32) >> _DIGIT_BITS
        needed = int((digits >= self._lowest_bin(maxima, digits, wanted)[0]).sum(1).max())
        if needed > maxima.shape[1] // 2:
            return self._cut(weights, wanted)
        best = maxima.topk(needed, sorted=False).indices.sort().values[:, :, None]
        best = best.expand(-1, -1, _GROUP)
        shortlist = groups.gather(1, best)
        self._cut(shortlist, wanted)
        groups.zero_().scatter_(1, best, shortlist)


def batch_order(settings: Settings) -> tuple[bool, bool]:
    """Sort greedy rows first and rows with top_p last, so that each kind is one slice."""
    return not settings.greedy, settings.top_p < 1


def _padded(lists: Sequence[list[int]]) -> list[list[int]]:
    longest = max(map(len, lists))
    return [ids[:1] * (longest - len(ids)) + ids for ids in lists]


class Sampler:
    """Samples for rows that are sorted by `batch_order`. Either all have tokens, or none has."""

    def __init__(self, rows: Sequence[Row], vocab_size: int, device: Any) -> None:
        self._rows, self._vocab_size, self._device = rows, vocab_size, device
        self._step = 0  # tokens that it has added to each row
        self._scores = torch.empty(len(rows), math.ceil(vocab_size / _BLOCK), _BLOCK, device=device)
        self._spare = torch.empty(self._scores.numel(), device=device)
        self._prepare_penalties()
        self._prepare_biases()
        self._greedy_rows = sum(row.settings.greedy for row in rows)
        self._prepare_draws(rows[self._greedy_rows :])
        self._logprob_rows = [index for index, row in enumerate(rows) if row.settings.logprobs]
        self._logprob_index = self._tensor(self._logprob_rows, torch.int64)
        self._top_logprobs = min(vocab_size, max(row.settings.top_logprobs for row in rows))

    def _tensor(self, values: Any, dtype: Any = torch.float32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self._device)

    def _column(self, rows: Sequence[Row], setting: str, neutral: float) -> Tensor | None:
        """Return a setting's value for each row, or None if no row uses it."""
        values = [getattr(row.settings, setting) for row in rows]
        return self._tensor(values)[:, None] if set(values) - {neutral} else None

    def _prepare_penalties(self) -> None:
        rows = self._rows
        self._repetition = self._column(rows, "repetition_penalty", 1)
        self._frequency = self._column(rows, "frequency_penalty", 0)
        self._presence = self._column(rows, "presence_penalty", 0)
        # The prompts' ids, then the answers'. Each is padded on the left with its own first id,
        # which changes only the frequency penalty.
        prompts = [[] for _ in rows] if self._repetition is None else [*map(self._prompt_ids, rows)]
        has_penalties = any(
            column is not None for column in (self._repetition, self._frequency, self._presence)
        )
        answers = [row.tokens if has_penalties else [] for row in rows]
        history = self._tensor(
            [
                [*ids, *answer]
                for ids, answer in zip(_padded(prompts), _padded(answers), strict=True)
            ],
            torch.int64,
        )
        self._answer_start, self._history_end = max(map(len, prompts)), history.shape[1]
        longest = max(map(len, answers))
        self._answer_padding = self._tensor([[longest - len(ids)] for ids in answers], torch.int64)
        capacity = self._history_end + max(row.max_length - len(row.tokens) for row in rows)
        self._history = torch.empty(len(rows), capacity, dtype=torch.int64, device=self._device)
        self._history[:, : self._history_end] = history

    def _prompt_ids(self, row: Row) -> list[int]:
        return [token for token in set(row.prompt) if token < self._vocab_size]

    def _prepare_biases(self) -> None:
        """Collect logit_bias and min_tokens as (index in the scores, amount, step when it ends)."""
        biases = []
        for index, row in enumerate(self._rows):
            offset, settings = index * self._scores[0].numel(), row.settings
            for token, amount in settings.logit_bias.items():
                biases.append((offset + token, amount, row.max_length - len(row.tokens)))
            if (missing := settings.min_tokens - len(row.tokens)) > 0:
                banned = [
                    token for token in row.banned_until_min_tokens if token < self._vocab_size
                ]
                biases += [(offset + token, -math.inf, missing) for token in banned]
        dtypes = (torch.int64, torch.float32, torch.int64)
        self._biases = list(map(self._tensor, zip(*biases, strict=True), dtypes))

    def _prepare_draws(self, rows: Sequence[Row]) -> None:
        self._random_keys = self._tensor([row.random_key for row in rows], torch.int64)[:, None]
        self._counters = torch.arange(self._scores.shape[1] + _BLOCK, device=self._device)
        self._first_steps = self._tensor([len(row.tokens) for row in rows], torch.int64)[:, None]
        temperatures = [max(row.settings.temperature, _MIN_TEMPERATURE) for row in rows]
        self._temperature = self._tensor(temperatures)[:, None, None]
        self._min_p = self._column(rows, "min_p", 0)
        top_k = {
            index: row.settings.top_k
            for index, row in enumerate(rows)
            if 0 < row.settings.top_k < self._vocab_size
        }
        self._top_k_rows = self._tensor(list(top_k), torch.int64)
        self._top_k = self._tensor(list(top_k.values()), torch.int64)[:, None]
        self._max_top_k = max(top_k.values(), default=0)
        top_p = [[row.settings.top_p] for row in rows if row.settings.top_p < 1]
        self._first_top_p_row = len(rows) - len(top_p)
        self._top_p = _TopP(self._tensor(top_p, torch.float64), self._scores[0].numel())

    def _penalise_repeats(self, scores: Tensor) -> None:
        changes = {
            index * scores.shape[1] + token: -penalty
            for index, row in enumerate(self._rows)
            if row.repeats
            for token, penalty in row.repeats.penalties().items()
            if token < self._vocab_size
        }
        if changes:
            indices = self._tensor(list(changes), torch.int64)
            scores.view(-1).index_add_(0, indices, self._tensor(list(changes.values())))

    def apply_penalties(self, logits: Tensor) -> Tensor:
        """Return the scores in blocks. Of vLLM's penalties, only repetition counts the prompt."""
        scores = self._scores.flatten(1)
        scores[:, : self._vocab_size] = logits
        scores[:, self._vocab_size :] = -math.inf
        if self._biases:
            indices, amounts, ends = self._biases
            scores.view(-1).index_add_(0, indices, amounts.where(ends > self._step, 0))
        history = self._history[:, : self._history_end + self._step]
        answer = history[:, self._answer_start :]
        if self._repetition is not None:
            old = scores.gather(1, history)
            new = (old / self._repetition).where(old > 0, old * self._repetition)
            scores.scatter_(1, history, new)
        if self._frequency is not None:
            counts = torch.arange(answer.shape[1], device=self._device) >= self._answer_padding
            scores.scatter_add_(1, answer, -self._frequency * counts)
        if self._presence is not None:
            scores.scatter_(1, answer, scores.gather(1, answer) - self._presence)
        self._penalise_repeats(scores)
        return self._scores

    def _kth_largest(self, weights: Tensor, maxima: Tensor) -> Tensor:
        """Return each row's top_k-th weight, or 0. It lies in one of the top_k best blocks."""
        rows, max_k = self._top_k_rows, self._max_top_k
        blocks = maxima[rows].topk(min(max_k, maxima.shape[1]), sorted=False).indices
        largest = weights[rows[:, None], blocks].flatten(1).topk(max_k).values
        kth = largest.gather(1, self._top_k - 1)
        return kth.new_zeros(len(weights), 1).index_copy_(0, rows, kth)

    def to_weights(self, scores: Tensor, maxima: Tensor) -> Tensor:
        """Apply temperature, min_p, top_k and top_p in place to the scores of the sampled rows.

        `maxima` holds each block's largest score. The weights are not normalised.
        """
        scores.sub_(maxima.amax(1)[:, None, None]).div_(self._temperature)
        weights = scores.clamp_(min=_MIN_SCORE).exp_()
        floor = self._min_p
        if self._max_top_k:
            kth = self._kth_largest(weights, maxima)
            floor = kth if floor is None else floor.maximum(kth)
        if floor is not None:
            stays = self._spare[: weights.numel()].view_as(weights)
            weights.mul_(torch.ge(weights, floor[:, :, None], out=stays))
        if self._first_top_p_row < len(weights):
            self._top_p.apply(weights[self._first_top_p_row :])
        return weights

    def _draw(self, weights: Tensor) -> Tensor:
        """Draw a block and then a token in it, by exponential races, which rounding seldom tips."""
        counters = self._counters + (self._first_steps + self._step) * len(self._counters)
        noise = _exponential_noise(self._random_keys, counters)
        block = (weights.sum(2) / noise[:, _BLOCK:]).argmax(1, keepdim=True)
        offset = (_select_block(weights, block) / noise[:, :_BLOCK]).argmax(1, keepdim=True)
        return block * _BLOCK + offset

    def choose(self, logits: Tensor) -> Tensor:
        """Return each row's next token, as [rows, 1] on the device."""
        scores = self.apply_penalties(logits)
        maxima = scores.amax(2)
        best, block = maxima.max(1, keepdim=True)
        tokens = block * _BLOCK + _select_block(scores, block).argmax(1, keepdim=True)
        if self._greedy_rows < len(self._rows):
            sampled = slice(self._greedy_rows, None)
            draws = self._draw(self.to_weights(scores[sampled], maxima[sampled]))
            tokens[sampled] = draws.where(best[sampled].isfinite(), tokens[sampled])  # NaN: id 0
        self._history[:, self._history_end + self._step] = tokens[:, 0]
        self._step += 1
        return tokens

    def follow(self, logits: Tensor, token: int) -> Tensor:
        """Return the only row's logprobs after its settings, and continue with the given token.

        `logits` is [1, vocabulary]. For a greedy row, the logprobs are those at temperature 1.
        """
        (row,) = self._rows
        blocks = self.apply_penalties(logits)
        scores = blocks.flatten()[: self._vocab_size].clone()
        if not row.settings.greedy:
            weights = self.to_weights(blocks, blocks.amax(2)).flatten()[: self._vocab_size]
            scores = scores.div_(self._temperature[0, 0]).masked_fill_(weights == 0, -math.inf)
        self._history[:, self._history_end + self._step] = token
        self._step += 1
        row.add(token, 0.0)
        return scores.log_softmax(0)

    def record(self, logits: Tensor, tokens: Tensor) -> None:
        """Add the tokens to their rows, with logprobs from the model's own distribution."""
        logprobs = self._spare[: logits.numel()].view(logits.shape)
        torch.log_softmax(logits, 1, torch.float32, out=logprobs)
        chosen = torch.cat([tokens.double(), logprobs.gather(1, tokens).double()], 1)
        if self._logprob_rows:
            requested = logprobs[self._logprob_index]
            entropies = torch.special.entr(requested.exp()).sum(1)
            values, ids = requested.topk(self._top_logprobs)
            columns = (self._logprob_rows, entropies.tolist(), ids.tolist(), values.tolist())
            for index, entropy, top_ids, top_values in zip(*columns, strict=True):
                row = self._rows[index]
                row.entropies.append(entropy)
                top_ids = top_ids[: row.settings.top_logprobs]
                row.top_logprobs.append(dict(zip(top_ids, top_values, strict=False)))
        for row, (token, logprob) in zip(self._rows, chosen.tolist(), strict=True):
            row.add(int(token), logprob)
