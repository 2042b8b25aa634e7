"""The items of a folder of images and videos, or of a JSON Lines file of requests, streamed."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from mmlab.core.errors import MmlabError
from mmlab.core.media import Medium
from mmlab.core.request import Request
from mmlab.core.storage import remember_input
from mmlab.read.clips import VIDEO_NAME, read_medium
from mmlab.read.request import read_request
from mmlab.read.text import read_records

Entry = tuple[str, Medium | Request | MmlabError]
_IMAGE_NAME = re.compile(r"(?i)\.(?:jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|heic|ppm)$")


def _is_medium(name: str) -> bool:
    return bool(_IMAGE_NAME.search(name) or VIDEO_NAME.search(name))


def _image_files(folder: str, prefix: str = "") -> Iterator[Entry]:
    """In the file system's order: sorting would hold every name in memory."""
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith("."):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    yield from _image_files(entry.path, f"{prefix}{entry.name}/")
                elif _is_medium(entry.name):
                    yield prefix + entry.name, _image(entry.path)
    except OSError as error:
        yield prefix or folder, MmlabError(f"Cannot list the folder: {error.strerror}.")


def _image(path: str) -> Medium | MmlabError:
    if not os.path.isfile(path):
        return MmlabError("It is not a plain file.")
    try:
        return read_medium(Path(path))
    except MmlabError as error:
        return error


def _requests(path: str) -> Iterator[Entry]:
    for place, value in read_records(path):
        label = value.get("custom_id") if isinstance(value, dict) else None
        try:
            if isinstance(value, MmlabError):
                raise value
            if isinstance(value, str):
                raise MmlabError("A line holds a request body or a list of messages.")
            yield str(label or place), read_request(value)
        except MmlabError as error:
            yield str(label or place), error


def read_dataset(source: str | os.PathLike[str]) -> Iterator[Entry]:
    """(name, item). An item that cannot be read is its MmlabError."""
    path = os.path.expanduser(source)
    if os.path.isdir(path):
        remember_input(path)
        return _image_files(path)
    if _is_medium(path) and os.path.isfile(path):
        return iter([(os.path.basename(path), _image(path))])
    return _requests(path)
