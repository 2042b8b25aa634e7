"""The batch, the encoder budget and the other limits that vLLM derives from its flags."""

from dataclasses import replace
from functools import lru_cache

from mmlab.core.behaviour import Limits
from mmlab.core.errors import MmlabError
from mmlab.core.gpus import Gpu
from mmlab.core.media import Image
from mmlab.core.messages import say
from mmlab.core.releases import Release
from mmlab.models.family import Family, Item
from mmlab.simulate import recorded
from mmlab.simulate.server import Server

UNKNOWN_LENGTH = 2**31 - 1  # no prompt is refused for a context that is not known


def runs_v0(server: Server) -> bool:
    """Return whether the old engine runs, which has no encoder budget."""
    release, deployment = server.release, server.deployment
    if release.v0 != "runs":
        return False
    if deployment.use_v1 is not None:
        return not deployment.use_v1
    return (
        (server.model.takes_images and not server.family.runs_on_v1(release))
        or (release.v0_below_ampere and not server.gpu.has_bfloat16)
        or (release.v0_for_float32 and deployment.asked_dtype == "float32")
    )


def item_limit(server: Server, modality: str) -> int:
    """Return how many items of a modality one request may hold."""
    if server.deployment.language_model_only or server.model.takes(modality) is False:
        return 0
    given = server.deployment.limit_mm_per_prompt.get(modality)
    given = given.get("count") if isinstance(given, dict) else given
    if given is None:
        return 1 if runs_v0(server) else server.release.default_image_limit
    if type(given) is not int or given < 0:
        raise MmlabError(f'limit_mm_per_prompt takes counts, such as {{"{modality}": 4}}.')
    return given


def needs_whole_prompts(server: Server) -> bool:
    """Return whether chunked prefill is off, so that a batch must hold the longest prompt."""
    asked = server.deployment.enable_chunked_prefill
    if runs_v0(server):
        return not asked and server.model.takes_images
    return asked is False and server.release.chunking_is_optional


def _is_large(release: Release, gpu: Gpu) -> bool:
    if release.large_batch_by == "name":
        return "H100" in gpu.name or "H200" in gpu.name
    if gpu.name == "A100" and release.large_batch_by == "memory except A100":
        return False
    return gpu.memory_gib >= 70 and not (gpu.name == "GB10" and release.gb10_is_small)


def _default_batch(release: Release, gpu: Gpu, offline: bool) -> int:
    if release.has_160_gib_tier and gpu.memory_gib >= 160:
        return 16384
    if _is_large(release, gpu):
        return 16384 if offline else 8192
    return 8192 if offline else 2048


def _default_scale(server: Server) -> int:
    return 2 if server.deployment.performance_mode == "throughput" else 1


def max_num_seqs(server: Server) -> int:
    """Return --max-num-seqs or its default, before a small batch lowers it."""
    is_large = server.release.default_seqs == "1024" or _is_large(server.release, server.gpu)
    return server.deployment.max_num_seqs or (1024 if is_large else 256) * _default_scale(server)


def _batch(server: Server, max_model_len: int, declared_item: int) -> int:
    deployment, release = server.deployment, server.release
    if deployment.max_num_batched_tokens:
        return deployment.max_num_batched_tokens
    batch = _default_batch(release, server.gpu, deployment.offline) * _default_scale(server)
    if needs_whole_prompts(server):
        batch = max(batch, max_model_len)
    if release.raises_default_batch:
        batch = max(batch, declared_item)
    if release.caps_default_batch:
        batch = min(batch, max_num_seqs(server) * max_model_len)
    return batch


@lru_cache  # the search for a fix asks this of one release many times
def _profiled(family: Family, release: Release, max_model_len: int) -> tuple[Item, ...]:
    return family.profiled(release, max_model_len)


def asked_image_size(server: Server) -> tuple[int | None, ...]:
    """Return the width and the height that --limit-mm-per-prompt gives the profiler's image."""
    options = server.deployment.limit_mm_per_prompt.get(Image.modality)
    sides = (
        options.get(side) if isinstance(options, dict) else None for side in ("width", "height")
    )
    return tuple(side if type(side) is int and side > 0 else None for side in sides)


def dummy_image(server: Server, items: tuple[Item, ...]) -> Item | None:
    """Return the profiler's image if the flag gives its size. Each side can only shrink."""
    asked = asked_image_size(server)
    largest = next((item for item in items if item.modality == Image.modality), None)
    if not any(asked) or largest is None or largest.size is None:
        return None
    width, height = (
        min(most, side or most) for most, side in zip(largest.size, asked, strict=True)
    )
    return server.family.item(width, height)


def has_shrunk_budget(server: Server) -> bool:
    """Return whether the flag's image size sets the budget. Qwen and Gemma 4 declare their own."""
    is_declared = server.family.key.startswith("qwen") or server.family.key == "gemma4"
    return server.release.profiles_asked_size and any(asked_image_size(server)) and not is_declared


def _at_asked_size(server: Server, items: tuple[Item, ...]) -> tuple[Item, ...]:
    if not has_shrunk_budget(server):
        return items
    dummy = dummy_image(server, items)
    return tuple(dummy if dummy and item.modality == dummy.modality else item for item in items)


def limits_of(server: Server) -> tuple[Limits, tuple[Item, ...]]:
    """Return the limits and the profiler's items, by the formula or as a real run recorded."""
    deployment, release, model = server.deployment, server.release, server.model
    recording = recorded.recall(server, recorded.profile_question(server)) or {}
    length = deployment.max_model_len or recording.get("max_model_len") or model.context_length
    length = length or UNKNOWN_LENGTH
    items = _profiled(server.family, release, length) if model.takes_images else ()
    whole_items = model.takes_images and server.family.bidirectional(release)
    declared = max((item.embeddings for item in items if item.declared and whole_items), default=0)
    items = tuple(item for item in items if item_limit(server, item.modality))
    items = _at_asked_size(server, items)
    if recording:
        items = (Item("item", recording["largest_item"], recording["largest_item"]),)
        whole_items = recording["whole_items"]
    counts = [(getattr(item, release.profiler_counts), item.modality) for item in items]
    largest, modality = max(counts, default=(0, Image.modality))
    has_encoder = model.takes_images or model.takes("audio")
    batch = _batch(server, length, declared)
    limits = Limits(
        batch=batch,
        largest_item=largest,
        largest_modality=modality,
        budget=max(batch, largest),
        cache=max(deployment.encoder_cache_size or batch, largest),
        range_trim=server.family.range_trim(server.release),
        whole_items=deployment.disable_chunked_mm_input or whole_items,
        max_model_len=length,
        max_images=item_limit(server, Image.modality),
        profiler_counts=release.profiler_counts,
        scheduler_charges=release.scheduler_charges,
        runs_v0=runs_v0(server),
        profiled=server.family.has_formula or not has_encoder or bool(recording),
    )
    return limits, items


def gpu_notes(server: Server) -> tuple[str, ...]:
    """Return what was assumed about the GPU, if that sets the default batch."""
    deployment, release, gpu = server.deployment, server.release, server.gpu
    if deployment.max_num_batched_tokens:
        return ()
    if not server.known_gpu:
        batch = _default_batch(release, gpu, deployment.offline)
        if deployment.gpu:
            return (say("startup.unknown-gpu", batch=batch),)
        return (say("startup.no-gpu", batch=batch),)
    larger = replace(gpu, memory_gib=80)
    if gpu.name == "A100" and _is_large(release, larger) != _is_large(release, gpu):
        return (say("startup.smaller-a100", size=gpu.memory_gib),)
    return ()
