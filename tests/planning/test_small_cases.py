"""Small inputs on which packing and context-parallel trainers are known to go wrong."""

from itertools import permutations

import numpy as np
import pytest

from scheduler_service.errors import InputError
from scheduler_service.planning import CostModel, plan_batch
from tests.planning.cases import SYNCS, topology_for
from tests.planning.reference import LLAMA, check_plan

pytestmark = pytest.mark.parametrize("sync", SYNCS)


def planned(lengths, topology, cost=LLAMA):
    plan = plan_batch(lengths, topology, cost)
    check_plan(plan, lengths, topology, cost)
    return plan


def test_tokens_over_budget_is_only_a_bound_on_microbatches(sync):
    assert len(planned([7] * 8, topology_for(sync, 1, max_tokens_per_rank=8)).microbatches) == 8


def test_padding_counts_against_the_budget(sync):
    topology = topology_for(sync, 2, max_tokens_per_rank=8, min_cp_size=2, max_cp_size=2)
    plan = planned([5, 5, 5], topology)
    assert sorted(len(mb.samples) for mb in plan.microbatches) == [1, 2]
    assert plan.padding_tokens == 9


def test_a_sample_may_fill_the_domain_but_not_exceed_it(sync):
    topology = topology_for(sync, 2, max_tokens_per_rank=10)
    assert [mb.cp_size for mb in planned([20], topology).microbatches] == [2]
    with pytest.raises(InputError, match=r"sample 1 has 21 tokens.*holds 20"):
        plan_batch([3, 21], topology, LLAMA)


def test_only_groups_built_at_init_are_used_in_any_order_of_samples(sync):
    topology = topology_for(sync, 8, max_tokens_per_rank=1024)
    for lengths in permutations([2048, 4096, 2048]):
        assert {mb.cp_size for mb in planned(lengths, topology).microbatches} <= {2, 4, 8}


@pytest.mark.parametrize("ranks", [6, 12, 24])
def test_groups_are_whole_when_the_world_is_not_a_power_of_two(sync, ranks):
    for mb in planned(
        [4096, 4096], topology_for(sync, ranks, max_tokens_per_rank=1024)
    ).microbatches:
        assert mb.cp_size >= 4 and mb.first_rank + mb.cp_size <= ranks


@pytest.mark.parametrize("length", [10, 3000])
def test_one_sample_makes_one_microbatch(sync, length):
    plan = planned([length], topology_for(sync, 8, max_tokens_per_rank=1024))
    assert (len(plan.microbatches), plan.rounds) == (1, 1)


def test_samples_and_packs_pad_for_sequence_parallelism_and_fp8(sync):
    topology = topology_for(sync, 2, min_cp_size=2, sample_multiple=2, pack_multiple=32)
    assert [topology.padded_length(n, 2) for n in (5, 9)] == [8, 16]
    assert topology.pack_length([5, 9], 2) == 64
    assert planned([5, 9], topology).padding_tokens == 64 - 14


def test_rounds_are_made_up_to_their_multiple_without_repeating_a_sample(sync):
    plan = planned([8] * 5, topology_for(sync, 1, max_tokens_per_rank=8, round_multiple=4))
    assert (plan.rounds, len(plan.microbatches)) == (8, 5)


def test_the_square_of_an_int32_length_does_not_overflow(sync):
    topology = topology_for(sync, 1, max_tokens_per_rank=65536)
    plan = planned(np.array([65536], np.int32), topology, CostModel(0, 1, 0, 0, 0, 0))
    assert [plan.predicted_seconds, plan.lower_bound_seconds] == pytest.approx([2**32] * 2)
