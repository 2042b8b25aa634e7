"""A paste's text, from a string or a file, and the one request in it."""

import os
import re
from typing import Any

from mmlab.core.errors import MmlabError, clip
from mmlab.core.secrets import Secrets
from mmlab.read.bodies import Body
from mmlab.read.contents import Contents, Paste
from mmlab.read.local_files import LocalFiles, real_path
from mmlab.read.shell import Shell
from mmlab.read.text import is_file, parse_value, read_text, unfence

_FILE_NAME = re.compile(
    r"(?i)(?!.{500})(?:[\w.:~-]* ?[\w.-]*[/\\][\w ./\\-]*|[^\s'\"]+)"
    r"\.(?:json[l5]?|txt|sh|py|curl|ya?ml|md|log|gz|ps1|bat|ipynb)"
)
_LITERAL = re.compile(r"(?:\w+\s*=\s*)?[\[{(]")
# A prompt may begin with a bracket too, as in "[INST]"; a request then goes on to a quoted key.
_IS_NO_PROMPT = re.compile(
    r"""\A(?:(?:#|//)[^\n]*\n\s*)*+(?:(?:\w+\s*=\s*)?[\[(\s]*+\{\s*(?:["'“‘]|//|\w+:)"""
    r"""|(?:[$!>%] ?)?curl(?:\.exe)?\s+(?:-|\\|['"$]|\S*[./:]|\S+\s+-))|completions\.create\("""
)


def is_paste(source: Any) -> bool:
    """Text, a file, or a list of them. Anything else is a value."""
    sources = source if isinstance(source, (list, tuple)) and source else [source]
    return all(isinstance(each, (str, os.PathLike)) for each in sources)


def _is_path(source: Any) -> bool:
    return not isinstance(source, str) or is_file(source) or bool(_FILE_NAME.fullmatch(source))


def text_of(source: Any) -> str:
    if not _is_path(source):
        return str(source)
    # A stray byte in a log does no harm. In a request it would change the prompt.
    is_log = re.search(r"\.(?:log|out|err|gz)\b", os.fspath(source))
    return read_text(source, errors="replace" if is_log else "strict")


def pastes_of(source: Any) -> list[Paste]:
    """Return the text of each source, with the files that it may open."""
    sources = list(source) if isinstance(source, (list, tuple)) else [source]
    passed = frozenset(real_path(source) for source in sources if is_file(source))
    return [
        Paste(
            text_of(source),
            LocalFiles(real_path(source).parent if is_file(source) else None, passed),
        )
        for source in sources
    ]


def read_paste(source: Any, secrets: Secrets) -> Contents:
    pastes, contents = pastes_of(source), Contents(shell=Shell(secrets))
    contents.add(pastes)
    text, local = pastes[0]
    if contents.is_empty and not contents.failures and _LITERAL.match(unfence(text)):
        # Token ids, or a value whose reader can say what it lacks.
        contents = Contents(parts=["a request"], shell=Shell(secrets, local))
        contents.add_body(parse_value(text, "The request"), "written")
    contents.shell.local = local
    return contents


def nothing_in(source: Any, contents: Contents) -> MmlabError:
    if contents.failures:
        return contents.failures[0]
    if contents.unread and "prose" not in contents.parts:
        return MmlabError(
            f"mmlab cannot read {contents.unread[0]} Give the request as JSON, the `vllm serve` "
            "command or the error."
        )
    first = source[0] if isinstance(source, (list, tuple)) else source
    what = f"{first} holds no" if _is_path(first) else f"{contents.quote(first, 60)} is no file,"
    return MmlabError(
        f"{what} request, command or error that mmlab can read. Give JSON, Python, a curl or serve "
        'command, a manifest or a log; a raw prompt is {"prompt": "..."}.'
    )


def pasted_value(source: Any) -> Any:
    """The first request in a file or a text. Other text is a raw prompt, and a value passes."""
    if not isinstance(source, (str, os.PathLike)):
        return source
    if not _is_path(source) and not _IS_NO_PROMPT.search(unfence(str(source))):
        return {"prompt": source}
    secrets = Secrets()
    with secrets.hidden_from_errors():
        contents = read_paste(source, secrets)
        if not contents.bodies:
            raise nothing_in(source, contents)
        return whole(Body(*contents.bodies[0], forgives_images=False))


def whole(body: Body) -> Any:
    """For work that needs all of a request's text."""
    if body.unread or body.unknown_texts:
        what = body.unread[0] if body.unread else f"the text {clip(body.unknown_texts[0])}."
        raise MmlabError(f"mmlab cannot know {what} Put its value in its place.")
    return body.value
