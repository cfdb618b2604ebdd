"""Validates a batch's lengths and ties, and builds the tables that the search reads."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from scheduler_service.errors import InputError
from scheduler_service.planning.cost import Floats, Ints, Load, Repeats, sample_loads
from scheduler_service.planning.images import ImageLoad, Images
from scheduler_service.planning.topology import Topology, charged_tokens

Integers = Sequence[int] | NDArray[np.integer]


class Batch:
    """The batch as items to pack, numbered from the largest.

    An item is one sample, or all samples of a tie, which must share a microbatch.

    The tables have a row for each distinct length, so they stay small for large batches. If the
    batch has ties or images, they have a row for each item. A *level* is an index into
    `topology.cp_sizes`.

    Attributes:
        lengths: The samples' lengths, without padding.
        item_of: Each sample's item.
        row_of: Each item's row.
        rows: The number of rows in the tables.
        bare: Each row's load on one rank, without padding.
        loads: The rows' loads on a group of each of `topology.cp_sizes`.
        images, image_load: The samples' images and each row's sum of them; None if there are none.
        charged: `[level, row]`: the capacity that the row needs alone on a group of that size.
        choice: `[level, row]`: the least recompute under which the row fits alone on a group of
            that size, as an index into `topology.budgets`.
        fits: `[level, row]`: whether the row fits a group of that size under any recompute.
    """

    def __init__(
        self,
        lengths: Integers,
        topology: Topology,
        window: int,
        ties: Integers | None = None,
        borrowed: Ints | None = None,
        images: Images | None = None,
    ) -> None:
        """`borrowed` has, for each sample, the tokens at its start that it does not compute."""
        self.lengths = checked_lengths(lengths, topology)
        tie_of = checked_ties(ties, len(self.lengths))
        if tie_of is None and (borrowed is not None or images):
            tie_of = np.arange(len(self.lengths))  # samples of one length are no longer alike
        if tie_of is None:
            members, row_of = np.unique(self.lengths, return_inverse=True)
            tie_of, owner = np.arange(len(row_of)), np.arange(len(members))
        else:
            members, owner, row_of = self.lengths, tie_of, np.arange(tie_of.max() + 1)

        def load(cp_size: int, unit: int) -> Load:
            return sample_loads(members, cp_size, unit, window, borrowed).summed(owner, self.rows)

        self.rows = int(row_of.max()) + 1
        self.bare = load(1, 1)
        self.loads = [load(size, topology.sample_unit(size)) for size in topology.cp_sizes]
        self.images, self.image_load = images, images.load(owner, self.rows) if images else None
        self.charged = [self._charged(level, topology) for level in range(len(self.loads))]
        self._tie_of, self._row_of_tie = tie_of, row_of
        if not (held := self._fit(topology)).all():
            raise self._unfit(np.flatnonzero(row_of[tie_of] == held.argmin()))
        self._number_items()

    def on(self, topology: Topology) -> Batch:
        """The same items on a topology that differs only in its budgets, and still holds them."""
        other = copy.copy(self)
        other._fit(topology)
        other._number_items()
        return other

    def repeats(self, choices: Ints) -> Repeats | None:
        """The `Repeats` of these indices into `topology.recompute_choices`.

        Returns None if recompute is not planned.
        """
        return self._repeats.take(choices) if self.topology.recompute_choices else None

    def _charged(self, level: int, topology: Topology) -> Floats:
        size, load = topology.cp_sizes[level], self.loads[level]
        if self.image_load:
            return charged_tokens(topology, load.tokens, self.image_load, size)
        return load.padded(topology.pack_unit(size)).tokens

    def _fit(self, topology: Topology) -> NDArray[np.bool_]:
        """Sets the topology and rebuilds `choice` and `fits`. Returns which rows fit some group."""
        self.topology = topology
        recomputes = [choice.recompute for choice in topology.recompute_choices]
        self._repeats = Repeats.of(recomputes, topology.model_layers)
        self.choice: Ints = np.array(
            [
                least_choice(tokens, size, topology)
                for size, tokens in zip(topology.cp_sizes, self.charged, strict=True)
            ]
        )
        self.fits = self.choice < len(topology.budgets)
        return np.asarray(self.fits.any(axis=0))

    def _number_items(self) -> None:
        # Items are sorted by the smallest group that holds them, and then by tokens. The two can
        # disagree, because each sample of a tie is padded separately, and images take room.
        rows = self._row_of_tie
        order = np.lexsort((-self.bare.tokens[rows], -self.fits.argmax(axis=0)[rows]))
        self.row_of: Ints = rows[order]
        self.item_of: Ints = np.argsort(order, kind="stable")[self._tie_of]

    def _unfit(self, samples: Ints) -> InputError:
        topology, lengths = self.topology, self.lengths[samples].tolist()
        size = max(topology.cp_sizes, key=topology.capacity)
        named = ", ".join(map(str, samples[:4])) + (", ..." if len(samples) > 4 else "")
        if self.images and topology.holds(lengths, size):
            which = f"sample {named}" if len(samples) == 1 else f"the tie of samples {named}"
            return no_room_for_images(which, lengths, self.images.take(samples).patches, topology)
        return InputError(
            f"the {len(samples):,} tied samples {named} fit no group: they have {sum(lengths):,} "
            f"tokens, which pad to {topology.pack_length(lengths, size):,} on {size} ranks that "
            f"hold {topology.capacity(size):,}; shorten or untie them, or raise max_tokens_per_rank"
        )


def budgets_with_images(lengths: Ints, load: ImageLoad, topology: Topology) -> Ints:
    """For each sample, a token budget with which the largest group would hold it and its images.

    It assumes that the budget for patches grows in proportion, as one that is derived does.
    """
    size, budget = topology.cp_sizes[-1], topology.max_tokens_per_rank
    share = 1 - load.budget_left(size, topology.max_patches_per_rank)
    share += 1 / topology.max_patches_per_rank  # which was rounded down
    padded = lengths + -lengths % topology.sample_unit(size)
    return (np.ceil((padded / size + share * budget) / 128) * 128).astype(np.int64)


def no_room_for_images(
    which: str, lengths: Sequence[int], patches: Ints, topology: Topology, advice: str = ""
) -> InputError:
    """The refusal of samples whose tokens would fit the largest group, were it not for images.

    `advice` replaces the one for a caller who sets the topology's budgets.
    """
    size, budget = topology.cp_sizes[-1], topology.max_tokens_per_rank
    tokens = topology.pack_length(lengths, size) / size
    load = Images(np.array([len(patches)]), patches).load(np.array([0]), 1)
    taken = budget * (1 - load.budget_left(size, topology.max_patches_per_rank)[0])
    return InputError(
        f"{which} has {sum(lengths):,} tokens and images of {patches.sum():,} patches, the largest "
        f"of {patches.max():,}. On the largest group, of size {size}, a rank has {tokens:,.0f} of "
        f"the tokens, and its patches take the memory of {taken:,.0f} more, where the budget is "
        f"{budget:,}; {advice or 'raise max_tokens_per_rank, or use smaller images'}"
    )


def least_choice(tokens: Floats, cp_size: int | Ints, topology: Topology) -> Ints:
    """For packs of so many tokens, the index of the smallest of `topology.budgets` that holds each.

    A pack that fits none gets `len(topology.budgets)`.
    """
    return np.asarray(np.searchsorted(topology.budgets, tokens / cp_size), np.int64)


def checked_lengths(lengths: Integers, topology: Topology) -> Ints:
    array = _whole_numbers(lengths, "length", "token count")
    if not array.size:
        raise InputError("the batch is empty; give at least one length")
    shortest, longest = int(array.argmin()), int(array.argmax())
    if array[shortest] < 1:
        raise InputError(
            f"sample {shortest} has length {array[shortest]}; leave out samples with no tokens"
        )
    if array[longest] > topology.max_sample_length:
        raise InputError(
            f"sample {longest} has {int(array[longest]):,} tokens, but the largest group, "
            f"{topology.cp_sizes[-1]} × {topology.max_tokens_per_rank:,} tokens, holds "
            f"{topology.max_sample_length:,}; shorten the sample, or raise max_tokens_per_rank "
            "or the largest CP size"
        )
    return array.astype(np.int64)


def checked_ties(ties: Integers | None, samples: int) -> Ints | None:
    """Each sample's tie, numbered as they first appear, or None if no two samples are tied."""
    if ties is None:
        return None
    labels = _whole_numbers(ties, "tie", "label")
    if len(labels) != samples:
        raise InputError(
            f"there are {len(labels):,} ties for {samples:,} lengths; give one label for each "
            "sample, and equal labels to samples that must share a microbatch"
        )
    _, first, label_of = np.unique(labels, return_index=True, return_inverse=True)
    return np.unique(first[label_of], return_inverse=True)[1] if len(first) < samples else None


def _whole_numbers(values: Integers, name: str, meaning: str) -> NDArray[np.integer]:
    try:
        array = np.asarray(values)
    except ValueError:  # ragged
        array = np.asarray(None)
    if array.ndim != 1:
        raise InputError(f"{name}s must be a flat sequence with one {meaning} for each sample")
    if array.dtype.kind in "iu":
        return array
    for index, value in enumerate(values):
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            raise InputError(f"sample {index} has {name} {value!r}; give a whole number")
    return np.array(values, object)  # too large for 64 bits, and floats would round them
