"""Attention with a window or with chunks, which needs no ring.

For each run of consecutive queries, a rank fetches the earlier keys that those queries can see,
which are called its *halo*. The halo and the run's own keys form one sequence of one kernel call,
so there are no partial results to merge. Work and traffic grow with the window, and not with the
document.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..device import Stopwatch
from ..groups import CpGroup
from .blocks import Block, Rows
from .exchange import RowExchange
from .kernels.base import Gradients, Kernel
from .layer import AttentionLayer
from .sharding import Runs, Sharding


class KeyExchange:
    """Fetches the keys and values that a rank's queries see, and returns their gradients.

    `wanted` has each member's rows of the pack.
    """

    def __init__(
        self,
        sharding: Sharding,
        wanted: Sequence[Runs],
        group: CpGroup,
        device: torch.device,
        waits: Stopwatch,
    ) -> None:
        self._exchange = None  # a group of one already holds every key
        if group.size > 1:
            held = [sharding.zigzag(member) for member in range(group.size)]
            self._exchange = RowExchange(held, wanted, group, device, waits)

    @property
    def is_alone(self) -> bool:
        return self._exchange is None

    def fetch(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self._exchange is not None:
            both = self._exchange(torch.cat([k, v], dim=-1))
            k, v = both.split_with_sizes([k.size(-1), v.size(-1)], dim=-1)
        return k.contiguous(), v.contiguous()

    def sum_back(self, gradients: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """From the fetched keys' and values' gradients, side by side, those of the rank's own."""
        if self._exchange is not None:
            gradients = self._exchange.sum_back(gradients)
        dk, dv = gradients.split_with_sizes([k.size(-1), v.size(-1)], dim=-1)
        return dk.to(k.dtype, copy=True), dv.to(v.dtype, copy=True)


class Halo:
    """The keys that one rank's queries see in one microbatch, and how to fetch them."""

    def __init__(
        self,
        sharding: Sharding,
        group: CpGroup,
        device: torch.device,
        waits: Stopwatch,
        layer: AttentionLayer,
    ) -> None:
        members = range(group.size)
        queries, keys = zip(*(sequences(sharding, m, layer) for m in members), strict=True)
        self._block = Block(
            Rows.end_to_end(queries[group.index].lengths, device),
            Rows.end_to_end(keys[group.index].lengths, device),
            diagonal=True,
        )
        self._keys = KeyExchange(sharding, keys, group, device, waits)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel, layer: AttentionLayer
    ) -> tuple[Tensor, Tensor]:
        return kernel.forward(q, *self._keys.fetch(k, v), self._block, layer)

    def backward(
        self, dout: Tensor, saved: tuple[Tensor, ...], kernel: Kernel, layer: AttentionLayer
    ) -> Gradients:
        # The halo is fetched again. With a wide window, saving it would take more memory than the
        # layer's other activations.
        q, k, v, out, lse = saved
        dq, dk, dv = kernel.backward(dout, q, *self._keys.fetch(k, v), out, lse, self._block, layer)
        if not self._keys.is_alone:
            dk, dv = self._keys.sum_back(torch.cat([dk, dv], dim=-1).to(lse.dtype), k, v)
        return dq, dk, dv


def sequences(sharding: Sharding, cp_rank: int, layer: AttentionLayer) -> tuple[Runs, Runs]:
    """A member's rows in the pack, cut wherever a chunk ends, and the keys that each run sees."""
    starts, lengths = sharding.zigzag(cp_rank)
    starts, ends = starts[lengths > 0], (starts + lengths)[lengths > 0]
    # The earliest key that a run could see: the start of its document, or of its chunk.
    floors = sharding.origins[sharding.bounds.searchsorted(starts, "right") - 1]
    if chunk := layer.chunk:
        first = (starts - floors) // chunk
        counts = (ends - 1 - floors) // chunk - first + 1
        floors = np.repeat(floors, counts) + chunk * Runs(first, counts).indices()
        starts = np.maximum(np.repeat(starts, counts), floors)
        ends = np.minimum(np.repeat(ends, counts), floors + chunk)
    if layer.window:
        floors = np.maximum(floors, starts - layer.window + 1)
    return Runs(starts, ends - starts), Runs(floors, ends - floors)
