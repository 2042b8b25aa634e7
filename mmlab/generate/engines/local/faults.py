"""Injects the faults that change a model's tensors. `Encoder` has those that change the prompt."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from mmlab.core.errors import MmlabError
from mmlab.generate.engines.local.encoding import Encoder

_CASTABLE = (None, "bitsandbytes")


def _rope_frequencies(model: Any) -> list[Any]:
    """Return the RoPE frequencies of the sliding-window layers, or else of all text layers."""
    buffers = {
        name: buffer
        for name, buffer in model.named_buffers()
        if name.endswith("inv_freq") and "original" not in name and "vis" not in name
    }
    local = [buffer for name, buffer in buffers.items() if "sliding" in name or "local" in name]
    return local or list(buffers.values())


def check_fault(name: str, encoder: Encoder, model: Any) -> None:
    """Raise if this model cannot have the fault."""
    lacks = ""
    config = model.config
    attends_both_ways = config.model_type == "gemma3" or (
        getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision"
    )
    if name.startswith("bos") and not encoder.bos():
        lacks = "uses no BOS token"
    elif name.startswith("image") and not encoder.takes_images:
        lacks = "takes no images"
    elif name == "image-causal" and not attends_both_ways:
        lacks = "already attends causally within an image"
    elif name == "global-rope" and not _rope_frequencies(model):
        lacks = "does not use RoPE"
    elif name == "float16" and getattr(model, "quantization_method", None) not in _CASTABLE:
        lacks = "is quantized in a format that cannot be switched to float16"
    if lacks:
        raise MmlabError(f"{encoder.model_name} {lacks}. Choose another fault.")


def _replace_data(undo: ExitStack, tensor: Any, data: torch.Tensor) -> None:
    # The original goes to main memory, since a GPU has no room for both.
    original, device = tensor.data.cpu(), tensor.device
    undo.callback(lambda: setattr(tensor, "data", original.to(device)))
    tensor.data = data


def _cast_to_float16(undo: ExitStack, model: Any) -> None:
    """Make the model compute in float16. Quantized weights stay as they are."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and not hasattr(parameter, "quant_state"):
            _replace_data(undo, parameter, parameter.data.half())
    for module in model.modules():
        if getattr(module, "compute_dtype", None):  # a 4-bit layer
            undo.enter_context(patch.object(module, "compute_dtype", torch.float16))


@contextmanager
def faulty_weights(model: Any, faults: tuple[str, ...]) -> Iterator[None]:
    """Inject the faults for the block, and restore the tensors afterwards."""
    with ExitStack() as undo:
        if "global-rope" in faults:
            for buffer in _rope_frequencies(model):
                exponents = torch.arange(len(buffer), device=buffer.device) / len(buffer)
                _replace_data(undo, buffer, (1e6**-exponents / 8).to(buffer.dtype))
        if "float16" in faults:
            _cast_to_float16(undo, model)
        yield
