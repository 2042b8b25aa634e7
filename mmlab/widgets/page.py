"""An explorer's link to the browser: whether scripts load there, downloads, and the saved copy."""

import base64
import html
import secrets
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as w
import traitlets
from IPython import get_ipython
from IPython.display import display

SCRIPTS = Path(__file__).parent / "scripts"
WIDGET = "application/vnd.jupyter.widget-view+json"
Bundle = dict[str, Any]


def on_colab() -> bool:
    return "google.colab" in sys.modules


def current_kernel() -> Any:
    """Return the Jupyter kernel that this runs in, or None."""
    return getattr(get_ipython(), "kernel", None)


def widget_bundle(widget: Any) -> Bundle:
    return {WIDGET: {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}}


class _PageScript(anywidget.AnyWidget):  # type: ignore[misc]
    _esm = SCRIPTS / "page.js"
    explorer_class = traitlets.Unicode().tag(sync=True)
    loads = traitlets.Int(0).tag(sync=True)  # one more with each reload of the page


class Page:
    """Knows whether the shipped scripts load in this browser.

    Under ipywidgets 7, one child that cannot load blanks its whole box. So a script outside any
    box reports first, and only then are the widgets that need scripts shown.
    """

    def __init__(self) -> None:
        self.script: Any = None
        self.name = secrets.token_hex(8)
        self._waiting: list[Callable[[], None]] = []
        self._copies: list[Any] = []
        self._copy: Bundle = {}

    @property
    def explorer_class(self) -> str:
        return f"mmlab-explorer-{self.name}"

    @property
    def copy_id(self) -> str:
        return f"mmlab-saved-{self.name}"

    @property
    def is_loaded(self) -> bool:
        return bool(self.script and self.script.loads)

    @property
    def is_displayed(self) -> bool:
        return bool(self._copies)

    def open(self) -> None:
        """Ask the browser. Call this on a complete explorer: another thread may get the reply."""
        if self.script is None:
            self.script = _PageScript(explorer_class=self.explorer_class)
            self.script.observe(self._on_load, "loads")
            self.script.on_msg(lambda script, *_: script.send({"pong": True}))

    def when_loaded(self, action: Callable[[], None]) -> None:
        self._waiting.append(action)

    def _on_load(self, _change: object) -> None:
        while self._waiting:
            self._waiting.pop(0)()
        self._send_copy_after_reload()

    def display(self, widget: Any, copy: Bundle) -> None:
        """Display the widget, and a plain copy of its view that is hidden while it lives."""
        self.open()
        script, metadata = self.script._repr_mimebundle_()
        if on_colab():  # Colab loads only the widgets that are displayed
            display(script, raw=True, metadata=metadata)
        display(widget_bundle(widget) | {"text/plain": ""}, raw=True, metadata=metadata)
        self._copy = copy
        self._copies.append(display(copy, raw=True, display_id=True))

    def update_copy(self, copy: Bundle) -> None:
        if copy != self._copy:
            self._copy = copy
            for handle in self._copies:
                handle.update(copy, raw=True)
            self._send_copy_after_reload()

    def _send_copy_after_reload(self) -> None:
        if self.script.loads > 1:
            self.script.send({"copy": {"id": self.copy_id, "data": self._copy}})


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
