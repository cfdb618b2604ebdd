"""Plans for ranks that wait for each other only at the step's end.

Run in the right order (`running_order`), no microbatch waits for its group, and the step lasts as
long as the busiest rank. So rounds play no part in the search. It bisects for the shortest limit
within which greedy filling places every sample, evens the ranks out, and numbers rounds last.
"""

from __future__ import annotations

import numpy as np

from scheduler_service.planning.cost import CostModel
from scheduler_service.planning.group_sizes import running_order
from scheduler_service.planning.search.annealing import even_out
from scheduler_service.planning.search.compiling import entry_point, kernel
from scheduler_service.planning.search.filling import (
    Draft,
    clear_ranks,
    fill_level,
    longest_unpacked,
    make_draft,
    restart,
)
from scheduler_service.planning.search.problem import (
    NONE,
    ZERO,
    Ints,
    Packing,
    Problem,
    Records,
    effort,
    make_problem,
)
from scheduler_service.planning.topology import Topology

_PRECISION = 1e-3
_TINY = 1e-30  # ends the bisection when costs are zero


def search(lengths: Ints, topology: Topology, cost: CostModel, bound: float) -> Packing:
    problem = make_problem(lengths, topology, cost)
    draft = make_draft(problem)
    _fill_tightly(problem, draft, bound)
    packing = Packing(draft.packs[: draft.tally.packs], draft.pack_of)
    packing = even_out(problem, packing, True, bound, effort(len(lengths)) * 2 // 3)

    turn = np.argsort(running_order(topology.cp_sizes), kind="stable")
    order = np.argsort(turn[packing.packs["level"]], kind="stable")
    _number_rounds(packing.packs, order, np.zeros(topology.ranks, np.int64))
    return packing


@entry_point
def _fill_tightly(problem: Problem, draft: Draft, bound: float) -> None:
    """Leaves the greedy plan with the shortest limit in `draft`."""
    best, margin = ZERO, 4 * _PRECISION * bound
    while not _fill(problem, draft, bound + margin, best):
        margin = max(3 * margin, _TINY)
    high = bound + margin
    for smallest in range(len(problem.levels)):
        # A few samples may do better with no small groups at all. That costs overhead which
        # evening out cannot remove, so the gain must be clear.
        if smallest:
            if 0.98 * high <= bound or not _fill(problem, draft, 0.98 * high, smallest):
                continue
            best, high = smallest, 0.98 * high
        low = bound
        while high - low > _PRECISION * high + _TINY:
            middle = (low + high) / 2
            low, high = (low, middle) if _fill(problem, draft, middle, best) else (middle, high)
    _fill(problem, draft, high, best)


@kernel
def _fill(problem: Problem, draft: Draft, limit: float, smallest: int) -> bool:
    """Whether all samples fit on levels from `smallest` up, with no rank busy beyond `limit`."""
    task, levels = draft.task, len(problem.levels)
    task.width, task.stack, task.limit = len(draft.room), True, limit
    restart(draft)
    clear_ranks(draft)
    task.smallest_level = smallest
    for level in range(levels - 1, smallest - 1, -1):
        fill_level(problem, draft, level)
    # What is left over gets a larger group, which can use the scraps of time on several ranks.
    for level in range(smallest + 1, levels):
        task.smallest_level = level
        fill_level(problem, draft, level)
    return longest_unpacked(draft) == NONE


@entry_point
def _number_rounds(packs: Records, order: Ints, next_round: Ints) -> None:
    """Gives each pack, in `order`, the first round after all earlier ones of its ranks."""
    for index in order:
        pack = packs[index]
        if pack.count:
            pack.round_number = 0
            for rank in range(pack.first_rank, pack.first_rank + pack.cp_size):
                pack.round_number = max(pack.round_number, next_round[rank])
            for rank in range(pack.first_rank, pack.first_rank + pack.cp_size):
                next_round[rank] = pack.round_number + 1
