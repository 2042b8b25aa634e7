"""A weightless model folder for vLLM's front end, from the user's own files where there are any."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mmlab.core.messages import Text, join, say
from mmlab.models.files import read_json, read_template, small_files
from mmlab.models.model import Model
from mmlab.models.stand_in_tokenizer import stand_in_tokenizer

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)


def stand_in_files(model: Model, texts: Iterable[str]) -> dict[str, Any]:
    """JSON files by name. `texts` is what the tokenizer will be asked to encode."""
    family = model.family
    files = family.built_in_files(model.known_as)
    own = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": family.template}
    files["tokenizer_config.json"] = own | files["tokenizer_config.json"]
    files["chat_template.json"] = {"chat_template": family.template}
    return files | {
        "config.json": model.config,
        "tokenizer.json": stand_in_tokenizer(family, texts),
    }


def _without_remote_code(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_remote_code(item) for key, item in value.items() if key != "auto_map"}
    return value


def _copy_own_files(source: Path, folder: Path, with_code: bool) -> None:
    for path in small_files(source, with_code):
        if path.name.endswith("config.json") and not with_code:
            settings = _without_remote_code(read_json(source, path.name))
            (folder / path.name).write_text(json.dumps(settings))
        elif not path.name.endswith(".index.json"):  # it names weights that are not there
            shutil.copyfile(path, folder / path.name)


def describe_stand_ins(parts: Iterable[str]) -> Text:
    """Put the parts that `write_folder` returned into words."""
    names = {
        "config": say("models.stand-in-config"),
        "tokenizer": say("models.stand-in-tokenizer"),
        "processor settings": say("models.stand-in-processor"),
        "chat template": say("models.stand-in-template"),
    }
    return join((names[part] for part in parts), ", ")


def write_folder(
    model: Model, texts: Iterable[str], folder: Path, with_code: bool = False
) -> list[str]:
    """Returns which parts are stand-ins. The model's own code is left out unless `with_code`."""
    source = model.folder
    folder.mkdir()
    if source and not model.family.has_formula:
        _copy_own_files(source, folder, with_code)
        return []
    files = stand_in_files(model, texts)
    stand_ins = [] if read_json(source, "config.json").get("architectures") else ["config"]
    for part, names in (("tokenizer", _TOKENIZER_FILES), ("processor settings", _PROCESSOR_FILES)):
        own = {name: read_json(source, name) for name in names if name != "tokenizer.json"}
        has_file = source is not None and (source / names[0]).is_file()
        if has_file or (part != "tokenizer" and any(own.values())):
            files = {name: value for name, value in files.items() if name not in names}
            files |= {name: value for name, value in own.items() if value}
        else:
            stand_ins.append(part)
    if template := source and read_template(source):
        files["chat_template.json"] = {"chat_template": template}
    else:
        stand_ins.append("chat template")
    files.setdefault("tokenizer_config.json", {}).update(files["chat_template.json"])
    if source and "tokenizer" not in stand_ins:
        shutil.copyfile(source / "tokenizer.json", folder / "tokenizer.json")
    for name, value in files.items():
        (folder / name).write_text(json.dumps(_without_remote_code(value)))
    return stand_ins
