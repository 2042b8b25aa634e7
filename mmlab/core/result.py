"""What all results share: plain frozen values, a one-line summary, and how they are known."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from mmlab.core.finding import Finding, Status, headline_findings, status_of
from mmlab.core.messages import join

T = TypeVar("T")


@dataclass(frozen=True)
class Basis:
    """How a result is known."""

    how: Literal["calculated", "measured", "recorded"]
    model: str
    versions: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()

    def with_notes(self, *notes: str) -> "Basis":
        """Return the basis with these assumptions first. Empty ones are left out."""
        return dataclasses.replace(self, assumptions=(*filter(None, notes), *self.assumptions))

    def __str__(self) -> str:
        return " · ".join(filter(None, (self.how, self.model, *self.versions)))


@dataclass(frozen=True)
class Result:
    basis: Basis

    @property
    def summary(self) -> str:
        """The finding in a sentence."""
        raise NotImplementedError

    def __str__(self) -> str:
        return f"{self.summary} [{self.basis}]"


@dataclass(frozen=True)
class CaseResult(Result):
    """A result about a case. Whatever it is about, its headline is the case's verdict."""

    findings: tuple[Finding, ...] = field(default=(), kw_only=True, repr=False)  # ranked

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "error")

    @property
    def status(self) -> Status:
        return status_of(self.findings)

    @property
    def answer(self) -> str:
        """What this result says of its own subject, such as the budget or the ids."""
        raise NotImplementedError

    @property
    def summary(self) -> str:
        """The worst finding and all that was not checked, and then the result's own answer."""
        verdict = [finding.message for finding in headline_findings(self.findings)]
        return join(dict.fromkeys([*verdict, self.answer]))


def rewrite(value: T, change: Callable[[Any], Any]) -> T:
    """Return a copy of a tree of plain values, with `change` applied to each from the leaves up."""
    new: Any = value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (member.name for member in dataclasses.fields(value))
        parts = {name: rewrite(getattr(value, name), change) for name in names}
        new = dataclasses.replace(value, **parts)
    elif isinstance(value, dict):
        new = {key: rewrite(item, change) for key, item in value.items()}
    elif type(value) in (list, tuple):  # a named tuple holds only numbers and text
        new = type(new)(item if type(item) is int else rewrite(item, change) for item in new)
    return change(new)  # type: ignore[no-any-return]


def as_recorded(result: T) -> T:
    """Return the result with "measured" relabelled "recorded", for one that was stored."""

    def relabel(value: Any) -> Any:
        is_live = isinstance(value, Basis) and value.how == "measured"
        return dataclasses.replace(value, how="recorded") if is_live else value

    return rewrite(result, relabel)
