"""Searches for the image size that costs a model the most tokens."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from mmlab.core.media import Image
from mmlab.models.family import Family, Ints

LONGEST_SIDE = 60_000
PROCESSED_SIDES = (64, 768, 1536, 3072)  # tried where each size takes a run of the processor
_MOST_PIXELS = 89_478_485  # above this, Pillow warns of a decompression bomb
_EVERYDAY_SIZES = ((1080, 1080), (4032, 3024), (4096, 4096))


def distinct_sides(sides: Iterable[float]) -> Ints:
    """Return the sides as sorted whole numbers. np.unique would import numpy.ma, which is slow."""
    return np.array(sorted(set(map(int, sides))), dtype=np.int64)


def _sides_near(side: int) -> Ints:
    return distinct_sides(np.linspace(max(1, side * 0.92 - 2), side * 1.08 + 2, 64))


@lru_cache(maxsize=32)
def costliest(family: Family, measure: str = "length", points: int = 160) -> tuple[int, int]:
    """Return the smallest size of the highest cost, from a grid refined around its best points."""

    def best_of(widths: Ints, heights: Ints, count: int) -> list[tuple[int, int, int]]:
        """Return the score, width and height of the best sizes: by cost, then by fewer pixels."""
        pixels = widths[None, :] * heights[:, None]
        cost = getattr(family.costs(widths[None, :], heights[:, None]), measure).astype(np.int64)
        score = np.where(pixels <= _MOST_PIXELS, cost * 2**28 - pixels, -1)
        rows, columns = np.unravel_index(np.argsort(-score, axis=None)[:count], score.shape)
        return [
            (int(score[row, column]), int(widths[column]), int(heights[row]))
            for row, column in zip(rows, columns, strict=True)
        ]

    if not family.has_formula:
        sides = np.array(PROCESSED_SIDES)
        return best_of(sides, sides, 1)[0][1:]
    slivers = range(1, points // 4)  # rounding adds most to very thin images
    sides = distinct_sides([*np.geomspace(1, LONGEST_SIDE, points), *slivers])
    coarse = best_of(sides, sides, 1 + points // 20)
    refined = [
        best_of(_sides_near(width), _sides_near(height), 1)[0] for _, width, height in coarse
    ]
    return max(coarse + refined)[1:]


def largest_image(family: Family) -> Image:
    """Return the costliest image, in an everyday size if one of those costs as much."""
    everyday = _EVERYDAY_SIZES if family.has_formula else ()
    sizes = (*everyday, costliest(family))
    return Image(*max(sizes, key=lambda size: family.cost(*size)[3]))
