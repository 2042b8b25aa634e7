"""Tells file names from other text."""

import os
import re

IMAGE_ENDING = r"(?i:\.(?:jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|hei[cf]|jp2|jxl|mpo|p[bgp]m))"
_PHOTO = re.compile(rf"\s*\S{{1,500}}{IMAGE_ENDING}\s*")
_TEXT_FILE = re.compile(
    r"(?i)(?!.{500})(?:[\w.:~-]* ?[\w.-]*[/\\][\w ./\\-]*|[^\s'\"]+)"
    r"\.(?:json[l5]?|txt|sh|py|curl|ya?ml|md|log|out|err|gz|ps1|bat|ipynb)"
)


def is_file(source: object) -> bool:
    return isinstance(source, (str, os.PathLike)) and os.path.isfile(os.path.expanduser(source))


def is_path(source: str | os.PathLike[str]) -> bool:
    """Return whether an argument that takes text or a file was given a file, even a missing one."""
    return not isinstance(source, str) or is_file(source) or bool(_TEXT_FILE.fullmatch(source))


def names_a_photo(text: str) -> bool:
    return bool(_PHOTO.fullmatch(text))
