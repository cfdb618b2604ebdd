"""Plans for ranks that wait for each other after every round.

The step time is the sum of the rounds' times, so their order does not matter, and the search only
chooses each round's time limit. A round's *waste* is its time minus the useful work in it. Nearly
all waste is in the first few rounds, which hold the largest items and are quick to build; we call
them the *opening*. So the search tries thousands of recipes for the opening alone, from a few
starting points. It then finds a recipe for the remaining items (the *ending*), and finally balances
the whole plan by annealing.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from scheduler_service.planning.cost import Ints
from scheduler_service.planning.search.balancing import balance
from scheduler_service.planning.search.climbing import Goal, climb
from scheduler_service.planning.search.problem import Pack, Packing, Problem, new_seed
from scheduler_service.planning.search.recipes import Recipe, long_rounds, plain_recipe
from scheduler_service.planning.search.records import record, table

# An opening ends with the items that are this many times shorter than the longest.
_OPENINGS = (2, 3, 5)


class _Part(NamedTuple):
    """The rounds that pack some of a problem's items. `rest` lists those that are left."""

    seconds: float
    recipe: Recipe
    packing: Packing
    rest: Ints


def search(problem: Problem) -> Packing:
    tuning, seed, lengths = problem.tuning, new_seed(), problem.lengths

    def openings() -> Iterator[_Part]:
        effort = tuning.opening_effort / len(_OPENINGS)
        capacity = problem.price(0, problem.prices[0].usual).capacity
        for ratio in _OPENINGS:
            long = np.count_nonzero(lengths > max(lengths[0] / ratio, capacity))
            yield _find_part(problem, None, effort, seed, int(long))
        for items, seconds in long_rounds(problem):
            start = plain_recipe(problem)
            start.round_seconds = seconds
            yield _find_part(problem, start, effort, seed, items)

    def end(opening: _Part, effort: float, start: Recipe | None = None) -> _Part:
        if not len(opening.rest):
            return opening._replace(seconds=0.0, packing=Packing(table(Pack, 0), opening.rest))
        rest, rounds = problem.subset(opening.rest), opening.recipe.rounds
        return _find_part(rest, start, effort, seed, len(opening.rest), rounds)

    effort = tuning.sketch_effort / len(_OPENINGS)
    sketches = [(opening, end(opening, effort)) for opening in openings()]
    opening, sketch = min(sketches, key=lambda parts: parts[0].seconds + parts[1].seconds)
    packing = _join(opening, end(opening, tuning.ending_effort, sketch.recipe).packing)
    # Rounds were filled by the sum of tower and decoder, so only this evens out each by itself.
    effort = tuning.tower_effort if problem.facts.towers_meet else tuning.balancing_effort
    return balance(problem, packing, effort, free=False)


def _find_part(
    problem: Problem, start: Recipe | None, effort: float, seed: Ints, items: int, earlier: int = 0
) -> _Part:
    """Climbs from the recipe `start`, or from the plain one."""
    facts, plain = problem.facts, plain_recipe(problem)
    goal = record(Goal, steps=1 + effort * facts.effort, items=items, earlier_rounds=earlier)
    goal.tolerance, goal.reserve = problem.tuning.lockstep_tolerance, plain.round_seconds / 2
    goal.enough = problem.tuning.close_enough / 2 * facts.bound  # half for each part
    recipe, draft, _ = climb(problem, goal, plain if start is None else start, seed)
    seconds = recipe.seconds + (draft.tally.work - draft.tally.work_left) / facts.ranks
    rest = np.flatnonzero(draft.onward[:-1] == np.arange(len(draft.pack_of)))
    return _Part(seconds, recipe, draft.packing(), rest)


def _join(opening: _Part, ending: Packing) -> Packing:
    first, pack_of = opening.packing
    ending.packs["round_number"][:] += opening.recipe.rounds
    pack_of[opening.rest] = ending.pack_of + len(first)
    packs = table(Pack, len(first) + len(ending.packs))
    packs[: len(first)], packs[len(first) :] = first, ending.packs
    return Packing(packs, pack_of)
