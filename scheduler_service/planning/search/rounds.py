"""Builds a plan round by round from a recipe, for lockstep and for pipelines.

Each round is built around the largest item left. That item's time on a well-chosen group sets the
round's limit, unless the recipe asks for more, and greedy packing brings the other groups up to
the limit. Rounds thus come out about longest first. The ranks can be split into equal lanes, each
with rounds of its own; no group ties one lane to another.
"""

from __future__ import annotations

import numpy as np

from scheduler_service.planning.search.compiling import inlined, kernel
from scheduler_service.planning.search.greedy import (
    Draft,
    clear_ranks,
    fill_level,
    largest_unpacked,
    restart,
)
from scheduler_service.planning.search.problem import (
    NONE,
    Problem,
    detail_of,
    kind_of,
    piece_of,
    seconds_alone_under,
)
from scheduler_service.planning.search.recipes import SLACK, TWEAKS, Recipe
from scheduler_service.planning.search.records import Table

_ROUND_STEPS = 16  # of effort, to set a round up


class Lane:
    credit: float  # its extra work, less the time of its rounds so far
    rounds: int


@inlined
def begin(recipe: Recipe, draft: Draft, lanes: Table[Lane]) -> None:
    """Starts an empty plan."""
    restart(draft)
    draft.task.width, recipe.rounds = len(draft.room) // recipe.lanes, 0
    for lane in range(recipe.lanes):
        lanes[lane].credit, lanes[lane].rounds = recipe.extra_work[lane], 0


@kernel
def add_round(
    problem: Problem, recipe: Recipe, draft: Draft, lanes: Table[Lane]
) -> tuple[int, float]:
    """Packs at least one item into the recipe's next round. Returns its lane and its time."""
    task, tally, tweak = draft.task, draft.tally, recipe.rounds % TWEAKS
    lane, work = _neediest_lane(lanes, recipe.lanes, max(tally.work_left, 0.0) / task.width)
    task.first_rank = lane * task.width
    task.quota = recipe.quota[tweak]
    _set_limit(problem, recipe, draft, tweak, work)

    clear_ranks(draft)
    opened = tally.packs
    for level in range(len(problem.cp_sizes) - 1, task.smallest_level - 1, -1):
        if task.width % problem.cp_sizes[level] == 0:
            fill_level(problem, draft, level)
    seconds = 0.0
    for index in range(opened, tally.packs):
        draft.packs[index].round_number = recipe.rounds
        seconds = max(seconds, draft.packs[index].seconds)
    tally.steps += _ROUND_STEPS + tally.packs - opened

    # A lane's first round is its longest, and makes a bubble of about its own length.
    lanes[lane].credit -= seconds * (1 if lanes[lane].rounds else 2)
    lanes[lane].rounds += 1
    recipe.rounds += 1
    return lane, seconds


@inlined
def _neediest_lane(lanes: Table[Lane], count: int, work: float) -> tuple[int, float]:
    """The lane that is furthest behind, and its share of `work` if all are to end together."""
    best = 0
    for lane in range(count):
        if lanes[lane].credit > lanes[best].credit:
            best = lane
    behind, sharing = 0.0, 0
    for lane in range(count):
        if lanes[best].credit - lanes[lane].credit <= work:
            behind += lanes[best].credit - lanes[lane].credit
            sharing += 1
    return best, (work + behind) / sharing


@inlined
def _set_limit(problem: Problem, recipe: Recipe, draft: Draft, tweak: int, work: float) -> None:
    """Sets the task's limit, smallest level and recompute so that the largest item fits."""
    task, head, smallest = draft.task, largest_unpacked(draft), recipe.smallest_level[tweak]
    price = problem.prices[kind_of(problem, smallest, task.first_rank) * problem.facts.choices]
    closing = max(work * SLACK + price.fixed, price.least)
    most = min(max(recipe.ramp_share * work + recipe.ramp_floor, price.least), closing)
    wanted = min(recipe.round_seconds, most)

    lowest, alone, chosen = np.inf, np.inf, NONE
    for level, size in enumerate(problem.cp_sizes):
        kind = kind_of(problem, level, task.first_rank)
        seconds, choice = piece_of(problem, kind, head).alone, 0
        if seconds == np.inf or task.width % size:
            continue
        if problem.facts.by_round:
            choice = max(detail_of(problem, kind, head).choice, recipe.least_choice[tweak])
            seconds = seconds_alone_under(problem, kind, head, choice)
        overhead = seconds * size - problem.work[head]
        score = max(seconds, wanted) + recipe.overhead_weight[tweak] * overhead / task.width
        if score < lowest or chosen < smallest:
            lowest, alone, chosen, task.choice = score, seconds, level, choice

    task.limit = max(alone, max(alone, wanted) * recipe.stretch[tweak])
    task.smallest_level = min(smallest, chosen)
