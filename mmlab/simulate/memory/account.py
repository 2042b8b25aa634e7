"""Adds up one GPU's memory. Figures from a log replace the estimates."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from mmlab.core.errors import NotCovered
from mmlab.core.gpus import GIB, memory_sizes
from mmlab.core.messages import say
from mmlab.simulate.memory.kv_cache import KvCache
from mmlab.simulate.memory.overhead import Overhead, overhead_of
from mmlab.simulate.memory.setting import Setting, Span

Fault = Literal["out-of-memory", "kv-cache-too-small"]


@dataclass(frozen=True)
class Account:
    setting: Setting
    card: int
    weights: Span
    parts: Overhead
    overhead: Span
    kv_cache: KvCache
    logged: tuple[str, ...] = ()  # what a log has replaced: "card", "weights", "KV cache"
    slack: int = 0  # what the log's KV cache has beyond all that the card could leave

    @property
    def utilization(self) -> float:
        return self.setting.flags.utilization or self.setting.rules.utilization

    @property
    def granted(self) -> int:
        """The bytes that vLLM may use. --kv-cache-memory-bytes overrides the utilization."""
        return self.card if self.setting.flags.cache_bytes else int(self.card * self.utilization)

    @property
    def room(self) -> Span:
        """What the weights and the overhead leave. It is negative where they do not fit."""
        taken = [sum(parts) for parts in zip(self.weights, self.overhead, strict=True)]
        return Span(*(self.granted + self.slack - size for size in reversed(taken)))

    @property
    def available(self) -> Span:
        asked = self.setting.flags.cache_bytes
        return Span(*(min(size, asked) for size in self.room)) if asked else self.room

    @property
    def context(self) -> int:
        length = self.setting.limits.max_model_len
        if self.setting.flags.fits_context:
            return max(1, self.kv_cache.longest(self.available.low, length))
        return length

    @property
    def needed(self) -> int:
        return self.kv_cache.start_bytes(self.context)

    @property
    def spare(self) -> int:
        return self.available.estimate - self.needed

    def fault(self, reading: Literal["low", "estimate", "high"] = "estimate") -> Fault | None:
        """Return why vLLM does not start, with the least, likeliest or most memory left."""
        is_unloadable = self.setting.loading_bytes(self.kv_cache.stage) > self.card
        has_no_room = getattr(self.room, reading) <= (self.setting.flags.cache_bytes or 0)
        # A server that logged its KV cache has got through loading and profiling.
        if is_unloadable or (has_no_room and "KV cache" not in self.logged):
            return "out-of-memory"
        return "kv-cache-too-small" if getattr(self.available, reading) < self.needed else None


@dataclass(frozen=True)
class Measurement:
    """A log's figures in bytes, with the setting under which the log was written."""

    card: int | None
    weights: int | None
    available: int | None
    has_started: bool
    setting: Setting


def _bytes(figures: Mapping[str, float], name: str) -> int | None:
    return int(figures[name] * GIB) if name in figures else None


def measurement_in(figures: Mapping[str, float], setting: Setting) -> Measurement:
    """Return the figures of a log in bytes."""
    available, length = _bytes(figures, "kv_cache_gib"), setting.limits.max_model_len
    # Early releases log only what the cache holds.
    requests = figures.get("concurrency") or figures.get("kv_cache_tokens", 0) / length
    if available is None and requests:
        available = int(requests * setting.kv_cache(setting.stages()[0]).request_bytes(length))
    return Measurement(
        card=_bytes(figures, "gpu_gib"),
        weights=_bytes(figures, "weights_gib"),
        available=available,
        has_started="started" in figures,
        setting=setting,
    )


def _estimate(setting: Setting, card: int, has_rope: bool) -> Account:
    """Return the account of the pipeline stage that has the least to spare."""
    parts, overhead = overhead_of(setting, has_rope)
    stages = [
        Account(setting, card, setting.weights(stage), parts, overhead, setting.kv_cache(stage))
        for stage in setting.stages()
    ]
    return min(stages, key=lambda account: account.spare)


def _rescaled(now: Span, then: Span, logged: int) -> Span:
    """Return a logged figure under other flags. Only the difference is uncertain."""
    estimate = logged * now.estimate // max(1, then.estimate)
    change = min(1, abs(now.estimate - then.estimate) / max(1, now.estimate))
    below, above = (int(change * abs(end - now.estimate)) for end in (now.low, now.high))
    return Span(max(0, estimate - below), estimate, estimate + above)


def account_of(setting: Setting, card: int, log: Measurement) -> Account:
    """Return the account of a GPU with `card` bytes, corrected by what the log measured."""
    now = _estimate(setting, card, has_rope=not log.weights)
    if log.card:
        now = replace(now, logged=("card",))
    if not log.weights and log.available is None:
        return now
    then = _estimate(log.setting, card, has_rope=not log.weights)
    if log.weights:
        weights = _rescaled(now.weights, then.weights, log.weights)
        now = replace(now, weights=weights, logged=(*now.logged, "weights"))
    if log.available is None or setting.flags.cache_bytes:
        return now
    if not log.weights and now.weights == then.weights:  # their range is inside the log's figure
        now = replace(now, weights=Span(*[now.weights.estimate] * 3))
    measured = then.granted - (log.weights or then.weights.estimate) - log.available
    overhead = _rescaled(now.overhead, then.overhead, max(0, measured))
    return replace(
        now,
        parts=Overhead(*(part * overhead.estimate // now.overhead.estimate for part in now.parts)),
        overhead=overhead,
        slack=max(0, -measured),
        logged=(*now.logged, "KV cache"),
    )


def cards_for(gpu: str | None, log: Measurement) -> dict[int, int]:
    """Return the bytes that the GPU may have, by advertised GB. A log narrows them to one."""
    sizes = memory_sizes(gpu or "")
    total = log.card
    if not total and log.available is not None:
        empty = _estimate(log.setting, 0, has_rope=not log.weights)
        used = (log.weights or empty.weights.estimate) + empty.overhead.estimate + log.available
        implied = max(GIB, int(used / empty.utilization))
        total = min(sizes.values(), key=lambda size: abs(size - implied), default=implied)
    if total:
        return {round(total / GIB): total}
    if not sizes:
        raise NotCovered(say("memory.gpu-size", gpu=gpu[:80]) if gpu else say("memory.no-gpu"))
    return sizes
