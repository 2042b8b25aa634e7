"""Finds the model that a hub id, a short name or a folder refers to."""

import importlib
import os
import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from mmlab.core import facts
from mmlab.core.errors import NotCovered
from mmlab.core.messages import say
from mmlab.models import files
from mmlab.models.family import Family, Files, Formula
from mmlab.models.model import Model, text_config_of
from mmlab.models.tokenizers import load_tokenizer

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_VISION_KEY = re.compile(r"vision|visual|image|img|^mm_|thinker")


@cache
def _family_files() -> list[dict[str, Any]]:
    """Return the contents of each family's file in facts/models/, in menu order."""
    paths = (facts.FOLDER / "models").glob("*.json")
    contents = (facts.read_facts(f"models/{path.name}") for path in paths)
    return sorted(contents, key=lambda data: data["order"])


def _load_family(data: dict[str, Any]) -> Formula:
    module, _, class_name = data["class"].partition(".")
    family: Formula = getattr(importlib.import_module(f"mmlab.models.{module}"), class_name)()
    return family


def all_families() -> tuple[Formula, ...]:
    """Return every family that has a formula. Most commands load only the one that they need."""
    return tuple(map(_load_family, _family_files()))


def full_name(name: str | os.PathLike[str]) -> str:
    """Return the hub id for a short name such as "gemma3-4b", and any other name unchanged."""
    text = os.path.expanduser(name).strip()
    if os.path.isdir(text):
        return text
    key = re.sub(r"[\W_]", "", text.lower())
    for data in _family_files():
        for short_name, hub_id in data["short_names"].items():
            if key == short_name or text.lower() in (hub_id.lower(), hub_id.lower().split("/")[1]):
                return str(hub_id)
    return text


def _family_by_name(name: str) -> Formula | None:
    """Return the family that a name suggests. The last part of a path counts first."""
    for text in (name.rstrip("/").rsplit("/", 1)[-1], name):
        for data in _family_files():
            if re.search(data["name_pattern"], text, re.IGNORECASE):
                return _load_family(data)
    return None


def family_by_config(config: dict[str, Any]) -> Formula | None:
    vision = config.get("vision_config")
    vision_type = vision.get("model_type") if isinstance(vision, dict) else None
    for data in _family_files():
        has_its_encoder = vision_type in data.get("vision_types", ())
        if config["model_type"] in data["model_types"] or has_its_encoder:
            return _load_family(data)
    return None


def _find_folder(name: str, download: bool, with_code: bool) -> Path | str:
    """Return the folder with the model's files, or why they are not available."""
    if os.path.isdir(name):
        return Path(name)
    if not _HUB_ID.fullmatch(name):
        return say("models.not-a-model-name")
    cached = files.cached_folder(name)
    is_complete = cached is not None and (cached / "tokenizer.json").is_file() and not with_code
    if is_complete or not download:
        return cached or say("models.not-cached")
    downloaded = files.download_folder(name, with_code)
    return downloaded if isinstance(downloaded, Path) else cached or downloaded


def _with_formula(
    name: str, known_as: str, family: Formula, folder: Path | None, settings: Files
) -> Model:
    config, built_in = settings["config.json"], family.built_in_files(known_as)["config.json"]
    if not config.get("architectures") or not config.get("model_type"):
        config = built_in | config
    count_tokens = None
    if folder and (path := folder / "tokenizer.json").is_file():

        def count_tokens(text: str) -> int:  # few families ask, and loading takes up to a second
            return len(load_tokenizer(path).encode(text))

    return Model(
        name,
        family.for_model(known_as, {**settings, "config.json": config}, count_tokens),
        folder,
        config,
        known_as,
        takes_images=not str(config["model_type"]).endswith("_text"),
        text_defaults=text_config_of(built_in),
    )


def _with_processor(name: str, folder: Path, settings: Files, trust_remote_code: bool) -> Model:
    from mmlab.models.processor import load_processor

    model = Model(name, Family(), folder, settings["config.json"], name)
    if not settings["preprocessor_config.json"] and not settings["processor_config.json"]:
        if not any(map(_VISION_KEY.search, model.config)):
            return replace(model, takes_images=False)
        return replace(model, uncounted=say("models.no-processor-config"))
    try:
        family, defaults = load_processor(folder, model.signature, trust_remote_code)
        if family.marker:
            family.cost(64, 64)  # so that a broken processor fails here, not during a diagnosis
    except NotCovered as reason:
        if trust_remote_code or not any("auto_map" in file for file in settings.values()):
            return replace(model, uncounted=reason.args[0])
        return replace(model, uncounted=say("models.needs-remote-code"))
    return replace(model, family=family, text_defaults=defaults, takes_images=bool(family.marker))


def find_model(
    name: str | os.PathLike[str],
    download: bool = False,
    served_as: str = "",
    trust_remote_code: bool = False,
) -> Model:
    """Return the model that a name refers to, with its files if they are available.

    The hub is contacted only with `download`, or if the name alone does not show the family.
    """
    name = known_as = full_name(name)
    family = _family_by_name(name)
    folder_or_reason = _find_folder(name, download or family is None, trust_remote_code)
    folder = folder_or_reason if isinstance(folder_or_reason, Path) else None
    settings = {file: files.read_json(folder, file) for file in files.SETTINGS_FILES}
    config = settings["config.json"]
    if config.get("model_type"):
        family = family_by_config(config)
    elif family is None and served_as:  # a path on the server, such as /mnt/model
        known_as = full_name(served_as)
        family = _family_by_name(known_as)
    if family:
        return _with_formula(name, known_as, family, folder, settings)
    if folder and config:
        return _with_processor(name, folder, settings, trust_remote_code)
    reason = say("models.no-config") if folder else folder_or_reason
    why = say("models.no-files", model=name[:80], reason=reason) if name else say("models.no-model")
    return Model(name, Family(), None, {}, name, uncounted=why)
