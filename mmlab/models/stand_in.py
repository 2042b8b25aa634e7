"""A model folder without weights, for vLLM's front end. Stand-ins replace any missing files.

The stand-in tokenizer has the real ids for markers and newlines, and about one token per word.
"""

import itertools
import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mmlab.core.messages import Text, join, say
from mmlab.models.family import Family
from mmlab.models.files import read_json, read_template, small_files
from mmlab.models.model import Model

_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_PROCESSOR_SETTINGS = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
# Every word has a bounded length, since a byte-level vocabulary stores each of its prefixes.
_WORD = r" {2,32}| ?[A-Z]?[a-z]{1,12}|[\s\S]"
_ANY_WORD = "<word>"
_FIRST_SPARE_ID = 20_000
# Byte-level vocabularies spell a printable byte as itself, and the other bytes from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_SPELLING = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(256 + index) for index, byte in enumerate(_UNPRINTABLE)
}


def _vocabulary(family: Family, words: Iterable[str]) -> dict[str, int]:
    """Return the family's known tokens, with spare ids for the other words."""
    vocabulary = dict(family.atoms)
    for tokens in family.phrases.values():
        vocabulary |= dict(tokens)
    used = set(vocabulary.values())
    spare = (token for token in itertools.count(_FIRST_SPARE_ID) if token not in used)
    return vocabulary | {word: next(spare) for word in sorted(set(words) - vocabulary.keys())}


def _splitter(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _word_model(family: Family, text: str) -> dict[str, Any]:
    """Return a tokenizer model in which any word that is not in `text` is the token <word>."""
    words = {*re.findall(_WORD, text), *text, _ANY_WORD}
    return {
        "pre_tokenizer": _splitter(rf"\n\n|{_WORD}"),  # some vocabularies have a token for it
        "decoder": {"type": "Fuse"},
        "model": {
            "type": "WordPiece",
            "unk_token": _ANY_WORD,
            "continuing_subword_prefix": "",
            "max_input_chars_per_word": 100,
            "vocab": _vocabulary(family, words | {word.strip() or word for word in words}),
        },
    }


def _byte_level_model(family: Family, text: str) -> dict[str, Any]:
    """Return a tokenizer model that merges each word of `text` from the left, byte by byte."""
    prefixes: set[str] = set()
    for word in set(re.findall(_WORD, text)):
        spelled = "".join(_BYTE_SPELLING[byte] for byte in word.encode())
        prefixes.update(spelled[:end] for end in range(2, len(spelled) + 1))
    space = _BYTE_SPELLING[ord(" ")]
    merge_order = sorted(prefixes, key=lambda prefix: (prefix[0] != space, -len(prefix), prefix))
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps = [_splitter(family.byte_level_split), byte_level | {"use_regex": False}]
    return {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": _vocabulary(family, [*_BYTE_SPELLING.values(), *prefixes]),
            "merges": [[prefix[:-1], prefix[-1]] for prefix in merge_order],
        },
    }


def _tokenizer_file(family: Family, texts: Iterable[str]) -> dict[str, Any]:
    """Return a tokenizer.json. Only a byte-level one, which has no <word>, depends on `texts`."""
    text = " ".join([family.template, *map(chr, range(32, 127)), "\n\t"])
    atoms = dict(family.atoms)
    if family.byte_level_split:
        core = _byte_level_model(family, " ".join([text, "seconds", *texts]))
    else:
        core = _word_model(family, text)
        atoms[_ANY_WORD] = core["model"]["vocab"][_ANY_WORD]  # so that it survives decoding
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    sequence: list[dict[str, Any]] = [{"Sequence": {"id": "A", "type_id": 0}}]
    special_tokens = {}
    if bos := family.bos:
        sequence.insert(0, {"SpecialToken": {"id": bos, "type_id": 0}})
        special_tokens[bos] = {"id": bos, "ids": [atoms[bos]], "tokens": [bos]}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": token, "content": atom, "special": bool(atom.strip()), **flags}
            for atom, token in atoms.items()
        ],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": sequence,
            "pair": [*sequence, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": special_tokens,
        },
        **core,
    }


def stand_in_files(model: Model, texts: Iterable[str]) -> dict[str, Any]:
    """Return stand-ins for a model's JSON files. `texts` is what the tokenizer will encode."""
    family = model.family
    files = family.built_in_files(model.known_as)
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": family.template}
    return files | {
        "config.json": model.config,
        "tokenizer_config.json": defaults | files["tokenizer_config.json"],
        "chat_template.json": {"chat_template": family.template},
        "tokenizer.json": _tokenizer_file(family, texts),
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
        elif not path.name.endswith(".index.json"):  # that would list weights that are missing
            shutil.copyfile(path, folder / path.name)


def write_folder(
    model: Model, texts: Iterable[str], folder: Path, with_code: bool = False
) -> list[str]:
    """Write the model's folder, and return the codes of the parts that are stand-ins.

    The model's remote code is left out unless `with_code` is set.
    """
    source = model.folder
    folder.mkdir()
    if source and not model.family.has_formula:
        _copy_own_files(source, folder, with_code)
        return []
    files = stand_in_files(model, texts)

    def use_own(names: tuple[str, ...]) -> None:
        for name in names:
            files.pop(name, None)
            if settings := read_json(source, name):
                files[name] = settings

    stand_ins = [] if read_json(source, "config.json").get("architectures") else ["config"]
    if source and (source / "tokenizer.json").is_file():
        del files["tokenizer.json"]
        shutil.copyfile(source / "tokenizer.json", folder / "tokenizer.json")
        use_own(_TOKENIZER_SETTINGS)
    else:
        stand_ins.append("tokenizer")
    if any(read_json(source, name) for name in _PROCESSOR_SETTINGS):
        use_own(_PROCESSOR_SETTINGS)
    else:
        stand_ins.append("processor settings")
    if template := source and read_template(source):
        files["chat_template.json"] = {"chat_template": template}
    else:
        stand_ins.append("chat template")
    files.setdefault("tokenizer_config.json", {}).update(files["chat_template.json"])
    for name, value in files.items():
        (folder / name).write_text(json.dumps(_without_remote_code(value)))
    return stand_ins


def describe_stand_ins(codes: Iterable[str]) -> Text:
    """Put the codes that `write_folder` returned into words."""
    names = {
        "config": say("models.stand-in-config"),
        "tokenizer": say("models.stand-in-tokenizer"),
        "processor settings": say("models.stand-in-processor"),
        "chat template": say("models.stand-in-template"),
    }
    return join((names[code] for code in codes), ", ")
