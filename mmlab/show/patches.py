"""Draws each image token on the pixels that it covers, under a ribbon of the whole prompt."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, chain, groupby
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from mmlab.core.media import Image
from mmlab.core.messages import counted
from mmlab.core.patches import Patches, Region
from mmlab.core.trace import Trace
from mmlab.show import canvas
from mmlab.show.canvas import Axes, Figure

UNKNOWN_BOXES = "Their boxes are unknown: mmlab has no formula for how this model splits an image."
_MAX_PANELS = 8
_THUMBNAIL_SIDE = 750
_LEFT, _FULL, _HALF = 0.8, 7.9, 3.55  # inches: the margin, and the room for one panel or for two
_TEXT, _PART, _WHOLE = "#D9D9D9", canvas.SKY, canvas.BLUE
_IN_THE_CORNER: dict[str, Any] = {
    "ha": "left",
    "va": "top",
    "bbox": canvas.LABEL,
    "in_layout": False,
}


class Placed(NamedTuple):
    """A region of an image, with its name and its place in the prompt."""

    region: Region
    name: str
    first: int | None = None  # its first embedding's position in the prompt
    about: str = ""  # "≈" where positions are estimates

    def span(self, last: "Placed") -> str:
        """Return the positions from this region's first embedding to the end of `last`."""
        if self.first is None or last.first is None:
            return ""
        return f"{self.about}{self.first}–{last.first + last.region.embeddings - 1}"


class _Panel(NamedTuple):
    number: int  # of the image
    patches: Patches
    placed: list[Placed]


def padded_size(patches: Patches, placed: Sequence[Placed]) -> tuple[float, float]:
    """Return the width and height of the image with its padding."""
    regions = [item.region for item in placed]
    return (
        max([patches.width, *(region.left + region.width for region in regions)]),
        max([patches.height, *(region.top + region.height for region in regions)]),
    )


def fit_into(size: tuple[float, float], width: float, height: float) -> tuple[float, float]:
    """Scale a size to fit a slot, in inches. A thin image is widened so that its grid shows."""
    scale = min(width / size[0], height / size[1])
    return max(size[0] * scale, 0.7), max(size[1] * scale, 0.5)


def _lines(region: Region, inner: bool) -> list[list[tuple[float, float]]]:
    """Return a region's outline, and with `inner` the lines between its embeddings too."""
    right, bottom = region.left + region.width, region.top + region.height
    xs = np.linspace(region.left, right, region.columns + 1 if inner else 2)
    ys = np.linspace(region.top, bottom, region.rows + 1 if inner else 2)
    upright = [[(x, region.top), (x, bottom)] for x in xs]
    return upright + [[(region.left, y), (right, y)] for y in ys]


def _number_rows(ax: Axes, placed: Placed, cell_height: float) -> None:
    """Write the position at which each row of embeddings ends, on the right."""
    from matplotlib.transforms import offset_copy

    region, first = placed.region, placed.first
    assert first is not None
    style = {"ha": "left", "fontsize": 7, "color": canvas.GREY}
    every = int(np.ceil(0.25 / cell_height))
    for row in range(region.rows - 1, -1, -every):
        y = region.top + (row + 0.5) * region.height / region.rows
        last = first + (row + 1) * region.columns - 1
        canvas.write(ax, 1.012, y, str(last), transform=ax.get_yaxis_transform(), **style)
    if canvas.size_of(ax)[1] > 1.9:
        gap = 0.1 + 0.07 * len(str(first + region.embeddings))
        beside = offset_copy(ax.transAxes, canvas.figure_of(ax), x=gap)
        words = "position of the row's last embedding"
        canvas.write(ax, 1, 0.5, words, transform=beside, rotation=270, **style)


@lru_cache(maxsize=_MAX_PANELS)
def _thumbnail(image: Image, patches: Patches, file_version: object) -> PIL.Image.Image:
    """Return the image at about a figure's size. Decoding a photo takes as long as the figure."""
    return patches.picture(image, _THUMBNAIL_SIDE)


def _picture(image: Image, patches: Patches) -> PIL.Image.Image:
    version = None
    if image.path and os.path.exists(image.path):
        stat = os.stat(image.path)
        version = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return _thumbnail(image, replace(patches, embeddings=0, regions=()), version)


def draw_regions(ax: Axes, image: Image, patches: Patches, placed: Sequence[Placed]) -> None:
    """Draw the image with thin lines between embeddings and bold lines between regions."""
    from matplotlib.collections import LineCollection
    from matplotlib.transforms import offset_copy

    right, bottom = padded_size(patches, placed)
    across, down = canvas.size_of(ax)
    canvas.rectangle(ax, 0, 0, right, bottom, hatch="...", fc="white", ec="#BBBBBB", zorder=-1)
    picture = np.asarray(_picture(image, patches))
    ax.imshow(picture, extent=(0, patches.width, patches.height, 0), aspect="auto")
    ax.set(xlim=(0, right), ylim=(bottom, 0))
    ax.locator_params("x", nbins=max(1, int(across * 1.4)), integer=True)
    ax.locator_params("y", nbins=max(1, int(down * 1.4)), integer=True)
    if not placed:
        return
    region = placed[0].region
    width, height = across * region.width / right, down * region.height / bottom
    cell = min(width / region.columns, height / region.rows)
    fine = [line for item in placed for line in _lines(item.region, inner=True)]
    bold = [line for item in placed for line in _lines(item.region, inner=False)]
    thin = min(0.7, cell * 5)
    for lines, white, dark in ((fine, thin * 2, thin * 0.9), (bold, 4.5, 2)):
        ax.add_collection(LineCollection(lines, color="white", lw=white, alpha=0.55), autolim=False)
        ax.add_collection(
            LineCollection(lines, color=canvas.INK, lw=dark, alpha=0.7), autolim=False
        )
    if not region.is_part:
        if placed[0].first is not None:
            _number_rows(ax, placed[0], height / region.rows)
        return
    if min(width, height) <= 0.2 or len(placed) > 36:  # no room for names
        return
    inside = offset_copy(ax.transData, canvas.figure_of(ax), x=0.05, y=-0.05)
    labels = [f"{item.name}\n{item.span(item)}".strip() for item in placed]
    longest = max(len(line) for words in labels for line in words.splitlines())
    if width < 0.066 * longest + 0.08 or height < 0.36:
        labels = [item.name.split()[-1] for item in placed]
    for item, words in zip(placed, labels, strict=True):
        corner = item.region.left, item.region.top
        canvas.write(ax, *corner, words, transform=inside, fontsize=7, **_IN_THE_CORNER)


def _panels(trace: Trace) -> list[_Panel]:
    """Return for each image a panel with its tiles or crops, and one with the whole image."""
    offsets, about = trace.token_offsets(), "≈" if trace.weights else ""
    panels = []
    for number, positions in enumerate(trace.embedding_positions()):
        patches = trace.patches[number]
        if len(positions) != patches.embeddings or not patches.regions:
            panels.append(_Panel(number, patches, []))
            continue
        starts = accumulate((region.embeddings for region in patches.regions), initial=0)
        placed = [
            Placed(region, name, offsets[positions[start]], about)
            for region, name, start in zip(
                patches.regions, patches.region_names(), starts, strict=False
            )
        ]
        for _, group in groupby(placed, lambda item: item.region.is_part):
            panels.append(_Panel(number, patches, list(group)))
    return panels


def _places(panels: Sequence[_Panel], top: float) -> list[canvas.Place]:
    """Lay out two panels in a row. A wide or a single panel gets a whole row."""
    places: list[canvas.Place] = []
    bottom, has_room = top, False
    for panel in panels:
        size = padded_size(panel.patches, panel.placed)
        is_alone = len(panels) == 1 or size[0] > 2.4 * size[1]
        across, down = fit_into(size, *((_FULL - 0.45, 2.8) if is_alone else (_HALF - 0.35, 2.8)))
        if has_room and not is_alone:
            left, has_room = _LEFT + _FULL - _HALF, False
        else:
            left, top, has_room = _LEFT, bottom + 1.0, not is_alone
        places.append((left, top, across, down))
        bottom = max(bottom, top + down)
    return places


def _draw_ribbon(ax: Axes, trace: Trace, panels: Sequence[_Panel]) -> None:
    """Draw the whole prompt as a strip, with each region's embeddings at their positions."""
    offsets, inches = trace.token_offsets(), canvas.size_of(ax)[0]
    ax.broken_barh([(0, trace.total)], (0, 1), fc=_TEXT)
    spans: dict[str, list[tuple[int, int]]] = {_PART: [], _WHOLE: []}
    for number, positions in enumerate(trace.embedding_positions()):
        if not positions:
            continue
        start, end = offsets[positions[0]], offsets[positions[-1]] + 1
        if (end - start) / trace.total * inches > 0.6:
            canvas.write(ax, start, 1.08, f"image {number + 1}", ha="left", va="bottom", fontsize=8)
        if not trace.patches[number].regions:
            spans[_WHOLE].append((start, end - start))
    for item in chain.from_iterable(panel.placed for panel in panels):
        assert item.first is not None
        size, is_part = item.region.embeddings, item.region.is_part
        spans[_PART if is_part else _WHOLE].append((item.first, size))
        room = size / trace.total * inches
        words = item.name
        if room < 0.07 * (7 if is_part else len(words)):
            words = words.split()[1 if is_part else 0]
        if room > 0.065 * len(words):
            colour = canvas.INK if is_part else "white"
            canvas.write(
                ax, item.first + size / 2, 0.5, words, fontsize=7.5, color=colour, in_layout=False
            )
    for colour, colour_spans in spans.items():
        ax.broken_barh(
            colour_spans, (0, 1), fc=colour, ec="white", lw=0.6 if len(panels) < 40 else 0
        )
    rest = "text, video and audio" if trace.clip_ranges else "text and bookkeeping tokens"
    key = [canvas.swatch(rest, fc=_TEXT)]
    ax.legend(handles=key, loc="upper right", bbox_to_anchor=(1, -0.8), fontsize=8, frameon=False)
    ax.set(xlim=(0, trace.total), ylim=(0, 1), yticks=[])
    ax.spines[:].set_visible(False)
    estimated = ", text estimated" if trace.weights else ""
    ax.set_xlabel(f"position in the prompt (tokens{estimated})", fontsize=9, loc="left")


def _heading(panel: _Panel) -> str:
    image = f"Image {panel.number + 1}"
    if not panel.placed:
        return f"{image}: {counted(panel.patches.embeddings, 'embedding')}\nboxes unknown"
    first, last = panel.placed[0], panel.placed[-1]
    region = first.region
    what = counted(len(panel.placed), region.kind) if region.is_part else first.name
    cell = "×".join(
        f"{side:.0f}" if side >= 10 else f"{side:.2g}"
        for side in (region.width / region.columns, region.height / region.rows)
    )
    grid = f"{region.rows} × {region.columns} embeddings{' each' if region.is_part else ''}"
    return f"{image}, {what}: positions {first.span(last)}\n{grid}; one covers {cell} px"


def _padding_embeddings(patches: Patches) -> int:
    boxes = patches.boxes()
    return int(((boxes[:, 0] >= patches.width) | (boxes[:, 1] >= patches.height)).sum())


def _title(trace: Trace, panels: Sequence[_Panel]) -> str:
    embeddings = sum(patches.embeddings for patches in trace.patches)
    subject = f"{len(trace.patches)} images become"
    if len(trace.patches) == 1:
        subject = f"The {trace.patches[0].width}×{trace.patches[0].height} image becomes"
    about = "about " if trace.weights else ""
    title = f"{subject} {embeddings:,} embeddings in a prompt of {about}{trace.total:,} tokens."
    if not all(panel.placed for panel in panels):
        title += f" {UNKNOWN_BOXES}"
    if padding := sum(map(_padding_embeddings, trace.patches)):
        title += f" The dotted padding alone takes {counted(padding, 'embedding')}."
    if len(panels) > _MAX_PANELS:
        title += f" Only the first {_MAX_PANELS} of {len(panels)} panels are drawn."
    return title


def draw_patches(trace: Trace, ax: Axes | None) -> Figure:
    panels = _panels(trace)
    shown = panels[:_MAX_PANELS]
    ribbon, *others = canvas.panels(ax, [(_LEFT, 0, _FULL, 0.3), *_places(shown, 0.25)])
    _draw_ribbon(ribbon, trace, panels)
    for panel, panel_ax in zip(shown, others, strict=True):
        draw_regions(panel_ax, trace.request.images[panel.number], panel.patches, panel.placed)
        panel_ax.set_title(_heading(panel), loc="left", fontsize=9)
        rotated = ", after EXIF rotation" if panel.patches.orientation != 1 else ""
        panel_ax.set_xlabel(f"x (px{rotated})", fontsize=9)
        panel_ax.set_ylabel("y (px)", fontsize=9)
    return canvas.finish(ax or ribbon, _title(trace, panels), trace)
