"""The KV cache of a batch: a slot for each prompt, and one for each row's answer."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from mmlab.generate.engines.local.prefill import Context, Prefill
from mmlab.generate.engines.local.rows import Row

_NO_WINDOW = 2**30
_FIRST_ANSWER_TOKENS = 128  # most answers end long before max_tokens
_MAX_INLINE_PROMPT = 128


def round_up(number: int, step: int) -> int:
    return math.ceil(number / step) * step


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


class Capacity(NamedTuple):
    prompts: int
    prompt_tokens: int
    rows: int
    answer_tokens: int


class Places(NamedTuple):
    """Where each row stands in its sequence and in the cache, as lists or as tensors."""

    positions: Any  # the number of tokens before the row's latest
    shifts: Any
    prompt_lengths: Any
    prompt_slots: Any
    answer_slots: Any


@dataclass
class LayerCache:
    """One layer's keys and values, which are index 0 and 1 of each tensor."""

    prompts: Tensor  # [2, slots, heads, tokens, head_dim], aligned to the end
    answers: Tensor  # the same, aligned to the start
    window: int
    chunked: bool  # the window is a fixed chunk, and does not slide with the token

    def bytes_for(self, capacity: Capacity) -> int:
        _, _, heads, _, head_dim = self.answers.shape
        tokens = capacity.prompts * min(capacity.prompt_tokens, self.window)
        tokens += capacity.rows * capacity.answer_tokens
        return int(2 * heads * head_dim * self.answers.element_size() * tokens)

    def resize(self, capacity: Capacity) -> None:
        def resized(old: Tensor, slots: int, tokens: int, at_end: bool) -> Tensor:
            if (slots, tokens) == (old.shape[1], old.shape[3]):
                return old
            new = old.new_zeros(2, slots, old.shape[2], tokens, old.shape[4])
            slots, tokens = min(slots, old.shape[1]), min(tokens, old.shape[3])
            kept = slice(-tokens, None) if at_end and tokens else slice(tokens)
            new[:, :slots, :, kept] = old[:, :slots, :, kept]
            return new

        prompt_tokens = min(capacity.prompt_tokens, self.window)
        self.prompts = resized(self.prompts, capacity.prompts, prompt_tokens, at_end=True)
        self.answers = resized(self.answers, capacity.rows, capacity.answer_tokens, at_end=False)


def _free_slots(slots: dict[Any, int], leaving: Collection[Any], tensors: Sequence[Tensor]) -> None:
    """Move the last slots into the freed ones, and clear those that are then unused.

    Attention reads masked entries too, so a NaN that was left there would reach another row.
    """
    before = len(slots)
    holes = [slot for slot in map(slots.pop, leaving) if slot < before - len(leaving)]
    last = [owner for owner, slot in slots.items() if slot >= len(slots)]
    for owner, hole in zip(last, holes, strict=True):
        for tensor in tensors:
            tensor[:, hole] = tensor[:, slots[owner]]
        slots[owner] = hole
    for tensor in tensors if leaving else ():
        tensor[:, len(slots) : before] = 0


class SharedCache:
    """Stores each prompt once for all its rows. The slots in use are always the first ones."""

    def __init__(self, model: Any, prefill: Prefill, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.capacity = Capacity(0, 0, 0, 0)
        self.allocations = 0  # the tensors keep their addresses while this stays the same
        self._is_cpu = model.device.type == "cpu"
        # On a GPU each allocation costs a new graph, so prompts get more room to spare.
        self._prompt_step = 16 if self._is_cpu else 512
        self._contexts: dict[Row, Context] = {}
        self._prompt_slots: dict[Context, int] = {}
        self._answer_slots: dict[Row, int] = {}
        self.layers: dict[int, LayerCache] = {}
        layer_types = getattr(model.config.get_text_config(), "layer_types", None)
        for index, source in prefill.cached_layers().items():
            _, heads, _, head_dim = source.keys.shape
            empty = source.keys.new_empty(2, 0, heads, 0, head_dim)
            window = getattr(source, "sliding_window", None) or _NO_WINDOW
            is_chunked = layer_types is not None and layer_types[index] == "chunked_attention"
            self.layers[index] = LayerCache(empty, empty, window, is_chunked)

    def capacity_for(self, contexts: Mapping[Row, Context]) -> Capacity:
        """Return the capacity with which these rows can all reach their max_tokens."""
        longest_answer = max(
            len(row.prompt) + row.max_length - 1 - context.length
            for row, context in contexts.items()
        )
        return Capacity(
            next_power_of_two(len(set(contexts.values()))),
            round_up(max(context.length for context in contexts.values()), self._prompt_step),
            next_power_of_two(len(contexts)),
            round_up(longest_answer, 16),
        )

    def bytes_for(self, capacity: Capacity) -> int:
        return sum(layer.bytes_for(capacity) for layer in self.layers.values())

    def _answer_tokens(self) -> int:
        """Return the length of the longest answer in the cache after the next step."""
        return max(row.position - context.length + 1 for row, context in self._contexts.items())

    def make_room(self) -> None:
        """Grow, if the rows or their next tokens do not fit."""
        needed = self.capacity_for(self._contexts)
        answer_tokens = max(_FIRST_ANSWER_TOKENS, next_power_of_two(self._answer_tokens()))
        needed = needed._replace(answer_tokens=min(needed.answer_tokens, answer_tokens))
        grown = Capacity(*map(max, needed, self.capacity))
        if grown == self.capacity:
            return
        self.capacity = grown if self.bytes_for(grown) <= self.max_bytes else needed
        self.allocations += 1
        for layer in self.layers.values():
            layer.resize(self.capacity)

    def _fits_inline(self, prefill: Prefill, rows: Sequence[Row]) -> bool:
        """Return whether the prompt goes in its row's answer slot, which a CPU reads faster."""
        limit = min(_MAX_INLINE_PROMPT, *(layer.window for layer in self.layers.values()))
        return self._is_cpu and len(rows) == 1 and prefill.context.length < limit

    def add(self, prefill: Prefill, rows: Sequence[Row]) -> None:
        is_inline = self._fits_inline(prefill, rows)
        context = Context(0, prefill.context.shift) if is_inline else prefill.context
        for row in rows:
            self._contexts[row], self._answer_slots[row] = context, len(self._answer_slots)
        self.make_room()
        if context in self._prompt_slots:
            return
        self._prompt_slots[context] = len(self._prompt_slots)
        for index, source in prefill.cached_layers().items():
            layer = self.layers[index]
            for part, cached in enumerate(map(prefill.own_part, (source.keys, source.values))):
                if is_inline:
                    layer.answers[part, self._answer_slots[rows[0]], :, : cached.shape[1]] = cached
                else:
                    layer.prompts[part, self._prompt_slots[context], :, -cached.shape[1] :] = cached

    def remove(self, rows: Sequence[Row]) -> None:
        layers, used = self.layers.values(), self._answer_tokens()
        _free_slots(self._answer_slots, rows, [layer.answers[..., :used, :] for layer in layers])
        for row in rows:
            del self._contexts[row]
        unused = self._prompt_slots.keys() - set(self._contexts.values())
        _free_slots(self._prompt_slots, unused, [layer.prompts for layer in layers])

    def places(self, rows: Sequence[Row]) -> Places:
        contexts = [self._contexts[row] for row in rows]
        return Places(
            [row.position for row in rows],
            [context.shift for context in contexts],
            [context.length for context in contexts],
            [self._prompt_slots[context] for context in contexts],
            [self._answer_slots[row] for row in rows],
        )
