"""The nearest image sizes at which a request goes through."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np

from mmlab.core.media import Image, ImageCost
from mmlab.core.request import Request
from mmlab.models.family import Family, Ints
from mmlab.simulate.simulate import vary
from mmlab.simulate.simulation import Simulation

Size = tuple[int, int]
Sizes = tuple[Size, ...]
_LONGEST_SIDE = 16384
_MOST_CROPPED = 8  # nobody crops more sizes than this by hand, and each costs a search of its own


def resized(request: Request, sizes: Sequence[Size]) -> Request:
    new = iter(sizes)
    return request.map_images(lambda _: Image(*next(new)))


def _costs(seen: Simulation) -> list[ImageCost]:
    return [cost for cost in seen.costs if isinstance(cost, ImageCost)]


def _sizes(seen: Simulation) -> Sizes:
    return tuple((cost.width, cost.height) for cost in _costs(seen))


def _family(seen: Simulation) -> Family:
    return seen.server.family_for(seen.request)


def _cause(seen: Simulation, sizes: Sizes) -> str | None:
    return vary(seen, resized(seen.request, sizes)).cause


def _largest_that_works(
    seen: Simulation, steps: range, sizes_at: Callable[[int], Sizes | None]
) -> Sizes | None:
    """Halve the steps, whose sizes grow, down to the last one that goes through."""

    def is_too_large(step: int) -> bool:
        sizes = sizes_at(step)
        return sizes is not None and _cause(seen, sizes) not in (None, "image-size-rejected")

    at = bisect_left(steps, True, key=is_too_large)
    sizes = sizes_at(steps[at - 1]) if at else None
    return sizes if sizes and _cause(seen, sizes) is None else None


def scaled_sizes(seen: Simulation) -> Sizes | None:
    """Every image in its own shape, with the larger ones scaled down to one number of pixels."""
    sizes = _sizes(seen)
    largest = max(sizes, key=math.prod)

    def sizes_at(long_side: int) -> Sizes:
        def scaled(size: Size) -> Size:
            side = min(
                max(size),
                round(
                    long_side
                    * math.sqrt(math.prod(largest) / math.prod(size))
                    * max(size)
                    / max(largest)
                ),
            )
            width, height = (max(1, each * side // max(size)) for each in size)
            return width, height

        return tuple(map(scaled, sizes))

    # A coarser search where each step runs a processor, or changes many images.
    is_quick = seen.server.family.has_formula and len(sizes) <= _MOST_CROPPED
    longest = min(max(largest), _LONGEST_SIDE)
    step = 1 if is_quick else max(1, longest // 64)
    found = _largest_that_works(seen, range(step, longest + 1, step), sizes_at)
    if found is None or not is_quick:
        return found
    for at, size in enumerate(sizes):  # an image that did no harm keeps its size
        if _cause(seen, spared := (*found[:at], size, *found[at + 1 :])) is None:
            found = spared
    return found


def _largest(widths: Ints, heights: Ints, most: int, family: Family) -> Size | None:
    """Of these sizes, the one with most pixels among those of at most `most` tokens."""
    length = family.costs(widths, heights).length
    pixels = np.where((length > 0) & (length <= most), widths * heights, 0)
    if not pixels.any():
        return None
    widths, heights = np.broadcast_arrays(widths, heights)
    best = pixels.argmax()
    return int(widths.flat[best]), int(heights.flat[best])


def _up_to(side: int) -> Ints:
    """Falling sides, so that of two equal choices the wider comes first."""
    return np.array(sorted(set(map(round, np.geomspace(1, side, 160))), reverse=True))


def _cropped(size: Size, most: int, family: Family) -> Size | None:
    width, height = size
    best = _largest(_up_to(width)[:, None], _up_to(height)[None, :], most, family)
    if best is None:
        return None
    best = _largest(np.arange(best[0], width + 1), np.array(best[1:]), most, family) or best
    return _largest(np.array(best[:1]), np.arange(best[1], height + 1), most, family)


def cropped_sizes(seen: Simulation) -> Sizes | None:
    """The costliest images in whichever shape gives up fewest pixels."""
    family = _family(seen)
    lengths = {(cost.width, cost.height): cost.length or 2**31 for cost in _costs(seen)}
    if not family.has_formula or len(lengths) > _MOST_CROPPED:
        return None

    def sizes_at(most: int) -> Sizes | None:
        new = {s: s if n <= most else _cropped(s, most, family) for s, n in lengths.items()}
        found = tuple(filter(None, (new[size] for size in _sizes(seen))))
        return found if len(found) == len(_costs(seen)) else None

    most = min(max(lengths.values()), seen.limits.max_model_len, 2**20)
    return _largest_that_works(seen, range(1, most + 1), sizes_at)


def padded_sizes(seen: Simulation) -> Sizes | None:
    """For slivers that the processor refuses: the short side, grown until it is taken."""
    family = _family(seen)

    def padded(size: Size) -> Size:
        long = max(*size, 64)

        def grown(short: int) -> Size:
            return (long, short) if size[0] >= size[1] else (short, long)

        shorts = range(min(size), long + 1)
        return grown(
            min(size) + bisect_left(shorts, True, key=lambda n: family.cost(*grown(n))[3] > 0)
        )

    pairs = zip(_sizes(seen), _costs(seen), strict=True)
    sizes = tuple(padded(size) if cost.error else size for size, cost in pairs)
    return sizes if _cause(seen, sizes) is None else None
