"""A distributed optimizer on FSDP2: one gather and one reduction a step, and no lockstep."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from scheduler_service.errors import InputError

_EMPTY_FORWARD = "_dyncp_empty_forward"


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that may be sharded. Gradients flow through."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def sharded_modules(model: nn.Module) -> list[FSDPModule]:
    """The modules that `fully_shard` was applied to, the root first."""
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def reshard(model: nn.Module) -> None:
    """Frees all gathered weights, so that the parameters are shards again."""
    for module in sharded_modules(model):
        module.reshard()


@contextmanager
def whole_weights(model: nn.Module) -> Iterator[None]:
    """Gather a sharded model's weights for the block, and reduce its gradients at the end.

    FSDP does not communicate inside the block, so each rank may run as many microbatches as its
    plan has, and at least one. Every rank enters and leaves the block together. Afterwards the
    parameters and their gradients are shards again, ready for the optimizer.
    """
    modules = sharded_modules(model)
    if not modules:
        raise InputError(
            f"no part of this {type(model).__name__} is sharded; apply fully_shard to its layers "
            "and then to the whole"
        )
    root = modules[0]
    root.set_reshard_after_forward(False)
    root.set_reshard_after_backward(False)
    root.set_requires_gradient_sync(False)
    for module in modules:
        module.unshard()
    try:
        try:
            yield
        finally:
            root.set_reshard_after_backward(True)
            root.set_requires_gradient_sync(True)
        if torch.is_grad_enabled():
            _reduce(root)
    finally:  # also after a fault, so that a checkpoint finds the master weights
        reshard(model)


def _reduce(root: Any) -> None:
    """FSDP reduces only in a backward, and at its end also the layers that took no part in it.

    A real microbatch would not do: a rank that waits in its reduction can hold up the ring of a
    peer with work left, and then neither moves.
    """
    setattr(root, _EMPTY_FORWARD, MethodType(_empty_forward, root))
    register_fsdp_forward_method(root, _EMPTY_FORWARD)
    getattr(root, _EMPTY_FORWARD)().backward()
    delattr(root, _EMPTY_FORWARD)


def _empty_forward(root: nn.Module) -> Tensor:
    return torch.zeros((), device=next(root.parameters()).device, requires_grad=True).clone()
