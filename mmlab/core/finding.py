"""A finding, the catalogue of causes, and the verdict that a list of findings gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from mmlab.core.deployment import Deployment
from mmlab.core.facts import read_facts
from mmlab.core.log import Raised
from mmlab.core.messages import fixed, say
from mmlab.core.request import Request

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
Outcome = Literal["ok", "error", "hang", "rejected", "not checked"]
Status = Literal["fault", "not checked", "warning", "no fault found"]
SYMPTOMS = ("hangs", "empty", "repeats")  # what a user may see when no error is raised
NOT_CHECKED = "not-checked"


class Cause(NamedTuple):
    """An entry of facts/causes.toml, which explains the fields."""

    fix: str
    source: str = ""
    symptom: str = ""
    shows_as: Sequence[str] = ()
    explained_by: Sequence[str] = ()


CAUSES = {code: Cause(**entry) for code, entry in read_facts("causes.toml").items()}


@dataclass(frozen=True)
class Change:
    """A possible fix: other flags, another request or both, with a clause that describes it."""

    text: str  # in the imperative and in lower case, as in "serve with --dtype bfloat16"
    flags: dict[str, Any] = field(default_factory=dict)  # as Deployment.changed takes them
    request: Request | None = None


@dataclass(frozen=True)
class Passing:
    """A changed request and deployment in which the calculation finds no error."""

    request: Request
    deployment: Deployment


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong, may be wrong or was not checked.

    `message`, `fix` and `evidence` are `Text`, so they keep their values. Code decides by the other
    fields, and never by these three.
    """

    code: str
    severity: Severity
    message: str
    fix: str
    evidence: str = ""
    how: str = "calculated"  # its origin: or "log", "model files", "real vLLM", "... and log"
    source: str = ""
    passing: Passing | None = field(default=None, repr=False)
    outcome: Outcome = "ok"  # what vLLM then does; "ok" for a fault that it does not notice
    error: str | None = field(default=None, repr=False)  # vLLM's own words
    image: int | None = None  # the index of the medium at fault
    hypothetical: bool = False  # only another GPU, release or image would show it
    # From a log, with the catalogue's wording in place of each message, and no path of the user's.
    traceback: tuple[Raised, ...] = field(default=(), repr=False)
    log_line: str = field(default="", repr=False)  # the line that `evidence` quotes
    # Fixes that the check proposes. The diagnosis tries them, and leaves none in a result.
    changes: tuple[Change, ...] = field(default=(), repr=False)

    @property
    def is_logged(self) -> bool:
        return self.how.endswith("log")


def finding(code: str, message: str, severity: Severity = "error", **details: Any) -> Finding:
    """Return a finding, by default with its cause's advice and source."""
    cause = CAUSES[code]
    defaults: dict[str, Any] = {
        "fix": fixed(cause.fix),
        "source": cause.source,
        "evidence": details.get("error") or "",
    }
    return Finding(code, severity, message, **defaults | details)


def not_checked(what: str, **details: Any) -> Finding:
    """Return the finding that withholds the tick. `what` completes "Not checked: "."""
    return finding(NOT_CHECKED, say("verdict.not-checked", what=what), "note", **details)


def status_of(findings: Sequence[Finding]) -> Status:
    """Return the verdict in a word. Anything that was not checked withholds the tick."""
    severities = {finding.severity for finding in findings}
    if "error" in severities:
        return "fault"
    if any(finding.code == NOT_CHECKED for finding in findings):
        return "not checked"
    return "warning" if "warning" in severities else "no fault found"


def headline_findings(findings: Sequence[Finding]) -> list[Finding]:
    """Return those of the ranked findings that a headline must state.

    That is the worst error. Without one it is the worst warning and all that was not checked.
    """
    errors = [finding for finding in findings if finding.severity == "error"]
    warnings = [finding for finding in findings if finding.severity == "warning"]
    unchecked = [finding for finding in findings if finding.code == NOT_CHECKED]
    return errors[:1] or warnings[:1] + unchecked
