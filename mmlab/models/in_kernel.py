"""Lets a processor that is already in the kernel stand where a model's name is expected."""

import json
import re
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from mmlab.core.errors import MmlabError
from mmlab.models import files
from mmlab.models.family import Family
from mmlab.models.registry import family_by_config, find_model

_saved: dict[str, Path] = {}  # by the settings that were saved


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="mmlab-")  # removed when the process ends


def _settings(processor: Any, config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings as the model's files would hold them."""
    images = getattr(processor, "image_processor", None)
    settings: dict[str, Any] = {name: {} for name in files.SETTINGS_FILES} | {"config.json": config}
    if images is not None:
        settings["preprocessor_config.json"] = json.loads(images.to_json_string())
        settings["processor_config.json"] = json.loads(processor.to_json_string())
    return settings


def family_of(processor: Any, config: dict[str, Any], name: str) -> Family:
    """Return the formula with this processor's settings, or a family that knows nothing."""
    family = family_by_config(config)
    return family.for_model(name, _settings(processor, config), None) if family else Family()


def _config_of(processor: Any, name: str) -> dict[str, Any]:
    """Return the config beside the processor's files, or else the default one for its class."""
    from transformers import AutoConfig
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    if name and (config := find_model(name).config):
        return config
    for model_type, class_name in PROCESSOR_MAPPING_NAMES.items():
        if class_name == type(processor).__name__:
            return dict(json.loads(AutoConfig.for_model(model_type).to_json_string(False)))
    raise MmlabError(
        f"This {type(processor).__name__} does not say which model it belongs to. Pass "
        "mmlab.load(model, processor) in its place."
    )


def name_for(processor: Any, config: dict[str, Any] | None = None) -> str:
    """Return a name under which mmlab finds a model with exactly this processor.

    That is the name that it was loaded by, unless it has been changed since. Then it is a
    temporary folder with its files.
    """
    tokenizer = getattr(processor, "tokenizer", processor)
    if not hasattr(tokenizer, "chat_template"):
        raise MmlabError(
            f"A {type(processor).__name__} cannot stand for a model. Give its hub id, its folder, "
            "its processor or an engine."
        )
    name = tokenizer.name_or_path
    config = config or _config_of(processor, name)
    settings = _settings(processor, config)
    if name and (named := find_model(name)).folder:
        stored = {file: files.read_json(named.folder, file) for file in files.SETTINGS_FILES}
        has_same_images = settings["processor_config.json"] == {}
        if formula := family_by_config(config):
            has_same_images = family_of(processor, config, name) == formula.for_model(
                name, stored | {"config.json": config}, None
            )
        if has_same_images and files.read_template(named.folder) == processor.chat_template:
            return str(name)
    key = json.dumps([name, id(tokenizer), len(tokenizer), processor.chat_template, settings])
    if key not in _saved:
        last_part = re.sub(r"^\.*$", "model", Path(name).name)
        folder = Path(_scratch().name, str(len(_saved)), last_part)
        processor.save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(config))
        _saved[key] = folder
    return str(_saved[key])
