"""Estimates what a GPU holds besides the weights and the KV cache.

vLLM runs its largest batch once, and keeps the peak free. The encoder, the language model and the
sampler run one after another, so the peak is the largest of the three, not their sum.
docs/memory.md compares the estimate with public start-up logs.
"""

from typing import NamedTuple

from mmlab.core.gpus import GIB
from mmlab.models.family import Item
from mmlab.models.layers import size
from mmlab.simulate.memory.setting import Setting, Span

_SORTED_LOGIT_BYTES, _LOGIT_BYTES = 38, 12  # what the sampler needs for each token of a vocabulary
_V0_LEAST_BATCH, _V0_LONGEST_UNCHUNKED = 5120, 32768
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
    inner = size(vision, "intermediate_size", 4 * width) * (
        3 if model_type in _GATED_ENCODERS else 2
    )
    numbers = 3 * width + (3 * width + inner) // setting.encoder_shards
    return embeddings * side**2 * numbers * setting.number_bytes


def _processed(setting: Setting, item: Item) -> int:
    """Return an item's real embeddings. Early releases declare a far larger Qwen3-VL video."""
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
        requests = max(
            1, min(requests, tokens // sum(images * other.length for other in setting.items))
        )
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
    return (
        setting.flags.lora_ranks * len(setting.layers) * inputs_and_outputs * setting.number_bytes
    )


def rope_bytes(setting: Setting) -> int:
    """Return the size of the RoPE tables, which vLLM's log counts among the weights."""
    text, longest = setting.shape.text, max(setting.layers, key=lambda layer: layer.width)
    positions = size(text, "max_position_embeddings", setting.limits.max_model_len)
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    if str(text.get("model_type")).startswith("gemma3") and "factor" in str(rope):
        positions *= 9  # eight times as long for the global layers, and once more for the local
    elif "qwen" in str(setting.shape.config.get("model_type")) and setting.shape.vision:
        positions *= 1 if "linear_num_value_heads" in text else 4
    return min(positions, 2**21) * (longest.width // 2) * setting.number_bytes


def overhead_of(setting: Setting, has_rope: bool) -> tuple[Overhead, Span]:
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
    runtime = int((libraries + graphs) * GIB) + (rope_bytes(setting) if has_rope else 0)
    runtime += _lora_bytes(setting) // (flags.tensor * flags.pipeline)
    peak = max(encoder, model, sampler)
    parts = Overhead(encoder, cache, peak - encoder, runtime)

    least_peak = max(encoder, model, logits * _LOGIT_BYTES)  # FlashInfer's sampler does not sort
    low = 0.5 * (least_peak + cache + runtime)
    high = 1.2 * sum(parts) + (0.4 + libraries + graphs) * GIB
    return parts, Span(int(low), sum(parts), int(high))
