"""What a report holds, and how it is stored as JSON and read back."""

import base64
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from mmlab.analysis.bisect import Bisection
from mmlab.analysis.budget import Fit
from mmlab.analysis.budget_map import BudgetMap
from mmlab.analysis.cost import Comparison, Costs
from mmlab.analysis.diagnose import Diagnosis
from mmlab.analysis.matrix import Matrix
from mmlab.analysis.memory import Memory
from mmlab.analysis.newline_grid import NewlineGrid
from mmlab.analysis.scan import Scan
from mmlab.analysis.verify import Verification
from mmlab.analysis.worst_case import WorstCase
from mmlab.core import limits, storage
from mmlab.core.errors import MmlabError, clip
from mmlab.core.finding import Finding
from mmlab.core.result import Result, as_recorded
from mmlab.core.trace import Trace
from mmlab.generate.advice import Recommendation
from mmlab.generate.engines.base import Generation
from mmlab.generate.explain.result import Explanation
from mmlab.generate.growth import Growth
from mmlab.generate.guard import Classification, Classifications
from mmlab.generate.id_comparison import IdComparison
from mmlab.generate.inspection import Inspection
from mmlab.generate.outputs import Outputs
from mmlab.generate.probe.probe import Probe
from mmlab.generate.sweep import Sweep
from mmlab.generate.triage import Triage
from mmlab.read.text import parse_value, read_text
from mmlab.reports import images
from mmlab.reports.free_text import FreeText, stored_free_text
from mmlab.reports.migration import add_findings, with_current_fields
from mmlab.reports.reproduction import Reproduction
from mmlab.show.catalogue import blocks_of

FORMAT_VERSION = 3
NOTEBOOK_DATA = "DATA = {!r}  # noqa: E501"  # the cell in which a notebook holds its report
# The results that a report can hold. A stored file names them by class.
KINDS: dict[str, type[Result]] = {
    kind.__name__: kind
    for kind in (
        *(Diagnosis, Trace, Fit, BudgetMap, Scan, Memory, WorstCase, Verification, Bisection),
        Probe,
        *(Costs, Comparison, NewlineGrid, Matrix, Generation, Sweep, Recommendation, Triage),
        *(Inspection, Explanation),
        *(Outputs, Classification, Classifications, IdComparison, Growth),
    )
}


@dataclass(frozen=True)
class Contents:
    title: str
    created: str
    environment: dict[str, str]  # of the machine that wrote the report, not of the server
    results: tuple[Result, ...]
    reproduction: Reproduction | None = None
    free_text: tuple[FreeText, ...] = ()  # each text of the user's that the report publishes
    has_neutral_text: bool = False

    @property
    def diagnosis(self) -> Diagnosis | None:
        return next((result for result in self.results if isinstance(result, Diagnosis)), None)

    @property
    def finding(self) -> Finding | None:
        """The finding that the title, the scripts and the control are about."""
        return self.reproduction.finding if self.reproduction else None


def to_json(contents: Contents, embeds_images: bool = True) -> bytes:
    """Return the .json file. Without `embeds_images`, the images are files beside it."""
    (results, reproduction), files = images.take_out((contents.results, contents.reproduction))
    body = {
        "title": contents.title,
        "created": contents.created,
        "environment": contents.environment,
        "results": [{"kind": type(result).__name__, "value": result} for result in results],
        "reproduction": reproduction,
        "free_text": contents.free_text,
        "has_neutral_text": contents.has_neutral_text,
        "images": {
            name: base64.b64encode(data).decode() if embeds_images else None
            for name, data in files.items()
        },
    }
    return storage.dump("report", FORMAT_VERSION, body)


def _restore_result(entry: dict[str, Any], is_current: bool, where: object) -> Result:
    kind, value = str(entry.get("kind")), entry.get("value")
    if kind not in KINDS:
        raise MmlabError(f"{where} has a result of the unknown kind {clip(kind)}. Upgrade mmlab.")
    if is_current:
        result: Result = storage.restore(KINDS[kind], value, where)
    else:
        result = add_findings(storage.restore(KINDS[kind], with_current_fields(kind, value), where))
    return as_recorded(result)


def from_json(
    document: Any, where: object, read_beside: Callable[[str], bytes] | None = None
) -> Contents:
    """Return the contents of a parsed .json file of any version."""
    document = storage.check_format(document, "report", FORMAT_VERSION, where)
    is_current = document["version"] == FORMAT_VERSION

    def field(hint: Any, name: str) -> Any:
        return storage.restore(hint, document.get(name), where)

    image_files = field(dict[str, str | None] | None, "images") or {}

    def read_image(name: str) -> bytes:
        if image_files[name] is not None:
            return base64.b64decode(image_files[name])
        if read_beside and images.is_file_name(name):
            return read_beside(name)
        raise MmlabError(f"{where} lacks its image {clip(name)}. Open the whole .zip instead.")

    with storage.undamaged(where):
        entries = field(tuple[dict[str, Any], ...], "results")
        results = tuple(_restore_result(entry, is_current, where) for entry in entries)
        reproduction = field(Reproduction | None, "reproduction")
        if not is_current:
            reproduction = add_findings(reproduction)
        results, reproduction = images.put_back((results, reproduction), read_image)
        for result in results:
            blocks_of(result)  # fields of the right types can still contradict each other
    return Contents(
        field(str, "title"),
        field(str, "created"),
        field(dict[str, str], "environment"),
        results,
        reproduction,
        field(tuple[FreeText, ...], "free_text") if is_current else stored_free_text(results),
        is_current and field(bool, "has_neutral_text"),
    )


def _read_zip(path: Path) -> Contents:
    try:
        with ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > limits.FILE_BYTES:
                raise MmlabError(f"{path} unpacks to over {limits.FILE_BYTES >> 20} MiB.")
            document = parse_value(archive.read("report.json").decode(), str(path))
            return from_json(document, path, archive.read)
    except (OSError, KeyError, ValueError, RuntimeError, EOFError, BadZipFile, zlib.error) as error:
        raise MmlabError(f"{path} is not a zipped mmlab report: {error}") from error


def _from_notebook(notebook: dict[str, Any], where: object) -> Any:
    prefix, _, suffix = NOTEBOOK_DATA.partition("{!r}")
    with storage.undamaged(where):
        for cell in notebook["cells"]:
            source = "".join(cell["source"])
            if source.startswith(prefix):
                # With images, the literal is too long for Python's own parser.
                escaped = source.removeprefix(prefix).removesuffix(suffix)[1:-1]
                return parse_value(escaped.encode().decode("unicode_escape"), str(where))
    raise MmlabError(f"{where} is a notebook, but not an mmlab report.")


def read_report(source: str | os.PathLike[str]) -> Contents:
    """Return the contents of a .json, .ipynb or .zip report."""
    path = Path(source).expanduser()

    def read_beside(name: str) -> bytes:
        if not path.with_name(name).is_file():
            raise MmlabError(f"{source} lacks its image {name}. Open the whole .zip instead.")
        return path.with_name(name).read_bytes()

    if path.suffix.lower() == ".zip":
        return _read_zip(path)
    document = parse_value(read_text(source), str(source))
    if isinstance(document, dict) and "cells" in document:
        document = _from_notebook(document, source)
    return from_json(document, source, read_beside)
