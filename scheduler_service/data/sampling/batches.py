"""Each iteration's samples, as a pure function of the data, the spec and the iteration."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from scheduler_service.data.dataset import Dataset
from scheduler_service.data.sampling.length_policy import EpochSamples, Overlong, Spans
from scheduler_service.data.sampling.order import Blend, Draw, shuffled
from scheduler_service.data.sampling.token_batches import TokenBoundaries
from scheduler_service.data.storage.cache import Cache, CacheDir
from scheduler_service.data.storage.index import INDEX_VERSION
from scheduler_service.errors import InputError
from scheduler_service.text import plain

OVERLONG_COUNTS = ("truncated_tokens", "dropped_tokens", "dropped_rows", "split_rows")  # of a Batch
_MAX_POSITION = 2**62


@dataclass(frozen=True)
class BatchSpec:
    """What decides the batches. Give exactly one of the two sizes; no `epochs` means endless."""

    global_batch_size: int | None = None
    global_batch_tokens: int | None = None
    seed: int = 1234
    seq_length: int | None = None
    overlong: Overlong = "error"
    shuffle: bool = True
    epochs: int | None = None

    def __post_init__(self) -> None:
        if (self.global_batch_size is None) == (self.global_batch_tokens is None):
            raise InputError("pass exactly one of --global-batch-size and --global-batch-tokens")
        for name in ("global_batch_size", "global_batch_tokens", "seq_length", "epochs"):
            value = getattr(self, name)
            valid = isinstance(value, numbers.Integral) and 1 <= int(value) <= _MAX_POSITION
            if value is not None and not valid:
                flag = f"--{name.replace('_', '-')}"
                raise InputError(f"{flag} is {value}; it must be a whole number from 1 to 2**62")
        if not hasattr(self.seed, "__index__"):
            raise InputError(f"--seed is {self.seed!r}; it must be a whole number")
        if self.overlong not in get_args(Overlong):
            choices = ", ".join(get_args(Overlong))
            raise InputError(f"--overlong is {self.overlong!r}; choose one of {choices}")
        if self.overlong != "error" and self.seq_length is None:
            raise InputError(f"--overlong {self.overlong} needs --seq-length, which has no default")


@dataclass(frozen=True, eq=False)
class Samples:
    """Sample i is `lengths[i]` tokens from `starts[i]` in row `rows[i]` of `datasets[i]`."""

    datasets: NDArray[np.int64]
    rows: NDArray[np.int64]
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: ArrayLike) -> Samples:
        chosen = np.asarray(indices, np.int64)
        return Samples(*(column[chosen] for column in self._columns()))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Samples):
            return NotImplemented
        return all(map(np.array_equal, self._columns(), other._columns()))

    def _columns(self) -> tuple[NDArray[np.int64], ...]:
        return self.datasets, self.rows, self.starts, self.lengths


@dataclass(frozen=True)
class Batch:
    """An iteration's samples, and what the length policy did in it."""

    samples: Samples
    truncated_tokens: int
    dropped_tokens: int
    dropped_rows: int
    split_rows: int
    paired: bool = False

    @property
    def ties(self) -> NDArray[np.int64] | None:
        """For the planner, which then keeps each pair in one microbatch."""
        return np.arange(len(self.samples)) // 2 if self.paired else None


class Batches:
    """A job's batches. `weights` are each dataset's share of the samples. Thread-safe.

    With no weights, shares follow the datasets' sizes, so that an epoch has each sample once.
    The samples form one endless series, which batches cut into stretches. Under `epochs` the
    series ends after that many times the samples of all datasets, with a shorter batch if need be.

    If the datasets hold preference pairs, sizes and weights count a pair once, and a batch lists
    each pair's chosen sample and then its rejected one.
    """

    iterations: int | None  # None: endless

    def __init__(
        self,
        datasets: Sequence[Dataset],
        weights: Sequence[float],
        spec: BatchSpec,
        *,
        cache_dir: CacheDir = None,
    ) -> None:
        if not datasets or len(weights) not in (0, len(datasets)):
            raise InputError(
                f"{len(datasets)} datasets and {len(weights)} weights were given; "
                "a job needs at least one dataset, and one weight for each"
            )
        self._spec = spec
        self.paired = datasets[0].paired
        if other := next((data for data in datasets if data.paired != self.paired), None):
            names = (plain(data.ref.source.path or "mock data") for data in (datasets[0], other))
            raise InputError(
                f"only one of {' and '.join(names)} holds preference pairs; blend pairs with "
                "pairs, or take one side with --column chosen_input_ids"
            )
        once = functools.cache(lambda data: EpochSamples(data, spec.seq_length, spec.overlong))
        self._epochs: list[EpochSamples] = list(map(once, datasets))
        self._blend = Blend(weights if len(weights) else [epoch.count for epoch in self._epochs])
        self._end = _MAX_POSITION
        if spec.epochs is not None:
            self._end = min(spec.epochs * sum(epoch.count for epoch in self._epochs), self._end)
        self._boundaries: TokenBoundaries | _SampleBoundaries
        if spec.global_batch_size is not None:
            self._boundaries = _SampleBoundaries(spec.global_batch_size)
        elif spec.global_batch_tokens is not None:
            data = [dataset.ref.fingerprint for dataset in datasets], list(map(float, weights))
            key = repr(
                (INDEX_VERSION, data, spec.seed, spec.seq_length, spec.overlong, spec.shuffle)
            )
            tokens = int(spec.global_batch_tokens)
            self._boundaries = TokenBoundaries(self._lengths, tokens, Cache(cache_dir), key)
        self.iterations = self._boundaries.batches_before(self._end) if spec.epochs else None

    def batch(self, iteration: int) -> Batch:
        """The batch of an iteration, counted from 0. It is never empty."""
        if iteration < 0:
            raise InputError(f"iteration {iteration} does not exist; iterations count from 0")
        if self.iterations is not None and iteration >= self.iterations:
            raise InputError(
                f"iteration {iteration} is past the end: --epochs {self._spec.epochs} gives "
                f"iterations 0 to {self.iterations - 1}; raise --epochs to go on"
            )
        start, stop = self._boundaries.span(int(iteration))
        if start >= self._end:
            raise InputError(f"iteration {iteration} lies beyond the limit of 2**62 samples")
        stop = min(stop, self._end)
        columns = np.empty((4, stop - start, 1 + self.paired), np.int64)
        truncated_tokens = dropped_tokens = dropped_rows = split_rows = 0
        for draw, spans in self._draws(start, stop):
            columns[0, draw.places] = draw.dataset
            columns[1:, draw.places] = np.reshape(spans, (3, len(draw.places), -1))
            epoch = self._epochs[draw.dataset]
            truncated_tokens += epoch.truncated_tokens(spans)
            split_rows += epoch.split_rows(spans)
            rows_before, tokens_before = epoch.dropped_before(draw.first)
            rows_after, tokens_after = epoch.dropped_before(draw.first + len(draw.places))
            dropped_rows += rows_after - rows_before
            dropped_tokens += tokens_after - tokens_before
        samples = Samples(*columns.reshape(4, -1))
        return Batch(
            samples, truncated_tokens, dropped_tokens, dropped_rows, split_rows, self.paired
        )

    def longest(self) -> tuple[int, str]:
        """The length of the longest sample after the length policy, and where it lies."""
        return max((epoch.longest() for epoch in self._epochs), key=lambda found: found[0])

    def pairs_above(self, tokens: int) -> Iterator[tuple[NDArray[np.int64], str]]:
        """The lengths and place of pairs with more than so many tokens, the longest first."""
        for epoch in dict.fromkeys(self._epochs) if self.paired else ():
            yield from epoch.pairs_above(tokens)

    def _draws(self, start: int, stop: int) -> Iterator[tuple[Draw, Spans]]:
        for draw in self._blend.draws(start, stop):
            epoch = self._epochs[draw.dataset]
            positions = draw.first + np.arange(len(draw.places))
            if self._spec.shuffle:
                samples = shuffled(positions, epoch.count, int(self._spec.seed), draw.dataset)
            else:
                samples = positions % epoch.count
            yield draw, epoch.sides(epoch.spans(samples))

    def _lengths(self, start: int, stop: int) -> NDArray[np.int64]:
        lengths = np.empty(stop - start, np.int64)
        for draw, spans in self._draws(start, stop):
            lengths[draw.places] = spans.lengths.reshape(len(draw.places), -1).sum(axis=1)
        return lengths


class _SampleBoundaries:
    def __init__(self, batch_size: int) -> None:
        self._batch_size = int(batch_size)

    def span(self, iteration: int) -> tuple[int, int]:
        return iteration * self._batch_size, (iteration + 1) * self._batch_size

    def batches_before(self, position: int) -> int:
        return -(-position // self._batch_size)
