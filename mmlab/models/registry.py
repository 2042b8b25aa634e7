"""From a hub id, a short name or a folder to a model."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmlab.core.errors import NotCovered
from mmlab.core.messages import say
from mmlab.models import files, qwen
from mmlab.models.family import Family, Formula
from mmlab.models.gemma3 import Gemma3
from mmlab.models.gemma4 import Gemma4
from mmlab.models.llama4 import Llama4
from mmlab.models.model import Model, text_config_of
from mmlab.models.pixtral import Pixtral
from mmlab.models.smolvlm import SmolVlm
from mmlab.models.tokenizers import load_tokenizer

FAMILIES: tuple[Formula, ...] = (
    Gemma3(),
    Llama4(),
    Gemma4(),
    *qwen.FAMILIES,
    SmolVlm(),
    Pixtral(),
)
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_VISION_KEY = re.compile(r"vision|visual|image|img|^mm_|thinker")


def full_name(name: str | os.PathLike[str]) -> str:
    """A short name such as "gemma3-4b" as its hub id. Anything else stays as it is."""
    text = os.path.expanduser(name).strip()
    if os.path.isdir(text):
        return text
    key = re.sub(r"[\W_]", "", text.lower())
    for family in FAMILIES:
        for short, full in family.short_names.items():
            spellings = (full, full.split("/")[1])
            if key == short or text.lower() in (each.lower() for each in spellings):
                return full
    return text


def _family_by_name(name: str) -> Formula | None:
    for text in (name.rstrip("/").rsplit("/", 1)[-1], name):
        for family in FAMILIES:
            if re.search(family.name_pattern, text, re.IGNORECASE):
                return family
    return None


def _find_folder(name: str, download: bool, with_code: bool) -> Path | str:
    """Where the model's files are, or else why they are not at hand."""
    if os.path.isdir(name):
        return Path(name)
    if not _HUB_ID.fullmatch(name):
        return say("models.not-a-model-name")
    cached = files.cached_folder(name)
    is_whole = cached is not None and (cached / "tokenizer.json").is_file() and not with_code
    if is_whole or not download:
        return cached or say("models.not-cached")
    fetched = files.download_folder(name, with_code)
    return fetched if isinstance(fetched, Path) else cached or fetched


def _by_formula(
    name: str, known_as: str, family: Formula, folder: Path | None, own: dict[str, Any]
) -> Model:
    config, built_in = own["config.json"], family.built_in_files(known_as)["config.json"]
    if not config.get("architectures") or not config.get("model_type"):
        config = built_in | config
    at_hand = own | {"config.json": config}
    if folder and (path := folder / "tokenizer.json").is_file():
        at_hand["count_tokens"] = lambda text: len(load_tokenizer(path).encode(text))
    return Model(
        name,
        family.for_model(known_as, at_hand),
        folder,
        config,
        known_as,
        takes_images=not str(config["model_type"]).endswith("_text"),
        text_defaults=text_config_of(built_in),
    )


def _by_processor(name: str, folder: Path, own: dict[str, Any], trust_remote_code: bool) -> Model:
    from mmlab.models.processor import load_processor

    model = Model(name, Family(), folder, own["config.json"], name)
    if not own["preprocessor_config.json"] and not own["processor_config.json"]:
        if not any(map(_VISION_KEY.search, model.config)):
            return replace(model, takes_images=False)
        return replace(model, uncounted=say("models.no-processor-config"))
    try:
        family, defaults = load_processor(folder, model.signature, trust_remote_code)
        if family.marker:
            family.cost(64, 64)  # a broken processor shows here, not in the middle of a diagnosis
    except NotCovered as reason:
        if trust_remote_code or not any("auto_map" in each for each in own.values()):
            return replace(model, uncounted=reason.args[0])
        return replace(model, uncounted=say("models.needs-remote-code"))
    return replace(model, family=family, text_defaults=defaults, takes_images=bool(family.marker))


def find_model(
    name: str | os.PathLike[str],
    download: bool = False,
    served_as: str = "",
    trust_remote_code: bool = False,
) -> Model:
    """The hub is asked only with `download`, or when the name alone does not tell the family."""
    name = known_as = full_name(name)
    family = _family_by_name(name)
    found = _find_folder(name, download or family is None, trust_remote_code)
    folder = found if isinstance(found, Path) else None
    own = {file: files.read_json(folder, file) for file in files.SETTINGS_FILES}
    if own["config.json"].get("model_type"):
        family = next((each for each in FAMILIES if each.recognises(own["config.json"])), None)
    elif family is None and served_as:  # a path on the server, such as /mnt/model
        known_as = full_name(served_as)
        family = _family_by_name(known_as)
    if family:
        return _by_formula(name, known_as, family, folder, own)
    if folder and own["config.json"]:
        return _by_processor(name, folder, own, trust_remote_code)
    why = say("models.no-config") if folder else found
    uncounted = (
        say("models.no-files", model=name[:80], reason=why) if name else say("models.no-model")
    )
    return Model(name, Family(), None, {}, name, uncounted=uncounted)
