"""Improves a packing by small random changes.

A step's time is made of maxima, which one change seldom lowers. So each round gets a deadline a
little below its slowest pack, and the search lowers the summed squares of the overruns. It accepts
slightly worse states too. Over the sweeps that tolerance shrinks, and the deadlines close in on
the maxima. Freely running ranks count as one round, in which a rank's packs add up.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from scheduler_service.planning.search.compiling import entry_point, inlined, kernel
from scheduler_service.planning.search.problem import (
    NONE,
    PACK,
    Ints,
    Packing,
    Problem,
    Record,
    Records,
    below,
    new_record,
    new_seed,
    padded,
    place,
    record_type,
    seconds_with,
    uniform,
)

# What a deadline applies to: a rank if ranks run freely, and otherwise a pack.
_CELL = record_type("round_number", "ranks seconds")
_ROUND = record_type("", "deadline longest overrun late_ranks")
_LINK = record_type("previous next")
# `pull` is the penalty on a rank-second that is not late, which keeps needless work out.
_SETTINGS = record_type("free sweeps changes", "enough pull")


class _State(NamedTuple):
    packs: Records  # the last is scratch space
    pack_of: Ints
    links: Records  # a circular list for each pack; its own link comes after all the samples'
    cells: Records
    rounds: Records
    seed: Ints
    settings: Record


def even_out(problem: Problem, start: Packing, free: bool, bound: float, steps: int) -> Packing:
    """The best packing seen, which is no worse than `start`. If `free`, every round must be 0."""
    ranks, samples, given = problem.rates.ranks, len(start.pack_of), start.packs
    spare = 2 + len(given) // 8 + min(ranks, samples) // 4 if free else 0
    packs = np.concatenate([given, np.zeros(spare + 1, PACK)], dtype=PACK)
    cells = np.zeros(ranks if free else len(given), _CELL)
    cells["round_number"], cells["ranks"] = (
        (0, 1) if free else (given["round_number"], given["cp_size"])
    )

    changes = 64 + 2 * len(cells) + len(packs) + samples // 4
    cells_per_pack = int(given["cp_size"].sum()) // len(given) if free else 1
    sweeps = 4 * steps // (changes * (9 + cells_per_pack))
    enough = bound * 1.001
    settings = new_record(_SETTINGS, free=free, sweeps=sweeps, changes=changes, enough=enough)
    links = np.zeros(samples + len(packs), _LINK)
    rounds = np.zeros(given["round_number"].max() + 1, _ROUND)
    state = _State(packs, start.pack_of.copy(), links, cells, rounds, new_seed(), settings)
    best = Packing(packs.copy(), start.pack_of.copy())
    _anneal(problem, state, best)
    return Packing(best.packs[:-1], best.pack_of)


@entry_point
def _anneal(problem: Problem, state: _State, best: Packing) -> None:
    _set_up(state)
    settings, ranks = state.settings, problem.rates.ranks
    shortest = idle = _step_seconds(state)
    for cell in state.cells:
        idle -= cell.seconds * cell.ranks / ranks
    # The time that ranks now idle in a round sets the scale of what there is to gain. But
    # with only a few samples every change is a large one.
    samples = len(state.pack_of)
    least = shortest * (0.001 + 4 / (samples * samples))
    scale = max(min(idle, 0.05 * shortest), least) / len(state.rounds)
    for sweep in range(settings.sweeps):
        if shortest <= settings.enough:
            return
        left = 1 - sweep / settings.sweeps
        overrun = 0.3 * scale * (left * left + 0.02)
        _set_deadlines(state, overrun * ranks)
        settings.pull = 2 * overrun
        for _ in range(settings.changes):
            _try_change(problem, state, 16 * overrun * overrun * uniform(state.seed))
        seconds = _step_seconds(state)
        if seconds < shortest:
            shortest = seconds
            for index in range(len(state.packs)):
                best.packs[index] = state.packs[index]
            for sample in range(len(state.pack_of)):
                best.pack_of[sample] = state.pack_of[sample]


@kernel
def _set_up(state: _State) -> None:
    for link in range(len(state.links)):
        state.links[link].previous = state.links[link].next = link
    for sample in range(len(state.pack_of)):
        _relink(state, sample, state.pack_of[sample])
    for index in range(len(state.packs) - 1):
        _charge(state, index, state.packs[index].seconds)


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
    for _ in range(5):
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
def _charge(state: _State, index: int, seconds: float) -> float:
    """Adds time to a pack's cells, and returns the rise in the penalty."""
    pack = state.packs[index]
    first, count = (pack.first_rank, pack.cp_size) if state.settings.free else (index, 1)
    deadline = state.rounds[pack.round_number].deadline
    rise = 0.0
    for number in range(first, first + count):
        cell = state.cells[number]
        before = max(cell.seconds - deadline, 0.0)
        cell.seconds += seconds
        after = max(cell.seconds - deadline, 0.0)
        rise += cell.ranks * (after * after - before * before)
    return float(rise + state.settings.pull * pack.cp_size * seconds)


@inlined
def _accept(
    state: _State, one: int, change: float, other: int, other_change: float, tolerance: float
) -> bool:
    """Changes two packs' times if the penalty rises by less than `tolerance`."""
    if change == np.inf or other_change == np.inf:
        return False
    if _charge(state, one, change) + _charge(state, other, other_change) < tolerance:
        return True
    _charge(state, one, -change)
    _charge(state, other, -other_change)
    return False


@inlined
def _relink(state: _State, sample: int, index: int) -> None:
    links, head = state.links, len(state.pack_of) + index
    link = links[sample]
    links[link.previous].next, links[link.next].previous = link.next, link.previous
    link.previous, link.next = head, links[head].next
    links[link.next].previous = links[head].next = sample
    state.pack_of[sample] = index


@inlined
def _try_change(problem: Problem, state: _State, tolerance: float) -> None:
    seed, samples, free = state.seed, len(state.pack_of), state.settings.free
    kind, draw = uniform(seed), uniform(seed)
    sample = int(draw * min(2 * uniform(seed), 1.0) * samples)  # long ones more often
    if kind < 0.55:  # swap with a sample of about the same length, as a fine adjustment
        reach = 2 * uniform(seed) - 1
        other = sample + (1 if reach > 0 else -1) + int(reach * reach * reach * samples / 4)
        if not 0 <= other < samples:
            return
        target = state.pack_of[other]
    else:
        other, target = NONE, below(seed, len(state.packs) - 1)
        if free and kind > 0.9:
            _try_regroup(problem, state, target, tolerance)
            return
        if free and not state.packs[target].count:
            level = state.packs[state.pack_of[sample]].level
            _place_anywhere(problem, state, state.packs[target], level)
    _try_exchange(problem, state, sample, target, other, tolerance)


@kernel
def _place_anywhere(problem: Problem, state: _State, pack: Record, level: int) -> None:
    """On a random group, most likely one whose size is near this level's."""
    level += int(3 * uniform(state.seed)) + int(3 * uniform(state.seed)) - 2
    level = min(max(level, 0), len(problem.levels) - 1)
    size = problem.levels[level].cp_size
    place(problem, pack, level, size * below(state.seed, problem.rates.ranks // size))


@inlined
def _contents(
    problem: Problem, pack: Record, leaving: float, joining: float
) -> tuple[float, float, float]:
    """Tokens, squares and seconds after an exchange of two lengths, either of which may be 0."""
    unit = problem.levels[pack.level].sample_unit
    leaving, joining = padded(leaving, unit), padded(joining, unit)
    tokens = pack.tokens + joining - leaving
    if tokens == 0:
        return 0.0, 0.0, 0.0
    squares = pack.squares + joining * joining - leaving * leaving
    return tokens, squares, seconds_with(problem, pack, tokens, squares)


@inlined
def _try_exchange(
    problem: Problem, state: _State, sample: int, target: int, other: int, tolerance: float
) -> None:
    """Moves `sample` to the pack `target`, and `other`, if there is one, the opposite way."""
    source = state.pack_of[sample]
    if source == target:
        return
    giver, taker = state.packs[source], state.packs[target]
    given, returned = problem.lengths[sample], 0.0 if other == NONE else problem.lengths[other]
    taken = _contents(problem, taker, returned, given)
    if taken[2] == np.inf:
        return
    left = _contents(problem, giver, given, returned)
    if _accept(state, source, left[2] - giver.seconds, target, taken[2] - taker.seconds, tolerance):
        giver.tokens, giver.squares, giver.seconds = left
        taker.tokens, taker.squares, taker.seconds = taken
        _relink(state, sample, target)
        if other == NONE:
            giver.count -= 1
            taker.count += 1
        else:
            _relink(state, other, source)


@kernel
def _try_regroup(problem: Problem, state: _State, index: int, tolerance: float) -> None:
    """Moves a whole pack to another group, maybe of another size, and maybe with a second one."""
    scratch = len(state.packs) - 1
    second = below(state.seed, scratch)
    merge = second != index and uniform(state.seed) < 0.4
    pack, moved = state.packs[index], state.packs[scratch]
    joining = state.packs[second].count if merge else 0
    if not pack.count or pack.count + joining > 64:
        return
    _place_anywhere(problem, state, moved, pack.level)
    for source, count in ((index, pack.count), (second, joining)):
        sample = state.links[len(state.pack_of) + source].next
        for _ in range(count):
            length = padded(problem.lengths[sample], problem.levels[moved.level].sample_unit)
            moved.count += 1
            moved.tokens += length
            moved.squares += length * length
            sample = state.links[sample].next
    moved.seconds = seconds_with(problem, moved, moved.tokens, moved.squares)

    emptied = state.packs[second]
    freed = emptied.seconds if joining else 0.0
    tolerance -= _charge(state, second, -freed)
    if not _accept(state, index, -pack.seconds, scratch, moved.seconds, tolerance):
        _charge(state, second, freed)
        return
    state.packs[index] = moved
    if joining:
        for _ in range(joining):
            _relink(state, state.links[len(state.pack_of) + second].next, index)
        emptied.count, emptied.tokens, emptied.squares, emptied.seconds = 0, 0.0, 0.0, 0.0
