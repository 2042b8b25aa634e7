"""Packs this copy of mmlab, and nothing of the user's, into the bytes that a notebook carries."""

import hashlib
import io
import json
import lzma
import subprocess
import zipfile
from functools import cache

import mmlab
from mmlab.core import packages
from mmlab.core.facts import FOLDER, shipped
from mmlab.portable.activate import DIGEST_FILE

# Users keep their own files in data/ and notebooks/, so mmlab's are listed by name.
SHIPPED_LIST = FOLDER / "shipped.txt"
_CODE = (
    "**/*.py",
    "__init__.pyi",
    "py.typed",
    "facts/**/*.toml",
    "facts/**/*.json",
    "facts/*.json.gz",
    "facts/models/*.jinja",
    f"facts/{SHIPPED_LIST.name}",
    "*/templates/*.jinja",
    "*/templates/*.html",
    "widgets/**/*.js",
    "widgets/**/*.css",
)


def shipped_names() -> list[str]:
    """Return the samples and notebooks that are mmlab's own, such as "data/house.png"."""
    return SHIPPED_LIST.read_text("utf-8").splitlines()


def _git(*arguments: str) -> bytes | None:
    """Return git's output if mmlab runs from a clone, and git can answer."""
    if not (packages.ROOT / ".git").exists():
        return None
    try:
        done = subprocess.run(["git", *arguments], cwd=packages.ROOT, capture_output=True)
    except OSError:
        return None
    return None if done.returncode else done.stdout


def _code() -> dict[str, bytes]:
    """Return the package's own files. In a clone, those are the ones that git tracks."""
    tracked = (_git("ls-files", "mmlab") or b"").decode().splitlines()
    files = {}
    for pattern in _CODE:
        for path in FOLDER.parent.glob(pattern):
            name = path.relative_to(packages.ROOT).as_posix()
            is_foreign = "/." in name or name.startswith(("mmlab/data/", "mmlab/notebooks/"))
            if not is_foreign and (name in tracked or not tracked):
                files[name] = path.read_bytes()
    return files


def _without_outputs(notebook: bytes) -> bytes:
    document = json.loads(notebook)
    document["metadata"].pop("widgets", None)
    for cell in document["cells"]:
        if cell["cell_type"] == "code":
            cell.update(outputs=[], execution_count=None)
    return json.dumps(document, indent=1).encode()


def _listed(folder: str) -> dict[str, bytes]:
    """Return the listed files of data/ or notebooks/. A clone gives them without unstaged edits."""
    edited = (_git("diff", "--name-only", "--", folder) or b"").decode().splitlines()
    files = {}
    for name in shipped_names():
        if not name.startswith(f"{folder}/"):
            continue
        path = shipped(folder).parent / name
        if name in edited:
            files[f"mmlab/{name}"] = _git("show", f":{name}") or b""
        elif path.is_file():
            files[f"mmlab/{name}"] = path.read_bytes()
    return files


def _metadata() -> dict[str, bytes]:
    lines = ["Metadata-Version: 2.1", "Name: mmlab", f"Version: {mmlab.__version__}"]
    lines += [f"Requires-Dist: {requirement}" for requirement in packages.declared()]
    return {f"mmlab-{mmlab.__version__}.dist-info/METADATA": "\n".join([*lines, ""]).encode()}


def package_files(with_notebooks: bool) -> dict[str, bytes]:
    """Return the files to carry, laid out as in a wheel."""
    files = _code() | _listed("data") | _metadata()
    if with_notebooks:
        files |= {name: _without_outputs(data) for name, data in _listed("notebooks").items()}
    return files


@cache
def packed(with_notebooks: bool) -> bytes:
    """Return the package as a zip in xz, which is a fifth smaller than a wheel."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in sorted(package_files(with_notebooks).items()):
            archive.writestr(zipfile.ZipInfo(name), data)  # without the user's times and modes
        digest = hashlib.sha256(buffer.getvalue()).hexdigest()
        archive.writestr(zipfile.ZipInfo(DIGEST_FILE), digest)
    return lzma.compress(buffer.getvalue())
