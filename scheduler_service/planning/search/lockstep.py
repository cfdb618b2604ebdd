"""Plans for ranks that wait for each other after every round.

The step is the sum of the rounds, so their order is of no account and their limits are everything.
A round's waste is its time less the work that it holds. Nearly all waste is in the first few
rounds, those of the longest samples, and these are quick to build. So the search tries thousands
of recipes for that opening alone, from a few starts, then finds a recipe for the samples that the
best opening leaves, and last evens out the whole.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from scheduler_service.planning.cost import CostModel
from scheduler_service.planning.search.annealing import even_out
from scheduler_service.planning.search.compiling import entry_point, inlined, kernel
from scheduler_service.planning.search.filling import Draft, longest_unpacked, make_draft
from scheduler_service.planning.search.problem import (
    NONE,
    PACK,
    ZERO,
    Floats,
    Ints,
    Packing,
    Problem,
    Record,
    Records,
    below,
    effort,
    make_problem,
    new_record,
    new_seed,
    record_type,
    uniform,
)
from scheduler_service.planning.search.recipes import (
    RECIPE,
    plain_recipe,
    vary_all_rounds,
    vary_round,
)
from scheduler_service.planning.search.rounds import Lanes, add_round, begin, make_lanes
from scheduler_service.planning.topology import Topology

# An opening ends with the samples that are this many times shorter than the longest.
_OPENINGS = (2, 3, 5)
# Shares of the effort: each opening, a first ending for each, the winner's ending, evening out.
_OPENING, _SKETCH, _ENDING, _POLISH = 0.18, 0.02, 0.25, 0.15

# A climb builds as far as the sample `horizon`, or to the end if less than `reserve` seconds of
# work would remain. Its rounds follow `earlier` ones. A waste of `enough` ends it early.
_GOAL = record_type("steps horizon earlier round_multiple", "reserve enough")


class _Part(NamedTuple):
    """Rounds for a problem's samples, but for those in `rest`."""

    seconds: float
    rounds: int
    packing: Packing
    rest: Ints
    recipe: Record


def search(lengths: Ints, topology: Topology, cost: CostModel, bound: float) -> Packing:
    problem = make_problem(lengths, topology, cost)
    steps, seed, multiple = effort(len(lengths)), new_seed(), topology.round_multiple

    def open_with(ratio: int) -> _Part:
        long = max(lengths[0] // ratio, topology.capacity(topology.cp_sizes[0]))
        horizon = int(np.count_nonzero(lengths > long))
        goal = new_record(_GOAL, steps=steps * _OPENING, horizon=horizon, round_multiple=multiple)
        return _find_part(problem, goal, None, seed)

    def end(opening: _Part, share: float, start: Record | None = None) -> _Part:
        goal = new_record(_GOAL, steps=steps * share, round_multiple=multiple)
        goal.horizon, goal.earlier = len(opening.rest), opening.rounds
        return _find_part(problem.subset(opening.rest), goal, start, seed)

    sketches = [(opening, end(opening, _SKETCH)) for opening in map(open_with, _OPENINGS)]
    opening, sketch = min(sketches, key=lambda parts: parts[0].seconds + parts[1].seconds)
    packing = _join(opening, end(opening, _ENDING, sketch.recipe))
    return even_out(problem, packing, False, bound, int(steps * _POLISH))


def _join(opening: _Part, ending: _Part) -> Packing:
    ending.packing.packs["round_number"] += opening.rounds
    pack_of = opening.packing.pack_of
    pack_of[opening.rest] = ending.packing.pack_of + len(opening.packing.packs)
    packs = np.concatenate([opening.packing.packs, ending.packing.packs], dtype=PACK)
    return Packing(packs, pack_of)


def _find_part(problem: Problem, goal: Record, start: Record | None, seed: Ints) -> _Part:
    """Climbs from the recipe `start`, or from the plain one."""
    draft, samples, ranks = make_draft(problem), len(problem.lengths), problem.rates.ranks
    if not samples:
        return _Part(0.0, 0, Packing(draft.packs[:0], draft.pack_of), draft.pack_of, start)
    recipes = np.array([plain_recipe(problem) if start is None else start] * 3, RECIPE)
    goal.reserve, goal.enough = recipes[0].plateau / 2, 0.0005 * draft.tally.work / ranks
    wastes = np.zeros((2, samples))
    waste, rounds = _climb(problem, goal, recipes, draft, make_lanes(), wastes, seed)
    seconds = waste + (draft.tally.work - draft.tally.work_left) / ranks
    packing = Packing(draft.packs[: draft.tally.packs], draft.pack_of)
    rest = np.flatnonzero(draft.skip[:-1] == np.arange(samples))
    return _Part(seconds, rounds, packing, rest, recipes[0])


@entry_point
def _climb(
    problem: Problem,
    goal: Record,
    recipes: Records,
    draft: Draft,
    lanes: Lanes,
    wastes: Floats,
    seed: Ints,
) -> tuple[float, int]:
    """Leaves the best recipe first in `recipes` and its plan in `draft`; returns waste and rounds.

    `wastes` is room for the running sums of waste by round: the current recipe's and a trial's.
    """
    best, current, trial = 0, 1, 2
    least = waste_now = bar = np.inf
    rounds_now, changed = 1, NONE
    while True:
        waste, rounds = _build(problem, goal, recipes[trial], draft, lanes, wastes, bar, changed)
        if waste <= bar:
            waste_now, rounds_now, recipes[current] = waste, rounds, recipes[trial]
            for number in range(rounds):
                wastes[0, number] = wastes[1, number]
        improved = waste < least
        if improved:
            least, recipes[best] = waste, recipes[trial]
        if draft.tally.steps >= goal.steps or abs(least) <= goal.enough:
            if not improved:
                return _build(problem, goal, recipes[best], draft, lanes, wastes, np.inf, ZERO - 1)
            return waste, rounds
        # Slightly worse recipes are taken too, less and less so, to get out of hollows.
        bar = waste_now + 0.04 * abs(least) * (1 - draft.tally.steps / goal.steps) * uniform(seed)
        recipes[trial] = recipes[current]
        changed = _vary(problem, recipes[trial], wastes[0], rounds_now, seed)


@kernel
def _build(
    problem: Problem,
    goal: Record,
    recipe: Record,
    draft: Draft,
    lanes: Lanes,
    wastes: Floats,
    bar: float,
    changed: int,
) -> tuple[float, int]:
    """Follows a recipe. The waste is infinite if it passes `bar`, or if nothing new came of it.

    `changed` is the last round in which the recipe differs from the current one.
    """
    begin(recipe, draft, lanes)
    ranks, tally = problem.rates.ranks, draft.tally
    elapsed, waste, rounds = 0.0, 0.0, ZERO
    while longest_unpacked(draft) != NONE:
        past = rounds > 0 and longest_unpacked(draft) >= goal.horizon
        if past and tally.work_left / ranks > goal.reserve:
            return waste, rounds
        elapsed += add_round(problem, recipe, draft, lanes, rounds)[1]
        waste = wastes[1, rounds] = elapsed - (tally.work - tally.work_left) / ranks
        if waste > bar or (rounds == changed and waste == wastes[0, rounds]):
            return np.inf, rounds
        rounds += 1
    idle_rounds = -(goal.earlier + rounds) % goal.round_multiple
    return waste + idle_rounds * problem.rates.per_microbatch, rounds


@inlined
def _vary(problem: Problem, recipe: Record, waste: Floats, rounds: int, seed: Ints) -> int:
    """Makes a few changes, mostly to wasteful rounds, and returns the last round affected."""
    changed = 0
    while True:
        if uniform(seed) < min(rounds / 80, 0.6):  # among many rounds, a single one counts little
            vary_all_rounds(problem, recipe, seed)
            changed = len(waste)
        else:
            number = below(seed, rounds)
            if uniform(seed) > 0.25:
                pick, number = uniform(seed) * waste[rounds - 1], ZERO
                while number < rounds - 1 and waste[number] < pick:
                    number += 1
            vary_round(problem, recipe, number, seed)
            changed = max(changed, number)
        if uniform(seed) > 0.5:
            return changed
