"""The public functions that make, save and open a report."""

import datetime
import importlib.metadata
import os
import platform
import sys
import textwrap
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
from mmlab.core.errors import MmlabError, clip
from mmlab.core.result import Result
from mmlab.core.storage import check_writable, write_atomically
from mmlab.core.trace import Trace
from mmlab.generate.probe.probe import Probe
from mmlab.models.names import LOCAL_MODEL
from mmlab.reports.documents import NO_GPU, write_file
from mmlab.reports.images import with_pixels
from mmlab.reports.neutral_text import PromptWords, without_text
from mmlab.reports.privacy import Publisher
from mmlab.reports.public_names import public_version
from mmlab.reports.reproduction import reproduction_of, smallest_case
from mmlab.reports.stored import KINDS, Contents, from_json, read_report
from mmlab.show import blocks as b
from mmlab.show.to_html import to_html
from mmlab.show.to_text import printable, to_text

ENDINGS = (".md", ".py", ".ipynb", ".html", ".json", ".zip")
STANDALONE_ENDINGS = (".ipynb", ".zip")
_GITHUB_BYTES = 25_000_000  # the largest attachment
_LONGEST_TITLE = 200
_PACKAGES = ("mmlab", "vllm", "transformers", "torch", "tokenizers", "pillow", "numpy")
_REVIEW_ADVICE = (
    "This is all of your text that the report publishes. Keys, URLs, paths and base64 were removed "
    "where mmlab recognized them, but people's names and other private details were not."
)


def _ending_of(path: str | os.PathLike[str]) -> str:
    for ending in (NO_GPU, *ENDINGS):
        if Path(path).name.lower().endswith(ending):
            return ending
    raise MmlabError(f"A report's name must end in {', '.join(ENDINGS)}, not {clip(str(path))}.")


def size_warning(data: bytes) -> str | None:
    """Return a warning if GitHub would refuse the file as an attachment."""
    if len(data) <= _GITHUB_BYTES:
        return None
    return (
        f"The report is {len(data) / 1e6:.1f} MB, and GitHub takes attachments of up to 25 MB. "
        "Save it as a .zip, or leave the images out: their sizes are enough for most faults."
    )


def _tell(message: str) -> None:
    print(printable(message), file=sys.stderr)


@dataclass(frozen=True, repr=False)
class Report(Contents):
    """Results that are ready to be posted. `free_text` lists the user's text that they hold."""

    @cached_property
    def _contents(self) -> Contents:
        """The contents with a reproduction, which a report of format 1 does not store."""
        if self.reproduction is None and (diagnosis := _main_diagnosis(self.results)):
            reproduction = reproduction_of(diagnosis, diagnosis.deployment.model)
            return replace(self, reproduction=reproduction)
        return self

    @property
    def _subject(self) -> str:
        """The model and the finding, by which users can tell that the report is theirs."""
        reproduction, finding = self._contents.reproduction, self._contents.finding
        model = reproduction.given.model if reproduction else self.results[0].basis.model
        return f"{model or 'no model named'}: {finding.code if finding else self.title}"

    def review_blocks(self) -> list[b.Block]:
        """Return what the report is about, and the text to read before posting it."""
        blocks: list[b.Block] = [b.Line("Report on", self._subject)]
        if not self.free_text:
            return [*blocks, b.Banner("info", "No free text", "The report has none of your words.")]
        blocks.append(b.Banner("warn", "Read this before you post", _REVIEW_ADVICE))
        for where, text in self.free_text:
            blocks += [b.Small(f"From {where}:"), b.Code(text)]
        return blocks

    def to_bytes(self, ending: str, *, standalone: bool = False) -> bytes:
        """Return the file for an ending such as ".md". Warn if it is too large for GitHub."""
        ending = _ending_of(ending)
        if standalone and ending not in STANDALONE_ENDINGS:
            raise MmlabError(
                f"Only a notebook can carry mmlab. Save an .ipynb or a .zip, not a {ending}, or "
                "leave out standalone."
            )
        data = write_file(self._contents, ending, standalone)
        if data is None:
            raise MmlabError(
                "This report has no such script. A script needs a model, and the one that runs "
                "without a GPU needs a finding that mmlab can calculate. Save a .md instead."
            )
        if warning := size_warning(data):
            warnings.warn(warning, stacklevel=2)
        return data

    def save(self, path: str | os.PathLike[str], *, standalone: bool = False) -> Path:
        """Print the free text, and write the file that the path's ending asks for.

        Saving bug.py also writes bug_no_gpu.py, unless that file exists. With `standalone`, the
        notebook of an .ipynb or a .zip carries mmlab, so it runs where mmlab is not installed.
        """
        ending = _ending_of(path)
        check_writable(path, "report")
        data = self.to_bytes(ending, standalone=standalone)
        if self.free_text:
            print(to_text(self.review_blocks()), file=sys.stderr)
        saved = write_atomically(path, data)
        _tell(f"Saved {saved} ({self._subject})")
        if ending == ".py" and (script := write_file(self._contents, NO_GPU)):
            beside = saved.with_name(saved.stem + NO_GPU)
            if os.path.lexists(beside):
                _tell(f"{beside} exists and was left as it is. To replace it, save to that name.")
            else:
                _tell(f"Saved {write_atomically(beside, script)}")
        return saved

    def __repr__(self) -> str:
        kinds = ", ".join(type(result).__name__ for result in self.results)
        return f"<Report of {self.created} ({kinds}): {self.title}>"

    def _repr_html_(self) -> str:
        return to_html(self.review_blocks())


def _diagnosis_of(result: Result | None) -> Diagnosis | None:
    """Return a diagnosis of the request that a result is about, if it is about one."""
    if isinstance(result, Bisection):
        result = next((run for run in result.runs if run.state != "ok"), result.runs[0])
    elif isinstance(result, WorstCase):
        result = result.fit
    elif isinstance(result, Probe) and result.blames_request and result.deployment:
        return diagnose_case(Case(result.request, result.deployment))
    if isinstance(result, (Trace, Fit, Verification)):
        return diagnose_case(Case(result.request, result.deployment))
    return result if isinstance(result, Diagnosis) else None


def _main_diagnosis(results: Sequence[Result]) -> Diagnosis | None:
    """Return the first diagnosis, or else one of the first request that a result is about."""
    diagnoses_first = sorted(results, key=lambda result: not isinstance(result, Diagnosis))
    with suppress(MmlabError):  # its model is gone, so the report has no script
        return next(filter(None, map(_diagnosis_of, diagnoses_first)), None)
    return None


def _with_figure(result: Result) -> Result:
    with suppress(MmlabError):  # its model is gone, so the report has no figure
        return with_charts(result)
    return result


def _this_machine() -> dict[str, str]:
    versions = {
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
    }
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = public_version(importlib.metadata.version(name))
    return versions


def _flattened(arguments: Sequence[Any]) -> list[Result]:
    results: list[Result] = []
    for argument in arguments:
        results += argument if isinstance(argument, (list, tuple)) else [argument]
    if not results or not all(isinstance(result, Result) for result in results):
        raise MmlabError("A report takes one or more results, such as that of mmlab.diagnose.")
    for kind in map(type, results):
        if kind not in KINDS.values():
            raise MmlabError(f"A report cannot hold a {kind.__name__}. Leave that result out.")
    return results


def _shrunk(result: Result) -> Result:
    if isinstance(result, Probe):  # what a server did cannot be recalculated
        return result
    if diagnosis := _diagnosis_of(result):
        return smallest_case(diagnosis)
    raise MmlabError("shrink only works on diagnoses. Leave the other results out.")


def report(
    *results: Result | Iterable[Result],
    title: str | None = None,
    keep_text: bool = False,
    keep_images: bool = False,
    shrink: bool = False,
) -> Report:
    """Turn results into an attachment for a public bug report, which `.save` writes.

    It holds only values that are known to be harmless, and the text in `.free_text`. The prompt of
    a calculation or a real run becomes neutral text unless `keep_text`, and images become sizes
    unless `keep_images`. `shrink` reduces a diagnosis to the smallest request with its finding.

    >>> diagnosis = mmlab.diagnose(mmlab.sample("guard4-square-image.json"))
    >>> mmlab.report(diagnosis, keep_text=True).free_text
    (FreeText(where='the prompt', text='Is this all right to post?'),)
    >>> mmlab.report(diagnosis).free_text
    ()
    >>> mmlab.report(diagnosis).save("bug.zip").name
    'bug.zip'
    """
    given = _flattened(results)
    publisher = Publisher(keep_images, None if keep_text else PromptWords(given))
    if not keep_text:
        given = [without_text(result) for result in given]
    if shrink:
        given = [_shrunk(result) for result in given]
    diagnosis = _main_diagnosis(given)
    private = [_with_figure(result) for result in given]
    if diagnosis:
        private.append(diagnosis)  # published too, but only for the scripts
    public = publisher.publish(with_pixels(private) if keep_images else private)

    reproduction = None
    if diagnosis and isinstance(published := public[-1], Diagnosis):
        has_public_name = published.deployment.model != LOCAL_MODEL
        model = (published if has_public_name else diagnosis).deployment.model
        reproduction = reproduction_of(published, model)
    if title:
        title = publisher.title(title)
    else:
        finding = reproduction.finding if reproduction else None
        headline = finding.message if finding else public[0].summary
        title = textwrap.shorten(headline, _LONGEST_TITLE, placeholder="…")
    return Report(
        title=title,
        created=datetime.date.today().isoformat(),
        environment=_this_machine(),
        results=public[: len(given)],
        reproduction=reproduction,
        free_text=publisher.free_text,
        has_neutral_text=not keep_text,
    )


def open_report(source: str | os.PathLike[str] | Mapping[str, Any]) -> Report:
    """Open a saved .json, .ipynb or .zip report, with its `.results`. Nothing in it is run.

    >>> bisection = mmlab.open_report(mmlab.sample("hang-bisect.json")).results[0]
    >>> [edge.after for edge in bisection.edges]
    ['0.8.4', '0.10.1']
    """
    if isinstance(source, Mapping):
        return Report(**vars(from_json(dict(source), "The data")))
    return Report(**vars(read_report(source)))
