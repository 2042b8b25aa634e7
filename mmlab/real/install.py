"""Installs official vLLM releases with uv, each once, in its own cached environment."""

import datetime
import importlib.metadata
import os
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import filelock

from mmlab.core.errors import MmlabError, clip
from mmlab.core.progress import Report
from mmlab.core.storage import cache_folder
from mmlab.real.child import Child, child_environment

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


# One torch serves every release's front end, which calls no compiled vLLM code.
SHARED_TORCH = ("torch==2.13.0", "torchvision==0.28.0")
_SHARED_PACKAGES = ("torch", "torchvision", "triton")
_GPU_ONLY = re.compile(
    r"torch|triton|xformers|flashinfer|nvidia|cuda|ray\b|quack|tilelang|tokenspeed|humming"
    r"|instanttensor|fastsafetensors|pynvvideocodec|nvtx|ninja",
    re.IGNORECASE,
)
_TAG = f"py{sys.version_info.major}{min(sys.version_info.minor, 12)}"


class FrontEnd(NamedTuple):
    """A release without its compiled kernels: enough to run everything before the model."""

    python: Path
    path: tuple[Path, ...]  # for PYTHONPATH, in order


def _uv(step: str, report: Report, *arguments: object) -> None:
    """Run uv. `step` describes the work, for progress and errors."""
    import uv

    env = child_environment({"UV_NO_PROGRESS": "1", "NO_COLOR": "1"})
    with Child([uv.find_uv_bin(), *arguments], env, cwd=Path(os.sep)) as child:
        if child.finish(lambda: report(f"{step}: {child.last_line.strip()}", None)):
            detail = " ".join(child.log.split())[-700:]
            raise MmlabError(
                f"Could not run: {step} failed. Check the release, the network and the free disk "
                f"space. uv said: {detail}"
            )


def _create_venv(folder: Path, report: Report) -> Path:
    """Create a virtual environment, and return its Python."""
    # Releases to 0.10.1 need Python 3.12 or older; uv finds or fetches one.
    wanted = sys.executable if sys.version_info < (3, 13) else "3.12"
    _uv("creating an environment", report, "venv", "--python", wanted, folder)
    return folder / "bin" / "python"


def _site_packages(folder: Path) -> Path:
    return next(folder.glob("lib/python*/site-packages"))


def _pip_install(what: str, python: Path, report: Report, *arguments: object) -> None:
    _uv(f"installing {what}", report, "pip", "install", "--python", python, *arguments)


def _as_of(date: str | None) -> list[str]:
    """Return uv's options for installing dependencies as they were on a date."""
    if date is None:
        return []
    return ["--exclude-newer", str(datetime.date.fromisoformat(date) + datetime.timedelta(days=1))]


def full_install(version: str, date: str | None, report: Report) -> Path:
    """Install a complete release with its own torch, and return its Python."""

    def build(folder: Path) -> None:
        python = _create_venv(folder, report)
        _pip_install(f"vLLM {version}", python, report, *_as_of(date), f"vllm=={version}")

    return ensure(f"serve-vllm-{version}-{_TAG}", build, report) / "bin" / "python"


def _build_torch(folder: Path, report: Report) -> None:
    _pip_install("the shared torch", _create_venv(folder, report), report, *SHARED_TORCH)


def _build_front_end(folder: Path, version: str, date: str | None, report: Report) -> None:
    python = _create_venv(folder, report)
    # Bypass uv's cache, which would keep a gigabyte of kernels for each release.
    wheel = ("--no-cache", "--no-deps", "--only-binary", ":all:", f"vllm=={version}")
    platform = ("--python-platform", "x86_64-manylinux_2_35")
    _pip_install(f"vLLM {version}", python, report, *platform, *wheel)
    site = _site_packages(folder)
    for library in site.rglob("*.so"):
        library.unlink()
    (vllm,) = importlib.metadata.distributions(name="vllm", path=[str(site)])
    needed = [
        # The first releases' xgrammar compiles CUDA code when it is imported.
        re.sub(r"^xgrammar==0\.1\.1[0-7]\b", "xgrammar==0.1.18", requirement)
        for requirement in vllm.requires or ()
        if "extra ==" not in requirement and not _GPU_ONLY.match(requirement)
    ]
    (folder / "needed.txt").write_text("\n".join([*needed, "setuptools"]))
    (folder / "shared.txt").write_text("\n".join(_SHARED_PACKAGES))
    lists = ("-r", folder / "needed.txt", "--excludes", folder / "shared.txt")
    as_of = _as_of(date)
    if any(requirement.startswith("xgrammar==0.1.18") for requirement in needed):
        as_of += ["--exclude-newer-package", "xgrammar=2025-05-01"]
    _pip_install(f"vLLM {version}'s dependencies", python, report, *lists, *as_of)


def _build_overlay(folder: Path, release: Path, transformers: str, report: Report) -> None:
    """Install another transformers, in a folder that goes before the release's packages."""
    python, wanted = release / "bin" / "python", f"transformers=={transformers}"
    _pip_install(f"transformers {transformers}", python, report, "--target", folder, wanted)
    for entry in folder.iterdir():  # the release keeps its own NumPy and the rest
        is_replacement = re.match(r"transformers|tokenizers|huggingface_hub", entry.name)
        is_in_release = (_site_packages(release) / entry.name.split("-")[0]).exists()
        if is_in_release and entry.is_dir() and not is_replacement:
            shutil.rmtree(entry)


def front_end(version: str, date: str | None, transformers: str, report: Report) -> FrontEnd:
    """Install a release's front end, unless it is cached.

    Its dependencies are as of `date`, if that is known. `transformers` overrides one of them.
    """
    build_release = partial(_build_front_end, version=version, date=date, report=report)
    release = ensure(f"vllm-{version}-{_TAG}", build_release, report)
    torch = ensure(f"torch-{_TAG}", partial(_build_torch, report=report), report)
    path = [_site_packages(release), _site_packages(torch)]
    if transformers:
        build = partial(_build_overlay, release=release, transformers=transformers, report=report)
        path.insert(0, ensure(f"transformers-{transformers}-for-{release.name}", build, report))
    return FrontEnd(release / "bin" / "python", tuple(path))
