"""A service gives exactly the plans that one process would make."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from scheduler_service.costs import DEFAULT_COST, forward_only
from scheduler_service.job import Member, PlanSlice
from scheduler_service.planning import CostModel, Topology, plan_batch
from scheduler_service.wire import convert
from scheduler_service.wire.v1 import scheduler_pb2 as pb
from tests.service.support import (
    LENGTHS,
    in_process,
    jobs_of,
    make_spec,
    member,
    opening,
    slices,
    stats_when,
    take,
)

OTHER_COST = CostModel(1e-3, 1e-3, 0, 0, 0, 0)


def rows_of(rank_slices):
    microbatches = {(mb.round, mb.first_rank): mb for s in rank_slices for mb in s.microbatches}
    return sorted(row for mb in microbatches.values() for row in mb.samples.rows.tolist())


@pytest.mark.parametrize(("ranks", "sync"), [(4, "free"), (6, "lockstep"), (1, "pipeline")])
def test_every_rank_gets_its_slice_of_the_in_process_plan(client, rows, run_id, ranks, sync):
    spec = make_spec(ranks, sync=sync)
    schedule = in_process(spec, rows)
    for rank in range(ranks):
        job = client.open_job(spec, member(run_id, rank, ranks))
        assert job.info == schedule.info
        assert list(job.plans(0, 10)) == slices(schedule, range(10), rank)
    stats_when(client, run_id, planned_iterations=10)


def test_an_epoch_delivers_each_row_once_with_its_length_and_then_ends(client, run_id):
    job = client.open_job(make_spec(1, epochs=1), member(run_id, world_size=1))
    samples = [mb.samples for each in job.plans(0) for mb in each.microbatches]
    delivered = [pair for s in samples for pair in zip(s.rows, s.lengths, strict=True)]
    assert sorted(delivered) == list(enumerate(LENGTHS))
    assert job.info.iterations == 9
    assert list(job.plans(9)) == list(job.plans(3, 3)) == list(job.plans(3, 1)) == []


def test_a_blend_in_token_batches_of_split_rows_crosses_the_wire(client, rows, short_rows, run_id):
    batch = {"global_batch_size": None, "global_batch_tokens": 400, "seed": 0, "shuffle": False}
    spec = make_spec(4, ("rows", "short"), (0.7, 0.3), seq_length=50, overlong="split", **batch)
    job = client.open_job(spec, member(run_id, 2))
    assert list(job.plans(0, 5)) == slices(in_process(spec, rows, short_rows), range(5), 2)


def test_a_stream_reopens_at_any_iteration(client, rows, run_id):
    """Iteration 8 holds an epoch's end, and 3 follows 8 slices that were only prefetched."""
    job, schedule = client.open_job(make_spec(), member(run_id)), in_process(make_spec(), rows)
    for start, count in [(0, 8), (3, 2), (8, 2), (5, 1), (6, 4), (1_000_000, 2), (0, 1)]:
        assert take(job.plans(start), count) == slices(schedule, range(start, start + count))


def test_another_world_size_or_budget_gets_the_same_rows(client, run_id):
    steps = []
    for ranks, cap in [(4, 64), (3, 128), (1, 999)]:
        spec = make_spec(ranks, cap=cap)
        jobs = [client.open_job(spec, member(f"{run_id}{ranks}", r, ranks)) for r in range(ranks)]
        by_iteration = zip(*(job.plans(7, 10) for job in jobs), strict=True)
        steps.append([rows_of(rank_slices) for rank_slices in by_iteration])
    assert steps[0] == steps[1] == steps[2]
    assert [len(step) for step in steps[0]] == [12] * 3


def test_tensor_parallel_peers_read_the_same_slices(client, rows, run_id):
    for world_rank in (2, 3):
        job = client.open_job(make_spec(), Member(run_id, 1, world_rank, 8))
        assert list(job.plans(0, 3)) == slices(in_process(make_spec(), rows), range(3), 1)
    assert jobs_of(client)[run_id]["missing_ranks"] == [0, 1, 4, 5, 6, 7]


def test_two_runs_of_one_spec_keep_their_own_cursors(client, run_id):
    for name, count in [("a", 2), ("b", 5)]:
        list(client.open_job(make_spec(1), member(run_id + name, 0, 1)).plans(0, count))
    for name, count in [("a", 2), ("b", 5)]:
        assert stats_when(client, run_id + name, state="idle")["ranks"][0]["cursor"] == count


def test_ranks_adopt_a_revision_one_by_one_within_one_job(client, rows, run_id):
    schedule = in_process(make_spec(), rows)
    revised = schedule.revised(OTHER_COST, 1)
    early, late = (client.open_job(make_spec(), member(run_id, rank)) for rank in (0, 1))
    assert take(early.plans(0), 3) == slices(schedule, range(3))
    early.revise(OTHER_COST, 1)
    assert take(early.plans(3), 3) == slices(revised, range(3, 6))
    assert list(late.plans(0, 3)) == slices(schedule, range(3), 1)
    late.revise(OTHER_COST, 1)
    assert list(late.plans(3, 6)) == slices(revised, range(3, 6), 1)
    assert slices(revised, [3]) != slices(schedule, [3])
    assert [job["revision"] for name, job in jobs_of(client).items() if run_id in name] == [1]


def test_a_rank_far_behind_the_others_still_gets_every_plan(client, rows, run_id):
    fast, slow = (client.open_job(make_spec(), member(run_id, rank)) for rank in (0, 1))
    waiting = slow.plans(0)
    next(waiting)
    assert [each.iteration for each in fast.plans(0, 100)] == list(range(100))
    assert take(waiting, 8) == slices(in_process(make_spec(), rows), range(1, 9), 1)
    assert jobs_of(client)[run_id]["planned_iterations"] > 100  # old plans were not kept


def test_one_message_and_no_run_id_is_enough_to_look_at_plans(client, stub, rows):
    request = opening(make_spec(), member("", 1), start=40, window=3)
    received = [convert.read(PlanSlice, each) for each in stub.StreamPlans(iter([request]))]
    assert received == slices(in_process(make_spec(), rows), range(40, 43), 1)
    assert not [name for name in jobs_of(client) if "visitor" in name]


def test_a_step_of_a_million_short_rows_is_delivered(client, run_id):
    """Its slice is above gRPC's default limit of 4 MiB."""
    spec = make_spec(1, ("short",), cap=2**16, global_batch_size=1_020_000)
    (step,) = client.open_job(spec, member(run_id, 0, 1)).plans(0, 1)
    delivered = np.concatenate([mb.samples.rows for mb in step.microbatches])
    assert np.bincount(delivered).tolist() == [34] * 30_000
    assert sum(convert.write(pb.Assignment, mb).ByteSize() for mb in step.microbatches) > 4 * 2**20


def test_submitted_lengths_get_the_in_process_plan_however_often_they_are_sent(client):
    lengths = np.random.default_rng(0).integers(1, 700, 50)
    training = Topology(6, 3, 128, "lockstep", round_multiple=2, allowed_cp_sizes=(1, 3, 6))
    scoring = replace(training, max_tokens_per_rank=512)
    for topology, cost in [(training, DEFAULT_COST), (scoring, forward_only(DEFAULT_COST))]:
        with ThreadPoolExecutor(4) as pool:
            calls = [pool.submit(client.plan_lengths, lengths, topology, cost) for _ in range(4)]
        assert [call.result() for call in calls] == [plan_batch(lengths, topology, cost)] * 4
