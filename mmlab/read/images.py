"""Images in any form that users have them. Sizes come from the header alone."""

import base64
import binascii
import contextlib
import io
import numbers
import os
import re
import warnings
from dataclasses import replace
from typing import Any

import PIL.Image
import PIL.ImageOps

from mmlab.core import limits
from mmlab.core.errors import MmlabError, clip
from mmlab.core.media import DAMAGED, Image, open_picture, to_png, to_rgb
from mmlab.core.storage import remember_input

_SIZE = re.compile(r"\s*(\d{1,12})\s*[x×*]\s*(\d{1,12})\s*(?:px)?\s*", re.IGNORECASE)
_ELIDED = re.compile(r"\.\.\.|[…<{$]")
_ENDINGS = {b"\xff\xd8": b"\xff\xd9", b"\x89P": b"IEND"}  # by a file's first bytes
_ORIENTATION = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)


def _is_rotated(file: PIL.Image.Image) -> bool:
    # PNG's own getexif decodes every pixel in search of a late EXIF chunk.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            turned = PIL.Image.Image.getexif(file).get(_ORIENTATION) in _QUARTER_TURNS
        except DAMAGED:
            return False
    return turned and file.format != "TIFF"  # Pillow turns a TIFF as it opens it


def _from_header(source: bytes | str, name: str) -> Image:
    try:
        with open_picture(source) as file:
            image = Image(file.width, file.height, _is_rotated(file), name)
    except PIL.Image.DecompressionBombError as error:
        raise MmlabError(
            f"{name} has more pixels than Pillow opens, in vLLM too. Scale it down. ({error})"
        ) from error
    except (FileNotFoundError, IsADirectoryError) as error:
        raise MmlabError(
            f"{clip(source)} is neither an image file nor a size. Write a size as 4000x3000."
        ) from error
    except PermissionError as error:
        raise MmlabError(f"Cannot read {name}: permission denied.") from error
    except DAMAGED as error:
        raise MmlabError(
            f"{name} is not an image that Pillow can read. Save it as PNG or JPEG."
        ) from error
    if isinstance(source, bytes):
        return replace(image, data=source)
    remember_input(source)
    return replace(image, path=source)


def why_undecodable(image: Image) -> str | None:
    """Pillow's reason, for a JPEG or PNG that is cut short. One that ends well is not decoded."""
    if not image.has_pixels:
        return None
    try:
        with io.BytesIO(image.data) if image.data else open(image.path, "rb") as file:
            ending = _ENDINGS.get(file.read(2))
            file.seek(max(0, file.seek(0, os.SEEK_END) - 16))
            if ending is None or ending in file.read():
                return None
        image.pixels(within=64)  # phones put more after a photo's end
    except (OSError, MmlabError) as error:
        return str(error.__cause__ or error)
    return None


def _from_size(width: Any, height: Any) -> Image:
    for side in (width, height):
        whole = isinstance(side, numbers.Integral) and not isinstance(side, bool)
        if not whole or not 1 <= side <= limits.IMAGE_SIDE:
            raise MmlabError(
                f"{clip(width)}×{clip(height)} is not an image size: width and height are whole "
                f"numbers from 1 to {limits.IMAGE_SIDE:,}."
            )
    return Image(int(width), int(height))


def _from_data_url(url: str) -> Image:
    if elided := _ELIDED.search(url):  # the header may be there all the same
        with contextlib.suppress(MmlabError):
            start = url[: elided.start()]
            start = start[: len(start) - len(start.partition(",")[2]) % 4]
            return replace(_from_data_url(start), data=b"")
        return Image()
    try:
        data = base64.b64decode(url.partition(",")[2] + "==")
    except (binascii.Error, ValueError) as error:
        raise MmlabError("An image's data URL is not valid base64. Paste all of it.") from error
    return _from_header(data, "inline image")


def is_size(value: object) -> bool:
    return (
        isinstance(value, (tuple, list))
        and len(value) == 2
        and all(isinstance(side, numbers.Number) for side in value)
    )


def read_image(source: Any) -> Image:
    """A size, a path, a data URL, bytes or a Pillow image. A web address is never fetched here."""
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
        if source.startswith("file://") and os.path.isfile(source[7:]):
            return replace(read_image(source[7:]), url=source)
        if source.startswith("file://"):  # it lies on the server
            return Image(name=os.path.basename(source), url=source)
    if isinstance(source, (str, os.PathLike)):
        path = os.path.expanduser(source)
        return _from_header(path, os.path.basename(path))
    raise MmlabError(
        f"{clip(source)} is not an image. Give a (width, height), a path or a Pillow image."
    )


def read_images(sources: Any) -> tuple[Image, ...]:
    """One image or several."""
    if sources is None:
        return ()
    if is_size(sources) or not isinstance(sources, (list, tuple)):
        sources = [sources]
    check_image_count(len(sources))
    return tuple(read_image(source) for source in sources)


def check_image_count(count: int) -> None:
    if count > limits.IMAGES_A_REQUEST:
        raise MmlabError(
            f"{count:,} images are over the limit of {limits.IMAGES_A_REQUEST:,} a request. "
            "For a dataset, use mmlab scan."
        )
