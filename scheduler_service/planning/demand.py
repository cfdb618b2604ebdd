"""What a planning call will take, known before it starts."""

from __future__ import annotations

from typing import NamedTuple

from scheduler_service.planning.topology import Topology


class Demand(NamedTuple):
    """Upper estimates for one call of `plan_batch` on one core, compiling aside."""

    cpu_seconds: float
    memory_bytes: int


def planning_demand(samples: int, tokens: int, topology: Topology) -> Demand:
    """The demand of a batch of `samples` whose lengths sum to `tokens`."""
    packs = min(samples, 8 * topology.ranks + 8 * tokens // topology.max_tokens_per_rank)
    seconds = 0.1 + min(5e-5 * samples, 3.0) + 5e-6 * samples + 3e-5 * packs
    return Demand(seconds, 2**24 + 400 * samples + 1500 * packs + 64 * topology.ranks)
