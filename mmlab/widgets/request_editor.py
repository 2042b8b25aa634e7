"""An editor for a request's texts and photos, and for the order of its parts."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ipywidgets as w

from mmlab.core.case import Case
from mmlab.core.errors import MmlabError
from mmlab.core.media import Image
from mmlab.core.messages import counted
from mmlab.core.request import Message, Part, Request
from mmlab.read.images import read_image
from mmlab.read.text import names_a_photo
from mmlab.widgets.controls import button, choice, field, object_in, remark, reveal, row
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.inputs import Inputs, pasted_case, thumbnail
from mmlab.widgets.spelling import is_sample

_NEW_IMAGE = Part("image", image=Image(640, 480))
_NO_CONTENT = Part("text")  # the row of a message that has only tool calls
_ROLES = ("system", "user", "assistant")


def _image_text(image: Image) -> str:
    if image.path:
        return image.name if is_sample(image) else image.path
    return f"{image.width}x{image.height}" if image.known else image.url


def _text_area(text: str) -> Any:
    layout = {"flex": "1 1 260px", "width": "auto"}
    return w.Textarea(text, rows=min(5, text.count("\n") + 1), layout=layout)


@dataclass(eq=False)
class _Row:
    original: Part
    opens: Message | None  # the message that starts here, even if the role stays the same
    is_own: bool  # the reader's own photo, which a later upload does not replace
    role: Any
    value: Any
    caption: Any
    widget: Any = None

    def part(self) -> Part:
        if self.original.kind == "text":
            return replace(self.original, text=self.value.value)
        if not self.original.image or self.value.value == _image_text(self.original.image):
            return self.original
        return replace(self.original, image=read_image(self.value.value.strip()))

    def describe(self) -> None:
        """Set a caption for what the box does not show, such as a newline at its end."""
        caption = ""
        if self.original.kind == "text":
            text = self.value.value
            ends = {"starts": text.lstrip("\n"), "ends": text.rstrip("\n")}
            caption = ", ".join(
                f"{end} with {counted(len(text) - len(rest), 'newline')}"
                for end, rest in ends.items()
                if rest != text
            )
            if names_a_photo(text):
                caption = "This is sent as text. For the photo, use the path box below."
        self.caption.value = remark(caption)


class RequestEditor:
    """`adopt` gets a pasted case, takes its model and flags, and returns a note on them."""

    def __init__(
        self,
        explorer: Explorer,
        request: Request,
        adopt: Callable[[Case], str] | None = None,
    ) -> None:
        self._explorer, self._adopt = explorer, adopt
        self.rows: list[_Row] = []
        self._list = w.VBox()
        self.prompt = explorer.add("prompt", _text_area(""))
        options = field("other fields of the body", "", 700, '{"max_tokens": 100}')
        self._options = explorer.add("options", options)
        self._add_text = button("+ text", lambda: self.add(Part("text", "More text")))
        inputs = Inputs(explorer, self._take)
        adders = row(self._add_text, button("+ image", lambda: self.add(_NEW_IMAGE)), inputs.widget)
        self.widget = w.VBox([self.prompt, self._list, self._options, adders, inputs.paste_row()])
        self.prompt.layout.flex = None
        self.load(request)

    def load(self, request: Request, is_own: bool = False) -> None:
        """Replace the request."""
        self._explorer.act(lambda: self._load(request, is_own))

    def _load(self, request: Request, is_own: bool) -> None:
        self._request = request
        self.rows = [
            self._row(part, message.role, message if index == 0 else None, is_own)
            for message in request.messages or [Message("user", request.attached)]
            for index, part in enumerate(message.parts or [_NO_CONTENT])
            if message.parts or request.messages
        ]
        self.prompt.value = request.prompt or ""
        self._options_text = json.dumps(request.options, ensure_ascii=False, default=str)
        self._options.value = self._options_text if request.options else ""
        reveal(self.prompt, request.prompt is not None)
        reveal(self._options, request.options)
        reveal(self._add_text, request.messages)
        self._rearranged()

    def _row(self, part: Part, role: str, opens: Message | None, is_own: bool) -> _Row:
        pictures = []
        if part.image:
            value = field(
                "image", _image_text(part.image), 380, "a size such as 640x480, or a path"
            )
            if part.image.has_pixels and is_own:
                small = {"height": "30px", "max_width": "60px", "object_fit": "contain"}
                pictures = [w.Image(value=thumbnail(part.image, 90), format="jpeg", layout=small)]
        elif part.kind == "text":
            value = _text_area(part.text)
        else:
            value = w.HTML(remark(f"{part.text or part.kind}, kept as it is"))
        has_photo = bool(part.image and part.image.has_pixels)
        part_row = _Row(
            part, opens, is_own and has_photo, choice("", _ROLES, role, 100), value, w.HTML()
        )
        part_row.describe()
        value.observe(lambda _: part_row.describe(), "value")
        if pictures:  # the thumbnail is not that of another path or size
            value.observe(lambda _: reveal(pictures[0], False), "value")
        for control in (part_row.role, value):
            control.observe(self._explorer.changed, "value")
        part_row.widget = row(
            *([part_row.role] if self._request.messages else []),
            value,
            *pictures,
            part_row.caption,
            button("↑", lambda: self.move(part_row, -1), "Move up"),
            button("↓", lambda: self.move(part_row, 1), "Move down"),
            button("✕", lambda: self.drop(part_row), "Remove this part"),
        )
        return part_row

    def _rearranged(self) -> None:
        self._list.children = [part_row.widget for part_row in self.rows]
        self._explorer.changed()

    def add(self, part: Part, role: str | None = None) -> None:
        """Add a part at the end. With a `role`, it starts a new message."""
        opens = Message(role, ()) if role else None
        role = role or (self.rows[-1].role.value if self.rows else "user")
        self.rows.append(self._row(part, role, opens, is_own=True))
        self._rearranged()

    def drop(self, dropped: _Row) -> None:
        at = self.rows.index(dropped)
        del self.rows[at]
        if at < len(self.rows) and not self.rows[at].opens:
            self.rows[at].opens = dropped.opens
        self._rearranged()

    def move(self, moved: _Row, by: int) -> None:
        at = self.rows.index(moved)
        if 0 <= at + by < len(self.rows):
            other = self.rows[at + by]
            self.rows[at], self.rows[at + by] = other, moved
            moved.opens, other.opens = other.opens, moved.opens
            self._rearranged()

    def _take(self, photos: Sequence[Image], texts: Sequence[str]) -> str:
        notes = [self._take_paste(texts)] if texts else []
        notes += [self._place(photo) for photo in photos]
        self._rearranged()
        return " ".join(filter(None, notes))

    def _take_paste(self, texts: Sequence[str]) -> str:
        case, notes = pasted_case(texts)
        if self._adopt:
            settings = self._adopt(case)
        elif case.request is None:
            raise MmlabError("That holds no request. The engine sets the model and its flags.")
        else:
            settings = "Its model and flags are not used." if case.deployment.model else ""
        if case.request is None:
            return f"The paste holds no request, so the one here stays. {settings} {notes}"
        self._load(case.request, is_own=True)
        images = counted(len(case.request.images), "image")
        return f"The request is now the pasted one, with {images}. {settings} {notes}"

    def _place(self, photo: Image) -> str:
        """Put a photo in place of the first image that is a sample or only a size, or add it."""
        part = Part("image", image=photo)
        images = [part_row for part_row in self.rows if part_row.original.image]
        for number, old in enumerate(images, 1):
            if not old.is_own:
                self.rows[self.rows.index(old)] = self._row(part, old.role.value, old.opens, True)
                return f"{photo.name} ({photo}) is now image {number}."
        self.add(part, None if self.rows and self.rows[-1].role.value == "user" else "user")
        return f"{photo.name} ({photo}) was added as image {len(images) + 1}."

    def _body_options(self) -> dict[str, Any]:
        if self._options.value == self._options_text:  # a value may not survive JSON
            return self._request.options
        return object_in(self._options)

    def request(self) -> Request:
        request = replace(self._request, options=self._body_options())
        if not request.messages:
            prompt = None if request.prompt is None else self.prompt.value
            attached = tuple(part_row.part() for part_row in self.rows)
            return replace(request, prompt=prompt, attached=attached)
        if not self.rows:
            raise MmlabError("The request has no parts. Add a text or an image.")
        messages: list[Message] = []
        for part_row in self.rows:
            role = part_row.role.value
            if part_row.opens or not messages or messages[-1].role != role:
                messages.append(replace(part_row.opens or Message(role, ()), role=role, parts=()))
            if part_row.original is not _NO_CONTENT or part_row.value.value:
                messages[-1] = replace(messages[-1], parts=(*messages[-1].parts, part_row.part()))
        return replace(request, messages=tuple(messages))
