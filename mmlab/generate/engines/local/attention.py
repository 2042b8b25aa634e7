"""Runs a model's own layers for one token a row, with our cache and our attention."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from torch import Tensor

from mmlab.generate.engines.local.cache import LayerCache, Places, round_up
from mmlab.generate.engines.local.prefill import run_model

Attend = Callable[[LayerCache, Tensor, Tensor, Tensor, float], Tensor]
_TOKEN_STEP = 16  # a CPU's small matrix products are slow on a remainder


class _CacheAdapter(transformers.Cache):  # type: ignore[misc]
    """Stands in for the model's cache, and notes which layer made which keys."""

    def __init__(self, layers: Mapping[int, LayerCache], attend: Attend, positions: Tensor) -> None:
        super().__init__(layers=[])
        self._shared, self._attend, self._positions = layers, attend, positions
        self._layer_of_keys: dict[Tensor, LayerCache] = {}

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        self._layer_of_keys[keys] = self._shared[layer_idx]
        return keys, values

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Return a length at which Llama 4 scales no query, since it has one scale for all rows."""
        return 1

    def attend(self, module: Any, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Any:
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            floors = ((self._positions.to(query.device) + 1.0) / module.floor_scale).floor()
            scales = floors.log1p() * module.attn_scale + 1
            query = (query * scales[:, None, None, None]).to(query.dtype)
        return self._attend(self._layer_of_keys[keys], query, keys, values, scale)


_CURRENT_CACHE: ContextVar[_CacheAdapter] = ContextVar("cache")


def _attention(module: Any, query: Any, keys: Any, values: Any, *_: Any, **options: Any) -> Any:
    return _CURRENT_CACHE.get().attend(module, query, keys, values, options["scaling"]), None


transformers.AttentionInterface.register("mmlab", _attention)


def run_step(model: Any, layers: Mapping[int, LayerCache], attend: Attend, table: Tensor) -> Tensor:
    """Return the logits of the next tokens. `table` has the rows' tokens, and then their places."""
    tokens, places = table[0], Places(*table[1:])
    config = model.config.get_text_config()
    adapter = _CacheAdapter(layers, attend, places.positions)
    original, config._attn_implementation = config._attn_implementation, "mmlab"
    context = _CURRENT_CACHE.set(adapter)
    try:
        return run_model(
            model,
            adapter,
            input_ids=tokens[:, None],
            position_ids=(places.positions + places.shifts)[:, None],
            cache_position=table.new_ones(1),
        )[0]
    finally:
        config._attn_implementation = original
        _CURRENT_CACHE.reset(context)


class _Reading:
    """Which tokens of which slot each row attends to. A slot's rows share one matrix product."""

    def __init__(
        self, slots: Sequence[int], starts: Sequence[int], ends: Sequence[int], cached: Tensor
    ) -> None:
        device, room = cached.device, cached.shape[3]
        length = round_up(max(ends) - min(starts), _TOKEN_STEP)
        self._last = min(min(starts) + length, room)
        self._first = max(self._last - length, 0)
        self._slots, self._lanes = max(slots) + 1, max(Counter(slots).values())
        cells, taken = [], [0] * self._slots  # a row's cell in a grid of slots and lanes
        for slot in slots:
            cells.append(slot * self._lanes + taken[slot])
            taken[slot] += 1
        rows = [0] * (self._slots * self._lanes)  # the spare cells repeat a row, and are ignored
        for row, cell in enumerate(cells):
            rows[cell] = row
        self._rows = torch.tensor(rows, device=device)
        self._cells = torch.tensor(cells, device=device)
        self._hidden = None
        if {*starts} != {self._first} or {*ends} != {self._last}:
            tokens = torch.arange(self._first, self._last, device=device)
            start, end = torch.tensor([starts, ends], device=device)[:, self._rows, None]
            hidden = ((tokens < start) | (tokens >= end)).view(self._slots, 1, self._lanes, 1, -1)
            # Not -inf, since a row whose window has left its prompt sees none of it.
            self._hidden = hidden * torch.finfo(torch.float32).min

    def _by_row(self, grid: Tensor) -> Tensor:
        by_cell = grid.unflatten(2, (self._lanes, -1)).transpose(1, 2).flatten(0, 1)
        return by_cell.index_select(0, self._cells)

    def attend(self, query: Tensor, cached: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
        """Return the weighted values, and a function for the log of the softmax's divisor."""
        grid = query.index_select(0, self._rows).unflatten(0, (self._slots, self._lanes))
        keys, values = cached[:, : self._slots, :, self._first : self._last]
        scores = (grid.transpose(1, 2).flatten(2, 3) @ keys.mT).float()
        if self._hidden is not None:
            scores.unflatten(2, (self._lanes, -1)).add_(self._hidden)
        weights = scores.softmax(3)

        def log_total() -> Tensor:
            return self._by_row(scores.amax(3, True) - weights.amax(3, True).log())

        return self._by_row(weights.to(values.dtype) @ values), log_total


_Plan = tuple[Tensor, Tensor, _Reading | None, _Reading]


class EagerAttention:
    """Attends to each row's prompt and to its answer apart, for one step, and joins the two."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._plans: dict[tuple[Any, ...], _Plan] = {}

    def _plan(self, layer: LayerCache) -> _Plan:
        """Return the slot and the index of each row's new keys, and what it reads."""
        places, device, room = self._places, layer.answers.device, layer.prompts.shape[3]
        prompt_starts, answer_starts, steps = [], [], []
        for position, length in zip(places.positions, places.prompt_lengths, strict=True):
            seen = position % layer.window if layer.chunked else min(position, layer.window - 1)
            steps.append(position - length)
            answer_starts.append(max(steps[-1] - seen, 0))
            prompt_starts.append(room - max(seen - steps[-1], 0))
        prompts = None
        if min(prompt_starts) < room:
            prompts = _Reading(
                places.prompt_slots, prompt_starts, [room] * len(steps), layer.prompts
            )
        return (
            torch.tensor(places.answer_slots, device=device),
            torch.tensor(steps, device=device),
            prompts,
            _Reading(
                places.answer_slots, answer_starts, [step + 1 for step in steps], layer.answers
            ),
        )

    def __call__(self, layer: LayerCache, query: Any, keys: Any, values: Any, scale: float) -> Any:
        kind = (layer.window, layer.chunked, layer.answers.device)
        if kind not in self._plans:
            self._plans[kind] = self._plan(layer)
        slots, steps, prompts, answers = self._plans[kind]
        rows, heads, _, head_dim = keys.shape
        layer.answers[0][slots, :, steps] = keys[:, :, 0].to(values.dtype)
        layer.answers[1][slots, :, steps] = values[:, :, 0]
        query = (query.reshape(rows, heads, -1, head_dim) * scale).to(values.dtype)
        mixed, answer_total = answers.attend(query, layer.answers)
        if prompts:
            from_prompt, prompt_total = prompts.attend(query, layer.prompts)
            share = (prompt_total() - answer_total()).sigmoid()
            mixed = mixed.float().lerp(from_prompt.float(), share).to(values.dtype)
        return mixed.reshape(rows, 1, -1, head_dim)
