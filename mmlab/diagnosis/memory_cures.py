"""Ways to make a server fit its GPU, from the one that costs its user least. Each is calculated."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mmlab.core.deployment import Deployment
from mmlab.core.gpus import memory_sizes
from mmlab.simulate.memory.account import Account
from mmlab.simulate.simulate import restart
from mmlab.simulate.simulation import Simulation

Flags = dict[str, Any]
_STEP, _SHORTEST_CONTEXT, _ANSWER_TOKENS = 1024, 4096, 256
_FEW_REQUESTS, _MOST_UTILIZATION = 16, 0.95
_SMALLER_IMAGES = {"max_pixels": 1280 * 28 * 28, "max_patches": 4, "do_pan_and_scan": False}
_MARGIN = 1.02  # even a logged figure moves a little from start to start
_LARGER_GPUS = ("L4", "L40S", "H100", "H200", "B200")


@dataclass(frozen=True)
class MemoryCure:
    cost: str  # what the user gives up, such as "a shorter context"
    flags: dict[str, Any]  # all that changes; "gpu" is another card
    fix: str
    deployment: Deployment


def _account(seen: Simulation) -> Account:
    assert seen.startup.memory.account
    return seen.startup.memory.account


def _smaller_media(seen: Simulation) -> Flags:
    """What shrinks the profiler's items, and leaves the user's request admitted."""
    deployment, settings = seen.server.deployment, seen.server.family.settings()
    sent = {each.modality for each in seen.request.media}
    unused = {item.modality: 0 for item in seen.startup.items if item.modality not in sent}
    unused.pop("image", None)
    if seen.limits.runs_v0 and seen.limits.max_images > max(1, len(seen.request.images)):
        unused["image"] = max(1, len(seen.request.images))
    smaller = {n: value for n, value in _SMALLER_IMAGES.items() if settings.get(n, value) > value}
    flags: Flags = {}
    if unused:
        flags["limit_mm_per_prompt"] = deployment.limit_mm_per_prompt | unused
    if smaller:
        flags["mm_processor_kwargs"] = deployment.mm_processor_kwargs | smaller
    return flags


def _quantised(seen: Simulation) -> Iterator[Flags]:
    setting, gpu = _account(seen).setting, seen.server.gpu
    is_half = setting.dtype != "float32"
    # Before Ada, several attention backends refuse an fp8 cache.
    has_fp8_cache = is_half and gpu.capability >= (8, 9) and not setting.flags.one_byte_cache
    caches = [{}, {"kv_cache_dtype": "fp8"}] if has_fp8_cache else [{}]
    yield from caches[1:]
    if setting.bits or setting.shape.weights.packed:
        return
    if is_half and gpu.has_bfloat16:
        yield from ({"quantization": "fp8"} | cache for cache in caches)
    if setting.rules.has_bitsandbytes:
        yield {"quantization": "bitsandbytes"}


def _more_gpus(seen: Simulation) -> Iterator[Flags]:
    flags = _account(seen).setting.flags
    for count in (2, 4, 8, 16):
        for tensor in (8, 4, 2, 1) if count > flags.tensor * flags.pipeline else ():
            stages = count // tensor
            if stages and restart(seen, tensor_parallel_size=tensor).memory.account:
                yield {"tensor_parallel_size": tensor} | (
                    {"pipeline_parallel_size": stages} if stages > 1 or flags.pipeline > 1 else {}
                )
                break


def _levers(seen: Simulation) -> Iterator[tuple[str, Iterator[Flags]]]:
    account, media = _account(seen), _smaller_media(seen)
    if account.utilization < (default := account.setting.rules.utilization):
        yield "more of the GPU", iter([{"gpu_memory_utilization": default}])
    if media:
        yield "fewer tiles or images", iter([media])
    yield "a shorter context", iter([{}])
    yield "quantisation", _quantised(seen)
    yield "more GPUs", _more_gpus(seen)
    if account.fault() and not account.logged:
        larger = (name for name in _LARGER_GPUS if min(memory_sizes(name).values()) > account.card)
        yield "a larger GPU", ({"gpu": name} for name in larger)


def _surely_fits(seen: Simulation, flags: Flags) -> bool:
    memory = restart(seen, **flags).memory
    if memory.account is None or memory.finding:
        return False
    return memory.account.available.low >= _MARGIN * memory.account.needed


def _with_longest_context(seen: Simulation, flags: Flags) -> Flags | None:
    if _surely_fits(seen, flags):
        return flags
    least = max(_SHORTEST_CONTEXT, seen.context_needed + _ANSWER_TOKENS)
    lengths = range(-(-least // _STEP) * _STEP, seen.limits.max_model_len, _STEP)

    def is_too_long(length: int) -> bool:
        return not _surely_fits(seen, flags | {"max_model_len": length})

    if not lengths or is_too_long(lengths[0]):
        return None
    return flags | {"max_model_len": lengths[bisect_left(lengths, True, key=is_too_long) - 1]}


def _completed(seen: Simulation, flags: Flags) -> Flags | None:
    """The flags, with as few of the cheaper changes as they need."""
    account, savings = _account(seen), [{}, _smaller_media(seen)]
    if account.setting.max_num_seqs > _FEW_REQUESTS:
        savings.append({"max_num_seqs": _FEW_REQUESTS})
    if account.utilization < _MOST_UTILIZATION:
        savings.append({"gpu_memory_utilization": _MOST_UTILIZATION})
    for saving in savings:
        flags = flags | saving
        if found := _with_longest_context(seen, flags):
            return found
    return None


def _in_words(deployment: Deployment, flags: Flags) -> str:
    own = deployment.spell({name: value for name, value in flags.items() if name != "gpu"})
    if "gpu" in flags:
        return f"Serve on the {flags['gpu']} instead{', with ' if own else ''}{own}."
    gpus = flags.get("tensor_parallel_size", 1) * flags.get("pipeline_parallel_size", 1)
    return f"Serve on {gpus} such GPUs with {own}." if gpus > 1 else f"Serve with {own}."


def memory_cures(seen: Simulation) -> Iterator[MemoryCure]:
    """At most one of each cost. Each fits even at the high end of the estimate."""
    if not seen.startup.memory.finding:
        return
    deployment = seen.server.deployment
    for cost, options in _levers(seen):
        for flags in options:
            if cost in ("more of the GPU", "fewer tiles or images"):
                found = flags if _surely_fits(seen, flags) else None
            else:
                found = _completed(seen, flags)
            if found:
                is_other = not flags and "max_model_len" not in found
                yield MemoryCure(
                    "fewer requests at once" if is_other else cost,
                    found,
                    _in_words(deployment, found),
                    deployment.changed(**found),
                )
                break


def other_cures(seen: Simulation) -> list[str]:
    """The sentences that follow a diagnosis's own fix, which is the cheapest."""
    others = list(memory_cures(seen))[1:]
    return [f"Or, with {each.cost}: {each.fix[0].lower()}{each.fix[1:]}" for each in others]


def outgrown(before: Simulation, after: Simulation) -> list[str]:
    """The memory finding, even as a warning, if a change adds to what probably does not fit."""
    was, now = before.startup.memory, after.startup.memory
    if not now.finding or not now.account or not now.account.fault():
        return []
    is_worse = was.account is None or now.account.spare < min(0, was.account.spare)
    return [now.finding.code] if is_worse else []
