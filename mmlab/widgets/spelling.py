"""A request or an image as an argument of a call.

A photo that exists only in memory is saved beside the notebook, so that copied code finds it.
"""

import os
import re
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from mmlab.core.errors import MmlabError
from mmlab.core.facts import shipped
from mmlab.core.media import Image, open_picture
from mmlab.core.request import Part, Request
from mmlab.core.storage import write_atomically
from mmlab.read.images import read_image
from mmlab.read.request import read_request
from mmlab.show import python_source
from mmlab.widgets.call import Call, Named, api, value_of

FOLDER = "mmlab-inputs"
_INLINE_BYTES = 200


def _folder() -> Path:
    if not os.access(".", os.W_OK):
        raise MmlabError(f"Photos are kept in {FOLDER}/, and this folder is read-only. Give paths.")
    folder = Path(FOLDER)
    folder.mkdir(exist_ok=True)
    (folder / ".gitignore").write_text("*\n")
    return folder


def keep(name: str, data: bytes) -> str:
    """Save these bytes beside the notebook without overwriting a file, and return the path."""
    stem, ending = os.path.splitext(re.sub(r"[^\w. -]", "_", name)[-100:].lstrip("."))
    folder = _folder()
    paths = (folder / f"{stem}{f'-{n}' if n > 1 else ''}{ending}" for n in count(1))
    path = next(path for path in paths if not path.exists() or path.read_bytes() == data)
    if not path.exists():
        write_atomically(path, data)
    return path.as_posix()


def version_of(path: str) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except OSError as error:
        raise MmlabError(f"{path} is gone. Give the photo again.") from error
    return status.st_mtime_ns, status.st_size


def is_sample(image: Image) -> bool:
    return Path(image.path).is_relative_to(shipped("data"))


def on_disk(image: Image) -> Image:
    """Return the image, saved to a file first if it is only in memory."""
    if not image.data:
        return image
    with open_picture(image.data) as file:
        return read_image(keep(f"image.{file.format.lower()}", image.data))


def image_literal(image: Image) -> Any:
    """Return the image's path, size or URL."""
    if 0 < len(image.data) <= _INLINE_BYTES:
        return image.data_url()
    if is_sample(image):
        return api("sample", image.name)
    if image.has_pixels:
        path = on_disk(image).path
        return Named(python_source.literal(path), path, version=version_of(path))
    return image.size if image.known else image.url or None


def _part(part: Part, written: Any) -> Any:
    if not part.image:
        return part.text if part.kind == "text" else written
    source = written["image_url"]["url"]
    return source if isinstance(source, (tuple, Call)) else {"image": source}


def _outline(request: Request) -> Request:
    return request.map_images(lambda image: Image(*image.size, image.rotated))


def literal(request: Request, named: str = "explorer.editor.request()") -> Any:
    """Return the shortest literal that reads back as this request, or else the code `named`."""
    request = replace(request, model=None)
    body: Any = request.body(image_literal)
    for message, written in zip(request.messages, body.get("messages", ()), strict=True):
        written["content"] = list(map(_part, message.parts, written["content"]))
    if request.messages and not request.options:
        body = body["messages"]
    try:
        is_faithful = _outline(read_request(value_of(body))) == _outline(request)
    except MmlabError:
        is_faithful = False
    return body if is_faithful else Named(named, request)
