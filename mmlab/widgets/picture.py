"""A result's figure, under its title and the buttons that save it."""

import base64
import html
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import ipywidgets as w

from mmlab.api.show import plot
from mmlab.core.errors import MmlabError
from mmlab.core.media import open_picture
from mmlab.core.secrets import without_home
from mmlab.show import blocks as b
from mmlab.show.canvas import to_png, to_svg, without_frame
from mmlab.show.to_html import to_html
from mmlab.widgets.controls import button, remark, row
from mmlab.widgets.page import Download, Page

_SMALLEST_SCALE = 0.65  # a figure that would have to be smaller scrolls instead
_DRAWING = threading.Lock()  # matplotlib is not safe to use from two threads


class Sketch(NamedTuple):
    """A figure without its frame. If it cannot be drawn, `png` is empty and `title` says why."""

    png: bytes
    title: str


class Picture:
    """Draws a figure only when it is asked for, and only once."""

    def __init__(self, page: Page) -> None:
        self.prepare: Callable[[Any, str], Any] = lambda result, kind: result
        self.download = Download(page)
        self._subject: tuple[Any, str] = (None, "")
        self._drawn: tuple[object, Sketch] = (None, Sketch(b"", ""))
        self._title = w.HTML().add_class("mmlab-remark")
        # One image widget whose bytes change, so that nothing flickers and no figures pile up.
        self._image = w.Image(format="png")
        self._savers = [
            button("Save PNG", lambda: self._save("png")),
            button("Save SVG", lambda: self._save("svg")),
        ]
        self._caption = row(self._title, self.download.widget, *self._savers)
        self.widget = w.VBox([self._caption.add_class("mmlab-caption")]).add_class("mmlab-picture")

    def choose(self, result: Any, kind: str) -> None:
        if result is not self._subject[0] or kind != self._subject[1]:
            self._subject = result, kind
            self.download.withdraw()

    @property
    def kind(self) -> str:
        return self._subject[1]

    def sketch(self) -> Sketch:
        with _DRAWING, without_frame():
            result, kind = subject = self._subject
            if self._drawn[0] is not subject:
                try:
                    figure = plot(self.prepare(result, kind), kind)
                    title = str(figure.get_label()).strip()
                    sketch = Sketch(to_png(figure), "" if title in result.summary else title)
                except MmlabError as error:
                    sketch = Sketch(b"", str(error))
                self._drawn = subject, sketch
            return self._drawn[1]

    def show(self) -> bool:
        """Show the figure, and return whether there is one."""
        png, title = self.sketch()
        if png:
            self._image.value = png
            with open_picture(png) as file:
                self._image.layout.min_height = f"{file.height * _SMALLEST_SCALE:.0f}px"
            self.show_instead(self._image, title)
        return bool(png)

    def show_instead(self, widget: Any, title: str) -> None:
        """Show a live view in the figure's place. The buttons still save the figure."""
        self._title.value = remark(without_home(title))
        self.widget.children = [self._caption, widget]

    def allow_saving(self, is_allowed: bool) -> None:
        for saver in self._savers:
            saver.disabled = not is_allowed
        if not is_allowed:
            self.download.withdraw()

    def _save(self, ending: str) -> None:
        result, kind = self._subject
        try:
            with _DRAWING:
                figure = plot(self.prepare(result, kind), kind)
                data = to_png(figure) if ending == "png" else to_svg(figure)
        except MmlabError as error:
            self._title.value = remark(without_home(str(error)))
        else:
            self.download.start(f"mmlab-{kind}.{ending}", data)

    def saved(self) -> str:
        """Return the figure and its title as HTML."""
        png, title = self.sketch() if self.kind else (b"", "")
        if not png:
            return ""
        description = without_home(title or self._subject[0].summary[:300])
        return (to_html([b.Line("Figure", description)]) if title else "") + (
            f'<img alt="{html.escape(description)}" style="max-width:100%" '
            f'src="data:image/png;base64,{base64.b64encode(png).decode()}">'
        )
