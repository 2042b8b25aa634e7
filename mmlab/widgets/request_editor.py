"""Edit a request: its texts, its photos, and which parts it has in which order."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ipywidgets as w

from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError
from mmlab.core.media import Image
from mmlab.core.messages import counted
from mmlab.core.request import Message, Part, Request
from mmlab.read.file_names import names_a_photo
from mmlab.read.images import read_image
from mmlab.read.text import parse_value
from mmlab.show import blocks as b
from mmlab.show.to_html import to_html
from mmlab.widgets.controls import button, choice, field, reveal, row
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.files import is_sample, thumbnail
from mmlab.widgets.inputs import Inputs
from mmlab.widgets.pasted import pasted_case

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
    opens: Message | None  # keeps two neighbouring messages of one role apart
    is_own: bool  # a photo that the reader brought, which a later upload does not replace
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
        """Say what the box alone does not show."""
        said = ""
        if self.original.kind == "text":
            text = self.value.value
            ends = {"starts": text.lstrip("\n"), "ends": text.rstrip("\n")}
            said = ", ".join(
                f"{end} with {counted(len(text) - len(rest), 'newline')}"
                for end, rest in ends.items()
                if rest != text
            )
            if names_a_photo(text):
                said = "This goes as text. For the photo, use the path box below."
        self.caption.value = to_html([b.Small(said)]) if said else ""


class RequestEditor:
    """`adopt` is given the model and flags that a paste names, and says which it took."""

    def __init__(
        self,
        explorer: Explorer,
        request: Request,
        adopt: Callable[[Deployment], str] | None = None,
    ) -> None:
        self._explorer, self._adopt = explorer, adopt
        self.rows: list[_Row] = []
        self._list = w.VBox()
        self.prompt = explorer.add("prompt", _text_area(""))
        self._options = explorer.add("options", field("other keys of the body", "", 700))
        self._add_text = button("+ text", lambda: self.add(Part("text", "More text")))
        inputs = Inputs(explorer, self._take)
        adders = row(self._add_text, button("+ image", lambda: self.add(_NEW_IMAGE)), inputs.widget)
        self.widget = w.VBox([self.prompt, self._list, self._options, adders, inputs.paste_row()])
        self.prompt.layout.flex = None
        self.load(request)

    def load(self, request: Request, is_own: bool = False) -> None:
        """Put another request in the place of this one."""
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
            value = w.HTML(to_html([b.Small(f"{part.text or part.kind}, kept as it is")]))
        has_photo = bool(part.image and part.image.has_pixels)
        made = _Row(
            part, opens, is_own and has_photo, choice("", _ROLES, role, 100), value, w.HTML()
        )
        made.describe()
        value.observe(lambda _: made.describe(), "value")
        if pictures:  # another path or size is not this photo
            value.observe(lambda _: reveal(pictures[0], False), "value")
        for control in (made.role, value):
            control.observe(self._explorer.changed, "value")
        made.widget = row(
            *([made.role] if self._request.messages else []),
            value,
            *pictures,
            made.caption,
            button("↑", lambda: self.move(made, -1), "Move up"),
            button("↓", lambda: self.move(made, 1), "Move down"),
            button("✕", lambda: self.drop(made), "Drop this part"),
        )
        return made

    def _rearranged(self) -> None:
        self._list.children = [each.widget for each in self.rows]
        self._explorer.changed()

    def add(self, part: Part, role: str | None = None) -> None:
        """With a `role`, the part opens a new message."""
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
        said = [self._take_paste(texts)] if texts else []
        said += [self._place(photo) for photo in photos]
        self._rearranged()
        return " ".join(filter(None, said))

    def _take_paste(self, texts: Sequence[str]) -> str:
        case, notes = pasted_case(texts)
        if self._adopt:
            settings = self._adopt(case.deployment)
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
        """A photo takes the place of the first image that is a sample or only a size."""
        part = Part("image", image=photo)
        images = [each for each in self.rows if each.original.image]
        for number, old in enumerate(images, 1):
            if not old.is_own:
                self.rows[self.rows.index(old)] = self._row(part, old.role.value, old.opens, True)
                return f"{photo.name} ({photo}) is now image {number}."
        self.add(part, None if self.rows and self.rows[-1].role.value == "user" else "user")
        return f"{photo.name} ({photo}) was added as image {len(images) + 1}."

    def _body_options(self) -> dict[str, Any]:
        text = self._options.value.strip() or "{}"
        if text == self._options_text:
            return self._request.options
        options = parse_value(text, "The body's other keys")
        if not isinstance(options, dict):
            raise MmlabError('Write the body\'s other keys as {"max_tokens": 100}.')
        return options

    def request(self) -> Request:
        request = replace(self._request, options=self._body_options())
        if not request.messages:
            prompt = None if request.prompt is None else self.prompt.value
            return replace(request, prompt=prompt, attached=tuple(r.part() for r in self.rows))
        if not self.rows:
            raise MmlabError("The request has no parts. Add a text or an image.")
        messages: list[Message] = []
        for each in self.rows:
            role = each.role.value
            if each.opens or not messages or messages[-1].role != role:
                messages.append(replace(each.opens or Message(role, ()), role=role, parts=()))
            if each.original is not _NO_CONTENT or each.value.value:
                messages[-1] = replace(messages[-1], parts=(*messages[-1].parts, each.part()))
        return replace(request, messages=tuple(messages))
