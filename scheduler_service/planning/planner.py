"""The planner's entry point: checks the batch, runs the search, and describes its result."""

from __future__ import annotations

from typing import TYPE_CHECKING, get_args

import numpy as np

from scheduler_service.planning.batch import Batch, Integers
from scheduler_service.planning.bound import lower_bound_seconds
from scheduler_service.planning.cost import CostModel, Repeats, pack_loads, placed_seconds
from scheduler_service.planning.plan import Microbatch, Plan
from scheduler_service.planning.recompute import Recompute
from scheduler_service.planning.simulation import finish_seconds
from scheduler_service.planning.topology import Sync, Topology

if TYPE_CHECKING:
    from scheduler_service.planning.search.problem import Packing


def plan_batch(
    lengths: Integers, topology: Topology, cost: CostModel, ties: Integers | None = None
) -> Plan:
    """Packs every sample exactly once, for the shortest step that the search finds.

    `ties` has a label for each sample, and samples with equal labels share a microbatch.

    The plan depends on the arguments and `PLANNER_VERSION` alone. Threads may call this at once,
    and the search releases the GIL.

    Raises:
        InputError: The batch is empty, a length is not from 1 to `max_sample_length`, or tied
            samples fit no group together.
    """
    return plan_tuned(Batch(lengths, topology, cost.window, ties), cost)


def plan_tuned(batch: Batch, cost: CostModel, **tuning: float) -> Plan:
    """`plan_batch`, with other values for some fields of `search.tuning.Tuning`."""
    # Imported late: they load Numba, which those who only read plans should not pay for.
    from scheduler_service.planning.search import free, lockstep, pipeline
    from scheduler_service.planning.search.problem import make_problem

    bound, sync = lower_bound_seconds(batch, cost), batch.topology.sync
    problem = make_problem(batch, cost, bound, **tuning)
    if sync == "pipeline":
        return _describe(pipeline.search(problem, batch), batch, cost, bound)
    plans = []
    if sync == "free":
        plans.append(_describe(free.search(problem), batch, cost, bound))
    # Ranks that need not wait can still follow a lockstep plan, and are then no slower.
    if not plans or plans[0].predicted_seconds > bound:
        plans.append(_describe(lockstep.search(problem), batch, cost, bound))
    return min(plans, key=lambda plan: plan.predicted_seconds)


def warm_up(sync: Sync | None = None) -> None:
    """Compiles the search for one sync mode or for all, or loads it from Numba's cache.

    Optional: otherwise the first plan in each mode does so.
    """
    cost = CostModel(1.0, 1.0, 1.0, 1.0, 1.0, 1.0)
    for mode in (sync,) if sync else get_args(Sync):
        # Three equal samples on two ranks miss the bound, so that every kernel runs.
        plan_batch([1, 1, 1], Topology(ranks=2, sync=mode), cost)


def _describe(packing: Packing, batch: Batch, cost: CostModel, bound: float) -> Plan:
    """The packs that hold samples as a plan, timed by the cost formula itself."""
    topology, packs = batch.topology, packing.packs
    order = np.lexsort((packs["first_rank"], packs["round_number"]))
    order = order[packs["count"][order] > 0]
    position = np.zeros(len(packs), np.int64)
    position[order] = np.arange(len(order))
    packs, pack_of = packs[order], position[packing.pack_of[batch.item_of]]

    load = pack_loads(batch.lengths, pack_of, packs["cp_size"], topology, cost.window)
    groups = list(zip(packs["first_rank"].tolist(), packs["cp_size"].tolist(), strict=True))
    recomputes: list[Recompute | None] = [None] * len(packs)
    if choices := topology.recompute_choices:
        budgets = [choice.max_tokens_per_rank for choice in choices]
        chosen = np.searchsorted(budgets, load.tokens / packs["cp_size"])
        if topology.recompute_by_round:
            most = np.zeros(packs["round_number"].max() + 1, np.int64)
            np.maximum.at(most, packs["round_number"], chosen)
            chosen = most[packs["round_number"]]
        recomputes = [choices[index].recompute for index in chosen.tolist()]
    repeats = Repeats.of(recomputes, topology.layers) if choices else None
    seconds = placed_seconds(load, groups, topology, cost, repeats).tolist()
    samples = np.argsort(pack_of, kind="stable").tolist()
    edges = [0, *np.bincount(pack_of).cumsum().tolist()]
    microbatches = tuple(
        Microbatch(
            number, *groups[n], tuple(samples[edges[n] : edges[n + 1]]), seconds[n], recomputes[n]
        )
        for n, number in enumerate(packs["round_number"].tolist())
    )
    rounds = microbatches[-1].round + 1
    rounds += -rounds % topology.round_multiple
    predicted = finish_seconds(microbatches, seconds, rounds, topology, cost)
    padding = int(load.tokens.astype(np.int64).sum() - batch.lengths.sum())
    # min: where a plan meets the bound, rounding must not put it below.
    return Plan(microbatches, rounds, predicted, min(bound, predicted), padding, topology.layers)
