"""A model's own chat template, rendered in a sandbox as transformers renders it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
from jinja2 import nodes
from packaging.version import Version

from mmlab.core.errors import MmlabError
from mmlab.models.files import read_json, read_template

_TRUSTS_THE_NAME = Version("0.22.0")  # any loop over a variable called `content`
_FOLLOWS_MACROS = Version("0.30.0")
_FOLLOWS_NAMESPACES = Version("0.33.0")


def _dotted(node: nodes.Node | None) -> str:
    if isinstance(node, nodes.Name):
        return node.name
    if isinstance(node, nodes.NSRef):
        return f"{node.name}.{node.attr}"
    return f"{_dotted(node.node)}.{node.attr}" if isinstance(node, nodes.Getattr) else "?"


def _whole(node: nodes.Node | None) -> nodes.Node | None:
    """The value under any filters, tests and slices."""
    while isinstance(node, (nodes.Filter, nodes.Test)) or (
        isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
    ):
        node = node.node
    return node


def _is_content(node: nodes.Node, message_names: set[str]) -> bool:
    match _whole(node):
        case nodes.Getattr(node=owner, attr="content"):
            return _dotted(owner) in message_names
        case nodes.Getitem(node=owner, arg=nodes.Const(value="content")):
            return _dotted(owner) in message_names
    return False


def _conversation_names(tree: nodes.Template, follows_namespaces: bool) -> set[str]:
    """`messages`, and all that is set from it."""
    pairs = []
    for each in tree.find_all(nodes.Assign):
        name, value = _dotted(each.target), each.node
        pairs.append((name, _dotted(_whole(value))))
        if (
            follows_namespaces
            and isinstance(value, nodes.Call)
            and _dotted(value.node) == "namespace"
        ):
            pairs += [(f"{name}.{each.key}", _dotted(_whole(each.value))) for each in value.kwargs]
    names = {"messages"}
    while more := {target for target, source in pairs if source in names and source != "?"} - names:
        names |= more
    return names - {"?"} if follows_namespaces else names


def _macro_names(tree: nodes.Template, message_names: set[str]) -> dict[int, set[str]]:
    """For each loop in a macro, the macro's parameters that are given a message's content."""
    by_loop: dict[int, set[str]] = {}
    for macro in tree.find_all(nodes.Macro):
        parameters, given = [each.name for each in macro.args], set()
        for call in tree.find_all(nodes.Call):
            if _dotted(call.node) == macro.name:
                named = [(each.key, each.value) for each in call.kwargs if each.key in parameters]
                arguments = [*zip(parameters, call.args, strict=False), *named]
                given |= {name for name, value in arguments if _is_content(value, message_names)}
        by_loop |= {id(loop): given for loop in macro.find_all(nodes.For)}
    return by_loop


def detect_content_format(tree: nodes.Template, vllm: Version) -> str:
    follows_namespaces = vllm >= _FOLLOWS_NAMESPACES
    conversations = _conversation_names(tree, follows_namespaces)
    loops = list(tree.find_all(nodes.For))
    targets = [loop.target for loop in loops if _dotted(_whole(loop.iter)) in conversations]
    # Where vLLM meets a target that is no plain name, it gives up.
    if not all(isinstance(each, nodes.Name) for each in targets):
        return "string"
    if not follows_namespaces and any("." in each or each == "?" for each in conversations):
        return "string"
    message_names = set(map(_dotted, targets))
    in_macros = _macro_names(tree, message_names) if vllm >= _FOLLOWS_MACROS else {}
    elsewhere = {"content"} if vllm >= _TRUSTS_THE_NAME else set()
    for loop in loops:
        is_by_name = _dotted(loop.iter) in in_macros.get(id(loop), elsewhere)
        if is_by_name or _is_content(loop.iter, message_names):
            return "openai" if isinstance(loop.target, nodes.Name) else "string"
    return "string"


Turn = Mapping[str, Any]  # a message as a chat template sees it


class TemplateRefusal(Exception):
    """The chat template raised an error for these messages."""


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Generation(jinja2.ext.Extension):
    """{% generation %} marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        try:
            self._tree = environment.parse(source)
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise MmlabError(
                f'The chat template does not parse: {error}. Mend it, or use tokenizer="outline".'
            ) from error
        self._special_tokens = special_tokens
        self._formats: dict[Version, str] = {}
        self.knows_developer = "'developer'" in source.replace('"', "'")

    def content_format(self, vllm: Version) -> str:
        """What that release's "auto" makes of this template."""
        if vllm not in self._formats:
            self._formats[vllm] = detect_content_format(self._tree, vllm)
        return self._formats[vllm]

    def render(self, turns: Sequence[Turn], **options: Any) -> str:
        try:
            return self._template.render({**self._special_tokens, **options, "messages": turns})
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise TemplateRefusal(str(error)) from error


@lru_cache(maxsize=8)
def load_template(folder: Path, signature: str) -> ChatTemplate | None:
    source = read_template(folder)
    if source is None:
        return None
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for file in ("special_tokens_map.json", "tokenizer_config.json")
        for name, value in read_json(folder, file).items()
        if name.endswith("_token") and isinstance(value, (str, dict))
    }
    return ChatTemplate(source, {name: str(text) for name, text in tokens.items()})


@lru_cache(maxsize=16)
def built_in_template(source: str) -> ChatTemplate:
    return ChatTemplate(source, {})
