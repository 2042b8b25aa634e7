"""The base of all explorers: controls, then the verdict and its fix, then one tab's picture.

The controls make one call of the public API, and the view shows its result. A quick call runs on
every change. A slow one waits for its button, and its last result is marked stale until then.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import ipywidgets as w

from mmlab.core.errors import MmlabError
from mmlab.core.finding import Finding
from mmlab.core.progress import silent
from mmlab.core.secrets import redact
from mmlab.show import blocks as b
from mmlab.show.to_html import to_html
from mmlab.show.to_text import to_text
from mmlab.widgets.call import Call, Named
from mmlab.widgets.carried import CarriedFindings
from mmlab.widgets.controls import button, remark, row
from mmlab.widgets.page import SCRIPTS, Bundle, Page, current_kernel, widget_bundle
from mmlab.widgets.panel import Panel
from mmlab.widgets.runner import Runner, stop_on_interrupt
from mmlab.widgets.view import DETAILS, View

_SAVED_NOTE = b.Small("This is the explorer's last view. Run its cell to get the controls.")
_EMPTY_NOTE = b.Small("Run this cell in JupyterLab or Colab to get the controls.")
# The style sheet shows each of these notices when the browser finds it to be true.
_NOTICES = {
    "mmlab-if-gone": b.Banner(
        "warn", "The kernel is gone", "These controls no longer work. Run the cells again."
    ),
    "mmlab-if-silent": b.Banner(
        "warn",
        "The kernel has not answered",
        "It is busy or has stopped, so this view may not match the controls.",
    ),
}
# A reopened notebook has lost its widgets, and JupyterLab prints an error in their place.
_HIDE_LOST_WIDGET = (
    "<style>.jp-OutputArea-child:has(> .lm-Panel.jp-OutputArea-output):not(:has(.mmlab-explorer))"
    ":has(+ .jp-OutputArea-child .mmlab-saved) {display: none}</style>"
)
_IDLE_SECONDS = 1.5  # after a change, before the saved copy gets its figure
MakeCall = Callable[[], Call | Named]
Fixes = Mapping[str, tuple[str, Callable[[], None]]]  # by name, a label and what it does


class EmptyInput(MmlabError):
    """There is nothing to show yet, which is no mistake of the reader's."""


class Explorer:
    """`result` is what the view shows, `call` gives it, and `code` draws it."""

    def __init__(self, result: Any, plot: str | None) -> None:
        self.page = Page()
        self.widget = w.VBox().add_class("mmlab-explorer").add_class(self.page.explorer_class)
        self.view = View(self.page, plot or DETAILS)
        self.controls: dict[str, Any] = {"plot": self.view.tabs}
        self.note = w.HTML().add_class("mmlab-remark")
        self._start = result
        self._quick: MakeCall | None = None
        self._slow: dict[Panel, tuple[str, MakeCall]] = {}  # the button that filled each last
        self._lock = threading.RLock()  # a slow call ends on a thread of its own
        self._paused = True  # until `lay_out`
        self._refreshes = 0
        self._copied_state: object = None
        self._runner = Runner(self.widget)
        self._carried = CarriedFindings(lambda: self.act(lambda: self.keep_findings(())))
        self._fixes: Fixes = {}
        self._fix_label = w.HTML("<b>Fix (click to try it):</b>&nbsp;")
        self._fix_row = row().add_class("mmlab-fixes")
        self.view.tabs.observe(self._on_tab, "value")
        self.page.when_loaded(lambda: self._quietly(self.view.redraw))

    @property
    def result(self) -> Any:
        return self._start if self.view.result is None else self.view.result

    @property
    def call(self) -> str:
        return redact(repr(self.view.call)) if self.view.call else ""

    @property
    def code(self) -> str:
        return self.view.code if self.view.call else ""

    @property
    def is_stale(self) -> bool:
        """Whether `result` no longer matches the controls."""
        return not self.view.is_current

    # Building an explorer.

    def add(self, name: str, control: Any) -> Any:
        self.controls[name] = control
        control.observe(self.changed, "value")
        return control

    def keep_findings(self, findings: Iterable[Finding]) -> None:
        """Keep in the verdict those findings of a new input that the controls do not reproduce."""
        self._carried.expect(findings)
        for panel in (self.view, *self._slow):
            panel.clear()

    def quick(self, make_call: MakeCall) -> None:
        """Make the view's call on every change."""
        self._quick = make_call

    def slow(self, label: str, tooltip: str, make_call: MakeCall, panel: Panel) -> Any:
        """Return a button that makes the call. Stop interrupts it at its next progress report."""

        def job() -> None:
            self._slow[panel] = (label, make_call)
            self._fill(panel, make_call, "Could not run", again=True)
            self.refresh()

        starter = self._runner.starter(
            label, tooltip, lambda: self._runner.run((label, _attempt(make_call)), job)
        )
        self.controls |= {label.lower(): starter, "stop": self._runner.stop}
        self._slow.setdefault(panel, (label, make_call))
        return starter

    def lay_out(self, *controls: Any) -> None:
        """Finish building the explorer, with these rows of controls on top."""
        css = (SCRIPTS / "explorer.css").read_text("utf-8")
        hidden = {"display": "none"}
        view = self.view
        self.widget.children = [
            w.HTML(f"<style>#{self.page.copy_id} {{display: none}} {css}</style>", layout=hidden),
            w.VBox(controls).add_class("mmlab-controls"),
            *(
                w.HTML(to_html([notice]), layout=hidden).add_class(name)
                for name, notice in _NOTICES.items()
            ),
            self.note,
            self._carried.widget,
            self._runner.widget,
            view.message,
            view.verdict,
            self._fix_row,
            view.advice,
            view.tabs,
            view.pane,
            view.footer,
        ]
        self._paused = False
        self.refresh()

    # Reacting to a change.

    def changed(self, _change: object = None) -> None:
        self.act(lambda: None)

    def act(self, action: Callable[[], str | None]) -> None:
        """Change several controls with one refresh. The action may return a note on what it did."""

        def noted() -> None:
            try:
                note = action()
                self.note.value = remark(note and redact(note))
            except Exception as error:
                self._complain("Not used", error, " The view below has not changed.")

        with self._lock:
            if self._paused:
                action()
            else:
                self._quietly(noted)

    def _quietly(self, action: Callable[[], None]) -> None:
        """Run the action while the controls start no refresh, and then refresh once."""
        with self._lock:
            self._paused = True
            try:
                action()
            finally:
                self._paused = False
            self.refresh()

    def _on_tab(self, _change: object) -> None:
        with self._lock:
            if not self._paused:
                self.refresh()

    def refresh(self) -> None:
        """Update the verdict first, since the picture takes longer."""
        with self._lock:
            self._paused = True
            try:
                if self._quick:
                    self._fill(self.view, self._quick, "Cannot show this")
                for panel, (label, make_call) in self._slow.items():
                    panel.compare(_attempt(make_call), f"Press {label} to update this.")
                self._offer_fixes()
                self._refreshed()
                self.view.draw()
            except Exception as error:
                self._complain("Cannot show this", error)
            finally:
                self._paused = False
                self._update_copy()

    def _complain(self, label: str, error: Exception, advice: str = "") -> None:
        self.note.value = to_html([b.Banner("warn", label, redact(_reason(error)) + advice)])
        if not isinstance(error, MmlabError):
            raise error

    def _refreshed(self) -> None:
        """Update an explorer's own displays. Setting a control here starts no new refresh."""

    def _fixes_for(self, result: Any) -> Fixes:
        """Return the fixes that a button can apply to the controls."""
        return {}

    def _offer_fixes(self) -> None:
        self._fixes = {} if self.is_stale else self._fixes_for(self.view.result)
        for name, (label, _) in self._fixes.items():
            if name not in self.controls:
                self.controls[name] = button("", partial(self._apply_fix, name))
            self.controls[name].description = self.controls[name].tooltip = label
        buttons = [self.controls[name] for name in self._fixes]
        self._fix_row.children = [self._fix_label, *buttons] if buttons else []
        labels = [label for label, _ in self._fixes.values()]
        self.view.saved_fixes = to_html([b.Line("Fix", ", or: ".join(labels))]) if labels else ""

    def _apply_fix(self, name: str) -> None:
        if name in self._fixes:  # not after the first click of a double click
            self.act(self._fixes[name][1])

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
            panel.fail(call, "Stopped", "There is no result.", "info")
        except EmptyInput as error:
            panel.fail(call, "Empty", str(error), "info")
        except Exception as error:
            panel.fail(call, failure, _reason(error), "warn")
            if not isinstance(error, MmlabError):
                raise

    # Displaying the explorer, and the copy that a saved notebook keeps.

    def _saved_panels(self) -> str:
        return "".join(panel.saved() for panel in dict.fromkeys([self.view, *self._slow]))

    def _saved(self, is_whole: bool = True) -> Bundle:
        views = self._saved_panels() if is_whole else self.view.saved_verdict()
        note = _SAVED_NOTE if views else _EMPTY_NOTE
        summary = [] if self.is_stale else [b.Line("Result", redact(self.view.result.summary))]
        return {
            "text/html": f'<div class="mmlab-saved" id="{self.page.copy_id}">'
            f"{to_html([note])}{views}</div>{_HIDE_LOST_WIDGET}",
            "text/plain": to_text([*summary, note]),
        }

    def _update_copy(self) -> None:
        """Save the verdict now, and the figure once the reader pauses: it may not be drawn yet."""
        self._refreshes += 1
        loop = getattr(current_kernel(), "io_loop", None)
        state = self.view.call, self.view.saved_verdict()
        has_changed, self._copied_state = state != self._copied_state, state
        if not self.page.is_displayed:
            return
        if has_changed or loop is None:
            self.page.update_copy(self._saved(is_whole=loop is None))
        if loop:
            finish = partial(self._finish_copy, self._refreshes)
            loop.add_callback(loop.call_later, _IDLE_SECONDS, finish)

    def _finish_copy(self, refreshes: int) -> None:
        if refreshes != self._refreshes:
            return
        if self.view.picture.kind:
            self.view.picture.sketch()  # outside the lock, so that a new verdict need not wait
        with self._lock:
            if refreshes == self._refreshes:
                self.page.update_copy(self._saved())

    def _repr_mimebundle_(self, **_options: Any) -> Bundle:
        return widget_bundle(self.widget) | self._saved()

    def _ipython_display_(self) -> None:
        stop_on_interrupt()
        self.page.display(self.widget, self._saved())


def _reason(error: Exception) -> str:
    """Describe any error, since a callback's traceback goes to a log that few readers open."""
    return str(error) if isinstance(error, MmlabError) else f"This is a bug in mmlab: {error!r}."


def _attempt(make_call: MakeCall) -> Call | Named | None:
    try:
        return make_call()
    except MmlabError:
        return None
