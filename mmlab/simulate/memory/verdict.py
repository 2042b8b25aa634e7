"""Decides whether a GPU has enough memory to start a server, and how certain that is."""

from dataclasses import dataclass, replace

from mmlab.core.behaviour import Limits
from mmlab.core.case import Case
from mmlab.core.deployment import MEMORY_FLAGS
from mmlab.core.errors import MmlabError, NotCovered, clip
from mmlab.core.finding import Finding, finding, not_checked
from mmlab.core.flags import long_flag
from mmlab.core.gpus import GIB
from mmlab.core.messages import Text, fixed, join, say
from mmlab.models.family import Item
from mmlab.models.shape import shape_of
from mmlab.models.weights import DTYPE_BYTES
from mmlab.read.log_facts import memory_figures
from mmlab.simulate.limits import UNKNOWN_LENGTH, dummy_image, max_num_seqs
from mmlab.simulate.memory.account import (
    Account,
    Fault,
    Measurement,
    account_of,
    cards_for,
    measurement_in,
)
from mmlab.simulate.memory.setting import Setting, Span, UncountableFlag, read_flags
from mmlab.simulate.server import Server

MEMORY_CODES = ("out-of-memory", "kv-cache-too-small")
_V0_REQUESTS = 256
_AMPLE_CARD = 2**50
_CHANGES_THE_COUNT = ("hf_overrides", "hf_config_path", "config", "num_gpu_blocks_override")


@dataclass(frozen=True)
class RealCache:
    """What a real release's own arithmetic says of a server's KV cache."""

    utilization: float  # --gpu-memory-utilization, or the release's default
    needed: int  # the fewest bytes on each GPU with which it starts


@dataclass(frozen=True)
class MemoryCheck:
    account: Account | None = None  # on the smallest card of that name that holds the server
    log: Measurement | None = None
    finding: Finding | None = None
    notes: tuple[str, ...] = ()
    unchecked: str = ""  # why there is no account
    is_wanted: bool = True
    unchecked_findings: tuple[Finding, ...] = ()  # for what was given and could not be counted


def gib(size: int) -> Text:
    """Return a number of bytes in GiB, with two decimals below 1 GiB."""
    return Text("{size:,.1f} GiB" if abs(size) >= GIB else "{size:.2f} GiB", size=size / GIB)


def _gib_range(span: Span) -> Text:
    low, high = max(0, span.low), max(0, span.high)
    if round(low / GIB, 1) == round(high / GIB, 1):
        return gib(high)
    return say("memory.range", low=low / GIB, high=gib(high))


def _shortage(account: Account, fault: Fault) -> Text:
    setting, card = account.setting, gib(account.card)
    if fault == "kv-cache-too-small":
        needed, left = gib(account.needed), _gib_range(account.available)
        return say("memory.cache-too-small", context=account.context, needed=needed, left=left)
    if (loading := setting.loading_bytes(account.kv_cache.stage)) > account.card:
        return say("memory.loads-unquantized", weights=gib(loading), card=card)
    weights = _gib_range(account.weights)
    if not setting.bits:
        weights = say("memory.in-dtype", size=weights, dtype=setting.dtype)
    if account.weights.low > account.card:
        return say("memory.weights-too-large", weights=weights, card=card)
    sizes = {"overhead": _gib_range(account.overhead), "granted": gib(account.granted)}
    if cache_bytes := setting.flags.cache_bytes:
        return say("memory.no-room-for-cache", weights=weights, cache=gib(cache_bytes), **sizes)
    return say("memory.no-room", weights=weights, **sizes)


def _doubt(case: Case, server: Server, account: Account, fault: Fault) -> str | None:
    """Return an assumption without which the server might start after all."""
    deployment = server.deployment
    if "KV cache" in account.logged:
        return None
    if account.setting.shape.doubt and "weights" not in account.logged:
        return account.setting.shape.doubt
    if not case.knows_flags:
        return say("memory.no-command")
    if "" in deployment.typed_flags:  # a variable that holds more flags
        return say("memory.more-flags")
    for name in _CHANGES_THE_COUNT:
        if name in deployment.other_flags:
            return say("memory.flag-not-followed", flag=long_flag(name))
    # A shorter context also makes the profiler's batch smaller.
    depends_on_context = fault == "kv-cache-too-small" or account.weights.low < account.granted
    if depends_on_context and not deployment.max_model_len and server.model.folder is None:
        return say("memory.context-assumed", context=account.context)
    return None


def _finding(case: Case, server: Server, accounts: dict[int, Account], size: int) -> Finding | None:
    smallest, largest, chosen = accounts[min(accounts)], accounts[max(accounts)], accounts[size]
    if fault := largest.fault("high"):
        shortage = _shortage(largest, fault)
        if doubt := _doubt(case, server, largest, fault):
            return finding(fault, say("memory.in-doubt", shortage=shortage, doubt=doubt), "warning")
        return finding(fault, say("memory.does-not-start", shortage=shortage), outcome="error")
    if chosen is not smallest and (fault := smallest.fault()):
        sizes = {"needed": size, "smallest": min(accounts), "shortage": _shortage(smallest, fault)}
        return finding(fault, say("memory.larger-card", gpu=server.gpu.name, **sizes), "warning")
    if fault := chosen.fault():
        return finding(fault, say("memory.probably", shortage=_shortage(chosen, fault)), "warning")
    if fault := chosen.fault("low"):
        return finding(fault, say("memory.possibly", shortage=_shortage(chosen, fault)), "warning")
    return None


def _notes(server: Server, accounts: dict[int, Account], size: int) -> tuple[Text, ...]:
    notes = []
    if server.deployment.other_flags.get("speculative_config"):
        notes.append(say("memory.draft-not-counted"))
    if len(accounts) > 1:
        notes.append(say("memory.size-assumed", gpu=server.gpu.name, size=size))
    if logged := accounts[size].logged:
        notes.append(say("memory.from-log", figures=join(map(fixed, logged), ", ")))
    return tuple(notes)


def _setting(server: Server, limits: Limits, items: tuple[Item, ...], dtype: str | None) -> Setting:
    if not server.deployment.model:
        raise NotCovered(say("memory.no-model"))
    flags, shape = read_flags(server.deployment), shape_of(server.model)
    if limits.max_model_len == UNKNOWN_LENGTH:
        raise NotCovered(say("memory.no-context"))
    requests = max_num_seqs(server)
    if limits.runs_v0 and not server.deployment.max_num_seqs:
        requests = _V0_REQUESTS
    dtype = dtype if dtype and dtype in DTYPE_BYTES else "bfloat16"
    dummy = dummy_image(server, items)
    return Setting(shape, server.release.memory, flags, limits, items, dtype, requests, dummy)


def _unchecked(case: Case, server: Server, reason: MmlabError) -> MemoryCheck:
    """Return a check without an account. Given a GPU, that withholds the tick."""
    why = reason.args[0]
    # The command's checks name a bad flag and an unknown GPU, and the calculation an unknown model.
    is_named = isinstance(reason, UncountableFlag) or server.model.uncounted or not server.known_gpu
    if is_named or case.log.has_started:
        return MemoryCheck(unchecked=why)
    what, fix = say("memory.not-checked", reason=why), say("memory.give-log")
    return MemoryCheck(unchecked=why, unchecked_findings=(not_checked(what, fix=fix),))


def check_memory(
    case: Case,
    server: Server,
    limits: Limits,
    items: tuple[Item, ...],
    dtype: str | None,
    log: Measurement | None = None,
    real: RealCache | None = None,
) -> MemoryCheck:
    """Return the account of the server's GPU memory, and the shortage if there is one.

    `log` comes from an earlier check, when the flags have been changed since the log was written.
    `real` replaces mmlab's own count of the KV cache.
    """
    gpu, figures = server.deployment.gpu, memory_figures(case.log.lines)
    is_any_gpu = not gpu and not figures
    try:
        # A KV cache of a given size can be too small on any GPU. Else no file need be read.
        if is_any_gpu and "kv_cache_memory_bytes" not in server.deployment.other_flags:
            raise NotCovered(say("memory.no-gpu"))
        for name, value in case.reading.unknown_flags.items():
            if name in (*MEMORY_FLAGS, "max_model_len", "dtype"):
                flag = long_flag(name)
                raise UncountableFlag(say("memory.value-unknown", flag=flag, value=clip(value)))
        setting = _setting(server, limits, items, dtype)
        if not setting.flags.utilization and 0 < figures.get("utilization", 0) <= 1:
            flags = replace(setting.flags, utilization=figures["utilization"])
            setting = replace(setting, flags=flags)
        if real and real.utilization != (setting.flags.utilization or setting.default_utilization):
            setting = replace(setting, flags=replace(setting.flags, utilization=real.utilization))
        log = log or measurement_in(figures, setting)
        cards = {0: _AMPLE_CARD} if is_any_gpu else cards_for(gpu, log)
        accounts = {size: account_of(setting, card, log) for size, card in sorted(cards.items())}
    except MmlabError as reason:
        return _unchecked(case, server, reason)
    if real and not setting.flags.fits_context:
        accounts = {size: replace(one, real_need=real.needed) for size, one in accounts.items()}
    size = next((size for size, account in accounts.items() if not account.fault()), max(accounts))
    has_started = log.has_started and setting == log.setting
    shortage = None if has_started else _finding(case, server, accounts, size)
    if is_any_gpu:
        return MemoryCheck(finding=shortage, unchecked=say("memory.no-gpu"))
    return MemoryCheck(accounts[size], log, shortage, _notes(server, accounts, size))
