"""Draws a video's outcome for each resolution and number of frames."""

from typing import Any

import numpy as np

from mmlab.analysis.budget_map import VideoMap
from mmlab.core.media import VideoCost
from mmlab.show import canvas
from mmlab.show.canvas import Axes
from mmlab.show.verdict import cause_status

_FRAME_STYLES = {
    None: ("#BFE1F6", ""),
    "encoder-hang": (canvas.FILLS["bad"], "///"),
    "encoder-rejected": (canvas.FILLS["warn"], "xx"),
    "context-overflow": ("#D9D9D9", "\\\\\\"),
    "media-too-large": ("#EBC9DC", "||"),
    "not-checked": (canvas.PALE, ""),
}
_OTHER_FRAME_STYLE = ("#BDBDBD", "++")


def _borders(plane: VideoMap, row: int) -> list[float]:
    """Return where a row's columns meet, in log2 of the frames, with the limit placed exactly."""
    centres = np.log2(plane.frames)
    borders = [centres[0] - 0.35, *(centres[:-1] + centres[1:]) / 2, centres[-1] + 0.2]
    edge = sum(count <= plane.most_frames[row] for count in plane.frames)
    if 0 < edge < len(centres):
        borders[edge] = np.log2(plane.most_frames[row] + 1)
    return borders


def _draw_row(ax: Axes, plane: VideoMap, row: int) -> None:
    borders, faults, start = _borders(plane, row), plane.faults[row], 0
    for end in [*(np.flatnonzero(np.diff(faults)) + 1), len(faults)]:
        fill, hatch = _FRAME_STYLES.get(plane.causes[faults[start]], _OTHER_FRAME_STYLE)
        left, width = borders[start], borders[end] - borders[start]
        canvas.rectangle(ax, left, row - 0.44, width, 0.88, fc=fill, hatch=hatch, ec="#0004", lw=0)
        start = end
    most = plane.most_frames[row]
    if 0 < most < plane.frames[-1]:
        x = np.log2(most + 1)
        ax.plot([x, x], [row - 0.44, row + 0.44], color=canvas.INK, linewidth=2.2)
    words = f"up to {most}" if most < plane.frames[-1] else "all shown"
    beside = {"ha": "left", "transform": ax.get_yaxis_transform()}
    canvas.write(ax, 1.01, row, words if most else "none", **beside)


def draw_video_map(plane: VideoMap, cost: VideoCost, ax: Axes | None) -> Axes:
    """Draw the outcome for each resolution and number of frames, with a star on this video."""
    ax = canvas.axes(ax, 1.6 + 0.215 * len(plane.sizes), left=1.2, right=1.05)
    for row in range(len(plane.sizes)):
        _draw_row(ax, plane, row)
    starred = plane.sizes.index((cost.width, cost.height))
    borders = _borders(plane, starred)
    canvas.star(ax, max(np.log2(cost.frames), borders[0]), starred, "your video")
    ticks = range(1, int(borders[-1]) + 1)
    ax.set_xticks(ticks, [str(2**tick) for tick in ticks])
    ax.set_yticks(range(len(plane.sizes)), ["{}×{}".format(*size) for size in plane.sizes])
    top = len(plane.sizes) - 0.5
    ax.set(xlim=(borders[0], borders[-1]), ylim=(-0.5, top))
    header = {"ha": "left", "va": "bottom", "transform": ax.get_yaxis_transform(), "fontsize": 8}
    canvas.write(ax, 1.01, top, "frames\nthat fit", **header)
    keys = []
    for cause in plane.causes:
        fill, hatch = _FRAME_STYLES.get(cause, _OTHER_FRAME_STYLE)
        label = cause_status(cause).text
        keys.append(canvas.swatch(label, fc=fill, hatch=hatch, ec="#00000060", lw=0))
    keys.append(ax.lines[-1])  # the star
    style: dict[str, Any] = {"fontsize": 9, "frameon": False, "handleheight": 1.3, "ncols": 4}
    ax.legend(handles=keys, loc="lower left", bbox_to_anchor=(-0.01, 1), **style)
    return ax
