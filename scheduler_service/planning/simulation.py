"""Plays a plan through time, under the rules of its sync mode."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler_service.planning.cost import CostModel, microbatch_seconds
from scheduler_service.planning.plan import Microbatch, Plan
from scheduler_service.planning.topology import Topology

Clocks = NDArray[np.float64]
Direction = Literal["forward", "backward", "both"]


class Pass(NamedTuple):
    """One round on one pipeline stage. `starts` and `ends` hold a time for each rank."""

    round: int
    stage: int
    direction: Direction
    starts: Clocks
    ends: Clocks


def step_seconds(
    plan: Plan, lengths: Sequence[int] | NDArray[np.integer], topology: Topology, cost: CostModel
) -> float:
    """Simulated step time of a plan under `cost`, which need not be the one it was made with."""
    seconds = [
        microbatch_seconds(
            [lengths[i] for i in mb.samples], mb.first_rank, mb.cp_size, topology, cost
        )
        for mb in plan.microbatches
    ]
    return finish_seconds(plan.microbatches, seconds, plan.rounds, topology, cost)


def finish_seconds(
    microbatches: Sequence[Microbatch],
    seconds: Sequence[float],
    rounds: int,
    topology: Topology,
    cost: CostModel,
) -> float:
    """When the last rank finishes, if each microbatch takes its entry of `seconds`."""
    (last,) = deque(passes(microbatches, seconds, rounds, topology, cost), maxlen=1)
    return float(last.ends.max())


def passes(
    microbatches: Sequence[Microbatch],
    seconds: Sequence[float],
    rounds: int,
    topology: Topology,
    cost: CostModel,
) -> Iterator[Pass]:
    """Every pass, after those that it waits for. Microbatches are sorted as in a plan."""
    idle_seconds = 0.0 if topology.sync == "free" else cost.idle_seconds
    work: list[list[tuple[int, int, float]]] = [[] for _ in range(rounds)]
    for mb, duration in zip(microbatches, seconds, strict=True):
        work[mb.round].append((mb.first_rank, mb.cp_size, duration))
    if topology.sync == "pipeline":
        tilings = [_Round(groups, topology.ranks, idle_seconds) for groups in work]
        yield from _one_forward_one_backward(tilings, topology)
        return
    clocks = np.zeros(topology.ranks)
    for number, groups in enumerate(work):
        if topology.sync == "lockstep":
            clocks = np.full(topology.ranks, clocks.max())
        starts, clocks = _Round(groups, topology.ranks, idle_seconds).run(clocks, 1.0)
        yield Pass(number, 0, "both", starts, clocks)


class _Round:
    """The ranks, tiled by a round's groups; an idle rank is a group of its own."""

    def __init__(self, groups: list[tuple[int, int, float]], ranks: int, idle: float) -> None:
        leads = np.ones(ranks, dtype=bool)
        self._seconds = np.full(ranks, idle)
        for first, size, seconds in groups:
            if size > 1:
                leads[first + 1 : first + size] = False
            self._seconds[first] = seconds
        self._firsts = np.flatnonzero(leads)
        self._group_of_rank = np.cumsum(leads) - 1
        self._seconds = self._seconds[self._firsts][self._group_of_rank]

    def run(self, ready: Clocks, share: float) -> tuple[Clocks, Clocks]:
        """Each group starts once all its members are ready."""
        starts = np.maximum.reduceat(ready, self._firsts)[self._group_of_rank]
        return starts, starts + self._seconds * share


def _one_forward_one_backward(rounds: list[_Round], topology: Topology) -> Iterator[Pass]:
    """Equal stages, on which backward takes twice as long as forward.

    In each turn one round runs forward down the stages. Then each stage runs backward the round
    that is as many turns old as it has stages after it.
    """
    stages = topology.pipeline_stages
    clocks = [np.zeros(topology.ranks) for _ in range(stages)]
    gradients = list(clocks)  # when each stage's latest backward ended
    for turn in range(len(rounds) + stages - 1):
        for stage in range(stages if turn < len(rounds) else 0):
            ready = np.maximum(clocks[stage], clocks[max(stage - 1, 0)])
            starts, clocks[stage] = rounds[turn].run(ready, 1 / (3 * stages))
            yield Pass(turn, stage, "forward", starts, clocks[stage])
        for stage in range(stages):
            number = turn - (stages - 1 - stage)
            if 0 <= number < len(rounds):
                ready = np.maximum(clocks[stage], gradients[min(stage + 1, stages - 1)])
                starts, clocks[stage] = rounds[number].run(ready, 2 / (3 * stages))
                gradients[stage] = clocks[stage]
                yield Pass(number, stage, "backward", starts, clocks[stage])
