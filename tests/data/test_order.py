import hashlib
from collections import Counter

import numpy as np
import pytest

from scheduler_service.data import Batches, BatchSpec
from scheduler_service.data.sampling.batches import taken_under
from scheduler_service.data.sampling.order import shuffled
from scheduler_service.data.sampling.stage import DatasetCursor, Stage
from tests.data.files import with_lengths


def test_the_order_for_a_seed_never_changes(tmp_path):
    """Checkpoints hold only an iteration. Never update these values."""
    ten, many = with_lengths(tmp_path, [1] * 10), with_lengths(tmp_path, [1] * 100_003, "b.npy")
    rows = Batches([ten], [1], BatchSpec(20)).batch(0).samples.rows
    assert rows.tolist() == [9, 1, 0, 2, 3, 8, 6, 7, 5, 4, 4, 7, 1, 8, 9, 2, 0, 6, 5, 3]
    blend = Batches([many, ten, many], [0.5, 0.2, 0.3], BatchSpec(4096, seed=7))
    samples = blend.batch(1_000_000).samples
    content = np.stack([samples.datasets, samples.rows]).astype("<i8").tobytes()
    assert hashlib.sha256(content).hexdigest()[:16] == "beb02a3f7a7e4fe1"
    assert shuffled(np.array([0, 2**50]), 10**10, 1234, 0).tolist() == [9798877635, 8765899872]


LONG = {"long_rows_above": 40, "long_rows_weight": 2.5}
SPLIT, DROP = ({"seq_length": n, "overlong": p} for n, p in ((16, "split"), (48, "drop")))


@pytest.mark.parametrize(
    ("earlier", "settings", "expected"),
    [
        ([], {"blend_by": "tokens"}, "2ace686052b7cf54"),
        ([], LONG | SPLIT, "1491e5ea8d767584"),
        ([SPLIT], DROP, "f71b14bb82f62978"),
        ([DROP, SPLIT | LONG], {"blend_by": "tokens"} | LONG, "bdf3f0327be40705"),
        ([{}], {"blend_by": "tokens"}, "3a1635acc0dbd2e3"),
    ],
)
def test_the_orders_of_stages_and_weighted_blends_never_change(
    tmp_path, earlier, settings, expected
):
    """Checkpoints hold only counts of samples. Never update these values."""
    datasets = [
        with_lengths(tmp_path, 1 + np.arange(rows) ** 2 % 61, f"{rows}.npy")
        for rows in (70_001, 500)
    ]
    taken = tuple(
        taken_under(BatchSpec(1, **each), 300, 7 * ("long_rows_above" in each)) for each in earlier
    )
    stage = Stage(2, 0, (DatasetCursor(1, taken), DatasetCursor(0, taken))) if earlier else None
    batches = Batches(datasets, [0.7, 0.3], BatchSpec(512, seed=7, **settings), stage=stage)
    found = [list(vars(batches.batch(iteration).samples).values()) for iteration in (0, 10**6)]
    assert hashlib.sha256(np.array(found, "<i8").tobytes()).hexdigest()[:16] == expected


@pytest.mark.parametrize("size", [1, 2, 3, 15, 16, 17, 1000, 40_001])
def test_each_epoch_is_a_permutation(size):
    epochs = shuffled(np.arange(3 * size), size, 5, 0).reshape(3, size)
    assert (np.sort(epochs) == np.arange(size)).all()


def test_seeds_epochs_and_streams_give_unrelated_orders():
    size = 2000
    orders = [
        shuffled(np.arange(size) + epoch * size, size, seed, stream)
        for seed in (0, 1, 2)
        for epoch in (0, 1, 2)
        for stream in (0, 1)
    ]
    correlations = np.corrcoef([np.arange(size), *orders]) - np.eye(len(orders) + 1)
    assert np.abs(correlations).max() < 5 / size**0.5


def test_every_order_of_a_few_rows_is_about_as_likely():
    counts = Counter(map(bytes, shuffled(np.arange(4 * 24_000), 4, 0, 0).reshape(-1, 4)))
    assert len(counts) == 24
    assert sum((count - 1000) ** 2 / 1000 for count in counts.values()) < 60  # 23 expected


def test_neighbouring_positions_land_far_apart():
    size = 250_000
    order = shuffled(np.arange(size), size, 1234, 0)
    for lag in (1, 2, 500):
        cells = np.bincount(order[:-lag] * 16 // size * 16 + order[lag:] * 16 // size)
        assert ((cells - cells.mean()) ** 2 / cells.mean()).sum() < 350  # 225 expected
