"""An explorer's main result: the verdict, its fix, and tabs of which only the open one is drawn."""

import html
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ipywidgets as w

from mmlab.core.errors import MmlabError
from mmlab.show import blocks as b
from mmlab.show.catalogue import blocks_of, plot_kinds
from mmlab.show.to_html import to_html
from mmlab.widgets.call import Call
from mmlab.widgets.controls import remark, reveal, set_class
from mmlab.widgets.page import Page
from mmlab.widgets.panel import Panel
from mmlab.widgets.picture import Picture
from mmlab.widgets.verdict import advice_blocks, in_screen_words

DETAILS, CODE = "details", "code"
# The tab of any other kind of plot has the kind's own name.
_TITLES = {
    "map": "Size map",
    "tiles": "Cost by tiles",
    "size": "Cost by size",
    "image": "Tiles on the photo",
    "frames": "Frames that fit",
    "patches": "Tokens and pixels",
    "boundary": "Image boundary",
    "grid": "Each run",
    "rates": "Loop rates",
    "heatmap": "By prompt",
    "price": "Quality",
    "tradeoff": "Trade-off",
    "page": "Resized page",
    "matrix": "Recorded runs",
    "runs": "Real runs",
    "fault": "Figure",
}
# navigator.clipboard is blocked in Colab's frame and on a plain http:// URL.
_COPY = (
    "const code = this.parentNode.querySelector('textarea'); code.hidden = false; code.select(); "
    "this.textContent = document.execCommand('copy') ? 'Copied' : 'Not copied'; "
    "code.hidden = true"
)
_MAX_CODE_LENGTH = 20_000


class Tab(NamedTuple):
    title: str
    draw: Callable[[], Any]  # returns the tab's widget
    needs_result: bool = True


class Live(NamedTuple):
    """A script's view, which takes the place of a figure where scripts load."""

    title: str
    draw: Callable[[], Any]  # returns its widget, or None if the figure has to do


class View(Panel):
    def __init__(self, page: Page, first_tab: str) -> None:
        super().__init__()
        self.extra_tabs: dict[str, Tab] = {}
        self.live: dict[str, Live] = {}  # by the kind of plot
        self.advise: Callable[[Any], Sequence[b.Block]] = advice_blocks
        self.if_empty = ""  # what the pane says while there is no result
        self.saved_fixes = ""  # as HTML, for the fixes that are buttons
        self.picture = Picture(page)
        self._page, self._first_tab, self._wanted = page, first_tab, first_tab
        self._blocks: list[b.Block] = []
        self._kinds: list[str] = []
        self._shown: object = None
        self._is_drawn = self._is_setting_tabs = False
        self.verdict = w.HTML().add_class("mmlab-verdict")
        self.advice = w.HTML().add_class("mmlab-fix")
        self.tabs = w.ToggleButtons(options=[], style={"button_width": "auto"})
        self.tabs.add_class("mmlab-tabs").observe(self._on_tab, "value")
        self.pane = w.VBox().add_class("mmlab-pane")
        self.footer = w.HTML().add_class("mmlab-footer")
        self._text = w.HTML()

    def _update(self) -> None:
        """Show the verdict at once. The pane is dimmed until `draw` has caught up with it."""
        result = self.result if self.call is not None else None
        if result is not self._shown:
            self._shown, self._is_drawn = result, False
            set_class(self.pane, "mmlab-stale", True)
            self._show_verdict(result and in_screen_words(result))
            self._kinds = plot_kinds(result) if result else self._kinds
            self.picture.choose(result, self._figure_kind())
        for widget in (self.verdict, self.advice):
            set_class(widget, "mmlab-stale", self.is_stale)
        self.picture.allow_saving(self.is_current)

    def _show_verdict(self, result: Any) -> None:
        self._blocks = blocks_of(result) if result else []
        self.verdict.value = to_html(self._blocks[self._headline_index :][:1]) if result else ""
        self.advice.value = to_html(self.advise(result)) if result else ""
        words = (f"{result.basis}.", *result.basis.assumptions) if result else ()
        footer = html.escape(" ".join(words))
        self.footer.value = (
            footer and f'<div class="tex2jax_ignore" title="{footer}">{footer}</div>'
        )

    @property
    def _headline_index(self) -> int:
        is_headline = [isinstance(block, (b.Banner, b.Marked)) for block in self._blocks]
        return is_headline.index(True)

    def _figure_kind(self) -> str:
        """Return the kind of plot that is open or was open last, or "" if there is none."""
        if self._shown is None or self._first_tab == self._wanted == DETAILS:
            return ""
        kinds = (self._wanted, self.picture.kind, self._first_tab, *self._kinds)
        return next((kind for kind in kinds if kind in self._kinds), "")

    def _all_tabs(self) -> dict[str, Tab]:
        kinds = sorted(self._kinds, key=lambda kind: kind not in self.live)
        tabs = {kind: Tab(_TITLES.get(kind, kind.title()), self._draw_figure) for kind in kinds}
        tabs |= self.extra_tabs
        tabs[DETAILS] = Tab("Details", self._draw_details)
        tabs[CODE] = Tab("Code", self._draw_code)
        return tabs

    def _on_tab(self, change: Any) -> None:
        if not self._is_setting_tabs:
            self._wanted, self._is_drawn = change.new, False

    def redraw(self) -> None:
        """Make the next `draw` draw the open tab, even for the same result."""
        self._is_drawn = False

    def _set_tabs(self) -> Tab:
        """Offer the tabs that the result has, and return the open one."""
        tabs = self._all_tabs()
        name = self._wanted if self._wanted in tabs else next(iter(tabs))
        options = tuple((tab.title, key) for key, tab in tabs.items())
        self._is_setting_tabs = True
        if options != self.tabs.options:
            self.tabs.options = options
        self.tabs.value = name
        self._is_setting_tabs = False
        reveal(self.tabs, self.result is not None or self.extra_tabs)
        self.picture.choose(self._shown, name if name in self._kinds else self._figure_kind())
        return tabs[name]

    def draw(self) -> None:
        """Draw the open tab, if it has changed."""
        if not self._is_drawn:
            tab = self._set_tabs()
            try:
                is_empty = tab.needs_result and self._shown is None
                self.pane.children = [self._draw_remark(self.if_empty) if is_empty else tab.draw()]
            except MmlabError as error:
                self.pane.children = [self._draw_remark(str(error))]
            self._is_drawn = True
        set_class(self.pane, "mmlab-stale", self.is_stale)

    def show_meanwhile(self, widget: Any) -> None:
        """Put a running job's progress in the pane, in place of the result that it will replace."""
        self.clear()
        self.say()
        self.pane.children = [widget]
        set_class(self.pane, "mmlab-stale", False)
        self._is_drawn = True

    def _draw_remark(self, text: str) -> Any:
        self._text.value = remark(text)
        return self._text

    def _draw_figure(self) -> Any:
        live = self.live.get(self.picture.kind) if self._page.is_loaded else None
        if live and (widget := live.draw()) is not None:
            self.picture.show_instead(widget, live.title)
        elif not self.picture.show():
            return self._draw_details(b.Small(self.picture.sketch().title))
        return self.picture.widget

    def _draw_details(self, *remarks: b.Block) -> Any:
        details = [*self._blocks]
        del details[self._headline_index]
        self._text.value = to_html([*remarks, *details])
        return self._text

    def _draw_code(self) -> Any:
        self._text.value = (
            f'<button class="jupyter-button widget-button" style="width:auto;margin:4px 0" '
            f'onclick="{_COPY}">Copy code</button>'
            f"<textarea hidden readonly>{html.escape(self.code)}</textarea>"
        ) + to_html([self._listing()])
        return self._text

    def _listing(self) -> b.Code:
        return b.Code(b.shorten(self.code, _MAX_CODE_LENGTH))

    @property
    def code(self) -> str:
        """A program that makes the call, and draws the figure that was open last."""
        has_figure = self.picture.kind and self.picture.sketch().png
        last = f"mmlab.plot(result, {self.picture.kind!r})" if has_figure else "result"
        imports = self.call.imports() if isinstance(self.call, Call) else []
        return "\n".join(["import mmlab", *imports, "", f"result = {self.call!r}", last])

    def saved_verdict(self) -> str:
        return f"{self.message.value}{self.verdict.value}{self.saved_fixes}{self.advice.value}"

    def saved(self) -> str:
        if self.call is None:
            return self.saved_verdict()
        details = [*self._blocks[:-1]]
        del details[self._headline_index]
        folds = [b.Fold("Details", details), b.Fold("The code for this view", [self._listing()])]
        return self.saved_verdict() + self.picture.saved() + to_html([*folds, self._blocks[-1]])
