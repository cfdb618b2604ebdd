"""Where groups lie among ranks and nodes, and how a sample is padded for one.

The planner's predictions and the ranks' execution must agree on these rules, so both import them
from here.
"""

from __future__ import annotations

import math
from typing import Literal

Ring = Literal["flat", "two_level"]


def groups_of(ranks: int, cp_size: int) -> list[range]:
    """The members of every group of one size, which must divide `ranks`."""
    return [range(first, first + cp_size) for first in range(0, ranks, cp_size)]


def inner_ring_size(first_rank: int, cp_size: int, ranks_per_node: int, ring: Ring) -> int:
    """How many consecutive members of a group make a lap inside one node.

    It is `cp_size` if the group lies in one node, and 1 if every hop may cross the slow link.
    """
    if first_rank % ranks_per_node + cp_size <= ranks_per_node:
        return cp_size
    return math.gcd(cp_size, ranks_per_node) if ring == "two_level" else 1


def domain_ranks_per_node(
    gpus_per_node: int, ranks: int, tensor_parallel_size: int = 1, pipeline_stages: int = 1
) -> int:
    """`Topology.ranks_per_node`: how many consecutive DP × CP ranks share a node.

    Tensor-parallel peers count as one such rank. In a pipeline, later stages may begin in the
    middle of a node, so only ranks that share a node in every stage count.
    """
    per_node = max(gpus_per_node // tensor_parallel_size, 1)
    return math.gcd(per_node, ranks) if pipeline_stages > 1 else per_node


def sample_unit(cp_size: int, sample_multiple: int = 1) -> int:
    """What a sample's length is rounded up to a multiple of: each member takes two equal chunks."""
    return sample_multiple * (2 * cp_size if cp_size > 1 else 1)


def padded_length(length: int, cp_size: int, sample_multiple: int = 1) -> int:
    """One sample's length in a group of `cp_size`."""
    return int(length) + -int(length) % sample_unit(cp_size, sample_multiple)
