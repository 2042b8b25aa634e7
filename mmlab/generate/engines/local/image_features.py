"""Makes a model reuse what its vision encoder gave for the same pixels."""

import hashlib
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves


def fingerprint(value: Any) -> bytes:
    """Return a hash of the tensors and plain values in nested lists and dicts."""
    digest = hashlib.sha256()
    for leaf in tree_leaves(value):
        if torch.is_tensor(leaf):
            digest.update(f"{leaf.dtype}{leaf.shape}".encode())
            digest.update(leaf.cpu().contiguous().flatten().view(torch.uint8).numpy())
        else:
            digest.update(repr(leaf).encode())
    return digest.digest()


def _size_in_bytes(features: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(features) if torch.is_tensor(leaf))


class ImageFeatures:
    """The features of the images that were used last, up to `max_bytes`.

    Keep one for a single experiment only, since the model's owner may train it in between.
    """

    def __init__(self, max_bytes: int = 2**28) -> None:
        self._max_bytes = max_bytes
        self._features: OrderedDict[bytes, tuple[Any, float]] = OrderedDict()  # with their seconds
        self.seconds_saved = 0.0

    def _encode_once(self, encode: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        key = fingerprint(tensors)
        if key in self._features:
            self._features.move_to_end(key)
            features, seconds = self._features[key]
            self.seconds_saved += seconds
            return features
        started = time.perf_counter()
        features = encode(*args, **kwargs)
        if tensors[0].is_cuda:
            torch.cuda.synchronize(tensors[0].device)
        self._features[key] = features, time.perf_counter() - started
        if getattr(features, "pooler_output", None) is not None:
            # The language model gets only the pooled features, which are far smaller.
            features.last_hidden_state = torch.empty(0)
        while len(self._features) > 1 and _size_in_bytes(self._features) > self._max_bytes:
            self._features.popitem(last=False)
        return features

    @contextmanager
    def reused_by(self, model: Any) -> Iterator[None]:
        """Within the block, the model's forward passes encode the same images only once."""
        modules = (*model.children(), model)
        owner = next((module for module in modules if hasattr(module, "get_image_features")), None)
        if owner is None:
            yield
            return
        encode = owner.get_image_features
        encode_once = wraps(encode)(
            partial(self._encode_once, encode)
        )  # `generate` reads its signature
        with patch.object(owner, "get_image_features", encode_once):
            yield
