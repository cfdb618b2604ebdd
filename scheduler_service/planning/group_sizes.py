"""Which group sizes a job builds. Each costs a communicator, so the family stays small."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise


def divisors(number: int) -> list[int]:
    """Ascending."""
    low = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*low, *(number // d for d in low)})


def choose_cp_sizes(usable: Sequence[int], ranks: int, ranks_per_node: int) -> tuple[int, ...]:
    """At most log2(ranks) + 3 of the ascending sizes `usable`, with the first and the last.

    A *chain* is a series of sizes in which each divides the next, so that its groups nest. The
    result starts as one chain, the backbone, whose groups fill a node before they span nodes. Where
    a size is more than twice the one before, a sample that just overflows the smaller group would
    be sharded over far more ranks than it needs. So sizes in between are added: 12 on 24 ranks, and
    10 and 20 on 40. The added sizes must form one more chain, because `running_order` can schedule
    two chains without any rank waiting.
    """
    backbone = set(_backbone(ranks, ranks_per_node))
    family = {usable[0], usable[-1]} | backbone.intersection(usable)
    while len(family) < ranks.bit_length() + 2:
        nested = [size for size in usable if _nests(size, family - backbone)]
        gaps = [
            (Fraction(high, low), high, between)
            for low, high in pairwise(sorted(family))
            if high > 2 * low and (between := [size for size in nested if low < size < high])
        ]
        if not gaps:
            break
        _, high, between = max(gaps)
        family.add(max(between, key=lambda size: (high % size == 0, size)))
    return tuple(sorted(family))


def running_order(sizes: Sequence[int]) -> list[int]:
    """The order in which to run the ascending CP `sizes` under sync "free", so that no rank waits.

    The step begins with one chain of nested sizes, largest first, so that all ranks of a group
    finish their earlier work together. It ends with the other chain, smallest first. The step then
    lasts as long as its busiest rank. Only a caller's own `allowed_cp_sizes` can need a third
    chain, which runs in the middle.
    """
    chains: list[list[int]] = []
    for size in sizes:
        nesting = [chain for chain in chains if size % chain[-1] == 0]
        if nesting:
            nesting[0].append(size)
        else:
            chains.append([size])
    opening, *others = chains
    return opening[::-1] + [size for chain in reversed(others) for size in chain]


def _nests(size: int, chain: set[int]) -> bool:
    return all(size % other == 0 or other % size == 0 for other in chain)


def _backbone(ranks: int, ranks_per_node: int) -> list[int]:
    chain = [1]
    for goal in (math.gcd(ranks, ranks_per_node), ranks):
        while chain[-1] < goal:
            chain.append(chain[-1] * divisors(goal // chain[-1])[1])
    return chain
