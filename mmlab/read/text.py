"""Reads text files, and parses JSON, Python literals and YAML as people write them."""

import ast
import gzip
import io
import json
import os
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import pyjson5

from mmlab.core import limits
from mmlab.core.errors import MmlabError, clip
from mmlab.core.messages import say
from mmlab.core.storage import remember_input

IMAGE_ENDING = r"(?i:\.(?:jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|hei[cf]|jp2|jxl|mpo|p[bgp]m))"
_PHOTO = rf"\s*\S{{1,500}}{IMAGE_ENDING}\s*"
_TEXT_FILE = (
    r"(?i)(?!.{500})(?:[\w.:~-]* ?[\w.-]*[/\\][\w ./\\-]*|[^\s'\"]+)"
    r"\.(?:json[l5]?|txt|sh|py|curl|ya?ml|md|log|out|err|gz|ps1|bat|ipynb)"
)


def is_file(source: object) -> bool:
    return isinstance(source, (str, os.PathLike)) and os.path.isfile(os.path.expanduser(source))


def is_path(source: str | os.PathLike[str]) -> bool:
    """Return whether an argument that takes text or a file was given a file, even a missing one."""
    return not isinstance(source, str) or is_file(source) or bool(re.fullmatch(_TEXT_FILE, source))


def names_a_photo(text: str) -> bool:
    return bool(re.fullmatch(_PHOTO, text))


_FENCE = r"(?s)\A(?:`{3,}+|~{3,}+)[^\n]*+\n(.*)\n[ \t]*+(?:`{3,}+|~{3,}+)\Z"
_STRAIGHT = str.maketrans({"“": '"', "”": '"', "„": '"', "‘": "'", "’": "'", "\xa0": " "})
_STRING = r'''(?sx)
        (?P<kept> """.*?""" | \'\'\'.*?\'\'\' | '(?:[^'\\\n]++|\\.)*+')
      | (?P<straight> "(?:[^"\\]++|\\.)*+"?) | [“„][^”"]*+[”"]? | ‘[^’\n]*+’? | \xa0'''
_ESCAPE = r"""\\(?:["'\\/bfnrtuvx\n]|U(?P<code>000[\da-fA-F]{5})|(?P<stray>))"""
_NOT_PYTHON = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def straighten(text: str) -> str:
    """Undo the quotes and spaces that word processors and chat tools substitute."""
    return text.translate(_STRAIGHT)


def unfence(text: str) -> str:
    """Return the text without a byte-order mark, outer white space or a Markdown fence."""
    text = text.lstrip("\ufeff").replace("\r\n", "\n").strip()
    fenced = re.match(_FENCE, text)
    return fenced[1].strip() if fenced else text


def _too_large(path: object) -> MmlabError:
    return MmlabError(say("read.file-too-large", path=str(path), mib=limits.FILE_BYTES >> 20))


@contextmanager
def _open_text(path: str | os.PathLike[str], errors: str) -> Iterator[TextIO]:
    """Open a file of Unicode text, which may be gzipped."""
    try:
        with Path(path).expanduser().open("rb") as raw:
            remember_input(path)
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            # A log that was rotated by copy and truncate starts with a run of NULs.
            encoding = json.detect_encoding(file.peek(4)[:4].replace(b"\0" * 4, b""))
            yield io.TextIOWrapper(file, encoding, errors)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise MmlabError(say("read.damaged-gzip", path=str(path), reason=str(error))) from error
    except UnicodeError as error:
        raise MmlabError(say("read.not-unicode", path=str(path))) from error
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise MmlabError(say("read.cannot-open", path=clip(str(path)), reason=reason)) from error


def read_text(path: str | os.PathLike[str], errors: str = "strict") -> str:
    with _open_text(path, errors) as file:
        if os.path.getsize(os.path.expanduser(path)) > limits.FILE_BYTES:
            raise _too_large(path)
        text = file.read(limits.FILE_BYTES + 1)
    if len(text) > limits.FILE_BYTES:
        raise _too_large(path)
    return text.lstrip("\0")


def _read_lines(path: str | os.PathLike[str]) -> Iterator[tuple[int, str]]:
    """Yield the numbered lines of a JSON Lines file, without blanks, fences and comments."""
    with _open_text(path, "strict") as file:
        for number, line in enumerate(iter(lambda: file.readline(limits.FILE_BYTES), ""), 1):
            if len(line) == limits.FILE_BYTES:
                raise _too_large(path)
            line = line.strip().lstrip("\ufeff")
            if line and not line.startswith(("```", "#", "//")):
                yield number, line


def read_records(path: str | os.PathLike[str]) -> Iterator[tuple[str, Any]]:
    """Yield (place, value) for each line of JSON Lines, or each item of a JSON list.

    A line that does not parse gives its MmlabError as the value, so that a caller can go on.
    """
    for index, (number, line) in enumerate(_read_lines(path)):
        if index == 0 and (line in ("[", "{") or re.match(r'\[\s*\{(?!\s*"role")', line)):
            document = parse_value(read_text(path), str(path))
            for place, item in enumerate(document if isinstance(document, list) else [document], 1):
                yield f"item {place}", item
            return
        try:
            value = parse_value(line, say("read.line", number=number))
        except MmlabError as error:
            value = error
        yield f"line {number}", value


def _too_deep() -> MmlabError:
    return MmlabError(say("read.too-deep", levels=limits.NESTING))


def check_opening(text: str) -> None:
    """Refuse text that opens too many levels at once, before any of it is searched."""
    level = r'(?:\[|\{\s*+"[^"\n]{0,200}+"\s*+:)\s*+'
    if re.match(rf"\s*+(?:{level}){{{limits.NESTING + 2}}}", text):
        raise _too_deep()


def check_nesting(value: Any) -> Any:
    """Return the value, unless it nests too deeply or contains itself."""
    level = [value]
    for _ in range(limits.NESTING + 1):
        containers = {id(item): item for item in level if isinstance(item, (dict, list, tuple))}
        if not containers:
            return value
        level = [
            child
            for item in containers.values()
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    raise _too_deep()


def parse_python(source: str) -> ast.Module:
    if len(source) > limits.LITERAL_CHARS:
        raise ValueError("it is too long to be read as Python")
    with warnings.catch_warnings(action="ignore"):  # invalid escape sequences
        return ast.parse(source)


def is_python(source: str) -> bool:
    try:
        parse_python(source)
    except _NOT_PYTHON:
        return False
    return True


class _JsonWords(ast.NodeTransformer):
    """Accepts true, false and null, which people write into Python literals too."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id)) if node.id in ("true", "false", "null") else node


def _python_literal(text: str) -> Any:
    """Return the value of a literal, or of its assignment to a name."""
    statements: Any = _JsonWords().visit(parse_python(text)).body
    (statement,) = statements
    return check_nesting(ast.literal_eval(getattr(statement, "value", "")))


def _plain_string(string: re.Match[str]) -> str:
    """Return a string with straight quotes around it, and its line breaks escaped."""
    if string["kept"]:
        return string[0]
    text = string["straight"] or straighten(string[0])
    return text.replace("\n", "\\n").replace("\r", "\\r")


def _json_escape(escape: re.Match[str]) -> str:
    """Return an escape with the meaning that it has in Python. JSON5 would read \\d as d."""
    if escape["code"]:
        return chr(int(escape["code"], 16))
    return escape[0] if escape["stray"] is None else "\\\\"


def parse_value(text: str, what: str) -> Any:
    """Return the value of JSON5 or of a Python literal. `what` names the text in an error."""
    text = unfence(text)
    if "\n" in text or not text.isascii():
        text = re.sub(_STRING, _plain_string, text)
    try:
        return pyjson5.decode(re.sub(_ESCAPE, _json_escape, text), maxdepth=limits.NESTING)
    except pyjson5.Json5NestingTooDeep:
        raise _too_deep() from None
    except pyjson5.Json5DecoderException:
        pass
    try:
        return _python_literal(text)
    except _NOT_PYTHON:
        raise MmlabError(say("read.not-json", what=what, problem=json_error(text))) from None


def json_error(text: str) -> str:
    """Return why the text is not strict JSON, or "" if it is."""
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        return str(error)
    return ""


def parse_yaml(text: str) -> Any:
    """Return the one document, or a list of several."""
    import yaml

    if len(text) > limits.YAML_CHARS:
        raise MmlabError(say("read.yaml-too-long"))
    try:
        # Aliases let a few lines stand for gigabytes.
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)) > 8:
            raise MmlabError(say("read.yaml-aliases"))
        documents = [document for document in yaml.safe_load_all(text) if document is not None]
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        problem = getattr(error, "problem", None) or type(error).__name__
        raise MmlabError(say("read.not-yaml", problem=problem)) from None
    return check_nesting(documents[0] if len(documents) == 1 else documents)
