"""How the reader's own material gets in: files from the browser, a path, a size, or a paste."""

import os
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import anywidget
import ipywidgets as w
import traitlets

from mmlab.analysis.diagnose import diagnose_case
from mmlab.core.case import Case
from mmlab.core.errors import MmlabError
from mmlab.core.finding import Finding
from mmlab.core.media import DAMAGED, Image, Medium, open_picture
from mmlab.read.case import read_case
from mmlab.read.images import read_image
from mmlab.read.media import modality_of, read_medium
from mmlab.read.text import IMAGE_ENDING, is_file, read_text
from mmlab.widgets.carried import identity
from mmlab.widgets.controls import button, field, row
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.page import SCRIPTS
from mmlab.widgets.spelling import keep

UPLOAD_BYTES = 100 * 2**20
Upload = tuple[str, bytes]
_SIZE = re.compile(r"(?i)\d[\d\s.x×*@]*(?:s|fps|jpeg)?")
_INLINE_PHOTO = re.compile(r"""data:image/\w+;base64,[\w+/=]{100000,}+(?=["'])""", re.ASCII)


class PastedText(NamedTuple):
    name: str  # of its file
    text: str


def _is_image(path: str) -> bool:
    if re.search(f"{IMAGE_ENDING}$", path):
        return True
    try:
        with open_picture(path):
            return True
    except DAMAGED:
        return False


def _read_file(path: str) -> Medium | PastedText:
    """Return the photo, video or audio at this path, or else the file's text."""
    if modality_of(path) != "image":
        return read_medium(path)
    if _is_image(path):
        image = read_image(path)
        image.pixels(within=64)  # a truncated file fails here, and not in a later figure
        return image
    name, text = os.path.basename(path), read_text(path, errors="replace")
    if not text.strip() or "\0" in text.strip("\0")[:1000]:
        raise MmlabError(f"{name} holds neither an image, a video nor text.")
    return PastedText(name, text)


def _read_path_or_size(typed: str) -> Medium | PastedText:
    path = os.path.expanduser(typed.strip().strip("\"'"))
    if is_file(path):
        return _read_file(path)
    if _SIZE.fullmatch(path):
        return read_medium(path)
    raise MmlabError(
        f"There is no file {path!r} on the kernel's machine. Check the path, or type a size such "
        "as 640x480, or 1280x720x900@30 for a video of 900 frames."
    )


def _read_upload(name: str, data: bytes) -> Medium | PastedText:
    """Read an uploaded file. A medium is saved, but text may hold keys and stays in memory."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, re.sub(r"[/\\\0]", "_", name)[-100:])
        path.write_bytes(data)
        content = _read_file(str(path))
    return content if isinstance(content, PastedText) else read_medium(keep(name, data))


def _read_paste(texts: Sequence[str]) -> Case:
    """Read a paste, with large inline photos set aside: parsing takes a second per megabyte."""
    photos: dict[str, Image] = {}

    def set_aside(match: re.Match[str]) -> str:
        url = f"https://inline.invalid/{len(photos)}"
        photos[url] = read_image(match[0])
        return url

    case = read_case([_INLINE_PHOTO.sub(set_aside, text) for text in texts], forgiving=True)
    request = case.request and case.request.map_images(lambda image: photos.get(image.url, image))
    return replace(case, request=request)


def pasted_case(texts: Sequence[PastedText]) -> tuple[Case, str]:
    """Return the paste's first case, and a note on what it assumes or leaves out."""
    case = _read_paste([pasted.text for pasted in texts])
    if case.request is None and not case.deployment.model:
        raise MmlabError("That holds no request. Paste a JSON body, a curl command or Python.")
    notes = [*(f"Not read: {piece}" for piece in case.reading.unread), *case.reading.assumed]
    if case.others:
        notes.append("The paste holds several requests or commands. This is the first.")
    return case, " ".join(notes)


def findings_of(case: Case) -> tuple[Finding, ...]:
    """Return the findings on a paste, except those on its deployment, which controls can hold."""
    whole = diagnose_case(replace(case, knows_flags=True), with_fit=False)
    server = diagnose_case(Case(None, case.deployment), with_fit=False)
    held = {identity(finding) for finding in server.findings if not finding.hypothetical}
    return tuple(finding for finding in whole.findings if identity(finding) not in held)


class _Uploader(anywidget.AnyWidget):  # type: ignore[misc]
    _esm = SCRIPTS / "upload.js"
    max_bytes = traitlets.Int(UPLOAD_BYTES).tag(sync=True)

    def __init__(self, deliver: Callable[[list[Upload], str | None], None]) -> None:
        super().__init__()
        self._deliver = deliver
        self._files: list[tuple[str, int, bytearray]] = []
        self.on_msg(self._receive)

    def _receive(self, _widget: object, message: dict[str, Any], buffers: list[Any]) -> None:
        try:
            if "begin" in message:
                if message["first"]:  # an earlier upload may have been cut off
                    self._files = []
                self._files.append((message["begin"], message["size"], bytearray()))
            elif buffers:
                self._files[-1][2].extend(buffers[0])
            else:
                self._finish(message.get("error"))
        finally:
            self.send({})  # the browser waits for this before it sends more

    def _finish(self, problem: str | None) -> None:
        files, self._files = self._files, []
        for name, size, _ in files:
            if size > UPLOAD_BYTES:
                problem = f"{name} is over {UPLOAD_BYTES >> 20} MB. Give its path instead."
        self._deliver([(name, bytes(data)) for name, _, data in files], problem)


def paste_box(hint: str, rows: int) -> Any:
    layout = {"flex": "1 1 170px", "width": "auto", "margin": "2px 2px 2px 0"}
    box = w.Textarea(placeholder=hint, rows=rows, continuous_update=False, layout=layout)
    return box.add_class("mmlab-paste")


class Inputs:
    """Passes media and texts to `take`, which changes the controls and returns a note."""

    def __init__(
        self, explorer: Explorer, take: Callable[[Sequence[Medium], Sequence[PastedText]], str]
    ) -> None:
        self._explorer, self._take = explorer, take
        self._upload = w.FileUpload(
            multiple=True, description="Add files (up to 10 MB)", layout={"width": "auto"}
        )
        self._path = field("", "", 200, "Add by path or size: 640x480")
        self._upload.observe(self._on_plain_upload, "value")
        self._path.observe(self._on_path, "value")
        explorer.controls |= {"upload": self._upload, "path": self._path}
        self._uploader = row(self._upload)
        self.widgets = [self._uploader, self._path]
        explorer.page.when_loaded(self._take_large_files)

    def paste_widgets(self) -> list[Any]:
        """Return a box for a paste, which is emptied once the controls hold its contents."""
        box = paste_box("Or paste a request", 1)

        def use() -> str:
            note = self._take([], [PastedText("", box.value)])
            box.value = ""
            return note

        def on_paste(_change: object) -> None:
            if box.value.strip():
                self._explorer.act(use)

        box.observe(on_paste, "value")
        self._explorer.controls["paste"] = box
        # The box applies on losing focus, so the button only has to take it.
        return [
            box,
            button(
                "Use the paste", lambda: None, "JSON, curl or Python. It replaces this request."
            ),
        ]

    def _take_large_files(self) -> None:
        self._uploader.children = [_Uploader(self._on_upload)]

    def _hand_over(self, contents: Sequence[Medium | PastedText]) -> str:
        texts = [content for content in contents if isinstance(content, PastedText)]
        media = [content for content in contents if not isinstance(content, PastedText)]
        return self._take(media, texts)

    def _on_upload(self, uploads: list[Upload], problem: str | None = None) -> None:
        def use() -> str:
            if problem:
                raise MmlabError(problem)
            return self._hand_over([_read_upload(name, data) for name, data in uploads])

        self._explorer.act(use)

    def _on_plain_upload(self, _change: object) -> None:
        files = self._upload.value
        # The control is emptied each time, or uploading the same file again would do nothing.
        if isinstance(files, dict):  # ipywidgets 7
            uploads = [(name, bytes(file["content"])) for name, file in files.items()]
            files.clear()
        else:
            uploads = [(file["name"], bytes(file["content"])) for file in files]
            self._upload.value = ()
        if uploads:
            self._on_upload(uploads)

    def _on_path(self, _change: object) -> None:
        def use() -> str:
            note = self._hand_over([_read_path_or_size(self._path.value)])
            self._path.value = ""
            return note

        if self._path.value.strip():
            self._explorer.act(use)
