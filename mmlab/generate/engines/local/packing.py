"""Speeds up a CPU's matrix products for a few rows, with weights in oneDNN's own layout.

torch rearranges a weight in every product. With few rows, that costs as much as the arithmetic.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

_TYPICAL_ROWS = 32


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
        self._modules = list(filter(_can_pack, model.modules())) if has_onednn else []
        if sum(module.weight.nbytes for module in self._modules) > max_bytes:
            self._modules = []
        self._packed: dict[Any, Tensor] = {}

    def _multiply(self, module: Any, values: Tensor) -> Tensor:
        onednn = torch.ops.mkldnn
        if module not in self._packed:
            self._packed[module] = onednn._reorder_linear_weight(module.weight, _TYPICAL_ROWS)
        return onednn._linear_pointwise(values, self._packed[module], module.bias, "none", [], "")

    @contextmanager
    def used(self) -> Iterator[None]:
        try:
            for module in self._modules:
                vars(module)["forward"] = partial(self._multiply, module)
            yield
        finally:
            for module in self._modules:
                vars(module).pop("forward", None)
