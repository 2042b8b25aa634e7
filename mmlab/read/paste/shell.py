"""Reads the commands in a shell script by bash's grammar. Nothing is run."""

import codecs
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import tree_sitter
import tree_sitter_bash
from tree_sitter import Node

from mmlab.core import limits
from mmlab.core.errors import MmlabError, clip
from mmlab.core.messages import say
from mmlab.core.secrets import Secrets
from mmlab.read.paste.dialects import as_bash
from mmlab.read.paste.local_files import LocalFiles, real_path
from mmlab.read.text import read_text
from mmlab.read.unknown import shown, unknown, unknowns_in

_PARSER = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))
_VARIABLE = r"\$\{(\w+)(?:\[[@*]\])?(?::?[-=]([^{}]*))?\}|\$(\w+)|\$\((\w+)\)"
_EXPANSIONS = ("simple_expansion", "expansion")
_SETS_A_SERVER = (
    r"(?:VLLM|CUDA|NCCL|PYTORCH|TORCH|OMP|HF|HUGGING_FACE|TRANSFORMERS|HIP|ROCM|ROCR|RAY)_"
)
_HARMLESS = (
    r"(?:sudo )?(?:source|echo|printf|cat|tee|cd|ls|pwd|mkdir|sleep|set|ulimit|wait|trap|exit|true"
    r"|pip3?|uv (?:pip|venv)|conda (?!run)\w+|git|apt(?:-get)?|module|jq|grep|tail|head|base64"
    r"|nvidia-smi|hf|huggingface-cli|docker (?:container )?(?:pull|logs|stop|rm|ps|compose)"
    r"|docker-compose|kubectl (?:apply|get|logs|describe)|helm repo"
    r"|python\S* (?:-m (?:json|pip)|\S*collect_env\S*))\b|[.:](?: |$)"
)
_BRANCHES = ("if_statement", "case_statement")
_ANSI_C_ESCAPE = r"\\(?:x[\da-fA-F]{2}|u[\da-fA-F]{4}|[0-7]{1,3}|[ntr'\"\\])"


class Command(NamedTuple):
    words: list[str]
    variables: dict[str, str]  # those set before it on its own line
    stdin: str | None
    slips: frozenset[str] = frozenset()
    is_from_windows: bool = False

    @property
    def cannot_matter(self) -> bool:
        """Whether it is known neither to start vLLM nor to send it anything."""
        return bool(re.match(_HARMLESS, " ".join(self.words[:12])))


def _text(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


def _ansi_c(text: str) -> str:
    """Return the text of $'...', which a browser's "Copy as cURL" writes."""
    with warnings.catch_warnings(action="ignore"):
        return re.sub(
            _ANSI_C_ESCAPE, lambda escape: codecs.decode(escape[0], "unicode_escape"), text
        )


class Shell:
    """A shell whose variables and files last from one script to the next, as in an issue."""

    def __init__(self, secrets: Secrets | None = None, local: LocalFiles | None = None) -> None:
        self.secrets = secrets or Secrets()
        self.local = local or LocalFiles()
        self.variables: dict[str, str] = {}
        self._passed: set[str] = set()  # the variables that were set for this command alone
        self.files: dict[str, str] = {}  # written by `cat > name <<EOF`
        self.opened: set[Path] = set()  # the real files that it or its children have read
        self._arrays: dict[str, list[str]] = {}
        self._expanded = 0

    def child(self, variables: dict[str, str], inherits: bool = True) -> "Shell":
        """Return the shell of one command or container, which gets these variables."""
        child = Shell(self.secrets, self.local)
        child.opened = self.opened
        if inherits:
            child.variables, child.files = dict(self.variables), self.files
        child.pass_on(variables)
        return child

    def pass_on(self, variables: dict[str, str]) -> None:
        self.variables |= variables
        self._passed |= variables.keys()

    def server_variables(self) -> dict[str, str]:
        """Return the variables that were passed to the command, or that a server reads."""
        return {
            name: value
            for name, value in self.variables.items()
            if name in self._passed or re.match(_SETS_A_SERVER, name)
        }

    def read(self, name: str) -> str | None:
        """Return the text of a file that the script wrote or that the paste may open."""
        if name in self.files:
            return self.files[name]
        if path := self.local.find(name):
            text = read_text(path)
            self.secrets.learn(text)
            self.opened.add(real_path(path))
            return text
        return None

    def quote(self, text: str, length: int = 80) -> str:
        """Return the start of a text for a message. Secrets go first, before any is cut."""
        return clip(self.secrets.hide(shown(text.strip()[:4000])), length)

    def _spend(self, size: int) -> None:
        self._expanded += size
        if self._expanded > limits.EXPANDED_CHARS:
            raise MmlabError(say("paste.variables-too-large"))

    def expand(self, text: str) -> str:
        """Expand $NAME, ${NAME:-default} and Kubernetes' $(NAME) anywhere in a text."""

        def value(variable: re.Match[str]) -> str:
            name, default = variable[1] or variable[3] or variable[4], variable[2]
            if name not in self.variables and default is not None:
                return self.expand(default.strip("\"'"))
            self._spend(len(self.variables.get(name, "")))
            return self.variables[name] if name in self.variables else unknown(f"${name}")

        return re.sub(_VARIABLE, value, text)

    def _substitution(self, node: Node, depth: int) -> str:
        inner = [self._output(command) for command in self._commands(node, depth + 1)]
        if len(inner) == 1 and inner[0] is not None:
            return inner[0].rstrip("\n")
        return self.variables.get(_text(node)[2:-1]) or unknown(_text(node))

    def _interpolated(self, node: Node, depth: int, escapes: str) -> str:
        """Return the text of a double-quoted string or a here-document."""
        source, text, start = node.text or b"", "", 0

        def plain(stretch: bytes) -> str:
            joined = stretch.decode(errors="replace").replace("\\\n", "")
            return re.sub(rf"\\([{escapes}])", r"\1", joined)

        for child in node.children:
            if child.type in (*_EXPANSIONS, "command_substitution"):
                text += plain(source[start : child.start_byte - node.start_byte])
                text += self._value(child, depth + 1)
                start = child.end_byte - node.start_byte
        return text + plain(source[start:])

    def _value(self, node: Node, depth: int) -> str:
        text = _text(node)
        if depth > limits.NESTING or node.type == "arithmetic_expansion":
            product = re.fullmatch(r"\$\(\( *(\d{1,9}) *\* *(\d{1,9}) *\)\)", self.expand(text))
            return str(int(product[1]) * int(product[2])) if product else unknown(text)
        if node.type == "raw_string":
            return text[1:-1]
        if node.type == "ansi_c_string":
            return _ansi_c(text[2:-1])
        if node.type == "string":
            return self._interpolated(node, depth, r'\\"$`')[1:-1]
        if node.type in _EXPANSIONS:
            return self.expand(text) if re.fullmatch(_VARIABLE, text) else unknown(text)
        if node.type == "command_substitution":
            return self._substitution(node, depth)
        if node.children:
            return "".join(self._value(child, depth + 1) for child in node.children)
        return re.sub(r"\\(.)", r"\1", text)

    def _words(self, nodes: list[Node], depth: int) -> list[str]:
        words: list[str] = []
        last_end = -1
        for node in nodes:
            array = re.fullmatch(r'"?\$\{(\w+)\[[@*]\]\}"?', _text(node))
            value = self._value(node, depth)
            if array and array[1] in self._arrays:
                words += self._arrays[array[1]]
            elif node.start_byte == last_end and words:
                words[-1] += value
            elif node.type in _EXPANSIONS:  # unquoted, it may hold several words or none
                words += re.findall(r"(?:\uf8f0[^\uf8f1]*|\S)+", value)
            else:
                words.append(value)
            last_end = node.end_byte
        return words

    def _assignment(self, node: Node, depth: int) -> tuple[str, str]:
        name, value = _text(node.child_by_field_name("name")), node.child_by_field_name("value")
        adds = any(child.type == "+=" for child in node.children)
        if value and value.type == "array":
            earlier = self._arrays.get(name, []) if adds else []
            self._arrays[name] = earlier + self._words(value.named_children, depth)
            self._spend(len(self._arrays[name]))
            return name, " ".join(self._arrays[name])
        text = self._value(value, depth) if value else ""
        return name, (self.variables.get(name, "") + text if adds else text)

    def _output(self, command: Command) -> str | None:
        """Return what `echo` or `cat` would print."""
        program, *arguments = command.words or [""]
        if program == "echo":
            return " ".join(word for word in arguments if word not in ("-n", "-e"))
        if program in ("cat", "tee"):
            return self.files.get(arguments[0], command.stdin) if arguments else command.stdin
        return None

    def _command(self, node: Node, stdin: str | None, depth: int) -> Command:
        assignments = [child for child in node.children if child.type == "variable_assignment"]
        words = [
            child
            for child in node.children
            if child not in assignments and not child.type.endswith("_redirect")
        ]
        for child in node.children:
            if child.type == "herestring_redirect" and child.named_children:
                stdin = self._value(child.named_children[-1], depth)
        variables = dict(self._assignment(child, depth) for child in assignments)
        return Command(self._words(words, depth), variables, stdin)

    def _redirected(self, node: Node, stdin: str | None, depth: int) -> Iterator[Command]:
        """Yield the commands of a statement with a here-document, or one that writes a file."""
        target = None
        redirects = node.children_by_field_name("redirect")
        children = [child for redirect in redirects for child in redirect.children]
        for redirect in (*redirects, *children):
            if redirect.type == "heredoc_body":
                start = redirect.parent.named_children[0] if redirect.parent else None
                is_literal = _text(start).startswith(("'", '"'))
                stdin = _text(redirect) if is_literal else self._interpolated(redirect, 0, r"\\$`")
            elif redirect.type == "file_redirect" and _text(redirect).startswith(">"):
                target = _text(redirect.child_by_field_name("destination")).strip("\"'")
        # The grammar gives a redirect all the words after it, of which only the first is its own.
        later = [
            word
            for redirect in redirects
            for word in redirect.children_by_field_name("destination")[1:]
        ]
        body = node.child_by_field_name("body")
        for command in self._commands(body, depth + 1, stdin) if body else ():
            command.words.extend(self._words(later, depth))
            stdin = self._output(command)
            if target and stdin is not None:
                self.files[target] = stdin
            yield command
        for piped in children:
            if piped.type == "pipeline":  # cat <<EOF | curl
                yield from self._commands(piped, depth + 1, stdin)

    def _commands(self, root: Node, depth: int, stdin: str | None = None) -> Iterator[Command]:
        """Yield the commands under a node. A variable that a branch changes becomes unknown."""
        waiting = [(root, False)] if depth < limits.NESTING else []
        while waiting:
            node, is_in_branch = waiting.pop()
            if node.type == "variable_assignment":
                name, value = self._assignment(node, depth)
                differs = is_in_branch and self.variables.get(name, value) != value
                self.variables[name] = unknown(f"${name}") if differs else value
            elif node.type == "unset_command":
                for name in map(_text, node.named_children):
                    self.variables.pop(name, None)
            elif node.type == "redirected_statement":
                yield from self._redirected(node, stdin, depth)
            elif node.type == "command":
                command = self._command(node, stdin, depth)
                is_piped = node.next_sibling is not None and node.next_sibling.type == "|"
                stdin = self._output(command) if is_piped else None
                yield command
            else:
                is_in_branch = is_in_branch or node.type in _BRANCHES
                waiting += [(child, is_in_branch) for child in reversed(node.children)]

    def run(self, script: str) -> Iterator[Command]:
        """Yield each command in order, while `variables` holds their values at that point."""
        bash = as_bash(script)
        root = _PARSER.parse(bash.script.encode(errors="replace") + b"\n").root_node
        if root.has_error:
            raise MmlabError(say("paste.not-shell"))
        for command in self._commands(root, 0):
            if any(not unknowns_in(word) for word in command.words):
                yield command._replace(slips=bash.slips, is_from_windows=bash.is_from_windows)
