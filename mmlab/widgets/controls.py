"""Plain controls that work the same under ipywidgets 7 and 8."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ipywidgets as w
import traitlets

from mmlab.core.errors import MmlabError
from mmlab.read.text import parse_value
from mmlab.show import blocks as b
from mmlab.show.to_html import to_html


def row(*controls: Any) -> Any:
    return w.HBox(controls, layout={"flex_flow": "row wrap", "align_items": "center"})


def reveal(widget: Any, is_shown: object) -> None:
    widget.layout.display = None if is_shown else "none"


def set_class(widget: Any, name: str, is_on: bool) -> None:
    if is_on:
        widget.add_class(name)
    else:
        widget.remove_class(name)


def styled(label: str, width: int) -> dict[str, Any]:
    return {
        "description": label,
        "style": {"description_width": "initial"},
        "layout": {"width": f"{width}px", "max_width": "97%", "margin": "2px 10px 2px 0"},
    }


class _Dropdown(w.Dropdown):  # type: ignore[misc]
    """A drop-down that does not go blank when the option whose value is None is chosen."""

    @traitlets.observe("value")
    def _propagate_value(self, change: Any) -> None:
        if change.new is None and None in self._options_values:
            self.index = self._options_values.index(None)
        else:
            super()._propagate_value(change)


def choice(label: str, options: Iterable[Any] | Mapping[str, Any], value: Any, width: int) -> Any:
    pairs = dict(options) if isinstance(options, Mapping) else {str(item): item for item in options}
    dropdown = _Dropdown(options=list(pairs.items()), **styled(label, width))
    choose(dropdown, value)
    return dropdown


def choose(dropdown: Any, value: Any) -> None:
    """Select a value, and add it to the drop-down if it is not there."""
    if value not in [option for _, option in dropdown.options]:
        dropdown.options = [(str(value), value), *dropdown.options]
    dropdown.index = [option for _, option in dropdown.options].index(value)


def field(label: str, value: object, width: int, hint: str = "") -> Any:
    """Return a text box that applies on Enter or on losing focus."""
    return w.Text(
        _as_text(value), placeholder=hint, continuous_update=False, **styled(label, width)
    )


def _as_text(value: object) -> str:
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False) if value else ""
    return "" if value is None else str(value)


def set_value(control: Any, value: Any) -> None:
    if isinstance(control, w.Dropdown):
        choose(control, value)
    else:
        control.value = value if isinstance(control, w.Checkbox) else _as_text(value)


def remark(text: str | None) -> str:
    """Return a remark as the value of an HTML widget."""
    return to_html([b.Small(text)]) if text else ""


def tick(label: str, value: bool) -> Any:
    return w.Checkbox(value, indent=False, **styled(label, 30 + 7 * len(label)))


def text_in(control: Any) -> str | None:
    return control.value.strip() or None


def number_in(control: Any) -> int | None:
    text = control.value.strip().replace(",", "").replace("_", "")
    if text and not (text.isascii() and text.isdigit() and len(text) < 12):
        raise MmlabError(f"{control.description} must be a whole number, not {control.value!r}.")
    return int(text) if text else None


def object_in(control: Any) -> dict[str, Any]:
    value = parse_value(text_in(control) or "{}", control.description)
    if not isinstance(value, dict):
        raise MmlabError(f"Write {control.description} as JSON, such as {control.placeholder}.")
    return value


def button(label: str, action: Callable[[], object], tooltip: str = "", **options: Any) -> Any:
    widget = w.Button(description=label, tooltip=tooltip, layout={"width": "auto"}, **options)
    widget.on_click(lambda _: action())
    return widget


class More:
    """A row of controls, of which the less common ones appear only behind a button."""

    def __init__(self) -> None:
        self.widget = row()
        self.toggle = w.ToggleButton(description="More settings", layout={"width": "auto"})
        self.toggle.observe(lambda _: self._arrange(), "value")
        self._common: Sequence[Any] = ()
        self._rare: Sequence[Any] = ()

    def hold(self, common: Sequence[Any], rare: Sequence[Any]) -> Any:
        """Set the controls, and return the row."""
        self._common, self._rare = common, rare
        self._arrange()
        return self.widget

    def _arrange(self) -> None:
        self.toggle.description = "Fewer settings" if self.toggle.value else "More settings"
        rare = self._rare if self.toggle.value else ()
        self.widget.children = [*self._common, self.toggle, *rare]
