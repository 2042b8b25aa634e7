"""What a test can see of a figure: words that leave it, or that are printed over each other."""

import warnings
from itertools import combinations

from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.text import Text


def drawn_words(figure):
    """Return (text, box in pixels) for each text that the figure really draws."""
    painted, draw = {}, Text.draw

    def record(text, renderer):
        if isinstance(renderer, RendererAgg) and text.get_visible() and text.get_text().strip():
            painted[id(text)] = text.get_text(), text.get_window_extent(renderer)

    Text.draw = record
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Glyph")
            FigureCanvasAgg(figure).draw()
    finally:
        Text.draw = draw
    return list(painted.values())


def words_in(figure):
    return " ".join(" ".join(text.get_text() for text in figure.findobj(Text)).split())


def title_of(figure):
    return " ".join(figure.texts[0].get_text().split())


def flaws(figure):
    words, frame = drawn_words(figure), figure.bbox.padded(1)
    clipped = [
        f"clipped: {text!r}"
        for text, box in words
        if not (frame.contains(box.x0, box.y0) and frame.contains(box.x1, box.y1))
    ]
    boxes = [(text, box.padded(-1.2)) for text, box in words]
    pairs = combinations(boxes, 2)
    return clipped + [f"overprinted: {a!r} and {b!r}" for (a, x), (b, y) in pairs if x.overlaps(y)]
