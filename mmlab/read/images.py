"""Reads images in any form that users have them. Sizes come from the header alone."""

import base64
import io
import numbers
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import PIL.Image

from mmlab.core import limits
from mmlab.core.errors import MmlabError, clip
from mmlab.core.media import DAMAGED, Image, open_picture, to_png, to_rgb
from mmlab.core.messages import say
from mmlab.core.storage import remember_input

ELIDED = re.compile(r"\.\.\.|[…<{$]")  # in base64 that was shortened for a paste
_SIZE = re.compile(r"\s*(\d{1,12})\s*[x×*]\s*(\d{1,12})\s*(?:px)?\s*", re.IGNORECASE)
_ORIENTATION = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)


def _is_rotated(file: PIL.Image.Image) -> bool:
    with warnings.catch_warnings(action="ignore"):
        try:
            # PNG's own getexif decodes every pixel in search of a late EXIF chunk.
            is_turned = PIL.Image.Image.getexif(file).get(_ORIENTATION) in _QUARTER_TURNS
        except DAMAGED:
            return False
    return is_turned and file.format != "TIFF"  # Pillow turns a TIFF as it opens it


def _from_header(source: bytes | str, name: str) -> Image:
    try:
        with open_picture(source) as file:
            image = Image(file.width, file.height, _is_rotated(file), name)
    except PIL.Image.DecompressionBombError as error:
        raise MmlabError(say("read.too-many-pixels", name=name)) from error
    except (FileNotFoundError, IsADirectoryError) as error:
        raise MmlabError(say("read.no-image-file", source=clip(source))) from error
    except PermissionError as error:
        raise MmlabError(say("read.no-permission", name=name)) from error
    except DAMAGED as error:
        raise MmlabError(say("read.unreadable-image", name=name)) from error
    if isinstance(source, bytes):
        return replace(image, data=source)
    remember_input(source)
    return replace(image, path=source)


def _is_complete(head: bytes, tail: bytes, size: int) -> bool:
    """Return whether a file ends where its format says that it should."""
    if head.startswith(b"\xff\xd8"):
        return b"\xff\xd9" in tail
    if head.startswith(b"\x89PNG"):
        return b"IEND" in tail
    if head.startswith(b"RIFF"):
        return int.from_bytes(head[4:8], "little") + 8 == size
    if head.startswith(b"BM"):
        return int.from_bytes(head[2:6], "little") == size
    return False


def why_undecodable(image: Image) -> str | None:
    """Return Pillow's error for a truncated image. A file that is complete is not decoded."""
    if not image.has_pixels:
        return None
    try:
        with io.BytesIO(image.data) if image.data else open(image.path, "rb") as file:
            head, size = file.read(8), file.seek(0, os.SEEK_END)
            file.seek(max(0, size - 16))
            if _is_complete(head, file.read(), size):
                return None
        with open_picture(image.data or image.path) as picture:
            picture.draft(None, (64, 64))
            picture.load()
            if picture.format == "GIF":  # a later frame may be the one that is cut
                picture.seek(picture.n_frames - 1)
                picture.load()
    except (*DAMAGED, IndexError) as error:
        return str(error)
    return None


def is_count(value: object, most: int) -> bool:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_whole and 1 <= value <= most  # type: ignore[operator]


def _from_size(width: Any, height: Any) -> Image:
    if not is_count(width, limits.IMAGE_SIDE) or not is_count(height, limits.IMAGE_SIDE):
        size = f"{clip(width)}×{clip(height)}"
        raise MmlabError(say("read.bad-image-size", size=size, most=limits.IMAGE_SIDE))
    return Image(int(width), int(height))


def decode_base64(text: str, modality: str) -> bytes:
    try:
        return base64.b64decode(text + "==")
    except ValueError as error:
        raise MmlabError(say("read.bad-base64", modality=modality)) from error


def _from_data_url(url: str) -> Image:
    elided = ELIDED.search(url)
    if not elided:
        return _from_header(decode_base64(url.partition(",")[2], "image"), "inline image")
    start = url[: elided.start()].partition(",")[2]
    try:  # the header may be there all the same
        header = decode_base64(start[: len(start) // 4 * 4], "image")
        return replace(_from_header(header, "inline image"), data=b"")
    except MmlabError:
        return Image()


def is_size(value: object, dimensions: int = 2) -> bool:
    return (
        isinstance(value, (tuple, list))
        and len(value) == dimensions
        and all(isinstance(side, numbers.Number) for side in value)
    )


def read_image(source: Any) -> Image:
    """Read a size, a path, a data URL, bytes or a Pillow image. A web URL is not fetched."""
    if isinstance(source, Image):
        return source
    if is_size(source):
        return _from_size(*source)
    if isinstance(source, PIL.Image.Image):
        if filename := getattr(source, "filename", ""):
            remember_input(os.fsdecode(filename))
        return replace(_from_size(*source.size), data=to_png(to_rgb(source)))
    if isinstance(source, (bytes, bytearray, memoryview)):
        return _from_header(bytes(source), "uploaded image")
    if isinstance(source, str):
        if size := _SIZE.fullmatch(source):
            return _from_size(int(size[1]), int(size[2]))
        if source.startswith("data:"):
            return _from_data_url(source)
        if source.lower().startswith(("http://", "https://")):
            return Image(url=source)
        if source.startswith("file://"):
            path = source.removeprefix("file://")
            if os.path.isfile(path):
                return replace(read_image(path), url=source)
            return Image(name=os.path.basename(path), url=source)  # it is on the server
    if isinstance(source, (str, os.PathLike)):
        path = os.path.expanduser(source)
        return _from_header(path, os.path.basename(path))
    raise MmlabError(say("read.not-an-image", source=clip(source)))


def listed(sources: Any) -> Sequence[Any]:
    """Return none, one or several media as a list. A size is one medium."""
    if sources is None:
        return []
    if is_size(sources) or is_size(sources, dimensions=3) or not isinstance(sources, (list, tuple)):
        return [sources]
    check_media_count(len(sources))
    return sources


def read_images(sources: Any) -> tuple[Image, ...]:
    return tuple(map(read_image, listed(sources)))


def check_media_count(count: int) -> None:
    if count > limits.IMAGES_A_REQUEST:
        raise MmlabError(say("read.too-many-media", count=count, most=limits.IMAGES_A_REQUEST))
