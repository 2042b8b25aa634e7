"""Runs an explorer's slow calls, one at a time, until they end, or Stop or Interrupt ends them."""

import signal
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import ipywidgets as w

from mmlab.widgets.controls import button, remark, reveal, row, set_class
from mmlab.widgets.page import current_kernel, on_colab

_DOUBLE_CLICK_SECONDS = 1
_ON_COLAB = "To stop, choose Runtime > Interrupt execution."
_RUNNING: set["Runner"] = set()


def _stop_all(*_arguments: object) -> None:
    for runner in list(_RUNNING):
        runner.stop.click()


def _stop_if_interrupted(outcome: Any) -> None:
    if isinstance(getattr(outcome, "error_in_exec", None), KeyboardInterrupt):
        _stop_all()


@cache
def stop_on_interrupt() -> None:
    """Let Jupyter's Interrupt stop the jobs, although they do not run on the main thread."""
    if kernel := current_kernel():
        kernel.shell.events.register("post_run_cell", _stop_if_interrupted)
        # ipykernel installs this handler between cells, where it would ignore the signal.
        if getattr(kernel, "saved_sigint_handler", None) == signal.SIG_IGN:
            kernel.saved_sigint_handler = _stop_all


def in_background(action: Callable[[], None]) -> None:
    """Run the action on a thread, so that the kernel still hears Stop.

    Colab shows no widget updates from a thread (colabtools issue 3373), so there it runs at once.
    """
    if on_colab():
        action()
    else:
        threading.Thread(target=action, daemon=True).start()


class _Starter(w.Button):  # type: ignore[misc]
    """A button whose job runs in the background. From Python, `click()` waits for the job."""

    def _handle_button_msg(
        self, _widget: object, content: dict[str, Any], _buffers: object
    ) -> None:
        if content.get("event") == "click":
            in_background(self.click)


class Runner:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._starters: list[Any] = []
        self._busy, self._stopping = threading.Lock(), threading.Event()
        self._last: tuple[object, float] = (None, 0.0)
        self._bar, self._status = w.FloatProgress(max=1), w.HTML()
        self.stop = button("Stop", self._stopping.set, "Keeps what has been generated so far")
        way_to_stop = w.HTML(remark(_ON_COLAB)) if on_colab() else self.stop
        self.widget = row(self._bar, way_to_stop, self._status).add_class("mmlab-remark")
        reveal(self.widget, False)

    def starter(self, label: str, tooltip: str, action: Callable[[], None]) -> Any:
        """Return a button for an action that calls `run`. It is disabled while a job runs."""
        layout = {"width": "auto"}
        starter = _Starter(
            description=label, tooltip=tooltip, button_style="primary", layout=layout
        )
        starter.on_click(lambda _: action())
        self._starters.append(starter)
        return starter

    def report(self, text: str, fraction: float | None) -> None:
        """Show a job's progress, and interrupt it if it was told to stop."""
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
            _RUNNING.add(self)
            self.report("Starting", 0)
            self._show_running(True)
            job()
        finally:
            _RUNNING.discard(self)
            self._last = (key, time.monotonic())
            self._busy.release()
            self._show_running(False)

    def _show_running(self, is_running: bool) -> None:
        for starter in self._starters:
            starter.disabled = is_running
        set_class(self._root, "mmlab-running", is_running)
        reveal(self.widget, is_running)
