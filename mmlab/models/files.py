"""A model's small files (configs, tokenizer, template), from a folder or the hub."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmlab.core.errors import MmlabError
from mmlab.core.messages import say
from mmlab.read.text import parse_value, read_text

SETTINGS_FILES = (
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt")
_RETRY_SECONDS = 10
# By model, code and token: the folder or why there is none, and the time until which that holds.
_downloads: dict[tuple[str, bool, int], tuple[Path | str, float]] = {}


def small_files(folder: Path, with_code: bool = False) -> list[Path]:
    """Return a model's files other than its weights."""
    patterns = (*_SMALL_FILES, "*.py") if with_code else _SMALL_FILES
    return sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())


def signature(folder: Path) -> str:
    """Return a cache key that changes when one of the small files does."""
    times = [(path.name, path.stat().st_mtime_ns) for path in small_files(folder, with_code=True)]
    return f"{folder.absolute()} {times}"


def cached_folder(name: str) -> Path | None:
    """Return a model's folder in the Hugging Face cache, if it has one."""
    from huggingface_hub import constants

    # The client takes 0.2 s to import, which is wasted if the model is not in the cache.
    if not any(Path(constants.HF_HUB_CACHE).glob(f"*{name.rpartition('/')[2]}")):
        return None
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json")
    return Path(config).parent if isinstance(config, str) else None


@contextmanager
def no_progress_bars() -> Iterator[None]:
    from huggingface_hub import utils

    were_on = not utils.are_progress_bars_disabled()  # type: ignore[attr-defined]
    utils.disable_progress_bars()  # type: ignore[attr-defined]
    try:
        yield
    finally:
        if were_on:
            utils.enable_progress_bars()  # type: ignore[attr-defined]


def _download(name: str, with_code: bool) -> Path | str:
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        # One quick request first, because the download retries for long on a dead network.
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=5)
        patterns = [*_SMALL_FILES, "*.py"] if with_code else list(_SMALL_FILES)
        with no_progress_bars():
            return Path(hub.snapshot_download(name, allow_patterns=patterns))
    except errors.GatedRepoError:
        return say("models.gated")
    except errors.HfHubHTTPError as error:
        status = getattr(error.response, "status_code", None)
        if status in (401, 404):
            return say("models.not-on-hub")
        return say("models.hub-refuses", status=status)
    except Exception:  # each version of the client has its own exceptions for network errors
        return say("models.hub-unreachable")


def download_folder(name: str, with_code: bool) -> Path | str:
    """Download a model's small files once. Return their folder, or why they are not available."""
    from huggingface_hub import get_token

    key, start = (name, with_code, hash(get_token())), time.monotonic()
    if key not in _downloads or _downloads[key][1] <= start:
        answer = _download(name, with_code)
        # The slower the failure, the longer it is kept, so that retries never stall a slider.
        retry_at = start + _RETRY_SECONDS + 30 * min(time.monotonic() - start, 5)
        _downloads[key] = answer, math.inf if isinstance(answer, Path) else retry_at
    return _downloads[key][0]


def read_json(folder: Path | None, name: str) -> dict[str, Any]:
    """Return one of a model's JSON files, or an empty dict if it is missing."""
    if folder is None or not (folder / name).is_file():
        return {}
    value = parse_value(read_text(folder / name), str(folder / name))
    if not isinstance(value, dict):
        raise MmlabError(f"{folder / name} must contain a JSON object. Download it again.")
    return value


def read_template(folder: Path) -> str | None:
    """Return a model's chat template, looking in the same places and order as vLLM."""
    if (folder / "chat_template.jinja").is_file():
        return read_text(folder / "chat_template.jinja")
    for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        template = read_json(folder, name).get("chat_template")
        if isinstance(template, list):
            named = {entry.get("name"): entry.get("template") for entry in template}
            template = named.get("default")
        if isinstance(template, str):
            return template
    return None
