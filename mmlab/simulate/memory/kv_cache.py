"""Counts the KV cache that a request takes on one GPU, as vLLM's block manager does.

vLLM sorts the layers into groups of one kind and one size. All groups draw blocks from one pool,
and a block holds one page for each layer of its group.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from mmlab.core.releases import MemoryRules
from mmlab.core.search import largest_that_works
from mmlab.models.shape import Layer


def _pages(tokens: int, page_tokens: int) -> int:
    return -(-tokens // page_tokens)


class _Group(NamedTuple):
    layer: Layer
    members: int  # its layers on this GPU


@dataclass(frozen=True)
class KvCache:
    rules: MemoryRules
    layers: tuple[Layer, ...]  # of the whole model, with the heads that one GPU holds
    stage: range  # the layers on this GPU
    number_bytes: int
    state_bytes: int
    block_size: int
    in_flight: int  # the tokens that are being computed at a time
    states: int  # how many a linear attention layer keeps for a request
    spread: int  # decode context parallelism

    def _token_bytes(self, layer: Layer) -> int:
        return layer.heads * layer.width * self.number_bytes

    def _as_allocated(self, layer: Layer) -> Layer:
        """Return a layer as it is allocated. Without the hybrid manager it keeps every token."""
        rules, kinds = self.rules, {other.kind for other in self.layers} - {"shared"}
        is_freed = {
            "window": rules.frees_windows or (len(kinds) == 1 and rules.start_checks == "layers"),
            "chunk": rules.frees_chunks,
        }
        return layer if is_freed.get(layer.kind, True) else layer._replace(kind="full", reach=0)

    @cached_property
    def _page_bytes(self) -> int:
        """The size of every page: that of the widest layer, or enough for a state."""
        attention = self.block_size * max(map(self._token_bytes, set(self.layers)))
        return attention * max(1, _pages(self.state_bytes, attention))

    @cached_property
    def _groups(self) -> list[_Group]:
        places = defaultdict(list)
        allocated = {layer: self._as_allocated(layer) for layer in set(self.layers)}
        for index, layer in enumerate(self.layers):
            if layer.kind != "shared":
                places[allocated[layer]].append(index)
        fewest, most = min(map(len, places.values())), max(map(len, places.values()))
        width = most if most < fewest * self.rules.pads_up_to else fewest
        groups = []
        for layer, indices in places.items():
            count = _pages(len(indices), width)
            for first in range(count):
                on_this_gpu = sum(index in self.stage for index in indices[first::count])
                groups.append(_Group(layer, on_this_gpu))
        return groups

    @property
    def block_bytes(self) -> int:
        return self._page_bytes * max(group.members for group in self._groups)

    def _blocks(self, layer: Layer, length: int) -> int:
        if layer.kind == "state":
            return self.states
        page_tokens = self._page_bytes // self._token_bytes(layer)
        if layer.kind == "window":  # one more, since a window can begin inside a block
            return _pages(min(layer.reach - 1 + self.in_flight, length), page_tokens) + 1
        if layer.kind == "chunk":
            return _pages(min(layer.reach + self.in_flight, length), page_tokens)
        return _pages(_pages(length, self.spread), page_tokens)

    def request_bytes(self, length: int) -> int:
        """Return the most that a request of this length ever holds."""
        return self.block_bytes * sum(self._blocks(group.layer, length) for group in self._groups)

    def decoding_bytes(self, length: int) -> int:
        """Return what a request holds after prefill, when its sliding windows have been freed."""
        return replace(self, in_flight=1).request_bytes(length)

    def start_bytes(self, length: int) -> int:
        """Return what vLLM requires to start. Some releases require less than they allocate."""
        check = self.rules.start_checks
        if check == "first group":
            return self.block_bytes * self._blocks(self._groups[0].layer, length)
        if check != "layers":
            null_block = self.block_bytes if self.rules.reserves_null_block else 0
            return self.request_bytes(length) + null_block
        blocks = 0
        for layer, count in Counter(self.layers[index] for index in self.stage).items():
            if layer.kind == "chunk" and not self.rules.checks_chunks:
                blocks += count * self._blocks(self._as_allocated(layer), length)
            elif layer.kind != "shared":
                blocks += count * self._blocks(layer, length)
        return self._page_bytes * blocks

    def concurrency(self, available: int, length: int) -> float:
        """Return vLLM's "Maximum concurrency" for requests of this length."""
        return max(0, available - available % self.block_bytes) / self.request_bytes(length)

    def longest(self, available: int, most: int) -> int:
        """Return the length of the longest request that fits, up to `most`."""

        def fits(length: int) -> bool:
            return max(self.request_bytes(length), self.start_bytes(length)) <= available

        return largest_that_works(range(1, most + 1), fits) or 0
