"""The nearest sizes at which a request's images go through."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from mmlab.core.finding import Change
from mmlab.core.media import Image, ImageCost
from mmlab.core.messages import join, say
from mmlab.core.request import Request
from mmlab.core.search import largest_that_works, smallest_that_works
from mmlab.diagnosis.image_sizes import distinct_sides
from mmlab.models.family import Family, Ints
from mmlab.simulate.simulate import vary
from mmlab.simulate.simulation import Simulation

Size = tuple[int, int]
Sizes = tuple[Size, ...]

_LONGEST_SIDE = 16384
_MOST_CROPPED = 8  # nobody crops more sizes than this by hand, and each needs its own search
_MOST_SIZES_NAMED = 8


def _resized(request: Request, sizes: Sequence[Size]) -> Request:
    remaining = iter(sizes)
    return request.map_images(lambda _: Image(*next(remaining)))


def _image_costs(simulation: Simulation) -> list[ImageCost]:
    return [cost for cost in simulation.costs if isinstance(cost, ImageCost)]


def _sizes(simulation: Simulation) -> Sizes:
    return tuple((cost.width, cost.height) for cost in _image_costs(simulation))


def _cause_at(simulation: Simulation, sizes: Sizes) -> str | None:
    return vary(simulation, _resized(simulation.request, sizes)).cause


def _largest_sizes(
    simulation: Simulation, steps: range, sizes_at: Callable[[int], Sizes | None]
) -> Sizes | None:
    """Return the sizes of the last step that goes through. Sizes grow with the step."""

    def is_small_enough(step: int) -> bool:
        sizes = sizes_at(step)
        return sizes is None or _cause_at(simulation, sizes) in (None, "image-size-rejected")

    step = largest_that_works(steps, is_small_enough)
    sizes = None if step is None else sizes_at(step)
    return sizes if sizes and _cause_at(simulation, sizes) is None else None


def scaled_sizes(simulation: Simulation) -> Sizes | None:
    """Return sizes that keep each shape, with the larger images scaled to one pixel count."""
    sizes = _sizes(simulation)
    largest = max(sizes, key=math.prod)

    def scaled(size: Size, long_side: int) -> Size:
        same_pixels = math.sqrt(math.prod(largest) / math.prod(size)) * max(size) / max(largest)
        side = min(max(size), round(long_side * same_pixels))
        return max(1, size[0] * side // max(size)), max(1, size[1] * side // max(size))

    # The search is coarser if each step runs a processor or changes many images.
    is_quick = simulation.server.family.has_formula and len(sizes) <= _MOST_CROPPED
    longest = min(max(largest), _LONGEST_SIDE)
    step = 1 if is_quick else max(1, longest // 64)
    best = _largest_sizes(
        simulation,
        range(step, longest + 1, step),
        lambda long_side: tuple(scaled(size, long_side) for size in sizes),
    )
    if best is None or not is_quick:
        return best
    for index, size in enumerate(sizes):  # an image that did no harm keeps its size
        restored = (*best[:index], size, *best[index + 1 :])
        if _cause_at(simulation, restored) is None:
            best = restored
    return best


def _most_pixels(widths: Ints, heights: Ints, tokens: int, family: Family) -> Size | None:
    """Return the size with the most pixels among those of at most this many tokens."""
    length = family.costs(widths, heights).length
    pixels = np.where((length > 0) & (length <= tokens), widths * heights, 0)
    if not pixels.any():
        return None
    widths, heights = np.broadcast_arrays(widths, heights)
    best = pixels.argmax()
    return int(widths.flat[best]), int(heights.flat[best])


def _cropped(size: Size, tokens: int, family: Family) -> Size | None:
    """Return the largest part of a size that costs at most this many tokens."""
    # The sides fall, so that the wider of two equal choices comes first.
    widths, heights = (distinct_sides(np.geomspace(1, side, 160).round())[::-1] for side in size)
    best = _most_pixels(widths[:, None], heights[None, :], tokens, family)
    if best is None:
        return None
    best = _most_pixels(np.arange(best[0], size[0] + 1), np.array(best[1:]), tokens, family) or best
    return _most_pixels(np.array(best[:1]), np.arange(best[1], size[1] + 1), tokens, family)


def cropped_sizes(simulation: Simulation) -> Sizes | None:
    """Return sizes that give the costliest images whichever shape loses the fewest pixels."""
    family, sizes = simulation.server.family_for(simulation.request), _sizes(simulation)
    lengths = {(cost.width, cost.height): cost.length or 2**31 for cost in _image_costs(simulation)}
    if not family.has_formula or len(lengths) > _MOST_CROPPED:
        return None

    def sizes_at(tokens: int) -> Sizes | None:
        cropped = {
            size: size if length <= tokens else _cropped(size, tokens, family)
            for size, length in lengths.items()
        }
        possible = tuple(filter(None, (cropped[size] for size in sizes)))
        return possible if len(possible) == len(sizes) else None

    most = min(max(lengths.values()), simulation.limits.max_model_len, 2**20)
    return _largest_sizes(simulation, range(1, most + 1), sizes_at)


def _padded_sizes(simulation: Simulation) -> Sizes | None:
    """Return sizes in which each rejected image's short side has grown until it is accepted."""
    family = simulation.server.family_for(simulation.request)

    def padded(cost: ImageCost) -> Size:
        long = max(cost.width, cost.height, 64)

        def with_short_side(short: int) -> Size:
            return (long, short) if cost.width >= cost.height else (short, long)

        shorts = range(min(cost.width, cost.height), long + 1)
        short = smallest_that_works(shorts, lambda side: family.cost(*with_short_side(side))[3] > 0)
        return with_short_side(short or long)

    sizes = tuple(
        padded(cost) if cost.error else (cost.width, cost.height)
        for cost in _image_costs(simulation)
    )
    return sizes if _cause_at(simulation, sizes) is None else None


def image_fixes(request: Request, counted: Simulation) -> Iterator[Change]:
    """Yield the request with its images scaled, cropped or padded. `counted` simulates it."""
    for search in (scaled_sizes, cropped_sizes, _padded_sizes):
        if sizes := search(counted):
            distinct = [f"{width}×{height}" for width, height in dict.fromkeys(sizes)]
            if len(distinct) <= _MOST_SIZES_NAMED:
                text = say("fix.send-sizes", sizes=join(distinct, ", "))
            else:
                text = say("fix.scale-images", pixels=max(map(math.prod, sizes)))
            yield Change(text, request=_resized(request, sizes))
