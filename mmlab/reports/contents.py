"""What a report holds, and its versioned JSON form."""

import base64
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mmlab.analysis.diagnose import Diagnosis
from mmlab.core import storage
from mmlab.core.errors import MmlabError, clip
from mmlab.core.result import Result, as_recorded
from mmlab.reports import kept_images
from mmlab.reports.allowed import FIELDS
from mmlab.reports.reproduction import Reproduction
from mmlab.show.catalogue import blocks_of

FORMAT_VERSION = 2
_FIRST_VERSION = 1  # each image stood in full wherever it was used, and no reproduction was stored


@dataclass(frozen=True)
class Contents:
    title: str
    created: str
    environment: dict[str, str]  # of the machine that wrote the report, not of the server
    results: tuple[Result, ...]
    reproduction: Reproduction | None = None

    @property
    def diagnosis(self) -> Diagnosis | None:
        return next((each for each in self.results if isinstance(each, Diagnosis)), None)


def to_json(contents: Contents, holds_images: bool = True) -> bytes:
    """Without `holds_images`, the images are files beside this one."""
    (results, reproduction), files = kept_images.take_out((contents.results, contents.reproduction))
    body = {
        "title": contents.title,
        "created": contents.created,
        "environment": contents.environment,
        "results": [{"kind": type(each).__name__, "value": each} for each in results],
        "reproduction": reproduction,
        "images": {
            name: base64.b64encode(data).decode() if holds_images else None
            for name, data in files.items()
        },
    }
    return storage.dump("report", FORMAT_VERSION, body)


def _class_of(kind: str, where: object) -> type[Result]:
    """A file can name only a result that the allow-list has."""
    for module, _, name in (each.rpartition(".") for each in FIELDS):
        if name == kind:
            found: type = getattr(importlib.import_module(f"mmlab.{module}"), name)
            if issubclass(found, Result):
                return found
    raise MmlabError(f"{where} holds a result of the unknown kind {clip(kind)}. Upgrade mmlab.")


def from_json(
    document: Any, where: object, read_beside: Callable[[str], bytes] | None = None
) -> Contents:
    is_first = isinstance(document, dict) and document.get("version") == _FIRST_VERSION
    document = storage.check_format(
        document, "report", _FIRST_VERSION if is_first else FORMAT_VERSION, where
    )

    def field(hint: Any, name: str) -> Any:
        return storage.restore(hint, document.get(name), where)

    images = field(dict[str, str | None] | None, "images") or {}

    def read_image(name: str) -> bytes:
        data = images[name]
        if data is None and read_beside and kept_images.is_file_name(name):
            return read_beside(name)
        if data is None:
            raise MmlabError(f"{where} lacks its image {clip(name)}. Open the whole .zip instead.")
        return base64.b64decode(data)

    results = tuple(
        as_recorded(
            storage.restore(_class_of(str(entry.get("kind")), where), entry.get("value"), where)
        )
        for entry in field(tuple[dict[str, Any], ...], "results")
    )
    reproduction = None if is_first else field(Reproduction | None, "reproduction")
    with storage.undamaged(where):
        results, reproduction = kept_images.put_back((results, reproduction), read_image)
        for result in results:
            blocks_of(result)  # fields of the right types can still contradict each other
    environment = field(dict[str, str], "environment")
    return Contents(field(str, "title"), field(str, "created"), environment, results, reproduction)
