"""Turns the ranks' reports of one iteration into durations that the cost model should predict."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler_service.job import MicrobatchTiming
from scheduler_service.planning import Topology

_TELLING_WAIT = 0.02


class Report(NamedTuple):
    world_rank: int
    rank: int  # place in the domain
    timings: Sequence[MicrobatchTiming]


class Observation(NamedTuple):
    """A duration, which the model predicts as `max(ways @ constants)`.

    Each row of `ways` counts how often one chain of work pays each of `CostModel`'s fields.
    """

    ways: NDArray[np.float64]
    seconds: float


def ways_of(timing: MicrobatchTiming, topology: Topology) -> NDArray[np.float64]:
    """A ring's time if attention hides its transfers, and then its time if they show."""
    size, hops = timing.cp_size, timing.cp_size - 1
    tokens, attention_step = timing.tokens / size, timing.squared_tokens / size**2
    hidden = [tokens, size * attention_step, 1, hops, 0, 0]
    if not hops:
        return np.array([hidden], np.float64)
    across = topology.spans_nodes(timing.first_rank, size)
    wire = [0, hops * tokens] if across else [hops * tokens, 0]
    return np.array([hidden, [tokens, attention_step, 1, hops, *wire]], np.float64)


def observe(reports: Iterable[Report], topology: Topology) -> list[Observation]:
    """One for each microbatch that all of its group has reported; under lockstep, each round.

    The member that waited least kept the others waiting. What it still spent blocked was a
    transfer that attention did not hide, so its whole time is the microbatch's. As that time then
    says little about attention, its work alone is observed too.
    """
    places: dict[tuple[int, int], dict[int, list[MicrobatchTiming]]] = defaultdict(dict)
    for report in reports:
        for timing in report.timings:
            if timing.seconds > 0 and timing.cp_size >= 1:
                members = places[timing.round, timing.first_rank]
                members.setdefault(report.rank, []).append(timing)

    rounds: dict[int, list[Observation]] = defaultdict(list)
    for (number, _), members in sorted(places.items()):
        timing = next(iter(members.values()))[0]
        if len(members) == timing.cp_size:
            # A place's tensor peers work side by side, and its stages one after another.
            waited, worked = min(
                (fmean(t.wait_seconds for t in copies), fmean(t.seconds for t in copies))
                for copies in members.values()
            )
            ways, stages = ways_of(timing, topology), topology.pipeline_stages
            rounds[number].append(Observation(ways, (waited + worked) * stages))
            if waited > _TELLING_WAIT * worked and topology.sync != "lockstep":
                rounds[number].append(Observation(ways[[0, 0]], worked * stages))

    if topology.sync != "lockstep":
        return [observation for together in rounds.values() for observation in together]
    # Ranks also meet inside every layer, unseen, so each takes as long as the round's longest.
    return [
        Observation(
            np.vstack([each.ways for each in together]), max(each.seconds for each in together)
        )
        for together in rounds.values()
    ]
