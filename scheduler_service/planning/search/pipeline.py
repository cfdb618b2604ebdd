"""Plans for a 1F1B pipeline.

With equal rounds, the bubble lasts one round for each stage after the first. Rounds of decreasing
length, put in a good order (`ordering`), shrink it to about a third of that. A very long sample
still stalls every rank that shares its rounds. So the ranks may be split into *lanes*, which have
separate rounds, and that sample's lane gets little else. The search starts from recipes with each
number of lanes, and repeatedly keeps the best few and searches them for longer (successive
halving).
"""

from __future__ import annotations

from collections.abc import Iterator

from scheduler_service.planning.batch import Batch
from scheduler_service.planning.search.climbing import Goal, Result, climb
from scheduler_service.planning.search.problem import Packing, Problem, new_seed
from scheduler_service.planning.search.recipes import MAX_LANES, Recipe, long_rounds, plain_recipe
from scheduler_service.planning.search.records import record

_FINALISTS = (3, 1)  # how many recipes are kept for each later stage of successive halving
_RAMPS = (1, 0.55, 1.8)  # times `Tuning.first_ramp_share`
# A stage of the search stops early once this many times the whole effort is spent. With very many
# pipeline stages, timing one plan can cost more than the stage's share.
_MOST_OVERSPENT = 4


def search(problem: Problem, batch: Batch) -> Packing:
    results = [_successive_halving(problem, list(_starts(problem, batch)))]
    if limits := [seconds for _, seconds in long_rounds(problem)]:
        # Recipes with long rounds get a separate search. They win only if many items need a much
        # larger group, and otherwise they would displace better recipes early on.
        recipes = list(_starts(problem, batch))
        for recipe in recipes:
            recipe.round_seconds = max(limits)
        results.append(_successive_halving(problem, recipes))
    best = min(results, key=lambda result: result.recipe.seconds)

    packing = best.draft.packing()
    packing.packs["round_number"] = best.times.rounds["position"][packing.packs["round_number"]]
    return packing


def _successive_halving(problem: Problem, recipes: list[Recipe]) -> Result:
    tuning, seed = problem.tuning, new_seed()
    kept_by_stage = (len(recipes), *_FINALISTS)
    effort, spent = problem.facts.effort * tuning.pipeline_effort, 0
    for kept in kept_by_stage:
        steps = 1 + effort // (len(kept_by_stage) * kept)
        goal = record(Goal, pipeline=True, steps=steps, tolerance=tuning.pipeline_tolerance)
        results = []
        for recipe in recipes[:kept]:
            result = climb(problem, goal, recipe, seed)
            results.append(result.recipe)
            spent += result.draft.tally.steps
            if spent > _MOST_OVERSPENT * effort:
                break
        recipes = sorted(results, key=lambda recipe: recipe.seconds)
    return result


def _starts(problem: Problem, batch: Batch) -> Iterator[Recipe]:
    """Starting recipes: three slopes of round length, for each lane width that fits all items."""
    tuning, ranks = problem.tuning, batch.topology.ranks
    # Lanes make their rounds apart from each other, so they could not agree on a round's recompute.
    most_lanes = 1 if problem.facts.by_round else MAX_LANES
    for ramp in _RAMPS:
        for width in sorted({*batch.topology.cp_sizes, ranks}, reverse=True):
            inside = batch.fits[width % problem.cp_sizes == 0]
            if ranks <= most_lanes * width and inside.any(axis=0).all():
                recipe = plain_recipe(problem)
                recipe.lanes, recipe.ramp_share = ranks // width, ramp * tuning.first_ramp_share
                full_round = min(recipe.round_seconds, problem.facts.bound)
                recipe.ramp_floor = tuning.first_ramp_floor * full_round
                recipe.overhead_weight[:] = tuning.first_overhead_weight
                yield recipe
