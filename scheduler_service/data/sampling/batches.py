"""Each iteration's samples, as a pure function of the data, the spec and the iteration."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from scheduler_service.data.dataset import Dataset
from scheduler_service.data.sampling.length_policy import EpochSamples, Overlong
from scheduler_service.data.sampling.order import SMALLEST_SHARE, Blend, exact_weights
from scheduler_service.data.sampling.series import DatasetSeries, Series
from scheduler_service.data.sampling.stage import MAX_POSITION, DatasetCursor, Stage, Taken
from scheduler_service.data.sampling.token_batches import TokenBoundaries
from scheduler_service.data.sampling.token_blend import TokenBlend
from scheduler_service.data.storage.cache import Cache, CacheDir
from scheduler_service.data.storage.index import INDEX_VERSION
from scheduler_service.errors import InputError
from scheduler_service.text import plain

OVERLONG_COUNTS = ("truncated_tokens", "dropped_tokens", "dropped_rows", "split_rows")  # of a Batch
_COUNTED_SAMPLES = 1 << 22  # the tokens of this many samples are counted in under a second
_REFINEMENTS = 8  # iterations of the estimate of how many samples hold a number of tokens

BlendBy = Literal["samples", "tokens"]


@dataclass(frozen=True)
class BatchSpec:
    """What decides the batches. Give exactly one of the two sizes.

    Attributes:
        epochs, train_tokens: Each counts from the stage's start. With neither, batches never end.
            The last batch is the one that reaches `train_tokens`, and is whole.
        blend_by: What a blend's weights are shares of.
        long_rows_above, long_rows_weight: Within each dataset, rows longer than `long_rows_above`
            are drawn `long_rows_weight` times as often as the others.
    """

    global_batch_size: int | None = None
    global_batch_tokens: int | None = None
    seed: int = 1234
    seq_length: int | None = None
    overlong: Overlong = "error"
    shuffle: bool = True
    epochs: int | None = None
    _: KW_ONLY
    train_tokens: int | None = None
    blend_by: BlendBy = "samples"
    long_rows_above: int | None = None
    long_rows_weight: float = 1.0

    def __post_init__(self) -> None:
        if (self.global_batch_size is None) == (self.global_batch_tokens is None):
            raise InputError("pass exactly one of --global-batch-size and --global-batch-tokens")
        sizes = "global_batch_size", "global_batch_tokens", "seq_length", "epochs", "train_tokens"
        for name in sizes:
            value = getattr(self, name)
            valid = isinstance(value, numbers.Integral) and 1 <= int(value) <= MAX_POSITION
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
        if self.blend_by not in get_args(BlendBy):
            raise InputError(f"--blend-by is {self.blend_by!r}; choose samples or tokens")
        above, weight = self.long_rows_above, self.long_rows_weight
        has_length = isinstance(above, numbers.Integral) and 1 <= int(above) <= MAX_POSITION
        has_weight = isinstance(weight, numbers.Real) and math.isfinite(weight) and weight > 0
        if (above, weight) != (None, 1) and not (has_length and has_weight):
            raise InputError(
                f"--weight-long-rows is {above} {weight}; give a whole number of tokens and then "
                "a weight above 0, as in 32768 4"
            )


def taken_under(spec: BatchSpec, samples: int = 0, long_samples: int = 0) -> Taken:
    """The entry in a dataset's cursor for a stage with this spec that took these samples."""
    policy = spec.seq_length, spec.overlong
    return Taken(samples, long_samples, spec.seed, spec.shuffle, *policy, spec.long_rows_above)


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
class DatasetUse:
    """What some iterations took from one dataset, and where that left it. A pair counts once.

    Attributes:
        epochs: Passes over the dataset since the run began.
        taken: Samples since the stage began.
        long_epochs, long_taken: The same for long rows, where they have a weight of their own. The
            other two are then the short rows'.
    """

    samples: int = 0
    tokens: int = 0
    epochs: float = 0.0
    taken: int = 0
    long_epochs: float | None = None
    long_taken: int = 0

    def then(self, later: DatasetUse) -> DatasetUse:
        """Sums the samples and tokens of both, and keeps the cursor of `later`."""
        samples, tokens = self.samples + later.samples, self.tokens + later.tokens
        return replace(later, samples=samples, tokens=tokens)


@dataclass(frozen=True)
class Batch:
    """An iteration's samples, and what the length policy did in it."""

    samples: Samples
    truncated_tokens: int
    dropped_tokens: int
    dropped_rows: int
    split_rows: int
    paired: bool = False
    datasets: tuple[DatasetUse, ...] = ()  # one for each of the job's

    @property
    def ties(self) -> NDArray[np.int64] | None:
        """For the planner, which then keeps each pair in one microbatch."""
        return np.arange(len(self.samples)) // 2 if self.paired else None


class Batches:
    """A job's batches. Thread-safe.

    `weights` are each dataset's share of the samples, or of the tokens if the spec says so. With no
    weights, shares follow the datasets' sizes, so that an epoch has each sample once.
    The samples form one endless series, and each batch is a slice of it. Under `epochs` the
    series ends after that many times the samples of all datasets, with a shorter batch if need be.

    With a `stage`, batches begin at its first iteration, and each dataset at its cursor.

    If the datasets hold preference pairs, sizes and weights count a pair once, and a batch lists
    each pair's chosen sample and then its rejected one.
    """

    first_iteration: int
    iterations: int | None  # one more than the last; None: endless

    def __init__(
        self,
        datasets: Sequence[Dataset],
        weights: Sequence[float],
        spec: BatchSpec,
        *,
        stage: Stage | None = None,
        cache_dir: CacheDir = None,
    ) -> None:
        if not datasets or len(weights) not in (0, len(datasets)):
            raise InputError(
                f"{len(datasets)} datasets and {len(weights)} weights were given; "
                "a job needs at least one dataset, and one weight for each"
            )
        if not isinstance(stage, Stage | None):
            raise InputError(f"stage is {stage!r}; pass `loader.spec.stage`, or leave it out")
        if stage and len(stage.cursors) != len(datasets):
            raise InputError(
                f"the stage has {len(stage.cursors)} cursors for {len(datasets)} datasets; "
                "give one for each"
            )
        self._spec = spec
        self.paired = datasets[0].paired
        if other := next((data for data in datasets if data.paired != self.paired), None):
            names = (plain(data.ref.source.path or "mock data") for data in (datasets[0], other))
            raise InputError(
                f"only one of {' and '.join(names)} holds preference pairs; blend pairs with "
                "pairs, or take one side with --column chosen_input_ids"
            )
        policy = functools.cache(lambda data: EpochSamples(data, spec.seq_length, spec.overlong))
        cache = functools.cache(lambda: Cache(cache_dir))
        cursors = stage.cursors if stage else map(DatasetCursor, range(len(datasets)))
        self._datasets = [
            DatasetSeries(data, policy(data), taken_under(spec), cursor, cache)
            for data, cursor in zip(datasets, cursors, strict=True)
        ]
        self._sources, self._blend = _blend(self._datasets, weights, spec)

        data = [dataset.ref.fingerprint for dataset in datasets], list(map(float, weights))
        order = taken_under(spec), spec.blend_by, spec.long_rows_weight, stage and stage.cursors
        key = repr((INDEX_VERSION, data, order))
        self._boundaries: TokenBoundaries | _SampleBoundaries
        if spec.global_batch_size is not None:
            self._boundaries = _SampleBoundaries(spec.global_batch_size)
        elif spec.global_batch_tokens is not None:
            tokens = int(spec.global_batch_tokens)
            self._boundaries = TokenBoundaries(self._lengths, tokens, cache(), key)

        self._end, ends = MAX_POSITION, []
        if spec.epochs is not None:
            samples = sum(each.policy.count for each in self._datasets)
            self._end = min(spec.epochs * samples, self._end)
            ends.append(self._end)
        if spec.train_tokens is not None:
            counter = self._boundaries
            if not isinstance(counter, TokenBoundaries):
                counter = TokenBoundaries(self._lengths, None, cache(), key)
            ends.append(counter.position_after(int(spec.train_tokens)))
        self.first_iteration, self.iterations = stage.first_iteration if stage else 0, None
        if ends:
            self.iterations = self.first_iteration + self._boundaries.batches_before(min(ends))

    def batch(self, iteration: int) -> Batch:
        """The batch of an iteration, counted from 0. It is never empty."""
        start, stop = self._span(iteration)
        columns = np.empty((4, stop - start, 1 + self.paired), np.int64)
        truncated_tokens = dropped_tokens = dropped_rows = split_rows = 0
        before = self._blend.counts(start)
        after, tokens = list(before), [0] * len(before)
        for draw in self._blend.draws(start, stop):
            dataset, _, series = self._sources[draw.source]
            after[draw.source] += len(draw.offsets)
            spans = series.spans(draw.first, after[draw.source])
            truncated_tokens += series.policy.truncated_tokens(spans)
            spans = series.policy.cut(spans)
            split_rows += series.policy.split_rows(spans)
            tokens[draw.source] = int(spans.lengths.sum())
            columns[0, draw.offsets] = dataset
            columns[1:, draw.offsets] = np.reshape(spans, (3, len(draw.offsets), -1))
        uses = self._uses(before, after, tokens)
        for each, use in zip(self._datasets, uses, strict=True):
            position = sum(part.offset for part in each.parts) + use.taken + use.long_taken
            rows_before, tokens_before = each.policy.dropped_before(position - use.samples)
            rows_after, tokens_after = each.policy.dropped_before(position)
            dropped_rows += rows_after - rows_before
            dropped_tokens += tokens_after - tokens_before
        samples = Samples(*columns.reshape(4, -1))
        return Batch(
            samples, truncated_tokens, dropped_tokens, dropped_rows, split_rows, self.paired, uses
        )

    def _usage(self, stop: int) -> tuple[tuple[DatasetUse, ...], bool]:
        """What the stage's iterations before `stop` take from each dataset, and if that is exact.

        For a long job, tokens are estimated from mean lengths, since a count would shuffle it all.
        """
        batches = stop - self.first_iteration
        if (size := self._spec.global_batch_size) is None:
            wanted, position = batches * (self._spec.global_batch_tokens or 0), 1
            for _ in range(_REFINEMENTS):
                expected = sum(self._expected_tokens(self._blend.counts(position)))
                position = min(max(position * wanted // max(expected, 1), 1), MAX_POSITION)
        else:
            position = min(batches * size, self._end)
        exact = position <= _COUNTED_SAMPLES
        if exact or stop == self.iterations:
            position = self._span(stop - 1)[1]
        counts = self._blend.counts(position)
        tokens = self._expected_tokens(counts)
        if exact:
            pairs = zip(self._sources, counts, strict=True)
            tokens = [int(source.series.lengths(0, count).sum()) for source, count in pairs]
        return self._uses([0] * len(counts), counts, tokens), exact

    def longest(self) -> tuple[int, str]:
        """The length of the longest sample after the length policy, and where it lies."""
        return max((each.longest() for each in self._datasets), key=lambda found: found[0])

    def pairs_above(self, tokens: int) -> Iterator[tuple[NDArray[np.int64], str]]:
        """The lengths and location of each pair with more than `tokens`, the longest first."""
        for policy in dict.fromkeys(each.policy for each in self._datasets) if self.paired else ():
            yield from policy.pairs_above(tokens)

    def _with_images(self) -> Iterator[Samples]:
        """An epoch's samples of the rows that have images, a block at a time."""
        for number, each in enumerate(self._datasets):
            for spans in each.policy.with_images():
                yield Samples(np.full(len(spans.rows), number), *spans)

    def _span(self, iteration: int) -> tuple[int, int]:
        """The positions at which an iteration's batch starts and stops."""
        first = self.first_iteration
        if iteration < 0:
            raise InputError(f"iteration {iteration} does not exist; iterations count from 0")
        if iteration < first:
            raise InputError(
                f"iteration {iteration} belongs to an earlier stage; this one begins at {first}"
            )
        if self.iterations is not None and iteration >= self.iterations:
            flags = {"--epochs": self._spec.epochs, "--train-tokens": self._spec.train_tokens}
            given = {flag: value for flag, value in flags.items() if value}
            raise InputError(
                f"iteration {iteration} is past the end: "
                f"{' with '.join(f'{flag} {value}' for flag, value in given.items())} gives "
                f"iterations {first} to {self.iterations - 1}; raise {' and '.join(given)} to go on"
            )
        start, stop = self._boundaries.span(int(iteration) - first)
        if start >= self._end:
            raise InputError(f"iteration {iteration} lies beyond the limit of 2**62 samples")
        return start, min(stop, self._end)

    def _uses(
        self, before: Sequence[int], after: Sequence[int], tokens: Sequence[int]
    ) -> tuple[DatasetUse, ...]:
        """Sums by dataset what is given for each source."""
        uses = [DatasetUse()] * len(self._datasets)
        for source, start, stop, count in zip(self._sources, before, after, tokens, strict=True):
            use, epochs = uses[source.dataset], source.series.epochs(stop)
            use = replace(use, samples=use.samples + stop - start, tokens=use.tokens + count)
            if source.long_rows:
                uses[source.dataset] = replace(use, long_taken=stop, long_epochs=epochs)
            else:
                uses[source.dataset] = replace(use, taken=stop, epochs=epochs)
        return tuple(uses)

    def _expected_tokens(self, counts: Sequence[int]) -> list[int]:
        pairs = zip(self._sources, counts, strict=True)
        return [source.series.expected_tokens(count) for source, count in pairs]

    def _lengths(self, start: int, stop: int) -> NDArray[np.int64]:
        lengths = np.empty(stop - start, np.int64)
        for source, first, offsets in self._blend.draws(start, stop):
            lengths[offsets] = self._sources[source].series.lengths(first, first + len(offsets))
        return lengths


class _Source(NamedTuple):
    """What a blend draws from: a dataset, or its short or its long rows."""

    dataset: int
    long_rows: bool
    series: Series


def _blend(
    datasets: Sequence[DatasetSeries], weights: Sequence[float], spec: BatchSpec
) -> tuple[list[_Source], Blend | TokenBlend]:
    """A dataset's weight is divided between its short and its long rows, so its share stays."""
    if len(weights):
        exact_weights(weights)  # so that a refusal names a weight as the user gave it
    by_tokens = spec.blend_by == "tokens" and len(weights) > 1
    sources, shares = [], []
    for number, dataset in enumerate(datasets):
        weight = weights[number] if len(weights) else dataset.policy.count
        parts = [part for part in dataset.parts if part.epoch.count]  # `drop` may leave none
        sizes = [float(part.epoch.tokens if by_tokens else part.epoch.count) for part in parts]
        sizes[-1] *= spec.long_rows_weight
        sources += [_Source(number, part is not parts[0], part) for part in parts]
        shares += [weight * (size / sum(sizes)) for size in sizes]
    if len(sources) > len(datasets):
        # A few long rows among very many can have a share that is too small for a blend to draw.
        least = 2 * SMALLEST_SHARE * len(shares) * max(shares)
        shares = [max(share, least) for share in shares]
    if by_tokens:
        return sources, TokenBlend(shares, [source.series for source in sources])
    return sources, Blend(shares)


class _SampleBoundaries:
    def __init__(self, batch_size: int) -> None:
        self._batch_size = int(batch_size)

    def span(self, iteration: int) -> tuple[int, int]:
        return iteration * self._batch_size, (iteration + 1) * self._batch_size

    def batches_before(self, position: int) -> int:
        return -(-position // self._batch_size)
