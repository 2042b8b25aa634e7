"""A request or an image as an argument of a call.

A photo that exists only in memory is saved beside the notebook, so that copied code finds it.
"""

import io
import os
import re
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import PIL.Image

from mmlab.core.errors import MmlabError
from mmlab.core.facts import shipped
from mmlab.core.media import Image, Medium, open_picture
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
        raise MmlabError(
            f"Uploads are kept in {FOLDER}/, and this folder is read-only. Give paths."
        )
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
        raise MmlabError(f"{path} is gone. Remove it, or add it again.") from error
    return status.st_mtime_ns, status.st_size


def is_sample(medium: Medium) -> bool:
    return Path(medium.path).is_relative_to(shipped("data"))


def is_placeholder(medium: Medium) -> bool:
    """Return whether a medium is an example, a bare size, or a few bytes that stand for a size."""
    return is_sample(medium) or not (medium.path or len(medium.data) > _INLINE_BYTES)


def to_jpeg(picture: PIL.Image.Image) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def on_disk(image: Image) -> Image:
    """Return the image, saved to a file first if it is only in memory."""
    if not image.data:
        return image
    with open_picture(image.data) as file:
        return read_image(keep(f"image.{file.format.lower()}", image.data))


def _path_literal(path: str) -> Named:
    return Named(python_source.literal(path), path, version=version_of(path))


def medium_literal(medium: Medium) -> Any:
    """Return the medium's path, size or URL."""
    if not isinstance(medium, Image):
        if medium.data:
            return medium.data_url()
        return _path_literal(medium.path) if medium.path else medium.spelled
    if 0 < len(medium.data) <= _INLINE_BYTES:
        return medium.data_url()
    if is_sample(medium):
        return api("sample", medium.name)
    if medium.has_pixels:
        return _path_literal(on_disk(medium).path)
    return medium.size if medium.known else medium.url or None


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
    body: Any = request.body(medium_literal, medium_literal)
    for message, written in zip(request.messages, body.get("messages", ()), strict=True):
        written["content"] = list(map(_part, message.parts, written["content"]))
    if request.messages and not request.options:
        body = body["messages"]
    try:
        is_faithful = _outline(read_request(value_of(body))) == _outline(request)
    except MmlabError:
        is_faithful = False
    return body if is_faithful else Named(named, request)
