"""Streams the items of a folder of media, or of a JSON Lines file of requests."""

import os
import re
from collections.abc import Callable, Iterator

from mmlab.core.errors import MmlabError, NotCovered
from mmlab.core.media import Medium
from mmlab.core.messages import counted, say
from mmlab.core.request import Request
from mmlab.core.storage import remember_input
from mmlab.read.media import READERS, modality_of
from mmlab.read.request import read_request
from mmlab.read.text import IMAGE_ENDING, read_records

Entry = tuple[str, Medium | Request | MmlabError]
_IMAGE_NAME = re.compile(f"{IMAGE_ENDING}$")
_NOT_MEDIA = re.compile(
    r"(?i)^\.|^(?:readme|license|makefile|thumbs\.db)$"
    r"|\.(?:txt|md|rst|jsonl?|[ct]sv|xml|xmp|ya?ml|toml|ini|html?|log|py|ipynb|sh|srt|vtt)$"
)


class SkippedFiles:
    """Counts the files of a folder that are obviously not media."""

    def __init__(self) -> None:
        self._count, self._example = 0, ""

    def add(self, name: str) -> None:
        self._count += 1
        self._example = self._example or name

    @property
    def note(self) -> str:
        if not self._count:
            return ""
        return say("read.files-skipped", files=counted(self._count, "file"), name=self._example)


def _is_media_name(name: str) -> bool:
    return bool(_IMAGE_NAME.search(name)) or modality_of(f"./{name}") != "image"


def _read_file(path: str, name: str) -> Medium | MmlabError:
    """Read a medium. A file whose name does not say that it is one is not blamed for failing."""
    is_media = _is_media_name(name)
    if not os.path.isfile(path):  # such as a pipe, or a link to a folder
        message = say("read.not-a-plain-file")
        return MmlabError(message) if is_media else NotCovered(message)
    try:
        if is_media:
            modality = modality_of(f"./{name}")
        else:
            with open(path, "rb") as file:
                modality = modality_of(file.read(16))
        return READERS[modality](os.path.abspath(path))
    except OSError:
        return MmlabError(say("read.no-permission", name=name))
    except MmlabError as error:
        return error if is_media else NotCovered(say("read.unknown-file"))


def _read_folder(folder: str, prefix: str, on_skip: Callable[[str], object]) -> Iterator[Entry]:
    """Yield in the file system's order, since sorting would hold every name in memory."""
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                    yield from _read_folder(entry.path, f"{prefix}{entry.name}/", on_skip)
                elif _NOT_MEDIA.search(entry.name):
                    on_skip(prefix + entry.name)
                else:
                    yield prefix + entry.name, _read_file(entry.path, entry.name)
    except OSError as error:
        yield prefix or folder, MmlabError(say("read.cannot-list", reason=error.strerror))


def _read_row(value: object) -> Request | MmlabError:
    if isinstance(value, MmlabError):
        return value
    if isinstance(value, str):
        return MmlabError(say("read.row-is-text"))
    if isinstance(value, dict):  # these name the row, and are not sent
        value = {key: item for key, item in value.items() if key not in ("custom_id", "id")}
    try:
        return read_request(value)
    except MmlabError as error:
        return error


def row_name(row: object, place: str) -> str:
    """Return the id that a row gives itself, or else its place in the file."""
    if not isinstance(row, dict):
        return place
    inner = (row.get(key) for key in ("body", "request", "extra_body"))
    body = next((value for value in inner if isinstance(value, dict)), {})
    names = (row.get("custom_id"), row.get("request_id"), body.get("request_id"), row.get("id"))
    return next((str(name) for name in names if name not in (None, "")), place)


def _read_requests(path: str) -> Iterator[Entry]:
    for place, value in read_records(path):
        yield row_name(value, place), _read_row(value)


def holds_requests(source: str | os.PathLike[str]) -> bool:
    """Return whether a dataset is a file of requests, and not a folder or one medium."""
    path = os.path.expanduser(source)
    is_medium = _is_media_name(os.path.basename(path)) and os.path.isfile(path)
    return not is_medium and not os.path.isdir(path)


def read_dataset(
    source: str | os.PathLike[str], on_skip: Callable[[str], object] = lambda name: None
) -> Iterator[Entry]:
    """Yield (name, item), where an item that cannot be read is its MmlabError.

    `on_skip` gets the name of each file that is obviously no medium, such as a .txt file.
    """
    path = os.path.expanduser(source)
    if holds_requests(path):
        return _read_requests(path)
    if os.path.isdir(path):
        remember_input(path)
        return _read_folder(path, "", on_skip)
    name = os.path.basename(path)
    return iter([(name, _read_file(path, name))])
