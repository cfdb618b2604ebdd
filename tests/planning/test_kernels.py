"""The search's kernels one by one, on inputs small enough to follow by hand."""

import itertools
import math
import sys
from dataclasses import replace

import numba
import numpy as np
import pytest

from scheduler_service.planning import CostModel, Topology, microbatch_seconds
from scheduler_service.planning.batch import Batch
from scheduler_service.planning.bound import lower_bound_seconds
from scheduler_service.planning.search import (
    balancing,
    climbing,
    compiling,
    free,
    greedy,
    ordering,
    recipes,
    rounds,
)
from scheduler_service.planning.search import problem as problems
from scheduler_service.planning.search.problem import Pack, Packing, make_problem, new_seed
from scheduler_service.planning.search.records import record, table
from tests.planning.cases import long_tailed, odd_case, odd_recompute_case
from tests.planning.reference import LLAMA, finish, least_recompute

TOKENS = CostModel(1, 0, 0, 0, 0, 0)  # a second for each token on a rank
HOPS = replace(TOKENS, per_hop=1)


@pytest.fixture
def interpreted(monkeypatch):
    """Kernels have no wrappers for Python to call, so this runs their source."""
    for name, module in list(sys.modules.items()):
        if name.startswith("scheduler_service.planning.search."):
            for key, value in list(vars(module).items()):
                if hasattr(value, "py_func"):
                    monkeypatch.setattr(module, key, value.py_func)


def problem_of(lengths, topology, cost):
    batch = Batch(lengths, topology, cost.window)
    return make_problem(batch, cost, lower_bound_seconds(batch, cost))


def contents(problem, packing):
    """(first rank, size, lengths) of each pack that holds something."""
    return [
        (pack.first_rank, pack.cp_size, problem.lengths[packing.pack_of == index].tolist())
        for index, pack in enumerate(packing.packs)
        if pack.count
    ]


def filled(problem, **task):
    draft = greedy.make_draft(problem)._replace(task=record(greedy.Task, **task))
    draft.task.width = problem.facts.ranks
    greedy.restart(draft)
    greedy.clear_ranks(draft)
    for level in reversed(range(len(problem.cp_sizes))):
        greedy.fill_level(problem, draft, level)
    packed = draft.onward[:-1] != np.arange(len(draft.pack_of))
    return contents(problem, Packing(draft.packing().packs, np.where(packed, draft.pack_of, -1)))


@pytest.mark.parametrize("case", [odd_case, odd_recompute_case])
def test_the_compiled_mirror_agrees_with_the_cost_formula(case):
    for seed in range(100):
        lengths, topology, cost = case(seed, "free")
        lengths = [1 + n // 4 for n in lengths[:4]]
        problem = problem_of(lengths, topology, cost)
        for level, size in enumerate(topology.cp_sizes):
            recompute = least_recompute(lengths, size, topology)
            for first in range(0, topology.ranks, size):
                group = first, size, topology, cost
                expected = microbatch_seconds(lengths, *group, recompute=recompute)
                if topology.pack_length(lengths, size) > topology.capacity(size):
                    expected = math.inf
                found = all_in_one_pack(problem, record(Pack), level, first)
                assert found == pytest.approx((expected, expected), rel=1e-12)


@numba.njit
def all_in_one_pack(problem, pack, level, first_rank):
    """The time as it is foreseen before the last item goes in, and as it is afterwards."""
    problems.place(problem, pack, level, first_rank)
    for item in range(len(problem.lengths)):
        foreseen = problems.seconds_adding(problem, pack, item, problem.facts.plain)
        problems.add(problem, pack, item, 1)
    problems.retime(problem, pack)
    return foreseen, pack.seconds


def test_numbas_private_option_still_turns_its_runtime_off():
    """If this fails, kernels count references again and planning is several times slower."""

    def same(array):
        return array

    def counts_references(compiled):
        compiled.compile((numba.float64[:],))
        return "@NRT_incref(" in "".join(compiled.inspect_llvm().values())

    assert counts_references(numba.njit(same))
    assert not counts_references(compiling.kernel(same))


@pytest.mark.usefixtures("interpreted")
class TestGreedy:
    def test_an_item_gets_the_smallest_group_that_finishes_it_in_time(self):
        problem = problem_of([4, 16, 8, 4], Topology(4, max_tokens_per_rank=16), HOPS)
        assert filled(problem, limit=9.1) == [(0, 2, [16]), (2, 1, [8]), (3, 1, [4, 4])]

    def test_packs_stack_until_the_limit(self):
        problem = problem_of([7, 7, 7, 3], Topology(1, max_tokens_per_rank=8), TOKENS)
        assert filled(problem, limit=18, stack=True) == [(0, 1, [7]), (0, 1, [7]), (0, 1, [3])]

    def test_a_quota_ends_the_level(self):
        problem = problem_of([6, 5, 4, 3], Topology(2, max_tokens_per_rank=9, max_cp_size=1), HOPS)
        assert filled(problem, limit=9) == [(0, 1, [6, 3]), (1, 1, [5, 4])]
        assert filled(problem, limit=9, quota=1) == [(0, 1, [6, 3])]

    def test_bisection_finds_the_even_split_that_longest_first_misses(self):
        problem = problem_of([3, 3, 2, 2, 2], Topology(2, max_cp_size=1), TOKENS)
        draft = greedy.make_draft(problem)
        free.fill_tightly(problem, draft)
        assert contents(problem, draft.packing()) == [(0, 1, [3, 3]), (1, 1, [2, 2, 2])]

    def test_the_worked_example_of_the_docs(self):
        problem = problem_of([16, 7, 6, 4, 3], Topology(4, max_tokens_per_rank=8), HOPS)
        tight = [(0, 2, [16]), (2, 1, [7]), (3, 1, [6]), (3, 1, [3])]
        assert filled(problem, limit=9.5, stack=True) == tight
        whole = [(0, 2, [16]), (2, 1, [7]), (2, 1, [3]), (3, 1, [6]), (3, 1, [4])]
        assert filled(problem, limit=10, stack=True) == whole


@pytest.mark.usefixtures("interpreted")
def test_a_round_lasts_as_long_as_its_largest_item_unless_it_is_stretched():
    problem = problem_of([8, 4, 4, 4, 4], Topology(2, max_cp_size=1), TOKENS)
    for stretch, seconds, packs in [(1, 8, [[8], [4, 4]]), (1.5, 12, [[8, 4], [4, 4, 4]])]:
        recipe, draft = recipes.plain_recipe(problem), greedy.make_draft(problem)
        recipe.round_seconds, recipe.stretch[0], lanes = 1, stretch, table(rounds.Lane, 1)
        rounds.begin(recipe, draft, lanes)
        assert rounds.add_round(problem, recipe, draft, lanes) == (0, pytest.approx(seconds))
        assert [pack.tokens for pack in draft.packing().packs] == [sum(p) for p in packs]


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("stages", [1, 2, 4, 7])
def test_rounds_are_ordered_nearly_as_well_as_by_trying_every_order(stages):
    topology = Topology(1, sync="pipeline", pipeline_stages=stages)
    seconds = [5.0, 4.0, 2.5, 1.0]
    times = ordering.make_timetable(5, stages)
    times.rounds["number"][:4], times.rounds["seconds"][:4] = range(4), seconds

    def step(positions):
        packs = [(n, 0, 1, s) for n, s in zip(positions, seconds, strict=True)]
        return finish(packs, 5, topology, LLAMA)

    found, _ = ordering.arrange(times, 0, 4, 5, LLAMA.per_microbatch, 100)
    assert found == pytest.approx(step(times.rounds["position"][:4]))
    assert found <= 1.05 * min(map(step, itertools.permutations(range(5), 4)))


def test_balancing_mends_a_lopsided_packing():
    problem = problem_of([5, 4, 3, 2], Topology(2, max_cp_size=1), TOKENS)
    packs = table(Pack, 2)
    packs[0] = record(Pack, cp_size=1, count=3, tokens=12, squares=50, seconds=12)
    packs[1] = record(Pack, cp_size=1, first_rank=1, count=1, tokens=2, squares=4, seconds=2)
    best = balancing.balance(problem, Packing(packs, np.array([0, 0, 0, 1])), 1.0, free=False)
    assert sorted(lengths for *_, lengths in contents(problem, best)) == [[4, 3], [5, 2]]


def test_a_climb_improves_on_its_start_and_leaves_the_best_plan():
    problem = problem_of(long_tailed(1, 100), Topology(16, sync="lockstep"), LLAMA)
    start, goal = recipes.plain_recipe(problem), record(climbing.Goal, items=100, steps=1)
    first = climbing.climb(problem, goal, start, new_seed()).recipe.seconds
    goal.steps = 100_000
    recipe, draft, _ = climbing.climb(problem, goal, start, new_seed())
    packs = draft.packing().packs
    step = sum(packs["seconds"][packs["round_number"] == n].max() for n in range(recipe.rounds))
    assert recipe.seconds < first
    assert step == pytest.approx(recipe.seconds + problem.work.sum() / 16)
