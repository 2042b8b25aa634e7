"""What changes for a dataset between two vLLM releases, with each cause once."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal, NamedTuple, get_args

from mmlab.analysis.dataset import DatasetJudge, Item, is_fault
from mmlab.core.finding import NOT_CHECKED, Finding
from mmlab.core.media import Medium
from mmlab.core.messages import Text, fixed, say
from mmlab.core.request import Request
from mmlab.diagnosis.fixes import own_fix
from mmlab.simulate.known_bugs import KNOWN_BUG
from mmlab.simulate.memory.verdict import gib
from mmlab.simulate.simulation import Simulation

Kind = Literal["new fault", "changed", "fixed"]
_MOST_NAMED = 1000  # rows of each change; the CSV has every row
_MOST_CAUSES = 100  # further ones are counted by their code alone
_SAME_CACHE = 0.02  # a smaller difference is within the estimate's error
# One of these codes has many causes, which the flag or field that it names tells apart.
_NAMING_CODES = ("flag-refused", "flag-missing", "field-ignored", "request-invalid", NOT_CHECKED)
_NAME = re.compile(r"-{0,2}[A-Za-z_][\w.\[\]-]*")  # and not a value or a release
# A row that has a code of one group on both releases fails on both, only in other words.
_SAME_FAILURES = ({"encoder-hang", "encoder-rejected"}, {"request-invalid"}, {"flag-missing"})


@dataclass(frozen=True)
class ReleaseChange:
    """One cause for which some rows fare differently on the new release."""

    kind: Kind
    code: str
    count: int
    message: str
    fix: str
    rows: tuple[str, ...] = field(default=(), repr=False)  # the first _MOST_NAMED
    source: str = ""


class _Cause(NamedTuple):
    kind: Kind
    code: str
    subjects: frozenset[str] = frozenset()


class Difference(NamedTuple):
    """How one item fares differently."""

    causes: tuple[_Cause, ...] = ()
    old_tokens: int = 0  # of its prompt, if the number changes
    new_tokens: int = 0


_TOKEN_COUNT = _Cause("changed", "token-count")


def _names_in(value: object) -> Iterator[str]:
    if isinstance(value, Text):
        for inner in value.values.values():
            yield from _names_in(inner)
    elif isinstance(value, str) and _NAME.fullmatch(value):
        yield value


@lru_cache(maxsize=1024)
def _named_by(message: str) -> frozenset[str]:
    """Return the names in a message, or else the message without its values."""
    wording = message.map_values(lambda value: 0) if isinstance(message, Text) else message
    return frozenset(_names_in(message)) or frozenset({wording})


def _subjects(finding: Finding) -> frozenset[str]:
    """Return what tells a finding from others of its code, whichever release it is about."""
    if finding.code in _NAMING_CODES:
        return _named_by(finding.message)
    return frozenset({finding.source if finding.how == KNOWN_BUG else ""})


def _absent_from(
    others: Sequence[Finding], findings: Sequence[Finding]
) -> Iterator[tuple[Finding, frozenset[str]]]:
    """Yield each finding that the others lack, with the subjects that they lack."""
    for finding in findings:
        alike = (o for o in others if o.code == finding.code and is_fault(o) == is_fault(finding))
        if subjects := _subjects(finding).difference(*map(_subjects, alike)):
            yield finding, subjects


def _fails_alike(finding: Finding, item: Item) -> bool:
    codes = {other.code for other in item.findings if is_fault(other)}
    return any(finding.code in group and codes & group for group in _SAME_FAILURES)


def _kv_cache_change(old: Simulation, new: Simulation) -> ReleaseChange | None:
    before, after = old.startup.memory.account, new.startup.memory.account
    if not before or not after or before.fault() or after.fault():
        return None  # a shortage is a finding
    old_requests, new_requests = (
        account.kv_cache.concurrency(account.available.estimate, after.context)
        for account in (before, after)
    )
    if abs(new_requests - old_requests) <= _SAME_CACHE * old_requests:
        return None
    message = say(
        "upgrade.kv-cache",
        old_size=gib(before.available.estimate),
        new_size=gib(after.available.estimate),
        old=old_requests,
        new=new_requests,
        context=after.context,
    )
    fix = say("upgrade.less-cache") if new_requests < old_requests else say("upgrade.more-cache")
    return ReleaseChange("changed", "kv-cache", 0, message, fix)


def _server_changes(old: Simulation, new: Simulation) -> Iterator[ReleaseChange]:
    """Yield the defaults that differ, which hold for every row."""
    for flag, before, after in (
        ("--dtype", old.startup.dtype, new.startup.dtype),
        ("--max-num-batched-tokens", old.limits.batch, new.limits.batch),
    ):
        if before != after and not (old.limits.runs_v0 or new.limits.runs_v0):
            message = say("upgrade.default", flag=fixed(flag), old=before, new=after)
            fix = say("upgrade.set-flag", flag=fixed(flag))
            yield ReleaseChange("changed", "default-changed", 0, message, fix)
    if old.limits.runs_v0 != new.limits.runs_v0:
        message = say("upgrade.now-v0") if new.limits.runs_v0 else say("upgrade.now-v1")
        yield ReleaseChange("changed", "default-changed", 0, message, say("upgrade.compare"))
    if change := _kv_cache_change(old, new):
        yield change


class Upgrade:
    """Judges each item on the old release too, and counts the differences by their cause."""

    def __init__(self, old_server: Simulation, new_server: Simulation, text_tokens: int) -> None:
        self._old_judge = DatasetJudge(old_server, text_tokens)
        self._server_changes = list(_server_changes(old_server, new_server))
        self._examples: dict[_Cause, ReleaseChange] = {}
        self._counts: Counter[_Cause] = Counter()
        self._rows: dict[_Cause, list[str]] = {}
        self._first_rows: list[str] = []
        self._old_tokens = self._new_tokens = 0
        self.compared = 0

    def _cause(self, kind: Kind, finding: Finding, subjects: frozenset[str]) -> _Cause:
        cause = _Cause(kind, finding.code, subjects)
        has_room = cause in self._examples or len(self._examples) < _MOST_CAUSES
        return cause if has_room else _Cause(kind, finding.code)

    def _appeared(self, old: Item, new: Item) -> Iterator[_Cause]:
        for finding, subjects in _absent_from(old.findings, new.findings):
            # An ignored field is a fault here, since the old release did read it.
            breaks = is_fault(finding) or finding.code == "field-ignored"
            kind: Kind = "new fault" if breaks and not _fails_alike(finding, old) else "changed"
            cause = self._cause(kind, finding, subjects)
            if cause not in self._examples:
                fix = own_fix(finding, new.simulation)
                self._examples[cause] = ReleaseChange(
                    kind, finding.code, 0, finding.message, fix, source=finding.source
                )
            yield cause

    def _disappeared(self, old: Item, new: Item) -> Iterator[_Cause]:
        for finding, subjects in _absent_from(new.findings, old.findings):
            if finding.code == NOT_CHECKED or _fails_alike(finding, new):
                continue
            kind: Kind = "fixed" if is_fault(finding) else "changed"
            cause = self._cause(kind, finding, subjects | {"gone"})
            if cause not in self._examples:
                release = new.simulation.server.release.name
                message = say("upgrade.gone", release=release, finding=finding.message)
                fix = say("upgrade.compare") if kind == "changed" else say("upgrade.nothing-to-do")
                self._examples[cause] = ReleaseChange(
                    kind, finding.code, 0, message, fix, source=finding.source
                )
            yield cause

    def compare(self, item: Request | Medium, new: Item) -> Difference:
        """Return how an item, which fares as `new` says, fared on the old release."""
        old = self._old_judge.judge(item)
        causes = tuple(dict.fromkeys((*self._appeared(old, new), *self._disappeared(old, new))))
        before, after = old.simulation, new.simulation
        # What the template or the processor refuses has a length of 0.
        lengths = (cost.length for cost in (*before.costs, *after.costs))
        is_counted = before.total and after.total and all(lengths)
        is_sized = all(medium.known for medium in after.request.media)
        if before.total == after.total or not is_counted or not is_sized:
            return Difference(causes)
        return Difference((*causes, _TOKEN_COUNT), before.total, after.total)

    def count(self, name: str, difference: Difference) -> None:
        self.compared += 1
        self._old_tokens += difference.old_tokens
        self._new_tokens += difference.new_tokens
        if len(self._first_rows) < _MOST_NAMED:
            self._first_rows.append(name)
        for cause in difference.causes:
            self._counts[cause] += 1
            if self._counts[cause] <= _MOST_NAMED:
                self._rows.setdefault(cause, []).append(name)

    def changes(self) -> tuple[ReleaseChange, ...]:
        """Return the changes so far: new faults first, and of one kind the most frequent."""
        message = say("upgrade.token-count", old=self._old_tokens, new=self._new_tokens)
        tokens = ReleaseChange("changed", "token-count", 0, message, say("upgrade.check-tokens"))
        examples = self._examples | {_TOKEN_COUNT: tokens}
        changes = [
            replace(examples[cause], count=count, rows=tuple(self._rows[cause]))
            for cause, count in self._counts.items()
        ]
        changes += [
            replace(change, count=self.compared, rows=tuple(self._first_rows))
            for change in self._server_changes
        ]
        kinds = get_args(Kind)
        return tuple(sorted(changes, key=lambda change: (kinds.index(change.kind), -change.count)))
