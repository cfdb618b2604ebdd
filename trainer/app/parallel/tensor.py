"""Tensor and sequence parallelism.

Weights are DTensors, which is what FSDP2, the optimizer and checkpoints need. Activations stay
plain tensors: DTensor caches a sharding decision for each shape, and nearly every microbatch has
a new one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

_Move = Callable[[Tensor], Tensor]

# torch 2.13 renames both.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class _Conjugates(torch.autograd.Function):
    """Runs one collective in forward and its conjugate in backward, like Megatron's f and g."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: _Move, backward: _Move) -> Tensor:
        ctx.move = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.move(gradient), None, None


_exchange: Callable[[Tensor, _Move, _Move], Tensor] = torch.compiler.disable(_Conjugates.apply)


class TensorPeers:
    """A tensor-parallel group: it counts as one DP × CP rank, and splits each layer's weights.

    Between layers they hold the same tokens or, under sequence parallelism, a share each.
    """

    def __init__(self, axis: DeviceMesh, sequence_parallel: bool) -> None:
        self.size = axis.size()
        self.group = axis.get_group()
        self.splits_tokens = sequence_parallel
        self._index = axis.get_local_rank()

    def share(self, tokens: int) -> slice:
        """Which of the `tokens` of its DP×CP rank this peer holds between layers."""
        size = tokens // self.size
        own = slice(self._index * size, (self._index + 1) * size)
        return own if self.splits_tokens else slice(None)

    def own(self, values: Tensor) -> Tensor:
        """This peer's share of something that is given for each token."""
        return values[self.share(len(values))]

    def enter(self, hidden: Tensor) -> Tensor:
        """The input of a column-parallel layer, which has all of the DP × CP rank's tokens."""
        if self.splits_tokens:
            return self._moved(hidden, self._gather, self._sum_and_scatter)
        return self._moved(hidden, _unchanged, self._sum)

    def leave(self, partial: Tensor) -> Tensor:
        """The output of a row-parallel layer, summed over the peers."""
        if self.splits_tokens:
            return self._moved(partial, self._sum_and_scatter, self._gather)
        return self._moved(partial, self._sum, _unchanged)

    def _moved(self, tensor: Tensor, forward: _Move, backward: _Move) -> Tensor:
        return tensor if self.size == 1 else _exchange(tensor, forward, backward)

    def _sum(self, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def _gather(self, tensor: Tensor) -> Tensor:
        whole = tensor.new_empty(len(tensor) * self.size, *tensor.shape[1:])
        _all_gather(whole, tensor.contiguous(), group=self.group)
        return whole

    def _sum_and_scatter(self, tensor: Tensor) -> Tensor:
        share = tensor.new_empty(len(tensor) // self.size, *tensor.shape[1:])
        _reduce_scatter(share, tensor.contiguous(), group=self.group)
        return share


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)
