"""A known error's match, with all else that is known of its case."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mmlab.core.case import Case
from mmlab.core.finding import CAUSES, Finding
from mmlab.core.known_errors import Match
from mmlab.models.hints import Hint, hint_for
from mmlab.simulate.server import Server


@dataclass(frozen=True)
class Clues:
    match: Match
    frames: str  # the traceback's files and functions
    case: Case
    server: Server | None

    @cached_property
    def names(self) -> tuple[str, ...]:
        known_as = self.server.model.known_as if self.server else ""
        return known_as, self.case.deployment.model, self.frames

    @cached_property
    def hint(self) -> Hint | None:
        return hint_for(*self.names)

    @property
    def marker(self) -> str:
        own = self.server.family.placeholder() if self.server else ""
        return own or (self.hint.marker if self.hint else "")

    @property
    def in_profiling(self) -> bool:
        return bool(re.search(r"profil|dummy", self.frames))

    def spell(self, **flags: Any) -> str:
        return self.case.deployment.spell(flags)


def recoded(code: str, found: Finding, message: str, fix: str = "") -> Finding:
    cause = CAUSES[code]
    return replace(found, code=code, message=message, fix=fix or cause.fix, source=cause.source)
