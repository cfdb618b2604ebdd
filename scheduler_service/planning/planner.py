"""The planner's entry point."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from scheduler_service.errors import InputError
from scheduler_service.planning.cost import CostModel, microbatch_seconds
from scheduler_service.planning.plan import Microbatch, Plan
from scheduler_service.planning.simulation import step_seconds
from scheduler_service.planning.topology import Sync, Topology


def warm_up(sync: Sync | None = None) -> None:
    """Compiles or loads the search for one sync mode, or for all."""


def plan_batch(
    lengths: Sequence[int] | NDArray[np.integer], topology: Topology, cost: CostModel
) -> Plan:
    """Plans one iteration: longest first, each on the smallest group that holds it."""
    sizes = [int(n) for n in lengths]
    if not sizes or min(sizes) < 1 or max(sizes) > topology.max_sample_length:
        raise InputError(f"give one or more lengths from 1 to {topology.max_sample_length}")
    packs: list[tuple[int, list[int]]] = []
    room = 0
    for i in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        if not packs or topology.padded_length(sizes[i], packs[-1][0]) > room:
            cp = next(c for c in topology.cp_sizes if topology.capacity(c) >= sizes[i])
            packs.append((cp, []))
            room = topology.capacity(cp)
        packs[-1][1].append(i)
        room -= topology.padded_length(sizes[i], packs[-1][0])
    microbatches = []
    number = rank = padding = 0
    for cp, samples in packs:
        rank += -rank % cp
        if rank == topology.ranks:
            number, rank = number + 1, 0
        own = [sizes[i] for i in samples]
        seconds = microbatch_seconds(own, rank, cp, topology, cost)
        microbatches.append(Microbatch(number, rank, cp, tuple(samples), seconds))
        padding += topology.pack_length(own, cp) - sum(own)
        rank += cp
    rounds = number + 1 + -(number + 1) % topology.round_multiple
    work = sum(n * (cost.per_token + n * cost.per_token_squared) for n in sizes)
    bound = work / topology.ranks / topology.pipeline_stages
    plan = Plan(tuple(microbatches), rounds, 0.0, bound, padding)
    return replace(plan, predicted_seconds=step_seconds(plan, sizes, topology, cost))
