"""The exact distribution of a dataset's lengths, without a sorted copy of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_BLOCK = 1 << 20


class Bucket(NamedTuple):
    """Rows longer than half of `up_to`, and no longer than it."""

    up_to: int
    rows: int
    tokens: int


@dataclass(frozen=True)
class LengthCounts:
    lengths: NDArray[np.int64]  # distinct, ascending
    counts: NDArray[np.int64]
    longest_row: int

    @classmethod
    def of(cls, lengths: NDArray[np.int32]) -> LengthCounts:
        blocks = [
            np.unique(lengths[start : start + _BLOCK], return_counts=True)
            for start in range(0, len(lengths), _BLOCK)
        ]
        distinct = np.unique(np.concatenate([values for values, _ in blocks])).astype(np.int64)
        counts = np.zeros_like(distinct)
        for values, block_counts in blocks:
            counts[distinct.searchsorted(values)] += block_counts
        return cls(distinct, counts, longest_row(lengths))

    @property
    def tokens(self) -> int:
        return int(self.lengths @ self.counts)

    def percentile(self, percent: int) -> int:
        """The least length that this share of the rows does not exceed."""
        rows_up_to = np.cumsum(self.counts)
        return int(self.lengths[(100 * rows_up_to).searchsorted(percent * rows_up_to[-1])])

    def histogram(self) -> list[Bucket]:
        """A bucket for each power of two from the shortest row to the longest."""
        first, last = (int(length - 1).bit_length() for length in self.lengths[[0, -1]])
        buckets = []
        for up_to in (1 << power for power in range(first, last + 1)):
            inside = (up_to // 2 < self.lengths) & (self.lengths <= up_to)
            counts = self.counts[inside]
            buckets.append(Bucket(up_to, int(counts.sum()), int(self.lengths[inside] @ counts)))
        return buckets


def longest_row(lengths: NDArray[np.int32], limit: int | None = None) -> int:
    """The first of the longest rows, among those within `limit`.

    It goes by blocks because NumPy's argmax copies a read-only array whole.
    """
    best_length, best_row = 0, 0
    for start in range(0, len(lengths), _BLOCK):
        block = lengths[start : start + _BLOCK]
        if limit is not None:
            block = block * (block <= limit)
        if (length := int(block.max())) > best_length:
            best_length, best_row = length, start + int(block.argmax())
    return best_row
