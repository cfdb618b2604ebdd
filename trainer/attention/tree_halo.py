"""Attention with a window or with chunks, over a pack whose documents share prefixes.

As in `halo`, a run of queries and the keys that it sees form one sequence, and nothing is merged.
Here those keys go back through the run's ancestors, so many sequences hold the end of one prompt.
Each key travels to a rank once, and is duplicated only in a kernel call's inputs. To bound memory,
the sequences are divided among calls so that none has more than twice as many keys as were fetched.
"""

import numpy as np
import torch
from torch import Tensor

from ..device import Stopwatch
from ..groups import CpGroup
from .accumulate import PLAIN
from .blocks import Block, Rows
from .halo import KeyExchange, sequences
from .kernels.base import Gradients, Kernel
from .layer import AttentionLayer
from .sharding import Ints, Runs, running_sum
from .tree import TreeSharding


class TreeHalo:
    """The keys that one rank's queries see in one microbatch, and how to fetch them."""

    def __init__(
        self,
        tree: TreeSharding,
        group: CpGroup,
        device: torch.device,
        waits: Stopwatch,
        layer: AttentionLayer,
    ) -> None:
        members = range(group.size)
        spans = [sequences(tree, member, layer) for member in members]
        wanted, sequence_of = zip(*(_through_ancestors(tree, *each) for each in spans), strict=True)
        (queries, seen), keys = spans[group.index], wanted[group.index]
        unions = list(map(_union, wanted))
        self._keys = KeyExchange(tree, unions, group, device, waits)
        distinct = unions[group.index]
        fetched_at = distinct.indices().searchsorted(keys.starts)

        call_of = (np.cumsum(seen.lengths) - 1) // distinct.lengths.sum()
        query_starts = running_sum(queries.lengths)[:-1]
        self._blocks = []
        for call in np.unique(call_of):
            taken = call_of == call
            runs = taken[sequence_of[group.index]]
            its_queries = Rows(Runs(query_starts[taken], queries.lengths[taken]), device)
            its_keys = Rows(Runs(fetched_at[runs], keys.lengths[runs]), device, seen.lengths[taken])
            self._blocks.append(Block(its_queries, its_keys, diagonal=True))

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel, layer: AttentionLayer
    ) -> tuple[Tensor, Tensor]:
        (k, v), parts = self._keys.fetch(k, v), []
        for block in self._blocks:
            its_k, its_v = block.keys.take(k), block.keys.take(v)
            parts.append(kernel.forward(block.queries.take(q), its_k, its_v, block, layer))
        out, lse = map(torch.cat, zip(*parts, strict=True))
        return out, lse

    def backward(
        self, dout: Tensor, saved: tuple[Tensor, ...], kernel: Kernel, layer: AttentionLayer
    ) -> Gradients:
        q, k, v, out, lse = saved
        k, v = self._keys.fetch(k, v)
        dq = torch.empty_like(q)
        sums = k.new_zeros(*k.shape[:2], k.size(-1) + v.size(-1), dtype=lse.dtype)
        for block in self._blocks:
            its_dout, its_q, its_out, its_lse = map(block.queries.take, (dout, q, out, lse))
            its_k, its_v = block.keys.take(k), block.keys.take(v)
            parts = kernel.backward(its_dout, its_q, its_k, its_v, its_out, its_lse, block, layer)
            block.queries.put(dq, parts[0])
            # The fused accumulator would not do, since a key may stand in several sequences.
            PLAIN.add(sums, block.keys, torch.cat(parts[1:], dim=-1))
        return dq, *self._keys.sum_back(sums, k, v)


def _through_ancestors(tree: TreeSharding, queries: Runs, keys: Runs) -> tuple[Runs, Ints]:
    """The rows of the pack that each sequence's keys lie in, in order, and each run's sequence.

    `keys` end where their queries do, and reach back as if no document borrowed its beginning.
    """
    segments = tree.bounds.searchsorted(queries.starts, "right") - 1
    numbers, stops, missing, parts = np.arange(len(segments)), np.add(*keys), keys.lengths, []
    while len(numbers):
        found = np.minimum(missing, stops - tree.bounds[segments])
        parts.append((numbers, stops - found, found))
        goes_on = found < missing
        numbers, missing = numbers[goes_on], (missing - found)[goes_on]
        segments = tree.parents[segments[goes_on]]
        stops = tree.bounds[segments + 1]
    numbers, starts, lengths = np.concatenate(parts, axis=1)
    order = np.lexsort((starts, numbers))  # ancestors lie earlier in the pack
    return Runs(starts[order], lengths[order]), numbers[order]


def _union(runs: Runs) -> Runs:
    """The same rows, each once, in ascending order."""
    order = np.argsort(runs.starts, kind="stable")
    starts, stops = runs.starts[order], np.maximum.accumulate(np.add(*runs)[order])
    starts[1:] = np.maximum(starts[1:], stops[:-1])
    return Runs(starts, stops - starts)
