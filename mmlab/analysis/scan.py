"""A dataset against a deployment, in one pass and in memory that does not grow with it."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from mmlab.core.behaviour import Limits
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError, NotCovered
from mmlab.core.media import Image, ImageCost, Medium
from mmlab.core.messages import counted
from mmlab.core.request import Request
from mmlab.core.result import Result
from mmlab.diagnosis.cures import smallest_flags
from mmlab.read.dataset import Entry
from mmlab.read.images import why_undecodable
from mmlab.simulate.simulate import vary, with_counted_text, with_lone_medium
from mmlab.simulate.simulation import Simulation
from mmlab.simulate.tool_calls import follows_tools

MOST_LISTED = 1000  # of each kind of problem; the CSV has every row
MOST_KEPT = 10_000  # rows for the table
PERCENTILES = (50, 90, 95, 99, 100)


@dataclass(frozen=True)
class Scanned:
    """`outcome` is ok, hang, rejected, error, unreadable, or not checked."""

    name: str
    outcome: str
    code: str = ""
    sizes: str = ""
    image_tokens: int = 0
    total_tokens: int = 0
    detail: str = ""
    tiles: int = 0  # of all its images; 0 for a model whose grid is not known


class _Judged(NamedTuple):
    row: Scanned
    is_beyond_flags: bool
    tiles: tuple[int, ...]  # of each image


@dataclass(frozen=True)
class Scan(Result):
    deployment: Deployment
    limits: Limits
    counts: dict[str, int]  # by finding code, beside "ok" and "unreadable"
    histogram: dict[int, int] = field(repr=False)  # items by the tokens of their images
    failing: dict[int, int] = field(repr=False)  # the same, of those that fail
    problems: tuple[Scanned, ...] = field(repr=False)
    flags: dict[str, Any]  # they admit every item that a flag can admit
    beyond_flags: int
    unit: str = "tile"  # what the model's grid counts
    tiles: dict[int, int] = field(default_factory=dict, repr=False)  # images by their tiles
    items: tuple[Scanned, ...] = field(default=(), repr=False)  # the first MOST_KEPT

    @property
    def percentiles(self) -> dict[int, int]:
        """The image tokens that so many percent of the items that were counted stay within."""
        tokens = sorted(self.histogram)
        if not tokens:
            return {}
        so_far = list(accumulate(self.histogram[each] for each in tokens))
        return {p: tokens[bisect_left(so_far, p * so_far[-1] / 100)] for p in PERCENTILES}

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    @property
    def summary(self) -> str:
        faults = ", ".join(
            f"{count:,} {code}" for code, count in self.counts.items() if code != "ok"
        )
        passing = f"{self.counts.get('ok', 0):,} of {counted(self.total, 'item')} would go through"
        return f"{passing}; {faults}." if faults else f"{passing}."


class _Judge:
    """Observes items, and raises the flags as far as each failing one needs."""

    def __init__(self, seen: Simulation, text_tokens: int) -> None:
        self._seen, self._text_tokens = seen, text_tokens
        self.flags: dict[str, Any] = {}
        self.notes = dict.fromkeys(seen.startup.notes)
        self.alone = lru_cache(maxsize=4096)(self._alone)

    def _flags_help(self, seen: Simulation) -> bool:
        if seen.trace and seen.trace.verdict == "error":
            return False
        more = smallest_flags(vary(with_counted_text(seen), **self.flags))
        self.flags |= more or {}
        return more is not None

    def _row(self, seen: Simulation) -> _Judged:
        spelled = (cost.size_text.replace("×", "x").replace(" ", "") for cost in seen.costs[:8])
        sizes = " ".join(spelled)
        grids = [c.grid for c in seen.costs if isinstance(c, ImageCost) and not c.error]
        tiles = tuple(map(math.prod, grids)) if seen.server.family.has_formula else ()
        image_tokens = seen.total - sum(seen.gaps)
        row = Scanned("", seen.outcome, "", sizes, image_tokens, seen.total, tiles=sum(tiles))
        if seen.stop is None:
            return _Judged(row, False, tiles)
        is_beyond = seen.outcome != "not checked" and not self._flags_help(seen)
        return _Judged(
            replace(row, code=seen.stop.code, detail=seen.stop.message), is_beyond, tiles
        )

    def _alone(self, medium: Medium) -> _Judged:
        seen, kind = with_lone_medium(self._seen, medium, self._text_tokens), medium.modality
        self.notes[f"Each {kind} goes alone, with {self._text_tokens} tokens of text."] = None
        self.notes[f"Only the header of each {kind} was read."] = None
        self.notes |= dict.fromkeys(seen.media_notes)
        return self._row(seen)

    def by_request(self, request: Request) -> _Judged:
        if request.unjudged:
            raise NotCovered(f"mmlab does not judge {', '.join(request.unjudged)}.")
        if unknown := [each.modality for each in request.media if not each.known]:
            raise NotCovered(f"The {unknown[0]} is only an address, and a scan fetches nothing.")
        if not follows_tools(request, self._seen.server):
            raise NotCovered("Tools are counted only with the model's own chat template.")
        seen = vary(replace(self._seen, case=replace(self._seen.case, gaps=None)), request)
        self.notes |= dict.fromkeys(seen.trace.basis.assumptions if seen.trace else ())
        return self._row(seen)


def _size_of(medium: Medium, seen: Simulation) -> Medium:
    if isinstance(medium, Image):
        return Image(*seen.server.as_received(medium).size)
    return medium.size_only()


def scan_entries(
    entries: Iterable[Entry], seen: Simulation, text_tokens: int, on_row: Callable[[Scanned], None]
) -> Scan:
    """`seen` gives the server, and each entry takes the place of its request."""
    judge = _Judge(seen, text_tokens)
    counts: Counter[str] = Counter()
    histogram: Counter[int] = Counter()
    failing: Counter[int] = Counter()
    tiles: Counter[int] = Counter()
    problems: list[Scanned] = []
    items: list[Scanned] = []
    beyond_flags = 0
    for name, item in entries:
        try:
            if isinstance(item, MmlabError):
                raise item
            if isinstance(item, Request):
                row, is_beyond, own_tiles = judge.by_request(item)
            else:
                row, is_beyond, own_tiles = judge.alone(_size_of(item, seen))
            histogram[row.image_tokens] += 1
            tiles.update(own_tiles)
            if isinstance(item, Image) and (reason := why_undecodable(item)):
                raise MmlabError(f"It is cut short or damaged: {reason}.")
            if row.code not in ("", "not-checked"):
                failing[row.image_tokens] += 1
            if is_beyond:
                beyond_flags += 1
        except NotCovered as error:
            row = Scanned("", "not checked", "not-checked", detail=str(error))
        except MmlabError as error:
            row = Scanned("", "unreadable", "unreadable", detail=str(error))
        row = replace(row, name=name)
        counts[row.code or "ok"] += 1
        if row.code and counts[row.code] <= MOST_LISTED:
            problems.append(row)
        if len(items) < MOST_KEPT:
            items.append(row)
        on_row(row)
    if not counts:
        raise MmlabError(
            "There is nothing to scan. Give a folder of images or videos, or a JSON Lines file."
        )
    return Scan(
        basis=seen.server.basis(*judge.notes),
        deployment=seen.server.deployment,
        limits=seen.limits,
        counts=dict(counts.most_common()),
        histogram=dict(histogram),
        failing=dict(failing),
        problems=tuple(problems),
        flags=judge.flags,
        beyond_flags=beyond_flags,
        unit=seen.server.family.unit,
        tiles=dict(sorted(tiles.items())),
        items=tuple(items),
    )
