"""The part of a dataset that an epoch has yet to use, and the samples that it makes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scheduler_service.data.sampling.length_policy import BLOCK_ROWS, EpochSamples
from scheduler_service.data.sampling.splitting import Spans

RowMask = NDArray[np.bool_]

_NO_SPANS = Spans(*np.empty((3, 0), np.int64))


@dataclass(frozen=True, eq=False)
class Unused:
    """Rows that are wholly unused, and *stretches*: the unused token ranges of split rows."""

    whole: RowMask
    stretches: Spans = _NO_SPANS  # in order; none is a whole row, and none touches another

    @classmethod
    def union(cls, parts: Sequence[Unused]) -> Unused:
        """Of parts that have no row in common."""
        whole = functools.reduce(np.logical_or, (part.whole for part in parts))
        return cls(whole, _in_order(part.stretches for part in parts))

    def among(self, rows: RowMask | None) -> Unused:
        if rows is None:
            return self
        return Unused(self.whole & rows, self.stretches.where(rows[self.stretches.rows]))


class UnusedSamples:
    """What a length policy makes of `Unused`, numbered in row order like `EpochSamples`.

    The policy treats each stretch as a row of its own.
    """

    def __init__(self, epoch: EpochSamples, unused: Unused) -> None:
        self._lengths, self._limit = epoch.lengths, epoch.limit
        single, stretches = unused.whole, unused.stretches
        if epoch.policy in ("split", "drop"):
            single = single & (self._lengths <= self._limit)
        if epoch.policy == "drop":
            stretches = stretches.where(stretches.lengths <= self._limit)
        self.tokens = epoch.tokens_of(single)
        self._pieces = np.ones(len(stretches.rows), np.int64)
        self._uneven = None
        if epoch.policy == "split":
            rows = np.flatnonzero(unused.whole ^ single)
            overlong = Spans(rows, np.zeros_like(rows), self._lengths[rows].astype(np.int64))
            stretches = _in_order([stretches, overlong])
            self._pieces = -(-stretches.lengths // self._limit)
            if uneven := epoch.uneven_pieces(stretches):
                self._pieces[uneven.stretches], self._uneven = uneven.counts, uneven
        trained = stretches if epoch.policy == "split" else epoch.cut(stretches)
        self.tokens += int(trained.lengths.sum())
        self._stretches, self._splits = stretches, epoch.policy == "split"
        self.count = int(np.count_nonzero(single) + self._pieces.sum())
        self._single = np.packbits(single)  # whole rows that make one sample each

    def spans(self, samples: NDArray[np.int64]) -> Spans:
        """The tokens that each numbered sample stands for, before any truncation."""
        single_rows, firsts, pieces_before = self._tables
        begun = firsts.searchsorted(samples, side="right")  # stretches, up to each sample
        piece = samples - firsts[begun - 1] if len(firsts) else samples
        in_stretch = begun > 0
        in_stretch[in_stretch] = piece[in_stretch] < self._pieces[begun[in_stretch] - 1]

        rows, starts, lengths = np.zeros((3, len(samples)), np.int64)
        single = ~in_stretch
        rows[single] = single_rows[(samples - pieces_before[begun])[single]]
        lengths[single] = self._lengths[rows[single]]
        stretch, skipped = begun[in_stretch] - 1, piece[in_stretch] * self._limit
        rows[in_stretch] = self._stretches.rows[stretch]
        starts[in_stretch] = self._stretches.starts[stretch] + skipped
        lengths[in_stretch] = self._stretches.lengths[stretch] - skipped
        spans = Spans(rows, starts, np.minimum(lengths, self._limit) if self._splits else lengths)
        if self._uneven:
            self._uneven.correct(spans, np.flatnonzero(in_stretch), stretch, piece[in_stretch])
        return spans

    def longest_stretch(self) -> tuple[int, int] | None:
        """The length and the row of the longest sample that is not a whole row."""
        if not len(self._pieces):
            return None
        longest = self._stretches.lengths.argmax()
        length = min(int(self._stretches.lengths[longest]), self._limit)
        return length, int(self._stretches.rows[longest])

    @functools.cached_property
    def _tables(self) -> tuple[NDArray[np.integer], NDArray[np.int64], NDArray[np.int64]]:
        """The rows of one sample; each stretch's first sample; the stretches' samples before it.

        The first takes 4 bytes a row, so it is made only once a sample is asked for.
        """
        count = self.count - int(self._pieces.sum())
        rows, filled = np.empty(count, np.min_scalar_type(len(self._lengths))), 0
        for first in range(0, len(self._lengths), BLOCK_ROWS):
            bits = np.unpackbits(self._single[first // 8 : (first + BLOCK_ROWS) // 8])
            found = np.flatnonzero(bits.view(np.bool_))
            rows[filled : filled + len(found)] = first + found
            filled += len(found)
        pieces_before = np.concatenate(([0], np.cumsum(self._pieces)))
        rows_before = rows.searchsorted(self._stretches.rows.astype(rows.dtype))
        return rows, rows_before + pieces_before[:-1], pieces_before


def still_unused(
    epoch: EpochSamples, before: Unused, samples: EpochSamples | UnusedSamples, left: RowMask
) -> Unused:
    """What remains of `before`, whose `samples` were all taken except those marked in `left`.

    A truncated row is used up. A dropped one was never a sample, so it remains.
    """
    lengths, pieces = epoch.lengths, []
    if epoch.policy == "drop":
        whole = before.whole & (lengths > epoch.limit)
        pieces.append(before.stretches.where(before.stretches.lengths > epoch.limit))
    else:
        whole = np.zeros(len(lengths), np.bool_)

    def without_whole_rows(spans: Spans) -> Spans:
        is_whole = spans.lengths == lengths[spans.rows]
        whole[spans.rows[is_whole]] = True
        return spans.where(~is_whole)

    for first in range(0, len(left), BLOCK_ROWS):
        numbers = first + np.flatnonzero(left[first : first + BLOCK_ROWS])
        pieces.append(without_whole_rows(samples.spans(numbers)))
    return Unused(whole, without_whole_rows(_joined(_in_order(pieces))))


def _in_order(parts: Iterable[Spans]) -> Spans:
    spans = Spans(*map(np.concatenate, zip(_NO_SPANS, *parts, strict=True)))
    return spans.where(np.lexsort((spans.starts, spans.rows)))


def _joined(spans: Spans) -> Spans:
    """Makes one stretch of neighbouring pieces of a row."""
    if not len(spans.rows):
        return spans
    ends = spans.starts + spans.lengths
    follows = (spans.rows[1:] == spans.rows[:-1]) & (spans.starts[1:] == ends[:-1])
    firsts = np.flatnonzero(np.concatenate(([True], ~follows)))
    return Spans(spans.rows[firsts], spans.starts[firsts], np.add.reduceat(spans.lengths, firsts))
