"""Turns the ranks' reports of one iteration into durations that the cost model should predict."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from scheduler_service.job import MicrobatchTiming
from scheduler_service.planning import CostModel, Topology
from scheduler_service.planning.cost import (
    Floats,
    Load,
    Repeats,
    pack_seconds,
    repeated_shares,
    tower_seconds,
)

_TELLING_WAIT = 0.02  # of a microbatch's work; a shorter wait does not mask its attention


class Report(NamedTuple):
    world_rank: int
    rank: int  # in the DP × CP domain
    timings: Sequence[MicrobatchTiming]


class Shape(NamedTuple):
    """What the cost formula needs to know of a microbatch: group, `Load`, `Repeats` and images."""

    cp_size: int
    inner_ring_size: int
    tokens: float
    squares: float
    window_squares: float
    halo_tokens: float
    repeated_layers: float = 1.0
    repeated_attention: float = 1.0
    patches: float = 0.0
    patch_squares: float = 0.0


class Observation(NamedTuple):
    """A duration: that of the slowest vision tower among `shapes`, plus the slowest decoder's."""

    shapes: tuple[Shape, ...]
    seconds: float
    with_transfers: bool = True


def shape_of(timing: MicrobatchTiming, topology: Topology) -> Shape:
    inner = topology.inner_ring_size(timing.first_rank, timing.cp_size)
    load = (timing.tokens, timing.squared_tokens, timing.window_squares, timing.halo_tokens)
    repeats = repeated_shares(timing.recompute, topology.model_layers)
    return Shape(timing.cp_size, inner, *load, *repeats, timing.patches, timing.patch_squares)


def shape_seconds(shapes: Sequence[Shape] | Floats, cost: CostModel) -> tuple[Floats, Floats]:
    """The predicted times of each shape's decoder and tower. In an array, a shape is a row."""
    columns = np.asarray(shapes, np.float64).reshape(-1, len(Shape._fields)).T
    sizes, inner = columns[:2].astype(np.int64)
    decoder = pack_seconds(Load(*columns[2:6]), sizes, inner, cost, Repeats(*columns[6:8]))
    return decoder, tower_seconds(columns[8], columns[9], cost)


def observe(reports: Iterable[Report], topology: Topology) -> list[Observation]:
    """One for each microbatch that all of its group has reported; under lockstep, each round.

    The member that waited least kept the others waiting. What it still spent blocked was a
    transfer that attention did not hide, so its whole time is the microbatch's. As that time then
    says little about attention, its work alone is observed too.
    """
    microbatches: dict[tuple[int, int], dict[int, list[MicrobatchTiming]]] = defaultdict(dict)
    for report in reports:
        for timing in report.timings:
            if timing.seconds > 0 and timing.cp_size >= 1:
                members = microbatches[timing.round, timing.first_rank]
                members.setdefault(report.rank, []).append(timing)

    rounds: dict[int, list[Observation]] = defaultdict(list)
    for (number, _), members in sorted(microbatches.items()):
        timing = next(iter(members.values()))[0]
        if len(members) == timing.cp_size:
            # A DP × CP rank's tensor-parallel peers work side by side, and its stages in turn.
            waited, worked = min(
                (fmean(t.wait_seconds for t in copies), fmean(t.seconds for t in copies))
                for copies in members.values()
            )
            shapes, stages = (shape_of(timing, topology),), topology.pipeline_stages
            rounds[number].append(Observation(shapes, (waited + worked) * stages))
            if waited > _TELLING_WAIT * worked and topology.sync != "lockstep":
                rounds[number].append(Observation(shapes, worked * stages, with_transfers=False))

    if topology.sync != "lockstep":
        return [observation for together in rounds.values() for observation in together]
    # Ranks also meet inside every layer, unseen, so each takes as long as the round's longest.
    return [
        Observation(
            tuple(each.shapes[0] for each in together), max(each.seconds for each in together)
        )
        for together in rounds.values()
    ]
