"""Notices weights that training has ruined."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from scheduler_service.errors import DyncpError

from .agreement import Agreement
from .sharding import local


class DivergenceError(DyncpError, ArithmeticError):
    """A gradient, a weight or a loss is not finite."""


def weights_are_finite(model: nn.Module, agreement: Agreement) -> bool:
    """Whether the trained weights are, on every rank. Collective over the world."""
    return _are_finite((p for p in model.parameters() if p.requires_grad), agreement)


def gradients_are_finite(model: nn.Module, agreement: Agreement) -> bool:
    """Whether those that exist are, on every rank. Collective over the world."""
    return _are_finite((p.grad for p in model.parameters() if p.grad is not None), agreement)


@torch.no_grad()
def _are_finite(tensors: Iterable[Tensor], agreement: Agreement) -> bool:
    shards = map(local, tensors)
    # The two extremes show any NaN or infinity, and need no memory of the tensor's size.
    verdicts = [torch.stack(shard.aminmax()).isfinite().all() for shard in shards if shard.numel()]
    faults = torch.tensor(sum(not verdict for verdict in verdicts))
    agreement.all_reduce(faults)
    return not faults
