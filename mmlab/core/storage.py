"""Stores results as versioned JSON, and writes files without harming the user's own."""

import base64
import dataclasses
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import IO, Annotated, Any

import numpy as np
from numpy.typing import NDArray

from mmlab.core.errors import MmlabError, clip

# What mmlab itself writes into a scanned folder. Any other file there may be a photo or a video.
_OUTPUT_ENDINGS = (".csv", ".json", ".md", ".py", ".ipynb", ".html", ".zip")
_input_files: set[Path] = set()
_input_folders: set[str] = set()
_opened_kinds: dict[Path, str] = {}  # stored files, which may be saved again in the same format


@dataclasses.dataclass(frozen=True)
class _StoredAs:
    """Tells pydantic a field's JSON form, without importing pydantic until something is stored."""

    write: Callable[[Any], Any]
    read: Callable[[Any], Any]

    def __get_pydantic_core_schema__(self, *_: Any) -> Any:
        from pydantic_core import core_schema

        writer = core_schema.plain_serializer_function_ser_schema(self.write)
        return core_schema.no_info_plain_validator_function(self.read, serialization=writer)


Array = Annotated[NDArray[Any], _StoredAs(np.ndarray.tolist, lambda rows: np.array(rows, np.int32))]
Bytes = Annotated[bytes, _StoredAs(lambda data: base64.b64encode(data).decode(), base64.b64decode)]


@cache
def _adapter(hint: Any) -> Any:
    from pydantic import TypeAdapter

    # A tuple of one, since pydantic takes no settings for a dataclass that stands alone.
    return TypeAdapter(tuple[hint], config={"extra": "forbid", "ser_json_inf_nan": "strings"})


def to_plain(value: Any) -> Any:
    """Return a result, or a container of results, as JSON values."""
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_plain(item) for item in value]
    hint: Any = type(value) if dataclasses.is_dataclass(value) else Any
    return _adapter(hint).dump_python((value,), mode="json", fallback=str, warnings=False)[0]


@contextmanager
def undamaged(where: object) -> Iterator[None]:
    """Report any failure of the block, which works on stored values, as a damaged file."""
    try:
        yield
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        reason = " ".join(str(error).split())[:200]
        raise MmlabError(f"{where} is damaged: {reason}. Save it again.") from error


def restore(hint: Any, value: Any, where: object) -> Any:
    """Undo `to_plain`. The caller names the type, so a file can never run code."""
    with undamaged(where):
        return _adapter(hint).validate_python((value,))[0]


def dump(kind: str, version: int, body: Mapping[str, Any]) -> bytes:
    """Return the JSON file of a stored format."""
    document = {"format": f"mmlab-{kind}", "version": version, **to_plain(body)}
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"


def check_format(document: Any, kind: str, version: int, where: object) -> dict[str, Any]:
    """Return the document if it is of this kind, and of this version or an earlier one."""
    if not isinstance(document, dict) or document.get("format") != f"mmlab-{kind}":
        raise MmlabError(f"{where} is not an mmlab {kind}. Give the .json file that mmlab saved.")
    if document.get("version") not in range(1, version + 1):
        raise MmlabError(
            f"{where} has format version {clip(document.get('version'))}, and this mmlab reads "
            f"version {version}. Upgrade mmlab."
        )
    _input_files.discard(_real(str(where)))
    _opened_kinds[_real(str(where))] = kind
    return document


def _real(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _may_be_medium(name: str) -> bool:
    return not name.lower().endswith(_OUTPUT_ENDINGS)


def remember_input(path: str | os.PathLike[str]) -> None:
    """Note a file or a folder of media that is read, so that no save of this process replaces it.

    The media in a remembered folder are not noted one by one, so memory stays constant.
    """
    name = os.path.normpath(path)  # a scan's paths are absolute already, and it has many
    if name.startswith(tuple(_input_folders)) and _may_be_medium(name):
        return
    absolute = os.path.abspath(os.path.expanduser(path))
    if os.path.isdir(absolute):
        _input_folders.add(os.path.join(absolute, ""))
    else:
        _input_files.add(_real(path))


def _media_under(folder: str) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _media_under(entry.path)
            elif _may_be_medium(entry.name):
                yield entry.path


def _is_input(target: Path) -> bool:
    """Return whether the target was read. Files are compared, since an input may be a link."""
    inputs = chain(tuple(map(str, _input_files)), *map(_media_under, tuple(_input_folders)))
    return any(os.path.exists(path) and target.samefile(path) for path in inputs)


def check_writable(path: str | os.PathLike[str], kind: str | None = None) -> None:
    """Refuse a target that is an input, is read-only, or has no folder to go into.

    `kind` is the stored format to be written, which may not replace an opened file of another.
    """
    target = _real(path)
    if not os.path.isdir(target.parent):
        raise MmlabError(f"Cannot write {path}: its folder does not exist. Create it first.")
    if not os.path.exists(target):
        return
    if not target.is_file():
        raise MmlabError(f"Cannot write {path}: it is not a regular file. Choose another name.")
    if _is_input(target) or (kind and _opened_kinds.get(target, kind) != kind):
        raise MmlabError(f"{path} is one of the inputs, and would be lost. Choose another name.")
    # The mode is read too, since root may write to anything.
    if not target.stat().st_mode & stat.S_IWUSR or not os.access(target, os.W_OK):
        raise MmlabError(f"{path} is read-only. Choose another name, or make it writable.")


@contextmanager
def atomic_file(path: str | os.PathLike[str], mode: str, **options: Any) -> Iterator[IO[Any]]:
    """Yield a new file that replaces `path` only if the block succeeds.

    An existing file keeps its mode. A symbolic link is followed.
    """
    target = _real(path)
    scratch = target.parent / f".mmlab-{os.urandom(6).hex()}.part"
    try:
        check_writable(path)
        with scratch.open(mode, **options) as file:
            if target.is_file():
                shutil.copymode(target, scratch)
            yield file
            file.flush()
            os.fsync(file.fileno())
        check_writable(path)  # the block may have read it
        scratch.replace(target)
    except OSError as error:
        raise MmlabError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
    finally:
        if scratch.exists():
            scratch.unlink()


def write_atomically(path: str | os.PathLike[str], data: bytes) -> Path:
    """Write a file whole or not at all, and return its path."""
    with atomic_file(path, "xb") as file:
        file.write(data)
    return Path(path).expanduser()


def cache_folder() -> Path:
    """Return mmlab's cache folder, which MMLAB_CACHE overrides."""
    import platformdirs

    chosen = os.environ.get("MMLAB_CACHE") or platformdirs.user_cache_dir("mmlab")
    return Path(chosen).expanduser().absolute()
