"""Names that are known to be public. A name that only looks public may be a fork's or a folder."""

import gzip
import json
import os
import re
from functools import cache
from pathlib import Path

from mmlab.core.errors import MmlabError
from mmlab.core.log import Frame
from mmlab.models.registry import FAMILIES, find_model
from mmlab.models.shape import BUILT_IN_FILE

RECORD = Path(__file__).with_name("public_names.json.gz")  # by scripts/record_public_names.py
LOCAL_MODEL = "local-model"  # for a model that is like none that mmlab knows
PUBLISHERS = (
    *("google", "meta-llama", "Qwen", "mistralai", "mistral-community", "HuggingFaceTB"),
    *("HuggingFaceM4", "llava-hf", "OpenGVLab", "microsoft", "nvidia", "deepseek-ai", "openbmb"),
    *("zai-org", "THUDM", "moonshotai", "allenai", "ibm-granite", "CohereLabs", "Salesforce"),
    *("facebook", "openai", "openai-community", "baidu", "tencent", "PaddlePaddle", "AIDC-AI"),
    *("internlm", "LiquidAI", "RedHatAI", "neuralmagic", "unsloth"),
)
_VARIANT_WORDS = (
    *("awq", "gptq", "gguf", "bnb", "bit", "int", "fp", "nvfp", "bf", "dynamic", "block", "qat"),
    *("quantized", "unquantized", "unsloth", "w", "a", "q", "hf", "chat", "base", "thinking"),
)
_UNNAMED_FUNCTIONS = ("<module>", "<lambda>", "<listcomp>", "<dictcomp>", "<genexpr>")


@cache
def _recorded() -> dict[str, frozenset[str]]:
    names = json.loads(gzip.decompress(RECORD.read_bytes()))
    return {kind: frozenset(values) for kind, values in names.items()}


@cache
def _built_in_models() -> tuple[str, ...]:
    short_named = [name for family in FAMILIES for name in family.short_names.values()]
    return (*json.loads(BUILT_IN_FILE.read_bytes()), *short_named)


def _words(name: str) -> set[str]:
    """Return a model name's words, without sizes and versions such as the 72 of 72B."""
    return set(re.findall(r"[^\W\d_]+|\d{5,}", name.lower()))


@cache
def _model_words() -> set[str]:
    return _words(" ".join((*_recorded()["models"], *_built_in_models(), *_VARIANT_WORDS)))


def is_public_model(name: str) -> bool:
    """Return whether a known publisher's hub id holds only words of public models' names."""
    owner, _, repository = name.partition("/")
    if owner not in PUBLISHERS or not re.fullmatch(r"[\w.-]+", repository):
        return False
    return not os.path.exists(name) and _words(repository) <= _model_words()


def public_model(name: str) -> str:
    """Return the name if it is public, or else the hub id of the same family and size."""
    if not name or is_public_model(name):
        return name
    try:
        model = find_model(name)
    except MmlabError:  # its files are damaged
        return LOCAL_MODEL
    if not model.family.has_formula:
        return LOCAL_MODEL
    for known in _built_in_models():
        same_size = known.partition("/")[2].lower().removesuffix("-instruct").removesuffix("-it")
        if same_size in name.lower() and find_model(known).family.key == model.family.key:
            return known
    return model.family.public_name()


def public_frame(frame: Frame) -> Frame:
    """Return the frame without its source line, and without names that no release has."""
    names = _recorded()
    if frame.path in names["files"]:
        is_known = frame.function in names["functions"] or frame.function in _UNNAMED_FUNCTIONS
        return Frame(frame.path, frame.line, frame.function if is_known else "…")
    package = frame.path.partition("/")[0]
    is_in_library = f"{package}/__init__.py" in names["files"]
    return Frame(f"{package}/<unknown file>" if is_in_library else "<other code>", frame.line, "…")
