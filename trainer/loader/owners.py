"""Moves per-sample values between a group and its first rank, which owns the pack's samples."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from scheduler_service.errors import InputError

from ..groups import CpGroup

# torch 2.11 has no `where` for these.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def require_rows(call: str, values: Tensor, rows: int, unit: str) -> None:
    if not isinstance(values, Tensor) or values.shape[:1] != (rows,):
        got = f"shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
        raise InputError(f"{call} got {got}; give a tensor [{rows}, ...], one row per {unit}")


def keep_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Zero the other rows, even if they hold NaN."""
    if signed := _SIGNED.get(values.dtype):
        return keep_rows(values.view(signed), rows).view(values.dtype)
    return torch.where(rows.view(-1, *[1] * (values.ndim - 1)), values, values.new_zeros(()))


def to_owner(parts: Tensor, group: CpGroup) -> Tensor:
    sums: Tensor = _ToOwner.apply(parts, group)  # type: ignore[no-untyped-call]
    return sums


def from_owner(owned: Tensor, group: CpGroup, rows: int) -> Tensor:
    copies: Tensor = _FromOwner.apply(owned, group, rows)  # type: ignore[no-untyped-call]
    return copies


class _ToOwner(torch.autograd.Function):
    """The group's sum on its first rank, and no rows on the others."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: CpGroup) -> Tensor:
        ctx.arguments = group, len(parts)
        sums = parts.clone(memory_format=torch.contiguous_format)
        if len(sums):
            dist.all_reduce(sums, group=group.process_group)
        return sums if group.index == 0 else sums[:0].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return from_owner(gradient, *ctx.arguments), None


class _FromOwner(torch.autograd.Function):
    """The first rank's rows on the whole group: the adjoint of `_ToOwner`."""

    @staticmethod
    def forward(ctx: Any, owned: Tensor, group: CpGroup, rows: int) -> Tensor:
        ctx.group = group
        copies = owned.new_empty(rows, *owned.shape[1:])
        if group.index == 0:
            copies.copy_(owned)
        if rows:
            dist.broadcast(copies, group.ranks[0], group.process_group)
        return copies

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return to_owner(gradient, ctx.group), None, None
