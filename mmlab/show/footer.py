"""A figure's footer: how the result is known, and for which model, release, GPU and flags.

Figures get posted, so their text names no host, served name or folder.
"""

import os
import re
from dataclasses import replace
from typing import Any

from mmlab.core.case import FIXES
from mmlab.core.deployment import Deployment
from mmlab.core.flags import all_specs, long_flag
from mmlab.core.result import CaseResult, Result
from mmlab.core.secrets import HIDDEN, redact
from mmlab.show.blocks import shorten

_HUB_ID = re.compile(r"[A-Za-z0-9][\w-]*/[\w.-]+")
_PRIVATE_FLAG = re.compile(r"host|port$|addr|name|path|dir|revision")
_WORD_FLAGS = ("dtype", "chat_template_content_format", "quantization", "max_model_len")
_URL = r"""\w+://[^\s'"]+"""
# Neither an endpoint such as /v1/completions nor a token such as </s> is anyone's folder.
_PATH = r"""(?<![\w.])(?:~|\.{1,2})?/(?!v1\b|\w+>)[\w.-][^\s'",]*"""
_NUMBER_OR_CONSTANT = re.compile(r"-?\d*\.?\d+\w?|True|False|None")


def _is_public(value: Any, choices: tuple[str, ...] = ()) -> bool:
    """Return whether a value holds only numbers, booleans and vLLM's own choices."""
    if isinstance(value, dict):
        return all(map(_is_public, value.values()))
    if isinstance(value, (list, tuple)):
        return all(map(_is_public, value))
    return str(value) in choices or bool(_NUMBER_OR_CONSTANT.fullmatch(str(value)))


def _private_values(deployment: Deployment) -> dict[str, Any]:
    """Return the flags whose values a figure must not show."""
    private = {}
    for name, value in deployment.flags().items():
        spec = all_specs().get(name)
        is_public = name in _WORD_FLAGS or _is_public(value, spec.choices if spec else ())
        if not isinstance(value, bool) and (_PRIVATE_FLAG.search(name) or not is_public):
            private[name] = value
    return private


def _setup(result: Result, deployment: Deployment) -> list[str]:
    """Return the footer's parts that name the GPU, the flags and the request's settings."""
    private = _private_values(deployment)
    flags = [
        f"{long_flag(name)} …" if name in private else shorten(deployment.spell({name: value}), 160)
        for name, value in deployment.flags().items()
    ]
    variables = [f"{name}={value}" for name, value in deployment.variables().items()]
    parts = [
        f"GPU {deployment.gpu}" if deployment.gpu else "no GPU named",
        " ".join(variables + flags) or "default flags",
    ]
    if deployment.offline:
        parts.append("the offline LLM class")
    request = getattr(result, "request", None)
    if request and request.processor_kwargs:
        kwargs = request.processor_kwargs if _is_public(request.processor_kwargs) else "…"
        parts.append(f"the request's mm_processor_kwargs {kwargs}")
    if (fix := getattr(result, "fix", "released")) != "released":
        parts.append(FIXES[fix])
    return parts


def _public_model(model: str, served_names: list[str]) -> str:
    """Return a hub id or mmlab's own description as it is, and anything else in general words."""
    name, bracket, remark = model.partition(" (")  # "… (stand-in)"
    if os.path.exists(name) or name.startswith(("/", ".", "~", "$")) or name.count("/") > 1:
        return f"a local model{bracket}{remark}"
    if name in served_names or (name and " " not in name and not _HUB_ID.fullmatch(name)):
        return f"a served model{bracket}{remark}"
    return model


def _deployment(result: Result) -> Deployment | None:
    """Return the deployment that the result is about. One that ran on an engine has none."""
    return getattr(result, "deployment", None) if isinstance(result, CaseResult) else None


def _served_names(deployment: Deployment | None) -> list[str]:
    if deployment is None:
        return []
    served = deployment.flags().get("served_model_name", [])
    names = map(str, served if isinstance(served, list) else [served])
    return [name for name in names if name != deployment.model]


def public_text(text: str, result: Result) -> str:
    """Return the text without URLs, paths, and the private names and values of the result."""
    model, deployment = result.basis.model, _deployment(result)
    private = _served_names(deployment)
    if _public_model(model, private) != model:
        private.append(model)
    if deployment:
        private += map(str, _private_values(deployment).values())
    text = re.sub(f"{_URL}|{_PATH}", HIDDEN, redact(text))
    for value in sorted(filter(None, private), key=len, reverse=True):
        text = re.sub(rf"(?<![\w-]){re.escape(value)}(?![\w-])", HIDDEN, text)
    return text


def origin_of(result: Result) -> tuple[str, str]:
    """Return where a result comes from, and what it assumes."""
    basis, deployment = result.basis, _deployment(result)
    model = _public_model(basis.model, _served_names(deployment))
    versions = tuple(version.partition(" at ")[0] for version in basis.versions)  # "vLLM at HOST"
    parts = [str(replace(basis, model=model, versions=versions))]
    if deployment:
        parts += _setup(result, deployment)
    return " · ".join(parts), public_text(" ".join(basis.assumptions), result)
