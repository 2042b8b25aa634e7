"""The decode loop. On CUDA its step is a graph, captured once and replayed across calls."""

import math
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch

from mmlab.core.messages import say
from mmlab.core.progress import Report, silent
from mmlab.generate.engines.local.rows import Row
from mmlab.generate.engines.local.sampling import Sampler, batch_order
from mmlab.generate.engines.local.steps import (
    GeneralSteps,
    Prefill,
    SharedSteps,
    Steps,
    allocate_cache,
    can_share_cache,
    copy_prompt,
    run_shared_step,
)

_MAX_ROWS = 256
_SAMPLER_BYTES = 64  # per row and vocabulary entry, with top_p
# Up to this many rows cost about as much as one. A fixed width also makes a row's rounding the
# same alone as in a batch.
_GRAPH_WIDTH = 32
_FUSED_NORMS = (
    *("Gemma3RMSNorm", "LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm"),
    *("Llama4TextRMSNorm", "Llama4TextL2Norm", "Llama4TextWeightlessRMSNorm"),
)
_FUSED_ROPE = ("Gemma3Attention", "LlamaAttention", "MistralAttention")


def _round_up(number: int, step: int) -> int:
    return math.ceil(number / step) * step


def _weight_pointers(model: Any) -> list[int]:
    """Return where the weights are. A graph keeps reading where they were at its capture."""
    return [tensor.data_ptr() for tensor in chain(model.parameters(), model.buffers())]


def _graph_width(model: Any, rows: int) -> int:
    if rows == 1 and getattr(model, "is_quantized", False):
        return 1  # quantized layers have a much faster kernel for a single row
    return _round_up(rows, _GRAPH_WIDTH)


@contextmanager
def _fused_kernels(model: Any, kernels: Any) -> Iterator[None]:
    """Replace the model's norms and RoPE with our kernels while the graph is captured."""
    with ExitStack() as stack:
        for module in model.modules():
            name = type(module).__name__
            if name in _FUSED_NORMS:
                epsilon = getattr(module, "eps", None) or module.variance_epsilon
                weights = getattr(module, "weight", None)
                norm = partial(kernels.rms_norm, weights, epsilon, name.startswith("Gemma"))
                stack.enter_context(patch.object(module, "forward", norm))
            elif name in _FUSED_ROPE:
                source = sys.modules[type(module).__module__]
                stack.enter_context(patch.object(source, "apply_rotary_pos_emb", kernels.rotate))
        yield


@contextmanager
def _forbid_sync() -> Iterator[None]:
    """Raise if the host waits for the GPU, which during a capture would corrupt CUDA's state."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class GraphSteps:
    """Decodes with the shared cache by replaying a CUDA graph."""

    def __init__(self, model: Any, prefill: Prefill, rows: int, max_tokens: int) -> None:
        from mmlab.generate.engines.local import kernels  # torch brings Triton only on Linux

        self._capacity = rows, _round_up(prefill.length, 512), _round_up(max_tokens, 32)
        self._layers = allocate_cache(model, prefill, *self._capacity)
        integers = {"dtype": torch.int64, "device": model.device}
        self._tokens = torch.zeros(_graph_width(model, rows), 1, **integers)
        # The prompt's length, the tokens generated, the rows in use and the shift of the positions.
        self._counts = counts = torch.zeros(4, **integers)

        def step() -> torch.Tensor:
            attend, length = partial(kernels.attend, counts), counts[0] + counts[1]
            logits = run_shared_step(model, self._layers, attend, self._tokens, length, counts[3])
            counts[1].add_(1)
            return logits

        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(model.device), _fused_kernels(model, kernels):
            step()  # compiles the kernels
            with _forbid_sync():
                step()
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._logits = step()
        self._weight_pointers = _weight_pointers(model)

    def can_run(self, model: Any, prefill: Prefill, rows: int, max_tokens: int) -> bool:
        sizes = zip((rows, prefill.length, max_tokens), self._capacity, strict=True)
        return (
            all(needed <= capacity for needed, capacity in sizes)
            and _graph_width(model, rows) == len(self._tokens)
            and _weight_pointers(model) == self._weight_pointers
        )

    def begin(self, prefill: Prefill, rows: int) -> None:
        copy_prompt(prefill, self._layers)
        self._counts.copy_(torch.tensor([prefill.length, 0, rows, prefill.shift]))
        self._active_rows = torch.arange(rows, device=self._tokens.device)

    def keep(self, rows: Sequence[int]) -> None:
        self._active_rows = self._active_rows[list(rows)]

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        self._tokens.index_copy_(0, self._active_rows, tokens)
        self._graph.replay()
        return self._logits.index_select(0, self._active_rows)


class Decoder:
    """Decodes batches with the fastest step that a model and its device allow."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._graph: GraphSteps | None = None
        self.why_eager = ""  # on a GPU, why no graph is used
        if model.device.type != "cuda":
            return
        if not can_share_cache(model):
            self.why_eager = say("engines.eager-architecture")
        elif len({parameter.device for parameter in model.parameters()}) > 1:
            self.why_eager = say("engines.eager-several-devices")

    def free_graph(self) -> bool:
        """Free the graph and its cache, and return whether there was one."""
        had_graph, self._graph = self._graph is not None, None
        return had_graph

    def rows_that_fit(self, prefill: Prefill, max_tokens: int, free_bytes: int) -> int:
        """Return for how many rows a whole answer can be preallocated, which may be none."""
        tokens = max_tokens if can_share_cache(self.model) else 2 * (prefill.length + max_tokens)
        row_bytes = tokens * prefill.bytes_per_token() + _SAMPLER_BYTES * prefill.logits.shape[1]
        return min(_MAX_ROWS, int(0.7 * free_bytes) // row_bytes)

    def _graph_steps(self, prefill: Prefill, rows: int, max_tokens: int) -> GraphSteps | None:
        if self.model.device.type != "cuda" or self.why_eager:
            return None
        if not (self._graph and self._graph.can_run(self.model, prefill, rows, max_tokens)):
            self._graph = None  # the next one needs its memory
            try:
                self._graph = GraphSteps(self.model, prefill, rows, max_tokens)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Triton, its compiler and CUDA share no error class
                last_line = str(error).strip().split("\n")[-1][:200]
                reason = f"{type(error).__name__}: {last_line}"
                self.why_eager = say("engines.eager-capture-failed", reason=reason)
                return None
        self._graph.begin(prefill, rows)
        return self._graph

    def _steps(
        self, prefill: Prefill, prompt_of_row: list[int], max_tokens: int, preallocate: bool
    ) -> Steps:
        if prefill.mask is not None or not preallocate or not can_share_cache(self.model):
            return GeneralSteps(self.model, prefill, prompt_of_row)
        graph = self._graph_steps(prefill, len(prompt_of_row), max_tokens)
        return graph or SharedSteps(self.model, prefill, len(prompt_of_row), max_tokens)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def decode(
        self,
        prefill: Prefill,
        batch: Sequence[Row],
        report: Report = silent,
        preallocate: bool = True,
    ) -> Iterator[Row]:
        """Yield each row as it finishes. `prefill` has one prompt for all rows, or one per row."""
        last = time.perf_counter()
        order = sorted(range(len(batch)), key=lambda index: batch_order(batch[index].settings))
        rows = [batch[index] for index in order]
        prompt_of_row = [0] * len(rows) if prefill.mask is None else order
        max_tokens = max(row.settings.max_tokens for row in rows)
        logits = prefill.logits[prompt_of_row]
        steps = None
        if max_tokens > 1:
            steps = self._steps(prefill, prompt_of_row, max_tokens, preallocate)
        sampler = Sampler(rows, logits.shape[1], logits.device)
        while True:
            tokens = sampler.choose(logits)
            sampler.record(logits, tokens)
            for row in rows:
                row.seconds += (time.perf_counter() - last) / len(rows)
            yield from (row for row in rows if row.finish_reason)
            report("Generating", len(rows[0].tokens) / max_tokens)
            last = time.perf_counter()
            active = [index for index, row in enumerate(rows) if not row.finish_reason]
            if not active or steps is None:
                return
            if len(active) < len(rows):
                rows, tokens = [rows[index] for index in active], tokens[active]
                sampler = Sampler(rows, logits.shape[1], logits.device)
                steps.keep(active)
            logits = steps.forward(tokens)
