"""Notices weights that training has ruined."""

from __future__ import annotations

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from scheduler_service.errors import DyncpError

from .agreement import Agreement


class DivergenceError(DyncpError, ArithmeticError):
    """A gradient, a weight or a loss is not finite."""


@torch.no_grad()
def weights_are_finite(model: nn.Module, agreement: Agreement) -> bool:
    """Whether the trained weights are, on every rank. Collective over the world."""
    trained = (p for p in model.parameters() if p.requires_grad)
    shards = (p.to_local() if isinstance(p, DTensor) else p for p in trained)
    # The two extremes show any NaN or infinity, and need no memory of the tensor's size.
    verdicts = [torch.stack(shard.aminmax()).isfinite().all() for shard in shards if shard.numel()]
    faults = torch.tensor(sum(not verdict for verdict in verdicts))
    agreement.all_reduce(faults)
    return not faults
