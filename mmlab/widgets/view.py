"""One result on the page: its text, its figure, the buttons that save it, and its code."""

import base64
import html
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as w
import traitlets

from mmlab.api.show import plot
from mmlab.core.errors import MmlabError
from mmlab.core.secrets import without_home
from mmlab.show import blocks as b
from mmlab.show.canvas import to_png, to_svg
from mmlab.show.catalogue import blocks_of, plot_kinds
from mmlab.show.to_html import to_html
from mmlab.widgets.call import Call, Named
from mmlab.widgets.controls import button, remark, reveal, row

SCRIPTS = Path(__file__).parent / "scripts"
# navigator.clipboard is blocked in Colab's frame and on a plain http:// URL.
_COPY = (
    "const code = this.parentNode.querySelector('textarea'); code.hidden = false; code.select(); "
    "this.textContent = document.execCommand('copy') ? 'Copied' : 'Not copied'; "
    "code.hidden = true"
)
_MAX_CODE_LENGTH = 20_000


class _PageScript(anywidget.AnyWidget):  # type: ignore[misc]
    _esm = SCRIPTS / "page.js"
    loaded = traitlets.Bool(False).tag(sync=True)


class Page:
    """Knows whether the shipped scripts load in this browser.

    Under ipywidgets 7, one child that cannot load blanks its whole box. So a script outside any
    box reports first, and only then are the widgets that need scripts shown.
    """

    def __init__(self) -> None:
        self.script: Any = None
        self._waiting: list[Callable[[], None]] = []

    def open(self) -> None:
        """Ask the browser. Call this on a complete explorer: another thread may get the reply."""
        if self.script is None:
            self.script = _PageScript()
            self.script.observe(self._on_loaded, "loaded")

    def when_loaded(self, action: Callable[[], None]) -> None:
        self._waiting.append(action)

    def _on_loaded(self, _change: object) -> None:
        for action in self._waiting:
            action()

    @property
    def is_loaded(self) -> bool:
        return bool(self.script and self.script.loaded)


class Download:
    """A file for the user, which is withdrawn when it no longer matches the controls."""

    def __init__(self, page: Page) -> None:
        self._page = page
        self.widget = w.HTML()

    def offer(self, name: str, data: bytes) -> None:
        url = f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
        name = html.escape(name)
        self.widget.value = (
            f'<a download="{name}" style="text-decoration:underline;margin:0 8px" '
            f'href="{url}">Download {name}</a>'
        )

    def start(self, name: str, data: bytes) -> None:
        """Start the download if the script has loaded, or else offer a link."""
        if self._page.is_loaded:
            self._page.script.send({"download": name}, [data])
        else:
            self.offer(name, data)

    def withdraw(self) -> None:
        self.widget.value = ""


class Panel:
    """Shows a call's result. It is stale whenever the controls make a different call."""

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

    def clear(self) -> None:
        """Hide the result, so that the next call runs even if it is the same."""
        self.call = None
        self.download.withdraw()
        reveal(self.body, False)

    def fail(self, call: Call | Named | None, label: str, reason: str) -> None:
        """Show why the call failed, and hide the earlier result, which was for other input."""
        self.clear()
        self._failed = call
        if reason.startswith(label):
            reason = reason.removeprefix(label).lstrip(".: ")
        self._say(b.Banner("warn", label, without_home(reason)))

    def compare(self, call: Call | Named | None, advice: str) -> None:
        """Mark the panel as stale unless the controls still make its call."""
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
        """Return the panel as HTML that needs no kernel and no script."""
        return self._message.value  # type: ignore[no-any-return]


class View(Panel):
    """A result's text and figure. `lead` blocks go above the figure, or all if it is None."""

    def __init__(
        self, page: Page, kind: str | None, lead: int | None, redrawn: Callable[[], None]
    ) -> None:
        super().__init__(page)
        self._lead, self._redrawn, self._has_figure = lead, redrawn, kind is not None
        self.code, self.png = "", b""
        self.kinds = w.ToggleButtons(options=[kind or ""], style={"button_width": "auto"})
        self.kinds.observe(self._on_kind, "value")
        self._above, self._below, self._no_figure, self._code = (w.HTML() for _ in range(4))
        # One image widget whose bytes change, so that nothing flickers and no figures pile up.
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
        # The text comes last, so that it is never shown beside the old figure.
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
            self._no_figure.value = remark(str(error))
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
        listing = b.Code(b.shorten(self.code, _MAX_CODE_LENGTH))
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
