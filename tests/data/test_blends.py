from fractions import Fraction

import numpy as np
import pytest

from scheduler_service.data import Batches, BatchSpec
from scheduler_service.data.sampling import series
from scheduler_service.data.sampling.batches import taken_under
from scheduler_service.data.sampling.stage import DatasetCursor, Stage
from scheduler_service.errors import InputError
from tests.data.files import with_lengths

WEIGHTS = [0.6, 0.3, 0.1]


@pytest.fixture
def datasets(tmp_path):
    chance = np.random.default_rng(0)
    shapes = {"web": (600, 30), "code": (200, 150), "books": (20, 3000)}
    return [
        with_lengths(tmp_path, chance.integers(1, longest, rows), f"{name}.npy")
        for name, (rows, longest) in shapes.items()
    ]


def tokens_by_dataset(samples):
    return np.bincount(samples.datasets, samples.lengths)


@pytest.mark.parametrize("policy", ["split", "truncate", "drop"])
@pytest.mark.parametrize("later_stage", [False, True])
def test_shares_of_tokens_hold_at_every_moment_and_any_limit(datasets, policy, later_stage):
    earlier = BatchSpec(1, seq_length=20, overlong="split")
    cursors = tuple(DatasetCursor(number, (taken_under(earlier, 300),)) for number in range(3))
    stage = Stage(2, 0, cursors) if later_stage else None
    for limit in (400, 2000):
        spec = BatchSpec(6000, seq_length=limit, overlong=policy, blend_by="tokens")
        samples = Batches(datasets, WEIGHTS, spec, stage=stage).batch(0).samples
        for number, weight in enumerate(WEIGHTS):
            own = np.cumsum(samples.lengths * (samples.datasets == number))
            assert np.abs(own - weight * np.cumsum(samples.lengths)).max() <= limit
        assert tokens_by_dataset(samples) / samples.lengths.sum() == pytest.approx(
            WEIGHTS, abs=0.01
        )


def test_the_dataset_whose_next_sample_is_most_overdue_gives_it(datasets):
    """The blend by tokens, replayed one sample at a time from each dataset's own order."""
    by_samples = Batches(datasets, [1, 1, 1], BatchSpec(6000)).batch(0).samples
    queues = [by_samples.lengths[by_samples.datasets == number].tolist() for number in range(3)]
    given, expected = [0, 0, 0], []
    for _ in range(1500):
        due = [(given[n] + Fraction(queues[n][0], 2)) / Fraction(str(WEIGHTS[n])) for n in range(3)]
        number = due.index(min(due))
        expected.append((number, queues[number].pop(0)))
        given[number] += expected[-1][1]
    for size in ({"global_batch_size": 100}, {"global_batch_tokens": 3000}):
        batches = Batches(datasets, WEIGHTS, BatchSpec(**size, blend_by="tokens"))
        backwards = [batches.batch(iteration).samples for iteration in reversed(range(15))]
        found = [pair for s in backwards[::-1] for pair in zip(s.datasets, s.lengths, strict=True)]
        assert found[:1500] == expected[: len(found)] and len(found) > 1000


def test_a_far_seek_by_tokens_shuffles_a_few_blocks_and_keeps_the_shares(tmp_path, monkeypatch):
    chance = np.random.default_rng(1)
    data = [
        with_lengths(tmp_path, chance.lognormal(mean, 1, 300_000).astype(int) + 1, f"{mean}.npy")
        for mean in (3, 6)
    ]
    whole = Batches(data, [0.3, 0.7], BatchSpec(700_000, blend_by="tokens")).batch(0).samples
    assert tokens_by_dataset(whole) / whole.lengths.sum() == pytest.approx([0.3, 0.7], abs=0.003)
    assert len(set(whole.rows[whole.datasets == 0][:300_000].tolist())) == 300_000
    batches = Batches(data, [0.3, 0.7], BatchSpec(1000, blend_by="tokens"))
    for iteration in (73, 74, 335, 336, 699):  # blocks and an epoch end in these
        expected = whole.take(np.arange(1000) + 1000 * iteration)
        assert batches.batch(iteration).samples == expected

    sizes, shuffled = [], series.shuffled
    monkeypatch.setattr(series, "shuffled", lambda *a: sizes.append(len(a[0])) or shuffled(*a))
    one, following = batches.batch(10**12), batches.batch(10**12 + 1)
    assert sum(sizes) < 5 * 2**16
    for before, after in zip(one.datasets, following.datasets, strict=True):
        assert after.taken == before.taken + after.samples


def test_extreme_weights_and_lengths_overflow_nothing(tmp_path):
    data = [with_lengths(tmp_path, [2**31 - 1], "huge.npy"), with_lengths(tmp_path, [2**30] * 3)]
    batch = Batches(data, [1, 1e-4], BatchSpec(20_004, blend_by="tokens")).batch(10**9)
    assert batch.datasets[1].samples in (4, 5)


@pytest.mark.parametrize("blend_by", ["samples", "tokens"])
def test_long_rows_are_drawn_more_often_and_datasets_keep_their_shares(datasets, blend_by):
    spec = BatchSpec(40_000, blend_by=blend_by, long_rows_above=100, long_rows_weight=2.5)
    batch = Batches(datasets, WEIGHTS, spec).batch(0)
    shares = np.array([getattr(use, blend_by) for use in batch.datasets])
    assert shares / shares.sum() == pytest.approx(WEIGHTS, abs=0.005)
    web, code, _ = batch.datasets
    draws = np.bincount(batch.samples.rows[batch.samples.datasets == 1])
    is_long = datasets[1].lengths > 100
    assert np.ptp(draws[is_long]) <= 1 and np.ptp(draws[~is_long]) <= 1
    assert (draws[~is_long].mean(), draws[is_long].mean()) == pytest.approx(
        (code.epochs, code.long_epochs)
    )
    assert code.long_epochs / code.epochs == pytest.approx(2.5, rel=0.02)
    assert web.long_epochs is None  # it has no long row


@pytest.mark.parametrize("size", [{"global_batch_size": 70}, {"global_batch_tokens": 9000}])
def test_a_job_ends_with_the_batch_that_reaches_its_tokens(datasets, size):
    endless = Batches(datasets, WEIGHTS, BatchSpec(**size))
    totals = np.cumsum([endless.batch(n).samples.lengths.sum() for n in range(130)]).tolist()
    for tokens, iterations in [(1, 1), (totals[3], 4), (totals[3] + 1, 5), (totals[128] + 1, 130)]:
        batches = Batches(datasets, WEIGHTS, BatchSpec(**size, train_tokens=tokens))
        assert batches.iterations == iterations
        assert batches.batch(iterations - 1) == endless.batch(iterations - 1)
    with pytest.raises(InputError, match="iterations 0 to 129; raise --train-tokens"):
        batches.batch(130)
    with pytest.raises(InputError, match="use --train-iters"):
        Batches(datasets, WEIGHTS, BatchSpec(**size, train_tokens=10**17))


@pytest.mark.parametrize("size", [{"global_batch_size": 50}, {"global_batch_tokens": 50_000}])
def test_a_jobs_use_of_each_dataset_is_counted_or_for_a_long_one_estimated(datasets, size):
    batches = Batches(datasets, WEIGHTS, BatchSpec(**size))
    uses, exact = batches._usage(30)
    tokens = sum(tokens_by_dataset(batches.batch(n).samples) for n in range(30))
    assert exact and [use.tokens for use in uses] == tokens.tolist()
    assert [use.epochs for use in uses] == [
        use.samples / len(dataset) for use, dataset in zip(uses, datasets, strict=True)
    ]
    far, exact = batches._usage(30 * 10**7)
    assert not exact
    assert [use.tokens / 10**7 for use in far] == pytest.approx(tokens, rel=0.05)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"blend_by": "rows"}, "choose samples or tokens"),
        ({"train_tokens": 0}, "--train-tokens is 0"),
        ({"long_rows_weight": 2}, "--weight-long-rows is None 2"),
        ({"long_rows_above": 8, "long_rows_weight": 0}, "--weight-long-rows is 8 0"),
    ],
)
def test_bad_settings_name_their_flag(fields, message):
    with pytest.raises(InputError, match=message):
        BatchSpec(1, **fields)
