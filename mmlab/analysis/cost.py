"""What images, videos and sounds cost in tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mmlab.core.media import AudioCost, Cost, ImageCost, VideoCost
from mmlab.core.messages import counted
from mmlab.core.result import Basis, Result
from mmlab.simulate.server import Server
from mmlab.simulate.simulation import Simulation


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
        kinds = {"image": self.images, "video": self.videos, "sound": self.audio}
        what = " and ".join(counted(len(costs), noun) for noun, costs in kinds.items() if costs)
        taken = f"{what} take {sum(cost.length for cost in self.media):,} tokens"
        refused = sum(1 for cost in self.media if cost.error)
        return f"{taken}; the processor refuses {refused}." if refused else f"{taken}."


def costs_of(seen: Simulation) -> Costs:
    return Costs(
        seen.server.basis(*seen.media_notes),
        tuple(cost for cost in seen.costs if isinstance(cost, ImageCost)),
        tuple(cost for cost in seen.costs if isinstance(cost, VideoCost)),
        tuple(cost for cost in seen.costs if isinstance(cost, AudioCost)),
    )


@dataclass(frozen=True)
class Curve:
    model: str
    widths: tuple[int, ...] = field(repr=False)
    lengths: tuple[int, ...] = field(repr=False)  # 0 where the processor refuses


@dataclass(frozen=True)
class Comparison(Result):
    shape: tuple[int, int]
    curves: tuple[Curve, ...]

    @property
    def summary(self) -> str:
        least, most = (
            pick(self.curves, key=lambda curve: curve.lengths[-1]) for pick in (min, max)
        )
        return (
            f"A large {self.shape[0]}:{self.shape[1]} image costs {least.lengths[-1]} tokens "
            f"on {least.model} and {most.lengths[-1]} on {most.model}."
        )


def compare_models(servers: Sequence[Server], shape: tuple[int, int]) -> Comparison:
    across, down = (side // np.gcd(*shape) for side in shape)
    curves = []
    for server in servers:
        span = np.geomspace(64, 6000, server.family.points(300)) / max(across, down)
        units = np.unique(np.ceil(span).astype(np.int64))
        lengths = server.family.costs(units * across, units * down).length
        name = server.model.name.rstrip("/").rsplit("/", 1)[-1]
        curves.append(Curve(name, tuple((units * across).tolist()), tuple(lengths.tolist())))
    bases = [server.basis() for server in servers]
    how = "measured" if any(each.how == "measured" for each in bases) else "calculated"
    notes = tuple(dict.fromkeys(note for each in bases for note in each.assumptions))
    basis = Basis(how, "default processor settings", bases[0].versions, notes)  # type: ignore[arg-type]
    return Comparison(basis, (int(across), int(down)), tuple(curves))
