"""Unpack the Python files of a released wheel, for the scripts that read them."""

import subprocess
from pathlib import Path

import uv

from mmlab.real.install import cache_root

SOURCES = Path(__file__).parents[1] / "build" / "sources"


def unpacked(package: str, version: str) -> Path:
    """Return the package's folder: in a release that `verify` installed, or else downloaded."""
    for ready in cache_root().glob(f"{package}-{version}-py*/.ready"):
        return next(ready.parent.glob(f"lib/*/site-packages/{package}"))
    target = SOURCES / f"{package}-{version}"
    if not target.is_dir():
        install = [uv.find_uv_bin(), "pip", "install", "--target", target, "--no-cache"]
        wheel = ["--no-deps", "--only-binary", ":all:", "--python-version", "3.12"]
        platform = ["--python-platform", "x86_64-manylinux_2_35"]
        subprocess.run([*install, *wheel, *platform, f"{package}=={version}"], check=True)
        for path in target.rglob("*"):
            if path.is_file() and path.suffix != ".py" and path.name != "METADATA":
                path.unlink()
    return target / package
