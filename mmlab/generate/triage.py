"""The result of the separating experiments: a likely cause and its evidence."""

from dataclasses import dataclass
from typing import Literal

from mmlab.core import finding
from mmlab.core.result import Result
from mmlab.generate.sweep import Sweep

# In the order in which they are believed: each can bring about the symptoms of those below it.
CAUSES = (
    "float16-overflow",
    "template-missing",
    "bos-missing",
    "bos-doubled",
    "stop-token-missing",
    "attention-config",
    "engine-mismatch",
    "batching",
    "sampling",
    "unexplained",
    "none",
)


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["pass", "fail", "skipped"]
    evidence: str
    cause: str | None = None


@dataclass(frozen=True)
class Triage(Result):
    cause: str
    checks: tuple[Check, ...]
    sweep: Sweep

    @property
    def summary(self) -> str:
        return finding.CAUSES[self.cause].symptom

    @property
    def cure(self) -> str:
        return finding.CAUSES[self.cause].fix
