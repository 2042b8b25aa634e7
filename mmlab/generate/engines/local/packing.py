"""Speeds up a CPU's matrix products for a few rows, with weights in oneDNN's own layout.

torch rearranges a weight in every product. With few rows, that costs as much as the arithmetic.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmlab.generate.engines.local.rows import Row

_TYPICAL_ROWS = 32
_FEW_ROWS = 20
_STEPS = 24  # about as many steps of a few rows repay the packing


def _can_pack(module: Any) -> bool:
    is_plain = type(module) is torch.nn.Linear and "forward" not in vars(module)
    return is_plain and module.weight.is_cpu and module.weight.dtype == torch.float32


class PackedWeights:
    """A second copy of the linear layers' weights, each made when it is first used.

    Keep one for a single batch only, since the model's owner may train it in between.
    """

    def __init__(self, model: Any, max_bytes: int) -> None:
        is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        has_onednn = is_x86 and torch.backends.mkldnn.is_available()
        self._modules = set(filter(_can_pack, model.modules() if has_onednn else ()))
        if sum(module.weight.nbytes for module in self._modules) > max_bytes:
            self._modules = set()
        self._output_layer = model.get_output_embeddings()
        self._chosen: set[Any] = set()
        self._packed: dict[Any, Tensor] = {}

    def _multiply(self, module: Any, values: Tensor) -> Tensor:
        onednn = torch.ops.mkldnn
        if module not in self._packed:
            self._packed[module] = onednn._reorder_linear_weight(module.weight, _TYPICAL_ROWS)
        return onednn._linear_pointwise(values, self._packed[module], module.bias, "none", [], "")

    @contextmanager
    def used_for(self, rows: Sequence[Row]) -> Iterator[None]:
        """Within the block, use the packed weights that these rows can be expected to repay."""
        if len(rows) > 1 and any(2 < len(row.tokens) <= row.max_length - _STEPS for row in rows):
            # The output layer gains the most. The others gain little unless the rows are few.
            are_few = len(rows) <= _FEW_ROWS
            self._chosen |= self._modules if are_few else self._modules & {self._output_layer}
        modules = self._chosen if len(rows) > 1 else set()
        try:
            for module in modules:
                vars(module)["forward"] = partial(self._multiply, module)
            yield
        finally:
            for module in modules:
                vars(module).pop("forward", None)
