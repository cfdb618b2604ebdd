"""The planner's entry point: checks the batch, runs the search, and describes its result."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, get_args

import numpy as np

from scheduler_service.errors import InputError
from scheduler_service.planning.batch import Batch, Integers, least_choice
from scheduler_service.planning.bound import least_arithmetic_seconds, lower_bound_seconds
from scheduler_service.planning.cost import (
    CostModel,
    Floats,
    Load,
    prices_recompute,
    with_recompute,
)
from scheduler_service.planning.images import Images, Patches
from scheduler_service.planning.packs import Packs
from scheduler_service.planning.plan import Plan
from scheduler_service.planning.prefixes import Prefixes, PrefixTree
from scheduler_service.planning.recompute import Recompute
from scheduler_service.planning.sharing import SharingBatch
from scheduler_service.planning.simulation import finish_seconds
from scheduler_service.planning.topology import Sync, Topology

if TYPE_CHECKING:
    from scheduler_service.planning.search.problem import Packing

# Under planned recompute, a job this large gets one search in place of several. Its share of the
# usual effort makes it take about as long as a search with one budget.
_LARGE_JOB = 2**19  # ranks × samples or ties
_LARGE_JOB_EFFORT = {"free": 0.4, "lockstep": 0.9, "pipeline": 0.5}
_WORTH_A_SEARCH = 1.01  # a further cut of the prefix trees must promise to gain so much


def plan_batch(
    lengths: Integers,
    topology: Topology,
    cost: CostModel,
    ties: Integers | None = None,
    *,
    prefixes: Prefixes | None = None,
    patches: Patches | None = None,
) -> Plan:
    """Packs every sample exactly once, for the shortest step that the search finds.

    `ties` has a label for each sample, and samples with equal labels share a microbatch.
    `prefixes` says which samples begin alike. Those of one microbatch compute their common tokens
    once, and the plan is never predicted to be slower for that.
    `patches` has a list for each sample, with the size of each of its images in the vision tower's
    patches. A video has an entry for each temporal step.

    The plan depends on the arguments and `PLANNER_VERSION` alone. Threads may call this at once,
    and the search releases the GIL.

    Raises:
        InputError: The batch is empty, a length is not from 1 to `max_sample_length`, or tied
            samples, or a sample and its images, fit no group together.
    """
    if batch := _with_images(lengths, topology, cost, ties, prefixes, patches):
        return plan_tuned(batch, cost)
    if sharing := SharingBatch.of(lengths, topology, cost, ties, prefixes):
        return _plan_sharing(sharing, cost)
    return plan_tuned(Batch(lengths, topology, cost.window, ties), cost)


def batch_bound_seconds(
    lengths: Integers,
    topology: Topology,
    cost: CostModel,
    ties: Integers | None = None,
    prefixes: Prefixes | None = None,
    patches: Patches | None = None,
) -> float:
    """The lower bound of `plan_batch`, without its search."""
    if batch := _with_images(lengths, topology, cost, ties, prefixes, patches):
        return lower_bound_seconds(batch, cost)
    if sharing := SharingBatch.of(lengths, topology, cost, ties, prefixes):
        return sharing.lower_bound_seconds()
    return lower_bound_seconds(Batch(lengths, topology, cost.window, ties), cost)


def plan_tuned(batch: Batch, cost: CostModel, **tuning: float) -> Plan:
    """`plan_batch`, with other values for some fields of `search.tuning.Tuning`."""
    return _search(_FastestPlan(batch, cost, tuning), batch, cost)


def refuse_images(topology: Topology, share_prefixes: bool) -> None:
    """Raises `InputError` if such a job cannot have images."""
    if topology.sync == "pipeline":
        raise InputError(
            "images cannot be planned for a pipeline, whose first stage alone would encode them; "
            "use DDP or FSDP"
        )
    if share_prefixes:
        raise InputError(
            "samples with images cannot share prefixes, since equal tokens may stand for different "
            "images; turn prefix sharing off"
        )


def _with_images(
    lengths: Integers,
    topology: Topology,
    cost: CostModel,
    ties: Integers | None,
    prefixes: Prefixes | None,
    patches: Patches | None,
) -> Batch | None:
    """The batch, or None if it has no image."""
    if patches is None or not (images := Images.of(patches, len(lengths))):
        return None
    refuse_images(topology, prefixes is not None)
    return Batch(lengths, topology, cost.window, ties, images=images)


def _plan_sharing(sharing: SharingBatch, cost: CostModel) -> Plan:
    """Searches a few cuts of the trees. Pieces that meet in one pack share there as well."""
    plans: list[Plan] = []

    def fastest() -> Plan:
        return min(plans, key=lambda plan: plan.predicted_seconds)

    def search(batch: Batch) -> None:
        if not plans or lower_bound_seconds(batch, cost) < fastest().predicted_seconds:
            plans.append(_search(_FastestPlan(batch, cost, {}, sharing.tree), batch, cost))

    for cut in sharing.cuts():
        if not plans or cut.seconds * _WORTH_A_SEARCH < fastest().predicted_seconds:
            search(sharing.in_pieces(cut.piece_of))
    for batch in sharing.uncombined():
        search(batch)
    bound = min(sharing.lower_bound_seconds(), fastest().predicted_seconds)
    return replace(fastest(), lower_bound_seconds=bound)


def _search(fastest: _FastestPlan, batch: Batch, cost: CostModel) -> Plan:
    if not batch.topology.recompute_choices:
        fastest.search(batch, cost)
    elif prices_recompute(cost):
        _search_with_recompute(fastest, batch, cost)
    else:  # recompute is free, as in a forward-only pass, so use the largest budget
        fastest.search(batch.on(batch.topology.with_budget(batch.topology.budgets[-1])), cost)
    return fastest.plan()


def warm_up(sync: Sync | None = None) -> None:
    """Compiles the search for one sync mode or for all, or loads it from Numba's cache.

    Optional: otherwise the first plan in each mode does so.
    """
    cost = CostModel(1.0, 1.0, 1.0, 1.0, 1.0, 1.0)
    for mode in (sync,) if sync else get_args(Sync):
        # Three equal samples cannot be balanced on two ranks. So no search stops early at the lower
        # bound, and every Numba function gets compiled.
        plan_batch([1, 1, 1], Topology(ranks=2, sync=mode), cost)


def _search_with_recompute(fastest: _FastestPlan, batch: Batch, cost: CostModel) -> None:
    """Searches once with a choice of recompute for each pack, and once for each uniform policy."""
    topology = batch.topology
    if topology.ranks * len(batch.row_of) >= _LARGE_JOB:
        fastest.search(batch, cost, effort=_LARGE_JOB_EFFORT[topology.sync])
        return

    fastest.search(batch, cost)
    for budget, its_cost in _single_policies(batch, cost):
        if not fastest.has_reached(least_arithmetic_seconds(batch, its_cost)):
            fastest.search(batch.on(topology.with_budget(budget)), its_cost)


def _single_policies(batch: Batch, cost: CostModel) -> Iterator[tuple[int, CostModel]]:
    """The budget and the cost of no recompute, keep-attention and full, if they hold the batch."""
    topology, needed = batch.topology, int(batch.choice.min(axis=0).max())
    for policy in (
        Recompute(0),
        Recompute(topology.model_layers),
        Recompute(topology.model_layers, True),
    ):
        # A policy that is not among the choices holds no more than one that recomputes less.
        offered = sum(choice.recompute <= policy for choice in topology.recompute_choices)
        if offered > needed:
            yield topology.budgets[offered - 1], with_recompute(cost, policy, topology.model_layers)


class _Timed(NamedTuple):
    step_seconds: float
    packs: Packs
    load: Load
    seconds: Floats
    rounds: int


class _FastestPlan:
    """Keeps the fastest result of one or more searches, timed by the cost formula itself."""

    def __init__(
        self,
        batch: Batch,
        cost: CostModel,
        tuning: dict[str, float],
        tree: PrefixTree | None = None,
    ) -> None:
        self._batch, self._cost, self._tuning, self._tree = batch, cost, tuning, tree
        self._best: _Timed | None = None
        self._bound = lower_bound_seconds(batch, cost)

    def search(self, batch: Batch, cost: CostModel, effort: float = 1.0) -> None:
        """Searches under these budgets and costs, unless their bound shows they cannot win.

        `effort` is a share of the usual.
        """
        # Imported late: they load Numba, which those who only read plans should not pay for.
        from scheduler_service.planning.search import free, lockstep, pipeline
        from scheduler_service.planning.search.problem import make_problem

        bound = self._bound if cost is self._cost else lower_bound_seconds(batch, cost)
        if self.has_reached(bound):
            return
        problem = make_problem(batch, cost, bound, effort, **self._tuning)
        sync = batch.topology.sync
        if sync == "pipeline":
            self._enter(pipeline.search(problem, batch), batch)
            return
        if sync == "free":
            self._enter(free.search(problem), batch)
        # Ranks that need not wait can still follow a lockstep plan, and are then no slower.
        if not self.has_reached(bound):
            self._enter(lockstep.search(problem), batch)

    def plan(self) -> Plan:
        assert self._best is not None
        predicted, packs, load, seconds, rounds = self._best
        shared = sum(sum(each.shared) for each in packs.prefixes if each)
        padding = int(load.tokens.astype(np.int64).sum() - self._batch.lengths.sum()) + shared
        # Rounding must not put the bound above the predicted time.
        bound = min(self._bound, predicted)
        images = self._batch.images
        return Plan(
            *(packs.microbatches(seconds), rounds, predicted, bound, padding),
            model_layers=self._batch.topology.model_layers,
            shared_tokens=shared,
            images=len(images.patches) if images else 0,
            patches=int(images.patches.sum()) if images else 0,
        )

    def has_reached(self, seconds: float) -> bool:
        """Whether a plan has been found that takes no longer than this."""
        return self._best is not None and self._best.step_seconds <= seconds

    def _enter(self, packing: Packing, searched: Batch) -> None:
        topology, cost = self._batch.topology, self._cost
        packs = _packs_of(packing, searched)
        packs = packs.sharing(self._tree, topology) if self._tree else packs
        load = packs.load(searched.lengths, topology, cost.window)
        packs = _with_least_recompute(packs, load, searched.images, topology)
        packs = packs.encoding(searched.images, cost)
        seconds, rounds = packs.seconds(load, topology, cost), int(packs.round[-1]) + 1
        rounds += -rounds % topology.round_multiple
        step = finish_seconds(packs, seconds, rounds, topology, cost)
        if not self.has_reached(step):
            self._best = _Timed(step, packs, load, seconds, rounds)


def _packs_of(packing: Packing, batch: Batch) -> Packs:
    """Those of the search's packs that hold samples."""
    found = packing.packs
    order = np.lexsort((found["first_rank"], found["round_number"]))
    order = order[found["count"][order] > 0]
    position = np.zeros(len(found), np.int64)
    position[order] = np.arange(len(order))
    pack_of = position[packing.pack_of[batch.item_of]]
    samples = np.argsort(pack_of, kind="stable")
    rounds, first_ranks, sizes = (
        found[n][order] for n in ("round_number", "first_rank", "cp_size")
    )
    return Packs(rounds, first_ranks, sizes, samples, pack_of[samples])


def _with_least_recompute(
    packs: Packs, load: Load, images: Images | None, topology: Topology
) -> Packs:
    """Gives each pack the least recompute under which it fits.

    Under `recompute_by_round`, every pack of a round gets the most that any of them needs.
    """
    if not (choices := topology.recompute_choices):
        return packs
    chosen = least_choice(packs.charged_tokens(load, images, topology), packs.cp_size, topology)
    if topology.recompute_by_round:
        most = np.zeros(packs.round[-1] + 1, np.int64)
        np.maximum.at(most, packs.round, chosen)
        chosen = most[packs.round]
    return replace(packs, recompute=[choices[index].recompute for index in chosen.tolist()])
