"""A step time that no plan can beat."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from scheduler_service.planning.cost import CostModel, microbatch_seconds
from scheduler_service.planning.topology import Topology


def lower_bound_seconds(lengths: NDArray[np.int64], topology: Topology, cost: CostModel) -> float:
    """The larger of all work spread evenly, and the longest sample alone on its best group.

    Transfers that attention does not hide, and a pipeline's bubble, are left out.
    """
    # NumPy's own sum may round differently from CPU to CPU.
    work = math.fsum(least_work(lengths, topology, cost).tolist())
    longest = int(lengths.max())
    alone = min(
        microbatch_seconds([longest], first_rank, size, topology, cost)
        for size in topology.cp_sizes
        if topology.capacity(size) >= longest
        for first_rank in _kinds_of_group(size, topology)
    )
    return max(work / (topology.ranks * topology.pipeline_stages), alone)


def least_work(
    lengths: NDArray[np.int64], topology: Topology, cost: CostModel
) -> NDArray[np.float64]:
    """Rank-seconds that each sample costs in any plan.

    That is its arithmetic, and its tokens' share of the fixed costs of a full pack on the
    smallest group that holds it.
    """
    reach = np.maximum.accumulate([topology.capacity(size) for size in topology.cp_sizes])
    hops = np.array(topology.cp_sizes)[np.searchsorted(reach, lengths)] - 1
    fixed = (cost.per_microbatch + hops * cost.per_hop) / topology.max_tokens_per_rank
    return np.asarray(lengths * (cost.per_token + lengths * cost.per_token_squared + fixed))


def _kinds_of_group(size: int, topology: Topology) -> set[int]:
    """First ranks of a group inside a node and of one across nodes, as far as they exist."""
    if not topology.ranks_per_node % size:
        return {0}
    firsts = range(0, min(topology.ranks, size * topology.ranks_per_node), size)
    return {0, next((first for first in firsts if topology.spans_nodes(first, size)), 0)}
