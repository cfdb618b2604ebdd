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

    The backbone is a chain of nested sizes that fills a node before it leaves one. Where one size
    is more than twice the last, a sample just too long for the smaller would be spread thinly
    over the larger, so sizes in between are added: 12 on 24 ranks, 10 and 20 on 40.
    """
    family = {usable[0], usable[-1]} | set(_backbone(ranks, ranks_per_node)).intersection(usable)
    while len(family) < ranks.bit_length() + 2:
        gaps = [
            (Fraction(high, low), high, between)
            for low, high in pairwise(sorted(family))
            if high > 2 * low and (between := [size for size in usable if low < size < high])
        ]
        if not gaps:
            break
        _, high, between = max(gaps)
        family.add(max(between, key=lambda size: (high % size == 0, size)))
    return tuple(sorted(family))


def _backbone(ranks: int, ranks_per_node: int) -> list[int]:
    chain = [1]
    for goal in (math.gcd(ranks, ranks_per_node), ranks):
        while chain[-1] < goal:
            chain.append(chain[-1] * divisors(goal // chain[-1])[1])
    return chain
