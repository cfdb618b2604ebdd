"""A blend whose weights are shares of the tokens.

This is weighted fair queueing. Each series has a virtual clock: the tokens that it has given,
divided by its weight. Samples are taken in the order of the virtual times of their midpoints, so a
series that has just given a long sample waits while the others catch up.

A true count of the tokens before a far position would have to shuffle everything up to it. So a
clock assumes that each block of an epoch has samples of the epoch's mean length, and spreads that
time over the block's samples by their true lengths. A seek then shuffles one block. The clock is
exact if the epoch is a single block, and otherwise at the end of every epoch.

Checkpoints depend on this order, so neither it nor the constants here may ever change.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler_service.data.sampling.order import Draw, exact_weights
from scheduler_service.data.sampling.series import Series

_BLOCK = 1 << 16
_SMALLEST_BLOCK = 1 << 12  # short epochs are taken several at a time, for speed
_TICKS = 1 << 20  # the common time base: ticks for half a token of the heaviest series
_SLACK = 256  # a seek stops bisecting once it is within this many samples


class _Block(NamedTuple):
    """Samples `first` to `stop` of a series, and the clock at both ends, in tokens."""

    first: int
    stop: int
    begins: int
    ends: int


class _Period(NamedTuple):
    """The rest of an epoch, or a few whole ones."""

    first: int
    samples: int
    begins: int
    tokens: int

    def block(self, sample: int) -> _Block:
        """The block that holds the period's nth sample."""
        start = sample - sample % _BLOCK
        stop = min(start + _BLOCK, self.samples)
        begins, ends = (self.begins + self.tokens * n // self.samples for n in (start, stop))
        return _Block(self.first + start, self.first + stop, begins, ends)


class _Clock:
    """Times are in half tokens and positions in samples, both from the stage's start."""

    def __init__(self, series: Series) -> None:
        self._series = series
        self._rest = _Period(0, series.rest_count, 0, series.rest.tokens if series.rest else 0)
        epochs = max(_SMALLEST_BLOCK // series.epoch.count, 1)
        self._count, self._tokens = epochs * series.epoch.count, epochs * series.epoch.tokens
        self._edges = functools.lru_cache(3)(self._shuffle)
        self._origin = 0
        if series.offset:
            block = self._block_of(series.offset)
            self._origin = block.begins + int(self._edges(block)[0][series.offset - block.first])

    def expected_before(self, time: int) -> int:
        """About `samples_before`, with no shuffling."""
        return self._nominal(self._origin + time // 2)[1] - self._series.offset

    def samples_before(self, time: int) -> int:
        """How many have their middle before a time."""
        period, sample = self._nominal(self._origin + time // 2)
        block = period.block(sample - period.first)
        within = self._edges(block)[1].searchsorted(time + 2 * (self._origin - block.begins))
        return max(block.first + int(within) - self._series.offset, 0)

    def middles(self, start: int, stop: int) -> Iterator[tuple[int, NDArray[np.int64]]]:
        """For each block of these samples: the time of the first, and of each after the first."""
        start, stop = start + self._series.offset, stop + self._series.offset
        while start < stop:
            block = self._block_of(start)
            middles = self._edges(block)[1][start - block.first : stop - block.first]
            yield 2 * (block.begins - self._origin) + int(middles[0]), middles - middles[0]
            start = block.stop

    def _period(self, number: int) -> _Period:
        first, begins = self._rest.samples + number * self._count, number * self._tokens
        return _Period(first, self._count, self._rest.tokens + begins, self._tokens)

    def _block_of(self, sample: int) -> _Block:
        later = sample - self._rest.samples
        period = self._rest if later < 0 else self._period(later // self._count)
        return period.block(sample - period.first)

    def _nominal(self, token: int) -> tuple[_Period, int]:
        """The last sample to begin at or before a token, if all had the mean length."""
        later = token - self._rest.tokens
        period = self._rest if later < 0 else self._period(later // self._tokens)
        return period, period.first + (
            (token - period.begins + 1) * period.samples - 1
        ) // period.tokens

    def _shuffle(self, block: _Block) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """From the block's beginning: its samples' starts in tokens, and their middles' times."""
        offset = self._series.offset
        lengths = self._series.lengths(block.first - offset, block.stop - offset)
        edges = np.concatenate(([0], np.cumsum(lengths)))
        # One IEEE division and one product, which give the same bits on every machine.
        edges = (edges * ((block.ends - block.begins) / int(edges[-1]))).astype(np.int64)
        np.minimum(edges, block.ends - block.begins - 1, out=edges)
        edges[-1] = block.ends - block.begins
        return edges, edges[:-1] + edges[1:]


class TokenBlend:
    """Which series each position draws from. It has the methods of `Blend`."""

    def __init__(self, weights: Sequence[float], series: Sequence[Series]) -> None:
        exact = exact_weights(weights)
        heaviest = max(exact)
        self._rates = [round(_TICKS * heaviest / weight) for weight in exact]
        self._clocks = [_Clock(each) for each in series]

    def draws(self, start: int, stop: int) -> Iterator[Draw]:
        """The draws that fill positions `start` to `stop`."""
        counts, sources = self._between(start, stop)
        offsets = np.argsort(sources, kind="stable")
        ends = np.cumsum(np.bincount(sources, minlength=len(counts)))
        for source, own in enumerate(np.split(offsets, ends[:-1])):
            if len(own):
                yield Draw(source, counts[source], own)

    def counts(self, position: int) -> list[int]:
        """How many samples each series gives before a position."""
        return self._between(position, position)[0]

    def _between(self, start: int, stop: int) -> tuple[list[int], NDArray[np.int64]]:
        """The counts at `start`, and the series of each position from there to `stop`."""
        begins, ends = self._ticks_around(start)
        if stop > start:
            ends = self._ticks_around(stop)[1]
        firsts, stops = self._counts_at(begins), self._counts_at(ends)
        kind = np.int64 if ends - begins < 2**62 else object
        ticks = [np.empty(0, kind)]
        for clock, rate, *samples in zip(self._clocks, self._rates, firsts, stops, strict=True):
            for time, after in clock.middles(*samples):
                ticks.append(after.astype(kind) * rate + (time * rate - begins))
        sources = np.repeat(np.arange(len(firsts)), np.subtract(stops, firsts))
        sources = sources[np.argsort(np.concatenate(ticks), kind="stable")]
        early = start - sum(firsts)
        counts = np.bincount(sources[:early], minlength=len(firsts)) + firsts
        return counts.tolist(), sources[early : early + stop - start]

    def _counts_at(self, tick: int) -> list[int]:
        pairs = zip(self._clocks, self._rates, strict=True)
        return [clock.samples_before(-(-tick // rate)) for clock, rate in pairs]

    def _ticks_around(self, position: int) -> tuple[int, int]:
        """A tick with at most `position` samples before it, and a near one with more."""
        pairs = list(zip(self._clocks, self._rates, strict=True))

        def expected(tick: int) -> int:
            return sum(clock.expected_before(tick // rate) for clock, rate in pairs)

        low, high = _bracket(expected, position, 0, _TICKS)
        return _bracket(lambda tick: sum(self._counts_at(tick)), position, low, high - low)


def _bracket(count: Callable[[int], int], target: int, guess: int, step: int) -> tuple[int, int]:
    """Two arguments of a rising function whose values lie closely on either side of `target`."""
    low, high = guess, guess + step
    while (below := count(low)) > target and low > 0:
        low, high, step = max(low - step, 0), low, 2 * step
    while (above := count(high)) <= target:
        low, below, high, step = high, above, high + step, 2 * step
    while above - below > _SLACK and high - low > 1:
        middle = (low + high) // 2
        if (found := count(middle)) <= target:
            low, below = middle, found
        else:
            high, above = middle, found
    return low, high
