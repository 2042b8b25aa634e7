"""Reads vLLM's /metrics page, and works out from several readings what the engine was doing."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, stdev
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

_PREFIX = re.compile(r"vllm[:_]")  # some exporters replace the colon


@dataclass(frozen=True)
class Counters:
    """One reading of /metrics, over all of a server's engines. A missing metric is 0."""

    seconds: float  # since the probe started
    running: int
    waiting: int
    kv_cache_usage: float  # from 0 to 1
    steps: int  # only those that gave a token, so not the first chunks of a long prompt
    prompt_tokens: int
    generated_tokens: int
    first_tokens: int  # requests that have had their first token
    finished: int  # requests that ran to their end
    preemptions: int
    first_token_seconds: float  # the sum of all waits for a first token
    decode_seconds: float  # the sum of all waits for a later token
    slowest_prefill: float  # seconds, rounded up to a bucket of the histogram
    is_asleep: bool

    @property
    def open_requests(self) -> int:
        return self.running + self.waiting


def _samples_by_name(page: str, model: str) -> dict[str, list[Sample]]:
    """Return vLLM's samples. If the page covers several models, only those of this one count."""
    samples = [
        sample
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if _PREFIX.match(sample.name) and math.isfinite(sample.value)
    ]
    own = [sample for sample in samples if sample.labels.get("model_name") == model]
    by_name = defaultdict(list)
    for sample in own or samples:
        by_name[_PREFIX.sub("", sample.name, count=1)].append(sample)
    return by_name


def _largest_observation(buckets: Sequence[Sample]) -> float:
    """Return the bound of a histogram's highest bucket that is in use."""
    counts: dict[float, float] = defaultdict(float)
    for bucket in buckets:
        counts[float(bucket.labels.get("le", "inf"))] += bucket.value
    total = counts.pop(math.inf, 0)
    holding_all = [bound for bound, count in counts.items() if count >= total]
    return min(holding_all, default=max(counts, default=0.0)) if total else 0.0


def read_counters(page: str, model: str, seconds: float) -> Counters | None:
    """Return the counters on a /metrics page, or None if it lacks vLLM's."""
    samples = _samples_by_name(page, model)

    def values(*names: str) -> list[float]:
        """Return each engine's value, under the first of these names that the release has."""
        name = next((name for name in names if samples[name]), "")
        return [sample.value for sample in samples[name]]

    def count(*names: str) -> int:
        return round(sum(values(*names)))

    tokens = ("generation_tokens_total", "iteration_tokens_total_count")
    if not values("num_requests_running") or not values(*tokens):
        return None
    finished = [
        sample.value
        for sample in samples["request_success_total"]
        if sample.labels.get("finished_reason") not in ("abort", "error")
    ]
    return Counters(
        seconds=seconds,
        running=count("num_requests_running"),
        waiting=count("num_requests_waiting"),
        kv_cache_usage=max(values("kv_cache_usage_perc", "gpu_cache_usage_perc"), default=0.0),
        steps=count("iteration_tokens_total_count"),
        prompt_tokens=count("prompt_tokens_total"),
        generated_tokens=count(*tokens),
        first_tokens=count("time_to_first_token_seconds_count"),
        finished=round(sum(finished)),
        preemptions=count("num_preemptions_total"),
        first_token_seconds=math.fsum(values("time_to_first_token_seconds_sum")),
        decode_seconds=math.fsum(
            values("inter_token_latency_seconds_sum", "time_per_output_token_seconds_sum")
        ),
        slowest_prefill=_largest_observation(samples["request_prefill_time_seconds_bucket"]),
        is_asleep=any(
            sample.labels.get("sleep_state") == "awake" and not sample.value
            for sample in samples["engine_sleep_state"]
        ),
    )


def has_advanced(before: Counters, after: Counters) -> bool:
    """Return whether the engine did any work. A long prefill shows only in the KV cache."""
    return (
        after.steps != before.steps
        or after.generated_tokens != before.generated_tokens
        or after.prompt_tokens != before.prompt_tokens
        or after.kv_cache_usage > before.kv_cache_usage
    )


def last_advance(readings: Sequence[Counters], since: float) -> float:
    """Return when the engine was last seen to do any work, or `since` if that is later."""
    times = [after.seconds for before, after in pairwise(readings) if has_advanced(before, after)]
    return max([since, *times])


def has_gone_back(readings: Sequence[Counters]) -> bool:
    """Return whether a counter fell, which means a restart or several servers behind one URL."""
    return any(
        after.generated_tokens < before.generated_tokens or after.steps < before.steps
        for before, after in pairwise(readings)
    )


class Unserved(NamedTuple):
    """How many requests were open and without a token in every reading."""

    suspected: int
    stuck: int  # without those that prefills, or chance in the readings, could explain


def _mean_decoding(first: Counters, last: Counters) -> float:
    """Return how many requests were decoding between two readings, on average.

    That is the sum of their waits for a token, divided by the time. A server under load makes this
    time uncertain, so the tokens per step correct it upwards, by up to a half.
    """
    by_time = (last.decode_seconds - first.decode_seconds) / (last.seconds - first.seconds)
    later_tokens = last.generated_tokens - first.generated_tokens - last.finished + first.finished
    by_step = later_tokens / max(1, last.steps - first.steps)
    return max(by_time, min(by_step, 1.5 * by_time))


def _unserved_in_traffic(readings: Sequence[Counters]) -> Unserved:
    """Count the running requests that have had no first token, while others come and go."""
    first, last = readings[0], readings[-1]
    started = [reading.first_tokens - reading.finished for reading in readings]
    unstarted = sorted(now.running - count for now, count in zip(readings, started, strict=True))
    # Not quite the lowest, since a step can come between two metrics of one reading.
    exact = unstarted[(len(unstarted) + 6) // 12]
    # `started` also holds each request whose client left in mid-answer, since vLLM never counts
    # that as finished. Their number is estimated, from how many requests were really decoding.
    estimate = exact + fmean(started) - _mean_decoding(first, last)
    standard_error = stdev(started) / math.sqrt(len(started))
    suspected = max(0, exact, round(estimate) if estimate > 2 * standard_error else 0)
    certain = max(0, exact, round(estimate) if estimate > 4 * standard_error else 0)
    # Prefills explain a request in every reading only if one is under way most of the time.
    waits = last.first_token_seconds - first.first_token_seconds
    prefilling = math.floor(waits / (last.seconds - first.seconds) + 0.35)
    return Unserved(suspected, max(0, certain - prefilling))


def count_unserved(readings: Sequence[Counters], own_tokens: int) -> Unserved:
    """Count the requests that got no token between two answered requests of the probe's own.

    vLLM serves running requests before new ones. So a step that had room for the probe's request
    had room for every other, and one that got nothing in it is not merely slow.
    """
    first, last = readings[0], readings[-1]
    tokens = last.generated_tokens - first.generated_tokens
    if tokens <= own_tokens:
        is_prefilling = last.kv_cache_usage > first.kv_cache_usage
        held = 0 if is_prefilling else min(reading.open_requests for reading in readings)
        return Unserved(held, held)
    first_tokens = last.first_tokens - first.first_tokens
    has_decode_times = tokens == first_tokens or last.decode_seconds > first.decode_seconds
    if first_tokens and has_decode_times and last.finished > first.finished:
        return _unserved_in_traffic(readings)
    return Unserved(0, 0)  # this server does not export the histograms
