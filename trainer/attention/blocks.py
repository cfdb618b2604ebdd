"""The three shapes of work in a zigzag ring, as row selections and boundaries.

A rank holds two chunks of each document, one from its first half and one from its second.
Against the keys of another rank, the causal mask leaves a plain rectangle per document:

    keys of           queries         keys            mask
    this rank         both chunks     both chunks     causal
    an earlier rank   both chunks     first chunk     none
    a later rank      second chunk    both chunks     none

Each is half of the square, so all ranks do equal work at every step.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..device import upload


def running_sum(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """The `n + 1` boundaries of `n` consecutive runs."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths)])


def concatenated_ranges(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """`range(start, start + length)` for each pair, end to end."""
    bounds = running_sum(lengths)
    return np.arange(bounds[-1], dtype=np.int64) + np.repeat(starts - bounds[:-1], lengths)


class Rows:
    """One non-empty run of a rank's rows per document, and its boundaries once gathered."""

    def __init__(
        self, starts: NDArray[np.int64], lengths: NDArray[np.int64], device: torch.device
    ) -> None:
        bounds = running_sum(lengths)
        self.lengths: list[int] = lengths.tolist()
        self.longest = int(lengths.max())
        self.boundaries = upload(bounds.astype(np.int32), device)
        # Runs with no gap between them are a view. That covers the costliest case, one long
        # document alone in its ring, with no copy.
        self._span = (int(starts[0]), int(bounds[-1]))
        self._index: Tensor | None = None
        if not np.array_equal(starts - starts[0], bounds[:-1]):
            self._index = upload(concatenated_ranges(starts, lengths), device)

    def take(self, tensor: Tensor) -> Tensor:
        """These rows of `tensor`, as a view if possible."""
        if self._index is None:
            return tensor.narrow(0, *self._span)
        return tensor.index_select(0, self._index)

    def put_back(self, tensor: Tensor, taken: Tensor) -> None:
        """Make in-place changes to the result of `take` show in `tensor`."""
        if self._index is not None:
            tensor.index_copy_(0, self._index, taken)

    def add_to(self, tensor: Tensor, values: Tensor) -> None:
        """Add `values` to these rows of `tensor`."""
        if self._index is None:
            self.take(tensor).add_(values)
        else:
            tensor.index_add_(0, self._index, values.to(tensor.dtype))


@dataclass(frozen=True)
class Block:
    """One kernel call: each document's `queries` against its `keys`. Causal ones are square."""

    queries: Rows
    keys: Rows
    causal: bool


def ring_blocks(
    local_lengths: NDArray[np.int64], cp_size: int, cp_rank: int, device: torch.device
) -> tuple[Block, ...]:
    """The block for each hop: after `hop` hops, a rank holds the keys of rank `cp_rank - hop`."""
    starts, halves = running_sum(local_lengths)[:-1], local_lengths // 2
    both = Rows(starts, local_lengths, device)
    blocks = [Block(both, both, causal=True)]
    if earlier_ranks := cp_rank:
        blocks += [Block(both, Rows(starts, halves, device), causal=False)] * earlier_ranks
    if later_ranks := cp_size - 1 - cp_rank:
        blocks += [Block(Rows(starts + halves, halves, device), both, causal=False)] * later_ranks
    return tuple(blocks)
