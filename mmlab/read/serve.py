"""What was given as the deployment: a command, a manifest, a config or a script."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError, clip
from mmlab.core.result import T, rewrite
from mmlab.core.secrets import Secrets
from mmlab.read.contents import Contents, Paste
from mmlab.read.flags import Launch
from mmlab.read.local_files import LocalFiles
from mmlab.read.manifest import manifest_launches
from mmlab.read.pasted import pastes_of
from mmlab.read.pieces import Piece
from mmlab.read.shell import Shell
from mmlab.read.text import check_nesting, unfence


def read_serve(source: Any, secrets: Secrets) -> Contents:
    """Here flags, or a model's name, may stand alone. A Paste is text of someone else's."""
    own = LocalFiles(is_trusted=True)
    if isinstance(source, Deployment):
        return Contents(launches=[Launch(source)])
    if isinstance(source, (str, os.PathLike)):
        (paste,) = pastes_of(source)
        source = paste if paste.local.folder else Paste(paste.text, own)
    elif isinstance(source, (Mapping, list, tuple)) and not isinstance(source, Paste):
        secrets.learn(repr(check_nesting(source, "The deployment")))
        launches = manifest_launches(source, Shell(secrets, own))
        return Contents(parts=["a deployment"], launches=launches)
    if not isinstance(source, Paste):
        raise MmlabError(f"{clip(source)} is not a deployment. Give the `vllm serve` command.")
    text, contents = source.text, Contents(shell=Shell(secrets, source.local))
    secrets.learn(text)
    if re.match(
        r"(?:serve +)?(?!vllm\b|lm|python|docker)[\w.~/-]+(?:\s*\Z|[\s\\]+-)", unfence(text)
    ):
        contents.add_words(unfence(text).removeprefix("serve "))
    else:
        contents.add([source])
    if contents.is_empty and not contents.failures and re.match(r"[\w-]+:|[\[{]", unfence(text)):
        contents = Contents(shell=Shell(secrets, source.local))
        contents.add_manifest(Piece("manifest", unfence(text)))
    if not contents.launches and (contents.failures or not contents.logs):
        what = f"{contents.quote(text)} is not a vLLM command. Paste the `vllm serve` line."
        raise contents.failures[0] if contents.failures else MmlabError(what)
    return contents


def read_deployment(source: Any) -> Deployment:
    """Its model is "" where the source names none."""
    secrets = Secrets()
    with secrets.hidden_from_errors():
        launches = read_serve(source, secrets).launches
        return hidden_in(launches[0].strict(), secrets) if launches else Deployment("")


def hidden_in(deployment: Deployment, secrets: Secrets) -> Deployment:
    """Return the deployment without the secrets that recur in its flags and variables."""
    names = [name for name, value in vars(deployment).items() if isinstance(value, dict)]
    return replace(
        deployment, **{name: map_text(getattr(deployment, name), secrets.hide) for name in names}
    )


def map_text(value: T, change: Callable[[str], str]) -> T:
    return rewrite(value, lambda leaf: change(leaf) if isinstance(leaf, str) else leaf)
