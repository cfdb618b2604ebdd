"""Gives memory and values to a model that was sharded on the meta device, a tensor at a time."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ...progress import progress
from ...sharding import local


@torch.no_grad()
def fill(model: nn.Module, values: Iterable[tuple[Tensor, Tensor]], device: torch.device) -> None:
    """`values` pairs each of the model's tensors with its whole value. Ranks do not communicate."""
    for parameter in model.parameters():  # `to_empty` would untie weights, and wipe buffers
        allocated = torch.empty_like(parameter, device=device)
        torch.utils.swap_tensors(parameter, nn.Parameter(allocated, parameter.requires_grad))
    done, total = 0, sum(parameter.numel() for parameter in model.parameters())
    with progress("loading the weights") as report:
        for tensor, whole in values:
            local(tensor).copy_(_own_part(whole, tensor))
            done += whole.numel()
            report(f"{min(done / total, 1):.0%}")
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def _own_part(whole: Tensor, tensor: Tensor) -> Tensor:
    """This rank's shard, as a view, so that only that part of a mapped file is read.

    The mesh's axes are taken in reverse: FSDP has the first ones, and shards last.
    """
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        for axis, placement in reversed(list(enumerate(tensor.placements))):
            if (dim := getattr(placement, "dim", None)) is not None:
                parts, index = whole.chunk(mesh.size(axis), dim), mesh.get_local_rank(axis)
                whole = parts[index] if index < len(parts) else whole.narrow(dim, 0, 0)
    return whole
