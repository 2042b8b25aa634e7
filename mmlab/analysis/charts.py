"""The data for a fit's figures. It is stored with the fit, so an opened report draws as it was."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mmlab.analysis.budget_map import NamedSize, map_sizes
from mmlab.analysis.cost import Series, cost_by_tiles, cost_by_width
from mmlab.core.media import Cost
from mmlab.core.patches import Patches
from mmlab.core.storage import Array, Bytes
from mmlab.models.family import CostGrid
from mmlab.simulate.inside import patches_of
from mmlab.simulate.simulation import Simulation

_SHAPES = ((1, 1), (4, 3), (16, 9), (4, 1))
_PLANES = ("widths", "heights", "tiles", "embeddings", "lengths", "faults")
_MAP_POINTS = 200


@dataclass(frozen=True, eq=False)
class Charts:
    unit: str
    by_tiles: Series  # the costliest image of each tile count
    by_shape: tuple[Series, ...]
    patches: Patches  # of the image in focus
    common: tuple[NamedSize, ...]
    causes: tuple[str | None, ...]
    planes: Bytes = field(repr=False)  # the map's arrays as a compressed .npz

    def map_arrays(self) -> dict[str, Array]:
        with np.load(io.BytesIO(self.planes), allow_pickle=False) as arrays:
            return {name: arrays[name] for name in _PLANES}


def focus_of(costs: Sequence[Cost], at_fault: int | None) -> int:
    """Return the index of the medium at fault, or else of the costliest."""
    if at_fault is not None:
        return at_fault
    return max(range(len(costs)), key=lambda index: costs[index].length)


def charts_of(simulation: Simulation) -> Charts:
    family = simulation.server.family_for(simulation.request)
    focus = focus_of(simulation.costs, simulation.stop.image if simulation.stop else None)
    cost = simulation.costs[focus]
    longest = max(8192 if family.has_formula else 4096, cost.width, cost.height)
    sizes = map_sizes(simulation, simulation.total - cost.length, longest, _MAP_POINTS)
    planes = io.BytesIO()
    np.savez_compressed(planes, **{name: getattr(sizes, name).astype(np.int32) for name in _PLANES})
    # A processor is only asked for the sizes that it has already processed for the map.
    processed = CostGrid(sizes.tiles, sizes.tiles, sizes.embeddings, sizes.lengths)
    return Charts(
        unit=family.unit,
        by_tiles=cost_by_tiles(family, None if family.has_formula else processed),
        by_shape=tuple(cost_by_width(family, shape, longest) for shape in _SHAPES),
        patches=patches_of(simulation, simulation.request.images[focus]),
        common=sizes.common,
        causes=sizes.causes,
        planes=planes.getvalue(),
    )
