"""What does an image cost? Tokens for given media, and cost against size for several models."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mmlab.core.media import AudioCost, Cost, ImageCost, VideoCost
from mmlab.core.messages import counted, join, say
from mmlab.core.result import Basis, Result
from mmlab.core.storage import Array
from mmlab.diagnosis.image_sizes import distinct_sides
from mmlab.models.family import CostGrid, Family
from mmlab.simulate.server import Server
from mmlab.simulate.simulation import Simulation

_CURVE_POINTS = 300
_MOST_TILE_COUNTS = 40


@dataclass(frozen=True)
class Costs(Result):
    images: tuple[ImageCost, ...]
    videos: tuple[VideoCost, ...] = ()
    audio: tuple[AudioCost, ...] = ()

    @property
    def media(self) -> tuple[Cost, ...]:
        return self.images + self.videos + self.audio

    @property
    def summary(self) -> str:
        if len(self.media) == 1:
            return str(self.media[0])
        kinds = {"image": self.images, "video": self.videos, "audio clip": self.audio}
        media = join((counted(len(costs), noun) for noun, costs in kinds.items() if costs), " and ")
        tokens = sum(cost.length for cost in self.media)
        if rejected := sum(1 for cost in self.media if cost.error):
            return say("analysis.costs-rejected", media=media, tokens=tokens, rejected=rejected)
        return say("analysis.costs", media=media, tokens=tokens)


@dataclass(frozen=True, eq=False)
class Series:
    """Costs along one axis: a number of tiles, or the long side of one shape."""

    name: str
    x: Array
    embeddings: Array
    lengths: Array


@dataclass(frozen=True)
class Curve:
    model: str
    widths: tuple[int, ...] = field(repr=False)
    lengths: tuple[int, ...] = field(repr=False)  # 0 where the processor rejects the size


@dataclass(frozen=True)
class Comparison(Result):
    shape: tuple[int, int]
    curves: tuple[Curve, ...]

    @property
    def summary(self) -> str:
        cheapest = min(self.curves, key=lambda curve: curve.lengths[-1])
        costliest = max(self.curves, key=lambda curve: curve.lengths[-1])
        return say(
            "analysis.comparison",
            across=self.shape[0],
            down=self.shape[1],
            least=cheapest.lengths[-1],
            cheapest=cheapest.model,
            most=costliest.lengths[-1],
            costliest=costliest.model,
        )


def costs_of(simulation: Simulation) -> Costs:
    return Costs(
        simulation.server.basis(*simulation.media_notes),
        tuple(cost for cost in simulation.costs if isinstance(cost, ImageCost)),
        tuple(cost for cost in simulation.costs if isinstance(cost, VideoCost)),
        tuple(cost for cost in simulation.costs if isinstance(cost, AudioCost)),
    )


def cost_by_width(family: Family, shape: tuple[int, int], longest: int) -> Series:
    """Return the cost of images of exactly this shape, from 64 px to about `longest`."""
    across, down = shape
    long_sides = np.geomspace(64, longest, family.points(_CURVE_POINTS))
    units = distinct_sides(np.ceil(long_sides / max(shape)))  # a rounded side can change the grid
    costs = family.costs(units * across, units * down)
    return Series(f"{across}:{down}", units * across, costs.embeddings, costs.length)


def cost_by_tiles(family: Family, plane: CostGrid | None = None) -> Series:
    """Return the costliest image of each tile count, among all sizes or those of a plane."""
    if plane is None:
        sides = np.geomspace(16, 32768, 120).astype(np.int64)
        plane = family.costs(sides[None, :], sides[:, None])
    # A processor reports no grid, so the embeddings tell its sizes apart.
    name, tiles = say("analysis.embeddings"), plane.embeddings
    if family.has_formula:
        name, tiles = say("analysis.tiles-in-grid", unit=family.unit), plane.rows * plane.columns
    order = np.argsort(-plane.length, axis=None, kind="stable")
    counts, first = np.unique(tiles.flat[order], return_index=True)
    spread = np.linspace(min(1, counts[-1]), counts[-1], _MOST_TILE_COUNTS)
    picked = np.unique(np.searchsorted(counts, spread))
    costliest = order[first[picked]]
    return Series(
        name, counts[picked], plane.embeddings.flat[costliest], plane.length.flat[costliest]
    )


def compare_models(servers: Sequence[Server], size: tuple[int, int]) -> Comparison:
    """Return each model's cost against the width of images in this size's shape."""
    shape = size[0] // math.gcd(*size), size[1] // math.gcd(*size)
    curves = []
    for server in servers:
        series = cost_by_width(server.family, shape, 6000)
        name = server.model.name.rstrip("/").rsplit("/", 1)[-1]
        curves.append(Curve(name, tuple(series.x.tolist()), tuple(series.lengths.tolist())))
    bases = [server.basis() for server in servers]
    basis = Basis(
        "measured" if any(basis.how == "measured" for basis in bases) else "calculated",
        say("analysis.default-settings"),
        bases[0].versions,
        tuple(dict.fromkeys(note for basis in bases for note in basis.assumptions)),
    )
    return Comparison(basis, shape, tuple(curves))
