"""Which rows of a pack each member of a group holds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler_service.errors import InputError
from scheduler_service.planning.geometry import padded_length, sample_unit

Lengths = Sequence[int] | NDArray[np.integer]
Ints = NDArray[np.int64]


def running_sum(lengths: Ints) -> Ints:
    """The `n + 1` boundaries of `n` consecutive runs."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths)])


class Runs(NamedTuple):
    """Ranges of consecutive rows, each given by its first row and its length."""

    starts: Ints
    lengths: Ints

    def indices(self) -> Ints:
        """Every row of every run, end to end."""
        bounds = running_sum(self.lengths)
        return np.arange(bounds[-1]) + np.repeat(self.starts - bounds[:-1], self.lengths)


class Sharding:
    """How a padded pack is shared by a group of `cp_size`. It answers for any member.

    Attributes:
        padded_lengths: each document's length with its padding.
        bounds: where each document begins in the pack, and where the last one ends.
        local_tokens: the rows that each member holds.
        longest: the longest padded document.
        documents, origins: for each entry of `padded_lengths`, its document, and the row at which
            that document's position 0 would lie. They matter where documents share prefixes.
    """

    def __init__(self, padded_lengths: Lengths, cp_size: int) -> None:
        padded = as_counts("padded_lengths", padded_lengths)
        if cp_size < 1:
            raise InputError(f"cp_size is {cp_size}; a group has at least one rank")
        if (uneven := np.flatnonzero(padded % sample_unit(cp_size))).size:
            length = int(padded[uneven[0]])
            raise InputError(
                f"document {uneven[0]} is padded to {length} tokens, but a group of {cp_size} "
                f"needs a multiple of {sample_unit(cp_size)}; pad it to "
                f"{padded_length(length, cp_size)}"
            )
        self.padded_lengths, self.cp_size = padded, cp_size
        self.bounds = running_sum(padded)
        self.local_tokens = int(self.bounds[-1]) // cp_size
        self.longest = int(padded.max(initial=0))
        self.documents, self.origins = np.arange(len(padded)), self.bounds[:-1]

    def zigzag(self, cp_rank: int) -> Runs:
        """The rows that a member holds, in its own order.

        Each document is cut into `2 * cp_size` equal chunks, and the member takes chunk `cp_rank`
        from the front and chunk `cp_rank` from the back. A group of one holds whole documents.
        """
        self.check_member(cp_rank)
        if self.cp_size == 1:
            return Runs(self.bounds[:-1], self.padded_lengths)
        chunks = self.padded_lengths // sample_unit(self.cp_size)
        front, back = self.bounds[:-1] + cp_rank * chunks, self.bounds[1:] - (cp_rank + 1) * chunks
        return Runs(np.stack([front, back], axis=1).ravel(), np.repeat(chunks, 2))

    def contiguous(self, cp_rank: int) -> Runs:
        """A member's rows if the whole pack were cut into `cp_size` equal slices."""
        self.check_member(cp_rank)
        return Runs(np.array([cp_rank * self.local_tokens]), np.array([self.local_tokens]))

    def indices(self, cp_rank: int) -> Ints:
        """Where in the pack each of a member's rows lies."""
        return self.zigzag(cp_rank).indices()

    def positions(self, cp_rank: int) -> Ints:
        """Where in its document each of a member's rows lies."""
        starts = np.repeat(self.origins, self.padded_lengths // self.cp_size)
        return self.indices(cp_rank) - starts

    def check_member(self, cp_rank: int) -> None:
        if not 0 <= cp_rank < self.cp_size:
            raise InputError(
                f"rank {cp_rank} is not in a group of {self.cp_size}; count from 0 in the group"
            )


def shard_indices(padded_lengths: Lengths, cp_size: int, cp_rank: int) -> Ints:
    """The positions in the padded pack that one rank of a group holds, in its own order."""
    return Sharding(padded_lengths, cp_size).indices(cp_rank)


def as_counts(name: str, values: Lengths) -> Ints:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError(
            f"{name} must be one integer per document, not {array.dtype} of shape {array.shape}"
        )
    if array.size and array.min() < 0:
        raise InputError(f"{name}[{array.argmin()}] is {array.min()}; it must be at least 0")
    return array.astype(np.int64)
