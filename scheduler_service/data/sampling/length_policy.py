"""What becomes of rows longer than the sequence length: the samples of one epoch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler_service.data.dataset import Dataset
from scheduler_service.data.length_counts import longest_row
from scheduler_service.data.storage.index import MAX_LENGTH
from scheduler_service.errors import InputError

Overlong = Literal["error", "truncate", "split", "drop"]


class Spans(NamedTuple):
    rows: NDArray[np.int64]
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]


class EpochSamples:
    """A dataset's samples, numbered in row order. Memory grows with the overlong rows alone.

    A preference pair counts as one row here, as long as its longer side, until `sides` parts it.
    """

    def __init__(self, dataset: Dataset, seq_length: int | None, overlong: Overlong) -> None:
        self._dataset, self._lengths = dataset, dataset.lengths
        if dataset.paired:
            self._pairs = dataset.lengths.reshape(-1, 2)
            self._lengths = self._pairs.max(axis=1)
            if overlong == "split":
                raise InputError(
                    "preference pairs cannot be split; use --overlong truncate or drop"
                )
        self._limit = min(seq_length or MAX_LENGTH, MAX_LENGTH)
        self._longest_row = longest_row(self._lengths)
        self._policy = overlong if self._lengths[self._longest_row] > self._limit else None
        self.count = len(self._lengths)
        if self._policy == "error":
            raise InputError(
                f"{self._locate(self._longest_row)} has {self._lengths[self._longest_row]} "
                f"tokens, more than --seq-length {self._limit} "
                f"({np.count_nonzero(self._lengths > self._limit):,} of {self.count:,} rows do); "
                "raise --seq-length, or pass --overlong truncate, split or drop"
            )
        if self._policy == "split":
            self._prepare_split()
        elif self._policy == "drop":
            self._prepare_drop()

    def _prepare_split(self) -> None:
        self._long_rows = np.flatnonzero(self._lengths > self._limit)
        extra_samples = (self._lengths[self._long_rows] - 1) // self._limit
        self._first_samples = np.cumsum(extra_samples, dtype=np.int64)
        self.count += int(self._first_samples[-1])
        self._first_samples -= extra_samples
        self._first_samples += self._long_rows

    def _prepare_drop(self) -> None:
        dropped = np.flatnonzero(self._lengths > self._limit)
        self.count -= len(dropped)
        if self.count == 0:
            raise InputError(
                f"--overlong drop leaves no usable rows: the shortest, "
                f"{self._locate(int(self._lengths.argmin()))}, has {self._lengths.min()} "
                f"tokens and --seq-length is {self._limit}; raise it, or truncate or split"
            )
        self._longest_row = longest_row(self._lengths, self._limit)
        self._dropped_tokens = np.zeros(len(dropped) + 1, np.int64)
        tokens = (
            self._pairs[dropped].sum(axis=1) if self._dataset.paired else self._lengths[dropped]
        )
        np.cumsum(tokens, out=self._dropped_tokens[1:])
        dropped -= np.arange(len(dropped))
        self._kept_before_drop = dropped

    def spans(self, samples: NDArray[np.int64]) -> Spans:
        """The tokens that each numbered sample stands for."""
        rows, starts = samples, np.zeros_like(samples)
        if self._policy == "drop":
            rows = samples + np.searchsorted(self._kept_before_drop, samples, side="right")
        elif self._policy == "split":
            # Count on from the last split row that begins at or before each sample.
            last = np.maximum(np.searchsorted(self._first_samples, samples, side="right") - 1, 0)
            beyond = samples - self._first_samples[last]
            pieces = np.clip(beyond, 0, (self._lengths[self._long_rows[last]] - 1) // self._limit)
            rows = self._long_rows[last] + beyond - pieces
            starts = np.where(beyond == pieces, pieces * self._limit, 0)
        return Spans(rows, starts, np.minimum(self._lengths[rows] - starts, self._limit))

    def sides(self, spans: Spans) -> Spans:
        """Of pairs, the chosen and the rejected sample of each in turn; else the spans as given."""
        if not self._dataset.paired:
            return spans
        rows = (2 * spans.rows[:, None] + np.arange(2)).reshape(-1)
        lengths = np.minimum(self._dataset.lengths[rows], self._limit, dtype=np.int64)
        return Spans(rows, np.zeros_like(rows), lengths)

    def truncated_tokens(self, spans: Spans) -> int:
        if self._policy != "truncate":
            return 0
        return int((self._dataset.lengths[spans.rows] - spans.lengths).sum())

    def split_rows(self, spans: Spans) -> int:
        """A split row counts where its first piece is."""
        if self._policy != "split":
            return 0
        return int(((spans.starts == 0) & (self._lengths[spans.rows] > self._limit)).sum())

    def dropped_before(self, position: int) -> tuple[int, int]:
        """Rows and tokens dropped before a position in the series of epochs.

        Dropped rows have no place in the order, so each epoch's are spread evenly over it.
        """
        if self._policy != "drop":
            return 0, 0
        per_epoch = len(self._kept_before_drop)
        rows = -(-position * per_epoch // self.count)
        epochs, rest = divmod(rows, per_epoch)
        rows *= 1 + self._dataset.paired
        return rows, epochs * int(self._dropped_tokens[-1]) + int(self._dropped_tokens[rest])

    def longest(self) -> tuple[int, str]:
        row = self._longest_row
        return min(int(self._lengths[row]), self._limit), self._locate(row)

    def pairs_above(self, tokens: int) -> Iterator[tuple[NDArray[np.int64], str]]:
        samples = self.sides(self.spans(np.arange(self.count)))
        pairs = samples.lengths.reshape(-1, 2)
        above = np.flatnonzero(pairs.sum(axis=1) > tokens)
        above = above[np.unique(pairs[above], axis=0, return_index=True)[1]]
        for pair in above[np.argsort(-pairs[above].sum(axis=1), kind="stable")]:
            yield pairs[pair], self._dataset.locate(int(samples.rows[2 * pair]))

    def _locate(self, row: int) -> str:
        if self._dataset.paired:
            row = 2 * row + int(self._pairs[row].argmax())
        return self._dataset.locate(row)
