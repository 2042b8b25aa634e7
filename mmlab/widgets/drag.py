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
from mmlab.show.verdict import cause_status
from mmlab.simulate.server import resolve
from mmlab.widgets.call import Call, api, stated
from mmlab.widgets.files import thumbnail
from mmlab.widgets.page import SCRIPTS

_POINTS = 241  # 40 to each doubling from 128 to 8192, so that the powers of two are among them
_PHOTO_SIDE = 700


def _verdict(cause: str | None) -> dict[str, str]:
    status = cause_status(cause)
    return {"tone": status.tone, "text": str(status)}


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


class DragMap(anywidget.AnyWidget):  # type: ignore[misc]
    _esm = SCRIPTS / "drag.js"
    plane = traitlets.Dict().tag(sync=True)
    chosen = traitlets.Dict().tag(sync=True)
    photo = traitlets.Bytes().tag(sync=True)

    def __init__(self, resize: Callable[[tuple[int, int]], None]) -> None:
        super().__init__()
        self._call: Call | None = None
        self._image: Image | None = None
        self.on_msg(lambda _widget, size, _buffers: resize((size["width"], size["height"])))

    def show(self, fit: Fit, index: int, image: Image) -> None:
        """The plane for one of the fit's images. The others count as text."""
        cost, deployment = fit.costs[index], fit.deployment
        longest = 1 << (max(8192, cost.width, cost.height) - 1).bit_length()
        call = api(
            "budget_map",
            deployment.model,
            **stated(deployment),
            text_tokens=fit.total - cost.length,
            max_side=min(longest, limits.IMAGE_SIDE),
            points=_POINTS,
        )
        family = resolve(Case(None, deployment), download=False).family
        across, down = family.grid_reach(np.array([cost.width]), np.array([cost.height]))
        with self.hold_sync():
            if call != self._call:
                self.plane, self._call = self._plane(family, call.run()), call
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
                "verdict": _verdict(fit.verdict.cause),
                "others": len(fit.costs) - 1,
            }

    @staticmethod
    def _plane(family: Family, sizes: BudgetMap) -> dict[str, Any]:
        return {
            "sides": sizes.widths.tolist(),
            "arrays": _arrays(family, sizes),
            "verdicts": [_verdict(cause) for cause in sizes.causes],
            "common": [
                {"name": s.name, "width": s.width, "height": s.height} for s in sizes.common
            ],
            "unit": sizes.unit,
            "budget": None if sizes.limits.runs_v0 else sizes.limits.ceiling,
            "profiled": sizes.limits.profiled,
        }
