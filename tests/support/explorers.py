"""What an explorer shows, and photos to give it."""

import html
import io
import json
import re
from functools import cache

import numpy as np
import PIL.Image

import mmlab


def visible(widget):
    if widget.layout.display != "none":
        yield widget
        for child in getattr(widget, "children", ()):
            yield from visible(child)


def screen(explorer):
    """Return the text of everything but the boxes that the reader types in."""
    values = [item.value for item in visible(explorer.widget) if type(item).__name__ == "HTML"]
    return words(" ".join(values))


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def buttons(explorer):
    """Return the visible buttons by label. Of two with the same label, the upper one wins."""
    clickable = [item for item in visible(explorer.widget) if hasattr(item, "click")]
    return {item.description: item for item in reversed(clickable)}


def cards(explorer):
    """Return the text of each photo's, video's or file's card."""
    faces = [item.value for item in visible(explorer.widget) if type(item).__name__ == "HTML"]
    return [words(face) for face in faces if "mmlab-medium" in face]


def tab(explorer, name):
    """Open a tab, and return the screen's text."""
    explorer.controls["plot"].value = name
    return screen(explorer)


def load_scripts(explorer):
    """Tell the explorer what a browser would: that the shipped scripts load."""
    explorer.page.open()
    explorer.page.script.loads += 1
    return explorer


def shown_png(explorer):
    pictures = [item for item in visible(explorer.widget) if getattr(item, "format", "") == "png"]
    return bytes(pictures[0].value) if pictures else None


def run_code(code, **names):
    """Return the result and the last line's value, as a notebook's cell would give them."""
    *lines, last = code.splitlines()
    exec("\n".join(lines), names)
    return names["result"], eval(last, names)


def curl(body):
    header = "-H 'Content-Type: application/json'"
    return f"curl http://localhost:8000/v1/chat/completions {header} -d '{json.dumps(body)}'"


def photo(width, height, turned=False, noise=0):
    """Return a JPEG with a red top left quarter. Noise makes it as large as a phone's."""
    pixels = np.full((height, width, 3), (40, 90, 160), np.uint8)
    pixels[: height // 2, : width // 2] = (170, 30, 30)
    pixels += np.random.default_rng(0).integers(0, noise + 1, pixels.shape, np.uint8)
    exif = PIL.Image.Exif()
    exif[0x0112] = 6 if turned else 1
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, "JPEG", quality=99, subsampling=0, exif=exif)
    return file.getvalue()


def guard_fit(images=(4000, 4000), **settings):
    return mmlab.budget(images, "guard4", **{"vllm": "0.9.2", "gpu": "A100"} | settings)


@cache
def hanging_fit():
    return guard_fit()
