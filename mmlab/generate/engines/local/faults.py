"""Injects the faults that change a model's tensors. `Encoder` has those that change the prompt."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mmlab.core.errors import MmlabError
from mmlab.generate.engines.local.encoding import Encoder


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
    if lacks:
        raise MmlabError(f"{encoder.model_name} {lacks}. Choose another fault.")


@contextmanager
def faulty_weights(model: Any, faults: tuple[str, ...]) -> Iterator[None]:
    """Inject the faults for the block, and restore the tensors afterwards."""
    originals: list[tuple[Any, Any, Any]] = []
    try:
        if "global-rope" in faults:
            for buffer in _rope_frequencies(model):
                originals.append((buffer, buffer.data, buffer.device))
                exponents = torch.arange(len(buffer), device=buffer.device) / len(buffer)
                buffer.data = (1e6**-exponents / 8).to(buffer.dtype)
        if "float16" in faults:
            if getattr(model, "is_quantized", False):
                raise MmlabError('A quantized model cannot be cast. Load it with dtype="float16".')
            for parameter in model.parameters():
                # The originals go to main memory, since a GPU has no room for both.
                originals.append((parameter, parameter.data.cpu(), parameter.device))
                parameter.data = parameter.data.half()
        yield
    finally:
        for tensor, original, device in originals:
            tensor.data = original.to(device)
