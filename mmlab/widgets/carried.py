"""Findings that stay in an explorer's verdict although its controls cannot reproduce them."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import ipywidgets as w

from mmlab.core.finding import NOT_CHECKED, Finding
from mmlab.core.result import CaseResult
from mmlab.diagnosis.verdict import merge_verdicts
from mmlab.widgets.controls import button, remark, reveal, row


def identity(finding: Finding) -> str:
    """Return what two findings share if they are the same fault, whatever its figures."""
    return finding.message if finding.code == NOT_CHECKED else finding.code


class CarriedFindings:
    """Findings about parts of the input that no control holds, such as a client's URL or a log.

    They stay in every result, so that an explorer cannot pass what the API has failed.
    """

    def __init__(self, dismiss: Callable[[], None]) -> None:
        self._findings: list[Finding] = []
        self._is_compared = True
        self._note = w.HTML()
        dismissal = button("Check without that part", dismiss)
        self.widget = row(self._note, dismissal).add_class("mmlab-remark")
        reveal(self.widget, False)

    def expect(self, findings: Iterable[Finding]) -> None:
        """Take the findings of the whole input. Those that the next result lacks are carried."""
        self._findings = [
            replace(finding, passing=None) for finding in findings if not finding.hypothetical
        ]
        self._is_compared = False
        reveal(self.widget, False)

    def add_to(self, result: Any) -> Any:
        if not isinstance(result, CaseResult):
            return result
        if not self._is_compared:
            own = set(map(identity, result.findings))
            self._findings = [kept for kept in self._findings if identity(kept) not in own]
            self._is_compared = True
            codes = ", ".join(dict.fromkeys(finding.code for finding in self._findings))
            self._note.value = remark(
                f"The verdict includes {codes}, from a part of the input that these controls and "
                "the copied code do not hold."
            )
            reveal(self.widget, codes)
        if not self._findings:
            return result
        return replace(result, findings=merge_verdicts([self._findings, result.findings]))
