"""The decode loop. Rows of any prompts run together, and a finished row makes way for the next."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mmlab.core.errors import MmlabError
from mmlab.core.messages import say
from mmlab.generate.engines.local.encoding import Inputs
from mmlab.generate.engines.local.graph import GraphSteps
from mmlab.generate.engines.local.image_features import ImageFeatures
from mmlab.generate.engines.local.packing import PackedWeights
from mmlab.generate.engines.local.prefill import (
    Context,
    Prefill,
    is_short_text,
    run_prefill,
    run_stacked,
)
from mmlab.generate.engines.local.rows import Row
from mmlab.generate.engines.local.sampling import Sampler, batch_order
from mmlab.generate.engines.local.steps import GeneralSteps, SharedSteps, Steps, can_share_cache

MAX_ROWS = 256
_MAX_PROMPTS = 64
_PREFILL_TOKENS = 2048  # after so many the batch takes a step, so that answers keep coming
_MAX_PADDING = 0.25  # of the shortest prompt's length, when prompts are prefilled together
_SAMPLER_BYTES = 64  # per row and vocabulary entry, with top_p
_MAX_KEPT_BYTES = 2**31  # a larger cache is not worth keeping for the sake of its graphs


@dataclass
class Prompt:
    """The model's inputs, and the rows that answer them."""

    inputs: Inputs
    rows: list[Row]

    @property
    def length(self) -> int:
        return int(self.inputs["input_ids"].shape[1])


def fail_rows(rows: Sequence[Row], error: Exception) -> None:
    """End the rows with their request's error. Lack of memory may be due to their neighbours."""
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    reason = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
    is_ours = isinstance(error, MmlabError)
    for row in rows:
        row.fail(error.args[0] if is_ours else say("engines.request-failed", reason=reason))


def _share_time(rows: Sequence[Row], started: float) -> None:
    share = (time.perf_counter() - started) / len(rows)
    for row in rows:
        row.seconds += share


class Decoder:
    """Holds a model, and chooses the fastest step that it and its device allow."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._kept: GraphSteps | None = None  # from the last batch
        self.why_eager = ""  # on a GPU, why no graph is used
        self.can_capture = model.device.type == "cuda"
        if not self.can_capture:
            return
        if not can_share_cache(model):
            self.why_eager = say("engines.eager-architecture")
        elif len({parameter.device for parameter in model.parameters()}) > 1:
            self.why_eager = say("engines.eager-several-devices")

    def free_graph(self) -> None:
        self._kept = None

    def take_steps(self, prefill: Prefill, max_bytes: int) -> Steps:
        """Return steps for one batch alone, since a scorer may start another meanwhile."""
        if not can_share_cache(self.model):
            return GeneralSteps(self.model, prefill)
        if not self.can_capture or self.why_eager:
            return SharedSteps(self.model, prefill, max_bytes)
        kept, self._kept = self._kept, None
        if kept is None or not kept.has_same_weights():
            return GraphSteps(self.model, prefill, max_bytes)
        kept.cache.max_bytes = max_bytes
        return kept

    def give_back(self, steps: Steps | None) -> None:
        """Keep the graphs of a batch that has no rows left, for the next one."""
        if not isinstance(steps, GraphSteps) or steps.why_eager:
            return
        if steps.cache.bytes_for(steps.cache.capacity) <= _MAX_KEPT_BYTES:
            self._kept = steps


class Batch:
    """Answers a stream of prompts. It takes the next ones only when it has a free place."""

    def __init__(
        self,
        decoder: Decoder,
        prompts: Iterator[Prompt],
        features: ImageFeatures,
        max_rows: int,
        free_bytes: int,
    ) -> None:
        self._decoder, self._model, self._features = decoder, decoder.model, features
        self._prompts, self._max_rows, self._max_bytes = prompts, max_rows, int(0.7 * free_bytes)
        self._has_more = True  # prompts
        self._tokens_since_step = 0  # that were prefilled
        self._prefilled: deque[tuple[Prefill, list[Row]]] = deque()  # and waiting for a place
        self._running: dict[Row, Context] = {}
        self._steps: Steps | None = None
        self._packed = PackedWeights(self._model, self._max_bytes // 3)
        self._sampler: Sampler | None = None  # for the running rows, until they change

    def _is_stackable(self, prompt: Prompt) -> bool:
        return can_share_cache(self._model) and is_short_text(self._model, prompt.inputs)

    def _stacks(self, prompts: list[Prompt]) -> list[list[Prompt]]:
        """Group the prompts for their prefill: texts of similar length, and the others alone."""
        stacks: list[list[Prompt]] = []
        for prompt in sorted(filter(self._is_stackable, prompts), key=lambda text: text.length):
            if not stacks or prompt.length > (1 + _MAX_PADDING) * stacks[-1][0].length:
                stacks.append([])
            stacks[-1].append(prompt)
        return stacks + [[prompt] for prompt in prompts if not self._is_stackable(prompt)]

    def _prefill(self, stack: list[Prompt]) -> None:
        # A reused image is charged what it cost at first, or its resolution would look cheap.
        started = time.perf_counter() + self._features.seconds_saved
        if len(stack) > 1:
            prefills = run_stacked(self._model, [prompt.inputs["input_ids"][0] for prompt in stack])
        else:
            with self._features.reused_by(self._model):
                prefills = [run_prefill(self._model, stack[0].inputs)]
        prefills[0].logits[0, 0].item()  # waits for the device
        seconds = time.perf_counter() + self._features.seconds_saved - started
        for prompt, prefill in zip(stack, prefills, strict=True):
            for row in prompt.rows:
                row.seconds += seconds / len(stack)
            self._prefilled.append((prefill, prompt.rows))

    def _prefill_next(self) -> Iterator[list[Row]]:
        """Prefill the next prompt, along with the following ones while they are short texts."""
        prompts: list[Prompt] = []
        for prompt in self._prompts:
            yield [row for row in prompt.rows if row.finish_reason]
            prompt.rows = [row for row in prompt.rows if not row.finish_reason]
            if not prompt.rows:
                continue
            prompts.append(prompt)
            self._tokens_since_step += prompt.length
            has_enough = sum(len(taken.rows) for taken in prompts) >= self._max_rows
            if has_enough or self._is_time_to_step() or not self._is_stackable(prompt):
                break
        else:
            self._has_more = False
        for stack in self._stacks(prompts):
            try:
                self._prefill(stack)
            except Exception as error:  # a model rejects odd inputs with errors of any class
                rows = [row for prompt in stack for row in prompt.rows]
                fail_rows(rows, error)
                yield rows

    def _is_time_to_step(self) -> bool:
        return self._tokens_since_step >= _PREFILL_TOKENS

    def _has_place(self) -> bool:
        max_prompts = _MAX_PROMPTS if self._steps and self._steps.mixes_prompts else 1
        prompts = set(self._running.values())
        return len(self._running) < self._max_rows and len(prompts) < max_prompts

    def _rows_that_fit(self, steps: Steps, prefill: Prefill, rows: list[Row]) -> int:
        """Return how many of the rows can join with memory for their whole answers."""
        count = min(len(rows), self._max_rows - len(self._running))
        while count:
            contexts = self._running | dict.fromkeys(rows[:count], prefill.context)
            sampler_bytes = len(contexts) * _SAMPLER_BYTES * prefill.logits.shape[1]
            if steps.bytes_needed(contexts) + sampler_bytes <= self._max_bytes:
                return count
            count //= 2
        return 0 if self._running else 1  # the cache grows as needed, so a short answer may fit

    def _admit(self) -> list[Row]:
        """Start as many rows of the first prefilled prompt as fit, and return them."""
        started, (prefill, waiting) = time.perf_counter(), self._prefilled[0]
        steps = self._steps = self._steps or self._decoder.take_steps(prefill, self._max_bytes)
        count = self._rows_that_fit(steps, prefill, waiting)
        if not count:
            return []
        rows = sorted(waiting[:count], key=lambda row: batch_order(row.settings))
        del waiting[:count]
        if not waiting:
            self._prefilled.popleft()
        logits = prefill.logits.expand(count, -1)
        sampler = Sampler(rows, logits.shape[1], logits.device)
        sampler.record(logits, sampler.choose(logits))
        _share_time(rows, started)
        if unfinished := [row for row in rows if not row.finish_reason]:
            steps.add(prefill, unfinished)
            self._running |= dict.fromkeys(unfinished, prefill.context)
            self._sampler = None
        return rows

    def _fill(self) -> Iterator[list[Row]]:
        self._tokens_since_step = 0
        while self._has_place():
            if self._prefilled:
                if not (rows := self._admit()):
                    return
                yield rows
            elif self._has_more and not self._is_time_to_step():
                yield from self._prefill_next()
            else:
                return

    def _step(self, steps: Steps) -> list[Row]:
        """Add a token to each running row, and return them."""
        started = time.perf_counter()
        rows = sorted(self._running, key=lambda row: batch_order(row.settings))
        with self._packed.used_for(rows):
            logits = steps.forward(rows)
        self._sampler = self._sampler or Sampler(rows, logits.shape[1], logits.device)
        self._sampler.record(logits, self._sampler.choose(logits))
        if finished := [row for row in rows if row.finish_reason]:
            steps.remove(finished)
            self._sampler = None
        for row in finished:
            del self._running[row]
        if isinstance(steps, GraphSteps):
            self._decoder.why_eager = steps.why_eager
        _share_time(rows, started)
        return rows

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def run(self) -> Iterator[list[Row]]:
        """After each piece of work, yield the rows that got a token or ended."""
        while self._has_more or self._prefilled or self._running:
            yield from self._fill()
            if self._steps and self._running:
                yield self._step(self._steps)
        self._decoder.give_back(self._steps)
