"""The order of samples: a shuffle for each epoch, and a blend of datasets. Neither is stored.

Checkpoints hold only positions, so the order for a seed must never change. Everything here is
64-bit integer arithmetic, which is the same on every machine and in every release of NumPy.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler_service.errors import InputError

_MAX_DENOMINATOR = 2**31  # keeps the arithmetic on a range of positions inside int64
SMALLEST_SHARE = 1e-9  # of the largest weight, for each series of a blend
_ROUNDS = 8
_MIN_SIDE = 4  # a network over fewer values favours some orders
_GOLDEN = 0x9E3779B97F4A7C15
_BLOCK = 1 << 14  # keeps the temporaries in the processor's cache


def mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer, in place: each input bit flips about half of the output bits."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values


def shuffled(
    positions: NDArray[np.int64], size: int, seed: int, stream: int | str
) -> NDArray[np.int64]:
    """The item, of `size`, at each position of an endless series of shuffled epochs.

    `stream` gives each dataset of a blend an order of its own.
    """
    digest = hashlib.sha256(f"{seed},{stream}".encode()).digest()
    key = np.uint64(int.from_bytes(digest[:8], "little"))
    side = max(math.isqrt(size - 1) + 1, _MIN_SIDE)
    items = np.empty(len(positions), np.int64)
    for start in range(0, len(positions), _BLOCK):
        epochs, values = np.divmod(positions[start : start + _BLOCK].astype(np.uint64), size)
        keys = mix(epochs * np.uint64(_GOLDEN) + key)
        values = _feistel(values, keys, side)
        # Applying a permutation until the value is back in range permutes that range.
        outside = np.flatnonzero(values >= size)
        while len(outside):
            values[outside] = _feistel(values[outside], keys[outside], side)
            outside = outside[values[outside] >= size]
        items[start : start + _BLOCK] = values
    return items


def _feistel(values: NDArray[np.uint64], keys: NDArray[np.uint64], side: int) -> NDArray[np.uint64]:
    """A keyed permutation of the cells of a `side` by `side` square."""
    modulus, half = np.uint64(side), np.uint64(32)
    left, right = np.divmod(values, modulus)
    for round_number in range(_ROUNDS):
        step = mix((right + np.uint64(round_number << 32)) * np.uint64(_GOLDEN) + keys)
        left += (step >> half) * modulus >> half
        # This is left % modulus: below the modulus, the unsigned difference wraps to a huge value.
        left, right = right, np.minimum(left, left - modulus)
    result: NDArray[np.uint64] = left * modulus + right
    return result


class Draw(NamedTuple):
    """One source's part of a range of the blend: its samples from `first` on go to `offsets`."""

    source: int
    first: int
    offsets: NDArray[np.int64]


def exact_weights(weights: Sequence[float]) -> list[Fraction]:
    """The weights as decimal fractions, so 0.1 is one tenth. Refuses any that cannot be blended."""
    for weight in weights:
        if not (math.isfinite(weight) and weight > 0):
            raise InputError(f"a blend weight is {weight}; weights must be positive and finite")
    if min(weights) / max(weights) < SMALLEST_SHARE * len(weights):
        raise InputError(
            f"the blend weight {min(weights)} is too small beside {max(weights)} to ever be "
            "drawn; raise it, or leave that dataset out"
        )
    return [Fraction(repr(float(weight))) for weight in weights]


class Blend:
    """Which series each position draws from, where weights are shares of the samples.

    The series are the leaves of a binary tree. Of the first n positions that reach a node (a
    *fork*), the left child gets its share of n, rounded. So every count is a formula in n, and none
    strays from its weight by more than half a sample for each level of the tree.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        self._weights = exact_weights(weights)
        self._shares: dict[tuple[int, int], Fraction] = {}

    def draws(self, start: int, stop: int) -> Iterator[Draw]:
        """The draws that fill positions `start` to `stop`."""
        return self._divide(0, len(self._weights), start, np.arange(stop - start))

    def counts(self, position: int) -> list[int]:
        """How many samples each series gives before a position."""
        return list(self._count(0, len(self._weights), position))

    def _divide(
        self, low: int, high: int, first: int, offsets: NDArray[np.int64]
    ) -> Iterator[Draw]:
        if len(offsets) == 0:
            return
        if high - low == 1:
            yield Draw(low, first, offsets)
            return
        middle, share, whole = self._fork(low, high)
        first_left, rest = divmod(first * share + whole // 2, whole)
        goes_left = np.diff((rest + share * np.arange(len(offsets) + 1)) // whole) > 0
        yield from self._divide(low, middle, first_left, offsets[goes_left])
        yield from self._divide(middle, high, first - first_left, offsets[~goes_left])

    def _count(self, low: int, high: int, samples: int) -> Iterator[int]:
        if high - low == 1:
            yield samples
            return
        middle, share, whole = self._fork(low, high)
        left = (samples * share + whole // 2) // whole
        yield from self._count(low, middle, left)
        yield from self._count(middle, high, samples - left)

    def _fork(self, low: int, high: int) -> tuple[int, int, int]:
        """Where these series are halved, and the left half's share as a ratio."""
        middle = (low + high) // 2
        if (low, high) not in self._shares:
            exact = Fraction(sum(self._weights[low:middle]), sum(self._weights[low:high]))
            self._shares[low, high] = exact.limit_denominator(_MAX_DENOMINATOR)
        return middle, *self._shares[low, high].as_integer_ratio()
