"""The data and notebooks that ship with mmlab."""

import contextlib
from pathlib import Path

from mmlab.core.errors import MmlabError, clip

_PACKAGE = Path(__file__).parents[1]


def shipped(folder: str) -> Path:
    """Return `data` or `notebooks`: inside the package in a wheel, and beside it in a clone."""
    return _PACKAGE / folder if (_PACKAGE / folder).is_dir() else _PACKAGE.parent / folder


def sample(name: str) -> Path:
    """Return the path of a sample request, image, model folder or recording, by name.

    >>> mmlab.sample("house.png").is_file()
    True
    """
    files = {path.name: path for path in sorted(shipped("data").rglob("*"))}
    if name not in files:
        raise MmlabError(f"There is no sample {clip(name)}. Choose from: {', '.join(files)}.")
    return files[name]


def copy_notebooks(folder: Path) -> list[Path]:
    """Copy the notebooks into a folder, and return the copies. Existing files are kept."""
    folder.mkdir(parents=True, exist_ok=True)
    copied = []
    for notebook in sorted(shipped("notebooks").glob("*.ipynb")):
        with contextlib.suppress(FileExistsError), (folder / notebook.name).open("xb") as copy:
            copy.write(notebook.read_bytes())
            copied.append(folder / notebook.name)
    return copied
