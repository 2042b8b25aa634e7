"""Which vLLM releases a log can be from, by the wording of its errors."""

from typing import NamedTuple

from packaging.version import Version

from mmlab.core import known_errors as known
from mmlab.core.case import Log

_MOST_FAILURES = 20


class Dating(NamedTuple):
    having: tuple[str, ...]  # the surveyed releases that word the errors so
    after: str | None  # the nearest surveyed ones that do not
    before: str | None

    def allows(self, version: Version) -> bool:
        is_late_enough = self.after is None or version > Version(self.after)
        return is_late_enough and (self.before is None or version < Version(self.before))

    def __str__(self) -> str:
        bounds = {"after": self.after, "before": self.before}
        span = " and ".join(f"{word} {name}" for word, name in bounds.items() if name)
        return f"The error's wording is that of a vLLM release {span}, such as {self.having[-1]}."


def date(log: Log) -> Dating | None:
    texts = [str(raised) for each in log.failures[:_MOST_FAILURES] for raised in each.chain]
    wordings = [match.wording for text in (*texts, log.remarks) for match in known.recognise(text)]
    if not wordings:
        return None
    surveyed, table = known.releases()["surveyed"], known.releases()["wordings"]
    having = [name for name in surveyed if all(name in table.get(w, surveyed) for w in wordings)]
    if not having:
        return None
    earlier, later = (
        surveyed[: surveyed.index(having[0])],
        surveyed[surveyed.index(having[-1]) + 1 :],
    )
    if not earlier and not later:
        return None
    return Dating(tuple(having), earlier[-1] if earlier else None, later[0] if later else None)
