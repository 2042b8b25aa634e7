"""Decides which files of this machine a paste may open. Its author may be a stranger."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmlab.core.media import Audio, Image, Video
from mmlab.core.messages import say
from mmlab.read.text import is_file, names_a_photo

MEDIA = {"image": Image, "video": Video, "audio": Audio}
SOURCE_KEYS = ("url", "path", "size")  # under which a part of any type may name its medium


def real_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


@dataclass(frozen=True)
class LocalFiles:
    """By default, none may be opened."""

    folder: Path | None = None  # of the paste's own file
    passed: frozenset[Path] = frozenset()  # the files that the user named
    is_trusted: bool = False  # the user wrote the text, so every file in it is theirs

    def _candidates(self, name: str) -> list[str]:
        beside = [os.path.join(self.folder, name)] if self.folder else []
        return list(filter(is_file, [name, *beside]))

    def find(self, name: str) -> str | None:
        """Return the path by which to open a named file, or None if it is absent or off limits."""
        for path in self._candidates(name):
            real = real_path(path)
            is_inside = self.folder is not None and real.is_relative_to(self.folder)
            if self.is_trusted or is_inside or real in self.passed:
                return path
        return None

    def refusal(self, name: str) -> str:
        """Return why a file of this machine may not be opened, or "" for any other name."""
        is_refused = self._candidates(name) and self.find(name) is None
        return say("paste.why-not-opened") if is_refused else ""

    def confine(self, body: Any, is_sent: bool) -> tuple[Any, list[str]]:
        """Return the body without the media files that may not be opened, and their names.

        Each becomes a medium of unknown size. A path that is sent stays as its URL.
        """
        refused: list[str] = []

        def source(text: str, modality: str) -> Any:
            name = text.removeprefix("file://")
            is_url = is_sent or name != text
            if not self.refusal(name):
                return text if is_url else self.find(name) or text
            refused.append(name)
            if is_url:
                return MEDIA[modality](url=text)
            return MEDIA[modality](name=os.path.basename(name))

        def walk(value: Any, modality: str | None) -> Any:
            if isinstance(value, Mapping):
                of_part = modality_in(value.get("type"), *value) or modality
                return {
                    key: walk(item, of_part if key in SOURCE_KEYS else modality_in(key))
                    for key, item in value.items()
                }
            if isinstance(value, (list, tuple)):
                inner = "image" if modality == "video" and _has_frames(value) else modality
                return type(value)(walk(item, inner) for item in value)
            return source(value, modality) if modality and _may_be_path(value) else value

        return walk(body, None), refused


USERS_FILES = LocalFiles(is_trusted=True)


def _may_be_path(value: Any) -> bool:
    return isinstance(value, str) and not value.startswith(("data:", "http://", "https://"))


def _has_frames(video: Sequence[Any]) -> bool:
    return any(isinstance(item, str) and names_a_photo(item) for item in video[:1])


def modality_in(*names: Any) -> str | None:
    """Return the modality in the first name that has one, as "image_url" has."""
    return next((modality for name in names for modality in MEDIA if modality in str(name)), None)
