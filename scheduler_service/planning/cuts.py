"""Cuts a batch's prefix trees into pieces, which the search then packs as it packs ties.

A whole tree computes each prefix once, but it may fit no group, need a ring that costs more than
it saves, or outlast the rest of the step. Each cut repeats a prefix. For a given deadline, the
cut with the least work in which every piece ends in time is a shortest path along the depth-first
order. Several deadlines give several cuts, and the planner searches the most promising ones.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from scheduler_service.planning.batch import Batch, least_choice
from scheduler_service.planning.cost import (
    CostModel,
    Floats,
    Ints,
    Load,
    pack_seconds,
    sample_loads,
)
from scheduler_service.planning.prefixes import PrefixTree, range_minima

# For the longest piece, in multiples of the shortest step that whole trees could give. Those above
# 1 serve a few large trees, whose repeated prefixes lengthen the step. Those below 1 give the
# search smaller pieces to balance with.
_DEADLINES = (2.0, 1.6, 1.3, 1.1, 0.8, 0.55, 0.35, 0.2)


class Cut(NamedTuple):
    """One way to cut a batch's trees.

    Attributes:
        piece_of: Each sample's piece.
        spread_seconds: The work of all pieces, spread evenly over the ranks.
        longest_seconds: The slowest piece, alone on the group that it was priced for.
    """

    piece_of: Ints
    spread_seconds: float
    longest_seconds: float

    @property
    def seconds(self) -> float:
        """About the shortest step that a search of these pieces can find."""
        return max(self.spread_seconds, self.longest_seconds)


def find_cuts(items: Batch, tree: PrefixTree, cost: CostModel) -> list[Cut]:
    """Different cuts, the most promising first. None of them divides one of `items`."""
    cutter = _Cutter(items, tree, cost)
    cuts = [cutter.cut(math.inf)]
    ideal = max(cuts[0].spread_seconds, float(cutter.fastest_alone.max()))
    for share in _DEADLINES:
        if share * ideal < cuts[-1].longest_seconds:
            cuts.append(cutter.cut(share * ideal))
    distinct: dict[bytes, Cut] = {}
    for cut in sorted(cuts, key=lambda cut: cut.seconds):
        distinct.setdefault(cut.piece_of.tobytes(), cut)
    return list(distinct.values())


class _Cutter:
    """The items stand in a row, in the depth-first order of their first samples.

    A piece is a stretch of that row. Its samples borrow from their neighbours in the row, which
    is all that they can borrow unless a tie joins samples that lie apart. So a piece's real load
    is never above the one that is counted here.

    Attributes:
        fastest_alone: Each item's time on the group that finishes it soonest.
    """

    def __init__(self, items: Batch, tree: PrefixTree, cost: CostModel) -> None:
        self._batch, self._cost, topology = items, cost, items.topology
        count = len(items.row_of)
        first_index = np.full(count, len(tree.dfs_index))
        np.minimum.at(first_index, items.item_of, tree.dfs_index)
        self._slot_of = np.unique(first_index[items.item_of], return_inverse=True)[1]
        samples = np.lexsort((tree.dfs_index, self._slot_of))
        slots, lengths = self._slot_of[samples], items.lengths[samples]
        shared = tree.along(samples, np.zeros_like(samples))
        self._slots = np.arange(count)
        heads = slots.searchsorted(self._slots)

        # By level: the running sum of the items' loads, and what an item adds if it begins a piece.
        self._sums, self._openings = [], []
        for size in topology.cp_sizes:
            given = size, topology.sample_unit(size), cost.window
            own = sample_loads(lengths, *given, shared)
            sums = np.cumsum(own.summed(slots, count), axis=1)
            self._sums.append(np.pad(sums, [(0, 0), (1, 0)]))
            whole = sample_loads(lengths[heads], *given)
            self._openings.append(np.subtract(whole, own.take(heads)))

        # What a cut before each slot would repeat. There is one more entry, for the row's end.
        repeated = np.append(shared[heads], 0)
        roots = np.flatnonzero(repeated == 0)
        self._tree_ends = roots[roots.searchsorted(self._slots, side="right")]
        self._by_price = np.lexsort((-np.arange(count + 1), repeated))  # of equals, the last first
        self._price_rank = np.argsort(self._by_price, kind="stable")
        levels = range(len(topology.cp_sizes))
        alone = [self._price(level, self._slots + 1)[0] for level in levels]
        self.fastest_alone: Floats = np.min(alone, axis=0)

    def cut(self, deadline: float) -> Cut:
        """An item that misses the deadline even alone is a piece of its own."""
        topology, limits = self._batch.topology, np.maximum(self.fastest_alone, deadline)
        columns = []
        for level in range(len(topology.cp_sizes)):
            for stops in self._stops_to_try(level, limits):
                seconds, work = self._price(level, stops)
                columns.append((stops, seconds, np.where(seconds <= limits, work, np.inf)))
        stops, seconds, work = (np.stack(each, axis=1) for each in zip(*columns, strict=True))

        count = len(self._slots)
        work_from, best = np.zeros(count + 1), [0] * count
        for slot in reversed(range(count)):
            totals = work[slot] + work_from[stops[slot]]
            best[slot] = totals.argmin()
            work_from[slot] = totals[best[slot]]

        piece_of, slot, longest = np.empty(count, np.int64), 0, 0.0
        while slot < count:
            stop = stops[slot, best[slot]]
            piece_of[slot:stop], longest = slot, max(longest, seconds[slot, best[slot]])
            slot = stop
        spread = work_from[0] / (topology.ranks * topology.pipeline_stages)
        return Cut(piece_of[self._slot_of], float(spread), float(longest))

    def _stops_to_try(self, level: int, limits: Floats) -> list[Ints]:
        """For a piece from each slot: as late as it may end, where a cut repeats least, or at once.

        Under planned recompute it may also end where it would begin to need any.
        """
        budgets, tried = self._batch.topology.budgets, []
        for budget in sorted({budgets[0], budgets[-1]}):
            latest = self._latest_stops(level, limits, budget)
            cheapest = range_minima(self._price_rank, self._slots + 1, latest + 1)
            tried += [latest, self._by_price[cheapest]]
        return [*tried, self._slots + 1]

    def _latest_stops(self, level: int, limits: Floats, budget: int) -> Ints:
        """Bisects for the longest piece from each slot that fits and ends in time, or one item."""
        topology = self._batch.topology
        size, low, high = topology.cp_sizes[level], self._slots + 1, self._tree_ends
        while (low < high).any():
            middle = (low + high + 1) // 2
            load = self._load(level, middle)
            seconds = self._seconds(level, load, least_choice(load.tokens, size, topology))
            suits = (load.tokens <= size * budget) & (seconds <= limits)
            low, high = np.where(suits, middle, low), np.where(suits, high, middle - 1).clip(low)
        return low

    def _price(self, level: int, stops: Ints) -> tuple[Floats, Floats]:
        """For a piece from each slot: its time alone, and its rank-seconds in a full pack.

        Both are infinite if it does not fit.
        """
        topology, load = self._batch.topology, self._load(level, stops)
        size = topology.cp_sizes[level]
        choice = least_choice(load.tokens, size, topology)
        copies = size * np.take(topology.budgets, choice, mode="clip") / load.tokens
        alone = self._seconds(level, load, choice)
        work = size * self._seconds(level, load.times(copies), choice) / copies
        fits = choice < len(topology.budgets)
        return np.where(fits, alone, np.inf), np.where(fits, work, np.inf)

    def _load(self, level: int, stops: Ints) -> Load:
        topology, sums = self._batch.topology, self._sums[level]
        load = Load(*(sums[:, stops] - sums[:, :-1] + self._openings[level]))
        return load.padded(topology.pack_unit(topology.cp_sizes[level]))

    def _seconds(self, level: int, load: Load, choice: Ints) -> Floats:
        topology, repeats = self._batch.topology, self._batch.repeats(choice)
        size = topology.cp_sizes[level]
        return pack_seconds(load, size, topology.inner_ring_size(0, size), self._cost, repeats)
