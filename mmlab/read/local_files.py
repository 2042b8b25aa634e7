"""Which files of this machine a paste may open. Its author may be a stranger."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmlab.core.media import Audio, Image, Video
from mmlab.read.file_names import names_a_photo

_MEDIA = {"image": Image, "video": Video, "audio": Audio}
_SOURCE_KEYS = ("url", "path", "size")
_LONGEST_PATH = 4096
WHY_NOT_OPENED = (
    "A paste opens only files under the folder of its own file, and files that you pass."
)


def real_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _exists(name: str | Path) -> bool:
    return len(str(name)) < _LONGEST_PATH and os.path.isfile(os.path.expanduser(name))


@dataclass(frozen=True)
class LocalFiles:
    """By default, none may be opened."""

    folder: Path | None = None  # of the paste's own file
    passed: frozenset[Path] = frozenset()  # the files that the user named
    is_trusted: bool = False  # the user wrote the text, so every file in it is theirs

    def find(self, name: str) -> str | None:
        """Return the path by which to open a named file, or None if it is absent or off limits."""
        beside = [str(self.folder / name)] if self.folder else []
        for path in filter(_exists, [name, *beside]):
            real = real_path(path)
            is_inside = self.folder is not None and real.is_relative_to(self.folder)
            if self.is_trusted or is_inside or real in self.passed:
                return path
        return None

    def refuses(self, name: str) -> bool:
        """Return whether the file is on this machine, and may not be opened."""
        beside = self.folder is not None and _exists(self.folder / name[:_LONGEST_PATH])
        return (_exists(name) or beside) and self.find(name) is None

    def confine(self, body: Any, is_sent: bool) -> tuple[Any, list[str]]:
        """Return a request in which each medium that may not be opened is of unknown size, and
        the names of those. A path that `is_sent` stays as the URL, which vLLM will refuse."""
        refused: list[str] = []

        def source(text: str, modality: str) -> Any:
            name = text.removeprefix("file://")
            if self.refuses(name):
                refused.append(name)
                if is_sent or name != text:
                    return _MEDIA[modality](url=text)
                return _MEDIA[modality](name=os.path.basename(name))
            return text if is_sent or name != text else self.find(name) or text

        def walk(value: Any, modality: str | None) -> Any:
            if isinstance(value, Mapping):
                own = _modality_in(value.get("type"), *value) or modality
                return {
                    key: walk(item, own if key in _SOURCE_KEYS else _modality_in(key))
                    for key, item in value.items()
                }
            if isinstance(value, (list, tuple)):
                inner = "image" if modality == "video" and _has_frames(value) else modality
                return type(value)(walk(item, inner) for item in value)
            return source(value, modality) if modality and isinstance(value, str) else value

        return walk(body, None), refused


def _has_frames(video: Sequence[Any]) -> bool:
    return any(isinstance(item, str) and names_a_photo(item) for item in video[:1])


def _modality_in(*names: Any) -> str | None:
    return next((modality for name in names for modality in _MEDIA if modality in str(name)), None)
