import math
from dataclasses import replace

import pytest

from scheduler_service.errors import InputError
from scheduler_service.planning import Topology
from tests.planning.reference import LLAMA


@pytest.mark.parametrize(
    ("fields", "sizes"),
    [
        ({"ranks": 1}, (1,)),
        ({"ranks": 13}, (1, 13)),
        ({"ranks": 24}, (1, 2, 4, 8, 12, 24)),
        ({"ranks": 40}, (1, 2, 4, 8, 10, 20, 40)),
        ({"ranks": 12, "ranks_per_node": 6}, (1, 2, 3, 6, 12)),
        ({"ranks": 64, "min_cp_size": 3, "max_cp_size": 20}, (4, 8, 16)),
        ({"ranks": 24, "min_cp_size": 6, "max_cp_size": 6}, (6,)),
        ({"ranks": 24, "allowed_cp_sizes": [8, 1, 3]}, (1, 3, 8)),
    ],
)
def test_group_sizes(fields, sizes):
    assert Topology(**fields).cp_sizes == sizes


def test_every_world_has_a_small_family_from_one_rank_to_all():
    for ranks in [*range(1, 600), 5040, 55440]:
        for per_node in (1, 6, 8, 72):
            sizes = Topology(ranks, per_node).cp_sizes
            assert (sizes[0], sizes[-1]) == (1, ranks)
            assert all(ranks % size == 0 for size in sizes)
            assert len(sizes) <= math.log2(ranks) + 3


def test_the_longest_sample_allows_for_padding():
    assert Topology(4, max_tokens_per_rank=11).max_sample_length == 40
    assert Topology(4, max_tokens_per_rank=100, pack_multiple=16).max_sample_length == 384
    assert Topology(4, max_tokens_per_rank=1).max_sample_length == 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ranks": 0}, "ranks is 0"),
        ({"ranks": 2.0}, "whole number"),
        ({"max_tokens_per_rank": True}, "whole number"),
        ({"max_cp_size": 0}, "max_cp_size is 0"),
        ({"sync": "async"}, "free, lockstep, pipeline"),
        ({"pipeline_stages": 2}, "need sync 'pipeline'"),
        ({"min_cp_size": 3, "max_cp_size": 3}, "of 3 divides 8 ranks; choose from 1, 2, 4, 8"),
        ({"min_cp_size": 16}, "no CP size of 16"),
        ({"allowed_cp_sizes": (3,)}, "3 does not divide 8"),
        ({"allowed_cp_sizes": ()}, "holds no CP size"),
        ({"max_tokens_per_rank": 8, "pack_multiple": 16}, "at least 16 tokens"),
    ],
)
def test_impossible_topologies_are_refused(fields, message):
    with pytest.raises(InputError, match=message):
        Topology(**{"ranks": 8} | fields)


@pytest.mark.parametrize("value", [math.nan, math.inf, -1e-9, "1", None, True])
def test_costs_are_finite_numbers_from_zero_up(value):
    with pytest.raises(InputError, match="per_hop is"):
        replace(LLAMA, per_hop=value)
