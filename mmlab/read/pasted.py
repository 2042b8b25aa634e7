"""Reads an argument that may be pasted text, a file or a list of them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmlab.core.errors import MmlabError
from mmlab.core.secrets import Secrets
from mmlab.read.file_names import is_file, is_path
from mmlab.read.paste.body import Body
from mmlab.read.paste.contents import Contents, Paste
from mmlab.read.paste.local_files import LocalFiles, real_path
from mmlab.read.paste.shell import Shell
from mmlab.read.text import read_text, unfence
from mmlab.read.unknown import map_text, shown

_LITERAL = re.compile(r"(?:\w+\s*=\s*)?[\[{(]")
# A prompt may begin with a bracket too, as in "[INST]"; a request then goes on to a quoted key.
_REQUEST = re.compile(
    r"""\A(?:(?:#|//)[^\n]*\n\s*)*+(?:(?:\w+\s*=\s*)?[\[(\s]*+\{\s*(?:["'“‘]|//|\w+:)"""
    r"""|(?:[$!>%] ?)?curl(?:\.exe)?\s+(?:-|\\|['"$]|\S*[./:]|\S+\s+-))|completions\.create\("""
)


@contextmanager
def keeping_secrets() -> Iterator[Secrets]:
    """Yield the secrets for one reading, and keep them out of any error that it raises."""
    secrets = Secrets()
    try:
        yield secrets
    except MmlabError as error:
        error.args = map_text(error.args, lambda text: secrets.hide(shown(text)))
        raise error from None


def is_paste(source: Any) -> bool:
    """Return whether a source is text, a file or a list of them. Anything else is a value."""
    sources = source if isinstance(source, (list, tuple)) and source else [source]
    return all(isinstance(item, (str, os.PathLike)) for item in sources)


def is_raw_prompt(source: Any) -> bool:
    """Return whether a source is text that does not look like a request or a client."""
    return isinstance(source, str) and not is_path(source) and not _REQUEST.search(unfence(source))


def pastes_of(source: Any) -> list[Paste]:
    """Return the text of each source, with the files that it may open."""
    sources = list(source) if isinstance(source, (list, tuple)) else [source]
    passed = frozenset(map(real_path, filter(is_file, sources)))
    pastes = []
    for item in sources:
        if is_path(item):
            # A stray byte in a log does no harm. In a request it would change the prompt.
            is_log = re.search(r"\.(?:log|out|err|gz)\b", os.fspath(item))
            text = read_text(item, errors="replace" if is_log else "strict")
            pastes.append(Paste(text, LocalFiles(real_path(item).parent, passed)))
        else:
            pastes.append(Paste(item, LocalFiles(passed=passed)))
    return pastes


def read_paste(source: Any, secrets: Secrets) -> Contents:
    pastes, contents = pastes_of(source), Contents(Shell(secrets))
    contents.add(pastes)
    text, local = pastes[0]
    if contents.is_empty and not contents.errors and _LITERAL.match(unfence(text)):
        contents = Contents(Shell(secrets, local))
        contents.add_request(text)  # token ids, or a value whose reader can say what it lacks
    return contents


def nothing_in(source: Any, contents: Contents) -> MmlabError:
    """Return the error for a paste in which nothing could be read."""
    if contents.errors:
        return contents.errors[0]
    if contents.unread and not contents.prose:
        return MmlabError(
            f"mmlab cannot read {contents.unread[0]} Give the request as JSON, the `vllm serve` "
            "command or the error."
        )
    first = source[0] if isinstance(source, (list, tuple)) else source
    what = f"{first} holds no" if is_path(first) else f"{contents.quote(first, 60)} is no file,"
    return MmlabError(
        f"{what} request, command or error that mmlab can read. Give JSON, Python, a curl or serve "
        'command, a manifest or a log; a raw prompt is {"prompt": "..."}.'
    )


def pasted_value(source: Any) -> Any:
    """Return the first request in a file or a text. Other text is a raw prompt; a value passes."""
    if not isinstance(source, (str, os.PathLike)):
        return source
    if is_raw_prompt(source):
        return {"prompt": source}
    with keeping_secrets() as secrets:
        contents = read_paste(source, secrets)
        if not contents.calls:
            raise nothing_in(source, contents)
        return Body(contents.calls[0], forgives_images=False).require_known()
