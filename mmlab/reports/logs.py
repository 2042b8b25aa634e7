"""What a report keeps of a log: known errors rebuilt from their numbers."""

import re

from mmlab.core.finding import Finding
from mmlab.reports.vocabulary import foreign_words

_QUOTE = "The log: "


def _refilled(rebuilt: str, line: str) -> str:
    """The catalogue's wording, with each gap filled where the log has only plain words there."""
    found = re.search(r"([a-z\d ]{0,30}?)".join(map(re.escape, rebuilt.split("…"))), line)
    return found[0] if found and not foreign_words(" ".join(found.groups())) else rebuilt


def quoted_error(found: Finding) -> str:
    return found.evidence.rpartition(_QUOTE)[2]


def rebuilt_evidence(found: Finding) -> str:
    if "log" not in found.how:
        return found.evidence
    known = (each for each in found.traceback if each.message)
    rebuilt = next(
        (f"{each.type}: {_refilled(each.message, found.evidence)}" for each in known), ""
    )
    rebuilt = rebuilt.removeprefix(": ")  # a log may name no type
    if found.how == "log":
        return rebuilt or found.error or found.evidence
    calculated, _, quote = found.evidence.partition(_QUOTE)
    return f"{calculated}{_QUOTE}{rebuilt or quote}" if quote else found.evidence
