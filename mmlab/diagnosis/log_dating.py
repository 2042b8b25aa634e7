"""Which vLLM releases a log can come from, going by the wording of its errors."""

from typing import NamedTuple

from packaging.version import Version

from mmlab.core import known_errors
from mmlab.core.case import Log
from mmlab.core.known_errors import recognise
from mmlab.core.messages import Text, say

_MOST_DATED = 20  # failures whose wording is looked up


class Dating(NamedTuple):
    having: tuple[str, ...]  # the surveyed releases with the log's wording
    after: str | None  # the nearest surveyed releases without it
    before: str | None

    def allows(self, version: Version) -> bool:
        is_late_enough = self.after is None or version > Version(self.after)
        return is_late_enough and (self.before is None or version < Version(self.before))

    @property
    def note(self) -> Text:
        if self.after and self.before:
            span = say("log.between", after=self.after, before=self.before)
        elif self.after:
            span = say("log.after", after=self.after)
        else:
            span = say("log.before", before=self.before)
        return say("log.dated", span=span, example=self.having[-1])


def date_log(log: Log) -> Dating | None:
    """Return the releases whose wording the log has, or None if that rules none out."""
    texts = [str(raised) for failure in log.failures[:_MOST_DATED] for raised in failure.chain]
    wordings = [match.wording for text in (*texts, log.remarks) for match in recognise(text)]
    if not wordings:
        return None
    surveyed, table = known_errors.releases()["surveyed"], known_errors.releases()["wordings"]
    having = [
        release
        for release in surveyed
        if all(release in table.get(wording, surveyed) for wording in wordings)
    ]
    if not having or (having[0], having[-1]) == (surveyed[0], surveyed[-1]):
        return None
    earlier = surveyed[: surveyed.index(having[0])]
    later = surveyed[surveyed.index(having[-1]) + 1 :]
    return Dating(tuple(having), earlier[-1] if earlier else None, later[0] if later else None)
