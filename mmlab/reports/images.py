"""The images that a report keeps: each is stripped of its metadata, and stored once."""

import hashlib
import io
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

import PIL.Image

from mmlab.core.errors import MmlabError
from mmlab.core.media import DAMAGED, Clip, Image, open_picture, to_rgb
from mmlab.core.result import rewrite

T = TypeVar("T")
_ORIENTATION = 0x0112
_PNG_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"gAMA", b"cHRM", b"sRGB", b"pHYs")
_JPEG_SCAN, _JPEG_COMMENT = 0xDA, 0xFE
_JPEG_NOTES = {*range(0xE1, 0xF0), _JPEG_COMMENT} - {0xEE}  # APP14 says how colours are encoded


def _png(data: bytes) -> Iterator[bytes]:
    yield data[:8]
    at, kind = 8, b""
    while kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind in _PNG_CHUNKS:
            yield data[at : at + length + 12]
        at += length + 12


def _jpeg(data: bytes, exif: bytes) -> Iterator[bytes]:
    yield data[:2]
    if exif:
        yield struct.pack(">2sH", b"\xff\xe1", len(exif) + 2) + exif
    at = 2
    while data[at + 1] != _JPEG_SCAN:
        _, marker, length = struct.unpack_from(">BBH", data, at)
        if marker not in _JPEG_NOTES:
            yield data[at : at + length + 2]
        at += length + 2
    # Phones append depth maps and short videos after the picture's end.
    yield b"".join(data[at:].partition(b"\xff\xd9")[:2])


def without_metadata(data: bytes) -> bytes:
    """Return an image file with only its pixels and orientation.

    JPEG and PNG files are not re-encoded. Other formats become PNG.
    """
    try:
        with open_picture(data) as file:
            orientation, exif = file.getexif().get(_ORIENTATION, 1), PIL.Image.Exif()
            exif[_ORIENTATION] = orientation
            kept = exif.tobytes() if orientation != 1 and file.format != "TIFF" else b""
            if file.format in ("JPEG", "MPO"):
                return b"".join(_jpeg(data, kept))
            if file.format == "PNG" and not kept:
                return b"".join(_png(data))
            picture, buffer = to_rgb(file), io.BytesIO()
            picture.info = {}
            picture.save(buffer, "PNG", exif=kept)
            return buffer.getvalue()
    except (*DAMAGED, struct.error, IndexError) as error:
        raise MmlabError(
            "An image is damaged, so its metadata cannot be removed. Leave keep_images off."
        ) from error


def with_pixels(value: T) -> T:
    """Return the value with each image's file read into it."""

    def embed(image: Any) -> Any:
        try:
            return image.embedded() if isinstance(image, Image) else image
        except OSError as error:
            raise MmlabError(f"Cannot read {image.name} to keep it: {error.strerror}.") from error

    return rewrite(value, embed)


def file_name(data: bytes) -> str:
    ending = "png" if data.startswith(b"\x89PNG") else "jpeg"
    return f"image-{hashlib.sha256(data).hexdigest()[:12]}.{ending}"


def is_file_name(name: str) -> bool:
    return bool(re.fullmatch(r"image-[0-9a-f]{12}\.(?:png|jpeg)", name))


def take_out(value: T) -> tuple[T, dict[str, bytes]]:
    """Return the value with a file name in place of each image's data, and those files."""
    files: dict[str, bytes] = {}
    name_of = cache(file_name)

    def detach(image: Any) -> Any:
        if not isinstance(image, Image) or not image.data:
            return image
        files[name_of(image.data)] = image.data
        return replace(image, data=b"", path=name_of(image.data))

    return rewrite(value, detach), files


def put_back(value: T, read: Callable[[str], bytes]) -> T:
    """Undo `take_out`. No path is left, so a stranger's report cannot point at a local file."""
    read = cache(read)

    def attach(medium: Any) -> Any:
        if isinstance(medium, Image) and medium.path:
            return replace(medium, data=read(medium.path), path="")
        return replace(medium, path="") if isinstance(medium, Clip) else medium

    return rewrite(value, attach)


def without_pixels(value: T) -> T:
    """Return the value with only the size of each image."""
    return put_back(take_out(value)[0], lambda name: b"")
