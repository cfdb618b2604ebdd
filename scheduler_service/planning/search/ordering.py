"""The order of one lane's rounds in a 1F1B pipeline.

The first round's forward and the last round's backward cross all stages while the others wait, so
both should be short. A long round stalls the stages unless its neighbours are long too. Good
orders therefore rise to one peak and fall again, and all that is left to choose is the side of
the peak on which each round goes.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from scheduler_service.planning.search.compiling import inlined, kernel
from scheduler_service.planning.search.problem import Floats, Records, record_type

# `number` says which round this is, and `position` when it runs.
_SLOT = record_type("number rising position", "seconds")
_NEAR = 16  # only this many rounds at each end of the list are worth moving


class Order(NamedTuple):
    slots: Records  # about longest first
    by_position: Floats
    clocks: Floats  # by stage
    gradients: Floats  # by stage: when its latest backward ended


def make_order(rounds: int, stages: int) -> Order:
    return Order(np.zeros(rounds, _SLOT), np.zeros(rounds), np.zeros(stages), np.zeros(stages))


@inlined
def insert(order: Order, count: int, number: int, seconds: float) -> None:
    """Adds a round to the `count` that are listed."""
    slots, index = order.slots, count
    while index > max(count - _NEAR, 0) and slots[index - 1].seconds < seconds:
        slots[index] = slots[index - 1]
        index -= 1
    slots[index].number, slots[index].seconds = number, seconds


@kernel
def arrange(order: Order, busy: int, count: int) -> tuple[float, int]:
    """Gives `count` rounds their positions; those after the first `busy` are idle and go first.

    Returns the lane's step time, and how many orders were timed.
    """
    slots = order.slots
    for index in range(count):
        slots[index].rising = index >= busy - 2 or index % 2 == 1
    seconds, before, timed = _time(order, count), np.inf, 2
    while seconds < before and timed < 3 * _NEAR:
        before = seconds
        for index in range(busy - 1, 0, -1):
            if index < _NEAR // 2 or index >= busy - _NEAR:
                slots[index].rising ^= 1
                flipped, timed = _time(order, count), timed + 1
                if flipped < seconds:
                    seconds = flipped
                else:
                    slots[index].rising ^= 1
    return _time(order, count), timed


@kernel
def _time(order: Order, count: int) -> float:
    """Sets the positions from the sides, and plays `simulation`'s 1F1B for a single rank."""
    front, back = 0, count - 1
    for index in range(count - 1, -1, -1):
        slot = order.slots[index]
        slot.position = front if slot.rising else back
        order.by_position[slot.position] = slot.seconds
        front, back = front + slot.rising, back + slot.rising - 1

    clocks, gradients, stages = order.clocks, order.gradients, len(order.clocks)
    for stage in range(stages):
        clocks[stage] = gradients[stage] = 0.0
    for turn in range(count + stages - 1):
        ready = 0.0
        for stage in range(stages if turn < count else 0):
            ready = clocks[stage] = max(clocks[stage], ready) + order.by_position[turn]
        oldest = turn - (stages - 1)
        for stage in range(max(-oldest, 0), min(count - oldest, stages)):
            ready = max(clocks[stage], gradients[min(stage + 1, stages - 1)])
            clocks[stage] = gradients[stage] = ready + 2 * order.by_position[oldest + stage]
    return float(clocks[0] / (3 * stages))
