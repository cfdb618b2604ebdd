"""The work of one kernel call, as row selections and boundaries."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..device import upload
from .sharding import Ints, Runs, Sharding, running_sum


class Rows:
    """A selection of a tensor's rows, as non-empty *runs* of consecutive rows.

    A kernel treats each run as one sequence of a variable-length batch.

    Attributes:
        lengths, longest, count: The rows in each run, in the longest run, and in all of them.
        boundaries: The kernel's `cu_seqlens` for the gathered rows.
        first: The first row.
        index: The indices of all selected rows, on the device. It is None if the runs have no gaps
            between them, so that a view selects them. A pack of one long document then needs no
            copy.
    """

    def __init__(self, runs: Runs, device: torch.device, sequences: Ints | None = None) -> None:
        """`sequences` gives the kernel's sequence lengths, if they are not the runs' lengths."""
        starts, lengths = runs.starts, runs.lengths if sequences is None else sequences
        bounds = running_sum(lengths)
        self.lengths: list[int] = lengths.tolist()
        self.longest, self.count, self.first = int(lengths.max()), int(bounds[-1]), int(starts[0])
        self.boundaries = upload(bounds.astype(np.int32), device)
        self.index: Tensor | None = None
        if not np.array_equal(starts - starts[0], running_sum(runs.lengths)[:-1]):
            self.index = upload(runs.indices(), device)

    @classmethod
    def end_to_end(cls, lengths: Ints, device: torch.device) -> "Rows":
        return cls(Runs(running_sum(lengths)[:-1], lengths), device)

    def take(self, tensor: Tensor) -> Tensor:
        """These rows of `tensor`, as a view if possible."""
        if self.index is None:
            return tensor.narrow(0, self.first, self.count)
        return tensor.index_select(0, self.index)

    def put(self, tensor: Tensor, values: Tensor) -> None:
        """Overwrite these rows of `tensor`. Writing back the view from `take` copies nothing."""
        if self.index is None:
            self.take(tensor).copy_(values)
        else:
            tensor.index_copy_(0, self.index, values.to(tensor.dtype))


@dataclass(frozen=True)
class Block:
    """One kernel call: each run of `queries` against its run of `keys`.

    On the `diagonal`, a run's last keys are its queries' own tokens, and the layer's mask applies.
    Elsewhere every query sees every key.
    """

    queries: Rows
    keys: Rows
    diagonal: bool


def ring_blocks(sharding: Sharding, cp_rank: int, device: torch.device) -> list[list[Block]]:
    """For each member of the group, the blocks that `cp_rank` computes on that member's keys.

    A member holds two chunks of each document, one from its first half and one from its second.
    Against another member's keys, the causal mask leaves a plain rectangle per document:

        keys of             queries         keys
        this member         both chunks     both chunks, masked
        an earlier member   both chunks     first chunk
        a later member      second chunk    both chunks

    Each is half of the square, so all members do equal work in whatever order the keys come.
    The ring takes any number of blocks for a member, provided that the first block on this rank's
    own keys has all of its queries and all of its keys.
    """
    padded = sharding.padded_lengths
    # No kernel may see an empty document: the CPU one divides by its length.
    lengths = padded[padded > 0] // sharding.cp_size
    starts, halves = running_sum(lengths)[:-1], lengths // 2
    both = Rows.end_to_end(lengths, device)
    blocks = [[Block(both, both, diagonal=True)]]
    if earlier := cp_rank:
        first_chunks = Rows(Runs(starts, halves), device)
        blocks[:0] = [[Block(both, first_chunks, diagonal=False)]] * earlier
    if later := sharding.cp_size - 1 - cp_rank:
        second_chunks = Rows(Runs(starts + halves, halves), device)
        blocks += [[Block(second_chunks, both, diagonal=False)]] * later
    return blocks
