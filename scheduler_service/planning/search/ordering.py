"""The order of each lane's rounds in a 1F1B pipeline.

The first round's forward and the last round's backward cross all stages while the others wait, so
both should be short. A long round stalls the stages unless its neighbours are long too. Good
orders therefore rise to one peak and fall again, and all that is left to choose is the side of
the peak on which each round goes.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from scheduler_service.planning import simulation
from scheduler_service.planning.cost import Floats
from scheduler_service.planning.search.compiling import inlined, kernel
from scheduler_service.planning.search.records import Table, table

_NEAR = 16  # only this many rounds at each end of the sorted list are worth moving
_MOST_TRIES = 48  # about two passes over those

_one_forward_one_backward = inlined(simulation.one_forward_one_backward)


class Round:
    number: int  # in the order of making, which the packs' `round_number` refers to
    lane: int
    seconds: float
    rising: int  # 1 if it runs before the peak
    position: int  # when it runs


class Timetable(NamedTuple):
    rounds: Table[Round]  # of all lanes, by number
    own: Table[Round]  # of the lane at hand, about longest first
    by_position: Floats
    clocks: Floats  # each stage's clock, with an entry that stays zero at either end


def make_timetable(rounds: int, stages: int) -> Timetable:
    return Timetable(
        table(Round, rounds), table(Round, rounds), np.zeros(rounds), np.zeros(stages + 2)
    )


@kernel
def arrange(
    times: Timetable, lane: int, made: int, count: int, idle_seconds: float, most_tries: int
) -> tuple[float, int]:
    """Orders the rounds of one lane, after padding them with idle rounds to `count`.

    `made` is the number of rounds in all lanes.

    Returns the lane's step time, and how many orders were timed.
    """
    own, busy = times.own, 0
    for number in range(made):
        if times.rounds[number].lane == lane:
            entry, index, busy = times.rounds[number], busy, busy + 1
            while index > max(busy - _NEAR, 0) and own[index - 1].seconds < entry.seconds:
                own[index] = own[index - 1]
                index -= 1
            own[index] = entry
    for index in range(count):  # start with the rounds on alternate sides
        own[index].rising = index >= busy - 2 or index % 2 == 1
        if index >= busy:
            own[index].seconds = idle_seconds

    seconds, before, tries = _time(times, count), np.inf, 1
    while seconds < before and tries < _MOST_TRIES:
        before = seconds
        for index in range(busy - 1, 0, -1):
            if (index < _NEAR // 2 or index >= busy - _NEAR) and tries < most_tries:
                own[index].rising ^= 1
                flipped, tries = _time(times, count), tries + 1
                if flipped < seconds:
                    seconds = flipped
                else:
                    own[index].rising ^= 1
    _position(times, count)
    for index in range(busy):
        times.rounds[own[index].number].position = own[index].position
    return seconds, tries


@inlined
def _position(times: Timetable, count: int) -> None:
    front, back = 0, count - 1
    for index in range(count - 1, -1, -1):
        entry = times.own[index]
        entry.position = front if entry.rising else back
        times.by_position[entry.position] = entry.seconds
        front, back = front + entry.rising, back + entry.rising - 1


@kernel
def _time(times: Timetable, count: int) -> float:
    """Plays the lane's rounds through the pipeline, each on the side of the peak that it has."""
    _position(times, count)
    clocks, stages = times.clocks, len(times.clocks) - 2
    for stage in range(stages):
        clocks[stage + 1] = 0.0
    for tick in range(2 * (count + stages - 1)):
        earlier = 0.0  # the previous stage's clock as it was before this tick
        for stage in range(stages):
            number, thirds, source = _one_forward_one_backward(tick, stage, stages)
            arrival = earlier if source < stage else clocks[source + 1]
            earlier = clocks[stage + 1]
            if 0 <= number < count:
                clocks[stage + 1] = max(earlier, arrival) + thirds * times.by_position[number]
    return float(clocks[1] / (3 * stages))
