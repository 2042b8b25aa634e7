"""Blocks as HTML that needs no script or style sheet, for light and dark pages."""

from collections.abc import Iterable
from typing import Any

import jinja2

from mmlab.show.blocks import GLYPHS, Block

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("mmlab.show"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals |= {"GLYPHS": GLYPHS, "kind_of": lambda block: type(block).__name__}


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)


def to_html(blocks: Iterable[Block]) -> str:
    return render("blocks.html", blocks=blocks)
