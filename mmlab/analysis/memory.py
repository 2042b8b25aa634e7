"""One GPU's memory laid out, with how many requests it holds at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mmlab.core.deployment import Deployment
from mmlab.core.errors import NotCovered
from mmlab.core.finding import Finding
from mmlab.core.messages import counted
from mmlab.core.result import Result
from mmlab.diagnosis.memory_cures import MemoryCure, memory_cures
from mmlab.simulate.memory.account import Account
from mmlab.simulate.memory.verdict import gib
from mmlab.simulate.simulation import Simulation

ANSWER_TOKENS = 256  # for a request that sets no max_tokens
_SHAPES = ((1, 1), (16, 9), (4, 1))


@dataclass(frozen=True)
class Load:
    """The user's requests, on average, with their answers written to the end."""

    requests: int
    tokens: int
    media_tokens: int
    kv_bytes: int
    at_once: int
    at_once_without_media: int

    @property
    def media_share(self) -> float:
        return self.media_tokens / self.tokens


@dataclass(frozen=True)
class Curve:
    """How many requests run at once, against a long side in pixels or a number of tiles."""

    name: str
    x: tuple[int, ...]
    at_once: tuple[int, ...]


@dataclass(frozen=True)
class Memory(Result):
    """Bytes are for one GPU. Weights and KV bytes are counted, and the rest is estimated."""

    deployment: Deployment
    fits: bool  # by the estimate; `finding` says where its range leaves a doubt
    dtype: str
    gpu_bytes: int
    usable_bytes: int  # under --gpu-memory-utilization
    weights_bytes: int
    encoder_peak_bytes: int
    encoder_cache_bytes: int
    activation_bytes: int  # of the language model and the sampler, beyond the encoder's peak
    runtime_bytes: int
    kv_cache_bytes: int  # what is left
    kv_cache_range: tuple[int, int]
    max_model_len: int
    max_num_seqs: int
    kv_bytes_per_request: int  # at max_model_len
    concurrency: float  # as vLLM logs it, for requests of max_model_len
    longest_context: int
    finding: Finding | None
    other_fault: Finding | None  # what stops the server or the request, whatever its memory
    cures: tuple[MemoryCure, ...]  # the cheapest first
    load: Load | None
    by_size: tuple[Curve, ...] = field(default=(), repr=False)  # one for each shape of image
    by_tiles: Curve | None = field(default=None, repr=False)

    @property
    def parts(self) -> dict[str, int]:
        return {
            "weights": self.weights_bytes,
            "encoder peak": self.encoder_peak_bytes,
            "encoder cache": self.encoder_cache_bytes,
            "other activations": self.activation_bytes,
            "graphs and buffers": self.runtime_bytes,
            "KV cache": self.kv_cache_bytes,
        }

    @property
    def summary(self) -> str:
        if self.finding and not self.fits:
            return self.finding.message
        holds = f"{self.concurrency:.1f} requests of {self.max_model_len:,} tokens"
        if self.load:
            holds = f"{counted(self.load.at_once, 'request')} like yours at once"
        sentences = [f"It fits: about {gib(self.kv_cache_bytes)} of KV cache hold {holds}."]
        if self.finding:
            sentences.append(self.finding.message)
        if self.other_fault:
            sentences.append(f"But there is another fault. {self.other_fault.message}")
        return " ".join(sentences)


def _at_once(account: Account, lengths: Sequence[int]) -> int:
    """None at all where the server does not start, or no such request is admitted."""
    if account.fault() or min(lengths) > account.context:
        return 0
    held = [account.kv_cache.decoding_bytes(each) for each in lengths if each <= account.context]
    return min(account.setting.max_num_seqs, account.available.estimate * len(held) // sum(held))


def _answer(seen: Simulation) -> int:
    return seen.request.max_tokens or ANSWER_TOKENS


def _length(account: Account, prompt: int, answer: int) -> int:
    """An answer ends where the context does."""
    return max(prompt + 1, min(prompt + answer, account.context))


def _load(account: Account, requests: Sequence[Simulation]) -> Load:
    lengths = [_length(account, each.total, _answer(each)) for each in requests]
    texts = [_length(account, sum(each.gaps), _answer(each)) for each in requests]
    count = len(requests)
    return Load(
        requests=count,
        tokens=sum(lengths) // count,
        media_tokens=sum(cost.length for each in requests for cost in each.costs) // count,
        kv_bytes=sum(map(account.kv_cache.decoding_bytes, lengths)) // count,
        at_once=_at_once(account, lengths),
        at_once_without_media=_at_once(account, texts),
    )


def _curves(account: Account, seen: Simulation) -> tuple[tuple[Curve, ...], Curve | None]:
    """For the first request, with all its images at one size."""
    family = seen.server.family_for(seen.request)
    if not family.has_formula or not seen.limits.max_images:
        return (), None
    images = max(1, len(seen.request.images))

    def curve(name: str, x: Sequence[int], tokens: Sequence[int]) -> Curve:
        points = [(at, each) for at, each in zip(x, tokens, strict=True) if each]
        at_once = {
            each: _at_once(
                account, [_length(account, sum(seen.gaps) + images * each, _answer(seen))]
            )
            for each in set(tokens)
        }
        return Curve(
            name, tuple(at for at, _ in points), tuple(at_once[each] for _, each in points)
        )

    units = np.unique(np.geomspace(8, 512, 60).astype(np.int64)) * 16
    by_size = tuple(
        curve(
            f"{across}:{down}",
            units.tolist(),
            family.costs(units, units * down // across).length.tolist(),
        )
        for across, down in _SHAPES
    )
    grid = family.costs(units[None, :], units[:, None])
    tiles = (grid.rows * grid.columns).ravel()
    counts = np.unique(tiles)
    counts = counts[np.unique(np.linspace(0, len(counts) - 1, 40).astype(int))].tolist()
    longest = [int(grid.length.ravel()[tiles == count].max()) for count in counts]
    return by_size, curve(family.unit, counts, longest)


def _notes(seen: Simulation, account: Account, has_requests: bool) -> list[str]:
    setting, notes = account.setting, []
    if "weights" not in account.logged:
        how = "estimated for their quantisation" if setting.bits else "counted"
        notes.append(f"The weights are {how}, from {setting.shape.source}.")
        if setting.shape.doubt:
            notes.append(f"It may be wrong that {setting.shape.doubt}.")
    if "KV cache" not in account.logged:
        notes.append("The activations are an estimate, which a start-up log would replace.")
    if not seen.server.deployment.max_model_len:
        notes.append(f"Without --max-model-len the context is {account.context:,} tokens.")
    if has_requests and not seen.request.max_tokens:
        notes.append(f"An answer is taken to be {ANSWER_TOKENS} tokens long.")
    return notes


def memory_of(seen: Simulation, requests: Sequence[Simulation]) -> Memory:
    """`requests` are the user's own, on the same server. The first of them is `seen`."""
    check = seen.startup.memory
    if not (account := check.account):
        raise NotCovered(f"Cannot count GPU memory, since {check.unchecked}")
    available, cache, context = account.available, account.kv_cache, account.context
    fits = not check.finding or not account.fault()
    stop = seen.without_memory.stop
    by_size, by_tiles = _curves(account, seen)
    notes = (*seen.startup.notes, *check.notes, *_notes(seen, account, bool(requests)))
    own_context = max(context, seen.server.model.context_length or 0)
    return Memory(
        basis=seen.server.basis(*seen.server.image_notes(seen.request.images), *notes),
        deployment=seen.server.deployment,
        fits=fits,
        dtype=account.setting.dtype,
        gpu_bytes=account.card,
        usable_bytes=account.granted,
        weights_bytes=account.weights.estimate,
        encoder_peak_bytes=account.parts.encoder_peak,
        encoder_cache_bytes=account.parts.encoder_cache,
        activation_bytes=account.parts.activations,
        runtime_bytes=account.parts.runtime,
        kv_cache_bytes=max(0, available.estimate),
        kv_cache_range=(max(0, available.low), max(0, available.high)),
        max_model_len=context,
        max_num_seqs=account.setting.max_num_seqs,
        kv_bytes_per_request=cache.request_bytes(context),
        concurrency=round(cache.concurrency(available.estimate, context), 2),
        longest_context=cache.longest(available.estimate, own_context),
        finding=check.finding,
        other_fault=stop if stop and stop.outcome != "not checked" else None,
        cures=tuple(memory_cures(seen)),
        load=_load(account, requests) if requests else None,
        by_size=by_size,
        by_tiles=by_tiles,
    )
