"""The decode step on CUDA: a graph, captured once and replayed across rows and calls."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from mmlab.core.messages import say
from mmlab.generate.engines.local.attention import run_step
from mmlab.generate.engines.local.cache import Places, next_power_of_two
from mmlab.generate.engines.local.prefill import Prefill
from mmlab.generate.engines.local.rows import Row
from mmlab.generate.engines.local.steps import SharedSteps

# Up to this many rows cost about as much as one. A fixed width also makes a row's rounding the
# same alone as in a batch.
_MIN_WIDTH = 32
_PADDING = (0, *Places(positions=0, shifts=0, prompt_lengths=0, prompt_slots=0, answer_slots=-1))
_FUSED_NORMS = (
    *("Gemma3RMSNorm", "LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm"),
    *("Llama4TextRMSNorm", "Llama4TextL2Norm", "Llama4TextWeightlessRMSNorm"),
)
_FUSED_ROPE = ("Gemma3Attention", "LlamaAttention", "MistralAttention")


def _weight_pointers(model: Any) -> list[int]:
    """Return where the weights are. A graph keeps reading where they were at its capture."""
    return [tensor.data_ptr() for tensor in chain(model.parameters(), model.buffers())]


def _graph_width(model: Any, rows: int) -> int:
    if rows == 1 and getattr(model, "is_quantized", False):
        return 1  # quantized layers have a much faster kernel for a single row
    return max(_MIN_WIDTH, next_power_of_two(rows))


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


def _record(step: Callable[[], Tensor], device: Any) -> tuple[Callable[[], None], Tensor]:
    """Return a function that repeats the step's work on the GPU, and the tensor that it fills."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        step()  # compiles the kernels
        with _forbid_sync():
            step()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            logits = step()
    return graph.replay, logits


class _Graph:
    """A captured step of a fixed width. It learns about the rows from a table on the device."""

    def __init__(self, model: Any, layers: Any, width: int) -> None:
        from mmlab.generate.engines.local import kernels  # torch brings Triton only on Linux

        # While all rows are padding, the steps before the capture leave the cache as it is.
        self._table = torch.tensor([[value] * width for value in _PADDING], device=model.device)

        def step() -> Tensor:
            attend = partial(kernels.attend, Places(*self._table[1:]))
            return run_step(model, layers, attend, self._table)

        with _fused_kernels(model, kernels):
            self._replay, self._logits = _record(step, model.device)

    def run(self, tokens: list[int], places: Places) -> Tensor:
        spare = self._table.shape[1] - len(tokens)
        columns = zip((tokens, *places), _PADDING, strict=True)
        self._table.copy_(torch.tensor([values + [padding] * spare for values, padding in columns]))
        self._replay()
        return self._logits[: len(tokens)]


class GraphSteps(SharedSteps):
    """Decodes with the shared cache by replaying a graph, or eagerly if its capture fails."""

    def __init__(self, model: Any, prefill: Prefill, max_bytes: int) -> None:
        super().__init__(model, prefill, max_bytes)
        self.why_eager = ""
        self._graphs: dict[int, _Graph] = {}  # by width
        self._allocations = 0  # the cache's, when those graphs were captured
        self._weight_pointers = _weight_pointers(model)

    def has_same_weights(self) -> bool:
        return _weight_pointers(self.model) == self._weight_pointers

    def _graph(self, rows: int) -> _Graph | None:
        if self._allocations != self.cache.allocations:
            self._graphs, self._allocations = {}, self.cache.allocations
        width = _graph_width(self.model, rows)
        if width not in self._graphs and not self.why_eager:
            try:
                self._graphs[width] = _Graph(self.model, self.cache.layers, width)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Triton, its compiler and CUDA share no error class
                last_line = str(error).strip().split("\n")[-1][:200]
                reason = f"{type(error).__name__}: {last_line}"
                self.why_eager = say("engines.eager-capture-failed", reason=reason)
        return self._graphs.get(width)

    def forward(self, rows: Sequence[Row]) -> Tensor:
        self.cache.make_room()
        if graph := self._graph(len(rows)):
            return graph.run([row.tokens[-1] for row in rows], self.cache.places(rows))
        return super().forward(rows)
