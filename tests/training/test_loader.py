"""The loader as a library, on real ranks."""

import argparse
import json
import threading
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

from scheduler_service.client import SchedulerClient
from scheduler_service.data import BatchSpec, DataSource, Row
from scheduler_service.errors import DyncpError
from scheduler_service.job import JobSpec
from scheduler_service.planning import Topology, microbatch_seconds
from tests.planning.reference import RECOMPUTING, budget_of
from tests.service.support import eventually
from tests.service_process import ServiceProcess
from tests.training.harness import (
    DEAR_RINGS,
    make_documents,
    mixed_lengths,
    words,
    write_dataset,
)
from trainer.loader import Loader, add_loader_arguments, prefetch

LENGTHS = [60, 3, 17, 40, 9, 31, 1, 22, 14, 5, 28]


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "data.arrow", make_documents(LENGTHS))


def make_loader(path, *, cap=32, sync="free", batch=None, topology=None, **options):
    shape = Topology(dist.get_world_size(), max_tokens_per_rank=cap, sync=sync, **(topology or {}))
    spec = JobSpec(BatchSpec(**({"global_batch_size": 4} | (batch or {}))), shape, DEAR_RINGS)
    source = path if isinstance(path, SchedulerClient) else [DataSource(str(path))]
    return Loader(spec, source, **options)


def own_rows(step):
    """Each sample of the step appears on one rank: the first of its group."""
    leading = [mb for mb in step if mb.samples and mb.layout.group.index == 0]
    return [row for mb in leading for row in mb.samples.rows.tolist()]


def read_rows(path, state=None, stop_at=None, **options):
    rows = {}
    with make_loader(path, **options) as loader:
        if state:
            loader.load_state_dict(json.loads(state))
        for step in loader:
            rows[step.iteration] = own_rows(step)
            if step.iteration + 1 == stop_at:
                break
        return rows, json.dumps(loader.state_dict())


def by_iteration(results):
    return {at: sorted(r for rows, _ in results for r in rows[at]) for at in results[0][0]}


def fault_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except DyncpError as error:
        return str(error)
    return None


def test_epochs_end_cleanly_with_every_row_once_per_epoch(ranks, data):
    steps = by_iteration(ranks.run(3, read_rows, data, batch={"epochs": 2}))
    assert list(steps) == list(range(6))
    assert sorted(row for rows in steps.values() for row in rows) == sorted(list(range(11)) * 2)


def test_resuming_anywhere_on_other_hardware_gives_the_unbroken_rows(ranks, data):
    unbroken = by_iteration(ranks.run(4, read_rows, data, train_iters=14))
    resumed, state = {}, None
    # Two stops inside an epoch, and one at 11 × 4 samples, which is an epoch's boundary.
    for world, cap, stop_at in [(2, 32, 3), (3, 64, 4), (1, 99, 11), (4, 16, None)]:
        results = ranks.run(
            world, read_rows, data, state, stop_at, cap=cap, prefetch=8, train_iters=14
        )
        resumed |= by_iteration(results)
        state = results[-1][1]
        assert json.loads(state)["iteration"] == (stop_at or 14)
    assert resumed == unbroken


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 5}, "seed = 1234 and this one has 5"),
        ({"global_batch_size": 2}, "global_batch_size = 4"),
        ({"epochs": 2}, "epochs = 1"),
    ],
)
def test_a_resume_that_would_skip_or_repeat_samples_is_refused(ranks, data, change, message):
    ((_, state),) = ranks.run(1, read_rows, data, cap=64, batch={"epochs": 1})
    (fault,) = ranks.run(1, fault_of, read_rows, data, state, cap=64, batch={"epochs": 1} | change)
    assert message in fault


def test_a_resume_on_changed_data_is_refused(ranks, data):
    ((_, state),) = ranks.run(1, read_rows, data, cap=64, train_iters=2)
    write_dataset(data, make_documents(LENGTHS, seed=1))
    assert "data.arrow" in ranks.run(1, fault_of, read_rows, data, state, cap=64, train_iters=4)[0]


def change_data_midway(path):
    with make_loader(path, train_iters=200) as loader:
        for step in loader:
            if step.iteration == 1 and dist.get_rank() == 0:
                write_dataset(path.with_suffix(".new"), make_documents(LENGTHS, seed=1)).rename(
                    path
                )
            time.sleep(0.02)


def test_data_that_changes_under_a_running_job_is_refused(ranks, data):
    assert all("data.arrow" in fault for fault in ranks.run(2, fault_of, change_data_midway, data))


def describe_step(path, **options):
    with make_loader(path, train_iters=1, **options) as loader:
        (step,) = loader
        return [
            (mb.round, mb.layout.group.ranks, mb.samples is not None, mb.is_last, len(mb.tokens))
            for mb in step
        ]


@pytest.mark.parametrize("sync", ["lockstep", "pipeline"])
def test_every_rank_runs_every_round(ranks, data, sync):
    steps = ranks.run(4, describe_step, data, cap=16, sync=sync, batch={"global_batch_size": 11})
    rounds = [[number for number, *_ in step] for step in steps]
    assert rounds == [list(range(len(rounds[0])))] * 4


def test_rounds_are_filled_to_their_multiple_with_zero_weight(ranks, tmp_path):
    path = write_dataset(tmp_path / "eights.arrow", make_documents([8] * 5))
    options = {"batch": {"global_batch_size": 5}, "topology": {"round_multiple": 4}}
    (step,) = ranks.run(1, describe_step, path, cap=8, sync="pipeline", **options)
    assert sorted(real for _, _, real, *_ in step) == [False] * 3 + [True] * 5


def test_tensors_have_the_planned_length(ranks, tmp_path):
    path = write_dataset(tmp_path / "fives.arrow", make_documents([5, 5, 5]))
    options = {"batch": {"global_batch_size": 3}, "topology": {"min_cp_size": 2}}
    for step in ranks.run(2, describe_step, path, cap=8, **options):
        assert sorted(tokens for *_, tokens in step) == [4, 8]


def test_ddp_never_reduces_inside_a_ring_whose_peer_has_work_left(ranks, tmp_path):
    path = write_dataset(tmp_path / "uneven.arrow", make_documents([32, 16]))
    steps = ranks.run(2, describe_step, path, cap=16, batch={"global_batch_size": 2})
    for step in steps:
        assert [is_last for *_, is_last, _ in step] == [False, True]
        assert step[0][1] == (0, 1)
    assert sorted(step[-1][2] for step in steps) == [False, True]


def count_new_groups(path):
    made, new_group = [], dist.new_group
    with make_loader(
        path, cap=16, batch={"global_batch_size": 1, "shuffle": False}, train_iters=101
    ) as loader:
        dist.new_group = lambda *args, **kwargs: made.append(args)
        try:
            sizes = [max(mb.layout.group.size for mb in step) for step in loader]
        finally:
            dist.new_group = new_group
    return made, sizes


def test_a_group_first_needed_at_step_100_exists_from_the_start(ranks, tmp_path):
    path = write_dataset(tmp_path / "late.arrow", make_documents([4] * 100 + [64]))
    assert ranks.run(4, count_new_groups, path) == [([], [1] * 100 + [4])] * 4


def with_one_odd_rank(path):
    make_loader(path, batch={"seed": 7 if dist.get_rank() == 1 else 1})


def test_a_rank_with_other_flags_is_named_with_its_field(ranks, data):
    for fault in ranks.run(3, fault_of, with_one_odd_rank, data):
        assert "rank 1 has batch.seed = 7 where rank 0 has 1" in fault


def test_a_sample_that_cannot_fit_is_refused_at_start_up(ranks, tmp_path):
    fits = write_dataset(tmp_path / "fits.arrow", make_documents([20]))
    assert ranks.run(2, fault_of, read_rows, fits, cap=10, train_iters=1) == [None, None]
    path = write_dataset(tmp_path / "long.arrow", make_documents([3, 21]))
    for fault in ranks.run(2, fault_of, make_loader, path, cap=10):
        assert "long.arrow, row 1 has 21 tokens, and the largest group holds 20" in fault


def iterations_until_fault(path, **options):
    seen = []
    try:
        with make_loader(path, **options) as loader:
            seen.extend(step.iteration for step in loader)
    except DyncpError as error:
        return seen, str(error)
    return seen, None


def test_a_token_beyond_the_vocabulary_stops_all_ranks_at_one_iteration(ranks, tmp_path):
    documents = make_documents([5] * 12)
    documents[9][0][2] = 64
    path = write_dataset(tmp_path / "bad.arrow", documents)
    options = {"vocab_size": 64, "batch": {"shuffle": False}}
    for seen, fault in ranks.run(3, iterations_until_fault, path, **options):
        assert seen == [0, 1]
        assert "bad.arrow, row 9 holds token id 64, beyond the model's vocabulary of 64" in fault


def read_own_rows(path, short_by=0, visuals=()):
    def read_row(dataset, row, start, length):
        return Row(np.full(length - short_by, row), None, visuals=visuals)

    with make_loader(path, batch={"epochs": 1}, read_row=read_row) as loader:
        return [
            token
            for step in loader
            for mb in step
            for token in mb.tokens[~mb.padding_mask].tolist()
        ]


def test_users_can_fetch_their_own_rows_for_a_file_of_lengths(ranks, tmp_path):
    np.save(path := tmp_path / "lengths.npy", LENGTHS)
    first, second = ranks.run(2, read_own_rows, path)
    assert np.bincount(first + second).tolist() == LENGTHS
    assert "but was planned as" in ranks.run(2, fault_of, read_own_rows, path, 1)[0]
    for fault in ranks.run(2, fault_of, read_own_rows, path, visuals=["cat.jpg"]):
        assert "has 'str' in `visuals`" in fault and "dyncp prepare --processor" in fault
    assert "holds lengths but no tokens" in ranks.run(2, fault_of, make_loader, path)[0]


def stall_on_rank_1(path):
    """The error of each rank, while rank 1 is stuck reading the row of iteration 1."""
    released = threading.Event()

    def read_row(dataset, row, start, length):
        if row == 1 and dist.get_rank() == 1:
            released.wait(120)
        return Row(np.zeros(length, int), None)

    batch = {"global_batch_size": 1, "shuffle": False, "epochs": 1}
    with make_loader(path, batch=batch, topology={"min_cp_size": 2}, read_row=read_row) as loader:
        steps = iter(loader)
        next(steps)
        # The deadline is short only while nothing can move, so a busy machine cannot miss it.
        stuck = ["ready for iteration 1", "the rows of iteration 1"][dist.get_rank()]
        eventually(lambda: stuck in loader._core._prefetcher.activity)
        usual, loader._agreement.timeout = loader._agreement.timeout, 0.1
        fault = fault_of(next, steps)
        loader._agreement.timeout = usual
        dist.barrier()
        released.set()
    return fault


def test_a_stalled_rank_ends_in_an_error_by_the_deadline(ranks, tmp_path):
    path = write_dataset(tmp_path / "ones.arrow", make_documents([1, 1]))
    waiting, stalled = ranks.run(2, stall_on_rank_1, path)
    assert "no step for 0.1 s: this rank is ready for iteration 1, but another is not" in waiting
    assert "no step for 0.1 s: this rank is reading the rows of iteration 1" in stalled


def wait_seconds_around_a_pause(path):
    """By a clock that only the pause moves."""
    now = [0.0]
    with (
        mock.patch.object(prefetch, "time", SimpleNamespace(perf_counter=lambda: now[0])),
        make_loader(path, train_iters=2) as loader,
    ):
        steps = iter(loader)
        next(steps)
        loader.wait(0)
        now[0] += 5  # as when the ranks meet, and rank 0 is still logging
        return next(steps).wait_seconds


def test_what_a_loop_does_between_its_waits_is_no_wait_for_data(ranks, data):
    assert ranks.run(2, wait_seconds_around_a_pause, data) == [0, 0]


def pause_then_carry_on(path):
    with make_loader(path, train_iters=8) as loader:
        seen = []
        for step in loader:
            seen.append(step.iteration)
            if step.iteration == 2:
                break
        time.sleep(0.3 * dist.get_rank())
        return seen + [step.iteration for step in loader]


def test_a_loop_carries_on_after_a_break(ranks, data):
    assert ranks.run(3, pause_then_carry_on, data) == [list(range(8))] * 3


def adopt_midway(path):
    def predicted(loader):
        return round(next(iter(loader)).summary.predicted_seconds, -2)

    with make_loader(path, batch={"global_batch_size": 1}) as loader:
        before = predicted(loader)
        loader.adopt(replace(DEAR_RINGS, per_microbatch=1000.0 * (1 + dist.get_rank())))
        after, state = predicted(loader), loader.state_dict()
    with make_loader(path, batch={"global_batch_size": 1}) as loader:
        loader.load_state_dict(state)
        return before, after, predicted(loader), loader.revision.number


def test_adopted_constants_are_rank_0s_and_survive_a_resume(ranks, data):
    assert ranks.run(2, adopt_midway, data) == [(0, 1000, 1000, 1)] * 2


def rows_from_flags(argv):
    parser = argparse.ArgumentParser()
    add_loader_arguments(parser)
    with Loader.from_args(parser.parse_args(argv)) as loader:
        held = [mb.samples for step in loader for mb in step if mb.samples]
    return sorted(
        (d, r) for s in held for d, r in zip(s.datasets.tolist(), s.rows.tolist(), strict=True)
    )


def read_from_own_replica(addresses):
    with SchedulerClient([addresses[dist.get_rank()]]) as client:
        return iterations_until_fault(client, train_iters=6)


def test_blends_mounts_and_replicas_through_the_service(ranks, tmp_path):
    (served := tmp_path / "served").mkdir()
    a = write_dataset(served / "a.arrow", make_documents(mixed_lengths(1, 16)))
    b = write_dataset(served / "b.arrow", make_documents([7] * 4))
    job = "--train-iters 3 --global-batch-size 4"
    (local,) = ranks.run(1, rows_from_flags, words(job, "--data-path 3", a, 1, b))
    assert [dataset for dataset, _ in local] == [0] * 9 + [1] * 3
    with ServiceProcess(a, b) as service:
        remote = words(job, "--scheduler-addr", service.address, "--dataset 3 a 1 b")
        assert ranks.run(1, rows_from_flags, remote) == [local]
        (empty := tmp_path / "empty").mkdir()
        (fault,) = ranks.run(
            1, fault_of, rows_from_flags, [*remote, f"--data-path-map={served}={empty}"]
        )
        assert str(empty) in fault
        (tmp_path / "mount").symlink_to(served)
        mapped = [*remote, f"--data-path-map={served}={tmp_path / 'mount'}"]
        assert ranks.run(1, rows_from_flags, mapped) == [local]


OTHER_PLANS = """
import scheduler_service.schedule as schedule
plan = schedule.Schedule.plan
def other(self, iteration):
    result = plan(self, iteration)
    result.digest = result.digest[::-1] if iteration >= 3 else result.digest
    return result
schedule.Schedule.plan = other
"""


def test_ranks_with_different_plans_stop_before_they_run_them(ranks, data):
    with ServiceProcess(data) as one, ServiceProcess(data, prelude=OTHER_PLANS) as other:
        results = ranks.run(3, read_from_own_replica, [one.address, one.address, other.address])
    for seen, fault in results:
        assert seen == [0, 1, 2]
        assert "ranks 2 and 0 hold different plans for iteration 3" in fault


def profiled_lengths(path):
    seen = []

    def note(step):
        seen.extend(length for mb in step for length in mb.samples.lengths.tolist())

    with make_loader(path, cap=64) as loader:
        loader.profile(note)
    return seen


def test_no_probe_is_longer_than_the_jobs_longest_sample(ranks, tmp_path):
    path = write_dataset(tmp_path / "short.arrow", make_documents([31, 5, 12, 9]))
    for lengths in ranks.run(2, profiled_lengths, path):
        assert 16 < max(lengths) <= 31


def profiled_shares(path):
    """The clock is a made-up one, on which a microbatch takes what `RECOMPUTING` predicts."""
    budgets = {"recompute_budgets": (800, 1100, 1500, 2200, 3000)}
    topology = Topology(1, max_tokens_per_rank=4096, **budgets)

    def run(step):
        for mb in step.microbatches:
            lengths = mb.samples.lengths.tolist()
            assert sum(lengths) <= budget_of(mb.recompute, topology)
            took = microbatch_seconds(lengths, 0, 1, topology, RECOMPUTING, recompute=mb.recompute)
            step._stopwatches[mb.round] = SimpleNamespace(seconds=lambda took=took: took)

    prior = replace(RECOMPUTING, recompute_layer_share=0.1)
    with Loader(JobSpec(BatchSpec(4), topology, prior), [DataSource(str(path))]) as loader:
        return loader.profile(run).cost.recompute_layer_share, loader.runtime.settings.policy


def test_a_profile_measures_the_price_of_planned_recompute(ranks, tmp_path):
    path = write_dataset(tmp_path / "long.arrow", make_documents([4000, 5, 12, 9]))
    assert ranks.run(1, profiled_shares, path) == [(pytest.approx(0.25, abs=0.03), "planned")]
