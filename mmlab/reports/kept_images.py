"""The images that a report keeps. Each is stored once, under a name made from its bytes."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from mmlab.core.media import Clip, Image
from mmlab.core.result import rewrite

T = TypeVar("T")


def file_name(data: bytes) -> str:
    ending = "png" if data.startswith(b"\x89PNG") else "jpeg"
    return f"image-{hashlib.sha256(data).hexdigest()[:12]}.{ending}"


def is_file_name(name: str) -> bool:
    return bool(re.fullmatch(r"image-[0-9a-f]{12}\.(?:png|jpeg)", name))


def take_out(value: T) -> tuple[T, dict[str, bytes]]:
    """The value with a name in each image's `path`, and the files by those names."""
    files: dict[str, bytes] = {}
    name_of = cache(file_name)

    def named(image: Any) -> Any:
        if not isinstance(image, Image) or not image.data:
            return image
        files[name_of(image.data)] = image.data
        return replace(image, data=b"", path=name_of(image.data))

    return rewrite(value, named), files


def put_back(value: T, read: Callable[[str], bytes]) -> T:
    """No path is left: a report from a stranger must not point at this machine's files."""
    read = cache(read)

    def filled(medium: Any) -> Any:
        if isinstance(medium, Image) and medium.path:
            return replace(medium, data=read(medium.path), path="")
        return replace(medium, path="") if isinstance(medium, Clip) else medium

    return rewrite(value, filled)


def without_pixels(value: T) -> T:
    return put_back(take_out(value)[0], lambda name: b"")
