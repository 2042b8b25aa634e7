"""One result on the screen: its text, its figure, the buttons that save it, and its code."""

import base64
import html
from collections.abc import Callable
from typing import Any

import ipywidgets as w

from mmlab.api.show import plot
from mmlab.core.errors import MmlabError
from mmlab.core.secrets import without_home
from mmlab.show import blocks as b
from mmlab.show.canvas import to_png, to_svg
from mmlab.show.catalogue import blocks_of, plot_kinds
from mmlab.show.to_html import to_html
from mmlab.widgets.call import Call, Named
from mmlab.widgets.controls import button, reveal, row
from mmlab.widgets.page import Download, Page

# The clipboard's newer interface is refused in Colab's frame and on a plain http:// address.
_COPY = (
    "const code = this.parentNode.querySelector('textarea'); code.hidden = false; code.select(); "
    "this.textContent = document.execCommand('copy') ? 'Copied' : 'Not copied'; "
    "code.hidden = true"
)
_CODE_SHOWN = 20_000


class Panel:
    """What a call gave. It is out of date whenever the controls make another call."""

    def __init__(self, page: Page) -> None:
        self.result: Any = None
        self.call: Call | Named | None = None
        self._failed: Call | Named | None = None
        self.is_stale = False
        self.download = Download(page)
        self._message, self.body = w.HTML(), w.VBox(layout={"display": "none"})
        self.widget = w.VBox([self._message, self.body])

    def _draw(self) -> None:
        raise NotImplementedError

    def _say(self, *blocks: b.Block) -> None:
        self._message.value = to_html(blocks) if blocks else ""

    def show(self, result: Any, call: Call | Named) -> None:
        self.result, self.call = result, call
        self._draw()
        self._set_stale(False)
        self._say()
        reveal(self.body, True)

    def fail(self, call: Call | Named | None, label: str, reason: str) -> None:
        """The earlier result goes, since it answers another question."""
        self.call, self._failed = None, call
        self.download.withdraw()
        reveal(self.body, False)
        if reason.startswith(label):
            reason = reason.removeprefix(label).lstrip(".: ")
        self._say(b.Banner("warn", label, without_home(reason)))

    def compare(self, call: Call | Named | None, advice: str) -> None:
        """Mark it stale or fresh, by the call that the controls make now."""
        if self.call is None:
            if call != self._failed:  # the failure was about other controls
                self._say()
        elif call == self.call:
            self._set_stale(False)
            self._say()
        else:
            self._set_stale(True)
            self._say(b.Banner("warn", "Stale", f"The controls have changed since. {advice}"))

    def _set_stale(self, is_stale: bool) -> None:
        self.is_stale = is_stale
        if is_stale:
            self.body.add_class("mmlab-stale")
            self.download.withdraw()
        else:
            self.body.remove_class("mmlab-stale")

    def saved(self) -> str:
        """As HTML that needs no kernel and no script."""
        return self._message.value  # type: ignore[no-any-return]


class View(Panel):
    """`lead` is how many of the result's blocks stand above its figure; None is all."""

    def __init__(
        self, page: Page, kind: str | None, lead: int | None, redrawn: Callable[[], None]
    ) -> None:
        super().__init__(page)
        self._lead, self._redrawn, self._has_figure = lead, redrawn, kind is not None
        self.code, self.png = "", b""
        self.kinds = w.ToggleButtons(options=[kind or ""], style={"button_width": "auto"})
        self.kinds.observe(self._on_kind, "value")
        self._above, self._below, self._no_figure, self._code = (w.HTML() for _ in range(4))
        # One image widget whose bytes change: nothing flickers and no figure piles up.
        self._picture = w.Image(format="png", layout={"max_width": "min(900px, 99%)"})
        self._copy = w.HTML()
        self._savers = [
            button("Save PNG", lambda: self.save("png")),
            button("Save SVG", lambda: self.save("svg")),
        ]
        self._tools = w.VBox([row(*self._savers, self._copy, self.download.widget), self._code])
        self.body.children = [
            self._above,
            self.kinds,
            self._no_figure,
            self._picture,
            self._tools,
            self._below,
        ]

    def _draw(self) -> None:
        kinds = tuple(plot_kinds(self.result)) if self._has_figure else ()
        if kinds and kinds != self.kinds.options:
            wanted = self.kinds.value
            self.kinds.unobserve(self._on_kind, "value")
            self.kinds.options = kinds
            self.kinds.value = wanted if wanted in kinds else kinds[0]
            self.kinds.observe(self._on_kind, "value")
        reveal(self.kinds, len(kinds) > 1)
        self._draw_figure(self.kinds.value if kinds else None)
        # The text comes last, so that it never stands beside the old figure.
        blocks = blocks_of(self.result)
        lead = len(blocks) if self._lead is None else self._lead
        self._above.value, self._below.value = to_html(blocks[:lead]), to_html(blocks[lead:])

    def _draw_figure(self, kind: str | None) -> None:
        self.png, self._no_figure.value = b"", ""
        self.download.withdraw()
        try:
            if kind:
                self.png = self._picture.value = to_png(plot(self.result, kind))
        except MmlabError as error:
            self._no_figure.value = to_html([b.Small(str(error))])
        reveal(self._picture, self.png)
        imports = self.call.imports() if isinstance(self.call, Call) else []
        last = f"mmlab.plot(result, {kind!r})" if self.png else "result"
        lines = ["import mmlab", *imports, "", f"result = {self.call!r}", last]
        self.code = "\n".join(lines)
        self._copy.value = (
            f'<button class="jupyter-button widget-button" style="width:auto;margin:0" '
            f'onclick="{_COPY}">Copy code</button>'
            f"<textarea hidden readonly>{html.escape(self.code)}</textarea>"
        )
        listing = b.Code(b.shorten(self.code, _CODE_SHOWN))
        self._code.value = to_html([b.Fold("The code for this view", [listing])])
        for saver in self._savers:
            reveal(saver, self.png)

    def _on_kind(self, _change: object) -> None:
        if self.call is not None:
            self._draw_figure(self.kinds.value)
            self._redrawn()

    def _set_stale(self, is_stale: bool) -> None:
        super()._set_stale(is_stale)
        reveal(self._tools, not is_stale)

    def save(self, ending: str) -> None:
        if self.is_stale or self.call is None:
            return
        data = self.png if ending == "png" else to_svg(plot(self.result, self.kinds.value))
        self.download.start(f"mmlab-{self.kinds.value}.{ending}", data)

    def saved(self) -> str:
        if self.call is None:
            return super().saved()
        summary = without_home(self.result.summary[:300])
        picture = (
            f'<img alt="{html.escape(summary)}" style="max-width:100%" '
            f'src="data:image/png;base64,{base64.b64encode(self.png).decode()}">'
        )
        parts = (self._above.value, picture if self.png else "", self._below.value)
        return super().saved() + "".join(parts) + str(self._code.value)
