"""A model's small files (configs, tokenizer, template), from a folder or the hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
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
SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt")
_GATED_OWNERS = ("google", "meta-llama")


def small_files(folder: Path, with_code: bool = False) -> list[Path]:
    patterns = (*SMALL_FILES, "*.py") if with_code else SMALL_FILES
    return sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())


def signature(folder: Path) -> str:
    times = [(path.name, path.stat().st_mtime_ns) for path in small_files(folder, with_code=True)]
    return f"{folder.absolute()} {times}"


def cached_folder(name: str) -> Path | None:
    """The hub cache's copy of a model."""
    from huggingface_hub import constants

    # The client takes 0.2 s to import, which is wasted unless the cache names the model.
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


@lru_cache(maxsize=64)
def download_folder(name: str, with_code: bool) -> Path | str:
    """The small files from the hub, or else why they cannot be had."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    if name.split("/")[0] in _GATED_OWNERS and not hub.get_token():
        return say("models.gated")
    try:
        # A quick look first, so that a dead network costs seconds and not the client's retries.
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=5)
        patterns = [*SMALL_FILES, "*.py"] if with_code else list(SMALL_FILES)
        with no_progress_bars():
            return Path(hub.snapshot_download(name, allow_patterns=patterns))
    except errors.GatedRepoError:
        return say("models.gated")
    except errors.HfHubHTTPError as error:
        status = getattr(error.response, "status_code", None)
        if status in (401, 404):
            return say("models.not-on-hub")
        return say("models.hub-refuses", status=status)
    except Exception:  # each client version has its own classes for a dead network
        return say("models.hub-unreachable")


def read_json(folder: Path | None, name: str) -> dict[str, Any]:
    """One of the model's JSON files; empty where it has none."""
    if folder is None or not (folder / name).is_file():
        return {}
    value = parse_value(read_text(folder / name), str(folder / name))
    if not isinstance(value, dict):
        raise MmlabError(f"{folder / name} must hold a JSON object. Download it again.")
    return value


def read_template(folder: Path) -> str | None:
    """The chat template, from the places where vLLM looks, in its order."""
    if (folder / "chat_template.jinja").is_file():
        return read_text(folder / "chat_template.jinja")
    for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        template = read_json(folder, name).get("chat_template")
        if isinstance(template, list):
            named = {each.get("name"): each.get("template") for each in template}
            template = named.get("default")
        if isinstance(template, str):
            return template
    return None
