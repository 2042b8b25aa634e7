"""Keeps a model's attention off torch's math kernel, whose memory is quadratic in the prompt.

Without a mask, transformers passes grouped keys to SDPA with `enable_gqa=True`. On a GPU only
FlashAttention takes those, and it runs neither on a T4 nor in float32. If transformers repeats the
keys for each head instead, the memory-efficient kernel takes them anywhere.

An attention function of our own would not do: some models change their masks by its name.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers.integrations import sdpa_attention

_this_thread = threading.local()
_transformers_choice: Any = getattr(sdpa_attention, "use_gqa_in_sdpa", None)


def _use_gqa(*args: Any, **options: Any) -> bool:
    return not getattr(_this_thread, "blocks", 0) and _transformers_choice(*args, **options)


vars(sdpa_attention)["use_gqa_in_sdpa"] = _use_gqa


@contextmanager
def repeating_keys() -> Iterator[None]:
    """Within the block, this thread's calls of SDPA get no grouped keys."""
    _this_thread.blocks = getattr(_this_thread, "blocks", 0) + 1
    try:
        yield
    finally:
        _this_thread.blocks -= 1
