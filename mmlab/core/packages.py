"""Finds the packages that mmlab needs and this Python lacks, and installs them.

A standalone notebook runs this file before mmlab can be imported, so it imports only the standard
library and `packaging`, which comes with every Jupyter kernel.
"""

import importlib
import importlib.metadata
import importlib.util
import shutil
import site
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]  # a clone, site-packages, or what a notebook unpacked
# These are built for the machine, or are tied to the running kernel and its front end.
_NEVER_REPLACED = ("torch", "torchvision", "numpy", "ipywidgets", "ipython", "ipykernel")


class InstallError(RuntimeError):
    """Packages could not be installed. The message names the cause and the fix."""

    def _render_traceback_(self) -> list[str]:
        return [f"Set-up failed: {self}"]  # IPython's hook, so that a notebook shows no stack


def declared() -> list[str]:
    """Return this copy's requirements and those of its extras, as a wheel lists them."""
    for distribution in importlib.metadata.distributions(name="mmlab", path=[str(ROOT)]):
        return distribution.requires or []
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    lines = list(project["dependencies"])
    for extra, requirements in project["optional-dependencies"].items():
        for line in requirements:
            lines.append(f"{line}{' and' if ';' in line else ';'} extra == '{extra}'")
    return lines


def installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def missing(extra: str = "") -> dict[str, str]:
    """Return the requirements that are absent or too old, as {"av": "av>=14.1"}."""
    unmet = {}
    for requirement in map(Requirement, declared()):
        if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
            continue
        version = installed_version(requirement.name)
        if not version or not requirement.specifier.contains(version, prereleases=True):
            unmet[requirement.name] = f"{requirement.name}{requirement.specifier}"
    return unmet


def _install_command(names: str) -> list[str]:
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "install", "--no-input", "--disable-pip-version-check"]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--python", sys.executable]
    raise InstallError(f"This Python has no pip. Install {names}, and run this cell again.")


def install(requirements: dict[str, str]) -> None:
    """Install what `missing` returned, so that it can be imported without a restart."""
    if not requirements:
        return
    kept = {name: version for name in _NEVER_REPLACED if (version := installed_version(name))}
    if too_old := [name for name in requirements if name in kept]:
        needs = ", ".join(f"{requirements[name]} (this is {kept[name]})" for name in too_old)
        raise InstallError(f"mmlab needs {needs}. Upgrade that yourself, and restart the kernel.")
    names = " ".join(requirements)
    command = _install_command(names)
    print(f"Installing {', '.join(requirements)} ...", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        pins = Path(scratch, "pins.txt")
        pins.write_text("".join(f"{name}=={version}\n" for name, version in kept.items()))
        command += ["--quiet", "--constraint", str(pins), *requirements.values()]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise InstallError(
            f"Could not install {names}. Check the network, and run this cell again. The installer "
            f"said: {' '.join(done.stderr.split())[-500:]}"
        )
    # pip falls back to the user's own folder, which may not have existed when the kernel started.
    if site.ENABLE_USER_SITE:
        site.addsitedir(site.getusersitepackages())
    importlib.invalidate_caches()
