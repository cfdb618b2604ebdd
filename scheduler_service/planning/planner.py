"""The planner's entry point: checks the batch, runs the search, and describes its result."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import TYPE_CHECKING, get_args

import numpy as np
from numpy.typing import NDArray

from scheduler_service.errors import InputError
from scheduler_service.planning.bound import lower_bound_seconds
from scheduler_service.planning.cost import CostModel, microbatch_seconds
from scheduler_service.planning.plan import Microbatch, Plan
from scheduler_service.planning.simulation import finish_seconds
from scheduler_service.planning.topology import Sync, Topology

if TYPE_CHECKING:
    from scheduler_service.planning.search.problem import Packing


def plan_batch(
    lengths: Sequence[int] | NDArray[np.integer],
    topology: Topology,
    cost: CostModel,
    ties: Sequence[int] | NDArray[np.integer] | None = None,
) -> Plan:
    """Packs every sample exactly once, for the shortest step that the search finds.

    The plan depends on the arguments and `PLANNER_VERSION` alone. Threads may call this at once,
    and the search releases the GIL.

    Raises:
        InputError: The batch is empty, or a length is not from 1 to `max_sample_length`.
    """
    if ties is not None:
        raise NotImplementedError("ties")
    checked = _checked(lengths, topology)
    bound = lower_bound_seconds(checked, topology, cost)
    longest_first = np.argsort(-checked, kind="stable")
    # Imported late: it loads Numba, which those who only read plans should not pay for.
    mode = importlib.import_module(f"{__package__}.search.{topology.sync}")
    packing: Packing = mode.search(checked[longest_first], topology, cost, bound)

    pack_of_sample = np.empty_like(packing.pack_of)
    pack_of_sample[longest_first] = packing.pack_of
    microbatches, tokens = _microbatches(packing, pack_of_sample, topology)
    rounds = microbatches[-1].round + 1
    rounds += -rounds % topology.round_multiple
    if topology.ring != "flat" or any(astuple(cost)[6:]):
        microbatches = tuple(
            replace(mb, predicted_seconds=microbatch_seconds(own, *group, topology, cost))
            for mb in microbatches
            for own, group in [(checked[list(mb.samples)], (mb.first_rank, mb.cp_size))]
        )
    seconds = [mb.predicted_seconds for mb in microbatches]
    predicted = finish_seconds(microbatches, seconds, rounds, topology, cost)
    # min: where a plan meets the bound, rounding must not put it below.
    return Plan(microbatches, rounds, predicted, min(bound, predicted), tokens - int(checked.sum()))


def warm_up(sync: Sync | None = None) -> None:
    """Compiles the search for one sync mode or for all, or loads it from Numba's cache.

    Optional: otherwise the first plan in each mode does so.
    """
    cost = CostModel(1.0, 1.0, 1.0, 1.0, 1.0, 1.0)
    for mode in (sync,) if sync else get_args(Sync):
        plan_batch([1, 2, 3], Topology(ranks=2, sync=mode), cost)


def _checked(lengths: Sequence[int] | NDArray[np.integer], topology: Topology) -> NDArray[np.int64]:
    try:
        array = np.asarray(lengths)
    except ValueError:  # ragged
        array = np.asarray(None)
    if array.ndim != 1:
        raise InputError("lengths must be a flat sequence with one token count for each sample")
    if not array.size:
        raise InputError("the batch is empty; give at least one length")
    if array.dtype.kind not in "iu":
        for index, length in enumerate(lengths):
            if isinstance(length, bool) or not isinstance(length, int | np.integer):
                raise InputError(f"sample {index} has length {length!r}; give a whole number")
    shortest, longest = int(array.argmin()), int(array.argmax())
    if array[shortest] < 1:
        raise InputError(
            f"sample {shortest} has length {array[shortest]}; leave out samples with no tokens"
        )
    if array[longest] > topology.max_sample_length:
        raise InputError(
            f"sample {longest} has {int(array[longest]):,} tokens, but the largest group, "
            f"{topology.cp_sizes[-1]} × {topology.max_tokens_per_rank:,} tokens, holds "
            f"{topology.max_sample_length:,}; shorten the sample, or raise max_tokens_per_rank "
            "or the largest CP size"
        )
    return array.astype(np.int64)


def _microbatches(
    packing: Packing, pack_of_sample: NDArray[np.int64], topology: Topology
) -> tuple[tuple[Microbatch, ...], int]:
    """The packs that hold samples, in a plan's order, and their tokens with all padding."""
    samples = np.argsort(pack_of_sample, kind="stable").tolist()
    ends = np.cumsum(packing.packs["count"])
    order = np.lexsort((packing.packs["first_rank"], packing.packs["round_number"]))
    order = order[packing.packs["count"][order] > 0]
    packs = packing.packs[order]
    names = ("round_number", "first_rank", "cp_size", "count", "seconds")
    columns = (packs[name].tolist() for name in names)
    microbatches = tuple(
        Microbatch(number, first_rank, size, tuple(samples[end - count : end]), seconds)
        for end, number, first_rank, size, count, seconds in zip(
            ends[order].tolist(), *columns, strict=True
        )
    )
    units = np.array([topology.pack_unit(size) for size in topology.cp_sizes])[packs["level"]]
    tokens = packs["tokens"].astype(np.int64)
    return microbatches, int((tokens + -tokens % units).sum())
