"""The images of a batch: which member of a group encodes each, and what that costs.

An *image* here is whatever the vision tower attends over by itself, so a video counts as one image
for each of its temporal steps. Its size is its number of *patches*, the tower's own tokens.

The planner's predictions and the ranks' execution must agree on who encodes what, so both call
`assign_images`.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from scheduler_service.errors import InputError
from scheduler_service.planning.cost import Floats, Ints

MAX_PATCHES = 2**22  # of one image; keeps sums of their squares exact in a float


def assign_images(patches: ArrayLike, cp_size: int) -> Ints:
    """The member of the group that encodes each image of a pack, given their sizes in pack order.

    The largest goes first, and each to the member that has the fewest patches so far.
    """
    sizes = np.asarray(patches, np.int64)
    members = np.zeros(len(sizes), np.int64)
    if cp_size > 1:
        order = np.argsort(-sizes, kind="stable")
        loads = [(0, member) for member in range(min(cp_size, len(sizes)))]
        chosen = []
        for size in sizes[order].tolist():
            load, member = loads[0]
            heapq.heapreplace(loads, (load + size, member))
            chosen.append(member)
        members[order] = chosen
    return members


def busiest_member(patches: ArrayLike, cp_size: int) -> tuple[float, float]:
    """The most patches that a member encodes of a pack, and the most squared patches."""
    sizes, members = np.asarray(patches, np.float64), assign_images(patches, cp_size)
    most, most_squares = (np.bincount(members, each, 1).max() for each in (sizes, sizes * sizes))
    return float(most), float(most_squares)


class ImageLoad(NamedTuple):
    """The images of some samples or packs, with one entry for each of those."""

    patches: Floats
    squares: Floats
    largest: Floats

    def times(self, factor: Floats) -> ImageLoad:
        """So many copies of the same images."""
        return ImageLoad(self.patches * factor, self.squares * factor, self.largest)

    def evenest_share(self, cp_size: int) -> tuple[Floats, Floats]:
        """A lower bound on `busiest_member`: an even share, or else the largest image."""
        return (
            np.maximum(self.patches / cp_size, self.largest),
            np.maximum(self.squares / cp_size, self.largest * self.largest),
        )

    def budget_left(self, cp_size: int | Ints, max_patches_per_rank: int) -> Floats:
        """The share of its token budget that the busiest member is sure to have left for tokens.

        That member had no more than an even share of the other images when it got its last one. So
        it has at most `(patches - largest) / cp_size + largest` (Graham's bound).
        """
        if not max_patches_per_rank:
            return np.ones_like(self.patches)
        held = self.patches + (cp_size - 1) * self.largest
        return 1 - held / (cp_size * max_patches_per_rank)


@dataclass(frozen=True, eq=False)
class Images:
    """The images of some samples, one sample after another.

    Attributes:
        counts: How many each sample has.
        patches: The size of each image.
    """

    counts: Ints
    patches: Ints

    @classmethod
    def of(cls, patches: Patches | None, samples: int) -> Images | None:
        """Checks what a caller gave. Returns None if there is no image."""
        if patches is None:
            return None
        images = patches if isinstance(patches, Images) else cls._flattened(patches)
        if len(images.counts) != samples or images.counts.sum() != len(images.patches):
            raise InputError(
                f"there are patches for {len(images.counts):,} samples and lengths for "
                f"{samples:,}; give each sample a list, which is empty if it has no image"
            )
        for at in np.flatnonzero((images.patches < 1) | (images.patches > MAX_PATCHES))[:1]:
            raise InputError(
                f"sample {images.sample_of[at]} has an image of {images.patches[at]:,} patches; "
                f"give 1 to {MAX_PATCHES:,}"
            )
        return images if len(images.patches) else None

    @classmethod
    def _flattened(cls, patches: Sequence[Sequence[int]]) -> Images:
        try:
            counts = np.fromiter(map(len, patches), np.int64)
            flat = np.array(list(itertools.chain.from_iterable(patches)))
        except (TypeError, ValueError):
            flat = np.array(None)
        if flat.ndim != 1 or (flat.size and flat.dtype.kind not in "iu"):
            raise InputError("patches must have, for each sample, a list of whole numbers")
        return cls(counts, flat.astype(np.int64))

    @property
    def sample_of(self) -> Ints:
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def take(self, samples: ArrayLike) -> Images:
        """Those of some samples, in that order."""
        chosen = np.asarray(samples, np.int64)
        counts, firsts = self.counts[chosen], (np.cumsum(self.counts) - self.counts)[chosen]
        shifts = np.repeat(firsts - (np.cumsum(counts) - counts), counts)
        return Images(counts, self.patches[shifts + np.arange(len(shifts))])

    def load(self, owner_of: Ints, owners: int) -> ImageLoad:
        """Adds up the samples that have the same owner."""
        owner, sizes = np.repeat(owner_of, self.counts), self.patches.astype(np.float64)
        largest = np.zeros(owners)
        np.maximum.at(largest, owner, sizes)
        patches, squares = (np.bincount(owner, each, owners) for each in (sizes, sizes * sizes))
        return ImageLoad(patches.astype(np.float64), squares.astype(np.float64), largest)


Patches = Sequence[Sequence[int]] | Images
"""For each sample, the patches of each of its images."""
