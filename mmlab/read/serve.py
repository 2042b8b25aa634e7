"""Reads what was given as the deployment: a command, a manifest, a config or a script."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError, clip
from mmlab.core.messages import say
from mmlab.core.secrets import Secrets
from mmlab.read.flags import Launch
from mmlab.read.paste.contents import Contents, Paste
from mmlab.read.paste.local_files import LocalFiles
from mmlab.read.paste.manifest import manifest_launches
from mmlab.read.paste.pieces import Piece
from mmlab.read.paste.shell import Shell
from mmlab.read.pasted import keeping_secrets, pastes_of
from mmlab.read.text import check_nesting, unfence
from mmlab.read.unknown import map_text

_MODEL_OR_FLAGS = re.compile(r"(?:serve +)?(?!vllm\b|lm|python|docker)[\w.~/-]+(?:\s*\Z|[\s\\]+-)")
_USERS_OWN = LocalFiles(is_trusted=True)


def _read_text(paste: Paste, secrets: Secrets) -> Contents:
    """Read text in which flags, a model's name or a bare config may also stand alone."""
    text, contents = unfence(paste.text), Contents(Shell(secrets, paste.local))
    if _MODEL_OR_FLAGS.match(text):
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
        raise MmlabError(say("paste.not-a-command", text=contents.quote(text)))
    return contents


def read_serve(source: Any, secrets: Secrets) -> Contents:
    """Read a deployment. Text is the user's own, unless it comes as a Paste or in a file."""
    shell = Shell(secrets, _USERS_OWN)
    if isinstance(source, Paste):
        return _read_text(source, secrets)
    if isinstance(source, (str, os.PathLike)):
        (paste,) = pastes_of(source)
        return _read_text(paste if paste.local.folder else Paste(paste.text, _USERS_OWN), secrets)
    if isinstance(source, Deployment):
        return Contents(shell, launches=[Launch(source)])
    if not isinstance(source, (Mapping, list, tuple)):
        raise MmlabError(f"{clip(source)} is not a deployment. Give the `vllm serve` command.")
    secrets.learn(repr(check_nesting(source)))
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
