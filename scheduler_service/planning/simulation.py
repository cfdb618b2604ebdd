"""Step time of a plan."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from scheduler_service.planning.cost import CostModel, microbatch_seconds
from scheduler_service.planning.plan import Plan
from scheduler_service.planning.topology import Topology


def step_seconds(plan: Plan, lengths: Sequence[int], topology: Topology, cost: CostModel) -> float:
    """When the last rank finishes."""
    clock = np.zeros(topology.ranks)
    last = 0
    for mb in plan.microbatches:
        if mb.round != last and topology.sync != "free":
            clock[:] = clock.max()
        last = mb.round
        own = [lengths[i] for i in mb.samples]
        group = clock[mb.first_rank : mb.first_rank + mb.cp_size]
        group[:] = group.max() + microbatch_seconds(own, mb.first_rank, mb.cp_size, topology, cost)
    return float(clock.max())
