"""The work of one kernel call, as row selections and boundaries."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..device import upload
from .sharding import Ints, Runs, Sharding, running_sum


class Rows:
    """Some non-empty runs of a tensor's rows, and their boundaries once gathered."""

    def __init__(self, runs: Runs, device: torch.device) -> None:
        starts, lengths = runs
        bounds = running_sum(lengths)
        self.lengths: list[int] = lengths.tolist()
        self.longest = int(lengths.max())
        self.boundaries = upload(bounds.astype(np.int32), device)
        # Runs with no gap between them are a view. That covers the costliest case, one long
        # document alone in its ring, with no copy.
        self._span = (int(starts[0]), int(bounds[-1]))
        self._index: Tensor | None = None
        if not np.array_equal(starts - starts[0], bounds[:-1]):
            self._index = upload(runs.indices(), device)

    @classmethod
    def end_to_end(cls, lengths: Ints, device: torch.device) -> "Rows":
        return cls(Runs(running_sum(lengths)[:-1], lengths), device)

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
    """One kernel call: each run of `queries` against its run of `keys`.

    On the `diagonal`, a run's last keys are its queries' own tokens, and the layer's mask applies.
    Elsewhere every query sees every key.
    """

    queries: Rows
    keys: Rows
    diagonal: bool


def ring_blocks(sharding: Sharding, cp_rank: int, device: torch.device) -> tuple[Block, ...]:
    """One member's block against the keys of each member.

    A member holds two chunks of each document, one from its first half and one from its second.
    Against another member's keys, the causal mask leaves a plain rectangle per document:

        keys of             queries         keys
        this member         both chunks     both chunks, masked
        an earlier member   both chunks     first chunk
        a later member      second chunk    both chunks

    Each is half of the square, so all members do equal work in whatever order the keys come.
    """
    padded = sharding.padded_lengths
    # No kernel may see an empty document: the CPU one divides by its length.
    lengths = padded[padded > 0] // sharding.cp_size
    starts, halves = running_sum(lengths)[:-1], lengths // 2
    both = Rows.end_to_end(lengths, device)
    blocks = [Block(both, both, diagonal=True)]
    if earlier := cp_rank:
        blocks[:0] = [Block(both, Rows(Runs(starts, halves), device), diagonal=False)] * earlier
    if later := sharding.cp_size - 1 - cp_rank:
        blocks += [Block(Rows(Runs(starts + halves, halves), device), both, diagonal=False)] * later
    return tuple(blocks)
