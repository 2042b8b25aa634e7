"""Ways to make a server fit its GPU, from the one that costs its user least. Each is calculated."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from mmlab.core.deployment import Deployment
from mmlab.core.finding import Change, Finding
from mmlab.core.gpus import is_slice, memory_sizes
from mmlab.core.messages import Text, say
from mmlab.core.search import largest_that_works
from mmlab.simulate.memory.account import Account
from mmlab.simulate.simulate import restart
from mmlab.simulate.simulation import ANSWER_TOKENS, Simulation

Flags = dict[str, Any]

_CONTEXT_STEP = 1024
_SHORTEST_CONTEXT = 4096
_FEW_REQUESTS = 16
_HIGHEST_UTILIZATION = 0.95
_SMALLER_IMAGES = {"max_pixels": 1280 * 28 * 28, "max_patches": 4, "do_pan_and_scan": False}
_MARGIN = 1.02  # even a logged figure varies a little from start to start
_LARGER_GPUS = ("L4", "L40S", "H100", "H200", "B200")


class _Lever(NamedTuple):
    cost: Text  # what the user gives up
    options: Iterable[Flags]
    stands_alone: bool = False  # else the cheaper levers are added as far as it needs them


def _account(simulation: Simulation) -> Account:
    assert simulation.startup.memory.account
    return simulation.startup.memory.account


def _smaller_media(simulation: Simulation) -> Flags:
    """Return flags that shrink the profiler's items, and still admit the user's request."""
    deployment, settings = simulation.server.deployment, simulation.server.family.settings()
    needed = {"image", *(medium.modality for medium in simulation.request.media)}
    counts = {item.modality: 0 for item in simulation.startup.items if item.modality not in needed}
    images = max(1, len(simulation.request.images))
    if simulation.limits.runs_v0 and simulation.limits.max_images > images:
        counts["image"] = images
    smaller = {
        name: value for name, value in _SMALLER_IMAGES.items() if settings.get(name, value) > value
    }
    flags: Flags = {}
    if counts:
        flags["limit_mm_per_prompt"] = deployment.limit_mm_per_prompt | counts
    if smaller:
        flags["mm_processor_kwargs"] = deployment.mm_processor_kwargs | smaller
    return flags


def _quantized(simulation: Simulation) -> Iterator[Flags]:
    setting, gpu = _account(simulation).setting, simulation.server.gpu
    is_16_bit = setting.dtype != "float32"
    # Before Ada, several attention backends refuse an fp8 cache.
    allows_fp8_cache = is_16_bit and gpu.capability >= (8, 9) and not setting.flags.one_byte_cache
    if allows_fp8_cache:
        yield {"kv_cache_dtype": "fp8"}
    if setting.bits or setting.shape.weights.packed:
        return
    if is_16_bit and gpu.has_bfloat16:
        yield {"quantization": "fp8"}
        if allows_fp8_cache:
            yield {"quantization": "fp8", "kv_cache_dtype": "fp8"}
    if setting.rules.has_bitsandbytes:
        yield {"quantization": "bitsandbytes"}


def _more_gpus(simulation: Simulation) -> Iterator[Flags]:
    """Yield, for each larger number of GPUs, the widest tensor parallelism that is possible."""
    now = _account(simulation).setting.flags
    for count in (2, 4, 8, 16):
        if count <= now.tensor * now.pipeline:
            continue
        for tensor in (8, 4, 2, 1):
            if tensor <= count and restart(simulation, tensor_parallel_size=tensor).memory.account:
                flags = {"tensor_parallel_size": tensor}
                if count > tensor or now.pipeline > 1:
                    flags["pipeline_parallel_size"] = count // tensor
                yield flags
                break


def _levers(simulation: Simulation) -> Iterator[_Lever]:
    """Yield the ways to save memory, the cheapest first."""
    account = _account(simulation)
    if account.utilization < (default := account.setting.default_utilization):
        yield _Lever(
            say("fix.more-of-the-gpu"), [{"gpu_memory_utilization": default}], stands_alone=True
        )
    if smaller_media := _smaller_media(simulation):
        yield _Lever(say("fix.fewer-tiles"), [smaller_media], stands_alone=True)
    yield _Lever(say("fix.shorter-context"), [{}])
    yield _Lever(say("fix.quantization"), _quantized(simulation))
    if not is_slice(simulation.server.deployment.gpu or ""):
        yield _Lever(say("fix.more-gpus"), _more_gpus(simulation))
    if account.fault() and not account.logged:
        larger = (name for name in _LARGER_GPUS if min(memory_sizes(name).values()) > account.card)
        yield _Lever(say("fix.larger-gpu"), ({"gpu": name} for name in larger))


def _surely_fits(simulation: Simulation, flags: Flags) -> bool:
    """Return whether the server fits even by the pessimistic estimate, and the flags are valid."""
    startup = restart(simulation, **flags)
    account = startup.memory.account
    newly_fails = startup.fails and not simulation.startup.fails
    if account is None or startup.memory.finding or newly_fails:
        return False
    return account.available.low >= _MARGIN * account.needed


def _with_longest_context(simulation: Simulation, flags: Flags) -> Flags | None:
    """Return the flags with the longest context that fits, if that admits the request."""
    if _surely_fits(simulation, flags):
        return flags

    def fits(length: int) -> bool:
        return _surely_fits(simulation, flags | {"max_model_len": length})

    needed = max(_SHORTEST_CONTEXT, simulation.context_needed + ANSWER_TOKENS)
    shortest = math.ceil(needed / _CONTEXT_STEP) * _CONTEXT_STEP
    lengths = range(shortest, simulation.limits.max_model_len, _CONTEXT_STEP)
    if not lengths or not fits(shortest):
        return None
    return flags | {"max_model_len": largest_that_works(lengths, fits)}


def _with_savings(simulation: Simulation, flags: Flags) -> Flags | None:
    """Return the flags with as few of the cheaper changes as they need."""
    account, savings = _account(simulation), [{}, _smaller_media(simulation)]
    if account.setting.max_num_seqs > _FEW_REQUESTS:
        savings.append({"max_num_seqs": _FEW_REQUESTS})
    highest = max(_HIGHEST_UTILIZATION, account.setting.default_utilization)
    if account.utilization < highest:
        savings.append({"gpu_memory_utilization": highest})
    for saving in savings:
        flags = flags | saving
        if fitting := _with_longest_context(simulation, flags):
            return fitting
    return None


def _describe(deployment: Deployment, flags: Flags) -> Text:
    spelled = deployment.spell({name: value for name, value in flags.items() if name != "gpu"})
    gpus = flags.get("tensor_parallel_size", 1) * flags.get("pipeline_parallel_size", 1)
    if "gpu" in flags and spelled:
        return say("fix.other-gpu-with", gpu=flags["gpu"], flags=spelled)
    if "gpu" in flags:
        return say("fix.other-gpu", gpu=flags["gpu"])
    if gpus > 1:
        return say("fix.several-gpus", count=gpus, flags=spelled)
    return say("fix.serve-with", flags=spelled)


def memory_fixes(simulation: Simulation) -> Iterator[tuple[Text, Change]]:
    """Yield at most one fix of each cost, with that cost, the cheapest first."""
    if not simulation.startup.memory.finding or not simulation.startup.memory.account:
        return
    for cost, options, stands_alone in _levers(simulation):
        for option in options:
            if stands_alone:
                flags = option if _surely_fits(simulation, option) else None
            else:
                flags = _with_savings(simulation, option)
            if flags:
                if not option and "max_model_len" not in flags:
                    cost = say("fix.fewer-requests")
                yield cost, Change(_describe(simulation.server.deployment, flags), flags)
                break


def outgrows_memory(before: Simulation, after: Simulation) -> list[Finding]:
    """Return the memory finding, even a warning, if a change adds to what probably does not fit."""
    was, now = before.startup.memory, after.startup.memory
    if not now.finding or not now.account or not now.account.fault():
        return []
    is_worse = was.account is None or now.account.spare < min(0, was.account.spare)
    return [now.finding] if is_worse else []
