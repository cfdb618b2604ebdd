"""Hill climbing over recipes, for lockstep and for pipelines.

Each iteration changes the recipe a little, and builds the plan that it describes. The new recipe
replaces the current one unless it is worse by more than a threshold, which shrinks to zero as the
search's steps run out (threshold accepting).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from scheduler_service.planning.cost import Ints
from scheduler_service.planning.search.compiling import entry_point, inlined, kernel
from scheduler_service.planning.search.greedy import Draft, largest_unpacked, make_draft
from scheduler_service.planning.search.ordering import Timetable, arrange, make_timetable
from scheduler_service.planning.search.problem import NONE, ZERO, Problem, uniform
from scheduler_service.planning.search.recipes import MAX_LANES, Recipe, vary
from scheduler_service.planning.search.records import Table, table
from scheduler_service.planning.search.rounds import Lane, add_round, begin

_PASSES_PER_STEP = 8  # forward and backward, in timing a pipeline


class Goal:
    pipeline: bool
    steps: int  # of effort
    tolerance: float  # how much worse a recipe may be at first, as a share of the best
    enough: float  # a recipe this good ends the climb
    # Lockstep rounds can be planned in parts:
    items: int  # stop once this many of the largest are packed,
    reserve: float  # unless less than this many seconds of work would be left
    earlier_rounds: int


class Result(NamedTuple):
    recipe: Recipe
    draft: Draft
    times: Timetable


def climb(problem: Problem, goal: Goal, start: Recipe, seed: Ints) -> Result:
    """The best recipe found from `start`, and its plan."""
    facts, draft, recipes = problem.facts, make_draft(problem), table(Recipe, 3)
    rounds = len(problem.lengths) + facts.round_multiple if goal.pipeline else 0
    times = make_timetable(rounds, facts.stages)
    recipes[2] = start
    _climb(problem, goal, recipes, draft, table(Lane, MAX_LANES), times, seed)
    return Result(recipes[0], draft, times)


@entry_point
def _climb(
    problem: Problem,
    goal: Goal,
    recipes: Table[Recipe],
    draft: Draft,
    lanes: Table[Lane],
    times: Timetable,
    seed: Ints,
) -> None:
    best, current, candidate = recipes[0], recipes[1], recipes[2]
    best.seconds, bar, last = np.inf, np.inf, False
    while True:
        begin(candidate, draft, lanes)
        if goal.pipeline:
            _follow_in_pipeline(problem, goal, candidate, draft, lanes, times)
        else:
            _follow_in_lockstep(problem, goal, candidate, draft, lanes, bar)
        if candidate.score <= bar:
            recipes[1] = candidate
        improved = candidate.seconds < best.seconds
        if improved:
            recipes[0] = candidate
        left = 1 - draft.tally.steps / goal.steps
        if left <= 0 or abs(best.seconds) <= goal.enough:
            if improved or last:
                return
            # Build the best recipe again, so that `draft` holds its plan.
            recipes[2], bar, last = best, np.inf, True
        else:
            bar = current.score + goal.tolerance * abs(best.seconds) * left * uniform(seed)
            recipes[2] = current
            vary(problem, candidate, goal.pipeline, seed)


@inlined
def _follow_in_lockstep(
    problem: Problem, goal: Goal, recipe: Recipe, draft: Draft, lanes: Table[Lane], bar: float
) -> None:
    """Builds the recipe's rounds, and scores it by their time minus their useful work.

    It gives up, with an infinite score, once that waste exceeds `bar`.
    """
    facts, tally = problem.facts, draft.tally
    recipe.seconds = recipe.score = np.inf
    elapsed = waste = 0.0
    while largest_unpacked(draft) != NONE:
        past = recipe.rounds > 0 and largest_unpacked(draft) >= goal.items
        if past and tally.work_left / facts.ranks > goal.reserve:
            break
        elapsed += add_round(problem, recipe, draft, lanes)[1]
        waste = elapsed - (tally.work - tally.work_left) / facts.ranks
        if waste > bar:
            return
    else:
        waste += -(goal.earlier_rounds + recipe.rounds) % facts.round_multiple * facts.idle_seconds
    recipe.seconds = recipe.score = waste


@kernel
def _follow_in_pipeline(
    problem: Problem, goal: Goal, recipe: Recipe, draft: Draft, lanes: Table[Lane], times: Timetable
) -> None:
    """Builds and orders the recipe's rounds, and scores it by its slowest lane.

    The lanes' mean also counts a little, since a later change can move work to a faster lane.
    """
    facts, count = problem.facts, ZERO
    while largest_unpacked(draft) != NONE:
        made = times.rounds[recipe.rounds]
        made.number = recipe.rounds
        made.lane, made.seconds = add_round(problem, recipe, draft, lanes)
        count = max(count, lanes[made.lane].rounds)
    count += -count % facts.round_multiple

    steps = 1 + (count + facts.stages) * (1 + facts.stages) // _PASSES_PER_STEP  # to time an order
    most_tries, recipe.seconds, mean = goal.steps // (steps * recipe.lanes), 0.0, 0.0
    for lane in range(recipe.lanes):
        seconds, tries = arrange(times, lane, recipe.rounds, count, facts.idle_seconds, most_tries)
        draft.tally.steps += tries * steps
        recipe.lane_lead[lane], recipe.seconds = -seconds, max(recipe.seconds, seconds)
        mean += seconds / recipe.lanes
    for lane in range(recipe.lanes):
        recipe.lane_lead[lane] += mean
    recipe.score = recipe.seconds + problem.tuning.mean_lane_weight * (mean - recipe.seconds)
