"""Adds up one GPU's memory. Figures from a log replace the estimates.

vLLM runs its largest batch once, and keeps the peak free. The encoder, the language model and the
sampler run one after another, so the peak is the largest of the three, not their sum.
docs/memory.md compares the estimate with public start-up logs.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from mmlab.core.errors import NotCovered
from mmlab.core.gpus import GIB, memory_sizes
from mmlab.core.messages import say
from mmlab.models.family import Item
from mmlab.models.shape import size
from mmlab.simulate.memory.kv_cache import KvCache
from mmlab.simulate.memory.setting import Setting, Span

_SORTED_LOGIT_BYTES, _LOGIT_BYTES = 38, 12  # what the sampler needs for each token of a vocabulary
_V0_LEAST_BATCH, _V0_LONGEST_UNCHUNKED = 5120, 32768
# What an extensible KV cache leaves free at any utilization (v1/worker/extensible_kv_cache.py).
_LEAST_MARGIN, _MARGIN_OF_PEAK = GIB, 0.75
_CUDA_CONTEXT = GIB // 2
_GATED_ENCODERS = ("qwen2_5_vl", "gemma4", "mistral3", "pixtral")
# Where the config does not give the patches behind an embedding, as a number on each side.
_MERGED_SIDES = {"gemma3": 4, "gemma4": 3, "llama4": 2}


class Overhead(NamedTuple):
    encoder_peak: int
    encoder_cache: int
    activations: int  # what the language model or the sampler needs beyond the encoder's peak
    runtime: int  # CUDA graphs, the buffers of NCCL and other libraries, RoPE tables and LoRA


def _encoder_bytes(setting: Setting, embeddings: int) -> int:
    """Return the encoder's peak, when the MLP's input, hidden layer and output all exist."""
    config, vision = setting.shape.config, setting.shape.vision
    model_type = str(config.get("model_type"))
    stated = size(config, "spatial_merge_size", size(config, "scale_factor", 1))
    side = _MERGED_SIDES.get(model_type) or size(vision, "spatial_merge_size", stated)
    width = size(vision, "embed_dim", size(vision, "hidden_size", 1024))
    copies = 3 if model_type in _GATED_ENCODERS else 2
    inner = copies * size(vision, "intermediate_size", 4 * width)
    numbers = 3 * width + (3 * width + inner) // setting.encoder_shards
    return embeddings * side**2 * numbers * setting.number_bytes


def _processed(setting: Setting, item: Item) -> int:
    """Return an item's real embeddings. Early releases declare a far larger Qwen3-VL video."""
    if setting.dummy_image and item.modality == "image":
        return setting.dummy_image.embeddings
    if "deepstack_visual_indexes" in setting.shape.vision and item.modality == "video":
        images = [other.embeddings for other in setting.items if other.modality == "image"]
        return min(item.embeddings, max(images, default=16384))
    return item.embeddings


def _profiled(setting: Setting) -> tuple[int, int, int]:
    """Return the profiling run's tokens, its requests, and the embeddings encoded at once."""
    limits, requests = setting.limits, setting.max_num_seqs
    tokens = limits.batch
    if limits.runs_v0 and limits.max_images:
        tokens = max(tokens, _V0_LEAST_BATCH)
    elif limits.runs_v0 and limits.max_model_len <= _V0_LONGEST_UNCHUNKED:
        tokens = max(tokens, limits.max_model_len)
    if (not limits.max_images and not setting.items) or not setting.flags.profiles_encoder:
        return tokens, min(requests, tokens), 0
    if not setting.items:  # a model without a formula: the budget is all that is known
        return tokens, min(requests, tokens), limits.budget
    item = max(setting.items, key=lambda item: item.embeddings)
    if limits.runs_v0:
        images = max(1, limits.max_images)
        request_tokens = images * sum(other.length for other in setting.items)
        requests = max(1, min(requests, tokens // request_tokens))
        return tokens, requests, requests * images * item.embeddings
    count = max(1, min(limits.budget // item.embeddings, requests * max(1, limits.max_images)))
    return tokens, min(requests, tokens), count * _processed(setting, item)


def _model_bytes(setting: Setting, tokens: int) -> int:
    text = setting.shape.text
    hidden = size(text, "hidden_size")
    inner = size(text, "intermediate_size_mlp", size(text, "intermediate_size", 4 * hidden))
    return tokens * 3 * (hidden + inner // setting.flags.tensor) * setting.number_bytes


def _lora_bytes(setting: Setting) -> int:
    """Return what vLLM sets aside for adapters of the attention and MLP projections."""
    text = setting.shape.text
    hidden = size(text, "hidden_size")
    inputs_and_outputs = 11 * hidden + 3 * size(text, "intermediate_size", 4 * hidden)
    numbers = setting.flags.lora_ranks * len(setting.layers) * inputs_and_outputs
    return numbers * setting.number_bytes


def _rope_bytes(setting: Setting) -> int:
    """Return the size of the RoPE tables, which vLLM's log counts among the weights."""
    text, longest = setting.shape.text, max(setting.layers, key=lambda layer: layer.width)
    positions = size(text, "max_position_embeddings", setting.limits.max_model_len)
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    is_qwen_vl = "qwen" in str(setting.shape.config.get("model_type")) and setting.shape.vision
    if str(text.get("model_type")).startswith("gemma3") and "factor" in str(rope):
        positions *= 9  # eight times as long for the global layers, and once more for the local
    elif is_qwen_vl and "linear_num_value_heads" not in text:
        positions *= 4
    return min(positions, 2**21) * (longest.width // 2) * setting.number_bytes


def _overhead(setting: Setting, has_rope: bool) -> tuple[Overhead, Span]:
    """Return the parts of the overhead, and the range of their sum."""
    rules, flags, shape = setting.rules, setting.flags, setting.shape
    tokens, requests, embeddings = _profiled(setting)
    encoder = _encoder_bytes(setting, embeddings)
    if setting.limits.runs_v0:  # which keeps all the request's pixels on the GPU too
        encoder += encoder // 2
    cached = setting.limits.budget if rules.fills_encoder_cache and embeddings else embeddings
    copies = 1 + len(shape.vision.get("deepstack_visual_indexes") or ())
    cache = cached * copies * size(shape.text, "hidden_size") * setting.number_bytes
    logits = requests * size(shape.text, "vocab_size", 2**17)
    sampler = logits * (_SORTED_LOGIT_BYTES if rules.sorts_logits else _LOGIT_BYTES)
    model = _model_bytes(setting, tokens)
    libraries = 0.4 if flags.tensor * flags.pipeline > 1 else 0.1
    graphs = 0.7 if rules.counts_graphs and not flags.eager else 0
    runtime = int((libraries + graphs) * GIB) + (_rope_bytes(setting) if has_rope else 0)
    runtime += _lora_bytes(setting) // (flags.tensor * flags.pipeline)
    peak = max(encoder, model, sampler)
    parts = Overhead(encoder, cache, peak - encoder, runtime)

    least_peak = max(encoder, model, logits * _LOGIT_BYTES)  # FlashInfer's sampler does not sort
    low = 0.5 * (least_peak + cache + runtime)
    high = 1.2 * sum(parts) + (0.4 + libraries + graphs) * GIB
    return parts, Span(int(low), sum(parts), int(high))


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
    real_need: int | None = None  # the KV cache that a real release asked for

    @property
    def utilization(self) -> float:
        return self.setting.flags.utilization or self.setting.default_utilization

    def _granted(self, overhead: int) -> int:
        if self.setting.flags.cache_bytes:  # which overrides the utilization
            return self.card
        share = int(self.card * self.utilization)
        if not self.setting.has_extensible_cache:
            return share
        peak = (self.parts.encoder_peak + self.parts.activations) * overhead
        margin = max(_LEAST_MARGIN, int(_MARGIN_OF_PEAK * peak / max(1, self.overhead.estimate)))
        return max(0, min(share, self.card - _CUDA_CONTEXT - margin))

    @property
    def granted(self) -> int:
        """The bytes that vLLM may use."""
        return self._granted(self.overhead.estimate)

    @cached_property
    def room(self) -> Span:
        """What the weights and the overhead leave. It is negative where they do not fit."""
        readings = zip(reversed(self.weights), reversed(self.overhead), strict=True)
        left = (self._granted(overhead) - weights - overhead for weights, overhead in readings)
        return Span(*(size + self.slack for size in left))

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

    @cached_property
    def needed(self) -> int:
        return self.real_need or self.kv_cache.start_bytes(self.context)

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
    parts, overhead = _overhead(setting, has_rope)
    stages = [
        Account(setting, card, setting.weights(stage), parts, overhead, setting.kv_cache(stage))
        for stage in setting.stages()
    ]
    if len(stages) == 1:
        return stages[0]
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
