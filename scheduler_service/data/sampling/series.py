"""One dataset's samples in the order of one stage, which carries on where earlier stages stopped.

Shuffles run over samples, and what a sample is depends on the length limit. So a position in one
stage's order means nothing in another's. A stage therefore replays the earlier ones to find the
tokens that they left unused. It first shuffles the samples that those make, which ends the epoch,
and then goes on with whole epochs. A stage that has the same samples and seed as the one before
needs none of that, and simply reads on in the same order.
"""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scheduler_service.data.dataset import Dataset
from scheduler_service.data.sampling.length_policy import BLOCK_ROWS, EpochSamples
from scheduler_service.data.sampling.order import shuffled
from scheduler_service.data.sampling.splitting import Spans
from scheduler_service.data.sampling.stage import DatasetCursor, Taken
from scheduler_service.data.sampling.unused import RowMask, Unused, UnusedSamples, still_unused
from scheduler_service.data.storage.cache import Cache
from scheduler_service.data.storage.index import INDEX_VERSION

_CACHED_SAMPLES = 1 << 16  # fewer are as quick to replay as to load


@dataclass(frozen=True, eq=False)
class Series:
    """An endless series: the `rest` of an epoch, if one was begun, and then whole epochs.

    Positions count from the stage's start, which is `offset` samples into the series.
    """

    policy: EpochSamples
    epoch: EpochSamples | UnusedSamples  # of the whole dataset, or of its long or its short rows
    rest: UnusedSamples | None
    seed: int | None  # None keeps the files' order
    stream: str
    offset: int = 0
    epochs_before: float = 0.0  # where the series begins

    @property
    def rest_count(self) -> int:
        return self.rest.count if self.rest else 0

    def spans(self, start: int, stop: int) -> Spans:
        """The samples at these positions, before `policy.cut`."""
        positions = self.offset + start + np.arange(stop - start)
        in_rest = min(max(self.rest_count - self.offset - start, 0), stop - start)
        parts = []
        if self.rest and in_rest:
            parts.append(self.rest.spans(self._samples(self.rest, positions[:in_rest])))
        if in_rest < stop - start or not parts:
            later = positions[in_rest:] - self.rest_count
            parts.append(self.epoch.spans(self._samples(self.epoch, later)))
        return Spans(*map(np.concatenate, zip(*parts, strict=True))) if parts[1:] else parts[0]

    def lengths(self, start: int, stop: int) -> NDArray[np.int64]:
        """The tokens of each sample at these positions, or of each pair."""
        lengths = self.policy.cut(self.spans(start, stop)).lengths
        return lengths.reshape(stop - start, -1).sum(axis=1) if self.policy.paired else lengths

    def epochs(self, position: int) -> float:
        """Passes over the rows since the run began. It is whole where an epoch ends."""
        position, before = self.offset + position, self.epochs_before
        if position == 0:
            return before
        end_of_rest = math.floor(before) + 1 if self.rest else math.ceil(before)
        if position < self.rest_count:
            return before + (end_of_rest - before) * position / self.rest_count
        return end_of_rest + (position - self.rest_count) / self.epoch.count

    def expected_tokens(self, position: int) -> int:
        """Those before a position, if every sample had its epoch's mean length."""
        return self._expected_tokens(self.offset + position) - self._expected_tokens(self.offset)

    def unused(self, before: Unused, rows: RowMask | None) -> Unused:
        """What is still unused of `rows` after `offset` samples, if `before` was unused at 0."""
        if self.offset == 0 or self.epoch.count == 0:
            return before
        samples: EpochSamples | UnusedSamples
        if self.rest and self.offset < self.rest_count:
            samples, first, taken = self.rest, 0, self.offset
        else:
            before = Unused(np.ones(len(before.whole), np.bool_) if rows is None else rows)
            samples, position = self.epoch, self.offset - self.rest_count
            taken = position % samples.count
            first = position - taken
        if taken == 0:
            return before
        # Shuffling takes the time, so list the taken samples or the others, whichever are fewer.
        few_taken = 2 * taken < samples.count
        start, stop = (
            (first, first + taken) if few_taken else (first + taken, first + samples.count)
        )
        left = np.full(samples.count, few_taken)
        for block in range(start, stop, BLOCK_ROWS):
            positions = np.arange(block, min(block + BLOCK_ROWS, stop))
            left[self._samples(samples, positions)] = not few_taken
        return still_unused(self.policy, before, samples, left)

    def _samples(
        self, among: EpochSamples | UnusedSamples, positions: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        if self.seed is None:
            return positions % among.count
        stream = f"{self.stream}/rest" if among is self.rest else self.stream
        return shuffled(positions, among.count, self.seed, stream)

    def _expected_tokens(self, position: int) -> int:
        if self.rest and position < self.rest_count:
            return self.rest.tokens * position // self.rest.count
        later = self.epoch.tokens * (position - self.rest_count) // self.epoch.count
        return later + (self.rest.tokens if self.rest else 0)


@dataclass(frozen=True)
class _Start:
    """Where a dataset stood when its order last changed."""

    unused: Unused | None = None  # None if no row has been used
    epochs: tuple[float, ...] = (0.0,)  # of all rows, or of the short and of the long ones

    def to_bytes(self) -> bytes:
        assert self.unused is not None  # as a stage was replayed
        file, (whole, stretches) = io.BytesIO(), (self.unused.whole, self.unused.stretches)
        np.savez(file, whole=np.packbits(whole), stretches=stretches, epochs=self.epochs)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes, rows: int) -> _Start:
        with np.load(io.BytesIO(content)) as saved:
            whole = np.unpackbits(saved["whole"], count=rows).view(np.bool_)
            return cls(Unused(whole, Spans(*saved["stretches"])), tuple(saved["epochs"].tolist()))


class DatasetSeries:
    """A dataset's order in one stage. `settings` is that stage's `Taken`, with counts of 0.

    Attributes:
        parts: The series of its rows. Where long rows have a weight of their own, there are two,
            the short rows' and the long rows', and each goes through its own epochs.
    """

    def __init__(
        self,
        dataset: Dataset,
        policy: EpochSamples,
        settings: Taken,
        cursor: DatasetCursor,
        cache: Callable[[], Cache],
    ) -> None:
        self._dataset, self.policy, self._cache = dataset, policy, cache
        self._stream = cursor.stream
        *earlier, current = self._orders([*cursor.taken, settings])
        start = self._start_after(earlier)
        self.parts = [
            self._series(policy, current, start, len(earlier), rows, part)
            for part, rows in enumerate(self._row_masks(current))
        ]

    def longest(self) -> tuple[int, str]:
        """Under `drop`, what is left of an overlong row can be longer than any row that fits."""
        length, where = self.policy.longest()
        for part in self.parts:
            if part.rest and (found := part.rest.longest_stretch()) and found[0] > length:
                length, where = found[0], self._dataset.locate(found[1])
        return length, where

    def _orders(self, stages: Sequence[Taken]) -> list[Taken]:
        """Merges consecutive stages that shuffle alike, ignoring settings that have no effect."""
        lengths, longest = self.policy.lengths, self.policy.longest_row_length
        orders: list[Taken] = []
        for stage in stages:
            if stage.overlong not in ("split", "drop") or longest <= (stage.seq_length or longest):
                stage = replace(stage, overlong="truncate", seq_length=None)
            if not stage.shuffle:
                stage = replace(stage, seed=0)
            above = stage.long_rows_above
            if above is not None and not int(lengths.min()) <= above < longest:
                stage = replace(stage, long_rows_above=None)
            if stage.long_rows_above is None:
                stage = replace(stage, samples=stage.samples + stage.long_samples, long_samples=0)
            if orders and _settings(orders[-1]) == _settings(stage):
                last = orders.pop()
                samples, long = last.samples + stage.samples, last.long_samples + stage.long_samples
                stage = replace(stage, samples=samples, long_samples=long)
            orders.append(stage)
        return orders

    def _row_masks(self, order: Taken) -> list[RowMask | None]:
        if order.long_rows_above is None:
            return [None]
        is_long = self.policy.lengths > order.long_rows_above
        return [~is_long, is_long]

    def _series(
        self,
        policy: EpochSamples,
        order: Taken,
        start: _Start,
        number: int,
        rows: RowMask | None,
        part: int,
    ) -> Series:
        rest = None
        if start.unused is not None:
            unused = start.unused.among(rows)
            all_rows = len(unused.whole) if rows is None else np.count_nonzero(rows)
            if np.count_nonzero(unused.whole) < all_rows:
                rest = UnusedSamples(policy, unused)
        # The first order of all rows is keyed by the dataset's number alone, as in every release.
        stream = str(self._stream) + (f"/{number}" if number else "")
        return Series(
            policy,
            epoch=policy if rows is None else UnusedSamples(policy, Unused(rows)),
            rest=rest,
            seed=int(order.seed) if order.shuffle else None,
            stream=stream if rows is None else f"{stream}/{('short', 'long')[part]}",
            offset=(order.samples, order.long_samples)[part],
            epochs_before=start.epochs[-1 if part else 0],
        )

    def _start_after(self, orders: Sequence[Taken]) -> _Start:
        """Replays the orders, from the last one whose outcome is in the cache."""
        start, done = _Start(), 0
        cache = self._cache() if orders and self.policy.count >= _CACHED_SAMPLES else None

        def entry(cache: Cache, replayed: int) -> Path:
            data = INDEX_VERSION, self._dataset.ref.fingerprint, self._stream
            return cache.entry("stages", repr((data, orders[:replayed])))

        for replayed in range(len(orders), 0, -1):
            if cache and (content := cache.load(entry(cache, replayed))):
                start, done = _Start.from_bytes(content, len(self.policy.lengths)), replayed
                break
        for number in range(done, len(orders)):
            start = self._replay(orders[number], start, number)
            if cache:
                cache.save(entry(cache, number + 1), start.to_bytes())
        return start

    def _replay(self, order: Taken, start: _Start, number: int) -> _Start:
        policy = EpochSamples(self._dataset, order.seq_length, order.overlong)
        before = start.unused or Unused(np.ones(len(policy.lengths), np.bool_))
        parts, epochs = [], []
        for part, rows in enumerate(self._row_masks(order)):
            series = self._series(policy, order, start, number, rows, part)
            parts.append(series.unused(before.among(rows), rows))
            epochs.append(series.epochs(0) if series.epoch.count else series.epochs_before)
        return _Start(Unused.union(parts), tuple(epochs))


def _settings(stage: Taken) -> Taken:
    return replace(stage, samples=0, long_samples=0)
