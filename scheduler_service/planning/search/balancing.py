"""Evens a packing out by simulated annealing: items move and swap between packs.

The step time is a sum of maxima, which a single move seldom lowers, so it is a poor objective.
Instead each round gets a deadline a little below its slowest pack, and the search minimises the sum
of squared overruns. With each sweep the temperature falls, and the deadlines move up towards the
maxima. Under sync "free" the whole step counts as one round, in which a rank's time is the sum of
its packs'. If ranks wait for the slowest vision tower of a round, and then for its slowest decoder,
the towers count as a further round, with a deadline of their own.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from scheduler_service.planning.cost import Ints
from scheduler_service.planning.search.compiling import entry_point, inlined, kernel
from scheduler_service.planning.search.greedy import RANKS_PER_STEP
from scheduler_service.planning.search.problem import (
    NONE,
    Pack,
    Packing,
    Problem,
    add,
    below,
    detail_of,
    new_seed,
    note_image,
    place,
    retime,
    uniform,
)
from scheduler_service.planning.search.records import Table, record, table

_NEWTON_STEPS = 5
# Under sync "free", one empty pack is added for this many, so that an item can move to a new group.
_PACKS_PER_SPARE = 4
_LEAST_CHANGES = 64  # in a sweep, so that setting its deadlines stays a small part of it
_ITEMS_PER_CHANGE = 4  # in a sweep, beside three changes for each pack
_STEPS_PER_CHANGE = 2.5
_MOST_GAIN = 0.05  # of the step; more idle time than this is beyond small changes
# One move changes the step by about this share, divided by the squared number of items.
_COARSENESS = 4


class _Cell:
    """What a deadline applies to: a rank if ranks run freely, and otherwise a pack."""

    round_number: int
    ranks: float
    seconds: float


class _Round:
    deadline: float
    longest: float
    overrun: float
    late_ranks: float


class _Settings:
    free: bool
    sweeps: int
    changes: int  # tried in each sweep
    # The penalty for each added rank-second, which discourages needlessly large groups.
    work_penalty: float
    # How far a pack's tower lies behind its decoder in `cells` and in `rounds`; 0 if they are one.
    tower_cells: int
    tower_rounds: int


class _State(NamedTuple):
    packs: Table[Pack]
    pack_of: Ints
    candidate: Table[Pack]  # two packs as a change would leave them
    cells: Table[_Cell]
    rounds: Table[_Round]
    seed: Ints
    settings: _Settings


def balance(problem: Problem, start: Packing, effort: float, *, free: bool) -> Packing:
    """The best packing seen, which is no worse than `start`. If `free`, every round must be 0."""
    ranks, items, given = problem.facts.ranks, len(start.pack_of), start.packs
    packs = table(Pack, len(given) + (2 + len(given) // _PACKS_PER_SPARE if free else 0))
    packs[: len(given)] = given
    if free:  # the greedy step held each pack to the recompute of its first item
        packs["last_price"][:] = packs["price"] + problem.facts.choices - 1
    count, parts = given["round_number"].max() + 1, 1 + problem.facts.towers_meet
    cells = table(_Cell, ranks if free else parts * len(given))
    numbers = [given["round_number"] + part * count for part in range(parts)]
    cells["round_number"][:] = 0 if free else np.concatenate(numbers)
    cells["ranks"][:] = 1 if free else np.tile(given["cp_size"], parts)

    changes = _LEAST_CHANGES + 3 * len(packs) + items // _ITEMS_PER_CHANGE
    steps = _STEPS_PER_CHANGE + (given["cp_size"].mean() // RANKS_PER_STEP if free else 0)
    sweeps = effort * problem.facts.effort // (changes * steps)
    settings = record(_Settings, free=free, sweeps=sweeps, changes=changes)
    if problem.facts.towers_meet:
        settings.tower_cells, settings.tower_rounds = len(given), count
    rounds = table(_Round, parts * count)
    state = _State(packs, start.pack_of.copy(), table(Pack, 2), cells, rounds, new_seed(), settings)
    best = Packing(packs.copy(), start.pack_of.copy())
    _anneal(problem, state, best)
    return best


@entry_point
def _anneal(problem: Problem, state: _State, best: Packing) -> None:
    settings, tuning, ranks = state.settings, problem.tuning, problem.facts.ranks
    for index in range(len(state.packs)):
        _charge(state, index, problem.empty, state.packs[index])
    shortest = idle = _step_seconds(state)
    for cell in state.cells:
        idle -= cell.seconds * cell.ranks / ranks
    # The time that ranks now idle in a round sets the scale of what there is to gain. But
    # with only a few items every change is a large one.
    items = len(state.pack_of)
    most_gain = tuning.most_tower_gain if settings.tower_cells else _MOST_GAIN
    least = shortest * (tuning.close_enough + _COARSENESS / (items * items))
    scale = max(min(idle, most_gain * shortest), least) / len(state.rounds)
    for sweep in range(settings.sweeps):
        if shortest <= problem.facts.bound * (1 + tuning.close_enough):
            return
        left = 1 - sweep / settings.sweeps
        overrun = tuning.overrun * scale * (left * left + tuning.final_overrun)
        _set_deadlines(state, overrun * ranks)
        settings.work_penalty = tuning.work_penalty * overrun
        temperature = tuning.temperature * overrun * overrun
        for _ in range(settings.changes):
            _try_change(problem, state, temperature * uniform(state.seed))
        if problem.facts.has_images:
            _find_largest_images(problem, state)
        seconds = _step_seconds(state)
        if seconds < shortest:
            shortest = seconds
            for index in range(len(state.packs)):
                best.packs[index] = state.packs[index]
            for item in range(items):
                best.pack_of[item] = state.pack_of[item]


@kernel
def _find_largest_images(problem: Problem, state: _State) -> None:
    """Corrects the packs that still count an image that has left them as their largest."""
    for pack in state.packs:
        pack.largest_image = pack.next_image = 0.0
    for item in range(len(state.pack_of)):
        pack = state.packs[state.pack_of[item]]
        note_image(pack, detail_of(problem, pack.kind, item).largest_image)
    for index in range(len(state.packs)):
        state.candidate[0] = state.packs[index]
        retime(problem, state.packs[index])
        _charge(state, index, state.candidate[0], state.packs[index])


@kernel
def _step_seconds(state: _State) -> float:
    for row in state.rounds:
        row.longest = 0.0
    for cell in state.cells:
        row = state.rounds[cell.round_number]
        row.longest = max(row.longest, cell.seconds)
    total = 0.0
    for row in state.rounds:
        total += row.longest
    return total


@kernel
def _set_deadlines(state: _State, overrun: float) -> None:
    """Newton's method for the deadline that each round overruns by `overrun` rank-seconds."""
    for row in state.rounds:
        row.deadline = row.longest - overrun
    for _ in range(_NEWTON_STEPS):
        for row in state.rounds:
            row.overrun = row.late_ranks = 0.0
        for cell in state.cells:
            row = state.rounds[cell.round_number]
            if cell.seconds >= row.deadline:
                row.overrun += cell.ranks * (cell.seconds - row.deadline)
                row.late_ranks += cell.ranks
        for row in state.rounds:
            row.deadline += (row.overrun - overrun) / max(row.late_ranks, 1.0)


@inlined
def _try_change(problem: Problem, state: _State, tolerance: float) -> None:
    """Moves an item or swaps two, if the penalty rises by less than `tolerance`."""
    seed, items, free, tuning = state.seed, len(state.pack_of), state.settings.free, problem.tuning
    kind, draw = uniform(seed), uniform(seed)
    item = int(draw * min(2 * uniform(seed), 1.0) * items)  # large ones more often
    source = state.pack_of[item]
    if kind < tuning.swap_odds:  # with an item of about the same size, as a fine adjustment
        reach = 2 * uniform(seed) - 1
        other = item + (1 if reach > 0 else -1)
        other += int(reach * reach * reach * items * tuning.swap_reach)
        if not 0 <= other < items:
            return
        target = state.pack_of[other]
    else:
        other, target = NONE, below(seed, len(state.packs))
    if source == target:
        return
    state.candidate[0], state.candidate[1] = state.packs[source], state.packs[target]
    giver, taker = state.candidate[0], state.candidate[1]
    if free and not taker.count:  # on a random group, most likely of about the same size
        level = giver.level + below(seed, 3) - below(seed, 3)
        level = min(max(level, 0), len(problem.cp_sizes) - 1)
        size = problem.cp_sizes[level]
        place(problem, taker, level, size * below(seed, problem.facts.ranks // size))
    add(problem, taker, item, 1)
    add(problem, giver, item, -1)
    if other != NONE:
        add(problem, giver, other, 1)
        add(problem, taker, other, -1)
    retime(problem, taker)
    retime(problem, giver)
    if giver.seconds + taker.seconds == np.inf:
        return
    gave, took = state.packs[source], state.packs[target]
    if _charge(state, source, gave, giver) + _charge(state, target, took, taker) < tolerance:
        state.packs[source], state.packs[target] = giver, taker
        state.pack_of[item] = target
        if other != NONE:
            state.pack_of[other] = source
    else:
        _refund(state, source, gave, giver)
        _refund(state, target, took, taker)


@inlined
def _charge(state: _State, index: int, before: Pack, pack: Pack) -> float:
    """Moves the cells of the pack at `index` on from `before`. Returns the rise in the penalty."""
    seconds, tower = pack.seconds - before.seconds, pack.tower_seconds - before.tower_seconds
    return _add_seconds(state, index, pack, seconds, tower)


@inlined
def _refund(state: _State, index: int, before: Pack, pack: Pack) -> None:
    """Undoes `_charge`."""
    seconds, tower = before.seconds - pack.seconds, before.tower_seconds - pack.tower_seconds
    _add_seconds(state, index, pack, seconds, tower)


@inlined
def _add_seconds(state: _State, index: int, pack: Pack, seconds: float, tower: float) -> float:
    settings = state.settings
    first, count = (pack.first_rank, pack.cp_size) if settings.free else (index, 1)
    deadline = state.rounds[pack.round_number].deadline
    rise = 0.0
    for number in range(first, first + count):
        rise += _add_to_cell(state.cells[number], seconds - tower, deadline)
    if tower:
        deadline = state.rounds[pack.round_number + settings.tower_rounds].deadline
        rise += _add_to_cell(state.cells[index + settings.tower_cells], tower, deadline)
    return rise + settings.work_penalty * pack.cp_size * seconds


@inlined
def _add_to_cell(cell: _Cell, seconds: float, deadline: float) -> float:
    before = max(cell.seconds - deadline, 0.0)
    cell.seconds += seconds
    after = max(cell.seconds - deadline, 0.0)
    return cell.ranks * (after * after - before * before)
