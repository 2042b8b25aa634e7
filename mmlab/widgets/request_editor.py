"""An editor for a request's texts, photos and videos, and for the order of its parts."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ipywidgets as w

from mmlab.core.case import Case
from mmlab.core.deployment import Deployment
from mmlab.core.errors import MmlabError
from mmlab.core.media import Medium
from mmlab.core.messages import counted
from mmlab.core.request import Message, Part, Request
from mmlab.core.result import CaseResult
from mmlab.read.text import names_a_photo
from mmlab.widgets.cards import Card, card_box, card_face, card_list, judge_cards, place
from mmlab.widgets.controls import button, choice, field, object_in, remark, reveal, row
from mmlab.widgets.explorer import EmptyInput, Explorer
from mmlab.widgets.inputs import Inputs, PastedText, pasted_case

_NO_CONTENT = Part("text")  # the part of a message that has only tool calls
_ROLES = ("system", "user", "assistant")


def _caption(text: str) -> str:
    """Return a remark on what a text box does not show, such as a newline at its start."""
    if names_a_photo(text):
        return "This is sent as text, not as the photo."
    ends = {"starts": text.lstrip("\n"), "ends": text.rstrip("\n")}
    return ", ".join(
        f"{end} with {counted(len(text) - len(rest), 'newline')}"
        for end, rest in ends.items()
        if rest != text
    )


class _Row:
    """One part of the request. `opens` is the message that starts with it, if one does."""

    def __init__(self, editor: "RequestEditor", part: Part, role: str, opens: Message | None):
        self.original, self.opens = part, opens
        self.role = choice("", _ROLES, role, 88)
        self.role.layout.margin = "2px 4px 2px 0"
        self.card: Card | None = None
        self.earlier = button("Move left", lambda: editor.move(self, -1), "Earlier in the prompt")
        if part.medium:
            choose = editor.choose if editor.can_choose else None
            self.card = Card(part.medium, lambda _: editor.drop(self), choose, [self.earlier])
            self.widget = self.card.widget
            return
        buttons = [self.earlier, button("Remove", lambda: editor.drop(self))]
        if part.kind != "text":
            self.widget = card_box(
                w.HTML(card_face(part.text, "kept as is", None)), buttons=buttons
            )
            return
        layout = {"flex": "1 1 0", "width": "auto"}
        self.value = w.Textarea(part.text, placeholder="This text is empty.", layout=layout)
        self._caption = w.HTML().add_class("mmlab-newlines")
        self._describe()
        self.value.observe(self._describe, "value")
        self.widget = card_box(self.value, self._caption, buttons=buttons).add_class("mmlab-text")

    def _describe(self, _change: object = None) -> None:
        """Say what the box hides. After leading newlines, its text would look deleted."""
        text = self.value.value
        caption = _caption(text)
        if text.startswith("\n") and text.strip():
            caption += f": {text.lstrip()[:40]}"
        self._caption.value = remark(caption)

    def part(self) -> Part:
        if self.card:
            self.card.reread()
            return Part.of(self.card.medium)
        if self.original.kind == "text":
            return replace(self.original, text=self.value.value)
        return self.original


class RequestEditor:
    """`adopt` gets a pasted case, takes its model and flags, and returns a note on them."""

    def __init__(
        self,
        explorer: Explorer,
        request: Request,
        adopt: Callable[[Case], str] | None = None,
        can_choose: bool = False,
    ) -> None:
        self._explorer, self._adopt, self.can_choose = explorer, adopt, can_choose
        self.rows: list[_Row] = []
        self.chosen: Card | None = None
        self._list = card_list()
        self.prompt = explorer.add("prompt", w.Textarea(rows=3, layout={"width": "auto"}))
        options = field("other fields of the body", "", 700, '{"max_tokens": 100}')
        self._options = explorer.add("options", options)
        self._adders = [
            button("Add text", lambda: self.add(Part("text", "More text"))),
            button("Add a message", lambda: self.add(Part("text", "More text"), "user")),
        ]
        inputs = Inputs(explorer, self._take)
        adders = row(*inputs.widgets, *self._adders, *inputs.paste_widgets())
        self.widget = w.VBox([adders, self.prompt, self._list, self._options])
        self.load(request)

    @property
    def cards(self) -> list[Card]:
        return [part_row.card for part_row in self.rows if part_row.card]

    def load(self, request: Request) -> None:
        """Replace the request."""
        self._explorer.act(lambda: self._load(request))

    def _load(self, request: Request) -> None:
        self._request = request
        self.rows = [
            self._row(part, message.role, message if index == 0 else None)
            for message in request.messages or [Message("user", request.attached)]
            for index, part in enumerate(message.parts or [_NO_CONTENT])
            if message.parts or request.messages
        ]
        self.prompt.value = request.prompt or ""
        self._options_text = json.dumps(request.options, ensure_ascii=False, default=str)
        self._options.value = self._options_text if request.options else ""
        reveal(self.prompt, request.prompt is not None)
        reveal(self._options, request.options)
        for adder in self._adders:
            reveal(adder, request.messages)
        self._rearranged()

    def _row(self, part: Part, role: str, opens: Message | None) -> _Row:
        part_row = _Row(self, part, role, opens)
        part_row.role.observe(self._explorer.changed, "value")
        if part.kind == "text":
            part_row.value.observe(self._explorer.changed, "value")
        return part_row

    def _rearranged(self) -> None:
        cards = self.cards
        if self.chosen not in cards:
            self.chosen = next(iter(cards), None)
        for card in cards:
            card.mark(card is self.chosen, self.can_choose and len(cards) > 1)
        children = []
        for part_row in self.rows:
            reveal(part_row.earlier, part_row is not self.rows[0])
            if part_row.opens and self._request.messages:
                children.append(part_row.role)
            children.append(part_row.widget)
        self._list.children = children
        self._explorer.changed()

    def choose(self, card: Card) -> None:
        self.chosen = card
        self._explorer.view.redraw()
        self._rearranged()

    def add(self, part: Part, role: str | None = None) -> _Row:
        """Add a part at the end. With a `role`, it starts a new message."""
        opens = Message(role or "user", ()) if role or not self.rows else None
        self.rows.append(self._row(part, role or "user", opens))
        self._rearranged()
        return self.rows[-1]

    @staticmethod
    def _swap_openings(first: _Row, second: _Row) -> None:
        first.opens, second.opens = second.opens, first.opens
        first.role, second.role = second.role, first.role

    def drop(self, dropped: _Row) -> None:
        if dropped not in self.rows:  # after the first click of a double click
            return
        at = self.rows.index(dropped)
        del self.rows[at]
        if at < len(self.rows) and not self.rows[at].opens:
            self._swap_openings(dropped, self.rows[at])
        self._rearranged()

    def move(self, moved: _Row, by: int) -> None:
        at = self.rows.index(moved)
        if 0 <= at + by < len(self.rows):
            other = self.rows[at + by]
            self.rows[at], self.rows[at + by] = other, moved
            self._swap_openings(moved, other)
            self._rearranged()

    def _take(self, media: Sequence[Medium], texts: Sequence[PastedText]) -> str:
        notes = [self._take_paste(texts)] if texts else []
        for medium in media:
            self.chosen, note = place(medium, self.cards, self._append)
            notes.append(note)
        self._rearranged()
        return " ".join(filter(None, notes))

    def _append(self, medium: Medium) -> Card:
        """Add a medium to the last message, or to a new one if that is not the user's."""
        roles = [part_row.role.value for part_row in self.rows if part_row.opens]
        self.add(Part.of(medium), None if roles[-1:] == ["user"] else "user")
        return self.cards[-1]

    def _take_paste(self, texts: Sequence[PastedText]) -> str:
        case, notes = pasted_case(texts)
        if self._adopt:
            settings = self._adopt(case)
        elif case.request is None:
            raise MmlabError("That holds no request. The engine sets the model and its flags.")
        else:
            settings = "Its model and flags are not used." if case.deployment.model else ""
        if case.request is None:
            return f"The paste holds no request, so the one here stays. {settings} {notes}"
        self._load(case.request)
        images = counted(len(case.request.images), "image")
        return f"The request is now the pasted one, with {images}. {settings} {notes}"

    def judge(self, deployment: Deployment | None, result: CaseResult | None = None) -> None:
        """Give each photo and video its own verdict on this server."""
        request = None
        with suppress(MmlabError):  # the view says what is wrong with it
            request = self.request()
        judge_cards(dict(enumerate(self.cards)), deployment if request else None, result, request)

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
            raise EmptyInput("The request has no parts. Add a text or a photo.")
        messages: list[Message] = []
        for part_row in self.rows:
            if part_row.opens:
                messages.append(replace(part_row.opens, role=part_row.role.value, parts=()))
            if part_row.original is not _NO_CONTENT or part_row.value.value:
                messages[-1] = replace(messages[-1], parts=(*messages[-1].parts, part_row.part()))
        return replace(request, messages=tuple(messages))
