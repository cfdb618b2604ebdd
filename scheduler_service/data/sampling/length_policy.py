"""What becomes of rows longer than the sequence length: the samples of one epoch."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from scheduler_service.data.dataset import Dataset
from scheduler_service.data.length_counts import longest_row
from scheduler_service.data.sampling.splitting import Spans, UnevenPieces, first_lengths
from scheduler_service.data.storage.index import MAX_LENGTH
from scheduler_service.errors import InputError

Overlong = Literal["error", "truncate", "split", "drop"]

BLOCK_ROWS = 1 << 20  # work on all rows goes by blocks, to keep its temporaries small


class EpochSamples:
    """A dataset's samples, numbered in row order. Memory grows with the overlong rows alone.

    A preference pair counts as one row here, as long as its longer side, until `cut` splits it. A
    cut that would fall inside an image is made before that image.

    Attributes:
        policy: None if no row is above the limit.
    """

    def __init__(self, dataset: Dataset, seq_length: int | None, overlong: Overlong) -> None:
        self._dataset, self.lengths, self.paired = dataset, dataset.lengths, dataset.paired
        if dataset.paired:
            self._pairs = dataset.lengths.reshape(-1, 2)
            self.lengths = self._pairs.max(axis=1)
            if overlong == "split":
                raise InputError(
                    "preference pairs cannot be split; use --overlong truncate or drop"
                )
        self.limit = min(seq_length or MAX_LENGTH, MAX_LENGTH)
        self._longest_row = longest_row(self.lengths)
        self.longest_row_length = int(self.lengths[self._longest_row])
        self.policy = overlong if self.longest_row_length > self.limit else None
        self.count = len(self.lengths)
        if self.policy == "error":
            raise InputError(
                f"{self._locate(self._longest_row)} has {self.lengths[self._longest_row]} "
                f"tokens, more than --seq-length {self.limit} "
                f"({np.count_nonzero(self.lengths > self.limit):,} of {self.count:,} rows do); "
                "raise --seq-length, or pass --overlong truncate, split or drop"
            )
        self._shortened = Spans(*np.empty((3, 0), np.int64))  # what truncation loses to images
        if self.policy == "truncate" and dataset.visual_index:
            rows = dataset.visual_index.rows()
            whole = self._whole(rows[self.lengths[rows] > self.limit])
            kept = first_lengths(dataset, whole, self.limit)
            self._shortened = Spans(whole.rows, kept, self.limit - kept)
        elif self.policy == "split":
            self._prepare_split()
        elif self.policy == "drop":
            self._prepare_drop()

    def _prepare_split(self) -> None:
        self._long_rows = np.flatnonzero(self.lengths > self.limit)
        extra_samples = (self.lengths[self._long_rows] - 1) // self.limit
        self._uneven = None
        if self._dataset.visual_index:
            self._uneven = UnevenPieces(self._dataset, self._whole(self._long_rows), self.limit)
            extra_samples[self._uneven.stretches] = self._uneven.counts - 1
        self._extra_samples = extra_samples
        self._first_samples = np.cumsum(extra_samples, dtype=np.int64)
        self.count += int(self._first_samples[-1])
        self._first_samples -= extra_samples
        self._first_samples += self._long_rows

    def _prepare_drop(self) -> None:
        dropped = np.flatnonzero(self.lengths > self.limit)
        self.count -= len(dropped)
        if self.count == 0:
            raise InputError(
                f"--overlong drop leaves no usable rows: the shortest, "
                f"{self._locate(int(self.lengths.argmin()))}, has {self.lengths.min()} "
                f"tokens and --seq-length is {self.limit}; raise it, or truncate or split"
            )
        self._longest_row = longest_row(self.lengths, self.limit)
        self._dropped_tokens = np.zeros(len(dropped) + 1, np.int64)
        tokens = self._pairs[dropped].sum(axis=1) if self.paired else self.lengths[dropped]
        np.cumsum(tokens, out=self._dropped_tokens[1:])
        dropped -= np.arange(len(dropped))
        self._kept_before_drop = dropped

    def uneven_pieces(self, stretches: Spans) -> UnevenPieces | None:
        """How the stretches with images are split; None if the dataset has no images."""
        has_images = self._dataset.visual_index is not None
        return UnevenPieces(self._dataset, stretches, self.limit) if has_images else None

    def spans(self, samples: NDArray[np.int64]) -> Spans:
        """The tokens that each numbered sample stands for, before any truncation."""
        rows, starts = samples, np.zeros_like(samples)
        if self.policy == "drop":
            rows = samples + np.searchsorted(self._kept_before_drop, samples, side="right")
        elif self.policy == "split":
            # Count on from the last split row that begins at or before each sample.
            last = np.maximum(np.searchsorted(self._first_samples, samples, side="right") - 1, 0)
            beyond = samples - self._first_samples[last]
            pieces = np.clip(beyond, 0, self._extra_samples[last])
            rows = self._long_rows[last] + beyond - pieces
            starts = np.where(beyond == pieces, pieces * self.limit, 0)
            spans = Spans(rows, starts, np.minimum(self.lengths[rows] - starts, self.limit))
            if self._uneven:
                split = np.flatnonzero(beyond == pieces)
                self._uneven.correct(spans, split, last[split], pieces[split])
            return spans
        return Spans(rows, starts, self.lengths[rows].astype(np.int64))

    def cut(self, spans: Spans) -> Spans:
        """The samples to train on: truncated, and for each pair its chosen and its rejected one."""
        if not self.paired:
            return spans._replace(lengths=first_lengths(self._dataset, spans, self.limit))
        rows = (2 * spans.rows[:, None] + np.arange(2)).reshape(-1)
        lengths = np.minimum(self._dataset.lengths[rows], self.limit, dtype=np.int64)
        return Spans(rows, np.zeros_like(rows), lengths)

    def truncated_tokens(self, spans: Spans) -> int:
        if self.policy != "truncate":
            return 0
        lengths = self._pairs[spans.rows] if self.paired else spans.lengths
        return int(lengths.sum(dtype=np.int64) - self.cut(spans).lengths.sum())

    @functools.cached_property
    def tokens(self) -> int:
        """The tokens that one epoch trains on."""
        if self.policy == "split":
            return int(self.lengths.sum(dtype=np.int64))
        return self.tokens_of(self.lengths <= self.limit if self.policy == "drop" else None)

    def tokens_of(self, rows: NDArray[np.bool_] | None) -> int:
        """The tokens of the marked rows, or of all, up to the limit in each."""
        sides, total = self._dataset.lengths.reshape(len(self.lengths), -1), 0
        for first in range(0, len(sides), BLOCK_ROWS):
            block = np.minimum(sides[first : first + BLOCK_ROWS], self.limit)
            if rows is not None:
                block *= rows[first : first + BLOCK_ROWS, None]
            total += int(block.sum(dtype=np.int64))
        lost = (
            self._shortened if rows is None else self._shortened.where(rows[self._shortened.rows])
        )
        return total - int(lost.lengths.sum())

    def split_rows(self, spans: Spans) -> int:
        """A split row counts where its first piece is."""
        if self.policy != "split":
            return 0
        return int(((spans.starts == 0) & (self.lengths[spans.rows] > self.limit)).sum())

    def dropped_before(self, position: int) -> tuple[int, int]:
        """Rows and tokens dropped before a position in the series of epochs.

        Dropped rows have no position in the order, so each epoch's are spread evenly over it.
        """
        if self.policy != "drop":
            return 0, 0
        per_epoch = len(self._kept_before_drop)
        rows = -(-position * per_epoch // self.count)
        epochs, rest = divmod(rows, per_epoch)
        rows *= 1 + self.paired
        return rows, epochs * int(self._dropped_tokens[-1]) + int(self._dropped_tokens[rest])

    def longest(self) -> tuple[int, str]:
        row = self._longest_row
        return min(int(self.lengths[row]), self.limit), self._locate(row)

    def pairs_above(self, tokens: int) -> Iterator[tuple[NDArray[np.int64], str]]:
        samples = self.cut(self.spans(np.arange(self.count)))
        pairs = samples.lengths.reshape(-1, 2)
        above = np.flatnonzero(pairs.sum(axis=1) > tokens)
        above = above[np.unique(pairs[above], axis=0, return_index=True)[1]]
        for pair in above[np.argsort(-pairs[above].sum(axis=1), kind="stable")]:
            yield pairs[pair], self._dataset.locate(int(samples.rows[2 * pair]))

    def with_images(self) -> Iterator[Spans]:
        """The samples of the rows that have images, a block at a time."""
        if (index := self._dataset.visual_index) is None:
            return
        rows = index.rows()
        for first in range(0, self.count, BLOCK_ROWS):
            spans = self.spans(np.arange(first, min(first + BLOCK_ROWS, self.count)))
            yield self.cut(spans.where(np.isin(spans.rows, rows, kind="table")))

    def _whole(self, rows: NDArray[np.int64]) -> Spans:
        return Spans(rows, np.zeros_like(rows), self.lengths[rows].astype(np.int64))

    def _locate(self, row: int) -> str:
        if self.paired:
            row = 2 * row + int(self._pairs[row].argmax())
        return self._dataset.locate(row)
