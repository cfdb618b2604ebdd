"""The cost formula, against the reference and against figures worked out by hand."""

from dataclasses import replace

import pytest

from scheduler_service.errors import InputError
from scheduler_service.planning import CostModel, Topology, microbatch_seconds, plan_batch
from scheduler_service.planning.geometry import domain_ranks_per_node, groups_of, inner_ring_size
from tests.planning.cases import odd_case
from tests.planning.reference import LLAMA, best_possible, pack_seconds

FREE = CostModel(0, 0, 0, 0, 0, 0)


def test_the_formula_agrees_with_the_reference_on_every_group():
    for seed in range(60):
        lengths, topology, cost = odd_case(seed, "free")
        roomy = replace(topology, max_tokens_per_rank=2**30)
        for size in topology.cp_sizes:
            for group in groups_of(topology.ranks, size):
                expected = pack_seconds(lengths, group[0], size, roomy, cost)
                seconds = microbatch_seconds(lengths, group[0], size, topology, cost)
                assert seconds == pytest.approx(expected, rel=1e-9), seed


@pytest.mark.parametrize(("ring", "seconds"), [("flat", 4 + 3 * 10), ("two_level", 8 + 10)])
def test_a_lap_inside_the_node_hides_most_of_a_crossing(ring, seconds):
    """Four steps of attention of 4 s each; a hop takes 2 s in a node and 10 s across."""
    topology = Topology(4, ranks_per_node=2, ring=ring)
    assert microbatch_seconds([8], 0, 4, topology, CostModel(0, 1, 0, 0, 1, 5)) == seconds


def test_window_layers_grow_with_the_window_and_not_with_the_sample():
    halos = replace(FREE, window=128, halo_per_token_in_node=1)
    assert [microbatch_seconds([n], 0, 4, Topology(4), halos) for n in (4096, 32768)] == [256] * 2
    work = replace(FREE, window=128, window_per_token_squared=1)
    short, long, longer = (microbatch_seconds([n], 0, 1, Topology(1), work) for n in (9, 500, 501))
    assert (short, longer - long) == (81, 2 * 128)


def test_no_plan_beats_the_bound_under_any_terms():
    for seed in range(60):
        lengths, topology, cost = odd_case(seed, "free")
        if topology.ranks <= 6:
            bound = plan_batch(lengths[:2], topology, cost).lower_bound_seconds
            assert bound <= best_possible(lengths[:2], topology, cost) * (1 + 1e-9), seed


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"window": 1.5}, "window is 1.5"),
        ({"window": -1}, "window is -1"),
        ({"halo_per_token_in_node": 1e-6}, "window is 0"),
        ({"weight_traffic": float("nan")}, "weight_traffic is nan"),
    ],
)
def test_senseless_terms_are_refused(terms, message):
    with pytest.raises(InputError, match=message):
        replace(LLAMA, **terms)


def test_an_unknown_ring_is_refused():
    with pytest.raises(InputError, match="flat, two_level"):
        Topology(8, ring="double")


def test_every_inner_ring_lies_in_one_node():
    for per_node in range(1, 9):
        for size in (1, 2, 3, 4, 6, 8, 12, 24):
            for group in groups_of(24, size):
                inner = inner_ring_size(group[0], size, per_node, "two_level")
                laps = [group[first : first + inner] for first in range(0, size, inner)]
                assert all(len(lap) == inner for lap in laps)
                assert all(lap[0] // per_node == lap[-1] // per_node for lap in laps)


def test_tensor_peers_and_stages_leave_fewer_domain_ranks_in_a_node():
    assert [domain_ranks_per_node(8, 6, tensor) for tensor in (1, 2, 16)] == [8, 4, 1]
    assert domain_ranks_per_node(8, 6, 1, pipeline_stages=2) == 2
