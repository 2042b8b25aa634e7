"""The base of all explorers.

The controls make one call of the public API, and a panel shows its result. A quick call runs on
every change. A slow one waits for its button, and its last result is marked stale until then.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import ipywidgets as w
from IPython.display import display

from mmlab.core.errors import MmlabError
from mmlab.core.finding import NOT_CHECKED, Finding
from mmlab.core.progress import silent
from mmlab.core.result import CaseResult
from mmlab.core.secrets import redact
from mmlab.diagnosis.verdict import merge_verdicts
from mmlab.show import blocks as b
from mmlab.show.to_html import to_html
from mmlab.show.to_text import to_text
from mmlab.widgets.call import Call, Named
from mmlab.widgets.controls import button, remark, reveal, row
from mmlab.widgets.view import Page, Panel, View

WIDGET = "application/vnd.jupyter.widget-view+json"
_SAVED_NOTE = b.Small("This is the explorer's last view. Run its cell to get the controls.")
_EMPTY_NOTE = b.Small("Run this cell in JupyterLab or Colab to get the controls.")
# A reopened notebook has lost its widgets, and JupyterLab prints an error in their place.
_HIDE_LOST_WIDGET = (
    "<style>.jp-OutputArea-child:has(> .lm-Panel.jp-OutputArea-output):not(:has(.mmlab-explorer))"
    ":has(+ .jp-OutputArea-child .mmlab-saved) {display: none}</style>"
)
_DOUBLE_CLICK_SECONDS = 1
MakeCall = Callable[[], Call | Named]


def on_colab() -> bool:
    return "google.colab" in sys.modules


class _Starter(w.Button):  # type: ignore[misc]
    """A button whose job runs on a thread, so that Stop still works. `click()` waits for the job.

    On Colab there is no thread, and the cell's own stop button interrupts the job.
    """

    def _handle_button_msg(
        self, _widget: object, content: dict[str, Any], _buffers: object
    ) -> None:
        if content.get("event") != "click":
            return
        if on_colab():
            self.click()
        else:
            threading.Thread(target=self.click, daemon=True).start()


class Runner:
    """Runs one job at a time for an explorer."""

    def __init__(self) -> None:
        self.buttons: list[Any] = []
        self._busy, self._stopping = threading.Lock(), threading.Event()
        self._last: tuple[object, float] = (None, 0.0)
        self._bar, self._status = w.FloatProgress(max=1), w.HTML()
        self.stop = button("Stop", self._stopping.set)
        self.widget = row(self._bar, self.stop, self._status)
        reveal(self.stop, not on_colab())
        reveal(self.widget, False)

    def report(self, text: str, fraction: float | None) -> None:
        if self._stopping.is_set():
            self._stopping.clear()
            raise KeyboardInterrupt
        self._bar.value, self._status.value = fraction or 0, remark(text[:100])

    def run(self, key: object, job: Callable[[], None]) -> None:
        """Run the job, unless one is running or this is the second click of a double click."""
        last_key, ended = self._last
        if key == last_key and time.monotonic() - ended < _DOUBLE_CLICK_SECONDS:
            return
        if not self._busy.acquire(blocking=False):
            return
        try:
            self._stopping.clear()
            self.report("Starting", 0)
            self._show_running(True)
            job()
        finally:
            self._stopping.clear()
            self._last = (key, time.monotonic())
            self._busy.release()
            self._show_running(False)

    def _show_running(self, is_running: bool) -> None:
        for starter in self.buttons:
            starter.disabled = is_running
        reveal(self.widget, is_running)


def identity(finding: Finding) -> str:
    """Return what two findings share if they are the same fault, whatever its figures."""
    return finding.message if finding.code == NOT_CHECKED else finding.code


class _Carried:
    """Findings about parts of the input that no control holds, such as a client's URL or a log.

    They stay in every result, so that an explorer cannot pass what the API has failed.
    """

    def __init__(self, dismiss: Callable[[], None]) -> None:
        self._findings: list[Finding] = []
        self._is_compared = True
        self._note = w.HTML()
        self.widget = row(self._note, button("Leave that part out", dismiss))
        reveal(self.widget, False)

    def expect(self, findings: Iterable[Finding]) -> None:
        """Take the findings of the whole input. Those that the next result lacks are carried."""
        self._findings = [
            replace(finding, passing=None) for finding in findings if not finding.hypothetical
        ]
        self._is_compared = False
        reveal(self.widget, False)

    def add_to(self, result: Any) -> Any:
        if not isinstance(result, CaseResult):
            return result
        if not self._is_compared:
            own = set(map(identity, result.findings))
            self._findings = [kept for kept in self._findings if identity(kept) not in own]
            self._is_compared = True
            codes = ", ".join(dict.fromkeys(finding.code for finding in self._findings))
            self._note.value = remark(
                f"The verdict includes {codes}, from a part of the input that these controls and "
                "the copied code do not hold."
            )
            reveal(self.widget, codes)
        if not self._findings:
            return result
        return replace(result, findings=merge_verdicts([self._findings, result.findings]))


class Explorer:
    """`result` is what the first view shows, `call` gives it, and `code` draws it as shown."""

    def __init__(self, result: Any) -> None:
        self.controls: dict[str, Any] = {}
        self.page = Page()
        self.widget = w.VBox().add_class("mmlab-explorer")
        self._start = result
        self._panels: list[Panel] = []
        self._quick: dict[Panel, MakeCall] = {}
        self._slow: dict[Panel, tuple[str, MakeCall]] = {}  # the button that filled each last
        self._copies: list[Any] = []
        self._lock = threading.RLock()  # a slow call ends on a thread of its own
        self._paused = True  # until `lay_out`
        self._runner = Runner()
        self._carried = _Carried(lambda: self.act(lambda: self.keep_findings(())))
        self.note, self.progress = w.HTML(), self._runner.widget

    @property
    def _main(self) -> View:
        return next(panel for panel in self._panels if isinstance(panel, View))

    @property
    def result(self) -> Any:
        return self._start if self._main.result is None else self._main.result

    @property
    def call(self) -> str:
        return redact(repr(self._main.call)) if self._main.call else ""

    @property
    def code(self) -> str:
        return self._main.code if self._main.call else ""

    @property
    def is_stale(self) -> bool:
        """Whether `result` no longer matches the controls."""
        return self._main.is_stale or self._main.call is None

    # Building an explorer.

    def add(self, name: str, control: Any) -> Any:
        self.controls[name] = control
        control.observe(self.changed, "value")
        return control

    def add_panel(self, panel: Panel) -> None:
        self._panels.append(panel)

    def view(self, plot: str | None = None, lead: int | None = None) -> View:
        """Add a place for a result. `plot` is its first figure, or None for no figure."""
        view = View(self.page, plot, lead, self._update_copies)
        self.controls.setdefault("plot", view.kinds)
        self.add_panel(view)
        return view

    def keep_findings(self, findings: Iterable[Finding]) -> None:
        """Keep in the verdict those findings of a new input that the controls do not reproduce."""
        self._carried.expect(findings)
        for panel in self._panels:
            panel.clear()

    def quick(self, make_call: MakeCall, panel: Panel) -> None:
        """Make the call on every change."""
        self._quick[panel] = make_call

    def slow(self, label: str, make_call: MakeCall, panel: Panel) -> Any:
        """Return a button that makes the call. Stop interrupts it at its next progress report."""

        def job() -> None:
            self._slow[panel] = (label, make_call)
            self._fill(panel, make_call, "Could not run", again=True)
            self.refresh()

        starter = _Starter(description=label, button_style="primary", layout={"width": "auto"})
        starter.on_click(lambda _: self._runner.run((label, _attempt(make_call)), job))
        self.controls |= {label.lower(): starter, "stop": self._runner.stop}
        self._runner.buttons.append(starter)
        self._slow.setdefault(panel, (label, make_call))
        return starter

    def lay_out(self, *widgets: Any) -> None:
        """Finish building the explorer. Include `note` and `progress` among the widgets."""
        style = w.HTML(
            f"<style>#{self._copy_id} {{display: none}} .mmlab-stale {{opacity: .45}}</style>",
            layout={"display": "none"},
        )
        children = [style, *widgets]
        children.insert(children.index(self.note) + 1, self._carried.widget)
        self.widget.children = children
        self._paused = False
        self.refresh()

    # Reacting to a change.

    def changed(self, _change: object = None) -> None:
        self.act(lambda: None)

    def act(self, action: Callable[[], str | None]) -> None:
        """Change several controls with one refresh. The action may return a note on what it did."""
        with self._lock:
            if self._paused:
                action()
                return
            self._paused = True
            try:
                note = action()
                self.note.value = remark(note and redact(note))
            except Exception as error:
                self._complain("Not used", error, " The view below has not changed.")
            finally:
                self._paused = False
            self.refresh()

    def refresh(self) -> None:
        with self._lock:
            self._paused = True
            try:
                for panel, make_call in self._quick.items():
                    self._fill(panel, make_call, "Cannot show this")
                for panel, (label, make_call) in self._slow.items():
                    panel.compare(_attempt(make_call), f"Press {label} again.")
                self._refreshed()
            except MmlabError as error:
                self._complain("Cannot show this", error)
            finally:
                self._paused = False
                self._update_copies()

    def _complain(self, label: str, error: Exception, advice: str = "") -> None:
        self.note.value = to_html([b.Banner("warn", label, redact(_reason(error)) + advice)])
        if not isinstance(error, MmlabError):
            raise error

    def _refreshed(self) -> None:
        """Update an explorer's own displays. Setting a control here starts no new refresh."""

    def _report(self, text: str, fraction: float | None) -> None:
        self._runner.report(text, fraction)

    def _fill(self, panel: Panel, make_call: MakeCall, failure: str, again: bool = False) -> None:
        call = None
        try:
            with self._lock:
                call = make_call()
            if again or call != panel.call:
                result = call.run(self._report if again else silent)
                with self._lock:
                    panel.show(self._carried.add_to(result), call)
        except KeyboardInterrupt:
            panel.fail(call, failure, "It was stopped.")
        except Exception as error:
            panel.fail(call, failure, _reason(error))
            if not isinstance(error, MmlabError):
                raise

    # Displaying the explorer, and the copy that a saved notebook keeps.

    @property
    def _copy_id(self) -> str:
        return f"mmlab-saved-{self.widget.model_id}"

    def _saved(self) -> dict[str, str]:
        views = "".join(panel.saved() for panel in self._panels)
        note = _SAVED_NOTE if views else _EMPTY_NOTE
        summary = [] if self.is_stale else [b.Line("Result", redact(self.result.summary))]
        return {
            "text/html": f'<div class="mmlab-saved" id="{self._copy_id}">'
            f"{to_html([note])}{views}</div>{_HIDE_LOST_WIDGET}",
            "text/plain": to_text([*summary, note]),
        }

    def _update_copies(self) -> None:
        for copy in self._copies:
            copy.update(self._saved(), raw=True)

    def _widget_data(self) -> dict[str, Any]:
        return {WIDGET: {"version_major": 2, "version_minor": 0, "model_id": self.widget.model_id}}

    def _repr_mimebundle_(self, **_options: Any) -> dict[str, Any]:
        return self._widget_data() | self._saved()

    def _ipython_display_(self) -> None:
        """Display the widget, and a plain copy of its view that is hidden while it lives."""
        self.page.open()
        script, metadata = self.page.script._repr_mimebundle_()
        if on_colab():  # Colab loads only the widgets that are displayed
            display(script, raw=True, metadata=metadata)
        display(self._widget_data() | {"text/plain": ""}, raw=True, metadata=metadata)
        self._copies.append(display(self._saved(), raw=True, display_id=True))


def _reason(error: Exception) -> str:
    """Describe any error, since a callback's traceback goes to a log that few readers open."""
    return str(error) if isinstance(error, MmlabError) else f"This is a bug in mmlab: {error!r}."


def _attempt(make_call: MakeCall) -> Call | Named | None:
    try:
        return make_call()
    except MmlabError:
        return None
