"""The cache of installed environments, each of which is built once, under a lock."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import filelock

from mmlab.core.errors import MmlabError, clip
from mmlab.core.progress import Report
from mmlab.core.storage import cache_folder

_READY = ".ready"


@dataclass(frozen=True)
class Environment:
    name: str
    size_bytes: int
    ready: bool  # False for a build that was interrupted or is still running


def cache_root() -> Path:
    return cache_folder() / "environments"


def _lock(name: str) -> filelock.BaseFileLock:
    try:
        cache_root().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MmlabError(
            f"Cannot write the cache: {error}. Set MMLAB_CACHE to a folder."
        ) from error
    return filelock.FileLock(cache_root() / f"{name}.lock")


def ensure(name: str, build: Callable[[Path], None], report: Report) -> Path:
    """Return a cached folder, building it if needed. It is ready only once `build` returns."""
    folder, lock = cache_root() / name, _lock(name)
    while not (folder / _READY).exists():
        try:
            lock.acquire(timeout=0.5)
        except filelock.Timeout:
            report(f"Waiting for another build of {name}", None)
            continue
        try:
            if not (folder / _READY).exists():
                shutil.rmtree(folder, ignore_errors=True)
                build(folder)
                (folder / _READY).touch()
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        finally:
            lock.release()
    return folder


def _size(folder: Path) -> int:
    files = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sum(os.lstat(file).st_size for file in files if os.path.lexists(file))


def _folders() -> list[Path]:
    return sorted(folder for folder in cache_root().glob("*") if folder.is_dir())


def list_environments() -> list[Environment]:
    return [Environment(path.name, _size(path), (path / _READY).exists()) for path in _folders()]


def remove_environment(name: str) -> None:
    if name not in (folder.name for folder in _folders()):
        raise MmlabError(f"There is no environment {clip(name)}. `mmlab envs` lists them.")
    try:
        with _lock(name).acquire(timeout=0):
            (cache_root() / name / _READY).unlink(missing_ok=True)
            shutil.rmtree(cache_root() / name)
    except filelock.Timeout as error:
        raise MmlabError(
            f"{name} is being built. Remove it once the build has finished."
        ) from error
