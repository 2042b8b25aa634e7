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
from mmlab.show import blocks as b
from mmlab.show.verdict import cause_status, earned
from mmlab.simulate.server import resolve
from mmlab.widgets.call import Call, api
from mmlab.widgets.cards import Card
from mmlab.widgets.page import SCRIPTS
from mmlab.widgets.spelling import to_jpeg

HELP = "Point to try a size, and click to use it. Darker blue costs more, and hatched sizes fail."
_POINTS = 241  # 40 per doubling from 128 to 8192, so that the powers of two are among them
_PHOTO_SIDE = 700


def _verdict(status: b.Status) -> dict[str, str]:
    return {"tone": status.tone, "text": str(status)}


def _costs(family: Family, widths: Any, heights: Any, charges_length: bool) -> dict[str, Any]:
    costs, (across, down) = family.costs(widths, heights), family.grid_reach(widths, heights)
    values = {"rows": costs.rows, "columns": costs.columns, "across": across, "down": down}
    values["charge"] = costs.length if charges_length else costs.embeddings
    shape = np.broadcast_shapes(widths.shape, heights.shape)
    return {name: np.broadcast_to(value, shape) for name, value in values.items()}


def _points(family: Family, sizes: list[tuple[int, int]], charges_length: bool) -> list[Any]:
    """Return each size with its grid, its padding and its charge."""
    widths, heights = np.array(sizes).T
    costs = _costs(family, widths, heights, charges_length) | {"width": widths, "height": heights}
    return [{name: values[at].item() for name, values in costs.items()} for at in range(len(sizes))]


class DragMap(anywidget.AnyWidget):  # type: ignore[misc]
    """Each trait is sent only when it changes, and `costs`, the largest, changes least often."""

    _esm = SCRIPTS / "drag.js"
    costs = traitlets.Dict().tag(sync=True)
    plane = traitlets.Dict().tag(sync=True)
    chosen = traitlets.Dict().tag(sync=True)
    photo = traitlets.Bytes().tag(sync=True)

    def __init__(self, resize: Callable[[tuple[int, int]], None]) -> None:
        super().__init__()
        self._call: Call | None = None
        self._pictured: object = None
        self._causes: tuple[str | None, ...] = ()
        self.on_msg(lambda _widget, size, _buffers: resize((size["width"], size["height"])))

    def _show_plane(self, family: Family, sizes: BudgetMap) -> None:
        charges_length = sizes.limits.scheduler_charges == "length"
        arrays = _costs(family, sizes.widths[None, :], sizes.heights[:, None], charges_length)
        self.costs = {name: array.astype("<f4").tobytes() for name, array in arrays.items()}
        named = _points(
            family, [(size.width, size.height) for size in sizes.common], charges_length
        )
        self._causes = tuple(dict.fromkeys([*sizes.causes, *(size.cause for size in sizes.common)]))
        self.plane = {
            "sides": sizes.widths.tolist(),
            "faults": sizes.faults.astype(np.uint8).tobytes(),
            "tones": [cause_status(cause).tone for cause in self._causes],
            "common": [
                point | {"name": size.name, "fault": self._causes.index(size.cause)}
                for point, size in zip(named, sizes.common, strict=True)
            ],
            "unit": sizes.unit,
            "budget": None if sizes.limits.runs_v0 else sizes.limits.ceiling,
            "profiled": sizes.limits.profiled,
        }

    def show(self, fit: Fit, index: int, card: Card, image: Image, server: dict[str, Any]) -> None:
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
        (point,) = _points(family, [(cost.width, cost.height)], charges_length=True)
        with self.hold_sync():
            if call != self._call:
                self._show_plane(family, call.run())
                self._call = call
            if self._pictured != (image, card.version):
                self.photo = to_jpeg(image.pixels(_PHOTO_SIDE)) if image.has_pixels else b""
                self._pictured = image, card.version
            self.chosen = point | {
                "charge": fit.limits.charge(cost),
                "verdict": _verdict(card.status or cause_status("not-checked")),
                "verdicts": [_verdict(earned(cause_status(cause), fit)) for cause in self._causes],
                "others": len(fit.costs) - 1,
            }
