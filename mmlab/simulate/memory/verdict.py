"""Whether a server's GPU has the memory to start it, and how sure that is."""

from dataclasses import dataclass, replace

from mmlab.core.behaviour import Limits
from mmlab.core.case import Case
from mmlab.core.deployment import MEMORY_FLAGS
from mmlab.core.errors import MmlabError, NotCovered, clip
from mmlab.core.finding import Finding, finding
from mmlab.models.family import Item
from mmlab.models.shape import shape_of
from mmlab.models.weights import DTYPE_BYTES
from mmlab.read.log_memory import memory_figures
from mmlab.simulate.limits import UNKNOWN_LENGTH, max_num_seqs
from mmlab.simulate.memory.account import (
    Account,
    Fault,
    Measurement,
    account_of,
    cards_for,
    measurement_in,
)
from mmlab.simulate.memory.flags import GIB, read_flags
from mmlab.simulate.memory.setting import Setting, Span
from mmlab.simulate.server import Server

MEMORY_CODES = ("out-of-memory", "kv-cache-too-small")
_V0_REQUESTS = 256
_CHANGES_THE_COUNT = ("hf_overrides", "hf_config_path", "config", "num_gpu_blocks_override")
_ALSO_TAKES_MEMORY = {"speculative_config": "A draft model", "enable_lora": "LoRA adapters"}


@dataclass(frozen=True)
class MemoryCheck:
    account: Account | None = None  # on the smallest card of that name that holds the server
    log: Measurement | None = None
    finding: Finding | None = None
    notes: tuple[str, ...] = ()
    unchecked: str = ""  # why there is no account
    is_wanted: bool = True
    unchecked_findings: tuple[Finding, ...] = ()  # for what was given and could not be counted


def gib(size: int) -> str:
    return f"{size / GIB:,.1f} GiB" if abs(size) >= GIB else f"{size / GIB:.2f} GiB"


def gib_range(span: Span) -> str:
    low, high = gib(max(0, span.low)), gib(max(0, span.high))
    return high if low == high else f"{low.removesuffix(' GiB')} to {high}"


def _shortage(account: Account, fault: Fault) -> str:
    if fault == "kv-cache-too-small":
        return (
            f"one request of {account.context:,} tokens needs {gib(account.needed)} of KV cache, "
            f"and {gib_range(account.available)} are left."
        )
    if (loading := account.setting.loading_bytes(account.kv_cache.stage)) > account.card:
        return (
            f"this release loads all {gib(loading)} of the weights before it quantises them, and "
            f"the GPU has {gib(account.card)}."
        )
    taken = f"the weights take {gib_range(account.weights)}"
    if not account.setting.bits:
        taken += f" in {account.setting.dtype}"
    if account.weights.low > account.card:
        return f"{taken}, and the GPU has {gib(account.card)}."
    if asked := account.setting.flags.cache_bytes:
        taken += f", the KV cache {gib(asked)}"
    return (
        f"{taken} and the activations {gib_range(account.overhead)}, of the "
        f"{gib(account.granted)} that vLLM may use."
    )


def _doubts(case: Case, server: Server, account: Account, fault: Fault) -> list[str]:
    """The assumptions without which the server might start after all."""
    deployment, doubts = server.deployment, []
    if "KV cache" in account.logged:
        return []
    if account.setting.shape.doubt and "weights" not in account.logged:
        doubts.append(account.setting.shape.doubt)
    if not case.knows_flags:
        doubts.append("one GPU and no quantisation are assumed, for lack of the serve command")
    if any("command" in each for each in case.reading.unread):
        doubts.append("a part of the command could not be read")
    for name in _CHANGES_THE_COUNT:
        if name in deployment.other_flags:
            doubts.append(f"--{name.replace('_', '-')} is not followed")
    is_own = server.model.folder is not None
    # A shorter context also makes the profiler's batch smaller.
    turns_on_context = fault == "kv-cache-too-small" or account.weights.low < account.granted
    if turns_on_context and not deployment.max_model_len and not is_own:
        doubts.append(f"the context length is assumed to be {account.context:,}")
    return doubts


def _finding(case: Case, server: Server, accounts: dict[int, Account], size: int) -> Finding | None:
    smallest, largest, chosen = accounts[min(accounts)], accounts[max(accounts)], accounts[size]
    if fault := largest.fault("high"):
        shortage = _shortage(largest, fault)
        if doubts := _doubts(case, server, largest, fault):
            message = f"vLLM may not start: {shortage} That is not sure, since {doubts[0]}."
            return finding(fault, message, "warning")
        return finding(fault, f"vLLM does not start: {shortage}", outcome="error")
    if chosen is not smallest and (fault := smallest.fault()):
        message = (
            f"The {server.gpu.name} comes in several sizes. vLLM needs the one with {size} GB: "
            f"with {min(accounts)} GB, {_shortage(smallest, fault)}"
        )
        return finding(fault, message, "warning")
    if fault := chosen.fault() or chosen.fault("low"):
        how_likely = "probably does not start" if chosen.fault() else "may not start"
        return finding(fault, f"vLLM {how_likely}: {_shortage(chosen, fault)}", "warning")
    return None


def _notes(server: Server, account: Account, sizes: int, size: int) -> tuple[str, ...]:
    notes = [
        f"{what} would take GPU memory too, which is not counted."
        for name, what in _ALSO_TAKES_MEMORY.items()
        if server.deployment.other_flags.get(name)
    ]
    if sizes > 1:
        notes.append(f"For its memory, the {server.gpu.name} is taken to have {size} GB.")
    if account.logged:
        notes.append(f"GPU memory follows the log's figures for: {', '.join(account.logged)}.")
    return tuple(notes)


def _setting(server: Server, limits: Limits, items: tuple[Item, ...], dtype: str | None) -> Setting:
    if not server.deployment.model:
        raise NotCovered("no model is named.")
    flags, shape = read_flags(server.deployment), shape_of(server.model)
    if limits.max_model_len == UNKNOWN_LENGTH:
        raise NotCovered("the context length is not known. Give --max-model-len.")
    requests = max_num_seqs(server)
    if limits.runs_v0 and not server.deployment.max_num_seqs:
        requests = _V0_REQUESTS
    dtype = dtype if dtype and dtype in DTYPE_BYTES else "bfloat16"
    return Setting(shape, server.release.memory, flags, limits, items, dtype, requests)


def check_memory(
    case: Case,
    server: Server,
    limits: Limits,
    items: tuple[Item, ...],
    dtype: str | None,
    log: Measurement | None = None,
) -> MemoryCheck:
    """`log` is an earlier check's, where the flags are no longer those that the log was for."""
    gpu, figures = server.deployment.gpu, memory_figures(case.log.lines)
    try:
        if not gpu and not figures:  # before any file is read
            raise NotCovered("no GPU is named.")
        for name, value in case.reading.unknown_flags.items():
            if name in (*MEMORY_FLAGS, "max_model_len", "dtype"):
                raise NotCovered(f"--{name.replace('_', '-')} is {clip(value)}, of unknown value.")
        setting = _setting(server, limits, items, dtype)
        if not setting.flags.utilization and 0 < figures.get("utilization", 0) <= 1:
            flags = replace(setting.flags, utilization=figures["utilization"])
            setting = replace(setting, flags=flags)
        log = log or measurement_in(figures, setting)
        cards = cards_for(gpu, log)
        accounts = {size: account_of(setting, card, log) for size, card in sorted(cards.items())}
    except MmlabError as reason:
        return MemoryCheck(unchecked=str(reason))
    size = next((size for size, each in accounts.items() if not each.fault()), max(accounts))
    found = (
        None
        if log.has_started and setting == log.setting
        else _finding(case, server, accounts, size)
    )
    return MemoryCheck(accounts[size], log, found, _notes(server, accounts[size], len(cards), size))
