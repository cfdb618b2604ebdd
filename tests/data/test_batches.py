from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from scheduler_service.data import Batches, BatchSpec
from scheduler_service.data.sampling.token_batches import TokenBoundaries
from scheduler_service.errors import InputError
from tests.data.files import with_lengths


@pytest.fixture
def varied(tmp_path):
    return with_lengths(tmp_path, np.random.default_rng(0).integers(1, 40, 101), "varied.npy")


def spans(*batches):
    return [
        tuple(sample)
        for batch in batches
        for sample in np.stack(list(vars(batch.samples).values()), axis=1).tolist()
    ]


def whole_run(batches):
    return [batches.batch(iteration) for iteration in range(batches.iterations)]


def test_an_overlong_row_is_an_error_by_default(tmp_path):
    with pytest.raises(InputError, match=r"npy, row 0 has 4 tokens, more than --seq-length 3"):
        Batches([with_lengths(tmp_path, [4, 2, 3, 1])], [1], BatchSpec(4, seq_length=3))


@pytest.mark.parametrize(
    ("policy", "kept", "report", "longest_row"),
    [
        ("truncate", 9, (1, 0, 0, 0), 0),
        ("split", 10, (0, 0, 0, 1), 0),
        ("drop", 6, (0, 4, 1, 0), 2),
    ],
)
def test_length_policies_report_what_they_did(tmp_path, policy, kept, report, longest_row):
    spec = BatchSpec(8, seq_length=3, overlong=policy, epochs=1)
    batches = Batches([with_lengths(tmp_path, [4, 2, 3, 1])], [1], spec)
    (batch,) = whole_run(batches)
    assert batch.samples.lengths.sum() == kept
    counts = batch.truncated_tokens, batch.dropped_tokens, batch.dropped_rows, batch.split_rows
    assert counts == report
    assert batches.longest() == (3, f"lengths.npy, row {longest_row}")


@pytest.mark.parametrize("policy", ["truncate", "split", "drop"])
@pytest.mark.parametrize("limit", [2, 13, 38, 100])
@pytest.mark.parametrize("size", [{"global_batch_size": 7}, {"global_batch_tokens": 150}])
def test_every_token_is_trained_or_counted_in_each_epoch(varied, policy, limit, size):
    expected = []
    for row, length in enumerate(varied.lengths.tolist()):
        if policy != "drop" or length <= limit:
            starts = range(0, length, limit) if policy == "split" else [0]
            expected += [(0, row, start, min(length - start, limit)) for start in starts]
    spec = BatchSpec(**size, seq_length=limit, overlong=policy, epochs=2)
    run = whole_run(Batches([varied], [1], spec))
    found = spans(*run)
    assert sorted(found[: len(expected)]) == sorted(found[len(expected) :]) == expected
    tokens = sum(b.samples.lengths.sum() + b.truncated_tokens + b.dropped_tokens for b in run)
    assert tokens == 2 * varied.lengths.sum()
    long_rows = 0 if policy == "truncate" else 2 * (varied.lengths > limit).sum()
    assert sum(batch.dropped_rows + batch.split_rows for batch in run) == long_rows


def test_dropping_every_row_is_refused(tmp_path):
    with pytest.raises(InputError, match="no usable rows"):
        Batches([with_lengths(tmp_path, [5])], [1], BatchSpec(1, seq_length=4, overlong="drop"))


def test_batches_run_on_across_epochs_and_end_with_the_last(tmp_path):
    spec = BatchSpec(4, shuffle=False, epochs=3)
    batches = Batches([with_lengths(tmp_path, [1, 2, 3])], [1], spec)
    rows = [batch.samples.rows.tolist() for batch in whole_run(batches)]
    assert rows == [[0, 1, 2, 0], [1, 2, 0, 1], [2]]
    for iteration, message in {3: "gives iterations 0 to 2", -1: "count from 0"}.items():
        with pytest.raises(InputError, match=message):
            batches.batch(iteration)


def test_the_series_of_samples_does_not_depend_on_how_it_is_cut(varied):
    whole = spans(Batches([varied, varied], [2, 1], BatchSpec(2000)).batch(0))
    for spec in (BatchSpec(7), BatchSpec(global_batch_tokens=100)):
        batches = Batches([varied, varied], [2, 1], spec)
        backwards = [batches.batch(iteration) for iteration in reversed(range(60))]
        found = spans(*reversed(backwards))
        assert batches.iterations is None and found == whole[: len(found)]


def test_a_distant_iteration_needs_no_replay(varied):
    batches = Batches([varied], [1], BatchSpec(101))
    assert sorted(batches.batch(10**15).samples.rows) == list(range(101))
    with pytest.raises(InputError, match="beyond the limit"):
        batches.batch(2**63)


def test_a_validation_stream_leaves_the_training_order_alone(varied):
    alone, beside, validation = (Batches([varied], [1], BatchSpec(size)) for size in (8, 8, 5))
    for iteration in range(20):
        validation.batch(iteration)
        assert beside.batch(iteration) == alone.batch(iteration)


def test_lengths_are_wide_enough_to_square(tmp_path):
    dataset = with_lengths(tmp_path, np.array([65_536], np.int32))
    samples = Batches([dataset], [1], BatchSpec(1)).batch(0).samples
    assert (samples.lengths**2).tolist() == [2**32]
    assert len(samples.take([])) == 0 and samples.take((0,)) == samples


@pytest.mark.parametrize("tokens", [25, 1000, 200_000])
def test_token_batches_take_samples_for_as_long_as_they_fit(varied, tokens):
    expected, room = [], 0
    for length in Batches([varied], [1], BatchSpec(101 * 120)).batch(0).samples.lengths.tolist():
        if length > room:
            expected.append([])
            room = tokens
        expected[-1].append(length)
        room -= length
    batches = Batches([varied], [1], BatchSpec(global_batch_tokens=tokens, epochs=120))
    assert batches.iterations == len(expected)
    for iteration in {*range(0, len(expected), len(expected) // 50 + 1), len(expected) - 1}:
        assert batches.batch(iteration).samples.lengths.tolist() == expected[iteration]


def test_token_boundaries_are_cached_and_a_damaged_cache_is_ignored(varied, cache, monkeypatch):
    def seek(**options):
        return Batches([varied], [1], BatchSpec(None, 5000, **options)).batch(600)

    expected, scanned, scan = seek(), [], TokenBoundaries._scan

    def recording(self, start, size):
        scanned.append(size)
        return scan(self, start, size)

    monkeypatch.setattr(TokenBoundaries, "_scan", recording)
    assert seek() == expected and max(scanned) < 1 << 16
    for entry in cache.glob("v1/batches/*"):
        entry.write_bytes(entry.read_bytes()[:-8])
    assert seek() == expected and max(scanned) == 1 << 17
    assert seek(seed=1) != expected


def test_token_batches_are_the_same_from_many_threads(varied):
    shared, alone = (Batches([varied], [1], BatchSpec(None, 300)) for _ in range(2))
    iterations = range(3000, 0, -150)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(shared.batch, iterations)) == list(map(alone.batch, iterations))
    with pytest.raises(InputError, match="out of reach"):
        shared.batch(10**12)


@pytest.mark.parametrize("weights", [[0.7, 0.3], [1, 1, 1], [5, 0.001, 2**0.5, 3, 0.25, 9]])
def test_a_blend_follows_its_weights_at_every_moment(varied, weights):
    samples = Batches([varied] * len(weights), weights, BatchSpec(5000)).batch(0).samples
    bound = np.ceil(np.log2(len(weights))) / 2
    for number, weight in enumerate(weights):
        drawn = samples.datasets == number
        ideal = np.arange(1, 5001) * weight / sum(weights)
        assert np.abs(np.cumsum(drawn) - ideal).max() <= bound + 1e-9
        first_pass = samples.rows[drawn][:101].tolist()
        assert len(set(first_pass)) == len(first_pass)


def test_a_blend_is_exact_however_far_one_seeks(varied):
    batches = Batches([varied] * 3, [0.1, 0.2, 0.7], BatchSpec(10))
    for iteration in (0, 1, 10**6, 10**16):
        assert Counter(batches.batch(iteration).samples.datasets) == {0: 1, 1: 2, 2: 7}


def test_with_no_weights_an_epoch_has_each_sample_once(varied, tmp_path):
    datasets = [varied, with_lengths(tmp_path, [100, 3])]
    spec = BatchSpec(16, seq_length=10, overlong="split", epochs=1)
    found = spans(*whole_run(Batches(datasets, [], spec)))
    assert len(set(found)) == len(found)
    assert sum(length for *_, length in found) == varied.lengths.sum() + 103


@pytest.mark.parametrize("weights", [[1], [1, 0], [1, -1], [1, float("nan")], [1, 1e-15]])
def test_bad_weights_are_refused(varied, weights):
    with pytest.raises(InputError, match="weight"):
        Batches([varied, varied], weights, BatchSpec(1))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "exactly one of"),
        ({"global_batch_size": 1, "global_batch_tokens": 1}, "exactly one of"),
        ({"global_batch_size": 0}, "--global-batch-size is 0"),
        ({"global_batch_size": 1, "epochs": 1.5}, "--epochs is 1.5"),
        ({"global_batch_size": 1, "overlong": "cut"}, "choose one of error, truncate"),
        ({"global_batch_size": 1, "overlong": "drop"}, "needs --seq-length"),
    ],
)
def test_a_bad_spec_names_its_flag(fields, message):
    with pytest.raises(InputError, match=message):
        BatchSpec(**fields)
