"""The live budget map. Its arrays go to the browser once, so pointing needs no kernel."""

from collections.abc import Callable
from typing import Any

import anywidget
import numpy as np
import traitlets

from mmlab.analysis.budget import Fit
from mmlab.analysis.budget_map import BudgetMap
from mmlab.core import limits
from mmlab.core.case import Case
from mmlab.core.media import Image
from mmlab.models.family import Family
from mmlab.show.verdict import cause_status, caveat, earned
from mmlab.simulate.server import resolve
from mmlab.widgets.call import Call, api
from mmlab.widgets.inputs import thumbnail
from mmlab.widgets.view import SCRIPTS

_POINTS = 241  # 40 per doubling from 128 to 8192, so that the powers of two are among them
_PHOTO_SIDE = 700


def _verdict(cause: str | None, fit: Fit) -> dict[str, str]:
    status = earned(cause_status(cause), fit)
    return {"tone": status.tone, "text": str(status)}


def _own_verdict(fit: Fit, index: int) -> dict[str, str]:
    """Return the verdict beside one image's size, which must not blame it for another's fault."""
    if fit.verdict.cause and fit.verdict.image not in (None, index):
        return {"tone": "info", "text": "another image fails"}
    return _verdict(fit.verdict.cause, fit)


def _arrays(family: Family, sizes: BudgetMap) -> dict[str, bytes]:
    widths, heights = sizes.widths[None, :], sizes.heights[:, None]
    costs, (across, down) = family.costs(widths, heights), family.grid_reach(widths, heights)
    charges = sizes.lengths if sizes.limits.scheduler_charges == "length" else sizes.embeddings
    planes = {"rows": costs.rows, "columns": costs.columns, "charge": charges}
    planes |= {"across": across, "down": down, "fault": sizes.faults}
    return {
        name: np.broadcast_to(plane, charges.shape).astype("<f4").tobytes()
        for name, plane in planes.items()
    }


def _plane(family: Family, sizes: BudgetMap) -> dict[str, Any]:
    return {
        "sides": sizes.widths.tolist(),
        "arrays": _arrays(family, sizes),
        "tones": [cause_status(cause).tone for cause in sizes.causes],
        "common": [vars(size) for size in sizes.common],
        "unit": sizes.unit,
        "budget": None if sizes.limits.runs_v0 else sizes.limits.ceiling,
        "profiled": sizes.limits.profiled,
    }


class DragMap(anywidget.AnyWidget):  # type: ignore[misc]
    _esm = SCRIPTS / "drag.js"
    plane = traitlets.Dict().tag(sync=True)
    chosen = traitlets.Dict().tag(sync=True)
    photo = traitlets.Bytes().tag(sync=True)

    def __init__(self, resize: Callable[[tuple[int, int]], None]) -> None:
        super().__init__()
        self._call: Call | None = None
        self._image: Image | None = None
        self._causes: tuple[str | None, ...] = ()
        self.on_msg(lambda _widget, size, _buffers: resize((size["width"], size["height"])))

    def show(self, fit: Fit, index: int, image: Image, server: dict[str, Any]) -> None:
        """Show the map for one of the fit's images, and count the others as text.

        `server` holds the keyword arguments with which the fit was calculated.
        """
        cost, deployment = fit.costs[index], fit.deployment
        longest = 1 << (max(8192, cost.width, cost.height) - 1).bit_length()
        call = api(
            "budget_map",
            deployment.model,
            **server,
            text_tokens=fit.total - cost.length,
            max_side=min(longest, limits.IMAGE_SIDE),
            points=_POINTS,
        )
        family = resolve(Case(None, deployment), download=False).family
        across, down = family.grid_reach(np.array([cost.width]), np.array([cost.height]))
        with self.hold_sync():
            if call != self._call:
                sizes = call.run()
                self.plane, self._call, self._causes = _plane(family, sizes), call, sizes.causes
            if image != self._image:
                self.photo = thumbnail(image, _PHOTO_SIDE) if image.has_pixels else b""
                self._image = image
            self.chosen = {
                "width": cost.width,
                "height": cost.height,
                "rows": cost.grid[0],
                "columns": cost.grid[1],
                "charge": fit.limits.charge(cost),
                "across": np.asarray(across).item(),
                "down": np.asarray(down).item(),
                "verdict": _own_verdict(fit, index),
                "verdicts": [_verdict(cause, fit) for cause in self._causes],
                "caveat": str(caveat(fit) or ""),
                "others": len(fit.costs) - 1,
            }
