"""Reads an argument that may be pasted text, a file or a list of them, such as `serve`."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError, clip
from mmlab.core.messages import say
from mmlab.core.secrets import Secrets
from mmlab.read.flags import Launch
from mmlab.read.paste.body import Body
from mmlab.read.paste.contents import Contents, Paste
from mmlab.read.paste.local_files import USERS_FILES, LocalFiles, real_path
from mmlab.read.paste.manifest import manifest_launches
from mmlab.read.paste.pieces import Piece
from mmlab.read.paste.shell import Shell
from mmlab.read.text import check_nesting, is_file, is_path, read_text, unfence
from mmlab.read.unknown import map_text, shown

_LITERAL = r"(?:\w+\s*=\s*)?[\[{(]"
# A prompt may begin with a bracket too, as in "[INST]"; a request then goes on to a quoted key.
_REQUEST = (
    r"""\A(?:(?:#|//)[^\n]*\n\s*)*+(?:(?:\w+\s*=\s*)?[\[(\s]*+\{\s*(?:["'“‘]|//|\w+:)"""
    r"""|(?:[$!>%] ?)?curl(?:\.exe)?\s+(?:-|\\|['"$]|\S*[./:]|\S+\s+-))|completions\.create\("""
)
_MODEL_OR_FLAGS = r"(?:serve +)?(?!vllm\b|lm|python|docker)[\w.~/-]+(?:\s*\Z|[\s\\]+-)"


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
    return (
        isinstance(source, str) and not is_path(source) and not re.search(_REQUEST, unfence(source))
    )


def _pastes_of(source: Any) -> list[Paste]:
    """Return the text of each source, with the files that it may open."""
    sources = list(source) if isinstance(source, (list, tuple)) else [source]
    passed = frozenset(map(real_path, filter(is_file, sources)))
    pastes = []
    for item in sources:
        if is_path(item):
            # A stray byte in a log does no harm. In a request it would change the prompt.
            is_log = re.search(r"\.(?:log|out|err|gz)\b", os.fspath(item))
            text = read_text(item, errors="replace" if is_log else "strict")
            path = real_path(item)
            pastes.append(Paste(text, LocalFiles(path.parent, passed), path))
        else:
            pastes.append(Paste(item, LocalFiles(passed=passed)))
    return pastes


def _contents_of(pastes: list[Paste], secrets: Secrets) -> Contents:
    contents, first = Contents(Shell(secrets)), pastes[0]
    contents.add(pastes)
    if contents.is_empty and not contents.errors and re.match(_LITERAL, unfence(first.text)):
        contents = Contents(Shell(secrets, first.local))
        contents.add_request(first.text)  # token ids, or a value whose reader can say what it lacks
    return contents


def read_paste(source: Any, secrets: Secrets) -> Contents:
    """Return all that a text, a file or a list of them holds."""
    pastes = _pastes_of(source)
    contents = _contents_of(pastes, secrets)
    # A file that a command opens, as with --config, belongs to it and is no paste of its own.
    others = [paste for paste in pastes if paste.path not in contents.shell.opened]
    if 0 < len(others) < len(pastes):
        without_files = _contents_of(others, secrets)
        if without_files.shell.opened == contents.shell.opened:
            return without_files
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
    what = (
        f"{first} holds no" if is_path(first) else f"{contents.shell.quote(first, 60)} is no file,"
    )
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


def _read_serve_text(paste: Paste, secrets: Secrets) -> Contents:
    """Read text in which flags, a model's name or a bare config may also stand alone."""
    text, contents = unfence(paste.text), Contents(Shell(secrets, paste.local))
    if re.match(_MODEL_OR_FLAGS, text):
        secrets.learn(text)
        contents.add_flags(text.removeprefix("serve "))
        contents.join_config()
    else:
        contents.add([paste])
    if contents.is_empty and not contents.errors and re.match(r"[\w-]+:|[\[{]", text):
        contents = Contents(Shell(secrets, paste.local))
        contents.add_manifest(Piece("manifest", text))
    if not contents.launches and contents.errors:
        raise contents.errors[0]
    if not contents.launches and not contents.logs:
        raise MmlabError(say("paste.not-a-command", text=contents.shell.quote(text)))
    return contents


def read_serve(source: Any, secrets: Secrets) -> Contents:
    """Read a deployment. Text is the user's own, unless it comes as a Paste or in a file."""
    shell = Shell(secrets, USERS_FILES)
    if isinstance(source, Paste):
        return _read_serve_text(source, secrets)
    if isinstance(source, (str, os.PathLike)):
        (paste,) = _pastes_of(source)
        return _read_serve_text(paste if paste.path else Paste(paste.text, USERS_FILES), secrets)
    if isinstance(source, Deployment):
        return Contents(shell, launches=[Launch(source)])
    if not isinstance(source, (Mapping, list, tuple)):
        raise MmlabError(f"{clip(source)} is not a deployment. Give the `vllm serve` command.")
    secrets.learn(repr(check_nesting(source)))
    if isinstance(source, Mapping):  # in Python, None asks for the default
        source = {key: value for key, value in source.items() if value is not None}
    launches = manifest_launches(source, shell)
    return Contents(shell, parts=[say("paste.part-deployment")], launches=launches)


def without_secrets(deployment: Deployment, secrets: Secrets) -> Deployment:
    """Return the deployment without the secrets that recur in its flags and variables."""
    objects: Any = {
        name: value for name, value in vars(deployment).items() if isinstance(value, dict)
    }
    return replace(deployment, **map_text(objects, secrets.hide))


def read_deployment(source: Any) -> Deployment:
    """Return the first deployment in a source. Its model is "" where the source names none."""
    with keeping_secrets() as secrets:
        launches = read_serve(source, secrets).launches
        return without_secrets(launches[0].strict(), secrets) if launches else Deployment("")
