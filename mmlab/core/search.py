"""Binary search for the edge between the values that work and those that do not."""

from bisect import bisect_left
from collections.abc import Callable, Sequence


def smallest_that_works(values: Sequence[int], works: Callable[[int], bool]) -> int | None:
    """Return the first of the rising values that works, given that all later ones work too."""
    index = bisect_left(values, True, key=works)
    return values[index] if index < len(values) else None


def largest_that_works(values: Sequence[int], works: Callable[[int], bool]) -> int | None:
    """Return the last of the rising values that works, given that all earlier ones work too."""
    index = bisect_left(values, True, key=lambda value: not works(value))
    return values[index - 1] if index else None
