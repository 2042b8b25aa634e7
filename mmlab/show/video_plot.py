"""A video's cost against frames and resolution, with the edge at which it stops going through."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from mmlab.analysis.budget import Fit
from mmlab.analysis.budget_map import VideoMap
from mmlab.core.errors import MmlabError
from mmlab.core.media import VideoCost
from mmlab.show import canvas
from mmlab.show.budget import verdict_of

_STYLES = {
    "encoder-hang": ("#F0B48A", "///"),
    "encoder-rejected": ("#FBE3AE", "xx"),
    "context-overflow": ("#D9D9D9", "\\\\\\"),
    "media-too-large": ("#EBC9DC", ".."),
    "not-checked": (canvas.PALE, ""),
}
_OTHER = ("#BDBDBD", "++")


def _borders(plane: VideoMap, row: int) -> list[float]:
    """Where the row's columns meet, in log2 of the frames. The edge lies at its exact count."""
    centres = np.log2(plane.frames)
    borders = [centres[0] - 0.35, *(centres[:-1] + centres[1:]) / 2, centres[-1] + 0.2]
    edge = sum(count <= plane.most_frames[row] for count in plane.frames)
    if 0 < edge < len(centres):
        borders[edge] = np.log2(plane.most_frames[row] + 1)
    return borders


def _draw_row(ax: Axes, plane: VideoMap, row: int) -> None:
    borders, faults, start = _borders(plane, row), plane.faults[row], 0
    for end in [*(np.flatnonzero(np.diff(faults)) + 1), len(faults)]:
        cause = plane.causes[faults[start]]
        fill, hatch = _STYLES.get(cause, _OTHER) if cause else (canvas.FILLS["good"], "")
        corner, across = (borders[start], row - 0.44), borders[end] - borders[start]
        ax.add_patch(Rectangle(corner, across, 0.88, fc=fill, hatch=hatch, ec="#00000038", lw=0))
        start = end
    most = plane.most_frames[row]
    if 0 < most < plane.frames[-1]:
        x = np.log2(most + 1)
        ax.plot([x, x], [row - 0.44, row + 0.44], color=canvas.INK, linewidth=2.2)
        canvas.write(ax, x - 0.08, row - 0.18, f"up to {most}", ha="right", fontsize=8)
    tokens = plane.lengths[row, 0]
    canvas.write(ax, 1.0, row, f"  {tokens:,}", ha="left", transform=ax.get_yaxis_transform())


def _title(fit: Fit, cost: VideoCost, most: int) -> str:
    size = f"{cost.width}×{cost.height}"
    edge = f"At {size}, up to {most} frames go through" if most else f"No {size} video goes through"
    plane = fit.video_map
    if plane and most == plane.frames[-1]:
        edge = f"At {size}, every count of frames shown goes through"
    budget = f"{'' if fit.limits.profiled else 'at least '}{fit.budget:,}"
    return (
        f"{edge}. Your video (the star) has {cost.frames} frames and {cost.length:,} tokens "
        f"against an encoder budget of {budget} ({verdict_of(fit.verdict.cause)})."
    )


def plot_frames(fit: Fit, ax: Axes | None) -> Figure:
    plane, cost = fit.video_map, fit.video_cost
    if plane is None or cost is None:
        raise MmlabError(f"There is no video cost to draw. {fit.summary}")
    ax = canvas.axes(ax, 1.7 + 0.42 * len(plane.sizes), left=1.2, right=0.9)
    for row in range(len(plane.sizes)):
        _draw_row(ax, plane, row)
    own = plane.sizes.index((cost.width, cost.height))
    borders = _borders(plane, own)
    star = max(np.log2(cost.frames), borders[0])
    ax.plot(star, own + 0.2, "*", color="#F0E442", mec=canvas.INK, ms=17, zorder=5, clip_on=False)
    ticks = range(1, int(borders[-1]) + 1)
    ax.set_xticks(ticks, [str(2**tick) for tick in ticks])
    ax.set_yticks(range(len(plane.sizes)), ["{}×{}".format(*size) for size in plane.sizes])
    top = len(plane.sizes) - 0.5
    ax.set(xlim=(borders[0], borders[-1]), ylim=(-0.5, top))
    header = {"ha": "left", "va": "bottom", "transform": ax.get_yaxis_transform(), "fontsize": 8}
    canvas.write(ax, 1.0, top, "  tokens in\n  2 frames", **header)
    keys = [Patch(fc=canvas.FILLS["good"], label="fits")]
    for cause in plane.causes[1:]:
        fill, hatch = _STYLES.get(cause or "", _OTHER)
        keys.append(Patch(fc=fill, hatch=hatch, ec="#00000060", lw=0, label=verdict_of(cause)))
    place: dict[str, Any] = {
        "loc": "lower left",
        "bbox_to_anchor": (-0.01, 1),
        "ncols": min(len(keys), 3),
    }
    ax.legend(handles=keys, fontsize=9, frameon=False, handleheight=1.3, **place)
    title = _title(fit, cost, plane.most_frames[own])
    labels = ("frames that reach the processor (log scale)", "resolution (px)")
    return canvas.finish(ax, title, fit, *labels)
