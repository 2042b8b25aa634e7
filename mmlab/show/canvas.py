"""What all figures share: colours, axes, marks and the title.

matplotlib is imported only once something is drawn, so that a result's file can hold its plots
and still give its text quickly.
"""

import io
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

from mmlab.core.finding import headline_findings
from mmlab.core.result import CaseResult, Result
from mmlab.show.blocks import Tone
from mmlab.show.fonts import add_fallbacks
from mmlab.show.fonts import legible as legible
from mmlab.show.footer import origin_of, public_text
from mmlab.show.verdict import caveat

if TYPE_CHECKING:
    from matplotlib.axes import Axes as Axes
    from matplotlib.figure import Figure as Figure
else:
    Axes = Figure = Any

# Okabe and Ito's palette, which is safe for the common kinds of colour blindness.
BLUE, SKY, GREEN = "#0072B2", "#56B4E9", "#009E73"
ORANGE, RED, PINK, YELLOW = "#E69F00", "#D55E00", "#CC79A7", "#F0E442"
INK, GREY, PALE = "#222222", "#6B6B6B", "#EFEFEF"
FILLS: dict[Tone, str] = {"good": "#CDEBE1", "warn": "#FBE3AE", "bad": "#F0B48A", "info": PALE}
LABEL = {"boxstyle": "round,pad=0.15", "fc": "white", "ec": "none", "alpha": 0.88}
DPI = 100
WIDTH = 9.0  # inches, as are all lengths here
Place = tuple[float, float, float, float]  # left, top, width, height
_MARGIN, _GAP = 0.13, 0.08  # at the sides, and over and under the title
_OURS = "mmlab"  # the id of a figure that mmlab made, and whose size it may change
_FEWEST_COLUMNS = 24
_MISSING_GLYPH = "Glyph|Matplotlib currently"  # the warnings for a character that the font lacks
_HAS_FRAME = ContextVar("has_frame", default=True)


@contextmanager
def without_frame() -> Iterator[None]:
    """Draw figures without title and footer, for a page that has both as text.

    A figure's own title, without the verdict, is then its `get_label()`.
    """
    token = _HAS_FRAME.set(False)
    try:
        yield
    finally:
        _HAS_FRAME.reset(token)


@contextmanager
def _rendering() -> Iterator[None]:
    """Render quietly and without hinting, which takes up to a quarter of a figure's time."""
    import matplotlib

    # With a fixed salt, one figure always gives the same SVG file.
    settings: Any = {"svg.hashsalt": "mmlab", "text.hinting": "no_hinting"}
    with warnings.catch_warnings(), matplotlib.rc_context(settings):
        warnings.filterwarnings("ignore", _MISSING_GLYPH)
        yield


def _saved(figure: Figure, file_format: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    with _rendering():
        figure.savefig(buffer, format=file_format, **options)
    return buffer.getvalue()


def to_png(figure: Figure, dpi: int = DPI) -> bytes:
    return _saved(figure, "png", dpi=dpi, pil_kwargs={"compress_level": 3})


def to_svg(figure: Figure) -> bytes:
    return _saved(figure, "svg", metadata={"Date": None})


def _new_figure(width: float, height: float) -> Figure:
    """Return a figure that a notebook shows without pyplot, so that none is left open."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), dpi=DPI, facecolor="white")
    figure.set_gid(_OURS)
    figure._repr_png_ = partial(to_png, figure)  # type: ignore[attr-defined]
    return figure


def figure_of(ax: Axes) -> Figure:
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure


def panels(ax: Axes | None, places: Sequence[Place], width: float = WIDTH) -> list[Axes]:
    """Return axes at these places, in a new figure or scaled into the user's axes."""
    width = max(width if ax is None else 0, *(left + across for left, _, across, _ in places))
    height = max(top + down for _, top, _, down in places)
    boxes = [
        (left / width, 1 - (top + down) / height, across / width, down / height)
        for left, top, across, down in places
    ]
    if ax is None:
        figure = _new_figure(width, height)
        all_axes = [figure.add_axes(box) for box in boxes]
    else:
        ax.set_axis_off()
        all_axes = [ax.inset_axes(box) for box in boxes]
    for panel in all_axes:
        panel.tick_params(labelsize=8)
    return all_axes


def axes(
    ax: Axes | None,
    height: float = 3.8,
    left: float = 0.85,
    right: float = 0.3,
    bottom: float = 0.85,
    top: float = 0.7,
) -> Axes:
    """Return the user's axes, or new ones. `finish` makes room for what exceeds the margins."""
    if ax is None:
        (ax,) = panels(None, [(left, 0, WIDTH - left - right, height - bottom - top)])
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(labelsize=9)
    return ax


def bare(ax: Axes) -> None:
    """Remove the frame and the tick marks."""
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)


def label_grid(ax: Axes, columns: Sequence[str], rows: Sequence[str]) -> None:
    """Make the axes a bare grid with a named cell at each whole (x, y), the first row on top."""
    ax.set_xticks(range(len(columns)), columns)
    ax.set_yticks(range(len(rows)), map(legible, rows), parse_math=False)
    ax.set(xlim=(-0.5, max(1, len(columns)) - 0.5), ylim=(len(rows) - 0.5, -0.5))
    bare(ax)


def size_of(ax: Axes) -> tuple[float, float]:
    """Return the width and height of the axes, in inches."""
    box = ax.get_window_extent()
    return box.width / ax.figure.dpi, box.height / ax.figure.dpi


def write(ax: Axes, x: float, y: float, text: str, **style: Any) -> None:
    """Write text literally: a dollar sign starts no formula."""
    style = {"fontsize": 9, "color": INK, "ha": "center", "va": "center", **style}
    ax.text(x, y, legible(text, style.get("family", "sans-serif")), parse_math=False, **style)


def rectangle(ax: Axes, x: float, y: float, width: float, height: float, **style: Any) -> None:
    from matplotlib.patches import Rectangle

    ax.add_artist(Rectangle((x, y), width, height, **style))


def tile(ax: Axes, x: float, y: float, tone: Tone, text: str, **style: Any) -> None:
    """Draw one cell of a grid, centred on (x, y). The text must say what the colour does."""
    rectangle(ax, x - 0.47, y - 0.45, 0.94, 0.9, facecolor=FILLS[tone], linewidth=0)
    write(ax, x, y, text, **style)


def star(ax: Axes, x: float, y: float, label: str = "your image") -> None:
    style: dict[str, Any] = {"color": YELLOW, "mec": INK, "ms": 16, "clip_on": False}
    ax.plot(x, y, "*", label=label, zorder=5, **style)


def swatch(label: str, **style: Any) -> Any:
    """Return a legend's entry for a filled area."""
    from matplotlib.patches import Patch

    return Patch(label=label, **style)


def legend_above(ax: Axes, columns: int) -> None:
    """Put the legend above the axes, where it covers no data."""
    style: dict[str, Any] = {"fontsize": 9, "frameon": False, "columnspacing": 1.2}
    if figure_of(ax).get_gid() != _OURS:  # the title goes there
        ax.legend(loc="best", **style)
        return
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1.02), ncols=columns, borderaxespad=0, **style)


def _wrapped(paragraphs: Sequence[str], columns: int) -> str:
    style: dict[str, Any] = {"break_on_hyphens": False, "max_lines": 12, "placeholder": " …"}
    lines = []
    for paragraph in paragraphs:
        # A quoted token that starts with a space stays on one line.
        text = re.sub(r"(?<=[ (]') ", "\N{NO-BREAK SPACE}", paragraph)
        lines += textwrap.wrap(legible(text).strip(), max(columns, _FEWEST_COLUMNS), **style)
    return "\n".join(lines)


def _extent(text: Any) -> Any:
    """Return a text's box, which must hold it with hinting too, as the user's `savefig` has."""
    from matplotlib.backends.backend_agg import RendererAgg
    from matplotlib.transforms import Bbox

    def measure() -> Bbox:
        renderer = RendererAgg(1, 1, DPI)  # type: ignore[no-untyped-call]
        return text.get_window_extent(renderer)  # type: ignore[no-any-return]

    hinted = measure()
    with _rendering():
        return Bbox.union([hinted, measure()])


def _add_text(
    figure: Figure, paragraphs: Sequence[str], width: float, **style: Any
) -> tuple[Any, float]:
    """Add text that fits this width, and return it with the height that it takes."""
    text = figure.text(0, 0, "", parse_math=False, linespacing=1.3, **style)
    if not paragraphs:
        return text, _GAP
    columns = int(width / style["size"] * (122 if "weight" in style else 138))
    while True:
        text.set_text(_wrapped(paragraphs, columns))
        add_fallbacks(text)
        box = _extent(text)
        if box.width / DPI <= width - 2 * _MARGIN or columns <= _FEWEST_COLUMNS:
            return text, box.height / DPI + 2 * _GAP
        columns = int(columns * 0.94)  # the letters are wider than usual


def _frame(figure: Figure, title: Sequence[str], footer: Sequence[str]) -> None:
    """Resize the figure to hold its axes with all their labels, between title and footer."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.transforms import Bbox

    renderer = FigureCanvasAgg(figure).get_renderer()  # type: ignore[no-untyped-call]
    to_inches = figure.dpi_scale_trans.inverted()
    with _rendering():
        extents = [ax.get_tightbbox(renderer) for ax in figure.axes]
    used = Bbox.union([extent for extent in extents if extent]).transformed(to_inches)
    shift = max(0.0, _MARGIN - used.x0)
    width = max(figure.get_figwidth(), used.x1 + shift + _MARGIN)
    head, above = _add_text(figure, title, width, va="top", size=10.5, weight="bold", color=INK)
    foot, below = _add_text(figure, footer, width, va="bottom", size=7.5, color=GREY)
    height = above + used.height + below
    boxes = [ax.get_position(original=True).transformed(figure.transFigure) for ax in figure.axes]
    figure.set_size_inches(width, height)
    for ax, box in zip(figure.axes, boxes, strict=True):
        x, y, across, down = box.transformed(to_inches).bounds
        y += below - used.y0
        ax.set_position(((x + shift) / width, y / height, across / width, down / height))
    head.set_position((_MARGIN / width, 1 - _GAP / height))
    foot.set_position((_MARGIN / width, _GAP / 2 / height))


def _title(title: str, result: Result) -> str:
    """Return the title. Whatever a figure of a case shows, the verdict comes first."""
    if isinstance(result, CaseResult) and (verdict := caveat(result)):
        in_verdict = [finding.message for finding in headline_findings(result.findings)]
        title = str(verdict) if title in in_verdict else f"{verdict} {title.strip()}"
    return public_text(title, result)


def finish(ax: Axes, title: str, result: Result, xlabel: str = "", ylabel: str = "") -> Figure:
    """Add the title, and a footer that lets the figure stand alone. Draw nothing after this."""
    from matplotlib.text import Text

    figure = figure_of(ax)
    if xlabel:
        ax.set_xlabel(xlabel, fontsize=10, parse_math=False)
    if ylabel:
        ax.set_ylabel(ylabel, fontsize=10, parse_math=False)
    for text in (figure if figure.get_gid() == _OURS else ax).findobj(Text):
        add_fallbacks(text)
    origin, assumptions = origin_of(result)
    if not _HAS_FRAME.get():
        figure.set_label(title)
        _frame(figure, [], [])
    elif figure.get_gid() == _OURS:
        _frame(figure, [_title(title, result)], [origin, assumptions])
    else:
        columns = int(size_of(ax)[0] * 12)
        lines = _wrapped([_title(title, result), f"({origin})"], columns)
        add_fallbacks(ax.set_title(lines, loc="left", fontsize=10, parse_math=False, color=INK))
    return figure
