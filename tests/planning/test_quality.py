"""Plans are good, by simulated step time."""

import random
from dataclasses import replace
from statistics import mean

import pytest

from scheduler_service.planning import CostModel, Topology, plan_batch, step_seconds
from tests.planning.cases import SYNCS, lognormal, long_tailed, odd_case, topology_for
from tests.planning.reference import LLAMA, best_possible, finish


@pytest.mark.parametrize("sync", SYNCS)
def test_tiny_batches_come_close_to_exhaustive_search(sync):
    ratios = []
    for seed in range(15):
        ranks, samples = [(2, 4), (3, 3), (4, 3)][seed % 3]
        stages = 2 if sync == "pipeline" else 1
        topology = Topology(ranks, ranks_per_node=2, sync=sync, pipeline_stages=stages)
        draw = random.Random(seed).random
        lengths = [1 + int(draw() * draw() * topology.max_sample_length) for _ in range(samples)]
        plan, best = plan_batch(lengths, topology, LLAMA), best_possible(lengths, topology, LLAMA)
        assert plan.lower_bound_seconds <= best * (1 + 1e-9)
        ratios.append(plan.predicted_seconds / best)
    assert min(ratios) >= 1 - 1e-9 and max(ratios) < 1.1 and mean(ratios) < 1.01


@pytest.mark.parametrize("cost", [LLAMA, CostModel(1e-5, 4e-10, 0.003, 0.0005, 2e-7, 1e-6)])
@pytest.mark.parametrize("ranks", [8, 40])
@pytest.mark.parametrize(("sync", "most"), [("free", 1.02), ("lockstep", 1.05)])
def test_large_batches_come_close_to_the_bound(sync, most, ranks, cost):
    plan = plan_batch(long_tailed(ranks, 16 * ranks), topology_for(sync, ranks), cost)
    assert plan.predicted_seconds <= most * plan.lower_bound_seconds


@pytest.mark.parametrize("sync", SYNCS)
def test_dynamic_cp_beats_every_fixed_size_on_a_long_tail(sync):
    topology, lengths = topology_for(sync, 32), long_tailed(3, 256, longest=131072)
    dynamic = plan_batch(lengths, topology, LLAMA).predicted_seconds
    for size in (16, 32):
        fixed = replace(topology, min_cp_size=size, max_cp_size=size)
        assert plan_batch(lengths, fixed, LLAMA).predicted_seconds > 1.05 * dynamic


@pytest.mark.parametrize("sync", ["free", "lockstep"])
def test_fixed_cp_fills_its_packs_even_when_transfers_are_exposed(sync):
    topology = topology_for(sync, 32, min_cp_size=16, max_cp_size=16)
    plan = plan_batch([1024] * 1024, topology, LLAMA)
    assert [len(mb.samples) for mb in plan.microbatches] == [128] * 8


@pytest.mark.parametrize("ranks", [24, 40])
def test_free_ranks_never_wait_though_group_sizes_do_not_nest(ranks):
    lengths = [90_000, 75_000, 60_000, 50_000, 40_000, *long_tailed(5, 300)]
    plan = plan_batch(lengths, Topology(ranks), LLAMA)
    sizes = {mb.cp_size for mb in plan.microbatches}
    assert 8 in sizes and sizes & {10, 12}
    busy = [0.0] * ranks
    for mb in plan.microbatches:
        for rank in range(mb.first_rank, mb.first_rank + mb.cp_size):
            busy[rank] += mb.predicted_seconds
    assert plan.predicted_seconds == pytest.approx(max(busy))


@pytest.mark.parametrize(("ranks", "ring"), [(127, "flat"), (251, "two_level"), (254, "flat")])
def test_free_ranks_are_no_slower_than_lockstep_in_awkward_worlds(ranks, ring):
    lengths = lognormal(ranks, 8 * ranks)
    free, lockstep = (
        plan_batch(lengths, Topology(ranks, sync=sync, ring=ring), LLAMA).predicted_seconds
        for sync in ("free", "lockstep")
    )
    assert free <= lockstep


@pytest.mark.parametrize("ranks", [251, 502])
def test_samples_that_must_use_a_huge_ring_share_its_rounds(ranks):
    lengths = lognormal(7, 8 * ranks)
    plan = plan_batch(lengths, Topology(ranks, sync="lockstep"), LLAMA)
    long = sum(n for n in lengths if n > 8192 * ranks // 251)
    rounds = {mb.round for mb in plan.microbatches if mb.cp_size >= 251}
    assert len(rounds) <= long // (ranks * 8192) + 3


def test_a_pipeline_does_not_give_each_sample_a_huge_ring_of_its_own():
    lengths = [9000 + 7 * n for n in range(1500)]
    assert plan_batch(lengths, topology_for("pipeline", 251), LLAMA).rounds < 100


def test_free_ranks_are_no_slower_than_lockstep_under_any_constraints():
    for seed in range(40):
        lengths, topology, cost = odd_case(seed, "free")
        free = plan_batch(lengths, topology, cost)
        lockstep = plan_batch(lengths, replace(topology, sync="lockstep"), cost)
        assert free.predicted_seconds <= lockstep.predicted_seconds * (1 + 1e-9), seed


@pytest.mark.parametrize(("sync", "most"), [("free", 1.02), ("lockstep", 1.03)])
def test_a_two_level_ring_brings_plans_across_nodes_near_the_bound(sync, most):
    lengths = lognormal(1, 700)
    plan = plan_batch(lengths, Topology(56, sync=sync, ring="two_level"), LLAMA)
    assert plan.predicted_seconds <= most * plan.lower_bound_seconds


@pytest.mark.parametrize("sync", SYNCS)
@pytest.mark.parametrize(
    "terms",
    [
        {"per_token_squared": 1e-10, "window": 4096, "window_per_token_squared": 1.5e-9},
        {"per_exchange": 0.05, "exchange_per_token_across_nodes": 1e-4},
        {"weight_traffic": 0.7},
    ],
    ids=["windows", "recurrent", "sharded"],
)
def test_knowing_a_models_layers_gives_a_faster_plan(sync, terms):
    topology, truth = topology_for(sync, 32), replace(LLAMA, **terms)
    lengths = lognormal(2, 200)
    blind = step_seconds(plan_batch(lengths, topology, LLAMA), lengths, topology, truth)
    assert plan_batch(lengths, topology, truth).predicted_seconds < 0.995 * blind


def test_a_pipeline_beats_perfectly_equal_rounds_of_any_number():
    topology, lengths = topology_for("pipeline", 8), long_tailed(2, 400, 300, longest=2048)
    work = sum(n * (LLAMA.per_token + n * LLAMA.per_token_squared) for n in lengths) / 8
    one_rank = replace(topology, ranks=1)
    equal = min(
        finish([(n, 0, 1, work / count + 0.01) for n in range(count)], count, one_rank, LLAMA)
        for count in range(1, 50)
    )
    assert plan_batch(lengths, topology, LLAMA).predicted_seconds < equal
