"""Recipes: the few numbers from which `rounds` builds a whole plan, and random changes to them."""

from __future__ import annotations

import numpy as np

from scheduler_service.planning.search.compiling import kernel
from scheduler_service.planning.search.problem import (
    Ints,
    Problem,
    Record,
    below,
    new_record,
    uniform,
)

MAX_LANES = 32
TWEAKS = 32  # rounds beyond this many share their tweaks with earlier ones

RECIPE = np.dtype(
    (
        np.record,
        [
            ("plateau", "f8"),  # the limit of a round that no long sample sets
            ("taper", "f8"),  # a round takes at most this share of its lane's work left,
            ("shortest", "f8"),  # plus this many seconds
            ("riders", "f8"),  # the share of the longest sample's spare tokens to leave time for
            ("lanes", "i8"),
            ("bonus", "f8", MAX_LANES),  # seconds of work that a lane takes beyond its share
            # Tweaks, one of each for every round:
            ("thrift", "f8", TWEAKS),  # the weight of a wider group's overhead against its speed
            ("stretch", "f8", TWEAKS),  # a factor on the limit
            ("smallest_level", "i8", TWEAKS),  # these three are as in `filling.TASK`
            ("quota", "i8", TWEAKS),
            ("passes", "i8", TWEAKS),
        ],
    ),
    align=True,
)


def plain_recipe(problem: Problem) -> Record:
    """One lane, no taper, and rounds as long as a full pack of typical samples."""
    level = problem.levels[problem.levels["capacity"].nonzero()[0][0]]
    typical = len(problem.lengths) // 2
    tokens = np.ceil(problem.lengths[typical] / level.sample_unit) * level.sample_unit
    plateau = problem.work[typical] / tokens * level.capacity * level.share
    return new_record(
        RECIPE, plateau=plateau, taper=1, shortest=plateau, lanes=1, thrift=1, stretch=1
    )


@kernel
def factor(seed: Ints) -> float:
    """A random factor between 1/2 and 2, most often near 1."""
    step = uniform(seed)
    grow = 1 + step * step * step
    return grow if uniform(seed) < 0.5 else 1 / grow


@kernel
def vary_all_rounds(problem: Problem, recipe: Record, seed: Ints) -> None:
    """Changes one thing that every round shares."""
    kind, draw = uniform(seed), uniform(seed)
    if kind < 0.55:
        recipe.plateau *= factor(seed)
    elif kind < 0.85:
        recipe.riders = min(max(1.6 * draw - 0.3, 0.0), 1.0)
    else:
        for tweak in range(TWEAKS):
            recipe.smallest_level[tweak] = int(draw * draw * len(problem.levels))


@kernel
def vary_round(problem: Problem, recipe: Record, number: int, seed: Ints) -> None:
    """Changes one tweak of one round."""
    tweak, kind = number % TWEAKS, uniform(seed)
    small = uniform(seed) * uniform(seed)  # in [0, 1), most often near 0
    if kind < 0.22:
        recipe.stretch[tweak] *= factor(seed)
    elif kind < 0.30:
        recipe.stretch[tweak] *= 0.98 + 0.04 * uniform(seed)
    elif kind < 0.38:
        recipe.stretch[tweak] = 1.0 if uniform(seed) < 0.4 else 1 + 0.6 * uniform(seed)
    elif kind < 0.48:
        recipe.thrift[tweak] = 8 * small * small
        recipe.stretch[tweak] = 1.0 if uniform(seed) < 0.5 else 0.7
    elif kind < 0.55:
        recipe.smallest_level[tweak] = int(small * len(problem.levels))
    elif kind < 0.70:
        recipe.quota[tweak] = int(small * 10)
    elif kind < 0.75:
        recipe.passes[tweak] = 0
    else:
        run = (2 << int(small * 5)) - 1
        recipe.passes[tweak] ^= run << below(seed, 1 + int(32 * uniform(seed)))
