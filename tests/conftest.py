import gc
import json

import pytest

import mmlab
from mmlab.cli import main
from tests.support import assets


def pytest_collection_finish():
    """Spare each later collection, such as an engine's on closing, the imports' million objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def no_hub_token():
    """A developer's own access to the gated models must not change what the tests see."""
    import mmlab.models.files as files

    cached, download = files.cached_folder, files.download_folder
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "cached_folder", lambda n: cached(n) if "Smol" in n else None)
        patch.setattr(
            files,
            "download_folder",
            lambda n, code: download(n, code) if "Smol" in n else "the tests leave the hub alone.",
        )
        yield


@pytest.fixture(scope="session", autouse=True)
def own_recordings(tmp_path_factory):
    """What earlier real runs recorded must not change what the tests see, either."""
    from mmlab.simulate import recorded

    folder = tmp_path_factory.mktemp("recordings")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recorded, "cache_folder", lambda: folder)
        yield


@pytest.fixture(scope="session")
def gemma_folder():
    return assets.gemma_folder()


@pytest.fixture(scope="session")
def llama_folder():
    return assets.llama_folder()


@pytest.fixture(scope="session")
def processors(gemma_folder, llama_folder):
    import transformers

    folders = {"gemma3": gemma_folder, "llama4": llama_folder}
    return {name: transformers.AutoProcessor.from_pretrained(at) for name, at in folders.items()}


@pytest.fixture
def command(capsys):
    """Run `mmlab ... --json`: (exit status, the JSON or else the message on stderr)."""

    def run(*words):
        status = main([*map(str, words), "--json"])
        out, err = capsys.readouterr()
        return status, json.loads(out) if out else err

    return run


@pytest.fixture(scope="session")
def smol():
    with mmlab.load(assets.hub_model(assets.SMOL_LM), device="cpu", progress=False) as engine:
        yield engine


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    from tests.support import tiny

    return {
        build.__name__: build(tmp_path_factory.mktemp(build.__name__))
        for build in (tiny.gemma3, tiny.guard4)
    }
