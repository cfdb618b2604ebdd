import json
import random
from dataclasses import replace

import numpy as np
import pytest

from scheduler_service.data import Batches, BatchSpec
from scheduler_service.data.sampling import series
from scheduler_service.errors import InputError
from scheduler_service.launches import (
    Launch,
    begun_stage,
    resumed,
    stage_index_of,
    with_counts,
    with_new_stage,
)
from scheduler_service.stages import History
from tests.data.files import load, with_lengths, write_arrow
from tests.data.ledger import Ledger


@pytest.fixture
def datasets(tmp_path):
    chance = np.random.default_rng(0)
    shapes = {"web": (90, 20), "code": (40, 50), "books": (9, 200)}
    return [
        with_lengths(tmp_path, [3, *chance.integers(1, longest, rows)], f"{name}.npy")
        for name, (rows, longest) in shapes.items()
    ]


def launch(datasets, weights, batch, **options):
    return Launch(batch, tuple(weights), [each.ref for each in datasets], datasets, **options)


def first_history(job):
    return History((begun_stage(job, range(len(job.refs)), 0),), tuple(job.records), 0)


def train(history, job, iterations, **options):
    """The history after a stage of so many iterations, through JSON, and the stage's batches."""
    if history is None:
        history = first_history(job)
    else:
        history = with_new_stage(history, job, **{"allow_changed_data": False} | options)
    batches = Batches(job.datasets, job.weights, job.batch, stage=history.stage())
    found = []
    for iteration in range(history.iteration, history.iteration + iterations):
        found.append(batches.batch(iteration))
        history = history.after(iteration, found[-1].datasets, short=False)
    return History.from_json(json.loads(json.dumps(history.to_json()))), found


def samples_of(batches):
    columns = (np.stack(list(vars(batch.samples).values()), axis=1) for batch in batches)
    return [tuple(sample) for each in columns for sample in each.tolist()]


def as_released(history):
    """A state of an earlier release has no record of stages, and so no cursors."""
    state = history.to_json()
    del state["stages"], state["other_datasets"]
    return History.from_json(state)


def random_stage(chance, datasets):
    chosen = chance.sample(datasets, chance.randint(1, 3))
    weights = [chance.choice([0.1, 0.5, 2]) for _ in chosen] if chance.random() < 0.8 else []
    size = chance.choice([{"global_batch_size": 5}, {"global_batch_tokens": 90}])
    policy = chance.choice(["split", "split", "drop", "truncate", "error"])
    above = chance.choice([None, None, None, 12, 40])
    batch = BatchSpec(
        **size,
        seed=chance.choice([1, 1, 2]),
        seq_length=None if policy == "error" else chance.choice([4, 7, 16, 45]),
        overlong=policy,
        shuffle=chance.random() < 0.9,
        blend_by=chance.choice(["samples", "tokens"]),
        long_rows_above=above,
        long_rows_weight=3 if above else 1,
    )
    return launch(chosen, weights, batch)


def test_no_token_repeats_and_none_is_skipped_whatever_the_stages_change(datasets):
    ended = half_used = 0
    for seed in range(30):
        chance, history = random.Random(seed), None
        ledgers = {dataset: Ledger(dataset.lengths) for dataset in datasets}
        for _ in range(6):
            job = random_stage(chance, datasets)
            history, batches = train(history, job, chance.choice([1, 3, 8, 20]))
            for ledger in ledgers.values():
                batch = job.batch
                ledger.begin_stage(batch.seq_length, batch.overlong, batch.long_rows_above)
            for number, *sample in samples_of(batches):
                ledgers[job.datasets[number]].take(*sample)
        ended += sum(min(ledger.epochs) for ledger in ledgers.values())
        half_used += sum(ledger.from_half_used_rows for ledger in ledgers.values())
    assert ended > 50 and half_used > 500


def test_a_half_used_row_goes_on_as_its_unused_stretches(tmp_path):
    data = [with_lengths(tmp_path, [2, 10, 7])]
    first = BatchSpec(2, seq_length=3, overlong="split", shuffle=False)
    history, batches = train(None, launch(data, [], first), 1)
    assert samples_of(batches) == [(0, 0, 0, 2), (0, 1, 0, 3)]
    for policy, limit, expected in [
        ("split", 6, [(1, 3, 6), (1, 9, 1), (2, 0, 6), (2, 6, 1)]),
        ("truncate", 6, [(1, 3, 6), (2, 0, 6), (0, 0, 2), (1, 0, 6)]),
        ("drop", 7, [(1, 3, 7), (2, 0, 7), (0, 0, 2), (2, 0, 7)]),
    ]:
        job = launch(data, [], replace(first, seq_length=limit, overlong=policy))
        _, batches = train(history, job, 2)
        assert [sample[1:] for sample in samples_of(batches)] == expected
        assert batches[0].truncated_tokens == (2 if policy == "truncate" else 0)


def test_what_is_left_of_a_dropped_row_counts_as_the_longest_sample(tmp_path):
    data = [with_lengths(tmp_path, [10, 2])]
    first = BatchSpec(1, seq_length=3, overlong="split", shuffle=False)
    history, _ = train(None, launch(data, [], first), 1)
    second = replace(first, seq_length=8, overlong="drop")
    stage = with_new_stage(history, launch(data, [], second), allow_changed_data=False).stage()
    assert Batches(data, [], second, stage=stage).longest() == (7, "lengths.npy, row 0")


def test_a_stage_with_the_same_samples_reads_on_in_the_same_order(datasets):
    first = BatchSpec(4, seq_length=8, overlong="truncate")
    history, before = train(None, launch(datasets[:1], [], first), 5)
    _, after = train(history, launch(datasets[:1], [], BatchSpec(10)), 20)
    unbroken = Batches(datasets[:1], [], BatchSpec(220)).batch(0).samples.rows.tolist()
    assert [row for _, row, *_ in samples_of(before + after)] == unbroken
    assert after[-1].datasets[0].epochs == pytest.approx(220 / 91)


def test_a_dataset_has_its_order_wherever_it_stands_in_the_blend(datasets):
    history, _ = train(None, launch(datasets, [1, 1, 1], BatchSpec(6, None, 1, 8, "split")), 3)
    orders = []
    for blend in (datasets, datasets[::-1]):
        _, batches = train(history, launch(blend, [1, 1, 1], BatchSpec(6)), 10)
        own = blend.index(datasets[0])
        orders.append([sample[1:] for sample in samples_of(batches) if sample[0] == own])
    assert orders[0] == orders[1]


def test_epochs_rise_steadily_and_are_whole_where_one_ends(datasets):
    books, history, ledger = datasets[2:], None, Ledger(datasets[2].lengths)
    seen = [0.0]
    for limit, iterations in ((16, 20), (64, 30), (8, 200)):
        job = launch(books, [], BatchSpec(1, seq_length=limit, overlong="split"))
        history, batches = train(history, job, iterations)
        ledger.begin_stage(limit, "split")
        for batch in batches:
            ledger.take(*samples_of([batch])[0][1:])
            assert seen[-1] < batch.datasets[0].epochs
            seen.append(batch.datasets[0].epochs)
            assert int(seen[-1]) == ledger.epochs[0]
    assert seen[-1] > 2


@pytest.mark.parametrize(
    ("batch", "weights", "needs_data"),
    [
        (BatchSpec(7, seq_length=9, overlong="split"), [3, 2, 1], False),
        (BatchSpec(7, seq_length=9, overlong="drop"), [], True),
        (BatchSpec(None, 80, seq_length=9, overlong="split"), [3, 2, 1], True),
    ],
)
def test_a_stage_of_an_earlier_release_is_counted_afterwards(datasets, batch, weights, needs_data):
    history, _ = train(None, launch(datasets, weights, batch), 9)
    released, second = as_released(history), BatchSpec(5, seq_length=30, overlong="split")
    whole, part = launch(datasets[::-1], [], second), launch(datasets[:1], [], second)
    (uncounted, ours), (counted, theirs) = train(released, whole, 9), train(history, whole, 9)
    assert ours == theirs and uncounted.tokens is None
    assert counted.tokens == history.tokens + sum(length for *_, length in samples_of(ours))
    if needs_data:
        with pytest.raises(InputError, match="takes all of that stage's datasets"):
            train(released, part, 1)
        released = with_counts(released, launch(datasets, weights, batch))
    assert train(released, part, 9)[1] == train(history, part, 9)[1]


def test_an_uncounted_stage_matters_only_once_one_of_its_datasets_comes_back(datasets):
    web, code = (launch([each], [], BatchSpec(None, 80)) for each in datasets[:2])
    history, _ = train(None, web, 4)
    outcomes = []
    for start in (history, as_released(history)):
        outcomes.append(train(train(start, code, 3)[0], web, 3)[1])
    assert outcomes[0] == outcomes[1]


def test_a_replay_is_cached_and_a_damaged_cache_is_ignored(tmp_path, cache, monkeypatch):
    data, history = [with_lengths(tmp_path, np.arange(70_000) % 23 + 1)], None
    for limit in (5, 9):
        job = launch(data, [], BatchSpec(30_000, seq_length=limit, overlong="split"))
        history, _ = train(history, job, 1)
    last, replays, replay = launch(data, [], BatchSpec(50)), [], series.DatasetSeries._replay

    def recording(self, order, *arguments):
        replays.append(order.seq_length)
        return replay(self, order, *arguments)

    monkeypatch.setattr(series.DatasetSeries, "_replay", recording)
    expected = train(history, last, 2)[1]
    assert train(history, last, 2)[1] == expected and replays == [9]
    for entry in cache.glob("v1/stages/*"):
        entry.write_bytes(entry.read_bytes()[:-8])
    assert train(history, last, 2)[1] == expected and replays == [9, 5, 9]


def test_pairs_carry_their_cursor_too(tmp_path):
    sides = [[[1] * (1 + (row * step) % 9) for row in range(20)] for step in (1, 4)]
    columns = dict(zip(("chosen_input_ids", "rejected_input_ids"), sides, strict=True))
    data = [load(write_arrow(tmp_path / "pairs.arrow", columns))]
    history, before = train(None, launch(data, [], BatchSpec(1, None, 1, 6, "drop")), 5)
    _, after = train(history, launch(data, [], BatchSpec(5, None, 1, 7, "truncate")), 3)
    found = samples_of(before + after)
    assert sorted(row for _, row, *_ in found) == list(range(40))
    assert all(length == min(data[0].lengths[row], 7) for _, row, _, length in found)
    assert sum(batch.truncated_tokens for batch in after) == (data[0].lengths - 7).clip(0).sum()


def test_a_changed_dataset_is_never_taken_for_a_new_one_in_silence(tmp_path):
    def version(name, *files):
        for number, rows in enumerate(files):
            write_arrow(tmp_path / name / f"part-{number}.arrow", rows)
        return launch([load(tmp_path / name)], [], BatchSpec(2, shuffle=False))

    rows = [[row, row] for row in range(6)]
    history, _ = train(None, version("first", rows), 1)
    for job, message, first_row in [
        (version("repaired", [[9, 9], *rows[1:]]), "It keeps its cursor;", 2),
        (version("grown", rows, [[7]]), "part-1.arrow is new.*starts as a new dataset", 0),
        (version("first", [[9], *rows[1:]]), "the rows line up. It keeps its cursor;", 2),
        (version("first", rows[1:]), "6 usable rows and has 5. It starts as a new dataset", 0),
    ]:
        with pytest.raises(InputError, match=f"resembles.*{message}.*--allow-changed-data"):
            train(history, job, 1)
        assert samples_of(train(history, job, 1, allow_changed_data=True)[1])[0][1] == first_row
    assert samples_of(train(history, version("copy", rows), 1)[1])[0][1] == 2
    # Its file has the same name and as many rows, as when a corpus is cut into equal parts.
    other = version("other", [[row] * 3 for row in range(6)])
    assert stage_index_of(history, other, {}, new_stage=True) is None
    assert samples_of(train(history, other, 1)[1])[0][1] == 0
    assert stage_index_of(history, version("first", rows[1:]), {}, new_stage=True) == 0


def test_a_launch_finds_the_stage_that_it_trained(datasets):
    short = launch(datasets, [], BatchSpec(4), train_iters=2)
    long = launch(datasets[:2], [], BatchSpec(2, train_tokens=100))
    again = replace(short, train_iters=9)
    history = None
    for job in (short, long, again):
        history, _ = train(history, job, 2)
    expected = [
        (short, 0),
        (long, 1),
        (again, 2),
        (replace(again, train_iters=12), 2),
        (launch(datasets[:2], [], BatchSpec(2, train_tokens=200)), None),
        (launch(datasets[1::-1], [], long.batch), None),
    ]
    assert [stage_index_of(history, job, {}, new_stage=True) for job, _ in expected] == [
        index for _, index in expected
    ]
    assert stage_index_of(history, again, {"schedule": "decay"}, new_stage=True) is None
    assert [history.index_at(iteration) for iteration in (1, 2, 3, 4, 99)] == [0, 1, 1, 2, 2]


def test_a_resume_with_another_length_or_blend_is_sent_to_a_new_stage(datasets):
    history, _ = train(None, launch(datasets, [1, 2, 3], BatchSpec(4)), 2)
    for job in (
        launch(datasets, [1, 2, 3], BatchSpec(4, seq_length=500)),
        launch(datasets, [1, 2, 3], BatchSpec(4, blend_by="tokens")),
        launch(datasets, [1, 2, 4], BatchSpec(4)),
        launch(datasets[:2], [1, 2], BatchSpec(4)),
        launch(datasets[::-1], [3, 2, 1], BatchSpec(4)),
    ):
        with pytest.raises(InputError, match="--new-stage"):
            resumed(history, job, allow_changed_data=True)


def test_only_a_state_that_earlier_releases_would_misread_has_version_2(datasets):
    history, _ = train(None, launch(datasets, [], BatchSpec(4)), 1)
    state = history.to_json()
    assert state["version"] == 1 and list(state["batch"])[-1] == "epochs"
    assert train(history, launch(datasets, [], BatchSpec(5)), 1)[0].to_json()["version"] == 2
    by_tokens = launch(datasets, [], BatchSpec(4, blend_by="tokens"))
    assert first_history(by_tokens).to_json()["version"] == 2
