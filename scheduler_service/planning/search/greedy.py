"""First-fit decreasing up to a time limit, which every sync mode builds on.

Groups are visited from the largest size down. One opens a pack for the largest item that it can
finish in time, unless a smaller group could too. Smaller items then fill the pack, largest first,
until tokens or time run out. The smallest are thus left for last, to fill the gaps.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from scheduler_service.planning.cost import Floats, Ints
from scheduler_service.planning.search.compiling import inlined, kernel
from scheduler_service.planning.search.problem import (
    NO,
    NONE,
    YES,
    ZERO,
    Pack,
    Packing,
    Problem,
    add,
    detail_of,
    kind_of,
    piece_of,
    place,
    retime,
    seconds_adding,
    seconds_alone_under,
)
from scheduler_service.planning.search.records import Table, record, table

_ROUNDING = 1.001  # so that rounding does not reject a filler that costs the same here as elsewhere
# Effort, in steps (see `tuning`):
_ITEMS_PER_STEP = 64  # to unpack
RANKS_PER_STEP = 8  # to clear or to read
_BISECTION_STEPS = 5


class Task:
    """What to fill: `width` ranks from `first_rank`, with no rank busy beyond `limit`."""

    first_rank: int
    width: int
    limit: float
    smallest_level: int
    stack: bool  # whether a rank takes any number of packs, or one
    choice: int  # of recompute, if the round's packs must agree on it; otherwise 0
    quota: int  # after this many packs, leave the level at hand; 0 for no such limit


class Tally:
    packs: int  # finished
    steps: int  # of effort spent
    work: float  # of all items
    work_left: float  # of those that are unpacked


class Draft(NamedTuple):
    """A plan under construction."""

    packs: Table[Pack]
    pack_of: Ints
    onward: Ints  # leads from an item towards the next unpacked one, as in union-find
    room: Floats  # seconds that each rank has left
    task: Task
    tally: Tally

    def packing(self) -> Packing:
        return Packing(self.packs[: self.tally.packs], self.pack_of)


def make_draft(problem: Problem) -> Draft:
    items = len(problem.lengths)
    return Draft(
        table(Pack, items),
        np.zeros(items, np.int64),
        np.arange(items + 1),
        np.zeros(problem.facts.ranks),
        record(Task),
        record(Tally, work=math.fsum(problem.work.tolist())),
    )


@inlined
def restart(draft: Draft) -> None:
    """Unpacks every item."""
    for item in range(len(draft.onward)):
        draft.onward[item] = item
    draft.tally.packs, draft.tally.work_left = 0, draft.tally.work
    draft.tally.steps += len(draft.onward) // _ITEMS_PER_STEP


@inlined
def clear_ranks(draft: Draft) -> None:
    """Gives the task's ranks its whole limit as room."""
    task = draft.task
    for rank in range(task.first_rank, task.first_rank + task.width):
        draft.room[rank] = task.limit
    draft.tally.steps += task.width // RANKS_PER_STEP


@inlined
def largest_unpacked(draft: Draft) -> int:
    item = _unpacked_from(draft.onward, ZERO)
    return item if item < len(draft.pack_of) else NONE


@kernel
def fill_level(problem: Problem, draft: Draft, level: int) -> None:
    """Opens and fills packs on this level's groups among the task's ranks."""
    task, size = draft.task, problem.cp_sizes[level]
    for first in range(task.first_rank, task.first_rank + task.width, size):
        room = np.inf
        for rank in range(first, first + size):
            room = min(room, draft.room[rank])
        draft.tally.steps += size // RANKS_PER_STEP
        while room >= 0:
            largest = largest_unpacked(draft)
            if largest == NONE or _suits_smaller(problem, task, largest, level):
                return
            pack = draft.packs[draft.tally.packs]
            place(problem, pack, level, first)
            if problem.facts.by_round:
                pack.price = pack.last_price = pack.price + task.choice
            item = _largest_fitting(problem, draft, pack, largest, room)
            if item == NONE or (item != largest and _suits_smaller(problem, task, item, level)):
                break
            if task.stack:
                # The rank has time for more packs, so fillers must not make this one recompute.
                needed = detail_of(problem, pack.kind, item).choice
                pack.last_price = pack.price + max(needed, problem.prices[pack.price].usual)
            while item != NONE:
                _pack(problem, draft, pack, item)
                item = _largest_fitting(problem, draft, pack, item, room)
            draft.tally.packs += 1
            used = pack.seconds if task.stack else np.inf
            for rank in range(first, first + size):
                draft.room[rank] -= used
            room -= used
            task.quota -= 1
            if task.quota == 0:
                return


@inlined
def _suits_smaller(problem: Problem, task: Task, item: int, level: int) -> bool:
    """Whether a lower level can run the item within the limit.

    If a rank runs several packs (`task.stack`), the lower level must also not cost more work
    through the extra recompute that it would need.
    """
    for smaller in range(level - 1, task.smallest_level - 1, -1):
        kind = kind_of(problem, smaller, task.first_rank)
        alone = piece_of(problem, kind, item).alone
        if alone > task.limit or task.width % problem.cp_sizes[smaller]:
            continue
        if problem.facts.plain:
            return True
        here = detail_of(problem, kind_of(problem, level, task.first_rank), item)
        there = detail_of(problem, kind, item)
        if problem.facts.by_round:
            if seconds_alone_under(problem, kind, item, task.choice) <= task.limit:
                return True
        elif not (task.stack and there.choice > here.choice and there.work > here.work):
            return True
    return False


@inlined
def _pack(problem: Problem, draft: Draft, pack: Pack, item: int) -> None:
    add(problem, pack, item, 1)
    retime(problem, pack)
    draft.pack_of[item], draft.onward[item] = draft.tally.packs, item + 1
    draft.tally.work_left -= problem.work[item]


@inlined
def _largest_fitting(problem: Problem, draft: Draft, pack: Pack, start: int, room: float) -> int:
    """The largest unpacked item from `start` on that `pack` can take."""
    # The search spends most of its time here, so a plain search gets a copy of its own.
    if problem.facts.plain:
        return _find_fitting(problem, draft, pack, start, room, YES)
    return _find_fitting(problem, draft, pack, start, room, NO)


@inlined
def _find_fitting(
    problem: Problem, draft: Draft, pack: Pack, start: int, room: float, plain: bool
) -> int:
    task, items = draft.task, len(problem.lengths)
    item, stride = _unpacked_from(draft.onward, start), 0
    draft.tally.steps += 1
    if item < items and seconds_adding(problem, pack, item, plain) > room:
        if seconds_adding(problem, pack, items - 1, plain) > room:
            return NONE
        span = items - item
        while span > 1:  # bisects for the last item that is too large
            half = span >> 1
            item += half * (seconds_adding(problem, pack, item + half, plain) > room)
            span -= half
        item = _unpacked_from(draft.onward, item + 1)
        draft.tally.steps += _BISECTION_STEPS
    # That item fits, and nearly always suits the pack. If it would cost too much here, try smaller
    # ones, in growing strides.
    while item < items and not _suits(problem, task, pack, item, room, plain):
        stride += 1 + stride // 2
        item = _unpacked_from(draft.onward, min(item + stride, items))
        draft.tally.steps += 1
    return item if item < items else NONE


@inlined
def _suits(problem: Problem, task: Task, pack: Pack, item: int, room: float, plain: bool) -> bool:
    """Whether the item fits in `room`, and is worth adding to this pack.

    If a rank runs several packs, its spare time is not wasted. So a short item joins a large group
    only if it costs no more there than on its own best group.
    """
    seconds = seconds_adding(problem, pack, item, plain)
    if seconds > room or not (task.stack and pack.count):
        return seconds <= room
    price, tokens = problem.prices[pack.price], piece_of(problem, pack.kind, item).tokens
    if pack.level <= task.smallest_level and pack.last_price <= pack.price + price.usual:
        return True  # there is no cheaper kind of pack
    rounding = _ROUNDING
    if price.pack_unit:
        rounding *= np.ceil(tokens / price.pack_unit) * price.pack_unit / tokens
    return bool((seconds - pack.seconds) * pack.cp_size <= problem.work[item] * rounding)


@inlined
def _unpacked_from(onward: Ints, item: int) -> int:
    """The first unpacked item at or after this one, or the number of items."""
    while onward[item] != item:
        onward[item] = onward[onward[item]]
        item = onward[item]
    return item
