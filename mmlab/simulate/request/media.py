"""Faults in a request's media: where they come from, their bytes, their kind and their number."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from mmlab.core.case import Case
from mmlab.core.errors import clip
from mmlab.core.finding import Change, Finding, finding
from mmlab.core.media import Image
from mmlab.core.messages import counted, join, say
from mmlab.core.request import Part, Request
from mmlab.models.names import hint_for
from mmlab.read.images import why_undecodable
from mmlab.simulate.limits import item_limit
from mmlab.simulate.server import Server

_LOADABLE_URL = re.compile(r"(?i)https?://|file:|data:")
_HTTP_HOST = re.compile(r"(?i)https?://(?:[^/@]*@)?([\w.-]+)(?=[:/?#]|$)")
_FILE_PATH = re.compile(r"file:(?://[^/]*)?([^?#]*)")
_NOT_AN_IMAGE = re.compile(r"(?i)\.(mp4|mov|mkv|webm|avi|pdf|svg|heic)(?:$|[?#])")


def _unreadable_image(image: Image, index: int) -> Finding | None:
    details: dict[str, Any] = {"outcome": "rejected", "image": index}
    if extension := _NOT_AN_IMAGE.search(image.url):
        message = say("media.not-an-image", number=index + 1, extension=extension[1].lower())
    elif image.url.startswith("data:"):  # a reader keeps the URL only if it cannot open the data
        message = say("media.unreadable-data", number=index + 1, start=clip(image.url))
    elif reason := why_undecodable(image):
        message = say("media.damaged", number=index + 1)
        details |= {"fix": say("media.send-whole-file"), "evidence": reason}
    else:
        return None
    return finding("media-unreadable", message, **details)


def check_media_sources(request: Request) -> Iterator[Finding]:
    """Yield a finding for the first medium that no server can load or decode."""
    for index, medium in enumerate(request.media):
        if isinstance(medium, Image) and (unreadable := _unreadable_image(medium, index)):
            yield unreadable
            return
        if medium.url and not _LOADABLE_URL.match(medium.url):
            message = say("media.not-a-url", modality=medium.modality, number=index + 1)
            fix = say("media.send-url")
            yield finding("media-not-allowed", message, fix=fix, outcome="rejected", image=index)
            return


def _without_unsupported(request: Request, server: Server) -> Request:
    def kept(part: Part) -> Part:
        return Part("text") if part.medium and server.model.takes(part.kind) is False else part

    return request.map_parts(kept)


def _check_modalities(request: Request, server: Server) -> Iterator[Finding]:
    model = server.model
    for modality, count in Counter(medium.modality for medium in request.media).items():
        if modality == "image" and not model.takes_images:
            message = say("media.text-model", model=model.name)
            yield finding("too-many-images", message, outcome="rejected")
        elif model.takes(modality) is False:
            message = say("media.modality-unsupported", modality=modality, model=model.name)
            if modality == "video" and model.takes_images:
                text = say("media.send-frames")
            else:
                text = say("media.leave-out", modality=modality)
            change = Change(text, request=_without_unsupported(request, server))
            yield finding("modality-unsupported", message, outcome="rejected", changes=(change,))
        elif count > (limit := item_limit(server, modality)):
            message = say("media.too-many", media=counted(count, modality), limit=limit)
            yield finding("too-many-images", message, outcome="rejected")


def _allow_folder(paths: list[str], server: Server) -> tuple[Change, ...]:
    """Return the change that lets the server read these files, unless it would open the root."""
    folders = [posixpath.dirname(path) for path in paths]
    if not all(folder.startswith("/") for folder in folders):
        return ()
    if (common := posixpath.commonpath(folders)) == "/":
        return ()
    flags = {"allowed_local_media_path": common}
    return (Change(say("media.allow-folder", flag=server.deployment.spell(flags)), flags),)


def _check_local_files(case: Case, urls: list[str], server: Server) -> Iterator[Finding]:
    matches = filter(None, map(_FILE_PATH.match, urls))
    paths = [posixpath.normpath(unquote(match[1]) or "/") for match in matches]
    allowed = str(server.deployment.other_flags.get("allowed_local_media_path") or "")
    if not paths or (allowed and not allowed.startswith("/")):
        return  # a relative folder depends on where the server was started
    inside = posixpath.normpath(allowed).rstrip("/") + "/"
    if allowed and all(path.startswith(inside) for path in paths if path != "/"):
        return
    changes = _allow_folder(paths, server)
    if allowed or case.knows_flags:
        message = say("media.file-outside") if allowed else say("media.no-local-files")
        yield finding("media-not-allowed", message, outcome="rejected", changes=changes)
    else:
        yield finding("media-not-allowed", say("media.file-needs-flag"), "warning", changes=changes)


def _check_domains(urls: list[str], server: Server) -> Iterator[Finding]:
    given = server.deployment.other_flags.get("allowed_media_domains")
    if not given:
        return
    allowed = [str(domain) for domain in given] if isinstance(given, list) else str(given).split()
    hosts = dict.fromkeys(match[1].lower() for match in filter(None, map(_HTTP_HOST.match, urls)))
    if refused := [host for host in hosts if host not in allowed]:
        flags = {"allowed_media_domains": [*allowed, *refused]}
        change = Change(say("media.allow-domain", flag=server.deployment.spell(flags)), flags)
        yield finding(
            "media-not-allowed",
            say("media.domain-refused", hosts=join(refused, ", ")),
            fix=say("request.step", step=change.text),
            outcome="rejected",
            changes=(change,),
        )


def _check_markers(request: Request, server: Server) -> Iterator[Finding]:
    """Check the markers of a model whose prompt mmlab cannot follow, going by the model's name."""
    hint = hint_for(server.model.known_as) if server.model.uncounted and request.images else None
    if hint is None:
        return
    typed = [token for token in (hint.pad, hint.marker) if token and token in request.text]
    evidence = say("media.marker-by-name", marker=hint.marker)
    if request.prompt is not None and hint.marker not in request.prompt:
        message, fix = say("media.marker-missing"), say("media.write-marker", marker=hint.marker)
        yield finding("marker-missing", message, "warning", fix=fix, evidence=evidence)
    elif request.messages and typed:
        message = say("media.marker-typed", marker=typed[0])
        fix = say("media.remove-marker", marker=typed[0])
        yield finding("marker-extra", message, "warning", fix=fix, evidence=evidence)


def check_media(case: Case, request: Request, server: Server) -> Iterator[Finding]:
    """Yield the faults in a request's media that depend on the model or on the server's flags."""
    yield from _check_modalities(request, server)
    if request.messages and (urls := [medium.url for medium in request.media if medium.url]):
        yield from _check_local_files(case, urls, server)
        yield from _check_domains(urls, server)
    yield from _check_markers(request, server)
