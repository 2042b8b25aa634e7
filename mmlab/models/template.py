"""Chat templates: rendering them as transformers does, and detecting their content format."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
from jinja2 import nodes

from mmlab.core.errors import MmlabError
from mmlab.core.messages import fixed
from mmlab.core.releases import Release
from mmlab.models.files import read_json, read_template

Turn = Mapping[str, Any]  # a message as a chat template sees it
_RECENT_PROMPTS = 16  # a search for a fix, or an upgrade, renders the same messages again


def _dotted(node: nodes.Node | None) -> str:
    """Return the name that a node refers to, such as "ns.rest", or "?" if it is not a name."""
    if isinstance(node, nodes.Name):
        return node.name
    if isinstance(node, nodes.NSRef):
        return f"{node.name}.{node.attr}"
    return f"{_dotted(node.node)}.{node.attr}" if isinstance(node, nodes.Getattr) else "?"


def _unwrapped(node: nodes.Node | None) -> nodes.Node | None:
    """Return the value under any filters, tests and slices."""
    while isinstance(node, (nodes.Filter, nodes.Test)) or (
        isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
    ):
        node = node.node
    return node


def _is_content(node: nodes.Node, message_names: set[str]) -> bool:
    match _unwrapped(node):
        case nodes.Getattr(node=owner, attr="content"):
            return _dotted(owner) in message_names
        case nodes.Getitem(node=owner, arg=nodes.Const(value="content")):
            return _dotted(owner) in message_names
    return False


def _conversation_names(tree: nodes.Template, follows_namespaces: bool) -> set[str]:
    """Return "messages", and every name that is assigned from it."""
    assignments = []
    for assignment in tree.find_all(nodes.Assign):
        name, value = _dotted(assignment.target), assignment.node
        assignments.append((name, _dotted(_unwrapped(value))))
        if (
            follows_namespaces
            and isinstance(value, nodes.Call)
            and _dotted(value.node) == "namespace"
        ):
            for keyword in value.kwargs:
                assignments.append((f"{name}.{keyword.key}", _dotted(_unwrapped(keyword.value))))
    names = {"messages"}
    while True:
        targets = {target for target, source in assignments if source in names and source != "?"}
        if targets <= names:
            return names - {"?"} if follows_namespaces else names
        names |= targets


def _content_parameters(tree: nodes.Template, message_names: set[str]) -> dict[int, set[str]]:
    """Return, for each loop in a macro, the parameters that receive a message's content."""
    by_loop: dict[int, set[str]] = {}
    for macro in tree.find_all(nodes.Macro):
        parameters, given = [argument.name for argument in macro.args], set()
        for call in tree.find_all(nodes.Call):
            if _dotted(call.node) == macro.name:
                named = [(arg.key, arg.value) for arg in call.kwargs if arg.key in parameters]
                arguments = [*zip(parameters, call.args, strict=False), *named]
                given |= {name for name, value in arguments if _is_content(value, message_names)}
        by_loop |= {id(loop): given for loop in macro.find_all(nodes.For)}
    return by_loop


def _detect_content_format(tree: nodes.Template, release: Release) -> str:
    """Return "openai" if the release finds a loop over a message's parts, or else "string"."""
    follows_namespaces = release.format_follows_namespaces
    conversations = _conversation_names(tree, follows_namespaces)
    loops = list(tree.find_all(nodes.For))
    targets = [loop.target for loop in loops if _dotted(_unwrapped(loop.iter)) in conversations]
    # vLLM gives up on any target that is not a plain name.
    if not all(isinstance(target, nodes.Name) for target in targets):
        return "string"
    if not follows_namespaces and any("." in name or name == "?" for name in conversations):
        return "string"
    message_names = set(map(_dotted, targets))
    in_macros = _content_parameters(tree, message_names) if release.format_follows_macros else {}
    elsewhere = {"content"} if release.format_trusts_content_name else set()
    for loop in loops:
        is_by_name = _dotted(loop.iter) in in_macros.get(id(loop), elsewhere)
        if is_by_name or _is_content(loop.iter, message_names):
            return "openai" if isinstance(loop.target, nodes.Name) else "string"
    return "string"


class TemplateRefusal(Exception):
    """The chat template raised an error for these messages."""


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Generation(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for training, and renders as its contents."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    """A chat template that is compiled in a sandbox."""

    def __init__(
        self, source: str, special_tokens: dict[str, str], is_built_in: bool = False
    ) -> None:
        def raise_exception(message: object) -> NoReturn:
            raise TemplateRefusal(fixed(str(message)) if is_built_in else str(message))

        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[jinja2.ext.loopcontrols, _Generation],
            optimized=False,  # the optimiser would change the tree that `content_format` reads
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._tree = environment.parse(source)
            self._template = environment.from_string(self._tree)
        except jinja2.TemplateError as error:
            raise MmlabError(
                f'The chat template does not parse: {error}. Fix it, or use tokenizer="outline".'
            ) from error
        self._special_tokens = special_tokens
        self._formats: dict[Release, str] = {}
        self._recent_prompts: dict[str, str] = {}
        self.knows_developer = "'developer'" in source.replace('"', "'")

    def content_format(self, release: Release) -> str:
        """Return the format that "auto" chooses for this template in a vLLM release."""
        if release not in self._formats:
            self._formats[release] = _detect_content_format(self._tree, release)
        return self._formats[release]

    def render(self, turns: Sequence[Turn], **options: Any) -> str:
        """Return the prompt, or raise TemplateRefusal."""
        variables = {**self._special_tokens, **options, "messages": turns}
        key = repr(variables)
        if (prompt := self._recent_prompts.get(key)) is not None:
            return prompt
        try:
            prompt = self._template.render(variables)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise TemplateRefusal(str(error)) from error
        if len(self._recent_prompts) >= _RECENT_PROMPTS:
            self._recent_prompts.clear()
        self._recent_prompts[key] = prompt
        return prompt


@lru_cache(maxsize=8)
def load_template(folder: Path, signature: str) -> ChatTemplate | None:
    """Return a model's own chat template. `signature` only keys the cache."""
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
    return ChatTemplate(source, {}, is_built_in=True)
