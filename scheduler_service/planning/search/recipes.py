"""Recipes, and random changes to them.

A recipe is a short vector of parameters from which `rounds` builds a whole plan. The search tunes
those, and does not move single items. A *tweak* is a parameter for one round.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Annotated

from scheduler_service.planning.cost import Floats, Ints
from scheduler_service.planning.search.compiling import inlined, kernel
from scheduler_service.planning.search.problem import Problem, below, uniform
from scheduler_service.planning.search.records import record

MAX_LANES = 32
TWEAKS = 32  # rounds beyond this many share their tweaks with earlier ones

# A margin on a limit that should just suffice, so that no few items spill into another round.
SLACK = 1.002
_MOST_QUOTA = 10  # a round seldom has more packs on large groups
_MOST_WEIGHT = 8  # enough to choose the smallest group that fits
_SQUEEZE = 0.7  # a `stretch` so low that the round's largest item sets its limit


class Recipe:
    round_seconds: float  # the limit of a round that no large item sets
    ramp_share: float  # a round takes at most this share of its lane's work left,
    ramp_floor: float  # plus this many seconds
    lanes: int
    extra_work: Annotated[Floats, MAX_LANES]  # seconds that a lane takes beyond its share

    # Tweaks, one of each for every round:
    overhead_weight: Annotated[Floats, TWEAKS]  # of a wider group's overhead against its speed
    stretch: Annotated[Floats, TWEAKS]  # a factor on the limit
    smallest_level: Annotated[Ints, TWEAKS]  # these two are as in `greedy.Task`
    quota: Annotated[Ints, TWEAKS]
    least_choice: Annotated[Ints, TWEAKS]  # of recompute, if the round's packs must agree on it

    # What came of following it:
    rounds: int
    seconds: float  # to minimise: a pipeline's step, or the waste of lockstep rounds
    score: float  # the same, smoothed to guide the search
    lane_lead: Annotated[Floats, MAX_LANES]  # how much sooner than the mean a lane finishes


def plain_recipe(problem: Problem) -> Recipe:
    """The starting recipe: one lane, and equal rounds as long as a full pack of typical items."""
    typical = len(problem.lengths) // 2
    tokens = problem.pieces[0, problem.row_of[typical]].tokens
    seconds = problem.work[typical] / tokens * problem.facts.tokens_per_rank * SLACK
    ones = dict.fromkeys(("ramp_share", "lanes", "overhead_weight", "stretch"), 1)
    usual = problem.prices[0].usual
    return record(Recipe, round_seconds=seconds, ramp_floor=seconds, least_choice=usual, **ones)


def long_rounds(problem: Problem) -> Iterator[tuple[int, float]]:
    """For each size over twice the one below: how many items need it, and a limit for their rounds.

    Many such items fit one pack. The plain recipe's rounds are so short that each would get its
    own, and pay for all the hops again. This limit leaves as few rounds as hold their tokens.
    """
    sizes, facts = problem.cp_sizes, problem.facts
    for level in range(1, len(sizes)):
        smaller, price = problem.price(level - 1, -1), problem.price(level, 0)
        long = problem.lengths > smaller.capacity
        if sizes[level] > 2 * sizes[level - 1] and long.sum() > 1:
            tokens, work = (math.fsum(x[long].tolist()) for x in (problem.lengths, problem.work))
            rounds = math.ceil(tokens / (facts.ranks * facts.tokens_per_rank))
            yield int(long.sum()), SLACK * work / (rounds * facts.ranks) + price.fixed


@kernel
def vary(problem: Problem, recipe: Recipe, pipeline: bool, seed: Ints) -> None:
    """Makes one or a few changes."""
    tuning, levels = problem.tuning, len(problem.cp_sizes)
    shared_odds = min(recipe.rounds * tuning.shared_odds_per_round, tuning.most_shared_odds)
    while True:
        tweak, factor = below(seed, min(recipe.rounds, TWEAKS)), _factor(seed)
        small, coin = uniform(seed) * uniform(seed), below(seed, 2)  # small: most often near 0
        if recipe.lanes > 1 and uniform(seed) < tuning.lane_odds:
            gain = tuning.lane_gain * uniform(seed) * problem.facts.stages
            for lane in range(recipe.lanes):
                recipe.extra_work[lane] += gain * recipe.lane_lead[lane]
        elif pipeline and uniform(seed) < tuning.ramp_odds:
            recipe.ramp_share *= factor if coin else 1.0
            recipe.ramp_floor *= 1.0 if coin else factor
        elif problem.facts.by_round and uniform(seed) < tuning.choice_odds:
            recipe.least_choice[tweak] = coin * below(seed, problem.facts.choices)
        elif uniform(seed) < shared_odds:
            if uniform(seed) < tuning.shared_level_odds:
                for every in range(TWEAKS):
                    recipe.smallest_level[every] = int(small * levels)
            else:
                recipe.round_seconds *= factor
        elif uniform(seed) < tuning.quota_odds:
            recipe.quota[tweak] = int(small * _MOST_QUOTA)
        elif uniform(seed) < tuning.level_odds:
            recipe.smallest_level[tweak] = int(small * levels)
        elif uniform(seed) < tuning.weight_odds:
            recipe.overhead_weight[tweak] = _MOST_WEIGHT * small * small
            recipe.stretch[tweak] = 1.0 if coin else _SQUEEZE
        else:
            recipe.stretch[tweak] *= factor
        if uniform(seed) > tuning.again_odds:
            return


@inlined
def _factor(seed: Ints) -> float:
    """A random factor between 1/2 and 2, most often near 1."""
    step = uniform(seed)
    grow = 1 + step * step * step
    return grow if below(seed, 2) else 1 / grow
