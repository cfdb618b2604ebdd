"""A batch whose samples may share prefixes, in the forms that the planner searches."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from scheduler_service.errors import InputError
from scheduler_service.planning.batch import Batch, Integers, checked_lengths, checked_ties
from scheduler_service.planning.bound import lower_bound_seconds, slowest_item_seconds
from scheduler_service.planning.cost import CostModel, Ints
from scheduler_service.planning.cuts import Cut, find_cuts
from scheduler_service.planning.prefixes import Prefixes, PrefixTree, check_prefixes
from scheduler_service.planning.topology import Topology

# A sample that borrows has one more block of attention to merge into each of its rows, which the
# cost model does not price. A prefix below this share of the sample would not repay that.
_LEAST_SHARE = 1 / 32
_MOST_CUTS = 4
MOST_SEARCHES = _MOST_CUTS + 2


class SharingBatch:
    """Raises `InputError` if tied samples fit no group, although they share all that they can.

    Attributes:
        tree: The prefixes that are worth sharing.
    """

    @classmethod
    def of(
        cls,
        lengths: Integers,
        topology: Topology,
        cost: CostModel,
        ties: Integers | None,
        prefixes: Prefixes | None,
    ) -> SharingBatch | None:
        """None if nothing is worth sharing."""
        if prefixes is None:
            return None
        checked = checked_lengths(lengths, topology)
        check_prefixes(prefixes, checked)
        order, shared = np.array(prefixes.order), np.array(prefixes.shared)
        shared[shared < _LEAST_SHARE * checked[order]] = 0
        if not shared.any():
            return None
        tie_of = checked_ties(ties, len(checked))
        return cls(checked, topology, cost, tie_of, PrefixTree(order, shared))

    def __init__(
        self,
        lengths: Ints,
        topology: Topology,
        cost: CostModel,
        tie_of: Ints | None,
        tree: PrefixTree,
    ) -> None:
        self.tree, self._cost, self._tie_of = tree, cost, tie_of
        self._whole = lengths, topology, cost.window
        self._items = Batch(*self._whole) if tie_of is None else self.in_pieces(tie_of)

    def in_pieces(self, piece_of: Ints) -> Batch:
        """Each piece is an item, whose samples borrow from each other."""
        return Batch(*self._whole, piece_of, self.tree.borrowed_within(piece_of))

    def cuts(self) -> list[Cut]:
        """The few most promising ones, of those that put some items together."""
        found, items = find_cuts(self._items, self.tree, self._cost), len(self._items.row_of)
        return [cut for cut in found if len(np.unique(cut.piece_of)) < items][:_MOST_CUTS]

    def uncombined(self) -> Iterator[Batch]:
        """Each sample or tie as an item. The last is the batch as it is planned without sharing."""
        yield self._items
        if self._tie_of is not None:
            with suppress(InputError):  # a tie may fit only because its samples share
                yield Batch(*self._whole, self._tie_of)

    def lower_bound_seconds(self) -> float:
        """Every distinct token is computed at least once, and no sample or tie can be divided."""
        everything = np.zeros_like(self.tree.dfs_index)
        distinct = Batch(*self._whole, None, self.tree.borrowed_within(everything))
        spread = lower_bound_seconds(distinct, self._cost)
        return max(spread, slowest_item_seconds(self._items, self._cost))
