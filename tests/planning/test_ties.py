"""Tied samples share a microbatch."""

import random

import pytest

from scheduler_service.errors import InputError
from scheduler_service.planning import Topology, plan_batch
from tests.planning.cases import SYNCS, long_tailed, odd_case, topology_for
from tests.planning.reference import LLAMA, check_plan, padded_pack

every_sync = pytest.mark.parametrize("sync", SYNCS)


def planned(lengths, topology, cost, ties):
    plan = plan_batch(lengths, topology, cost, ties)
    check_plan(plan, lengths, topology, cost)
    homes = {(ties[i], n) for n, mb in enumerate(plan.microbatches) for i in mb.samples}
    assert len(homes) == len(set(ties))
    return plan


@every_sync
def test_any_ties_are_kept_or_are_refused_only_if_they_fit_no_group(sync):
    refused = 0
    for seed in range(80):
        lengths, topology, cost = odd_case(seed, sync)
        draw = random.Random(seed)
        lengths = [1 + int(n * draw.random() * 0.7) for n in lengths]
        ties = [int(draw.random() * len(lengths) * 0.7) - 3 for _ in lengths]
        tied = [[n for n, own in zip(lengths, ties, strict=True) if own == t] for t in set(ties)]
        budget, sizes = topology.max_tokens_per_rank, topology.cp_sizes
        if all(any(padded_pack(t, c, topology)[1] <= c * budget for c in sizes) for t in tied):
            planned(lengths, topology, cost, ties)
        else:
            refused += 1
            with pytest.raises(InputError, match="fit no group"):
                plan_batch(lengths, topology, cost, ties)
    assert 0 < refused < 50


@pytest.mark.parametrize(("sync", "most"), [("free", 1.02), ("lockstep", 1.05)])
def test_pairs_come_close_to_the_bound(sync, most):
    lengths = long_tailed(1, 400, longest=30_000)
    ties = [i % 200 for i in range(400)]
    plan = planned(lengths, Topology(16, sync=sync, ring="two_level"), LLAMA, ties)
    assert plan.predicted_seconds <= most * plan.lower_bound_seconds


@every_sync
def test_a_tie_whose_padding_suits_only_a_small_group_runs_beside_one_that_needs_a_large(sync):
    topology = topology_for(sync, 4, max_tokens_per_rank=8)
    plan = planned([1] * 8 + [30], topology, LLAMA, [0] * 8 + [1])
    assert sorted(mb.cp_size for mb in plan.microbatches) == [1, 4]


def test_only_which_labels_are_equal_matters():
    lengths, topology = [5, 900, 5, 900, 70, 70], Topology(2)
    assert plan_batch(lengths, topology, LLAMA, range(6)) == plan_batch(lengths, topology, LLAMA)
    forms = ([0, 0, 1, 1, 2, 3], [9, 9, -4, -4, 2**63 + 1, 2**63])
    assert len({plan_batch(lengths, topology, LLAMA, ties) for ties in forms}) == 1


@pytest.mark.parametrize(
    ("ties", "message"),
    [
        ([7, 1, 7], r"2 tied samples 0, 2 fit no group.* 19 tokens.* 24 on 2 ranks that hold 20"),
        ([0, 0], "2 ties for 3 lengths"),
        ([[0, 1], [2]], "flat sequence"),
        ([0, None, 1], "sample 1 has tie None"),
    ],
)
def test_impossible_ties_are_refused(ties, message):
    with pytest.raises(InputError, match=message):
        plan_batch([9, 3, 10], Topology(2, max_tokens_per_rank=10), LLAMA, ties)
