"""Faults in where a request's media come from, and in their bytes."""

import posixpath
import re
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit

from mmlab.core.case import Case
from mmlab.core.errors import clip
from mmlab.core.finding import Change, Finding, finding
from mmlab.core.messages import say
from mmlab.core.request import Request
from mmlab.models.hints import hint_for
from mmlab.read.images import why_undecodable
from mmlab.simulate.server import Server
from mmlab.simulate.simulation import Simulation

_ADDRESS = re.compile(r"(?i)https?://|file:")
_NO_IMAGE = re.compile(r"(?i)\.(mp4|mov|mkv|webm|avi|pdf|svg|heic)(?:$|[?#])")


def local_paths(request: Request) -> list[str]:
    urls = (each.url for each in request.media if each.url.startswith("file:"))
    return [posixpath.normpath(unquote(urlsplit(url).path) or "/") for url in urls]


def _allowing(paths: list[str], server: Server) -> tuple[Change, ...]:
    folders = [posixpath.dirname(path) for path in paths]
    if not all(folder.startswith("/") and folder != "/" for folder in folders):
        return ()
    flag, deployment = (
        {"allowed_local_media_path": posixpath.commonpath(folders)},
        server.deployment,
    )
    text = say("request.allow-folder", flag=deployment.spell(flag))
    return (Change(text, {"other_flags": deployment.other_flags | flag}),)


def local_files(seen: Simulation) -> Iterator[Finding]:
    return check_local_files(seen.case, seen.case.request or seen.request, seen.server)


def check_local_files(case: Case, request: Request, server: Server) -> Iterator[Finding]:
    if not request.messages or not (paths := local_paths(request)):
        return
    allowed = str(server.deployment.other_flags.get("allowed_local_media_path") or "")
    changes = _allowing(paths, server)
    if not allowed and not case.knows_flags:
        message = "A file:// address is refused unless the server has --allowed-local-media-path."
        yield finding("media-not-allowed", message, "warning", changes=changes)
    elif not allowed:
        message = "The request has a file:// address, and the server may read no local files."
        yield finding("media-not-allowed", message, outcome="rejected", changes=changes)
    elif allowed.startswith("/"):  # a relative one depends on where the server was started
        inside = posixpath.normpath(allowed).rstrip("/") + "/"
        if not all(path.startswith(inside) for path in paths if path != "/"):
            message = "A file:// address lies outside --allowed-local-media-path."
            yield finding("media-not-allowed", message, outcome="rejected", changes=changes)


def typed_markers(seen: Simulation) -> Iterator[Finding]:
    return check_markers(seen.request, seen.server)


def check_markers(request: Request, server: Server) -> Iterator[Finding]:
    """For a model whose prompt mmlab cannot follow, and whose marker it knows by its name."""
    model = server.model
    hint = hint_for(model.known_as) if model.uncounted and request.images else None
    if hint is None:
        return
    typed = next((each for each in (hint.pad, hint.marker) if each and each in request.text), None)
    evidence = f"By its name, the model's marker is {hint.marker}."
    if request.prompt is not None and hint.marker not in request.prompt:
        fix = f"Write {hint.marker} once for each image, or send messages to llm.chat(...)."
        message = "The raw prompt does not seem to hold the model's image marker."
        yield finding("marker-missing", message, "warning", fix=fix, evidence=evidence)
    elif request.messages and typed:
        fix = f"Take {typed} out of the text: the chat template writes one for each image."
        message = f"The text holds {typed} beside an image part, so the prompt may get it twice."
        yield finding("marker-extra", message, "warning", fix=fix, evidence=evidence)


def unreadable_images(request: Request | None) -> Iterator[Finding]:
    """The first image that the server will not be able to decode."""
    for index, image in enumerate(request.images if request else ()):
        if ending := _NO_IMAGE.search(image.url):
            message = (
                f"Image {index + 1} is a .{ending[1].lower()} file, which is no picture to Pillow."
            )
            yield finding("media-unreadable", message, outcome="rejected", image=index)
            return
        if image.url.startswith("data:"):  # a reader keeps only the head of what it cannot open
            message = (
                f"Image {index + 1} is sent as {clip(image.url)}, and is no picture to Pillow."
            )
            yield finding("media-unreadable", message, outcome="rejected", image=index)
            return
        if image.url and not _ADDRESS.match(image.url):
            message = f"Image {index + 1} is a bare path or bare base64, and vLLM takes addresses."
            fix = "Send data:image/png;base64,... or an http(s) address."
            yield finding("media-not-allowed", message, fix=fix, outcome="rejected", image=index)
            return
        if reason := why_undecodable(image):
            yield finding(
                "media-unreadable",
                f"Image {index + 1} has a sound header, but its pixels are cut short or damaged.",
                fix="Send the whole file. If you only shortened it here, end it with '...'.",
                evidence=reason,
                outcome="rejected",
                image=index,
            )
            return
