"""Turns results into what may be published, and lists the user's text that remains in them.

Privacy follows from structure. A template is mmlab's own and is published. Each of its values is
published only if it is a number, a public name or text that the report shows anyway. A plain
string is someone else's words, so it is scanned for secrets and listed for review.
"""

import json
import numbers
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from mmlab.analysis.diagnose import Diagnosis
from mmlab.analysis.scan import Scan
from mmlab.analysis.verify import Verification
from mmlab.core.behaviour import Behaviour
from mmlab.core.finding import Finding
from mmlab.core.gpus import find_gpu
from mmlab.core.messages import Text, counted, join, say
from mmlab.core.request import Message, Request
from mmlab.core.result import Basis, Result, rewrite
from mmlab.core.secrets import HIDDEN, is_secret_name, scrub, scrub_error
from mmlab.core.storage import to_plain
from mmlab.core.trace import Trace
from mmlab.models.names import LOCAL_MODEL
from mmlab.reports import public_names
from mmlab.reports.allow_list import Rule, left_out, map_fields, map_strings
from mmlab.reports.free_text import FREE_TEXT_OPTIONS, FreeText, place_of, whole_texts
from mmlab.reports.images import without_metadata
from mmlab.reports.neutral_text import (
    PromptWords,
    is_neutral,
    with_note,
)
from mmlab.reports.public_names import POLICY, is_public, strings_in
from mmlab.reports.token_ids import without_spelled_secrets

_FLAGS = (*POLICY["engine_flags"], *POLICY["server_flags"])
_OPTIONS = (*POLICY["sampling_options"], *POLICY["request_options"])
_KEY = re.compile(r"[A-Za-z][\w.-]{0,60}", re.ASCII)


def _is_description(model: str) -> bool:
    """Return whether a stored basis describes its models in words, instead of naming one."""
    name = model.partition(" (")[0]
    return type(model) is str and " " in name and "/" not in name and not os.path.exists(name)


def _is_key(key: Any) -> bool:
    """Return whether a key looks like the name of a setting, and holds no secret."""
    return bool(_KEY.fullmatch(str(key))) and (is_public(str(key)) or scrub(str(key)) == key)


def _settings(value: Any) -> Any:
    """Return a JSON value with each string hidden, unless it is a public name."""
    if isinstance(value, dict):
        return {key: _settings(item) for key, item in value.items() if _is_key(key)}
    if isinstance(value, (list, tuple)):
        return type(value)(map(_settings, value))
    if value is None or isinstance(value, (int, float)):
        return value
    text = str(value)
    return text if is_neutral(text) or is_public(text) else HIDDEN


def _harmless(given: dict[str, Any], harmless_names: Collection[str]) -> dict[str, Any]:
    """Return flags or options, with None for each value that is withheld."""
    kept = {}
    for name, value in given.items():
        if isinstance(value, str) and value.startswith("{"):
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        is_harmless = isinstance(value, bool) or name in harmless_names
        # vLLM would reject a value with a hidden part, whereas a chat template only prints it.
        is_usable = _settings(value) == value or name == "chat_template_kwargs"
        if _is_key(name):
            kept[name] = _settings(value) if is_harmless and is_usable else None
    return kept


def _split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the options that are free text, such as tools, and the others."""
    texts = {key: options[key] for key in FREE_TEXT_OPTIONS if key in options}
    return texts, {key: value for key, value in options.items() if key not in texts}


def _version_note(note: Any) -> str:
    """Return a note such as "vLLM 0.9.2+acme at HOST" without the build label and the host."""
    if isinstance(note, Text):
        return note.map_values(_version_note)

    def public_form(word: re.Match[str]) -> str:
        forms = (word[0], word[0].partition("+")[0])
        return next(filter(is_public, forms), "…")

    return re.sub(r"\S+", public_form, str(note))


def _without_named_secrets(value: Any) -> Any:
    """Hide each string of an object whose key, such as "password", says that it is a secret."""
    if not isinstance(value, dict):
        return value
    return {
        key: HIDDEN if isinstance(item, str) and is_secret_name(str(key)) else item
        for key, item in value.items()
    }


def _rebuilt_line(finding: Finding) -> Text | None:
    """Return a known error's line in the catalogue's wording, or None for an unknown error."""
    for raised in finding.traceback:
        if raised.message:
            return join([raised.type.rpartition(".")[2], raised.message], ": ")
    return finding.error if isinstance(finding.error, Text) else None


def _with_known_line(finding: Finding) -> Finding:
    """Replace the line that a finding quotes, which may hold anything, with the known wording."""
    rebuilt, evidence = _rebuilt_line(finding), finding.evidence
    if rebuilt is None:
        return finding
    if isinstance(evidence, Text):
        evidence = evidence.map_values(lambda part: rebuilt if part == finding.log_line else part)
    return replace(finding, evidence=evidence, log_line=rebuilt)


def _with_known_wording(value: Any) -> Any:
    """Mark the wording that mmlab knows in a logged or a measured error, so that it is kept."""
    match value:
        case Finding() if value.log_line and value.code != "unknown-error":
            return _with_known_line(value)
        case Verification(calculated=Behaviour(error=Text() as expected), measured=measured):
            before, known, after = (measured.error or "").partition(expected)
            if known:
                error = join([before, expected, after], "")
                return replace(value, measured=replace(measured, error=error))
    return value


def _with_numbered_items(scan: Scan, original: Scan) -> Scan:
    """Return the scan with "item 1" and so on in place of its files' names."""
    problems = tuple(
        replace(row, name=old.name if re.fullmatch(r"line \d+", old.name) else f"item {number}")
        for number, (old, row) in enumerate(zip(original.problems, scan.problems, strict=True), 1)
    )
    return replace(scan, problems=problems)


class Publisher:
    """Publishes results in steps, each of which needs what the ones before it have learned.

    `prompt` holds the words that were replaced with neutral text, and is None with keep_text.
    """

    def __init__(self, keep_images: bool, prompt: PromptWords | None) -> None:
        self._keep_images = keep_images
        self._prompt = prompt
        self._public_models: dict[str, str] = {}
        self._withheld: set[str] = set()
        self._replacements: list[tuple[str, str]] = []
        self._published: set[str] = set()  # the user's text that the report holds
        self._places: dict[str, str] = {}  # the part of it to review, and where each text is from
        self._without_metadata = cache(without_metadata)
        self._scrub = cache(self._scrub_uncached)
        self._public_string = cache(self._public_string_uncached)

    @property
    def free_text(self) -> tuple[FreeText, ...]:
        return tuple(FreeText(where, text) for text, where in self._places.items())

    def publish(self, results: Sequence[Result]) -> tuple[Result, ...]:
        for result in results:
            if isinstance(result, Diagnosis):
                self._choose_public_model(result)
        public = map_fields(rewrite(tuple(results), _with_known_wording), self._filter_value)
        self._choose_replacements()
        public = without_spelled_secrets(public, self._scrub)
        public = map_fields(public, self._scan_plain_strings)
        public = map_fields(public, self._filter_templates)
        return tuple(map(self._annotated, results, public))

    def title(self, title: str) -> str:
        return self._label(title, "the title")

    def _annotated(self, original: Result, public: Any) -> Any:
        if isinstance(original, Scan):
            public = _with_numbered_items(public, original)
        deployment = getattr(original, "deployment", None)
        if deployment and deployment.model != public.deployment.model:
            public = with_note(public, say("report.model-withheld", model=public.deployment.model))
        elif not deployment and original.basis.model != public.basis.model:
            public = with_note(public, say("report.model-withheld", model=public.basis.model))
        return public

    # Step 1: settings, names and media.

    def _choose_public_model(self, diagnosis: Diagnosis) -> None:
        """Choose the hub id to publish. A served name may tell it where a folder does not."""
        name = diagnosis.deployment.model
        public = public_names.public_model(name)
        if public == LOCAL_MODEL:
            public = public_names.public_model(diagnosis.public_model)
        self._public_models[name] = public

    def _model(self, name: str) -> str:
        if isinstance(name, Text):
            return name.map_values(lambda value: self._model(str(value)))
        # A basis may add a remark, as in "NAME (stand-in)".
        name, bracket, remark = name.partition(" (")
        if name not in self._public_models:
            self._public_models[name] = public_names.public_model(name)
        if remark:
            remark = self._label(remark, "the model's name")
        return self._public_models[name] + bracket + remark

    def _withholding(self, given: Any, kept: Any) -> Any:
        """Return `kept`, and remember what it lacks of `given`."""
        self._withheld |= set(strings_in(given)) - set(strings_in(kept))
        return kept

    def _filter_value(self, owner: Any, name: str, rule: Rule | None, value: Any) -> Any:
        if not value:
            return value
        match rule:
            case "model" if isinstance(owner, Request):  # there it is a served name
                self._withheld.add(value)
                first_model = next(iter(self._public_models.values()), None)
                return self._public_models.get(value, first_model)
            case "model" if isinstance(owner, Basis) and _is_description(value):
                return self._label(value, "the model's name")
            case "model":
                return self._model(value)
            case "flags":
                return self._withholding(value, _harmless(value, _FLAGS))
            case "options":
                texts, others = _split_options(value)
                return self._withholding(others, _harmless(others, _OPTIONS)) | texts
            case "settings":
                return self._withholding(value, _settings(value))
            case "variables":
                return self._withholding(value, public_names.public_variables(value))
            case "version":
                return self._withholding(value, public_names.public_version(value))
            case "collect_env":
                return public_names.public_collect_env(value)
            case "frames":
                return tuple(map(public_names.public_frame, value))
            case "gpu" if not is_public(value) and (gpu := find_gpu(value)):
                return f"{gpu.name} {gpu.memory_gib}GB"
            case "free_text" if isinstance(owner, Message) and owner.role != "tool":
                speaker = str(value.get("name", ""))
                if not is_neutral(speaker):
                    return value | {"name": self._withholding(speaker, "someone")}
            case "pixels" if self._keep_images:
                return self._without_metadata(value)
            case "private" if not isinstance(value, bytes):
                return self._withholding(to_plain(value), left_out(owner, name))
            case "private" | "dropped" | "pixels" | None:
                return left_out(owner, name)
        return value

    def _choose_replacements(self) -> None:
        """Decide what to cut out of any text: each withheld value and private model name."""
        replacements = {
            text: HIDDEN
            for text in self._withheld
            if 4 <= len(text) <= 2000 and not is_public(text) and not is_neutral(text)
        }
        for name, public in self._public_models.items():
            if name != public:
                replacements[name] = public
        self._replacements = sorted(replacements.items(), key=lambda pair: -len(pair[0]))

    def _without_withheld(self, text: str) -> str:
        for old, new in self._replacements:
            if old in text and old not in new:
                whole_word = rf"(?<![A-Za-z0-9]){re.escape(old)}(?![A-Za-z0-9])"
                text = re.sub(whole_word if len(old) < 8 else re.escape(old), new, text)
        return text

    def _scrub_uncached(self, text: str) -> str:
        return text if is_neutral(text) else scrub(self._without_withheld(text))

    # Step 2: someone else's words.

    def _list(self, text: str, where: str) -> str:
        """Return the text, and list it for review."""
        self._published.add(text)
        if not is_neutral(text):
            self._places.setdefault(text, where)
        return text

    def _label(self, text: str, where: str) -> str:
        return text if is_public(text) else self._list(self._scrub(text), where)

    def _scrub_error(self, text: str) -> str:
        if self._prompt:
            text = self._prompt.hide(text)
        return scrub_error(self._without_withheld(text), is_public)

    def _error(self, text: str, where: str) -> str:
        return text if is_public(text) else self._list(self._scrub_error(text), where)

    def _free_text(self, value: Any, where: str) -> Any:
        scanned = map_strings(rewrite(value, _without_named_secrets), self._scrub)
        for text in whole_texts(scanned):
            self._list(text, where)
        return scanned

    def _rendered_prompt(self, trace: Trace, prompt: str) -> str:
        """Scan a rendered prompt. Only a private chat template adds words to those listed."""
        scanned = self._scrub(prompt)
        self._published.add(scanned)
        for name, public in self._public_models.items():
            has_own_files = trace.tokenizer == "model" or os.path.isdir(name)
            if name != public and public == trace.deployment.model and has_own_files:
                self._list(scanned, "the rendered prompt")
        return scanned

    def _scan_sentence(self, text: str, rule: Rule, where: str) -> str:
        if not isinstance(text, Text):
            return HIDDEN if rule == "template" else self._error(text, where)
        if rule == "error":
            return text.map_values(
                lambda value: self._error(value, where) if isinstance(value, str) else value
            )
        return text

    def _scan_plain_strings(self, owner: Any, name: str, rule: Rule | None, value: Any) -> Any:
        where = place_of(owner, name)
        if not value:
            return value
        match rule:
            case "sentence" | "template" | "error":
                return map_strings(value, lambda text: self._scan_sentence(text, rule, where))
            case "free_text":
                return self._free_text(value, where)
            case "label" | "gpu":
                return map_strings(value, lambda text: self._label(text, where))
            case "rendered":
                return self._rendered_prompt(owner, value)
            case "prompt_ids" if self._prompt is None:
                where = f"the prompt's {counted(len(value), 'id')}, which anyone can decode"
                self._places[" ".join(map(str, value))] = where
            case "flags" | "options" | "settings" if isinstance(value, dict):
                texts, others = _split_options(value)
                for text in strings_in(others):
                    if text != HIDDEN:
                        self._label(text, where)  # a key of the user's own
                return value | {key: self._free_text(item, where) for key, item in texts.items()}
        return value

    # Step 3: the values in mmlab's own sentences.

    def _is_published(self, text: str) -> bool:
        return is_neutral(text) or any(text in published for published in self._published)

    def _public_string_uncached(self, text: str) -> str:
        if text in self._public_models:
            return self._public_models[text]
        if is_public(text) or self._is_published(text):
            return text
        if self._is_published(text.lstrip("-").replace("-", "_")):  # a flag, listed by its name
            return text
        as_error = self._scrub_error(text)
        return as_error if as_error in self._published else HIDDEN

    def _public_value(self, value: Any) -> Any:
        if isinstance(value, Text):
            return self._public_text(value)
        if value is None or isinstance(value, numbers.Number):
            return value
        public = self._public_string(str(value))
        return value if public == str(value) else public

    def _public_text(self, text: str) -> str:
        if not isinstance(text, Text):
            return text
        values = {name: self._public_value(value) for name, value in text.values.items()}
        # A token of the prompt may be a public name by chance, and its id spells it.
        if "id" in values and not self._is_published(str(text.values.get("text", "")).strip("'\"")):
            values |= {"id": HIDDEN, "text": HIDDEN}
        return Text(text.template, **values)

    def _filter_templates(self, owner: Any, name: str, rule: Rule | None, value: Any) -> Any:
        if rule in ("sentence", "template", "error"):
            return map_strings(value, self._public_text)
        if rule == "names":
            return map_strings(value, _version_note)
        if rule == "exception":
            return self._public_string(value.rpartition(".")[2])
        return value
