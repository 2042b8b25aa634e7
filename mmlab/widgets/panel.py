"""Places for the result of one call, which know when it has failed or is out of date."""

from typing import Any

import ipywidgets as w

from mmlab.core.secrets import without_home
from mmlab.show import blocks as b
from mmlab.show.catalogue import blocks_of, plot_kinds
from mmlab.show.to_html import to_html
from mmlab.widgets.call import Call, Named
from mmlab.widgets.controls import reveal, set_class
from mmlab.widgets.page import Page
from mmlab.widgets.picture import Picture


class Panel:
    """Shows a call's result. It is stale whenever the controls make a different call."""

    def __init__(self) -> None:
        self.result: Any = None
        self.call: Call | Named | None = None
        self._failed: Call | Named | None = None
        self.is_stale = False
        self.message = w.HTML().add_class("mmlab-verdict")

    def _update(self) -> None:
        """Bring the widgets up to date with `result`, `call` and `is_stale`."""
        raise NotImplementedError

    def say(self, *blocks: b.Block) -> None:
        self.message.value = to_html(blocks) if blocks else ""

    def show(self, result: Any, call: Call | Named) -> None:
        self.result, self.call, self.is_stale = result, call, False
        self._update()
        self.say()

    def clear(self) -> None:
        """Hide the result, so that the next call runs even if it is the same."""
        self.call, self.is_stale = None, False
        self._update()

    def fail(self, call: Call | Named | None, label: str, reason: str, tone: b.Tone) -> None:
        """Show why there is no result, and hide the earlier one, which was for other input."""
        self.clear()
        self._failed = call
        if reason.startswith(label):
            reason = reason.removeprefix(label).lstrip(".: ")
        self.say(b.Banner(tone, label, without_home(reason)))

    def compare(self, call: Call | Named | None, advice: str) -> None:
        """Mark the panel as stale unless the controls still make its call."""
        if self.call is None:
            if call != self._failed:  # the failure was about other controls
                self.say()
        elif self.is_stale != (call != self.call):
            self.is_stale = not self.is_stale
            self._update()
            stale = b.Banner("warn", "Stale", f"The controls have changed since. {advice}")
            self.say(*([stale] if self.is_stale else []))

    @property
    def is_current(self) -> bool:
        return self.call is not None and not self.is_stale

    def saved(self) -> str:
        """Return the panel as HTML that needs no kernel and no script."""
        return ""


class Sheet(Panel):
    """A second result, for a tab of its own: its controls, its headline, its figure and its text.

    With a `figure`, that kind of plot comes first, for a result whose verdict is the explorer's.
    """

    def __init__(self, page: Page, figure: str = "") -> None:
        super().__init__()
        self._figure, self._lead = figure, 0 if figure else 1
        self._picture = Picture(page)
        self._headline, self._text = w.HTML(), w.HTML()
        self._body = w.VBox([self._headline, self._picture.widget, self._text])
        self._drawn: object = None
        reveal(self._body, False)

    def under(self, *controls: Any) -> Any:
        """Return the tab's widget, with these controls on top."""
        return w.VBox([*controls, self.message, self._body])

    def _update(self) -> None:
        if self.call is not None and self.result is not self._drawn:
            self._drawn, blocks = self.result, blocks_of(self.result)
            kind = self._figure or next(iter(plot_kinds(self.result)), "")
            self._picture.choose(self.result, kind)
            is_drawn = bool(kind) and self._picture.show()
            reveal(self._picture.widget, is_drawn)
            self._headline.value = to_html(blocks[: self._lead])
            self._text.value = to_html(blocks[self._lead :])
        self._picture.allow_saving(self.is_current)
        set_class(self._body, "mmlab-stale", self.is_stale)
        reveal(self._body, self.call is not None)

    def saved(self) -> str:
        if not self.is_current:
            return ""
        return f"{self._headline.value}{self._picture.saved()}{self._text.value}"
