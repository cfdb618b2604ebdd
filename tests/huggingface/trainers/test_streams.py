"""Streamed datasets, beside the original trainers in one process."""

import json
import multiprocessing
import resource
import sqlite3
import threading
from contextlib import closing
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

from tests.huggingface.trainers.runs import (
    FSDP,
    LENGTHS,
    assert_alike,
    fault,
    make_data,
    stalling,
    train,
)
from tests.huggingface.trainers.test_across_ranks import EVALUATED, LOGGED, LOGGED_BY_TRL, batch
from tests.rank_pool import RankPool

SAVING = {"save_strategy": "steps", "save_steps": 1}


class Stream(torch.utils.data.IterableDataset):
    """Begins one row later in each epoch."""

    def __init__(self, rows=None):
        self.rows, self.epoch = list(make_data("tokens")) if rows is None else rows, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for row in self.rows[self.epoch :] + self.rows[: self.epoch]:
            if isinstance(row, Exception):
                raise row
            yield row


class SizedStream(Stream):
    def __len__(self):
        return len(self.rows)


def shuffled(form):
    """Both are cut from one stream, and shuffled anew in each epoch."""
    whole = make_data(form, LENGTHS + LENGTHS[:12]).to_iterable_dataset(num_shards=3)
    return {
        "train_dataset": whole.skip(12).shuffle(seed=0, buffer_size=5),
        "eval_dataset": whole.take(12),
    }


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(Stream, {}), (SizedStream, {"dataloader_drop_last": True, "max_steps": -1})],
)
def test_a_stream_that_ends_starts_again_and_resumes_anywhere(tmp_path, kind, settings):
    """An epoch of 17 rows has two whole steps and a short one."""
    settings = batch(3, 2) | {"max_steps": 5, "num_train_epochs": 2, "budget": 48} | settings

    def run(**more):
        given = {"train_dataset": kind(), "eval_dataset": kind(kind().rows[:12])}
        return train(tmp_path, given=given, **settings, **more)

    ours = run(**EVALUATED, **SAVING)
    assert_alike(ours, run(ours=False, **EVALUATED), LOGGED)
    for step in (3, 4):  # at the first epoch's end, and inside the second
        resumed = run(resume=str(tmp_path / f"checkpoint-{step}"))
        torch.testing.assert_close(resumed.weights, ours.weights, rtol=0, atol=0)


def test_a_resume_refuses_a_stream_that_has_changed(tmp_path):
    settings, rows = batch(2) | {"budget": 48}, Stream().rows
    train(tmp_path, given={"train_dataset": Stream()}, max_steps=2, **SAVING, **settings)
    for dataset, expected in (
        (Stream(rows[1:]), "it has other rows in batch 2 of epoch 0"),
        (Stream(rows[:2]), "it ends before batch 2"),
        (rows, "train_dataset is not the checkpoint's"),
    ):
        assert expected in fault(
            tmp_path, given={"train_dataset": dataset}, resume=True, **settings
        )


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([], "train_dataset has no rows"),
        ([{"input_ids": [7] * n, "labels": [7] * n} for n in (2, 2, 2, 17)], "row 3 .* 17 tokens"),
    ],
)
def test_a_stream_that_cannot_be_trained_on_is_named(tmp_path, rows, expected):
    with pytest.raises(ValueError, match=expected):
        train(tmp_path, given={"train_dataset": Stream(rows)}, **batch(2))


def test_training_stops_if_a_stream_can_be_read_only_once(tmp_path):
    stream, rows = Stream(), iter(Stream().rows[:3])
    with mock.patch.object(Stream, "__iter__", lambda _: rows):
        outcome = train(tmp_path, given={"train_dataset": stream}, budget=48, **batch(2))
    assert outcome.events[-2:] == [("epoch", 2)] * 2


def test_reading_runs_ahead_of_training_and_stops_at_the_last_step(tmp_path):
    rows, third_row_is_read = [], threading.Event()

    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                rows.append({"input_ids": [7, 8], "labels": [7, 8]})
                if len(rows) == 3:
                    third_row_is_read.set()
                yield rows[-1]

    class Waiting(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            assert third_row_is_read.wait(100)

    train(tmp_path, given={"train_dataset": Endless(), "callbacks": [Waiting()]}, **batch(1))
    assert len(rows) == 3


def test_a_stream_that_stalls_is_named_with_the_earlier_steps_saved(tmp_path):
    def two_rows(stream):
        yield from stream.rows[:2]
        stall()

    given = {"train_dataset": Stream()}
    with stalling() as stall, mock.patch.object(Stream, "__iter__", two_rows):
        message = fault(tmp_path, given=given, budget=48, save_strategy="steps", **batch(2))
    assert "train_dataset has stalled for 720 s in the batch that begins at row 2" in message
    assert (tmp_path / "checkpoint-1" / "trainer_state.json").exists()


def test_a_stream_is_read_by_one_thread_also_on_resume(tmp_path):
    def from_database(stream):
        connection = sqlite3.connect(":memory:")
        for row in stream.rows:
            connection.execute("select 1")
            yield row

    settings = {"given": {"train_dataset": Stream()}, "budget": 48, "max_steps": 2, **batch(2)}
    with mock.patch.object(Stream, "__iter__", from_database):
        whole = train(tmp_path, **SAVING, **settings)
        resumed = train(tmp_path, resume=str(tmp_path / "checkpoint-1"), **settings)
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


def run_on_shuffled(folder, form, **settings):
    return train(folder, form=form, given=shuffled(form), max_steps=5, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(("form", "sharding"), [("tokens", {}), ("completions", FSDP)])
def test_three_ranks_match_the_original_and_two_resume_them(ranks, tmp_path, form, sharding):
    theirs = run_on_shuffled(tmp_path, form, ours=False, **batch(6), **EVALUATED)
    settings = sharding | {"budget": 24}
    saving = batch(2) | SAVING | EVALUATED | {"save_steps": 4}
    for ours in ranks.run(3, run_on_shuffled, tmp_path, form, **settings, **saving):
        assert 3 in ours.cp_sizes
        assert_alike(ours, theirs, LOGGED + (LOGGED_BY_TRL if form != "tokens" else ()))
    checkpoint, settings = str(tmp_path / "checkpoint-4"), settings | batch(1, 2)
    for resumed in ranks.run(2, run_on_shuffled, tmp_path, form, resume=checkpoint, **settings):
        assert resumed.events[0] == ("begin", 4)
        torch.testing.assert_close(resumed.weights, theirs.weights, rtol=0, atol=2e-6)


def run_with_workers(folder, workers, **settings):
    if workers:
        multiprocessing.set_start_method("fork", force=True)  # a rank inherits the pool's method
    given = {"train_dataset": make_data("tokens").to_iterable_dataset(num_shards=3)}
    return train(folder, given=given, dataloader_num_workers=workers, **settings)


@pytest.mark.slow
def test_workers_give_the_originals_order_and_open_no_file_for_each_row(tmp_path):
    """In ranks of its own, since a process that has used gRPC must not fork."""
    with closing(RankPool(tmp_path)) as ranks:
        (theirs,) = ranks.run(1, run_with_workers, tmp_path, 2, ours=False, **batch(4))
        ours, _ = ranks.run(2, run_with_workers, tmp_path, 2, budget=24, **batch(2))
        assert_alike(*ranks.run(1, run_on_tensors_with_few_files, tmp_path)[0])
    assert_alike(ours, theirs)
    in_order = run_with_workers(tmp_path, 0, ours=False, **batch(4))
    assert in_order.series("loss")[1] != pytest.approx(theirs.series("loss")[1], rel=1e-4)


def run_on_tensors_with_few_files(folder):
    multiprocessing.set_start_method("fork", force=True)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    rows = [{"input_ids": ids, "labels": ids} for ids in map(torch.tensor, [[7, 8]] * 256)]
    given = {"train_dataset": Stream(rows), "data_collator": transformers.default_data_collator}
    settings = {"dataloader_num_workers": 1, "max_steps": 1, "budget": 512, **batch(256)}
    return train(folder, given=given, **settings), train(
        folder, ours=False, given=given, **settings
    )


def fault_on_one_rank(folder, how):
    rows = Stream().rows
    spoilt = {"raises": [OSError("no route")], "ends": [], "differs": rows[:4]}[how]
    stream = Stream(rows[:5] + spoilt if dist.get_rank() == 1 else rows)
    return fault(
        folder, given={"train_dataset": stream}, budget=24, save_strategy="steps", **batch(2)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("raises", "train_dataset failed in the batch that begins at row 4: OSError: no route"),
        ("ends", "rank 1 has train_dataset from row 4 = 1 rows"),
        ("differs", "rank 1 has train_dataset from row 4 = 4 rows"),
    ],
    ids=["raises", "ends", "differs"],
)
def test_a_fault_on_one_rank_stops_all_with_the_earlier_steps_saved(ranks, tmp_path, how, expected):
    assert all(expected in each for each in ranks.run(2, fault_on_one_rank, tmp_path, how))
    record = json.loads((tmp_path / "checkpoint-1" / "dyncp_batches.json").read_text())
    assert record["stream"]["steps"] == 1


def fault_of_unequal_lengths(folder):
    stream = SizedStream(Stream().rows[: 8 + 4 * dist.get_rank()])
    return fault(folder, given={"train_dataset": stream}, budget=24, max_steps=1, **batch(2))


@pytest.mark.slow
def test_streams_that_state_different_lengths_are_refused(ranks, tmp_path):
    for message in ranks.run(2, fault_of_unequal_lengths, tmp_path):
        assert "rank 1 has the number of batches in train_dataset = 3" in message
