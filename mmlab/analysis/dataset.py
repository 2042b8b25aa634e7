"""The verdict on many requests or images, in one pass and in memory that does not grow."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple, TypeVar

from mmlab.core.finding import NOT_CHECKED, Finding, not_checked
from mmlab.core.media import Medium
from mmlab.core.messages import say
from mmlab.core.request import Request
from mmlab.diagnosis.limit_fixes import SIZE_CODES
from mmlab.diagnosis.missing_inputs import prompt_faults_of_any_text
from mmlab.diagnosis.verdict import input_findings, judge, merge_verdicts
from mmlab.simulate.request.checks import check_client
from mmlab.simulate.simulate import with_lone_medium, with_request
from mmlab.simulate.simulation import Simulation

_MOST_EXAMPLES = 40  # different kinds of item whose whole verdict is kept
_CACHED_SIZES = 4096

T = TypeVar("T")


def cached_by_size(work: Callable[[Request | Medium], T]) -> Callable[[Request | Medium], T]:
    """Return `work`, done once for all media of one size. A dataset has few distinct sizes."""
    for_size = lru_cache(maxsize=_CACHED_SIZES)(work)
    return lambda item: work(item) if isinstance(item, Request) else for_size(item.size_only())


class Item(NamedTuple):
    simulation: Simulation
    problem: Finding | None  # what stops the item, spoils it, or keeps it from being judged
    findings: tuple[Finding, ...]  # all of them, the server's too


def is_fault(finding: Finding) -> bool:
    return finding.severity == "error" or finding.outcome in ("hang", "rejected")


class DatasetJudge:
    """Simulates items on one server, and keeps the verdict of one example of each kind."""

    def __init__(self, server_alone: Simulation, text_tokens: int) -> None:
        self._base, self._text_tokens = server_alone, text_tokens
        self._input_findings = input_findings(server_alone.case)
        self._about_server = {finding.message for finding in server_alone.findings}
        self._prompt_faults: dict[str, list[Finding]] = {}  # by modality
        self._verdicts: dict[frozenset[str], tuple[Finding, ...]] = {}
        self.notes = dict.fromkeys(
            (*server_alone.case.reading.assumed, *server_alone.startup.notes)
        )

    def judge(self, item: Request | Medium) -> Item:
        if isinstance(item, Request):
            return self._judge_request(item)
        return self._judge_medium(item)

    def verdict(self, more: Iterable[Finding] = ()) -> tuple[Finding, ...]:
        """Return the ranked findings of all items so far."""
        verdicts = list(self._verdicts.values()) or [judge(self._base)]
        return merge_verdicts([*verdicts, tuple(more)])

    def _judge_medium(self, medium: Medium) -> Item:
        simulation = with_lone_medium(self._base, medium, self._text_tokens)
        modality = medium.modality
        if modality not in self._prompt_faults:
            faults = prompt_faults_of_any_text(simulation)
            self._prompt_faults[modality] = [finding for finding, _ in faults]
            note = say("analysis.goes-alone", modality=modality, tokens=self._text_tokens)
            self.notes[note] = None
        self.notes |= dict.fromkeys(simulation.media_notes)
        return self._item(simulation, [*self._prompt_faults[modality], *simulation.findings])

    def _judge_request(self, request: Request) -> Item:
        simulation = with_request(self._base, request)
        if simulation.trace:
            self.notes |= dict.fromkeys(simulation.trace.basis.assumptions)
        findings = [*check_client(simulation.case, request), *simulation.findings]
        if unknown := [medium.modality for medium in request.media if not medium.known]:
            findings = [finding for finding in findings if finding.code not in SIZE_CODES]
            what = say("analysis.only-a-url", modality=unknown[0])
            findings.append(not_checked(what, fix=say("analysis.scan-the-files")))
        return self._item(simulation, findings)

    def _item(self, simulation: Simulation, findings: list[Finding]) -> Item:
        """Return the item with its first problem, and keep its verdict if it is of a new kind."""
        unchecked = [
            finding
            for finding in findings
            if finding.code == NOT_CHECKED and finding.message not in self._about_server
        ]
        with_input = (*self._input_findings, *findings)
        faults = list(filter(is_fault, with_input))
        kind = frozenset(f"{f.code} {f.severity} {f.source}" for f in findings)
        # There are few kinds of error, but any number of things that were not checked.
        if len(self._verdicts) < _MOST_EXAMPLES:
            kind |= {finding.message for finding in unchecked if finding.image is None}
        if kind not in self._verdicts:
            self._verdicts[kind] = (*judge(simulation), *unchecked)
        return Item(simulation, next(iter(faults + unchecked), None), with_input)
