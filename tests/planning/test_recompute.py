"""The planner chooses each microbatch's recompute, together with its CP size."""

import random
from dataclasses import replace
from statistics import mean

import pytest

from scheduler_service.planning import Recompute, Topology, plan_batch, step_seconds
from scheduler_service.planning.batch import Batch
from scheduler_service.planning.bound import lower_bound_seconds
from tests.planning.cases import SYNCS, lognormal, long_tailed, odd_recompute_case, topology_for
from tests.planning.reference import (
    BUDGETS,
    RECOMPUTING,
    best_possible,
    budget_of,
    check_plan,
    cost_under,
)

NONE, KEPT, FULL = Recompute(0), Recompute(4), Recompute(4, True)


def planned(lengths, topology, cost=RECOMPUTING, ties=None):
    plan = plan_batch(lengths, topology, cost, ties)
    check_plan(plan, lengths, topology, cost)
    return plan


def under_one_policy(recompute, lengths, topology):
    cost = cost_under(recompute, topology, RECOMPUTING)
    budget = budget_of(recompute, topology)
    return plan_batch(lengths, topology.with_budget(budget), cost).predicted_seconds


@pytest.mark.parametrize("sync", SYNCS)
def test_any_mix_of_budgets_constraints_and_costs_gives_a_valid_plan(sync):
    for seed in range(60):
        lengths, topology, cost = odd_recompute_case(seed, sync)
        plan = planned(lengths, topology, cost)
        assert step_seconds(plan, lengths, topology, cost) == plan.predicted_seconds
        # A plan never reports a bound above its own time, so the bound is checked apart from it.
        bound = lower_bound_seconds(Batch(lengths, topology, cost.window), cost)
        assert plan.lower_bound_seconds == pytest.approx(bound, rel=1e-9), seed


@pytest.mark.parametrize("sync", SYNCS)
def test_a_wider_ring_is_weighed_against_more_recompute(sync):
    """Each sample fits one rank only if all its layers repeat, and two ranks if none does."""
    topology = Topology(2, 8, 16384, sync, recompute_budgets=(4096, 0, 0, 0, 8192))
    for per_hop, expected in [(0.001, (2, NONE)), (0.5, (1, KEPT))]:
        plan = planned([8192, 8192], topology, replace(RECOMPUTING, per_hop=per_hop))
        assert {(mb.cp_size, mb.recompute) for mb in plan.microbatches} == {expected}


@pytest.mark.parametrize("sync", SYNCS)
def test_one_long_sample_does_not_make_the_short_ones_recompute(sync):
    topology = topology_for(sync, 4, **BUDGETS)
    lengths = [131072, *long_tailed(1, 600, 500, longest=4000)]
    plan = planned(lengths, topology)
    assert [mb.recompute for mb in plan.microbatches if 0 in mb.samples] == [FULL]
    spared = [i for mb in plan.microbatches if mb.recompute == NONE for i in mb.samples]
    assert len(spared) > 400 or sync == "pipeline"  # which hides them in the long one's bubble
    assert plan.predicted_seconds < under_one_policy(FULL, lengths, topology)


@pytest.mark.parametrize("sync", SYNCS)
@pytest.mark.parametrize(("longest", "policies"), [(30_000, [NONE]), (131072, [KEPT, FULL])])
def test_no_single_policy_is_faster(sync, longest, policies):
    topology, lengths = topology_for(sync, 8, **BUDGETS), lognormal(3, 60, longest)
    seconds = planned(lengths, topology).predicted_seconds
    for policy in policies:
        assert seconds <= under_one_policy(policy, lengths, topology) * (1 + 1e-9)


@pytest.mark.parametrize(("sync", "most"), [("free", 1.03), ("lockstep", 1.05)])
@pytest.mark.parametrize(("ranks", "samples"), [(8, 200), (128, 4096)])
def test_large_batches_come_close_to_the_bound(sync, most, ranks, samples):
    plan = planned(lognormal(4, samples), topology_for(sync, ranks, ring="two_level", **BUDGETS))
    assert plan.predicted_seconds <= most * plan.lower_bound_seconds


@pytest.mark.parametrize("sync", ["lockstep", "pipeline"])
def test_a_round_that_must_agree_still_differs_from_the_next(sync):
    topology = topology_for(sync, 8, recompute_by_round=True, **BUDGETS)
    lengths = lognormal(5, 400)
    plan = planned(lengths, topology)
    assert len({(mb.round, mb.recompute) for mb in plan.microbatches}) == plan.rounds
    assert plan.predicted_seconds < 0.97 * under_one_policy(KEPT, lengths, topology)


@pytest.mark.parametrize("sync", SYNCS)
def test_tied_samples_get_the_recompute_that_they_need_together(sync):
    topology = topology_for(sync, 1, **BUDGETS)
    plan = planned([4000, 4000, 4000], topology, ties=[0, 0, 1])
    found = {mb.samples: mb.recompute for mb in plan.microbatches}
    assert found == {(0, 1): Recompute(2), (2,): NONE}


@pytest.mark.parametrize("sync", SYNCS)
@pytest.mark.parametrize("traffic", [0, 1.5])
def test_tiny_batches_come_close_to_exhaustive_search(sync, traffic):
    ratios, cost = [], replace(RECOMPUTING, weight_traffic=traffic)
    topology = Topology(2, sync=sync, pipeline_stages=1 + (sync == "pipeline"), **BUDGETS)
    for seed in range(10):
        draw = random.Random(seed).random
        lengths = [1 + int(draw() * draw() * draw() * 65536) for _ in range(3)]
        best = best_possible(lengths, topology, cost)
        assert lower_bound_seconds(Batch(lengths, topology, 0), cost) <= best * (1 + 1e-9)
        ratios.append(planned(lengths, topology, cost).predicted_seconds / best)
    assert min(ratios) >= 1 - 1e-9 and max(ratios) < 1.1 and mean(ratios) < 1.01
