"""Plans for a 1F1B pipeline.

With equal rounds, the bubble lasts as long as one round for each stage after the first. Rounds
that taper off, and are then put in a good order (`ordering`), shrink it to about a third. A very
long sample still stalls every rank that shares its rounds, so the ranks may be split into lanes,
and that sample's lane given little else. The search races recipes (`rounds`) with each number of
lanes, and gives ever more effort to the leaders.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from scheduler_service.planning.cost import CostModel
from scheduler_service.planning.search.compiling import entry_point, inlined, kernel
from scheduler_service.planning.search.filling import Draft, longest_unpacked, make_draft
from scheduler_service.planning.search.ordering import Order, arrange, insert, make_order
from scheduler_service.planning.search.problem import (
    NONE,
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
    new_seed,
    record_type,
    uniform,
)
from scheduler_service.planning.search.recipes import (
    MAX_LANES,
    RECIPE,
    factor,
    plain_recipe,
    vary_all_rounds,
    vary_round,
)
from scheduler_service.planning.search.rounds import Lanes, add_round, begin, make_lanes
from scheduler_service.planning.topology import Topology

_ROUND = record_type("lane position", "seconds")


class _Timetable(NamedTuple):
    """When the rounds of a draft run."""

    rounds: Records  # in the order of making, which the packs' `round_number` refers to
    lane_seconds: Floats
    lead: Floats  # how far each lane of the current recipe is ahead of the mean
    order: Order
    round_multiple: int


def search(lengths: Ints, topology: Topology, cost: CostModel, bound: float) -> Packing:
    problem = make_problem(lengths, topology, cost)
    draft, lanes, seed = make_draft(problem), make_lanes(), new_seed()
    table = _Timetable(
        np.zeros(len(lengths), _ROUND),
        np.zeros(MAX_LANES),
        np.zeros(MAX_LANES),
        make_order(len(lengths) + topology.round_multiple, topology.pipeline_stages),
        topology.round_multiple,
    )

    def climb(start: Record, steps: int) -> tuple[float, Record]:
        recipes = np.array([start] * 3, RECIPE)
        draft.tally.steps = 0
        return _climb(problem, recipes, draft, lanes, table, seed, steps), recipes[0]

    runners = _starts(problem, topology, bound)
    for places in (len(runners), 3, 1):
        steps = effort(len(lengths)) // (4 * places)
        results = [climb(recipe, steps) for recipe in runners[:places]]
        runners = [recipe for _, recipe in sorted(results, key=lambda result: result[0])]

    packs = draft.packs[: draft.tally.packs]
    packs["round_number"] = table.rounds["position"][packs["round_number"]]
    return Packing(packs, draft.pack_of)


def _starts(problem: Problem, topology: Topology, bound: float) -> list[Record]:
    """Gentle to steep tapers, for each width of lane that holds the longest sample."""
    holding = [size for size in topology.cp_sizes if topology.capacity(size) >= problem.lengths[0]]
    recipes = []
    for width in sorted({*topology.cp_sizes, topology.ranks}):
        if any(width % size == 0 for size in holding) and topology.ranks <= MAX_LANES * width:
            for taper in (0.12, 0.22, 0.4):
                recipe = plain_recipe(problem)
                recipe.lanes, recipe.taper, recipe.thrift = topology.ranks // width, taper, 0.6
                recipe.shortest = 0.2 * min(recipe.plateau, bound)
                recipes.append(recipe)
    return recipes


@entry_point
def _climb(
    problem: Problem,
    recipes: Records,
    draft: Draft,
    lanes: Lanes,
    table: _Timetable,
    seed: Ints,
    steps: int,
) -> float:
    """Leaves the best recipe first in `recipes`, and its plan in `draft` and `table`."""
    best, current, trial = 0, 1, 2
    shortest = score_now = np.inf
    rounds_now = 1
    while True:
        recipe = recipes[trial]
        rounds, seconds, mean = _build(problem, recipe, draft, lanes, table)
        improved = seconds < shortest
        if improved:
            shortest, recipes[best] = seconds, recipe
        if draft.tally.steps >= steps:
            return seconds if improved else _build(problem, recipes[best], draft, lanes, table)[1]
        # The mean counts a little, as time saved in any lane can then be shared out.
        score = 0.7 * seconds + 0.3 * mean
        if score <= score_now + 0.003 * shortest * uniform(seed) * uniform(seed):
            score_now, rounds_now, recipes[current] = score, rounds, recipe
            for lane in range(recipe.lanes):
                table.lead[lane] = mean - table.lane_seconds[lane]
        recipes[trial] = recipes[current]
        _vary(problem, recipe, table, rounds_now, seed)


@kernel
def _build(
    problem: Problem, recipe: Record, draft: Draft, lanes: Lanes, table: _Timetable
) -> tuple[int, float, float]:
    """Follows a recipe. Returns the rounds made, and the slowest and the mean lane's time."""
    begin(recipe, draft, lanes)
    rounds, count, order = ZERO, ZERO, table.order
    while longest_unpacked(draft) != NONE:
        lane, seconds = add_round(problem, recipe, draft, lanes, rounds)
        table.rounds[rounds].lane, table.rounds[rounds].seconds = lane, seconds
        rounds, count = rounds + 1, max(count, lanes.rounds[lane])
    count += -count % table.round_multiple

    slowest = total = 0.0
    for lane in range(recipe.lanes):
        busy = ZERO
        for number in range(rounds):
            if table.rounds[number].lane == lane:
                insert(order, busy, number, table.rounds[number].seconds)
                busy += 1
        for idle in range(busy, count):
            order.slots[idle].seconds = problem.rates.per_microbatch
        seconds, timed = arrange(order, busy, count)
        for index in range(busy):
            table.rounds[order.slots[index].number].position = order.slots[index].position
        table.lane_seconds[lane] = seconds
        slowest, total = max(slowest, seconds), total + seconds
        draft.tally.steps += timed * (count + len(order.clocks)) * (2 + len(order.clocks)) // 10
    return rounds, slowest, total / recipe.lanes


@inlined
def _vary(problem: Problem, recipe: Record, table: _Timetable, rounds: int, seed: Ints) -> None:
    while True:
        kind = uniform(seed)
        if kind < 0.2 and recipe.lanes > 1:  # move work from late lanes to early ones
            gain = 1.5 * uniform(seed) * len(table.order.clocks)
            for lane in range(recipe.lanes):
                recipe.bonus[lane] += gain * table.lead[lane]
        elif kind < 0.3:
            recipe.taper *= factor(seed)
        elif kind < 0.4:
            recipe.shortest *= factor(seed)
        elif kind < 0.55:
            vary_all_rounds(problem, recipe, seed)
        else:
            vary_round(problem, recipe, below(seed, rounds), seed)
        if uniform(seed) > 0.3:
            return
