import os
from pathlib import Path

import pytest

from tests.e2e.lab import start_lab
from tests.support.explorers import photo


@pytest.fixture(scope="module")  # Playwright's event loop must end before other tests start theirs
def running_lab(tmp_path_factory):
    with start_lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture
def lab(running_lab, monkeypatch, request):
    """The test runs in the notebooks' folder, so that copied code finds its photos."""
    monkeypatch.chdir(running_lab.root)
    yield running_lab
    if folder := os.environ.get("SCREENSHOTS"):
        running_lab.page.screenshot(path=Path(folder, f"end-of-{request.node.name}.png"))
    running_lab.close()


@pytest.fixture(scope="session")
def phone_photo(tmp_path_factory):
    """Half as large again as Jupyter lets one message be."""
    path = tmp_path_factory.mktemp("photos") / "phone.jpg"
    path.write_bytes(photo(4032, 3024, noise=16))
    assert path.stat().st_size > 15_000_000
    return path


@pytest.fixture(scope="session")
def small_photo(tmp_path_factory):
    path = tmp_path_factory.mktemp("photos") / "small.jpg"
    path.write_bytes(photo(700, 300))
    return path
