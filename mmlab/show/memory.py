"""A GPU's memory, as blocks and as a table."""

from typing import TYPE_CHECKING

from mmlab.analysis.memory import Load, Memory
from mmlab.core.messages import counted
from mmlab.show import blocks as b
from mmlab.simulate.memory.verdict import gib

if TYPE_CHECKING:
    import pandas as pd


def _banner(memory: Memory) -> b.Banner:
    if found := memory.finding:
        label = f"{found.code} ({found.severity})"
        return b.Banner(b.SEVERITIES[found.severity], label, memory.summary)
    return b.Banner("warn" if memory.other_fault else "good", "Enough memory", memory.summary)


def _parts(memory: Memory) -> b.Table:
    low, high = memory.kv_cache_range
    remarks = {
        "weights": f"computing in {memory.dtype}",
        "encoder peak": "on the profiler's largest items",
        "other activations": "the language model or the sampler, beyond that peak",
        "KV cache": "what is left" + (f": {gib(low)} to {gib(high)}" if low != high else ""),
    }
    rows = [[name, gib(size), remarks.get(name, "")] for name, size in memory.parts.items() if size]
    rows.append(["vLLM may use", gib(memory.usable_bytes), f"of {gib(memory.gpu_bytes)}"])
    return b.Table(("on one GPU", "memory", ""), rows)


def _load(load: Load, memory: Memory) -> b.Line:
    text = f"{load.tokens:,} tokens with the answer, in {gib(load.kv_bytes)} of KV cache."
    if load.media_tokens:
        text += f" Images and other media are {load.media_share:.0%} of the tokens."
    if memory.fits:
        text += f" {load.at_once:,} run at once"
        if load.at_once == memory.max_num_seqs:
            text += ", which is --max-num-seqs"
        elif load.media_tokens:
            text += f"; the text alone would allow {load.at_once_without_media:,}"
        text += "."
    label = f"Your {counted(load.requests, 'request')}, on average"
    return b.Line(label if load.requests > 1 else "Your request", text)


def memory_blocks(memory: Memory) -> list[b.Block]:
    longest = (
        f"{memory.max_model_len:,} tokens take {gib(memory.kv_bytes_per_request)} of KV cache, "
        f'so vLLM\'s "Maximum concurrency" is {memory.concurrency:.2f}x.'
    )
    blocks: list[b.Block] = [_banner(memory), _parts(memory), b.Line("A full request", longest)]
    if memory.longest_context:
        blocks.append(b.Line("Longest context", f"about {memory.longest_context:,} tokens."))
    if memory.load:
        blocks.append(_load(memory.load, memory))
    if memory.cures:
        rows = [[cure.cost, cure.fix] for cure in memory.cures]
        blocks.append(b.Table(("cure, cheapest first", "checked by calculation, not run"), rows))
    return blocks + b.footer(memory.basis)


def memory_table(memory: Memory) -> "pd.DataFrame":
    import pandas as pd

    table = pd.DataFrame(memory.parts.items(), columns=["part", "bytes"])
    return table.assign(share=table["bytes"] / memory.gpu_bytes)
