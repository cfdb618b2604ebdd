"""Zigzag ring attention on one or two levels, forward and backward.

Queries stay where they are, and keys and values visit every member of the group. At each step a
rank attends to the keys that it holds while the next ones arrive. `ring_blocks` says which rows
take part.

A group that spans nodes has two rings. Keys make a *lap* round the inner ring, which lies in one
node. During a lap, each member sends the keys that it began with over the outer ring, to its
counterpart in the next node. So every link between nodes is busy, and has a whole lap to finish. A
flat ring is the case of a single lap.

Kernels treat padding as ordinary tokens. It comes last in its document, so the causal mask hides it
from every real token, and no softmax is ever empty.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..device import Stopwatch
from ..groups import CpGroup
from .accumulate import Accumulator
from .blocks import Block, Rows
from .kernels.base import Gradients, Kernel
from .layer import AttentionLayer
from .transport import Link, Pair, Transfer, links


class Ring:
    """Full causal attention over one microbatch. `blocks` is as `ring_blocks` returns it."""

    def __init__(
        self,
        blocks: Sequence[Sequence[Block]],
        group: CpGroup,
        waits: Stopwatch,
        accumulator: Accumulator,
    ) -> None:
        self._blocks, self._group, self._waits = blocks, group, waits
        self._accumulator = accumulator
        self._own_block = blocks[group.index][0]
        self._block_count = sum(map(len, blocks))

    def _blocks_at(self, lap: int, hop: int) -> Sequence[Block]:
        """The blocks for the keys that have crossed `lap` nodes, then made `hop` hops here."""
        group = self._group
        width = (group.inner or group).size
        node, position = divmod(group.index, width)
        return self._blocks[((node - lap) * width + (position - hop) % width) % group.size]

    def _total_dtype(self, q: Tensor, lse: Tensor) -> torch.dtype:
        """The dtype in which out and dq accumulate.

        A sum of just two blocks is rounded only once, so it needs no more precision than q.
        """
        return q.dtype if self._block_count == 2 else lse.dtype

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel, layer: AttentionLayer
    ) -> tuple[Tensor, Tensor]:
        if self._block_count == 1:
            return kernel.forward(q, k, v, self._own_block, layer)

        queries = _Gathered(q)
        with links(self._group, self._waits) as (inner, outer):
            work = (
                (block, held)
                for lap, first in enumerate(outer.circulate((k, v)))
                for hop, held in enumerate(inner.circulate(first))
                for block in self._blocks_at(lap, hop)
            )
            next(work)  # this starts the first transfers, and yields the rank's own block
            out, lse = kernel.forward(q, k, v, self._own_block, layer)
            out = out.to(self._total_dtype(q, lse))
            for block, held in work:
                (its_q,), (its_k, its_v) = queries.of(block.queries), map(block.keys.take, held)
                part = kernel.forward(its_q, its_k, its_v, block, layer)
                self._accumulator.merge(out, lse, block.queries, *part)
                del its_q, its_k, its_v, part  # free them before the next block allocates its own
        queries.clear()
        return out.to(q.dtype), lse

    def backward(
        self, dout: Tensor, saved: tuple[Tensor, ...], kernel: Kernel, layer: AttentionLayer
    ) -> Gradients:
        """Keys go round again, and each block is differentiated with the final out and lse.

        dq adds up where it is. The sums of dk and dv follow their keys one step behind, and every
        rank adds its share. A lap ends on the keys that it began with, so that their sums arrive
        during its last step.

        Below is rank 0 in a group of three nodes: 0 1 2, 3 4 5 and 6 7 8. Time runs to the right.
        K2 is rank 2's keys and values, and G2 the sums of their gradients. Each transfer that
        rank 0 receives is drawn under the steps that hide it.

                               own lap | lap 1          | lap 2          | own lap, continued
            kernel runs on         K2  |     K8  K7  K6 |     K5  K4  K3 | K1  K0
            inner ring, keys   K2  K1  | K8  K7         | K5  K4         |
            inner ring, sums           | G1      G7  G6 |         G4  G3 |     G0
            outer ring, keys   K6----- | K3------------ |                |
            outer ring, sums           |                | G3------------ | G0----

        The node's own lap needs no keys from other nodes, and so it is split in two. Its start
        hides the first transfer between nodes, and the rest hides the last one. Only the first hop
        of each lap, which stays inside the node, is hidden by nothing. A flat ring has the own lap
        alone.
        """
        q, k, v, out, lse = saved
        if self._block_count == 1:
            return kernel.backward(dout, q, k, v, out, lse, self._own_block, layer)
        dq = torch.zeros_like(q, dtype=self._total_dtype(q, lse))
        queries, add = _Gathered(dout, q, out, lse), self._accumulator.add

        def differentiate(block: Block, held: Pair, lap: _Lap) -> None:
            its_dout, its_q, its_out, its_lse = queries.of(block.queries)
            its_k, its_v = map(block.keys.take, held)
            parts = kernel.backward(its_dout, its_q, its_k, its_v, its_out, its_lse, block, layer)
            add(dq, block.queries, parts[0])
            add(lap.sums()[0], block.keys, parts[1])
            add(lap.sums()[1], block.keys, parts[2])

        def run_steps(lap: _Lap, count: int) -> None:
            for _ in range(count):
                held = lap.next_keys()
                for block in self._blocks_at(lap.number, lap.hop):
                    differentiate(block, held, lap)
                lap.pass_sums_on()

        with links(self._group, self._waits) as (inner, outer):
            keys_of_each_node = outer.circulate((k, v))
            own_lap = _Lap(0, inner, next(keys_of_each_node), lse.dtype)
            # These steps overlap the first transfer of keys between nodes, and the remaining two
            # thirds overlap the last transfer of gradients. Keys have 16 bits and gradients 32, so
            # the keys need half as long.
            opening_steps = math.ceil(inner.size / 3)
            run_steps(own_lap, opening_steps)

            between_nodes = None
            for number, first in enumerate(keys_of_each_node, start=1):
                lap = _Lap(number, inner, first, lse.dtype)
                run_steps(lap, inner.size)
                _add_arriving(outer, between_nodes, lap.sums())
                between_nodes = outer.pass_on(lap.sums())

            run_steps(own_lap, inner.size - opening_steps)
            _add_arriving(outer, between_nodes, own_lap.sums())
            queries.clear()
            dk, dv = (total.to(q.dtype, copy=True) for total in own_lap.sums())
            inner.give_back(own_lap.sums())
        return dq.to(q.dtype), dk, dv


class _Lap:
    """The transfers of one lap of the backward pass. It may be paused between two steps.

    `first` is the keys that this rank begins with. After the last step, `sums` is what the whole
    node has added to their gradients.
    """

    def __init__(self, number: int, link: Link, first: Pair, dtype: torch.dtype) -> None:
        self.number, self.hop = number, 0
        self._link, self._first, self._dtype = link, first, dtype
        visitors = link.circulate(first)
        next(visitors)  # this sends `first` on its way
        self._keys = itertools.chain(visitors, [first])
        self._sums: Pair | None = None
        self._arriving: Transfer | None = None

    def next_keys(self) -> Pair:
        self.hop += 1
        return next(self._keys)

    def sums(self) -> Pair:
        """dk and dv so far, of this step's keys. It waits for them, so call it after the kernel."""
        if self._sums is None:
            if self._arriving:
                self._sums = self._link.swap(self._arriving)
            else:
                keys, values = self._link.borrow(self._first, self._dtype)
                self._sums = keys.zero_(), values.zero_()
        return self._sums

    def pass_sums_on(self) -> None:
        """End a step. The last step's sums are those of `first`, and stay here."""
        sums = self.sums()
        if self.hop < self._link.size:
            self._arriving, self._sums = self._link.pass_on(sums), None


class _Gathered:
    """Tensors with a row for each query. Consecutive blocks with equal queries share one gather."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = tensors
        self._rows: Rows | None = None
        self._taken: list[Tensor] = []

    def of(self, rows: Rows) -> list[Tensor]:
        if rows is not self._rows:
            self.clear()
            self._rows, self._taken = rows, [rows.take(tensor) for tensor in self._tensors]
        return self._taken

    def clear(self) -> None:
        """Free the gathered rows, so that they do not add to the next allocation's peak."""
        self._rows, self._taken = None, []


def _add_arriving(link: Link, transfer: Transfer | None, sums: Pair) -> None:
    """Adds the dk and dv that earlier nodes have accumulated for the same keys."""
    if transfer:
        arrived = link.swap(transfer)
        for total, part in zip(sums, arrived, strict=True):
            total.add_(part)
        link.give_back(arrived)
