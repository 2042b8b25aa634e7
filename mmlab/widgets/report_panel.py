"""A report's download, under all the free text that it would publish."""

from collections.abc import Sequence

import ipywidgets as w

from mmlab.reports.report import ENDINGS, Report, size_warning
from mmlab.show import blocks as b
from mmlab.show.to_html import to_html
from mmlab.widgets.call import Call, Named, api
from mmlab.widgets.controls import choice, row, tick
from mmlab.widgets.explorer import Explorer
from mmlab.widgets.view import Panel


class ReportPanel(Panel):
    def __init__(self, explorer: Explorer) -> None:
        super().__init__(explorer.page)
        explorer.add_panel(self)
        self._ending = explorer.add("ending", choice("file", ENDINGS, ".zip", 120))
        self._shrink = explorer.add("shrink", tick("shrink the request", False))
        self._keep_text = explorer.add("keep_text", tick("keep my text", False))
        self._keep_images = explorer.add("keep_images", tick("keep my images", False))
        self.choices = row(self._ending, self._shrink, self._keep_text, self._keep_images)
        self._preview = w.HTML()
        self._file = ("", b"")
        self.body.children = [self._preview, self.download.widget]

    def call_for(self, results: Sequence[Named]) -> Call:
        """The diagnosis comes first. It alone can be shrunk."""
        shrink, ending = self._shrink.value, self._ending.value
        report = api(
            "report",
            *(results[:1] if shrink else results),
            shrink=shrink or None,
            keep_text=self._keep_text.value or None,
            keep_images=self._keep_images.value or None,
        )
        return Named("panel", self).call("with_file", report, ending)

    def with_file(self, report: Report, ending: str) -> Report:
        self._file = (f"mmlab-report{ending}", report.to_bytes(ending))
        return report

    def _draw(self) -> None:
        blocks = self.result.review_blocks()
        if warning := size_warning(self._file[1]):
            blocks.append(b.Banner("warn", "Too large", warning))
        self._preview.value = to_html(blocks)

    def _set_stale(self, is_stale: bool) -> None:
        super()._set_stale(is_stale)
        if not is_stale:
            self.download.offer(*self._file)

    def saved(self) -> str:
        return ""
