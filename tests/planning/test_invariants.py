"""Whatever the input, a plan is valid and its figures are true."""

import numpy as np
import pytest

from scheduler_service.errors import InputError
from scheduler_service.planning import CostModel, Topology, plan_batch, step_seconds
from scheduler_service.planning.batch import Batch
from scheduler_service.planning.bound import lower_bound_seconds
from tests.planning.cases import SYNCS, long_tailed, odd_case, topology_for
from tests.planning.reference import LLAMA, check_plan, finish, pack_seconds

pytestmark = pytest.mark.parametrize("sync", SYNCS)


def test_any_mix_of_constraints_and_costs_gives_a_valid_plan(sync):
    for seed in range(150):
        lengths, topology, cost = odd_case(seed, sync)
        plan = plan_batch(lengths, topology, cost)
        check_plan(plan, lengths, topology, cost)
        bound = lower_bound_seconds(Batch(lengths, topology, cost.window), cost)
        assert plan.lower_bound_seconds == pytest.approx(bound, rel=1e-9), seed


@pytest.mark.parametrize("ranks", [1, 7, 24, 64])
def test_long_tailed_batches_give_valid_plans(sync, ranks):
    topology = topology_for(sync, ranks)
    lengths = long_tailed(ranks, 8 * ranks, longest=min(131072, topology.max_sample_length))
    check_plan(plan_batch(lengths, topology, LLAMA), lengths, topology, LLAMA)


def test_a_plan_can_be_timed_under_other_costs(sync):
    topology, lengths = topology_for(sync, 12, ranks_per_node=4), long_tailed(1, 60)
    plan = plan_batch(lengths, topology, LLAMA)
    other = CostModel(1e-5, 4e-9, 0.05, 0.0, 3e-6, 5e-5)
    packs = [
        (mb.round, *group, pack_seconds([lengths[i] for i in mb.samples], *group, topology, other))
        for mb in plan.microbatches
        for group in [(mb.first_rank, mb.cp_size)]
    ]
    expected = finish(packs, plan.rounds, topology, other)
    assert step_seconds(plan, lengths, topology, other) == pytest.approx(expected, rel=1e-9)


def test_a_thousand_idle_rounds_and_stages_are_timed_right(sync):
    stages = 1024 if sync == "pipeline" else 1
    topology = Topology(8192, sync=sync, pipeline_stages=stages, round_multiple=1024)
    plan = plan_batch([5, 6, 7], topology, LLAMA)
    idle = {"free": 1, "lockstep": 1024, "pipeline": (1024 + 1023) / 1024}[sync]
    assert plan.rounds == 1024
    assert plan.predicted_seconds == pytest.approx(idle * LLAMA.per_microbatch, rel=0.1)


def test_a_million_short_rows_are_each_planned_once(sync):
    lengths = np.arange(1_000_000) % 7 + 1
    plan = plan_batch(lengths, topology_for(sync, 4), LLAMA)
    packs = [np.array(mb.samples) for mb in plan.microbatches]
    assert np.array_equal(np.sort(np.concatenate(packs)), np.arange(len(lengths)))
    for mb, pack in zip(plan.microbatches, packs, strict=True):
        unit = 1 if mb.cp_size == 1 else 2 * mb.cp_size
        assert (-(-lengths[pack] // unit) * unit).sum() <= 8192 * mb.cp_size
    assert plan.predicted_seconds < 1.03 * plan.lower_bound_seconds


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([], "empty"),
        ([3, 0], "sample 1 has length 0"),
        ([-4], "sample 0 has length -4"),
        ([3, 2.5], "sample 1 has length 2.5"),
        ([3, None], "sample 1 has length None"),
        (["7"], "whole number"),
        ([[1, 2], [3]], "flat sequence"),
        (np.ones((2, 2), int), "flat sequence"),
        ([1, 10**30], "sample 1 has 1,000,000,"),
    ],
)
def test_impossible_lengths_are_refused(sync, lengths, message):
    with pytest.raises(InputError, match=message):
        plan_batch(lengths, Topology(2, sync=sync), LLAMA)
