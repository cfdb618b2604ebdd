"""A step time that no plan can beat."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from scheduler_service.planning.batch import Batch
from scheduler_service.planning.cost import CostModel, Floats, pack_seconds


def lower_bound_seconds(batch: Batch, cost: CostModel) -> float:
    """The larger of all work spread evenly, and the slowest item alone on its best group.

    The work leaves out transfers between a group's members, and a pipeline's bubble.
    """
    topology = batch.topology
    if choices := topology.recompute_choices:
        cost = cost.with_recompute(choices[0].recompute, topology.layers)
    # NumPy's own sum may round differently from CPU to CPU.
    work = math.fsum(_least_work(batch, cost)[batch.row_of].tolist())
    traffic = cost.weight_traffic * int(batch.lengths.sum()) / topology.max_tokens_per_rank
    alone = [
        seconds_alone(batch, level, inner, cost)
        for level, size in enumerate(topology.cp_sizes)
        for inner in set(topology.inner_ring_sizes(size).values())
    ]
    spread = max(work, traffic) / (topology.ranks * topology.pipeline_stages)
    return max(spread, float(np.min(alone, axis=0).max()))


def seconds_alone(batch: Batch, level: int, inner: int, cost: CostModel) -> Floats:
    """Each row's time as a pack of its own on `cp_sizes[level]` ranks; infinite if too long."""
    size, load = batch.topology.cp_sizes[level], batch.loads[level]
    load = load._replace(tokens=load.tokens + -load.tokens % batch.topology.pack_unit(size))
    return np.where(batch.fits[level], pack_seconds(load, size, inner, cost), np.inf)


def _least_work(batch: Batch, cost: CostModel) -> Floats:
    """Rank-seconds that each row costs in any plan.

    That is its arithmetic, and its tokens' share of the fixed costs of a full pack on the
    smallest group that holds it.
    """
    cost = replace(cost.without_transfers(), weight_traffic=0)
    sizes = np.array(batch.topology.cp_sizes)[batch.fits.argmax(axis=0)]
    fixed = pack_seconds(batch.bare.times(0), sizes, sizes, cost)
    arithmetic = pack_seconds(batch.bare, 1, 1, replace(cost, per_microbatch=0))
    return arithmetic + fixed * batch.bare.tokens / batch.topology.max_tokens_per_rank
