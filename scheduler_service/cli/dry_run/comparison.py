"""Plans the same batches with dynamic CP and with the best fixed CP size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from scheduler_service.errors import InputError
from scheduler_service.planning import (
    CostModel,
    Microbatch,
    Plan,
    Topology,
    microbatch_seconds,
    plan_batch,
)
from scheduler_service.planning.group_sizes import divisors

Lengths = NDArray[np.int64]


@dataclass(frozen=True)
class Run:
    """A plan for each batch."""

    topology: Topology
    plans: tuple[Plan, ...]

    @property
    def step_seconds(self) -> float:
        return math.fsum(plan.predicted_seconds for plan in self.plans) / len(self.plans)


@dataclass(frozen=True)
class Comparison:
    batches: tuple[Lengths, ...]
    cost: CostModel
    dynamic: Run
    fixed: Run

    @property
    def speedup(self) -> float:
        dynamic = self.dynamic.step_seconds
        return self.fixed.step_seconds / dynamic if dynamic else 1.0

    def exposed_seconds(self, mb: Microbatch, iteration: int) -> float:
        """The part of a microbatch's time spent on transfers that attention cannot hide."""
        if mb.cp_size == 1:
            return 0.0
        lengths = self.batches[iteration][list(mb.samples)].tolist()
        instant = replace(self.cost, hop_per_token_in_node=0, hop_per_token_across_nodes=0)
        rest = microbatch_seconds(
            lengths, mb.first_rank, mb.cp_size, self.dynamic.topology, instant
        )
        return max(mb.predicted_seconds - rest, 0.0)

    def named_runs(self) -> dict[str, Run]:
        return {
            f"fixed CP {self.fixed.topology.cp_sizes[0]}": self.fixed,
            "dynamic CP": self.dynamic,
        }

    def typical_iteration(self) -> int:
        """The one whose own speedup is nearest the whole's."""
        gaps = [
            abs(fixed.predicted_seconds - self.speedup * dynamic.predicted_seconds)
            for fixed, dynamic in zip(self.fixed.plans, self.dynamic.plans, strict=True)
        ]
        return gaps.index(min(gaps))


def compare(
    batches: Sequence[Lengths],
    longest: int,
    topology: Topology,
    cost: CostModel,
    fixed_size: int | None = None,
) -> Comparison:
    """The fixed size is `fixed_size`, or else the fastest that holds a sample of `longest` tokens.

    `longest` is the whole job's, since a job cannot change its fixed size for a later batch.
    """
    dynamic = Run(topology, tuple(plan_batch(lengths, topology, cost) for lengths in batches))
    runs: list[Run] = []
    for size in [fixed_size] if fixed_size else divisors(topology.ranks):
        if topology.capacity(size) >= longest:
            fixed = replace(topology, min_cp_size=size, max_cp_size=size, allowed_cp_sizes=None)
            to_beat = runs[-1].step_seconds if runs else math.inf
            runs += _run_if_faster(batches, fixed, cost, to_beat)
    if not runs:
        raise InputError(f"no fixed CP size holds {longest:,} tokens; use a larger group")
    return Comparison(tuple(batches), cost, dynamic, runs[-1])


def _run_if_faster(
    batches: Sequence[Lengths], topology: Topology, cost: CostModel, step_seconds: float
) -> list[Run]:
    plans, left = [], step_seconds * len(batches)
    for lengths in batches:
        plans.append(plan_batch(lengths, topology, cost))
        left -= plans[-1].predicted_seconds
        if left <= 0:
            return []
    return [Run(topology, tuple(plans))]
