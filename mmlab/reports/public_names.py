"""Decides which names are known to be public, and filters settings and environments by them.

A name that only looks public may belong to a fork, a folder or a private repository.
"""

import builtins
import dataclasses
import gzip
import json
import os
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from mmlab.core.errors import MmlabError
from mmlab.core.facts import FOLDER, read_facts
from mmlab.core.gpus import GPUS
from mmlab.core.log import Frame
from mmlab.diagnosis.request_fixes import FOREIGN_MARKER
from mmlab.models.names import LOCAL_MODEL
from mmlab.models.registry import all_families, find_model

POLICY = read_facts("reports.toml")
SOURCE_NAMES = FOLDER / "source_names.json.gz"  # written by scripts/record_public_names.py

_ATOMS = {atom for family in all_families() for atom in family.atoms if atom.strip()}
MARKER = "|".join([FOREIGN_MARKER.pattern, *map(re.escape, sorted(_ATOMS, key=len, reverse=True))])
_SENTENCE_FOLDERS = ("messages", "known_errors")
_UNNAMED_FUNCTIONS = ("<module>", "<lambda>", "<listcomp>", "<dictcomp>", "<genexpr>")
_TOKEN = re.compile(r"[\w.+/-]+")
_NUMBER = re.compile(
    r"-?\d{1,13}(?:\.\d{1,17})?(?:e-?\d{1,3}|(?:x\d{1,7}){1,2})?(?:[kmgt]i?b?|[bsx]|px|ghz)?"
    r"|\d{4}-\d\d-\d\d"
)
_VERSION = re.compile(
    r"\d{1,4}(?:\.\d{1,4}){1,3}(?:\.?(?:a|b|rc|post|dev)\d{1,8}){0,3}"
    r"(?:\+(?:(?:g[0-9a-f]{7,9}|d\d{8}|cu\d{2,3}|cpu|rocm[\d.]{1,5})\b\.?)+)?"
)
_IP_ADDRESS = re.compile(r"[1-9]\d{0,2}(?:\.\d{1,3}){3}")
_BUILD_LABEL = re.compile(r"\d+(?:ubuntu|deb|amzn)\d*|(?:el|amzn|glibc|sxm|hbm|cu|deb|v)\d+\w?")

_ENV_FACT = re.compile(
    r"(?:GPU models and configuration\s*: *)?"
    r"(OS|(?:GCC|Clang|CMake|Libc|PyTorch|Python|vLLM|ROCM|cuDNN|Nvidia driver) [vV]ersion"
    r"|(?:CUDA|HIP|MIOpen) runtime version|(?:CUDA|ROCM|XPU) used to build PyTorch|Python platform"
    r"|Is (?:debug build|CUDA available)|GPU \d+|Architecture|CPU\(s\)|Model name|CUDA Archs)"
    r"\s*: *(.+)"
)
_ENV_PACKAGE = re.compile(r"(?:\[(?:pip3?|uv|conda)\] +)?([A-Za-z][\w.-]*)(?:==| +)(\d\S*)(?: .*)?")
_ENV_VARIABLE = re.compile(r"([A-Z][A-Z0-9_]*)=(.*)")
_LIBRARY_VARIABLE = re.compile(r"(?:VLLM|CUDA|NCCL|TORCH|PYTORCH|NVIDIA|OMP)\w+")
_PRIVATE_VARIABLE = re.compile(r"KEY|TOKEN|SECRET|PASS|HOST|PORT|ADDR|_ID\b|_IP\b")


def strings_in(value: Any) -> Iterator[str]:
    """Yield each string in a JSON-like value, keys included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from strings_in(list(value.items()))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from strings_in(item)


@cache
def _source_names() -> dict[str, frozenset[str]]:
    names = json.loads(gzip.decompress(SOURCE_NAMES.read_bytes()))
    return {kind: frozenset(values) for kind, values in names.items()}


def _normalized(name: str) -> str:
    return name.lower().lstrip("-").replace("-", "_")


@cache
def _public_names() -> frozenset[str]:
    """Return the names in mmlab's facts. Sentences there, and comments anywhere, add nothing."""
    names = {name for name in dir(builtins) if name[0].isupper()}
    names.update(name for name in _source_names()["classes"] if re.search("[a-z].*[A-Z]", name))
    for path in FOLDER.rglob("*"):
        file = path.relative_to(FOLDER)
        if path.suffix in (".json", ".toml") and file.parts[0] not in _SENTENCE_FOLDERS:
            names.update(strings_in(read_facts(file.as_posix())))
    for gpu in GPUS:
        names.update(gpu.name.split())
    for family in all_families():
        names.update(field.name for field in dataclasses.fields(family))
        names.update(family.title.split())
    markers = [name for name in names if name.startswith("<")]
    names.update(_TOKEN.findall(" ".join(markers)))
    return frozenset(_normalized(name) for name in names if " " not in name)


def _is_public_token(token: str) -> bool:
    name = _normalized(token)
    if name in _public_names() or name.removeprefix("no_") in _public_names():
        return True
    if any(form.fullmatch(token.lower()) for form in (_NUMBER, _VERSION, _BUILD_LABEL)):
        return not _IP_ADDRESS.fullmatch(token)
    if "/" in token:
        return is_public_model(token)
    # A100-SXM4-80GB is made of names, but a phone number is not.
    parts = re.findall(r"\w+", token)
    has_letters = any(map(str.isalpha, token))
    return has_letters and parts != [token] and all(map(_is_public_token, parts))


def is_public(text: str) -> bool:
    """Return whether a text holds only numbers, markers and public names."""
    bare = re.sub(rf"\\[nrt]|{MARKER}", " ", text)
    tokens = (token.strip(".") for token in _TOKEN.findall(bare))
    return all(_is_public_token(token) for token in tokens if token.strip("+/-"))


def _public_words(text: str) -> str:
    """Return the text with "…" in place of each path and each word that is not public."""
    text = re.sub(r"\S*/\S*/\S*", "…", text[:200])
    return re.sub(r"[^\W_]+", lambda word: word[0] if is_public(word[0]) else "…", text)


def public_version(text: str) -> str:
    """Return a version without a private build label, so 0.9.2+acme becomes 0.9.2."""
    version = _VERSION.search(text)
    return version[0].rstrip(".") if version else _public_words(text)


def _words_of_model(name: str) -> set[str]:
    """Return a model name's words, without sizes and versions such as the 72 of 72B."""
    return set(re.findall(r"[^\W\d_]+|\d{5,}", name.lower()))


@cache
def _public_model_words() -> set[str]:
    names = (*_source_names()["models"], *read_facts("shapes.json"), *POLICY["variant_words"])
    return _words_of_model(" ".join(names))


def is_public_model(name: str) -> bool:
    """Return whether a name is a known publisher's hub id, made of words of public models."""
    owner, _, repository = name.partition("/")
    if owner not in POLICY["publishers"] or not re.fullmatch(r"[\w.-]+", repository):
        return False
    return not os.path.exists(name) and _words_of_model(repository) <= _public_model_words()


def public_model(name: str) -> str:
    """Return the name if it is public, or else the hub id of the same family and size."""
    if not name or is_public_model(name):
        return name
    try:
        model = find_model(name)
    except MmlabError:  # its files are damaged
        return LOCAL_MODEL
    # Any other model's files may have come from a private repository.
    return model.public_name if model.family.has_formula else LOCAL_MODEL


def public_frame(frame: Frame) -> Frame:
    """Return the frame without its source line, and without names that no release has."""
    names = _source_names()
    if frame.path in names["files"]:
        is_known = frame.function in names["functions"] or frame.function in _UNNAMED_FUNCTIONS
        return Frame(frame.path, frame.line, frame.function if is_known else "…")
    package = frame.path.partition("/")[0]
    is_in_library = f"{package}/__init__.py" in names["files"]
    return Frame(f"{package}/<unknown file>" if is_in_library else "<other code>", frame.line, "…")


def public_variables(variables: dict[str, str]) -> dict[str, str]:
    """Return vLLM's, CUDA's and PyTorch's variables that are set to a number or a public name."""
    return {
        name: value
        for name, value in variables.items()
        if _LIBRARY_VARIABLE.fullmatch(name)
        and not _PRIVATE_VARIABLE.search(name)
        and is_public(f"{name} {value}")
        and "/" not in value
    }


def _public_env_line(line: str) -> str | None:
    if fact := _ENV_FACT.fullmatch(line):
        name, value = fact.groups()
        is_build = name in ("vLLM Version", "PyTorch version")
        return f"{name}: {public_version(value) if is_build else _public_words(value)}"
    if package := _ENV_PACKAGE.fullmatch(line):
        name, version = package.groups()
        is_known = re.split("[-_]", name)[0] in POLICY["names"]["packages"] and is_public(name)
        return f"{name}=={public_version(version)}" if is_known else None
    variable = _ENV_VARIABLE.fullmatch(line)
    return line if variable and public_variables({variable[1]: variable[2]}) else None


def public_collect_env(text: str) -> str:
    """Return collect_env's versions, hardware and known packages, without hosts or paths."""
    lines = (_public_env_line(line.strip()) for line in text.splitlines())
    return "\n".join(dict.fromkeys(filter(None, lines)))
