"""Zigzag ring attention on one or two levels, forward and backward.

Queries stay where they are, and keys and values visit every member of the group. A rank attends to
the keys it holds while the next ones arrive. `ring_blocks` says which rows take part.

Keys make a *lap* round the inner ring, which lies in one node. During a lap, each member sends the
keys that it began with to its counterpart in the next node, so every link between nodes is busy and
has a whole lap to finish. A flat ring is the case of a single lap.

Padding is treated as text. It comes last in its document, so the causal mask hides it from every
real token, and no softmax is ever empty.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from .blocks import Block, Rows
from .kernels.base import Gradients, Kernel
from .layer import AttentionLayer
from .layout import PackLayout
from .transport import Link, Pair, links


class Ring:
    """Full causal attention over one microbatch."""

    def __init__(self, layout: PackLayout) -> None:
        self._group, self._blocks, self._waits = layout.group, layout._blocks, layout.waits

    def _block(self, lap: int, hop: int) -> Block:
        """For the keys that have crossed `lap` nodes, and then made `hop` hops inside this one."""
        group = self._group
        width = (group.inner or group).size
        node, place = divmod(group.index, width)
        return self._blocks[((node - lap) * width + (place - hop) % width) % group.size]

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel, layer: AttentionLayer
    ) -> tuple[Tensor, Tensor]:
        if self._group.size == 1:
            return kernel.forward(q, k, v, self._block(0, 0), layer)

        with links(self._group, self._waits) as (inner, outer):
            visits = (
                (self._block(lap, hop), held)
                for lap, first in enumerate(outer.circulate((k, v)))
                for hop, held in enumerate(inner.circulate(first))
            )
            own, _ = next(visits)
            out, lse = kernel.forward(q, k, v, own, layer)
            out = out.to(lse.dtype)  # partial results add up in float32 or better
            for block, held in visits:
                rows, (keys, values) = block.queries, map(block.keys.take, held)
                _merge(out, lse, rows, *kernel.forward(rows.take(q), keys, values, block, layer))
        return out.to(q.dtype), lse

    def backward(
        self, dout: Tensor, saved: tuple[Tensor, ...], kernel: Kernel, layer: AttentionLayer
    ) -> Gradients:
        """Repeat the blocks with the final out and lse. dk and dv follow their keys, a lap behind.

        The node's own lap needs nothing from other nodes. So its start hides the first keys'
        crossing, and its end hides the crossing that brings dk and dv home.
        """
        q, k, v, out, lse = saved
        if self._group.size == 1:
            return kernel.backward(dout, q, k, v, out, lse, self._block(0, 0), layer)
        dq = torch.zeros_like(q, dtype=lse.dtype)

        def run_lap(inner: Link, lap: int, first: Pair) -> Iterator[Pair]:
            """Yields after each block; the last time, the node's dk and dv for `first`.

            They follow their keys a hop behind. `first` comes last, to hide their last hop.
            """
            visitors = inner.circulate(first)
            next(visitors)
            following = None
            for hop, held in enumerate(itertools.chain(visitors, [first]), start=1):
                block = self._block(lap, hop)
                rows, keys = block.queries, block.keys
                part_dq, *parts = kernel.backward(
                    rows.take(dout),
                    rows.take(q),
                    keys.take(held[0]),
                    keys.take(held[1]),
                    rows.take(out),
                    rows.take(lse),
                    block,
                    layer,
                )
                rows.add_to(dq, part_dq)
                sums = inner.swap(following) if following else _zeros(inner, held, lse.dtype)
                keys.add_to(sums[0], parts[0])
                keys.add_to(sums[1], parts[1])
                del part_dq, parts  # or they would sit beside the next block's
                if held is not first:
                    following = inner.pass_on(sums)
                yield sums

        with links(self._group, self._waits) as (inner, outer):
            other_nodes = outer.circulate((k, v))
            own_lap = run_lap(inner, 0, next(other_nodes))
            # A third of it: keys in 16 bits take half as long to cross as their gradients in 32.
            for _ in range(-(-inner.size // 3)):
                next(own_lap)
            laps = (run_lap(inner, lap, first) for lap, first in enumerate(other_nodes, start=1))
            crossing = None
            for steps in itertools.chain(laps, [own_lap]):
                *_, sums = steps
                if crossing:
                    _absorb(outer, sums, outer.swap(crossing))
                if steps is not own_lap:
                    crossing = outer.pass_on(sums)
            dk, dv = (t.to(q.dtype, copy=True) for t in sums)
            inner.give_back(sums)
        return dq.to(q.dtype), dk, dv


def _merge(out: Tensor, lse: Tensor, rows: Rows, part_out: Tensor, part_lse: Tensor) -> None:
    """Extend the softmax of `rows` over more keys, in place."""
    rows_out, rows_lse = rows.take(out), rows.take(lse)
    share = torch.sigmoid(part_lse - rows_lse)  # of the new keys in the joint denominator
    rows.put_back(out, rows_out.lerp_(part_out.to(out.dtype), share.unsqueeze(-1)))
    rows.put_back(lse, rows_lse.copy_(torch.logaddexp(rows_lse, part_lse)))


def _zeros(link: Link, like: Pair, dtype: torch.dtype) -> Pair:
    keys, values = link.borrow(like, dtype)
    return keys.zero_(), values.zero_()


def _absorb(link: Link, sums: Pair, arrived: Pair) -> None:
    for total, part in zip(sums, arrived, strict=True):
        total.add_(part)
    link.give_back(arrived)
