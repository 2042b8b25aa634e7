"""The bug report of a diagnosis explorer."""

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as w

from mmlab.reports.report import ENDINGS, Report, size_warning
from mmlab.show import blocks as b
from mmlab.show.to_html import to_html
from mmlab.widgets.call import Call, Named, api
from mmlab.widgets.controls import choice, tick
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.page import Download
from mmlab.widgets.panel import Panel


class ReportPanel(Panel):
    """A report's download, under all the free text that it would publish."""

    def __init__(self, explorer: Explorer) -> None:
        super().__init__()
        self._ending = explorer.add("ending", choice("file type", ENDINGS, ".zip", 135))
        self._shrink = explorer.add("shrink", tick("shrink the request", False))
        self._keep_text = explorer.add("keep_text", tick("keep my text", False))
        self._keep_images = explorer.add("keep_images", tick("keep my images", False))
        self._standalone = explorer.add("standalone", tick("notebook carries mmlab", False))
        ticks = self._shrink, self._keep_text, self._keep_images, self._standalone
        self.choices = [self._ending, *ticks]
        self.download, self._preview = Download(explorer.page), w.HTML()
        self.body = w.VBox([self.message, self._preview, self.download.widget])
        self._file = ("", b"")

    @property
    def shrinks(self) -> bool:
        return bool(self._shrink.value)

    def call_for(self, results: Sequence[Named]) -> Call:
        """Return the call for a report."""
        shrink, ending = self._shrink.value, self._ending.value
        call = api(
            "report",
            *results,
            shrink=shrink or None,
            keep_text=self._keep_text.value or None,
            keep_images=self._keep_images.value or None,
        )
        return Named("panel", self).call("with_file", call, ending, self._standalone.value)

    def with_file(self, report: Report, ending: str, standalone: bool) -> Report:
        self._file = (f"mmlab-report{ending}", report.to_bytes(ending, standalone=standalone))
        return report

    def _update(self) -> None:
        self._preview.value = ""
        self.download.withdraw()
        if self.is_current:
            blocks = self.result.review_blocks()
            if warning := size_warning(self._file[1]):
                blocks.append(b.Banner("warn", "Too large", warning))
            self._preview.value = to_html(blocks)
            self.download.offer(*self._file)


class CurrentReport:
    """Acts as a report that is made again each time it is used, so it is never out of date."""

    def __init__(self, make_report: Callable[[], Report]) -> None:
        self._make_report = make_report

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # IPython looks for its display methods
            raise AttributeError(name)
        return getattr(self._make_report(), name)

    def __repr__(self) -> str:
        return repr(self._make_report())

    def _repr_html_(self) -> str:
        return self._make_report()._repr_html_()
