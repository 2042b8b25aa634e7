"""Lets one thread at a time use a model, since running it changes its config and its weights."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from mmlab.core.progress import Report

_LOCKS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # several engines can share a model
_POLL_SECONDS = 0.05


@contextmanager
def sole_use(model: Any, report: Report) -> Iterator[None]:
    """Wait until no other thread uses the model, and keep it for the block. Blocks can nest."""
    lock = _LOCKS.setdefault(model, threading.RLock())
    # An interrupt during a blocking acquire can surface only after it, with the lock still held.
    while not lock.acquire(blocking=False):
        report("Waiting for another call to this model", None)
        time.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        lock.release()
