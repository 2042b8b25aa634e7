"""Results made fit for the public, field by field, as the allow-list says."""

import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from mmlab.analysis.diagnose import Diagnosis
from mmlab.analysis.scan import Scan, Scanned
from mmlab.core.behaviour import Behaviour
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError
from mmlab.core.gpus import find_gpu
from mmlab.core.known_errors import recognise
from mmlab.core.media import Image
from mmlab.core.request import Message, Request
from mmlab.core.result import Basis, Result, rewrite
from mmlab.core.secrets import HIDDEN
from mmlab.core.storage import to_plain
from mmlab.core.trace import Trace
from mmlab.diagnosis.neutral_text import is_neutral
from mmlab.reports import environment, harmless, logs
from mmlab.reports.allowed import FIELDS, Rule, map_fields, map_strings, name_of, strings_of
from mmlab.reports.image_metadata import without_metadata
from mmlab.reports.public_names import LOCAL_MODEL, public_frame, public_model
from mmlab.reports.scrub import looks_random, scrub, scrub_error, without_addresses
from mmlab.reports.spelled import without_spelled_secrets
from mmlab.reports.vocabulary import foreign_words, words_of
from mmlab.reports.without_text import PromptWords

_CLASS_NAME = re.compile(
    r"\b[A-Z][A-Za-z0-9_]{1,40}(?:For[A-Z][A-Za-z]+|Error|Exception|Config|Model)\b"
)
_QUOTE_OR_WORD = re.compile(r"""(?<!\w)'[^'\n]*'(?!\w)|"[^"\n]*"|\S*[^\s.,;:)]""")
_FILE_NAME = re.compile(r".+\.[A-Za-z]\w{1,11}|\d{8,}")


def _is_vllms_own(error: str | None) -> bool:
    """Return whether the catalogue knows the error, whose words a prompt may share by chance."""
    return bool(error and not foreign_words(error) and next(recognise(error, ""), None))


def _empty(owner: Any, name: str, value: Any) -> Any:
    (field,) = (each for each in dataclasses.fields(owner) if each.name == name)
    if field.default is not dataclasses.MISSING:
        return field.default
    return type(value)() if isinstance(value, (str, bytes, tuple, dict)) else None


class _Publisher:
    """First the values, by which it learns what is private. Then the text that may repeat them."""

    def __init__(
        self, results: Sequence[Result], keep_images: bool, prompt: PromptWords | None
    ) -> None:
        self._prompt = prompt
        self._keep_images = keep_images
        self._withheld: set[str] = set()
        self._published: set[str] = set()  # the words of models, flags and keys
        self._models: dict[str, str] = {}
        self._replacements: list[tuple[str, str]] = []
        self._cleaned_image = cache(without_metadata)
        self.free = cache(self._free)
        self._own = cache(self._own_words_only)
        self.withholds_prompt = False
        for found in results:
            if isinstance(found, Diagnosis):
                names = (found.deployment.model, found.public_model)  # the second may be served
                known = (name for name in map(public_model, names) if name != LOCAL_MODEL)
                if public := next(known, None):
                    self._models |= dict.fromkeys(names, public)
        self._served = next(iter(self._models.values()), None)

    def _model(self, name: str) -> str:
        if name not in self._models:
            self._models[name] = public_model(name)
        self._published |= words_of(self._models[name])
        return self._models[name]

    def _named_model(self, owner: Any, name: str | None) -> str | None:
        if name is None:
            return None
        if isinstance(owner, Request):  # there it is a served name
            if name not in self._models:
                self._withheld.add(name)
            return self._models.get(name, self._served)
        if isinstance(owner, Basis) and name not in self._models and not os.path.exists(name):
            if "/" not in name and not foreign_words(name):  # "default processor settings"
                return name
            name, bracket, remark = name.partition(" (")  # "… (stand-in)"
            return self._model(name) + bracket + self._own_words_only(remark)
        return self._model(name)

    def _kept(self, given: Any, kept: Any) -> Any:
        self._published |= words_of(" ".join(strings_of(kept)))
        self._withheld |= set(strings_of(given)) - set(strings_of(kept))
        return kept

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        free = {name: given[name] for name in harmless.FREE_OPTIONS if name in given}
        others = {name: value for name, value in given.items() if name not in free}
        kept = self._kept(others, harmless.by_name(others, harmless.OPTIONS))
        for name in ("chat_template", "chat_template_kwargs", "documents"):
            self.withholds_prompt |= kept.get(name) != given.get(name)
        return dict(kept | free)

    def value(self, owner: Any, name: str, rule: Rule | None, value: Any) -> Any:
        match rule:
            case "model":
                return self._named_model(owner, value)
            case "flags":
                return self._kept(value, harmless.by_name(value, harmless.FLAGS))
            case "options":
                return self._options(value)
            case "settings":
                return self._kept(value, harmless.settings(value))
            case "variables":
                return self._kept(value, environment.variables(value))
            case "collect_env":
                return environment.filtered_collect_env(value)
            case "free" if isinstance(owner, Message) and owner.role != "tool" and "name" in value:
                speaker = value["name"] if is_neutral(str(value["name"])) else "someone"
                return value | {"name": self._kept(value["name"], speaker)}
            case "evidence":
                return logs.rebuilt_evidence(owner)
            case "frames":
                return tuple(map(public_frame, value))
            case "version" if isinstance(value, str):
                return self._kept(value, environment.version(value))
            case "version" if value:  # as in "vLLM 0.9.2+acme"
                return tuple(re.sub(r"\d+\.\d\S*", self._version, each) for each in value)
            case "gpu" if value and foreign_words(value):
                gpu = find_gpu(value)
                return f"{gpu.name} {gpu.memory_gib}GB" if gpu else value
            case "pixels" if self._keep_images:
                return self._cleaned_image(value) if value and isinstance(owner, Image) else value
            case "private" | "dropped" | "pixels" | None:
                if rule == "private" and not isinstance(value, bytes):
                    self._withheld |= set(strings_of(to_plain(value)))
                return _empty(owner, name, value)
        return value

    def _version(self, found: re.Match[str]) -> str:
        return str(self._kept(found[0], environment.version(found[0])))

    def settle(self) -> None:
        """Between the two steps: which of the withheld values to look for in text."""
        renamed = {old: new for old, new in self._models.items() if old != new and "/" in old}
        wanted = {
            text: HIDDEN
            for text in self._withheld
            if 4 <= len(text) <= 2000
            and (foreign_words(text, self._published) or _FILE_NAME.fullmatch(text))
            and not any(text in model for model in self._models.values())
        }
        self._replacements = sorted((wanted | renamed).items(), key=lambda pair: -len(pair[0]))

    def _without_withheld(self, text: str) -> str:
        for old, new in self._replacements:
            if old in text:
                whole_word = rf"(?<![A-Za-z0-9]){re.escape(old)}(?![A-Za-z0-9])"
                text = re.sub(whole_word if len(old) < 8 else re.escape(old), new, text)
        return text

    def _free(self, text: str) -> str:
        return text if is_neutral(text) else scrub(self._without_withheld(text))

    def _own_words_only(self, text: str) -> str:
        text = without_addresses(self._without_withheld(text))
        text = self._prompt.hide_in_message(text) if self._prompt else text
        classes = [name for name in _CLASS_NAME.findall(text) if not looks_random(name)]
        known = self._published | words_of(" ".join(classes))
        if not foreign_words(text, known):
            return text
        return _QUOTE_OR_WORD.sub(lambda at: HIDDEN if foreign_words(at[0], known) else at[0], text)

    def _error(self, text: str) -> str:
        text = self._prompt.hide_in_error(text) if self._prompt else text
        if not foreign_words(text, self._published) and self.free(text) == text:
            return text
        return scrub_error(self._without_withheld(text))

    def text(self, owner: Any, name: str, rule: Rule | None, value: Any) -> Any:
        match rule:
            case "own" | "evidence" | "version":
                return map_strings(value, self._own)
            case "free" | "label" | "gpu":
                return map_strings(value, self.free)
            case "error" if isinstance(owner, (Behaviour, Trace)) and _is_vllms_own(value):
                return map_strings(value, self._own)
            case "error":
                return map_strings(value, self._error)
            case "options":
                free = {key: value[key] for key in harmless.FREE_OPTIONS if key in value}
                return value | map_strings(free, self.free)
        return value


def _embedded(value: Any) -> Any:
    try:
        return value.embedded() if isinstance(value, Image) else value
    except OSError as error:
        raise MmlabError(f"Cannot read {value.name} to keep it: {error.strerror}.") from error


def _annotated(old: Result, new: Any) -> Any:
    """What a reader must know of the things that were left out."""
    if isinstance(old, Scan):
        rows = enumerate(zip(old.problems, new.problems, strict=True), 1)
        new = replace(new, problems=tuple(_numbered(number, *pair) for number, pair in rows))
    deployment = getattr(old, "deployment", None)
    if isinstance(deployment, Deployment) and deployment.model != new.deployment.model:
        note = f"The model's own name or folder is withheld. It stands as {new.deployment.model}."
        new = replace(new, basis=replace(new.basis, assumptions=(*new.basis.assumptions, note)))
    return new


def _numbered(number: int, old: Scanned, new: Scanned) -> Scanned:
    is_line = re.fullmatch(r"line \d+", old.name)
    return replace(new, name=old.name if is_line else f"item {number}")


def publish(
    results: Sequence[Result], title: str, keep_images: bool, prompt: PromptWords | None
) -> tuple[tuple[Result, ...], str]:
    """The results and the user's title, with only what the allow-list lets through."""
    if unknown := [type(each).__name__ for each in results if name_of(type(each)) not in FIELDS]:
        raise MmlabError(f"A report cannot hold a {unknown[0]}. Leave that result out.")
    publisher, given = _Publisher(results, keep_images, prompt), tuple(results)
    public = map_fields(rewrite(given, _embedded) if keep_images else given, publisher.value)
    publisher.settle()
    public = without_spelled_secrets(public, publisher.free, publisher.withholds_prompt)
    public = map_fields(public, publisher.text)
    return tuple(map(_annotated, given, public)), publisher.free(title)
