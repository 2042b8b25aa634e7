"""How often `diagnose` names the cause of a public failure report."""

from collections import Counter
from typing import Any

import mmlab
from tests.support.cases import public_reports

# These say that something failed, and claim no cause.
NO_CAUSE = ("unknown-error", "engine-died", "cuda-error", "request-timeout", "server-unreachable")


def score(report: dict[str, Any]) -> str:
    try:
        diagnosis = mmlab.diagnose(report.get("paste"), **report["arguments"])
    except mmlab.MmlabError:
        return "refused"
    if diagnosis.status == "no fault found":
        return "false tick"
    if not diagnosis.errors:
        return "no cause named"
    first = diagnosis.errors[0]
    if first.code in (report["expect"] or ()):
        return "right" if any(words in first.fix for words in report["cure"]) else "cause only"
    return "no cause named" if first.code in NO_CAUSE else "another cause"


def main() -> None:
    scores = Counter(map(score, public_reports()))
    print(f"{scores.total()} reports:", dict(scores.most_common()))
