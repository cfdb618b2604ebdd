"""Builds a plan round by round from a recipe, for lockstep and for pipelines.

Each round is built around the longest sample left. That sample's time on a well-chosen group sets
the round's limit, unless the recipe asks for more, and greedy filling brings the other groups up
to the limit. Rounds thus come out about longest first. The ranks can be split into equal lanes,
each with rounds of its own; no group ties one lane to another.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from scheduler_service.planning.search.compiling import inlined, kernel
from scheduler_service.planning.search.filling import (
    Draft,
    clear_ranks,
    fill_level,
    longest_unpacked,
    restart,
)
from scheduler_service.planning.search.problem import (
    Floats,
    Ints,
    Problem,
    Record,
    place,
    seconds_adding,
)
from scheduler_service.planning.search.recipes import MAX_LANES, TWEAKS


class Lanes(NamedTuple):
    credit: Floats  # the lane's bonus, less the time of its rounds so far
    rounds: Ints  # how many it has


def make_lanes() -> Lanes:
    return Lanes(np.zeros(MAX_LANES), np.zeros(MAX_LANES, np.int64))


@inlined
def begin(recipe: Record, draft: Draft, lanes: Lanes) -> None:
    """Starts an empty plan."""
    restart(draft)
    draft.task.width = len(draft.room) // recipe.lanes
    for lane in range(recipe.lanes):
        lanes.credit[lane], lanes.rounds[lane] = recipe.bonus[lane], 0


@kernel
def add_round(
    problem: Problem, recipe: Record, draft: Draft, lanes: Lanes, number: int
) -> tuple[int, float]:
    """Packs at least one sample, into packs of round `number`. Returns its lane and its time."""
    task, tally, tweak = draft.task, draft.tally, number % TWEAKS
    lane, work = _neediest_lane(lanes, recipe.lanes, max(tally.work_left, 0.0) / task.width)
    task.first_rank = lane * task.width
    task.quota, task.passes = recipe.quota[tweak], recipe.passes[tweak]
    _set_limit(problem, recipe, draft, tweak, work)

    clear_ranks(draft)
    opened = tally.packs
    while tally.packs == opened:
        for level in range(len(problem.levels) - 1, task.smallest_level - 1, -1):
            if task.width % problem.levels[level].cp_size == 0:
                fill_level(problem, draft, level)
        task.passes = 0  # should every sample have been passed over, the longest now fits
    seconds = 0.0
    for index in range(opened, tally.packs):
        draft.packs[index].round_number = number
        seconds = max(seconds, draft.packs[index].seconds)
    tally.steps += 12 + task.width // 8 + tally.packs - opened

    # A lane's first round is its longest, and makes a bubble of about its own length.
    lanes.credit[lane] -= seconds * (1 if lanes.rounds[lane] else 2)
    lanes.rounds[lane] += 1
    return lane, seconds


@inlined
def _neediest_lane(lanes: Lanes, count: int, work: float) -> tuple[int, float]:
    """The lane with most credit, and its part of `work` if that were poured to level them."""
    best = 0
    for lane in range(count):
        if lanes.credit[lane] > lanes.credit[best]:
            best = lane
    part = work
    for _ in range(min(count - 1, 4)):
        behind, sharing = 0.0, 0
        for lane in range(count):
            if lanes.credit[best] - lanes.credit[lane] <= part:
                behind += lanes.credit[best] - lanes.credit[lane]
                sharing += 1
        part = (work + behind) / sharing
    return best, part


@inlined
def _set_limit(problem: Problem, recipe: Record, draft: Draft, tweak: int, work: float) -> None:
    """Sets the task's limit and smallest level so that the longest sample fits."""
    rates, task, pack = problem.rates, draft.task, draft.packs[draft.tally.packs]
    head, smallest = longest_unpacked(draft), recipe.smallest_level[tweak]
    fixed = rates.per_microbatch + (problem.levels[smallest].cp_size - 1) * rates.per_hop
    closing = work * 1.002 + fixed  # enough for all that is left
    most = min(recipe.taper * work + recipe.shortest, closing)
    wanted = min(recipe.plateau, most)

    lowest, alone, chosen = np.inf, np.inf, -1
    for level in range(len(problem.levels)):
        place(problem, pack, level, task.first_rank)
        seconds = seconds_adding(problem, pack, head)
        if seconds == np.inf or task.width % pack.cp_size:
            continue
        overhead = seconds * pack.cp_size - problem.work[head]
        price = max(seconds, wanted) + recipe.thrift[tweak] * overhead / task.width
        if price < lowest or chosen < smallest:
            lowest, alone, chosen = price, seconds, level

    length = problem.lengths[head]
    spare = problem.levels[chosen].capacity - length
    riders = spare * (rates.per_token + min(spare, length) * rates.per_token_squared)
    roomy = min(alone + recipe.riders * riders * problem.levels[chosen].share, most)
    task.limit = max(alone, max(alone, roomy, wanted) * recipe.stretch[tweak])
    task.smallest_level = min(smallest, chosen)
