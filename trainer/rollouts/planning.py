"""Plans and packs a batch that every rank holds in memory."""

from __future__ import annotations

from collections.abc import Callable

from scheduler_service.planning import Plan, Prefixes
from scheduler_service.schedule import slice_in_memory

from .. import host_exchange as exchange
from ..loader.core import LoaderCore
from ..loader.rows import RowReader
from ..loader.step import Step
from .batch import FlatBatch


def plan_step(
    core: LoaderCore,
    batch: FlatBatch,
    iteration: int,
    planner: Callable[..., Plan],
    find_prefixes: Callable[[], Prefixes | None],
    vocab_size: int | None,
) -> tuple[Plan, Step]:
    """The whole plan and this rank's step. Collective, but only rank 0 calls the two functions.

    `planner` takes the arguments of `plan_batch`.
    """
    topology, cost = core.packer.topology, core.revisions.latest.cost
    lengths = batch.lengths.numpy()
    ties = None if batch.ties is None else batch.ties.numpy()
    plan = exchange.plan_once(
        core.agreement, lambda: planner(lengths, topology, cost, ties, prefixes=find_prefixes())
    )
    own = slice_in_memory(plan, lengths, topology.ranks, core.runtime.groups.rank, iteration)
    read = RowReader((), vocab_size, batch.read_row).read
    return plan, core.step(iteration, lambda *_: (own, read))
