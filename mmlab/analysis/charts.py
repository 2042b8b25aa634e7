"""All that a fit's figures need beyond the fit itself, so that a stored one draws as it was."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mmlab.analysis.budget_map import BudgetMap, NamedSize, map_sizes
from mmlab.core.media import Cost
from mmlab.core.patches import Patches
from mmlab.core.storage import Array, Bytes
from mmlab.models.family import Family
from mmlab.simulate.inside import patches_of
from mmlab.simulate.simulation import Simulation

_SHAPES = ((1, 1), (4, 3), (16, 9), (4, 1))
_PLANES = ("widths", "heights", "tiles", "embeddings", "lengths", "faults")
_MAP_POINTS = 200


@dataclass(frozen=True, eq=False)
class Series:
    """Costs along one axis: a number of tiles, or the long side of one shape."""

    name: str
    x: Array
    embeddings: Array
    lengths: Array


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
    """The image at fault, or else the costliest."""
    if at_fault is not None:
        return at_fault
    return max(range(len(costs)), key=lambda index: costs[index].length)


def _by_tiles(family: Family, sizes: BudgetMap) -> Series:
    """From the map's sizes; a formula is asked for slivers too."""
    tiles, embeddings, lengths = sizes.tiles, sizes.embeddings, sizes.lengths
    if family.has_formula:
        sides = np.geomspace(16, 32768, 120).astype(np.int64)
        rows, columns, embeddings, lengths = family.costs(sides[None, :], sides[:, None])
        tiles = rows * columns
    else:  # a processor reports no grid, so the embeddings tell its sizes apart
        tiles = embeddings
    order = np.argsort(-lengths, axis=None, kind="stable")
    counts, first = np.unique(tiles.flat[order], return_index=True)
    picked = np.unique(np.searchsorted(counts, np.linspace(min(1, counts[-1]), counts[-1], 40)))
    costliest = order[first[picked]]
    name = f"{family.unit}s in the grid" if family.has_formula else "embeddings"
    return Series(name, counts[picked], embeddings.flat[costliest], lengths.flat[costliest])


def _by_shape(family: Family, across: int, down: int, longest: int) -> Series:
    long = np.geomspace(64, longest, family.points(300)).astype(np.int64)
    units = np.array(sorted(set((long // across).tolist())))  # a rounded side can change the grid
    costs = family.costs(units * across, units * down)
    return Series(f"{across}:{down}", units * across, costs.embeddings, costs.length)


def charts_of(seen: Simulation) -> Charts:
    family = seen.server.family_for(seen.request)
    focus = focus_of(seen.costs, seen.stop.image if seen.stop else None)
    cost = seen.costs[focus]
    longest = max(8192 if family.has_formula else 4096, cost.width, cost.height)
    sizes = map_sizes(seen, seen.total - cost.length, longest, _MAP_POINTS)
    planes = io.BytesIO()
    np.savez_compressed(planes, **{name: getattr(sizes, name).astype(np.int32) for name in _PLANES})
    return Charts(
        unit=family.unit,
        by_tiles=_by_tiles(family, sizes),
        by_shape=tuple(_by_shape(family, *shape, longest) for shape in _SHAPES),
        patches=patches_of(seen, seen.request.images[focus]),
        common=sizes.common,
        causes=sizes.causes,
        planes=planes.getvalue(),
    )
