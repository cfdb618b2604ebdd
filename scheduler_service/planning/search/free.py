"""Plans for ranks that wait for each other only at the step's end.

Run in the right order (`running_order`), no microbatch waits for its group, and the step lasts as
long as the busiest rank. So rounds play no part in the search. It bisects for the shortest limit
within which greedy packing places every item (MULTIFIT), balances the ranks, and numbers rounds
last.
"""

from __future__ import annotations

import numpy as np

from scheduler_service.planning.cost import Ints
from scheduler_service.planning.group_sizes import running_order
from scheduler_service.planning.search.balancing import balance
from scheduler_service.planning.search.compiling import entry_point, kernel
from scheduler_service.planning.search.greedy import (
    Draft,
    clear_ranks,
    fill_level,
    largest_unpacked,
    make_draft,
    restart,
)
from scheduler_service.planning.search.problem import NONE, Pack, Packing, Problem
from scheduler_service.planning.search.records import Table

_TINY = 1e-30  # ends the bisection when costs are zero
_GROWTH = 4  # of the margin over the bound, until all items fit


def search(problem: Problem) -> Packing:
    draft = make_draft(problem)
    fill_tightly(problem, draft)
    packing = balance(problem, draft.packing(), problem.tuning.free_effort, free=True)

    turn = np.argsort(running_order(problem.cp_sizes.tolist()), kind="stable")
    order = np.argsort(turn[packing.packs["level"]], kind="stable")
    _number_rounds(packing.packs, order, np.zeros(problem.facts.ranks, np.int64))
    return packing


@entry_point
def fill_tightly(problem: Problem, draft: Draft) -> None:
    """Leaves the greedy plan with the shortest limit in `draft`."""
    bound, precision = problem.facts.bound, problem.tuning.close_enough
    low, margin = bound, precision * bound
    while not _fill(problem, draft, bound + margin):
        low, margin = bound + margin, max(_GROWTH * margin, _TINY)
    high = bound + margin
    while high - low > precision * high + _TINY:
        middle = (low + high) / 2
        low, high = (low, middle) if _fill(problem, draft, middle) else (middle, high)
    _fill(problem, draft, high)


@kernel
def _fill(problem: Problem, draft: Draft, limit: float) -> bool:
    """Whether all items fit, with no rank busy beyond `limit`."""
    task, levels = draft.task, len(problem.cp_sizes)
    task.width, task.stack, task.limit = len(draft.room), True, limit
    restart(draft)
    clear_ranks(draft)
    task.smallest_level = 0
    for level in range(levels - 1, -1, -1):
        fill_level(problem, draft, level)
    # Items that are left over get larger groups, which can use the little time that remains on each
    # of several ranks.
    for level in range(1, levels):
        task.smallest_level = level
        fill_level(problem, draft, level)
    return largest_unpacked(draft) == NONE


@entry_point
def _number_rounds(packs: Table[Pack], order: Ints, next_round: Ints) -> None:
    """Gives each pack, in `order`, the first round after all earlier ones of its ranks."""
    for index in order:
        pack = packs[int(index)]
        if pack.count:
            pack.round_number = 0
            for rank in range(pack.first_rank, pack.first_rank + pack.cp_size):
                pack.round_number = max(pack.round_number, next_round[rank])
            for rank in range(pack.first_rank, pack.first_rank + pack.cp_size):
                next_round[rank] = pack.round_number + 1
