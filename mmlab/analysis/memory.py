"""Will it start on my GPU? One GPU's memory laid out, with how many requests it holds at once."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from mmlab.analysis.cost import Series, cost_by_tiles, cost_by_width
from mmlab.core.deployment import Deployment
from mmlab.core.errors import NotCovered
from mmlab.core.finding import Finding
from mmlab.core.media import Audio, Image, Video
from mmlab.core.messages import Text, counted, say
from mmlab.core.result import CaseResult
from mmlab.diagnosis.memory_fixes import memory_fixes
from mmlab.simulate.memory.account import Account
from mmlab.simulate.memory.verdict import gib
from mmlab.simulate.simulation import ANSWER_TOKENS, Simulation

_SHAPES = ((1, 1), (16, 9), (4, 1))
_LONGEST_SIDE = 8192


@dataclass(frozen=True)
class Load:
    """The user's requests, on average, with their answers generated to the end."""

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
class MemoryCure:
    cost: str  # what the user gives up, such as "a shorter context"
    flags: dict[str, Any]  # all that changes; "gpu" is another card
    fix: str
    deployment: Deployment


@dataclass(frozen=True)
class Memory(CaseResult):
    """Bytes are for one GPU. Weights and KV bytes are counted, and the rest is estimated."""

    deployment: Deployment
    fits: bool  # by the estimate; `finding` says if its range leaves a doubt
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
    finding: Finding | None  # the shortage of memory, if any
    cures: tuple[MemoryCure, ...]  # the cheapest first
    load: Load | None
    by_size: tuple[Curve, ...] = field(default=(), repr=False)  # one for each shape of image
    by_tiles: Curve | None = field(default=None, repr=False)
    # The user's request, if it is a single one: its media, and its tokens of text.
    images: tuple[Image, ...] = field(default=(), repr=False, compare=False)
    clips: tuple[Video | Audio, ...] = field(default=(), repr=False, compare=False)
    text_tokens: int = field(default=100, repr=False, compare=False)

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
    def answer(self) -> str:
        if self.finding and not self.fits:
            return self.finding.message
        if self.load:
            requests = say("analysis.like-yours", requests=counted(self.load.at_once, "request"))
        else:
            requests = say("analysis.of-length", count=self.concurrency, tokens=self.max_model_len)
        figures = {"cache": gib(self.kv_cache_bytes), "requests": requests}
        if self.errors or self.finding:
            return say("analysis.would-hold", **figures)
        return say("analysis.holds", **figures)


def _length(account: Account, prompt: int, answer: int) -> int:
    """Return a request's tokens with its answer, which ends where the context does."""
    return max(prompt + 1, min(prompt + answer, account.context))


def _kv_bytes(account: Account, lengths: Counter[int]) -> int:
    return sum(account.kv_cache.decoding_bytes(length) * count for length, count in lengths.items())


def _at_once(account: Account, lengths: Counter[int]) -> int:
    """Return how many such requests run at once: none if the server does not start."""
    admitted = Counter({length: n for length, n in lengths.items() if length <= account.context})
    if account.fault() or not admitted:
        return 0
    fitting = account.available.estimate * admitted.total() // _kv_bytes(account, admitted)
    return min(account.setting.max_num_seqs, fitting)


def _load(account: Account, requests: Iterable[Simulation]) -> Load | None:
    lengths: Counter[int] = Counter()
    text_lengths: Counter[int] = Counter()
    media_tokens = 0
    for request in requests:
        lengths[_length(account, request.total, request.answer_tokens)] += 1
        text_lengths[_length(account, sum(request.gaps), request.answer_tokens)] += 1
        media_tokens += request.total - sum(request.gaps)
    count = lengths.total()
    if not count:
        return None
    return Load(
        requests=count,
        tokens=sum(length * times for length, times in lengths.items()) // count,
        media_tokens=media_tokens // count,
        kv_bytes=_kv_bytes(account, lengths) // count,
        at_once=_at_once(account, lengths),
        at_once_without_media=_at_once(account, text_lengths),
    )


def _curve(account: Account, simulation: Simulation, name: str, series: Series) -> Curve:
    """Return the requests at once, if all of this request's images cost as the series says."""
    images, text = max(1, len(simulation.request.images)), sum(simulation.gaps)
    points = dict(zip(series.x.tolist(), series.lengths.tolist(), strict=True))
    accepted = {x: tokens for x, tokens in points.items() if tokens}
    at_once = {}
    for tokens in set(accepted.values()):
        length = _length(account, text + images * tokens, simulation.answer_tokens)
        at_once[tokens] = _at_once(account, Counter([length]))
    return Curve(name, tuple(accepted), tuple(at_once[tokens] for tokens in accepted.values()))


def _curves(account: Account, simulation: Simulation) -> tuple[tuple[Curve, ...], Curve | None]:
    family = simulation.server.family_for(simulation.request)
    if not family.has_formula or not simulation.limits.max_images:
        return (), None
    by_width = (cost_by_width(family, shape, _LONGEST_SIDE) for shape in _SHAPES)
    by_size = tuple(_curve(account, simulation, series.name, series) for series in by_width)
    return by_size, _curve(account, simulation, family.unit, cost_by_tiles(family))


def _notes(simulation: Simulation, account: Account, has_requests: bool) -> Iterator[Text]:
    shape = account.setting.shape
    if "weights" not in account.logged:
        if account.setting.bits:
            yield say("analysis.weights-estimated", source=shape.source)
        else:
            yield say("analysis.weights-counted", source=shape.source)
        if shape.doubt:
            yield say("analysis.weights-in-doubt", doubt=shape.doubt)
    if "KV cache" not in account.logged:
        yield say("analysis.activations-estimated")
    if not simulation.server.deployment.max_model_len:
        yield say("analysis.default-context", tokens=account.context)
    if has_requests and not simulation.request.max_tokens:
        yield say("analysis.default-answer", tokens=ANSWER_TOKENS)


def _account_of(simulation: Simulation) -> Account:
    """Return the account of the GPU's memory, or raise with the reason why there is none."""
    check = simulation.startup.memory
    if check.account:
        return check.account
    if errors := simulation.errors:
        raise NotCovered(f"Cannot count GPU memory. {errors[0].message} {errors[0].fix}")
    raise NotCovered(f"Cannot count GPU memory, since {check.unchecked}")


def memory_of(simulation: Simulation, requests: Iterable[Simulation]) -> Memory:
    """Lay out the memory, still without findings. `requests` are the user's, on the same server."""
    server, check, account = simulation.server, simulation.startup.memory, _account_of(simulation)
    available, cache, context = account.available, account.kv_cache, account.context
    load = _load(account, requests)
    by_size, by_tiles = _curves(account, simulation)
    notes = (*simulation.startup.notes, *check.notes, *_notes(simulation, account, bool(load)))
    cures = tuple(
        MemoryCure(
            cost,
            change.flags,
            say("fix.first", step=change.text),
            server.deployment.changed(**change.flags),
        )
        for cost, change in memory_fixes(simulation)
    )
    longest_allowed = max(context, server.model.context_length or 0)
    return Memory(
        basis=server.basis(*server.image_notes(simulation.request.images), *notes),
        deployment=server.deployment,
        images=simulation.request.images,
        clips=simulation.request.clips,
        text_tokens=sum(simulation.gaps),
        fits=not check.finding or not account.fault(),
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
        longest_context=cache.longest(available.estimate, longest_allowed),
        finding=check.finding,
        cures=cures,
        load=load,
        by_size=by_size,
        by_tiles=by_tiles,
    )
