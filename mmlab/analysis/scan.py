"""Will this dataset go through? Each item's verdict and cost, and the flags that admit them."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

from mmlab.analysis.dataset import DatasetJudge, cached_by_size
from mmlab.analysis.upgrade import Difference, ReleaseChange, Upgrade
from mmlab.core.behaviour import Limits
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError, NotCovered
from mmlab.core.finding import NOT_CHECKED, Finding, finding, not_checked
from mmlab.core.media import Image, ImageCost, Medium
from mmlab.core.messages import Text, counted, join, say
from mmlab.core.request import Request
from mmlab.core.result import CaseResult
from mmlab.diagnosis.limit_fixes import LIMIT_CODES, smallest_flags
from mmlab.read.dataset import Entry
from mmlab.read.images import why_undecodable
from mmlab.simulate.memory.verdict import MEMORY_CODES
from mmlab.simulate.simulate import vary, with_counted_text
from mmlab.simulate.simulation import Simulation

_MOST_LISTED = 1000  # of each kind of problem; the CSV has every row
MOST_KEPT = 10_000  # rows for the table
_PERCENTILES = (50, 90, 95, 99, 100)
_MOST_SIZES_NAMED = 8


@dataclass(frozen=True)
class Scanned:
    """One item. `outcome` is ok, hang, rejected, error, wrong output, unreadable or not checked."""

    name: str
    outcome: str
    code: str = ""
    sizes: str = ""
    image_tokens: int = 0
    total_tokens: int = 0
    detail: str = ""
    tiles: int = 0  # of all its images; 0 for a model whose grid is not known


@dataclass(frozen=True)
class Scan(CaseResult):
    deployment: Deployment
    limits: Limits
    counts: dict[str, int]  # by finding code, beside "ok" and "unreadable"
    histogram: dict[int, int] = field(repr=False)  # items by the tokens of their images
    failing: dict[int, int] = field(repr=False)  # the same, of those that fail
    problems: tuple[Scanned, ...] = field(repr=False)
    flags: dict[str, Any]  # they admit every item that a higher limit can admit
    beyond_flags: int
    unit: str = "tile"  # what the model's grid counts
    tiles: dict[int, int] = field(default_factory=dict, repr=False)  # images by their tiles
    items: tuple[Scanned, ...] = field(default=(), repr=False)  # the first MOST_KEPT
    from_vllm: str | None = None  # the release that it was compared with
    changes: tuple[ReleaseChange, ...] = field(default=(), repr=False)

    @property
    def new_faults(self) -> tuple[ReleaseChange, ...]:
        return tuple(change for change in self.changes if change.kind == "new fault")

    @property
    def percentiles(self) -> dict[int, int]:
        """The percentiles of the counted items' image tokens."""
        tokens = sorted(self.histogram)
        if not tokens:
            return {}
        so_far = list(accumulate(self.histogram[count] for count in tokens))
        return {
            percent: tokens[bisect_left(so_far, percent * so_far[-1] / 100)]
            for percent in _PERCENTILES
        }

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    def _upgrade_answer(self) -> str:
        items = counted(self.total, "item")
        figures = {"old": self.from_vllm, "new": self.deployment.vllm, "items": items}
        if not self.changes:
            return say("upgrade.no-change", **figures)
        faults = counted(len(self.new_faults), "new fault")
        others = counted(len(self.changes) - len(self.new_faults), "other change")
        return say("upgrade.answer", faults=faults, others=others, **figures)

    @property
    def answer(self) -> str:
        if self.from_vllm:
            return self._upgrade_answer()
        figures = {"passing": self.counts.get("ok", 0), "items": counted(self.total, "item")}
        faults = [
            Text("{count:,} {code}", count=count, code=code)
            for code, count in self.counts.items()
            if code != "ok"
        ]
        if faults:
            return say("analysis.scan-with-faults", faults=join(faults, ", "), **figures)
        return say("analysis.scan", **figures)


class _Judged(NamedTuple):
    row: Scanned  # without its name, since all items of one size share it
    tiles: tuple[int, ...]  # of each image
    is_beyond_flags: bool = False
    difference: Difference = Difference()


class _Scanner:
    """Turns items into rows, counts them, and raises the limits as far as failing items need."""

    def __init__(self, simulation: Simulation, text_tokens: int, upgrade: Upgrade | None) -> None:
        self.dataset = DatasetJudge(simulation, text_tokens)
        self.upgrade = upgrade
        self.flags: dict[str, Any] = {}
        self.histogram: Counter[int] = Counter()
        self.failing: Counter[int] = Counter()
        self.tiles: Counter[int] = Counter()
        self.beyond_flags = 0
        self._judge_once = cached_by_size(self._judge)

    def add(self, name: str, item: Request | Medium) -> tuple[Scanned, list[str]]:
        """Count an item and return its row and its changes' codes, or raise if it is unreadable."""
        row, tiles, is_beyond_flags, difference = self._judge_once(item)
        if row.total_tokens:
            self.histogram[row.image_tokens] += 1
        for count in tiles:
            self.tiles[count] += 1
        if isinstance(item, Image) and (reason := why_undecodable(item)):
            raise MmlabError(say("analysis.damaged", reason=reason))
        if row.total_tokens and row.code not in ("", NOT_CHECKED):
            self.failing[row.image_tokens] += 1
        if is_beyond_flags:
            self.beyond_flags += 1
        if self.upgrade:
            self.upgrade.count(name, difference)
        return replace(row, name=name), [cause.code for cause in difference.causes]

    def _raise_limits(self, simulation: Simulation, problem: Finding) -> bool:
        """Add the flags that admit this item, and return False if no flag does."""
        if problem.code not in (*LIMIT_CODES, *MEMORY_CODES):
            return False
        more = smallest_flags(vary(with_counted_text(simulation), **self.flags))
        self.flags |= more or {}
        return more is not None

    def _judge(self, item: Request | Medium) -> _Judged:
        judged = self.dataset.judge(item)
        row = self._row(judged.simulation, judged.problem)
        return row._replace(difference=self.upgrade.compare(item, judged)) if self.upgrade else row

    def _row(self, simulation: Simulation, problem: Finding | None) -> _Judged:
        costs = simulation.costs
        sizes = " ".join(
            cost.size_text.replace("×", "x").replace(" ", "") for cost in costs[:_MOST_SIZES_NAMED]
        )
        grids = [cost.grid for cost in costs if isinstance(cost, ImageCost) and not cost.error]
        tiles = tuple(map(math.prod, grids)) if simulation.server.family.has_formula else ()
        image_tokens = simulation.total - sum(simulation.gaps)
        row = Scanned("", "ok", "", sizes, image_tokens, simulation.total, tiles=sum(tiles))
        if problem is None:
            return _Judged(row, tiles)
        if not all(medium.known for medium in simulation.request.media):
            row, tiles = Scanned("", "ok"), ()  # its counts would be those of an assumed size
        row = replace(row, code=problem.code, detail=problem.message)
        if problem.code == NOT_CHECKED:
            return _Judged(replace(row, outcome="not checked"), tiles)
        row = replace(row, outcome="wrong output" if problem.outcome == "ok" else problem.outcome)
        return _Judged(row, tiles, is_beyond_flags=not self._raise_limits(simulation, problem))


def _unread_row(name: str, error: MmlabError) -> Scanned:
    if isinstance(error, NotCovered):
        return Scanned(name, "not checked", NOT_CHECKED, detail=error.args[0])
    return Scanned(name, "unreadable", "unreadable", detail=error.args[0])


def _unread_finding(row: Scanned, count: int, is_request: bool) -> Finding:
    """Return one finding for `count` items that were not read, of which this row is the first."""
    values = {"items": counted(count, "item"), "name": row.name, "reason": row.detail}
    if row.code == NOT_CHECKED:
        return not_checked(say("analysis.items-skipped", **values), fix=say("analysis.move-items"))
    message = say("analysis.items-unreadable", **values)
    if is_request:
        return finding("request-invalid", message, fix=say("analysis.fix-rows"), outcome="rejected")
    fix = say("analysis.replace-items")
    return finding("media-unreadable", message, fix=fix, outcome="rejected")


def scan_entries(
    entries: Iterable[Entry],
    simulation: Simulation,
    text_tokens: int,
    on_row: Callable[[Scanned, list[str]], object],
    holds_requests: bool,
    old_server: Simulation | None = None,
) -> Scan:
    """Send each entry to the simulation's server, in place of its own request.

    `on_row` gets each row, and the codes of what changes for it since `old_server`.
    """
    upgrade = Upgrade(old_server, simulation, text_tokens) if old_server else None
    scanner = _Scanner(simulation, text_tokens, upgrade)
    counts: Counter[str] = Counter()
    unread: Counter[str] = Counter()
    first_unread: dict[str, Scanned] = {}
    problems: list[Scanned] = []
    items: list[Scanned] = []
    for name, item in entries:
        try:
            if isinstance(item, MmlabError):
                raise item
            row, changed = scanner.add(name, item)
        except MmlabError as error:
            row, changed = _unread_row(name, error), []
            unread[row.code] += 1
            first_unread.setdefault(row.code, row)
        counts[row.code or "ok"] += 1
        if row.code and counts[row.code] <= _MOST_LISTED:
            problems.append(row)
        if len(items) < MOST_KEPT:
            items.append(row)
        on_row(row, changed)
    if not counts:
        raise MmlabError(
            "There is nothing to scan. Give a folder of images or videos, or a JSON Lines file."
        )
    if upgrade and not upgrade.compared:  # which must not pass for "no new fault"
        raise MmlabError(f"No item could be compared. {problems[0].name}: {problems[0].detail}")
    unread_findings = (
        _unread_finding(row, unread[code], holds_requests) for code, row in first_unread.items()
    )
    return Scan(
        basis=simulation.server.basis(*scanner.dataset.notes),
        findings=scanner.dataset.verdict(unread_findings),
        deployment=simulation.server.deployment,
        limits=simulation.limits,
        counts=dict(counts.most_common()),
        histogram=dict(scanner.histogram),
        failing=dict(scanner.failing),
        problems=tuple(problems),
        flags=scanner.flags,
        beyond_flags=scanner.beyond_flags,
        unit=simulation.server.family.unit,
        tiles=dict(sorted(scanner.tiles.items())),
        items=tuple(items),
        from_vllm=old_server.server.deployment.vllm if old_server else None,
        changes=upgrade.changes() if upgrade else (),
    )
