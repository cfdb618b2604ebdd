"""Which dataset each position of a weighted blend draws from.

The datasets are halved again and again. Of the first n positions that reach a fork, the left side
gets its share of n, rounded. So every count is a formula in n: there is nothing to store or replay,
and no count strays from its weight by more than half a sample per fork above it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler_service.errors import InputError

_MAX_DENOMINATOR = 2**31  # keeps the arithmetic on a stretch of positions inside int64


class Draw(NamedTuple):
    """A dataset's samples from `first` on fill these `places` of a stretch of the blend."""

    dataset: int
    first: int
    places: NDArray[np.int64]


class Blend:
    def __init__(self, weights: Sequence[float]) -> None:
        for weight in weights:
            if not (math.isfinite(weight) and weight > 0):
                raise InputError(f"a blend weight is {weight}; weights must be positive and finite")
        if min(weights) / max(weights) < 1e-9 * len(weights):
            raise InputError(
                f"the blend weight {min(weights)} is too small beside {max(weights)} to ever be "
                "drawn; raise it, or leave that dataset out"
            )
        # Through its decimal spelling, 0.1 is one tenth.
        self._weights = [Fraction(repr(float(weight))) for weight in weights]
        self._shares: dict[tuple[int, int], Fraction] = {}

    def draws(self, start: int, stop: int) -> Iterator[Draw]:
        """The draws that fill positions `start` to `stop`."""
        return self._divide(0, len(self._weights), start, np.arange(stop - start))

    def _divide(self, low: int, high: int, first: int, places: NDArray[np.int64]) -> Iterator[Draw]:
        if len(places) == 0:
            return
        if high - low == 1:
            yield Draw(low, first, places)
            return
        middle = (low + high) // 2
        if (low, high) not in self._shares:
            exact = Fraction(sum(self._weights[low:middle]), sum(self._weights[low:high]))
            self._shares[low, high] = exact.limit_denominator(_MAX_DENOMINATOR)
        share, whole = self._shares[low, high].as_integer_ratio()
        first_left, rest = divmod(first * share + whole // 2, whole)
        goes_left = np.diff((rest + share * np.arange(len(places) + 1)) // whole) > 0
        yield from self._divide(low, middle, first_left, places[goes_left])
        yield from self._divide(middle, high, first - first_left, places[~goes_left])
