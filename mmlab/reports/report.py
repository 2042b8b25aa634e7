"""A report: results made public, and the finding that they are about."""

import datetime
import os
import re
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mmlab.analysis.bisect import Bisection
from mmlab.analysis.budget import Fit, with_charts
from mmlab.analysis.diagnose import Diagnosis, diagnose_case
from mmlab.analysis.verify import Verification
from mmlab.analysis.worst_case import WorstCase
from mmlab.core.case import Case
from mmlab.core.errors import MmlabError
from mmlab.core.result import Result
from mmlab.core.storage import check_writable, write_atomically
from mmlab.core.trace import Trace
from mmlab.diagnosis import shrink as shrinking
from mmlab.reports.contents import Contents, from_json
from mmlab.reports.environment import this_machine
from mmlab.reports.files import ENDINGS, NO_GPU, check_ending, read_report, size_warning, written
from mmlab.reports.free_text import FreeText, list_free_text, review_blocks
from mmlab.reports.privacy import publish
from mmlab.reports.public_names import LOCAL_MODEL
from mmlab.reports.reproduction import reproduction_of
from mmlab.reports.without_text import PromptWords, without_text
from mmlab.show import blocks as b
from mmlab.show.to_html import to_html
from mmlab.show.to_text import printable, to_text

__all__ = ["ENDINGS", "Report", "check_ending", "open_report", "report"]
_LONGEST_TITLE = 200


@dataclass(frozen=True, repr=False)
class Report(Contents):
    @cached_property
    def free_text(self) -> tuple[FreeText, ...]:
        """Each text of the user's that the report publishes, as (where, text)."""
        return list_free_text(self.results, self.title)

    @cached_property
    def _contents(self) -> Contents:
        """A report of format 1 holds no reproduction, and has to look its model up again."""
        if self.reproduction is None and (found := _subject(self.results)):
            return replace(self, reproduction=reproduction_of(found, found.public_model))
        return self

    def to_bytes(self, ending: str) -> bytes:
        """The file for an ending such as ".md". It warns of one that GitHub would refuse."""
        data = written(self._contents, check_ending(ending))
        if data is None:
            raise MmlabError(
                "This report has no such script: one needs a model, and the one without a GPU a "
                "finding that mmlab can calculate. Save a .md instead."
            )
        if too_large := size_warning(data):
            warnings.warn(too_large, stacklevel=2)
        return data

    @property
    def _about(self) -> str:
        """The model and the finding, by which a reader tells whose report this is."""
        plan = self._contents.reproduction
        model = plan.given.model if plan else self.results[0].basis.model
        finding = plan.finding.code if plan and plan.finding else self.title
        return f"{model or 'no model named'}: {finding}"

    def review_blocks(self) -> list[b.Block]:
        """Return what the report is about, and the free text to read before posting it."""
        return [b.Line("Report on", self._about), *review_blocks(self.free_text)]

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Print the free text, and write the attachment that the path's ending names.

        A file appears whole or not at all. bug.py brings bug_no_gpu.py, unless that file exists.
        """
        ending = check_ending(path)
        check_writable(path, "report")
        data = self.to_bytes(ending)
        if self.free_text:
            print(to_text(review_blocks(self.free_text)), file=sys.stderr)
        saved = write_atomically(path, data)
        print(printable(f"Saved {saved} ({self._about})"), file=sys.stderr)
        if ending == ".py" and (script := written(self._contents, NO_GPU)):
            _save_beside(saved.with_name(saved.stem + NO_GPU), script)
        return saved

    def __repr__(self) -> str:
        kinds = ", ".join(type(each).__name__ for each in self.results)
        return f"<Report of {self.created} ({kinds}): {self.title}>"

    def _repr_html_(self) -> str:
        return to_html(self.review_blocks())


def _save_beside(path: Path, script: bytes) -> None:
    """Write the second script, whose name the user did not give, unless the name is taken."""
    if not os.path.lexists(path):
        message = f"Saved {write_atomically(path, script)}"
    else:
        message = f"{path} exists, and was left as it is. To replace it, save to that name."
    print(printable(message), file=sys.stderr)


def _diagnosed(result: Any) -> Diagnosis | None:
    """A diagnosis of the request that a trace, a fit or a real run is about."""
    if isinstance(result, Bisection):
        result = next((run for run in result.runs if run.state != "ok"), result.runs[0])
    elif isinstance(result, WorstCase):
        result = result.fit
    if isinstance(result, (Trace, Fit, Verification)):
        return diagnose_case(Case(result.request, result.deployment))
    return result if isinstance(result, Diagnosis) else None


def _subject(results: Sequence[Result]) -> Diagnosis | None:
    first = sorted(results, key=lambda each: not isinstance(each, Diagnosis))
    with suppress(MmlabError):  # its model is gone; the report then has no script
        return next(filter(None, map(_diagnosed, first)), None)
    return None


def _charted(result: Result) -> Result:
    with suppress(MmlabError):  # its model is gone; the report then has no figure
        return with_charts(result)
    return result


def _headline(text: str) -> str:
    """As many whole sentences as fit a title."""
    if len(text) <= _LONGEST_TITLE:
        return text
    sentences = re.match(r"(?s).*\.(?= )", text[:_LONGEST_TITLE])
    return sentences[0] if sentences else text[: _LONGEST_TITLE - 1] + "…"


def report(
    *results: Result | Iterable[Result],
    title: str | None = None,
    keep_text: bool = False,
    keep_images: bool = False,
    shrink: bool = False,
) -> Report:
    """Results as an attachment for a public bug report; `.save` writes it.

    It holds only values that are known to be harmless, and the text in `.free_text`. The prompt of
    a calculation or a real run becomes neutral text unless `keep_text`, and images become sizes
    unless `keep_images`. `shrink` reduces a diagnosis to the smallest request with its finding.

    >>> found = mmlab.diagnose(mmlab.sample("guard4-square-image.json"))
    >>> mmlab.report(found, keep_text=True).free_text
    (FreeText(where='the prompt', text='Is this all right to post?'),)
    >>> made = mmlab.report(found)
    >>> made.free_text
    ()
    >>> made.save("bug.zip").name
    'bug.zip'
    """
    flat: list[Any] = [
        r for each in results for r in (each if isinstance(each, (list, tuple)) else [each])
    ]
    if not flat or not all(isinstance(each, Result) for each in flat):
        raise MmlabError("A report takes one or more results, such as that of mmlab.diagnose.")
    prompt = None if keep_text else PromptWords(flat)
    if shrink:
        flat = [_diagnosed(each) for each in flat]
        if None in flat:
            raise MmlabError("shrink works on diagnoses alone. Leave the other results out.")
    if not keep_text:
        flat = [without_text(each) for each in flat]
    if shrink:
        flat = [shrinking.shrink(each) for each in flat]
    subject, plan = _subject(flat), None
    given = [*map(_charted, flat), *([subject] if subject else [])]
    public, title = publish(given, title or "", keep_images, prompt)
    if subject and isinstance(found := public[-1], Diagnosis):
        has_no_name = found.public_model == LOCAL_MODEL
        plan = reproduction_of(found, (subject if has_no_name else found).deployment.model)
    stated = plan.finding.message if plan and plan.finding else public[0].summary
    today = datetime.date.today().isoformat()
    return Report(title or _headline(stated), today, this_machine(), public[: len(flat)], plan)


def open_report(source: str | os.PathLike[str] | Mapping[str, Any]) -> Report:
    """A saved .json, .ipynb or .zip report, with its `.results`. Nothing in it is run.

    >>> mmlab.open_report(mmlab.sample("hang-bisect.json")).results[0].summary
    'ok → hang at 0.8.4; hang → ok at 0.10.1 (4 real runs).'
    """
    if isinstance(source, Mapping):
        return Report(**vars(from_json(dict(source), "The data")))
    return Report(**vars(read_report(source)))
