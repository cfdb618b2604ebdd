"""Estimates the CPU time and memory of a planning call, so that the service can refuse it.

The rates lie above the worst that `benchmarks/plan_demand.py` measures.
"""

from __future__ import annotations

from typing import NamedTuple

from scheduler_service.planning.sharing import MOST_SEARCHES
from scheduler_service.planning.topology import Topology

# A plan may have this many times the rounds that full packs would need, since packs are not full,
# and a pipeline's first and last rounds are short.
_SPARE = 4
_FEW_ROUNDS = 16  # extra rounds that even a small batch may use, to balance the ranks
_RECOMPUTE_SEARCHES = 4  # one after another: one that chooses, and one for each single policy


class Demand(NamedTuple):
    """Upper estimates for one call of `plan_batch` on one core, compiling aside."""

    cpu_seconds: float
    memory_bytes: int


def planning_demand(
    samples: int, tokens: int, topology: Topology, share_prefixes: bool = False, images: int = 0
) -> Demand:
    """The demand of a batch of `samples` whose lengths sum to `tokens`, tied or not."""
    ranks, sizes, stages = topology.ranks, topology.cp_sizes, topology.pipeline_stages
    # A sample that is too long for the smallest group may have to pad for the largest.
    long = min(samples, max(tokens - samples, 0) // max(topology.capacity(sizes[0]), 1))
    padding = samples * (topology.sample_unit(sizes[0]) - 1)
    padding += long * topology.sample_unit(sizes[-1])
    full_packs = (tokens + padding) // topology.budgets[0]
    rounds = min(samples, _FEW_ROUNDS + _SPARE * full_packs // ranks)
    packs = min(samples, rounds * ranks // sizes[0])
    timed_rounds = rounds + topology.round_multiple + stages
    columns = min(2 * packs + 1, ranks)  # of the simulation

    counts_and_rates = [  # how many; seconds and bytes for each
        (1, 0.2, 2**24),
        (min(samples, 2**16), 5e-5, 0),  # the search's effort, which has a ceiling
        (samples, 5e-6, 500),
        (samples * len(sizes), 6e-7, 150),
        (packs, 2e-5, 1200),
        (ranks, 3e-6, 150),
        (rounds * ranks, 2e-7, 0),
        (timed_rounds, 2e-4, 100),
        (timed_rounds * stages, 2e-6, 0),
        (timed_rounds * columns, 1e-7 * stages, 20),
    ]
    searches = _RECOMPUTE_SEARCHES if topology.recompute_choices else 1
    if share_prefixes:
        searches *= MOST_SEARCHES
        counts_and_rates += [(samples * len(sizes), 5e-6, 500), (samples, 1e-5, 500)]  # for cutting
    if images:  # their balancing gets more effort
        counts_and_rates += [(1, 0.3, 0), (min(samples, 2**16), 1.5e-4, 0), (images, 5e-6, 200)]
    return Demand(
        searches * sum(count * seconds for count, seconds, _ in counts_and_rates),
        sum(count * size for count, _, size in counts_and_rates),
    )
