"""Simulates a plan's timeline under its sync mode, to predict the step time."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from scheduler_service.planning.batch import Integers
from scheduler_service.planning.cost import CostModel, Floats, Ints
from scheduler_service.planning.images import Images, Patches
from scheduler_service.planning.packs import Packs
from scheduler_service.planning.plan import Plan
from scheduler_service.planning.topology import Topology

Direction = Literal["forward", "backward", "both"]
Stage = TypeVar("Stage", int, Ints)


class Pass(NamedTuple):
    """One round on one pipeline stage. `starts` and `ends` hold a time for each rank."""

    round: int
    stage: int
    direction: Direction
    starts: Floats
    ends: Floats


def one_forward_one_backward(tick: int, stage: Stage, stages: int) -> tuple[Stage, Stage, Stage]:
    """What a stage does in one of the `2 * (rounds + stages - 1)` ticks of a 1F1B pipeline.

    Returns three values. The first is the round that the stage works on; outside `range(rounds)`
    the stage is idle. The second is the pass's duration in thirds of the stage's time for that
    round: 1 for forward and 2 for backward. The third is the neighbouring stage whose pass of the
    previous tick must end first.
    """
    backward = (tick - stage) & 1
    number = ((tick - stage) >> 1) - backward * (stages - 1 - stage)
    return number, 1 + backward, stage - 1 + 2 * backward


def step_seconds(
    plan: Plan,
    lengths: Integers,
    topology: Topology,
    cost: CostModel,
    *,
    patches: Patches | None = None,
) -> float:
    """Simulated step time of a plan under `cost`, which need not be the one it was made with."""
    packs = Packs.of(plan.microbatches).encoding(Images.of(patches, len(lengths)), cost)
    load = packs.load(np.asarray(lengths, np.int64), topology, cost.window)
    return finish_seconds(packs, packs.seconds(load, topology, cost), plan.rounds, topology, cost)


def finish_seconds(
    packs: Packs, seconds: Floats, rounds: int, topology: Topology, cost: CostModel
) -> float:
    """When the last rank finishes, if each pack takes its entry of `seconds`."""
    (last,) = deque(_Grid(packs, seconds, rounds, topology, cost).play(), maxlen=1)
    return float(last.ends.max())


def passes(plan: Plan, topology: Topology, cost: CostModel) -> Iterator[Pass]:
    """Every pass of a plan as it was predicted, each after those that it waits for."""
    seconds = np.array([mb.predicted_seconds for mb in plan.microbatches])
    grid = _Grid(Packs.of(plan.microbatches), seconds, plan.rounds, topology, cost)
    column_of = np.repeat(np.arange(len(grid.edges) - 1), np.diff(grid.edges))
    for tick in grid.play():
        for number, stage, thirds, starts, ends in zip(*tick, strict=True):
            direction: Direction = "forward" if thirds == 1 else "backward"
            direction = direction if topology.sync == "pipeline" else "both"
            yield Pass(int(number), int(stage), direction, starts[column_of], ends[column_of])


class _Tick(NamedTuple):
    """Passes on different stages that do not wait for each other; a row for each."""

    rounds: Ints
    stages: Ints
    thirds: Ints
    starts: Floats
    ends: Floats


class _Grid:
    """A plan as a table of rounds by columns.

    A column is a run of consecutive ranks that are in the same group in every round, and so share
    one clock.
    """

    def __init__(
        self, packs: Packs, seconds: Floats, rounds: int, topology: Topology, cost: CostModel
    ) -> None:
        numbers, ranks = packs.round, [packs.first_rank, packs.first_rank + packs.cp_size]
        self.edges = np.unique(np.concatenate([[0, topology.ranks], *ranks]))
        firsts, stops = np.searchsorted(self.edges, ranks)
        idle = 0.0 if topology.sync == "free" else cost.idle_seconds
        self._topology = topology
        self._seconds = np.full((rounds, len(self.edges) - 1), idle)  # at a group's first column
        self._seconds[numbers, firsts] = seconds
        if topology.sync == "lockstep" and packs.tower_seconds is not None:
            # Ranks meet in every layer, so each waits for the round's slowest vision tower.
            slowest = np.zeros(rounds)
            np.maximum.at(slowest, numbers, packs.tower_seconds)
            self._seconds[numbers, firsts] -= packs.tower_seconds
            self._seconds += slowest[:, None]
        joins = np.zeros((rounds, len(self.edges)), np.int8)
        joins[numbers, firsts + 1] += 1
        joins[numbers, stops] -= 1
        # True at the first column of each group, and at every idle column.
        self._leads = joins.cumsum(axis=1, dtype=np.int8)[:, :-1] == 0

    def play(self) -> Iterator[_Tick]:
        rounds, columns = self._seconds.shape
        stages = self._topology.pipeline_stages
        every, clocks = np.arange(stages), np.zeros((stages, columns))
        if self._topology.sync != "pipeline":
            for number in np.arange(rounds)[:, None]:
                if self._topology.sync == "lockstep":
                    clocks = np.full_like(clocks, clocks.max())
                starts, seconds = self._start(number, clocks)
                clocks = starts + seconds
                yield _Tick(number, every, every + 3, starts, clocks)
            return
        for tick in range(2 * (rounds + stages - 1)):
            number, thirds, source = one_forward_one_backward(tick, every, stages)
            busy = np.flatnonzero((number >= 0) & (number < rounds))
            ready = np.maximum(clocks[busy], clocks.take(source[busy], axis=0, mode="clip"))
            starts, seconds = self._start(number[busy], ready)
            clocks[busy] = ends = starts + seconds * (thirds[busy, None] / (3 * stages))
            yield _Tick(number[busy], busy, thirds[busy], starts, ends)

    def _start(self, numbers: Ints, ready: Floats) -> tuple[Floats, Floats]:
        """When each column's group has all its members ready, and how long it then runs."""
        leads = self._leads[numbers].ravel()
        firsts, group_of = np.flatnonzero(leads), (leads.cumsum() - 1).reshape(ready.shape)
        starts = np.maximum.reduceat(ready.ravel(), firsts)
        return starts[group_of], self._seconds[numbers].ravel()[firsts][group_of]
